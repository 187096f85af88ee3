"""The Lab calls that fit a Model of the fiber, verify it, and update it after the fiber has moved."""

from app.files.runs.manifest import CalibrationResult, RecoveryResult
from app.files.runs.store import Run
from app.procedures.events import Monitor
from app.procedures.results import CostEstimateResult, VerificationResult
from app.services import run_context
from app.services.bench_factory import DEFAULT_FRAME_SHAPE, get_modulation, get_nominal_properties
from app.services.bench_manager import BenchService
from app.services.bench_setup import validate_frame_count
from app.services.paths import PathName, expand_path


class CalibrationService(BenchService):
    """Creates and maintains the calibration of a run."""

    def estimate_cost(
        self, run: PathName, frames: int | None = None, *, model: str | None = None, inputs: str | None = None
    ) -> CostEstimateResult:
        """Estimate the cost of `calibrate` with the same arguments, without opening the bench.

        The estimate uses this Lab's latest `check` if there is one, and otherwise nominal values from the config.

        Args:
            run: The run directory, which need not exist.
            frames: As for `calibrate`.
            model: As for `calibrate`.
            inputs: As for `calibrate`.

        Returns:
            The frame count, the exposure and fit times in seconds, and the memory and disk space in bytes.

        Raises:
            LabError: An argument is invalid.
        """
        self.store.require_loaded()
        validate_frame_count("frames", frames)
        from app.procedures.calibration.cost_estimate import BenchProfile, estimate_calibration_cost

        config, mode_count, channel_count = self.store.config, None, 1
        input_shape, nominal_frame_shape, frame_s = get_nominal_properties(config)
        frame_shape = self.bench_manager.frame_shape or nominal_frame_shape or DEFAULT_FRAME_SHAPE
        if (check := self.bench_manager.latest_check) and (frame := check.evidence.frame) is not None:
            frame_shape = frame.shape[0], frame.shape[1]
            frame_s, mode_count, channel_count = check.evidence.wall_frame_s, check.modes, check.channels or 1
        is_amplitude = get_modulation(run_context.apply_run_modulation(config, run, inputs)) == "amplitude"
        profile = BenchProfile(input_shape, is_amplitude, frame_shape, frame_s, mode_count, channel_count)
        model_name = run_context.select_model(config, run, model)
        return estimate_calibration_cost(expand_path(run), config, model_name, frames, profile)

    def calibrate_fiber(
        self,
        run: PathName,
        frames: int | None = None,
        *,
        model: str | None = None,
        inputs: str | None = None,
        monitor: Monitor | None = None,
    ) -> CalibrationResult:
        """Measure the speckle of random masks, and fit a Model of the fiber, such as its transmission matrix.

        Args:
            run: The run directory. A new run is created, and an existing one is resumed or extended.
            frames: The run's total frame count. Default: add frames until the held-out correlation stops improving.
            model: "field", "ggs" or "dense". Default: the config's Model, else the run's, else "field".
            inputs: The modulation, "phase" or "amplitude". Default: the run's, else the config's.
            monitor: Receives events, and can stop the step.

        Returns:
            The held-out speckle correlation and the frame count. If `converged` is false, `causes` lists why.

        Raises:
            LabError: An argument is invalid, or the run is locked, imported, or from a different bench or fiber.
            BenchError: A device failed.
        """
        model_name = run_context.select_model(self.store.config, run, model)
        config, monitor = run_context.resolve_run_config(self.store.config, run, inputs), monitor or Monitor()
        from app.procedures.calibration import calibrate, preconditions

        input_shape, frame_shape, _ = get_nominal_properties(config)
        if started_run := run_context.find_started_run(run):
            preconditions.reject_imported_run(started_run)
        elif frame_shape:
            preconditions.check_frame_resources(expand_path(run), frames or 0, frame_shape, input_shape)
        self.bench_manager.select_config(config)
        preconditions.validate_calibration_request(self.bench_manager.get_bench(), config, model_name, frames)
        seed = config.calibration.seed
        with run_context.open_step(self.bench_manager, run, config, monitor, seed) as (bench, locked_run):
            return calibrate.calibrate_model(bench, locked_run, config, model_name, frames, monitor)

    def refit_model(
        self, run: PathName, *, model: str | None = None, monitor: Monitor | None = None
    ) -> CalibrationResult:
        """Fit a new Model to the frames that a run has stored. It needs no bench.

        Args:
            run: The run directory.
            model: As for `calibrate`.
            monitor: Receives events, and can stop the step.

        Returns:
            The same result as `calibrate`. If `kept` is false, the run continues to use its earlier Model.

        Raises:
            LabError: The run is locked, or has no usable frames.
        """
        model_name, monitor = run_context.select_model(self.store.config, run, model), monitor or Monitor()
        with run_context.open_run_for_writing(run, monitor) as locked_run:
            from app.procedures.calibration.refit import refit_model

            return refit_model(locked_run, self.store.config, model_name, monitor)

    def verify_calibration(self, run: PathName, *, monitor: Monitor | None = None) -> VerificationResult:
        """Test with a few frames whether a run's calibration is still valid, and record the outcome in the run.

        Args:
            run: The run directory.
            monitor: Receives events, and can stop the step.

        Returns:
            The status `fiber` ("unchanged", "known" or "moved"), and `likeness`, the Model's speckle correlation
            relative to its value at calibration, from 0 to 1.

        Raises:
            LabError: The run is locked, or has no calibration.
            BenchError: A device failed.
        """
        config, monitor = run_context.resolve_run_config(self.store.config, run), monitor or Monitor()
        run_context.link_imported_run(self.bench_manager, run, config, monitor)
        stored_run = Run(expand_path(run))
        from app.procedures.validation.verify import verify_calibration

        with self.bench_manager.open_shutter(config) as bench:
            return verify_calibration(bench, stored_run, config, monitor)

    def recover_model(
        self, run: PathName, frames: int | None = None, *, monitor: Monitor | None = None
    ) -> RecoveryResult:
        """Update a run's Model after the fiber has moved.

        Args:
            run: The run directory.
            frames: The maximum frame count. Default: the minimum that restores the image quality.
            monitor: Receives events, and can stop the step.

        Returns:
            The `outcome`, the frame count, and whether the fiber needs a new calibration.

        Raises:
            LabError: The run is locked or has no calibration, or `frames` is too small.
            BenchError: A device failed.
        """
        config, monitor = run_context.resolve_run_config(self.store.config, run), monitor or Monitor()
        run_context.link_imported_run(self.bench_manager, run, config, monitor, allows_moved=True)
        with run_context.open_run_for_writing(run, monitor) as locked_run:
            from app.procedures.calibration.link import unlink_if_unmatched
            from app.procedures.tracking.recover import recover_run

            with self.bench_manager.open_shutter(config) as bench:
                result = recover_run(bench, locked_run, config, frames, monitor)
            if result.outcome == "failed" or result.needs_calibration:
                unlink_if_unmatched(locked_run)
            return result
