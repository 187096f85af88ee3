"""Open a stack of masks or frames whose axes are not known: count first or last, on a grid or flattened."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from app.errors import LabError, wrap_read_errors
from app.files.formats import frames
from app.files.formats.frames import ArraySource, FrameStream, as_real_array, choose_variable
from drivers.formats.arrays import ArrayVariable, list_variables, wrap_array
from drivers.formats.selectors import split_selectors
from drivers.types import AnyArray, Shape

VARIABLE_NAMES = {
    "masks": ("masks", "mask", "levels", "phases", "phase", "patterns"),
    "frames": ("frames", "images", "speckles", "intensities", "intensity"),
    "dark frames": ("dark", "darks", "dark_frames"),
}


@dataclass(frozen=True)
class StackSource:
    """An array, file or directory of masks or frames, with what is known about its axes."""

    data: ArraySource
    role: Literal["masks", "frames", "dark frames"]
    grid: Shape | None = None  # of one item, if it is known
    key: str | None = None  # the variable in an array file
    order: Literal["rows", "columns"] = "rows"  # of a flattened item

    @property
    def name(self) -> str:
        """The description of this source in error messages."""
        return f"the {self.role} in {self.data}" if isinstance(self.data, Path) else f"the {self.role}"

    def list_layouts(self) -> list[FrameStream]:
        """Return the ways to read the data as (count, height, width), the most probable first.

        Raises LabError if there is none.
        """
        if not isinstance(self.data, Path):
            return self._list_array_layouts(wrap_array(self.role, as_real_array(self.data, self.role)), is_matlab=False)
        path, selectors = split_selectors(self.data)
        if not path.exists():
            raise LabError(f"There is no file {self.data} for the {self.role}.")
        if frames.is_array_file(path):
            with wrap_read_errors(self.name):
                key, names = ":".join(selectors) or self.key, VARIABLE_NAMES[self.role]
                variables = list_variables(path)
                variable = choose_variable(variables, names, lambda shape: sum(side > 1 for side in shape) >= 2, key)
            return self._list_array_layouts(variable, is_matlab=path.suffix.lower() == ".mat")
        stream = frames.open_image_frames(self.name, path, selectors)
        if self.grid not in (None, stream.shape):
            raise self._create_shape_error((stream.count, *stream.shape))
        return [stream]

    def _list_array_layouts(self, variable: ArrayVariable, is_matlab: bool) -> list[FrameStream]:
        """Try the first and the last axis as the count axis. Prefer square items, and then the language's own order."""
        shape = variable.shape
        if shape == self.grid:
            return [FrameStream.from_single_frame(self.name, variable)]
        layouts = []
        for axis in (len(shape) - 1, 0) if is_matlab else (0, len(shape) - 1):
            if shape and shape[axis] and (grid := self._infer_grid(shape[:axis] + shape[axis + 1 :])):
                read_blocks = partial(self._read_blocks, variable, axis, grid)
                layouts.append(FrameStream(self.name, shape[axis], grid, read_blocks))
        if not layouts:
            raise self._create_shape_error(shape)
        layouts.sort(key=lambda layout: max(layout.shape) / min(layout.shape))
        return [layout for layout in layouts if layout.shape[0] == layout.shape[1]] or layouts

    def _infer_grid(self, item_shape: tuple[int, ...]) -> Shape | None:
        """Return the (height, width) of an item that is stored with `item_shape`, or None if no grid matches."""
        size, sides = math.prod(item_shape), [side for side in item_shape if side != 1]
        if len(sides) == 2:
            return (sides[0], sides[1]) if size and self.grid in (None, tuple(sides)) else None
        grid = self.grid or (math.isqrt(size), math.isqrt(size))
        return grid if len(sides) == 1 and math.prod(grid) == size > 0 else None

    def _read_blocks(self, variable: ArrayVariable, axis: int, grid: Shape) -> Iterator[AnyArray]:
        for block in variable.read_blocks(axis, 0, variable.shape[axis]):
            if self.order == "columns" and sum(side != 1 for side in block.shape[1:]) == 1:
                yield np.reshape(block, (len(block), *grid[::-1])).swapaxes(1, 2)
            else:
                yield np.reshape(block, (len(block), *grid))

    def _create_shape_error(self, shape: tuple[int, ...]) -> LabError:
        option = "--input-shape" if self.role == "masks" else "--frame-shape"
        without_grid = f"(count, height, width). Flattened {self.role} need a square grid, or {option}."
        expected = f"(count, {self.grid[0]}, {self.grid[1]})." if self.grid else without_grid
        return LabError(f"Cannot use {self.name}: the shape is {shape}, and should be {expected}")
