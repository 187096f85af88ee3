"""Detect noise, gain drift and loss of light in an acquisition, from the readings of its repeated patterns."""

from dataclasses import replace

import numpy as np

from app.files.runs.acquisitions import Acquisition

MIN_REPEATS = 4
MIN_Z_SCORE = 4  # standard errors
DARK_FRACTION = 0.05  # relative to the mean of the first readings
MIN_DRIFT = 0.3  # in standard deviations of the signal: a smaller ramp adds under 1% to its variance


def compute_repeat_error(acquisition: Acquisition) -> float | None:
    """Return the standard deviation of one reading over that of the signal, or None without repeats."""
    if not (repeat_count := len(acquisition.repeats)) or not (spread := acquisition.signal.std()):
        return None
    return float(np.sqrt(np.square(acquisition.repeats - acquisition.signal[:repeat_count]).mean() / 2) / spread)


def find_light_loss(acquisition: Acquisition) -> int | None:
    """Return the index from which all readings are dark, if the first were not and the repeats are."""
    repeats, first = acquisition.repeats, acquisition.signal[: len(acquisition.repeats)]
    if len(repeats) < MIN_REPEATS or first.mean() <= 2 * MIN_Z_SCORE * repeats.std(ddof=1):
        return None
    if abs(repeats.mean()) > (threshold := DARK_FRACTION * first.mean()) + repeats.std(ddof=1):
        return None
    threshold += MIN_Z_SCORE * repeats.std(ddof=1)
    return int(np.flatnonzero(acquisition.signal > threshold)[-1]) + 1


def correct_readings(acquisition: Acquisition) -> tuple[Acquisition, list[str]]:
    """Remove the readings after a loss of light, or divide out a drift of the gain. Also return a warning for either.

    Bleaching is exponential: reading i of M has the gain g^(i/M), where g is mean(repeats) / mean(first readings).
    """
    signal, repeats, patterns = acquisition.signal, acquisition.repeats, acquisition.patterns
    if (stop := find_light_loss(acquisition)) is not None:
        patterns = replace(patterns, values=patterns.values[:stop])
        warning = f"The readings from index {stop} on are dark, and were left out."
        return replace(acquisition, patterns=patterns, signal=signal[:stop], repeats=repeats[:0]), [warning]
    first = signal[: len(repeats)]
    if len(repeats) < MIN_REPEATS or min(first.mean(), repeats.mean()) <= 0:
        return acquisition, []
    gain = repeats.mean() / first.mean()
    standard_error = (repeats - gain * first).std(ddof=1) / len(repeats) ** 0.5
    change = abs(repeats.mean() - first.mean())
    if change < MIN_DRIFT * signal.std() or min(change, first.mean(), repeats.mean()) <= MIN_Z_SCORE * standard_error:
        return acquisition, []
    gains = gain ** (np.arange(len(signal) + len(repeats)) / len(signal))
    corrected = replace(acquisition, signal=signal / gains[: len(signal)], repeats=repeats / gains[len(signal) :])
    warning = f"The signal changed by {gain - 1:+.0%} during the measurement, as by bleaching. That is divided out."
    return corrected, [warning]
