"""Spatial light modulator drivers."""
