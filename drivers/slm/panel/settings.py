"""The `panel` section of the config: a physical SLM's format, active area and calibration."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from drivers.slm.panel.calibration_files import read_flatness, read_lut
from drivers.slm.panel.geometry import TWO_PI, MeasuredPhaseCurve, Modulation, Packing, Panel, PhaseCurve, Surround
from drivers.slm.panel.phase_units import PhaseUnit
from drivers.types import Real, Settings, Shape

MAX_PANEL_SIDE = 8192
PanelSide = Annotated[int, Field(ge=2, le=MAX_PANEL_SIDE)]


class PanelFormat(NamedTuple):
    """A panel's (rows, columns), and the encoding of its grey levels in the video signal."""

    shape: Shape
    packing: Packing = "grey"


PANEL_PRESETS = {
    "holoeye-pluto": PanelFormat((1080, 1920)),
    "holoeye-gaea": PanelFormat((2160, 3840)),
    "holoeye-gaea-4160": PanelFormat((2464, 4160)),
    "meadowlark-1152": PanelFormat((1152, 1920)),
    "meadowlark-1200": PanelFormat((1200, 1920)),
    "meadowlark-1200-10bit": PanelFormat((1200, 1920), "meadowlark"),
    "hamamatsu": PanelFormat((1024, 1272)),
    "santec-slm200": PanelFormat((1200, 1920), "santec"),
}


class WavelengthSettings(Settings):
    """The calibration at one wavelength. `grey_2pi` is the grey level that gives a phase of 2π."""

    grey_2pi: float | None = Field(default=None, ge=16, le=4096)
    lut: Path | None = None
    flatness: Path | None = None

    @model_validator(mode="after")
    def _check_single_curve(self) -> Self:
        if self.grey_2pi and self.lut:
            raise ValueError("give grey_2pi or lut, not both")
        return self


class MeasuredWavelengthSettings(WavelengthSettings):
    """An entry of `panel.wavelengths`. A measured `phase_curve` overrides `grey_2pi` and `lut`."""

    phase_curve: MeasuredPhaseCurve | None = None


class PanelSettings(WavelengthSettings):
    """A panel's settings. Pairs are (y, x). The calibration is given either here or under each of `wavelengths`."""

    preset: str | None = None
    shape: tuple[PanelSide, PanelSide] | None = None
    packing: Packing | None = None
    macro_px: int | None = Field(default=None, ge=1, le=MAX_PANEL_SIDE)
    centre_px: tuple[float, float] | None = None
    grating_px: tuple[float, float] = (0, 0)
    surround: Surround = "flat"
    phase_sign: Literal[1, -1] = 1
    flatness_sign: Literal[1, -1] = 1
    lut_unit: PhaseUnit | None = None
    wavelength_nm: float | None = Field(default=None, gt=0)
    wavelengths: dict[float, MeasuredWavelengthSettings] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _normalize_preset(cls, values: Any) -> Any:
        has_preset = isinstance(values, dict) and isinstance(values.get("preset"), str)
        return values | {"preset": values["preset"].lower()} if has_preset else values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.preset not in PANEL_PRESETS and (self.preset or not self.shape):
            raise ValueError(f"give its shape as [rows, columns], or one of these presets: {', '.join(PANEL_PRESETS)}")
        if any(0 < abs(period) < 3 for period in self.grating_px):
            raise ValueError("a blazed grating needs a period of 3 pixels or more, or 0 for none")
        if self.wavelengths and self.wavelength_nm not in self.wavelengths:
            raise ValueError(f"set wavelength_nm to one of {', '.join(f'{nm:g}' for nm in self.wavelengths)}")
        if self.wavelengths and (self.grey_2pi or self.lut or self.flatness):
            raise ValueError("with `wavelengths`, give grey_2pi, lut and flatness under each wavelength")
        return self

    @property
    def format(self) -> PanelFormat:
        """The preset's format, overridden by `shape` and `packing`."""
        default = PANEL_PRESETS[self.preset] if self.preset else PanelFormat((0, 0))
        return PanelFormat(self.shape or default.shape, self.packing or default.packing)

    def compute_active_area(self, input_shape: Shape) -> tuple[int, Shape]:
        """Return the macropixel size and the top left corner (y, x) for masks of `input_shape`, in panel pixels.

        By default the area is centred and as large as possible. Raises ValueError if it extends beyond the panel.
        """
        shape = self.format.shape
        centre = self.centre_px or (shape[0] / 2, shape[1] / 2)
        max_size = [2 * min(middle, side - middle) for middle, side in zip(centre, shape, strict=True)]
        macro_px = self.macro_px or max(1, int(min(max_size[0] / input_shape[0], max_size[1] / input_shape[1])))
        size = [macro_px * count for count in input_shape]
        if size[0] > max_size[0] + 1 or size[1] > max_size[1] + 1 or size[0] > shape[0] or size[1] > shape[1]:
            raise ValueError(
                f"the active area of {size[0]} × {size[1]} pixels around [{centre[0]:g}, {centre[1]:g}] leaves the "
                f"panel of {shape[0]} rows and {shape[1]} columns. Change input_shape, macro_px or centre_px"
            )
        top, left = (int(max(middle - side / 2, 0)) for middle, side in zip(centre, size, strict=True))
        return macro_px, (top, left)

    def build_panel(
        self, input_shape: Shape, modulation: Modulation, measured_curve: PhaseCurve | None, config_directory: Path
    ) -> tuple[Panel, Real | None]:
        """Read the calibration files, and return the Panel and its (H, W) flatness map in radians, if any.

        `measured_curve` overrides the vendor's calibration. Relative paths start from `config_directory`.
        """
        shape, packing = self.format
        bits = 8 if packing == "grey" else 10
        calibration = self.wavelengths.get(self.wavelength_nm or 0, self)
        curve: PhaseCurve | None = (0, TWO_PI * (2**bits - 1) / calibration.grey_2pi) if calibration.grey_2pi else None
        if calibration.lut:
            curve = read_lut(config_directory / calibration.lut.expanduser(), self.lut_unit, bits)
        if isinstance(calibration, MeasuredWavelengthSettings):
            measured_curve = calibration.phase_curve
        flatness = None
        if calibration.flatness:
            path = config_directory / calibration.flatness.expanduser()
            flatness = self.flatness_sign * read_flatness(path, shape, self.wavelength_nm)
        macro_px, corner_px = self.compute_active_area(input_shape)
        panel = Panel(
            macro_px=macro_px,
            bits=bits,
            modulation=modulation,
            shape=shape,
            corner_px=corner_px,
            grating_px=self.grating_px,
            sign=self.phase_sign,
            surround=self.surround,
            flatness=None if flatness is None else hashlib.sha256(flatness.tobytes()).hexdigest()[:16],
            packing=packing,
            curve=measured_curve or curve,
        )
        return panel, flatness
