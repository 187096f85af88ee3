"""Read a user's SLM masks as radians. Values that may be either radians or grey levels are rejected."""

import math

import numpy as np

from app.errors import LabError
from app.files.formats.frames import MAX_FRAME_COUNT, ArraySource, FrameStream
from app.files.imports.stack_layout import StackSource
from app.files.resource_limits import check_free_memory
from app.files.runs.manifest import ImportRecord
from drivers.slm.panel.geometry import TWO_PI, Modulation
from drivers.types import Real, Shape

MAX_INTEGER_RADIANS = 7  # integer masks with larger values are grey levels
MAX_RADIAN_SPAN = 4 * TWO_PI  # masks that span more may be unwrapped radians, grey levels or degrees


def read_masks(
    source: ArraySource, shape: Shape, modulation: Modulation, two_pi_level: float | None, record: ImportRecord | None
) -> Real:
    """Return the masks in `source` as (T, *`shape`) radians, or as amplitudes if that is the `modulation`.

    `two_pi_level` is the value that gives a phase of 2π, or None for radians. The run's import `record` supplies the
    order of flattened masks, and the level for masks in the units of its recording. Raises LabError if the masks are
    invalid or their units are ambiguous.
    """
    if two_pi_level is not None and (modulation != "phase" or not 0 < two_pi_level < math.inf):
        raise LabError(f"--two-pi-level must be positive, and is for phase masks. Got {two_pi_level:g}.")
    stack = StackSource(source, "masks", shape, None, record.order if record else "rows").list_layouts()[0]
    values = load_values(stack)
    if not (is_finite := np.isfinite(values).all((1, 2))).all():
        raise LabError(f"Mask {is_finite.argmin()} of {stack.name} holds NaN or infinite values.")
    if modulation == "amplitude":
        if values.min() < 0 or values.max() > 1:
            raise LabError(f"Amplitudes must be 0 to 1, but {stack.name} span {values.min():g} to {values.max():g}.")
        return values
    if two_pi_level is None and record and record.two_pi_level and _has_level_units(values, record.two_pi_level):
        two_pi_level = record.two_pi_level
    radians = convert_to_radians(values, two_pi_level, stack.name)
    if two_pi_level is None and np.ptp(values) > MAX_RADIAN_SPAN:
        cause = f"they span {np.ptp(values):.4g}, so they may be grey levels or degrees"
        advice = "Set --two-pi-level to the value that gives a phase of 2π, or wrap them if they are radians."
        raise LabError(f"Cannot use {stack.name}: {cause}. {advice}")
    return radians


def _has_level_units(values: Real, two_pi_level: float) -> bool:
    """Return whether `values` are in the units of `two_pi_level`, and not radians."""
    peak = np.abs(values).max()
    if two_pi_level < TWO_PI:
        return bool(peak <= two_pi_level)
    return bool(peak > 2 * TWO_PI or (values == np.rint(values)).all())


def load_values(stack: FrameStream) -> Real:
    """Return all of `stack` as float32, including any NaN. Raises LabError if it exceeds the count or memory limit."""
    if stack.count > MAX_FRAME_COUNT:
        raise LabError(f"Cannot use {stack.name}: there are {stack.count:,}, and the limit is {MAX_FRAME_COUNT:,}.")
    check_free_memory(16 * stack.count * math.prod(stack.shape), stack.name, "Use fewer at a time.")
    return np.concatenate(list(stack.iter_blocks(allows_nan=True)))


def has_grey_levels(values: Real) -> bool:
    """Return whether `values` are all integers, and too large to be radians."""
    return bool(np.abs(values).max() > MAX_INTEGER_RADIANS and (values == np.rint(values)).all())


def convert_to_radians(values: Real, two_pi_level: float | None, name: str) -> Real:
    """Return finite `values` as radians from 0 to 2π. `name` describes them in errors."""
    if two_pi_level is None and has_grey_levels(values):
        cause = f"they look like grey levels, integers from {values.min():g} to {values.max():g}"
        advice = "Set --two-pi-level to the level that gives a phase of 2π, or convert them to radians."
        raise LabError(f"Cannot use {name}: {cause}. {advice}")
    radians = values * np.float32(TWO_PI / two_pi_level if two_pi_level else 1)
    # A command of exactly 2π is kept, since on an SLM with a wrong stroke it differs from 0.
    return np.where((radians < 0) | (radians > np.float32(TWO_PI)), radians % np.float32(TWO_PI), radians)
