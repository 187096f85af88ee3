"""The illumination patterns of an acquisition: recorded frames of random masks, or predictions of the run's Model."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from app.config.schema import Config
from app.errors import LabError, MovedError
from app.files.formats.frames import FrameStream
from app.files.formats.hdf5 import read_arrays
from app.files.formats.image_stack import count_images_per_block
from app.files.formats.patterns import BinnedPatterns, bin_patterns
from app.files.runs.acquisitions import list_acquired_steps, read_grid
from app.files.runs.index import is_run_directory
from app.files.runs.store import Run, read_block
from app.files.runs.validity import are_patterns_stale, find_model_staleness
from app.procedures import checkpoints
from app.procedures.acquisition.bench_state import restore_bench
from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.acquisition.probe_dataset import MIN_RELATIVE_INTENSITY, MIN_REPEATABILITY
from app.procedures.calibration.calibrate import expose_probes
from app.procedures.calibration.preconditions import reject_imported_run
from app.procedures.events import Monitor
from app.procedures.imaging.options import DEFAULT_PATTERN_COUNT, MIN_PATTERN_COUNT, MeasurementOptions
from app.procedures.imaging.results import PatternRecordingResult
from app.procedures.validation.fiber import create_validation, load_valid_model, record_replay
from app.procedures.validation.speckle_test import generate_test_masks
from drivers.bench.base import Bench
from drivers.types import Real
from models.fiber.preprocessing.registration import correlate_repeats

PatternSource = Literal["recorded", "predicted"]
FrameLocation = tuple[Path, int]  # block file and row
REPLAY_COUNT, TRANSMISSION_GRID_SIDE, MIN_RELATIVE_TRANSMISSION = 4, 10, 0.7  # see `_validate_patterns`; empirical
STALE_MESSAGE = "The fiber has moved since this run's patterns were recorded."


@checkpoints.wrap_out_of_memory_errors()
def record_patterns(bench: Bench, run: Run, config: Config, count: int, monitor: Monitor) -> PatternRecordingResult:
    """Record frames of random masks until `run` has `count` patterns. Calibration frames count as patterns.

    Raises LabError if the run is imported, or if the speckle no longer matches its existing patterns.
    """
    reject_imported_run(run)
    initial_count, locations = run.count_calibration_frames(), _locate_probe_frames(run)
    has_patterns = len(locations) >= MIN_PATTERN_COUNT
    replay_frame_count = _validate_patterns(bench, run, locations[-REPLAY_COUNT:], monitor) if has_patterns else 0
    if len(locations) < count:
        expose_probes(bench, run, config, count, monitor)
        locations = _locate_probe_frames(run)
    frame_count = replay_frame_count + run.count_calibration_frames() - initial_count
    return PatternRecordingResult(emulated=bench.is_emulated, patterns=len(locations), frames=frame_count)


def lacks_patterns(run_directory: Path, settings: MeasurementOptions) -> bool:
    """Return whether patterns must be recorded in `run_directory` before a measurement with `settings`."""
    if settings.source == "predicted":
        return False
    if not is_run_directory(run_directory):
        return True
    run = Run(run_directory)
    required_count = settings.count or DEFAULT_PATTERN_COUNT
    has_too_few = len(_locate_probe_frames(run)) < required_count and not are_patterns_stale(run)
    return has_too_few and (settings.source == "recorded" or not _can_predict(run))


def prepare_patterns(
    bench: Bench, run: Run, config: Config, settings: MeasurementOptions, monitor: Monitor
) -> tuple[PatternSource, Real, BinnedPatterns]:
    """Return the source, the masks and the binned patterns for a measurement. Dark patterns are omitted.

    The grid of the run's earlier acquisitions is reused, so that the images are comparable. Raises MovedError if the
    fiber has moved, and LabError if there are too few patterns.
    """
    locations = _locate_probe_frames(run)
    source, count = _select_source(run, len(locations), settings)
    restore_bench(bench, run)
    is_predicted = source == "predicted"
    masks, frames = _predict_patterns(bench, run, config, count) if is_predicted else _read_patterns(locations[-count:])
    grids = (read_grid(run, step) for step in list_acquired_steps(run))
    grid = next((grid for grid in grids if grid.frame_shape == frames.shape), None)
    patterns = bin_patterns(frames, partial(monitor.report_progress, "Preparing the patterns"), grid)
    totals = patterns.values.sum((1, 2))
    is_illuminated = totals >= MIN_RELATIVE_INTENSITY * np.quantile(totals, 0.9)
    return source, masks[is_illuminated], BinnedPatterns(patterns.values[is_illuminated], patterns.grid)


def _select_source(run: Run, recorded_count: int, settings: MeasurementOptions) -> tuple[PatternSource, int]:
    """Return the source and the pattern count. "auto" prefers recorded patterns if enough are up to date."""
    is_stale, can_predict = are_patterns_stale(run), _can_predict(run)
    requested_count = settings.count or DEFAULT_PATTERN_COUNT
    if is_stale and can_predict and (staleness := find_model_staleness(run)):
        raise MovedError(f"{staleness} Take the sample out first.")
    prefers_prediction = can_predict and (is_stale or recorded_count < requested_count)
    if settings.source == "predicted" or (settings.source == "auto" and prefers_prediction):
        if not can_predict:
            raise LabError(f"{run.directory} has no converged Model to predict patterns. Calibrate, or record some.")
        return "predicted", requested_count
    if is_stale:
        raise MovedError(f"{STALE_MESSAGE} Use predicted patterns, or record in a new run.")
    if recorded_count < (settings.count or MIN_PATTERN_COUNT):
        shortage = f"{run.directory} has {recorded_count:,} recorded patterns, and this needs {requested_count:,}."
        raise LabError(f"{shortage} Take the sample out, and record patterns first.")
    return "recorded", min(requested_count, recorded_count)


def _validate_patterns(bench: Bench, run: Run, locations: list[FrameLocation], monitor: Monitor) -> int:
    """Replay the patterns at `locations`, and return the number of frames used.

    Raises LabError if there is no light, if a sample attenuates a cell of a grid over the frame, or if the fiber has
    moved. A fully transparent sample is not detected.
    """
    restore_bench(bench, run)
    masks, frames = _read_patterns(locations)
    acquirer = StackAcquirer(bench, monitor, frames.shape)
    recorded = torch.from_numpy(frames.read_all(monitor.raise_if_stopped, 1))
    sequence = np.concatenate([masks, masks[::-1]])
    current, repeated = acquirer.acquire_frames("Checking the patterns", "trial", sequence).chunk(2)
    if current.sum() < MIN_RELATIVE_INTENSITY * recorded.sum():
        raise LabError("Hardly any light comes through. Take the sample out, and check the laser.")
    cells = adaptive_avg_pool2d(torch.stack([recorded.sum(0), current.sum(0)]), TRANSMISSION_GRID_SIDE)
    recorded_cells, current_cells = cells[:, cells[0] > cells[0].max() / 3]
    cell_transmission = current_cells / recorded_cells
    # A sample scales each pixel equally in all frames. With that divided out, only motion lowers the correlation.
    min_intensity = MIN_RELATIVE_INTENSITY * float(recorded.sum(0).mean())
    transmission = (current + repeated).sum(0).clamp(min=0) / recorded.sum(0).clamp(min=min_intensity)
    repeatability = max(correlate_repeats(current, repeated.flip(0)), MIN_REPEATABILITY)
    correlation = correlate_repeats(recorded * transmission, current) / repeatability
    validation = record_replay(run, create_validation(run, "image record", correlation))
    is_attenuated = cell_transmission.min() < MIN_RELATIVE_TRANSMISSION * cell_transmission.quantile(0.75)
    if is_attenuated or validation.status == "moved":
        message = "The speckle is no longer that of this run's patterns. If a sample is in place, take it out."
        advice = "If not, the fiber has moved: record in a new run, or recover it and measure with predicted patterns."
        raise LabError(f"{message} {advice}")
    return acquirer.frame_count


def _can_predict(run: Run) -> bool:
    return bool((latest := run.find_latest_calibration()) and latest[1].converged)


def _locate_probe_frames(run: Run) -> list[FrameLocation]:
    """Return the valid frames of random masks in time order. An imported run has none: its exposure may differ."""
    by_index: dict[int, FrameLocation] = {}
    for header in [] if run.manifest.imported else run.list_calibration_headers():
        if header.role == "probe":
            by_index = by_index if header.index[0] else {}  # index 0 marks a restart of the calibration
            by_index |= {index: (header.path, row) for row, index in enumerate(header.index.tolist())}
    void_ranges = run.manifest.bench.void_probes if run.manifest.bench else []
    return [by_index[index] for index in by_index if not any(start <= index < stop for start, stop in void_ranges)]


def _read_patterns(locations: list[FrameLocation]) -> tuple[Real, FrameStream]:
    """Return the masks at `locations`, and their frames per unit exposure and gain."""
    rows = {path: [row for _, row in group] for path, group in groupby(locations, lambda location: location[0])}

    def iter_blocks() -> Iterator[Real]:
        for path, block_rows in rows.items():
            block = read_block(path)
            scale = block.exposure[block_rows, None, None] * block.gain
            yield np.asarray(block.frames[block_rows] / scale, np.float32)

    masks = np.concatenate([read_arrays(path, "masks")["masks"][block_rows] for path, block_rows in rows.items()])
    height, width = read_arrays(next(iter(rows)), "frames", row=0)["frames"].shape
    return masks, FrameStream("the recorded patterns", len(masks), (height, width), iter_blocks)


def _predict_patterns(bench: Bench, run: Run, config: Config, count: int) -> tuple[Real, FrameStream]:
    """Return `count` new random masks, and the frames that the run's Model predicts for them."""
    model = load_valid_model(run, config).model
    masks = bench.panel.clip_to_displayable(generate_test_masks(run, bench, len(run.manifest.steps) + 1, 0, count))
    height, width = model.binning.bad_pixels.shape

    def iter_blocks() -> Iterator[Real]:
        for batch in torch.from_numpy(masks).split(count_images_per_block(height, width)):
            yield model.binning.expand_images(model.predict_frames(batch)).detach().cpu().numpy()

    return masks, FrameStream("the predicted patterns", count, (height, width), iter_blocks)
