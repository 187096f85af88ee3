"""Convolutional filter banks: unconstrained, rotated copies of base filters, or orbits of a learned linear action.

Shapes: n base filters of p × p pixels, with k copies each. The copies of one base filter (its orbit) are adjacent in
the bank. Filters are flattened in row-major order.
"""

import math
from typing import Literal, cast

import torch
from torch import Tensor, nn

from models.inverse.operators import create_dct_matrix

Closure = Literal["none", "penalty", "exact"]
INVERTIBILITY_WEIGHT, CLOSURE_WEIGHT = 1e-3, 1e-2  # μ and ν, the weights of the two penalties


class FilterBank(nn.Module):
    """Unconstrained filters: each orbit has `order` 1."""

    order = 1

    def __init__(self, base: Tensor) -> None:
        """Initialize the base filters from `base` (n, p, p)."""
        super().__init__()
        self.base = nn.Parameter(base.clone())

    def compute_filters(self) -> Tensor:
        """Return the (n · k, p, p) unit-norm filters. They are recomputed so that gradients reach the base filters."""
        orbits = self._compute_orbits().flatten(0, 1)
        return nn.functional.normalize(orbits, dim=1).view(-1, *self.base.shape[1:])

    def actions(self) -> Tensor | None:
        """Return the (n, p², p²) action G of each base filter, or None if the bank does not learn actions."""
        return None

    def compute_penalty(self) -> Tensor:
        """Return the scalar regularization term to add to the training loss."""
        return self.base.new_zeros(())

    def _compute_orbits(self) -> Tensor:
        """Return the (n, k, p²) flattened copies of each base filter."""
        return self.base.flatten(1)[:, None]


class RotationBank(FilterBank):
    """Orbits [w, Rw, …, Rᵏ⁻¹w] of a counterclockwise rotation R. Only orders 1, 2 and 4 are exact on a square grid."""

    rotations: Tensor

    def __init__(self, base: Tensor, order: int = 4) -> None:
        super().__init__(base)
        self.order = order
        is_inexact = 4 % order != 0
        rotations = [create_rotation_matrix(base.shape[-1], n / order, disc=is_inexact) for n in range(order)]
        self.register_buffer("rotations", torch.stack(rotations).to(base), persistent=False)

    def _compute_orbits(self) -> Tensor:
        return torch.einsum("kij,nj->nki", self.rotations, self.base.flatten(1))


class LearnedGroupBank(FilterBank):
    """Orbits [w, Gw, …, Gᵏ⁻¹w], with one learned matrix G per base filter.

    `closure` selects how Gᵏ = I is enforced. "none" is the published form, in which a second matrix H only keeps G
    invertible. "penalty" also penalizes ‖Gᵏ − I‖². "exact" learns an orthogonal Q in G = Q C Qᵀ, where Cᵏ = I.
    """

    initial_actions: Tensor

    def __init__(
        self, base: Tensor, order: int = 4, closure: Closure = "exact", initial_action: Tensor | None = None
    ) -> None:
        """Start from `initial_action`, a (p², p²) matrix of order k; by default `_create_cyclic_action`."""
        super().__init__(base)
        self.order, self.closure = order, closure
        action = _create_cyclic_action(base.shape[-1], order) if initial_action is None else initial_action
        actions = action.to(base).expand(len(base), -1, -1)
        self.register_buffer("initial_actions", actions.clone(), persistent=False)
        if closure == "exact":
            self.twist = nn.Parameter(torch.zeros_like(actions))
        else:
            self.action, self.inverse = nn.Parameter(actions.clone()), nn.Parameter(actions.mT.clone())

    def actions(self) -> Tensor:
        if self.closure != "exact":
            return self.action
        skew = self.twist - self.twist.mT
        identity = self._create_identity()
        q: Tensor = torch.linalg.solve_ex(identity + skew, identity - skew).result  # Cayley transform
        return q @ self.initial_actions @ q.mT

    def compute_penalty(self) -> Tensor:
        if self.closure == "exact":
            return super().compute_penalty()
        inverse_error = self.action @ self.inverse - self._create_identity()
        invertibility_penalty: Tensor = INVERTIBILITY_WEIGHT * torch.linalg.matrix_norm(inverse_error).sum()
        if self.closure == "none":
            return invertibility_penalty
        return invertibility_penalty + CLOSURE_WEIGHT * self.compute_closure_errors().sum()

    def compute_closure_errors(self) -> Tensor:
        """Return ‖Gᵏ − I‖² per base filter, shape (n,). It is 0 if G generates a cyclic group."""
        return (self.actions().matrix_power(self.order) - self._create_identity()).square().sum((1, 2))

    def _create_identity(self) -> Tensor:
        return torch.eye(self.initial_actions.shape[-1], dtype=self.base.dtype, device=self.base.device)

    def _compute_orbits(self) -> Tensor:
        actions, orbit = self.actions(), [self.base.flatten(1)[..., None]]
        for _ in range(self.order - 1):
            orbit.append(actions @ orbit[-1])
        return torch.stack(orbit, 1)[..., 0]


def create_rotation_matrix(side: int, turns: float, *, disc: bool = False) -> Tensor:
    """Return the (p², p²) matrix that rotates flattened filters by `turns` · 360°, with bilinear interpolation.

    Multiples of 90° give permutations. `disc` zeroes the pixels outside the inscribed circle.
    """
    offsets = torch.arange(side, dtype=torch.float64, device="cpu") - (side - 1) / 2
    y, x = (axis.flatten() for axis in torch.meshgrid(offsets, offsets, indexing="ij"))
    cos, sin = (round(function(2 * math.pi * turns), 12) for function in (math.cos, math.sin))
    dy, dx = (y * cos + x * sin)[:, None] - y, (x * cos - y * sin)[:, None] - x
    inside = (y.hypot(x) <= side / 2) | (not disc)
    return (1 - dy.abs()).relu() * (1 - dx.abs()).relu() * inside[:, None] * inside


def create_cosine_filters(side: int) -> Tensor:
    """Return the (p², p, p) orthonormal 2-D DCT basis for p = `side`, in order of increasing frequency."""
    dct = create_dct_matrix(side, k := torch.arange(side, device="cpu"))
    order = (k[:, None].square() + k.square()).flatten().argsort(stable=True)
    return torch.einsum("ai,bj->abij", dct, dct).flatten(0, 1)[order]


def _create_cyclic_action(side: int, order: int) -> Tensor:
    """Return a (p², p²) matrix of the given `order` that rotates pairs of cosines of similar frequency."""
    angle, count = 2 * math.pi / order, side**2
    cos, sin = math.cos(angle), math.sin(angle)
    rotation = torch.tensor([[cos, -sin], [sin, cos]], dtype=torch.float64, device="cpu")
    blocks = [rotation.new_ones(1, 1), *[rotation] * ((count - 1) // 2), *[rotation.new_ones(1, 1)] * (1 - count % 2)]
    basis = create_cosine_filters(side).flatten(1)
    return cast(Tensor, basis.T @ torch.block_diag(*blocks) @ basis)
