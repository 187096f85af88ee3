"""Dense linear algebra in blocks of bounded cost. `progress` is called between blocks and may raise to cancel."""

import math

import torch
from torch import Tensor

from models.core.compute import ProgressCallback

MAX_BLOCK_MULTIPLICATIONS = 2**31  # multiplications in one library call: about 0.1 s on one CPU core
PANEL_WIDTH = 512


def multiply_matrices(left: Tensor, right: Tensor, progress: ProgressCallback) -> Tensor:
    """Return the (M, N) product of `left` (M, K) and `right` (K, N)."""
    side = max(math.isqrt(MAX_BLOCK_MULTIPLICATIONS // max(len(right), 1)), 1)
    width = side * side // max(min(side, len(left)), 1)
    product = left.new_empty(len(left), right.shape[1])
    for row in range(0, len(left), side):
        for column in range(0, right.shape[1], width):
            progress()
            rows, columns = slice(row, row + side), slice(column, column + width)
            product[rows, columns] = left[rows] @ right[:, columns]
    return product


def factorize_in_place(matrix: Tensor, progress: ProgressCallback) -> Tensor:
    """Overwrite the Hermitian positive definite (M, M) `matrix` with its lower Cholesky factor, and return it."""
    for start in range(0, len(matrix), PANEL_WIDTH):
        stop = start + PANEL_WIDTH
        panel = matrix[start:, start:stop]
        panel -= multiply_matrices(matrix[start:, :start], matrix[start:stop, :start].mH, progress)
        diagonal = torch.linalg.cholesky(panel[:PANEL_WIDTH])
        panel[PANEL_WIDTH:] = torch.linalg.solve_triangular(diagonal.mH, panel[PANEL_WIDTH:], upper=True, left=False)
        panel[:PANEL_WIDTH] = diagonal
        matrix[start:stop, stop:] = 0
    return matrix


def invert_lower_triangular(factor: Tensor, progress: ProgressCallback) -> Tensor:
    """Return the inverse of the lower triangular (M, M) `factor`, by blocked forward substitution."""
    inverse = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
    for start in range(0, len(factor), PANEL_WIDTH):
        stop = start + PANEL_WIDTH
        rows = inverse[start:stop, :stop]
        rows[:, :start] = -multiply_matrices(factor[start:stop, :start], inverse[:start, :start], progress)
        rows.copy_(torch.linalg.solve_triangular(factor[start:stop, start:stop], rows, upper=False))
    return inverse
