"""Resolve a sample's uniform level, which patterns of constant total intensity confound with a signal offset."""

from dataclasses import replace

import torch
from torch import Tensor

from models.inverse.sensing_problem import SampleEstimate, SensingProblem

MIN_TOTAL_INTENSITY_SPREAD = 0.007  # relative; a smaller spread may be camera noise alone


def resolve_uniform_level(
    problem: SensingProblem, totals: Tensor, estimate: SampleEstimate
) -> tuple[SampleEstimate, float]:
    """Return `estimate` with its uniform level corrected, and the level's uncertainty (0 if negligible).

    `totals` (M,) is the total intensity of each pattern. An image on a dark background is unchanged. An image that is
    negative or too bright gets the level that corresponds to zero signal offset.
    """
    if totals.std() >= MIN_TOTAL_INTENSITY_SPREAD * totals.mean():
        return estimate, 0
    illuminated, deviation = problem.illuminated_mask, estimate.variance.sqrt()
    unexplained = problem.mean_signal[0] / problem.sample_unit - problem.mean_pattern.double() @ estimate.total.double()
    level, sign = (unexplained / problem.mean_pattern[illuminated].sum()).float(), problem.mean_signal.sign().float()
    if level.abs() < deviation[illuminated].median():
        return estimate, 0
    if estimate.background is not None:
        return replace(estimate, background=estimate.background + level * illuminated), 0
    upper_bounds = (sign * estimate.mean + 2 * deviation)[illuminated]
    # Smallest level that keeps the image non-negative.
    min_level = -upper_bounds.kthvalue(1 + len(upper_bounds) // 100).values
    if min_level <= 0 and not min_level <= sign * level <= 0:
        return estimate, float(level)
    uncertainty = level - sign * min_level
    variance = estimate.variance + (uncertainty / 2) ** 2
    return replace(estimate, mean=estimate.mean + level * illuminated, variance=variance), float(uncertainty)


def find_atypical_patterns(patterns: Tensor) -> Tensor:
    """Return the (M,) mask of `patterns` that the others cannot predict, such as the flat one of a Hadamard set."""
    totals = patterns.sum((1, 2), dtype=torch.float64)
    deviations = (totals - totals.median()).abs()
    return deviations > 10 * deviations.median() + 0.2 * patterns[-1].abs().sum()
