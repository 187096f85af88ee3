"""Fast products of large real and complex matrices. A leading 2 marks a split complex tensor."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from models.core.compute import join_complex, split_complex

# Both are empirical, on two AVX2 cores.
MIN_CONVOLUTION_SIDES = 16, 256, 1024  # of the smallest, the middle and the largest dimension of a product
MIN_SPLIT_SIDE = 128  # of a single complex product, for splitting its factors to save time


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """Return the real product `a @ b`.

    A large one on a CPU is a 1 × 1 convolution, for which torch calls oneDNN. Its `matmul` calls MKL, which is about
    1.5 times slower on AMD processors.
    """
    sides = sorted([*a.shape, b.shape[1]])
    if not a.is_cpu or any(side < minimum for side, minimum in zip(sides, MIN_CONVOLUTION_SIDES, strict=True)):
        return a @ b
    if a.is_contiguous() and a.numel() >= b.numel():  # an image with its channels last is not copied
        return torch.nn.functional.conv2d(a[None, :, None].permute(0, 3, 1, 2), b.T[:, :, None, None])[0, :, :, 0].T
    return torch.nn.functional.conv2d(b[None, :, None], a[:, :, None, None])[0, :, 0]


@dataclass(frozen=True)
class ComplexMatrix:
    """An (m, n) complex matrix whose products take three real ones in place of four, in any real precision."""

    parts: Tensor  # (3, m, n): the real part, the imaginary part, and their sum

    @classmethod
    def from_split(cls, pair: Tensor, dtype: torch.dtype) -> Self:
        """Return the matrix of a split (2, m, n) `pair`, for products in `dtype`."""
        parts = pair.new_empty(3, *pair.shape[1:], dtype=dtype)
        parts[:2] = pair
        torch.add(parts[0], parts[1], out=parts[2])
        return cls(parts)

    @classmethod
    def from_complex(cls, matrix: Tensor, dtype: torch.dtype) -> Self:
        """Return the complex `matrix`, for products in `dtype`."""
        return cls.from_split(torch.view_as_real(matrix.resolve_conj()).permute(2, 0, 1), dtype)

    def multiply(self, pair: Tensor, *, is_adjoint: bool = False) -> Tensor:
        """Return the split product of this matrix, or its conjugate transpose, and a split (2, n or m, c) `pair`."""
        pair, sign = pair.to(self.parts.dtype), -1 if is_adjoint else 1
        operands = pair[0], pair[1], torch.add(pair[1], pair[0], alpha=sign)
        real, imaginary, mixed = map(multiply_matrices, self.parts.mT if is_adjoint else self.parts, operands)
        mixed.sub_(imaginary).sub_(real, alpha=sign)
        return torch.stack([real.sub_(imaginary, alpha=sign), mixed])


def multiply_complex_matrices(a: Tensor, b: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the complex product `a @ b`, computed by real matrix products in `dtype`."""
    if dtype == torch.float32 and min(*a.shape, b.shape[1]) < MIN_SPLIT_SIDE:
        return a @ b
    return join_complex(ComplexMatrix.from_complex(a, dtype).multiply(split_complex(b)))


def compute_gram_matrix(pair: Tensor) -> Tensor:
    """Return the split (2, m, m) product A Aᴴ of the split (2, m, n) `pair` A, by two real products."""
    real, imaginary = pair
    # This is the sum of the real part, which is symmetric, and the imaginary part, which is antisymmetric.
    total = multiply_matrices(torch.cat([real + imaginary, imaginary - real], 1), torch.cat([real.T, imaginary.T]))
    return torch.stack([total + total.T, total - total.T]).div_(2)
