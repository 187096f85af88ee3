"""Parse text tables of numbers, as spreadsheets and instruments write them.

The delimiter, the decimal mark, the header and the units are detected. docs/file-formats.md lists what is accepted.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse, islice
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# A pattern for each decimal mark. The other mark, or a space, may separate thousands.
NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(([0-9]+|[1-9][0-9]{{0,2}}([{other} ][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)(e[-+]?[0-9]+)?"
        r"|[-+]?(nan|inf)",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
MAX_HEADING_WORDS = 3  # brackets after more words are part of a title, not a unit
SPLIT_NUMBER = re.compile(r"[-+]?\d+(,\d+)?(e[-+]?\d+)?", re.IGNORECASE)  # one decimal-comma number, or two integers
_GROUPING = re.compile(r"(?<=\d)[\xa0\u202f'’](?=\d{3}(?!\d))")
_ERROR = r"#([A-Z/0]+[!?]|N/?[ADV]\b)"  # a spreadsheet error value, such as #DIV/0!
# A # inside a word or after one, as in 1.#INF and `Sample #`, starts no comment.
_COMMENT = re.compile(rf"(^[\s,;]*|\d[\s,;]*|\s(?=# ))(?!{_ERROR})#.*")
_QUOTED_CELL = re.compile(r'(?<![^\n,;\t ])"((?:[^"]++|"")*+)"(?![^\n,;\t ])')
_QUOTED_SYNTAX, _PLACEHOLDERS = ',;\t#"\n ', "\ue000\ue001\ue002\ue003\ue004\ue005\ue006"
_ESCAPE, _UNESCAPE = str.maketrans(_QUOTED_SYNTAX, _PLACEHOLDERS), str.maketrans(_PLACEHOLDERS, ',; #"  ')
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # East Asian input methods type these for ASCII
_SPACED_CELL = re.compile(r"\S+(?: +[(\[][^)\]]*[)\]])?")  # a bracketed unit stays with its heading
_NUMBER_WITH_UNIT = re.compile(r"([-+]?[\d.,]*\d(?:[eE][-+]?\d+)?)\s*(\D+)")
_SETTING = re.compile(r"[:=)\]]\s*[-+]?\d[\d.,]*$")
_BRACKETED = re.compile(r"[(\[]\s*([^)\]]*?)\s*[)\]]")
_NO_READING = re.compile(
    rf"{_ERROR}|n/?a|none|null|err(or)?|over(flow|load|range)?|under(flow|range)|ovld?|ol|\?+|.*\.#.*", re.IGNORECASE
)
_TIME = re.compile(r"(\d{4}([-/.])\d\d?\2\d|\d\d?([-/.])\d\d?\3\d\d|\d+:\d\d).*")
_MISTYPED = re.compile(r"[-+]?\d+[.,]\d.*|(?!.*[^\W\d]{2})([-+(]?\d|.*[.,]\d).*")  # a decimal first, or no word
_SUMMARY = re.compile(r"(total|sum|mean|average):?", re.IGNORECASE)


class TableRow(NamedTuple):
    """One record of a table, split into cells."""

    line_number: int  # counted from 1
    text: str
    cells: list[str]  # without trailing empty cells
    field_count: int  # including trailing empty cells
    delimiter: str | None  # None for whitespace
    units: tuple[tuple[int, str], ...] = ()  # (column, unit) for each cell that ended in a unit

    def create_error(self, number_count: int) -> ValueError:
        """Return the error for a row that should contain `number_count` numbers."""
        expected = "a number" if number_count == 1 else f"a row of {number_count} numbers"
        return ValueError(f"line {self.line_number} is not {expected}: {self.text[:40]!r}")


@dataclass(frozen=True)
class TextTable:
    """The data rows of a text table, and the header rows above them."""

    header_rows: list[TableRow]  # titles, headings and comments, from the row nearest to the data upwards
    rows: list[TableRow]
    column_types: str  # of the typical data row: one letter from `_classify_cell` for each cell

    @property
    def column_count(self) -> int:
        return len(self.column_types)

    @property
    def numeric_columns(self) -> list[int]:
        """The indices of the columns that contain numbers, as opposed to dates or text."""
        return [column for column, letter in enumerate(self.column_types) if letter in "nx"]

    def iter_headings(self) -> Iterator[list[str]]:
        """Yield the cells of each header row that has a name for every numeric column, the nearest row first."""
        for row in self.header_rows:
            is_aligned = row.delimiter or len(row.cells) == self.column_count
            if self.column_count == 1 and not row.delimiter:
                yield [row.text]
            elif len(row.cells) > self.column_types.rindex("n") and is_aligned:
                yield row.cells

    def get_labels(self, column: int) -> list[str]:
        """Return the cells above `column` in the two nearest heading rows. The nearer may hold only the unit."""
        return [cells[column] for cells in islice(self.iter_headings(), 2) if column < len(cells) and cells[column]]

    def describe_columns(self, columns: Sequence[int]) -> str:
        """List the selector and the heading of the first six `columns`, for an error message."""
        labels = {column: " ".join(reversed(self.get_labels(column))) for column in columns[:6]}
        return ", ".join(f"column{n + 1} {label!r}" if label else f"column{n + 1}" for n, label in labels.items())

    def find_column(self, selector: str) -> int:
        """Return the index for `selector`: columnN, counted from 1, or a heading with or without its unit."""
        name = selector.strip().casefold()
        matches = [column for column in self.numeric_columns if name in self._list_selectors(column)]
        if len(matches) != 1:
            raise ValueError(f"the selector :{selector} must name one of {self.describe_columns(self.numeric_columns)}")
        return matches[0]

    def find_heading_unit(self, column: int, is_unit: Callable[[str], object]) -> str | None:
        """Return the unit in the heading of `column`. A word in brackets is returned even if `is_unit` rejects it."""
        # Rows with a number, such as `Attenuation (dB),10`, are settings. A single column has titles above its heading.
        nearest = islice(self.iter_headings(), min(self.column_count, 2))
        headings = [cells for cells in nearest if not any(map(_is_number, cells))]
        for label in filterfalse(_SETTING.search, (cells[column] for cells in headings if column < len(cells))):
            bracketed = _BRACKETED.findall(label)
            suffixes = [label[match.end() :] for match in re.finditer(r"(?<![\d\s])[\s,/_-]+", label)]
            is_name = re.fullmatch(r"(.*\w )?[A-Z]", label)  # in `Meter A`, the A is not amperes
            if unit := next(filter(is_unit, [*bracketed, *([] if is_name else [label, *suffixes])]), None):
                return str(unit)
            unknown = [text for text in bracketed if re.search("dB|log", text) or re.fullmatch(r"\D+", text)]
            if unknown and len(_BRACKETED.sub("", label).split()) <= MAX_HEADING_WORDS:
                return str(unknown[-1])
        return None

    def find_declared_unit(self) -> str | None:
        """Return the unit of a line such as `Unit: dBm` above the table."""
        pattern = r"(?:(?:power|signal|phase|measurement) )?units?[\s:=,;]+([^\s,;]+)[\s,;]*"
        matches = (re.fullmatch(pattern, row.text, re.IGNORECASE) for row in self.header_rows)
        return next((match[1] for match in matches if match), None) if self.column_types[0] != "w" else None

    def may_have_decimal_commas(self) -> bool:
        """Return whether the table may be one column with decimal commas that was parsed as two columns."""
        lines = [row.text for row in self.rows]
        return all(map(SPLIT_NUMBER.fullmatch, lines)) and any("," in line for line in lines)

    def join_columns(self) -> Self:
        """Return a single-column table in which each whole line is one number."""
        return replace(self, rows=[row._replace(cells=[row.text]) for row in self.rows], column_types="n")

    def parse_columns(self, columns: Sequence[int], names: Sequence[str] = ()) -> NDArray[np.float64]:
        """Return the values of `columns` as (rows, columns). Raises ValueError for a malformed row or ambiguous number.

        If the table has two or more headings `names`, a row may end in extra text. An extra number is always an error,
        because it indicates that a cell was split.
        """
        min_field_count, max_cell_count = max(self.column_count, max(columns) + 1), max(self.column_count, len(names))
        for row in self.rows:
            is_complete = row.field_count >= min_field_count and len(row.cells) > max(columns)
            has_extra_cells = any(len(names) < 2 or _is_number(cell) for cell in row.cells[max_cell_count:])
            if has_extra_cells or not (is_complete and all(_is_number(row.cells[n]) for n in columns)):
                raise row.create_error(max(len(self.numeric_columns), len(columns)))
        cells = [row.cells[column] for row in self.rows for column in columns]
        decimal_marks = {mark for mark in NUMBER_PATTERNS if any(_requires_mark(cell, mark) for cell in cells)}
        return np.array([self._parse_column(column, decimal_marks) for column in columns]).T

    def _list_selectors(self, column: int) -> list[str]:
        """Return the case-folded selectors that name `column`."""
        labels = [label.casefold() for label in self.get_labels(column)]
        return [f"column{column + 1}", *labels, *(_BRACKETED.sub("", label).strip() for label in labels)]

    def _parse_column(self, column: int, decimal_marks: set[str]) -> list[float]:
        """Parse `column`. `decimal_marks`, those of the table's unambiguous cells, resolve cells such as 1,234."""
        cells = [row.cells[column] for row in self.rows]
        if len(decimal_marks) == 1:
            return [_parse_number(cell, *decimal_marks) for cell in cells]
        if not decimal_marks and (marked_rows := [row for row in self.rows if re.search("[.,]", row.cells[column])]):
            row = marked_rows[0]
            unmarked = [abs(float(cell.replace(" ", ""))) for cell in cells if not re.search("[.,]", cell)]
            mark = "," if "," in row.cells[column] else "."
            # Next to 987, the cell 1.234 probably means 1234.
            max_marked = max(99, *(abs(_parse_number(entry.cells[column], mark)) for entry in marked_rows))
            if max(filter(np.isfinite, unmarked), default=0) > max_marked or (mark == "," and row.delimiter != ";"):
                raise ValueError(
                    f"{row.cells[column]} in line {row.line_number} may have a decimal mark or a thousands "
                    "separator. Save it with decimal points and without thousands separators"
                )
        comma_flags = (_requires_mark(cell, ",") or ("," in cell and not _requires_mark(cell, ".")) for cell in cells)
        return [_parse_number(cell, "," if flag else ".") for cell, flag in zip(cells, comma_flags, strict=True)]


def read_table(text: str, is_unit: Callable[[str], object] = lambda _: False) -> TextTable:
    """Parse `text`. Raises ValueError if it has no rows of numbers.

    The data start at the first row that has the most common cell types, or at malformed data rows directly above it. A
    cell may end in a unit that `is_unit` accepts, if most cells of its column do.
    """
    lines = [(number, line, _COMMENT.sub(r"\1", line)) for number, line in _split_records(text)]
    contents = {number: content for number, _, content in lines}
    rows = [row for number, content in contents.items() if (row := parse_row(content, number)).cells]
    delimiters = Counter(row.delimiter for row in reversed(rows) if any(map(_is_number, row.cells)))
    delimiter = max(delimiters, key=delimiters.__getitem__, default=None)
    rows = _split_units([_align_delimiter(row, contents[row.line_number], delimiter) for row in rows], is_unit)
    while rows and _SUMMARY.fullmatch(rows[-1].cells[0]) and not any(row.cells[0].isalpha() for row in rows[-2:-1]):
        rows.pop()
    row_types = ["".join(map(_classify_cell, row.cells)) for row in rows]
    counts = Counter(reversed(row_types))
    typical_types = max(counts, key=lambda types: counts[types] * types.count("n"), default="")
    if "n" not in typical_types:
        raise ValueError("it has no rows of numbers")
    first = next(n for n, types in enumerate(row_types) if types == typical_types or set(types) == {"n"})
    typical_row = rows[row_types.index(typical_types)]
    while first and _is_malformed_data_row(rows[first - 1], row_types[first - 1], typical_row):
        first -= 1
    texts = {number: content if content.strip(" \t,;") else line.strip("# ") for number, line, content in lines}
    header_lines = [(number, line) for number, line in texts.items() if number < rows[first].line_number]
    headers = [_align_delimiter(parse_row(line, number), line, delimiter) for number, line in reversed(header_lines)]
    margin = len(typical_types) - len(typical_types.lstrip())
    header_rows = [_remove_margin(row, margin) for row in headers if row.cells]
    return TextTable(header_rows, [_remove_margin(row, margin) for row in rows[first:]], typical_types.lstrip())


def parse_row(line: str, line_number: int = 0, delimiter: str | None = None) -> TableRow:
    """Split `line` at `delimiter`, which by default is detected. A comma is a delimiter only if nothing else is."""
    text = _GROUPING.sub("", line.replace("−", "-")).strip(" ")
    content = re.sub(r", *\t+", ",", text.removeprefix("% "))
    is_space_separated = "," not in content or re.fullmatch(r"[-+\d,eE]*\d +[-+\d,eE ]+", content)
    delimiter = delimiter or next((mark for mark in ";\t" if mark in content), None if is_space_separated else ",")
    parts = content.split(delimiter) if delimiter else _SPACED_CELL.findall(content)
    cells = [_GROUPING.sub("", cell.translate(_UNESCAPE)).strip() for cell in parts]
    cell_count = max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
    return TableRow(line_number, text.translate(_UNESCAPE).strip(), cells[:cell_count], len(cells), delimiter)


def _split_records(text: str) -> Iterator[tuple[int, str]]:
    """Yield each record with its first line number. Quoted delimiters and line breaks become placeholders."""
    normalized = "\n".join(text.translate(_FULL_WIDTH).splitlines())
    escaped = _QUOTED_CELL.sub(lambda cell: cell[1].replace('""', '"').translate(_ESCAPE), normalized)
    number = 1
    for record in escaped.split("\n"):
        yield number, record
        number += 1 + record.count("\n".translate(_ESCAPE))


def _align_delimiter(row: TableRow, line: str, delimiter: str | None) -> TableRow:
    """Parse `line` again with the table's `delimiter`, if a stray tab or semicolon has split `row` differently."""
    if row.delimiter == delimiter or (len(row.cells) > 1 and all(map(_is_number, row.cells))):
        return row
    if delimiter and delimiter in line:
        return parse_row(line, row.line_number, delimiter)
    return parse_row(line.replace("\t", " "), row.line_number) if row.delimiter == "\t" and not delimiter else row


def _split_units(rows: list[TableRow], is_unit: Callable[[str], object]) -> list[TableRow]:
    """Move the units from the cells to `Row.units`, in the columns where most cells have one."""
    candidates = (enumerate(map(_NUMBER_WITH_UNIT.fullmatch, row.cells)) for row in rows)
    matches = [{column: match for column, match in pairs if match and is_unit(match[2])} for pairs in candidates]
    counts = Counter(column for row_matches in matches for column in row_matches)
    number_counts = Counter(n for row in rows for n in counts if _is_number("".join(row.cells[n : n + 1])))
    result = []
    for row, row_matches in zip(rows, matches, strict=True):
        split = {column: match for column, match in row_matches.items() if counts[column] > number_counts[column]}
        cells = [split[column][1] if column in split else cell for column, cell in enumerate(row.cells)]
        result.append(row._replace(cells=cells, units=tuple((column, match[2]) for column, match in split.items())))
    return result


def _remove_margin(row: TableRow, margin: int) -> TableRow:
    """Return `row` without the first `margin` columns, if they are empty."""
    if any(row.cells[:margin]):
        return row
    units = tuple((column - margin, unit) for column, unit in row.units)
    return row._replace(cells=row.cells[margin:], field_count=row.field_count - margin, units=units)


def _requires_mark(cell: str, mark: str) -> bool:
    """Return whether `cell` is a valid number only if `mark` is the decimal mark."""
    other = "," if mark == "." else "."
    return (mark in cell or cell.count(other) > 1) and not NUMBER_PATTERNS[other].fullmatch(cell)


def _is_number(cell: str) -> bool:
    return bool(NUMBER_PATTERNS["."].fullmatch(cell) or NUMBER_PATTERNS[","].fullmatch(cell))


def _parse_number(cell: str, mark: str) -> float:
    return float(cell.replace(" ", "").replace("," if mark == "." else ".", "").replace(",", "."))


def _classify_cell(cell: str) -> str:
    """Return the type of `cell` as one letter.

    n: number. x: malformed or missing number. t: date or time. d: other text with digits. w: words. Space: empty.
    """
    if not cell or _is_number(cell):
        return "n" if cell else " "
    if _TIME.fullmatch(cell):
        return "t"
    return "x" if _NO_READING.fullmatch(cell) or _MISTYPED.fullmatch(cell) else "d" if re.search(r"\d", cell) else "w"


def _is_malformed_data_row(row: TableRow, types: str, typical_row: TableRow) -> bool:
    """Return whether `row` is a malformed data row, not a heading such as `Wavelength,633` or pandas' `,0,1`."""
    if row.cells == ["", *map(str, range(len(typical_row.cells) - 1))]:
        return False
    number_count, width = types.count("n") + types.count("x"), len(typical_row.cells)
    if row.delimiter == typical_row.delimiter and row.field_count >= width >= max(len(types), 2):
        return number_count > (types[0] == "w") or types[0] == _classify_cell(typical_row.cells[0]) == "t"
    is_reading = width == 1 and types[0] == "n" and not row.cells[0].isdigit()  # possibly followed by a unit
    return is_reading or number_count == len(types.replace(" ", ""))
