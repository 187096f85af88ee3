"""Tracking of a fiber's deformation in a latent space of transmission matrices."""
