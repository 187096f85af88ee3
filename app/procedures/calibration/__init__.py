"""Fit a Model to acquired or imported frames."""
