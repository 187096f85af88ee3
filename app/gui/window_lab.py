"""Create the window's Lab, which opens even if the config file is invalid."""

from app.lab import Lab
from app.services.config_store import ConfigStore
from app.services.paths import PathName


def create_window_lab(config: PathName | None = None) -> Lab:
    """Return a Lab for the config file `config`. Raises LabError if a file is named but does not exist.

    If the file is invalid, the Lab opens no bench, not even the emulator, and saves nothing until a reload succeeds.
    """
    return Lab(ConfigStore(config, allow_invalid=True))
