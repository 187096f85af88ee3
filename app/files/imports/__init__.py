"""Readers of a lab's own recordings, masks and matrices."""
