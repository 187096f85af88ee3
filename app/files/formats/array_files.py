"""Read the images in NumPy, MATLAB and HDF5 files."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from app.files.formats import axis_detection
from app.files.formats.idx import is_emnist
from app.files.formats.image_stack import ImageSequence
from app.files.formats.images import check_pixel_count
from drivers.formats.arrays import MATLAB_TYPES, PICKLED, ArrayVariable, iter_variables, list_variables, select_variable
from drivers.formats.selectors import reject_selectors
from drivers.types import AnyArray

SUFFIXES = {".npy", ".npz", ".mat"}  # of the files that are loaded from a directory
HDF5_MAGIC = b"\x89HDF"
MAX_CLASSES = 100  # columns of one-hot labels


def read_images(path: Path, key: str | None = None) -> Iterator[ImageSequence]:
    """Yield the images of the variable `key` in `path`, or by default of all variables.

    Variables that are not images are skipped. Raises ValueError if none is an image.
    """
    with path.open("rb") as stream:
        if stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            reject_selectors([key] if key else [])
            yield axis_detection.split_into_images(path.name, npy.open_memmap(path, "r"), "numpy", is_emnist(path.name))
            return
    origin: axis_detection.ArrayOrigin = "matlab" if path.suffix.lower() == ".mat" else "numpy"
    skipped, has_images = [], False
    for variable in _iter_leaves([select_variable(list_variables(path), key)] if key else iter_variables(path)):
        name = variable.name.replace("/", ".") if origin == "matlab" else variable.name
        if (array := _read_image_array(variable)) is None or _is_label_array(name, array):
            skipped.append(name + _describe_variable(variable))
            continue
        has_images = True
        if name.endswith("]") and array.shape[2:] == (3,):  # a cell contains one image, so this axis is colour
            array = array[None]
        emnist = is_emnist(path.name) or bool(re.fullmatch(r"dataset\.(train|test)\.images", name))
        yield axis_detection.split_into_images(f"{path.name}/{name}", array, origin, emnist)
    if not has_images:
        contents = ", ".join(skipped[:5]) + (" and more" if skipped[5:] else "") or "nothing"
        raise ValueError(f"it has no image of real values, at least 5 pixels a side. It holds {contents}")


def _iter_leaves(variables: Iterable[ArrayVariable]) -> Iterator[ArrayVariable]:
    """Yield `variables`, with MATLAB cells and structs replaced recursively by their members."""
    for variable in variables:
        yield from _iter_leaves(variable.iter_members()) if variable.iter_members else [variable]


def _describe_variable(variable: ArrayVariable) -> str:
    if variable.dtype.kind not in "buifc":
        return " (pickled, so not read)" if variable.non_real_type == PICKLED else ""
    return f" ({'×'.join(map(str, variable.shape or (1,)))} {variable.dtype})"


def _read_image_array(variable: ArrayVariable) -> AnyArray | None:
    """Read `variable` if its type and shape can be images, else return None."""
    sides = tuple(side for side in variable.shape if side > axis_detection.MAX_CHANNELS)
    if variable.non_real_type or variable.matlab_class == "sparse" or not math.prod(variable.shape) or len(sides) < 2:
        return None
    if len(sides) == 2 and axis_detection.MNIST_SIDE**2 not in sides:
        check_pixel_count(sides)
    array = variable.read_all()
    # MATLAB stores integer-valued doubles as uint8, which would be read as colour, so restore the declared class.
    if variable.matlab_class == "logical" or (variable.matlab_class and array.shape[2:] == (3,)):
        return array.astype(MATLAB_TYPES[variable.matlab_class], copy=False)
    return array


def _is_label_array(name: str, array: AnyArray) -> bool:
    """Return whether `array` is a narrow matrix of class labels: one-hot, or with "label" in its `name`."""
    rows = array if array.shape[0] > array.shape[1] else array.T
    if array.ndim > 2 or rows.shape[1] > MAX_CLASSES or rows.shape[0] == rows.shape[1]:
        return False
    sample = rows[:1000]
    return bool((np.count_nonzero(sample, axis=1) == 1).all() and (sample.max(1) == 1).all()) or "label" in name.lower()
