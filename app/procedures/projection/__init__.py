"""Compute, display and score the masks that project targets through the fiber."""
