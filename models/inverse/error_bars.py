"""The per-pixel posterior of a sample, given a Gaussian prior on the codes of a dictionary.

A sparse prior assigns zero variance to pruned atoms. Each pixel's variance is therefore computed as if a feature of
typical brightness were also allowed there, so that it shows what the data can exclude.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress
from models.inverse.blocked_linalg import multiply_matrices
from models.inverse.operators import RandomStream, SeparableDictionary
from models.inverse.posterior import CovarianceFreeSolver, compute_whitening_matrix
from models.inverse.sensing_problem import SampleEstimate, SensingProblem

SAMPLE_COUNT, SAMPLE_BATCH_SIZE = 128, 32
MAX_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class DictionarySensing:
    """The `SensingOperator` from the codes of `atoms` to the signals of `patterns` (M, P), without a stored matrix."""

    patterns: Tensor
    atoms: SeparableDictionary

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.patterns), sum(self.atoms.family_sizes)

    @property
    def cost(self) -> float:
        return self.patterns.numel()

    def forward(self, x: Tensor) -> Tensor:
        return self.atoms.forward(x) @ self.patterns.T

    def adjoint(self, y: Tensor) -> Tensor:
        return self.atoms.adjoint(y @ self.patterns)

    @cached_property
    def column_power(self) -> Tensor:
        return torch.stack([self.atoms.adjoint(rows).square().sum(0) for rows in self.split_rows(self.patterns)]).sum(0)

    def to_dense(self, progress: ProgressCallback = ignore_progress) -> Tensor:
        matrix = self.patterns.new_empty(self.shape)
        for rows, output in zip(self.split_rows(self.patterns), self.split_rows(matrix), strict=True):
            progress()
            output.copy_(self.atoms.adjoint(rows))
        return matrix

    def split_rows(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Split `rows` into chunks whose codes have about MAX_CHUNK_ELEMENTS elements."""
        return rows.chunk(-(-len(rows) * self.shape[1] // MAX_CHUNK_ELEMENTS))

    def compute_covariances(self, prior: Tensor, progress: ProgressCallback) -> tuple[Tensor, Tensor]:
        """Return the signal covariance (M, M) and the signal-pixel covariance (M, P) for code variances `prior`."""
        cross_covariance = torch.empty_like(self.patterns)
        for rows, output in zip(self.split_rows(self.patterns), self.split_rows(cross_covariance), strict=True):
            progress()
            output.copy_(self.atoms.forward(prior * self.atoms.adjoint(rows)))
        return multiply_matrices(cross_covariance, self.patterns.T, progress), cross_covariance


def compute_pixel_posterior(
    problem: SensingProblem,
    atoms: SeparableDictionary,
    prior: Tensor,
    noise: Tensor,
    is_exact: bool,
    progress: ProgressCallback,
) -> SampleEstimate:
    """Return the per-pixel posterior of `problem`, for code variances `prior` and noise variance `noise`."""
    compute_moments = _compute_exact_moments if is_exact else _estimate_moments
    mean, variance, information, recovered_fraction, converged = compute_moments(problem, atoms, prior, noise, progress)
    power = mean.square() + variance
    feature_variance = power.square().sum() / power.sum().clamp(min=1e-30)
    max_precision = problem.pixel_power / noise  # precision of a pixel if all others were known
    feature_precision = 1 / feature_variance.maximum(1 / max_precision.max())
    variance = variance + (1 - recovered_fraction).square() / (information + feature_precision)
    variance = variance.maximum(1 / (max_precision + feature_precision))
    return SampleEstimate(mean, variance, float(noise.sqrt()), converged=converged)


Moments = tuple[Tensor, Tensor, Tensor, Tensor, bool]  # see `_compute_exact_moments`


def _compute_exact_moments(
    problem: SensingProblem, atoms: SeparableDictionary, prior: Tensor, noise: Tensor, progress: ProgressCallback
) -> Moments:
    """Return four (P,) arrays and a convergence flag.

    The arrays are the mean, the variance, the information φᵀC⁻¹φ (φ is the pixel's column of the patterns, C the signal
    covariance), and the fraction of a feature at the pixel that the mean would recover.
    """
    covariance, cross_covariance = DictionarySensing(problem.patterns, atoms).compute_covariances(prior, progress)
    whitening = compute_whitening_matrix(covariance, noise, progress)
    u = multiply_matrices(whitening, problem.patterns, progress)
    v = multiply_matrices(whitening, cross_covariance, progress)
    variance = (atoms.compute_pixel_variance(prior) - v.square().sum(0)).clamp(min=0)
    return whitening @ problem.signal @ v, variance, u.square().sum(0), (u * v).sum(0), True


def _estimate_moments(
    problem: SensingProblem, atoms: SeparableDictionary, prior: Tensor, noise: Tensor, progress: ProgressCallback
) -> Moments:
    """Estimate the result of `_compute_exact_moments` from SAMPLE_COUNT posterior samples."""
    operator = DictionarySensing(problem.patterns, atoms)
    solver = CovarianceFreeSolver(operator, prior.clamp(min=1e-12), noise, 1e-6, progress)
    rng, sums, codes, converged = RandomStream(1), prior.new_zeros(3, problem.patterns.shape[1]), None, True
    for _ in range(SAMPLE_COUNT // SAMPLE_BATCH_SIZE):
        samples = solver.sample_posterior(problem.signal, SAMPLE_BATCH_SIZE, rng, codes)
        u, v = samples.residuals @ problem.patterns / noise, atoms.forward(samples.recovered)
        sums += torch.stack([atoms.forward(samples.deviations).square(), u * u, u * v]).sum(1) / SAMPLE_COUNT
        codes, converged = samples.mean, converged and bool(samples.converged)
    assert codes is not None
    return atoms.forward(codes), sums[0], sums[1], sums[2].clamp(0, 1), converged
