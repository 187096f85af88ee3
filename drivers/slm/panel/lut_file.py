"""Read a panel's lookup table from grey level to phase, from text or from an array file."""

import math
import re
from pathlib import Path

import numpy as np

from drivers.formats import arrays
from drivers.formats.selectors import extract_selector
from drivers.formats.tables import TextTable, read_table
from drivers.formats.text import decode_text
from drivers.slm.panel.geometry import FULL_STROKE_THRESHOLD, TWO_PI, PhaseCurve
from drivers.slm.panel.phase_units import RADIANS_PER_UNIT, PhaseUnit, find_variable_unit, parse_phase_unit
from drivers.types import Real

MIN_STROKE_TURNS, MAX_STROKE_TURNS = 0.5, 6.0  # a phase range outside these limits indicates a wrong unit
MIN_LEVEL_FRACTION = 0.9  # the fraction of the grey range that a table must cover if it spans less than 2π
MAX_LUT_VALUES = 10**5
_GREY_NAME, _PHASE_NAME = re.compile(r"gr[ae]y|level", re.IGNORECASE), re.compile(r"phase", re.IGNORECASE)
_TWO_COLUMNS_ADVICE = "It must have two columns of numbers, the grey level and the phase"
_UNIT_ADVICE = f"Set lut_unit to one of {', '.join(RADIANS_PER_UNIT)}"


def load_curve(path: Path, selectors: list[str], configured_unit: PhaseUnit | None, level_count: int) -> PhaseCurve:
    """Return non-decreasing radians for each of `level_count` grey levels. Raise ValueError if the file is ambiguous.

    `selectors` may name the column or variable and the unit. A unit among them overrides `configured_unit`.
    """
    if path.suffix.lower() in (".lut", ".blt"):
        advice = "Load it in Meadowlark's software, and remove `lut`"
        raise ValueError(f"a Meadowlark LUT gives drive levels, not phases. {advice}")
    unit_selector, selectors = extract_selector(selectors, parse_phase_unit)
    configured_unit = parse_phase_unit(unit_selector) if unit_selector else configured_unit
    if path.suffix.lower() in arrays.SUFFIXES:
        rows, unit_text = _read_array_rows(path, ":".join(selectors))
    else:
        rows, unit_text = _read_text_rows(path, ":".join(selectors), level_count)
    unit = _resolve_unit(unit_text, configured_unit)
    greys, values = _split_columns(rows, level_count)

    phases = values * RADIANS_PER_UNIT[unit or "rad"]
    if np.ptp(phases) > MAX_STROKE_TURNS * TWO_PI:
        cause = f"its values span {np.ptp(values):g}, too much for phases in {unit or 'rad'}. {_UNIT_ADVICE}."
        raise ValueError(f"{cause} A vendor's table of drive levels belongs in the vendor's software")
    if len(phases) > 4 and np.ptp(phases) <= TWO_PI:  # the phases may be wrapped
        phases = np.unwrap(phases)
    phases = np.interp(np.arange(level_count), greys, (phases - phases[0]) * np.sign(phases[-1] - phases[0]))
    curve = np.maximum.accumulate(phases)
    if curve[-1] < FULL_STROKE_THRESHOLD * TWO_PI and greys[-1] < MIN_LEVEL_FRACTION * (level_count - 1):
        raise ValueError(
            f"it ends at grey level {greys[-1]:g} of {level_count - 1}, after only {curve[-1]:.2f} rad, so it seems "
            f"truncated. Add the rows up to level {level_count - 1}, or check lut_unit"
        )
    if curve[-1] < FULL_STROKE_THRESHOLD * TWO_PI and not unit:
        raise ValueError(f"its phases span {curve[-1]:.3g} with no unit, which may be rad, pi or waves. {_UNIT_ADVICE}")
    if curve[-1] < MIN_STROKE_TURNS * TWO_PI:
        raise ValueError(f"its phases span only {curve[-1]:.2f} rad. {_UNIT_ADVICE}")
    if (curve - phases).max() > 0.05 * TWO_PI:
        raise ValueError("its phases must rise or fall steadily with the grey level")
    return tuple(curve.round(6).tolist())


def _resolve_unit(unit_text: str | None, configured_unit: PhaseUnit | None) -> PhaseUnit | None:
    file_unit = parse_phase_unit(unit_text or "")
    if unit_text and not (file_unit or configured_unit):
        raise ValueError(f"the unit {unit_text!r} of its phases is unknown. {_UNIT_ADVICE}")
    if file_unit and configured_unit not in (None, file_unit):
        raise ValueError(f"its phase column seems to be in {file_unit}, but lut_unit is {configured_unit}")
    return file_unit or configured_unit


def _split_columns(rows: Real, level_count: int) -> tuple[Real, Real]:
    """Return sorted grey levels and their phases. `rows` has both in either order, or one phase for each level."""
    if 1 in rows.shape:
        if rows.size != level_count:
            raise ValueError(f"it has {rows.size} phases and no grey levels, but the panel has {level_count}")
        return np.arange(level_count, dtype=float), rows.ravel()
    if len(rows) == 2 and rows.shape[1] > 3:
        rows = rows.T
    if rows.shape[1] != 2:
        advice = f"{_TWO_COLUMNS_ADVICE}, or the headings `grey` and `phase`"
        raise ValueError(f"it has {rows.shape[1]} columns, or decimal commas between commas. {advice}")
    grey_columns = [column for column in (0, 1) if _are_grey_levels(rows[:, column], level_count)]
    if not grey_columns:
        raise ValueError(f"one column must be distinct grey levels, from 0 to about {level_count - 1}")
    # Phases in degrees can also look like grey levels. Prefer the column of integers, then the larger maximum.
    column = min(grey_columns, key=lambda index: (bool((rows[:, index] % 1).any()), -rows[:, index].max()))
    rows = rows[rows[:, column].argsort()]
    return rows[:, column], rows[:, 1 - column]


def _are_grey_levels(values: Real, level_count: int) -> bool:
    is_distinct = len(np.unique(values)) == len(values)
    return bool(is_distinct and values.min() == 0 and level_count / 3 < values.max() < level_count)


def _read_text_rows(path: Path, selector: str, level_count: int) -> tuple[Real, str | None]:
    """Return the rows, and the unit of the phases as the file spells it."""
    try:
        table = read_table(decode_text(path.read_bytes()).text, parse_phase_unit)
    except ValueError as error:
        raise ValueError(f"{error}. {_TWO_COLUMNS_ADVICE}") from None
    first_cells = {row.cells[0] for row in table.rows}
    if len(table.rows) == level_count and table.may_have_decimal_commas() and len(first_cells) < level_count / 2:
        table = table.join_columns()
    greys, phases = (_find_named_columns(table, name) for name in (_GREY_NAME, _PHASE_NAME))
    greys = [column for column in greys if column not in phases]
    phases = [table.find_column(selector)] if selector else phases
    if len(phases) > 1 and len(table.numeric_columns) > 2:
        advice = f"Choose one, as in {path}:column{phases[0] + 1}"
        raise ValueError(f"several columns could be the phase: {table.describe_columns(phases)}. {advice}")
    greys = greys or ([0] if selector and phases != [0] else [])
    columns = greys + phases if len(greys) == len(phases) == 1 else table.numeric_columns
    rows = table.parse_columns(columns, next(table.iter_headings(), []) if greys and phases else [])
    if len(invalid_rows := np.flatnonzero(~np.isfinite(rows).all(1))):
        raise table.rows[invalid_rows[0]].create_error(rows.shape[1])
    phase_columns = [column for n, column in enumerate(columns) if not _are_grey_levels(rows[:, n], level_count)]
    return rows, _find_text_unit(table, phases if len(phases) == 1 else phase_columns)


def _find_named_columns(table: TextTable, name: re.Pattern[str]) -> list[int]:
    return [column for column in table.numeric_columns if any(map(name.search, table.get_labels(column)))]


def _find_text_unit(table: TextTable, phase_columns: list[int]) -> str | None:
    cells = [unit for row in table.rows for _, unit in row.units]
    cells += [cell for row in table.rows for cell in row.cells if parse_phase_unit(cell)]
    if len(units := {parse_phase_unit(cell) for cell in cells}) > 1:
        raise ValueError(f"its rows mix the units {', '.join(sorted(map(str, units)))}. Convert them to one")
    heading_units = (table.find_heading_unit(column, parse_phase_unit) for column in phase_columns)
    return next(filter(None, [*cells[:1], *heading_units, table.find_declared_unit()]), None)


def _read_array_rows(path: Path, selector: str) -> tuple[Real, str | None]:
    """Return the rows, and the unit in the name of their variable."""
    variables = arrays.list_variables(path)
    candidates = [arrays.select_variable(variables, selector)] if selector else list(variables.values())
    real_arrays = [variable for variable in candidates if not variable.non_real_type and len(variable.shape) <= 2]
    tables = [variable for variable in real_arrays if 1 < math.prod(variable.shape) <= MAX_LUT_VALUES]
    named_phases = [variable for variable in tables if _PHASE_NAME.search(variable.name)]
    phases = named_phases or [variable for variable in tables if not _GREY_NAME.search(variable.name)]
    if len(phases) != 1:
        cause = f"expected one array of real phases, but it holds {arrays.describe_variables(variables)}."
        raise ValueError(f"{cause} Choose one, as in {path}:VARIABLE")
    rows = np.atleast_2d(phases[0].read_all()).astype(float)
    others = [variable for variable in variables.values() if variable.name != phases[0].name]
    named_greys = [variable for variable in others if _GREY_NAME.search(variable.name) and not variable.non_real_type]
    greys = [variable.read_all().ravel() for variable in named_greys if math.prod(variable.shape) == rows.size]
    if greys and 1 in rows.shape:
        rows = np.column_stack([greys[0], rows.ravel()])
    if not np.isfinite(rows).all():
        raise ValueError("it holds NaN or infinite values")
    return rows, find_variable_unit(phases[0].name)
