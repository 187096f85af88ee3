"""Recover from a movement of the fiber: infer its latent state z over the known deformations, or learn a new one."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from app.config.schema import Config
from app.errors import LabError
from app.files.runs.event_log import LogEntry, LogWriter, Note, Place
from app.files.runs.manifest import CalibrationResult, RecoveryResult, RecoveryStep, Validation
from app.files.runs.store import FrameBlock, Run
from app.procedures import checkpoints, messages
from app.procedures.acquisition import bench_state, probe_dataset
from app.procedures.acquisition.fault_messages import NoLightError
from app.procedures.acquisition.frame_budget import UNLIMITED, FrameBudget
from app.procedures.acquisition.probe_dataset import MIN_RELATIVE_INTENSITY, MIN_USABLE_CORRELATION, correct_for_noise
from app.procedures.acquisition.recorder import FrameRecorder, convert_to_samples
from app.procedures.events import Monitor, Validated
from app.procedures.validation import speckle_test
from app.procedures.validation.bench_validator import CHECK_FRAME_COUNT, BenchValidator
from app.procedures.validation.fiber import classify_speckle_test, create_validation, record_validation
from app.procedures.validation.speckle_test import MIN_SCORE_GAIN, TEST_FRAME_COUNT, SpeckleTest, generate_test_masks
from drivers.bench.base import Bench
from drivers.types import Real
from models.core.compute import run_cancellable, scale_progress
from models.core.metrics import compute_pearson
from models.fiber.base import BinnedBatch
from models.fiber.preprocessing.registration import align_frames
from models.fiber.tracking.deformation_basis import DeformationState
from models.fiber.tracking.tracker import DeformationTracker

MIN_RECOVERY_FRAMES = 2  # one to infer z from, and one to validate it on
MIN_TIMING_CHECK_FRAMES = 4 * CHECK_FRAME_COUNT  # the remaining budget from which the timing is checked too


@dataclass(frozen=True)
class RecoveryOptions:
    """The acquisition policy for learning a new deformation. Every value is empirical, on the emulator."""

    held_out_count: int = 6  # frames that score each fit
    min_probe_count: int = 8  # new probes that justify another fit
    small_fiber_probe_count: int = 100  # always worth acquiring, as a fiber of few channels needs up to two for each
    max_probes_per_channel: float = 3.0  # a change that these cannot fit is not a bend
    target_error: float = 0.035  # acceptable error outside the uncertain directions, which the Actor cannot avoid
    error_margin: float = 0.3  # fraction by which the whole error may exceed the calibration's instead
    thorough_factor: float = 1.6  # of the first probe count, in a thorough recovery
    growth_range: tuple[float, float] = (0.04, 0.25)  # relative increase of the probe count from one fit to the next
    growth_per_deficit: float = 4.0  # within that range, for each unit of score that the last fit lacks
    min_score_gain: float = 0.01  # a smaller gain in held-out correlation between two fits is a plateau


OPTIONS = RecoveryOptions()


@checkpoints.wrap_out_of_memory_errors()
def recover_run(bench: Bench, run: Run, config: Config, frames: int | None, monitor: Monitor) -> RecoveryResult:
    """Update the run's Model to the fiber's current state, in a new recovery step.

    If `frames` is set, use up to that many for the best accuracy. Otherwise use the minimum that gives good images.
    Raises LabError if `frames` is too small, or if the Model cannot be tracked.
    """
    calibration, tracker = checkpoints.load_tracker(run, config)
    bench_state.restore_bench(bench, run)
    if frames is not None and frames < (min_count := MIN_RECOVERY_FRAMES + bench.tuning.lag_frames):
        requirement = f"at least {min_count} frames on this bench, and 100 or more for a new bend"
        raise LabError(f"frames is {frames}, but a recovery needs {requirement}.")
    step = run.begin_step(RecoveryStep, config)
    recorder = FrameRecorder(bench, run, step, monitor)
    budget = FrameBudget(bench, frames or UNLIMITED, lambda: recorder.source.frame_count)
    recovery = ModelRecovery(recorder, config, calibration, tracker, budget)
    step.result = recovery.recover_model(is_thorough=frames is not None)
    step.result.warnings += run.corruption_warnings.values()
    recovery.log.pending_entries.append(create_recovery_note(step.result))
    recovery.log.write_block()
    run.save()
    return step.result


def create_recovery_note(result: RecoveryResult) -> Note:
    """Return the event log entry for `result`, stamped with the current time."""
    return Note(time.time(), result.outcome, messages.describe_recovery(result))


class ModelRecovery:
    """Validates and recovers a tracked Model during any step. Each new fiber state is stored in the run at once."""

    validation: Validation  # the latest; set by the first call of `validate_model`

    def __init__(
        self,
        recorder: FrameRecorder,
        config: Config,
        calibration: CalibrationResult,
        tracker: DeformationTracker,
        budget: FrameBudget,
    ) -> None:
        self._recorder, self._config, self._calibration, self._tracker = recorder, config, calibration, tracker
        self._bench, self._run, self._step = recorder.bench, recorder.run, recorder.step
        self._monitor, self._budget = recorder.monitor, budget
        self._repeatability = max(calibration.effective_repeatability, probe_dataset.MIN_REPEATABILITY)
        self._test_mask_count = self._saved_deformation_count = 0
        self.validator = BenchValidator(recorder, budget)
        self.log = LogWriter(self._run, self._step)
        calibration_step = self._run.get_calibration_step()
        if not self._run.find_last_state_step(after=calibration_step.number):
            start_time = datetime.fromisoformat(calibration_step.started).timestamp()
            self.log_entry(Place(start_time, tracker.compute_sketch().tolist()))

    def log_entry(self, entry: LogEntry) -> None:
        """Queue `entry` for the run's event log, and emit it."""
        self.log.pending_entries.append(entry)
        self._monitor.emit(entry)

    def log_position(self) -> None:
        """Log the low-dimensional sketch of the fiber's current state."""
        self.log_entry(Place(time.time(), self._tracker.compute_sketch().tolist()))

    def validate_model(self, *, check_timing: bool = False) -> SpeckleTest:
        """Score the Model on a few new masks, update z if that raises the score, and record the validation.

        With `check_timing`, each mask is measured twice, and a changed camera lag is corrected.
        """
        indices, masks = self._generate_test_masks(int(min(TEST_FRAME_COUNT, self._budget.count_available())))
        if check_timing:
            repeatability = self._calibration.effective_repeatability
            blocks = [self.validator.measure_repeated("speckle", indices, masks, repeatability)[0]]
        else:
            blocks = list(self._recorder.record_blocks("Checking the fiber", "speckle", indices, masks))
        test = speckle_test.evaluate_speckle(self._tracker, self._bin_blocks(blocks), self._calibration)
        self._recorder.gain *= test.gain
        self._recorder.brightness = float(test.data.exposure.mean())
        self.validation = classify_speckle_test(self._run, self._step.kind, self._tracker, test)
        if test.z is not None or checkpoints.has_missing_deformations(self._run, self._tracker):
            self._tracker.set_latent(self._tracker.z if test.z is None else test.z, 1 - test.score_after)
            checkpoints.save_fiber_state(self._run, self._step, self._tracker, self._tracker.model.error)
            self.log_position()
        record_validation(self._run, self.validation)
        return test

    def recover_model(
        self, test: SpeckleTest | None = None, *, is_thorough: bool = False, is_timing_checked: bool = False
    ) -> RecoveryResult:
        """Validate the Model, unless `test` already did, and learn a new deformation if it is no longer valid.

        `is_thorough` continues to the calibration's accuracy, as far as the budget allows. `is_timing_checked` states
        that the step has checked the bench's timing, so that a mask that does not repeat indicates a moving fiber.
        """
        tracker, start_frame_count, is_fiber_unstable = self._tracker, self._recorder.source.frame_count, False
        if not test:
            test = self.validate_model()
            # Frames that are paired with the wrong masks score as low as those of a moved fiber.
            if test.score_after < MIN_USABLE_CORRELATION and self._budget.remaining_count >= MIN_TIMING_CHECK_FRAMES:
                if is_timing_checked:
                    is_fiber_unstable = self._measure_stability(test) < MIN_USABLE_CORRELATION
                else:
                    test = self.validate_model(check_timing=True)
        score, min_score, is_at_probe_limit = test.score_after, tracker.model.MIN_CONVERGED_CORRELATION, False
        outcome: Literal["unchanged", "inferred", "learned", "failed"] = "unchanged" if test.z is None else "inferred"
        if not test.is_model_valid and not is_fiber_unstable and self._remaining_probe_count >= OPTIONS.min_probe_count:
            deformation, score, is_at_probe_limit = self._learn_deformation(test, is_thorough, start_frame_count)
            if deformation:
                self._store_deformation(deformation)
                outcome = "learned"
            validity, command = score / (1 - tracker.baseline_error), self._step.kind
            self.validation = create_validation(self._run, command, validity, tracker, is_provisional=score < min_score)
            record_validation(self._run, self.validation)
        is_converged = self.validation.status != "moved" and (test.is_model_valid or score >= min_score)
        warnings = self.validator.corrections
        if is_converged and outcome != "learned" and not test.is_model_valid:
            warnings.append("The Model predicts speckle less well than it did. A recovery with more frames may help.")
        return RecoveryResult(
            emulated=self._bench.is_emulated,
            converged=is_converged,
            outcome="failed" if outcome == "unchanged" and not is_converged else outcome,
            frames=self._recorder.source.frame_count - start_frame_count,
            correlation_before=test.score_before,
            held_out_correlation=score,
            shapes=len(tracker.deformations),
            needs_calibration=is_at_probe_limit and not is_converged,
            still_moving=is_fiber_unstable,
            warnings=warnings,
        )

    @property
    def _remaining_probe_count(self) -> int:
        """The probes that fit in the budget, if one repeat and the held-out frames follow as separate sequences."""
        return self._budget.count_available(sequence_count=3) - OPTIONS.held_out_count - 1

    def _plan_probe_counts(self, test: SpeckleTest, is_thorough: bool) -> tuple[float, int]:
        """Return the probe count for the first fit, and the maximum for all fits."""
        progress = self._monitor.create_progress_callback("Choosing probes", "model")
        channel_count = run_cancellable(lambda: self._tracker.eigenchannels, progress).count
        # In a lossless fiber, the remaining error falls as the square of the fraction of unprobed channels.
        count = channel_count * (1 - math.sqrt(min(OPTIONS.target_error / max(1 - test.score_after, 1e-3), 0.3)))
        count = max(count, min(OPTIONS.small_fiber_probe_count, 2 * channel_count))
        max_count = max(OPTIONS.max_probes_per_channel * channel_count, 2.5 * OPTIONS.small_fiber_probe_count)
        return count * OPTIONS.thorough_factor if is_thorough else count, int(max_count)

    def _learn_deformation(
        self, test: SpeckleTest, is_thorough: bool, start_frame_count: int
    ) -> tuple[DeformationState | None, float, bool]:
        """Alternate between acquiring probes and fitting a new deformation, until it converges or a limit is reached.

        Returns the best deformation (None if the current Model scores as well), the better of the two scores, and
        whether the maximum useful probe count was reached.
        """
        tracker, recorder = self._tracker, self._recorder
        seed = self._run.manifest.seed + (self._step.number << 32) + (self._test_mask_count << 12)
        target_count, max_count = self._plan_probe_counts(test, is_thorough)
        batches, probe_count, previous_score = [test.data], 0, -1.0
        best: DeformationState | None = None
        may_be_lossless, min_score = True, tracker.model.MIN_CONVERGED_CORRELATION
        while True:
            new_count = int(min(target_count, max_count, probe_count + self._remaining_probe_count)) - probe_count
            batches.append(self._acquire_probes(probe_count, new_count, seed))
            probe_count += new_count
            drift = probe_dataset.estimate_drift(self._measure_stability(test), self._repeatability)
            indices, masks = self._generate_test_masks(OPTIONS.held_out_count)
            held_out = self._bin_illuminated(recorder.record_blocks("Checking the fit", "speckle", indices, masks))
            progress = self._monitor.create_progress_callback(f"Fitting {probe_count} probes", "model")
            fit = partial(tracker.fit_deformation, BinnedBatch.concatenate(batches), test.score_after, drift)
            may_be_lossless = may_be_lossless and tracker.can_use_lossless_prior(sum(map(len, batches)))
            fitted = fit(scale_progress(progress, 0, 0.5) if may_be_lossless else progress)
            if may_be_lossless:  # a polariser makes most fibers lossy, which only held-out frames show
                lossless = fit(scale_progress(progress, 0.5, 1), is_lossless=True)
                may_be_lossless = tracker.score_state(lossless, held_out) > tracker.score_state(fitted, held_out)
                fitted = lossless if may_be_lossless else fitted
            # All three candidates are scored on the same frames, to which none of them was fitted.
            current_score, score, best_score = (
                correct_for_noise(tracker.score_state(state, held_out), self._repeatability) if state else -math.inf
                for state in (tracker.current_state, fitted, best)
            )
            if score >= best_score:
                best, best_score = fitted, score
            if best_score < max(current_score + MIN_SCORE_GAIN, MIN_USABLE_CORRELATION):
                best, best_score = None, current_score
            self._monitor.emit(Validated(recorder.source.frame_count - start_frame_count, best_score, None))

            image_error = (1 - score - fitted.uncertainty_variance) / tracker.model.strong_channel_count
            calibrated_error = tracker.deformations.states[0].error
            margin = 0.01 if is_thorough else max(0.01, OPTIONS.error_margin * calibrated_error)
            max_error = max(OPTIONS.target_error, calibrated_error + margin)
            is_accurate = 1 - score <= max_error or (not is_thorough and image_error <= OPTIONS.target_error)
            is_final = is_accurate or score < previous_score + OPTIONS.min_score_gain
            is_exhausted = probe_count >= max_count or self._remaining_probe_count < OPTIONS.min_probe_count
            if (score >= min_score and is_final) or is_exhausted:
                return best and best.with_validation_error(1 - best_score), best_score, probe_count >= max_count
            batches.append(held_out)
            deficit, (min_growth, max_growth) = max(min_score, 1 - max_error) - score, OPTIONS.growth_range
            growth = min(min_growth + OPTIONS.growth_per_deficit * deficit, max_growth)
            target_count = probe_count + max(growth * probe_count, OPTIONS.min_probe_count)
            previous_score = score

    def _store_deformation(self, deformation: DeformationState) -> None:
        """Save `deformation` in the run, and make it the tracker's current state."""
        self._saved_deformation_count += 1
        deformation = checkpoints.save_deformation(self._run, self._step, self._saved_deformation_count, deformation)
        self._tracker.add_deformation(deformation, self._config.model.shapes)
        checkpoints.save_fiber_state(self._run, self._step, self._tracker, deformation.error)
        self.log_position()

    def _acquire_probes(self, first_index: int, count: int, seed: int) -> BinnedBatch:
        """Measure `count` probes designed by the tracker, at an exposure that offsets their higher intensity."""
        model, progress = self._tracker.model, self._monitor.create_progress_callback("Choosing probes", "model")
        masks = self._tracker.design_probes(first_index, count, seed, progress, is_bright=self._bench.can_set_exposure)
        relative_intensity = float(model.predict_frames(masks[:32]).sum((1, 2)).mean() / model.envelope.sum())
        exposure = np.full(count, 1 / max(relative_intensity, 1) if self._bench.can_set_exposure else 1.0)
        stage, indices = f"Exposing {count} probes", first_index + np.arange(count)
        blocks = self._recorder.record_blocks(stage, "probe", indices, masks.cpu().numpy(), exposure)
        return self._bin_illuminated(blocks)

    def _measure_stability(self, test: SpeckleTest) -> float:
        """Measure the first mask of `test` again, and return the noise-corrected correlation of its two frames."""
        first, model = test.data[:1], self._tracker.model
        blocks = self._recorder.record_blocks("Repeating a mask", "speckle", np.array([-1]), first.masks.cpu().numpy())
        repeat = align_frames(self._bin_illuminated(blocks).frames, first.frames)
        pair = torch.cat([first.frames, repeat])[:, model.core_mask]
        pair = pair / pair.sum(1, keepdim=True) - model.envelope / model.envelope.sum()
        return float(compute_pearson(pair[:1], pair[1:])) / self._repeatability

    def _generate_test_masks(self, count: int) -> tuple[NDArray[np.int64], Real]:
        """Return the indices and masks of the next `count` random masks of this step."""
        first, self._test_mask_count = self._test_mask_count, self._test_mask_count + count
        return first + np.arange(count), generate_test_masks(self._run, self._bench, self._step.number, first, count)

    def _bin_illuminated(self, blocks: Iterable[FrameBlock]) -> BinnedBatch:
        """Bin `blocks` as they are acquired. Raises NoLightError at the first block that has a dark frame."""
        batches = []
        for block in blocks:
            batches.append(self._bin_blocks([block]))
            if self._tracker.estimate_gains(batches[-1]).min() < MIN_RELATIVE_INTENSITY:
                raise NoLightError
        return BinnedBatch.concatenate(batches)

    def _bin_blocks(self, blocks: list[FrameBlock]) -> BinnedBatch:
        return BinnedBatch.concatenate([self._tracker.model.bin_samples(convert_to_samples(block)) for block in blocks])
