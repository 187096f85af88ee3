"""Both sides of a fit's coordinates: an `InputSpace`, and either the output basis B or the pixels themselves.

Each step of a fit expands the weights to the fields on the pixels, multiplies those by a real factor that depends on
their intensity, and returns to the weights.

Shapes: K frames, r weights in each column, S channels, R basis functions, Q pixels. A leading 2 marks a split complex
tensor. Weights have S · R columns, which the shapes below abbreviate to R.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.core.compute import DEFAULT_CHUNK_VALUES, ComputeContext, compute_squared_magnitude, sum_channel_intensities
from models.fiber.transmission.functions import BasisFunctions
from models.fiber.transmission.input_space import EigenSpace, InputSpace

# Return the real factor of a chunk's fields, from its index in the (K, Q) data and its intensity.
FactorFunction = Callable[[tuple[slice, slice], Tensor], Tensor]
# The first chunk estimates each pixel's mean intensity. It has the most frames, unless memory has run out.
FIRST_CHUNK_FRAME_RANGE = 32, 256


@dataclass(frozen=True)
class WeightSpace:
    """An `InputSpace` with the output basis."""

    input_space: InputSpace
    functions: BasisFunctions  # on the Q pixels of the data
    pixel_count: int  # Q
    variance: Tensor  # (S · R,) relative prior variance μ of each column
    energy: float  # Σ |field|² of all frames

    @property
    def compute(self) -> ComputeContext:
        return self.input_space.compute

    @property
    def channel_count(self) -> int:
        return len(self.variance) // len(self.functions)

    def create_approximation(self, shrinkage: float) -> "WeightSpace":
        """Return this space with `InputSpace.create_approximation`."""
        return replace(self, input_space=self.input_space.create_approximation(shrinkage))

    def iter_fields(self, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield (slice of frames, (2, k, S, Q) fields) for each chunk of the (2, K, R) `rows` of coefficients."""
        functions, width = self.functions.to_dtype(self.compute.dtype), 4 * self.pixel_count * self.channel_count
        chunks = self.compute.split_rows(rows.shape[1], width)
        low, high = FIRST_CHUNK_FRAME_RANGE
        first_count = max(low, high * min(1, self.compute.chunk_values / DEFAULT_CHUNK_VALUES["cpu"]))
        first_stop = next((chunk.stop for chunk in chunks if chunk.stop >= first_count), rows.shape[1])
        for frames in slice(0, first_stop), *(chunk for chunk in chunks if chunk.stop > first_stop):
            self.input_space.progress()
            yield frames, functions.expand(rows[:, frames].to(self.compute.dtype))

    def project_weights(self, weights: Tensor, compute_factor: FactorFunction, shrinkage: float) -> Tensor:
        """Return the weights that fit the scaled fields of `weights`, up to a factor. `weights` may be overwritten.

        `shrinkage` is the noise's variance relative to the mean prior variance of the fields.
        """
        rows, mean_variance = self.input_space.forward(weights), self.variance.square().sum() / self.variance.sum()
        noise = shrinkage * self.input_space.mean_eigenvalue * mean_variance / self.variance
        return self.input_space.fit_weights(self._backproject_rows(rows.clone(), compute_factor), noise, weights, rows)

    def descend_weights(self, weights: Tensor, compute_factor: FactorFunction, noise_variance: Tensor) -> Tensor:
        """Return `weights` after a proximal step, which adds their scaled fields. `weights` may be overwritten."""
        change = self._backproject_rows(self.input_space.forward(weights), compute_factor)
        unit = self.energy / (self.input_space.trace * self.variance.sum())
        return self.input_space.update_weights(weights, change, noise_variance / (unit * self.variance))

    def normalize_weights(self, weights: Tensor) -> Tensor:
        """Scale `weights` in place, so that their fields have the measured energy."""
        norm = torch.linalg.vector_norm(self.input_space.forward(weights).float())
        return weights.mul_(self.energy**0.5 / norm.clamp(min=1e-30))

    def _backproject_rows(self, rows: Tensor, compute_factor: FactorFunction) -> Tensor:
        """Replace `rows` in place by (f ⊙ `rows` B) Bᵀ, with f from `compute_factor`."""
        functions = self.functions.to_dtype(self.compute.dtype)
        for frames, fields in self.iter_fields(rows):
            factor = compute_factor((frames, slice(None)), sum_channel_intensities(fields))
            rows[:, frames] = functions.project(fields.mul_(factor[:, None]))
        return rows


@dataclass(frozen=True)
class PixelSpace:
    """An `EigenSpace` with the identity in place of B. It processes chunks of pixels that fit the cache."""

    input_space: EigenSpace

    def create_approximation(self, shrinkage: float) -> "PixelSpace":
        """Return this space whole. With no basis to couple the pixels, its weak directions are needed too."""
        return self

    def project_weights(self, weights: Tensor, compute_factor: FactorFunction, shrinkage: float) -> Tensor:
        """See `WeightSpace.project_weights`."""
        space = self.input_space
        for pixels in space.compute.split_rows(weights.shape[2], 2 * space.frame_count):
            space.progress()
            fields = space.forward(weights[..., pixels])
            factor = compute_factor((slice(None), pixels), compute_squared_magnitude(fields))
            weights[..., pixels] = space.adjoint(fields.mul_(factor))
        return space.shrink_weights(weights, shrinkage * space.mean_eigenvalue)
