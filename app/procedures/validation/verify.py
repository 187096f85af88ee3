"""Verify with a few frames that a run's calibration is still valid."""

from app.config.schema import Config
from app.errors import LabError
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.acquisition.bench_state import restore_bench
from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.events import Monitor
from app.procedures.results import VerificationResult
from app.procedures.validation.fiber import measure_validation, store_validation
from drivers.bench.base import Bench


@checkpoints.wrap_out_of_memory_errors()
def verify_calibration(bench: Bench, run: Run, config: Config, monitor: Monitor) -> VerificationResult:
    """Validate the fiber, and record the outcome in `run`. Raises LabError if its calibration did not converge."""
    calibration, model, _ = loaded = checkpoints.load_calibrated_model(run, config)
    if not calibration.converged:
        raise LabError(f"The calibration in {run.directory} did not converge, so there is nothing to verify.")
    acquirer = StackAcquirer(bench, monitor, tuple(model.binning.bad_pixels.shape), restore_bench(bench, run).gain)
    validation, _ = measure_validation(bench, run, "verify", loaded, acquirer, monitor)
    warnings = store_validation(run, validation)
    return VerificationResult(
        emulated=bench.is_emulated,
        model=calibration.model,
        fiber=validation.status,
        likeness=validation.likeness,
        frames=acquirer.frame_count,
        warnings=[*run.corruption_warnings.values(), *warnings],
    )
