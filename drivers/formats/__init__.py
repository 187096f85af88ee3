"""Readers of array and table files, which drivers and the application share."""
