"""Validate a retina recording, and split it into training and held-out frames. The stimulus is always streamed."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from app.errors import wrap_read_errors
from app.files.retina import trial_split
from app.files.retina.array_discovery import list_recording_variables, open_movie
from app.files.retina.movie_stream import Movie, RetinaRecording
from drivers.formats.arrays import ArrayVariable
from drivers.types import Real
from models.retina.clips import BIN_DURATION_S, CLIP_BIN_COUNT, CLIP_FRAME_COUNT, HISTORY_FRAME_COUNT

MIN_FRAMES, MIN_CLIPS = 1200, 5
MAX_HELD_OUT_FRAMES = HISTORY_FRAME_COUNT + 200 * CLIP_BIN_COUNT  # frames
OUTLIER_FRACTION = 0.001  # fraction of the frames whose extreme values may be outliers


def read_recording(path: Path, report_progress: Callable[[float], None] = lambda fraction: None) -> RetinaRecording:
    """Read the recording `path`, and split it. Raises LabError if it is invalid or too short.

    One pass over the stimulus validates it, finds its value range and detects repeated trials. The held-out movie is
    the file's `test` group, or else the last tenth of the unique frames. `report_progress` receives 0 to 1.
    """
    with wrap_read_errors(path):
        variables = list_recording_variables(path)
        group = "train/" if "train/stimulus" in variables else ""
        training = open_movie(path, variables, group)
        if (frame_count := len(training.frame_range)) < MIN_FRAMES:
            raise ValueError(f"it has {frame_count:,} frames, and training needs at least {MIN_FRAMES:,}")
        test = _open_test_movie(path, variables, training) if group and "test/stimulus" in variables else None
        checksums, minima, maxima = _scan_frames(training, report_progress)
        if minima.min() == maxima.max():
            raise ValueError(f"its stimulus is blank: all its pixels are {minima[0]:g}")
        if test:
            test_checksums = _scan_frames(test, lambda _: report_progress(1))[0]
            held_out, is_excluded = test, trial_split.find_repeated_frames(checksums, test_checksums)
        else:
            unique_count, stop = trial_split.measure_unique_frames(checksums)
            held_out_count = min(max(unique_count // 10, CLIP_FRAME_COUNT), MAX_HELD_OUT_FRAMES)
            held_out = replace(training, frame_range=range(max(stop, CLIP_FRAME_COUNT))[-held_out_count:])
            is_excluded = trial_split.find_repeated_frames(checksums, checksums[held_out.frame_range])
            is_excluded[held_out.frame_range] = True
        training = replace(training, is_excluded=is_excluded)
        if len(training.list_clip_starts()) < MIN_CLIPS:
            min_duration_s = MIN_CLIPS * CLIP_BIN_COUNT * BIN_DURATION_S
            cause = f"its stimulus repeats so much of the held-out movie that less than {min_duration_s:.0f} s remains"
            raise ValueError(f"{cause} for training. Use longer or varied trials")
        _check_spiking(training, np.flatnonzero(~is_excluded), "for training")
        indices = held_out.frame_range
        _check_spiking(held_out, np.array(indices), f"that are held out, from {indices.start:,} on")
        value_range = _estimate_value_range(minima[~is_excluded], maxima[~is_excluded])
        return RetinaRecording(path.name, training, held_out, value_range)


def _scan_frames(movie: Movie, report_progress: Callable[[float], None]) -> tuple[trial_split.Checksums, Real, Real]:
    """Return the checksum, the minimum and the maximum of each frame of `movie`."""
    count, offset = len(movie.frame_range), 0
    checksums, minima, maxima = np.empty(count, np.uint64), np.empty(count), np.empty(count)
    for block in movie.iter_blocks():
        frames, rows = np.ascontiguousarray(block).reshape(len(block), -1), slice(offset, offset := offset + len(block))
        checksums[rows] = [zlib.crc32(frame.data) for frame in frames]
        minima[rows], maxima[rows] = frames.min(1), frames.max(1)
        report_progress(offset / count)
    return checksums, minima, maxima


def _estimate_value_range(minima: Real, maxima: Real) -> tuple[float, float]:
    """Return the values to map to black and white, limited so that rare outliers do not compress the contrast."""
    low, high = np.quantile(minima, OUTLIER_FRACTION), np.quantile(maxima, 1 - OUTLIER_FRACTION)
    width = (high - low) or math.inf
    value_range = float(max(minima.min(), low - width)), float(min(maxima.max(), high + width))
    if value_range[0] == value_range[1]:
        raise ValueError(f"the training frames are blank: all their pixels are {low:g}")
    return value_range


def _open_test_movie(path: Path, variables: dict[str, ArrayVariable], train: Movie) -> Movie:
    """Open the `test` group, and check that its frame shape and cell count match those of `train`."""
    test = open_movie(path, variables, "test/")
    if (frame_count := len(test.frame_range)) < CLIP_FRAME_COUNT:
        raise ValueError(f"its {test.name} has {frame_count} frames, and scoring needs at least {CLIP_FRAME_COUNT}")
    train_summary, test_summary = (f"{movie.shape} frames and {movie.cell_count} cells" for movie in (train, test))
    if train_summary != test_summary:
        raise ValueError(f"its train group has {train_summary}, but its test group {test_summary}")
    return replace(test, frame_range=test.frame_range[:MAX_HELD_OUT_FRAMES])


def _check_spiking(movie: Movie, frame_indices: NDArray[np.intp], description: str) -> None:
    assert movie.spikes is not None
    if not movie.spikes.max(1)[frame_indices[HISTORY_FRAME_COUNT:]].any():
        raise ValueError(f"no cell spikes in the frames {description}")
