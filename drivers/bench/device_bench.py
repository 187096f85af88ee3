"""A bench that controls an SLM, a camera, and an optional shutter and power meters."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from drivers.bench.base import Bench, BenchTuning, Poll, RawExposure, RawFrame
from drivers.camera.base import Camera, ReportingCamera
from drivers.instruments.base import PowerMeter, Shutter
from drivers.slm.base import SLM
from drivers.slm.panel.geometry import Panel
from drivers.slm.panel.renderer import MaskRenderer
from drivers.types import BenchError, RawCounts, Real, Shape

# Design choices, which have not been validated on a physical bench.
DARK_FRAME_COUNT = 3
MAX_EXPOSURE_ATTEMPTS = 6
MAX_AUTO_EXPOSURE_S = 2.0  # limits the time until a bench without light is reported
TARGET_PEAK_FRACTION = 0.6  # auto-exposure puts the brightest speckle grains at this fraction of full scale
MIN_CLIP_LEVEL = 255  # raw counts, the maximum of an 8-bit converter
MIN_PLATEAU_PAIRS = 4  # adjacent pixel pairs at the maximum that indicate clipping; hot pixels are rarely adjacent
METER_READING_COUNT = 3
MIN_RELATIVE_POWER = 0.05  # relative to the power at tuning; a lower reading is an error


class DeviceBench(Bench):
    """Renders each mask, waits for the SLM to settle, and grabs a frame. It owns the devices, and closes them."""

    batch_size: int | None = 1  # a device failure then loses at most one frame

    def __init__(
        self,
        slm: SLM,
        camera: Camera,
        panel: Panel,
        input_shape: Shape,
        configured_tuning: BenchTuning,
        *,
        flatness: Real | None = None,
        shutter: Shutter | None = None,
        meter: PowerMeter | None = None,
        sample_meter: PowerMeter | None = None,
        check_laser: Callable[[], None] = lambda: None,
        camera_setup: Mapping[str, str | float | None] | None = None,
    ) -> None:
        """Take open devices. `configured_tuning.exposure_s` is None for auto-exposure.

        `meter` monitors the laser, and `sample_meter` is behind the sample. `check_laser` is called before each step.
        """
        self.slm, self.camera, self.shutter, self.meter = slm, camera, shutter, meter
        self.sample_meter, self.configured_tuning = sample_meter, configured_tuning
        self.camera_setup = self._configured_setup = camera_setup or {}
        self.panel, self.flatness, self.input_shape = panel, flatness, input_shape
        self.can_set_exposure = camera.exposure_s is not None
        self._renderer, self._check_laser = MaskRenderer(panel, input_shape, flatness), check_laser
        self._initial_exposure_s = min(camera.exposure_s or 0, 0.01)
        self.is_shutter_open = False if shutter else None
        self.apply_tuning(configured_tuning)

    def measure_frames(self, masks: Real, exposure: float = 1.0, *, raw: bool = False) -> tuple[Real, Real]:
        doses, frames = np.ones(len(masks)), []
        if self.can_set_exposure:
            doses *= self.get_dose(exposure, self._set_relative_exposure(exposure) / self._speckle_exposure_s)
        for index, frame in enumerate(self._iter_frames(masks, raw=raw)):
            if self._dark.shape not in ((1, 1), frame.shape):
                raise BenchError(f"The camera's frame has shape {frame.shape}, but the run's is {self._dark.shape}.")
            frames.append(np.subtract(frame, self._dark, dtype=np.float32))
            doses[index] *= self._read_relative_power()
        return np.stack(frames), doses

    def _iter_frames(self, masks: Real, *, raw: bool) -> Iterator[RawCounts]:
        """Yield the camera's frame of each of the (B, h, w) `masks`."""
        for mask in masks:
            self.display_mask(mask, raw=raw)
            yield self.camera.grab_frame()

    def capture_raw_frame(self, mask: Real | None, exposure_s: RawExposure) -> RawFrame:
        if mask is not None:
            self.display_mask(mask)
        if self.can_set_exposure and exposure_s is not None:
            start_s = self.configured_tuning.exposure_s or self._initial_exposure_s
            actual_s = self.camera.set_exposure(start_s if exposure_s == "auto" else exposure_s)
            if exposure_s == "auto":
                self._search_exposure(actual_s)
        frame = self.camera.grab_frame() if mask is None and exposure_s is None else self._grab_frames(1)[0]
        power_w = self.meter.read_power_w() if self.meter else None
        return RawFrame(frame.astype(np.float32), self._raw_full_scale, self.camera.exposure_s, power_w)

    def read_sample_meter(self, mask: Real) -> float:
        if not self.sample_meter:
            return super().read_sample_meter(mask)
        self.display_mask(mask)
        return self.sample_meter.read_power_w() / self._read_relative_power()

    def set_active_area(self, macro_px: int, corner_px: Shape) -> None:
        """Set the macropixel size and the active area's top left corner (y, x), in panel pixels."""
        self.panel = replace(self.panel, macro_px=macro_px, corner_px=corner_px)
        self._renderer = MaskRenderer(self.panel, self.input_shape, self.flatness)

    def set_shutter(self, is_open: bool) -> None:
        if not self.shutter:
            return super().set_shutter(is_open)
        self.is_shutter_open = True  # treated as open until the shutter confirms the new state
        self.shutter.set_open(is_open)
        self.is_shutter_open = is_open

    def display_mask(self, mask: Real, *, raw: bool = False) -> None:
        """Display an (h, w) `mask` and wait for the SLM to settle. `raw` is as in `measure_frames`."""
        self.slm.show_image(self._renderer.render_raw_mask(mask) if raw else self._renderer.render_mask(mask))
        self.wait_for_settling(self.tuning.settle_s or 0)

    def wait_for_settling(self, seconds: float) -> None:
        """Sleep for `seconds`. The emulator advances its clock instead."""
        if seconds:
            time.sleep(seconds)

    def count_tuning_frames(self, lag: int) -> int:
        return (MAX_EXPOSURE_ATTEMPTS + 1) * (1 + lag) + DARK_FRAME_COUNT - 1

    def tune_exposure(self, probe: Real, *, search: bool = False, poll: Poll = lambda: None) -> None:
        self.display_mask(probe)
        if self.can_set_exposure:
            exposure_s = self.camera.set_exposure(self.tuning.exposure_s or self._initial_exposure_s)
            search = search or (self.configured_tuning.exposure_s is None and self.tuning.dimming == 1)
            self.update_tuning(exposure_s=self._search_exposure(exposure_s, poll) if search else exposure_s)
            self._set_relative_exposure(1)
        bright_w = dark_w = self._read_mean_power_w()
        if self.shutter:
            self.set_shutter(False)
            dark, dark_w = np.median(self._grab_frames(DARK_FRAME_COUNT, poll), 0), self._read_mean_power_w()
            self.set_shutter(True)
        else:
            dark = np.full((1, 1), self._estimate_black_level(poll))
        if self.meter and bright_w <= 0:
            raise BenchError("The power meter reads no light. Check the laser, and that the meter is in its beam.")
        # A meter upstream of the shutter is still illuminated when the shutter is closed, so its offset is taken as 0.
        power_w = (dark_w if dark_w < bright_w / 2 else 0.0, bright_w) if self.meter else None
        clip_level = self.tuning.clip_level and self._raw_full_scale - float(np.median(dark))
        self.update_tuning(dark=dark.astype(np.float32), power_w=power_w, clip_level=clip_level)

    def apply_tuning(self, tuning: BenchTuning) -> None:
        super().apply_tuning(tuning)
        if isinstance(self.camera, ReportingCamera):
            self.camera.set_legacy_mode(tuning.is_legacy_camera)
            self.camera_setup = {**self._configured_setup, **self.camera.get_setup()}
        if tuning.curve != self._renderer.panel.curve:
            self._renderer = self._renderer.with_curve(tuning.curve)
        self._speckle_exposure_s = (tuning.exposure_s or self._initial_exposure_s) * tuning.dimming
        self._dark = np.zeros((1, 1), np.float32) if tuning.dark is None else tuning.dark
        self._dark_level = float(np.median(self._dark))
        self.nominal_full_scale = self.camera.full_scale - self._dark_level
        self._raw_full_scale = tuning.clip_level + self._dark_level if tuning.clip_level else self.camera.full_scale

    def begin_acquisition(self) -> None:
        self._check_laser()
        if self.shutter:
            self.set_shutter(True)

    def end_acquisition(self) -> None:
        if self.shutter:
            self.set_shutter(False)

    def close(self) -> None:
        """Close the shutter first, then release every other device even if one of them fails."""
        with ExitStack() as stack:
            for device in (self.slm, self.camera, self.meter, self.sample_meter):
                if device:
                    stack.callback(device.close)
            if self.shutter:
                self.shutter.close()
                self.is_shutter_open = False

    def _set_relative_exposure(self, factor: float) -> float:
        """Set the exposure to `factor` times the speckle exposure, and return the actual seconds."""
        return self.camera.set_exposure(factor * self._speckle_exposure_s)

    def _grab_frames(self, count: int, poll: Poll = lambda: None) -> list[RawCounts]:
        """Discard the lagging frames and return the next `count`. All of them are added to `tuning.frames`."""
        lag, frames = self.tuning.lag_frames, []
        for _ in range(lag + count):
            poll()
            frames.append(self.camera.grab_frame().copy())
        self.update_tuning(frames=self.tuning.frames + len(frames))
        return frames[lag:]

    def _search_exposure(self, exposure_s: float, poll: Poll = lambda: None) -> float:
        """Starting from `exposure_s`, search for the exposure that puts the peak at TARGET_PEAK_FRACTION."""
        for _ in range(MAX_EXPOSURE_ATTEMPTS):
            counts = self._grab_frames(1, poll)[0]
            if _has_plateau(counts) and counts.max() < 0.96 * self._raw_full_scale:
                self.update_tuning(clip_level=float(counts.max()) - self._dark_level)
            frame = counts / self._raw_full_scale
            # The minimum of adjacent pixels rejects hot pixels, because a speckle grain covers several pixels.
            peak, black = float(np.minimum(frame[:, 1:], frame[:, :-1]).max()), float(np.quantile(frame, 0.01))
            factor = 0.15 if peak >= 0.98 else min(30.0, (TARGET_PEAK_FRACTION - black) / max(peak - black, 1e-6))
            previous_s = exposure_s
            exposure_s = self.camera.set_exposure(min(exposure_s * max(factor, 0.15), MAX_AUTO_EXPOSURE_S))
            if exposure_s == previous_s and factor <= 0:
                raise BenchError("The camera's darkest pixels are near full scale. Lower its black level or gain.")
            if exposure_s == previous_s or (0.2 < peak < 0.98 and factor > 0.5):
                break
        return exposure_s

    def _estimate_black_level(self, poll: Poll) -> float:
        """Estimate the dark counts without a shutter, as the median of a frame at the minimum exposure.

        If that frame still contains light, use its darkest pixels instead.
        """
        is_short = self.can_set_exposure and self.camera.set_exposure(0) < self._speckle_exposure_s / 30
        frame = self._grab_frames(1, poll)[0]
        darkest_level, low, median, high = np.quantile(frame, [0.02, 0.1, 0.5, 0.9]).tolist()
        has_speckle = high - median > 2 * (median - low + 1)  # noise is symmetric, and speckle is skewed
        return float(median if is_short and not has_speckle else darkest_level)

    def _read_mean_power_w(self) -> float:
        return float(np.mean([self.meter.read_power_w() for _ in range(METER_READING_COUNT)])) if self.meter else 0.0

    def _read_relative_power(self) -> float:
        """Return the laser power relative to its value at tuning, or 1 without a meter."""
        if not (self.meter and self.tuning.power_w):
            return 1.0
        dark_w, bright_w = self.tuning.power_w
        if (relative_power := (self.meter.read_power_w() - dark_w) / (bright_w - dark_w)) < MIN_RELATIVE_POWER:
            cause = f"The power meter reads almost no light: under {MIN_RELATIVE_POWER:.0%} of the run's first reading."
            raise BenchError(f"{cause} Check the laser, and that the meter is in its beam.")
        return relative_power


def _has_plateau(frame: RawCounts) -> bool:
    """Return whether many of the raw (H, W) counts equal their maximum, which indicates that the converter clips."""
    peak = int(frame.max())
    is_peak = frame == peak
    if peak < MIN_CLIP_LEVEL or np.count_nonzero(is_peak[:, 1:] & is_peak[:, :-1]) < MIN_PLATEAU_PAIRS:
        return False
    if is_peak.all():
        return peak & (peak + 1) == 0  # a uniform frame at 2ⁿ - 1 is saturated, not dark
    lower_counts = frame[~is_peak]
    has_excess_at_peak = is_peak.sum() > 4 * np.count_nonzero(lower_counts == lower_counts.max())
    return bool(has_excess_at_peak and lower_counts.min() < 0.9 * peak)
