"""Parse the variable headers of MAT-file version 5, which MATLAB writes with -v6 and -v7.

scipy.io is not sufficient. `whosmat` reports neither a variable's decompressed size, nor whether it is complex, nor a
truncated file, so oversized or corrupt input could not be rejected before decoding. `loadmat` reads only whole
variables, whereas the offsets found here let `arrays` stream a variable that is larger than memory.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

HEADER_BYTES, READ_BYTES = 128, 2**16
BYTE_ORDERS = {b"IM": "<", b"MI": ">"}
MATRIX, COMPRESSED, OPAQUE = 14, 15, 17  # two data element types, and an array class
COMPLEX, LOGICAL = 0x800, 0x200  # array flags
INTEGER_CLASSES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
CLASSES = dict(enumerate(["cell", "struct", "object", "char", "sparse", "double", "single", *INTEGER_CLASSES], 1))
STORAGE_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}


@dataclass(frozen=True)
class VariableHeader:
    """The type, size and location of one top-level variable."""

    name: str
    matlab_class: str  # such as "double", "logical" or "cell"
    shape: tuple[int, ...]
    byte_count: int  # after decompression
    file_offset: int  # of the variable, or of its zlib data if it is compressed
    is_compressed: bool
    is_complex: bool
    storage_dtype: np.dtype[Any] | None  # of a dense numeric array; may be narrower than its class
    data_offset: int  # of that array's values, in the stream that `open_stream` returns

    def open_stream(self, path: Path) -> IO[bytes]:
        """Open the file `path` at this variable, decompressing it if necessary. The caller closes the stream."""
        file = path.open("rb")
        file.seek(self.file_offset)
        return io.BufferedReader(_ZlibReader(file)) if self.is_compressed else file


def matches_header(head: bytes) -> bool:
    """Return whether `head` starts a version 5 file. A version 4 file has a zero among its first four bytes."""
    return head[126:HEADER_BYTES] in BYTE_ORDERS and 0 not in head[:4]


def iter_variable_headers(path: Path) -> Iterator[VariableHeader]:
    """Yield the header of each variable in `path` without decoding its values. Raises ValueError if it is corrupt."""
    with path.open("rb") as file:
        byte_order, end = BYTE_ORDERS[file.read(HEADER_BYTES)[126:]], path.stat().st_size
        while (start := file.tell()) < end:
            code, size = struct.unpack(f"{byte_order}2I", _read_exactly(file, 8))
            if (stop := start + 8 + size) > end or code not in (MATRIX, COMPRESSED):
                raise ValueError("it is truncated or corrupt")
            file.seek(start := start + 8 * (code == COMPRESSED))
            stream = io.BufferedReader(_ZlibReader(file, closes_file=False)) if code == COMPRESSED else file
            # An unnamed variable is MATLAB's internal data.
            if (header := _read_variable_header(stream, byte_order, start, code == COMPRESSED)).name:
                yield header
            file.seek(stop)


def _read_variable_header(stream: IO[bytes], byte_order: str, start: int, is_compressed: bool) -> VariableHeader:
    """Parse the header at the position of `stream`. `start` is the variable's offset in the file."""

    def read_tag() -> tuple[int, int, int]:
        """Return the type code, size and padding of the next element. Up to 4 data bytes fit within the 8-byte tag."""
        (word,) = struct.unpack(f"{byte_order}I", _read_exactly(stream, 4))
        if size := word >> 16:
            return word & 0xFFFF, size, 4 - size
        (size,) = struct.unpack(f"{byte_order}I", _read_exactly(stream, 4))
        return word, size, -size % 8

    def read_field() -> bytes:
        _, size, padding = read_tag()
        if size > READ_BYTES:
            raise ValueError("it is corrupt")
        return _read_exactly(stream, size + padding)[:size]

    size, flags = read_tag()[1], int(np.frombuffer(read_field(), f"{byte_order}u4")[0])
    shape = () if flags & 0xFF == OPAQUE else tuple(np.frombuffer(read_field(), f"{byte_order}u4").tolist())
    name, matlab_class, dtype = read_field().decode("latin-1"), CLASSES.get(flags & 0xFF, "object"), None
    if matlab_class in ("double", "single", *INTEGER_CLASSES):
        code, length, _ = read_tag()
        value_count = np.prod(shape, dtype=object)
        if code not in STORAGE_DTYPES or length != value_count * np.dtype(STORAGE_DTYPES[code]).itemsize:
            raise ValueError(f"its variable {name} is corrupt")
        matlab_class = "logical" if flags & LOGICAL else matlab_class
        dtype = np.dtype(byte_order + STORAGE_DTYPES[code])
    is_complex = bool(flags & COMPLEX)
    return VariableHeader(name, matlab_class, shape, size, start, is_compressed, is_complex, dtype, stream.tell())


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ValueError("it is truncated")
    return data


class _ZlibReader(io.RawIOBase):
    """A stream of the decompressed zlib data at the current position of `file`. It seeks only forwards."""

    def __init__(self, file: IO[bytes], closes_file: bool = True) -> None:
        self._file, self._closes_file, self._decompressor, self._position = file, closes_file, zlib.decompressobj(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        while self._position < position and self.read(min(position - self._position, READ_BYTES)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        data, compressed = b"", b"?"
        while compressed and not data and not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail or self._file.read(READ_BYTES)
            data = self._decompressor.decompress(compressed, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._closes_file:
            self._file.close()
        super().close()
