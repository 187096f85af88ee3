"""The output basis B: fields that are confined to the core and to the spatial frequency band of the speckle.

It couples neighbouring pixels, so a frame gives about four equations for each unknown that it adds. Shapes: K or B
frames on an h × w grid, P core pixels, R basis functions, S channels. Coefficients of all channels lie side by side,
as (..., S · R).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from models.core.compute import split_complex, sum_channel_intensities
from models.fiber.preprocessing import speckle_statistics
from models.fiber.preprocessing.speckle_statistics import gather_core_pixels, scatter_to_grid
from models.fiber.transmission.functions import BasisFunctions, CosineFunctions, DenseFunctions, load_functions

# Origin of these constants: empirical, on the emulator.
BAND_MARGIN = 1.04  # the field's band over the measured one
# The core's edge broadens the band. The basis adds this many cycles across the core, and the prior falls over them.
EDGE_CYCLES = 0.8
MIN_RELATIVE_VARIANCE = 0.01  # of a function, relative to the largest

STATE_KEYS = ("basis.lit", "basis.envelope", "basis.scale", "basis.variance")


@dataclass(frozen=True)
class OutputBasis:
    """A real basis. The field on the P core pixels is √scale · (coefficients · functions)."""

    core_mask: Tensor  # (h, w) booleans
    envelope: Tensor  # (P,) mean speckle counts
    scale: Tensor  # (P,) counts; flattens the envelope, so that dim pixels converge as fast as bright ones
    variance: Tensor  # (R,) prior variance of each coefficient, relative
    functions: BasisFunctions

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors by their stored keys."""
        tensors = self.core_mask, self.envelope, self.scale, self.variance
        return dict(zip(STATE_KEYS, tensors, strict=True)) | self.functions.get_state()

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "OutputBasis":
        """Return the basis that `get_state` gave `state` for."""
        core_mask, envelope, scale, variance = (state[key] for key in STATE_KEYS)
        return cls(core_mask, envelope, scale, variance, load_functions(state, core_mask))

    @staticmethod
    def from_speckle(frames: Tensor, channel_count: int = 1) -> "OutputBasis":
        """Return the basis of (K, h, w) speckle `frames`: the cosines within the band, or the pixels if it has none."""
        core_mask, envelope = speckle_statistics.find_core(frames, channel_count)
        scale, band = compute_scale(envelope), BAND_MARGIN * speckle_statistics.estimate_field_band(frames)
        if math.isinf(band):
            pixels = DenseFunctions(torch.eye(len(scale), device=scale.device))
            return OutputBasis(core_mask, envelope, scale, envelope / scale, pixels)
        edge_width = EDGE_CYCLES / len(scale) ** 0.5
        functions, frequencies = CosineFunctions.from_band(core_mask, band + edge_width)
        variance = torch.sigmoid(1 + 2 * (band - frequencies) / edge_width)
        return OutputBasis(core_mask, envelope, scale, variance, functions)

    @staticmethod
    def from_fields(core_mask: Tensor, envelope: Tensor, fields: Tensor, tolerance: float) -> "OutputBasis":
        """Return the smallest basis that holds the (..., P) complex `fields`, which are in √counts.

        It drops at most the fraction `tolerance` of their power.
        """
        scale = compute_scale(envelope)
        rows = (split_complex(fields) / scale.sqrt()).flatten(0, -2).double()
        is_wide = len(rows) < rows.shape[1]
        values, vectors = torch.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
        is_kept = values.clamp(min=0).cumsum(0) > tolerance * values.sum()
        values, vectors = values[is_kept], vectors[:, is_kept]
        functions = (vectors / values.sqrt()).T @ rows if is_wide else vectors.T
        variance = (values / values[-1]).clamp(min=MIN_RELATIVE_VARIANCE)
        return OutputBasis(core_mask, envelope, scale, variance.float(), DenseFunctions(functions.float()))

    def project_fields(self, fields: Tensor) -> Tensor:
        """Return the (..., S · R) coefficients of (..., S, P) complex `fields` in √counts."""
        return self.functions.project_complex(fields / self.scale.sqrt())

    def expand_coefficients(self, coefficients: Tensor) -> Tensor:
        """Return the (..., S, P) complex fields in √counts of (..., S · R) `coefficients`."""
        return self.functions.expand_complex(coefficients).mul_(self.scale.sqrt())

    def compute_intensity(self, coefficients: Tensor) -> Tensor:
        """Return the (..., P) counts over the scale of complex (..., S · R) `coefficients`."""
        return sum_channel_intensities(self.functions.expand(split_complex(coefficients)))

    def to_images(self, values: Tensor) -> Tensor:
        """Return (B, h, w) images of the (B, P) `values`, with zeros outside the core."""
        return scatter_to_grid(values, self.core_mask)

    def to_core(self, images: Tensor) -> Tensor:
        """Return the (B, P) core pixels of (B, h, w) `images`."""
        return gather_core_pixels(images, self.core_mask, len(self.scale))

    def compute_laplacian(self, values: Tensor) -> Tensor:
        """Return the (B, P) five-point Laplacian of the (B, P) `values`."""
        padded = torch.nn.functional.pad(self.to_images(values), (1, 1, 1, 1))
        neighbour_sum = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
        return self.to_core(neighbour_sum) - 4 * values


def compute_scale(envelope: Tensor) -> Tensor:
    """Return `Basis.scale` for a (P,) envelope."""
    return envelope + 0.5 * speckle_statistics.compute_core_brightness(envelope)
