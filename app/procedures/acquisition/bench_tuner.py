"""Measure a bench's exposure, timing and grey-to-phase curve in short experiments, and tune the bench accordingly.

`check` runs all of them. A calibration runs one only if its first frames indicate that fault.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from app.files.runs.store import FrameRole
from app.procedures.acquisition.probe_dataset import generate_random_masks
from drivers.bench.base import MAX_LAG_FRAMES, Bench, Poll
from drivers.slm.panel.geometry import MIN_PHASE_JUMP_RAD, TWO_PI, Panel, PhaseCurve
from drivers.types import Real
from models.core.compute import run_cancellable
from models.fiber.diagnostics import bench_statistics, jitter, phase_response
from models.fiber.preprocessing.speckle_statistics import NoSpeckleError, find_saturated_pixels

MAX_SATURATED_FRACTION = 0.05  # of the core's pixels; above it the exposure is shortened
SWEEP_LEVEL_COUNT = 17  # grey levels at which the phase is measured
AcquireFrames = Callable[[str, FrameRole, Real], Tensor]  # (stage, role, (K, h, w) masks) -> (K, H, W) frames


@dataclass(frozen=True)
class TunerOptions:
    """Constants of the tuning experiments. Each is empirical, on the emulator, unless its comment gives an origin."""

    full_saturation_fraction: float = 0.9  # from this saturated fraction, a shorter exposure may show no effect
    min_dimming_effect: float = 1.3  # the factor by which a shorter exposure must lower the dose
    timing_mask_count: int = 4  # distinct masks in one timing measurement
    default_max_lag_frames: int = 6  # the longest lag that is searched for, unless the search is thorough
    max_settle_s: float = 0.6  # assumed: any working SLM settles within this time
    settle_candidate_count: int = 10  # settling times to search, each 1.6 times the previous one
    refresh_s: float = 0.02  # derived: a display can update one refresh period later than a measurement observed
    swept_fraction: float = 0.25  # of the inputs; sweeping more would send a bright plane wave into the fiber
    sweep_count: int = 3  # sweeps that are averaged if the SLM flickers
    max_sweep_count: int = 7  # the same if the curve's error is marginal
    marginal_repeatability: float = 0.8  # an error is marginal if `is_miscalibrated` would accept it at this value
    max_flicker_ratio: float = 12  # of the variance that flicker can leave in one sweep to a frame's median noise
    max_curve_error: float = 0.0075  # of the field's variance; derived from a stroke error of 5%


OPTIONS = TunerOptions()


class BenchTuner:
    """Runs the tuning experiments on `bench`, through `acquire_frames`, with random masks drawn from `seed`."""

    def __init__(self, bench: Bench, acquire_frames: AcquireFrames, seed: int, poll: Poll = lambda: None) -> None:
        self.bench, self.acquire_frames, self._poll = bench, acquire_frames, poll
        self._seed, self._next_mask_index = seed, 2**40  # far above the indices of a calibration's masks
        self._before_dimming: tuple[float, float] | None = None  # the dimming and the saturated fraction
        self.is_exposure_stuck = False

    @property
    def max_expected_lag(self) -> int:
        """The longest plausible lag, in frames."""
        return max(OPTIONS.default_max_lag_frames, self.bench.tuning.lag_frames)

    def generate_masks(self, count: int) -> Real:
        """Return (`count`, h, w) random masks that this tuner has not used before."""
        self._next_mask_index += count
        indices = range(self._next_mask_index - count, self._next_mask_index)
        return generate_random_masks(self._seed, indices, self.bench.input_shape, self.bench.panel)

    def tune_with_extra_lag(self, *, search: bool = False) -> None:
        """Tune the exposure and dark level, discarding `max_expected_lag` stale frames per measurement."""
        lag = self.bench.tuning.lag_frames
        self.bench.update_tuning(lag_frames=self.max_expected_lag)
        try:
            self.bench.tune_exposure(self.generate_masks(1)[0], search=search, poll=self._poll)
        finally:
            self.bench.update_tuning(lag_frames=lag)

    def reduce_exposure(self, saturated_fraction: float) -> bool:
        """Shorten the exposure so that the mean speckle is about 1/8 of full scale. Return whether it was shortened.

        If the previous call did not lower `saturated_fraction`, the camera ignores or clamps the exposure. That call is
        then reverted, and `is_exposure_stuck` is set.
        """
        if saturated_fraction <= MAX_SATURATED_FRACTION or not self.bench.can_set_exposure or self.is_exposure_stuck:
            return False
        if self._before_dimming and saturated_fraction < OPTIONS.full_saturation_fraction:
            dimming, previous_fraction = self._before_dimming
            # Speckle saturates a fraction exp(-full scale / mean), so the logarithms' ratio is that of the doses.
            if math.log(saturated_fraction) > OPTIONS.min_dimming_effect * math.log(previous_fraction):
                self.is_exposure_stuck = True
                self.bench.update_tuning(dimming=dimming)
                return False
        self._before_dimming = self.bench.tuning.dimming, saturated_fraction
        self.bench.update_tuning(dimming=self.bench.tuning.dimming * max(-math.log(saturated_fraction) / 8, 0.05))
        return True

    def measure_timing(self, *, is_thorough: bool = False) -> bench_statistics.FrameTiming:
        """Measure and set the camera's lag, and lengthen the settling time if that shortens the lag.

        With `is_thorough`, search up to MAX_LAG_FRAMES, and also shorten a settling time that is longer than needed.
        """
        bench, settle_s = self.bench, self.bench.tuning.settle_s
        timing = self._measure_lag(settle_s, 1 + (MAX_LAG_FRAMES if is_thorough else self.max_expected_lag))
        if not timing.repeatability:
            return timing
        if settle_s is not None:
            long_settle_s = max(OPTIONS.max_settle_s, 4 * settle_s)
            slow_timing = self._measure_lag(long_settle_s, timing.last_lag + 4) if timing.last_lag else timing
            if slow_timing.repeatability and slow_timing.last_lag < timing.last_lag:
                timing, settle_s = slow_timing, self._find_min_settle_s(slow_timing, settle_s, long_settle_s)
            elif is_thorough and settle_s and timing.is_sharp:
                settle_s = min(settle_s, self._find_min_settle_s(timing, 0, settle_s))
        bench.update_tuning(lag_frames=timing.main_lag, settle_s=settle_s)
        return timing

    @property
    def can_sweep(self) -> bool:
        """Whether the panel modulates phase with enough grey levels to measure its curve."""
        return self.bench.panel.shifts_phase and self.bench.panel.bits >= 5

    def is_curve_valid(self, core: Tensor, noise: float) -> bool:
        """Test the panel's grey-to-phase curve with five frames. `noise` is a frame's variance on the `core` pixels.

        The frames are repeated and averaged if the SLM's flicker could explain a mismatch.
        """
        panel = self.bench.panel
        max_phase = min(panel.compute_ideal_phase(panel.max_grey_level), panel.phase_span)
        levels = np.rint(panel.convert_to_grey_levels(np.linspace(0, max_phase, 5))) % (panel.max_grey_level + 1)
        phases = panel.convert_to_phases(levels)
        for frames in self._average_sweeps(levels, core, OPTIONS.sweep_count, phases):
            if phase_response.matches_phases(frames, phases, noise):
                return True
            if not phase_response.matches_phases(frames, phases, OPTIONS.max_flicker_ratio * noise):
                break
        return False

    def measure_curve(self, core: Tensor) -> PhaseCurve | None:
        """Measure the grey-to-phase curve on the `core` pixels. Return None if it fails, or spans less than 1 rad.

        If the SLM flickers, several sweeps are averaged, and more while the curve is barely outside its tolerance.
        """
        panel, has_flicker = self.bench.panel, False
        levels = np.linspace(0, panel.max_grey_level, SWEEP_LEVEL_COUNT)
        # The first frame is discarded, because it may still contain part of the previous mask.
        sweeps = self._average_sweeps(np.rint(np.r_[0, levels, levels[::-1]]), core, OPTIONS.max_sweep_count)
        for sweep_count, frames in enumerate(sweeps, 1):
            curve, is_noisy = _estimate_curve(frames[1:], levels), phase_response.needs_averaging(frames[1:])
            has_flicker |= is_noisy
            is_marginal = curve and is_miscalibrated(panel, curve, 1) != is_miscalibrated(
                panel, curve, OPTIONS.marginal_repeatability
            )
            if not (is_noisy and sweep_count < OPTIONS.sweep_count) and not (has_flicker and is_marginal):
                break
        return curve

    def _average_sweeps(
        self, grey_levels: Real, core: Tensor, max_count: int, phases: Real | None = None
    ) -> Iterator[Tensor]:
        """Set a fixed subset of the inputs to each of K `grey_levels`. After each sweep, yield the mean so far.

        The mean is (K, P) frames of the `core` pixels, without jitter. Pixels that saturate in any frame are dropped,
        unless fewer than 16 would remain. The (K,) assumed `phases` of the levels improve the estimate of the jitter.
        """
        rng, shape = np.random.default_rng(self._seed), self.bench.input_shape
        is_swept = rng.permutation(math.prod(shape)).reshape(shape) < OPTIONS.swept_fraction * math.prod(shape)
        background = rng.integers(self.bench.panel.max_grey_level + 1, size=shape)
        levels = np.where(is_swept, grey_levels[:, None, None], background)
        masks = (levels * self.bench.panel.compute_ideal_phase(1)).astype(np.float32)
        sweeps = []
        for _ in range(max_count):
            sweeps.append(self.acquire_frames("Sweeping the grey level", "sweep", masks))
            frames = torch.cat(sweeps) if len(sweeps) > 1 else sweeps[0]
            is_unsaturated = ~find_saturated_pixels(frames.flatten(1)[:, core], self.bench.full_scale).any(0)
            frames = jitter.remove_sweep_jitter(
                frames, None if phases is None else torch.tensor(phases).repeat(len(sweeps))
            )
            pixels = frames.flatten(1)[:, core].unflatten(0, (len(sweeps), -1)).mean(0)
            yield pixels[:, is_unsaturated] if is_unsaturated.sum() >= 16 else pixels

    def _measure_lag(self, settle_s: float | None, frames_per_mask: int) -> bench_statistics.FrameTiming:
        """Display a few masks for `frames_per_mask` frames each, and estimate how the frames lag them."""
        tuning, masks = self.bench.tuning, self.generate_masks(OPTIONS.timing_mask_count)
        self.bench.update_tuning(lag_frames=0, settle_s=settle_s)
        try:
            frames = self.acquire_frames("Timing the camera", "trial", masks.repeat(frames_per_mask, 0))
        finally:
            self.bench.apply_tuning(tuning)
        try:
            core = bench_statistics.sample_core_pixels(frames)
        except NoSpeckleError:
            return bench_statistics.UNREPEATABLE_TIMING
        aligned = run_cancellable(lambda: jitter.remove_jitter(frames[1:], frames[:-1]), lambda *_, **__: self._poll())
        successors = aligned.flatten(1)[:, core]
        core_frames = frames.flatten(1)[:, core].unflatten(0, (len(masks), frames_per_mask))
        return bench_statistics.estimate_frame_timing(core_frames, successors)

    def _find_min_settle_s(self, settled: bench_statistics.FrameTiming, lower_s: float, upper_s: float) -> float:
        """Bisect (`lower_s`, `upper_s`] for the shortest settling time with the lag of `settled`, and add a margin."""
        series_s = upper_s * 1.6 ** np.arange(1 - OPTIONS.settle_candidate_count, 1)
        candidates_s: list[float] = series_s[series_s > lower_s].tolist()

        def is_settled(settle_s: float) -> bool:
            timing = self._measure_lag(settle_s, settled.last_lag + 4)
            return timing.repeatability > 0 and timing.last_lag <= settled.last_lag

        index = bisect_left(candidates_s, True, hi=len(candidates_s) - 1, key=is_settled)
        return round(1.25 * candidates_s[index] + OPTIONS.refresh_s, 3)


def _estimate_curve(frames: Tensor, levels: Real) -> PhaseCurve | None:
    """Return the curve from (2K, P) `frames` of the K rounded `levels`, rising and then falling, or None."""
    grey_levels, phases = np.rint(levels), phase_response.estimate_phases(frames)
    if phases is None or phases[-1] < 1:
        return None
    if refined := _insert_phase_jump(grey_levels, phases):
        levels, (grey_levels, phases) = np.arange(grey_levels[-1] + 1), refined
    return tuple(np.interp(levels, grey_levels, phases).round(3).tolist())


def _insert_phase_jump(grey_levels: Real, phases: Real) -> tuple[Real, Real] | None:
    """Return the curve with a point added on the far side of a jump next to the middle level, or None if it has none.

    Such a jump comes from lab code that wraps phases to ±π before scaling them by a wrong stroke.
    """
    steps, middle = np.diff(phases), len(grey_levels) // 2
    for step, side in ((middle - 1, -1), (middle, 1)):
        if steps[step] > max(steps[step - 1], steps[step + 1]) + MIN_PHASE_JUMP_RAD:
            level, far_index = grey_levels[middle] + side, middle + side
            slope = steps[step + side] / np.diff(grey_levels)[step + side]
            phase = phases[far_index] + slope * (level - grey_levels[far_index])
            return np.insert(grey_levels, step + 1, level), np.insert(phases, step + 1, phase)
    return None


def is_miscalibrated(panel: Panel, measured: PhaseCurve, repeatability: float) -> bool:
    """Return whether using the curve of `panel` instead of `measured` causes a significant field error.

    The error is weighted by `repeatability`⁴, because a curve measured from noisy frames is itself inaccurate.
    """
    grey_levels = panel.convert_to_grey_levels(np.linspace(0, TWO_PI, 256, endpoint=False))
    errors = replace(panel, curve=measured).convert_to_phases(grey_levels) - panel.convert_to_phases(grey_levels)
    return (1 - float(np.abs(np.exp(1j * errors).mean())) ** 2) * repeatability**4 >= OPTIONS.max_curve_error
