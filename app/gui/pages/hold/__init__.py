"""The Hold page."""
