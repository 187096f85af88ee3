"""Estimation of an SLM's grey-to-phase curve from speckle.

Some inputs share one grey level while the others are constant. Each pixel's intensity is then a + b cos θ + c sin θ,
with θ the phase of that level. So for any fiber the frames lie on an ellipse, and their angles on it are the phases.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor

from models.fiber.diagnostics.bench_statistics import remove_power_fluctuation

PhaseArray = NDArray[np.floating[Any]]
# Origin of these constants: empirical, on the emulator.
MAX_RELATIVE_RESIDUAL = 0.025  # of the ellipse's squared radius; corresponds to a stroke error of about 5%
MAX_SWEEP_DIFFERENCE_RAD = 0.15  # rms, between the rising and the falling sweep
MAX_SWEEP_NOISE_RAD = 0.05  # rms of the independent part of that difference, above which sweeps are averaged
MAX_AXIS_DIFFERENCE = 0.15  # approximate and relative: b and c are independent speckles of equal brightness


def _center_frames(frames: Tensor) -> Tensor:
    mean = frames.mean(0)
    return remove_power_fluctuation(frames - mean, mean).double()


def matches_phases(frames: Tensor, phases: PhaseArray, noise: float) -> bool:
    """Return whether five or more (K, P) `frames` fit the (K,) `phases`. `noise` is a frame's noise variance."""
    design = torch.from_numpy(np.stack([np.ones_like(phases), np.cos(phases), np.sin(phases)], 1))
    changes = _center_frames(frames)
    residual = changes - design @ (torch.linalg.pinv(design) @ changes)
    residual_variance = float(residual.square().mean(1).sum()) / (len(frames) - 3)
    return residual_variance <= MAX_RELATIVE_RESIDUAL * float(changes.square().mean()) + 1.3 * noise


def needs_averaging(frames: Tensor) -> bool:
    """Return whether (2K, P) `frames`, as for `estimate_phases`, differ between the sweeps by independent errors.

    Flicker gives such errors in the plane of the ellipse. Drift and a slow response vary smoothly, and do not count.
    """
    changes = _center_frames(frames)
    values, vectors = torch.linalg.eigh(changes @ changes.T)
    points = vectors[:, -2:] * (values[-2:] * len(frames) / values[-2:].sum().clamp(min=1e-30)).sqrt()
    upward, downward = points.chunk(2)
    error_rad = ((upward - downward.flip(0)).diff(2, 0).square().sum(1).mean() / 6).sqrt()
    return bool(error_rad > MAX_SWEEP_NOISE_RAD and values[-2:].sum() > 0.5 * values.sum())


def estimate_phases(frames: Tensor) -> PhaseArray | None:
    """Return (K,) rising phases from 0, from (2K, P) `frames` of K rising grey levels and then the same falling.

    Return None if the frames do not lie on an ellipse, or if the two sweeps disagree.
    """
    changes = _center_frames(frames)
    values, vectors = torch.linalg.eigh(changes @ changes.T)
    if values[-2] <= 3 * values[-3]:
        return None
    points = (vectors[:, -2:] * (values[-2:] * len(frames) / values[-2:].sum()).sqrt()).numpy()
    circle = np.linalg.lstsq(np.c_[2 * points, np.ones(len(points))], np.square(points).sum(1))[0]

    def map_to_circle(parameters: PhaseArray) -> PhaseArray:
        stretch, shear = parameters[2:]
        return np.asarray((points - parameters[:2]) @ np.array([[1 + stretch, shear], [shear, 1 - stretch]]))

    def compute_radial_errors(parameters: PhaseArray) -> PhaseArray:
        radii = np.hypot(*map_to_circle(parameters).T)
        return np.asarray(radii - radii.mean())

    def compute_residuals(parameters: PhaseArray, weight: float) -> PhaseArray:
        return np.concatenate([compute_radial_errors(parameters), weight * parameters[2:]])

    parameters = np.r_[circle[:2], 0, 0]
    for _ in range(3):  # The scatter weights the prior of a circle against the points, which matters on a short arc.
        weight = (compute_radial_errors(parameters).std() + 0.02) / MAX_AXIS_DIFFERENCE
        parameters = np.asarray(optimize.leastsq(compute_residuals, parameters, (weight,), full_output=True)[0])
    upward, downward = np.split(np.unwrap(np.arctan2(*map_to_circle(parameters).T)), 2)
    increments = np.diff(upward + downward[::-1]) / 2
    increments *= math.copysign(1, np.median(increments))  # intensity does not determine the sign
    is_drop = increments < -0.3
    rising = np.maximum.accumulate(np.r_[0, (increments + 2 * np.pi * is_drop).cumsum()])  # one drop is a 2π wrap
    is_consistent = np.std(upward - downward[::-1]) < MAX_SWEEP_DIFFERENCE_RAD and is_drop.sum() <= 1
    return rising if is_consistent and compute_radial_errors(parameters).std() < 0.15 else None
