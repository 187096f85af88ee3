"""Annealed alternating projections between the measured intensities and the fields that a matrix can produce.

Shapes: K frames, Q pixels, r weights in each of R columns. A position in the schedule runs from 0 (hot) to 1 (cold).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from models.core.compute import ProgressCallback
from models.fiber.transmission.weight_space import PixelSpace, WeightSpace

WeightFilter = Callable[[Tensor], Tensor]

# Origin of these constants: empirical, on the emulator.
MOMENTUM = 1.0
SOFTNESS_RANGE = 5.0, 0.75  # hot and cold v, relative to a pixel's mean intensity
ERROR_FRAME_COUNT = 16  # from which the reported loss is computed


@dataclass(frozen=True)
class AnnealingSchedule:
    """The settings of `anneal_weights`."""

    shrinkage_range: tuple[float, float]  # hot and cold noise, relative to the weighted mean prior variance
    equalization: float  # the strength of `InputSpace.equalize_weights`
    equalization_interval: int  # steps
    span: tuple[float, float] = (0, 1)  # the first and the last position
    step_count: int = 0

    def select_span(self, start: float, stop: float, step_count: int) -> "AnnealingSchedule":
        """Return this schedule with `step_count` steps from the position `start` to `stop`."""
        return replace(self, span=(start, stop), step_count=step_count)


def anneal_weights(
    space: WeightSpace | PixelSpace,
    intensity: Tensor,
    weights: Tensor,
    schedule: AnnealingSchedule,
    progress: ProgressCallback,
    smooth: WeightFilter | None = None,
) -> Tensor:
    """Return (2, r, R) `weights` after annealing towards the (K, Q) `intensity`, scaled to a norm of 1.

    A step maps each field E to E · y / √(y |E|² + v²). That approximates the posterior mean of a field of modulus √y
    whose estimate has the uncertainty v. A large v gives the power method of spectral initialisation, and a small v the
    standard projection. The prior then shrinks the result, most strongly at the start, so that the input directions
    with the most power converge first. `smooth` filters the weights after each step, for a space with no basis to
    couple the pixels. `weights` is overwritten.
    """
    mean = intensity.mean(0).clamp(min=1e-6)
    squared_softness = error = mean.new_zeros(())
    gain = feedback = output_gain = mean
    subspace = space

    def compute_factor(chunk: tuple[slice, slice], predicted: Tensor) -> Tensor:
        """A chunk that starts at the first frame estimates the statistics of its pixels, and later ones reuse them."""
        nonlocal error, gain, feedback, output_gain
        measured, is_first = intensity[chunk].to(predicted.dtype), not chunk[0].start
        if is_first:
            level = mean[chunk[1]].to(predicted.dtype)
            scale = measured.mean(0) / predicted.mean(0).clamp_(min=1e-20)  # matches each pixel's mean intensity
            gain, output_gain = scale / level.square(), scale.sqrt() / level
        factor = torch.addcmul(squared_softness, predicted * gain, measured).rsqrt_().mul_(measured)
        if is_first:
            predicted *= scale
            residual = predicted[:ERROR_FRAME_COUNT].sqrt() - measured[:ERROR_FRAME_COUNT].sqrt()
            error = residual.float().square_().mean() / level.float().mean()
            feedback = predicted.mul_(factor).mean(0) * (
                -subspace.input_space.onsager_coefficient * output_gain / level
            )
        return torch.addcmul(feedback, factor, output_gain, out=factor)

    weights /= torch.linalg.vector_norm(weights).clamp(min=1e-30)
    previous = weights.clone()
    for step, position in enumerate(np.linspace(*schedule.span, schedule.step_count).tolist()):
        ranges = schedule.shrinkage_range, SOFTNESS_RANGE
        shrinkage, softness = (hot * (cold / hot) ** position for hot, cold in ranges)
        squared_softness, subspace = mean.new_full((), softness**2), space.create_approximation(shrinkage)
        extrapolated, previous = previous.lerp_(weights, 1 + MOMENTUM), weights
        weights = subspace.project_weights(extrapolated, compute_factor, shrinkage)
        if smooth:
            weights = smooth(weights)
        # Without this, the hot steps would make all pixels converge to the same few input directions.
        if step % schedule.equalization_interval == 0:
            subspace.input_space.equalize_weights(weights, schedule.equalization)
        weights /= torch.linalg.vector_norm(weights).clamp(min=1e-30)
        progress((step + 1) / schedule.step_count, error.log() / 2)
    return weights
