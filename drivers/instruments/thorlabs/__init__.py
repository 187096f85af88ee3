"""Thorlabs' instruments."""
