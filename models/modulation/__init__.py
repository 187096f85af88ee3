"""Input encodings: how the values of a mask map to the optical field that enters the fiber."""
