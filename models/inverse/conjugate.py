"""A batched, preconditioned conjugate gradient solver that supports automatic differentiation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress

CONVERGENCE_CHECK_INTERVAL = 4  # steps between convergence checks, each of which synchronizes with the device


@dataclass(frozen=True)
class LinearSolution:
    """The result of `solve`: the (..., D) solution `x` and the number of steps that were run."""

    x: Tensor
    step_count: int
    converged: Tensor  # (...,) one flag per right-hand side


def solve(
    apply_matrix: Callable[[Tensor], Tensor],
    right_hand_side: Tensor,
    diagonal: Tensor,
    max_steps: int,
    tolerance: float = 0,
    progress: ProgressCallback = ignore_progress,
) -> LinearSolution:
    """Solve A x = `right_hand_side` (..., D) in at most `max_steps` steps.

    `apply_matrix` multiplies by the Hermitian positive definite A, and `diagonal` is the Jacobi preconditioner P. Each
    system has its own step sizes, and stops updating once rᴴP⁻¹r of its residual r falls to `tolerance` times its
    initial value.
    """
    preconditioner = diagonal.reciprocal()
    min_tolerance = torch.finfo(preconditioner.dtype).eps ** 2
    stop_threshold = _dot(right_hand_side, right_hand_side * preconditioner).detach() * (tolerance + min_tolerance)
    x, residual = torch.zeros_like(right_hand_side), right_hand_side
    direction = residual * preconditioner
    residual_norm = _dot(residual, direction)
    for step in range(max_steps):
        is_active = residual_norm > stop_threshold
        if step % CONVERGENCE_CHECK_INTERVAL == 0:
            progress()
            if not is_active.any():
                return LinearSolution(x, step, ~is_active[..., 0])
        product = apply_matrix(direction)
        # A converged system divides by infinity, which avoids 0/0 in both its value and its gradient.
        step_size = residual_norm / torch.where(is_active, _dot(direction, product), torch.inf)
        x, residual = x.addcmul(step_size, direction), residual.addcmul(step_size, product, value=-1)
        preconditioned, previous_norm = residual * preconditioner, torch.where(is_active, residual_norm, torch.inf)
        residual_norm = _dot(residual, preconditioned)
        direction = preconditioned.addcmul(residual_norm / previous_norm, direction)
    return LinearSolution(x, max_steps, (residual_norm <= stop_threshold)[..., 0])


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).sum(-1, keepdim=True).real
