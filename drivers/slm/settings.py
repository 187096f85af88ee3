"""The `slm` section of the config for each built-in driver. `open_slm` documents the arguments of `open`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from drivers.registry import BUILTIN_DRIVERS, load_builtin
from drivers.slm.base import SLM
from drivers.types import Settings, Shape

# How much wider than the panel its monitor may be. A Hamamatsu panel of 1272 columns uses a video mode of 1280.
MAX_EXTRA_COLUMNS = 8

NonEmptyString = Annotated[str, Field(min_length=1)]
TimeoutSeconds = Annotated[float, Field(gt=0, le=600)]


class WindowSlmSettings(Settings):
    """An SLM that is a monitor of this computer.

    `monitor` is a name or an index. The default is the only non-primary monitor that has the panel's size.
    """

    monitor: Annotated[int, Field(ge=0)] | NonEmptyString | None = None
    start_timeout_s: TimeoutSeconds = 30.0
    timeout_s: TimeoutSeconds = 5.0


class ScreenSettings(WindowSlmSettings):
    """A full-screen Qt window. If `self_check`, opening it compares a test image with a screenshot."""

    driver: Literal["screen"]
    self_check: bool = True

    def open(self, config_directory: Path, shape: Shape, colour: bool) -> SLM:
        return load_builtin(*BUILTIN_DRIVERS[self.driver])(self, shape)


class SlmpySettings(WindowSlmSettings):
    """A slmPy window. `python` is an interpreter that has slmPy: a command, or a path relative to the config."""

    driver: Literal["slmpy"]
    python: NonEmptyString | None = None

    def open(self, config_directory: Path, shape: Shape, colour: bool) -> SLM:
        return load_builtin(*BUILTIN_DRIVERS[self.driver])(self, shape, config_directory)


class RemoteSlmpySettings(Settings):
    """A slmPy server. `compression` must match the server's; its monitor is `spare_columns` wider than the panel."""

    driver: Literal["slmpy-remote"]
    host: NonEmptyString
    port: int = Field(default=9999, ge=1, le=65535)
    compression: Literal["zlib", "gzip", "bz2", "none"] = "zlib"
    spare_columns: int = Field(default=0, ge=0, le=MAX_EXTRA_COLUMNS)
    timeout_s: TimeoutSeconds = 10.0

    def open(self, config_directory: Path, shape: Shape, colour: bool) -> SLM:
        return load_builtin(*BUILTIN_DRIVERS[self.driver])(self, shape, colour)


DisplaySettings = ScreenSettings | SlmpySettings | RemoteSlmpySettings
