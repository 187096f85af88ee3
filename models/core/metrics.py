"""Similarity metrics of images."""

import torch
from torch import Tensor

MIN_SUPPORT_FRACTION = 0.1  # fraction of a target's peak from which a pixel belongs to the target


def compute_pearson(a: Tensor, b: Tensor) -> Tensor:
    """Return the (B,) Pearson correlation of (B, ...) `a` and `b` over all pixels. A constant image gives 0."""
    a, b = (t.flatten(1) - t.flatten(1).mean(1, keepdim=True) for t in (a, b))
    return ((a * b).sum(1) / (a.square().sum(1).sqrt() * b.square().sum(1).sqrt()).clamp(min=1e-30)).clamp(-1, 1)


def compute_speckle_correlation(a: Tensor, b: Tensor) -> float:
    """Return the correlation of two sets of B ≥ 2 frames, after subtracting each set's mean frame."""
    return float(compute_pearson((a - a.mean(0))[None], (b - b.mean(0))[None]))


def compute_support_mask(targets: Tensor) -> Tensor:
    """Return (B, H, W) floats that are 1 on the bright pixels of (B, H, W) `targets`, and 0 elsewhere."""
    return (targets >= MIN_SUPPORT_FRACTION * torch.amax(targets, (1, 2), keepdim=True)).float()
