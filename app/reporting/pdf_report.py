"""Export a run's plots as PNG and CSV files, and its one-page report."""

import io
import logging
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.layout_engine import ConstrainedLayoutEngine

from app.atomic import write_bytes_atomically
from app.errors import LabError
from app.files.export.directory import ExportDirectory
from app.files.export.writers import ExportResult, write_export_file
from app.files.runs.event_log import create_hold_plot, encode_log_tables
from app.files.runs.latent_embedding import create_latent_path_plots
from app.files.runs.reader import RunReader
from app.files.runs.validity import find_model_staleness
from app.reporting.plots.report_panels import draw_plot, draw_quality_map
from app.reporting.text.run_presenters import create_presenter
from app.reporting.text.run_summary import summarize_run

A4_SIZE_IN = (8.27, 11.69)
ROW_HEIGHT_RATIOS = (1.7, 4.0, 3.5, 1.3)  # summary, plots, images, footer
MAX_FOOTER_LINES, MAX_FOOTER_LINE_LENGTH = 8, 115
CJK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Hiragino Sans", "Droid Sans Fallback")


def export_plots(reader: RunReader, destination: ExportDirectory, step: int | None) -> ExportResult:
    """Write each plot of `step`, by default the latest, as PNG and CSV, and the event log as CSV.

    Raises LabError if the run has nothing to plot.
    """
    files: dict[str, bytes] = {}
    log, presenter = reader.log(), create_presenter(reader, step)
    plots = [*reader.plots(step), create_hold_plot(log), *create_latent_path_plots(log.places), reader.embedding(step)]
    with _use_report_style():
        for plot in (plot for plot in plots if plot.nonempty_series):
            draw_plot(plot, (figure := _create_figure(presenter.banner)).subplots())
            stem = re.sub(r"\W+", "-", plot.title.lower().replace("'s", ""))
            files |= {f"{stem}.png": _encode_figure(figure, "png"), f"{stem}.csv": plot.to_csv()}
        if speckle := reader.read_calibration_history().speckle:
            draw_quality_map(speckle.quality, (figure := _create_figure(presenter.banner)).subplots())
            np.savetxt(stream := io.BytesIO(), speckle.quality, "%.4f", ",")
            files |= {"quality-map.png": _encode_figure(figure, "png"), "quality-map.csv": stream.getvalue()}
    files |= {f"{name}.csv": data for name, data in encode_log_tables(reader.run).items()}
    if not files:
        raise LabError(f"{reader.directory} has nothing to plot yet. {presenter.empty_remedy}".rstrip())
    if reader.is_emulated:  # a CSV file has no banner, so the name must say it
        files = {f"emulated-{name}": data for name, data in files.items()}
    return _create_result(reader, step, destination.write_files("plots.json", {"files": list(files)}, files.items()))


def export_report(reader: RunReader, destination: ExportDirectory, step: int | None) -> ExportResult:
    """Write report.pdf for `step`, by default the latest, into `destination`."""
    path, content = destination.path / "report.pdf", _render_report(reader, step, "pdf")
    replaced = [path.name] if path.exists() and destination.overwrite else []
    if replaced:
        destination.announce(f"Replacing {path}.")
    write_export_file(path, content, destination.overwrite)
    return _create_result(reader, step, {"folder": destination.path, "files": [path.name], "replaced": replaced})


def save_report_image(reader: RunReader, path: Path) -> None:
    """Write the report of the latest step to `path` as PNG."""
    write_bytes_atomically(path, _render_report(reader, None, "png"))


def _render_report(reader: RunReader, step: int | None, file_format: str) -> bytes:
    summary, presenter = summarize_run(reader, step), create_presenter(reader, step)
    notes, name = summary.pop("Notes"), summary.pop("Run")[:50]
    with _use_report_style():
        page = Figure(A4_SIZE_IN, layout=ConstrainedLayoutEngine(rect=(0.05, 0.04, 0.9, 0.88)))
        page.suptitle(f"FiberPilot run {name}\n{presenter.banner}".strip(), fontsize=13, fontweight="bold", y=0.97)
        page.text(0.06, 0.025, f"FiberPilot {version('fiberpilot')}. {presenter.caveat}", fontsize=7)
        rows = page.add_gridspec(4, height_ratios=ROW_HEIGHT_RATIOS)
        header, curves, images, footer = (page.add_subfigure(rows[row]) for row in range(4))
        table_axes, quality_axes = header.subplots(1, 2, width_ratios=[3, 1])
        _draw_summary({label: value for label, value in summary.items() if value}, table_axes)
        if speckle := reader.read_calibration_history().speckle:
            draw_quality_map(speckle.quality, quality_axes)
        else:
            quality_axes.set_axis_off()
        for plot, axes in zip(reader.plots(step), curves.subplots(2, 3).flat, strict=True):
            draw_plot(plot, axes) if plot.nonempty_series else axes.set_axis_off()
        messages = (reader.calibration.causes if reader.calibration else []) + presenter.draw_images(images)
        messages += filter(None, [find_model_staleness(reader.run), *reader.run.corruption_warnings.values()])
        footer.text(0.05, 0.97, _format_footer(messages, notes), va="top")
        return _encode_figure(page, file_format)


def _draw_summary(summary: dict[str, str], axes: Axes) -> None:
    """Draw the labels and values of `summary` in two columns."""
    row_count = max(9, (len(summary) + 1) // 2)
    for index, (label, value) in enumerate(summary.items()):
        x, y = 0.55 * (index // row_count), 0.95 - index % row_count / row_count
        axes.text(x, y, label, va="top", color="dimgrey", in_layout=False)
        axes.text(x + 0.26, y, value, va="top", in_layout=False)
    axes.set_axis_off()


def _format_footer(warning_messages: list[str], notes: str) -> str:
    """Return the distinct `warning_messages` and the user's `notes`, wrapped and truncated to fit the footer."""
    paragraphs = [f"Warning: {message}" for message in dict.fromkeys(warning_messages)]
    paragraphs += f"Notes: {notes}".splitlines() if notes else []
    lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, MAX_FOOTER_LINE_LENGTH)]
    if len(lines) > MAX_FOOTER_LINES:
        lines[MAX_FOOTER_LINES - 1 :] = ["… The run's manifest holds the rest."]
    return "\n".join(lines)


def _create_figure(banner: str) -> Figure:
    figure = Figure((5, 3.5), layout="constrained")
    if banner:
        figure.suptitle(banner, fontsize="small")
    return figure


@contextmanager
def _use_report_style() -> Iterator[None]:
    """Configure matplotlib for user text: `$` does not start a formula, and a missing glyph is drawn as a box."""
    fonts = ["DejaVu Sans", *(name for name in CJK_FONTS if name in get_font_names())]
    style = {"text.parse_math": False, "text.usetex": False, "font.size": 8, "font.family": fonts}
    with mpl.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)  # a fallback font may have no bold
        yield


def _encode_figure(figure: Figure, file_format: str) -> bytes:
    figure.savefig(stream := io.BytesIO(), format=file_format, dpi=200)
    return stream.getvalue()


def _create_result(reader: RunReader, step: int | None, file_fields: dict[str, Any]) -> ExportResult:
    step_fields = create_presenter(reader, step).get_export_fields()
    return ExportResult.model_validate(step_fields | file_fields | {"emulated": reader.is_emulated})
