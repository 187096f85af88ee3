"""Phase retrieval with one free column of the transmission matrix for each pixel, and no output basis.

    frame / envelope = | gain · U W |² + background

U is the orthonormal basis of an `EigenSpace`. Shapes: K frames, N inputs, r input directions, P pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from models.core import compute
from models.core.compute import ProgressCallback, compute_squared_magnitude, join_complex, scale_progress
from models.core.matrix_products import ComplexMatrix, multiply_complex_matrices
from models.fiber.transmission import slm_response
from models.fiber.transmission.annealing import AnnealingSchedule, WeightFilter, anneal_weights
from models.fiber.transmission.input_space import EigenSpace
from models.fiber.transmission.objective import MAX_RESIDUAL_SIGMAS
from models.fiber.transmission.patch_filter import PatchFilter
from models.fiber.transmission.slm_response import ResponseType
from models.fiber.transmission.weight_space import PixelSpace
from models.modulation.encodings import InputEncoding


@dataclass(frozen=True)
class PixelFitOptions:
    """Constants of the fit of each pixel. Origin: empirical, on the emulator."""

    intensity_offset: float = 0.05  # of the mean intensity, added under the square root to model read noise
    max_background: float = 2.0  # relative to the envelope
    momentum: float = 0.6
    response_interval: int = 2  # steps between updates of the SLM's response
    annealing_step_count: int = 60
    annealing_smoothing: float = 0.7  # the patch filter's threshold while annealing
    max_start_count: int = 8  # random starts for each pixel, if there are few pixels
    max_start_pixels: int = 512  # limit on pixels times starts
    comparison_ridge: float = 0.03  # of the refinement of every start, before the best is kept
    comparison_step_count: int = 20  # of that refinement


OPTIONS = PixelFitOptions()
SCHEDULE = AnnealingSchedule((0.75, 0.1), 0.1, 2)  # empirical; the columns are noisier than with a basis


@dataclass(frozen=True)
class RefinementOptions:
    """The hyperparameters of a refinement, which `RefinementSelector` chooses on held-out frames."""

    is_independent: bool  # the fit starts from noise, and uses neither the output basis nor the input prior
    ridge: float  # the noise's variance over the variance by which the matrix may depart from the prior mean
    smoothing: float = 0.0  # the patch filter's threshold; 0 disables the filter
    response_type: ResponseType = "ideal"
    is_start_smoothed: bool = False  # an independent fit anneals with the patch filter


@dataclass(frozen=True)
class PixelData:
    """Frames on a set of pixels."""

    masks: Tensor  # (K, h, w) radians
    previous_masks: Tensor | None  # (K, h, w), if the SLM's response is to be estimated
    exposure: Tensor  # (K,)
    intensity: Tensor  # (K, P) counts over the envelope
    clipped: Tensor  # (K, P) booleans
    pixel_map: Tensor  # an image of each pixel's index, and -1 elsewhere
    encoding: InputEncoding

    def select_pixels(self, pixel_map: Tensor) -> "PixelData":
        """Return the data of a window of `self.pixel_map`, with its pixels renumbered in row-major order."""
        is_core = pixel_map >= 0
        index = pixel_map[is_core]
        renumbered = torch.where(is_core, is_core.flatten().cumsum(0).view_as(is_core) - 1, -1)
        return replace(self, intensity=self.intensity[:, index], clipped=self.clipped[:, index], pixel_map=renumbered)

    def index_table(self, table: Tensor) -> Tensor:
        """Return each input's (K, N) index into the flattened response `table`."""
        previous_masks = self.masks if self.previous_masks is None else self.previous_masks
        return slm_response.index_table(table, self.masks, previous_masks)


@dataclass(frozen=True)
class PixelFit:
    """The result of `refine_pixels`."""

    weights: Tensor  # (2, r, P), split into real and imaginary parts
    background: Tensor  # (P,) incoherent light over the envelope
    response: Tensor  # the table of `slm_response`
    squared_residual: Tensor  # (P,) sum of squared residuals


def retrieve_pixels(
    space: EigenSpace, data: PixelData, start: Tensor | int, progress: ProgressCallback, *, is_smoothed: bool
) -> Tensor:
    """Return (2, r, P) weights by annealed alternating projections. `start` is an estimate of them, or a seed.

    With `is_smoothed`, the patch filter couples neighbouring pixels. Without it, each pixel keeps the best of several
    starts. One start is a field of zero phase, as in GGS 2-1, which is the best if the unmodulated light is strong.
    """
    intensity, copy_count, extra_start = data.intensity.clamp(min=0), 1, start
    if is_smoothed:
        patches = PatchFilter(data.pixel_map, space.compute)
        smooth = partial(patches.filter_weights, threshold=OPTIONS.annealing_smoothing)
        return _anneal_pixels(space, intensity, start, smooth, progress)
    if isinstance(extra_start, int):
        copy_count = min(max(OPTIONS.max_start_pixels // intensity.shape[1], 1), OPTIONS.max_start_count)
        extra_start = space.adjoint(torch.stack([intensity.sqrt(), torch.zeros_like(intensity)]))
    annealed = _anneal_pixels(space, intensity.repeat(1, copy_count), start, None, scale_progress(progress, 0, 0.6))
    starts, start_count = torch.cat([annealed, extra_start], 2), copy_count + 1
    repeated = replace(data, intensity=intensity.repeat(1, start_count), clipped=data.clipped.repeat(1, start_count))
    options, step_count = RefinementOptions(True, OPTIONS.comparison_ridge), OPTIONS.comparison_step_count
    fit = refine_pixels(space, repeated, starts, options, step_count, scale_progress(progress, 0.6, 1))
    best = fit.squared_residual.view(start_count, -1).argmin(0)
    return torch.take_along_dim(fit.weights.unflatten(2, (start_count, -1)), best[None, None, None], 2)[:, :, 0]


def _anneal_pixels(
    space: EigenSpace, intensity: Tensor, start: Tensor | int, smooth: WeightFilter | None, progress: ProgressCallback
) -> Tensor:
    position, step_count = 0.5, OPTIONS.annealing_step_count // 2  # an estimate starts halfway through the schedule
    if isinstance(start, int):
        position, step_count = 0.0, OPTIONS.annealing_step_count
        start = compute.sample_normal(
            2, len(space.eigenvalues), intensity.shape[1], seed=start, device=intensity.device
        )
    schedule = SCHEDULE.select_span(position, 1, step_count)
    weights = anneal_weights(PixelSpace(space), intensity, start, schedule, progress, smooth)
    return _rescale_columns(weights, intensity)


def refine_pixels(
    space: EigenSpace,
    data: PixelData,
    start: Tensor,
    options: RefinementOptions,
    step_count: int,
    progress: ProgressCallback,
) -> PixelFit:
    """Minimise Σ (model amplitude - measured amplitude)² + ridge · ‖W - prior mean‖², from (2, r, P) `start`.

    The prior mean is `start`, or zero for an independent fit. Each frame's gain, each pixel's background and the SLM's
    response are fitted alongside. Residuals are limited to MAX_RESIDUAL_SIGMAS standard deviations.
    """
    context, (frame_count, pixel_count), offset = space.compute, data.intensity.shape, OPTIONS.intensity_offset
    measured = (data.intensity + offset).clamp_(min=0).sqrt_()
    prior_mean = torch.zeros_like(start) if options.is_independent else start
    ridge = options.ridge * space.eigenvalues.sum() / frame_count
    shrinkage = (space.eigenvalues / (space.eigenvalues + ridge))[:, None]
    patches = PatchFilter(data.pixel_map, context) if options.smoothing else None
    response = slm_response.create_table(options.response_type, start.device)
    indices = data.index_table(response) if response.numel() > 1 else None
    weights = previous = start
    background, gain, limit = start.new_zeros(pixel_count), start.new_ones(frame_count, 1), start.new_tensor(torch.inf)
    forward: Callable[[Tensor], Tensor] = space.forward
    squared_residual = torch.zeros_like(background)

    for step in range(step_count):
        extrapolated, previous = torch.lerp(previous, weights, 1 + OPTIONS.momentum), weights
        gradient, frame_sums = torch.empty_like(extrapolated), start.new_zeros(3, frame_count)
        input_gradient = None
        if indices is not None and step % OPTIONS.response_interval == 0:
            input_gradient = join_complex(start.new_zeros(2, frame_count, len(space.eigenvalues)))
        for pixels in context.split_rows(pixel_count, 2 * frame_count):
            progress()
            fields = forward(extrapolated[..., pixels]).float()
            amplitude = compute_squared_magnitude(fields).add_(background[pixels]).mul_(gain.square()).add_(offset)
            amplitude = amplitude.clamp_(min=offset / 4).sqrt_()
            residual = (measured[:, pixels] - amplitude).clamp_(-limit, limit)
            residual.masked_fill_(data.clipped[:, pixels] & (residual < 0), 0)  # a saturated pixel is a lower bound
            pairs = (residual, amplitude), (amplitude, amplitude), (residual, residual)
            frame_sums += torch.stack([torch.linalg.vecdot(*pair) for pair in pairs])
            if step == step_count - 1:
                squared_residual[pixels] = residual.square().sum(0)
            factor = residual.div_(amplitude)
            background[pixels] += 2 * factor.sum(0) / amplitude.square_().reciprocal_().sum(0)
            gradient[..., pixels] = space.adjoint(fields.mul_(factor))
            if input_gradient is not None:
                columns = join_complex(extrapolated[..., pixels])
                input_gradient += multiply_complex_matrices(join_complex(fields), columns.mH, context.dtype)

        weights = torch.lerp(prior_mean, unshrunk := extrapolated + gradient, shrinkage)
        weights = patches.filter_weights(weights, options.smoothing) if patches else weights
        background.clamp_(-offset / 2, OPTIONS.max_background)
        noise_variance = frame_sums[2].mean() / pixel_count
        gain, limit = _update_gain(gain, frame_sums, noise_variance), MAX_RESIDUAL_SIGMAS * noise_variance.sqrt()
        if indices is not None and input_gradient is not None:
            response = _update_response(space, response, indices, input_gradient, extrapolated)
            vectors = slm_response.apply_table(response, indices, space.inputs) @ space.weights_to_matrix
            forward = ComplexMatrix.from_complex(vectors, context.dtype).multiply
        progress((step + 1) / step_count, (noise_variance + 1e-12).log() / 2)
    # Shrinkage must not dim the predicted frames.
    weights = _rescale_columns(weights, compute_squared_magnitude(unshrunk))
    return PixelFit(weights, background, response, squared_residual)


def _rescale_columns(weights: Tensor, power: Tensor) -> Tensor:
    """Return (2, r, P) `weights`, with each pixel's squared norm scaled to the sum of its column of `power`."""
    return weights * (power.sum(0) / compute_squared_magnitude(weights).sum(0).clamp(min=1e-30)).sqrt()


def _update_gain(gain: Tensor, frame_sums: Tensor, noise_variance: Tensor) -> Tensor:
    """Return each frame's (K, 1) amplitude gain, shrunk towards 1 by as much of its variance as noise explains."""
    estimate = gain * (1 + frame_sums[0] / frame_sums[1])[:, None]
    deviation = estimate / estimate.mean() - 1
    signal_fraction = 1 - noise_variance / frame_sums[1].mean() / deviation.square().mean().clamp(min=1e-12)
    return (1 + deviation * signal_fraction.clamp(min=0)).clamp(0.3, 3)


def _update_response(space: EigenSpace, response: Tensor, indices: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
    """Return the `response` table after one Newton step.

    `gradient` is the (K, r) product of the fields' residual with the conjugate `weights`.
    """
    to_matrix, columns = space.weights_to_matrix[: indices.shape[1]], join_complex(weights)
    input_power = ((to_matrix @ (columns @ columns.mH)) * to_matrix.conj()).real.sum(1)
    input_gradient = (gradient @ to_matrix.mH) * space.inputs[:, : indices.shape[1]].conj()
    return slm_response.update_table(response, indices, input_gradient, input_power)
