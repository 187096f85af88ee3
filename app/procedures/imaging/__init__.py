"""Compressive imaging through the fiber, and training of priors, denoisers and dictionaries."""
