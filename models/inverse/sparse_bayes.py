"""Sparse Bayesian learning: expectation-maximization of each unknown's prior variance (Lin, Song, Bilgic and Ba)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress
from models.inverse.method_types import Solver
from models.inverse.operators import RandomStream, SensingOperator, compute_squared_modulus
from models.inverse.posterior import CovarianceFreeSolver, GaussianPosterior, compute_exact_posterior, is_exact_cheaper

DEFAULT_PROBE_COUNT, FINAL_SAMPLE_COUNT = 10, 50  # the samples give the final variances
MIN_RELATIVE_PRIOR_VARIANCE = 1e-10  # relative to the initial prior variance


@dataclass(frozen=True)
class SparseBayesResult:
    """The posterior, the learned hyperparameters, and the solver that was used."""

    posterior: GaussianPosterior
    prior: Tensor  # (D,) variances, 1/α
    noise: Tensor  # variance, 1/β
    solver: Solver
    log_evidence: list[Tensor]  # one value per E-step; empty unless the solver is exact


def sparse_bayes(
    operator: SensingOperator,
    y: Tensor,
    noise: float | None = None,
    *,
    iterations: int = 50,
    solver: Solver = "auto",
    probes: int = DEFAULT_PROBE_COUNT,
    group: int = 1,
    positive: bool = False,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> SparseBayesResult:
    """Infer a sparse z from `y` = `operator` · z + noise, in `iterations` EM steps.

    `noise` is the standard deviation, and is learned if None. `solver` is "exact", "cg" (covariance-free, with `probes`
    random probes) or "auto", which selects the cheaper. `group` consecutive unknowns share one variance. `positive`
    uses the moments of Gaussians truncated at zero, which is an approximation.
    """
    if solver == "auto":
        solver = "exact" if is_exact_cheaper(operator.shape, operator.cost, probes) else "cg"
    power = compute_squared_modulus(y).sum().clamp(min=torch.finfo(y.real.dtype).tiny ** 0.5)
    initial_prior = power / operator.column_power.sum()  # the prior variance that explains the power of the data
    prior = initial_prior.expand(operator.shape[1])
    variance = power / len(y) / 100 if noise is None else power * 0 + noise**2
    rng, evidence = RandomStream(seed), list[Tensor]()
    matrix = operator.to_dense().to(torch.promote_types(y.dtype, torch.float64)) if solver == "exact" else None

    def run_e_step(start: Tensor | None) -> GaussianPosterior:
        if matrix is None:
            signs = rng.sample_signs(prior, probes).to(y.dtype)
            cg_solver = CovarianceFreeSolver(operator, prior, variance, progress=progress)
            return cg_solver.estimate_posterior(y, signs, start)
        exact = compute_exact_posterior(matrix, y.to(matrix.dtype), prior.double(), variance.double())
        assert exact.log_evidence is not None
        evidence.append(exact.log_evidence)
        return replace(exact, mean=exact.mean.to(y.dtype), variance=exact.variance.to(prior.dtype))

    posterior = run_e_step(None)
    for iteration in range(iterations):
        progress(iteration / iterations)
        mean, marginals = posterior.mean, posterior.variance
        if noise is None:
            effective_rank = (1 - marginals / prior).sum()
            variance = (compute_squared_modulus(y - operator.forward(mean)).sum() + effective_rank * variance) / len(y)
        moment = compute_truncated_moment(mean, marginals) if positive else compute_squared_modulus(mean) + marginals
        prior = moment.view(-1, group).mean(1).repeat_interleave(group)
        prior = prior.maximum(MIN_RELATIVE_PRIOR_VARIANCE * initial_prior)
        posterior = run_e_step(mean)
    if matrix is None and iterations:
        final_solver = CovarianceFreeSolver(operator, prior, variance, 1e-6, progress)
        posterior = _estimate_variances(final_solver, y, posterior.mean, rng)
    return SparseBayesResult(posterior, prior, variance, solver, evidence)


def _estimate_variances(solver: CovarianceFreeSolver, y: Tensor, mean: Tensor, rng: RandomStream) -> GaussianPosterior:
    """Estimate the variances from posterior samples. A few probes suffice for EM, but leave many variances at zero."""
    variance, converged = torch.zeros_like(solver.prior), y.new_ones((), dtype=torch.bool)
    for _ in range(FINAL_SAMPLE_COUNT // DEFAULT_PROBE_COUNT):
        samples = solver.sample_posterior(y, DEFAULT_PROBE_COUNT, rng, mean)
        variance += compute_squared_modulus(samples.deviations).sum(0) / FINAL_SAMPLE_COUNT
        mean, converged = samples.mean, converged & samples.converged
    return GaussianPosterior(mean, variance, converged)


def compute_truncated_moment(mean: Tensor, variance: Tensor) -> Tensor:
    """Return E[z² | z ≥ 0] for z ~ N(`mean`, `variance`). Uses float64, as the terms cancel for very negative means."""
    mu, s = mean.double(), variance.double().clamp(min=1e-200)
    a = mu / (2 * s).sqrt()
    moment: Tensor = mu.square() + s + mu * (2 * s / math.pi).sqrt() / torch.special.erfcx(-a)
    return torch.where(a < -100, s / a.square(), moment).to(mean.dtype)
