"""Recover the Model after the fiber has moved."""
