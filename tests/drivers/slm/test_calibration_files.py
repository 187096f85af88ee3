from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from drivers.slm.panel.calibration_files import read_flatness, read_lut
from drivers.slm.panel.geometry import Panel
from drivers.types import BenchError

GREY_LEVELS = np.array([0, 40, 100, 160, 210, 255])
PHASES = np.array([0, 0.75, 2.25, 4.5, 6.0, 7.5])
LEVELS = np.random.default_rng(0).integers(256, size=(6, 10), dtype=np.uint8)


def parse_lut(text, name="lut.csv", unit="rad"):
    Path(name).write_bytes(text.encode())
    return read_lut(Path(name), unit, 8)


def format_table(row="{},{}\n", phases=PHASES, grey_levels=GREY_LEVELS):
    return "".join(map(row.format, grey_levels, phases))


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        (format_table(), "rad"),
        ("\ufeffPanel 7 at 532 nm\r\n\r\ngrey,phase\r\n" + format_table("{}, {},\r\n") + ",,\r\n", "rad"),
        (format_table("{};{}\n").replace(".", ","), "rad"),
        (format_table("{}\t{}  # measured\n").replace(".", ","), "rad"),
        (format_table('"{}"|"{}"\n').replace(".", ",").replace("|", ","), "rad"),
        (format_table(grey_levels=GREY_LEVELS[::-1], phases=PHASES[::-1]), "rad"),
        (format_table(phases=1 - PHASES), "rad"),
        (format_table("{}  {}\n").replace(".", ","), "rad"),
        ("Phase (rad),who,Gray level\n" + format_table("{1},A B,{0}\n"), "rad"),
        (format_table(phases=PHASES % (2 * np.pi)), "rad"),
        (format_table(phases=PHASES / np.pi), "pi"),
        (format_table(phases=np.degrees(PHASES)), "deg"),
        ("\n".join(map(str, np.interp(range(256), GREY_LEVELS, PHASES))), "rad"),
    ],
)
def test_read_lut_accepts_common_text_formats(text, unit):
    assert np.array(parse_lut(text, unit=unit))[GREY_LEVELS] == pytest.approx(PHASES, abs=1e-5)


def test_truncated_lut_limits_grey_levels_to_last_entry():
    panel = Panel(curve=parse_lut("0,0\n200,6.2"))
    assert panel.convert_to_grey_levels(np.linspace(0, 2 * np.pi, 999)).max() == pytest.approx(200, abs=0.5)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (format_table("{} {}\n", GREY_LEVELS * 8), "slm123_at532.lut", "drive levels, not phases"),
        (format_table("{} {}\n", GREY_LEVELS * 8), "renamed.txt", "drive levels"),
        (format_table(phases=PHASES / np.pi), "a.csv", "Set lut_unit"),
        (format_table(grey_levels=GREY_LEVELS * 4), "a.csv", "from 0 to about 255"),
        (format_table(phases=[0, 3, 7, 5, 6, 8]), "a.csv", "steadily"),
        (format_table() + "oops,1\n", "a.csv", "line 7"),
        (format_table("{},{},1\n"), "a.csv", "two columns"),
        ("grey,phase / π\n" + format_table(), "a.csv", "seems to be in pi"),
        ("grey,phase\n0,nan\n" + format_table(), "a.csv", "line 2"),
        ("", "a.csv", "two columns"),
    ],
)
def test_read_lut_with_invalid_or_ambiguous_file_raises(text, name, message):
    with pytest.raises(BenchError, match=message):
        parse_lut(text, name)


@pytest.mark.parametrize(("name", "mode"), [("CAL_1_532nm.bmp", "L"), ("a.BMP", "RGB"), ("a.png", "P")])
def test_read_flatness_scales_image_to_two_pi_and_crops_extra_columns(name, mode):
    Image.fromarray(LEVELS).convert(mode).save(name)
    assert read_flatness(Path(name), (6, 8)) == pytest.approx(LEVELS[:, :8] * np.pi / 128)


def test_read_flatness_accepts_santec_csv_and_radian_arrays():
    rows = [["Y/X", *range(10)], *([number, *row] for number, row in enumerate(LEVELS.astype(int) * 4))]
    Path("a.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    np.save("a.npy", LEVELS * np.pi / 128)
    for name in ("a.csv", "a.npy"):
        assert read_flatness(Path(name), (6, 10)) == pytest.approx(LEVELS * np.pi / 128)


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.bmp", lambda name: Image.fromarray(LEVELS.T).save(name), r"shape is \(10, 6\)"),
        ("a.png", lambda name: Image.fromarray(LEVELS.astype("u2")).save(name), "8-bit"),
        ("a.png", lambda name: Image.fromarray(np.dstack([LEVELS, LEVELS, ~LEVELS])).save(name), "in colour"),
        ("a.npy", lambda name: np.save(name, LEVELS), "radians"),
        ("a.csv", lambda name: np.savetxt(name, LEVELS, delimiter=","), "Santec's layout"),
        ("a.h5", lambda name: Path(name).write_bytes(b"HDF"), "BMP or PNG"),
        ("a.bmp", lambda name: None, "No such file|not found"),
    ],
)
def test_read_flatness_with_invalid_or_ambiguous_file_raises(name, save, message):
    save(name)
    with pytest.raises(BenchError, match=message):
        read_flatness(Path(name), (6, 10))
