"""An emulated salamander retina: nine ganglion cells that pool rectified bipolar subunits and emit Poisson spikes.

    subunit   s = max(0, ±(center − surround) * biphasic filter * movie − threshold)
    cell      rate = PEAK_HZ · tanh(softplus(gain · Σ w s − θ) · SCALE_HZ / PEAK_HZ),   spikes ~ Poisson(rate · 10 ms)

A pixel corresponds to about 55 µm of retina, so the cells lie within the millimeter that an electrode array covers.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from drivers.types import Real

FRAME_SIDE_PX, BIN_DURATION_S, FILTER_TAP_COUNT = (50, 0.01, 40)  # the taps are the frames that a rate depends on
PATCH_RADIUS_PX, SUBUNIT_SPACING_PX = 9, 3.0  # all cells lie within the patch radius
CENTER_WIDTH_PX, SURROUND_WIDTH_PX, SURROUND_WEIGHT = 1.3, 4.0, 0.7  # widths are standard deviations
POOLING_RANGE_PX = (2.0, 3.0)  # range of the standard deviation over which a cell pools subunits
MEAN_RANGE_HZ, SCALE_HZ, PEAK_HZ = (3, 10), 12, 150
GAIN, THRESHOLD = 2.0, 0.3  # in standard deviations of a cell's drive and of a subunit's signal
PATHWAYS = {"fast OFF": (-1, 0.07), "slow OFF": (-1, 0.11), "ON": (1, 0.10)}  # sign, and time to peak in seconds
CELL_TYPE_WEIGHTS = {
    "fast OFF": {"fast OFF": 1.0},
    "slow OFF": {"slow OFF": 1.0},
    "ON-OFF": {"fast OFF": 1.0, "ON": 0.7},
    "ON": {"ON": 1.0},
}
CELL_TYPES = ("fast OFF",) * 3 + ("slow OFF",) * 2 + ("ON-OFF",) * 3 + ("ON",)


class EmulatedRetina:
    """A retina whose cell positions, mean rates and spikes are determined by a seed."""

    shape = FRAME_SIDE_PX, FRAME_SIDE_PX

    def __init__(self, seed: int, adaptation_movies: Real) -> None:
        """Adapt the thresholds and gains to `adaptation_movies` (B, T, 50, 50). They are fixed afterwards."""
        rng, self._spike_rng = np.random.default_rng(seed).spawn(2)
        patch_center = (FRAME_SIDE_PX - 1) / 2 + rng.uniform(-4, 4, 2)
        grid = np.arange(-5, 6) * SUBUNIT_SPACING_PX
        subunits = patch_center + np.stack(np.meshgrid(grid, grid), -1).reshape(-1, 2)
        subunits += rng.normal(0, 0.15 * SUBUNIT_SPACING_PX, subunits.shape)
        radii = PATCH_RADIUS_PX * np.sqrt(rng.random(len(CELL_TYPES)))
        angles = rng.uniform(0, 2 * np.pi, len(CELL_TYPES))
        self.cell_centers = patch_center + radii[:, None] * np.stack([np.sin(angles), np.cos(angles)], 1)

        pixels = np.indices((FRAME_SIDE_PX, FRAME_SIDE_PX), float).reshape(2, -1).T
        center = _compute_gaussian_weights(pixels, subunits, CENTER_WIDTH_PX)
        surround = _compute_gaussian_weights(pixels, subunits, SURROUND_WIDTH_PX)
        self._receptive_fields = np.subtract(center, SURROUND_WEIGHT * surround)
        pooling_widths = rng.uniform(*POOLING_RANGE_PX, len(CELL_TYPES))
        pooling = _compute_gaussian_weights(subunits, self.cell_centers, pooling_widths)
        cells = [CELL_TYPE_WEIGHTS[cell_type] for cell_type in CELL_TYPES]
        self._weights = [pooling * np.array([cell.get(name, 0) for cell in cells], "f4") for name in PATHWAYS]

        self._thresholds = [THRESHOLD * signal.std() for signal in self._compute_subunit_signals(adaptation_movies)]
        drive = self._compute_drive(adaptation_movies).reshape(-1, len(CELL_TYPES))
        self._gain = GAIN / np.maximum(drive.std(0), 1e-6)
        target_hz = np.exp(rng.uniform(np.log(MEAN_RANGE_HZ[0]), np.log(MEAN_RANGE_HZ[1]), len(CELL_TYPES)))
        self._offset = np.array(list(map(_solve_offset, (drive * self._gain).T, target_hz)), "f4")

    def compute_rates(self, movies: Real) -> Real:
        """Return the (B, T − 39, 9) expected spike counts for `movies` (B, T, 50, 50) in [0, 1].

        The first 39 frames lack a full history and have no bin.
        """
        return _compute_rate_hz(self._compute_drive(movies) * self._gain - self._offset) * BIN_DURATION_S

    def present_movies(self, movies: Real, trial_count: int = 1) -> Real:
        """Return the (trial_count, B, T − 39, 9) spike counts of independent presentations of `movies`."""
        rates = self.compute_rates(movies)
        return self._spike_rng.poisson(rates, (trial_count, *rates.shape)).astype(np.float32)

    def _compute_subunit_signals(self, movies: Real) -> list[Real]:
        count, length = movies.shape[:2]
        filtered = ((movies.reshape(count * length, -1) - 0.5) @ self._receptive_fields).reshape(count, length, -1)
        lags = np.arange(FILTER_TAP_COUNT - 1, length)[:, None] - np.arange(length)
        return [sign * _create_temporal_filter(lags, peak_s) @ filtered for sign, peak_s in PATHWAYS.values()]

    def _compute_drive(self, movies: Real) -> Real:
        pathways = zip(self._compute_subunit_signals(movies), self._thresholds, self._weights, strict=True)
        return np.asarray(sum(np.maximum(signal - threshold, 0) @ weights for signal, threshold, weights in pathways))


def _compute_gaussian_weights(points: Real, centers: Real, width: Real | float) -> Real:
    """Return (points, centers) Gaussian weights. Each column sums to 1."""
    weights = np.exp(-np.square(points[:, None] - centers).sum(-1) / (2 * np.square(width)))
    return np.asarray(np.where(weights > 1e-6, weights, 0) / weights.sum(0), np.float32)


def _create_temporal_filter(lags: NDArray[np.int64], peak_s: float) -> Real:
    """Return the taps at `lags` of a biphasic filter. Its lobes nearly cancel, so a static image fades."""
    times = np.arange(FILTER_TAP_COUNT) * BIN_DURATION_S / peak_s
    early, late = ((times / delay) ** 8 * np.exp(-8 * times / delay) for delay in (1, 1.8))
    taps = early / early.sum() - 0.9 * late / late.sum()
    return np.where((lags >= 0) & (lags < FILTER_TAP_COUNT), taps[lags % FILTER_TAP_COUNT], 0).astype(np.float32)


def _compute_rate_hz(drive: Real) -> Real:
    return np.asarray(PEAK_HZ * np.tanh(np.logaddexp(0, drive) * SCALE_HZ / PEAK_HZ))


def _solve_offset(drive: Real, mean_hz: float) -> float:
    """Return the offset θ at which `drive` gives a mean rate of `mean_hz`."""
    return float(brentq(lambda offset: _compute_rate_hz(drive - offset).mean() - mean_hz, -50, drive.max() + 50))
