"""Read and write a run's HDF5 files. Writing survives a full disk, and reading never follows an external link."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from h5py import h5d, h5l
from safetensors import SafetensorError

from app.errors import CorruptFileError, LabError
from app.files.formats.hdf5_compression import read_compressed, write_compressed
from drivers.types import AnyArray

OPTIONAL_KEYS = {"dropped", "core", "target_cores"}  # earlier versions did not store these
MIN_COMPRESSED_BYTES = 2**10  # compression and its checksum need a 2 kB chunk index, so smaller arrays have neither
Arrays = dict[str, AnyArray]


@contextmanager
def open_for_writing(stream: BinaryIO) -> Iterator[h5py.File]:
    """Create an HDF5 file in `stream`. A failed write raises its original OSError.

    After a failed write, h5py raises unrelated exceptions while closing, so they are unwrapped. It crashes if cached
    chunks remain to be written, so the chunk cache is disabled.
    """
    try:
        with h5py.File(stream, "w", rdcc_nbytes=0) as file:
            yield file
    except (AttributeError, RuntimeError, SystemError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError | KeyboardInterrupt):
            cause = cause.__context__
        raise cause or error from None


def write_dataset(file: h5py.File, key: str, values: Any) -> None:
    """Store `values` in `file` as `key`. Large numeric arrays are compressed losslessly, with a checksum."""
    if isinstance(values, np.ndarray) and values.nbytes >= MIN_COMPRESSED_BYTES and values.dtype.kind in "buifc":
        write_compressed(file, key, values)
    else:
        file[key] = values


@contextmanager
def wrap_corruption_errors(path: Path) -> Iterator[None]:
    """Convert errors from reading `path` to CorruptFileError.

    An operating-system error other than a missing file, such as an unreachable network drive, is not corruption, and
    raises a plain LabError.
    """
    try:
        yield
    except (OSError, LookupError, ValueError, RuntimeError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
            raise LabError(f"Cannot read {path}: {os.strerror(error.errno or 0)}.") from error
        raise CorruptFileError(f"{path} is missing or corrupt: {error}.") from error


@contextmanager
def open_datasets(path: Path, *keys: str) -> Iterator[dict[str, h5py.Dataset]]:
    """Yield the datasets `keys` of the file `path` without reading them. Absent `OPTIONAL_KEYS` are omitted."""
    with wrap_corruption_errors(path), h5py.File(path, "r", locking=False) as file:
        yield {key: _open_local_dataset(file, key) for key in keys if key not in OPTIONAL_KEYS or key in file}


def read_arrays(path: Path, *keys: str, row: int | slice | tuple[()] = ()) -> Arrays:
    """Return the datasets `keys` of the file `path`, whole or indexed by `row`. Strings are decoded."""
    with open_datasets(path, *keys) as datasets:
        return {key: _read_dataset(dataset, row) for key, dataset in datasets.items()}


def _read_dataset(dataset: h5py.Dataset, row: int | slice | tuple[()]) -> Any:
    if dataset.dtype.kind == "O":
        return dataset.asstr()[row]
    return read_compressed(dataset) if isinstance(row, tuple) else dataset[row]


def _open_local_dataset(file: h5py.File, key: str) -> h5py.Dataset:
    """Open the dataset `key`, or raise ValueError if it is a link, a virtual dataset or stored externally.

    Those can refer to any other file, even on another computer, so they are never followed.
    """
    ancestors = accumulate(key.encode().split(b"/"), lambda group, name: group + b"/" + name)
    if all(file.id.links.get_info(path).type == h5l.TYPE_HARD for path in ancestors):
        data = h5d.open(file.id, key.encode())
        if (properties := data.get_create_plist()).get_layout() != h5d.VIRTUAL and not properties.get_external_count():
            return h5py.Dataset(data, readonly=True)
    raise ValueError(f"its dataset {key} is a link or is stored in another file")
