"""Detect which axes of an array are the image count, the height, the width and the colour channels."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from app.errors import LabError
from app.files.formats.image_stack import ImageSequence, count_images_per_block
from app.files.formats.images import check_pixel_count, to_grey
from drivers.types import AnyArray

MAX_CHANNELS = 4  # an axis of at most this length is never an image's height or width
MNIST_SIDE = 28  # pixels; MNIST images are often stored flattened
SAMPLES_PER_AXIS = 64  # indices that are compared with their neighbours to measure roughness
MIN_ROUGHNESS_RATIO = 1.3  # at which two roughness values count as different; empirical
# An array from a script follows the documented axis order. A file may have been written in the other language's order.
ArrayOrigin = Literal["script", "numpy", "matlab"]


def split_into_images(name: str, array: AnyArray, origin: ArrayOrigin, is_emnist: bool = False) -> ImageSequence:
    """Return `array` as a sequence of grey images called `name`.

    `origin` sets the default axis order, and `is_emnist` transposes flattened digits. Raises LabError if the values are
    not real, the images are too large, or the shape is unsupported or ambiguous.
    """
    if array.dtype.kind not in "buif":
        raise LabError(f"{name} holds {array.dtype} values, but a target is a real intensity.")
    images = _arrange_axes(name, array, origin, is_emnist) if array.size else None
    if images is None:
        raise LabError(f"{name} has shape {array.shape}. Targets are (H, W) for one, or (T, H, W) for several.")
    count, height, width, _ = images.shape
    try:
        check_pixel_count((height, width))
    except ValueError as error:
        raise LabError(f"Cannot use {name}: {error}.") from None

    def iter_blocks() -> Iterator[AnyArray]:
        for start in range(0, count, step := count_images_per_block(height, width)):
            yield to_grey(images[start : start + step])

    return ImageSequence(name, count, iter_blocks(), height * width * array.itemsize)


def _arrange_axes(name: str, array: AnyArray, origin: ArrayOrigin, is_emnist: bool) -> AnyArray | None:
    """Return a (T, H, W, channels) view of `array`, or None if its shape is unsupported."""
    shape = array.shape
    if array.ndim == 2:
        rows = None if origin == "script" else _unflatten_digits(name, array, origin, is_emnist)
        return array[None, ..., None] if rows is None else rows[..., None]
    if array.ndim == 3:
        if shape[2] == 3 and origin == "matlab" and array.dtype not in (np.uint8, np.bool_) and shape[0] > MAX_CHANNELS:
            advice = "Save colour as uint8, or three images as H×W×1×3."
            raise LabError(f"{name} has shape {shape}, which may be one colour image or three grey ones. {advice}")
        if shape[2] in ((3,) if origin == "matlab" else (3, 4)) and array.dtype != np.bool_:
            return array[None]
        return (np.moveaxis(array, 2, 0) if _is_count_axis_last(name, array, origin) else array)[..., None]
    if array.ndim == 4:
        for order in ((0, 1, 2, 3), (3, 0, 1, 2), (0, 2, 3, 1)):  # the orders of Keras, MATLAB and PyTorch
            _, height, width, channels = (shape[axis] for axis in order)
            if channels in (1, 3, 4) and min(height, width) > MAX_CHANNELS:
                return array.transpose(order)
    return None


def _is_count_axis_last(name: str, array: AnyArray, origin: ArrayOrigin) -> bool:
    """Return whether `array` is H×W×T rather than T×H×W. Raises LabError if that is ambiguous.

    The default order of `origin` applies, unless the other order gives an aspect ratio much closer to 1.
    """
    first, middle, last = array.shape
    is_last_by_default = origin == "matlab"
    if (first <= MAX_CHANNELS) != (last <= MAX_CHANNELS):
        return bool(last <= MAX_CHANNELS)
    end_lengths = (first, last) if is_last_by_default else (last, first)
    default_aspect, other_aspect = (max(side / middle, middle / side) for side in end_lengths)
    if origin == "script" or not (other_aspect == 1 < default_aspect or default_aspect > 2 * other_aspect):
        return is_last_by_default
    # The middle axis is spatial in both orders. The other spatial axis has a similar roughness to it.
    roughness = [_measure_roughness(array, axis) for axis in range(3)]
    if min(roughness) > 0:
        evidence = abs(math.log(roughness[2] / roughness[1])) - abs(math.log(roughness[0] / roughness[1]))
        suggests_last, is_significant = evidence > 0, abs(evidence) > math.log(MIN_ROUGHNESS_RATIO)
        if is_significant and (suggests_last != is_last_by_default or default_aspect < 3):
            return suggests_last
    if other_aspect == 1 and default_aspect >= 3:
        return not is_last_by_default
    if default_aspect < 3 and other_aspect > 1:
        return is_last_by_default
    explicit_shape = "H×W×1×T" if is_last_by_default else "(T, H, W, 1)"
    alternatives = f"{first:,} images of {middle} × {last} pixels or {last:,} of {first} × {middle}"
    raise LabError(f"{name} has shape {array.shape}, which may be {alternatives}. Save it as {explicit_shape}.")


def _unflatten_digits(name: str, array: AnyArray, origin: ArrayOrigin, is_emnist: bool) -> AnyArray | None:
    """Return `array` as (T, 28, 28) if each row or column is a flattened digit, else None.

    In flattened digits, elements 28 apart (vertical neighbours) differ less than adjacent rows of `array` do.
    """
    if MNIST_SIDE**2 not in array.shape:
        return None
    rows = array if array.shape[1] == MNIST_SIDE**2 else array.T
    digits = rows.reshape(-1, MNIST_SIDE, MNIST_SIDE)
    between, within = _measure_roughness(digits, 0), _measure_roughness(digits, 1)
    if is_emnist:
        return digits.swapaxes(1, 2)
    if len(rows) > 1 and not between * MIN_ROUGHNESS_RATIO > within > 0:
        return None
    if origin == "matlab":
        cause = f"{name} has shape {array.shape}, like flattened images, which may run by rows or by columns."
        raise LabError(f"{cause} Reshape it to 28×28×T.")
    # The rows of one image, and the frames of a movie, resemble their neighbours more than distant ones.
    is_smooth = 2 * between < _measure_roughness(digits[:: max(1, len(rows) // 7)], 0)
    if len(rows) > 1 and (is_smooth or between < MIN_ROUGHNESS_RATIO * within):
        cause = f"{name} has shape {array.shape}, which may be one image or {len(rows):,} flattened ones."
        raise LabError(f"{cause} Save it as {(1, *array.shape)} or {digits.shape}.")
    return digits


def _measure_roughness(array: AnyArray, axis: int) -> float:
    """Return the mean absolute difference between neighbours along `axis`, on an evenly spaced sample of `array`."""
    last_indices = [max(0, length - 1 - (index == axis)) for index, length in enumerate(array.shape)]
    indices = [np.unique(np.linspace(0, last, SAMPLES_PER_AXIS).astype(int)) for last in last_indices]
    values = np.nan_to_num(array[np.ix_(*indices)].astype(float), posinf=0, neginf=0)
    indices[axis] = np.minimum(indices[axis] + 1, array.shape[axis] - 1)
    return float(np.abs(np.nan_to_num(array[np.ix_(*indices)].astype(float), posinf=0, neginf=0) - values).mean())
