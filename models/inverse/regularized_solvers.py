"""Reconstruct a sample by ridge regression or with a sparsity penalty on pixels or tiles, with optional background."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress
from models.inverse.error_bars import compute_pixel_posterior
from models.inverse.method_types import Penalty
from models.inverse.operators import Dense, create_dct_matrix
from models.inverse.proximal import ProximalMap, exempt_dense_codes, grouped, lasso, threshold_nonnegative
from models.inverse.sensing_problem import SampleEstimate, SensingProblem

# Candidate λ, relative to the smallest λ that zeroes all codes.
RELATIVE_WEIGHTS = tuple(0.3 / 2.2**step for step in range(8))
STEP_COUNT, PREVIEW_STEP_COUNT, PREVIEW_RELATIVE_WEIGHT = 400, 80, 0.05
TILE_SIDE_PX = 4  # adjacent tiles overlap by half
MAX_BACKGROUND_COSINES = 5  # per axis


@dataclass(frozen=True)
class _PenalizedProblem:
    """The lasso problem of one penalty. Background codes come first, followed by the penalized codes."""

    matrix: Tensor  # (M, codes)
    shrink: ProximalMap
    group_size: int
    pixel_indices: Tensor  # the pixel of each penalized code
    background_atoms: Tensor  # (dense codes, P)


class PenalizedSolver:
    """Solves `problem` under a sparsity `penalty`. The sample is non-negative; the background is unconstrained."""

    def __init__(self, problem: SensingProblem, penalty: Penalty) -> None:
        self._problem, self._model = problem, _build_problem(problem, penalty)
        self._dense_count = len(self._model.background_atoms)
        directions = self._model.matrix[:, : self._dense_count]
        self._foreground = problem.project_out(directions / directions.norm(dim=0)) if self._dense_count else problem
        correlations = (self._foreground.signal @ self._foreground.patterns)[self._model.pixel_indices].relu()
        self._max_weight = correlations.view(-1, self._model.group_size).norm(dim=1).max().clamp(min=1e-20)

    def solve_path(
        self, relative_weights: tuple[float, ...], steps: int = STEP_COUNT, progress: ProgressCallback = ignore_progress
    ) -> list[Tensor]:
        """Return the (P,) sample plus background for each λ in `relative_weights`, solved as one batch."""
        parts = map(self._decode, self._solve_codes(relative_weights, steps, progress))
        return [mean if background is None else mean + background for mean, background in parts]

    def estimate_sample(
        self, relative_weight: float, noise: float, is_exact: bool, progress: ProgressCallback
    ) -> SampleEstimate:
        """Return the solution for one λ, given the standard deviation `noise` σ.

        The variance is that of the Gaussian prior with variance σ²‖x_g‖/λ, whose posterior has the same mean.
        """
        (codes,) = self._solve_codes((relative_weight,), 2 * STEP_COUNT, progress)
        model, problem = self._model, self._foreground
        group_norms = codes[self._dense_count :].view(-1, model.group_size).norm(dim=1)
        prior = codes.new_zeros(problem.patterns.shape[1])
        prior = prior.index_add(0, model.pixel_indices, group_norms.repeat_interleave(model.group_size))
        prior, pixels = noise**2 * (prior / (relative_weight * self._max_weight)), problem.create_gaussian_atoms((0,))
        posterior = compute_pixel_posterior(problem, pixels, prior, codes.new_tensor(noise**2), is_exact, progress)
        mean, background = self._decode(codes)
        return replace(posterior, mean=mean, background=background)

    def _solve_codes(self, relative_weights: tuple[float, ...], steps: int, progress: ProgressCallback) -> Tensor:
        model, y = self._model, self._problem.signal
        weights = self._max_weight * y.new_tensor(relative_weights)
        weights = weights[:, None, None] if model.group_size > 1 else weights[:, None]
        return lasso(Dense(model.matrix), y.expand(len(weights), -1), weights, steps, model.shrink, progress=progress)

    def _decode(self, codes: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the (P,) sample and the (P,) background, if any, of `codes`."""
        model, dense_count = self._model, self._dense_count
        mean = codes.new_zeros(model.background_atoms.shape[1]).index_add(0, model.pixel_indices, codes[dense_count:])
        return mean, codes[:dense_count] @ model.background_atoms if dense_count else None


def compute_preview(problem: SensingProblem) -> Tensor:
    """Return a fast, approximate (P,) reconstruction of `problem`, for any number of patterns."""
    return PenalizedSolver(problem, "fista").solve_path((PREVIEW_RELATIVE_WEIGHT,), PREVIEW_STEP_COUNT)[0]


@dataclass(frozen=True)
class RidgeFit:
    """A ridge regression and its equivalent Gaussian model."""

    mean: Tensor  # (P,)
    prior: Tensor  # with `noise`, the variances of the Gaussian model whose posterior mean is `mean`
    noise: Tensor
    leave_one_out_errors: Tensor  # (M,)


def fit_ridge(problem: SensingProblem) -> list[RidgeFit]:
    """Return one fit per signal of `problem`, each with the λ that minimizes its leave-one-out error."""
    patterns = problem.patterns
    is_tall = len(patterns) > patterns.shape[1]
    values, vectors = torch.linalg.eigh((patterns.T @ patterns if is_tall else patterns @ patterns.T).double())
    values = values.clamp(min=1e-7 * float(values[-1]))
    vectors = patterns.double() @ (vectors * values.rsqrt()) if is_tall else vectors
    weights = values.mean() * torch.logspace(-4, 2, 25, dtype=values.dtype, device=values.device)
    shrinkage = values / (values + weights[:, None])
    leverages = shrinkage @ vectors.square().T

    def fit_signal(y: Tensor) -> RidgeFit:
        coefficients = y @ vectors
        errors = (y - (shrinkage * coefficients) @ vectors.T) / (1 - leverages)
        best = errors.square().sum(1).argmin()
        dual = (y - (shrinkage[best] * coefficients) @ vectors.T) / weights[best]
        prior_variance = (y @ dual / len(y)).float()
        return RidgeFit(dual.float() @ patterns, prior_variance, prior_variance * weights[best].float(), errors[best])

    return [fit_signal(y) for y in problem.signal.double().reshape(-1, len(patterns))]


def _build_problem(problem: SensingProblem, penalty: Penalty) -> _PenalizedProblem:
    """Build the lasso problem: pixels for "fista", overlapping tiles for "group", or pixels plus smooth cosines."""
    patterns, (height, width) = problem.patterns, problem.shape
    pixel_indices, no_background = problem.illuminated_mask.nonzero()[:, 0], patterns[:0]
    if penalty == "fista":
        return _PenalizedProblem(patterns[:, pixel_indices], threshold_nonnegative, 1, pixel_indices, no_background)
    if penalty == "group":
        rows, columns = (_create_tile_indices(side, patterns.device) for side in problem.shape)
        tiles = (rows[:, None, :, None] * width + columns[:, None]).flatten(2).flatten(0, 1)
        size, pixel_indices = tiles.shape[1], tiles[problem.illuminated_mask[tiles].any(1)].flatten()
        shrink = grouped(size, positive=True)
        return _PenalizedProblem(patterns[:, pixel_indices], shrink, size, pixel_indices, no_background)
    cosine_count = min(MAX_BACKGROUND_COSINES, int((len(patterns) / 4) ** 0.5))
    frequencies = torch.arange(cosine_count, device=pixel_indices.device)
    y_cosines, x_cosines = (create_dct_matrix(side, frequencies[:side]) for side in (height, width))
    cosines = torch.einsum("ai,bj->abij", y_cosines, x_cosines).flatten(2).flatten(0, 1).float()
    cosines = cosines * problem.illuminated_mask
    directions, singular_values, mixtures = torch.linalg.svd(patterns @ cosines.T, full_matrices=False)
    # Matches the scale of the sparse columns, so one step size suits both.
    is_observable, size = singular_values > 0.03 * singular_values[0], patterns.norm() / len(patterns) ** 0.5
    matrix = torch.cat([size * directions[:, is_observable], patterns[:, pixel_indices]], 1)
    background_atoms = (size / singular_values[is_observable, None] * mixtures[is_observable]) @ cosines
    shrink = exempt_dense_codes(len(background_atoms), threshold_nonnegative)
    return _PenalizedProblem(matrix, shrink, 1, pixel_indices, background_atoms)


def _create_tile_indices(side: int, device: torch.device) -> Tensor:
    """Return the (tile count, tile side) pixel indices of the tiles along an axis of `side` pixels."""
    size = min(TILE_SIDE_PX, side)
    starts = torch.arange(0, side - size + TILE_SIDE_PX // 2, TILE_SIDE_PX // 2, device=device).clamp(max=side - size)
    return starts[:, None] + torch.arange(size, device=device)
