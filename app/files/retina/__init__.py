"""Retina recordings and stimulus movies."""
