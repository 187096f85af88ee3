"""The field VAE's encoder q(z | frame, mask). z holds what varies on the bench from one frame to the next.

    frame = shift(gain · Σ_s |x(z) C_s B|² + background)

The input x(z) has the phases of the mask, plus a change of stroke, a tilt, and a remainder of the previous mask. The
decoder is nearly linear in z around the measured shift, so the optimal encoder has a closed form.
Shapes: K frames, N inputs, S channels, R basis functions, P core pixels, Z latent variables.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from models.core.compute import split_complex
from models.fiber.base import BinnedBatch, ModelSetup
from models.fiber.preprocessing import registration
from models.fiber.transmission.basis import OutputBasis
from models.fiber.transmission.operator import to_exposed_fields


class LatentVariable(NamedTuple):
    """One component of z."""

    name: str
    unit: str
    broad_std: float  # of the prior under which the spread on an unknown bench is estimated


LATENT_VARIABLES = (
    LatentVariable("gain", "relative", 0.1),
    LatentVariable("background", "of the mean speckle", 0.02),
    LatentVariable("shift y", "px", 1.0),  # pixels of the Model's grid
    LatentVariable("shift x", "px", 1.0),
    LatentVariable("stroke", "relative", 0.05),
    LatentVariable("pointing y", "rad", 0.3),  # phase at the edge of the active area
    LatentVariable("pointing x", "rad", 0.3),
    LatentVariable("remainder", "of the previous mask", 0.1),
)
GAIN, BACKGROUND, SHIFT, INPUT_SIDE, REMAINDER = 0, 1, slice(2, 4), slice(4, 8), 7  # indices in z
LatentSpread = tuple[float, ...]  # (Z,) standard deviations, in physical units

# A variable is used if it explains this fraction of the remaining noise, and this multiple of chance. Empirical.
MIN_EXPLAINED_FRACTION, MIN_SIGNIFICANCE = 0.01, 6.0
MIN_JITTER_PX = 0.1  # the Model's own error mimics a smaller spread of the shift. Empirical.
MAX_SHIFT_SIGMAS = 4.5  # a larger shift is a displacement of the camera, which z must not hide


@dataclass(frozen=True)
class LatentPosterior:
    """The posterior q(z) = N(mean, covariance) of each frame, in units of the prior's standard deviation."""

    mean: Tensor  # (K, Z)
    covariance: Tensor  # (K, Z, Z)

    @property
    def variance(self) -> Tensor:
        """The (K, Z) diagonal of the covariance."""
        return self.covariance.diagonal(dim1=1, dim2=2)

    @property
    def divergence(self) -> Tensor:
        """The (K,) KL divergence of each posterior from the prior N(0, 1)."""
        return (self.variance.sum(1) + self.mean.square().sum(1) - self.mean.shape[1] - self.covariance.logdet()) / 2


def encode_latent(residual: Tensor, slopes: Tensor, precision: Tensor, beta: float) -> LatentPosterior:
    """Return the q that maximises E_q[log p(frame | z)] - β KL(q ‖ N(0, 1)), for a decoder that is linear in z.

    `residual` is the (K, P) frame minus its prediction at z = 0, `slopes` is the decoder's (K, Z, P) derivative in z,
    and `precision` is the (K, P) inverse variance of the noise.
    """
    weighted = slopes * precision[:, None] / beta
    covariance = torch.linalg.inv_ex(weighted @ slopes.mT + torch.eye(slopes.shape[1], device=slopes.device)).inverse
    return LatentPosterior((covariance @ (weighted @ residual[..., None]))[..., 0], covariance)


def compute_beat(basis: OutputBasis, fields: Tensor, change: Tensor) -> Tensor:
    """Return the (K, P) first-order change of intensity of split (2, K, S, P) `fields` by (K, S · R) coefficients."""
    return 2 * (fields * basis.functions.expand(split_complex(change))).sum((0, 2))


@dataclass(frozen=True)
class EncodedFrames:
    """The result of `FrameEncoder.encode_frames`."""

    posterior: LatentPosterior  # over the active variables, and then those of any extra slopes
    z: Tensor  # (K, Z) posterior means in physical units; 0 for an inactive variable
    variance: Tensor  # (K, Z) posterior variances, likewise
    steady_frames: Tensor  # (K, P) the frames as they would be at z = 0


class FrameEncoder:
    """Infers z under an independent Gaussian prior. A variable whose `prior_std` is 0 is inactive, and costs nothing.

    Frames and predictions are (K, P) counts over the basis's scale.
    """

    def __init__(self, basis: OutputBasis, matrix: Tensor, setup: ModelSetup, prior_std: LatentSpread) -> None:
        """`matrix` is the (N + 1, S · R) estimate that gives the slopes of the input-side variables."""
        self.basis, self._matrix, self._prior_std = basis, matrix, prior_std
        self.beta, self._encoding = setup.beta, setup.encoding
        active = [index for index, std in enumerate(prior_std) if std]
        self._std, self._active = basis.scale.new_tensor(prior_std), basis.scale.new_tensor(active).long()
        self.unit_background = basis.envelope.mean() / basis.scale

    def encode_frames(
        self,
        data: BinnedBatch,
        frames: Tensor,
        predicted: Tensor,
        precision: Tensor,
        extra_slopes: Sequence[Tensor] = (),
    ) -> EncodedFrames:
        """Infer z from the `frames` of `data`, given the `predicted` ones at z = 0.

        `precision` is the (K, P) inverse noise variance, or 0 at an invalid pixel. `extra_slopes` are the (K, P)
        derivatives in further variables with a standard normal prior, such as the fiber's deformation.
        """
        basis, count, std = self.basis, len(self._active), self._std[self._active]
        z, image_slopes = frames.new_zeros(len(frames), len(self._std)), [predicted, self.unit_background]
        limit = torch.full_like(self._std, torch.inf)
        if has_shift := any(self._prior_std[SHIFT]):  # a shift is too nonlinear to start from 0
            images, references = basis.to_images(frames * basis.scale), basis.to_images(predicted * basis.scale)
            limit[SHIFT] = MAX_SHIFT_SIGMAS * self._std[SHIFT]
            z[:, SHIFT] = registration.estimate_shifts(images, references).clamp(-limit[SHIFT], limit[SHIFT])
            frames = self._to_core(registration.shift_frames(images, -z[:, SHIFT]))
            image_slopes += map(self._to_core, registration.compute_shift_slopes(references).unbind(1))
        slopes = [slope.expand_as(frames) for index, slope in enumerate(image_slopes) if self._prior_std[index]]
        design = torch.stack([*slopes, *self._compute_input_slopes(data), *extra_slopes], 1)
        active_slopes, start = design[:, :count].mul_(std[:, None]), z[:, self._active] / std
        residual = frames - predicted + (start[:, None] @ active_slopes)[:, 0]
        weight = precision * (count_independent_values(basis) / frames.shape[1])
        posterior = encode_latent(residual, design, weight, self.beta)

        z[:, self._active], variance = posterior.mean[:, :count] * std, torch.zeros_like(z)
        z, variance[:, self._active] = z.clamp(-limit, limit), posterior.variance[:, :count] * std**2
        if has_shift:  # the prediction's slopes would write its own error into the frame
            frames = self._to_core(registration.shift_frames(images, -z[:, SHIFT]))
        additive_z = z.clone()
        additive_z[:, GAIN], additive_z[:, SHIFT] = 0, 0
        change = ((additive_z[:, self._active] / std)[:, None] @ active_slopes)[:, 0]
        steady = (frames - change) / (1 + z[:, GAIN, None]).clamp(0.2, 5)
        return EncodedFrames(posterior, z, variance, steady)

    def encode_with_unknown_noise(
        self,
        data: BinnedBatch,
        frames: Tensor,
        predicted: Tensor,
        is_valid: Tensor,
        extra_slopes: Sequence[Tensor] = (),
    ) -> EncodedFrames:
        """Like `encode_frames`, with the noise estimated from the residual at the (K, P) `is_valid` pixels."""
        level = predicted.mean().clamp(min=1e-15)
        weight, steady = is_valid / (predicted + 0.3 * level), frames
        for _ in range(2):  # the second pass knows how much of the residual z does not explain
            noise_variance = ((steady - predicted).square() * weight).mean() + 1e-5 * level
            encoded = self.encode_frames(data, frames, predicted, weight / noise_variance, extra_slopes)
            steady = encoded.steady_frames
        return encoded

    def _compute_input_slopes(self, data: BinnedBatch) -> list[Tensor]:
        """Return the (K, P) derivatives in the active input-side variables, each of which changes the phases."""
        if not any(self._prior_std[INPUT_SIDE]):
            return []
        masks, matrix = data.masks, self._matrix
        y, x = (torch.linspace(-1, 1, side, device=masks.device) for side in masks.shape[1:])
        previous_masks = masks.roll(1, 0) if data.previous_masks is None else data.previous_masks
        phases = masks, y[:, None].expand_as(masks), x.expand_as(masks), previous_masks - masks
        inputs = to_exposed_fields(masks, data.exposure, self._encoding)
        fields = self.basis.functions.expand(split_complex(inputs @ matrix))
        changes = (1j * phase.flatten(1) * inputs[:, :-1] for phase in compress(phases, self._prior_std[INPUT_SIDE]))
        return [compute_beat(self.basis, fields, change @ matrix[:-1]) for change in changes]

    def _to_core(self, images: Tensor) -> Tensor:
        return self.basis.to_core(images) / self.basis.scale


def count_independent_values(basis: OutputBasis) -> int:
    """Return about how many independent values a frame has. Neighbouring pixels share their error."""
    return min(len(basis.scale), round(3 * basis.functions.dimension))


def get_broad_prior(basis: OutputBasis) -> LatentSpread:
    """Return the prior for an unknown bench. A grid of a few pixels has no shift."""
    prior_std = [variable.broad_std for variable in LATENT_VARIABLES]
    if min(basis.core_mask.shape) < registration.MIN_SIDE_PX:
        prior_std[SHIFT] = 0, 0
    return tuple(prior_std)


def estimate_spread(encoded: EncodedFrames, basis: OutputBasis, beta: float) -> LatentSpread:
    """Return each variable's spread over the frames, or 0 if it explains little. The prior was `get_broad_prior`."""
    deviation = encoded.z - encoded.z.mean(0)
    deviation[:, REMAINDER] = encoded.z[:, REMAINDER]  # a constant value of any other variable is part of the matrix
    squares = beta * (deviation.square() / encoded.variance.clamp(min=1e-30)).mean(0)  # 1 by chance
    is_significant = squares > max(MIN_EXPLAINED_FRACTION * count_independent_values(basis), MIN_SIGNIFICANCE)
    spread = deviation.square().mean(0).sqrt()
    is_significant[SHIFT] = (is_significant & (spread > MIN_JITTER_PX))[SHIFT].any()
    return tuple(spread.where(is_significant, 0).tolist())
