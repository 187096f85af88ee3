"""Render masks to full-panel SLM images, for display and for export.

Phases are uint16 fractions of 2π, so that addition wraps by overflow and one lookup table gives the pixel value.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from drivers.slm.panel.geometry import TWO_PI, Packing, Panel
from drivers.types import AnyArray, Complex, Real, Shape, SlmImage

PHASE_STEP_COUNT = 2**16
_PI, _MAX_PHASE = PHASE_STEP_COUNT // 2, PHASE_STEP_COUNT - 1  # in fixed point
FixedPointPhases = NDArray[np.uint16]
_DEPTHS = np.linspace(0, 1, 257)  # grating depths, as fractions of 2π, at which diffraction efficiency is tabulated


class MaskRenderer:
    """Renders into one reused buffer, so each returned image is valid only until the next call."""

    def __init__(self, panel: Panel, input_shape: Shape, flatness: Real | None = None) -> None:
        """Precompute the tables for masks of `input_shape`. `flatness` is the (H, W) correction map, in radians."""
        self.panel, self._flatness = panel, flatness
        rows, columns = (side * panel.macro_px for side in input_shape)
        (top, left), shape = panel.corner_px, panel.shape or (rows, columns)
        self._area = np.s_[top : top + rows, left : left + columns]

        self._pixel_values = _pack_grey_levels(panel.packing, panel.bits)
        greys = panel.convert_to_grey_levels((np.arange(PHASE_STEP_COUNT) + 0.5) * (TWO_PI / PHASE_STEP_COUNT))
        self._lookup_table = self._pixel_values.take(np.rint(greys).astype(int), mode="wrap")
        y, x = np.ogrid[: shape[0], : shape[1]]
        correction = np.broadcast_to(_to_fixed_point(np.zeros(1) if flatness is None else flatness), shape)
        surround = ((y + x) % 2 * _PI).astype(np.uint16) if panel.surround == "checkerboard" else np.uint16(0)
        self._image: SlmImage = self._lookup_table[correction + surround]
        slopes = [TWO_PI / period if period else 0.0 for period in panel.grating_px]
        # With an integer period, some pixels fall exactly on the 2π wrap. The offset makes their rounding consistent.
        self._grating = _to_fixed_point(panel.sign * (slopes[0] * y + slopes[1] * x)[self._area] + 1e-6)
        self._correction = correction[self._area].copy()
        self._static_phases = self._grating + self._correction

    def with_curve(self, curve: tuple[float, ...] | None) -> "MaskRenderer":
        """Return a new renderer that uses the phase `curve`."""
        input_shape = len(self._grating) // self.panel.macro_px, self._grating.shape[1] // self.panel.macro_px
        return MaskRenderer(replace(self.panel, curve=curve), input_shape, self._flatness)

    def render_mask(self, mask: Real | Complex) -> SlmImage:
        """Return the image of an (h, w) `mask`: radians, amplitudes in [0, 1], or complex fields with |z| <= 1."""
        panel = self.panel
        if np.iscomplexobj(mask):
            return self._render_by_depth(np.abs(mask), np.angle(mask))
        values = np.asarray(mask, float)
        if not panel.shifts_phase:
            greys = np.rint(values.clip(0, 1) * panel.max_grey_level).astype(int)
            return self._fill_macropixels(self._pixel_values[greys])
        if panel.modulation == "amplitude":
            return self._render_by_depth(values, np.zeros_like(values))
        phases = _to_fixed_point(values if panel.sign > 0 else panel.max_displayable_phase - values)
        if not panel.has_grating and self._flatness is None:
            return self._fill_macropixels(self._lookup_table[phases])
        # One row of macropixels at a time fits in the CPU cache.
        bands = self._get_active_bands(), self._split_bands(self._static_phases), self._expand_rows(phases)
        for output, static, row in zip(*bands, strict=True):
            output[:] = self._lookup_table.take(static + row)
        return self._image

    def render_raw_mask(self, mask: Real) -> SlmImage:
        """Return the image of an (h, w) `mask` of uncorrected grey levels, scaled so that 2π is the full range.

        This is for measuring the phase response. With a carrier grating, the level fills half of each period and level
        0 fills the other half, so the first order is proportional to exp(iθ) - 1, where θ is the level's phase.
        """
        greys = np.rint(mask / self.panel.compute_ideal_phase(1)).astype(int).clip(0, self.panel.max_grey_level)
        self._fill_macropixels(self._pixel_values[greys])
        if self.panel.has_grating:
            self._image[self._area][self._grating >= _PI] = self._pixel_values[0]
        return self._image

    def _fill_macropixels(self, pixel_values: SlmImage) -> SlmImage:
        """Fill each macropixel with its value in the (h, w) array `pixel_values`."""
        self._get_active_bands()[:] = self._expand_rows(pixel_values)
        return self._image

    def _render_by_depth(self, amplitude: Real, phase: Real) -> SlmImage:
        """Encode (h, w) `amplitude` as the depth of the blazed grating, and `phase` as its offset.

        A sawtooth of depth 2πd diffracts sinc(1 - d) of the field into the first order. It is scaled about its
        midpoint, so that the depth does not change the phase of that order.
        """
        if not self.panel.has_grating:
            raise ValueError("A phase panel needs a grating to show amplitudes.")
        depths = np.rint(np.interp(amplitude, np.sinc(1 - _DEPTHS), _DEPTHS) * _MAX_PHASE).astype(np.uint16)
        inputs = map(self._expand_rows, (_to_fixed_point(self.panel.sign * phase), depths, (_MAX_PHASE - depths) // 2))
        fixed = self._get_active_bands(), self._split_bands(self._grating), self._split_bands(self._correction)
        for output, grating, correction, phases, depth, offset in zip(*fixed, *inputs, strict=True):
            sawtooth = (np.multiply(grating + phases, depth, dtype=np.uint32) >> 16).astype(np.uint16)
            sawtooth += offset
            sawtooth += correction
            output[:] = self._lookup_table.take(sawtooth)
        return self._image

    def _get_active_bands(self) -> SlmImage:
        return self._split_bands(self._image[self._area])

    def _split_bands(self, pixels: AnyArray) -> AnyArray:
        """Return a view of the active area's `pixels` with shape (h, macro_px, columns)."""
        return pixels.reshape(-1, self.panel.macro_px, pixels.shape[1])

    def _expand_rows(self, inputs: AnyArray) -> AnyArray:
        """Repeat (h, w) macropixel values along x, to shape (h, 1, columns)."""
        return inputs.repeat(self.panel.macro_px, 1)[:, None]


def _to_fixed_point(phases: Real) -> FixedPointPhases:
    return np.asarray(np.floor(phases * (PHASE_STEP_COUNT / TWO_PI)).astype(np.int64), np.uint16)


def _pack_grey_levels(packing: Packing, bits: int) -> SlmImage:
    """Return the pixel value in the video signal for each grey level."""
    level = np.arange(2**bits, dtype=np.uint32)
    if packing == "grey":
        return level.astype(np.uint8 if bits <= 8 else np.uint16)
    if packing == "santec":
        return np.asarray(0xFF000000 | (level >> 7) << 21 | (level >> 4 & 7) << 13 | (level & 15) << 4)
    return np.asarray(0xFF000000 | (level >> 2) << 16 | level & 3)
