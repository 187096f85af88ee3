"""Settings of the emulated bench. The defaults are the `quick` preset, which includes realistic imperfections.

Field names are configuration keys, and docs/configuration.md describes them.
"""

import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from drivers.bench.base import BenchSettings
from drivers.slm.panel.geometry import Modulation
from drivers.types import BenchError, FrameSide, InputSide, Settings

MAX_MODES = 8000
MAX_BEND = 2.0  # at this bend, the simulated fiber's speckle is fully decorrelated

EMULATOR_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "quick": {},
    "paper": {"fiber": {"core_um": 50}, "slm": {"input_shape": (51, 51)}, "camera": {"frame_shape": (100, 100)}},
    "large": {"fiber": {"core_um": 105}, "slm": {"input_shape": (110, 110)}, "camera": {"frame_shape": (210, 210)}},
}


def validate_bend(amount: float, bend_range: tuple[float, float]) -> None:
    """Raise BenchError if `amount` is outside `bend_range` (minimum, maximum)."""
    low, high = bend_range
    if not low <= amount <= high:
        raise BenchError(f"This fiber's bend runs from {low:g} to {high:g}, and cannot be {amount:g}.")


class FiberSettings(Settings):
    """The geometry, the polarisation mixing and the drift of the simulated fiber."""

    profile: Literal["step", "graded"] = "step"
    core_um: float = Field(default=25, gt=0)
    na: float = Field(default=0.22, gt=0, le=0.6)
    wavelength_nm: float = Field(default=532, ge=200, le=5000)
    length_m: float = Field(default=0.75, gt=0, le=1000)
    bends: int = Field(default=8, ge=2, le=100)
    bend_radius_m: float | None = Field(default=0.03, ge=0.002)
    drift_time_s: float | None = Field(default=3600, gt=0)
    polarisation_mixing: float = Field(default=1, ge=0, le=1)

    @property
    def wavelength_um(self) -> float:
        return self.wavelength_nm / 1000

    @property
    def v_number(self) -> float:
        """The normalized frequency V. A step-index core guides about V²/4 modes per polarisation."""
        return math.pi * self.core_um * self.na / self.wavelength_um

    @model_validator(mode="after")
    def _validate_mode_count(self) -> Self:
        mode_count = self.v_number**2 / (4 if self.profile == "step" else 8)
        if not 2.25 <= mode_count <= MAX_MODES:
            raise ValueError(f"this fiber has about {mode_count:,.0f} modes, outside 3 to {MAX_MODES:,}")
        return self


class MatrixSettings(Settings):
    """A file of measured transmission matrices, which replaces the simulated fiber."""

    file: Path
    key: str | None = None
    step: int = Field(default=0, ge=0)
    frames_per_step: int | None = Field(default=None, ge=1)
    there_and_back: bool = False
    input_shape: tuple[InputSide, InputSide] | None = None
    frame_shape: tuple[FrameSide, FrameSide] | None = None
    order: Literal["rows", "columns"] = "rows"
    input_polarisation: Literal[0, 1] = 0


class EmulatedSLMSettings(Settings):
    """The SLM's geometry and response."""

    input_shape: tuple[InputSide, InputSide] = (26, 26)
    macro_px: int = Field(default=2, ge=1, le=16)
    bits: int = Field(default=8, ge=1, le=16)
    modulation: Modulation = "phase"
    unmodulated: float = Field(default=0.02, ge=0, le=1)
    stroke: float = Field(default=1, ge=0, le=4)
    gamma: float = Field(default=1, ge=0.3, le=3)
    response_s: float = Field(default=0, ge=0, le=10)
    crosstalk: float = Field(default=0.03, ge=0, le=0.8)
    flicker: float = Field(default=0.005, ge=0, le=0.3)


class LaunchSettings(Settings):
    """The optics between the SLM and the fiber, including their misalignment."""

    plane: Literal["image", "fourier"] = "image"
    span: float = Field(default=1.1, ge=0.1, le=4)
    beam_radius: float | None = Field(default=1.3, gt=0)
    offset_um: tuple[float, float] = (1.0, -0.7)
    tilt_deg: tuple[float, float] = (-0.8, 1.2)
    defocus_um: float = 8.0
    laser_noise: float = Field(default=0.01, ge=0, le=0.5)
    linewidth_ghz: float = Field(default=1.5, ge=0, le=1000)
    pointing_jitter_deg: float = Field(default=0.01, ge=0, le=5)


class EmulatedCameraSettings(Settings):
    """The camera's geometry, noise and latency."""

    frame_shape: tuple[FrameSide, FrameSide] = (50, 50)
    span: float = Field(default=1.15, ge=0.1, le=20)
    offset_px: tuple[float, float] = (0.6, -0.9)
    pixel_blur: bool = True
    photons_per_s: float = Field(default=1e5, ge=0, le=1e12)
    exposure_s: float | None = Field(default=None, gt=0)
    frame_s: float = Field(default=0.05, ge=0)
    bits: int = Field(default=12, ge=8, le=16)
    full_well_e: float = Field(default=10_000, gt=0, le=1e12)
    read_noise_e: float = Field(default=3, ge=0)
    black_level: float = Field(default=0.02, ge=0, le=0.5)
    hot_pixels: float = Field(default=0.001, ge=0, le=0.05)
    buffered_frames: int = Field(default=0, ge=0, le=10)
    late_frames: int = Field(default=0, ge=0, le=10)
    polariser: bool | Literal["splitter", "phase-screen"] = True
    extinction_ratio: float | None = Field(default=500, ge=1)
    defocus_um: float = Field(default=2, ge=-200, le=200)
    jitter_px: float = Field(default=0.02, ge=0, le=10)
    fringes: float = Field(default=0.02, ge=0, le=0.9)


class EmulatorSettings(BenchSettings):
    """The `bench` section for `driver: emulator`. Explicit values override those of the `preset`."""

    driver: Literal["emulator"] = "emulator"
    preset: Literal["quick", "paper", "large"] = "quick"
    seed: int = Field(default=0, ge=0)
    settle_s: float = Field(default=0, ge=0, le=10)
    bend: float = Field(default=0, ge=-1e6, le=1e6)
    fiber: FiberSettings = FiberSettings()
    matrix: MatrixSettings | None = None
    slm: EmulatedSLMSettings = EmulatedSLMSettings()
    launch: LaunchSettings = LaunchSettings()
    camera: EmulatedCameraSettings = EmulatedCameraSettings()

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        merged = dict(values)
        for section, defaults in EMULATOR_PRESETS.get(str(values.get("preset")), {}).items():
            overrides = values.get(section) or {}
            merged[section] = defaults | overrides if isinstance(overrides, dict) else overrides
        return merged
