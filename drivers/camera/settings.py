"""The settings of all cameras and of GenICam cameras, and camera discovery. No camera library is imported here."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from drivers.camera.base import Camera
from drivers.registry import BUILTIN_DRIVERS, GENICAM_PACKAGES, load_builtin
from drivers.types import FrameSide, Settings

TriggerMode = Literal["auto", "software", "none"]

# In order of preference. Mono14p is excluded because harvesters unpacks it incorrectly.
PACKED_FORMATS = ("Mono12p", "Mono12Packed", "Mono10p", "Mono10Packed")
PIXEL_FORMATS = ("Mono16", "Mono14", "Mono12", "Mono10", "Mono8", *PACKED_FORMATS)


class Roi(Settings):
    """The region of interest, in pixels from the sensor's top left corner."""

    left_px: int = Field(default=0, ge=0, le=100_000)
    top_px: int = Field(default=0, ge=0, le=100_000)
    width_px: FrameSide
    height_px: FrameSide


class CameraSettings(Settings):
    """The base class of camera settings. A driver adds its own keys, and must reject any of these it cannot apply."""

    exposure_s: float | None = Field(default=None, gt=0, le=600)  # None selects auto-exposure
    gain_db: float | None = Field(default=None, ge=-100, le=100)
    roi: Roi | None = None

    def get_setup(self) -> dict[str, str | float | None]:
        """Return the settings, except exposure, that affect the counts or their position. A run rejects a change."""
        return {"gain_db": self.gain_db or 0, "roi": str(self.roi) if self.roi else None}

    @abstractmethod
    def open(self, config_directory: Path) -> Camera:
        """Import the vendor's library and open the camera. Relative paths start from `config_directory`."""


class GenICamSettings(CameraSettings):
    """The `camera` section for `driver: genicam`."""

    driver: Literal["genicam"] = "genicam"
    producer: Path  # the vendor's GenTL producer (.cti file)
    serial: str | None = Field(default=None, min_length=1, max_length=200)
    gain_raw: float | None = Field(default=None, ge=-1e9, le=1e9)  # in device-specific units
    pixel_format: str | None = None
    bits: int | None = Field(default=None, ge=8, le=16)  # the converter's bit depth, if less than the format's
    trigger: TriggerMode = "auto"
    timeout_s: float = Field(default=5, gt=0, le=600)

    @field_validator("serial", mode="before")
    @classmethod
    def _convert_serial(cls, serial: Any) -> Any:
        if isinstance(serial, float):
            raise ValueError("put it in quotes, since YAML reads it as a decimal number")
        return str(serial) if isinstance(serial, int) else serial

    @field_validator("pixel_format")
    @classmethod
    def _check_pixel_format(cls, name: str | None) -> str | None:
        if name not in (None, *PIXEL_FORMATS):
            raise ValueError(f"{name} cannot be read as linear counts. Use one of {', '.join(PIXEL_FORMATS)}")
        return name

    @model_validator(mode="after")
    def _check_single_gain(self) -> Self:
        if self.gain_db is not None and self.gain_raw is not None:
            raise ValueError("gain_db and gain_raw set the same gain, so give only one")
        return self

    def open(self, config_directory: Path) -> Camera:
        return load_builtin(*BUILTIN_DRIVERS[self.driver])(self, config_directory)


@dataclass(frozen=True)
class CameraInfo:
    """A camera that discovery found, and the GenTL producer that reported it."""

    vendor: str
    model: str
    serial: str
    producer: Path

    def __str__(self) -> str:
        return f"{self.vendor} {self.model} (serial {self.serial})"


def list_cameras(producer: Path | None = None) -> list[CameraInfo]:
    """List the cameras of `producer`, or of all producers on GENICAM_GENTL64_PATH. GigE discovery broadcasts."""
    import_path = "drivers.camera.genicam.producers:scan_cameras"
    return load_builtin(import_path, "The camera driver", GENICAM_PACKAGES)(producer)
