"""Find the stimulus and the spikes among a file's arrays, in the plain layout or in that of deep-retina."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from app.errors import wrap_read_errors
from app.files.retina.movie_stream import Movie
from drivers.formats.arrays import NPY_VARIABLE_NAME, ArrayVariable, Blocks, list_variables
from drivers.types import MAX_FRAME_SIDE, Real, Shape
from models.retina.clips import BIN_DURATION_S, CLIP_FRAME_COUNT

MAX_FRAMES, MAX_CELLS, MAX_RESPONSE_SIZE = 5_000_000, 1000, 200_000_000
# Spikes in one bin. Data that exceed the first limit may be rates in Hz, and are checked against the other two.
MAX_UNCHECKED_SPIKE_COUNT, MAX_SPIKE_COUNT, MAX_MEAN_SPIKE_COUNT = 10, 100, 2
SUFFIXES = (".npz", ".mat", ".h5", ".hdf5")
ADVICE = "A recording holds `stimulus` (T, H, W) and `spikes` (T, cells), or deep-retina's `train` and `test` groups."


def is_recording(path: Path) -> bool:
    """Return whether `path` is a readable array file with spikes or with a deep-retina `train` group."""
    try:
        names = list_recording_variables(path) if path.suffix.lower() in SUFFIXES else {}
        return "spikes" in names or "train/stimulus" in names
    except Exception:
        return False


def read_stimulus(path: Path, shape: Shape) -> Movie:
    """Open the stimulus in `path`, ignoring any spikes. In a deep-retina file, it is that of the `train` group.

    Raises LabError unless its frames have `shape`.
    """
    with wrap_read_errors(path):
        variables = list_recording_variables(path)
        name = "train/stimulus" if "train/stimulus" in variables else "stimulus"
        dimensions = _get_stimulus_variable(variables, name).shape
        if not (time_axes := [axis for axis in (0, 2) if dimensions[:axis] + dimensions[axis + 1 : 3] == shape]):
            expected = f"{shape[0]} × {shape[1]}"
            raise ValueError(f"its {name} has shape {dimensions}, but the Actor needs frames of {expected}")
        return _create_movie(path, name, variables[name], time_axes[0])


def list_recording_variables(path: Path) -> dict[str, ArrayVariable]:
    """Return the variables of `path`, by their stored and their lower-case names. A .npy array is the stimulus."""
    if not path.is_file():
        raise ValueError("it is a directory" if path.is_dir() else "there is no such file")
    if list(variables := list_variables(path)) == [NPY_VARIABLE_NAME]:
        return {"stimulus": variables[NPY_VARIABLE_NAME]}
    return {name.lower(): variable for name, variable in variables.items()} | variables


def _get_real_variable(variables: dict[str, ArrayVariable], name: str) -> ArrayVariable:
    if name not in variables:
        names = sorted({key.lower() for key in variables})
        contents = ", ".join(names[:8]) + (" and more" if len(names) > 8 else "") or "nothing"
        matlab_classes = {key: entry.matlab_class for key, entry in variables.items() if entry.matlab_class}
        if "struct" in matlab_classes.values() or any(key.endswith(f"/{name}") for key in matlab_classes):
            contents += ". Unpack a struct with save -struct"
        raise ValueError(f"it has no `{name}`, only {contents}. {ADVICE}")
    if value_type := variables[name].non_real_type:
        raise ValueError(f"its `{name}` must be an array of numbers, but holds {value_type}. {ADVICE}")
    return variables[name]


def _get_stimulus_variable(variables: dict[str, ArrayVariable], name: str) -> ArrayVariable:
    stimulus = _get_real_variable(variables, name)
    if len(shape := stimulus.shape) < 3 or shape[3:] not in ((), (1,)) or not all(shape):
        raise ValueError(f"its {name} has shape {shape}, but must be grey frames, (T, H, W). Bars are (T, 1, W)")
    return stimulus


def _create_movie(path: Path, name: str, stimulus: ArrayVariable, axis: int) -> Movie:
    """Return `stimulus` as a movie whose time axis is `axis`. Raises ValueError if it exceeds the size limits."""
    height, width = (side for index, side in enumerate(stimulus.shape[:3]) if index != axis)
    if stimulus.shape[axis] > MAX_FRAMES or max(height, width) > MAX_FRAME_SIDE:
        limits = f"{MAX_FRAMES:,} frames of {MAX_FRAME_SIDE:,} pixels a side"
        raise ValueError(f"its {name} has shape {stimulus.shape}, and the limit is {limits}")
    read = partial(_iter_finite_frames, path, name, stimulus, axis)
    return Movie(name, (height, width), range(stimulus.shape[axis]), read)


def _iter_finite_frames(path: Path, name: str, stimulus: ArrayVariable, axis: int, start: int, stop: int) -> Blocks:
    with wrap_read_errors(path):
        for block in stimulus.read_blocks(axis, start, stop):
            if block.dtype.kind == "f" and not (is_finite := np.isfinite(block.reshape(len(block), -1)).all(1)).all():
                raise ValueError(f"frame {start + is_finite.argmin():,} of its {name} holds NaN or infinite values")
            start += len(block)
            yield block.reshape(block.shape[:3])


def open_movie(path: Path, variables: dict[str, ArrayVariable], group: str) -> Movie:
    """Open the stimulus and read the spikes of `group`: "train/", "test/", or "" for the plain layout.

    The time axis is the longest one on which their lengths match; the spikes may have one extra bin. Raises ValueError
    if there is no such axis, or if the spikes are not counts.
    """
    name, count_scale = f"{group}response/binned" if group else "spikes", 1.0
    if group and name not in variables and f"{group}response/firing_rate_10ms" in variables:
        name, count_scale = f"{group}response/firing_rate_10ms", BIN_DURATION_S
    stimulus, response = _get_stimulus_variable(variables, f"{group}stimulus"), _get_real_variable(variables, name)
    if len(response.shape) not in (1, 2) or not all(response.shape):
        raise ValueError(f"its {name} has shape {response.shape}, but must hold a count for each bin and cell")
    response_axes = range(len(response.shape))[:: -1 if group else 1]
    pairs = [(a, b) for a in (0, 2) for b in response_axes if response.shape[b] - stimulus.shape[a] in (0, 1)]
    if not (pairs := [(a, b) for a, b in pairs if stimulus.shape[a] >= min(CLIP_FRAME_COUNT, max(stimulus.shape))]):
        shapes = f"its {group}stimulus has shape {stimulus.shape} and its {name} {response.shape}"
        advice = "If a frame lasts several bins, repeat it"
        raise ValueError(f"{shapes}, but there must be one bin for each frame. {advice}")
    pairs.sort(key=lambda pair: -stimulus.shape[pair[0]])
    movie, bin_count = _create_movie(path, f"{group}stimulus", stimulus, pairs[0][0]), response.shape[pairs[0][1]]
    if (value_count := math.prod(response.shape)) > min(MAX_CELLS * bin_count, MAX_RESPONSE_SIZE):
        limits = f"{MAX_CELLS:,} cells and {MAX_RESPONSE_SIZE:,} counts"
        size = f"{value_count // bin_count:,} cells in {bin_count:,} bins"
        raise ValueError(f"its {name} has {size}, and the limits are {limits}")
    spikes = np.moveaxis(response.read_all(), pairs[0][1], 0).reshape(bin_count, -1)[: len(movie.frame_range)]
    spikes = np.multiply(spikes, count_scale, dtype=np.float32, casting="unsafe")
    return replace(movie, spikes=_validate_spike_counts(name, spikes))


def _validate_spike_counts(name: str, spikes: Real) -> Real:
    """Return the (T, cells) `spikes`. Raises ValueError if they are invalid, or look like rates or sums over trials."""
    for description, is_invalid in (("NaN or infinite values", ~np.isfinite(spikes)), ("negative values", spikes < 0)):
        if is_invalid.any():
            bin_index, cell = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            raise ValueError(f"its {name} holds {description}, first in bin {bin_index:,} of cell {cell + 1}")
    if (max_count := spikes.max()) <= MAX_UNCHECKED_SPIKE_COUNT:
        return spikes
    exceeds_limits = max_count > MAX_SPIKE_COUNT or spikes.mean() > MAX_MEAN_SPIKE_COUNT
    if exceeds_limits or (spikes % 1).any() or np.gcd.reduce(np.unique(spikes).astype(int)) > 1:
        cause = f"its {name} reaches {max_count:g}, with a mean of {spikes.mean():.3g}, so it is not counts in 10 ms"
        advice = f"Multiply rates in Hz by {BIN_DURATION_S}, and divide sums over trials by their number"
        raise ValueError(f"{cause}. {advice}")
    return spikes
