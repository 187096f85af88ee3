"""Compressed datasets read back bit for bit with plain h5py, are small, and reveal corruption."""

import io
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from app.files.formats import hdf5_compression
from app.files.formats.hdf5_compression import read_compressed, write_compressed, write_compressed_rows

SHAPES = array_shapes(max_dims=3, max_side=7)
BUILT_IN_FILTERS = {h5py.h5z.FILTER_SCALEOFFSET, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE}
QUICK = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def write_file(values):
    with h5py.File(stream := io.BytesIO(), "w") as file:
        write_compressed(file, "values", values)
    return stream


def assert_round_trip(values):
    """Assert that h5py returns the bits of `values`. Return the stored size as a fraction of the array's."""
    with h5py.File(write_file(values)) as file:
        dataset = file["values"]
        assert (dataset.dtype, dataset.shape, dataset[()].tobytes()) == (values.dtype, values.shape, values.tobytes())
        assert read_compressed(dataset).tobytes() == values.tobytes()
        properties = dataset.id.get_create_plist()
        assert {properties.get_filter(index)[0] for index in range(properties.get_nfilters())} <= BUILT_IN_FILTERS
        return dataset.id.get_storage_size() / values.nbytes


def generate_counts():
    return np.random.default_rng(0).exponential(300, (5, 64, 64)).round().clip(max=4095).astype(np.float32)


@pytest.fixture(params=[hdf5_compression.DEFLATE, zlib], ids=["default", "zlib"])
def small_chunks(request):
    """Use each deflate library, with chunks so small that an array has several and the last is padded."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hdf5_compression, "DEFLATE", request.param)
        patch.setattr(hdf5_compression, "CHUNK_BYTES", 64)
        yield


@QUICK
@given(arrays(st.sampled_from(["<f4", ">f4", "f2", "f8", "c8", "u1", "i2", "i8", "?"]), SHAPES))
@example(np.float32([0.0, -0.0, 1.0]))
@example(np.float32([np.inf, np.inf]))
@example(np.float32([np.nan, 1]))
@example(np.float32([-3e38, 3e38]))
def test_write_compressed_any_array_round_trips(small_chunks, values):
    assert_round_trip(values)
    assert_round_trip(values.T)


@QUICK
@given(arrays(np.uint16, SHAPES), st.integers(0, 4095) | st.floats(0, 4095, width=32))
@example(np.uint16([0, 65534]), 100)
@example(np.uint16([0, 65535]), 100)
def test_write_compressed_counts_above_dark_round_trip(small_chunks, counts, dark):
    assert_round_trip(np.subtract(counts, np.float32(dark), dtype=np.float32))


@pytest.mark.parametrize(
    ("process", "max_fraction"),
    [
        (lambda counts: counts - 82, 0.35),
        (lambda counts: counts - 81.5, 0.35),
        (lambda counts: 16 * counts, 0.36),
        (lambda counts: (counts + counts[::-1]) / 2, 0.5),
        (lambda counts: counts % 256 * np.float32(2 * np.pi / 256), 0.45),
        (lambda counts: counts**1.1 - np.random.default_rng(1).random((64, 64), np.float32), 0.9),
    ],
    ids=["integer dark", "fractional dark", "left-aligned", "averaged", "random masks", "linearised"],
)
def test_write_compressed_size_is_bounded(process, max_fraction):
    assert assert_round_trip(process(generate_counts())) < max_fraction


def test_write_compressed_rows_joins_batches():
    values = np.sqrt(generate_counts())
    with h5py.File(io.BytesIO(), "w") as file:
        write_compressed_rows(file, "values", len(values), np.split(values, [2]))
        assert np.array_equal(file["values"], values)


def test_write_compressed_flipped_bit_is_detected():
    stream = write_file(generate_counts())
    with h5py.File(stream) as file:
        chunk = file["values"].id.get_chunk_info(0)
    for offset in np.linspace(0, chunk.size - 1, 20, dtype=int):
        data = bytearray(stream.getvalue())
        data[chunk.byte_offset + offset] ^= 1
        with h5py.File(io.BytesIO(data)) as file, pytest.raises(OSError, match="filter"):
            read_compressed(file["values"])


@pytest.mark.parametrize("max_count", [4095, 65000])
def test_read_compressed_decodes_chunks_of_the_library(max_count):
    values = np.minimum(generate_counts() * 20, max_count) - 40
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("a", data=values, chunks=(2, 64, 64), scaleoffset=0, shuffle=True, compression=1)
        assert np.array_equal(read_compressed(dataset), values)
