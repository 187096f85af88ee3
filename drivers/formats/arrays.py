"""List the arrays in NumPy, MATLAB and HDF5 files, and read them in blocks. Pickled objects are never loaded."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import psutil
from numpy.lib import format as npy

from drivers.formats import matlab
from drivers.types import AnyArray

SUFFIXES = (".npy", ".npz", ".mat", ".h5", ".hdf5")
MATLAB_TYPES = {"logical": "?", "double": "f8", "single": "f4"} | {name: name for name in matlab.INTEGER_CLASSES}
MATLAB_ADVICE = {"struct": " (unpack it with save -struct)", "sparse": " matrix, which needs full() or the option -v7"}
NPY_VARIABLE_NAME = "array"  # the name given to the only array of a .npy file
BLOCK_BYTES, MAX_BLOCK_BYTES = 2**25, 2**29  # a block grows to the maximum if the file's chunks are that large
MAX_VARIABLES = 100_000
PICKLED = "pickled objects"
Blocks = Iterator[AnyArray]
StreamOpener = Callable[[], IO[bytes]]
OpenNode = AbstractContextManager[Any]  # a context in which an HDF5 node is open


@dataclass(frozen=True)
class ArrayVariable:
    """The header of one array in a file or in memory, with functions that read its values on demand."""

    name: str
    shape: tuple[int, ...]  # in the axis order of the language that wrote the file
    dtype: np.dtype[Any]  # as stored
    # (axis, start, stop) -> blocks of that index range, with `axis` moved to the front.
    read_blocks: Callable[[int, int, int], Blocks] = lambda axis, start, stop: iter(())
    is_fortran_order: bool = False  # reading is fastest along the last axis
    matlab_class: str = ""  # empty for other formats
    iter_members: Callable[[], Iterable["ArrayVariable"]] | None = None  # of a cell or struct, read lazily

    @property
    def non_real_type(self) -> str:
        """A description of the values for error messages, or an empty string if they are real numbers."""
        if self.dtype.hasobject and self.matlab_class and self.matlab_class not in MATLAB_TYPES:
            return f"a MATLAB {self.matlab_class}{MATLAB_ADVICE.get(self.matlab_class, '')}"
        return "" if self.dtype.kind in "buif" else PICKLED if self.dtype.hasobject else f"{self.dtype.name} values"

    def read_all(self) -> AnyArray:
        """Return the whole array in native byte order. Raises ValueError if it exceeds a quarter of the free memory."""
        _check_memory(self.name, math.prod(self.shape) * self.dtype.itemsize)
        array = np.empty(self.shape, self.dtype.newbyteorder("="), "F" if self.is_fortran_order else "C")
        axis, offset = array.ndim - 1 if self.is_fortran_order else 0, 0
        for block in self.read_blocks(axis, 0, self.shape[axis]):
            np.moveaxis(array, axis, 0)[offset : (offset := offset + len(block))] = block
        return array


def list_variables(path: Path) -> dict[str, ArrayVariable]:
    """Return up to `MAX_VARIABLES` variables of `path` by name, from their headers. Decoder exceptions propagate."""
    return {variable.name: variable for variable in islice(iter_variables(path), MAX_VARIABLES)}


def select_variable(candidates: Mapping[str, ArrayVariable], name: str) -> ArrayVariable:
    """Return the variable `name`. Its case and its groups may be omitted where that leaves one match."""
    if name in candidates:
        return candidates[name]
    matches = [variable for key, variable in candidates.items() if f"/{key.lower()}".endswith(f"/{name.lower()}")]
    if len(matches) != 1:
        raise ValueError(f"expected one variable named {name}, but it holds {describe_variables(candidates)}")
    return matches[0]


def describe_variables(candidates: Mapping[str, ArrayVariable]) -> str:
    """List the names and shapes of the first six `candidates`, for an error message."""
    return ", ".join(f"{key} {variable.shape}" for key, variable in islice(candidates.items(), 6)) or "nothing"


def iter_variables(path: Path) -> Iterator[ArrayVariable]:
    """Yield the variables of `path`, whose format is detected from its contents. Raises ValueError if it is unknown."""
    with path.open("rb") as stream:
        if not (head := stream.read(matlab.HEADER_BYTES)):
            raise ValueError("the file is empty")
    is_matlab = head.startswith(b"MATLAB") or path.suffix.lower() == ".mat"
    if head.startswith(npy.MAGIC_PREFIX):
        yield _open_npy(NPY_VARIABLE_NAME, path.open("rb"), path.stat().st_size, lambda: path.open("rb"))
    elif head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
                open_member = partial(_open_zip_member, path, archive, member)
                yield _open_npy(member.filename[:-4], archive.open(member), member.file_size, open_member)
    elif h5py.is_hdf5(path):
        with _open_node(path, "/") as file:
            yield from _list_group(
                file, is_matlab, lambda name, node: nullcontext(node) if node else _open_node(path, name)
            )
    elif matlab.matches_header(head):
        yield from (_open_matlab_5(path, header) for header in matlab.iter_variable_headers(path))
    elif is_matlab:
        yield from _list_matlab_4(path)
    else:
        is_numpy = path.suffix.lower().startswith(".np")
        raise ValueError("it is not a NumPy file" if is_numpy else "it is not a NumPy, MATLAB or HDF5 file")


def wrap_array(name: str, array: AnyArray) -> ArrayVariable:
    """Return the in-memory `array` as a variable called `name`."""
    return ArrayVariable(name, array.shape, array.dtype, partial(_iter_blocks, array), np.isfortran(array))


def _check_memory(name: str, byte_count: int) -> None:
    if byte_count > BLOCK_BYTES and byte_count > psutil.virtual_memory().available // 4:
        raise ValueError(f"its variable {name} needs {byte_count / 1e9:,.1f} GB, too much for this computer's memory")


def _create_placeholder(name: str, shape: tuple[int, ...], matlab_class: str) -> ArrayVariable:
    """Return a placeholder for a MATLAB variable whose class cannot be read as a numeric array."""
    return ArrayVariable(name, shape, np.dtype(object), matlab_class=matlab_class)


def _iter_spans(
    shape: tuple[int, ...], item_bytes: int, axis: int, start: int, stop: int, chunk_length: int = 1
) -> Iterator[slice]:
    """Split `start` to `stop` along `axis` into spans of about `BLOCK_BYTES`, in multiples of `chunk_length`."""
    slice_bytes = max(math.prod(shape) // max(shape[axis], 1) * item_bytes, 1)
    chunk_count = max(BLOCK_BYTES // (chunk_length * slice_bytes), 1)
    step = min(chunk_length * chunk_count, max(MAX_BLOCK_BYTES // slice_bytes, 1))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def _iter_blocks(array: Any, axis: int, start: int, stop: int, chunk_length: int = 1) -> Blocks:
    for span in _iter_spans(array.shape, array.dtype.itemsize, axis, start, stop, chunk_length):
        yield np.moveaxis(array[(slice(None),) * axis + (span,)], axis, 0)


def _open_zip_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Open `member`. Opening an archive lists all its members, so `archive` is reused unless it has been closed."""
    with nullcontext(archive) if archive.fp else zipfile.ZipFile(path) as open_archive:
        return open_archive.open(member)


def _open_npy(name: str, header: IO[bytes], byte_count: int, open_stream: StreamOpener) -> ArrayVariable:
    """Parse the .npy `header`, and check that the `byte_count` of the stream covers the declared shape."""
    with header:
        read_header = npy.read_array_header_1_0 if npy.read_magic(header)[0] == 1 else npy.read_array_header_2_0
        (shape, is_fortran_order, dtype), offset = read_header(header), header.tell()
    if not dtype.hasobject and offset + math.prod(shape) * dtype.itemsize > byte_count:
        raise ValueError("it is truncated")
    return _open_contiguous(name, shape, dtype, is_fortran_order, offset, open_stream)


def _open_contiguous(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], is_fortran: bool, offset: int, open_stream: StreamOpener
) -> ArrayVariable:
    """Return a variable whose values are stored contiguously from `offset` in the stream that `open_stream` returns."""

    def read_blocks(axis: int, start: int, stop: int) -> Blocks:
        with open_stream() as stream:
            if axis == (len(shape) - 1 if is_fortran else 0):
                slice_shape = shape[-2::-1] if is_fortran else shape[1:]
                slice_bytes = math.prod(slice_shape) * dtype.itemsize
                stream.seek(offset + start * slice_bytes)
                for span in _iter_spans(shape, dtype.itemsize, axis, start, stop):
                    if len(data := stream.read(size := (span.stop - span.start) * slice_bytes)) < size:
                        raise ValueError("it is truncated")
                    block = np.frombuffer(data, dtype).reshape(span.stop - span.start, *slice_shape)
                    yield np.moveaxis(block.T, -1, 0) if is_fortran else block
                stream.read(8)  # reading past the end verifies the checksum
                return
            stream.seek(offset)
            with tempfile.TemporaryFile() as temporary_file:  # a block along this axis is strided over the whole array
                shutil.copyfileobj(stream, temporary_file)
                temporary_file.flush()
                for span in _iter_spans(shape, dtype.itemsize, axis, start, stop):
                    mapped = np.memmap(temporary_file, dtype, "r", 0, shape, "F" if is_fortran else "C")
                    yield np.array(np.moveaxis(mapped, axis, 0)[span])

    return ArrayVariable(name, shape, dtype, read_blocks, is_fortran)


@contextmanager
def _open_node(path: Path, name: str) -> Iterator[Any]:
    with h5py.File(path, "r", locking=False) as file:
        yield file[name]


def _list_group(group: Any, is_matlab: bool, open_node: Callable[[str, Any], OpenNode]) -> list[ArrayVariable]:
    """Return the datasets below `group`, except for MATLAB's internal ones, whose names start with #."""
    variables: list[ArrayVariable] = []

    def visit_node(name: str, node: Any) -> bool | None:
        if not name.startswith("#") and (isinstance(node, h5py.Dataset) or "MATLAB_sparse" in node.attrs):
            variables.append(_open_hdf5_dataset(name, node, is_matlab, partial(open_node, name, node)))
        return len(variables) >= MAX_VARIABLES or None

    group.visititems(visit_node)
    return variables


def _open_hdf5_dataset(name: str, node: Any, is_matlab: bool, open_node: Callable[[], OpenNode]) -> ArrayVariable:
    """Return the HDF5 dataset `node` as a variable.

    MATLAB v7.3 stores the axes in reverse order, complex numbers as records, and an empty array as its dimensions.
    """
    if "MATLAB_sparse" in node.attrs:
        return _create_placeholder(name, (), "sparse")
    matlab_class = np.bytes_(node.attrs.get("MATLAB_class", "double")).decode()
    shape = (0, 0) if node.attrs.get("MATLAB_empty") else (node.shape or ())[:: -1 if is_matlab else 1]
    is_complex = node.dtype.names == ("real", "imag")
    dtype = np.result_type(node.dtype["real"], np.complex64) if is_complex else node.dtype

    def read_blocks(axis: int, start: int, stop: int) -> Blocks:
        with open_node() as data:
            axis = data.ndim - 1 - axis if is_matlab else axis
            for block in _iter_blocks(data, axis, start, stop, data.chunks[axis] if data.chunks else 1):
                block = block["real"] + 1j * block["imag"] if is_complex else block
                yield np.moveaxis(block.T, -1, 0) if is_matlab else block

    def iter_members() -> Iterator[ArrayVariable]:
        with open_node() as cells:
            _check_memory(name, cells.nbytes)
            for index, reference in enumerate(cells[()].flat):
                if isinstance(cell := cells.file[reference], h5py.Dataset) or "MATLAB_sparse" in cell.attrs:
                    yield _open_hdf5_dataset(f"{name}[{index}]", cell, is_matlab, partial(nullcontext, cell))
                else:
                    fields = _list_group(cell, is_matlab, lambda _, field: nullcontext(field))
                    yield from (replace(field, name=f"{name}[{index}]/{field.name}") for field in fields)

    if h5py.check_ref_dtype(dtype):
        return replace(_create_placeholder(name, shape, "cell"), iter_members=iter_members)
    if matlab_class not in MATLAB_TYPES:
        return _create_placeholder(name, shape, matlab_class)
    return ArrayVariable(name, shape, dtype, read_blocks, is_matlab, matlab_class if is_matlab else "")


def _open_matlab_5(path: Path, header: matlab.VariableHeader) -> ArrayVariable:
    """Return the variable of `header`. Dense real arrays are streamed; scipy loads others whole, if they fit memory."""

    def load_value(dense_bytes: int = 0) -> Any:
        from scipy.io import loadmat

        _check_memory(header.name, max(header.byte_count, dense_bytes))
        return loadmat(str(path), variable_names=[header.name])[header.name]

    def read_blocks(axis: int, start: int, stop: int) -> Blocks:
        array = load_value(math.prod(header.shape) * dtype.itemsize)
        return _iter_blocks(array if isinstance(array, np.ndarray) else array.toarray(), axis, start, stop)

    name, shape, matlab_class, raw_dtype = header.name, header.shape, header.matlab_class, header.storage_dtype
    if raw_dtype is not None and not header.is_complex:
        dense = _open_contiguous(name, shape, raw_dtype, True, header.data_offset, partial(header.open_stream, path))
        return replace(dense, matlab_class=matlab_class)
    if raw_dtype is not None or matlab_class == "sparse":
        dtype = np.dtype("f8" if not header.is_complex else "c8" if matlab_class == "single" else "c16")
        return ArrayVariable(name, shape, dtype, read_blocks, True, matlab_class)
    iter_members = (lambda: _flatten_loaded(name, load_value())) if matlab_class in ("cell", "struct") else None
    return replace(_create_placeholder(name, shape, matlab_class), iter_members=iter_members)


def _list_matlab_4(path: Path) -> list[ArrayVariable]:
    """Load all variables of a version 4 file. It is never compressed, so the file size bounds the memory use."""
    from scipy.io import loadmat

    _check_memory(path.stem, path.stat().st_size)
    try:
        values = loadmat(str(path))
    except Exception as error:
        raise ValueError(f"it is corrupt, or not a MATLAB file ({error}). Save it with the option -v7") from error
    return [variable for name, value in values.items() for variable in _flatten_loaded(name, value)]


def _flatten_loaded(name: str, value: Any) -> Iterator[ArrayVariable]:
    """Yield the arrays in a `value` from `scipy.io.loadmat`, with cells and structs flattened recursively."""
    if not isinstance(value, np.ndarray):
        yield _create_placeholder(name, (), "sparse" if hasattr(value, "toarray") else "object")
    elif value.dtype.names:
        for index, entry in enumerate(value.ravel("F")):
            for field in value.dtype.names:
                yield from _flatten_loaded(f"{name}/{field}" + (f"[{index}]" if value.size > 1 else ""), entry[field])
    elif value.dtype.hasobject:
        for index, cell in enumerate(value.ravel("F")):
            yield from _flatten_loaded(f"{name}[{index}]", cell)
    else:
        is_numeric = value.dtype.kind in "buifc"
        yield wrap_array(name, value) if is_numeric else _create_placeholder(name, value.shape, "char")
