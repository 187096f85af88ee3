"""Optimisation of masks through a transmission matrix."""
