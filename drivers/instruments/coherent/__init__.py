"""Coherent's instruments."""
