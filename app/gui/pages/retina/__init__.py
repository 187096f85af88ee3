"""The Retina page."""
