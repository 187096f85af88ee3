"""Sparse Bayesian learning with multiscale Gaussian atoms, for samples of beads, extended shapes, or both.

An atom's prior variance is the sum of an individual term and a term that all atoms of its width share. With more atoms
than patterns, plain EM would fit the noise too, so an atom is kept only if it raises the evidence by a margin.

Every variance, including that of the noise, is updated by the ratio of the two terms of the log evidence's gradient:
the data term (aᵀC⁻¹y)² and the complexity term aᵀC⁻¹a, where a is the atom's signal and C the covariance of the signal
y.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, run_cancellable
from models.inverse.blocked_linalg import multiply_matrices
from models.inverse.error_bars import DictionarySensing
from models.inverse.operators import RandomStream, SeparableDictionary
from models.inverse.posterior import CovarianceFreeSolver, compute_whitening_matrix, is_exact_cheaper
from models.inverse.sensing_problem import SensingProblem, find_illuminated

# Standard deviations; 0 is a single pixel.
SHARP_WIDTHS_PX, SMOOTH_WIDTHS_PX = (0.0, 0.75, 1.4, 3.0), (0.55, 0.95, 1.8, 4.0)
ITERATION_COUNT, WARM_ITERATION_COUNT = 20, 4
MAX_EXACT_ELEMENTS = 2**29  # bounds the size of the dense (M, atom count) matrix


@dataclass(frozen=True)
class MultiscaleOptions:
    """Tuned constants of the variance updates. All are empirical, and none was tuned on a bench."""

    evidence_margin: float = 5  # an atom is kept if it raises twice the log evidence by about this much
    ramp_iterations: int = 9  # the margin and the pruning threshold reach their full values after these
    prune_threshold: float = 0.02  # minimum well-determinedness (variance × complexity term) of an atom
    opposite_sign_weight: float = 0.3  # scales the data term of an atom whose sign differs from the features'
    small_width_count: int = 2  # the number of widths that count as small features
    pixel_variance_factor: float = 12  # variance of a small feature's pixels, relative to that of its atoms
    min_skewness: float = 0.2  # a weaker negative skew may be chance, so the features are assumed bright
    sample_count: int = 16  # posterior samples per iteration of the covariance-free solver


OPTIONS = MultiscaleOptions()


@dataclass(frozen=True)
class PriorVariances:
    """The learned variances of the atoms and of the noise."""

    active_indices: Tensor  # the atoms that have not been pruned
    individual: Tensor
    shared: Tensor  # one per width
    noise: Tensor
    sign: Tensor  # −1 if the features are darker than their surroundings, else 1

    def compute_prior(self, atoms: SeparableDictionary) -> Tensor:
        """Return the prior variance of every atom in `atoms`: its shared plus its individual term."""
        shared = torch.cat([value.expand(size) for value, size in zip(self.shared, atoms.family_sizes, strict=True)])
        return shared.index_add(0, self.active_indices, self.individual)


@dataclass(frozen=True)
class _EvidenceTerms:
    """The terms of the log evidence's gradient, ordered as: active atoms, widths, noise."""

    data: Tensor  # aᵀC⁻¹y; for a width or the noise, the norm over its atoms
    complexity: Tensor
    codes: Tensor  # posterior mean of all atoms


def prefers_exact_solver(problem: SensingProblem) -> bool:
    """Return whether the exact solver is cheaper. After pruning, it averages about one atom per pixel."""
    row_count, pixel_count = problem.patterns.shape
    is_cheaper = is_exact_cheaper((row_count, pixel_count), row_count * pixel_count, OPTIONS.sample_count)
    return is_cheaper and 3 * row_count * pixel_count < MAX_EXACT_ELEMENTS


def learn_variances(
    problem: SensingProblem,
    atoms: SeparableDictionary,
    is_exact: bool,
    start: PriorVariances | None,
    progress: ProgressCallback,
    flipped: bool = False,
) -> tuple[PriorVariances, Tensor]:
    """Return the variances that maximize the evidence of `problem`, and the (P,) posterior mean of the sample.

    From a warm `start`, only WARM_ITERATION_COUNT iterations run. `flipped` inverts the estimated sign of the features.
    """
    operator = DictionarySensing(problem.patterns, atoms)
    evidence = (_ExactEvidence if is_exact else _SampledEvidence)(operator, problem.signal, progress)
    state = start or _initialize_variances(problem, operator, evidence, flipped, progress)
    iteration_count = WARM_ITERATION_COUNT if start else ITERATION_COUNT
    for iteration in range(iteration_count):
        progress(iteration / iteration_count)
        terms, active_count = evidence.compute_terms(state), len(state.active_indices)
        ramp = min(1, iteration / OPTIONS.ramp_iterations)
        margin = 1 + (OPTIONS.evidence_margin - 1) * (1 if start else ramp)
        ratio = terms.data.abs() / terms.complexity.clamp(min=1e-30).sqrt()
        sign_weight = torch.where(terms.data[:active_count] * state.sign > 0, 1, OPTIONS.opposite_sign_weight)
        individual = state.individual * ratio[:active_count] * sign_weight / margin**0.5
        retained = (individual * terms.complexity[:active_count] > OPTIONS.prune_threshold * ramp**2).nonzero()[:, 0]
        shared = (state.shared * ratio[active_count:-1]).clamp(min=1e-15)
        noise = (state.noise * ratio[-1]).clamp(min=evidence.MIN_NOISE_VARIANCE)
        state = PriorVariances(state.active_indices[retained], individual[retained], shared, noise, state.sign)
    return state, atoms.forward(evidence.compute_terms(state).codes)


def add_pixel_atoms(atoms: SeparableDictionary, state: PriorVariances) -> tuple[SeparableDictionary, Tensor]:
    """Return `atoms` and their prior, extended by single pixels that let small features deviate from Gaussians.

    The pixels' variance scales with the small atoms' fraction of the prior, because in an extended sample small atoms
    mostly fit noise.
    """
    small = SeparableDictionary(atoms.shape, atoms.families[: OPTIONS.small_width_count])
    prior = state.compute_prior(atoms)
    individual = replace(state, shared=0 * state.shared).compute_prior(atoms)[: sum(small.family_sizes)]
    scale = OPTIONS.pixel_variance_factor * individual.sum() / prior.sum()
    pixel_prior = scale * small.compute_pixel_variance(individual)
    return SeparableDictionary(atoms.shape, [*atoms.families, None]), torch.cat([prior, pixel_prior])


class _ExactEvidence:
    """Computes the gradient terms from the dense (M, M) covariance."""

    MIN_NOISE_VARIANCE = 3e-5

    def __init__(self, operator: DictionarySensing, y: Tensor, progress: ProgressCallback) -> None:
        self._atoms, self._y, self._progress, self._matrix = operator.atoms, y, progress, operator.to_dense(progress)
        families = self._matrix.split(operator.atoms.family_sizes, 1)
        self._kernels = torch.stack([multiply_matrices(columns, columns.T, progress) for columns in families])

    def compute_terms(self, state: PriorVariances) -> _EvidenceTerms:
        progress, columns = self._progress, self._matrix.gather(1, state.active_indices.expand(len(self._y), -1))
        progress()
        covariance = multiply_matrices(columns * state.individual, columns.T, progress)
        covariance.add_(torch.tensordot(state.shared, self._kernels, 1))
        whitening = compute_whitening_matrix(covariance, state.noise, progress)
        weights, inverse = whitening @ self._y @ whitening, multiply_matrices(whitening.T, whitening, progress)
        data_terms = weights @ self._matrix
        data_norms = torch.stack([part.norm() for part in (*data_terms.split(self._atoms.family_sizes), weights)])
        atom_costs = multiply_matrices(whitening, columns, progress).square_().sum(0)
        complexities = atom_costs, self._kernels.flatten(1) @ inverse.flatten(), inverse.trace()[None]
        data = torch.cat([data_terms[state.active_indices], data_norms])
        return _EvidenceTerms(data, torch.cat(complexities), state.compute_prior(self._atoms) * data_terms)


class _SampledEvidence:
    """Estimates the gradient terms from posterior samples, without forming a covariance."""

    MIN_NOISE_VARIANCE = 1e-3  # conjugate gradients converge too slowly below this

    def __init__(self, operator: DictionarySensing, y: Tensor, progress: ProgressCallback) -> None:
        self._operator, self._y, self._progress, self._rng = operator, y, progress, RandomStream(0)
        self._codes: Tensor | None = None

    def compute_terms(self, state: PriorVariances) -> _EvidenceTerms:
        operator, prior = self._operator, state.compute_prior(self._operator.atoms)
        solver = CovarianceFreeSolver(operator, prior, state.noise, 1e-5, self._progress)
        samples = solver.sample_posterior(self._y, OPTIONS.sample_count, self._rng, self._codes)
        self._codes, weights = samples.mean, (self._y - operator.forward(samples.mean)) / state.noise
        data_terms, complexities = samples.mean / prior, (samples.recovered / prior).square().mean(0)
        data_norms = torch.stack([part.norm() for part in (*data_terms.split(operator.atoms.family_sizes), weights)])
        noise_complexity = (samples.residuals / state.noise).square().mean(0)
        parts = *complexities.split(operator.atoms.family_sizes), noise_complexity
        complexity = torch.cat([complexities[state.active_indices], torch.stack([part.sum() for part in parts])])
        return _EvidenceTerms(torch.cat([data_terms[state.active_indices], data_norms]), complexity, samples.mean)


_Evidence = _ExactEvidence | _SampledEvidence


def _initialize_variances(
    problem: SensingProblem, operator: DictionarySensing, evidence: _Evidence, flipped: bool, progress: ProgressCallback
) -> PriorVariances:
    """Give each width an equal fraction of the signal, and take the features' sign from that estimate's skewness."""
    powers = run_cancellable(lambda: operator.column_power, progress).split(operator.atoms.family_sizes)
    shared = torch.stack([operator.shape[0] / len(powers) / power.sum().clamp(min=1e-20) for power in powers])
    index = torch.cat([find_illuminated(power) for power in powers]).nonzero()[:, 0]
    individual = torch.cat([variance.expand(len(power)) for variance, power in zip(shared, powers, strict=True)])[index]
    noise, sign = shared.new_tensor(0.1), shared.new_ones(())
    terms = evidence.compute_terms(PriorVariances(index[:0], individual[:0], shared, noise / 10, sign))
    pixels = operator.atoms.forward(terms.codes)[problem.bright_mask]
    is_dark = (pixels - pixels.mean()).pow(3).mean() < -OPTIONS.min_skewness * pixels.std(correction=0) ** 3
    return PriorVariances(index, 0.8 * individual, 0.1 * shared, noise, torch.where(is_dark ^ flipped, -sign, sign))
