"""A transmission matrix from any method, as a linear operator for mask optimisation.

Shapes: B masks, N = h · w inputs, S channels, R basis functions, P core pixels, D uncertain input directions. Split
fields are real and (B, 2, ...), with the real parts first.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from models.core.compute import ComputeContext, join_complex, split_complex
from models.core.matrix_products import ComplexMatrix
from models.fiber.transmission.functions import BasisFunctions
from models.modulation.encodings import PHASE_ENCODING, InputEncoding

# Largest fraction of a measured error that is attributed to unprobed input directions. Empirical, on the emulator.
MAX_UNCERTAINTY_FRACTION = 0.85
MIN_SPLIT_BATCH = 8  # masks, from which real products are faster than a complex one


def to_input_fields(masks: Tensor, encoding: InputEncoding = PHASE_ENCODING) -> Tensor:
    """Return the (B, N + 1) complex fields of (B, h, w) `masks`. The last column is the unmodulated light, 1."""
    return encoding.to_field(torch.nn.functional.pad(masks.flatten(1), (0, 1), value=encoding.unit_value))


def to_exposed_fields(masks: Tensor, exposure: Tensor, encoding: InputEncoding = PHASE_ENCODING) -> Tensor:
    """Return `to_input_fields`, scaled so that each frame's intensity is proportional to its (B,) `exposure`."""
    return to_input_fields(masks, encoding).mul_(exposure.sqrt()[:, None])


@dataclass(frozen=True)
class Transmission:
    """A transmission matrix with its error model, in units in which the mean speckle intensity is about 1.

    For the input fields x of `to_input_fields`, a channel's field on the P pixels is x · its matrix · functions, and
    the channels' intensities add. Their error is speckle with a mean of envelope · (error + |x · uncertainty_factor|²).
    """

    matrix: Tensor  # (N + 1, S · R) complex: the channels side by side
    functions: BasisFunctions | None  # if None, R is P
    envelope: Tensor  # (P,) mean speckle intensity
    frame_area: float  # pixels of the whole frame, because the correlation r includes the dark surround
    input_shape: tuple[int, int]
    compute: ComputeContext
    error: float = 0.0
    uncertainty_factor: Tensor | None = None  # (N + 1, D) complex: a low-rank factor of the posterior covariance
    intensity_unit: Tensor | float = 1.0  # the Model's counts for an intensity of 1
    is_band_limited: bool = True  # the functions span all fields that are no finer than the speckle grain
    encoding: InputEncoding = PHASE_ENCODING

    @classmethod
    def from_matrix(
        cls, matrix: Tensor, frame_area: float, input_shape: tuple[int, int], compute: ComputeContext, error: float = 0
    ) -> Self:
        """Return the transmission of an (N + 1, P) or (N + 1, S, P) `matrix` in any units, with no basis."""
        envelope = torch.view_as_real(matrix).square().sum(-1).flatten(0, -2).sum(0)
        unit = envelope.mean().clamp(min=1e-30)
        matrix = matrix.flatten(1) / unit.sqrt()
        return cls(matrix, None, envelope / unit, frame_area, input_shape, compute, error, None, unit)

    @property
    def channel_count(self) -> int:
        """The number S of mutually incoherent channels."""
        return self.matrix.shape[1] // len(self.envelope if self.functions is None else self.functions)

    def create_operator(self) -> "TransmissionOperator":
        """Return the map from input fields to the fields of all channels."""
        return TransmissionOperator(self.matrix, self.functions, self.compute.dtype)

    def iter_fields(self) -> Iterator[Tensor]:
        """Yield the (n, S, P) complex output fields of the N + 1 inputs, in chunks."""
        for rows in self.compute.split_rows(len(self.matrix), 2 * self.channel_count * len(self.envelope)):
            chunk = self.matrix[rows]
            yield (
                self.functions.expand_complex(chunk) if self.functions else chunk.unflatten(1, (self.channel_count, -1))
            )

    def pad_pixels(self) -> tuple[Self, Callable[[Tensor], Tensor]]:
        """Return this transmission on the pixels of `BasisFunctions.pad_functions`, and the function that pads data."""
        if self.functions is None:
            return self, lambda values: values
        pad_values = self.functions.pad_values
        return replace(self, functions=self.functions.pad_functions(), envelope=pad_values(self.envelope)), pad_values

    def get_transmission(self) -> Self:
        """Return `self`, so that a known matrix can be passed to an Actor in place of a Model."""
        return self


@runtime_checkable
class HasTransmission(Protocol):
    """A Model that is linear in the optical field."""

    def get_transmission(self) -> Transmission:
        """Return the current estimate of the transmission matrix."""


class TransmissionOperator:
    """The map x ↦ [x, 1] · matrix · functions on split fields, and its adjoint, computed in `dtype`."""

    def __init__(self, matrix: Tensor, functions: BasisFunctions | None, dtype: torch.dtype) -> None:
        self._matrix, self._dtype = matrix[:-1], dtype
        self._unmodulated = split_complex(matrix[-1]).to(dtype)
        self._functions = None if functions is None else functions.to_dtype(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (B, 2, S · P) output fields of (B, 2, N) `inputs`."""
        fields = self._multiply(inputs, is_adjoint=False) + self._unmodulated
        return fields if self._functions is None else self._functions.expand(fields).flatten(2)

    def adjoint(self, fields: Tensor) -> Tensor:
        """Apply the adjoint of the linear part to (B, 2, S · P) `fields`, and return (B, 2, N) input fields."""
        if functions := self._functions:
            fields = functions.project(
                fields.to(self._dtype).unflatten(2, (self._matrix.shape[1] // len(functions), -1))
            )
        return self._multiply(fields, is_adjoint=True)

    def _multiply(self, rows: Tensor, *, is_adjoint: bool) -> Tensor:
        """Return the product of split (B, 2, ...) `rows` and the matrix, or its conjugate transpose."""
        if len(rows) >= MIN_SPLIT_BATCH:
            return self._split_matrices[is_adjoint].multiply(rows.permute(1, 2, 0)).permute(2, 0, 1).contiguous()
        vectors = join_complex(rows.transpose(0, 1))  # memory limits a few rows, and this reads the least of it
        product = (self._matrix @ vectors.mH).mH.resolve_conj() if is_adjoint else vectors @ self._matrix
        return torch.view_as_real(product).mT.to(self._dtype)

    @cached_property
    def _split_matrices(self) -> list[ComplexMatrix]:
        """The matrices that map columns forward and back. Each is contiguous, so that no product copies it."""
        return [ComplexMatrix.from_complex(matrix, self._dtype) for matrix in (self._matrix.T, self._matrix.conj())]


def to_flat_phase_fields(amplitude: Tensor, channel_count: int) -> Tensor:
    """Return the (B, 2, S · P) split fields with a (B, P) `amplitude` and zero phase, all in the first channel."""
    return torch.nn.functional.pad(amplitude[:, None], (0, (channel_count - 1) * amplitude.shape[1], 0, 1))


def estimate_effective_input_count(transmission: Transmission) -> float:
    """Return (Σσ)² / Σσ², with σ each input's transmitted amplitude: the number of equal inputs that focus as well."""
    strength = torch.linalg.vector_norm(torch.view_as_real(transmission.matrix[:-1]), dim=(1, 2))
    return float(strength.sum().square() / strength.square().sum())


def compute_ideal_enhancement(input_count: float) -> float:
    """Return π/4 (N - 1) + 1: the intensity of a phase-only focus from N inputs, over the mean speckle intensity."""
    return torch.pi / 4 * (input_count - 1) + 1


def find_brightest_mask(transmission: Transmission) -> Tensor:
    """Return the (h, w) mask with the highest total output intensity, by the projected power method."""
    operator, encoding = transmission.create_operator(), transmission.encoding
    masks = transmission.envelope.new_full((1, len(transmission.matrix) - 1), encoding.unit_value)
    for _ in range(30):
        masks = encoding.project_field(operator.adjoint(operator.forward(encoding.to_split_field(masks))))
    return encoding.normalize_masks(masks.view(transmission.input_shape))
