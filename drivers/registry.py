"""The driver registry for every type of device: camera, SLM, shutter, power meter and laser.

The `driver` key of a device's config section is either a name in BUILTIN_DRIVERS or `module:Class`. Both select a
settings class, whose `open` method returns the device. No driver is imported until its device is opened, so parsing a
config or reading a stored run loads no vendor library and runs no external code.
"""

import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from pydantic import ConfigDict, ValidationError, model_validator

from drivers.external_code import import_attribute, is_import_path, wrap_external_errors
from drivers.types import BenchError, Settings

ResultT = TypeVar("ResultT")
SettingsT = TypeVar("SettingsT", bound=Settings)

GENICAM_PACKAGES = "harvesters genicam"
VISA_PACKAGES = "pyvisa pyvisa-py pyserial pyusb"
# name -> (import path of the device's constructor, description for error messages, required pip packages)
BUILTIN_DRIVERS = {
    "genicam": ("drivers.camera.genicam.driver:GenICamCamera", "The camera driver", GENICAM_PACKAGES),
    "screen": ("drivers.slm.screen:open_screen", "The SLM's driver", "numpy"),
    "slmpy": ("drivers.slm.slmpy_local:open_slmpy", "The SLM's driver", "numpy"),
    "slmpy-remote": ("drivers.slm.slmpy_remote:RemoteSLM", "The SLM's driver", "numpy"),
    "pm100": ("drivers.instruments.thorlabs.pm100:PM100", "The power meter's driver", VISA_PACKAGES),
    "sc10": ("drivers.instruments.thorlabs.sc10:SC10", "The shutter's driver", VISA_PACKAGES),
    "obis": ("drivers.instruments.coherent.obis:Obis", "The laser's driver", VISA_PACKAGES),
}


def load_builtin(import_path: str, description: str, packages: str) -> Callable[..., ResultT]:
    """Import the function or class at `import_path`.

    Convert an ImportError to a BenchError that names the driver (`description`) and the pip `packages` it needs.
    """
    try:
        return cast(Callable[..., ResultT], pkgutil.resolve_name(import_path))
    except ImportError as error:
        remedy = f"Install its libraries: pip install {packages}"
        raise BenchError(f"{description} cannot be loaded ({error}). {remedy}") from error


class ExternalSettings(Settings):
    """A device section with `driver: module:Class`. Its other keys are kept verbatim until `resolve_settings`."""

    model_config = ConfigDict(extra="allow")
    driver: str

    @model_validator(mode="after")
    def _check_import_path(self) -> Self:
        if not is_import_path(self.driver):
            raise ValueError(f"driver {self.driver!r} must be module:Class, such as acme:AcmeSettings for acme.py")
        return self

    @property
    def visa_name(self) -> str:
        """The device's identity in locks and shutter records: `driver`, and its `resource` or `serial` key if any."""
        return f"{self.driver} {getattr(self, 'resource', None) or getattr(self, 'serial', None) or ''}".strip()


def is_external_section(section: object) -> bool:
    """Return whether `section`, a device's raw or parsed settings, has a `driver` of the form `module:Class`."""
    driver = section.get("driver") if isinstance(section, Mapping) else getattr(section, "driver", None)
    return isinstance(driver, str) and ":" in driver


def resolve_settings(settings: Settings, base_type: type[SettingsT], config_directory: Path) -> SettingsT:
    """Return built-in `settings` unchanged, or import an external driver's class and validate the keys with it.

    Raises BenchError if the class cannot be imported, is not a subclass of `base_type`, or rejects the keys.
    """
    if not isinstance(settings, ExternalSettings):
        assert isinstance(settings, base_type)
        return settings
    settings_type: type[SettingsT] = import_attribute(settings.driver, config_directory)
    if not (isinstance(settings_type, type) and issubclass(settings_type, base_type)):
        raise BenchError(f"driver {settings.driver} must be a subclass of {base_type.__module__}.{base_type.__name__}.")
    try:
        return settings_type.model_validate(settings.model_dump(exclude={"driver"}))
    except ValidationError as error:
        causes = (": ".join([*map(str, detail["loc"]), detail["msg"]]) for detail in error.errors())
        raise BenchError(f"Invalid settings for driver {settings.driver}. {'. '.join(causes)}.") from None


def open_device(settings: Any, protocol: type, config_directory: Path, *arguments: Any) -> Any:
    """Return the device from `open(config_directory, *arguments)` of the settings class that `settings.driver` names.

    An external device is also checked for the members of `protocol`. Raises BenchError.
    """
    if not isinstance(settings, ExternalSettings):
        return settings.open(config_directory, *arguments)
    driver_settings: Any = resolve_settings(settings, Settings, config_directory)
    with wrap_external_errors(f"Cannot open {settings.driver}"):
        device = driver_settings.open(config_directory, *arguments)
        if missing := [name for name in vars(protocol) if not name.startswith("_") and not hasattr(device, name)]:
            getattr(device, "close", lambda: None)()
            raise TypeError(f"open returned a {type(device).__name__}, which lacks {', '.join(missing)}")
    return device
