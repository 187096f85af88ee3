"""The Lab calls for a lab's own arrays: recordings, measured transmission matrices, and masks to predict or measure."""

from functools import partial
from pathlib import Path
from typing import Any

from app.config.schema import override_settings
from app.errors import LabError
from app.files.export.writers import check_destination
from app.files.formats.frames import ArraySource
from app.files.imports.mask_arrays import read_masks
from app.files.imports.matrix import read_matrix
from app.files.imports.options import MatrixOptions, RecordingOptions
from app.files.imports.recording import compute_frame_statistics, open_recording
from app.files.runs.index import is_run_directory
from app.files.runs.manifest import CalibrationResult
from app.procedures.events import Monitor
from app.procedures.messages import sanitize_text
from app.procedures.results import PredictionResult
from app.services import run_context
from app.services.bench_manager import BenchService
from app.services.paths import ArrayInput, PathName, expand_path, resolve_source
from drivers.types import Complex, Real, Shape


class ImportService(BenchService):
    """Creates runs from external data, and evaluates external masks. Only `measure_frames` uses the bench."""

    def import_recording(
        self,
        run: PathName,
        masks: ArrayInput,
        frames: ArrayInput,
        *,
        full_scale: float | None = None,
        dark: ArrayInput | None = None,
        two_pi_level: float | None = None,
        input_shape: Shape | None = None,
        frame_shape: Shape | None = None,
        order: str | None = None,
        masks_key: str | None = None,
        frames_key: str | None = None,
        model: str | None = None,
        monitor: Monitor | None = None,
    ) -> CalibrationResult:
        """Create a run from recorded masks and camera frames, and fit a Model to them. It needs no bench.

        Args:
            run: A new or empty directory.
            masks: (K, h, w) phases in radians, as an array or a path.
            frames: (K, H, W) counts, one frame per mask, as an array or a path.
            full_scale: The count at which the camera saturates. Default: the maximum in `frames`.
            dark: A dark frame, or a stack of them to average.
            two_pi_level: The grey level that gives a phase of 2π, if `masks` contains grey levels.
            input_shape: The (h, w) shape of flattened masks. Default: square.
            frame_shape: The (H, W) shape of flattened frames. Default: square.
            order: The order of flattened arrays: "rows" (the default), or "columns" as in MATLAB.
            masks_key: The name of the masks' variable, if the file has several.
            frames_key: The name of the frames' variable, likewise.
            model: As for `calibrate`.
            monitor: Receives events, and can stop the step.

        Returns:
            The same result as `calibrate`.

        Raises:
            LabError: `run` already contains a run, or the inputs are unusable. No run is created in these cases.
        """
        layout: dict[str, Any] = {"input_shape": input_shape, "frame_shape": frame_shape, "order": order}
        layout |= {"masks_key": masks_key, "frames_key": frames_key}
        options = override_settings(RecordingOptions(), full_scale=full_scale, two_pi_level=two_pi_level, **layout)
        _require_unused_run(run)
        config, monitor = self.store.config, monitor or Monitor()
        model_name = run_context.select_model(config, run, model)
        sources = resolve_source(masks), resolve_source(frames), _resolve_optional_source(dark)
        recording = open_recording(*sources, options)
        from app.procedures import checkpoints
        from app.procedures.calibration import importing, preconditions, trainer

        checkpoints.select_compute(config)
        frame_count, height, width = recording.masks.shape
        trainer.check_fit_memory(height * width, frame_count, is_imported=True)
        preconditions.check_frame_resources(expand_path(run), frame_count, recording.frames.shape, (height, width))
        statistics = compute_frame_statistics(recording.frames, partial(monitor.report_progress, "Reading the frames"))
        pair_frames = partial(importing.pair_frames, recording, statistics, options, _list_file_names(sources))
        pairing = pair_frames()
        with run_context.open_run_for_writing(run, monitor, config.calibration.seed) as locked_run:
            _require_unused_run(run)  # Another process may have written to it before it was locked.
            return importing.import_recording(locked_run, config, model_name, recording, pairing, pair_frames, monitor)

    def import_matrix(
        self,
        run: PathName,
        matrix: ArrayInput,
        *,
        modes_in: ArrayInput | None = None,
        modes_out: ArrayInput | None = None,
        input_shape: Shape | None = None,
        frame_shape: Shape | None = None,
        order: str | None = None,
        key: str | None = None,
        index: int | None = None,
        transpose: bool = False,
        conjugate: bool = False,
        conjugate_modes: str | None = None,
        channels: bool = False,
        input_polarisation: int | None = None,
        analyser: str | None = None,
        output_polarisation: int | None = None,
        monitor: Monitor | None = None,
    ) -> CalibrationResult:
        """Create a run from a measured transmission matrix. It needs no bench.

        Args:
            run: A new or empty directory.
            matrix: A complex (pixels, inputs) matrix, or a (modes, modes) matrix in the mode basis, as an array or a
                path.
            modes_in: The input mode profiles, for a matrix in the mode basis. Default: `modes_in` in the matrix's file.
            modes_out: The output mode profiles, likewise.
            input_shape: The (h, w) grid of the inputs. Default: square.
            frame_shape: The (H, W) grid of the pixels. Default: square.
            order: The order in which the grids were flattened: "rows" (the default), or "columns" as in MATLAB.
            key: The name of the matrix's variable, if the file has several.
            index: The index of one matrix in a series, from 0.
            transpose: Whether the array is (inputs, pixels).
            conjugate: Whether its phase has the opposite sign to the SLM's.
            conjugate_modes: The mode profiles to conjugate: "out", "in" or "none". Default: "out", or "none" for
                profiles of shape (modes, 2, y, x).
            channels: Whether the array is (channels, pixels, inputs), and the channels' intensities add. An exported
                matrix is recognised without it.
            input_polarisation: The polarisation that the SLM drives: 0 (the default) or 1.
            analyser: What is in front of the camera: "polariser", "none", or "splitter" for two images side by side.
                Default: "polariser", or "none" for `channels`.
            output_polarisation: The polarisation that the polariser passes, or the splitter's left image: 0 (the
                default) or 1.
            monitor: Receives events, and can stop the step.

        Returns:
            The same result as `calibrate`.

        Raises:
            LabError: `run` already contains a run, or the inputs are unusable. No run is created in these cases.
        """
        grid = {"input_shape": input_shape, "frame_shape": frame_shape, "order": order}
        convention = {"transpose": transpose, "conjugate": conjugate, "conjugate_modes": conjugate_modes}
        polarisations = {"input_polarisation": input_polarisation, "output_polarisation": output_polarisation}
        selection = {"key": key, "index": index, "channels": channels, "analyser": analyser}
        options = override_settings(MatrixOptions(), **selection, **grid, **convention, **polarisations)
        _require_unused_run(run)
        sources = resolve_source(matrix), _resolve_optional_source(modes_in), _resolve_optional_source(modes_out)
        measured_matrix, config, monitor = read_matrix(*sources, options), self.store.config, monitor or Monitor()
        from app.procedures.calibration import importing

        model, result, record = importing.convert_matrix(measured_matrix, config, _list_file_names(sources), monitor)
        with run_context.open_run_for_writing(run, monitor, config.calibration.seed) as locked_run:
            _require_unused_run(run)  # Another process may have written to it before it was locked.
            importing.store_matrix(locked_run, config, model, result, record)
        return result

    def predict_frames(
        self,
        run: PathName,
        masks: ArrayInput,
        *,
        two_pi_level: float | None = None,
        settled: bool = False,
        monitor: Monitor | None = None,
    ) -> Real:
        """Predict the camera frames of masks from the run's Model. It needs no bench.

        Args:
            run: The directory of a calibrated run.
            masks: (T, h, w) phases in radians, as an array or a path.
            two_pi_level: The grey level that gives a phase of 2π, if `masks` contains grey levels.
            settled: Whether to predict each mask independently. Otherwise, if the run's recording showed an unsettled
                SLM, each frame also depends on the preceding mask.
            monitor: Receives events, and can stop the step.

        Returns:
            Float32 (T, H, W) counts at the calibration's exposure.

        Raises:
            LabError: The run has no calibration, or `masks` does not match it.
        """
        stored_run, source, monitor = run_context.open_fiber_run(run), resolve_source(masks), monitor or Monitor()
        from app.procedures.calibration.prediction import FramePredictor

        return FramePredictor(stored_run, self.store.config, source, two_pi_level, settled, monitor).compute_frames()

    def write_predictions(
        self,
        run: PathName,
        masks: ArrayInput,
        out: PathName,
        *,
        two_pi_level: float | None = None,
        settled: bool = False,
        overwrite: bool = False,
        monitor: Monitor | None = None,
    ) -> PredictionResult:
        """Stream the frames of `predict_frames` to a file. It needs no bench.

        Args:
            run: The directory of a calibrated run.
            masks: As for `predict_frames`.
            out: The .npy file to write.
            two_pi_level: As for `predict_frames`.
            settled: As for `predict_frames`.
            overwrite: Whether to replace an existing `out`.
            monitor: Receives events, and can stop the step.

        Returns:
            The path and the (T, H, W) shape of the written array.

        Raises:
            LabError: As for `predict_frames`, or `out` cannot be written.
        """
        stored_run, source, monitor = run_context.open_fiber_run(run), resolve_source(masks), monitor or Monitor()
        check_destination(path := expand_path(out), (".npy",), may_exist=overwrite, inputs=[source])
        from app.procedures.calibration.prediction import FramePredictor

        return FramePredictor(stored_run, self.store.config, source, two_pi_level, settled, monitor).write_frames(path)

    def measure_frames(
        self,
        masks: ArrayInput,
        *,
        run: PathName | None = None,
        two_pi_level: float | None = None,
        monitor: Monitor | None = None,
    ) -> Real:
        """Display masks on the bench, and capture one frame of each. Nothing is stored.

        Args:
            masks: (T, h, w) phases in radians, as an array or a path.
            run: A run whose calibration settings the bench adopts, so that the counts compare with `predict_frames`.
            two_pi_level: The grey level that gives a phase of 2π, if `masks` contains grey levels.
            monitor: Receives events, and can stop the step.

        Returns:
            Float32 (T, H, W) counts above the dark level.

        Raises:
            LabError: `masks` or `run` does not match the bench.
            BenchError: A device failed.
        """
        from app.procedures.projection.measurement import measure_frames

        config = self.store.config if run is None else run_context.resolve_run_config(self.store.config, run)
        self.bench_manager.select_config(config)
        import_record = None if run is None else run_context.open_fiber_run(run).manifest.imported
        bench, source, monitor = self.bench_manager.get_bench(), resolve_source(masks), monitor or Monitor()
        mask_array = read_masks(source, bench.input_shape, bench.panel.modulation, two_pi_level, import_record)
        if run is not None:
            run_context.link_imported_run(self.bench_manager, run, config, monitor)
        stored_run = None if run is None else run_context.open_fiber_run(run)  # Linking changes the manifest.
        with self.bench_manager.open_shutter(config) as bench:
            return measure_frames(bench, stored_run, mask_array, monitor)


def get_transmission_matrix(run: PathName, *, allow_stale: bool = False) -> Complex:
    """Return the transmission matrix that `export` would write. It needs no bench.

    Args:
        run: The directory of a calibrated run.
        allow_stale: Whether to return it even if the fiber is known to have moved since.

    Returns:
        The complex64 (pixels, inputs + 1) matrix, such that the counts are `|matrix @ [exp(1j * mask), 1]|²`. The
        last column is the unmodulated field. A Model of several incoherent channels gives (channels, pixels,
        inputs + 1), and the channels' counts add. `get_matrix_metadata` describes the grids.

    Raises:
        MovedError: The matrix is out of date, and `allow_stale` is false.
        LabError: The run has no Model with a transmission matrix.
    """
    from app.procedures.calibration.matrix_export import compute_matrix

    return compute_matrix(run_context.open_fiber_run(run), allow_stale)[0]


def get_matrix_metadata(run: PathName, *, allow_stale: bool = False) -> dict[str, Any]:
    """Return the description of the run's transmission matrix. It needs no bench.

    Args:
        run: The directory of a calibrated run.
        allow_stale: As for `get_transmission_matrix`.

    Returns:
        The contents of an export's `matrix.json`, such as `input_shape` and `grid_shape`.

    Raises:
        LabError: As for `get_transmission_matrix`.
    """
    from app.procedures.calibration.matrix_export import compute_matrix

    return compute_matrix(run_context.open_fiber_run(run), allow_stale)[1]


def _require_unused_run(path: PathName) -> None:
    """Raise LabError if `path` is a run that contains anything other than an unfinished import."""
    if is_run_directory(expand_path(path)):
        manifest = run_context.open_fiber_run(path).manifest
        if any(step.result for step in manifest.steps) or (manifest.bench and not manifest.imported):
            raise LabError(f"{path} already holds a run, which is unchanged. Import into a new directory.")


def _resolve_optional_source(data: ArrayInput | None) -> ArraySource | None:
    return None if data is None else resolve_source(data)


def _list_file_names(sources: tuple[ArraySource | None, ...]) -> list[str]:
    """Return the distinct file names among `sources`, with any undecodable characters replaced."""
    names = (sanitize_text(source.name) for source in sources if isinstance(source, Path))
    return list(dict.fromkeys(names))
