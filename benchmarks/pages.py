"""Formats benchmark tables and figures, and writes them into the performance pages."""

import re
from contextlib import contextmanager

COLUMN_FORMATS = {
    "per input": "{:.2f}",
    "seconds": "{:,.1f}",
    "afresh: s": "{:,.1f}",
    "ms": "{:,.0f}",
    "memory": "{:.1f} GB",
    "light": "{:.0%}",
    "enhancement": "{:.0f}",
    "of the best DualReference": "{:.0%}",
}


def format_cell(key, value):
    """Format `value` for the column `key`."""
    default_format = "{:,}" if isinstance(value, int) else "{:.3f}"
    return value if isinstance(value, str) else COLUMN_FORMATS.get(key, default_format).format(value)


def format_ranges(rows):
    """Return the range "min–max" of each column, over those of `rows` that have it."""
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [row[key] for row in rows if key in row] for key in keys}
    extremes = {key: [format_cell(key, min(values)), format_cell(key, max(values))] for key, values in columns.items()}
    return {key: "–".join(dict.fromkeys(pair)) for key, pair in extremes.items()}


def format_table(rows, columns=None):
    """Return `rows`, a list of dicts, as a Markdown table. `columns` defaults to the first row's keys."""
    columns = columns or list(rows[0])
    lines = [
        columns,
        ["---"] * len(columns),
        *([format_cell(key, row.get(key, "")) for key in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@contextmanager
def open_figure(path, rows, columns, size=(3.1, 2.5), **subplot_options):
    """Yield a figure and its (rows, columns) axes, each of `size` inches, and save it to `path` on exit."""
    from matplotlib.figure import Figure

    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **subplot_options)
    for axis in axes.flat:
        axis.grid(alpha=0.25)
    yield figure, axes
    figure.savefig(path, dpi=100)


def write_section(docs_directory, name, blocks):
    """Replace the text between the markers of section `name` with `blocks`.

    If no performance page has the markers, the section is appended to performance.md.
    """
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    marked_pages = (page for page in docs_directory.glob("performance-*.md") if start in page.read_text("utf-8"))
    page = next(marked_pages, docs_directory / "performance.md")
    text = page.read_text("utf-8") if page.exists() else ""
    if start not in text:
        text += f"\n## {name}\n\n{start}{end}\n"
    section = "\n\n".join([start, *blocks, end])
    page.write_text(re.sub(f"{start}.*?{end}", lambda _: section, text, flags=re.DOTALL), "utf-8")
