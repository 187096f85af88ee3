"""Reconstruct a sample from illumination patterns and their signals, and validate it on held-out patterns.

Shapes: M patterns of h × w = P pixels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, run_cancellable, scale_progress
from models.inverse import multiscale
from models.inverse.error_bars import compute_pixel_posterior
from models.inverse.method_types import Method, Penalty, Solver
from models.inverse.offset_estimation import find_atypical_patterns, resolve_uniform_level
from models.inverse.operators import RandomStream
from models.inverse.regularized_solvers import RELATIVE_WEIGHTS, PenalizedSolver, fit_ridge
from models.inverse.sample_prior import SamplePrior
from models.inverse.sensing_problem import SampleEstimate, SensingProblem

CANDIDATE_LAGS, MAX_LAG_PATTERN_COUNT = (1, -1, 2, -2, 3), 1000
# Fits all patterns, starting from the training fit.
FinalFit = Callable[[SensingProblem, ProgressCallback], SampleEstimate]
HeldOutError = Callable[[Tensor], Tensor]  # mean squared held-out error of a (P,) sample in normalized units
EXACT_BYTES_PER_ENTRY = 64, 48  # peak memory per entry of an M × M matrix, and per entry of the M × P patterns


@dataclass(frozen=True)
class HeldOutOptions:
    """Settings for the held-out test and for outlier rejection. All are empirical, and none was tuned on a bench."""

    held_out_fraction: float = 0.1
    min_held_out_count: int = 5
    max_weighting_count: int = 30  # caps the held-out count when two fits are weighted, so a near tie keeps both
    outlier_threshold: float = 8  # in median residuals
    max_outlier_fraction: float = 0.05  # if more readings exceed the threshold, none is rejected
    max_attempts: int = 3  # fits, between which outliers are removed
    max_warm_start_error: float = 0.25  # above this held-out error, the other sign is tried and the final fit restarts


OPTIONS = HeldOutOptions()


class SolverMemoryError(MemoryError):
    """The exact solver was requested, and does not fit in the free memory."""

    def __init__(self, required_bytes: int) -> None:
        super().__init__(f"The exact solver needs {required_bytes:,} bytes.")
        self.required_bytes = required_bytes


@dataclass(frozen=True)
class Reconstruction:
    """A reconstructed sample and its diagnostics. Images are (h, w), in signal units per pattern unit."""

    mean: Tensor
    variance: Tensor
    background: Tensor | None
    noise: float  # standard deviation of the noise, relative to that of the signal
    level_uncertainty: float  # uniform level that cannot be distinguished from an offset of the signal
    held_out_indices: Tensor
    predicted: Tensor  # the held-out signals, as predicted by the fit to the other patterns
    residual: float  # RMS error of `predicted`, relative to that of predicting the mean signal
    uniform_residual: float  # `residual` of the best uniform sample, at most 1
    negative_fraction: float  # fraction of the image's energy below zero; see `_compute_negative_fraction`
    outlier_indices: Tensor  # readings that were rejected
    solver: Solver
    converged: bool  # whether every linear solve converged


def reconstruct_sample(
    patterns: Tensor,
    signal: Tensor,
    method: Method | SamplePrior,
    solver: Solver,
    progress: ProgressCallback,
    free_bytes: float = math.inf,
) -> Reconstruction:
    """Reconstruct the sample from `patterns` (M, h, w) and `signal` (M,), by `method` or under a learned prior.

    A first fit predicts the held-out readings and identifies outliers. The returned image is then fitted to all
    readings but the outliers. Raises SolverMemoryError if `solver` is "exact" and needs more than `free_bytes`.
    """
    is_rejected, signal = torch.zeros_like(signal, dtype=torch.bool), signal.double()
    is_atypical = find_atypical_patterns(patterns)
    is_atypical &= is_atypical.sum() <= OPTIONS.max_outlier_fraction * len(is_atypical)
    for attempt in range(1, OPTIONS.max_attempts + 1):
        held_out, training = split_held_out((~is_rejected & ~is_atypical).nonzero()[:, 0])
        training, valid = torch.cat([training, is_atypical.nonzero()[:, 0]]), (~is_rejected).nonzero()[:, 0]
        subset = SensingProblem.from_readings(patterns[training], signal[training])
        subset = run_cancellable(subset.compress_rows, progress)
        is_exact = _choose_exact(subset, solver, free_bytes)
        compute_error = partial(_compute_error, subset, patterns[held_out], signal[held_out])
        fit_progress = scale_progress(progress, 0, 0.65)
        sample, fit_all = _fit_sample(subset, method, is_exact, compute_error, len(held_out), fit_progress)
        predicted = subset.predict_signal(patterns, sample)
        is_outlier = _find_outliers(signal, (signal - predicted).abs(), held_out, training)
        is_outlier &= ~is_rejected & ~is_atypical
        has_few_outliers = 0 < is_outlier.sum() <= OPTIONS.max_outlier_fraction * len(valid)
        if attempt == OPTIONS.max_attempts or not has_few_outliers or _is_raster(subset):
            break
        is_rejected |= is_outlier
    problem = SensingProblem.from_readings(patterns[valid], signal[valid], subset)
    problem = run_cancellable(problem.compress_rows, progress)
    estimate = fit_all(problem, scale_progress(progress, 0.65, 1))
    estimate, level_uncertainty = resolve_uniform_level(problem, patterns.sum((1, 2), dtype=torch.float64), estimate)
    baseline_error = compute_error(torch.zeros_like(sample)).clamp(min=1e-30)
    residual = float((compute_error(sample) / baseline_error).sqrt())
    uniform_residual = float((compute_error(_fit_uniform_sample(subset)) / baseline_error).sqrt().clamp(max=1))
    unit, shape = problem.sample_unit, problem.shape
    mean, variance = unit * estimate.mean.view(shape).double(), unit**2 * estimate.variance.view(shape).double()
    background = None if estimate.background is None else unit * estimate.background.view(shape).double()
    posterior = mean, variance, background, estimate.noise, unit * level_uncertainty
    validation = held_out, predicted[held_out], residual, uniform_residual
    faults = _compute_negative_fraction(problem, estimate.total), is_rejected.nonzero()[:, 0]
    return Reconstruction(*posterior, *validation, *faults, "exact" if is_exact else "cg", estimate.converged)


def split_held_out(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Split `indices` into held-out and training indices, with a fixed seed."""
    count = max(round(OPTIONS.held_out_fraction * len(indices)), OPTIONS.min_held_out_count)
    shuffled = indices[RandomStream(0).sample_permutation(len(indices), indices.device)]
    return shuffled[:count], shuffled[count:]


def estimate_lag(patterns: Tensor, signal: Tensor) -> int | None:
    """Return the number of patterns by which `signal` lags, or None if no shift clearly improves a ridge fit."""
    lags = (0, *CANDIDATE_LAGS)
    shifted = torch.stack([signal.roll(-lag) for lag in lags])
    problem = SensingProblem.from_readings(patterns[:MAX_LAG_PATTERN_COUNT], shifted[:, :MAX_LAG_PATTERN_COUNT])
    errors = torch.stack([fit.leave_one_out_errors.square().mean() for fit in fit_ridge(problem)])
    return lags[int(errors.argmin())] if errors.min() < 0.8 * errors[0] else None


def _choose_exact(problem: SensingProblem, solver: Solver, free_bytes: float) -> bool:
    """Return whether to use the exact solver. "auto" selects it only if it fits in `free_bytes`."""
    row_count, pixel_count = problem.patterns.shape
    required_bytes = row_count * (EXACT_BYTES_PER_ENTRY[0] * row_count + EXACT_BYTES_PER_ENTRY[1] * pixel_count)
    if solver == "exact" and required_bytes > free_bytes:
        raise SolverMemoryError(required_bytes)
    if solver == "auto":
        return multiscale.prefers_exact_solver(problem) and required_bytes <= free_bytes
    return solver == "exact"


def _fit_uniform_sample(problem: SensingProblem) -> Tensor:
    """Return the (P,) least-squares uniform sample, whose signal follows each pattern's total intensity."""
    totals = problem.patterns.sum(1)
    return (totals @ problem.signal / totals.square().sum().clamp(min=1e-20)).expand(problem.patterns.shape[1])


def _compute_negative_fraction(problem: SensingProblem, sample: Tensor) -> float:
    """Return Σ w·min(x, 0)² / Σ w·x² for the (P,) `sample` x, where w is the variance of each pixel's illumination."""
    energy = sample.square() * problem.pixel_power
    return float(energy[sample < 0].sum() / energy.sum().clamp(min=1e-30))


def _compute_error(problem: SensingProblem, patterns: Tensor, signal: Tensor, sample: Tensor) -> Tensor:
    """Return the mean squared error of the signal that `sample` predicts, in normalized units."""
    return (problem.predict_signal(patterns, sample) - signal).square().mean() / problem.signal_unit**2


def _is_raster(problem: SensingProblem) -> bool:
    """Return whether one pattern dominates each pixel. An unpredictable reading is then not an outlier."""
    power = problem.patterns[:, problem.illuminated_mask].square()
    return bool((power.amax(0) / power.sum(0)).median() > 0.8)


def _find_outliers(signal: Tensor, residuals: Tensor, held_out: Tensor, training: Tensor) -> Tensor:
    """Return the (M,) mask of readings whose residual far exceeds both the median residual and the signal's spread.

    Such readings come from a missed trigger or a flash.
    """
    median_residual = residuals[held_out].median().maximum(residuals[training].median())
    signal_spread = (signal - signal.median()).abs().median()
    return (residuals > OPTIONS.outlier_threshold * median_residual) & (residuals > 2 * signal_spread)


def _fit_sample(
    problem: SensingProblem,
    method: Method | SamplePrior,
    is_exact: bool,
    compute_error: HeldOutError,
    held_out_count: int,
    progress: ProgressCallback,
) -> tuple[Tensor, FinalFit]:
    """Return the (P,) sample that fits the training `problem`, and the function that fits all patterns."""
    if isinstance(method, SamplePrior):
        sample = method.estimate_sample(problem, is_exact, progress).mean
        return sample, lambda full_problem, progress: method.estimate_sample(full_problem, is_exact, progress)
    if method == "ridge":
        return run_cancellable(partial(fit_ridge, problem), progress)[0].mean, partial(_finish_ridge, is_exact=is_exact)
    if method == "bayes":
        return _fit_bayes(problem, is_exact, compute_error, held_out_count, progress)
    return _fit_penalized(problem, method, is_exact, compute_error, progress)


def _finish_ridge(problem: SensingProblem, progress: ProgressCallback, is_exact: bool) -> SampleEstimate:
    """Return the posterior under the Gaussian prior that is equivalent to the best ridge fit."""
    (fit,) = run_cancellable(partial(fit_ridge, problem), progress)
    prior = fit.prior.expand(len(fit.mean))
    return compute_pixel_posterior(problem, problem.create_gaussian_atoms((0,)), prior, fit.noise, is_exact, progress)


def _fit_penalized(
    problem: SensingProblem, penalty: Penalty, is_exact: bool, compute_error: HeldOutError, progress: ProgressCallback
) -> tuple[Tensor, FinalFit]:
    """Like `_fit_sample`, for a sparsity `penalty` whose weight is selected by the held-out error."""
    solver = run_cancellable(partial(PenalizedSolver, problem, penalty), progress)
    samples = solver.solve_path(RELATIVE_WEIGHTS, progress=progress)
    errors = torch.stack([compute_error(sample) for sample in samples])
    best, noise = int(errors.argmin()), max(float(errors.min().sqrt()), 1e-3)

    def fit_all(full_problem: SensingProblem, progress: ProgressCallback) -> SampleEstimate:
        full_solver = run_cancellable(partial(PenalizedSolver, full_problem, penalty), progress)
        return full_solver.estimate_sample(RELATIVE_WEIGHTS[best], noise, is_exact, progress)

    return samples[best], fit_all


def _fit_bayes(
    problem: SensingProblem, is_exact: bool, compute_error: HeldOutError, test_count: int, progress: ProgressCallback
) -> tuple[Tensor, FinalFit]:
    """Like `_fit_sample`, for two sparse Bayesian fits that are weighted by their held-out errors.

    One dictionary includes single pixels and the other does not. Speckle cannot distinguish a point from a small disc,
    so the difference between the fits is added to the variance.
    """
    families = list(map(problem.create_gaussian_atoms, (multiscale.SHARP_WIDTHS_PX, multiscale.SMOOTH_WIDTHS_PX)))

    def fit_both(flipped: bool) -> tuple[Tensor, Tensor, list[multiscale.PriorVariances]]:
        tasks = zip(families, (scale_progress(progress, 0, 0.5), scale_progress(progress, 0.5, 1)), strict=True)
        fits = [multiscale.learn_variances(problem, atoms, is_exact, None, report, flipped) for atoms, report in tasks]
        errors = torch.stack([compute_error(mean) + 1e-12 for _, mean in fits])
        weights = (-min(test_count, OPTIONS.max_weighting_count) / 8 * errors.log()).softmax(0).float()
        return weights @ torch.stack([mean for _, mean in fits]), weights, [state for state, _ in fits]

    best_fit, flipped = fit_both(flipped=False), False
    if compute_error(best_fit[0]) > OPTIONS.max_warm_start_error:
        flipped_fit = fit_both(flipped=True)
        if compute_error(flipped_fit[0]) < compute_error(best_fit[0]) / 2:
            best_fit, flipped = flipped_fit, True
    sample, weights, states = best_fit
    is_warm_start = bool(compute_error(sample) < OPTIONS.max_warm_start_error)

    def fit_all(full_problem: SensingProblem, progress: ProgressCallback) -> SampleEstimate:
        estimates = []
        for index, (atoms, start) in enumerate(zip(families, states, strict=True)):
            fit_progress = scale_progress(progress, index / 2, (index + 1) / 2)
            initial = start if is_warm_start else None
            state, _ = multiscale.learn_variances(full_problem, atoms, is_exact, initial, fit_progress, flipped)
            all_atoms, prior = multiscale.add_pixel_atoms(atoms, state)
            estimates.append(compute_pixel_posterior(full_problem, all_atoms, prior, state.noise, is_exact, progress))
        means = torch.stack([estimate.mean for estimate in estimates])
        variances = torch.stack([estimate.variance for estimate in estimates])
        mean, noises = weights @ means, weights.new_tensor([estimate.noise for estimate in estimates])
        variance = weights @ (variances + (means - mean).square())
        converged = all(estimate.converged for estimate in estimates)
        return SampleEstimate(mean, variance, float(weights @ noises), converged=converged)

    return sample, fit_all
