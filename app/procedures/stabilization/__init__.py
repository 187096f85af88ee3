"""Stabilize one image on the camera while the fiber moves."""
