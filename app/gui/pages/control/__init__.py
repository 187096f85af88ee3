"""The Control page."""
