"""Losslessly compressed datasets that need only HDF5's built-in filters: scale-offset, shuffle and deflate.

The chunks are encoded here and not by the library, whose deflate is four times slower and holds the GIL, and whose
scale-offset packs values at a bit width that deflate cannot compress. Any HDF5 reader decodes them, and verifies the
Adler-32 checksum that ends each deflate stream.
"""

import math
import struct
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import h5py
import numpy as np
from numpy.typing import NDArray

from drivers.types import AnyArray

DEFLATE = import_module("isal.isal_zlib" if find_spec("isal") else "zlib")  # ISA-L supports only x86-64 and ARM64
DEFLATE_LEVEL = 2  # measured with ISA-L: level 1 is as fast and 7% larger on masks, and 3 is slower and no smaller
CHUNK_BYTES = 2**18  # before compression; reading one row decodes its whole chunk
SAMPLE_BYTES = 2**14  # that are compressed with and without the shuffle filter, to select one
# The scale-offset filter's chunk header: bits per value, size of the offset field, and the float32 offset.
SCALE_OFFSET_HEADER = struct.Struct("<IBf12x")
COUNT_BITS = 16
MAX_COUNT = 2**COUNT_BITS - 2  # the filter reserves the highest code for the dataset's fill value


def write_compressed(file: h5py.File, key: str, values: AnyArray) -> None:
    """Store the non-empty numeric array `values` as `key`. It reads back with the same dtype and the same bits.

    float32 values that are one offset plus 16-bit integers, such as counts above dark, are stored as those integers.
    """
    chunk_count = -(-len(values) // max(1, CHUNK_BYTES // values[0].nbytes))
    row_count = -(-len(values) // chunk_count)  # equalised, as the last chunk is padded to the full size
    starts = range(0, len(values), row_count)
    chunks = [_pad_rows(values[start : start + row_count], row_count) for start in starts]
    packed_chunks = _pack_counts(chunks)
    is_shuffled = bool(packed_chunks) or _is_shuffle_smaller(chunks[0])
    dataset = _create_dataset(file, key, len(values), chunks[0], is_shuffled, is_packed=bool(packed_chunks))
    for start, chunk in zip(starts, packed_chunks or chunks, strict=True):
        _write_chunk(dataset, start, _deflate(chunk, values.itemsize if is_shuffled else 1))


def write_compressed_rows(file: h5py.File, key: str, row_count: int, batches: Iterable[AnyArray]) -> None:
    """Store `batches` of `row_count` rows in total as `key`, with only one batch in memory. Each row is a chunk."""
    for index, row in enumerate(row for batch in batches for row in batch):
        if index == 0:
            is_shuffled = _is_shuffle_smaller(row)
            dataset = _create_dataset(file, key, row_count, row[None], is_shuffled, is_packed=False)
        _write_chunk(dataset, index, _deflate(row, row.itemsize if is_shuffled else 1))


def read_compressed(dataset: h5py.Dataset) -> AnyArray:
    """Return all of `dataset`. Packed counts are decoded here, twice as fast as by the library."""
    if dataset.scaleoffset == 0 and dataset.dtype == np.dtype("<f4") and dataset.chunks[1:] == dataset.shape[1:]:
        values, row_count = np.empty(dataset.shape, np.float32), dataset.chunks[0]
        with suppress(ValueError, DEFLATE.error):  # the library decodes any other encoding, or reports the corruption
            for start in range(0, len(values), row_count):
                _, encoded = dataset.id.read_direct_chunk((start, *[0] * (dataset.ndim - 1)))
                _decode_counts(encoded, math.prod(dataset.chunks), values[start : start + row_count].reshape(-1))
            return values
    return dataset[()]  # type: ignore[no-any-return]


def _decode_counts(encoded: bytes, value_count: int, output: NDArray[np.float32]) -> None:
    """Fill `output` with the first of a chunk's `value_count` values. Raises ValueError for another encoding."""
    packed, decompressor = _allocate_packed_chunk(value_count), DEFLATE.decompressobj()
    shuffled = np.frombuffer(decompressor.decompress(encoded, len(packed) + 1), np.uint8)
    if len(shuffled) != len(packed) or not decompressor.eof:
        raise ValueError(f"the chunk does not have {len(packed)} bytes")
    end = len(packed) - len(packed) % output.itemsize
    for index, plane in enumerate(shuffled[:end].reshape(output.itemsize, -1)):
        packed[index : end : output.itemsize] = plane
    packed[end:] = shuffled[end:]
    bit_count, _, offset = SCALE_OFFSET_HEADER.unpack_from(packed.data)
    counts = packed[SCALE_OFFSET_HEADER.size : -1].view(">u2")[: len(output)].astype(np.uint16)
    if bit_count != COUNT_BITS or counts.max() > MAX_COUNT:
        raise ValueError(f"the chunk has fill values, or not {COUNT_BITS} bits per value")
    np.add(counts, np.float32(offset), out=output)


def _allocate_packed_chunk(value_count: int) -> NDArray[np.uint8]:
    return np.zeros(SCALE_OFFSET_HEADER.size + value_count * COUNT_BITS // 8 + 1, np.uint8)  # the filter adds one byte


def _create_dataset(
    file: h5py.File, key: str, row_count: int, chunk: AnyArray, is_shuffled: bool, *, is_packed: bool
) -> h5py.Dataset:
    filters = {"scaleoffset": 0 if is_packed else None, "shuffle": is_shuffled, "compression": DEFLATE_LEVEL}
    return file.create_dataset(key, (row_count, *chunk.shape[1:]), chunk.dtype, chunks=chunk.shape, **filters)


def _write_chunk(dataset: h5py.Dataset, start_row: int, encoded: bytes) -> None:
    dataset.id.write_direct_chunk((start_row, *[0] * (dataset.ndim - 1)), encoded)


def _pad_rows(rows: AnyArray, row_count: int) -> AnyArray:
    """Return `rows`, extended to `row_count` rows with copies of its first element."""
    if len(rows) == row_count:
        return rows
    padded = np.full((row_count, *rows.shape[1:]), rows.flat[0], rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _pack_counts(chunks: list[AnyArray]) -> list[NDArray[np.uint8]]:
    """Return `chunks` as the scale-offset filter encodes them, or an empty list if that would change any bit."""
    packed_chunks = []
    for chunk in chunks:
        if chunk.dtype != np.dtype("<f4") or not float(chunk.max()) - float(offset := chunk.min()) <= MAX_COUNT:
            return []
        counts = np.rint(chunk - offset).astype(np.uint16)
        if not np.array_equal((counts + offset).view(np.uint32), chunk.view(np.uint32)):
            return []
        packed = _allocate_packed_chunk(counts.size)
        SCALE_OFFSET_HEADER.pack_into(packed.data, 0, COUNT_BITS, 8, offset)
        packed[SCALE_OFFSET_HEADER.size : -1].view(">u2")[:] = counts.ravel()
        packed_chunks.append(packed)
    return packed_chunks


def _is_shuffle_smaller(values: AnyArray) -> bool:
    """Return whether shuffling shrinks `values`. It does not if they take few distinct values, as random masks do."""
    sample_size = SAMPLE_BYTES // values.itemsize
    sample = values.ravel()[max(values.size - sample_size, 0) // 2 :][:sample_size]
    return len(_deflate(sample, values.itemsize)) < len(_deflate(sample, 1))


def _deflate(values: AnyArray, plane_count: int) -> bytes:
    """Return the zlib stream of the bytes of `values`, shuffled into `plane_count` byte planes."""
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    end = len(data) - len(data) % plane_count  # the shuffle filter leaves the remaining bytes in order
    compressor, parts = DEFLATE.compressobj(DEFLATE_LEVEL), list[bytes]()
    for plane in range(plane_count):  # the flush gives each plane its own Huffman code
        parts += compressor.compress(data[plane:end:plane_count].copy()), compressor.flush(DEFLATE.Z_SYNC_FLUSH)
    return b"".join([*parts, compressor.compress(data[end:]), compressor.flush()])
