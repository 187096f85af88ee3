"""The VISA transport."""
