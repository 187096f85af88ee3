"""The Lab calls that train priors, denoisers and dictionaries on a lab's own acquisitions."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from app.config.schema import build_settings
from app.errors import LabError
from app.files.export.checkpoint import NetworkSettings, save_checkpoint
from app.files.export.writers import check_destination, encode_arrays, write_export_file
from app.files.formats.frames import open_frames
from app.files.formats.patterns import BinnedPatterns
from app.files.formats.signals import read_signals
from app.files.runs import acquisitions
from app.files.runs.imaging_results import PairsResult
from app.files.target_sources.target import TargetSource
from app.files.targets import as_source_list, load_targets
from app.procedures.events import Monitor
from app.procedures.imaging import options
from app.procedures.imaging.readings import correct_readings
from app.procedures.imaging.results import DenoisedFramesResult, DenoiserResult, DictionaryResult, PriorTrainingResult
from app.reporting.plots.image_grid import render_panels_png
from app.reporting.text.imaging import format_denoiser_title
from app.services.bench_manager import BenchService
from app.services.imaging import read_patterns
from app.services.paths import ArrayInput, PathName, expand_path, resolve_source
from app.services.run_context import open_step, resolve_run_config
from app.services.stored_runs import open_run
from drivers.types import Real

DENOISER_COPY_COUNT = 4  # Copies of a stack of frames for which there must be free memory.
SignalDataset = tuple[BinnedPatterns, Real]  # M patterns, and the (N, M) signals of N samples.


class ImagingTrainingService(BenchService):
    """Trains and applies the imaging networks. Only `record_pairs` uses the bench."""

    def learn_prior(
        self,
        out: PathName,
        runs: PathName | Sequence[PathName] = (),
        *,
        patterns: ArrayInput | None = None,
        signals: ArrayInput | None = None,
        gradient: str | None = None,
        steps: int | None = None,
        overwrite: bool = False,
        monitor: Monitor | None = None,
    ) -> PriorTrainingResult:
        """Learn an image prior and the noise level from several samples, without ground truth. It needs no bench.

        Args:
            out: The .safetensors file to write.
            runs: Run directories whose measured samples are the training data.
            patterns: (M, H, W) patterns as an array or a path, instead of `runs`.
            signals: The (N, M) readings of N samples under `patterns`.
            gradient: "output" (the default), or "network" to backpropagate through the solver as well.
            steps: The number of training steps. Default: 80.
            overwrite: Whether to replace an existing `out`.
            monitor: Receives events, and can stop the step.

        Returns:
            The prior's metadata, including the held-out residual before and after training.

        Raises:
            LabError: Both or neither of `runs` and `patterns` are given, or the data or an option is invalid.
        """
        settings = build_settings(options.PriorTrainingOptions, gradient=gradient, steps=steps)
        directories, monitor = [runs] if isinstance(runs, str | PathLike) else runs, monitor or Monitor()
        if (patterns is None) != (signals is None) or bool(directories) == (patterns is not None):
            raise LabError("Give either runs, or both patterns and their signals.")
        check_destination(path := expand_path(out), options.CHECKPOINT_SUFFIXES, may_exist=overwrite)
        if patterns is not None and signals is not None:
            datasets, is_emulated, warnings = [_read_array_dataset(patterns, signals, monitor)], False, list[str]()
        else:
            datasets, is_emulated, warnings = _read_run_datasets(directories, monitor)
        from app.procedures.imaging.prior import learn_prior

        metadata, weights = learn_prior(datasets, settings, self.store.config, is_emulated, monitor)
        save_checkpoint(path, metadata, weights, overwrite)
        return PriorTrainingResult(emulated=is_emulated, file=path, prior=metadata, warnings=warnings)

    def record_pairs(
        self,
        run: PathName,
        count: int | None = None,
        *,
        ratio: float | None = None,
        speckle: bool = False,
        monitor: Monitor | None = None,
    ) -> PairsResult:
        """Record a short and a long exposure of each of the run's latest targets, and store them for `train_denoiser`.

        Args:
            run: The run directory.
            count: The maximum number of pairs. Default: 100.
            ratio: The short exposure divided by the long one. Default: 0.01.
            speckle: Whether to use random masks even if the run has targets.
            monitor: Receives events, and can stop the step.

        Returns:
            A summary of the recorded pairs.

        Raises:
            LabError: The run is missing or locked, or an option is invalid.
            BenchError: A device failed.
        """
        settings = build_settings(options.ExposurePairOptions, count=count, ratio=ratio, speckle=speckle)
        config, monitor = resolve_run_config(self.store.config, run), monitor or Monitor()
        from app.procedures.imaging.exposure_pairs import record_pairs

        with open_step(self.bench_manager, run, config, monitor) as (bench, locked_run):
            return record_pairs(bench, locked_run, config, settings, monitor)

    def train_denoiser(
        self,
        /,
        out: PathName,
        run: PathName | None = None,
        *,
        short: ArrayInput | None = None,
        long: ArrayInput | None = None,
        overwrite: bool = False,
        monitor: Monitor | None = None,
        **network: Any,
    ) -> DenoiserResult:
        """Train a low-light denoiser on pairs of short and long exposures. It needs no bench.

        Args:
            out: The .safetensors file to write. A figure is saved beside it, with the suffix .png.
            run: A run directory whose latest pairs are the training data.
            short: (N, H, W) short exposures as an array or a path, instead of `run`.
            long: The corresponding (N, H, W) long exposures.
            overwrite: Whether to replace existing files.
            monitor: Receives events, and can stop the step.
            **network: The options of the command `image train`: `network`, `filters`, `side`, `layers`, `order`,
                `closure`, `tied`, `ista` and `steps`.

        Returns:
            The denoiser's metadata, with its scores in dB, and the images of the figure.

        Raises:
            LabError: Both or neither of `run` and `short` are given, or the data or an option is invalid.
        """
        settings, monitor = build_settings(NetworkSettings, **network), monitor or Monitor()
        if (short is None) != (long is None) or bool(run) == (short is not None):
            raise LabError("Give either a run, or both short and long exposures.")
        sources = [resolve_source(stack) for stack in (short, long) if stack is not None]
        check_destination(path := expand_path(out), options.CHECKPOINT_SUFFIXES, may_exist=overwrite)
        check_destination(figure_path := path.with_suffix(".png"), [".png"], may_exist=overwrite, inputs=sources)
        if run:
            reader = open_run(run)
            noisy, clean = acquisitions.read_exposure_pairs(reader.run)
            is_emulated, warnings = reader.is_emulated, list(reader.run.corruption_warnings.values())
        else:
            stacks = [open_frames(sources[0], "short"), open_frames(sources[1], "long")]
            shapes = [(stack.count, *stack.shape) for stack in stacks]
            if shapes[0] != shapes[1]:
                raise LabError(f"short and long must be pairs, but have shapes {shapes[0]} and {shapes[1]}.")
            noisy, clean = (stack.read_all(monitor.raise_if_stopped, DENOISER_COPY_COUNT) for stack in stacks)
            is_emulated, warnings = False, []
        from app.procedures.imaging.denoise import train_denoiser

        metadata, weights, panels = train_denoiser(noisy, clean, settings, self.store.config, is_emulated, monitor)
        save_checkpoint(path, metadata, weights, overwrite)
        write_export_file(figure_path, render_panels_png(format_denoiser_title(metadata), panels), overwrite)
        return DenoiserResult(
            emulated=is_emulated, file=path, denoiser=metadata, panels=panels, picture=figure_path, warnings=warnings
        )

    def denoise_frames(
        self,
        denoiser: PathName,
        frames: ArrayInput,
        out: PathName | None = None,
        *,
        overwrite: bool = False,
        monitor: Monitor | None = None,
    ) -> DenoisedFramesResult:
        """Apply a trained denoiser to short exposures. It needs no bench.

        Args:
            denoiser: A file from `train_denoiser`.
            frames: (N, H, W) frames or one (H, W) frame, as an array or a path.
            out: An .npy, .npz, .mat, .h5 or .tif file to write. A stack in a .mat file has the shape (H, W, N).
            overwrite: Whether to replace an existing `out`.
            monitor: Receives events, and can stop the step.

        Returns:
            The denoised `frames`, with the shape and the units (counts) of the input.

        Raises:
            LabError: An input cannot be read, or `out` cannot be written.
        """
        source, path, monitor = resolve_source(frames), expand_path(out) if out else None, monitor or Monitor()
        if path:
            check_destination(path, options.FRAME_SUFFIXES, may_exist=overwrite, inputs=[source])
        stack = open_frames(source, "frames")
        from app.procedures.imaging.denoise import apply_denoiser, load_denoiser

        metadata, network = load_denoiser(expand_path(denoiser))
        noisy = stack.read_all(monitor.raise_if_stopped, DENOISER_COPY_COUNT)
        denoised, warnings = apply_denoiser(metadata, network, noisy, self.store.config, monitor)
        if stack.is_single_frame:
            denoised = denoised[0]
        if path:
            file_format = path.suffix.lower()[1:]
            array = denoised.transpose(1, 2, 0) if file_format == "mat" and not stack.is_single_frame else denoised
            write_export_file(path, encode_arrays({"denoised": array}, file_format), overwrite)
        if metadata.emulated:
            warnings.append("This denoiser was trained on the emulator's frames.")
        return DenoisedFramesResult(
            emulated=False, frames=denoised, first=noisy[0], count=len(noisy), file=path, warnings=warnings
        )

    def learn_codes(
        self,
        /,
        pictures: TargetSource | Sequence[TargetSource],
        out: PathName | None = None,
        *,
        overwrite: bool = False,
        monitor: Monitor | None = None,
        **network: Any,
    ) -> DictionaryResult:
        """Learn a sparse dictionary of unlabelled images, and cluster their codes by k-means. It needs no bench.

        Args:
            pictures: N images, from any of the sources that `control` accepts.
            out: An .npz, .mat or .h5 file to write the arrays to.
            overwrite: Whether to replace an existing `out`.
            monitor: Receives events, and can stop the step.
            **network: The options of the command `image codes`: `network`, `groups`, `size`, `side`, `weight`,
                `steps`, `ista` and `seed`.

        Returns:
            The (N, K) `codes`, the (K, side, side) `atoms`, and the (N,) `clusters`.

        Raises:
            LabError: An image cannot be read, an option is invalid, or `out` cannot be written.
        """
        settings, monitor = build_settings(options.DictionaryOptions, **network), monitor or Monitor()
        if path := expand_path(out) if out else None:
            inputs = [expand_path(source) for source in as_source_list(pictures) if isinstance(source, str | PathLike)]
            check_destination(path, (".npz", ".mat", ".h5"), may_exist=overwrite, inputs=inputs)
        images = load_targets(pictures, monitor.raise_if_stopped)
        from app.procedures.imaging.dictionary_learning import learn_codes

        result = learn_codes(images, settings, self.store.config, monitor)
        if path:
            arrays = {"codes": result.codes, "atoms": result.atoms, "clusters": result.clusters}
            write_export_file(path, encode_arrays(arrays, path.suffix.lower()[1:]), overwrite)
        return result.model_copy(update={"file": path})


def open_denoiser(file: PathName) -> DenoiserResult:
    """Load a trained denoiser for inspection.

    Args:
        file: A file from `train_denoiser`.

    Returns:
        Its scores, and `panels` with images of its filters and of any learned group matrices.

    Raises:
        LabError: `file` is not a readable denoiser.
    """
    from app.procedures.imaging.denoise import load_denoiser, render_filter_panels

    metadata, network = load_denoiser(path := expand_path(file))
    panels = render_filter_panels(network)
    return DenoiserResult(emulated=metadata.emulated, file=path, denoiser=metadata, panels=panels)


def _read_array_dataset(patterns: ArrayInput, signals: ArrayInput, monitor: Monitor) -> SignalDataset:
    """Read `patterns` and `signals`. The signals are transposed if only their row count matches the pattern count."""
    source, readings = resolve_source(patterns), read_signals(resolve_source(signals))
    row_count, column_count = readings.shape
    matches_columns = open_frames(source, "patterns", column_count).count == column_count
    if not matches_columns and open_frames(source, "patterns", row_count).count == row_count:
        readings = readings.T.copy()
    return read_patterns(source, readings.shape[1], monitor), readings


def _read_run_datasets(paths: Sequence[PathName], monitor: Monitor) -> tuple[list[SignalDataset], bool, list[str]]:
    """Read the converged samples of the runs in `paths`.

    Only samples from the same detector as the last sample are included, because the detectors' units differ.
    Also returns whether the samples are emulated, and a warning for each corrupt or missing file.
    """
    runs = [open_run(path).run for path in dict.fromkeys(expand_path(name).resolve() for name in paths)]
    acquired_steps = ((run, step) for run in runs for step in acquisitions.list_acquired_steps(run))
    steps = [(run, step) for run, step in acquired_steps if step.result and step.result.converged]
    if len(emulated_flags := {step.emulated for _, step in steps}) > 1:
        raise LabError("runs contains both emulated and measured samples. Give runs of only one kind.")
    datasets = list[SignalDataset]()
    for run, step in steps:
        monitor.raise_if_stopped()
        if step.detector == steps[-1][1].detector:
            acquisition, _ = correct_readings(acquisitions.read_acquisition(run, step))
            datasets.append((acquisition.patterns, acquisition.signal[None]))
    return datasets, any(emulated_flags), [warning for run in runs for warning in run.corruption_warnings.values()]
