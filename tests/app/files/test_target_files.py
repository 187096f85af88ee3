"""Loading targets from MATLAB, NumPy, IDX, PNG and TIFF files in each supported layout."""

import gzip
import struct
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps
from scipy.io import savemat

from app.errors import LabError
from app.files.targets import load_digits, load_targets

DIGITS = load_digits()[:40]
WIDE = np.pad(DIGITS[:7], ((0, 0), (0, 0), (3, 5)))
GREY_16_BIT = (1000 + np.arange(48).reshape(6, 8)).astype(np.uint16)  # spans less than one 8-bit level


def assert_loads_as(source, expected):
    targets = load_targets(source).targets
    expected = np.asarray(expected, float)
    np.testing.assert_allclose([t.image for t in targets], expected / expected.max((1, 2), keepdims=True), atol=1e-5)
    return [target.name for target in targets]


def assert_rejected(source, message):
    with pytest.raises(LabError, match=message) as raised:
        load_targets(source)
    assert source in str(raised.value)


def encode_idx(array, code=8, shape=None):
    return struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *(shape or array.shape)) + array.tobytes()


def create_cell_array(*images):
    cells = np.empty(len(images), object)
    for n, image in enumerate(images):
        cells[n] = image
    return cells


def save_matlab_73(name, variables):
    def write_node(group, key, value):
        if isinstance(value, dict):
            node, matlab_class = group.create_group(key), "struct"
            for field, inner in value.items():
                write_node(node, field, inner)
        elif isinstance(value, str):
            node, matlab_class = group.create_dataset(key, data=np.array([[ord(c)] for c in value], "u2")), "char"
        elif (value := np.atleast_2d(value)).dtype == object:
            refs = [
                [write_node(group.file.require_group("#refs#"), f"{key}{n}", v).ref] for n, v in enumerate(value.flat)
            ]
            node, matlab_class = group.create_dataset(key, data=refs, dtype=h5py.ref_dtype), "cell"
        else:
            matlab_class = {"bool": "logical", "float64": "double"}.get(value.dtype.name, value.dtype.name)
            node = group.create_dataset(
                key, data=value.T.astype("u1") if matlab_class == "logical" else value.T, compression=1
            )
        node.attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return node

    with h5py.File(name, "w", userblock_size=512) as file:
        for key, value in variables.items():
            write_node(file, key, value)


parametrize_matlab_savers = pytest.mark.parametrize("save", [savemat, save_matlab_73])


@parametrize_matlab_savers
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (WIDE[0], WIDE[:1]),
        (WIDE.transpose(1, 2, 0) / 255, WIDE),
        (WIDE[:2].transpose(1, 2, 0), WIDE[:2]),
        (WIDE[:4].transpose(1, 2, 0), WIDE[:4]),
        (WIDE[:3].transpose(1, 2, 0) > 99, WIDE[:3] > 99),
        (WIDE.transpose(1, 2, 0)[:, :, None], WIDE),
        (np.dstack([WIDE[0]] * 3), WIDE[:1]),
        (WIDE, WIDE),
        (DIGITS, DIGITS),
        (create_cell_array(WIDE[0], np.dstack([WIDE[1] / 255] * 3), "a caption"), WIDE[:2]),
        ({"inner": WIDE[0], "gain": 2.0}, WIDE[:1]),
    ],
)
def test_load_targets_matlab_layouts_give_expected_images(save, stored, expected):
    save("a.mat", {"x": stored, "labels": np.arange(7), "note": "seven digits", "pitch": 8.0, "k": np.eye(3)})
    assert assert_loads_as("a.mat", expected)[0].startswith("a.mat/x")


@parametrize_matlab_savers
def test_load_targets_matlab_emnist_is_transposed(save):
    train = {"images": DIGITS.swapaxes(1, 2).reshape(-1, 784), "labels": np.ones((40, 1))}
    save("letters.mat", {"dataset": {"train": train, "mapping": np.ones((26, 3))}})
    assert assert_loads_as("letters.mat", DIGITS)[1] == "letters.mat/dataset.train.images[1]"


@parametrize_matlab_savers
@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (WIDE[:3].transpose(1, 2, 0) / 255, "one colour image or three"),
        (DIGITS.reshape(-1, 784), "flattened"),
        (np.arange(9.0), r"no image.*x \(1×9 float64\)"),
        (np.random.default_rng(0).random((40, 28, 28)), "may be 40 images of 28 × 28 pixels or 28 of 40 × 28"),
    ],
)
def test_load_targets_ambiguous_matlab_variable_names_cause(save, stored, message):
    save("a.mat", {"x": stored})
    assert_rejected("a.mat", message)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (WIDE[..., None], WIDE),
        (WIDE[:, None], WIDE),
        (np.stack([WIDE] * 3, -1), WIDE),
        (np.stack([WIDE] * 3, 1), WIDE),
        (np.dstack([WIDE[0]] * 3), WIDE[:1]),
        (np.dstack([0 * WIDE[0]] * 3 + [WIDE[0]]), WIDE[:1]),
        (WIDE[0, ..., None], WIDE[:1]),
        (DIGITS.transpose(1, 2, 0), DIGITS),
        (DIGITS[:28], DIGITS[:28]),
        (DIGITS.reshape(-1, 784), DIGITS),
        (DIGITS.reshape(-1, 784).T, DIGITS),
        (stripes := np.arange(50)[:, None] % 4 * np.ones(784), [stripes]),
        (image := DIGITS[0].repeat(5, 0).repeat(28, 1), [image]),
    ],
)
def test_load_targets_numpy_layouts_give_expected_images(stored, expected):
    np.save("a.npy", stored)
    assert_loads_as("a.npy", expected)


def test_load_targets_npz_skips_non_image_variables():
    labels = np.arange(40) % 10
    others = {"y": labels, "hot": np.eye(10)[labels], "note": "x", "pickle": np.array([print]), "tm": 1j * np.eye(9)}
    np.savez_compressed("a.npz", train=DIGITS[:2], **others, logo=WIDE[0], test=DIGITS[2])
    targets = load_targets("a.npz").targets
    assert [target.name for target in targets] == ["a.npz/train[0]", "a.npz/train[1]", "a.npz/logo", "a.npz/test"]
    assert targets[0].stack_id == targets[3].stack_id != targets[2].stack_id
    assert len(load_targets("a.npz:3").targets) == 3
    np.savez("none.npz", **others)
    assert_rejected("none.npz", "no image.*pickled")


def test_load_targets_npz_with_oversized_header_is_rejected():
    with zipfile.ZipFile("a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**5,) * 3})
    assert_rejected("a.npz", "truncated")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("train-images-idx3-ubyte", encode_idx(WIDE)),
        ("t10k-images.idx3-ubyte", encode_idx(WIDE)),
        ("train-images-idx3-ubyte (1).gz", gzip.compress(encode_idx(WIDE))),
        ("unpacked-images-idx3-ubyte.gz", encode_idx(WIDE)),
        ("emnist-letters-test-images-idx3-ubyte.gz", gzip.compress(encode_idx(WIDE.swapaxes(1, 2)))),
        ("floats.idx", encode_idx(WIDE.astype(">f4"), 13)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_targets_idx_loads_images_and_ignores_labels(name, data):
    Path(name).write_bytes(data)
    Path("train-labels-idx1-ubyte").write_bytes(encode_idx(np.arange(7, dtype=np.uint8)))
    assert_loads_as(name, WIDE)
    assert_loads_as(".", WIDE)
    assert not load_targets(".").skipped
    assert_rejected("train-labels-idx1-ubyte", "labels, not images")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (encode_idx(WIDE)[:9], "truncated"),
        (encode_idx(WIDE)[:-1], "truncated"),
        (gzip.compress(encode_idx(WIDE)[:-1]), "truncated"),
        (gzip.compress(encode_idx(WIDE))[:-30], "ended before"),
        (gzip.compress(encode_idx(WIDE))[:-8] + bytes(8), "CRC"),
        (gzip.compress(encode_idx(WIDE, shape=(2**32 - 1,) * 3)), "truncated"),
        (b"<html>Not found</html>", "not an IDX file"),
    ],
    ids=range(8),
)
def test_load_targets_corrupt_idx_names_cause(data, message):
    Path("x-idx3-ubyte").write_bytes(data)
    assert_rejected("x-idx3-ubyte", message)


@given(arrays(np.uint8, st.tuples(st.integers(1, 4), st.integers(5, 9), st.integers(5, 9))))
def test_load_targets_stack_round_trips_in_each_format(stack):
    stack[:, 0, :2] = 0, 1
    Path("a.idx").write_bytes(encode_idx(stack))
    np.savez("a.npz", stack)
    savemat("a.mat", {"a": stack.transpose(1, 2, 0)[:, :, None]}, do_compression=True)
    tifffile.imwrite("a.tif", stack.astype(np.uint16), photometric="minisblack")
    for name in ("a.idx", "a.npz", "a.mat", "a.tif"):
        assert_loads_as(name, stack)


def save_16_bit_png(name, bands):
    """Write `bands` as a 16-bit PNG, which Pillow cannot do for colour."""
    header = struct.pack(">IIBB3x", 8, 6, 16, {2: 4, 3: 2, 4: 6}[len(bands)])
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in np.dstack(bands).astype(">u2")))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + body)


@pytest.mark.parametrize(
    ("bands", "expected"),
    [
        ([GREY_16_BIT] * 3, GREY_16_BIT),
        ([GREY_16_BIT] * 2, GREY_16_BIT**2.0),
        ([GREY_16_BIT] * 3 + [GREY_16_BIT[::-1]], 1.0 * GREY_16_BIT * GREY_16_BIT[::-1]),
    ],
)
def test_load_targets_16_bit_colour_png_keeps_depth(bands, expected):
    save_16_bit_png("a.png", bands)
    assert_loads_as("a.png", [expected])


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (np.dstack([GREY_16_BIT] * 3), {"photometric": "rgb", "compression": "zlib", "predictor": True}),
        (np.stack([GREY_16_BIT] * 3), {"photometric": "rgb", "planarconfig": "separate", "byteorder": ">"}),
        (np.dstack([GREY_16_BIT, 0 * GREY_16_BIT + 9]), {"photometric": "minisblack", "extrasamples": ["unassalpha"]}),
        (np.dstack([GREY_16_BIT] * 4), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
        (65535 - GREY_16_BIT, {"photometric": "miniswhite"}),
        (GREY_16_BIT.astype(np.uint32) << 21, {"bigtiff": True}),
    ],
)
def test_load_targets_deep_tiff_keeps_depth(stored, options):
    tifffile.imwrite("a.tif", stored, **options)
    assert_loads_as("a.tif", [GREY_16_BIT])


def test_load_targets_lzw_or_preview_tiff_gives_main_image():
    Image.fromarray(GREY_16_BIT).save("lzw.tif", compression="tiff_lzw")
    with tifffile.TiffWriter("preview.tif") as file:
        file.write(GREY_16_BIT)
        file.write(WIDE[0], subfiletype=1)
    assert_loads_as(["lzw.tif", "preview.tif"], [GREY_16_BIT, GREY_16_BIT])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_targets_oriented_16_bit_tiff_matches_exif_transpose(orientation):
    tifffile.imwrite("a.tif", GREY_16_BIT, extratags=[(274, "H", 1, orientation)])
    image = Image.fromarray(GREY_16_BIT)
    image.getexif()[274] = orientation
    assert_loads_as("a.tif", [np.asarray(ImageOps.exif_transpose(image))])
