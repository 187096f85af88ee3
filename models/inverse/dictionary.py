"""Autoencoders with one dictionary matrix: sparse, group-sparse, or dense-plus-sparse."""

from dataclasses import dataclass

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress
from models.core.training import minimize_loss
from models.inverse import proximal
from models.inverse.operators import Dense, RandomStream, compute_squared_modulus, estimate_norm_bound


@dataclass(frozen=True)
class Coding:
    """Encoder settings: `layers` proximal steps on groups of `group` codes, non-negative if `positive`."""

    weight: float  # λ
    layers: int = 15
    group: int = 1
    dense: int = 0  # number of leading atoms that are not penalized
    positive: bool = False
    momentum: bool = True  # True for FISTA, False for ISTA
    step: float | None = None  # step size τ; None selects the largest stable one


class Autoencoder:
    """Encodes by unrolled proximal steps, and decodes by multiplying with the same dictionary."""

    def __init__(self, atoms: Tensor, coding: Coding) -> None:
        """Initialize the dictionary from `atoms` (dimension, atom count)."""
        self._weights, self.coding = _normalize_columns(atoms).requires_grad_(), coding
        elementwise = proximal.threshold_nonnegative if coding.positive else proximal.soft_threshold
        shrink = proximal.grouped(coding.group, positive=coding.positive) if coding.group > 1 else elementwise
        self._shrink = proximal.exempt_dense_codes(coding.dense, shrink)

    @property
    def atoms(self) -> Tensor:
        """The (dimension, atom count) dictionary, with columns of unit norm."""
        return _normalize_columns(self._weights)

    def encode(self, y: Tensor) -> Tensor:
        """Return the (N, atom count) codes of `y` (N, dimension)."""
        coding = self.coding
        operator = Dense(atoms := self.atoms)
        step_size = coding.step or 1 / estimate_norm_bound(operator, atoms[0])
        layer = proximal.ProximalLayer(operator, step_size, coding.weight, self._shrink)
        return proximal.unroll_layers(y, [layer] * coding.layers, momentum=coding.momentum)

    def decode(self, codes: Tensor) -> Tensor:
        """Return the (N, dimension) reconstruction from `codes` (N, atom count)."""
        return Dense(self.atoms).forward(codes)

    def fit(
        self,
        y: Tensor,
        steps: int,
        rate: float = 1e-3,
        batch: int = 64,
        seed: int = 0,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        """Minimize the reconstruction error of `y` (N, dimension), with learning rate `rate` and batch size `batch`."""
        rng = RandomStream(seed)

        def compute_losses(_: int) -> list[Tensor]:
            examples = y[rng.sample_permutation(len(y), y.device)[:batch]]
            return [compute_squared_modulus(self.decode(self.encode(examples)) - examples).sum(1).mean()]

        minimize_loss([self._weights], rate, steps, compute_losses, progress)


def initialize_grouped_atoms(y: Tensor, groups: int, size: int, seed: int = 0) -> Tensor:
    """Return (dimension, `groups` · `size`) initial atoms from the examples `y` (N, dimension).

    Group centers are selected greedily to cover the examples, and each group holds its center's nearest neighbors.
    """
    normalized, rng = _normalize_columns(y.T).T, RandomStream(seed)
    candidates = rng.sample_permutation(len(y), y.device)[: 20 * groups]
    similarity = (normalized[candidates] @ normalized.mH).abs()
    coverage, selected = torch.zeros_like(similarity[0]), []
    for _ in range(groups):
        row = similarity.index_select(0, similarity.maximum(coverage).sum(1).argmax()[None])[0]
        selected.append(row.argsort(descending=True)[torch.arange(size, device=y.device) % len(y)])
        coverage = coverage.maximum(row)
    atoms = normalized[torch.cat(selected)].T
    return atoms.add(rng.sample_normal(atoms), alpha=0.05 / len(atoms) ** 0.5)


def _normalize_columns(atoms: Tensor) -> Tensor:
    return atoms * compute_squared_modulus(atoms).sum(0).clamp(min=1e-20).rsqrt()
