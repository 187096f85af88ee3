"""Estimation of the change from a known matrix, by message passing between the frames and a Gaussian prior.

The change is a Gaussian process in time, so each frame of a moving fiber constrains the matrix at its own time.
Its fields are U W Q B, with U from the frames' Gram matrix, Q from the `Eigenchannels`, the output basis B and
independent weights W. The algorithm is vector approximate message passing, VAMP (Schniter, Rangan and Fletcher, 2016).

Shapes: K frames, N inputs, M eigenchannels, D uncertain input directions, S incoherent channels, R coefficients of all
of them, P core pixels.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from models.core import compute
from models.core.compute import ProgressCallback, join_complex, split_complex, sum_channel_intensities
from models.core.matrix_products import multiply_complex_matrices
from models.fiber.tracking.eigenchannels import Eigenchannels, OutputPrior


@dataclass(frozen=True)
class VampOptions:
    """Constants of the solver. Origin: empirical, on the emulator."""

    damping: float = 0.7  # weight of a new message against the previous one
    min_field_variance: float = 0.005  # final variance floor of a field, relative to the mean intensity
    min_noise_variance: float = 0.003  # of a measured amplitude, relative to the mean intensity
    linear_drift_fraction: float = 0.65  # of a drift's variance that is linear in time; the rest is a random walk
    update_interval: int = 4  # steps between updates of the noise variance, and of the prior of a lossless fiber
    lossless_step: float = 0.6  # fraction of the way that such an update moves the prior mean to a lossless matrix
    lossless_variance_factor: float = 0.8  # by which it multiplies the prior variance


OPTIONS = VampOptions()


@dataclass(frozen=True)
class AmplitudeObservations:
    """Input fields and the output amplitudes that were measured for them."""

    inputs: Tensor  # (K, N + 1) fields, scaled by √exposure
    amplitude: Tensor  # (K, P) square root of the counts over the basis's scale, with the pixel blur removed
    clipped: Tensor  # (K, P) booleans: the saturated pixels
    bad_pixels: Tensor  # (P,) booleans

    @property
    def is_invalid(self) -> Tensor:
        """(K, P) booleans: the saturated and the bad pixels."""
        return self.clipped | self.bad_pixels


@dataclass(frozen=True)
class TemporalPrior:
    """The covariance of the change between the times of the K frames and, in the last row, the current time."""

    covariance: Tensor  # (K + 1, K + 1), relative to the matrix's variance

    @staticmethod
    def from_drift(jump: float, times: Tensor, drift: float) -> "TemporalPrior":
        """Return the prior of a `jump` before all frames, plus a `drift` while their (K,) `times` run from 0 to 1.

        `jump` and `drift` are losses of speckle correlation.
        """
        times, linear = torch.cat([times, times.new_ones(1)]), OPTIONS.linear_drift_fraction
        column, row = times[:, None], times[None]
        return TemporalPrior(jump + drift * (linear * column * row + (1 - linear) * column.minimum(row)))


class VampSolver:
    """The posterior of the change. Call `run_iterations`, then `compute_matrix` and `compute_uncertainty_factor`."""

    def __init__(
        self,
        channels: Eigenchannels,
        outputs: OutputPrior,
        observations: AmplitudeObservations,
        prior_mean: Tensor,
        uncertainty_factor: Tensor,
        prior: TemporalPrior,
        progress: ProgressCallback,
    ) -> None:
        """`prior_mean` is the (N + 1, R) matrix expected before these frames. `uncertainty_factor` is its error."""
        self._channels, self._observations, self._prior_mean, self._prior = channels, observations, prior_mean, prior
        self._multiply = partial(multiply_complex_matrices, dtype=channels.compute.dtype)
        self._outputs = outputs
        # Covariance factors of the two parts of the change: the deformation, and the static error of `prior_mean`.
        self._roots = channels.inputs, uncertainty_factor
        self._root_widths = [root.shape[1] for root in self._roots]
        self._root_scales = float(prior.covariance[-1, -1]) ** 0.5, float(channels.norm)  # at the current time
        self._dynamic, self._static = (multiply_complex_matrices(observations.inputs, root) for root in self._roots)
        self._static *= channels.norm
        gram = (self._dynamic @ self._dynamic.mH) * prior.covariance[:-1, :-1] + self._static @ self._static.mH
        values, vectors = compute.run_cancellable(lambda: torch.linalg.eigh(gram), progress)
        is_kept = values > 1e-4 * values[-1]
        self._eigenvalues, self._eigenvectors = values[is_kept], vectors[:, is_kept]
        self._variance = self._eigenvalues[:, None] * outputs.variance

    def run_iterations(
        self, step_count: int, temperature: float, progress: ProgressCallback, *, is_lossless: bool = False
    ) -> None:
        """Run `step_count` iterations, annealing a floor on the fields' variance from `temperature` times the prior's.

        `is_lossless` assumes that the fiber conserves power, which helps if the frames do not probe every channel.
        """
        channels, observations, multiply = self._channels, self._observations, self._multiply
        basis, dtype, frame_count = channels.basis, channels.compute.dtype, len(observations.inputs)
        functions, pixel_count = basis.functions.to_dtype(dtype), observations.amplitude.shape[1]
        envelope, channel_count = basis.envelope / basis.scale, channels.channel_count
        envelope, level = (envelope / envelope.mean()).to(dtype), observations.amplitude.square().mean() / channel_count
        leverage = self._eigenvectors.abs().square() / (pixel_count * channel_count)
        amplitude = observations.amplitude.to(dtype)
        expected = coefficients = multiply_complex_matrices(observations.inputs, self._prior_mean)
        # The extrinsic messages: each frame's field variance from the prior and the other frames, and the fields that
        # its own pixels imply, which have the variance `message_variance`.
        variance = prior_variance = leverage @ self._variance.sum(1)
        pixel_message = amplitude.new_zeros(2, frame_count, channel_count, pixel_count)
        onsager, message_variance, noise = torch.zeros_like(variance), level, OPTIONS.min_noise_variance * level
        final_floor = (OPTIONS.min_field_variance * level).minimum(prior_variance)
        for step in range(step_count):
            fraction, damping = step / max(step_count - 1, 1), OPTIONS.damping if step else 1.0
            is_update_step = step % OPTIONS.update_interval == 0
            variance = variance.maximum((temperature * prior_variance) ** (1 - fraction) * final_floor**fraction)
            message = split_complex(coefficients).to(dtype)
            variance_ratio, squared_error = torch.empty_like(variance), torch.zeros_like(level)
            # The nonlinear half: condition each field on its measured modulus.
            for rows in channels.compute.split_rows(frame_count, 2 * pixel_count * channel_count):
                progress()
                fields = estimate = functions.expand(message[:, rows])
                if is_update_step:
                    squares = (amplitude[rows] - sum_channel_intensities(fields).sqrt_()).square_()
                    squared_error += squares.mean(1).float().sum() / frame_count
                feedback = onsager[rows, None, None].to(dtype)
                fields = fields.addcmul(feedback, pixel_message[:, rows], value=-1).div_(1 - feedback)
                field_variance = variance[rows, None].to(dtype) * envelope
                invalid_masks = observations.clipped[rows], observations.bad_pixels
                factor, ratio = _condition_on_modulus(fields, field_variance, amplitude[rows], noise, *invalid_masks)
                variance_ratio[rows], ratio = ratio, ratio[:, None].to(dtype)
                fields.mul_(factor.sub_(ratio).div_(1 - ratio)[:, None])
                # Only the change is projected, so that what the functions have outside the core stays as it is.
                message[:, rows] += functions.project(pixel_message[:, rows].lerp_(fields, damping) - estimate)
            message_variance = message_variance.lerp((variance * variance_ratio / (1 - variance_ratio)).mean(), damping)
            if is_update_step:
                noise = squared_error.maximum(OPTIONS.min_noise_variance * level)
                if is_lossless and step >= step_count // 3:
                    lossless = channels.project_towards_lossless(self.compute_matrix())
                    self._prior_mean = self._prior_mean.lerp(lossless, OPTIONS.lossless_step)
                    expected = multiply(observations.inputs, self._prior_mean)
                    self._variance = self._variance * OPTIONS.lossless_variance_factor
            # The linear half: a Wiener filter in the coordinates in which the prior is diagonal.
            self._gain = self._variance / (self._variance + message_variance)
            innovation = multiply(self._eigenvectors.mH, join_complex(message) - expected)
            self._weights = self._outputs.filter_rows(innovation, self._gain, dtype)
            coefficients = expected + multiply(self._eigenvectors, self._weights)
            onsager = (leverage @ self._gain.sum(1)).clamp(max=0.9)
            variance = message_variance * onsager / (1 - onsager)
            progress((step + 1) / step_count, (squared_error / level).log() / 2 if is_update_step else None)

    def compute_matrix(self) -> Tensor:
        """Return the posterior mean of the (N + 1, R) matrix at the current time."""
        change = self._multiply(self._multiply_root(self._covariance / self._eigenvalues), self._weights)
        return change.add_(self._prior_mean)

    def compute_uncertainty_factor(self) -> Tensor:
        """Return an (N + 1, M + D) factor of the posterior covariance over inputs, as `Transmission` takes it."""
        explained = self._covariance * (self._gain @ self._outputs.variance / self._eigenvalues).sqrt()
        values, vectors = torch.linalg.eigh(explained.mH @ explained)
        explained = explained @ (vectors / (1 + (1 - values).clamp(min=0).sqrt()).sqrt())
        factor = self._multiply(self._multiply_root(explained / -self._channels.norm), explained.mH)
        for part, root, scale in zip(factor.split(self._root_widths, 1), self._roots, self._root_scales, strict=True):
            part.add_(root, alpha=scale / float(self._channels.norm))
        return factor

    def _multiply_root(self, columns: Tensor) -> Tensor:
        """Return the (N + 1, M + D) factor of the current change's prior times `columns`, without forming it."""
        parts = zip(self._roots, self._root_scales, columns.split(self._root_widths), strict=True)
        dynamic, static = (self._multiply(root, scale * part) for root, scale, part in parts)
        return dynamic.add_(static)

    @cached_property
    def _covariance(self) -> Tensor:
        """The covariance of the weights of `_multiply_root` with U's coordinates."""
        covariance = self._prior.covariance[-1]
        dynamic = self._dynamic.mH @ (covariance[:-1, None] / covariance[-1].sqrt() * self._eigenvectors)
        return torch.cat([dynamic, self._static.mH @ self._eigenvectors])


def _condition_on_modulus(
    fields: Tensor, variance: Tensor, amplitude: Tensor, noise: Tensor, clipped: Tensor, bad_pixels: Tensor
) -> tuple[Tensor, Tensor]:
    """Condition split (2, k, S, P) Gaussian `fields` of `variance` on their norm `amplitude`, of variance `noise`.

    Return the (k, P) factor from `fields` to their posterior mean, and the (k,) ratio of posterior to prior variance.
    """
    modulus, count = sum_channel_intensities(fields).add_(1e-12).sqrt_(), fields.shape[2]
    total = variance + noise
    weight = (variance / total).masked_fill_(bad_pixels | (clipped & (modulus > amplitude)), 0)
    concentration = (amplitude * modulus).div_(total).mul_(2)  # of the direction's von Mises-Fisher distribution
    # The ratio of Bessel functions I_S / I_(S-1), to within 0.02.
    bessel_ratio = concentration / concentration.square().add_((count + 0.5) ** 2).sqrt_().add_(count - 0.5)
    phase_variance = (1 - bessel_ratio.square()).mul_(amplitude.square()).div_(count * total)
    ratio = 1 + phase_variance.sub_(1).mul_(weight).mean(1, dtype=torch.float32)
    return bessel_ratio.mul_(amplitude).div_(modulus).sub_(1).mul_(weight).add_(1), ratio.clamp(0.05, 0.85)
