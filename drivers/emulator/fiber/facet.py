"""The modes' profiles on a square grid of the facet, and the maps between fields on it and mode amplitudes.

Each profile is even or odd along y and along x, so only one quadrant is stored, and each product splits into four.
Shapes: M modes, a G × G grid, Q points of one quadrant within the grid's radius.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drivers.emulator.fiber.modes import FiberModes
from drivers.types import Complex, Real


class ModeBlock(NamedTuple):
    """The rows of a real matrix that belong to some of the modes."""

    mode_index: NDArray[np.intp]
    matrix: Real


class FacetModes:
    """Orthonormal profiles, so that projecting a field and expanding it again conserves the guided power."""

    def __init__(self, modes: FiberModes, positions: Real, max_radius: float) -> None:
        """`positions` are the G coordinates of each axis, an even count. They and `max_radius` are in core radii."""
        self._half, self._mode_count = len(positions) // 2, len(modes.u)
        y, x = np.meshgrid(positions[self._half :], positions[self._half :], indexing="ij")
        self._mask = np.hypot(y, x) < max_radius
        self._x = x[self._mask]
        y_signs = np.where(modes.order < 0, -1, 1)
        x_signs = y_signs * (1 - 2 * (modes.order % 2))
        profiles = modes.compute_profiles(y[self._mask], self._x)
        profiles /= np.linalg.norm(profiles, axis=1, keepdims=True)
        self._blocks: dict[tuple[int, int], ModeBlock] = {}  # (modes, Q) profiles, by their parity along y and x
        for y_sign, x_sign in product((1, -1), repeat=2):
            index = np.flatnonzero((y_signs == y_sign) & (x_signs == x_sign))
            overlap, vectors = np.linalg.eigh(profiles[index] @ profiles[index].T)
            orthonormal = (vectors / np.sqrt(4 * overlap)) @ vectors.T @ profiles[index]
            self._blocks[y_sign, x_sign] = ModeBlock(index, orthonormal)

    def compute_position_blocks(self) -> list[ModeBlock]:
        """Return the matrix ⟨m|x|m'⟩ in core radii, as its blocks among the cosine modes and among the sine modes."""
        blocks = []
        for y_sign in (1, -1):
            even, odd = self._blocks[y_sign, 1], self._blocks[y_sign, -1]
            coupling, zeros = 4 * (even.matrix * self._x) @ odd.matrix.T, np.zeros
            matrix = np.block(
                [[zeros((len(even.mode_index),) * 2), coupling], [coupling.T, zeros((len(odd.mode_index),) * 2)]]
            )
            blocks.append(ModeBlock(np.r_[even.mode_index, odd.mode_index], matrix))
        return blocks

    def reduce_precision(self) -> None:
        """Round the profiles to float32, which suffices for fields but not for the phases of a propagator."""
        self._blocks = {
            key: ModeBlock(index, matrix.astype(np.float32)) for key, (index, matrix) in self._blocks.items()
        }

    def project_fields(self, fields: Complex) -> Complex:
        """Return the (B, M) mode amplitudes of (B, G, G) `fields`."""
        amplitudes = np.empty((len(fields), self._mode_count), np.complex64)
        for (y_sign, x_sign), block in self._blocks.items():
            folded = self._fold_axis(self._fold_axis(fields, 1, y_sign), 2, x_sign)
            amplitudes[:, block.mode_index] = multiply_complex_real(folded[:, self._mask], block.matrix.T)
        return amplitudes

    def expand_amplitudes(self, amplitudes: Complex) -> Complex:
        """Return the (..., G, G) fields of (..., M) mode `amplitudes`."""
        half, batch_shape = self._half, amplitudes.shape[:-1]
        fields = np.zeros((*batch_shape, 2 * half, 2 * half), np.complex64)
        parts = {
            key: multiply_complex_real(amplitudes[..., index], rows) for key, (index, rows) in self._blocks.items()
        }
        for y_side, x_side in product((1, -1), repeat=2):
            quadrant = fields[..., ::y_side, ::x_side][..., half:, half:]
            total = parts[1, 1] + x_side * parts[1, -1] + y_side * (parts[-1, 1] + x_side * parts[-1, -1])
            quadrant[..., self._mask] = total
        return fields

    def compute_coupled_power(self, row_fields: Complex, column_fields: Complex) -> float:
        """Return the total guided power of all products of one of the (G, n) `row_fields` and of `column_fields`."""
        power = 0.0
        for (y_sign, x_sign), block in self._blocks.items():
            rows, columns = self._fold_axis(row_fields, 0, y_sign), self._fold_axis(column_fields, 0, x_sign)
            profiles = np.zeros((len(block.mode_index), *self._mask.shape), np.float32)
            profiles[:, self._mask] = block.matrix
            power += float(np.square(np.abs(rows.T @ profiles @ columns)).sum(dtype=np.float64))
        return power

    def _fold_axis(self, values: Complex, axis: int, sign: int) -> Complex:
        """Return the positive half of `axis` of `values`, plus `sign` times the mirrored negative half."""
        negative, positive = np.split(values, 2, axis)
        return np.asarray(positive + sign * np.flip(negative, axis))


def multiply_complex_real(vectors: Complex, real: Real) -> Complex:
    """Return `vectors` @ `real` without making a complex copy of the matrix."""
    row_count = 2 * int(np.prod(vectors.shape[:-1]))
    parts = np.stack([vectors.real, vectors.imag]).reshape(row_count, len(real)) @ real
    product = np.empty((*vectors.shape[:-1], real.shape[1]), np.complex64)
    product.real, product.imag = parts.reshape(2, *product.shape)
    return product


def diagonalize_blocks(blocks: list[ModeBlock], mode_count: int) -> tuple[Real, list[ModeBlock]]:
    """Return the (M,) eigenvalues of a symmetric block-diagonal matrix, and its blocks of float32 eigenvectors."""
    values, vector_blocks = np.empty(mode_count), []
    for index, matrix in blocks:
        values[index], vectors = np.linalg.eigh(matrix)
        vector_blocks.append(ModeBlock(index, vectors.astype(np.float32)))
    return values, vector_blocks


def apply_phases(amplitudes: Complex, phases: Real, eigenvectors: list[ModeBlock]) -> Complex:
    """Return (B, M) `amplitudes` with each of the `eigenvectors` of `diagonalize_blocks` delayed by its `phases`."""
    result, factors = np.empty_like(amplitudes), np.exp(1j * phases).astype(np.complex64)
    for index, vectors in eigenvectors:
        delayed = multiply_complex_real(amplitudes.take(index, 1), vectors) * factors[index]
        result[:, index] = multiply_complex_real(delayed, vectors.T)
    return result
