"""The plots of `check`. Each compares a measurement with the curve of an ideal or configured bench."""

import numpy as np
from torch import Tensor

from app.files.runs.plot_data import Plot, Series, create_indexed_series
from app.procedures.diagnostics.results import DRIFT_TITLE, PHASE_CURVE_TITLE, RESPONSE_TITLE, STATISTICS_TITLE
from drivers.slm.panel.geometry import Panel
from drivers.types import Real
from models.fiber.diagnostics.bench_statistics import CorrelationDecay, FrameTiming

MAX_RELATIVE_INTENSITY = 5  # upper limit of the histogram, in multiples of the mean


def plot_step_response(timing: FrameTiming) -> Plot:
    """Plot the step response in `timing`. Frame -1 is the last frame of the previous mask."""
    fractions = [0.0, *timing.response[: timing.last_lag + 5]]
    ideal = Series("no lag", [-1, 0, len(fractions) - 2], [0, 1, 1], "dashed")
    series = [create_indexed_series("measured", fractions, "points", -1), ideal]
    return Plot(RESPONSE_TITLE, "frames after the mask", "fraction of the change", series, (0, 1), has_integer_x=True)


def plot_speckle_statistics(pixels: Tensor) -> Plot:
    """Plot the intensity histogram of `pixels`, which is (K frames of random masks, P core pixels).

    The density of x = I / mean(I) is exp(−x) for one polarisation, and 4x exp(−2x) for two.
    """
    normalized = pixels / pixels.mean(0).clamp(min=1e-30)
    density, edges = np.histogram(normalized, 25, (0, MAX_RELATIVE_INTENSITY), density=True)
    x = (edges[1:] + edges[:-1]) / 2
    series = [
        Series("measured", x.tolist(), density.tolist(), "points"),
        Series("one polarisation", x.tolist(), np.exp(-x).tolist(), "dashed"),
        Series("two polarisations", x.tolist(), (4 * x * np.exp(-2 * x)).tolist(), "dashed"),
    ]
    return Plot(STATISTICS_TITLE, "intensity / mean", "probability density", series)


def plot_drift(lags_s: Real, correlations: Real, decay: CorrelationDecay | None, frame_s: float) -> Plot:
    """Plot the mean of `correlations` at each of `lags_s`, and the fitted `decay`. `frame_s` is the time per frame."""
    times_s, lag_indices = np.unique(lags_s, return_inverse=True)
    means = np.bincount(lag_indices, correlations) / np.bincount(lag_indices)
    series = [Series("measured", times_s.tolist(), means.tolist(), "points")]
    if decay:
        fitted = np.array([decay.predict_correlation(time_s / frame_s) for time_s in times_s])
        series.append(Series("fitted", times_s.tolist(), (fitted * means[0] / fitted[0]).tolist(), "dashed"))
    return Plot(DRIFT_TITLE, "time between frames (s)", "speckle correlation", series, (0.9, 1))


def plot_phase_curve(assumed: Panel, measured: Panel) -> Plot:
    """Plot phase against grey level for the `measured` panel and for the configured one, `assumed`."""
    grey_levels = np.linspace(0, assumed.max_grey_level, 17)
    series = [
        Series("measured", grey_levels.tolist(), (measured.convert_to_phases(grey_levels) / np.pi).tolist(), "points"),
        Series("configured", grey_levels.tolist(), (assumed.convert_to_phases(grey_levels) / np.pi).tolist(), "dashed"),
    ]
    return Plot(PHASE_CURVE_TITLE, "grey level", "phase (π)", series)
