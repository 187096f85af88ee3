"""The field VAE's cold start: joint phase retrieval of all pixels by annealing, and the removal of phase vortices.

Shapes: K frames, Q pixels of `BasisFunctions.downsample_functions`, r weights in each of R columns.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from models.core.compute import ProgressCallback, run_cancellable, scale_progress, sum_channel_intensities
from models.fiber.transmission.annealing import AnnealingSchedule, anneal_weights
from models.fiber.transmission.basis import OutputBasis
from models.fiber.transmission.gauge import estimate_phase_gauge
from models.fiber.transmission.weight_space import WeightSpace

# Origin: empirical, on the emulator. More equalization needs extra frames behind a polariser, but both polarisations
# together are nearly unitary.
SCHEDULE, MULTICHANNEL_SCHEDULE = AnnealingSchedule((1.0, 0.06), 0.2, 4), AnnealingSchedule((0.75, 0.06), 0.22, 2)


@dataclass(frozen=True)
class PhaseRetrievalOptions:
    """Constants of the annealing and of the removal of phase vortices. Origin: empirical, on the emulator."""

    step_count: int = 82  # with one frame for each independent field; inversely proportional to the number of frames
    step_count_range: tuple[int, int] = (40, 100)
    flattening_position: float = 0.6  # in the schedule, at which a cold start has formed its vortices
    hot_step_fraction: float = 0.75  # of its steps, that come before that position
    cold_stop: float = 0.85  # position at which it ends, as the fit then continues with a sharper prior
    reheat_start: float = 0.7  # position from which a reheat starts
    reheat_step_fraction: float = 0.2  # steps of a reheat, relative to those of the cold start
    max_error_ratio: float = 1.015  # of the errors after and before a removal of vortices, for it to be accepted
    max_verified_dimension: int = 500  # independent fields; with more, a fiber has no vortices of its own to test for
    min_reheat_step_count: int = 12  # fewer can leave a phase twist that a gauge strength of 1 does not detect
    # For each attempt to remove vortices: the gauge's strength, and the least slope of a vortex in radians per pixel.
    # The basis hides up to half the slope of a tight twist or one at the edge, hence the strength of 2.
    vortex_attempts: tuple[tuple[float, float], ...] = ((2.0, 0.5), (1.0, 0.3)) * 3


OPTIONS = PhaseRetrievalOptions()


def retrieve_weights(
    space: WeightSpace, basis: OutputBasis, intensity: Tensor, seed: int, progress: ProgressCallback
) -> Tensor:
    """Return a first estimate of the (2, r, R) weights whose fields have the (K, Q) `intensity`, from a random start.

    `reheat_weights` completes it.
    """
    schedule, step_count = _get_schedule(space), _count_steps(space, basis)
    coarse = _downsample_space(space, intensity)
    weights = space.input_space.sample_weights(len(space.variance), seed).mul_(space.variance.sqrt())
    fraction, position = OPTIONS.hot_step_fraction, OPTIONS.flattening_position
    hot = schedule.select_span(0, position, round(fraction * step_count))
    weights = anneal_weights(coarse, intensity, weights, hot, scale_progress(progress, 0, fraction))
    if space.channel_count == 1:
        flatten = partial(_flatten_phase, space, basis, weights, OPTIONS.vortex_attempts[0][0])
        weights, _ = run_cancellable(flatten, progress)
        del flatten
    cold = schedule.select_span(position, OPTIONS.cold_stop, step_count - hot.step_count)
    weights = anneal_weights(coarse, intensity, weights, cold, scale_progress(progress, fraction, 1))
    return space.normalize_weights(weights)


def reheat_weights(
    space: WeightSpace, basis: OutputBasis, intensity: Tensor, weights: Tensor, progress: ProgressCallback
) -> Tensor:
    """Return the estimate `weights` after at least one more annealing towards the (K, Q) `intensity`.

    Phase vortices are removed wherever that does not worsen the fit. `weights` may be overwritten.
    """
    step_count = max(round(OPTIONS.reheat_step_fraction * _count_steps(space, basis)), OPTIONS.min_reheat_step_count)
    coarse = _downsample_space(space, intensity)

    def reheat(start: Tensor, reheat_progress: ProgressCallback, step_count: int = step_count) -> Tensor:
        schedule = _get_schedule(space).select_span(OPTIONS.reheat_start, 1, step_count)
        return anneal_weights(coarse, intensity, start, schedule, reheat_progress)

    if space.channel_count > 1:  # a vortex of one channel unwinds by exchanging light with another
        return space.normalize_weights(reheat(weights, progress, 3 * step_count))
    error, was_rejected = None, False
    has_few_modes = basis.functions.dimension <= OPTIONS.max_verified_dimension
    for attempt, (strength, min_slope) in enumerate(OPTIONS.vortex_attempts):
        flat, max_slope = run_cancellable(partial(_flatten_phase, space, basis, weights, strength), progress)
        if max_slope < min_slope:
            weights = weights if attempt else reheat(flat, progress)
            break
        if has_few_modes and error is None:  # errors are comparable only after the same annealing
            weights = reheat(weights, scale_progress(progress, 0, 0.5))
            error = _compute_modulus_error(coarse, intensity, weights)
        flat = reheat(flat, scale_progress(progress, 1 - 0.5 ** (attempt + 1), 1 - 0.5 ** (attempt + 2)))
        if error is None:
            weights = flat
            continue
        # A fiber with a few dominant modes has vortices of its own, and removing those worsens the fit.
        trial_error = _compute_modulus_error(coarse, intensity, flat)
        is_rejected = trial_error > OPTIONS.max_error_ratio * error
        if is_rejected and was_rejected:
            break
        if not is_rejected:
            weights, error = flat, trial_error
        was_rejected = is_rejected
    return space.normalize_weights(weights)


def _downsample_space(space: WeightSpace, intensity: Tensor) -> WeightSpace:
    return replace(space, functions=space.functions.downsample_functions(), pixel_count=intensity.shape[1])


def _get_schedule(space: WeightSpace) -> AnnealingSchedule:
    return SCHEDULE if space.channel_count == 1 else MULTICHANNEL_SCHEDULE


def _count_steps(space: WeightSpace, basis: OutputBasis) -> int:
    fields_per_frame = space.channel_count * basis.functions.dimension / space.input_space.frame_count
    return int(np.clip(OPTIONS.step_count * fields_per_frame, *OPTIONS.step_count_range))


def _compute_modulus_error(space: WeightSpace, intensity: Tensor, weights: Tensor) -> float:
    """Return the mean squared error of the moduli of `weights`, with each pixel normalised to a mean intensity of 1."""
    sums = intensity.new_zeros(2, intensity.shape[1])
    for frames, fields in space.iter_fields(space.input_space.forward(weights)):
        predicted = sum_channel_intensities(fields).float()
        sums += torch.stack([predicted.sum(0), predicted.mul_(intensity[frames]).sqrt_().sum(0)])
    norms = (sums[0] * intensity.sum(0)).sqrt()
    return float((2 - 2 * sums[1] / norms)[norms > 0].mean())


def _flatten_phase(space: WeightSpace, basis: OutputBasis, weights: Tensor, strength: float) -> tuple[Tensor, float]:
    """Return `weights` with each pixel's phase aligned to its neighbours', and the largest slope removed.

    The slope is in radians per pixel. Regions that converge independently meet in phase vortices, which no local step
    removes and which leave dark holes in every image.
    """
    fields = torch.complex(*basis.functions.expand(space.input_space.sample_fields(weights)))[:, 0]
    rotation, max_slope = estimate_phase_gauge(fields, basis.core_mask, basis.envelope > 0.25 * basis.scale, strength)
    cosine, sine = basis.functions.pad_values(torch.stack([rotation.real, rotation.imag]))
    flat, sine = torch.empty_like(weights), torch.stack([-sine, sine])[:, None, None]
    for rows in space.compute.split_rows(weights.shape[1], 4 * space.pixel_count):
        fields = space.functions.expand(weights[:, rows])
        flat[:, rows] = space.functions.project(fields.flip(0).mul_(sine).addcmul_(fields, cosine))
    return flat, max_slope
