"""Open an SLM from its settings."""

from pathlib import Path
from typing import cast

from drivers.registry import open_device
from drivers.slm.base import SLM
from drivers.types import Settings, Shape


def open_slm(settings: Settings, shape: Shape, config_directory: Path, *, colour: bool = False) -> SLM:
    """Open the SLM of a panel with `shape` (rows, columns). The built-in drivers start with a black image.

    `colour` means that images will be uint32 colours, so that a driver that cannot display them fails now.
    """
    return cast(SLM, open_device(settings, SLM, config_directory, shape, colour))
