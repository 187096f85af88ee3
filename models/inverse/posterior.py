"""The posterior of z ~ N(0, diag γ) given y = Φz + noise, computed exactly or without forming a covariance.

The posterior precision is Λ = ΦᴴΦ/σ² + diag(1/γ). Shapes: M measurements, D unknowns, K probes or samples.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress
from models.inverse.blocked_linalg import factorize_in_place, invert_lower_triangular
from models.inverse.conjugate import LinearSolution, solve
from models.inverse.operators import RandomStream, SensingOperator, compute_squared_modulus

MAX_SOLVER_STEPS, TYPICAL_SOLVER_STEPS = 1000, 100
# The smallest noise variance that survives rounding, in machine epsilons of the signal variance.
MIN_NOISE_EPSILONS = 200


@dataclass(frozen=True)
class GaussianPosterior:
    """The mean and the marginal variances of a posterior."""

    mean: Tensor  # (D,) μ
    variance: Tensor  # (D,) s
    converged: Tensor  # whether every linear solve converged
    log_evidence: Tensor | None = None  # up to a constant; None unless the posterior is exact


@dataclass(frozen=True)
class PosteriorSamples:
    """K simulations, each of which draws z from the prior, generates data from it, and solves for z again."""

    mean: Tensor  # (D,) posterior mean for the measured data
    recovered: Tensor  # (K, D) posterior mean for each simulated data set
    deviations: Tensor  # (K, D) z − `recovered`; `mean` + `deviations` are samples of the posterior
    residuals: Tensor  # (K, M) simulated data − Φ · `recovered`
    converged: Tensor


def is_exact_cheaper(shape: tuple[int, int], cost: float, probe_count: int) -> bool:
    """Return whether the exact (M, M) solver is cheaper than conjugate gradients.

    `shape` is (M, D), and `cost` is the number of multiplications in one product with the operator.
    """
    return 3 * shape[0] ** 2 * shape[1] <= 4 * cost * (probe_count + 1) * TYPICAL_SOLVER_STEPS


def compute_whitening_matrix(covariance: Tensor, noise: Tensor, progress: ProgressCallback = ignore_progress) -> Tensor:
    """Return the (M, M) matrix L⁻¹, where LLᴴ = `covariance` + `noise` · I."""
    floor = MIN_NOISE_EPSILONS * torch.finfo(noise.dtype).eps * covariance.diagonal().real.mean()
    total = covariance.to(torch.promote_types(covariance.dtype, torch.float64), copy=True)
    total.diagonal().add_(noise.maximum(floor))
    return invert_lower_triangular(factorize_in_place(total, progress).to(covariance.dtype), progress)


def compute_exact_posterior(matrix: Tensor, y: Tensor, prior: Tensor, noise: Tensor) -> GaussianPosterior:
    """Return the posterior for `matrix` Φ, `prior` γ and `noise` σ², by the Woodbury identity.

    Only an (M, M) matrix is inverted. In float32, the variances must be of similar magnitude.
    """
    whitening = compute_whitening_matrix((matrix * prior) @ matrix.mH, noise)
    columns, data = whitening @ matrix, whitening @ y
    variance = (prior - prior.square() * compute_squared_modulus(columns).sum(0)).clamp(min=0)
    factor = 2 if matrix.is_complex() else 1
    log_evidence = (whitening.diagonal().real.log().sum() - compute_squared_modulus(data).sum() / 2) * factor
    return GaussianPosterior(prior * (data @ columns.conj()), variance, y.new_ones((), dtype=torch.bool), log_evidence)


@dataclass(frozen=True)
class CovarianceFreeSolver:
    """Computes the posterior by conjugate gradients, using only products with `operator`."""

    operator: SensingOperator
    prior: Tensor  # (D,) γ
    noise: Tensor  # σ²
    tolerance: float = 1e-4
    progress: ProgressCallback = ignore_progress

    def estimate_posterior(self, y: Tensor, probes: Tensor, start: Tensor | None = None) -> GaussianPosterior:
        """Run the E-step of CoFEM: s = mean(p ⊙ Λ⁻¹p) over the (K, D) `probes` p of ±1, warm-started at `start`.

        The probes are scaled by the prior; otherwise the sampling noise of large variances would swamp small ones.
        """
        deviation = self.prior.sqrt()
        mean, solution = self._solve(y, probes / deviation, start)
        variance = (solution.x[1:] * probes).real.mean(0) * deviation
        return GaussianPosterior(mean, variance.clamp(min=0).minimum(self.prior), solution.converged.all())

    def sample_posterior(
        self, y: Tensor, count: int, rng: RandomStream, start: Tensor | None = None
    ) -> PosteriorSamples:
        """Return `count` posterior samples. Their variances are never negative and can be computed in any basis."""
        z = self.prior.sqrt() * rng.sample_normal(self.prior.to(y.dtype), count)
        data = self.operator.forward(z) + self.noise.sqrt() * rng.sample_normal(y, count)
        mean, solution = self._solve(y, self.operator.adjoint(data / self.noise), start)
        recovered = solution.x[1:]
        residuals = data - self.operator.forward(recovered)
        return PosteriorSamples(mean, recovered, z - recovered, residuals, solution.converged.all())

    def _solve(self, y: Tensor, extra_sides: Tensor, start: Tensor | None) -> tuple[Tensor, LinearSolution]:
        """Return the posterior mean, and the solution whose later rows are Λ⁻¹ · `extra_sides`.

        The mean is solved as a correction to `start`, so its error decreases from one E-step to the next.
        """
        operator, alpha, beta = self.operator, self.prior.reciprocal(), self.noise.reciprocal()

        def apply_precision(x: Tensor) -> Tensor:
            return operator.adjoint(beta * operator.forward(x)).addcmul(alpha, x)

        right_hand_side = operator.adjoint(beta * y) - (0 if start is None else apply_precision(start))
        diagonal = alpha + beta * operator.column_power
        all_sides = torch.cat([right_hand_side[None], extra_sides])
        solution = solve(apply_precision, all_sides, diagonal, MAX_SOLVER_STEPS, self.tolerance, self.progress)
        return solution.x[0] + (0 if start is None else start), solution
