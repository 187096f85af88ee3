"""Encodings, delimiters, columns and units of the signal's table."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.errors import LabError
from app.files.formats.signals import read_signal, read_signals
from drivers.formats.text import decode_text

VALUES = [0.25, 1.5, 0.0625, 12.0]
DBM = [0, -10, 10, -30]
WATTS = [1e-3, 1e-4, 1e-2, 1e-6]
TWO_METERS = ",,,Meter A,Meter B,\nSamples ,Date ,Time ,Power (W),Power (dBm),\n" + "".join(
    f"{index}, 02/01/2025, 09:00:0{index}.100,{VALUES[index]},{DBM[index]}\n" for index in range(4)
)


def read_text(text, selector="", encoding="utf-8"):
    Path("y.csv").write_bytes(text.encode(encoding))
    return read_signal(Path(f"y.csv{selector}")).tolist()


def format_rows(row_format, values):
    return "".join(row_format.format(index=index, value=value) + "\n" for index, value in enumerate(values))


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff\ufffe"), min_size=1), st.data()
)
def test_decode_text_unicode_encodings_round_trip(text, data):
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    assert decode_text(text.encode(encoding)).text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_signal_autoranged_units_convert_to_one_scale(encoding):
    text = "index,Power,unit\r\n0,1,mW\r\n1,100,µW\r\n2,0.01,W\r\n3,1000,nW\r\n"
    assert read_text(text, encoding=encoding) == pytest.approx(WATTS)


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"index,{heading}\n" + format_rows("{index},{value}", DBM)
            for heading in ("Power (dBm)", "P [dBm]", "Power / dBm", "power_dbm", "Power in dBm", "dBm")
        ),
        "Sample #,Power (dBm)\n" + format_rows("{index},{value}", DBM),
        "index Power (dBm)\n" + format_rows("{index} {value}", DBM),
        "index,Power\n,dBm\n" + format_rows("{index},{value}", DBM),
        "Unit: dBm\n" + format_rows("{value}", DBM),
        "Power (dBm)\n" + format_rows("{value}", DBM),
        format_rows("{index},{value},dBm", DBM),
        format_rows("{index},{value} dBm", DBM),
        "Power（dBm）\n" + format_rows("{value}", DBM),
        "0.001 W\n100 UW\n10000 ΜW\n1000 NW\n",
        "1 mW\n100 uW\n10 dBm\n1 μW\n",
        "Power\n1mW\n100uW\n0.01W\n1000nW\n",
        "unit,power\nmW,1\nuW,100\nW,0.01\nnW,1000\n",
    ],
)
def test_read_signal_unit_in_any_position_is_applied(text):
    assert read_text(text) == pytest.approx(WATTS)


@given(st.lists(st.tuples(st.floats(1e-9, 1), st.sampled_from([("W", 1), ("mW", 1e-3), ("nW", 1e-9)])), min_size=3))
def test_read_signal_mixed_ranges_are_proportional_to_power(readings):
    rows = [f"{watts / scale:.9e},{unit}" for watts, (unit, scale) in readings]
    ratios = np.divide(read_text("n,Power,Unit\n" + format_rows("{index},{value}", rows)), [row[0] for row in readings])
    assert ratios == pytest.approx(ratios[0])


@pytest.mark.parametrize(
    "title", ["Attenuation 10 dB", "Attenuation (dB): 10", "Attenuation (dB),10", "Log of the second meter (Monday)"]
)
@pytest.mark.parametrize("heading", ["", "signal\n"])
def test_read_signal_unit_in_title_is_ignored(title, heading):
    assert read_text(f"{title}\n{heading}" + format_rows("{value}", VALUES)) == VALUES


def test_read_signals_column_units_apply_separately():
    Path("y.csv").write_text("a (dBm),b (mW)\n0,2\n10,3\n")
    assert read_signals(Path("y.csv")) == pytest.approx(np.array([[1e-3, 2e-3], [1e-2, 3e-3]]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n,Power (OD)\n" + format_rows("{index},{value}", VALUES), "the unit 'OD' is unknown"),
        ("n,Power,Unit\n0,1,mW\n1,3,Np\n2,2,mW\n", "the unit 'Np' is unknown"),
        ("n,Power,Unit\n0,1,mW\n1,3,mV\n2,2,mW\n", "cannot be converted to one another: mV, mW"),
        ("n,Power,Unit\n0,1,MW\n1,3,UW\n2,2,MW\n", "cannot be converted to one another: MW, UW"),
        ("signal\ninf\n843.188\n1.152\n", "infinite at index 0"),
        ("n,Power,Unit\n0,1,mW\n1,3,\n2,2,uW\n", "cannot be converted to one another: none"),
        ("Readings in dBm, meter 1\n" + format_rows("{index} {value}", DBM), "line 1 mentions dBm"),
        (TWO_METERS, "column4 'Meter A Power (W)', column5 'Meter B Power (dBm)'. Choose one, as in y.csv:column4"),
        ('n,signal,note\n0,1,"a\nb"\n1,oops,c\n2,3,d\n3,3,d\n', "line 4"),
    ],
)
def test_read_signal_ambiguous_table_is_rejected(text, message):
    with pytest.raises(LabError, match=re.escape(message)):
        read_text(text)


def test_read_signal_selectors_choose_column_and_unit():
    assert read_text(TWO_METERS, ":column4") == VALUES
    assert read_text(TWO_METERS, ":meter b") == pytest.approx(WATTS)
    assert read_text(TWO_METERS, ":column5:linear") == DBM
    assert read_text("n,Power (PMT)\n" + format_rows("{index},{value}", VALUES), ":linear") == VALUES
    with pytest.raises(LabError, match="must name one of column1"):
        read_text(TWO_METERS, ":column9")
    np.savez("y.npz", first=VALUES, second=DBM)
    assert read_signal(Path("y.npz:first")).tolist() == VALUES
    assert read_signal(Path("y.npz:second:dBm")) == pytest.approx(WATTS)


@pytest.mark.parametrize("row_format", ["{value}", "{index},{value}", "{index};{value}", "{index} {value}"])
def test_read_signal_stray_tab_keeps_first_reading(row_format):
    text = format_rows(row_format, VALUES)
    for offset in {0, max(text.index("0.25") - 1, 0), text.index("0.25"), text.index("\n")}:
        assert read_text(f"{text[:offset]}\t{text[offset:]}") == VALUES


@pytest.mark.parametrize("note", ["a\tb", "a; b", "run #1", '"a\r\nb"', '"a;\n1,2\n""b"" # c"'])
@pytest.mark.parametrize("row_index", [0, 2])
def test_read_signal_note_column_leaves_readings_unchanged(note, row_index):
    rows = [f"{index},{note if index == row_index else 'ok'},{value}" for index, value in enumerate(VALUES)]
    assert read_text('n,note,"Power\n(mW)"\n' + "\n".join(rows)) == VALUES
