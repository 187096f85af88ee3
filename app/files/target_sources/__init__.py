"""Generate targets, and render them onto the camera's pixel grid."""
