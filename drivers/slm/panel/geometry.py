"""The layout of masks on an SLM panel, and the conversion between phases and grey levels."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field

from drivers.types import Real, Shape

Modulation = Literal["phase", "amplitude"]
Packing = Literal["grey", "meadowlark", "santec"]
Surround = Literal["flat", "checkerboard"]
PhaseCurve = tuple[float, ...]  # non-decreasing radians, at evenly spaced grey levels from 0 to the maximum

TWO_PI = 2 * np.pi
MIN_PHASE_JUMP_RAD = 0.25  # a larger step between adjacent grey levels is a discontinuity of the curve
FULL_STROKE_THRESHOLD = 0.98  # a stroke of at least this fraction of 2π is treated as complete


def _validate_curve(curve: PhaseCurve) -> PhaseCurve:
    if (np.diff(curve) < 0).any() or not 1 <= curve[-1] - curve[0] <= 60:
        raise ValueError("it must list rising radians, at evenly spaced grey levels from 0 to the highest")
    return curve


MeasuredPhaseCurve = Annotated[PhaseCurve, Field(min_length=2, max_length=1024), AfterValidator(_validate_curve)]


@dataclass(frozen=True)
class Panel:
    """An SLM's layout and phase response. Runs store it, so the field names are part of the file format.

    Amplitude masks map linearly to grey levels on a panel without a grating, and otherwise to the grating's depth.
    """

    macro_px: int = 1  # panel pixels along each side of a macropixel
    bits: int = 8
    modulation: Modulation = "phase"
    shape: Shape | None = None  # None if the panel is exactly the active area, as for the emulator or a bench function
    corner_px: Shape = (0, 0)  # the active area's top left corner (y, x)
    grating_px: tuple[float, float] = (0, 0)  # the carrier grating's period along (y, x); 0 for none
    sign: int = 1  # multiplies the phase of the masks and the grating
    surround: Surround = "flat"  # the pattern outside the active area
    flatness: str | None = None  # a hash of the flatness map
    packing: Packing = "grey"  # the encoding of grey levels in the video signal
    curve: PhaseCurve | None = None  # None means a linear response with 2π over the full grey range

    @property
    def max_mask_value(self) -> float:
        """The largest value of a mask."""
        return TWO_PI if self.modulation == "phase" else 1.0

    @property
    def max_grey_level(self) -> int:
        return (1 << self.bits) - 1

    @property
    def has_grating(self) -> bool:
        return any(self.grating_px)

    @property
    def shifts_phase(self) -> bool:
        """Whether grey levels act as phases, which includes amplitude modulation by a grating."""
        return self.modulation == "phase" or self.has_grating

    @property
    def phase_span(self) -> float:
        """The difference between the maximum and minimum phase of all grey levels, in radians."""
        return float(self._compute_knots()[1][-1])

    @property
    def stroke(self) -> float:
        """The phase span relative to that of an ideal panel."""
        return self.phase_span / self.compute_ideal_phase(self.max_grey_level)

    @property
    def max_displayable_phase(self) -> float:
        """The largest accurate mask phase. It is 2π with a grating or flatness map, which wraps phases per pixel."""
        return TWO_PI if self.stroke >= FULL_STROKE_THRESHOLD or self.has_grating or self.flatness else self.phase_span

    def compute_ideal_phase(self, grey: float) -> float:
        """Return the radians of the level `grey` on a linear panel with a 2π range."""
        return grey * TWO_PI / (self.max_grey_level + 1)

    def convert_to_phases(self, greys: Real) -> Real:
        """Return the radians that the grey levels `greys` produce."""
        levels, curve = self._compute_knots()
        return np.asarray(np.interp((greys - levels[0]) % (self.max_grey_level + 1) + levels[0], levels, curve))

    def convert_to_grey_levels(self, phases: Real) -> Real:
        """Return the fractional grey levels whose phases are nearest to `phases`, in radians."""
        greys, curve = self._compute_knots()
        used = slice(int(curve.argmax()) + 1)  # a curve that reaches its maximum early is constant afterwards
        levels = np.interp(clip_phases(phases, curve[-1]), curve[used], greys[used])
        return np.asarray(levels % (self.max_grey_level + 1))

    def clip_to_displayable(self, masks: Real) -> Real:
        """Return `masks` with each phase replaced by the nearest that the panel can display."""
        max_phase = self.max_displayable_phase
        return clip_phases(masks, max_phase) if self.modulation == "phase" and max_phase < TWO_PI else masks

    def convert_to_commands(self, masks: Real) -> Real:
        """Return `masks` corrected by the phase curve, for software that maps 2π linearly to the full grey range."""
        if self.curve is None or self.modulation != "phase":
            return masks
        return (self.convert_to_grey_levels(masks) * self.compute_ideal_phase(1)).astype(np.float32)

    def convert_to_arrays(self, masks: Real) -> Real:
        """Return `masks` as they are exported: as commands if the lab's own code drives the panel, else unchanged."""
        return masks if self.shape else self.convert_to_commands(masks)

    def convert_from_arrays(self, masks: Real) -> Real:
        """Invert `convert_to_arrays`."""
        if self.shape or self.curve is None or self.modulation != "phase":
            return masks
        return self.convert_to_phases(masks / self.compute_ideal_phase(1)).astype(np.float32)

    def _compute_knots(self) -> tuple[Real, Real]:
        """Return grey levels and their phases relative to the first, for interpolation.

        If the curve has a discontinuity, the levels start after it and wrap around the end of the grey range.
        """
        curve = np.array(self.curve or (0, self.compute_ideal_phase(self.max_grey_level)))
        levels, steps = np.linspace(0, self.max_grey_level, len(curve)), np.diff(curve)
        period = TWO_PI * round(np.ptp(curve) / TWO_PI)
        is_table = len(curve) > max(self.max_grey_level, 100)
        # A wrap is one isolated step, whereas a steep curve has several large ones.
        has_wrap = is_table and steps.max() > max(MIN_PHASE_JUMP_RAD, 2 * np.sort(steps)[-2])
        if has_wrap and abs(period - np.ptp(curve)) < MIN_PHASE_JUMP_RAD:
            start = int(steps.argmax()) + 1
            levels = np.concatenate([levels[start:], levels[:start] + self.max_grey_level + 1])
            curve = np.concatenate([curve[start:], np.maximum(curve[:start] + period, curve[-1])])
        return levels, curve - curve[0]


def clip_phases(phases: Real, max_phase: float) -> Real:
    """Return the phases in [0, `max_phase`] that are nearest to `phases` modulo 2π."""
    half_gap = max(TWO_PI - max_phase, 0) / 2
    return np.asarray(((phases + half_gap) % TWO_PI - half_gap).clip(0, max_phase))
