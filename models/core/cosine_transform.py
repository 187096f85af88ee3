"""The discrete cosine transform as a matrix, for separable products and for resampling."""

import math

import torch
from torch import Tensor


def create_cosines(count: int, length: int, device: torch.device) -> Tensor:
    """Return the first `count` rows of the orthonormal cosine transform (DCT-II) of `length` samples."""
    order = torch.arange(count, device=device)[:, None]
    cosines = torch.cos(math.pi / length * order * (torch.arange(length, device=device) + 0.5))
    return cosines * ((1 + (order > 0)) / length).sqrt()


def create_resampling(output_length: int, input_length: int, cosine_count: int, device: torch.device) -> Tensor:
    """Return the (`output_length`, `input_length`) matrix that resamples the first `cosine_count` cosines of a signal.

    It drops the other cosines. If `cosine_count` is `output_length`, its rows are orthonormal.
    """
    outputs, inputs = (create_cosines(cosine_count, length, device) for length in (output_length, input_length))
    return outputs.T @ inputs
