"""A compressive acquisition as a linear problem: each signal is the inner product of its pattern and the sample.

Shapes: M patterns of h × w = P pixels.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from models.inverse.operators import SeparableDictionary

MAX_UNCOMPRESSED_ROWS, MAX_COMPRESSION_RANK, NOISE_ROW_COUNT = 1200, 5000, 100  # see `compress_rows`; empirical
MAX_DISCARDED_VARIANCE = 0.002  # fraction of the patterns' variance that `compress_rows` may discard
MIN_RELATIVE_POWER = 0.02  # a pixel or an atom below this fraction of the typical power counts as dark


@dataclass(frozen=True)
class SensingProblem:
    """Patterns and signals that are centered, which removes any signal offset, and scaled to about unit variance."""

    patterns: Tensor  # (M − 1, P)
    signal: Tensor  # (M − 1,), or (N, M − 1) for N samples
    shape: tuple[int, int]
    mean_pattern: Tensor  # (P,) in the original units
    mean_signal: Tensor
    pattern_unit: float
    signal_unit: float

    @staticmethod
    def from_readings(patterns: Tensor, signal: Tensor, reference: "SensingProblem | None" = None) -> "SensingProblem":
        """Normalize `patterns` (M, h, w) and `signal` (M,) or (N, M), in the units of `reference` if it is given.

        The rows of a single positive signal are weighted by their inverse shot noise.
        """
        rows, y = patterns.flatten(1).float(), signal.double()
        is_photon_count = y.ndim == 1 and bool(y.min() > 0)
        weights = (y.median() / y).clamp(0.5, 2) if is_photon_count else y.new_ones(len(rows))
        weights = weights / weights.mean()
        mean_pattern, mean_signal = weights.float() @ rows / len(rows), (y @ weights / len(rows))[..., None]
        root_weights, rows, y = weights.sqrt(), rows - mean_pattern, y - mean_signal
        pattern_unit = reference.pattern_unit if reference else float(rows.std())
        signal_unit = reference.signal_unit if reference else float(y.std())
        rows, y = rows.mul_((root_weights / pattern_unit).float()[:, None]), y * root_weights / signal_unit
        # Centered rows are linearly dependent, which would act as a noise-free measurement. A Householder reflection
        # removes one row.
        reflector = root_weights[1:] / (root_weights[0] + root_weights.norm())
        rows, y = rows[1:].addr_(reflector.float(), rows[0], alpha=-1), y[..., 1:] - reflector * y[..., :1]
        shape = patterns.shape[1], patterns.shape[2]
        return SensingProblem(rows, y.float(), shape, mean_pattern, mean_signal, pattern_unit, signal_unit)

    @property
    def sample_unit(self) -> float:
        """The factor from a normalized sample to signal units per pattern unit."""
        return self.signal_unit / self.pattern_unit

    @cached_property
    def pixel_power(self) -> Tensor:
        """The (P,) sum of squares of each pixel over the patterns."""
        return self.patterns.square().sum(0)

    @cached_property
    def illuminated_mask(self) -> Tensor:
        """The (P,) mask of the pixels whose intensity varies between patterns."""
        return find_illuminated(self.pixel_power)

    @property
    def bright_mask(self) -> Tensor:
        """The (P,) mask of the pixels with at least half the median power of the illuminated ones."""
        return self.pixel_power >= self.pixel_power[self.illuminated_mask].median() / 2

    def predict_signal(self, patterns: Tensor, sample: Tensor) -> Tensor:
        """Return the (K,) signal, in the original units, of raw `patterns` (K, h, w) and a normalized `sample` (P,)."""
        deviations = torch.cat([(rows.float() - self.mean_pattern) @ sample for rows in patterns.flatten(1).split(256)])
        return self.mean_signal + deviations.double() * self.sample_unit

    def compress_rows(self) -> "SensingProblem":
        """Replace a highly redundant set of rows by its principal components, plus rows that hold the residual noise.

        Returns `self` if there are few rows, the eigendecomposition is too large, or less than 10% would be saved.
        """
        row_count, columns = len(self.patterns), self.patterns[:, self.illuminated_mask]
        if row_count <= MAX_UNCOMPRESSED_ROWS or min(columns.shape) > MAX_COMPRESSION_RANK:
            return self
        is_tall = row_count > columns.shape[1]
        values, vectors = torch.linalg.eigh(columns.T @ columns if is_tall else columns @ columns.T)
        is_retained = values.cumsum(0) > MAX_DISCARDED_VARIANCE * values.sum()
        if (rank := int(is_retained.sum())) + NOISE_ROW_COUNT > 0.9 * row_count:
            return self
        vectors, values = vectors[:, is_retained], values[is_retained]
        components = (columns @ (vectors * values.rsqrt()) if is_tall else vectors).T
        noise = (self.signal - (signal := components @ self.signal) @ components).norm() / (row_count - rank) ** 0.5
        patterns = torch.nn.functional.pad(components @ self.patterns, (0, 0, 0, NOISE_ROW_COUNT))
        return replace(self, patterns=patterns, signal=torch.cat([signal, noise.expand(NOISE_ROW_COUNT)]))

    def project_out(self, directions: Tensor) -> "SensingProblem":
        """Return the problem restricted to the complement of the orthonormal signal `directions` (M − 1, J)."""
        complement: Tensor = torch.linalg.qr(directions, "complete").Q[:, directions.shape[1] :]
        return replace(self, patterns=complement.T @ self.patterns, signal=self.signal @ complement)

    def create_gaussian_atoms(self, widths: tuple[float, ...]) -> SeparableDictionary:
        """Return Gaussians of each standard deviation in `widths` (pixels), spaced by about it. 0 gives pixels."""
        create = self._create_axis_atoms
        families = [(create(0, width), create(1, width)) if width else None for width in widths]
        return SeparableDictionary(self.shape, families)

    def _create_axis_atoms(self, axis: int, width: float) -> Tensor:
        side, spacing = self.shape[axis], max(1, round(1.1 * width))
        positions = torch.arange(side, device=self.patterns.device)
        distance = (positions[:, None] - (positions[::spacing] + (side - 1) % spacing / 2)) / width
        atoms = torch.exp(-distance.square().clamp(max=99) / 2) * (distance.abs() < 4.5)
        return atoms / atoms.square().sum(0).max().sqrt()


@dataclass(frozen=True)
class SampleEstimate:
    """A reconstructed sample, in the normalized units of its `SensingProblem`."""

    mean: Tensor  # (P,)
    variance: Tensor  # (P,)
    noise: float  # standard deviation
    background: Tensor | None = None  # (P,) contributes to the signal, but is not part of `mean`
    converged: bool = True  # whether every linear solve converged

    @property
    def total(self) -> Tensor:
        """The (P,) sum of the mean and the background."""
        return self.mean if self.background is None else self.mean + self.background


def find_illuminated(power: Tensor) -> Tensor:
    """Return the mask of the entries of `power` that are not dark.

    The reference is a power-weighted quantile, so a small core in a large frame is still detected.
    """
    ranked = power.sort().values
    return power > MIN_RELATIVE_POWER * ranked[(ranked.cumsum(0) < 0.2 * ranked.sum()).sum()]
