"""Convert the path and array arguments of Lab calls."""

import os
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike

from app.files.formats.frames import ArraySource

PathName = str | PathLike[str]
ArrayInput = PathName | ArrayLike  # The path of an array file, or the array itself.


def expand_path(name: PathName) -> Path:
    """Return `name` as a Path, with a leading `~` expanded."""
    # Path.expanduser raises for a file name such as `~old`.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def resolve_source(data: ArrayInput) -> ArraySource:
    """Return `data` as an expanded Path if it is a path, and unchanged if it is an array."""
    return expand_path(data) if isinstance(data, str | PathLike) else data
