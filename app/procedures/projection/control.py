"""Project targets: run rounds of Algorithm 1 on a calibrated run, and keep the best round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from app.config.model_registry import MODELS
from app.config.schema import Config, ControlSettings, resolve_training_defaults
from app.files.runs.manifest import INTERRUPTION_PREFIX, ControlResult, ControlStep, RoundResult, Validation
from app.files.runs.store import Run
from app.files.runs.validity import find_mask_staleness
from app.files.target_sources.target import TargetSet
from app.procedures import checkpoints
from app.procedures.acquisition import bench_state, fault_messages, linearity
from app.procedures.acquisition.frame_budget import FrameBudget
from app.procedures.acquisition.probe_dataset import ProbeDataset
from app.procedures.acquisition.recorder import FrameRecorder
from app.procedures.events import Monitor, RoundFinished
from app.procedures.projection import mask_files, resumption
from app.procedures.projection.bench_system import SELECTION_SCORE, BenchSystem, check_round_disk_space
from app.procedures.projection.target_mapping import map_to_core, place_on_camera, select_held_out
from app.procedures.tracking.recover import ModelRecovery
from app.procedures.validation.bench_validator import BenchValidator
from app.procedures.validation.fiber import MAX_CORRELATION_DROP, check_usable, create_validation, record_validation
from drivers.bench.base import Bench
from models.core.control_loop import ControlLoop, LoopRound, SampleBatch
from models.fiber.mask_optimization.unrolled import UnrolledActor


@dataclass(frozen=True)
class ControlOptions:
    """When the rounds of a control step stop or warn. The thresholds are empirical, on the emulator."""

    min_correlation_gain: float = 0.002  # that justifies another round
    max_stalled_rounds: int = 4  # consecutive rounds in which a trained Actor may gain less than that
    max_prediction_gap: float = 0.05  # of predicted over measured correlation, above which the Model is inaccurate
    latent_sample_count: int = 60  # stored per round, for the latent view


OPTIONS = ControlOptions()


@checkpoints.wrap_out_of_memory_errors()
def project_targets(
    bench: Bench, run: Run, config: Config, targets: TargetSet, resume: bool, monitor: Monitor
) -> ControlResult:
    """Project `targets` in a new control step of `run`, and return the result of the best round with its masks.

    With `resume`, reuse the masks and frames of an interrupted step that had the same targets and settings. Raises
    MovedError if the Model no longer describes the fiber.
    """
    control = _Control(bench, run, config, targets, resume, monitor)
    validate_fiber = _prepare_fiber_validation(control.recorder, config, control.loaded)
    validation, corrections = validate_fiber()
    control.warnings += corrections + check_usable(run, control.loaded.calibration, validation)
    result = control.run_rounds(validation)
    if result.rounds[-1].measured_correlation < result.measured_correlation - MAX_CORRELATION_DROP:
        validate_fiber()
    return control.finish_step(result)


class _Control:
    """The state of one control step."""

    def __init__(
        self, bench: Bench, run: Run, config: Config, targets: TargetSet, resume: bool, monitor: Monitor
    ) -> None:
        """Load the Model, place the targets and check the resources, and only then begin the step."""
        self._bench, self._run, self._config, self._monitor = bench, run, config, monitor
        self.loaded = checkpoints.load_calibrated_model(run, config, allow_missing_deformations=True)
        self._calibration, self._model, self._tracker = self.loaded
        bench_state.restore_bench(bench, run)
        self._renderer = renderer = place_on_camera(targets.targets, self._model, config.control.placement)
        digest = resumption.compute_digest(renderer.targets, config, monitor)
        interrupted_steps = resumption.find_interrupted_steps(run, digest)
        self._resumable_steps = interrupted_steps if resume else []
        mask_files.check_target_memory(self._model, len(renderer))
        if not self._resumable_steps:
            check_round_disk_space(run, self._model, len(renderer))
        self._core_targets, placement_warnings = map_to_core(renderer, self._model, monitor)
        self.warnings = targets.skipped + placement_warnings + self._list_setup_warnings()

        if not resume:
            for step in interrupted_steps:
                step.unfinished = None
        self._step = run.begin_step(ControlStep, config, unfinished=digest)
        self._is_held_out = select_held_out(len(renderer))
        mask_files.save_targets(run, self._step, renderer, self._is_held_out, self._model, monitor)
        self.recorder = FrameRecorder(bench, run, self._step, monitor, renderer)
        self._rounds, self._selection_scores = list[RoundResult](), list[float]()

    def run_rounds(self, validation: Validation) -> ControlResult:
        """Run the rounds. After each, store a result that is marked as interrupted until `finish_step`."""
        system = BenchSystem(self.recorder, self._model, self._renderer)
        if self._resumable_steps:
            self._resume_steps(system)
        run, config, model = self._run, self._config, self._model
        actor = model.create_actor(run.manifest.seed) or checkpoints.create_unrolled_actor(run, config)
        training = resolve_training_defaults(config, self._calibration.model)
        loop = ControlLoop[Any, SampleBatch](
            system,
            model,
            resumption.ResumableActor(actor, run, self._step),
            system.score_images,
            training.model_steps,
            training.actor_steps,
            self._monitor.create_progress_callback("Refitting the Model", "model"),
            self._monitor.create_progress_callback("Finding the masks", "actor"),
            learner=self._tracker,
        )
        is_unrolled = isinstance(actor, UnrolledActor)
        for loop_round in loop.run_rounds(
            self._core_targets, ~self._is_held_out, training.rounds, lambda _: self._should_stop(is_unrolled)
        ):
            best_round = self._record_round(loop_round)
            result = self._step.result = self._create_result(best_round, validation, system.resumed_frame_count)
            result.warnings.append(f"{INTERRUPTION_PREFIX} after round {loop_round.number}.")
            run.save()
            self._monitor.emit(RoundFinished(self._rounds[-1]))
        return result

    def finish_step(self, result: ControlResult) -> ControlResult:
        """Mark the step as complete, and return `result` with the best round's masks attached."""
        result.warnings.pop()  # the interruption notice
        if staleness := find_mask_staleness(self._run, self._step):
            result.converged = False
            result.warnings.append(staleness)
        self._step.unfinished = None
        self._run.save()
        result.attach_masks(self._bench.panel.convert_to_arrays(self._best_masks))
        return result

    def _list_setup_warnings(self) -> list[str]:
        calibration, record, warnings = self._calibration, self._run.manifest.bench, []
        if not calibration.converged:
            summary = "The calibration did not converge, so its predictions are unreliable."
            warnings.append(" ".join([summary, *calibration.causes]))
        if record and bench_state.has_outdated_curve(self._bench, record):
            warnings.append(f"{fault_messages.OUTDATED_CURVE} A new run would be more accurate.")
        has_custom_weight = self._config.control.light_weight != ControlSettings().light_weight
        if MODELS[calibration.model].has_own_actor and has_custom_weight:
            warnings.append(f"The light weight has no effect with the {calibration.model} Model.")
        return warnings

    def _resume_steps(self, system: BenchSystem) -> None:
        """Make `system` reuse the frames of the interrupted steps, or warn if those frames no longer repeat."""
        steps = self._resumable_steps
        headers = [header for step in steps for header in self._run.list_target_headers(step)]
        if system.resume_blocks(headers, self._calibration.effective_repeatability):
            self._step.resumes = [step.number for step in steps]
            self._run.save()
        else:
            self.warnings.append(f"Step {steps[-1].number} was not resumed, as its masks now give different images.")

    def _should_stop(self, is_unrolled: bool) -> bool:
        """Return whether the latest round reached the goal or, with no goal, whether the rounds stopped improving."""
        scores, latest, window = self._selection_scores, self._rounds[-1], OPTIONS.max_stalled_rounds
        if (goal := self._config.control.goal) is not None:
            return latest.measured_correlation >= goal
        if not is_unrolled:  # a trained Actor keeps improving after its images match the Model's prediction
            return max(scores[-window:]) - max(scores[:-window], default=-1) < OPTIONS.min_correlation_gain
        gain = scores[-1] - max(scores[:-1], default=-1)
        return min(gain, latest.predicted_correlation - scores[-1]) < OPTIONS.min_correlation_gain

    def _record_round(self, loop_round: LoopRound) -> RoundResult:
        """Store the masks, scores, latent samples and predictions of `loop_round`. Return the best round so far."""
        run, step, model, number = self._run, self._step, self._model, loop_round.number
        self._selection_scores.append(float(loop_round.scores.pop(SELECTION_SCORE).mean()))
        self._rounds.append(latest := self._summarize_round(loop_round))
        masks = self._bench.panel.clip_to_displayable(loop_round.inputs.cpu().numpy())
        scores = {name: values.numpy() for name, values in loop_round.scores.items()}
        run.write_arrays(step, f"round-{number:03}", {"masks": masks, **scores})
        samples = model.get_latest_samples(min(len(masks), OPTIONS.latent_sample_count))
        latent = (self._tracker or model).sample_latent(samples)
        run.write_arrays(step, f"latent-{number:03}", {"latent": latent.cpu().numpy()})
        mask_files.save_predictions(run, step, number, loop_round.inputs, model)

        goal, best_index = self._config.control.goal, self._selection_scores.index(max(self._selection_scores))
        best_round = latest if goal is not None and latest.measured_correlation >= goal else self._rounds[best_index]
        if best_round is latest:
            self._best_masks = masks
        return best_round

    def _summarize_round(self, loop_round: LoopRound) -> RoundResult:
        scores, is_held_out = loop_round.scores, self._is_held_out
        measured = scores["measured_correlation"]
        return RoundResult(
            round=loop_round.number,
            measured_correlation=float(measured.mean()),
            predicted_correlation=float(scores["predicted_correlation"].mean()),
            held_out_correlation=float(measured[is_held_out].mean()) if is_held_out.any() else None,
            light_share=float(scores["light_share"].mean()),
            saturated_targets=int(scores["saturated_pixels"].count_nonzero()),
        )

    def _create_result(self, best_round: RoundResult, validation: Validation, resumed_count: int) -> ControlResult:
        steady_score = self._selection_scores[best_round.round - 1]
        jitter_loss = max(steady_score - best_round.measured_correlation, 0) if self._model.has_jitter else 0
        shortfalls = _list_shortfalls(best_round, self._config.control.goal, jitter_loss)
        warnings = [*self.warnings, *self._run.corruption_warnings.values(), *shortfalls]
        if jitter_loss > OPTIONS.min_correlation_gain:
            warnings.append(f"The image jitters on the camera. With each frame shifted back, r is {steady_score:.3f}.")
        warnings += linearity.list_bench_warnings(self._bench)
        if count := best_round.saturated_targets:
            warnings.append(f"{count} of the images saturate the camera, which distorts their measured scores.")
            if not self._bench.can_set_exposure:
                warnings[-1] += " Give the function an `exposure` keyword, or dim the laser."
        return ControlResult(
            **best_round.model_dump(),
            emulated=self._bench.is_emulated,
            model=self._calibration.model,
            converged=self._calibration.converged and not shortfalls,
            targets=len(self._renderer),
            frames=self.recorder.source.frame_count,
            rounds=self._rounds,
            warnings=warnings,
            likeness=validation.likeness,
            resumed_frames=resumed_count,
        )


def _prepare_fiber_validation(
    recorder: FrameRecorder, config: Config, loaded: checkpoints.LoadedModel
) -> Callable[[], tuple[Validation, list[str]]]:
    """Return a function that validates the fiber, and returns the outcome with the bench faults that it corrected."""
    (calibration, model, tracker), run, budget = loaded, recorder.run, FrameBudget(recorder.bench)
    if tracker:
        recovery = ModelRecovery(recorder, config, calibration, tracker, budget)

        def score_new_masks() -> tuple[Validation, list[str]]:
            tracker.discard_correction()  # the corrections of earlier rounds apply only to their own masks
            test = recovery.validate_model(check_timing=True)
            if not test.is_model_valid:
                tracker.set_latent(tracker.z, 1 - test.score_after)  # a larger error makes the rounds correct more
            recovery.log.write_block()
            return recovery.validation, recovery.validator.corrections

        return score_new_masks
    probes = checkpoints.load_probes(run, ProbeDataset(model), recorder.monitor)
    model.set_probes(probes.get_batch()[: calibration.probes], is_fitted=True)
    validator = BenchValidator(recorder, budget)

    def replay_probes() -> tuple[Validation, list[str]]:
        validity = validator.replay_probes(probes.indices[: calibration.probes], calibration.effective_repeatability)
        return record_validation(run, create_validation(run, "control", validity)), validator.corrections

    return replay_probes


def _list_shortfalls(best_round: RoundResult, goal: float | None, jitter_loss: float) -> list[str]:
    """Return a warning if `best_round` missed `goal` or, with no goal, fell well below its prediction."""
    measured, predicted = best_round.measured_correlation, best_round.predicted_correlation
    if goal is not None and measured < goal:
        return [f"The goal of {goal:g} was not reached: the best round measured {measured:.4f}."]
    if goal is None and measured + jitter_loss < predicted - OPTIONS.max_prediction_gap:
        advice = "More rounds or a longer calibration may help."
        return [f"The camera measured {measured:.3f} where the Model predicted {predicted:.3f}. {advice}"]
    return []
