"""Removal of the image's jitter from full camera frames, before a bench statistic compares them pixel by pixel.

Shifts are estimated in a window, so a steady megapixel camera costs little. Shapes: K frames of H × W camera pixels.
"""

import torch
from torch import Tensor

from models.core.metrics import compute_pearson
from models.fiber.diagnostics.bench_statistics import (
    find_brightest_window,
    remove_hot_pixels,
    remove_power_fluctuation,
)
from models.fiber.preprocessing import registration
from models.fiber.preprocessing.speckle_statistics import MAX_FFT_PIXELS, compute_core_brightness

SWEEP_STEP_COUNT, SWEEP_RIDGE = 3, 0.003  # the ridge fixes the shift that all frames share
# Origin of these four: empirical, on the emulator.
MAX_STEADY_RESIDUAL = 0.02  # of a sweep's variance; a sweep that fits this well is not shifted
MAX_RESIDUAL_RATIO = 0.8  # of the unexplained variance after and before the shifts; above it the frames have no jitter
MIN_MATCH_CORRELATION = 0.6  # of a shifted frame with its reference; below it they show different masks
MIN_HOT_PIXEL_RATIO = 3  # of a pixel's excess over its neighbours to the core's brightness


def estimate_jitter(frames: Tensor, references: Tensor) -> Tensor:
    """Return the (K, 2) shifts of `frames` from (K or 1, H, W) `references`, or zeros if they explain little."""
    frames, references = _crop_window(frames, references.expand_as(frames))
    shifts = _estimate_shifts(frames, references)
    aligned = registration.shift_frames(frames, -shifts)
    is_match = compute_pearson(aligned, references) > MIN_MATCH_CORRELATION
    before, after = ((1 - compute_pearson(images, references))[is_match].sum() for images in (frames, aligned))
    return shifts * is_match[:, None] * (after < MAX_RESIDUAL_RATIO * before)


def remove_jitter(frames: Tensor, references: Tensor) -> Tensor:
    """Return `frames` aligned with (K or 1, H, W) `references`. A frame that shows another mask is unchanged."""
    return undo_shifts(frames, estimate_jitter(frames, references))


def remove_sweep_jitter(frames: Tensor, phases: Tensor | None = None) -> Tensor:
    """Return the `frames` of a phase sweep with the shifts that best fit a + b cos θ + c sin θ, if they fit it better.

    `phases` are the (K,) assumed θ. Without them, the frames' first two principal components replace cos θ and sin θ.
    """
    window, mean = _crop_window(frames, frames.mean(0).expand_as(frames))
    before = _fit_sweep(window, phases)[0].square().sum()
    is_steady = before / (len(frames) - 3) < MAX_STEADY_RESIDUAL * (window - mean).square().sum() / len(frames)
    if is_steady or min(window.shape[1:]) < registration.MIN_SIDE_PX:
        return frames
    shifts, identity = _estimate_shifts(window, mean), torch.eye(2 * len(frames), dtype=torch.float64)
    aligned = registration.shift_frames(window, -shifts)
    residual, projector = _fit_sweep(aligned, phases)
    for _ in range(SWEEP_STEP_COUNT):  # Gauss-Newton on all shifts at once: the mean frame is a biased reference
        slopes = registration.compute_shift_slopes(aligned).flatten(2).double()
        normal = (slopes.flatten(0, 1) @ slopes.flatten(0, 1).T) * projector.contiguous().kron(projector.new_ones(2, 2))
        normal += (SWEEP_RIDGE * normal.diagonal().mean() + 1e-30) * identity
        shifts += torch.linalg.solve(normal, (slopes @ residual[..., None]).flatten()).view(-1, 2).float()
        aligned = registration.shift_frames(window, -shifts)
        residual, projector = _fit_sweep(aligned, phases)
    return undo_shifts(frames, shifts * (residual.square().sum() < MAX_RESIDUAL_RATIO * before))


def undo_shifts(frames: Tensor, shifts: Tensor) -> Tensor:
    """Return `frames` moved by the negative of the (K, 2) `shifts`. Hot pixels stay at their indices."""
    if not shifts.any():
        return frames
    hot_counts, chunk_size = _estimate_hot_counts(frames.mean(0)), max(1, MAX_FFT_PIXELS // frames[0].numel())
    chunks = zip(frames.split(chunk_size), shifts.split(chunk_size), strict=True)
    shifted = (registration.shift_frames(_fill_negative_outliers(chunk - hot_counts), -rows) for chunk, rows in chunks)
    return torch.cat(list(shifted)).add_(hot_counts)


def _estimate_shifts(frames: Tensor, references: Tensor) -> Tensor:
    """Return the (K, 2) shifts of `frames`, or zeros if they have too few pixels."""
    if min(frames.shape[1:]) < registration.MIN_SIDE_PX:
        return frames.new_zeros(len(frames), 2)
    return registration.estimate_shifts(frames, references).nan_to_num()


def _crop_window(frames: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    """Return the brightest window of both stacks, without hot pixels."""
    mean = references.mean(0)
    spans = find_brightest_window(mean)
    hot_counts = _estimate_hot_counts(mean[*spans])
    frames, references = (_fill_negative_outliers(images[:, *spans] - hot_counts) for images in (frames, references))
    return frames, references


def _estimate_hot_counts(mean: Tensor) -> Tensor:
    """Return the excess counts of the hot pixels of the (H, W) `mean` frame, and zeros elsewhere."""
    smoothed = remove_hot_pixels(mean)
    excess = mean - smoothed
    return excess * (excess > MIN_HOT_PIXEL_RATIO * compute_core_brightness(smoothed.clamp(min=0)))


def _fill_negative_outliers(frames: Tensor) -> Tensor:
    """Interpolate the counts far below the noise floor: hot pixels, after a dark frame of a longer exposure."""
    floor = frames.flatten(1).kthvalue(1 + frames[0].numel() // 20).values.clamp(max=0)
    is_outlier = frames < 4 * floor[:, None, None] - 1e-3 * frames.amax((1, 2), keepdim=True)
    if not is_outlier.any():
        return frames
    neighbours = torch.nn.functional.avg_pool2d(frames.masked_fill(is_outlier, 0), 3, 1, 1) * (9 / 8)
    return neighbours.where(is_outlier, frames)


def _fit_sweep(frames: Tensor, phases: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the (K, H · W) residual of the fit of `remove_sweep_jitter`, and the (K, K) projector that gives it."""
    mean = frames.flatten(1).mean(0)
    changes = remove_power_fluctuation(frames.flatten(1) - mean, mean).double()
    if phases is None:
        columns = torch.linalg.eigh(changes @ changes.T).eigenvectors[:, -2:]
    else:
        columns = torch.stack([phases.cos(), phases.sin()], 1).double()
    design = torch.cat([torch.ones_like(columns[:, :1]), columns], 1)
    projector = torch.eye(len(frames), dtype=design.dtype) - design @ torch.linalg.pinv(design)
    return projector @ changes, projector
