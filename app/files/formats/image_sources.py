"""List the image files in a directory, and read the images of a file in any supported format."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from app.files.formats import array_files, idx, images
from app.files.formats.image_stack import ImageSequence
from drivers.formats.selectors import reject_selectors

SUFFIXES = images.SUFFIXES | array_files.SUFFIXES


# Notes, metadata and scripts. Any other file that a directory's listing omits is reported.
SIDECAR_SUFFIXES = {".txt", ".md", ".json", ".yaml", ".yml", ".xml", ".ini", ".log", ".db", ".py", ".m"}


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a case-insensitive sort key for `name` that orders numbers by value, so 2 precedes 10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d{1,99})", name.casefold()))], name


def iter_image_files(directory: Path, on_omitted: Callable[[Path], object] = lambda _: None) -> Iterator[Path | None]:
    """Yield the image files of `directory` in natural order, or those of its subdirectories if it has none.

    None is yielded on entering a subdirectory, so that the caller can cancel a long search. `on_omitted` receives
    every other entry that may contain images.
    """
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    names = {entry.name for entry in entries if entry.is_file() and _is_image_file_name(entry.name)}
    other_entries = [entry for entry in entries if entry.name not in names]
    names -= {f"{name}.gz" for name in names}  # skip an archive whose decompressed copy is present
    yield from (directory / name for name in sorted(names, key=get_natural_sort_key))
    for entry in sorted(other_entries, key=lambda entry: get_natural_sort_key(entry.name)):
        path = directory / entry.name
        if not names and entry.is_dir(follow_symlinks=False) and os.access(path, os.R_OK):
            yield None
            yield from iter_image_files(path, on_omitted)
        elif path.suffix.lower() not in SIDECAR_SUFFIXES and not re.search(r"labels.idx1", entry.name):
            on_omitted(path)


def _is_image_file_name(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES | images.UNSUPPORTED_SUFFIXES or idx.is_image_file_name(name)


def read_images(path: Path, selectors: Sequence[str] = ()) -> Iterator[ImageSequence]:
    """Yield the image sequences in the file `path`, with the reader for its suffix or its first bytes.

    `selectors` choose a variable or a channel. Raises ValueError, or any exception of the decoder.
    """
    if not path.is_file():
        raise ValueError("it is not an ordinary file")
    with path.open("rb") as stream:
        if not (head := stream.read(4)):
            raise ValueError("the file is empty")
    suffix = path.suffix.lower()
    if suffix in array_files.SUFFIXES or head == array_files.HDF5_MAGIC:
        yield from array_files.read_images(path, ":".join(selectors))
    elif suffix not in images.SUFFIXES and (idx.matches_header(head) or idx.is_image_file_name(path.name)):
        reject_selectors(selectors)
        yield from idx.read_images(path)
    elif head in images.TIFF_MAGICS:
        from app.files.formats import tiff  # tifffile is slow to load

        yield from tiff.read_images(path, selectors)
    else:
        reject_selectors(selectors)
        yield from images.read_images(path)
