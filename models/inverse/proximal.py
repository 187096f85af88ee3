"""Unrolled ISTA and FISTA, which minimize ½‖y − Ax‖² + λ · penalty(x) given the penalty's proximal map."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress
from models.inverse.operators import Dense, LinearOperator, compute_squared_modulus, estimate_norm_bound

Scalar = Tensor | float
ProximalMap = Callable[[Tensor, Scalar], Tensor]  # (values, threshold) -> shrunk values


@dataclass(frozen=True)
class ProximalLayer:
    """One proximal gradient step."""

    operator: LinearOperator
    step: Scalar  # τ
    weight: Scalar  # λ, as a scalar or per code
    shrink: ProximalMap


def soft_threshold(u: Tensor, threshold: Scalar) -> Tensor:
    """Apply the proximal map of ‖x‖₁. Complex values keep their phase."""
    if u.is_complex():
        return _shrink_magnitude(u, compute_squared_modulus(u), threshold)
    return u - u.clamp(-threshold, threshold)  # type: ignore[arg-type]


def threshold_nonnegative(u: Tensor, threshold: Scalar) -> Tensor:
    """Apply the proximal map of ‖x‖₁ subject to x ≥ 0."""
    return (u - threshold).relu()


def grouped(size: int, *, positive: bool = False, axis: int = -1) -> ProximalMap:
    """Return the proximal map of Σ‖x_g‖₂ (the group ReLU) for groups of `size` consecutive codes along `axis`.

    With `positive`, negative values are set to zero first.
    """

    def shrink(u: Tensor, threshold: Scalar) -> Tensor:
        group_axis = axis % u.ndim
        groups = (u.relu() if positive else u).unflatten(group_axis, (-1, size))
        power = compute_squared_modulus(groups).sum(group_axis + 1, keepdim=True)
        return _shrink_magnitude(groups, power, threshold).flatten(group_axis, group_axis + 1)

    return shrink


def unroll_layers(
    y: Tensor, layers: Iterable[ProximalLayer], *, momentum: bool = True, progress: ProgressCallback = ignore_progress
) -> Tensor:
    """Return x after x ← shrink(v + τ Aᴴ(y − A v); τλ) for each of the `layers`, starting from zero.

    With `momentum`, v is FISTA's extrapolation of x; otherwise v = x.
    """
    x: Tensor | None = None
    v, t = x, 1.0
    for layer in layers:
        progress()
        update = layer.operator.adjoint(layer.step * (y if v is None else y - layer.operator.forward(v)))
        previous_x, x = x, layer.shrink(update if v is None else v + update, layer.step * layer.weight)
        t, previous_t = (1 + math.sqrt(1 + 4 * t**2)) / 2, t
        v = x.lerp(previous_x, (1 - previous_t) / t) if momentum and previous_x is not None else x
    assert x is not None
    return x


def lasso(
    operator: LinearOperator,
    y: Tensor,
    weight: Scalar,
    steps: int,
    shrink: ProximalMap = soft_threshold,
    *,
    momentum: bool = True,
    progress: ProgressCallback = ignore_progress,
) -> Tensor:
    """Return the codes of `y` after `steps` identical layers with λ = `weight` and a stable step size τ."""
    like = operator.adjoint(y[0] if y.ndim > 1 else y)
    layer = ProximalLayer(operator, 1 / estimate_norm_bound(operator, like), weight, shrink)
    return unroll_layers(y, repeat(layer, steps), momentum=momentum, progress=progress)


def exempt_dense_codes(dense_count: int, shrink: ProximalMap = soft_threshold, axis: int = -1) -> ProximalMap:
    """Return a proximal map that applies `shrink` to all but the first `dense_count` codes along `axis`."""

    def shrink_sparse_codes(u: Tensor, threshold: Scalar) -> Tensor:
        dense, sparse = u.split([dense_count, u.shape[axis] - dense_count], axis)
        return torch.cat([dense, shrink(sparse, threshold)], axis)

    return shrink_sparse_codes if dense_count else shrink


def dense_and_sparse(
    dense: Tensor, sparse: Tensor, y: Tensor, weight: float, steps: int, dense_weight: float = math.inf
) -> tuple[Tensor, Tensor]:
    """Return the x and u that minimize ½‖y − Ax − Bu‖² + ‖Ax‖²/(2λ_x) + λ_u‖u‖₁.

    A is `dense`, B is `sparse`, λ_u is `weight` and λ_x is `dense_weight`. The second term enters as additional rows of
    one lasso problem.
    """
    rows, dense_count = torch.cat([dense, sparse], 1), dense.shape[1]
    if dense_weight < math.inf:
        rows = torch.cat([rows, torch.cat([dense / dense_weight**0.5, torch.zeros_like(sparse)], 1)])
        y = torch.cat([y, torch.zeros_like(y)], -1)
    codes = lasso(Dense(rows), y, weight, steps, exempt_dense_codes(dense_count))
    return codes[..., :dense_count], codes[..., dense_count:]


def _shrink_magnitude(u: Tensor, power: Tensor, threshold: Scalar) -> Tensor:
    return u * (1 - threshold * power.clamp(min=torch.finfo(power.dtype).tiny ** 0.5).rsqrt()).relu()
