"""Fit a Model to a run's stored frames. No bench is opened."""

from app.config.schema import Config, ModelName
from app.errors import LabError
from app.files.runs.manifest import CalibrationResult, CalibrationStep
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.acquisition import fault_messages, probe_dataset
from app.procedures.calibration.trainer import MIN_PROBE_COUNT, CalibrationTrainer, EndReason
from app.procedures.events import Monitor
from models.fiber.preprocessing.speckle_statistics import NoSpeckleError


@checkpoints.wrap_out_of_memory_errors()
def refit_model(run: Run, config: Config, model_name: ModelName, monitor: Monitor) -> CalibrationResult:
    """Fit the Model `model_name` from a cold start, and store it as a new calibration step.

    Raises LabError, and leaves the run unchanged, if the frames cannot be fitted at all.
    """
    if run.manifest.imported and run.manifest.imported.source == "matrix":
        raise LabError(f"{run.directory} holds an imported matrix, and so has no frames to fit.")
    trainer, end_reason = fit_stored_frames(run, config, model_name, monitor)
    if end_reason == "cap" and (latest := run.find_latest_calibration()) and latest[1].model == model_name:
        end_reason = "plateau" if latest[1].ended == "plateau" else end_reason
    step = run.begin_step(CalibrationStep, config, has_bench=False, model=run.get_model_name())
    result = trainer.finish_step(step, end_reason)
    if run.get_fiber_state():
        # Stored deformations are in the basis of an earlier Model. Loading them now reports any that are corrupt.
        checkpoints.load_calibrated_model(run, config, allow_missing_deformations=True)
    return result.model_copy(update={"warnings": trainer.list_warnings()})


def fit_stored_frames(
    run: Run, config: Config, model_name: ModelName, monitor: Monitor
) -> tuple[CalibrationTrainer, EndReason]:
    """Return a trainer that has fitted and scored the run's probes, and "goal" or "cap" according to its score."""
    trainer = CalibrationTrainer(run, config, model_name, monitor)
    try:
        if run.manifest.bench:
            checkpoints.validate_modulation(model_name, run.manifest.bench.renderer.modulation)
            checkpoints.load_probes(run, trainer.probes, monitor)
        if len(trainer.probes) < MIN_PROBE_COUNT:
            raise LabError(f"{run.directory} holds too few usable frames to fit. Calibrate on the bench first.")
        if trainer.probes.compute_repeatability() < probe_dataset.MIN_REPEATABILITY:
            raise LabError(fault_messages.NOT_REPEATABLE)
        trainer.estimate_probe_counts()
        trainer.check_memory(len(trainer.probes))
        trainer.fit_model()
    except NoSpeckleError:
        message = fault_messages.NO_RECORDED_SPECKLE if run.manifest.imported else fault_messages.NO_SPECKLE
        raise LabError(message) from None
    trainer.score_held_out(run.count_calibration_frames())
    return trainer, "goal" if trainer.has_reached_goal else "cap"
