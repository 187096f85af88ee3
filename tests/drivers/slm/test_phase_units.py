"""The units and layouts of a panel's LUT and flatness map, through the config."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from drivers.slm.panel.settings import PanelSettings
from drivers.types import BenchError

GREY_LEVELS = np.arange(256)
PHASES = 2 * np.pi * (GREY_LEVELS / 255) ** 1.2
WAVEFRONT = np.linspace(-0.4, 0.9, 60).reshape(6, 10)


def build_panel(**settings):
    return PanelSettings(shape=(6, 10), **settings).build_panel((2, 2), "phase", None, Path())


def write_table(heading, *columns, encoding="utf-8"):
    rows = ["\t".join(map(str, row)) for row in zip(*columns, strict=True)]
    Path("lut.txt").write_bytes("\n".join([heading, *rows]).encode(encoding))


@pytest.mark.parametrize(
    ("heading", "columns", "encoding"),
    [
        ("My panel", (PHASES, GREY_LEVELS), "utf-8"),
        ("grey\tphase (°)", (GREY_LEVELS, np.degrees(PHASES)), "cp1252"),
        ("grey\tphase / π", (GREY_LEVELS, PHASES / np.pi), "utf-16"),
        ("grey\tphase [2π]", (GREY_LEVELS, PHASES / 2 / np.pi), "utf-8"),
        ("input\tretardance (waves)", (GREY_LEVELS, PHASES / 2 / np.pi), "utf-8"),
        ("Unit: pi", (PHASES / np.pi,), "utf-8"),
        ("", np.stack([GREY_LEVELS, PHASES], 1), "utf-8"),
    ],
)
def test_text_lut_uses_declared_unit_and_column_order(heading, columns, encoding):
    write_table(heading, *columns, encoding=encoding)
    assert build_panel(lut="lut.txt")[0].curve == pytest.approx(PHASES, abs=1e-5)


@pytest.mark.parametrize(
    ("variables", "selector"),
    [
        ({"phase": PHASES}, ""),
        ({"lut": np.stack([GREY_LEVELS, PHASES], 1), "nm": 532}, ""),
        ({"grey": GREY_LEVELS[::-1], "phase_deg": np.degrees(PHASES[::-1])}, ""),
        ({"red": PHASES / np.pi, "green": PHASES}, ":red:pi"),
    ],
)
def test_lut_is_read_from_array_file(variables, selector):
    savemat("lut.mat", variables)
    assert build_panel(lut=f"lut.mat{selector}")[0].curve == pytest.approx(PHASES, abs=1e-5)


@pytest.mark.parametrize(
    ("heading", "columns", "message"),
    [
        ("grey\tphase", (GREY_LEVELS, GREY_LEVELS * 3.5 / 255), "span 3.5 with no unit"),
        ("grey\tphase (rad)", (GREY_LEVELS[:101], GREY_LEVELS[:101] * 0.035), "ends at grey level 100 of 255"),
        ("grey\tphase (mrad)", (GREY_LEVELS, PHASES), "the unit 'mrad' of its phases is unknown"),
        ("grey\tphase 532\tphase 633", (GREY_LEVELS, PHASES, PHASES), "as in lut.txt:column2"),
    ],
)
def test_ambiguous_lut_is_rejected(heading, columns, message):
    write_table(heading, *columns)
    with pytest.raises(BenchError, match=re.escape(message)):
        build_panel(lut="lut.txt")


def test_lut_unit_and_column_selector_resolve_ambiguity():
    write_table("grey\tphase 532\tphase 633", GREY_LEVELS, GREY_LEVELS * 4 / 255, GREY_LEVELS * 3.5 / 255)
    assert build_panel(lut="lut.txt:phase 633", lut_unit="pi")[0].curve[-1] == pytest.approx(3.5 * np.pi)
    assert build_panel(lut="lut.txt:column2", lut_unit="rad")[0].curve[-1] == pytest.approx(4)


@pytest.fixture
def holoeye_file():
    with h5py.File("U.14.h5", "w") as file:
        file["measurementtgi/data/stddeviation"] = np.full((6, 10), 0.01)
        file["measurementtgi/data/wavefront"] = WAVEFRONT
    return "U.14.h5"


@pytest.mark.parametrize(
    ("unit", "cycles_per_unit"),
    [("waves", 1), ("pi", 0.5), ("grey", 1 / 256), ("um", 2), ("nm", 0.002), ("633nm", 1.266)],
)
def test_holoeye_wavefront_is_scaled_by_selected_unit(holoeye_file, unit, cycles_per_unit):
    flatness = build_panel(flatness=f"{holoeye_file}:{unit}", wavelength_nm=500)[1]
    assert flatness == pytest.approx(2 * np.pi * cycles_per_unit * WAVEFRONT, abs=1e-5)


@pytest.mark.parametrize(
    ("selector", "message"),
    [("", "from -0.4 to 0.9, whose unit is unknown"), (":nm", "needs bench.panel.wavelength_nm"), (":inch", "inch")],
)
def test_holoeye_wavefront_without_known_unit_is_rejected(holoeye_file, selector, message):
    with pytest.raises(BenchError, match=message):
        build_panel(flatness=holoeye_file + selector)
