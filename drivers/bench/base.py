"""The interface of every bench: it displays SLM masks and returns dark-subtracted camera frames.

Shapes: B masks of (h, w) macropixels give B frames of (H, W) camera pixels. The speckle exposure is the exposure that
suits a random mask. A frame's dose is its exposure time multiplied by laser power, relative to a speckle frame's.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import Field

from drivers.instruments.base import PowerMeter
from drivers.slm.panel.geometry import MeasuredPhaseCurve, Panel, PhaseCurve
from drivers.types import BenchError, Real, Settings, Shape

MAX_LAG_FRAMES = 16
NO_SAMPLE_METER_MESSAGE = "This bench has no meter behind the sample (bench.sample_meter). Sum the camera instead."
ExposureResponse = tuple[tuple[float, float], ...]  # (requested exposure, measured dose), in descending order
RawExposure = float | Literal["auto"] | None  # in seconds; None keeps the camera's current exposure
Poll = Callable[[], None]  # raises an exception to cancel the operation that calls it


class BenchSettings(Settings):
    """The keys common to every `bench` section. The `check` command measures them."""

    lag_frames: int = Field(default=0, ge=0, le=MAX_LAG_FRAMES)
    phase_curve: MeasuredPhaseCurve | None = None

    @property
    def phase_curve_key(self) -> str:
        """The dotted key, relative to `bench`, under which a measured phase curve is saved."""
        return "phase_curve"

    def create_tuning(self, curve: PhaseCurve | None, **fields: Any) -> "BenchTuning":
        """Return the initial tuning, with the configured `lag_frames`, the phase `curve` and the other `fields`."""
        return BenchTuning(curve=curve, lag_frames=self.lag_frames, **fields)


@dataclass(frozen=True)
class BenchTuning:
    """The adjustable state of a bench. A run records it, so that all of its frames have the same scale."""

    frames: int = 0  # the number of frames acquired for tuning
    exposure_s: float | None = None
    dimming: float = 1.0  # the speckle exposure, as a fraction of `exposure_s` or of a bench function's own exposure
    dark: Real | None = None  # dark counts, of shape (H, W) or (1, 1)
    power_w: tuple[float, float] | None = None  # the power meter's (dark, illuminated) readings
    curve: PhaseCurve | None = None
    lag_frames: int = 0  # the delay, in frames, between a mask and the first frame that shows it
    settle_s: float | None = None  # the delay after each mask; None if the bench has no such setting
    is_legacy_camera: bool = False  # the run was recorded by 0.8 or earlier, which reset fewer camera features
    clip_level: float | None = None  # measured counts above dark at saturation, if not the nominal full scale
    exposure_response: ExposureResponse | None = None  # measured by each step, if dose is not linear in exposure


@dataclass(frozen=True)
class RawFrame:
    """A frame without dark subtraction, for the live view. The field names are keys of the snapshot result."""

    frame: Real  # (H, W) counts
    full_scale: float
    exposure_s: float | None = None
    power_w: float | None = None


class Bench(ABC):
    """An SLM and a camera, with a fiber between them. Methods raise BenchError if a device fails."""

    input_shape: Shape
    panel: Panel
    flatness: Real | None = None  # the panel's flatness correction, in radians per panel pixel
    nominal_full_scale: float  # counts above dark at saturation, according to the config or the camera
    configured_tuning: BenchTuning  # the initial tuning, from the config
    tuning: BenchTuning
    camera_setup: Mapping[str, str | float | None] = {}  # settings other than exposure that affect the counts
    is_emulated: bool = False
    can_set_exposure: bool = False
    sample_meter: PowerMeter | None = None
    is_shutter_open: bool | None = None  # None if there is no shutter
    batch_size: int | None = None  # masks per call of `measure_frames`, if the bench requires a fixed number
    reuses_buffer: bool = False  # frames of one call overwrite each other, so `batch_size` was set to 1

    @property
    def full_scale(self) -> float:
        """The counts above dark at which a pixel clips."""
        return self.tuning.clip_level or self.nominal_full_scale

    def get_dose(self, exposure: float, reported_dose: float) -> float:
        """Return the dose that `exposure` was measured to give, or `reported_dose` if no measurement contradicts it."""
        if not (response := self.tuning.exposure_response):
            return reported_dose
        requested, measured = np.log(response[::-1]).T
        return float(np.exp(np.interp(np.log(exposure), requested, measured)))

    @abstractmethod
    def measure_frames(self, masks: Real, exposure: float = 1.0, *, raw: bool = False) -> tuple[Real, Real]:
        """Display (B, h, w) `masks`, and return (B, H, W) counts above dark and the (B,) doses.

        `exposure` is a multiple of the speckle exposure. If `raw`, the masks are uncorrected grey levels, scaled so
        that 2π is the full range. The frames lag behind the masks by `tuning.lag_frames`.
        """

    @abstractmethod
    def capture_raw_frame(self, mask: Real | None, exposure_s: RawExposure) -> RawFrame:
        """Display an (h, w) `mask` and capture one frame. An argument that is None keeps its current setting."""

    def read_sample_meter(self, mask: Real) -> float:
        """Return the watts behind the sample for an (h, w) `mask`, corrected to the laser power at tuning."""
        raise BenchError(NO_SAMPLE_METER_MESSAGE)

    def set_shutter(self, is_open: bool) -> None:
        """Open the shutter if `is_open`, else close it."""
        raise BenchError("This bench has no shutter.")

    def count_tuning_frames(self, lag: int) -> int:
        """Return the maximum number of frames that `tune_exposure` acquires with a lag of `lag` frames."""
        return 0

    def tune_exposure(self, probe: Real, *, search: bool = False, poll: Poll = lambda: None) -> None:  # noqa: B027
        """Measure the speckle exposure, dark level and laser power with the (h, w) random mask `probe`.

        An exposure that is set in the config is kept, unless `search` is true. `poll` is called before each frame.
        """

    def apply_tuning(self, tuning: BenchTuning) -> None:
        """Make `tuning` the bench's current state, without acquiring a frame."""
        self.tuning, self.panel = tuning, replace(self.panel, curve=tuning.curve)

    def update_tuning(self, **changes: Any) -> None:
        """Apply the current tuning with the BenchTuning fields in `changes` replaced."""
        self.apply_tuning(replace(self.tuning, **changes))

    def read_clock_s(self) -> float:
        """Return monotonic seconds. The emulator returns simulated time."""
        return time.perf_counter()

    def begin_acquisition(self) -> None:  # noqa: B027
        """Check the laser and open the shutter before a step. This never turns a laser on."""

    def end_acquisition(self) -> None:  # noqa: B027
        """Close the shutter after a step."""

    def close(self) -> None:  # noqa: B027
        """Close the shutter, and release the devices."""
