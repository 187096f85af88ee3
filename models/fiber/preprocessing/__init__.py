"""Conversion of camera frames to the Model's grid, and the speckle statistics that define that grid."""
