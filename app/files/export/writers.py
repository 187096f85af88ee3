"""Encode and write exported files. An existing file is replaced only on request."""

import io
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from pydantic import BaseModel

from app.atomic import write_bytes_atomically
from app.errors import LabError
from app.files.formats.hdf5 import open_for_writing
from drivers.formats.selectors import split_selectors
from drivers.types import AnyArray

ARRAY_FORMATS = ("npy", "mat", "h5")
MAX_MAT_BYTES = 2**31


class ExportResult(BaseModel):
    """The files that an export wrote into the directory `folder`, and the step that they came from."""

    folder: Path
    files: list[str]
    replaced: list[str] = []  # files that had other contents
    removed: list[str] = []  # the remaining files of an earlier export
    unrelated: list[str] = []  # files with similar names that are not part of the export, and were not changed
    step: int | None = None  # the control step, and its round, if the files are of one
    round: int | None = None
    measured: bool | None = None  # of masks: false if their scores are only predicted
    emulated: bool
    caveat: str | None = None  # for a retina: whether the results come from the emulator or a proxy
    converged: bool
    warnings: list[str] = []


@dataclass(frozen=True)
class StreamedArray:
    """A float32 array that is produced in blocks along its first axis."""

    shape: tuple[int, ...]
    blocks: Iterable[AnyArray]

    def write_to(self, stream: BinaryIO, name: str, file_format: str) -> None:
        """Write the array to `stream` as npy, or as the variable `name` of an h5 or mat file."""
        if file_format == "npy":
            npy.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": self.shape})
            stream.writelines(np.ascontiguousarray(block, "<f4").data for block in self.blocks)
        elif file_format == "h5":
            with open_for_writing(stream) as file:
                self.fill_array(file.create_dataset(name, self.shape, "f4"))
        else:
            _check_mat_size(4 * math.prod(self.shape))
            stream.write(encode_arrays({name: self.fill_array(np.empty(self.shape, np.float32))}, file_format))

    def fill_array(self, array: Any) -> Any:
        """Copy the blocks into `array`, a NumPy array or an HDF5 dataset, and return it."""
        offset = 0
        for block in self.blocks:
            array[offset : (offset := offset + len(block))] = block
        return array


class WouldOverwriteError(LabError):
    """An export would replace or remove existing files, and `overwrite` is not set."""

    def __init__(self, replaced: Sequence[Path], removed: Sequence[Path] = ()) -> None:
        """Describe the `replaced` and `removed` paths, which must be in one directory."""
        self.path = [*replaced, *removed][0]
        actions = (("replace", replaced), ("remove", removed))
        changes = [f"{verb} {format_file_names(path.name for path in paths)}" for verb, paths in actions if paths]
        self.description = f"This would {', and '.join(changes)} in {self.path.parent}."
        super().__init__(f"{self.description} Choose another destination, or pass --overwrite.")


def format_file_names(names: Iterable[str]) -> str:
    """Return a list of `names`, in which a series of consecutive numbers is given by its first and last."""

    def get_series(item: tuple[int, str]) -> object:
        index, name = item
        match = re.fullmatch(r"(.*-)([0-9]{5})(\..+)", name)
        return (match[1], int(match[2]) - index, match[3]) if match else name

    parts = []
    for _, items in groupby(enumerate(names), get_series):
        series = [name for _, name in items]
        parts += series if len(series) < 3 else [f"{series[0]} to {series[-1]}"]
    return ", ".join(parts)


def write_export_file(path: Path, data: bytes, overwrite: bool) -> None:
    """Write `data` to `path`. Raises WouldOverwriteError if it has other content, unless `overwrite`."""
    if not overwrite and path.exists() and path.read_bytes() != data:
        raise WouldOverwriteError([path])
    write_bytes_atomically(path, data)


def check_destination(path: Path, suffixes: Collection[str], *, may_exist: bool, inputs: Iterable[object] = ()) -> None:
    """Raise LabError if `path` cannot be an output file. Call this before a long computation.

    `path` must be writable, end in one of `suffixes`, and be neither one of `inputs` nor directly inside one. It may
    already exist only if `may_exist`.
    """
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise LabError(f"Cannot write {path}: it should be a file that ends in {', '.join(suffixes)}.")
    input_paths = [split_selectors(source)[0] for source in inputs if isinstance(source, Path)]
    for input_path in filter(Path.exists, input_paths):
        destination = path.absolute().parent if input_path.is_dir() else path
        if destination.exists() and input_path.samefile(destination):
            raise LabError(f"{input_path} is also read as an input. Choose another output path.")
    if path.exists() and not may_exist:
        raise WouldOverwriteError([path])
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise LabError(f"Cannot write {path}: {directory} is not a writable directory.")


def _check_mat_size(byte_count: int) -> None:
    if byte_count >= MAX_MAT_BYTES:
        raise LabError("A .mat file cannot hold an array of 2 GB. Choose h5, which MATLAB reads too.")


def check_format(file_format: str, formats: Collection[str]) -> None:
    """Raise LabError unless `file_format` is one of `formats`."""
    if file_format not in formats:
        raise LabError(f"Unknown format {file_format!r}. Choose one of: {', '.join(formats)}.")


def encode_arrays(arrays: Mapping[str, Any], file_format: str) -> bytes:
    """Return `arrays` as an npy, npz, TIFF, h5 or mat file. An npy or a TIFF file holds only the first array."""
    stream, first_array = io.BytesIO(), next(iter(arrays.values()))
    if file_format == "npy":
        np.save(stream, first_array)
    elif file_format == "npz":
        np.savez(stream, **arrays)
    elif file_format in ("tif", "tiff"):
        import tifffile

        tifffile.imwrite(stream, first_array, photometric="minisblack")
    elif file_format == "h5":
        with open_for_writing(stream) as file:
            file.update(arrays)
    else:
        from scipy.io import savemat

        _check_mat_size(first_array.nbytes)
        savemat(stream, dict(arrays))  # type: ignore[arg-type]  # the stubs lack streams
        stream.seek(0)
        stream.write(b"MATLAB 5.0 MAT-file".ljust(116))  # omit the timestamp, to make the file reproducible
    return stream.getvalue()
