"""Real and complex linear operators for the proximal and the Bayesian solvers.

Vectors lie along the last axis, and leading axes are batch axes.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

POWER_ITERATION_COUNT, NORM_SAFETY_FACTOR = 20, 1.05  # the factor corrects power iteration's underestimate


class LinearOperator(Protocol):
    """A linear map A with its adjoint."""

    def forward(self, x: Tensor) -> Tensor:
        """Return A x."""

    def adjoint(self, y: Tensor) -> Tensor:
        """Return Aᴴ y."""


class SensingOperator(LinearOperator, Protocol):
    """An (M, D) linear operator with the properties that the Bayesian solvers need. Its matrix need not be stored."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def column_power(self) -> Tensor:
        """The (D,) squared column norms: the diagonal of AᴴA."""

    @property
    def cost(self) -> float:
        """The number of multiplications in one matrix-vector product."""

    def to_dense(self) -> Tensor:
        """Return the (M, D) matrix."""


class Dense:
    """A `SensingOperator` that stores its (M, D) matrix."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.shape, self.cost = matrix, (matrix.shape[0], matrix.shape[1]), float(matrix.numel())

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.matrix.T

    def adjoint(self, y: Tensor) -> Tensor:
        return y @ self.matrix.conj()

    @cached_property
    def column_power(self) -> Tensor:
        return compute_squared_modulus(self.matrix).sum(0)

    def to_dense(self) -> Tensor:
        return self.matrix


class CosineRows:
    """Distinct `rows` of the orthonormal DCT-II of `size` real values, applied by one real FFT (Makhoul's method)."""

    def __init__(self, size: int, rows: Tensor, dtype: torch.dtype = torch.float32) -> None:
        self.rows, self.shape, self.cost = rows, (len(rows), size), 10 * size * math.log2(size)
        indices, k = torch.arange(size, device=rows.device), rows.double()
        self._order = torch.cat([indices[::2], indices[1::2].flip(0)])
        self._inverse_order, self._bins = self._order.argsort(), torch.minimum(rows, size - rows)
        self._norms = ((2 - (rows == 0).double()) / size).sqrt()
        twiddles = torch.polar(self._norms, math.pi / 2 * k / size * torch.where(2 * rows > size, 1, -1))
        is_paired = (self._bins > 0) & (2 * self._bins < size)  # the inverse real FFT counts these bins twice
        self._twiddles = twiddles.to(dtype.to_complex())
        self._adjoint_twiddles = (twiddles.conj() / (1 + is_paired)).to(dtype.to_complex())
        self._dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        spectrum: Tensor = torch.fft.rfft(_gather_last_axis(x, self._order))
        return (_gather_last_axis(spectrum, self._bins) * self._twiddles).real

    def adjoint(self, y: Tensor) -> Tensor:
        size, weighted = self.shape[1], y * self._adjoint_twiddles
        spectrum = weighted.new_zeros(*y.shape[:-1], size // 2 + 1)
        spectrum.scatter_add_(-1, self._bins.expand(weighted.shape), weighted)
        return _gather_last_axis(torch.fft.irfft(spectrum, size, norm="forward"), self._inverse_order)

    @cached_property
    def column_power(self) -> Tensor:
        """The squared column norms, by cos²θ = (1 + cos 2θ) / 2. One FFT sums the second term over the rows."""
        size, halves = self.shape[1], self._norms.square() / 2
        terms = torch.polar(halves, -math.pi * self.rows.double() / size)
        cosine_sums: Tensor = torch.fft.fft(terms.new_zeros(size).index_copy(0, self.rows, terms))
        return (halves.sum() + cosine_sums.real).to(self._dtype)

    def to_dense(self) -> Tensor:
        return create_dct_matrix(self.shape[1], self.rows).to(self._dtype)


AtomFamily = tuple[Tensor, Tensor] | None


class SeparableDictionary:
    """Synthesizes (H, W) images from families of atoms on separable grids.

    A family (rows (H, h), columns (W, w)) contributes rows · codes (h, w) · columnsᵀ. The family None has one atom per
    pixel.
    """

    def __init__(self, shape: tuple[int, int], families: Sequence[AtomFamily]) -> None:
        self.shape, self.families = shape, families
        self.family_sizes = [axes[0].shape[1] * axes[1].shape[1] if axes else math.prod(shape) for axes in families]

    def forward(self, x: Tensor) -> Tensor:
        """Return the (..., H·W) images of the codes `x` (..., atom count)."""
        parts = zip(self.families, x.split(self.family_sizes, -1), strict=True)
        images = (_apply_separable(family[0], codes, family[1]) if family else codes for family, codes in parts)
        return sum(images, x.new_zeros(()))

    def adjoint(self, y: Tensor) -> Tensor:
        return torch.cat([_apply_separable(axes[0].T, y, axes[1].T) if axes else y for axes in self.families], -1)

    def compute_pixel_variance(self, variance: Tensor) -> Tensor:
        """Return the (H·W,) variance of the pixels, for independent codes with the given `variance`."""
        squares = [family and (family[0].square(), family[1].square()) for family in self.families]
        return SeparableDictionary(self.shape, squares).forward(variance)


class Convolution:
    """Maps codes (B, C, H, W) to images (B, 1, H, W) with (C, p, p) filters of odd p and zero padding."""

    def __init__(self, filters: Tensor) -> None:
        self.filters, self._padding = filters[:, None].to(memory_format=torch.channels_last), filters.shape[-1] // 2
        self._flipped = self.filters.flip(2, 3)

    def forward(self, x: Tensor) -> Tensor:
        """Convolve depthwise and sum the channels, which is several times faster than a transposed convolution."""
        return torch.conv2d(x, self._flipped, padding=self._padding, groups=len(self.filters)).sum(1, keepdim=True)

    def adjoint(self, y: Tensor) -> Tensor:
        return torch.conv2d(y, self.filters.conj(), padding=self._padding)

    def compute_norm_bound(self) -> Tensor:
        """Return a bound on ‖A‖₂² from the filters' spectra. Unlike power iteration, it is invariant to rotation."""
        side = 4 * self.filters.shape[-1]
        return NORM_SAFETY_FACTOR * compute_squared_modulus(torch.fft.fft2(self.filters, (side, side))).sum(0).max()


def create_dct_matrix(size: int, rows: Tensor) -> Tensor:
    """Return the given `rows` of the orthonormal DCT-II matrix of `size` values, in float64."""
    k, positions = rows.double()[:, None], torch.arange(size, dtype=torch.float64, device=rows.device) + 0.5
    return torch.cos(math.pi * k * positions / size) * ((2 - (k == 0).double()) / size).sqrt()


def compute_squared_modulus(values: Tensor) -> Tensor:
    """Return |`values`|² for real or complex values."""
    return values.real.square() + values.imag.square() if values.is_complex() else values.square()


@torch.no_grad()
def estimate_norm_bound(operator: LinearOperator, like: Tensor) -> Tensor:
    """Return a slight overestimate of ‖A‖₂² by power iteration. `like` has the shape and dtype of one input."""
    x, norm = RandomStream(0).sample_normal(like), like.real.new_ones(())
    for _ in range(POWER_ITERATION_COUNT):
        x = operator.adjoint(operator.forward(x / norm))
        norm = x.norm().clamp(min=torch.finfo(norm.dtype).tiny)
    return NORM_SAFETY_FACTOR * norm


class RandomStream:
    """A seeded random number generator that yields the same values on every device."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def sample_normal(self, like: Tensor, *batch: int) -> Tensor:
        """Return unit-variance normal values of shape (*`batch`, *`like`.shape), circular if `like` is complex."""
        dtype = torch.complex64 if like.is_complex() else torch.float32
        return torch.randn(*batch, *like.shape, generator=self._generator, dtype=dtype, device="cpu").to(like)

    def sample_signs(self, like: Tensor, *batch: int) -> Tensor:
        """Return values of ±1 of shape (*`batch`, *`like`.shape)."""
        return 2 * self.sample_integers(2, (*batch, *like.shape), like.device).to(like.dtype) - 1

    def sample_integers(self, stop: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Return uniform integers from 0 to `stop` − 1."""
        return torch.randint(stop, shape, generator=self._generator, device="cpu").to(device)

    def sample_permutation(self, count: int, device: torch.device) -> Tensor:
        """Return a random permutation of range(`count`)."""
        return torch.randperm(count, generator=self._generator, device="cpu").to(device)


def _apply_separable(rows: Tensor, values: Tensor, columns: Tensor) -> Tensor:
    grid: Tensor = values.unflatten(-1, (rows.shape[1], -1))
    return (rows @ (grid @ columns.T)).flatten(-2)


def _gather_last_axis(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(-1, index.expand(*values.shape[:-1], -1))
