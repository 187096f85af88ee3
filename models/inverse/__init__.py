"""Solvers for linear inverse problems: unrolled sparse coding and sparse Bayesian learning."""
