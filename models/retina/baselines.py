"""Baselines that compress each frame to as many values as the Actor does, without using the retina's responses."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from models.core.compute import ProgressCallback
from models.retina.clips import resample_frames
from models.retina.subspace import LinearCodes
from models.retina.trainer import ClipTrainer
from models.retina.vae import FrameReducer

MovieTransform = Callable[[Tensor], Tensor]  # (B, T, h, w) -> (B, T, h, w)


def create_block_average(trainer: ClipTrainer, code_size: int) -> MovieTransform:
    """Return a transform that averages each frame over a square grid of at most `code_size` blocks."""
    side, shape = math.isqrt(code_size), trainer.clips.shape
    return lambda movies: trainer.to_tensor(resample_frames(resample_frames(movies.cpu().numpy(), (side, side)), shape))


def create_pca_projection(trainer: ClipTrainer, code_size: int, linear_codes: LinearCodes) -> MovieTransform:
    """Return a transform that projects each frame onto its first `code_size` principal components."""
    axes = linear_codes.principal_axes[:, :code_size]
    mean = trainer.statistics.mean.to(axes.device)
    return lambda movies: (mean + (movies.flatten(2) - mean) @ axes @ axes.T).clamp(0, 1).view_as(movies)


def train_pixel_autoencoder(
    trainer: ClipTrainer, code_size: int, linear_codes: LinearCodes, steps: int, progress: ProgressCallback
) -> MovieTransform:
    """Return a network with the Actor's architecture, initialized as PCA and trained on the pixels' squared error."""
    reducer = FrameReducer.from_pca(trainer, code_size, linear_codes)

    def compute_loss(movies: Tensor, _: Tensor) -> Tensor:
        return torch.nn.functional.mse_loss(reducer(movies), movies)

    trainer.train_network(reducer, compute_loss, trainer.original_indices, steps, progress)
    return reducer
