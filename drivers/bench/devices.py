"""The settings of a bench with `driver: devices`, and the function that opens its devices."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_serializer, field_validator, model_validator

from drivers.bench.base import BenchSettings
from drivers.bench.device_bench import DeviceBench
from drivers.camera.base import Camera
from drivers.camera.settings import CameraSettings, GenICamSettings
from drivers.instruments import settings as instruments
from drivers.registry import ExternalSettings, is_external_section, open_device, resolve_settings
from drivers.slm.factory import open_slm
from drivers.slm.panel.geometry import Modulation
from drivers.slm.panel.settings import PanelSettings
from drivers.slm.settings import DisplaySettings, ScreenSettings
from drivers.types import InputSide

DEVICE_KEYS = ("slm", "camera", "shutter", "power_meter", "sample_meter", "laser")
DEFAULT_DRIVERS = {"slm": "screen", "camera": "genicam"}


class DevicesSettings(BenchSettings):
    """A bench of an SLM, a camera and optional instruments.

    The annotations of the DEVICE_KEYS list only built-in drivers, since the config's error messages are derived from
    them. Each of these fields holds an ExternalSettings instead if its `driver` is `module:Class`.
    """

    driver: Literal["devices"]
    input_shape: tuple[InputSide, InputSide]
    modulation: Modulation = "phase"
    settle_s: float = Field(default=0.15, ge=0, le=10)
    slm: DisplaySettings = Field(default=ScreenSettings(driver="screen"), discriminator="driver")
    panel: PanelSettings
    camera: GenICamSettings = Field(discriminator="driver")
    shutter: instruments.ShutterSettings | None = None
    power_meter: instruments.PowerMeterSettings | None = None
    sample_meter: instruments.PowerMeterSettings | None = None
    laser: instruments.LaserSettings | None = None

    @property
    def phase_curve_key(self) -> str:
        panel = self.panel
        return f"panel.wavelengths.{panel.wavelength_nm:.10g}.phase_curve" if panel.wavelengths else "phase_curve"

    def with_active_area_of(self, other: "DevicesSettings") -> "DevicesSettings":
        """Return a copy with the macropixel size and the centre of `other`."""
        area = {"macro_px": other.panel.macro_px, "centre_px": other.panel.centre_px}
        return self.model_copy(update={"panel": self.panel.model_copy(update=area)})

    @field_validator(*DEVICE_KEYS, mode="wrap")
    @classmethod
    def _parse_device(cls, section: Any, parse_builtin: Any, info: ValidationInfo) -> Any:
        if is_external_section(section):
            settings_type = instruments.ExternalLaserSettings if info.field_name == "laser" else ExternalSettings
            return settings_type.model_validate(section)
        if info.field_name in DEFAULT_DRIVERS and isinstance(section, dict | None):
            section = {"driver": DEFAULT_DRIVERS[info.field_name]} | (section or {})
        return parse_builtin(section)

    @field_serializer(*DEVICE_KEYS, mode="wrap")
    def _serialize_device(self, section: Any, serialize_builtin: Any) -> Any:
        return section.model_dump() if isinstance(section, ExternalSettings) else serialize_builtin(section)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.phase_curve and self.panel.wavelengths:
            raise ValueError("with panel.wavelengths, move phase_curve under the wavelength that it was measured at")
        if self.power_meter and self.sample_meter and self.power_meter.visa_name == self.sample_meter.visa_name:
            raise ValueError("power_meter measures the laser and sample_meter the sample, so one meter cannot be both")
        macro_px, _ = self.panel.compute_active_area(self.input_shape)  # raises if the masks do not fit on the panel
        periods_px = [abs(period) for period in self.panel.grating_px if period]
        if self.modulation == "amplitude" and (not periods_px or min(periods_px) > macro_px):
            advice = f"Set panel.grating_px, with a period of at most the macro-pixel's {macro_px}"
            raise ValueError(f"a phase panel modulates amplitude by the depth of a grating. {advice}")
        return self


def open_device_bench(settings: DevicesSettings, config_directory: Path) -> DeviceBench:
    """Open every device in `settings`, with relative paths starting from `config_directory`.

    If a device fails to open, close those that are already open and raise BenchError.
    """
    input_shape, modulation = settings.input_shape, settings.modulation
    panel, flatness = settings.panel.build_panel(input_shape, modulation, settings.phase_curve, config_directory)

    def check_laser() -> None:
        if settings.laser:
            with instruments.connect_laser(settings.laser, config_directory) as laser:
                laser.check_ready()

    with ExitStack() as stack:

        def open_optional(open_function: Any, section: Any, *arguments: Any, **options: Any) -> Any:
            return stack.enter_context(closing(open_function(section, *arguments, **options))) if section else None

        # The shutter is first, because opening its connection blocks the beam.
        shutter = open_optional(instruments.open_shutter, settings.shutter, config_directory)
        meter = open_optional(instruments.open_power_meter, settings.power_meter, config_directory)
        sample_meter = open_optional(instruments.open_power_meter, settings.sample_meter, config_directory)
        camera_settings = resolve_settings(settings.camera, CameraSettings, config_directory)  # type: ignore[type-abstract]
        camera = open_optional(open_device, settings.camera, Camera, config_directory)
        panel_shape, packing = settings.panel.format
        slm = open_optional(open_slm, settings.slm, panel_shape, config_directory, colour=packing != "grey")
        tuning = settings.create_tuning(panel.curve, exposure_s=camera_settings.exposure_s, settle_s=settings.settle_s)
        bench = DeviceBench(
            slm,
            camera,
            panel,
            input_shape,
            tuning,
            flatness=flatness,
            shutter=shutter,
            meter=meter,
            sample_meter=sample_meter,
            check_laser=check_laser,
            camera_setup=camera_settings.get_setup(),
        )
        stack.pop_all()
    return bench
