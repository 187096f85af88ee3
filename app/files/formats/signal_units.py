"""Detect the units of a signal's readings, and convert the readings to one linear scale."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drivers.formats.tables import TextTable
from drivers.types import AnyArray

SI_PREFIXES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "m": 1e-3, "": 1.0, "k": 1e3, "M": 1e6} | dict.fromkeys("uµμ", 1e-6)
SI_PREFIXES |= {prefix.upper(): SI_PREFIXES[prefix] for prefix in "pnuμk"}  # as in an all-capitals log
_BASE_UNITS = r"(?i:w(?:atts?)?|v(?:olts?)?|amp(?:ere)?s?|j(?:oules?)?|hz|cps|lu?x)|A"
_PHYSICAL = re.compile(rf"([{''.join(SI_PREFIXES)}]?)({_BASE_UNITS})(/[cm]?m\^?[2²])?")
_ARBITRARY = re.compile(
    r"linear|(counts?|cts|photons?)(/s)?|adu|dn|%|a\.? ?u\.?|arb(\.|itrary)? ?(u\.?|units?)?|norm(\.|ali[sz]ed)?|raw",
    re.IGNORECASE,
)
_UNIT_HEADING = re.compile(r"(.*[\W_])?units?", re.IGNORECASE)
_DECIBELS = re.compile(r"(?<![\d\s])\s*(?<![a-z])dBm(?![a-z])", re.IGNORECASE)  # not a setting such as `10 dBm`


class Unit(NamedTuple):
    """A parsed unit. Two units can be converted to each other if they have the same `quantity`."""

    quantity: str
    scale: float = 1.0  # factor that converts to the unit without a prefix
    is_decibel: bool = False


_DECIBEL_UNITS = {"dbm": Unit("w", 1e-3, True), "dbw": Unit("w", 1, True), "db": Unit("ratio", 1, True)}


@lru_cache(maxsize=256)
def parse_unit(text: str) -> Unit | None:
    """Parse a unit such as `mW`, `dBm` or `counts`. Return None if `text` is not a known unit."""
    if match := _PHYSICAL.fullmatch(text):
        quantity = match[2][0].lower() + (match[3] or "")
        if match[1] == "M" and quantity not in ("h", "c"):  # mega or upper-case milli, so not converted
            return Unit(text)
        return Unit(quantity, SI_PREFIXES[match[1]])
    return Unit("arbitrary") if _ARBITRARY.fullmatch(text) else _DECIBEL_UNITS.get(text.lower())


def find_units(table: TextTable, columns: Sequence[int]) -> list[list[str]]:
    """Return the unit of each cell of `columns`, as (rows, columns). An empty string means no unit.

    A unit in the cell overrides a unit column, which overrides the heading. Raises ValueError if no reading has a unit
    but the header mentions dBm.
    """
    declared_unit = table.find_declared_unit()
    cell_units = [dict(row.units) for row in table.rows]
    units = []
    for column in columns:
        default = table.find_heading_unit(column, parse_unit) or declared_unit or ""
        row_units = _read_unit_column(table, column) or [default] * len(table.rows)
        units.append([cells.get(column, unit or default) for cells, unit in zip(cell_units, row_units, strict=True)])
    if not any(map(any, units)):
        for row in table.header_rows:
            if _DECIBELS.search(f"_{row.text}"):
                advice = "Append :dBm or :linear to the path"
                raise ValueError(f"line {row.line_number} mentions dBm, but the readings have no unit. {advice}")
    return [list(row_units) for row_units in zip(*units, strict=True)]


def convert_to_linear(values: AnyArray, units: list[list[str]], path: Path) -> AnyArray:
    """Return `values` on one linear scale. `units` broadcasts to them, and an empty string is no unit.

    Readings that share a linear unit keep it. Otherwise the result has no prefix, and x dBm is 10^(x / 10) mW.
    """
    names, indices = np.unique(units, return_inverse=True)
    parsed = []
    for name in names.tolist():
        if not (unit := parse_unit(name or "linear")):
            cause = f"the unit {name!r} is unknown. Use W, V, A or J with an SI prefix, dBm, dB or counts"
            raise ValueError(f"{cause}. If the readings are proportional to power, pass {path}:linear")
        parsed.append(unit)
    if len({unit.quantity for unit in parsed}) > 1:
        unit_list = ", ".join(name or "none" for name in names.tolist())
        raise ValueError(f"its readings have units that cannot be converted to one another: {unit_list}")
    if len(set(parsed)) == 1 and not parsed[0].is_decibel:
        return values
    indices = indices.reshape(np.shape(units)) if indices.size > 1 else np.zeros((), int)
    is_decibel, scales = np.array([unit.is_decibel for unit in parsed]), np.array([unit.scale for unit in parsed])
    with np.errstate(over="ignore"):
        return np.asarray(np.where(is_decibel[indices], 10.0 ** (values / 10), values) * scales[indices])


def _read_unit_column(table: TextTable, column: int) -> list[str] | None:
    """Return the cells of the text column that holds the units of `column`, if there is one."""
    next_numeric = min((index for index in table.numeric_columns if index > column), default=table.column_count)
    for index in [*range(column + 1, next_numeric), *range(column)]:
        if index in table.numeric_columns:
            continue
        cells = ["".join(row.cells[index : index + 1]) for row in table.rows]
        labels = table.get_labels(index)
        if index > column and any(map(_UNIT_HEADING.fullmatch, labels)):
            return cells
        # To the left, or under another heading, text is a unit only if all of it is one.
        if (any if index == column + 1 and not labels else all)(map(parse_unit, cells)):
            return cells
    return None
