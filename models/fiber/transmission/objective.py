"""The field VAE's objective, the β-weighted ELBO of the paper's Eq. 2.

Shot noise has a variance proportional to the intensity, so √(y + c) has a constant one, σ². The offset c models read
noise. With I(z) the decoder's intensity,

    √(y + c) ~ N(√(I(z) + c), σ²),    z ~ N(0, 1).

Training alternates: the encoder gives the optimal q(z | frame, mask), then `optimize_weights` updates the matrix.
Shapes: K frames, P core pixels, r input directions, R basis functions of all channels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, sum_channel_intensities
from models.fiber.base import BinnedBatch
from models.fiber.transmission.basis import OutputBasis
from models.fiber.transmission.encoder import BACKGROUND, GAIN, SHIFT, EncodedFrames, FrameEncoder
from models.fiber.transmission.weight_space import WeightSpace

MAX_RESIDUAL_SIGMAS = 5.0  # residuals are clamped at this many σ, as in a Huber loss
MIN_NOISE_VARIANCE = 1e-5  # σ², relative to the mean intensity


@dataclass(frozen=True)
class ElboOptions:
    """Constants of the proximal gradient steps. Origin: empirical, on the emulator."""

    momentum: float = 0.9
    step_size: float = 1.3
    prior_weight: float = 2.2  # times σ². More shrinks a matrix too far in low light.


OPTIONS = ElboOptions()


@dataclass(frozen=True)
class SensorModel:
    """The camera parameters that all frames share, in units of the scaled intensity."""

    gain: float  # of the frames over the prediction; the weights absorb it, so that z has a mean of 0
    background: float  # counts
    blur: float  # weight of the intensity's Laplacian, which models the averaging over a pixel's area
    offset: float  # c
    noise_variance: float  # σ²


class ElboObjective:
    """The ELBO as a function of the matrix's weights, with the encoder's posterior fixed."""

    def __init__(
        self, space: WeightSpace, weights: Tensor, encoder: FrameEncoder, data: BinnedBatch, bad_pixels: Tensor
    ) -> None:
        """Fit the sensor model and run the `encoder` on `data`, at `weights`. `bad_pixels` are (P,) booleans."""
        basis, self._space = encoder.basis, space
        self._level = float((basis.envelope / basis.scale).mean())
        coefficients = space.input_space.forward(weights)

        def get_frames(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            """Return the (k, P) predicted and measured intensity of `rows`, and the saturated pixels."""
            predicted = sum_channel_intensities(basis.functions.expand(coefficients[:, rows].float()))
            frames, clipped = (basis.to_core(images[rows]) for images in (data.frames, data.clipped))
            return predicted, frames.div_(basis.scale), clipped

        sampled = slice(None, None, max(1, len(data) // 96))
        intensity, frames, clipped = get_frames(sampled)
        is_valid = ~(clipped | bad_pixels)
        # Jitter would be mistaken for blur and noise, so the sensor is fitted to frames without it.
        encoded = encoder.encode_with_unknown_noise(data[sampled], frames, intensity, is_valid)
        mean_z = encoded.z.mean(0)
        steady = encoded.steady_frames * (1 + mean_z[GAIN]) + mean_z[BACKGROUND] * encoder.unit_background
        self.sensor = sensor = _fit_sensor(intensity, steady, is_valid, basis, self._level)

        pad_values, dtype = basis.functions.pad_values, space.compute.dtype
        self._amplitude = weights.new_empty(len(data), space.pixel_count, dtype=torch.float16)  # finer than any noise
        self._clipped = data.clipped.new_empty(self._amplitude.shape)
        latent_loss = frames.new_zeros(())
        for rows in space.compute.split_rows(len(data), 4 * frames.shape[1]):
            space.input_space.progress()
            intensity, measured, clipped = get_frames(rows)
            measured -= sensor.background / basis.scale
            measured -= sensor.blur * _compute_blur_term(intensity.mul_(sensor.gain), basis)
            variance = 4 * sensor.noise_variance * (intensity + sensor.offset)
            is_inlier = (measured - intensity).square() < 4 * MAX_RESIDUAL_SIGMAS**2 * variance + intensity.square()
            is_inlier &= ~(clipped | bad_pixels)
            encoded = encoder.encode_frames(data[rows], measured, intensity, is_inlier / variance)
            target = (encoded.steady_frames + sensor.offset).clamp(min=0).sqrt()
            target -= _compute_covariance_term(intensity + sensor.offset, encoded, basis)
            self._amplitude[rows], self._clipped[rows] = pad_values(target), pad_values(clipped)
            # Averaging over q costs β/2 · tr(1 - covariance) in likelihood.
            latent_loss += (encoded.posterior.divergence + (1 - encoded.posterior.variance).sum(1) / 2).sum()
        self._value_count = len(data) * frames.shape[1]
        self._latent_loss = encoder.beta * latent_loss / self._value_count
        # The bound of the residual, which is zero at a bad pixel and outside the core.
        self._max_residual = pad_values(~bad_pixels * MAX_RESIDUAL_SIGMAS * sensor.noise_variance**0.5).to(dtype)

    def take_step(self, weights: Tensor, noise_variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return `weights` after a proximal gradient step on ½ Σ (model amplitude - measured amplitude)².

        `noise_variance` is σ², which sets the prior's weight. The second result is the mean square residual before the
        step. `weights` may be overwritten.
        """
        squares, limit = weights.new_zeros(()), self._max_residual

        def compute_factor(chunk: tuple[slice, slice], intensity: Tensor) -> Tensor:
            amplitude = intensity.add_(self.sensor.offset).sqrt_()
            # A saturated pixel is a lower bound.
            residual = self._amplitude[chunk].to(amplitude.dtype).sub_(amplitude)
            residual.clamp_(torch.where(self._clipped[chunk], 0, -limit), limit)
            squares.add_(torch.linalg.vector_norm(residual, dtype=torch.float32).square())
            return residual.div_(amplitude).mul_(OPTIONS.step_size)

        noise_variance = OPTIONS.step_size * OPTIONS.prior_weight * noise_variance
        return self._space.descend_weights(weights, compute_factor, noise_variance), squares / self._value_count

    def optimize_weights(self, weights: Tensor, step_count: int, progress: ProgressCallback) -> Tensor:
        """Return the (2, r, R) `weights` of the constructor after `step_count` accelerated steps. It overwrites them.

        The reported loss is the negative ELBO in nats for each pixel, up to a constant.
        """
        previous = weights.mul_(self.sensor.gain**0.5).clone()
        noise_variance = weights.new_tensor(self.sensor.noise_variance)
        for step in range(step_count):
            extrapolated, previous = previous.lerp_(weights, 1 + OPTIONS.momentum), weights
            weights, mean_square = self.take_step(extrapolated, noise_variance)
            # The sensor's estimate includes the error of the first weights, and would shrink better ones too far.
            noise_variance = noise_variance.minimum(mean_square.clamp(min=MIN_NOISE_VARIANCE * self._level))
            progress((step + 1) / step_count, (mean_square / self._level + 1e-12).log() / 2 + self._latent_loss)
        return weights


def _compute_covariance_term(intensity: Tensor, encoded: EncodedFrames, basis: OutputBasis) -> Tensor:
    """Return the (K, P) gradient, in the amplitude a, of what the posterior's variance adds to the expected loss.

    That is ½ Σ_j var(z_j) ‖∂a/∂z_j‖². An uncertain gain shrinks the field, and an uncertain shift smooths it.
    """
    amplitude, variance = intensity.sqrt(), encoded.variance
    smoothing = variance[:, SHIFT].mean(1, keepdim=True).clamp(max=0.2)  # the limit keeps this explicit step stable
    return variance[:, GAIN, None] / 4 * amplitude - smoothing * basis.compute_laplacian(amplitude)


def _compute_blur_term(intensity: Tensor, basis: OutputBasis) -> Tensor:
    return basis.compute_laplacian(intensity * basis.scale) / basis.scale


def _fit_sensor(intensity: Tensor, frames: Tensor, is_valid: Tensor, basis: OutputBasis, level: float) -> SensorModel:
    """Regress the `is_valid` `frames` on the predicted `intensity`, then the squared residuals on it.

    `level` is the mean intensity.
    """
    flat = (basis.scale.mean() / basis.scale).expand_as(intensity)
    terms = [flat[is_valid], _compute_blur_term(intensity, basis)[is_valid]]
    intensity, frames = intensity[is_valid], frames[is_valid]
    weight = 1 / (intensity + 0.3 * level)
    gain, background, blur = _regress([intensity, *terms], frames, weight)
    gain = min(max(gain, 0.5), 2.0)
    intensity, blur = gain * intensity, min(max(blur / gain, 0.0), 0.08)
    residual = frames - intensity - background * terms[0] - blur * gain * terms[1]
    squares = residual.square().minimum(MAX_RESIDUAL_SIGMAS**2 * (residual.square() * weight).mean() / weight)
    shot, read = _regress([intensity, torch.ones_like(intensity)], squares, weight.square())
    offset = min(max(read / max(shot, 1e-12), 0.03 * level), level)
    noise = float((squares / (4 * (intensity + offset))).mean())
    return SensorModel(
        gain, background * float(basis.scale.mean()), blur, offset, max(noise, MIN_NOISE_VARIANCE * level)
    )


def _regress(terms: list[Tensor], values: Tensor, weight: Tensor) -> list[float]:
    """Return the coefficients of `terms` in the weighted least-squares fit to `values`."""
    design = torch.stack(terms)
    weighted = design * weight
    return list((torch.linalg.pinv((weighted @ design.T).double()) @ (weighted @ values).double()).tolist())
