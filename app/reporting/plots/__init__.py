"""Figures that are saved as images."""
