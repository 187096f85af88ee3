"""Readers of image, array and signal files."""
