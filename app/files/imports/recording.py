"""Read a lab's own recording of masks and frames. The frames are streamed twice: for statistics, and to store them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from app.errors import LabError
from app.files.formats.frames import MIN_FRAME_SIDE, ArraySource, FrameStream
from app.files.imports.mask_arrays import convert_to_radians, load_values
from app.files.imports.options import RecordingOptions
from app.files.imports.stack_layout import StackSource
from drivers.types import MAX_FRAME_SIDE, MAX_INPUT_SIDE, Real, Shape

MIN_DISTINCT_MASKS = 24
MAX_SAMPLED_PIXELS = 4096  # that represent each frame
PIXEL_SELECTION_FRAMES = 16  # the first frames, from which those pixels are selected
MAX_SAMPLES = 2**25  # over all frames
MIN_PHASE_SPAN = 3.2  # radians; masks that span less are assumed to be in other units
MAX_BINARY_COHERENCE = 0.98  # |mean of exp(2iφ)|, which is 1 if all phases are 0 or π


@dataclass(frozen=True)
class ImportedRecording:
    """K masks in memory, and the stream of their K frames."""

    masks: Real  # (K, h, w) radians; zero where `is_mask_valid` is false
    is_mask_valid: NDArray[np.bool_]  # (K,)
    frames: FrameStream
    dark: Real | None  # (H, W) counts
    value_span: float  # of the masks in radians, before they were wrapped


@dataclass(frozen=True)
class FrameStatistics:
    """Summary statistics of a recording's K frames, in camera counts."""

    is_valid: NDArray[np.bool_]  # (K,) false for a frame with NaN or infinite values
    samples: Real  # (K, n) counts at a sample of the illuminated pixels
    max_count: float
    mean_count: float
    masked_pixel_count: int  # pixels that are NaN in every frame
    worst_pixel: tuple[int, int]  # y and x of the other pixel that is NaN most often


def open_recording(
    masks: ArraySource, frames: ArraySource, dark: ArraySource | None, options: RecordingOptions
) -> ImportedRecording:
    """Read `masks` and the `dark` frames, and check them against the headers of `frames`, which are not read yet.

    Raises LabError if the counts differ, a shape is out of range, or the masks cannot determine a phase.
    """
    mask_layouts = StackSource(masks, "masks", options.input_shape, options.masks_key, options.order).list_layouts()
    frame_layouts = StackSource(frames, "frames", options.frame_shape, options.frames_key, options.order).list_layouts()
    pairs = [pair for pair in product(mask_layouts, frame_layouts) if pair[0].count == pair[1].count]
    mask_stack, frame_stack = pairs[0] if pairs else (mask_layouts[0], frame_layouts[0])
    if not pairs:
        raise LabError(
            f"There are {mask_stack.count:,} masks and {frame_stack.count:,} frames, read as {mask_stack.shape} and "
            f"{frame_stack.shape} each, but each mask needs exactly one frame. Remove any dark or warm-up frames, and "
            "the masks whose frames were dropped. Flattened arrays may need --input-shape or --frame-shape."
        )
    _check_sides(mask_stack, 2, MAX_INPUT_SIDE, " Pass one value for each macropixel, and pass the masks first.")
    _check_sides(frame_stack, MIN_FRAME_SIDE, MAX_FRAME_SIDE, "")

    values = load_values(mask_stack)
    is_valid = np.asarray(np.isfinite(values).all((1, 2)))
    values[~is_valid] = 0
    radians = convert_to_radians(values, options.two_pi_level, mask_stack.name)
    value_span = float(np.ptp(values)) * (2 * math.pi / options.two_pi_level if options.two_pi_level else 1)
    _check_phases(radians[is_valid], value_span, mask_stack.name)
    mean_dark = None if dark is None else _average_dark(dark, frame_stack.shape, options)
    return ImportedRecording(radians, is_valid, frame_stack, mean_dark, value_span)


def compute_frame_statistics(frames: FrameStream, report_progress: Callable[[float], None]) -> FrameStatistics:
    """Read `frames` once, in bounded memory. Raises LabError if every frame has non-finite values."""
    nan_counts, maxima, means, samples = [], [], [], []
    pixel_nan_counts, pixels, read_count = np.zeros(math.prod(frames.shape), np.int32), _select_pixels(frames), 0
    for block in frames.iter_blocks(allows_nan=True):
        counts = block.reshape(len(block), -1)
        if (is_nan := ~np.isfinite(counts)).any():
            counts = np.where(is_nan, 0, counts)
            pixel_nan_counts += is_nan.sum(0, dtype=np.int32)
        nan_counts.append(np.count_nonzero(is_nan, 1))
        maxima.append(counts.max(1))
        means.append(counts.mean(1))
        samples.append(counts[:, pixels])
        report_progress((read_count := read_count + len(block)) / frames.count)
    is_masked = pixel_nan_counts == frames.count
    is_valid = np.concatenate(nan_counts) == is_masked.sum()
    y, x = np.unravel_index(np.where(is_masked, 0, pixel_nan_counts).argmax(), frames.shape)
    if not is_valid.any() or is_masked.all():
        raise LabError(f"Cannot use {frames.name}: every frame holds NaN or infinite values.")
    max_count, mean_count = float(np.concatenate(maxima)[is_valid].max()), float(np.concatenate(means)[is_valid].mean())
    worst_pixel = int(y), int(x)
    return FrameStatistics(is_valid, np.concatenate(samples), max_count, mean_count, int(is_masked.sum()), worst_pixel)


def count_distinct_masks(masks: Real) -> int:
    """Return the number of different masks in the (K, h, w) `masks`."""
    return len({hash(mask.tobytes()) for mask in masks})


def _select_pixels(frames: FrameStream) -> NDArray[np.intp]:
    """Return the flat indices of a sample of the pixels that vary the most over the first frames."""
    first_frames: list[Real] = []
    for block in frames.iter_blocks(allows_nan=True):
        first_frames += list(block[: PIXEL_SELECTION_FRAMES - len(first_frames)])
        if len(first_frames) == PIXEL_SELECTION_FRAMES:
            break
    variation = np.nan_to_num(np.stack(first_frames), posinf=0, neginf=0).std(0, dtype=np.float64).ravel()
    weights = np.square(variation) + 1e-9 * np.square(variation).max() + 1e-300
    count = min(MAX_SAMPLED_PIXELS, MAX_SAMPLES // frames.count, len(weights))
    return np.sort(np.random.default_rng(0).choice(len(weights), count, replace=False, p=weights / weights.sum()))


def _check_sides(stack: FrameStream, min_side: int, max_side: int, advice: str) -> None:
    if not all(min_side <= side <= max_side for side in stack.shape):
        cause = f"each is {stack.shape[0]:,} × {stack.shape[1]:,}, and a side must be {min_side} to {max_side:,}"
        raise LabError(f"Cannot use {stack.name}: {cause}.{advice}")


def _check_phases(radians: Real, value_span: float, name: str) -> None:
    """Raise LabError if the masks `radians` are too few, are binary, or span too small a range for a fit."""
    if (count := count_distinct_masks(radians)) < MIN_DISTINCT_MASKS:
        cause = f"{count} are distinct and free of NaN, and a fit needs {MIN_DISTINCT_MASKS}"
        raise LabError(f"Cannot use {name}: {cause}.")
    sample = radians[:: max(1, len(radians) // 256)]
    if len(np.unique(sample)) <= 2 or (value_span > 1 and abs(np.exp(2j * sample).mean()) > MAX_BINARY_COHERENCE):
        cause = "they are binary, which leaves the sign of each pixel's phase undetermined"
        raise LabError(f"Cannot use {name}: {cause}. A recording needs three or more phase levels.")
    if value_span < MIN_PHASE_SPAN:
        advice = "Set --two-pi-level to the value that gives a phase of 2π, such as 1 for turns"
        cause = f"they span only {value_span:.3g} radians"
        raise LabError(f"Cannot use {name}: {cause}. {advice}, and leave it out for radians.")


def _average_dark(dark: ArraySource, shape: Shape, options: RecordingOptions) -> Real:
    stack = StackSource(dark, "dark frames", shape, None, options.order).list_layouts()[0]
    total = sum(block.sum(0, dtype=np.float64) for block in stack.iter_blocks(allows_nan=True))
    return np.asarray(np.nan_to_num(total / stack.count, posinf=0, neginf=0), np.float32)
