"""The functions of an output basis, as a linear operator from coefficients to the fields on a set of pixels.

Shapes: R functions, P pixels, S channels. Coefficients of all channels lie side by side, as (..., S · R). All tensors
are real, so complex fields are passed in split form.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from models.core.compute import join_complex, split_complex
from models.core.cosine_transform import create_cosines, create_resampling

# Origin of these constants: empirical, on the emulator.
BORDER_PADDING = 2  # pixels by which the cosines extend beyond a border of the grid that cuts the core
COARSE_SAMPLES_PER_FREQUENCY = 1.4  # along each axis; 2 would sample the intensity without aliasing


class BasisFunctions(ABC):
    """The (R, P) matrix B. It is orthonormal for fields that vanish outside the P pixels, until `scale_pixels`."""

    @abstractmethod
    def __len__(self) -> int:
        """Return R."""

    @property
    @abstractmethod
    def dimension(self) -> float:
        """The number of independent fields on the P pixels, which is at most R."""

    @abstractmethod
    def _expand_rows(self, coefficients: Tensor) -> Tensor:
        """Return the (B, P) product of (B, R) `coefficients` and B."""

    @abstractmethod
    def _project_rows(self, fields: Tensor) -> Tensor:
        """Return the (B, R) product of (B, P) `fields` and Bᵀ."""

    @abstractmethod
    def scale_pixels(self, weights: Tensor) -> Self:
        """Return these functions times the (P,) `weights`."""

    @abstractmethod
    def to_dtype(self, dtype: torch.dtype) -> Self:
        """Return these functions for products in `dtype`."""

    @abstractmethod
    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors by their stored keys."""

    def expand(self, coefficients: Tensor) -> Tensor:
        """Return the (..., S, P) fields of (..., S · R) `coefficients`."""
        fields = self._expand_rows(coefficients.reshape(-1, len(self)))
        return fields.view(*coefficients.shape[:-1], coefficients.shape[-1] // len(self), fields.shape[1])

    def project(self, fields: Tensor) -> Tensor:
        """Return the (..., S · R) coefficients of (..., S, P) `fields`. This is the adjoint of `expand`."""
        coefficients = self._project_rows(fields.reshape(-1, fields.shape[-1]))
        return coefficients.view(*fields.shape[:-2], fields.shape[-2] * len(self))

    def expand_complex(self, coefficients: Tensor) -> Tensor:
        """Return `expand` of complex `coefficients`."""
        return join_complex(self.expand(split_complex(coefficients)))

    def project_complex(self, fields: Tensor) -> Tensor:
        """Return `project` of complex `fields`."""
        return join_complex(self.project(split_complex(fields)))

    def pad_functions(self) -> Self:
        """Return these functions on the Q ≥ P pixels on which their products are fastest, in the order of `pad_values`.

        A loop pads its data once, and saves a gather and a scatter in each step.
        """
        return self

    def pad_values(self, values: Tensor) -> Tensor:
        """Return the (..., P) `values` on the Q pixels of `pad_functions`, with zeros on the added ones."""
        return values

    def downsample_functions(self) -> Self:
        """Return these functions on the fewest pixels that suffice for a first estimate."""
        return self.pad_functions()

    def downsample_intensity(self, intensity: Tensor) -> Tensor:
        """Return the (K, P) `intensity` on the pixels of `downsample_functions`."""
        return self.pad_values(intensity)


@dataclass(frozen=True)
class DenseFunctions(BasisFunctions):
    """Arbitrary functions, such as the span of a measured matrix."""

    matrix: Tensor  # (R, P)

    def __len__(self) -> int:
        return len(self.matrix)

    @property
    def dimension(self) -> float:
        return len(self)

    def _expand_rows(self, coefficients: Tensor) -> Tensor:
        return coefficients @ self.matrix

    def _project_rows(self, fields: Tensor) -> Tensor:
        return fields @ self.matrix.T

    def scale_pixels(self, weights: Tensor) -> Self:
        return replace(self, matrix=self.matrix * weights)

    def to_dtype(self, dtype: torch.dtype) -> Self:
        return replace(self, matrix=self.matrix.to(dtype))

    def get_state(self) -> dict[str, Tensor]:
        return {"basis.functions": self.matrix}


@dataclass(frozen=True)
class CosineFunctions(BasisFunctions):
    """The cosine transform of the core's H × W bounding box, restricted to a disc of spatial frequencies.

    A product is two small matrix products, one for each axis, in place of one with an (R, P) matrix.
    """

    rows: Tensor  # (n, H) cosines along y
    columns: Tensor  # (m, W) cosines along x
    frequency_index: Tensor  # (R,) indices in the flattened n × m frequencies
    pixel_index: Tensor | None  # (P,) indices in the flattened box, or None for all of it
    weights: Tensor | None = None  # (P,) factors of `scale_pixels`

    @classmethod
    def from_band(cls, core_mask: Tensor, band: float) -> tuple[Self, Tensor]:
        """Return the functions up to `band` cycles per pixel on the (h, w) `core_mask`, and their (R,) frequencies."""
        axes, frequencies = [], []
        for occupied in (core_mask.any(1), core_mask.any(0)):
            span = _find_span(occupied)
            before, after = BORDER_PADDING * (span.start == 0), BORDER_PADDING * (span.stop == len(occupied))
            length = before + span.stop - span.start + after
            count = min(math.ceil(2 * band * length), length)
            axes.append(create_cosines(count, length, core_mask.device)[:, before : length - after].contiguous())
            frequencies.append(torch.arange(count, device=core_mask.device) / (2 * length))
        radii = torch.hypot(frequencies[0][:, None], frequencies[1]).flatten()
        frequency_index = (radii < band).nonzero()[:, 0]
        return cls(axes[0], axes[1], frequency_index, _index_core_in_box(core_mask)), radii[frequency_index]

    def __len__(self) -> int:
        return len(self.frequency_index)

    @property
    def dimension(self) -> float:
        return len(self) * (1 if self.pixel_index is None else len(self.pixel_index) / self._box_area)

    @property
    def _box_area(self) -> int:
        return self.rows.shape[1] * self.columns.shape[1]

    def _expand_rows(self, coefficients: Tensor) -> Tensor:
        spectra = _scatter_columns(coefficients, self.frequency_index, len(self.rows) * len(self.columns))
        half = (spectra.view(-1, len(self.columns)) @ self.columns).view(-1, len(self.rows), self.columns.shape[1])
        fields = torch.bmm(self.rows.T.expand(len(half), -1, -1), half).flatten(1)
        fields = fields if self.pixel_index is None else _gather_columns(fields, self.pixel_index)
        return fields if self.weights is None else fields.mul_(self.weights)

    def _project_rows(self, fields: Tensor) -> Tensor:
        images = self.pad_values(fields if self.weights is None else fields * self.weights)
        images = images.view(-1, self.rows.shape[1], self.columns.shape[1])
        spectra = torch.bmm(self.rows.expand(len(images), -1, -1), images) @ self.columns.T
        return _gather_columns(spectra.flatten(1), self.frequency_index)

    def scale_pixels(self, weights: Tensor) -> Self:
        return replace(self, weights=weights if self.weights is None else self.weights * weights)

    def to_dtype(self, dtype: torch.dtype) -> Self:
        weights = None if self.weights is None else self.weights.to(dtype)
        return replace(self, rows=self.rows.to(dtype), columns=self.columns.to(dtype), weights=weights)

    def get_state(self) -> dict[str, Tensor]:
        return {"basis.rows": self.rows, "basis.columns": self.columns, "basis.frequencies": self.frequency_index}

    def pad_functions(self) -> Self:
        return replace(self, pixel_index=None, weights=None if self.weights is None else self.pad_values(self.weights))

    def pad_values(self, values: Tensor) -> Tensor:
        return values if self.pixel_index is None else _scatter_columns(values, self.pixel_index, self._box_area)

    def downsample_functions(self) -> Self:
        rows, columns = (axis @ _create_resampling(axis)[0] for axis in (self.rows, self.columns))
        return replace(self, rows=rows, columns=columns, pixel_index=None)

    def downsample_intensity(self, intensity: Tensor) -> Tensor:
        (rows, y_gain), (columns, x_gain) = (_create_resampling(axis) for axis in (self.rows, self.columns))
        images = self.pad_values(intensity).view(-1, len(rows), len(columns))
        return (rows.T @ images @ columns).flatten(1).mul_(y_gain * x_gain)


def load_functions(state: dict[str, Tensor], core_mask: Tensor) -> BasisFunctions:
    """Return the functions on `core_mask` that `get_state` gave `state` for."""
    if "basis.functions" in state:
        return DenseFunctions(state["basis.functions"])
    arrays = state["basis.rows"], state["basis.columns"], state["basis.frequencies"]
    return CosineFunctions(*arrays, _index_core_in_box(core_mask))


def _create_resampling(cosines: Tensor) -> tuple[Tensor, float]:
    """Return the (H, H') columns that interpolate an axis of (n, H) `cosines` at fewer points, and their gain.

    They do not filter, so the resampled intensity is still that of the resampled field. The gain preserves its norm.
    """
    length = cosines.shape[1]
    count = min(math.ceil(COARSE_SAMPLES_PER_FREQUENCY * len(cosines)), length)
    return create_resampling(count, length, length, cosines.device).T, (length / count) ** 0.5


def _find_span(occupied: Tensor) -> slice:
    indices = occupied.nonzero()
    return slice(int(indices[0]), int(indices[-1]) + 1)


def _index_core_in_box(core_mask: Tensor) -> Tensor:
    return core_mask[_find_span(core_mask.any(1)), _find_span(core_mask.any(0))].flatten().nonzero()[:, 0]


def _gather_columns(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(-1, index.expand(*values.shape[:-1], -1))


def _scatter_columns(values: Tensor, index: Tensor, width: int) -> Tensor:
    return values.new_zeros(*values.shape[:-1], width).scatter_(-1, index.expand_as(values), values)
