"""The Imaging page."""
