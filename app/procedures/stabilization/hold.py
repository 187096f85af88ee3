"""The hold step: keep one image on the camera while the fiber moves."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from app.config.schema import Config
from app.errors import USER_FACING_ERRORS, LabError, Stopped
from app.files.runs.event_log import Cycle, Note, NoteType
from app.files.runs.manifest import HoldAction, HoldResult, HoldStep
from app.files.runs.store import Run
from app.files.target_sources.target import TargetSet
from app.procedures import checkpoints, messages
from app.procedures.acquisition import bench_state, linearity
from app.procedures.acquisition.fault_messages import NoLightError
from app.procedures.acquisition.frame_budget import UNLIMITED, FrameBudget
from app.procedures.acquisition.recorder import MAX_BLOCK_FRAMES, MAX_BLOCK_S, FrameRecorder
from app.procedures.events import Monitor
from app.procedures.projection.target_mapping import map_to_core, place_on_camera
from app.procedures.stabilization.alarm import CorrelationAlarm
from app.procedures.stabilization.image_stabilizer import ImageStabilizer, StabilizedFrame
from app.procedures.stabilization.timeline import CorrelationTimeline
from app.procedures.tracking.recover import MIN_TIMING_CHECK_FRAMES, ModelRecovery, create_recovery_note
from app.procedures.validation.fiber import create_validation, record_validation
from app.procedures.validation.speckle_test import TEST_FRAME_COUNT, SpeckleTest
from drivers.bench.base import Bench

MIN_HOLD_FRAMES = 20
MAX_PENDING_LOG_ENTRIES = 2000  # the log is written at this size, or after one of the next two intervals
LOG_INTERVAL_S, EVENT_LOG_INTERVAL_S = 60, 1  # the second applies while an event, such as an alarm, is unwritten
SATURATION_WARNING = "The image saturated the camera, which distorts its measured r. Dim the laser."


@dataclass(frozen=True)
class HoldOptions:
    """Constants of a hold. Every value is empirical, on the emulator."""

    alarm_drop: float = 0.04  # of the correlation from its baseline, at which the default alarm is raised
    min_baseline_ratio: float = 0.7  # of measured to predicted correlation; a lower first frame is a fault, not noise
    reserved_frame_count: int = 4  # frames of the image that a recovery may not spend


OPTIONS = HoldOptions()


@dataclass(frozen=True)
class HoldLimits:
    """A hold ends when it reaches any of these. If all are None, it runs until it is stopped."""

    cycles: int | None = None
    duration_s: float | None = None
    frames: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not 0 < limit < 10**12:
                raise LabError(f"A hold's {name} must be a positive number below 1e12, got {limit}.")
        if self.frames is not None and self.frames < MIN_HOLD_FRAMES:
            raise LabError(f"A hold needs at least {MIN_HOLD_FRAMES} frames, got {self.frames}.")


@checkpoints.wrap_out_of_memory_errors()
def stabilize_image(
    bench: Bench, run: Run, config: Config, targets: TargetSet, limits: HoldLimits, monitor: Monitor
) -> HoldResult:
    """Project the single target in `targets`, and keep correcting it until one of `limits` is reached.

    After the first image, a stop is a normal end: it returns the result instead of raising Stopped.
    """
    return _Hold(bench, run, config, targets, limits, monitor).run_loop()


class _Hold:
    """The state of one hold step. A cycle measures the image once, and then corrects the mask or runs a recovery."""

    def __init__(
        self, bench: Bench, run: Run, config: Config, targets: TargetSet, limits: HoldLimits, monitor: Monitor
    ) -> None:
        self._bench, self._run, self._settings, self._limits, self._monitor = bench, run, config.hold, limits, monitor
        calibration, tracker = checkpoints.load_tracker(run, config)
        bench_state.restore_bench(bench, run)
        renderer = place_on_camera(targets.targets, tracker.model, config.control.placement)
        core_target, warnings = map_to_core(renderer, tracker.model, monitor)
        self._tracker, self._warnings = tracker, targets.skipped + warnings

        self._step = run.begin_step(HoldStep, config)
        self._recorder = FrameRecorder(bench, run, self._step, monitor)
        self._budget = FrameBudget(bench, limits.frames or UNLIMITED, self._count_used_frames)
        self._probe_budget = replace(self._budget, reserved_count=OPTIONS.reserved_frame_count)
        actor = checkpoints.create_unrolled_actor(run, config)
        self._stabilizer = ImageStabilizer(self._recorder, tracker, actor, renderer, core_target, self._probe_budget)
        core = renderer.get_core(renderer.targets[0]) or tracker.model.locate_core()
        run.write_arrays(self._step, "target", {"target": self._stabilizer.target, "core": core})
        self._recovery = ModelRecovery(self._recorder, config, calibration, tracker, self._probe_budget)
        self._last_frame: StabilizedFrame | None = None
        self._alarm: CorrelationAlarm | None = None
        self._timeline = CorrelationTimeline()
        self._recovery_failure: str | None = None  # the message of the latest recovery, until the alarm clears
        self._is_model_current = self._is_same_mask = self._has_unwritten_event = False
        self._start_s = self._last_save_s = time.monotonic()
        self._saved_cycle_count = 0
        self._result = HoldResult(emulated=bench.is_emulated, target=messages.sanitize_text(renderer.targets[0].name))

    def run_loop(self) -> HoldResult:
        """Run cycles at the configured rate until the hold ends, then store and return the result."""
        result = self._result
        try:
            self._prepare_image()
            deadline_s = time.monotonic()
            while (progress := self._compute_progress()) < 1 and self._budget.count_available() > 0:
                self._run_cycle(progress)
                deadline_s = max(deadline_s + 1 / self._settings.rate_hz, time.monotonic())
                if self._compute_progress() < 1:
                    self._monitor.wait_until(min(deadline_s, self._start_s + (self._limits.duration_s or math.inf)))
            result.ended, end_message = "done", "The hold has finished."
        except (Stopped, KeyboardInterrupt):
            if not result.cycles:
                raise
            result.ended, end_message = "stopped", "The hold was stopped."
        except Exception as error:
            with suppress(*USER_FACING_ERRORS):  # a write error must not replace the exception that ended the hold
                if result.cycles:
                    self._record_validation()
                self._log_event("end", f"The hold was interrupted: {error}")
                self._save_log()
            raise
        if not result.cycles:
            raise LabError("The hold ended before its first image. Allow it more frames or time.")
        self._record_validation()
        if not result.moved and self._stabilizer.has_inferred_state:
            checkpoints.save_fiber_state(self._run, self._step, self._tracker, self._tracker.baseline_error)
        self._log_event("end", end_message)
        self._save_log()
        return result

    def _count_used_frames(self) -> int:
        return self._recorder.source.frame_count + self._stabilizer.source.frame_count

    @property
    def _can_validate(self) -> bool:
        return self._probe_budget.count_available() > TEST_FRAME_COUNT

    def _compute_progress(self) -> float:
        """Return the largest used fraction of any limit, or 0 before the first cycle."""
        limits, cycle_count = self._limits, self._result.cycles
        used_amounts = cycle_count, time.monotonic() - self._start_s, self._count_used_frames()
        pairs = zip(used_amounts, (limits.cycles, limits.duration_s, limits.frames), strict=True)
        return max((used / limit for used, limit in pairs if limit and cycle_count), default=0.0)

    def _prepare_image(self) -> None:
        """Validate the Model, recover it if necessary and allowed, and compute the first mask."""
        test = self._recovery.validate_model(check_timing=self._probe_budget.remaining_count >= MIN_TIMING_CHECK_FRAMES)
        has_moved = self._recovery.validation.status == "moved"
        self._is_model_current = not has_moved or (self._settings.recover and self._recover_model(test))
        self._stabilizer.optimize_mask()
        self._start_s = time.monotonic()

    def _run_cycle(self, progress: float) -> None:
        was_dark = bool(self._last_frame and self._last_frame.is_dark)
        frame = self._last_frame = self._stabilizer.acquire_frame(progress)
        alarm = self._alarm = self._alarm or self._create_alarm(frame)
        self._update_alarm(alarm, frame)
        if frame.is_dark and not was_dark:
            self._log_event("dark", "The light has gone out.")
        elif was_dark and not frame.is_dark:
            self._log_event("light", "The light is back.")
        self._update_statistics(alarm, frame.measured_correlation)
        self._save_if_due(self._respond_to_frame(alarm, frame))

    def _update_alarm(self, alarm: CorrelationAlarm, frame: StabilizedFrame) -> None:
        r = frame.measured_correlation
        transition = alarm.update_state(r, is_same_mask=self._is_same_mask, is_dark=frame.is_dark)
        if transition == "alarm":
            self._result.alarms += 1
            self._log_event("alarm", f"Alarm: r is {r:.3f}, below {alarm.threshold:.3f}.")
        elif transition == "clear":
            self._recovery_failure = None
            self._log_event("clear", f"The image is back, at r = {r:.3f}.")

    def _update_statistics(self, alarm: CorrelationAlarm, r: float) -> None:
        result = self._result
        result.cycles += 1
        previous_mean = result.mean_frame_correlation or 0.0
        result.mean_frame_correlation = previous_mean + (r - previous_mean) / result.cycles
        self._timeline.set_correlation(self._read_clock_s(), r, is_up=r >= alarm.threshold)
        result.lowest_correlation, result.last_correlation = min(result.lowest_correlation, r), r
        result.alarm, result.converged = alarm.threshold, not alarm.is_raised

    def _respond_to_frame(self, alarm: CorrelationAlarm, frame: StabilizedFrame) -> HoldAction:
        """Correct the mask or run a recovery, as `alarm` requires. Log the cycle, and return the action."""
        can_act, timestamp = self._settings.recover and not frame.is_dark, time.time()
        can_probe = self._can_validate and self._compute_progress() < 1
        action: HoldAction = "probes" if can_act and alarm.needs_probes and can_probe else "none"
        try:
            if can_act and alarm.needs_correction and action == "none":
                action = self._stabilizer.correct_mask(frame)
                self._result.corrections += 1
                self._recovery.log_position()
        finally:  # the frame is logged even if the hold is stopped during its correction
            self._recovery.log_entry(Cycle(timestamp, frame.measured_correlation, alarm.threshold, action))
        self._is_same_mask = action == "none"
        if action == "probes":
            self._interrupt_for_recovery(alarm)
        return action

    def _save_if_due(self, action: HoldAction) -> None:
        log, now_s = self._recovery.log, time.monotonic()
        interval_s = EVENT_LOG_INTERVAL_S if self._has_unwritten_event else LOG_INTERVAL_S
        unsaved_count = self._result.cycles - self._saved_cycle_count
        if len(log.pending_entries) >= MAX_PENDING_LOG_ENTRIES or now_s - log.last_write_time >= interval_s:
            if action != "probes":  # a recovery has just validated the fiber
                self._record_validation()
            self._save_log()
        elif unsaved_count >= MAX_BLOCK_FRAMES and now_s - self._last_save_s >= MAX_BLOCK_S / 2:
            self._save_manifest()

    def _create_alarm(self, first_frame: StabilizedFrame) -> CorrelationAlarm:
        """Create the alarm. Its baseline is the first frame, or the prediction if the Model may be out of date."""
        measured, predicted = first_frame.measured_correlation, self._stabilizer.predicted_correlation
        is_representative = self._is_model_current and measured > OPTIONS.min_baseline_ratio * predicted
        if is_representative and measured < predicted - OPTIONS.alarm_drop:
            # The cause is either camera noise or a fiber that has just moved.
            is_representative = self._can_validate and self._verify_unmoved()
        baseline = measured if is_representative else predicted
        alarm = CorrelationAlarm(baseline, self._settings.alarm or baseline - OPTIONS.alarm_drop)
        if alarm.threshold > baseline:
            self._warnings.append(f"The alarm is set above the r = {baseline:.3f} that this image reaches.")
        self._log_event("start", f"Holding the image. The alarm is set at r = {alarm.threshold:.3f}.")
        return alarm

    def _verify_unmoved(self) -> bool:
        with suppress(NoLightError):
            return (test := self._recovery.validate_model()).z is None and test.is_model_valid
        return False

    def _interrupt_for_recovery(self, alarm: CorrelationAlarm) -> None:
        """Replace the image with probes, recover the Model, and restore the image."""
        start_frame_count = self._recorder.source.frame_count
        self._timeline.set_correlation(self._read_clock_s(), 0.0, is_up=False)
        self._log_event("probes", "Showing speckle in place of the image.")
        self._save_log()
        correction = self._tracker.discard_correction()  # it was fitted to the image, and is invalid for other masks
        previous_z = self._tracker.z
        with suppress(NoLightError):
            self._recover_model()
        if self._recovery_failure and self._tracker.z is previous_z:
            self._tracker.apply_correction(correction)
        else:
            self._stabilizer.optimize_mask()
        alarm.record_recovery_attempt(self._recorder.source.frame_count - start_frame_count)

    def _recover_model(self, test: SpeckleTest | None = None) -> bool:
        """Run and log a recovery, and return whether it converged."""
        recovery = self._recovery.recover_model(test, is_timing_checked=True)
        self._recovery.log_entry(note := create_recovery_note(recovery))
        if recovery.outcome in ("inferred", "learned"):
            self._result.recoveries += 1
        self._has_unwritten_event, self._recovery_failure = True, None if recovery.converged else note.text
        return recovery.converged

    def _log_event(self, note_type: NoteType, text: str) -> None:
        self._recovery.log_entry(Note(time.time(), note_type, text))
        self._has_unwritten_event = True

    def _read_clock_s(self) -> float:
        """Return a monotonic time that excludes pauses, during which nothing is measured."""
        return time.monotonic() - self._monitor.paused_s

    def _record_validation(self) -> None:
        """Validate the fiber from the image's latest usable frame or, if there is none, from its correlation."""
        validity, frame = self._stabilizer.estimate_validity(), self._last_frame
        if validity is None and frame and not frame.is_dark and not self._result.converged:
            validity = frame.measured_correlation / self._stabilizer.predicted_correlation
        if validity is not None:
            self._recovery.validation = create_validation(self._run, "hold", validity, self._tracker)
            record_validation(self._run, self._recovery.validation)
        self._result.moved = self._recovery.validation.status == "moved"

    def _save_log(self) -> None:
        """Write the pending log entries, with the latest frame if they include an event, and the manifest."""
        arrays = self._last_frame.raw if self._has_unwritten_event and self._last_frame else {}
        self._recovery.log.write_block(**arrays)
        self._has_unwritten_event = False
        self._save_manifest()

    def _save_manifest(self) -> None:
        result = self._result
        self._saved_cycle_count, self._last_save_s = result.cycles, time.monotonic()
        result.duration_s = time.monotonic() - self._start_s
        result.measured_correlation, result.uptime = self._timeline.compute_means(self._read_clock_s())
        result.frames, result.probe_frames = self._count_used_frames(), self._recorder.source.frame_count
        result.warnings = [*self._warnings, *self._run.corruption_warnings.values()]
        result.warnings += self._recovery.validator.corrections + linearity.list_bench_warnings(self._bench)
        if self._stabilizer.is_saturated:
            result.warnings.append(SATURATION_WARNING)
        if self._recovery_failure:
            result.warnings.append(self._recovery_failure)
        if result.cycles:
            self._step.result, self._step.log_tail = result, self._recovery.log.get_tail()
            self._run.save()
