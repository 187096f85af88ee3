"""What varies between consecutive frames of one mask: the laser's power, the image's position and the speckle itself.

Shapes: K frames of H × W camera pixels, P core pixels.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from models.fiber.diagnostics import jitter

COMPONENT_COUNT = 4  # principal components that can be speckle: flicker has one, pointing two, and drift one
MIN_REGRESSED_JITTER_PX = 0.1  # a smaller shift may be a side effect of the change of speckle; empirical


@dataclass(frozen=True)
class Fluctuations:
    """The variation between frames of one mask. Camera noise and slow drift are excluded."""

    power_std: float  # relative
    jitter_px: float  # standard deviation along one axis
    speckle_variance: float  # of the change of speckle, over the mean squared count
    mean_count: float


def measure_fluctuations(frames: Tensor, core: Tensor) -> Fluctuations:
    """Return the fluctuations of 12 or more consecutive (K, H, W) `frames` of one mask, on the (P,) `core` indices."""
    shifts = jitter.estimate_jitter(frames, frames[len(frames) // 2][None])
    jitter_px = float(_compute_white_variance(shifts).mean().sqrt())
    pixels = jitter.undo_shifts(frames, shifts).flatten(1)[:, core].double()
    mean = pixels.mean(0)
    gains = (pixels.sum(1) / mean.sum().clamp(min=1e-30)).clamp(min=1e-3)
    residual = pixels / gains[:, None] - mean
    # Interpolating undersampled speckle leaves an error that follows the shift.
    regressors = [torch.ones_like(gains), *(shifts.T.double() if jitter_px > MIN_REGRESSED_JITTER_PX else ())]
    design = torch.stack(regressors, 1)
    residual -= design @ (torch.linalg.pinv(design) @ residual)

    # Camera noise spreads evenly over the principal components, and a change of speckle lies in the first few.
    values, vectors = torch.linalg.eigh(residual @ residual.T / len(core))
    rank = len(frames) - len(regressors)
    noise_edge = values[-rank:-COMPONENT_COUNT].median() * (1 + 2 * math.sqrt(rank / len(core))) ** 2
    amplitudes = vectors[:, -COMPONENT_COUNT:] * (values[-COMPONENT_COUNT:] - noise_edge).clamp(min=0).sqrt()
    variance = _compute_white_variance(amplitudes).sum() * (len(frames) - 1) / rank
    speckle_variance = float(variance / mean.square().mean().clamp(min=1e-30))
    return Fluctuations(float(gains.std()), jitter_px, speckle_variance, float(mean.mean()))


def estimate_flicker(correlation_loss: float, flat_gain: float) -> float:
    """Return the stroke's relative standard deviation that lowers a random mask's repeatability by `correlation_loss`.

    A relative change f of phases that are uniform over 2π changes the field by a variance of f² π² / 3. Of that, f² is
    a plane wave, which the fiber transmits `flat_gain` times better than a random mask.
    """
    return math.sqrt(max(correlation_loss, 0) / (2 * (math.pi**2 / 3 - 1 + flat_gain)))


def estimate_pointing_rad(correlation_loss: float) -> float:
    """Return the standard deviation of a tilt along each axis, as its phase at the edge of a uniformly filled core."""
    return math.sqrt(-math.log(1 - min(correlation_loss, 0.95)))


def _compute_white_variance(series: Tensor) -> Tensor:
    """Return the variance of each column of `series`, or less if a smooth trend dominates it.

    The second differences of independent values have 6 times their variance. A limit of twice that leaves them exact.
    """
    return torch.minimum(series.var(0), series.diff(2, 0).square().mean(0) / 3)
