"""Validate that the bench and the fiber still match a run."""
