"""Diagnose a bench from speckle alone. Nothing is stored, and the bench's configured tuning is restored afterwards."""

import numpy as np
import torch
from torch import Tensor

from app.config.schema import Config
from app.procedures.acquisition.bench_tuner import MAX_SATURATED_FRACTION, BenchTuner
from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.acquisition.linearity import update_clip_level
from app.procedures.diagnostics import findings, plots
from app.procedures.diagnostics.optical_checks import OpticalChecker
from app.procedures.diagnostics.results import CheckResult
from app.procedures.diagnostics.thresholds import THRESHOLDS
from app.procedures.events import Monitor
from drivers.bench.base import MAX_LAG_FRAMES, Bench
from models.fiber.diagnostics import bench_statistics, count_faults, jitter
from models.fiber.preprocessing.speckle_statistics import NoSpeckleError

EXPOSURE_FRAME_COUNT = 11  # frames from which saturation is measured
MAX_EXPOSURE_REDUCTIONS = 4


def check_bench(
    bench: Bench, config: Config, planned_frames: int | None, watch_s: float, monitor: Monitor
) -> CheckResult:
    """Measure the exposure and timing of `bench` and, if they are usable, its optics.

    Drift is measured for `watch_s` seconds, and extrapolated to a calibration of `planned_frames` frames, which
    defaults to the number that the configured model needs.
    """
    result, acquirer = CheckResult(emulated=bench.is_emulated), StackAcquirer(bench, monitor)
    tuner = BenchTuner(bench, acquirer.acquire_frames, seed=0, poll=monitor.raise_if_stopped)
    bench.apply_tuning(bench.configured_tuning)
    try:
        timing = _tune_exposure_and_timing(tuner, result)
        if timing.repeatability:
            _report_timing(bench, timing, result)
        if not timing.repeatability or (result.saturated or 0) > THRESHOLDS.max_measurable_saturation:
            result.notes.append(findings.INCOMPLETE_NOTE)
        else:
            acquirer.frames_per_mask = timing.last_lag - timing.first_lag + 1
            bench.update_tuning(lag_frames=timing.first_lag)
            checker = OpticalChecker(tuner, acquirer, result, config.bench.phase_curve_key)
            checker.run_checks(config.model.kind or "field", planned_frames, watch_s)
    except NoSpeckleError:
        result.add_finding(findings.describe_signal_loss())
        result.notes.append(findings.INCOMPLETE_NOTE)
    finally:
        result.findings += findings.list_compensated_faults(bench)
        result.full_scale = bench.full_scale
        result.evidence.wall_frame_s = acquirer.wall_frame_s
        result.frames = acquirer.frame_count + bench.tuning.frames
        bench.apply_tuning(bench.configured_tuning)
    return result


def _tune_exposure_and_timing(tuner: BenchTuner, result: CheckResult) -> bench_statistics.FrameTiming:
    """Tune the exposure, measure the timing, and record the values and findings in `result`.

    An exposure that the config fixes is evaluated first. If it is too bright or too dark, a better one is proposed.
    """
    bench, fixed_exposure_s = tuner.bench, tuner.bench.configured_tuning.exposure_s
    assumed_lag = tuner.max_expected_lag
    initial_saturation, saturation, frames = _tune_exposure(tuner)
    timing = tuner.measure_timing(is_thorough=True)
    if timing.main_lag > assumed_lag:  # the exposure and the dark level came from stale frames
        initial_saturation, saturation, frames = _tune_exposure(tuner)
    initial_repeatability, min_repeatability = timing.repeatability, THRESHOLDS.min_repeatability
    is_exposure_limited = fixed_exposure_s or bench.configured_tuning.dimming < 1
    is_underexposed = initial_repeatability < min_repeatability and is_exposure_limited
    if is_underexposed or (fixed_exposure_s and initial_saturation > MAX_SATURATED_FRACTION):
        bench.update_tuning(dimming=1)
        _, saturation, frames = _tune_exposure(tuner, search=True)
        timing = tuner.measure_timing(is_thorough=True)

    tuning, repeatability = bench.tuning, timing.repeatability
    result.evidence.frame = frames[-1].numpy().copy()
    result.exposure_s = tuning.exposure_s and tuning.exposure_s * tuning.dimming
    result.dark_level = None if tuning.dark is None else float(np.median(tuning.dark))
    result.saturated, result.repeatability = saturation, repeatability
    if fault := findings.find_dark_level_fault(frames, repeatability):
        result.add_finding(fault)
        return bench_statistics.UNREPEATABLE_TIMING  # every other measurement would be wrong
    is_automatic = tuning.exposure_s and not fixed_exposure_s
    worst_saturation, is_fixable = max(initial_saturation, saturation), saturation <= MAX_SATURATED_FRACTION
    if saturation > MAX_SATURATED_FRACTION or (initial_saturation > MAX_SATURATED_FRACTION and not is_automatic):
        result.add_finding(findings.describe_saturation(worst_saturation, is_fixable, tuner.is_exposure_stuck))
    elif not repeatability and _is_static(frames):
        result.add_finding(findings.describe_missing_modulation())
    elif repeatability < min_repeatability and _has_unstable_speckle(tuner):
        result.add_finding(findings.describe_unstable_speckle())
    elif min(initial_repeatability, repeatability) < min_repeatability:
        result.add_finding(findings.describe_low_signal(initial_repeatability, repeatability >= min_repeatability))
    if result.findings and repeatability:
        if fixed_exposure_s and result.exposure_s:
            result.propose_setting("camera.exposure_s", float(f"{result.exposure_s:.3g}"), fixed_exposure_s)
        elif not is_automatic and tuning.dimming != bench.configured_tuning.dimming:
            result.propose_setting("exposure", float(f"{tuning.dimming:.2g}"))
    return timing


def _tune_exposure(tuner: BenchTuner, *, search: bool = False) -> tuple[float, float, Tensor]:
    """Tune the exposure. Return the initial and the final saturated fraction of the core, and the last frames."""
    fractions: list[float] = []
    while True:
        tuner.tune_with_extra_lag(search=search and not fractions)
        stale_count = MAX_LAG_FRAMES if fractions else tuner.max_expected_lag
        masks = tuner.generate_masks(stale_count + EXPOSURE_FRAME_COUNT)
        frames = tuner.acquire_frames("Setting the exposure", "trial", masks)[stale_count:]
        if count_faults.has_wraparound(frames):  # wrapped counts would be mistaken for saturation
            return 0.0, 0.0, frames
        update_clip_level(tuner.bench, list(frames))
        fractions.append(bench_statistics.measure_saturated_fraction(frames, tuner.bench.full_scale))
        if len(fractions) > MAX_EXPOSURE_REDUCTIONS or not tuner.reduce_exposure(fractions[-1]):
            return fractions[0], fractions[-1], frames


def _report_timing(bench: Bench, timing: bench_statistics.FrameTiming, result: CheckResult) -> None:
    """Record `timing` and the settling time in `result`, with findings where they differ from the config."""
    tuning, configured = bench.tuning, bench.configured_tuning
    result.lag_frames, result.settle_s = timing.main_lag, tuning.settle_s
    result.evidence.plots.append(plots.plot_step_response(timing))
    if tuning.settle_s is not None and configured.settle_s is not None:
        if tuning.settle_s > configured.settle_s:
            result.add_finding(findings.describe_incomplete_settling(configured.settle_s, tuning.settle_s))
        if not 0.7 * configured.settle_s <= tuning.settle_s <= configured.settle_s:
            result.propose_setting("settle_s", tuning.settle_s)
    if not timing.is_sharp or timing.main_lag != configured.lag_frames:
        result.add_finding(findings.describe_lag(timing, configured.lag_frames))
    result.propose_setting("lag_frames", tuning.lag_frames, configured.lag_frames)


def _has_unstable_speckle(tuner: BenchTuner) -> bool:
    """Acquire frames of one mask, and return whether they differ by speckle rather than by camera noise.

    Speckle differences are spatially correlated, so they survive 2 × 2 averaging, and lie in an illuminated area.
    """
    frames = tuner.acquire_frames("Holding a mask", "trial", tuner.generate_masks(1)[[0] * 16])[8:]
    frames = jitter.remove_jitter(frames, frames[:1])
    variance, smoothed_variance = (
        bench_statistics.compute_difference_variance(series[1:].flatten(1), series[:-1].flatten(1)).mean()
        for series in (frames, torch.nn.functional.avg_pool2d(frames, 2, 1))
    )
    mean_frame = bench_statistics.remove_hot_pixels(frames.mean(0))
    return bool(smoothed_variance > 0.5 * variance and mean_frame.std() > 0.3 * variance.sqrt())


def _is_static(frames: Tensor) -> bool:
    """Return whether the (K, H, W) `frames` of different masks all show the same intensity pattern."""
    return bool(bench_statistics.remove_hot_pixels(frames.mean(0)).std() > 2 * frames.var(0).mean().sqrt())
