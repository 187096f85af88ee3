"""Numerical models on tensors. This package imports no Qt, device drivers or file formats."""
