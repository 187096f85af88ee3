"""The Lab calls that compute masks for target images, and project them through the fiber."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from app.config.model_registry import MODELS
from app.config.schema import Config, override_settings
from app.errors import LabError
from app.files.layout import Layout
from app.files.runs.manifest import ControlResult, HoldResult, SolveResult
from app.files.runs.store import Run, generate_run_path
from app.files.target_sources.target import TargetSet, TargetSource
from app.files.targets import load_targets
from app.procedures.events import Monitor
from app.procedures.results import DemoResult, FocusResult, PlayResult, PreviewResult
from app.reporting.plots.projection_figure import save_projection_figure
from app.services import run_context
from app.services.bench_manager import BenchService
from app.services.calibration import CalibrationService
from app.services.paths import PathName, expand_path
from app.services.stored_runs import choose_demo_path, open_run


@dataclass(frozen=True)
class ProjectionService(BenchService):
    """Uses the calibration of a run to form images at the fiber's distal end."""

    calibration: CalibrationService

    def preview_targets(
        self,
        run: PathName,
        targets: TargetSource | Sequence[TargetSource],
        *,
        placement: str | None = None,
        layout: Layout | None = None,
        light_weight: float | None = None,
        monitor: Monitor | None = None,
    ) -> PreviewResult:
        """Predict the result of `control` from the Model. It needs no bench, and stores nothing.

        Args:
            run: The directory of a calibrated run.
            targets: As for `control`.
            placement: As for `control`.
            layout: As for `control`.
            light_weight: As for `control`.
            monitor: Receives events, and can stop the step.

        Returns:
            The predicted correlation of each target, and the (H, W) `target` and `predicted` images of the first.

        Raises:
            LabError: The run has no calibration, a target cannot be read, or an option is invalid.
        """
        config = _override_section(self.store.config, "control", placement=placement, light_weight=light_weight)
        stored_run, monitor = run_context.open_fiber_run(run), monitor or Monitor()
        target_set = _load_targets(targets, layout, monitor)
        from app.procedures.projection.preview import predict_preview

        return predict_preview(stored_run, config, target_set, monitor)

    def solve_masks(
        self,
        run: PathName,
        targets: TargetSource | Sequence[TargetSource],
        *,
        placement: str | None = None,
        layout: Layout | None = None,
        light_weight: float | None = None,
        monitor: Monitor | None = None,
    ) -> SolveResult:
        """Compute a mask for each target, and store the masks in the run for `export`. It needs no bench.

        Args:
            run: The directory of a calibrated run.
            targets: As for `control`.
            placement: As for `control`.
            layout: As for `control`.
            light_weight: As for `control`.
            monitor: Receives events, and can stop the step.

        Returns:
            The mean predicted correlation. Nothing is measured.

        Raises:
            LabError: The run is locked or has no calibration, a target cannot be read, or an option is invalid.
        """
        config = _override_section(self.store.config, "control", placement=placement, light_weight=light_weight)
        run_context.open_fiber_run(run)  # Reject an invalid run before the slow loading of targets and torch.
        target_set = _load_targets(targets, layout, monitor := monitor or Monitor())
        from app.procedures.projection.solve import solve_masks

        with run_context.open_run_for_writing(run, monitor) as locked_run:
            return solve_masks(locked_run, config, target_set, monitor)

    def project_targets(
        self,
        run: PathName,
        targets: TargetSource | Sequence[TargetSource],
        *,
        model: str | None = None,
        rounds: int | None = None,
        placement: str | None = None,
        layout: Layout | None = None,
        goal: float | None = None,
        light_weight: float | None = None,
        resume: bool = True,
        monitor: Monitor | None = None,
    ) -> ControlResult:
        """Compute a mask for each target, measure the resulting frames, and refine the masks in rounds.

        An option that is None takes its value from the config's `control` section.

        Args:
            run: The directory of a calibrated run.
            targets: One source or a sequence of them. A source is an (H, W) or (T, H, W) intensity array, a file, a
                directory, or a generator such as "digits:20", "text:A" or "spots:3".
            model: A Model to use instead of the run's. It is first fitted to the run's frames, as by `refit`.
            rounds: The maximum number of rounds.
            placement: "core" fits each target inside the fiber core, and "frame" maps it to the camera pixel for pixel.
            layout: The scale, rotation, offset, inversion and region of the targets.
            goal: The measured correlation at which to stop, up to 1.
            light_weight: The weight of on-target intensity against correlation, from 0 to 1.
            resume: Whether to resume an interrupted call with the same arguments, if the fiber is unchanged.
            monitor: Receives events, and can stop the step.

        Returns:
            The best round's measured and predicted Pearson correlation, averaged over the targets, and the scores of
            all `rounds`. The masks and frames are stored in the run.

        Raises:
            MovedError: The fiber has moved too far from the Model. Call `recover`.
            LabError: The run is locked or has no calibration, a target cannot be read, or an option is invalid.
            BenchError: A device failed.
        """
        options = {"rounds": rounds, "placement": placement, "goal": goal, "light_weight": light_weight}
        config = _override_section(run_context.resolve_run_config(self.store.config, run), "control", **options)
        calibration, monitor = open_run(run).calibration, monitor or Monitor()
        target_set = _load_targets(targets, layout, monitor)
        if model and calibration and (name := run_context.select_model(config, run, model)) != calibration.model:
            refit = self.calibration.refit_model(run, model=name, monitor=monitor)
            if not refit.kept:
                message = f"The {MODELS[name].name} did not converge on this run's frames, so the run keeps its Model."
                raise LabError(" ".join([message, *refit.causes]))
        from app.procedures.projection.control import project_targets

        run_context.link_imported_run(self.bench_manager, run, config, monitor)
        with run_context.open_step(self.bench_manager, run, config, monitor) as (bench, locked_run):
            return project_targets(bench, locked_run, config, target_set, resume, monitor)

    def stabilize_image(
        self,
        run: PathName,
        target: TargetSource,
        *,
        index: int | None = None,
        cycles: int | None = None,
        duration_s: float | None = None,
        frames: int | None = None,
        alarm: float | None = None,
        rate_hz: float | None = None,
        recover: bool | None = None,
        placement: str | None = None,
        layout: Layout | None = None,
        light_weight: float | None = None,
        monitor: Monitor | None = None,
    ) -> HoldResult:
        """Stabilise one image on the camera while the fiber moves.

        The step ends at the first limit that is reached, or when `monitor` stops it, and returns a result either way.
        An option that is None takes its value from the config's `hold` or `control` section.

        Args:
            run: The directory of a calibrated run.
            target: One source, as for `control`.
            index: The index of the target, if the source contains several.
            cycles: The maximum number of frames of the image.
            duration_s: The maximum duration, in seconds.
            frames: The maximum total frame count, including recovery frames.
            alarm: The correlation below which the alarm is raised. Default: 0.04 below that of the first frame.
            rate_hz: The maximum number of cycles per second.
            recover: Whether to recover automatically. If false, the mask is never changed.
            placement: As for `control`.
            layout: As for `control`.
            light_weight: As for `control`.
            monitor: Receives events, and can stop the step.

        Returns:
            The measured correlation over the cycles, and the recoveries that were needed.

        Raises:
            LabError: The run is locked or has no calibration, the target cannot be read, or an option is invalid.
            BenchError: A device failed.
        """
        config = _override_section(self.store.config, "hold", alarm=alarm, rate_hz=rate_hz, recover=recover)
        config = _override_section(config, "control", placement=placement, light_weight=light_weight)
        config, monitor = run_context.resolve_run_config(config, run), monitor or Monitor()
        target_set = _select_target(_load_targets(target, layout, monitor), index)
        from app.procedures.stabilization.hold import HoldLimits, stabilize_image

        limits = HoldLimits(cycles, duration_s, frames)
        run_context.link_imported_run(self.bench_manager, run, config, monitor)
        with run_context.open_step(self.bench_manager, run, config, monitor) as (bench, locked_run):
            return stabilize_image(bench, locked_run, config, target_set, limits, monitor)

    def focus_light(self, run: PathName, row: float, column: float, *, monitor: Monitor | None = None) -> FocusResult:
        """Focus on one camera pixel, and measure the enhancement. The mask stays on the SLM, and no frame is stored.

        Args:
            run: The directory of a calibrated run.
            row: The pixel's row, from 0. It is rounded to the nearest pixel.
            column: The pixel's column, likewise.
            monitor: Receives events, and can stop the step.

        Returns:
            The measured and theoretical enhancement, the (h, w) `mask`, and the (H, W) `frame`.

        Raises:
            MovedError: The fiber has moved too far from the Model. Call `recover`.
            LabError: The pixel is outside the core, or the run has no transmission matrix.
            BenchError: A device failed.
        """
        config, monitor = run_context.resolve_run_config(self.store.config, run), monitor or Monitor()
        run_context.link_imported_run(self.bench_manager, run, config, monitor)
        stored_run = Run(expand_path(run))
        from app.procedures.projection.focus import focus_on_pixel

        with self.bench_manager.open_shutter(config) as bench:
            return focus_on_pixel(bench, stored_run, config, row, column, monitor)

    def play_masks(
        self,
        run: PathName,
        *,
        step: int | None = None,
        round: int | None = None,
        targets: Sequence[int] | None = None,
        rate_hz: float = 2,
        repeats: int | None = 1,
        monitor: Monitor | None = None,
    ) -> PlayResult:
        """Display stored masks in sequence, and measure each one.

        Args:
            run: The run directory.
            step: The number of a control or solve step. Default: the latest.
            round: The number of a round of that step. Default: the best.
            targets: The indices of the targets, in display order. Default: all.
            rate_hz: The maximum number of masks per second.
            repeats: The number of passes through the sequence, or None to continue until stopped.
            monitor: Receives events, and can stop the step.

        Returns:
            The number of masks displayed, the achieved rate in Hz, and the mean measured correlation.

        Raises:
            LabError: The run has no such masks, or an option is invalid.
            BenchError: A device failed.
        """
        open_run(run).get_mask_step(step)  # Reject a run without masks before the bench is opened.
        config, monitor = run_context.resolve_run_config(self.store.config, run), monitor or Monitor()
        run_context.link_imported_run(self.bench_manager, run, config, monitor)
        from app.procedures.projection.playback import play_stored_masks

        with self.bench_manager.open_shutter(config) as bench:
            return play_stored_masks(bench, open_run(run), config, step, round, targets, rate_hz, repeats, monitor)

    def run_demo(
        self,
        run: PathName | None = None,
        *,
        model: str | None = None,
        inputs: str | None = None,
        monitor: Monitor | None = None,
    ) -> DemoResult:
        """Calibrate the emulator, project the built-in digits, and save a figure of the best round in the run.

        Args:
            run: The run directory. Default: a new one in `runs/`.
            model: As for `calibrate`.
            inputs: As for `calibrate`.
            monitor: Receives events, and can stop the demo.

        Returns:
            The results of `calibrate` and `control`, and the paths of the run and the figure.

        Raises:
            LabError: The bench is not the emulator, or the calibration acquired no usable frames.
        """
        if not self.store.is_emulated:
            raise LabError("The demo runs on the emulator, but this config names a bench. Use calibrate and control.")
        directory = expand_path(run) if run else generate_run_path("demo")
        calibration = self.calibration.calibrate_fiber(directory, model=model, inputs=inputs, monitor=monitor)
        if not calibration.probes:
            raise LabError(" ".join(calibration.causes))
        # An Actor that is a trained network needs many example targets.
        digits = "digits:1000" if MODELS[calibration.model].has_own_actor else "digits"
        control = self.project_targets(directory, digits, placement="core", monitor=monitor)
        title = f"Emulated fiber, learned from {calibration.frames} frames: mean r = {control.measured_correlation:.3f}"
        save_projection_figure(figure_path := choose_demo_path(directory), title, open_run(directory))
        results: dict[str, Any] = {"calibration": calibration, "control": control}
        return DemoResult(run=directory, picture=figure_path, emulated=True, converged=control.converged, **results)


def _override_section(config: Config, section: str, **values: Any) -> Config:
    """Return `config` with each of `values` that is not None validated and set in `section`."""
    return config.model_copy(update={section: override_settings(getattr(config, section), **values)})


def _load_targets(sources: TargetSource | Sequence[TargetSource], layout: Layout | None, monitor: Monitor) -> TargetSet:
    target_set = load_targets(sources, monitor.raise_if_stopped)
    if not layout:
        return target_set
    return replace(target_set, targets=[replace(target, layout=layout) for target in target_set.targets])


def _select_target(target_set: TargetSet, index: int | None) -> TargetSet:
    """Return a set of only the target at `index`, which may be None if there is exactly one."""
    count = len(target_set.targets)
    if not 0 <= (index or 0) < count or (index is None and count > 1):
        advice = f"Choose an index from 0 to {count - 1}."
        raise LabError(f"hold needs one target of {count:,}, but index is {index}. {advice}")
    return replace(target_set, targets=[target_set.targets[index or 0]])
