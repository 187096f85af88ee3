"""Detect and correct bench faults before a step spends its frames, and compare the fiber with a run's frames."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.errors import LabError
from app.files.runs.store import FrameBlock, FrameRole
from app.procedures import checkpoints
from app.procedures.acquisition import fault_messages, linearity, probe_dataset
from app.procedures.acquisition.bench_state import create_bench_record, save_bench_state
from app.procedures.acquisition.bench_tuner import MAX_SATURATED_FRACTION, BenchTuner, is_miscalibrated
from app.procedures.acquisition.frame_budget import FrameBudget
from app.procedures.acquisition.recorder import FrameRecorder
from app.procedures.diagnostics.findings import find_dark_level_fault
from app.procedures.events import Corrected
from drivers.types import BenchError, Real
from models.core.metrics import compute_speckle_correlation
from models.fiber.diagnostics import bench_statistics
from models.fiber.preprocessing import registration

CHECK_FRAME_COUNT = 2 * probe_dataset.REFERENCE_COUNT  # of one check, which measures each reference mask twice


@dataclass(frozen=True)
class ValidatorOptions:
    """Thresholds for bench faults. Every value is empirical, on the emulator."""

    max_attempt_count: int = 8  # checks of a new run's bench; each may be followed by one correction
    min_timed_repeatability: float = 0.8  # below it the timing is measured
    max_carryover_fraction: float = 0.12  # of a frame that comes from the previous one; above it likewise
    min_repeatability_ratio: float = 0.6  # to the run's repeatability; below it the timing is measured again
    max_blend_fraction: float = 0.05  # of the change between masks that falls outside one frame; more is a fault
    max_saturated_fraction: float = 0.25  # of the core's pixels; more is a fault if the exposure cannot be shortened


OPTIONS = ValidatorOptions()


class BenchFaultError(LabError):
    """The bench cannot be calibrated in its current state."""


class BenchValidator:
    """Checks and corrects the bench of `recorder`, within `budget`. Its frames are stored in the recorder's step."""

    def __init__(self, recorder: FrameRecorder, budget: FrameBudget) -> None:
        self._recorder, self._budget, self._bench, self._run = recorder, budget, recorder.bench, recorder.run
        self._tuner = BenchTuner(self._bench, self._acquire_frames, self._run.manifest.seed)
        self._corrections: dict[str, str] = {}

    @property
    def corrections(self) -> list[str]:
        """The messages of the corrections made so far, the latest of each type."""
        return list(self._corrections.values())

    def prepare_bench(self, masks: Real, discarded_frame_count: int) -> list[FrameBlock]:
        """Tune the bench for a new run, and return the blocks of the first probes `masks` and of their repeats.

        After each correction the probes are measured again from index 0, which supersedes the earlier ones.
        `discarded_frame_count` is the number of frames that the run already has; they count as tuning frames. Raises
        BenchFaultError for a fault that cannot be corrected.
        """
        self._bench.apply_tuning(replace(self._bench.configured_tuning, frames=discarded_frame_count))
        self._run.manifest.bench = create_bench_record(self._bench, self._recorder.step.number, [])
        self._tune_exposure(masks[0])
        blocks = self._tune_until_valid(masks)
        for warning in linearity.list_bench_warnings(self._bench):
            self._report_correction(warning, warning)
        save_bench_state(self._bench, self._run, self._recorder.step, self.corrections)
        return blocks

    def _tune_until_valid(self, masks: Real) -> list[FrameBlock]:
        """Measure `masks` twice and correct one fault, until none remains. Return the last attempt's blocks."""
        bench, tuner, indices = self._bench, self._tuner, np.arange(len(masks))
        is_tuning_reliable, needs_curve_check = not bench.count_tuning_frames(0), tuner.can_sweep
        has_retried, timing_correction_count = False, 0
        for _ in range(OPTIONS.max_attempt_count):
            # The repeats are in reverse order, so that a lagging camera cannot appear repeatable.
            blocks = self._record_blocks("Validating the bench", "probe", indices, masks)
            blocks += self._record_blocks("Validating the bench", "reference", indices[::-1], masks[::-1])
            frames = _stack_frames(blocks)
            first, repeated = frames[: len(masks)], frames[len(masks) :].flip(0)
            repeated = registration.align_frames(repeated, first)
            repeatability = compute_speckle_correlation(first, repeated)
            if (fault := find_dark_level_fault(first, repeatability)) and is_tuning_reliable:
                raise BenchFaultError(f"{fault.message} {fault.advice}")
            if not fault:
                linearity.update_clip_level(bench, list(first))
            saturated_fraction = bench_statistics.measure_saturated_fraction(frames, bench.full_scale)
            is_mistimed = (
                repeatability < OPTIONS.min_timed_repeatability
                or bench_statistics.measure_carryover_fraction(torch.cat([first, repeated.flip(0)]).flatten(1))
                > OPTIONS.max_carryover_fraction
            )
            if not is_tuning_reliable and (saturated_fraction > MAX_SATURATED_FRACTION or is_mistimed or fault):
                self._tune_exposure(None)  # stale frames may have biased the first tuning
                is_tuning_reliable = True
            elif tuner.reduce_exposure(saturated_fraction):
                factor = bench.tuning.dimming / bench.configured_tuning.dimming
                message = f"Speckle saturated the camera, so its exposure was cut to {factor:.2g} times."
                self._report_correction("exposure", message)
                self._tune_exposure(None)
            elif saturated_fraction > OPTIONS.max_saturated_fraction:
                break
            elif is_mistimed and timing_correction_count < 2 and self._correct_timing():
                timing_correction_count += 1
            elif repeatability < probe_dataset.MIN_REPEATABILITY:
                if has_retried:
                    break
                has_retried = True  # the light may have come on during this attempt
            else:
                _check_power_meter(blocks)
                if not (needs_curve_check and self._correct_curve(first, repeated)):
                    if tuner.is_exposure_stuck:
                        self._report_correction("exposure", fault_messages.EXPOSURE_STUCK)
                    return blocks
                needs_curve_check = False
        if saturated_fraction <= OPTIONS.max_saturated_fraction:
            raise BenchFaultError(fault_messages.NOT_REPEATABLE)
        message = fault_messages.describe_saturation(saturated_fraction, is_exposure_stuck=tuner.is_exposure_stuck)
        raise BenchFaultError(message)

    def replay_probes(self, probe_indices: list[int], expected_repeatability: float) -> float:
        """Measure the last few of `probe_indices` again, and return their noise-corrected correlation with the run's.

        This also updates the recorder's gain, which compensates a change of the laser power.
        """
        indices = np.array(probe_indices[-probe_dataset.REFERENCE_COUNT :])
        masks, stored, stored_doses = checkpoints.read_probe_frames(self._run, indices)
        block, repeatability = self.measure_repeated("reference", indices, masks, expected_repeatability)
        if block.frames.sum() > 0 and stored.sum() > 0:
            self._recorder.brightness = float(block.frames.sum() / stored.sum() * stored_doses.mean())
            self._recorder.gain = self._recorder.brightness / float(block.exposure.mean())
        return registration.correlate_repeats(torch.from_numpy(stored), torch.from_numpy(block.frames)) / repeatability

    def measure_repeated(
        self, role: FrameRole, indices: NDArray[np.int64], masks: Real, expected_repeatability: float
    ) -> tuple[FrameBlock, float]:
        """Measure `masks` in order and then in reverse. Return the first pass, and its correlation with the second.

        A correlation far below `expected_repeatability` means that the timing has changed; it is then corrected, and
        the measurement is repeated once. Raises BenchError for a fault that cannot be corrected.
        """
        rows = np.r_[: len(indices), len(indices) - 1 : -1 : -1]
        min_repeatability = OPTIONS.min_repeatability_ratio * expected_repeatability
        for is_retry in (False, True):
            blocks = self._record_blocks("Checking the fiber", role, indices[rows], masks[rows])
            first, repeated = _stack_frames(blocks).chunk(2)
            repeatability = registration.correlate_repeats(first, repeated.flip(0))
            if fault := find_dark_level_fault(first, repeatability):
                raise BenchError(f"{fault.message} {fault.advice}")
            try:
                if is_retry or repeatability >= min_repeatability or not self._correct_timing():
                    break
            except BenchFaultError as error:
                raise BenchError(str(error)) from None
        if repeatability < max(0.02, 6 / first.numel() ** 0.5):  # six standard deviations of a chance correlation
            raise BenchError(fault_messages.NOT_REPEATABLE)
        _check_power_meter(blocks)
        if self.corrections and (record := self._run.manifest.bench):
            updated = create_bench_record(self._bench, record.tuned_in_step, [])
            record.lag_frames, record.settle_s = updated.lag_frames, updated.settle_s
            self._run.save()
        doses = np.concatenate([block.exposure for block in blocks])[: len(indices)]
        displayed = self._bench.panel.clip_to_displayable(masks)
        return FrameBlock(role, 0, indices, displayed, first.numpy(), doses, self._recorder.gain), repeatability

    def _correct_timing(self) -> bool:
        """Measure and set the lag and the settling time. Return whether either changed. Raises BenchFaultError."""
        before, timing = self._bench.tuning, self._tuner.measure_timing()
        after = self._bench.tuning
        if not timing.repeatability:
            raise BenchFaultError(fault_messages.NOT_REPEATABLE)
        if timing.blend_fraction > OPTIONS.max_blend_fraction:
            raise BenchFaultError(fault_messages.BLENDED_FRAMES)
        if after.lag_frames != before.lag_frames:
            message = f"Frames lag their masks by {after.lag_frames}, not {before.lag_frames}. This is compensated."
            self._report_correction("lag", message)
        if after.settle_s != before.settle_s:
            message = f"The SLM had not settled, so each frame now waits {after.settle_s:g} s for it."
            self._report_correction("settle", message)
        return (after.lag_frames, after.settle_s) != (before.lag_frames, before.settle_s)

    def _correct_curve(self, first: Tensor, repeated: Tensor) -> bool:
        """Test the grey-to-phase curve, and replace it with a measured one if it is wrong. Return whether it was.

        `first` and `repeated` are (K, H, W) frames of the same masks, from which the noise is estimated.
        """
        core = bench_statistics.sample_core_pixels(torch.cat([first, repeated]))
        core_frames = first.flatten(1)[:, core], repeated.flatten(1)[:, core]
        noise = float(bench_statistics.compute_difference_variance(*core_frames).median())
        if self._tuner.is_curve_valid(core, noise) or not (curve := self._tuner.measure_curve(core)):
            return False
        panel = self._bench.panel
        if not is_miscalibrated(panel, curve, compute_speckle_correlation(first, repeated)):
            return False
        self._bench.update_tuning(curve=curve)
        description = fault_messages.describe_stroke_error(panel, replace(panel, curve=curve))
        self._report_correction("curve", f"{description} Its measured curve is used.")
        return True

    def _tune_exposure(self, mask: Real | None) -> None:
        """Tune the exposure and dark level on `mask`. If it is None, allow for the longest plausible camera lag."""
        lag = self._tuner.max_expected_lag if mask is None else self._bench.tuning.lag_frames
        self._require_frames(self._bench.count_tuning_frames(lag))
        if mask is None:
            self._tuner.tune_with_extra_lag()
        else:
            self._bench.tune_exposure(mask)
        self._run.manifest.bench = create_bench_record(self._bench, self._recorder.step.number, self.corrections)
        self._run.save()

    def _report_correction(self, key: str, message: str) -> None:
        """Emit `message`, and keep it in place of any earlier correction with the same `key`."""
        self._corrections[key] = message
        self._recorder.monitor.emit(Corrected(message))

    def _acquire_frames(self, stage: str, role: FrameRole, masks: Real) -> Tensor:
        return _stack_frames(self._record_blocks(stage, role, np.arange(len(masks)), masks))

    def _record_blocks(self, stage: str, role: FrameRole, indices: NDArray[np.int64], masks: Real) -> list[FrameBlock]:
        self._require_frames(len(masks) + self._bench.tuning.lag_frames)
        return list(self._recorder.record_blocks(stage, role, indices, np.ascontiguousarray(masks)))

    def _require_frames(self, frame_count: int) -> None:
        if frame_count > (remaining_count := self._budget.remaining_count):
            shortfall = f"needs {frame_count} more frames, but {max(remaining_count, 0)} remain in the frame budget"
            raise BenchFaultError(f"Bench validation {shortfall}. Run a check, or allow more frames.")


def _check_power_meter(blocks: list[FrameBlock]) -> None:
    """Raise BenchError if the meter's readings add noise. `blocks` hold some masks, then the same in reverse order."""
    series = _stack_frames(blocks).sum((1, 2)), torch.from_numpy(np.concatenate([block.exposure for block in blocks]))
    intensities, doses = (torch.stack([values, values.flip(0)])[:, : len(values) // 2] for values in series)
    if bench_statistics.is_meter_adding_noise(intensities, doses):
        raise BenchError(f"{fault_messages.NOISY_METER} {fault_messages.NOISY_METER_ADVICE}")


def _stack_frames(blocks: list[FrameBlock]) -> Tensor:
    return torch.from_numpy(np.concatenate([block.frames for block in blocks]))
