"""How a recording's SLM departed from exp(iφ): a wrong grey-to-phase curve, or too short a settling time.

    field = exp(iφ) · table[bin(φ), bin(previous φ)]

All macropixels share the complex table. Shapes: K frames, N inputs, L bins of phase.
"""

from typing import Literal

import torch
from torch import Tensor

BIN_COUNT = 16  # even, so that a bin's edge falls on the jump that a binary grating leaves at π
# `static` depends on the current mask alone, and has an (L, 1) table. `transient` has an (L, L) one.
ResponseType = Literal["ideal", "static", "transient"]


def create_table(response_type: ResponseType, device: torch.device) -> Tensor:
    """Return the table of an ideal SLM, with the shape of `response_type`."""
    shape = {"ideal": (1, 1), "static": (BIN_COUNT, 1), "transient": (BIN_COUNT, BIN_COUNT)}[response_type]
    return torch.ones(shape, dtype=torch.complex64, device=device)


def index_table(table: Tensor, masks: Tensor, previous_masks: Tensor) -> Tensor:
    """Return the (K, N) indices into the flattened `table` for (K, h, w) `masks` and `previous_masks` in radians."""
    return _bin_phases(masks, table.shape[0]) * table.shape[1] + _bin_phases(previous_masks, table.shape[1])


def _bin_phases(phases: Tensor, bin_count: int) -> Tensor:
    return (phases.flatten(1) * (bin_count / (2 * torch.pi)) + 1e-4).floor().long().remainder(bin_count)


def apply_table(table: Tensor, indices: Tensor, inputs: Tensor) -> Tensor:
    """Return the (K, N + ...) ideal `inputs` with the table's factors applied to the first N columns."""
    count = indices.shape[1]
    return torch.cat([inputs[:, :count] * table.flatten()[indices], inputs[:, count:]], 1)


def update_table(table: Tensor, indices: Tensor, gradient: Tensor, curvature: Tensor) -> Tensor:
    """Take one Newton step on each entry, and normalise the table's mean to 1.

    `gradient` (K, N) is the descent direction for each input's factor, and `curvature` (N,) each input's power.
    """
    sums = gradient.real.new_zeros(table.numel(), 3)
    terms = torch.stack([gradient.real, gradient.imag, curvature.expand_as(indices)], 2)
    sums.index_add_(0, indices.flatten(), terms.flatten(0, 1))
    updated = table.flatten() + torch.complex(sums[:, 0], sums[:, 1]) / (sums[:, 2] + curvature.mean())
    return (updated * sums[:, 2].sum() / (updated * sums[:, 2]).sum()).view_as(table)


def compute_phase_errors(table: Tensor) -> Tensor:
    """Return a settled SLM's phase minus the commanded one, at the (L + 1,) edges of the bins from 0 to 2π."""
    factors = _get_settled_factors(table)
    errors = factors[0].angle() + torch.nn.functional.pad((factors[1:] / factors[:-1]).angle().cumsum(0), (1, 0))
    padded = torch.cat([2 * errors[:1] - errors[1:2], errors, 2 * errors[-1:] - errors[-2:-1]])
    return (padded[:-1] + padded[1:]) / 2


def normalize_table(table: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the equivalent `table` and (N + 1, P) `matrix` in which a settled SLM gives a pure phase from 0.

    The fit cannot tell a constant field in the table from unmodulated light. It is the centre of the circle that the
    settled fields lie on, and moves to the matrix's last row.
    """
    ideal = torch.exp(2j * torch.pi * (torch.arange(BIN_COUNT, device=table.device) + 0.5) / BIN_COUNT)
    settled = _get_settled_factors(table) * ideal
    design = torch.stack([2 * settled.real, 2 * settled.imag, torch.ones_like(settled.real)], 1)
    solution = torch.linalg.pinv(design) @ settled.abs().square()
    centre = torch.complex(solution[0], solution[1])
    table = table - (centre / ideal)[:, None]
    factor = torch.polar(_get_settled_factors(table).abs().mean(), compute_phase_errors(table)[0])
    return table / factor, torch.cat([matrix[:-1] * factor, matrix[-1:] + centre * matrix[:-1].sum(0)])


def _get_settled_factors(table: Tensor) -> Tensor:
    return table.expand(BIN_COUNT, BIN_COUNT).diagonal()
