"""Create test patterns and capture single frames. This module avoids torch, so that the live view starts quickly."""

from collections.abc import Mapping
from numbers import Real as RealNumber
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from app.errors import LabError
from app.files.imports.mask_arrays import convert_to_radians, has_grey_levels
from app.procedures.results import SnapshotResult
from drivers.bench.base import Bench, RawExposure
from drivers.types import AnyArray, Real, Shape

PatternName = Literal["flat", "checkerboard", "grating", "lens", "random"]
PATTERNS: tuple[PatternName, ...] = get_args(PatternName)
PERIOD_RANGE = (2, 1000)  # inputs
EXPOSURE_RANGE_S = (1e-6, 10.0)
SATURATION_LEVEL = 0.98  # of full scale
ROI_STEP_PX = 16  # most cameras accept an ROI in multiples of this


def create_pattern_mask(pattern: str, shape: Shape, period: float = 4, max_value: float = 2 * np.pi) -> Real:
    """Return the test `pattern` as a mask of `shape`, with values from 0 to `max_value` (1 for amplitudes).

    `period` is in inputs; for a lens it is the local period at the edge. Raises LabError if either is invalid.
    """
    if pattern not in PATTERNS:
        raise LabError(f"Unknown pattern {pattern!r}. Choose one of: {', '.join(PATTERNS)}.")
    if not PERIOD_RANGE[0] <= period <= PERIOD_RANGE[1]:
        raise LabError(f"A pattern's period must be {PERIOD_RANGE[0]} to {PERIOD_RANGE[1]:,} inputs, got {period}.")
    y, x = np.indices(shape)
    squared_radius = (y - (shape[0] - 1) / 2) ** 2 + (x - (shape[1] - 1) / 2) ** 2
    is_phase = max_value > 1
    fractions = {
        "flat": np.full(shape, 0 if is_phase else 1),
        "checkerboard": (2 * y // period + 2 * x // period) % 2 * (0.5 if is_phase else 1),
        "grating": x / period % 1,
        "lens": -squared_radius / (max(shape) * period) % 1,
        "random": np.random.default_rng(0).random(shape),
    }
    return np.asarray(max_value * fractions[pattern], np.float32)


def _read_mask(bench: Bench, pattern: ArrayLike, period: float) -> Real:
    """Return the (h, w) mask for `pattern`: one of PATTERNS at `period`, or an array in the units of `export`."""
    if isinstance(pattern, str):
        return create_pattern_mask(pattern, bench.input_shape, period, bench.panel.max_mask_value)
    expected = f"A mask must be a real array of shape {tuple(bench.input_shape)}, or one of: {', '.join(PATTERNS)}."
    try:
        values = np.asarray(pattern)
    except (ValueError, TypeError, RuntimeError) as error:
        raise LabError(f"{expected} This {type(pattern).__name__} is no array: {error}") from error
    if values.dtype.kind not in "buif" or values.shape not in (tuple(bench.input_shape), (1, *bench.input_shape)):
        raise LabError(f"{expected} Got {values.dtype} values of shape {values.shape}.")
    mask = values.reshape(bench.input_shape).astype(np.float32)
    if not np.isfinite(mask).all():
        raise LabError("The mask holds NaN or infinite values.")
    if bench.panel.modulation == "phase":
        if has_grey_levels(mask):
            raise LabError(f"The mask looks like grey levels, integers up to {mask.max():g}. Convert it to radians.")
        return bench.panel.convert_from_arrays(convert_to_radians(mask, None, "the mask"))
    if mask.min() < 0 or mask.max() > 1:
        raise LabError(f"Amplitudes run from 0 to 1, but the mask spans {mask.min():g} to {mask.max():g}.")
    return mask


def capture_snapshot(bench: Bench, pattern: ArrayLike | None, period: float, exposure_s: RawExposure) -> SnapshotResult:
    """Display `pattern`, capture one raw frame at `exposure_s`, and return it with its statistics.

    `pattern` is one of PATTERNS, an (h, w) mask, or None to leave the SLM unchanged. Raises LabError for bad arguments.
    """
    min_s, max_s = EXPOSURE_RANGE_S
    if not (isinstance(exposure_s, RealNumber) and min_s <= exposure_s <= max_s) and exposure_s not in (None, "auto"):
        raise LabError(f"The exposure must be {min_s:g} to {max_s:g} s, got {exposure_s!r}.")
    mask = None
    if pattern is not None:
        bench.apply_tuning(bench.configured_tuning)
        mask = bench.panel.clip_to_displayable(_read_mask(bench, pattern, period))
    raw_frame = bench.capture_raw_frame(mask, exposure_s)
    cleaned_frame = _remove_hot_pixels(raw_frame.frame)
    return SnapshotResult(
        **vars(raw_frame),
        emulated=bench.is_emulated,
        mean=float(raw_frame.frame.mean()),
        peak=float(cleaned_frame.max()),
        saturated_pixels=int((cleaned_frame >= SATURATION_LEVEL * raw_frame.full_scale).sum()),
        shutter_open=bench.is_shutter_open,
    )


def _remove_hot_pixels(frame: Real) -> Real:
    """Replace each pixel above twice its brightest neighbour with that neighbour. No speckle grain is that narrow."""
    padded = np.pad(frame, 1)
    vertical_max = np.maximum(padded[2:, 1:-1], padded[:-2, 1:-1])
    neighbour_max = np.maximum(vertical_max, np.maximum(padded[1:-1, 2:], padded[1:-1, :-2]))
    return np.where(frame > 2 * neighbour_max, neighbour_max, frame)


def compute_histogram(pixels: Real, full_scale: float) -> tuple[AnyArray, AnyArray]:
    """Return the counts and edges of 64 bins from 0 to `full_scale`. A large (H, W) array `pixels` is subsampled."""
    stride = 1 + int(pixels.size**0.5) // 512
    return np.histogram(pixels[::stride, ::stride].clip(0, full_scale), 64, (0, full_scale))


def compute_camera_roi(
    rows: slice, columns: slice, shape: tuple[int, ...], current_roi: Mapping[str, int] | None
) -> dict[str, int]:
    """Return the `camera.roi` setting that encloses `rows` and `columns` of a frame of `shape`.

    `current_roi` is the setting with which the frame was captured. The result is in sensor coordinates.
    """
    roi: dict[str, int] = {}
    axes = (columns, shape[1], "left_px", "width_px"), (rows, shape[0], "top_px", "height_px")
    for selection, side, offset_key, size_key in axes:
        start, stop, _ = selection.indices(side)
        stop = max(min(-(-stop // ROI_STEP_PX), side // ROI_STEP_PX) * ROI_STEP_PX, min(ROI_STEP_PX, side))
        start = max(min(start // ROI_STEP_PX * ROI_STEP_PX, stop - ROI_STEP_PX), 0)
        roi |= {offset_key: start + (current_roi or {}).get(offset_key, 0), size_key: stop - start}
    return roi
