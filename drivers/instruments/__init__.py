"""Drivers of shutters, power meters and lasers."""
