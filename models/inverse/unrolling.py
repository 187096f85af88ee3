"""Bayesian unrolling: the likelihood gradient of a latent Gaussian model, without an inverse or a determinant.

    z ~ N(ν, Γ⁻¹)    y = Φz + η + noise of precision Ψ    A = Γ + ΦᴴΨΦ    b = Γν + ΦᴴΨ(y − η)

Shapes: N data vectors, M measurements, D unknowns, K samples.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress
from models.core.training import minimize_loss
from models.inverse.conjugate import solve
from models.inverse.method_types import Gradient
from models.inverse.operators import LinearOperator, RandomStream, compute_squared_modulus

DEFAULT_SAMPLE_COUNT, DEFAULT_SOLVER_STEPS = 10, 30


@dataclass(frozen=True)
class Latent:
    """A latent Gaussian model. Any field may depend on learned parameters."""

    operator: LinearOperator  # Φ
    precision: Tensor  # (D,) Γ
    noise_precision: Tensor  # (M,) Ψ, or (N, 1, M) with 0 for missing measurements
    mean: Tensor | float = 0  # ν
    offset: Tensor | float = 0  # η
    column_power: Tensor | float = 0  # squared column norms of Φ, or an estimate, for the preconditioner
    tolerance: float = 0  # relative residual at which the solver stops early

    def apply_precision(self, x: Tensor) -> Tensor:
        """Return A x, where A is the posterior precision."""
        return self.operator.adjoint(self.noise_precision * self.operator.forward(x)).addcmul(self.precision, x)

    def compute_energy(self, z: Tensor, data: Tensor | float = 0) -> Tensor:
        """Return zᴴΓz + (data − Φz)ᴴΨ(data − Φz), as sums of squares so that large terms cannot cancel."""
        residual = self.noise_precision * compute_squared_modulus(data - self.operator.forward(z))
        return (self.precision * compute_squared_modulus(z)).sum(-1) + residual.sum(-1)

    def solve_system(self, right_hand_side: Tensor, steps: int) -> Tensor:
        """Return A⁻¹ · `right_hand_side` after at most `steps` conjugate gradient steps."""
        diagonal = self.precision + self.noise_precision.mean(-1, keepdim=True) * self.column_power
        return solve(self.apply_precision, right_hand_side, diagonal.detach(), steps, self.tolerance).x

    def center_data(self, y: Tensor) -> Tensor:
        """Return y − η − Φν, of shape (N, 1, M), for `y` (N, M)."""
        return y[:, None] - self.offset - self.operator.forward(self.mean + torch.zeros_like(self.precision).to(y))

    def estimate_latents(self, y: Tensor, steps: int = DEFAULT_SOLVER_STEPS) -> Tensor:
        """Return the (N, D) posterior means for `y` (N, M)."""
        right_hand_side = self.operator.adjoint(self.noise_precision * self.center_data(y))
        return self.mean + self.solve_system(right_hand_side, steps)[:, 0]

    @torch.no_grad()
    def sample_perturbations(self, y: Tensor, count: int, rng: RandomStream) -> Tensor:
        """Return `count` vectors δ ~ N(0, A), so that A⁻¹δ has the posterior's covariance.

        The shape is (K, D), or (N, K, D) if each data vector has its own Ψ.
        """
        batch = (*self.noise_precision.shape[:-2], count)
        prior_term = self.precision.sqrt() * rng.sample_normal(self.precision.to(y), *batch)
        return prior_term + self.operator.adjoint(self.noise_precision.sqrt() * rng.sample_normal(y[0], *batch))


def compute_surrogate_loss(model: Latent, y: Tensor, deltas: Tensor, steps: int, gradient: Gradient) -> Tensor:
    """Return a loss whose gradient, but not value, is that of the mean negative log-likelihood of `y` (N, M).

    `deltas` come from `Latent.sample_perturbations`. The "network" `gradient` also backpropagates through the solver's
    `steps`; "output" does not. For complex data the terms are doubled.
    """
    data, psi = model.center_data(y), model.noise_precision
    with torch.set_grad_enabled(gradient == "network"):
        means = model.solve_system(model.operator.adjoint(psi * data), steps)
        deviations = model.solve_system(deltas, steps)
    log_determinants = model.precision.log().sum() + torch.where(psi > 0, psi, 1).log().sum(-1).mean()
    stationary = model.compute_energy(deviations) - 2 * (deltas.conj() * deviations).real.sum(-1)
    total = model.compute_energy(means, data).mean() + stationary.mean() - log_determinants
    return total if y.is_complex() else total / 2


def fit(
    weights: Iterable[Tensor],
    batch: Callable[[int], tuple[Latent, Tensor]],
    steps: int,
    rate: float = 0.05,
    gradient: Gradient = "output",
    *,
    solver_steps: int = DEFAULT_SOLVER_STEPS,
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Maximize the likelihood over `weights`, in `steps` steps with learning rate `rate`.

    `batch`(step) returns the model, built from `weights`, and its (N, M) data. Each step uses `samples` perturbations
    and at most `solver_steps` conjugate gradient steps.
    """
    rng = RandomStream(seed)

    def compute_losses(step: int) -> list[Tensor]:
        model, y = batch(step)
        return [compute_surrogate_loss(model, y, model.sample_perturbations(y, samples, rng), solver_steps, gradient)]

    minimize_loss(weights, rate, steps, compute_losses, lambda fraction=None, loss=None: progress(fraction))
