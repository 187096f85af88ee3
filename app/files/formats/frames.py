"""Stream camera frames, in their stored counts, from an array, an array file, TIFF pages or a directory of images."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike

from app.errors import LabError, wrap_read_errors
from app.files.formats import image_sources
from app.files.resource_limits import check_free_memory
from drivers.formats import arrays
from drivers.formats.arrays import ArrayVariable
from drivers.formats.selectors import split_selectors
from drivers.types import MAX_FRAME_SIDE, AnyArray, Real, Shape

MAX_FRAME_COUNT, MIN_FRAME_SIDE = 100_000, 4
ArraySource = Path | ArrayLike
ShapeFilter = Callable[[tuple[int, ...]], bool]


@dataclass(frozen=True)
class FrameStream:
    """A sequence of `count` frames of `shape` that is read in blocks. `name` describes it in error messages."""

    name: str
    count: int
    shape: Shape
    read_raw_blocks: Callable[[], Iterator[AnyArray]]  # yields (B, H, W) blocks in the stored dtype
    is_single_frame: bool = False  # the source was one (H, W) frame, with no count axis

    @classmethod
    def from_single_frame(cls, name: str, variable: ArrayVariable) -> "FrameStream":
        """Return the (H, W) `variable` as a stream of one frame."""
        height, width = variable.shape
        return cls(name, 1, (height, width), lambda: iter([variable.read_all()[None]]), is_single_frame=True)

    def iter_blocks(self, *, allows_nan: bool = False) -> Iterator[Real]:
        """Yield all frames as (B, H, W) float32 blocks. Every call starts at the first frame.

        Raises LabError if a frame has a different shape or, unless `allows_nan` is set, non-finite values.
        """
        offset = 0
        with wrap_read_errors(self.name):
            for raw_block in self.read_raw_blocks():
                if (shape := raw_block.shape[1:]) != self.shape:
                    raise ValueError(f"its frame {offset} has shape {shape}, but the first has {self.shape}")
                with np.errstate(over="ignore"):
                    block = np.asarray(raw_block, np.float32)
                if not allows_nan and not (is_finite := np.isfinite(block).all((1, 2))).all():
                    raise ValueError(f"its frame {offset + is_finite.argmin()} holds NaN or infinite values")
                offset += len(block)
                yield block

    def read_all(self, check_cancelled: Callable[[], object], copy_count: int) -> Real:
        """Return all frames as (count, H, W) float32, calling `check_cancelled` for each block.

        Raises LabError unless `copy_count` copies of the result fit into the free memory.
        """
        check_free_memory(4 * copy_count * self.count * math.prod(self.shape), self.name, "Use fewer frames at a time.")
        frames, offset = np.empty((self.count, *self.shape), np.float32), 0
        for block in self.iter_blocks():
            check_cancelled()
            frames[offset : (offset := offset + len(block))] = block
        return frames


def open_frames(source: ArraySource, role: str, count: int | None = None) -> FrameStream:
    """Open `source` as frames: (N, H, W), or H×W×N in a MATLAB file.

    `role` is the preferred variable name, and describes the frames in errors. A known frame `count` identifies the
    count axis. Raises LabError if the source is unreadable, has ambiguous axes or exceeds the size limits.
    """
    if not isinstance(source, Path):
        array = as_real_array(source, role)
        count = count or (len(array) if array.ndim == 3 else None)
        stream = _open_variable(f"the {role}", arrays.wrap_array(role, array), False, count)
    else:
        path, selectors = split_selectors(source)
        name = f"the {role} in {path}"
        if not path.exists():
            raise LabError(f"There is no file {source} for the {role}.")
        if is_array_file(path):
            with wrap_read_errors(name):
                variable = choose_variable(arrays.list_variables(path), [role], _has_frame_axes, ":".join(selectors))
            stream = _open_variable(name, variable, path.suffix.lower() == ".mat", count)
        else:
            stream = open_image_frames(name, path, selectors)
    is_shape_valid = all(MIN_FRAME_SIDE <= side <= MAX_FRAME_SIDE for side in stream.shape)
    if not is_shape_valid or not 0 < stream.count <= MAX_FRAME_COUNT:
        size = f"{stream.count:,} frames of {stream.shape[0]:,} × {stream.shape[1]:,} pixels"
        limits = f"1 to {MAX_FRAME_COUNT:,} frames, of {MIN_FRAME_SIDE} to {MAX_FRAME_SIDE:,} pixels a side"
        raise LabError(f"Cannot use {stream.name}: {size}. The limits are {limits}.")
    return stream


def is_array_file(path: Path) -> bool:
    """Return whether `path` is a NumPy, MATLAB or HDF5 file."""
    return path.is_file() and (path.suffix.lower() in arrays.SUFFIXES or h5py.is_hdf5(path))


def _has_frame_axes(shape: tuple[int, ...]) -> bool:
    return sum(side >= MIN_FRAME_SIDE for side in shape) >= 2


def choose_variable(
    variables: Mapping[str, ArrayVariable], names: Sequence[str], accepts_shape: ShapeFilter, key: str | None = None
) -> ArrayVariable:
    """Return the variable `key`, else the one named in `names`, else the only one that satisfies `accepts_shape`.

    Raises ValueError if `variables` has no unique match, or if the match is not real-valued.
    """
    named = [variable for name, variable in variables.items() if name.rpartition("/")[2].lower() in names]
    named = [arrays.select_variable(variables, key)] if key else named
    matching = [entry for entry in variables.values() if accepts_shape(entry.shape) and not entry.non_real_type]
    candidates = named or (list(variables.values()) if len(variables) == 1 else matching)
    if len(candidates) != 1:
        advice = f". Choose one by appending its name, as in FILE:{candidates[0].name}" if candidates else ""
        contents = arrays.describe_variables(variables)
        raise ValueError(f"it should hold one array named {names[0]}, but it holds {contents}{advice}")
    if candidates[0].non_real_type:
        raise ValueError(f"it holds {candidates[0].non_real_type}, not real numbers")
    return candidates[0]


def as_real_array(source: ArrayLike, role: str) -> AnyArray:
    """Convert `source` to an array. Raises LabError, naming `role`, unless its values are real numbers."""
    with wrap_read_errors(f"the {role}"):
        if (array := np.asarray(source)).dtype.kind not in "buif":
            raise ValueError(f"it holds {array.dtype.name} values, not real numbers")
    return array


def _open_variable(name: str, variable: ArrayVariable, is_matlab: bool, count: int | None) -> FrameStream:
    """Open `variable` as frames. Unless `count` identifies it, the count axis is the first, or the last in MATLAB."""
    if len(shape := variable.shape) == 2 and not count:
        return FrameStream.from_single_frame(name, variable)
    if len(shape) != 3:
        raise LabError(f"Cannot use {name}: the shape is {shape}, and should be (frames, height, width).")
    is_count_last = is_matlab
    if count and (shape[0] == count) != (shape[2] == count):
        is_count_last = shape[2] == count and (is_matlab or count > min(shape[:2]))
    elif not count and shape[0] != shape[2] and shape[1] == shape[2 if is_matlab else 0]:
        advice = "Save it as the pages of a TIFF."
        raise LabError(f"Cannot use {name}: the shape {shape} may be {shape[0]:,} frames or {shape[2]:,}. {advice}")
    axis, sides = (2, shape[:2]) if is_count_last else (0, shape[1:])
    return FrameStream(name, shape[axis], (sides[0], sides[1]), lambda: variable.read_blocks(axis, 0, shape[axis]))


def open_image_frames(name: str, path: Path, selectors: Sequence[str] = ()) -> FrameStream:
    """Open the pages of an image file, or the images in a directory. `name` describes them in errors."""

    def iter_blocks() -> Iterator[AnyArray]:
        for file in files:
            with wrap_read_errors(file):
                for sequence in image_sources.read_images(file, selectors):
                    yield from sequence.blocks

    with wrap_read_errors(name):
        if not (files := [file for file in image_sources.iter_image_files(path) if file] if path.is_dir() else [path]):
            raise ValueError("the directory has no image files")
    count = 0
    for file in files[: MAX_FRAME_COUNT + 1]:
        with wrap_read_errors(file):
            count += sum(sequence.count for sequence in image_sources.read_images(file, selectors))
    _, height, width = next(iter_blocks()).shape
    return FrameStream(name, count, (height, width), iter_blocks, is_single_frame=count == 1)
