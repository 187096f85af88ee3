"""Plots as data, shared by the window, the exported images and the CSV files."""

import colorsys
import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

# Predicted, fitted and ideal values are always "dashed". "points" are connected; "dots" and "ticks" are not.
SeriesStyle = Literal["line", "points", "dots", "ticks", "dashed"]


@dataclass(frozen=True)
class Series:
    """One named curve of a plot."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    style: SeriesStyle = "line"
    group: int | None = None  # index of its source plot, if several are overlaid
    is_limit: bool = False  # a threshold or bound, which is drawn in red


@dataclass(frozen=True)
class Plot:
    """A plot's labels, series and axis options, independent of any plotting library."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series] = ()
    y_span: tuple[float, float] | None = None  # minimum y range, so that a flat curve appears flat
    has_integer_x: bool = False  # ticks only at integers
    uses_color_scale: bool = False  # the series are ordered, and take their colors from one scale
    x_span: tuple[float, float] | None = None  # fixed x range, so that stacked plots align

    @property
    def nonempty_series(self) -> list[Series]:
        return [series for series in self.series if len(series.x)]

    @property
    def legend_series(self) -> list[Series]:
        """The series that the legend lists: of a long color scale, only the first and the last."""
        series = self.nonempty_series
        return [series[0], series[-1]] if self.uses_color_scale and len(series) > 5 else series

    def to_csv(self) -> bytes:
        """Return a CSV file with one row of series name, x and y for each point."""
        points = ((curve.name, x, y) for curve in self.series for x, y in zip(curve.x, curve.y, strict=True))
        rows = ([name, f"{x:.8g}", f"{y:.8g}"] for name, x, y in points)
        return encode_csv(["series", self.x_label, self.y_label], rows)


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[str]]) -> bytes:
    """Return `header` and `rows` as CSV in UTF-8, with a byte-order mark for spreadsheet programs."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header)
    writer.writerows(rows)
    return text.getvalue().encode("utf-8-sig")


def create_color_scale(count: int) -> list[str]:
    """Return `count` hex colors from blue to amber, which are visible on light and dark backgrounds."""
    colors = (colorsys.hls_to_rgb(0.62 - 0.52 * index / max(count - 1, 1), 0.52, 0.7) for index in range(count))
    return ["#" + bytes(round(255 * channel) for channel in color).hex() for color in colors]


def create_indexed_series(name: str, values: Sequence[float], style: SeriesStyle = "line", start: int = 1) -> Series:
    """Return a series of `values` whose x counts up from `start`."""
    return Series(name, range(start, start + len(values)), values, style)


def overlay_plots(plots: dict[str, Plot]) -> Plot:
    """Combine `plots` that have the same axes, prefixing each series' name with its plot's key."""
    curves = ((group, key, curve) for group, (key, plot) in enumerate(plots.items()) for curve in plot.series)
    series = [replace(curve, name=f"{key}: {curve.name}", group=group, is_limit=False) for group, key, curve in curves]
    return replace(next(iter(plots.values())), series=series)
