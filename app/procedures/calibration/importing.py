"""Create a run from a lab's own recording or measured transmission matrix. No bench is opened."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special

from app.config.schema import Config, ModelName, resolve_training_defaults
from app.errors import LabError
from app.files.imports.matrix import ImportedMatrix
from app.files.imports.options import RecordingOptions
from app.files.imports.recording import MIN_DISTINCT_MASKS, FrameStatistics, ImportedRecording, count_distinct_masks
from app.files.runs.manifest import BenchRecord, CalibrationResult, CalibrationStep, ImportRecord
from app.files.runs.store import FrameBlock, Run
from app.procedures import checkpoints
from app.procedures.acquisition.probe_dataset import PILOT_PROBE_COUNT, generate_random_masks
from app.procedures.acquisition.recorder import MAX_BLOCK_BYTES
from app.procedures.calibration.refit import fit_stored_frames
from app.procedures.events import Monitor
from drivers.slm.panel.geometry import TWO_PI, Panel
from drivers.types import Real, Shape
from models.core.compute import run_cancellable
from models.fiber.base import ModelSetup
from models.fiber.diagnostics.frame_alignment import find_shift_by_fitting, find_shifted_rows, find_shifts
from models.fiber.preprocessing.channel_statistics import MAX_CHANNEL_COUNT
from models.fiber.preprocessing.regions import estimate_modes_per_region
from models.fiber.preprocessing.speckle_statistics import NoSpeckleError, compute_core_brightness
from models.fiber.transmission.adaptive_vae import AdaptiveVAE

DROPPED_FRAME = "The camera dropped or repeated a frame: remove the rows on one side of it, or realign them."
MAX_IMPORT_BLOCK_FRAMES = 1024
MAX_LISTED_ROWS = 20  # in one warning
# An imported matrix is scaled to typical camera counts, so that float32 cannot overflow in any unit.
MATRIX_SPECKLE_COUNTS, MATRIX_FULL_SCALE = 1000.0, 65535.0


@dataclass(frozen=True)
class ImportThresholds:
    """Thresholds that detect faults in a recording. Each is empirical unless its comment gives an origin."""

    min_shifted_rows: int = 5  # fewer shifted rows are outliers, to which the fit is robust
    min_aligned_score: float = 0.4  # held-out correlation, below which the frames may belong to other masks
    min_saturated_fraction: float = 0.002  # of the illuminated pixels, from which the recording counts as saturated
    black_quantile: float = 0.01  # of a pixel's counts; derived: speckle is below 1% of its mean this often
    min_black_level: float = 0.1  # of the mean count; the fit's own background absorbs a lower level


THRESHOLDS = ImportThresholds()


@dataclass(frozen=True)
class FramePairing:
    """The rows of a recording to store, with their frame shift and dark level."""

    rows: NDArray[np.intp]  # mask rows; the frame of each is at row + `shift`
    shift: int
    is_verified: bool  # the shift was detected, not assumed to be 0
    dark: Real | float
    record: ImportRecord


def pair_frames(
    recording: ImportedRecording,
    statistics: FrameStatistics,
    options: RecordingOptions,
    files: list[str],
    known_shift: int | None = None,
) -> FramePairing:
    """Determine the frame shift, the valid rows and the dark level of `recording`. `known_shift` skips the detection.

    Raises LabError if the recording cannot be fitted.
    """
    detected_shift = _find_shift(recording, statistics) if known_shift is None else known_shift
    shift = detected_shift or 0
    rows = np.arange(max(-shift, 0), len(recording.masks) - max(shift, 0))
    rows = rows[recording.is_mask_valid[rows] & statistics.is_valid[rows + shift]]
    if len(rows) < MIN_DISTINCT_MASKS:
        problem = f"Only {len(rows)} rows of the recording are free of NaN, and a fit needs {MIN_DISTINCT_MASKS}."
        advice = "if it is defective, set it to NaN in every frame"
        raise LabError(f"{problem} The pixel at (y, x) = {statistics.worst_pixel} is NaN most often: {advice}.")
    if options.full_scale and statistics.max_count > 1.001 * options.full_scale:
        raise LabError(f"--full-scale is {options.full_scale:g}, but the frames reach {statistics.max_count:g} counts.")

    black_level = _estimate_black_level(statistics) if recording.dark is None else 0.0
    dark = black_level if recording.dark is None else recording.dark
    if np.mean(dark) >= statistics.mean_count:
        problem = f"average {statistics.mean_count:g} counts, which is not above the dark level of {np.mean(dark):g}"
        advice = "Check that they hold light, and that the dark frames were not already subtracted."
        raise LabError(f"The frames {problem}. {advice}")
    corrections, warnings = [], []
    if shift:
        direction = "lag behind" if shift > 0 else "are ahead of"
        corrections.append(f"The frames {direction} their masks by {abs(shift)}, so they were paired accordingly.")
    if black_level:
        corrections.append(f"No dark frames were given, so an estimated black level of {black_level:.4g} was removed.")
    for role, is_valid in (("masks", recording.is_mask_valid), ("frames", statistics.is_valid)):
        if not is_valid.all():
            warnings.append(f"These {role} hold NaN or infinite values, and were left out: {_list_rows(~is_valid)}.")
    if (distinct_count := count_distinct_masks(recording.masks[rows])) < len(rows):
        warnings.append(f"Only {distinct_count:,} of the {len(rows):,} masks are distinct.")
    if statistics.masked_pixel_count:
        warnings.append(f"{statistics.masked_pixel_count:,} pixels are NaN in every frame, and count as dead pixels.")
    full_scale = options.full_scale or statistics.max_count
    saturated_fraction = (statistics.samples[statistics.is_valid] >= 0.98 * full_scale).mean()
    record = ImportRecord(
        source="recording",
        files=files,
        frame_shape=recording.frames.shape,
        full_scale=full_scale - float(np.median(dark)),
        is_saturated=bool(saturated_fraction > THRESHOLDS.min_saturated_fraction),
        two_pi_level=options.two_pi_level,
        order=options.order,
        black_level=black_level,
        corrections=corrections,
        warnings=warnings,
    )
    return FramePairing(rows, shift, detected_shift is not None, dark, record)


@checkpoints.wrap_out_of_memory_errors()
def import_recording(
    run: Run,
    config: Config,
    model_name: ModelName,
    recording: ImportedRecording,
    pairing: FramePairing,
    pair_with_shift: Callable[[int], FramePairing],
    monitor: Monitor,
) -> CalibrationResult:
    """Store `recording` as a calibration's probes according to `pairing`, and fit the Model `model_name` to them.

    If the fit fails and another shift fits better, import again with `pair_with_shift(shift)`. Raises LabError if only
    some of the rows are shifted.
    """
    step = _begin_import(run, config, model_name)
    if recording.dark is not None:
        run.write_arrays(step, "dark", {"dark": recording.dark})
    _store_frames(run, step, recording, pairing, monitor)
    _record_import(run, step, pairing.record, recording.masks.shape[1:])
    trainer, end_reason = fit_stored_frames(run, config, model_name, monitor)
    model, batch = trainer.probes.get_model(), trainer.probes.get_batch()
    if trainer.score < THRESHOLDS.min_aligned_score and not pairing.is_verified:
        progress = monitor.create_progress_callback("Searching for a frame shift")
        step_count = resolve_training_defaults(config, model_name).model_steps
        if shift := find_shift_by_fitting(model, batch, trainer.score, step_count, progress):
            pairing = pair_with_shift(shift)
            return import_recording(run, config, model_name, recording, pairing, pair_with_shift, monitor)
    if len(rows := find_shifted_rows(model, batch)) >= THRESHOLDS.min_shifted_rows:
        first, last = (trainer.probes.indices[row] for row in (rows[0], rows[-1]))
        raise LabError(f"The frames of rows {first:,} to {last:,} are shifted against their masks. {DROPPED_FRAME}")
    return trainer.finish_step(step, end_reason)


@checkpoints.wrap_out_of_memory_errors("Set compute.device to cpu, and import again.")
def convert_matrix(
    matrix: ImportedMatrix, config: Config, files: list[str], monitor: Monitor
) -> tuple[AdaptiveVAE, CalibrationResult, ImportRecord]:
    """Return the Model of `matrix`, with the result and the record that `store_matrix` takes."""
    peak = float(np.abs(matrix.values).max())
    values = torch.from_numpy(np.ascontiguousarray(matrix.values.transpose(2, 0, 1) / peak, np.complex64))
    normalisation = (MATRIX_SPECKLE_COUNTS / compute_core_brightness(values.abs().square().sum((0, 1)))) ** 0.5
    setup = ModelSetup(matrix.input_shape, MATRIX_FULL_SCALE, checkpoints.select_compute(config))
    values = values.to(setup.compute.device) * normalisation
    progress = monitor.create_progress_callback("Decomposing the matrix", "model")
    model = run_cancellable(lambda: AdaptiveVAE.from_matrix(values, matrix.frame_shape, setup), progress)
    masks = generate_random_masks(0, range(PILOT_PROBE_COUNT), matrix.input_shape, Panel())
    try:
        mode_count = estimate_modes_per_region(model.predict_frames(torch.from_numpy(masks)), model.binning)
    except NoSpeckleError:
        raise LabError("The matrix sends light to too few pixels to form an image. Check its axes.") from None

    (input_height, input_width), (height, width) = matrix.input_shape, matrix.frame_shape
    channels = f", in {count} incoherent channels" if (count := len(matrix.values)) > 1 else ""
    result = CalibrationResult(
        emulated=False,
        converged=True,
        ended="goal",
        frames=0,
        frames_per_input=0,
        probes=0,
        held_out_correlation=None,
        repeatability=None,
        modes=mode_count,
        source="matrix",
        structure=f"It maps {input_height} × {input_width} inputs to {height} × {width} pixels{channels}.",
    )
    record = ImportRecord(
        source="matrix",
        files=files,
        frame_shape=matrix.frame_shape,
        full_scale=MATRIX_FULL_SCALE,
        order=matrix.order,
        field_scale=peak / normalisation,
    )
    return model, result, record


def store_matrix(run: Run, config: Config, model: AdaptiveVAE, result: CalibrationResult, record: ImportRecord) -> None:
    """Store the output of `convert_matrix` in `run` as a calibration step."""
    step = _begin_import(run, config, "field")
    checkpoints.save_weights(run, step, "model", model.get_state())
    step.result = result
    _record_import(run, step, record, model.setup.input_shape)


def _find_shift(recording: ImportedRecording, statistics: FrameStatistics) -> int | None:
    """Return the rows by which the frames lag the masks, or None if undetectable. Raises LabError if it varies."""
    mean_sample = statistics.samples[statistics.is_valid].mean(0)
    samples = np.where(statistics.is_valid[:, None], statistics.samples, mean_sample)
    shifts = find_shifts(torch.from_numpy(recording.masks), torch.from_numpy(samples))
    if change := next(((row, shift) for row, shift in shifts if shift != shifts[0][1]), None):
        amounts = f"by {shifts[0][1]} at first, but by {change[1]} from about row {change[0]:,}"
        raise LabError(f"The frames are shifted against their masks {amounts}. {DROPPED_FRAME}")
    if not shifts and recording.value_span > 2 * TWO_PI:
        problem = f"The frames do not follow the masks, which span {recording.value_span:.4g} radians."
        advice = "If those are grey levels or degrees, set --two-pi-level to the value that gives a phase of 2π."
        raise LabError(f"{problem} {advice} Check too that the masks come before the frames.")
    return shifts[0][1] if shifts else None


def _estimate_black_level(statistics: FrameStatistics) -> float:
    """Return the counts of the darkest speckle, or 0 if they are negligible."""
    samples = statistics.samples[statistics.is_valid]
    probabilities = THRESHOLDS.black_quantile, 0.25, 0.5, 0.75
    darkest, low, median, high = np.quantile(samples, probabilities, axis=0)
    # The sum of S channels has a gamma distribution, which seldom goes dark. The asymmetry of its quartiles gives S.
    gamma = special.gammaincinv(np.arange(1, MAX_CHANNEL_COUNT + 1)[:, None], probabilities)
    gamma_ranges = gamma[:, 3] - gamma[:, 1]
    asymmetry = (high - median).sum() / max((high - low).sum(), 1e-30)
    if index := np.abs((gamma[:, 3] - gamma[:, 2]) / gamma_ranges - asymmetry).argmin():
        darkest = darkest - (high - low) * gamma[index, 0] / gamma_ranges[index]
    # A low quantile over the pixels too, as static light such as a reference beam keeps many from going dark.
    black_level = float(np.quantile(darkest, 0.2))
    return black_level if THRESHOLDS.min_black_level * samples.mean() < black_level < statistics.mean_count else 0.0


def _list_rows(is_selected: NDArray[np.bool_]) -> str:
    rows = np.flatnonzero(is_selected)
    remainder = f" and {len(rows) - MAX_LISTED_ROWS:,} more" if len(rows) > MAX_LISTED_ROWS else ""
    return f"{', '.join(map(str, rows[:MAX_LISTED_ROWS]))}{remainder}, counted from 0"


def _begin_import(run: Run, config: Config, model_name: ModelName) -> CalibrationStep:
    run.manifest.bench = run.manifest.imported = None  # the frames of an unfinished import are then ignored
    return run.begin_step(CalibrationStep, config, has_bench=False, model=model_name)


def _record_import(run: Run, step: CalibrationStep, record: ImportRecord, input_shape: Shape) -> None:
    """Store `record`, and a placeholder bench record that stands until the run is linked to a bench."""
    run.manifest.imported = record.model_copy(update={"step": step.number})
    run.manifest.bench = BenchRecord(
        emulated=False,
        input_shape=input_shape,
        renderer=Panel(),
        full_scale=record.full_scale,
        exposure_s=None,
        tuning_frames=0,
        tuned_in_step=step.number,
    )
    run.save()


def _store_frames(
    run: Run, step: CalibrationStep, recording: ImportedRecording, pairing: FramePairing, monitor: Monitor
) -> None:
    """Write blocks of probes, each numbered by the row of its mask."""
    block_size = min(MAX_IMPORT_BLOCK_FRAMES, max(1, MAX_BLOCK_BYTES // (4 * math.prod(recording.frames.shape))))
    frames = (frame for block in recording.frames.iter_blocks(allows_nan=True) for frame in block)
    frame_rows = set((pairing.rows + pairing.shift).tolist())
    selected = (frame for row, frame in enumerate(frames) if row in frame_rows)
    for number, start in enumerate(range(0, len(pairing.rows), block_size), 1):
        monitor.report_progress("Storing the frames", start / len(pairing.rows))
        rows = pairing.rows[start : start + block_size]
        counts = np.stack([next(selected) for _ in rows]) - np.float32(pairing.dark)
        counts = np.nan_to_num(counts, copy=False, posinf=0, neginf=0)
        block = FrameBlock("probe", 0, rows, recording.masks[rows], counts, np.ones(len(rows)), 1.0)
        run.write_block(step, number, block)
