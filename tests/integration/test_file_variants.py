"""Each reader returns the expected values for common variants of its file format, or names the cause of failure."""

import re
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from scipy.io import savemat

from app.config.schema import load_config
from app.config.writer import write_config_values
from app.errors import LabError
from app.files.formats.frames import open_frames
from app.files.formats.signals import read_signal
from app.files.retina.recordings import read_recording
from app.files.targets import load_targets
from drivers.emulator.fiber.measured_matrix import MeasuredFiber
from drivers.emulator.settings import EmulatedCameraSettings, MatrixSettings
from drivers.formats.arrays import list_variables
from drivers.slm.panel.calibration_files import read_flatness, read_lut
from drivers.types import BenchError

RNG = np.random.default_rng(0)
STACK = RNG.integers(255, size=(9, 6, 10), dtype=np.uint8)
STACK[:, 0, 0] = 255
MAP, SIGNAL = STACK[0] * np.pi / 128, [0.25, 1200.5, -1.5, 12]
MATRIX = np.exp(1j * RNG.normal(size=(9, 4)))
PHASES = np.linspace(0, 7.65, 256).round(2)
CONFIG = """bench:
  driver: devices
  input_shape: [9, 9]
  panel:
    preset: hamamatsu
    lut: a.csv
  camera:
    producer: a.cti
    exposure_s: 0.001
"""


def read_settings(path):
    bench = load_config(path).bench
    return str(bench.panel.lut), bench.camera.exposure_s


def read_matrix(path):
    fiber = MeasuredFiber(MatrixSettings(file=path), 1, EmulatedCameraSettings())
    columns = np.array([fiber.compute_field(unit_vector.reshape(2, 2), 0).ravel() for unit_vector in np.eye(4)]).T
    return columns / np.abs(columns).max()


READERS = {
    "config": read_settings,
    "lut": lambda path: read_lut(path, "rad", 8),
    "lut10": lambda path: read_lut(path, "rad", 10)[1000],
    "flatness": lambda path: read_flatness(path, (6, 10)),
    "signal": read_signal,
    "patterns": lambda path: open_frames(path, "patterns").read_all(lambda: None, 1),
    "targets": lambda path: [255 * target.image for target in load_targets(path).targets],
    "matrix": read_matrix,
    "recording": read_recording,
}


def make_text(content, name="a.CSV", encoding="utf-8"):
    return name, lambda path: path.write_bytes(content.encode(encoding))


def make_config(old, new, encoding="utf-8"):
    return make_text(CONFIG.replace(old, new), "a.YAML", encoding)


def make_npz(**arrays):
    def save(path):
        with path.open("wb") as stream:
            np.savez_compressed(stream, **arrays)

    return "a.NPZ", save


def make_hdf5(**arrays):
    def save(path):
        with h5py.File(path, "w") as file:
            file.update(arrays)

    return "a.H5", save


def make_matlab_7(**arrays):
    return "a.MAT", lambda path: savemat(path, arrays | {"note": "run 3", "none": []}, do_compression=True)


def make_matlab_73(**arrays):
    """Return a v7.3 file of `arrays` plus an empty array, which MATLAB stores as its dimensions."""

    def save(path):
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, array in (arrays | {"none": np.zeros(2, "u8")}).items():
                stored = np.atleast_2d(array).T
                if np.iscomplexobj(stored):
                    stored = np.rec.fromarrays([stored.real, stored.imag], names="real,imag")
                file.create_dataset(name, data=stored, compression=1).attrs["MATLAB_class"] = np.bytes_("double")
            file["none"].attrs["MATLAB_empty"] = np.uint8(1)
        with path.open("r+b") as stream:
            stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")

    return "a.MAT", save


def encode_element(code, data, size=None):
    return struct.pack(">2I", code, size or len(data)) + data + bytes(-len(data) % 8)


def make_big_endian(class_code, shape, data=b"", size=None):
    """Return a -v7 file with one compressed variable. `size` overrides the byte count that its header declares."""
    head = (
        encode_element(6, struct.pack(">2I", class_code, 0))
        + encode_element(5, np.array(shape, ">i4").tobytes())
        + encode_element(1, b"x")
    )
    compressed = zlib.compress(encode_element(14, head + data, size))
    content = b"MATLAB 5.0 MAT-file".ljust(124) + b"\1\0MI" + struct.pack(">2I", 15, len(compressed)) + compressed
    return "a.mat", lambda path: path.write_bytes(content)


def make_header_only(*shape):
    """Return a file that declares `shape` but stores no values, so a test is fast only if it is rejected unread."""

    def save(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", shape, "f8", chunks=True)

    return "a.mat", save


def format_lines(row_format, *columns):
    return "".join(map(row_format.format, *columns))


IMAGEJ = "a.TIF", lambda path: tifffile.imwrite(path, STACK, imagej=True, truncate=True)
SANTEC = (
    "Y/X;"
    + format_lines("{};", range(10))
    + format_lines("\r\n{}" + ";{}" * 10, range(6), *(4 * STACK[0].T.astype(int)))
)
WINDOWS = r"C:\new\Zoë's table.csv"
VALID_VARIANTS = [
    ("config", "plain Windows path", make_config("a.csv", WINDOWS), (WINDOWS, 0.001)),
    ("config", "single quotes", make_config("a.csv", r"'C:\SLM #2\a.csv'"), (r"C:\SLM #2\a.csv", 0.001)),
    ("config", "doubled backslashes", make_config("a.csv", r'"C:\\new\\\u00e9.csv"'), (r"C:\new\é.csv", 0.001)),
    ("config", "path in a comment", make_config("a.csv", r'a.csv # "C:\new\a.csv"'), ("a.csv", 0.001)),
    ("config", "tabs", make_config(": 0.001", ":\t1E-3\t# s\n\t\n\t# end"), ("a.csv", 0.001)),
    ("lut", "decimal commas alone", make_text(format_lines("{}\n", PHASES).replace(".", ",")), PHASES),
    ("config", "Windows-1252", make_config("a.csv", "é.csv", "cp1252"), ("é.csv", 0.001)),
    ("lut", "UTF-16", make_text("0\t0\n255\t7.65", encoding="utf-16"), PHASES),
    ("flatness", "UTF-16", make_text(SANTEC, encoding="utf-16"), MAP),
    ("lut", "notes", make_text("phase,note\n-,\n" + format_lines("{},ok\n", PHASES)), PHASES),
    ("lut", "exponents", make_text("0 0,0E+00\n255 7,65E+00"), PHASES),
    ("lut", "from column B", make_text("Panel 7;;\n;grey;phase\n;0;0\n;255;7,65\n;;"), PHASES),
    ("lut10", "thousands", make_text("grey;phase\n0;0\n1.000;6,5\n1\xa0023;6,75"), 6.5),
    ("flatness", "semicolons", make_text("\ufeffsep=;\r\n" + SANTEC), MAP),
    *(
        ("flatness", save.__name__, save(phase=MAP, nm=532.0), MAP)
        for save in (make_npz, make_hdf5, make_matlab_7, make_matlab_73)
    ),
    ("signal", "thousands", make_text('signal\n0.25\n"1,200.5"\n-1.5\n12'), SIGNAL),
    ("signal", "German thousands", make_text("t;power\n0;0,25\n1;1.200,5\n2;-1,5\n3;12"), SIGNAL),
    ("signal", "only thousands", make_text('n,counts\n0,"1,200,345"\n1,987\n2,"12,345"'), [1200345, 987, 12345]),
    ("signal", "total", make_text("n,counts\n" + format_lines("{},{}\n", range(4), SIGNAL) + "Total,1211.25"), SIGNAL),
    ("signal", "units", make_text("laser,power\n(W),(mW)\n" + format_lines("1,{}\n", SIGNAL)), SIGNAL),
    (
        "signal",
        "details",
        make_text("Wavelength;633\nTime;Value\n" + format_lines("10:0{};{}\n", range(4), SIGNAL)),
        SIGNAL,
    ),
    (
        "signal",
        "a detail of power",
        make_text("Power range,auto\nt,V\n" + format_lines("{},{}\n", range(4), SIGNAL)),
        SIGNAL,
    ),
    ("signal", "date as title", make_text("14.03.2024\n" + format_lines("{}\n", SIGNAL)), SIGNAL),
    ("signal", "a rare note", make_text("signal,note\n0.25,\n1200.5,lamp on\n-1.5,\n12,"), SIGNAL),
    ("signal", "pandas with tabs", make_text("\t0\n" + format_lines("{}\t{}\n", range(4), SIGNAL)), SIGNAL),
    *(
        ("signal", save.__name__, save(y=SIGNAL, gain=2.0), SIGNAL)
        for save in (make_npz, make_hdf5, make_matlab_7, make_matlab_73)
    ),
    ("patterns", "v73", make_matlab_73(P=STACK.transpose(1, 2, 0)), STACK),
    (
        "patterns",
        "doubles as bytes",
        make_big_endian(6, (6, 10, 9), encode_element(2, STACK.swapaxes(1, 2).tobytes())),
        STACK,
    ),
    ("patterns", "ImageJ", IMAGEJ, STACK),
    ("targets", "ImageJ", IMAGEJ, STACK),
    ("targets", "hdf5", make_hdf5(images=STACK), STACK),
    (
        "targets",
        "big-endian",
        make_big_endian(11, (6, 10), encode_element(4, STACK[0].T.astype(">u2").tobytes())),
        STACK[:1],
    ),
    ("matrix", "hdf5", make_hdf5(T=MATRIX, stimulus=MAP), MATRIX),
]
INVALID_VARIANTS = [
    ("config", make_config("a.csv", r'"C:\new\table.csv"'), r"Write it in single quotes: 'C:\new\table.csv'"),
    ("config", make_config("a.csv", r'"C:\Users\a.csv"'), "line 6 has a Windows path in double quotes"),
    ("config", make_config("a.cti", r'"vendor\bin.cti"'), "line 8 has a Windows path"),
    ("config", make_config("a.csv", r"C:\SLM #2\a.csv"), "the # in line 6 starts a comment"),
    ("config", make_config("a.csv", "“a.csv”"), "curly quotes"),
    ("config", make_config("0.001", "0,001"), "with a decimal point, as 0.001"),
    ("config", make_config("0.001", "1,000"), "no comma between thousands"),
    ("config", make_config("0.001", "1 ms"), "the number alone"),
    ("config", make_config("0.001", "1\n    roi: {left_px: 2,5}"), "decimal comma"),
    ("config", make_config("[9, 9]", "9x9"), "square brackets"),
    ("config", make_config("  driver", "\tdriver"), "line 2 is indented with a tab"),
    ("config", make_config("_s: ", "_s:\xa0"), "line 9 has a non-breaking space"),
    ("config", make_config("_s: ", "_s:"), "line 9: 'exposure_s:0.001'. Write 'key: value'"),
    ("config", make_config("a.csv", "a\0.csv"), "line 6 has a control character"),
    ("lut", make_text("grey,phase\n0,0\n100,3,25\n255,7"), "line 3"),
    ("lut", make_text("grey,phase\n0,0,0\n100,3,25\n255,7,65"), "decimal commas between commas"),
    ("lut", make_text("0,n/a\n100,3.25\n255,7.65"), "line 1"),
    ("lut", make_text("phase (deg)\n" + format_lines("{}\n", PHASES)), "seems to be in deg"),
    ("flatness", make_text(SANTEC + "x"), "line 7"),
    ("flatness", make_matlab_73(phase=MAP.T), "Transpose it"),
    ("flatness", make_npz(phase=1.0 * STACK[0]), "like grey levels"),
    ("flatness", make_matlab_7(a=MAP, b=-MAP), "one map"),
    ("flatness", make_header_only(10**5, 10**5), "its shape is (100000, 100000)"),
    *(
        ("signal", make_text(f"signal\n{first}\n1.5\n0.5\n2"), f"line 2 is not a number: '{first}'")
        for first in ("0.2.5", "O.25", "0.25 mW", "overflow", "#DIV/0!", "1.#INF")
    ),
    ("signal", make_text("time,power\n10:00,\n10:01,1.5\n10:02,0.5"), "line 2"),
    ("signal", make_text("n/a,1.5,0.5,2"), "line 1"),
    ("signal", make_text("t,power,laser\n0,1.25,1\n1,1.75,1\n2,1.2"), "line 4"),
    ("signal", make_text('n,counts\n0,"12,345"\n1,987\n2,"11,045"'), "12,345 in line 2 may have a decimal mark or"),
    ("signal", make_text("n;counts\n0;12.345\n1;987\n2;11.045"), "decimal mark or a thousands"),
    ("signal", make_text("1\n" * 200_000), "200,000 lines, and the limit"),
    ("signal", make_header_only(1, 10**8), "100,000,000 readings, and the limit"),
    ("patterns", make_matlab_7(data={"P": STACK}), "data (1, 1)"),
    ("patterns", make_big_endian(2, (1, 1)), "save -struct"),
    ("targets", make_big_endian(1, (1, 1), size=4 * 10**9), "needs 4.0 GB"),
    ("targets", make_header_only(9000, 9000), "81,000,000 pixels, and the limit"),
    ("matrix", make_text("1,2\n3,4", "a.npy"), "not a NumPy file"),
    ("matrix", make_header_only(10**5, 10**5), "too much for this computer's memory"),
    ("recording", make_matlab_7(data={"stimulus": STACK}), "save -struct"),
]


def write_variant(name, save):
    path = Path("Mesures d'été (2)", name)
    path.parent.mkdir()
    save(path)
    return path


@pytest.mark.parametrize(
    ("reader", "file", "expected"), [pytest.param(r, *rest, id=f"{r}-{n}") for r, n, *rest in VALID_VARIANTS]
)
def test_reader_valid_variant_gives_expected_result(reader, file, expected):
    actual = READERS[reader](write_variant(*file))
    assert actual == expected if reader == "config" else np.array(actual) == pytest.approx(np.array(expected), abs=1e-4)


@pytest.mark.parametrize(("reader", "file", "cause"), INVALID_VARIANTS)
def test_reader_invalid_variant_names_cause(reader, file, cause, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 8 * 10**9}))
    with pytest.raises((LabError, BenchError), match=re.escape(cause)):
        READERS[reader](write_variant(*file))


def test_write_config_values_preserves_tabs():
    before = "\ufeff# Zoë\r\nbench:\r\n  driver:\temulator\r\n  seed:\t1\t# fiber\r\n\t\r\n"
    write_config_values(path := write_variant(*make_text(before)), {"bench.seed": 2})
    assert path.read_bytes().decode() == before.replace("1", "2").replace("\t", " ")


def test_matlab_v7_variable_supports_partial_read_and_verifies_checksum():
    path = write_variant(*make_big_endian(9, (6, 10, 9), encode_element(2, STACK.swapaxes(1, 2).tobytes())))
    actual = list_variables(path)["x"]
    assert np.array_equal(np.concatenate(list(actual.read_blocks(2, 4, 7))), STACK[4:7])
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(zlib.error):
        actual.read_all()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "I;16"])
def test_read_images_strip_conversion_matches_whole_image(mode, monkeypatch):
    monkeypatch.setattr("app.files.formats.images.BLOCK_PIXELS", 40)
    image, exif = Image.fromarray(STACK[0]).convert(mode), Image.Exif()
    exif[0x0112] = 6
    image.save("a.png", exif=exif)
    with Image.open("a.png") as saved:
        upright = np.asarray(ImageOps.exif_transpose(saved).convert("L"))
    assert READERS["targets"]("a.png")[0] == pytest.approx(upright, abs=1e-4)


def test_write_config_values_preserves_windows_1252_encoding():
    path = write_variant(*make_config("a.csv", "é.csv # 25 µm", "cp1252"))
    original = path.read_bytes()
    with pytest.raises(LabError, match="cannot hold the new text"):
        write_config_values(path, {"bench.panel.lut": "π.csv"})
    write_config_values(path, {"bench.camera.exposure_s": 0.002})
    assert path.read_bytes() == original.replace(b"0.001", b"0.002")
