"""Read the single-pixel detector signal of a compressive acquisition, from an array, an array file or a text table."""

import math
import re
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from app.errors import LabError, wrap_read_errors
from app.files.formats.frames import MAX_FRAME_COUNT, ArraySource, as_real_array, choose_variable, is_array_file
from app.files.formats.signal_units import convert_to_linear, find_units, parse_unit
from drivers.formats.arrays import list_variables
from drivers.formats.selectors import extract_selector, split_selectors
from drivers.formats.tables import TextTable, parse_row, read_table
from drivers.formats.text import decode_text
from drivers.types import AnyArray

MAX_TEXT_BYTES, MAX_VALUE_COUNT = 2 * 10**7, 10**8
MAX_HEADER_LINES = 1000  # allowed in addition to the readings
SIGNAL_HEADINGS = ("signal|bucket", "power|intensity|counts")  # regular expressions, in order of preference
SINGLE_COLUMN_HEADING = re.compile(r"[^,]*(, *(.?[WVA]|dBm?|a\.?u\.?|counts|ADU))?")  # its comma precedes a unit


def read_signal(source: ArraySource) -> NDArray[np.float64]:
    """Return the (M,) readings in `source`, one for each pattern, on a linear scale. Raises LabError if invalid."""
    values = _read_values(source, is_matrix=False)
    if sum(side > 1 for side in values.shape) > 1:
        raise LabError(f"The signal has shape {values.shape}, and should be one number for each pattern.")
    return _validate_readings(values.ravel())


def read_signals(source: ArraySource) -> NDArray[np.float64]:
    """Return the readings of several samples in `source` as a matrix. Raises LabError if they are invalid.

    It is (samples, patterns) or the transpose: the caller identifies the axes from the pattern count.
    """
    if (values := _read_values(source, is_matrix=True)).ndim != 2 or min(values.shape) < 2:
        raise LabError(f"The signals have shape {values.shape}, and should be (samples, patterns) of 2 or more each.")
    return _validate_readings(values)


def detect_roles(path: Path) -> list[str]:
    """Return which of the roles "patterns" and "signal" the file `path` has, judging by its suffix and array shapes."""
    if not is_array_file(path):
        return ["signal" if path.suffix.lower() in (".csv", ".txt", ".tsv", ".dat") else "patterns"]
    with wrap_read_errors(path):
        axis_counts = {sum(side > 1 for side in variable.shape) for variable in list_variables(path).values()}
    return [role for role, count in (("patterns", 3), ("signal", 1)) if count in axis_counts] or ["patterns"]


def _check_reading_count(reading_count: int) -> None:
    if reading_count > MAX_FRAME_COUNT:
        raise LabError(f"The signal has {reading_count:,} readings, and the limit is {MAX_FRAME_COUNT:,}.")


def _validate_readings(values: AnyArray) -> NDArray[np.float64]:
    _check_reading_count(max(values.shape))
    if len(indices := np.argwhere(~np.isfinite(values))):
        raise LabError(f"The signal is NaN or infinite at index {', '.join(map(str, indices[0]))}, counted from 0.")
    return np.array(values, np.float64)


def _read_values(source: ArraySource, *, is_matrix: bool) -> AnyArray:
    """Read `source`, applying the unit and the column or variable that its selectors name."""
    if not isinstance(source, Path):
        return as_real_array(source, "signal")
    path, selectors = split_selectors(source)
    if not path.is_file():
        raise LabError(f"There is no file {source} for the signal.")
    with wrap_read_errors(f"the signal in {path}"):
        if not is_array_file(path):
            table = _load_table(path)
            labels = {label.casefold() for column in table.numeric_columns for label in table.get_labels(column)}
            unit, name = _parse_selectors(selectors, labels)
            columns = [table.find_column(name)] if name else _find_signal_columns(table, path, is_matrix)
            values = table.parse_columns(columns, next(table.iter_headings(), []))
            return convert_to_linear(values, [[unit]] if unit else find_units(table, columns), path)
        candidates = list_variables(path)
        unit, name = _parse_selectors(selectors, {key.casefold() for key in candidates})
        preferred = ["signal", "signals"]
        variable = choose_variable(candidates, preferred, lambda shape: len(shape) < 3 and math.prod(shape) > 1, name)
        if not 1 < math.prod(variable.shape) <= MAX_VALUE_COUNT or sum(side > 1 for side in variable.shape) > 2:
            raise ValueError(f"its shape is {variable.shape}, and should be one number for each pattern")
        _check_reading_count(max(variable.shape))
        unit = unit or ("dBm" if variable.name.lower().endswith("dbm") else None)
        return convert_to_linear(variable.read_all(), [[unit]], path) if unit else variable.read_all()


def _parse_selectors(selectors: list[str], names: set[str]) -> tuple[str | None, str | None]:
    """Return the unit, and the column or variable. One of `names` is never a unit."""
    unit, others = extract_selector(selectors, lambda text: text.casefold() not in names and parse_unit(text))
    return unit, ":".join(others) or None


def _load_table(path: Path) -> TextTable:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"it is larger than {MAX_TEXT_BYTES:,} bytes")
    text = decode_text(path.read_bytes()).text
    lines = [line for line in text.splitlines() if line.strip(" \t,;")]
    if len(lines) > MAX_FRAME_COUNT + MAX_HEADER_LINES:
        raise ValueError(f"it has {len(lines):,} lines, and the limit is {MAX_FRAME_COUNT:,} readings")
    _check_reading_count(len(parse_row(max(lines, key=len, default="")).cells))
    table = read_table(text, parse_unit)
    return table.join_columns() if _has_decimal_commas(table) else table


def _find_signal_columns(table: TextTable, path: Path, is_matrix: bool) -> list[int]:
    """Return the indices of the columns that contain the signal. Raises ValueError if they are ambiguous.

    In order of preference: the column with one of `SIGNAL_HEADINGS`, the column next to an increasing index or time, or
    all columns if the table is a single row, a single column or, with `is_matrix`, a matrix.
    """
    columns, headings = table.numeric_columns, list(islice(table.iter_headings(), 2))  # the nearer row may be units
    for pattern in SIGNAL_HEADINGS:
        for names in headings:
            named = [n for n in columns if n < len(names) and re.match(pattern, names[n], re.IGNORECASE)]
            if len(named) > 1 and not is_matrix and len(table.rows) > 1:
                raise _create_column_error(table, named, path)
            # A metadata line such as `Power range,auto` may be above the time column.
            if len(named) == 1 and not (named == [0] and _is_increasing(table.parse_columns(named, names))):
                return named
    values = table.parse_columns(columns, names := next(iter(headings), []))
    (row_count, column_count), is_increasing = values.shape, _is_increasing(values)
    if is_increasing and column_count == 2:
        return columns[1:]
    if is_increasing and column_count == 1 and row_count > 10:
        raise ValueError("its only column increases like an index or a time, so the readings seem to be missing")
    if row_count > 2 and column_count > 1 and (not is_matrix or column_count == 2 or column_count <= len(names) < 10):
        raise _create_column_error(table, columns[is_increasing:], path)
    return columns


def _create_column_error(table: TextTable, columns: list[int], path: Path) -> ValueError:
    advice = f"Choose one, as in {path}:column{columns[0] + 1}, or give it the heading `signal`"
    if table.may_have_decimal_commas():
        advice += ". If it is one column with decimal commas, add that heading too"
    return ValueError(f"several columns could be the signal: {table.describe_columns(columns)}. {advice}")


def _is_increasing(values: AnyArray) -> bool:
    """Return whether `values` has at least three rows and a strictly increasing first column."""
    return len(values) > 2 and bool((values[1:, 0] > values[:-1, 0]).all())


def _has_decimal_commas(table: TextTable) -> bool:
    """Return whether `table` is one column of numbers with commas in them, which was parsed as two columns."""
    if not table.may_have_decimal_commas():
        return False
    lines, header = [row.text for row in table.rows], table.header_rows[0].text if table.header_rows else ""
    integer_parts = [int(re.split("[,eE]", line)[0]) for line in lines]
    if (np.diff(integer_parts) > 0).all() or not SINGLE_COLUMN_HEADING.fullmatch(header):
        return False
    has_thousands_groups = all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})?", line) for line in lines)
    has_non_integer_pairs = any(not re.fullmatch(r"\d+,([1-9]\d*|0)", line) for line in lines)
    return bool(header) or len(set(integer_parts)) == 1 or has_thousands_groups or has_non_integer_pairs
