"""The config sections of power meters, shutters and lasers, and the functions that open them.

pyvisa is imported only when an instrument is opened. `config_directory` is searched for an external driver's module.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal, cast

from pydantic import Field, field_validator

from drivers.instruments.base import Laser, PowerMeter, Shutter
from drivers.instruments.open_shutters import TrackedShutter
from drivers.registry import BUILTIN_DRIVERS, VISA_PACKAGES, ExternalSettings, load_builtin, open_device
from drivers.types import Settings

_laser_lock = threading.Lock()


class VisaSettings(Settings):
    """The keys common to all VISA instruments. Each subclass declares a `driver` from BUILTIN_DRIVERS."""

    resource: str
    backend: str = ""  # pyvisa's default: an installed VISA library, else pyvisa-py
    timeout_s: float = Field(default=2.0, ge=0.05, le=60)

    @field_validator("resource")
    @classmethod
    def _check_resource(cls, text: str) -> str:
        text = text.strip()
        if not text or not text.isprintable():
            raise ValueError("give a port such as COM3 or /dev/ttyUSB0, or a name that `fiberpilot devices` lists")
        return text

    @property
    def visa_name(self) -> str:
        """`resource`, with a serial port such as COM3 or /dev/ttyUSB0 converted to a VISA resource name."""
        if port := re.fullmatch(r"(?:ASRL)?COM([0-9]+)(?:::INSTR)?", self.resource, re.IGNORECASE):
            return f"ASRL{port[1]}::INSTR"
        return f"ASRL{self.resource}::INSTR" if self.resource.startswith("/") else self.resource

    def open(self, config_directory: Path) -> Any:
        """Connect to the instrument, and return its driver."""
        return load_builtin(*BUILTIN_DRIVERS[dict(self)["driver"]])(self)


class PowerMeterSettings(VisaSettings):
    """A Thorlabs PM100 series power meter."""

    driver: Literal["pm100"] = "pm100"
    wavelength_nm: float = Field(ge=100, le=25_000)
    averages: int = Field(default=1, ge=1, le=3000)  # samples per reading


class ShutterSettings(VisaSettings):
    """A Thorlabs SC10 shutter controller."""

    driver: Literal["sc10"] = "sc10"
    baud: Literal[9600, 115200] = 9600


class LaserSettings(VisaSettings):
    """A Coherent OBIS laser."""

    driver: Literal["obis"] = "obis"
    max_power_mw: float = Field(gt=0, le=20_000)
    channel: int | None = Field(default=None, ge=1, le=6)  # the laser's bay in a multi-laser controller


class ExternalLaserSettings(ExternalSettings):
    """A laser with an external driver. It has the two keys that the app reads from every laser's settings."""

    max_power_mw: float = Field(gt=0, le=20_000)

    @property
    def channel(self) -> Any:
        """The section's `channel` key, or None."""
        return (self.model_extra or {}).get("channel")


def open_power_meter(settings: PowerMeterSettings | ExternalSettings, config_directory: Path = Path()) -> PowerMeter:
    """Connect to the power meter, or raise BenchError."""
    return cast(PowerMeter, open_device(settings, PowerMeter, config_directory))


def open_shutter(settings: ShutterSettings | ExternalSettings, config_directory: Path = Path()) -> Shutter:
    """Connect to the shutter and block the beam, or raise BenchError."""
    shutter: Shutter = open_device(settings, Shutter, config_directory)
    if isinstance(settings, ExternalSettings):
        with ExitStack() as stack:
            shutter = stack.enter_context(closing(TrackedShutter(shutter, settings.visa_name)))
            shutter.set_open(False)
            stack.pop_all()
    return shutter


def open_laser(settings: LaserSettings | ExternalLaserSettings, config_directory: Path = Path()) -> Laser:
    """Connect to the laser without changing its emission, or raise BenchError."""
    return cast(Laser, open_device(settings, Laser, config_directory))


@contextmanager
def connect_laser(settings: LaserSettings | ExternalLaserSettings, config_directory: Path = Path()) -> Iterator[Laser]:
    """Hold the laser's port only inside the `with` block, so that another thread or process can always turn it off."""
    with _laser_lock, closing(open_laser(settings, config_directory)) as laser:
        yield laser


def list_resources(backend: str = "") -> list[str]:
    """List the resource names of a VISA `backend` without opening them. The backend may broadcast on the network."""
    return load_builtin("drivers.instruments.visa.resources:scan_resources", "VISA", VISA_PACKAGES)(backend)
