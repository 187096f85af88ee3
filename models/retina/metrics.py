"""Scores of firing rates against spike counts, computed from moments that can be averaged over clips."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from models.retina.clips import FloatArray

CHANCE_SHIFT_COUNT, CHANCE_Z_SCORE, MIN_CHANCE_CORRELATION = 12, 3, 0.02  # see `estimate_chance_correlation`
MIN_RELIABILITY = 0.1  # bounds the noise correction of a cell that the stimulus hardly drives


def compute_moments(rates: FloatArray, spikes: FloatArray) -> FloatArray:
    """Return (B, 6, cells) means over time of r, y, r², y², r·y and the Poisson loss.

    r are the `rates` and y the `spikes`, both (B, T, cells).
    """
    clips = ((r.astype(float), y.astype(float)) for r, y in zip(rates, spikes, strict=True))
    return np.array([np.mean([r, y, r * r, y * y, r * y, r - y * np.log(r + 1e-9)], 1) for r, y in clips])


def compute_cell_correlations(moments: FloatArray, reliability: FloatArray | float = 1) -> FloatArray:
    """Return each cell's Pearson correlation over all bins: 0 for a constant rate, and NaN for constant spikes.

    `reliability` is the fraction of the rates' variance that is not noise: r = cov / √(reliability · var_r · var_y).
    """
    r, y, rr, yy, ry, _ = moments.mean(0)
    rate_variance, spike_variance = reliability * (rr - r * r), yy - y * y
    normalizer = np.sqrt(np.maximum(rate_variance * spike_variance, 1e-300))
    correlations = np.where(rate_variance > 1e-12 * rr, (ry - r * y) / normalizer, 0)
    return np.where(spike_variance > 1e-12 * yy, correlations.clip(-1, 1), np.nan)


def compute_mean_correlation(moments: FloatArray, reliability: FloatArray | float = 1) -> float:
    """Return the mean of `compute_cell_correlations` over the cells for which it is defined."""
    correlations = compute_cell_correlations(moments, reliability)
    return float(np.nansum(correlations) / max(np.isfinite(correlations).sum(), 1))


def estimate_chance_correlation(rates: FloatArray, spikes: FloatArray) -> float:
    """Return the correlation that chance could produce, estimated by shifting `spikes` in time against `rates`."""
    bins = spikes.reshape(-1, spikes.shape[2])
    shifts = (len(bins) * np.linspace(0.15, 0.85, CHANCE_SHIFT_COUNT)).astype(int)
    shifted = (np.roll(bins, shift, 0).reshape(spikes.shape) for shift in shifts)
    correlations = [compute_mean_correlation(compute_moments(rates, counts)) for counts in shifted]
    return max(CHANCE_Z_SCORE * float(np.sqrt(np.mean(np.square(correlations)))), MIN_CHANCE_CORRELATION)


def compute_mean_poisson_loss(moments: FloatArray) -> float:
    """Return the Poisson loss per bin, from the result of `compute_moments`."""
    return float(moments[:, 5].mean())


@dataclass(frozen=True)
class TrialAverage:
    """Firing rates that are estimated from the spikes of repeated trials: the peristimulus time histogram."""

    rates: FloatArray  # (B, T, cells) mean spike counts
    reliability: FloatArray  # (cells,) 1 − (variance between trials / trial count) / variance of `rates`

    @staticmethod
    def from_trials(batches: Iterable[FloatArray]) -> "TrialAverage":
        """Average (trials, B, T, cells) batches of spike counts, of at least two trials each."""
        moments = [(trials.mean(0), trials.var(0, ddof=1).mean(1) / len(trials)) for trials in batches]
        rates, noise_variances = map(np.concatenate, zip(*moments, strict=True))
        noise_fraction = noise_variances.mean(0) / np.maximum(rates.var((0, 1), dtype=float), 1e-30)
        return TrialAverage(rates, np.maximum(1 - noise_fraction, MIN_RELIABILITY))

    def compute_correlations(self, spikes: FloatArray) -> FloatArray:
        """Return each cell's correlation of independent `spikes` with the rates, corrected for the trial count."""
        return compute_cell_correlations(compute_moments(self.rates, spikes), self.reliability)

    def compute_correlation(self, spikes: FloatArray) -> float:
        """Return the mean of `compute_correlations` over the cells that spike."""
        return compute_mean_correlation(compute_moments(self.rates, spikes), self.reliability)

    def compute_poisson_loss(self, spikes: FloatArray) -> float:
        """Return the Poisson loss of `spikes`. Rates are shrunk toward their mean, so an empty bin's loss is finite."""
        mean = self.rates.mean((0, 1))
        return compute_mean_poisson_loss(compute_moments(mean + self.reliability * (self.rates - mean), spikes))
