"""Atomic file writes: a reader sees either the complete new file or none of it."""

import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from app.errors import LabError

T = TypeVar("T")
FileOpener = Callable[[Path], AbstractContextManager[BinaryIO]]
TEMPORARY_FILE_PATTERN = ".*.tmp"  # A glob, in which * stands for the name of the destination.
RETRY_DELAYS_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 1, 2, 5) if os.name == "nt" else ()


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream to a temporary file, which replaces `path` if the block succeeds. I/O errors raise LabError."""
    with write_files_atomically() as open_file, open_file(path) as stream:
        yield stream


def write_bytes_atomically(path: Path, data: bytes) -> None:
    """Replace the contents of `path` with `data`, as `write_atomically` does."""
    with write_atomically(path) as stream:
        stream.write(data)


@contextmanager
def write_files_atomically(stale_paths: Collection[Path] = ()) -> Iterator[FileOpener]:
    """Yield a function that opens a temporary file for a path. If the block succeeds, commit all the files.

    The commit deletes `stale_paths`, and then renames the temporary files in the order in which they were opened.
    Of several files, the last is treated as the index of the others. Its previous version is deleted first, so that
    an interrupted commit never leaves an index that describes a mixture of old and new files.
    """
    temporary_paths: dict[Path, Path] = {}

    @contextmanager
    def open_file(path: Path) -> Iterator[BinaryIO]:
        temporary_paths[path] = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", path.name))
        with _wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_paths[path].open("w+b") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())

    try:
        yield open_file
        index_paths = list(temporary_paths)[-1:] if len(temporary_paths) > 1 else []
        for path in [*index_paths, *stale_paths]:
            with _wrap_write_errors(path):
                retry_on_permission_error(partial(path.unlink, missing_ok=True))
        for path, temporary_path in temporary_paths.items():
            with _wrap_write_errors(path):
                retry_on_permission_error(partial(temporary_path.replace, path))
    finally:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):
                temporary_path.unlink()


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise make_write_error(path, error) from error


def make_write_error(path: Path, error: OSError) -> LabError:
    """Return a LabError that reports `error` as a failure to write `path`."""
    advice = " It may be read-only, or open in another program." if isinstance(error, PermissionError) else ""
    return LabError(f"Cannot write {path}: {error.strerror or error}.{advice}")


def retry_on_permission_error(operation: Callable[[], T]) -> T:
    """Return the result of `operation`, retrying it after each of RETRY_DELAYS_S while it raises PermissionError.

    Windows cannot rename a file that a reader or a virus scanner has open, nor open one that is being replaced.
    """
    for delay_s in RETRY_DELAYS_S:
        with suppress(PermissionError):
            return operation()
        time.sleep(delay_s)
    return operation()
