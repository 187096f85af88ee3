"""The Lab calls of compressive imaging: reconstructing a sample from speckle patterns and one reading per pattern."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.config.schema import build_settings
from app.errors import LabError
from app.files.export.writers import check_destination, encode_arrays, write_export_file
from app.files.formats.frames import ArraySource, open_frames
from app.files.formats.patterns import BinnedPatterns, bin_patterns
from app.files.formats.signals import read_signal
from app.files.runs import acquisitions
from app.files.runs.imaging_results import ImageResult
from app.files.runs.index import is_run_directory
from app.files.runs.manifest import ImageStep
from app.files.runs.store import Run, generate_run_path
from app.files.target_sources.target import Target, TargetSource
from app.files.targets import load_targets
from app.procedures.events import Monitor
from app.procedures.imaging import options as imaging_options
from app.procedures.imaging.options import IMAGE_SUFFIXES, MeasurementOptions, ReconstructionOptions
from app.procedures.imaging.results import PatternRecordingResult, ReconstructionResult
from app.reporting.plots.image_grid import render_panels_png
from app.reporting.text.imaging import format_image_title, get_image_panels
from app.services.bench_factory import as_emulator, create_emulated_sample
from app.services.bench_manager import BenchService
from app.services.paths import ArrayInput, PathName, expand_path, resolve_source
from app.services.run_context import open_run_for_writing, open_step, resolve_run_config
from app.services.stored_runs import open_run
from drivers.bench.base import Bench
from drivers.types import Real

if TYPE_CHECKING:
    from app.procedures.imaging.reconstruction import LoadedPrior

BUILTIN_SAMPLE_NAMES = ("beads", "chart")


class ImagingService(BenchService):
    """Records illumination patterns, measures samples, and reconstructs them."""

    def reconstruct_from_arrays(
        self,
        patterns: ArrayInput,
        signal: ArrayInput,
        out: PathName | None = None,
        *,
        method: str | None = None,
        prior: PathName | None = None,
        solver: str | None = None,
        overwrite: bool = False,
        monitor: Monitor | None = None,
    ) -> ReconstructionResult:
        """Reconstruct a sample from illumination patterns and the total signal for each. It needs no bench.

        Args:
            patterns: The (M, H, W) intensity patterns, as an array or a path.
            signal: The (M,) detector readings, as an array or a path.
            out: A file to save the result in, as by `save_image`.
            method: "bayes" (the default), "fista", "group", "background" or "ridge".
            prior: A file from `learn_prior`, to use instead of a `method`.
            solver: "exact", "cg" (covariance-free), or "auto" (the default) for the cheaper of the two.
            overwrite: Whether to replace an existing `out`.
            monitor: Receives events, and can stop the step.

        Returns:
            The sample's (H, W) `mean` and `variance`, and the residual on held-out readings.

        Raises:
            LabError: An input cannot be read, the counts of patterns and readings differ, or an option is invalid.
        """
        options, monitor = _build_solver_options(method, prior, solver), monitor or Monitor()
        sources = [resolve_source(patterns), resolve_source(signal)]
        if out:
            check_destination(expand_path(out), IMAGE_SUFFIXES, may_exist=True, inputs=sources)
        readings = read_signal(sources[1])
        binned_patterns = read_patterns(sources[0], len(readings), monitor)
        acquisition = acquisitions.Acquisition(binned_patterns, readings, readings[:0])
        from app.procedures.imaging.reconstruction import reconstruct_image

        result = reconstruct_image(acquisition, options, _load_prior(prior), self.store.config, False, monitor)
        result.inputs = tuple(source.absolute() for source in sources if isinstance(source, Path))
        return save_image(result, out, overwrite)

    def record_patterns(
        self, run: PathName, count: int | None = None, *, monitor: Monitor | None = None
    ) -> PatternRecordingResult:
        """Record the speckle patterns of random masks, with no sample in the beam.

        Args:
            run: The run directory, which is created if necessary.
            count: The total pattern count, including the run's calibration frames. Default: 300.
            monitor: Receives events, and can stop the step.

        Returns:
            The run's pattern count, and the number of frames that this call acquired.

        Raises:
            LabError: `count` is out of range, or the run is locked.
            BenchError: A device failed.
        """
        count = build_settings(MeasurementOptions, count=count).count or imaging_options.DEFAULT_PATTERN_COUNT
        from app.procedures.imaging.pattern_sources import record_patterns

        config, monitor = resolve_run_config(self.store.config, run), monitor or Monitor()
        self.bench_manager.select_config(config)
        self.bench_manager.get_bench()  # If the bench cannot be opened, fail before the run is created.
        with open_step(self.bench_manager, run, config, monitor, config.calibration.seed) as (bench, locked_run):
            return record_patterns(bench, locked_run, config, count, monitor)

    def measure_sample(
        self,
        run: PathName,
        count: int | None = None,
        out: PathName | None = None,
        *,
        source: str | None = None,
        detector: str | None = None,
        exposure: float | None = None,
        sample: TargetSource | None = None,
        method: str | None = None,
        prior: PathName | None = None,
        solver: str | None = None,
        overwrite: bool = False,
        monitor: Monitor | None = None,
    ) -> ReconstructionResult:
        """Illuminate the sample with the run's patterns, and reconstruct it. The run stores the readings and images.

        On the emulator, missing patterns are recorded automatically.

        Args:
            run: The directory of a run with recorded patterns or a calibration.
            count: The number of patterns. Default: 300.
            out: A file to save the result in, as by `save_image`.
            source: "recorded" or "predicted" patterns. Default: recorded, if they are still valid.
            detector: "camera" (the default) sums each frame, and "meter" reads `bench.sample_meter`.
            exposure: The camera exposure, as a multiple of the exposure for speckle. Default: 1.
            sample: The emulator's sample: "beads" (the default), "chart", or an image source.
            method: As for `image`.
            prior: As for `image`.
            solver: As for `image`.
            overwrite: Whether to replace an existing `out`.
            monitor: Receives events, and can stop the step.

        Returns:
            The same result as `image`, with the `run` and the `step` that store it.

        Raises:
            LabError: The run is locked or has no patterns, or an option is invalid.
            BenchError: A device failed.
        """
        options = build_settings(MeasurementOptions, count=count, source=source, detector=detector, exposure=exposure)
        solver_options, monitor = _build_solver_options(method, prior, solver), monitor or Monitor()
        config, is_emulated = resolve_run_config(self.store.config, run), self.store.is_emulated
        if out:
            check_destination(expand_path(out), IMAGE_SUFFIXES, may_exist=overwrite)
        if sample is not None and not is_emulated:
            raise LabError("Only the emulator accepts `sample`. Omit it, and mount the sample at the fiber's end.")
        requested_sample, prior_model = _resolve_sample(sample, monitor), _load_prior(prior)
        from app.procedures.imaging.measure import acquire_readings
        from app.procedures.imaging.pattern_sources import lacks_patterns
        from app.procedures.imaging.reconstruction import reconstruct_image

        if is_emulated and lacks_patterns(expand_path(run), options):
            self.record_patterns(run, count, monitor=monitor)
        if not is_run_directory(expand_path(run)):
            raise LabError(f"{run} is not yet a run. Record patterns first, with no sample in place, or calibrate.")
        with open_run_for_writing(run, monitor) as locked_run:
            with self.bench_manager.open_shutter(config) as bench:
                emulated_sample = create_emulated_sample(config, bench, requested_sample) if is_emulated else None
                with _insert_sample(bench, emulated_sample):
                    arguments = bench, locked_run, config, options, emulated_sample, prior_model, monitor
                    step, acquisition, cause = acquire_readings(*arguments)
            result = reconstruct_image(acquisition, solver_options, prior_model, config, is_emulated, monitor, cause)
            result = _attach_step(result, locked_run, step)
            acquisitions.write_reconstruction(locked_run, step, result.pictures)
            step.result = ImageResult.model_validate(result.model_dump())
            locked_run.save()
        return save_image(result, out, overwrite)

    def reconstruct_from_run(
        self,
        run: PathName,
        out: PathName | None = None,
        *,
        step: int | None = None,
        method: str | None = None,
        prior: PathName | None = None,
        solver: str | None = None,
        overwrite: bool = False,
        monitor: Monitor | None = None,
    ) -> ReconstructionResult:
        """Reconstruct a sample from stored readings, even of a stopped step. It needs no bench, and changes no run.

        Args:
            run: The run directory.
            out: A file to save the result in, as by `save_image`.
            step: The number of a `measure_sample` step. Default: the latest.
            method: As for `image`.
            prior: As for `image`.
            solver: As for `image`.
            overwrite: Whether to replace an existing `out`.
            monitor: Receives events, and can stop the step.

        Returns:
            The same result as `image`.

        Raises:
            LabError: The run has no such readings, or an option is invalid.
        """
        options, stored_run = _build_solver_options(method, prior, solver), open_run(run).run
        if out:
            check_destination(expand_path(out), IMAGE_SUFFIXES, may_exist=True)
        image_step = acquisitions.find_image_step(stored_run, step)
        acquisition = acquisitions.read_acquisition(stored_run, image_step)
        from app.procedures.imaging.reconstruction import reconstruct_image

        config, monitor = self.store.config, monitor or Monitor()
        result = reconstruct_image(acquisition, options, _load_prior(prior), config, image_step.emulated, monitor)
        return save_image(_attach_step(result, stored_run, image_step, kept=False), out, overwrite)

    def run_demo(self, /, run: PathName | None = None, **options: Any) -> ReconstructionResult:
        """Call `measure_sample` on the emulator, and save a figure in the run.

        Args:
            run: The run directory. Default: a new one in `runs/`.
            **options: Keyword arguments of `measure_sample`.

        Returns:
            The result of `measure_sample`, whose `file` is the figure.

        Raises:
            LabError: The bench is not the emulator, or an option is invalid.
        """
        if not self.store.is_emulated:
            raise LabError("The demo runs on the emulator, but this config names a bench. Use record and measure.")
        directory = expand_path(run) if run else generate_run_path("image")
        result = self.measure_sample(directory, **options)
        return save_image(result, directory / f"image-{result.step:03}.png")


def read_stored_image(run: PathName, step: int | None = None) -> ReconstructionResult:
    """Read the reconstruction that `measure_sample` stored. It needs no bench.

    Args:
        run: The run directory.
        step: The number of a `measure_sample` step. Default: the latest.

    Returns:
        The result that the step returned.

    Raises:
        LabError: There is no such step, or it was stopped before its reconstruction.
    """
    stored_run = Run(expand_path(run))
    if not (image_step := acquisitions.find_image_step(stored_run, step)).result:
        raise LabError(f"Step {image_step.number} was stopped before its image. Reconstruct its readings again.")
    images = acquisitions.read_reconstruction(stored_run, image_step)
    return _attach_step(ReconstructionResult(**dict(image_step.result), pictures=images), stored_run, image_step)


def save_image(result: ReconstructionResult, out: PathName | None, overwrite: bool = False) -> ReconstructionResult:
    """Save a reconstruction as arrays or as a figure.

    Args:
        result: The reconstruction.
        out: An .npz, .mat or .h5 file for the arrays, or a .png file for a figure. If None, nothing is saved.
        overwrite: Whether to replace an existing `out`.

    Returns:
        The result, with `file` set to `out`.

    Raises:
        LabError: `out` has another suffix, is one of the result's input files, or exists and `overwrite` is false.
    """
    if not out:
        return result
    check_destination(path := expand_path(out), IMAGE_SUFFIXES, may_exist=True, inputs=result.inputs)
    if (file_format := path.suffix.lower()[1:]) == "png":
        content = render_panels_png(format_image_title(result), get_image_panels(result))
    else:
        scalars = {name: getattr(result, name) for name in ("held_out_residual", "converged", "emulated", "method")}
        content = encode_arrays(result.pictures.to_arrays() | scalars, file_format)
    write_export_file(path, content, overwrite)
    return result.model_copy(update={"file": path})


def read_patterns(source: ArraySource, reading_count: int, monitor: Monitor) -> BinnedPatterns:
    """Read and bin the (M, H, W) patterns of `source`. Raises LabError unless M equals `reading_count`."""
    if (frames := open_frames(source, "patterns", reading_count)).count != reading_count:
        message = f"There are {frames.count:,} patterns and {reading_count:,} readings. The counts must be equal."
        if frames.count == reading_count + 1:
            message += " A non-numeric first line of the signal is skipped as a heading."
        raise LabError(message)
    return bin_patterns(frames, partial(monitor.report_progress, "Reading the patterns"))


def _build_solver_options(method: str | None, prior: PathName | None, solver: str | None) -> ReconstructionOptions:
    options = build_settings(ReconstructionOptions, method=method or (prior and "prior"), solver=solver)
    if (options.method == "prior") != bool(prior):
        advice = "Give a prior file if and only if method is `prior`."
        raise LabError(f"method is {method!r} and prior is {prior}. {advice}")
    return options


def _resolve_sample(sample: TargetSource | None, monitor: Monitor) -> str | Target:
    """Return the name of a built-in sample, or the last image of the source `sample`."""
    if sample is None or (isinstance(sample, str) and sample in ("", *BUILTIN_SAMPLE_NAMES)):
        return sample or "beads"
    return load_targets(sample, monitor.raise_if_stopped).targets[-1]


def _load_prior(path: PathName | None) -> "LoadedPrior | None":
    from app.procedures.imaging.reconstruction import load_prior

    return load_prior(expand_path(path)) if path else None


def _attach_step(result: ReconstructionResult, run: Run, step: ImageStep, kept: bool = True) -> ReconstructionResult:
    """Return `result` with the run and step that its readings came from, and the run's corruption warnings."""
    origin = {"run": run.directory, "step": step.number, "source": step.source, "kept": kept}
    return result.model_copy(update=origin | {"warnings": [*result.warnings, *run.corruption_warnings.values()]})


@contextmanager
def _insert_sample(bench: Bench, sample: tuple[str, Real] | None) -> Iterator[None]:
    """Put `sample`, a name and an (H, W) transmission, in front of the emulated camera for the block, unless None."""
    if not sample:
        yield
        return
    camera = as_emulator(bench).camera
    camera.sample = sample[1]
    try:
        yield
    finally:
        camera.sample = None
