"""Calibrate the fiber: measure random masks (probes) until the Model predicts held-out speckle."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from app.config.model_registry import MODELS
from app.config.schema import Config, ModelName, resolve_training_defaults
from app.errors import LabError
from app.files.runs.manifest import CalibrationResult, CalibrationStep
from app.files.runs.store import FrameBlock, Run
from app.files.runs.validity import find_model_staleness, get_latest_validation
from app.procedures import checkpoints
from app.procedures.acquisition import bench_state, fault_messages, linearity, probe_dataset
from app.procedures.acquisition.frame_budget import FrameBudget
from app.procedures.acquisition.probe_dataset import MIN_USABLE_CORRELATION, PILOT_PROBE_COUNT, REFERENCE_COUNT
from app.procedures.acquisition.recorder import FrameRecorder
from app.procedures.calibration import trainer as training
from app.procedures.calibration.concurrent_fit import fit_during_acquisition
from app.procedures.calibration.preconditions import MIN_CALIBRATION_FRAMES, check_frame_resources
from app.procedures.calibration.trainer import MIN_HELD_OUT_COUNT, MIN_PROBE_COUNT, CalibrationTrainer, EndReason
from app.procedures.events import Corrected, Monitor, Repeated
from app.procedures.validation import fiber, verify
from app.procedures.validation.bench_validator import CHECK_FRAME_COUNT, BenchFaultError, BenchValidator
from drivers.bench.base import Bench
from drivers.types import BenchError, Real
from models.fiber.base import GridModel
from models.fiber.diagnostics.bench_statistics import measure_stale_fraction
from models.fiber.preprocessing.speckle_statistics import NoSpeckleError
from models.fiber.transmission import probe_blocks


@dataclass(frozen=True)
class CalibrationOptions:
    """The acquisition policy of a calibration. Every value is empirical, on the emulator.

    A score is a held-out speckle correlation. A stage acquires a number of probes, fits the Model and scores it.
    """

    diagnostic_frame_count: int = 400  # extra frames for diagnosing a fault, if the caller sets no frame limit
    min_score_gain: float = 0.005  # a smaller gain from one stage to the next is a plateau
    min_informative_score: float = 0.3  # below it the fit has not started to converge, so a flat score is no plateau
    growth_factor: float = 1.3  # of the probe count per stage
    initial_growth_factor: float = 1.6  # used instead until the score is informative
    final_growth_factor: float = 1.12  # used instead, with no goal, after a first stage that nearly sufficed
    min_final_score: float = 0.8  # of such a stage
    min_resume_correlation: float = 0.8  # with a run's stored frames, below which no new frames may be added
    max_stale_fraction: float = 0.04  # of frames that show the previous mask, above which the calibration fails
    default_repeatability: float = 0.8  # of any usable bench; assumed until there are enough probes to bin
    reference_interval: int = 128  # probes between two reference frames
    min_idle_frame_s: float = 0.01  # waiting time per frame from which fits run during acquisition
    max_cold_start_fraction: float = 0.85  # of a stage's probes, the latest point to start a concurrent cold fit
    # From this mode count, a fit is slow enough that overlapping more of it is worth a slightly lower score.
    min_large_mode_count: int = 500
    large_cold_start_fraction: float = 0.8  # of the minimum probe count, at which such a fiber's cold fit starts
    large_held_out_fraction: float = 0.06  # of its probes, acquired during the warm fit and held out from it


OPTIONS = CalibrationOptions()


def get_default_frame_limit(config: Config, model_name: ModelName, input_count: int) -> int:
    """Return the frame limit of a calibration for which the user sets none."""
    frames_per_input = resolve_training_defaults(config, model_name).max_frames_per_input
    return max(MIN_CALIBRATION_FRAMES, int(frames_per_input * input_count))


@checkpoints.wrap_out_of_memory_errors()
def calibrate_model(
    bench: Bench, run: Run, config: Config, model_name: ModelName, frames: int | None, monitor: Monitor
) -> CalibrationResult:
    """Acquire probes on `bench`, fit the Model `model_name`, and store both in `run`.

    If `frames` is set, bring the run's total to that number in one stage. Otherwise add stages until the score reaches
    the goal or a plateau. If the run needs no more frames, return its stored result with `already_done` set.
    """
    frame_limit = frames or get_default_frame_limit(config, model_name, math.prod(bench.input_shape))
    results = [step.result for step in run.list_steps(CalibrationStep) if step.result]
    previous = next((result for result in reversed(results) if result.kept or result.model == model_name), None)
    existing_frame_count = run.count_calibration_frames()
    if _restore_if_tuned(bench, run) and previous and previous.model == model_name:
        has_reached_goal = (previous.held_out_correlation or 0) >= training.get_target_score(config, model_name)
        has_reached_goal |= previous.ended == "goal" and config.calibration.goal is None
        should_verify = previous.converged and not frames
        is_complete = should_verify and (has_reached_goal or previous.ended == "plateau")
        if is_complete or frame_limit - previous.frames <= CHECK_FRAME_COUNT + REFERENCE_COUNT:
            if should_verify:
                verify.verify_calibration(bench, run, config, monitor)
            return _reuse_result(run, previous, is_verified=should_verify)
    trainer = CalibrationTrainer(run, config, model_name, monitor)
    calibration = _Calibration(bench, trainer, frame_limit, existing_frame_count)
    return calibration.run_calibration(is_single_stage=frames is not None)


def expose_probes(bench: Bench, run: Run, config: Config, count: int, monitor: Monitor) -> None:
    """Bring the run's probes up to `count`, with a calibration's bench validation, but fit no Model."""
    existing_frame_count = run.count_calibration_frames()
    _restore_if_tuned(bench, run)
    default_model_name = "field" if bench.panel.modulation == "phase" else "dense"
    trainer = CalibrationTrainer(run, config, run.get_model_name() or config.model.kind or default_model_name, monitor)
    frame_limit = existing_frame_count + 2 * count + OPTIONS.diagnostic_frame_count
    _Calibration(bench, trainer, frame_limit, existing_frame_count).run_acquisition(count)


def _reuse_result(run: Run, result: CalibrationResult, *, is_verified: bool) -> CalibrationResult:
    """Return a copy of the stored `result` that reflects the run's latest validation."""
    validation, is_stale = get_latest_validation(run), bool(find_model_staleness(run))
    validity = validation.likeness if validation and (is_stale or is_verified) else None
    changes = {"already_done": True, "likeness": validity, "converged": result.converged and not is_stale}
    return result.model_copy(update=changes | {"warnings": list(run.corruption_warnings.values())})


def _restore_if_tuned(bench: Bench, run: Run) -> bool:
    """Apply the run's stored tuning to `bench`. Return False if the run has none."""
    if not (run.find_latest_calibration() or run.has_probes_from(REFERENCE_COUNT)):
        run.manifest.bench = None  # the bench never passed validation
    if not run.manifest.bench:
        return False
    bench_state.restore_bench(bench, run)
    if bench_state.has_outdated_curve(bench, run.manifest.bench):
        raise LabError(f"{fault_messages.OUTDATED_CURVE} Its frames cannot be corrected: start a new run.")
    return True


class _Calibration:
    """One calibration step. `frame_limit` bounds the run's total, which includes `existing_frame_count`."""

    def __init__(self, bench: Bench, trainer: CalibrationTrainer, frame_limit: int, existing_frame_count: int) -> None:
        run, monitor = trainer.run, trainer.monitor
        self.bench, self.run, self.monitor, self.existing_frame_count = bench, run, monitor, existing_frame_count
        trainer.load_warm_start()
        self.trainer, self.probes = trainer, trainer.probes
        # The run switches Models only at the first probe or the finished fit, so a rejected step changes nothing.
        current_model_name = (run.manifest.bench and run.get_model_name()) or trainer.model_name
        self.step = run.begin_step(CalibrationStep, trainer.config, model=current_model_name)
        self.recorder = FrameRecorder(bench, run, self.step, monitor)
        self.verified_probe_count = 0  # probes that a matching reference frame has followed
        # Frames in earlier blocks. The tuning frames are counted by the bench.
        self.stored_frame_count = existing_frame_count - run.manifest.bench.tuning_frames if run.manifest.bench else 0
        self.budget = FrameBudget(bench, frame_limit, self._count_used_frames)
        self.validator = BenchValidator(self.recorder, self.budget)

    def _count_used_frames(self) -> int:
        return self.stored_frame_count + self.bench.tuning.frames + self.recorder.source.frame_count

    @property
    def remaining_probe_count(self) -> int:
        """The probes that fit in the budget, together with their reference frames."""
        return self.budget.count_available_probes(self.probes.next_index, OPTIONS.reference_interval)

    def run_calibration(self, is_single_stage: bool) -> CalibrationResult:
        """Acquire, fit and store the Model. A bench fault gives a failed result, or LabError if a Model exists."""
        frame_limit = self.budget.limit
        try:
            self._acquire_pilot(frame_limit if is_single_stage else PILOT_PROBE_COUNT)
            _, sufficient_count = self.trainer.estimate_probe_counts()
            self._select_probe_structure()
            first_count = max(sufficient_count, self._grow_probe_count(self.trainer.fitted_probe_count))
            end_reason = self._run_stages(frame_limit if is_single_stage else first_count, sufficient_count)
        except (BenchFaultError, NoSpeckleError) as fault:
            cause = str(fault) or fault_messages.NO_SPECKLE
            if self.run.find_latest_calibration():  # failing the step would discard that Model's frames
                raise LabError(cause) from None
            return self.trainer.fail_step(self.step, cause)
        result = self.trainer.finish_step(self.step, end_reason)
        if result.kept and self.recorder.source.frame_count and get_latest_validation(self.run):
            # The new Model describes the fiber's current state, which supersedes earlier validations.
            fiber.record_validation(self.run, fiber.create_validation(self.run, "calibrate", 1.0))
        return result

    def run_acquisition(self, target_count: int) -> None:
        """Bring the probes up to `target_count` without fitting. Raises LabError for a bench fault."""
        self.step.only_patterns = True
        self.run.save()
        try:
            self._acquire_pilot(target_count)
            self.trainer.check_memory(target_count)
            self._check_frame_resources(target_count)
            self._acquire_probes(target_count)
            self._acquire_final_references()
        except (BenchFaultError, NoSpeckleError) as fault:
            if not self.run.find_latest_calibration():
                self.run.manifest.bench = None  # later steps then ignore these frames
                self.run.save()
            raise LabError(str(fault) or fault_messages.NO_SPECKLE) from None

    def _acquire_pilot(self, planned_count: int) -> None:
        """Load the stored probes, validate the bench, and acquire enough probes to estimate the binning."""
        checkpoints.load_probes(self.run, self.probes, self.monitor)
        if len(self.probes) <= REFERENCE_COUNT:  # too few to validate the fiber against, so the run restarts
            self.stored_frame_count, self.probes.void_ranges = 0, []
            masks = self._generate_masks(list(range(REFERENCE_COUNT)))
            for block in self.validator.prepare_bench(masks, self.existing_frame_count):
                self.probes.add_block(block)
        elif self.remaining_probe_count <= CHECK_FRAME_COUNT + self.bench.tuning.lag_frames:
            self.budget.limit = self.budget.count_used()  # the validation would leave no frame for new probes
        else:
            self._require_unmoved_fiber()
        self.verified_probe_count = self.probes.next_index
        self._check_frame_resources(planned_count)
        self._acquire_probes(PILOT_PROBE_COUNT)
        self._inspect_pilot([])
        if (probe_count := len(self.probes)) < MIN_PROBE_COUNT:
            raise LabError(f"Only {probe_count} random masks fit within {self.budget.limit} frames. Allow more frames.")
        if (repeatability := self.probes.compute_repeatability()) < probe_dataset.MIN_REPEATABILITY:
            raise BenchFaultError(fault_messages.NOT_REPEATABLE)
        latest_frames = self.probes.get_batch().frames[-PILOT_PROBE_COUNT:].flatten(1)
        if measure_stale_fraction(latest_frames, repeatability) > OPTIONS.max_stale_fraction:
            raise BenchFaultError(fault_messages.BLENDED_FRAMES)

    def _require_unmoved_fiber(self) -> None:
        """Raise LabError if the stored probes no longer give the same frames."""
        can_bin = len(self.probes) >= PILOT_PROBE_COUNT
        repeatability = self.probes.compute_repeatability() if can_bin else OPTIONS.default_repeatability
        if (correlation := self._replay_probes(self.probes.indices, repeatability)) < OPTIONS.min_resume_correlation:
            evidence = f"its speckle correlates at {correlation:.2f} with the frames in {self.run.directory}"
            advice = "To continue, start a new run, or use recover instead of calibrate."
            raise LabError(f"The fiber has moved, or this is another bench: {evidence}, which are unchanged. {advice}")

    def _replay_probes(self, indices: list[int], repeatability: float) -> float:
        """Measure the last of the probes `indices` again, record the validation, and return their correlation."""
        correlation = self.validator.replay_probes(indices, repeatability)
        fiber.record_replay(self.run, fiber.create_validation(self.run, "calibrate", correlation))
        return correlation

    def _run_stages(self, target_count: int, sufficient_count: int) -> EndReason:
        """Run stages, starting at `target_count` probes, until the goal, a plateau or the frame limit is reached.

        `sufficient_count` is the probe count at which a fault-free bench converges.
        """
        best_score, stalled_count, min_gain = self.trainer.score, 0, OPTIONS.min_score_gain
        while True:
            target_count = min(target_count, len(self.probes) + self.remaining_probe_count)
            self.trainer.check_memory(target_count)
            self._check_frame_resources(target_count)
            self._acquire_and_fit(target_count)
            score = self.trainer.score_held_out(self.budget.count_used())
            stalled_count = 0 if score >= best_score + min_gain else stalled_count + 1
            best_score = max(best_score, score)
            if self.trainer.has_reached_goal:
                return "goal"
            if stalled_count and score >= max(GridModel.MIN_CONVERGED_CORRELATION, best_score - 4 * min_gain):
                return "plateau"
            # Near the convergence threshold one fit can fail by chance, so a low plateau needs more evidence.
            if stalled_count >= 2 and score > OPTIONS.min_informative_score and len(self.probes) > 2 * sufficient_count:
                return "plateau"
            if self.remaining_probe_count < 2 * MIN_HELD_OUT_COUNT:
                return "cap"
            target_count = self._grow_probe_count(len(self.probes))

    def _grow_probe_count(self, probe_count: int) -> int:
        """Return the probe count of the stage that follows one of `probe_count`."""
        is_converging = self.trainer.score > OPTIONS.min_informative_score
        factor = OPTIONS.growth_factor if is_converging else OPTIONS.initial_growth_factor
        is_nearly_done = self.trainer.score > OPTIONS.min_final_score and self.trainer.config.calibration.goal is None
        if is_nearly_done and probe_count <= self.trainer.estimate_probe_counts()[1]:
            factor = OPTIONS.final_growth_factor
        return max(int(probe_count * factor), probe_count + 4 * MIN_HELD_OUT_COUNT)

    def _acquire_and_fit(self, target_count: int) -> None:
        """Run one stage. On a slow bench, the last fit runs while the held-out probes are acquired."""
        trainer, is_slow = self.trainer, self.recorder.source.idle_frame_s >= OPTIONS.min_idle_frame_s
        is_large, held_out_count = trainer.mode_count >= OPTIONS.min_large_mode_count, MIN_HELD_OUT_COUNT
        if is_slow and MODELS[trainer.model_name].supports_warm_start:
            self._run_cold_fits(target_count, OPTIONS.large_cold_start_fraction if is_large else 1)
        if is_large and trainer.can_warm_start:
            held_out_count = max(held_out_count, int(OPTIONS.large_held_out_fraction * target_count))
        self._acquire_probes(target_count - held_out_count)
        if is_slow and min(target_count - len(self.probes), self.remaining_probe_count) >= MIN_HELD_OUT_COUNT:
            self._fit_concurrently(target_count, stop_when_fitted=False)
            self._acquire_final_references()
        else:
            self._acquire_probes(target_count)
            self._acquire_final_references()
            trainer.fit_model()

    def _run_cold_fits(self, target_count: int, start_fraction: float) -> None:
        """Fit the early probes during acquisition, until the Model is good enough to warm-start the last fit.

        The first fit starts at `start_fraction` of the minimum probe count.
        """
        trainer = self.trainer
        min_count = int(start_fraction * trainer.estimate_probe_counts()[0])
        fit_count = max(min_count, len(self.probes), self._grow_probe_count(trainer.fitted_probe_count))
        while not trainer.can_warm_start and fit_count <= OPTIONS.max_cold_start_fraction * target_count:
            self._acquire_probes(fit_count)
            if self.remaining_probe_count < 2 * MIN_HELD_OUT_COUNT:  # dark frames have exhausted the budget
                break
            self._fit_concurrently(target_count, stop_when_fitted=True)
            trainer.score_held_out(self.budget.count_used())
            fit_count = max(self._grow_probe_count(trainer.fitted_probe_count), len(self.probes))

    def _fit_concurrently(self, target_count: int, *, stop_when_fitted: bool) -> None:
        """Fit the current probes on a worker thread, while acquiring up to `target_count`."""
        probes, count = self.probes, len(self.probes)

        def acquire(is_fitted: Callable[[], bool]) -> None:
            # `is_fitted` is polled regardless of `stop_when_fitted`, because it re-raises the fit's exception.
            min_count = count + MIN_HELD_OUT_COUNT
            self._acquire_probes(target_count, lambda: len(probes) >= min_count and is_fitted() and stop_when_fitted)

        fit_during_acquisition(self.trainer.prepare_fit(count), acquire, self.monitor, f"Fitting {count} random masks")

    def _generate_masks(self, indices: list[int]) -> Real:
        bench, manifest = self.bench, self.run.manifest
        arguments = manifest.seed, indices, bench.input_shape, bench.panel, manifest.first_structured_probe
        return probe_dataset.generate_random_masks(*arguments)

    def _select_probe_structure(self) -> None:
        """Make the remaining probes structured if the fiber is large. A small one converges better without that."""
        manifest, panel = self.run.manifest, self.bench.panel
        is_large = training.is_matrix_free(
            self.trainer.model_name, self.trainer.mode_count, math.prod(self.bench.input_shape)
        )
        can_tilt = panel.modulation == "phase" and 2**panel.bits >= probe_blocks.TILE_SIDE
        if is_large and can_tilt and manifest.first_structured_probe is None:
            manifest.first_structured_probe = self.probes.next_index
            self.run.save()

    def _acquire_probes(self, target_count: int, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Bring the probes up to `target_count`, within the budget, with a reference frame at every interval."""
        first, count = self.probes.next_index, min(target_count - len(self.probes), self.remaining_probe_count)
        stage, interval = f"Exposing {count} random masks", OPTIONS.reference_interval
        while (start := self.probes.next_index) < first + count:
            indices = np.arange(start, min(first + count, (start // interval + 1) * interval))
            progress_range = (start - first) / count, (start + len(indices) - first) / count
            masks = self._generate_masks(indices.tolist())
            for block in self.recorder.record_blocks(stage, "probe", indices, masks, progress_range=progress_range):
                self._add_probe_block(block)
                if should_stop():
                    return
            if self.probes.next_index % interval == 0:
                self._acquire_references(1, stage, (progress_range[1], progress_range[1]))

    def _inspect_pilot(self, new_frames: list[Real]) -> None:
        """Detect clipping that was too rare for the first frames to show, before the Model bins the probes."""
        frames = [torch.from_numpy(frame) for frame in (*self.probes.get_unbinned_frames(), *new_frames)]
        record = self.run.manifest.bench
        assert record
        if len(frames) > REFERENCE_COUNT and linearity.update_clip_level(self.bench, frames):
            record.corrections.append(fault_messages.describe_clip_level(self.bench))
            bench_state.save_clip_level(self.bench, self.run)
            self.monitor.emit(Corrected(record.corrections[-1]))
        if self.bench.reuses_buffer and fault_messages.REUSED_BUFFER not in record.corrections:
            record.corrections.append(fault_messages.REUSED_BUFFER)

    def _add_probe_block(self, block: FrameBlock) -> None:
        """Add `block` to the dataset. Raises BenchError, and voids the dark probes, if the illumination is lost."""
        if len(self.probes) < PILOT_PROBE_COUNT <= len(self.probes) + len(block.index):
            self._inspect_pilot(list(block.frames))
        self.probes.add_block(block)
        if self.step.model != self.trainer.model_name:
            self.step.model = self.trainer.model_name
            self.run.save()
        if self.probes.is_illumination_lost:
            assert self.run.manifest.bench
            self.run.manifest.bench.void_probes.append((self.probes.first_dark_index, self.probes.next_index))
            self.run.save()
            advice = "Check the laser and the shutter, then repeat the step to resume."
            raise BenchError(f"The light has gone out. {advice} The dark frames will be excluded.")

    def _acquire_final_references(self) -> None:
        """End a stage with one reference frame, or with as many as exhaust a nearly empty budget."""
        count = self.budget.count_available()
        self._acquire_references(count if count <= REFERENCE_COUNT else 1, "Repeating a mask", (0, 1))

    def _acquire_references(self, count: int, stage: str, progress_range: tuple[float, float]) -> None:
        """Measure the first `count` probes again to detect movement of the fiber, if the budget allows."""
        if count < 1 or not self.budget.can_measure(count):
            return
        indices = np.array(self.probes.indices[:count])
        masks = self._generate_masks(indices.tolist())
        for block in self.recorder.record_blocks(stage, "reference", indices, masks, progress_range=progress_range):
            self.probes.add_block(block)
        self.monitor.emit(Repeated(self.budget.count_used(), stability := self.probes.compute_stability()))
        if stability < MIN_USABLE_CORRELATION and self.budget.can_measure(CHECK_FRAME_COUNT):
            self._diagnose_reference_mismatch()
        self.verified_probe_count = self.probes.next_index

    def _diagnose_reference_mismatch(self) -> None:
        """Void the unverified probes and raise an error, unless a replay shows that the mismatch was transient."""
        record, corrections = self.run.manifest.bench, self.validator.corrections
        assert record
        record.void_probes.append((self.verified_probe_count, self.probes.next_index))
        self.run.save()
        correlation = self._replay_probes(self.probes.indices[:REFERENCE_COUNT], self.probes.compute_repeatability())
        if correlation < MIN_USABLE_CORRELATION:
            raise BenchFaultError(fault_messages.describe_fiber_movement(correlation))
        if self.validator.corrections != corrections:
            problem = "The lag of the frames changed during the calibration. The affected frames are excluded."
            raise BenchError(f"{problem} Check the camera's trigger, and calibrate again to resume.")
        record.void_probes.pop()
        self.run.save()

    def _check_frame_resources(self, target_count: int) -> None:
        if frame_shape := self.run.get_frame_shape():
            frame_count = min(target_count - len(self.probes), self.remaining_probe_count)
            check_frame_resources(self.run.directory, frame_count, frame_shape, self.bench.input_shape)
