"""Widgets that draw `Plot` objects with pyqtgraph."""

import html
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, groupby
from typing import ClassVar

import numpy as np
import pyqtgraph as pg
from PyQt6.QtCore import Qt
from PyQt6.QtGui import QShowEvent
from PyQt6.QtWidgets import QFrame, QGridLayout, QWidget

from app.files.runs.plot_data import Plot, Series, create_color_scale
from app.gui import theme
from app.gui.widgets.controls import create_single_shot_timer
from app.gui.widgets.layouts import create_column
from app.gui.widgets.text import TextLabel, with_tooltip

pg.setConfigOptions(imageAxisOrder="row-major", background=theme.PANEL, foreground=theme.DIM, antialias=True)
MAX_POINT_COUNT, LINKED_AXIS_WIDTH_PX = 1000, 52
FIRST_DRAW_INTERVAL_MS = 5  # between the first drawings of two charts, in which the window handles events
PLOT_TOOLTIPS = {
    "Calibration loss": "The Model's training loss on random masks. It should decrease and level off.",
    "Held-out correlation": "Correlation of predicted and measured held-out speckle, and its noise ceiling.",
    "Reference-mask drift": "Speckle correlation of a repeated reference mask. It is 1 for a stable fiber.",
    "Model loss": "Loss of the calibration fit, then of each round's refit to the target frames.",
    "Actor loss": "1 − r minus an intensity reward, as predicted by the Model during Actor training.",
    "Pearson correlation": "Between the targets and the camera frames. The dashed curve is a prediction.",
    "Held image": "Correlation of each frame with the target. In a long hold, a point is a minimum of several.",
    "Latent state over time": "The inferred deformation state z of the fiber, on its two principal axes.",
    "Latent path": "The trajectory of z on the same two axes. A reversed deformation retraces it.",
    "Correlation by round": "Between spikes for held-out movies and the system's rates for the reduced movies.",
    "Poisson loss by round": "For the same spikes and rates. The floor uses the rates for the original movies.",
    "Model's training": "The Model's Poisson loss on validation clips. Each fit keeps its best checkpoint.",
    "Actor's training": "The Actor's Poisson loss through the Model, on validation clips.",
    "Spikes": "Spikes in ten trials of the original movie (top) and the reduced movie (bottom). Scroll to zoom.",
    "Firing rate": "The system's firing rate, from which its spikes are sampled. Scroll to zoom.",
    "Held-out patterns": "Signals predicted by an image reconstructed without these patterns. Ideally on the line.",
    "Latent samples": "t-SNE of the encoder's z for each target frame. Overlapping rounds indicate convergence.",
}


class Chart(QFrame):
    """One plot with a title and a legend.

    The first drawing takes about 30 ms, so it is deferred until the chart is shown, and charts do it one at a time.
    """

    _last_first_draw_s: ClassVar[float] = 0.0  # of any chart, by `time.perf_counter`

    def __init__(self, title: str = "") -> None:
        super().__init__()
        self.setObjectName("card")
        self.plot: Plot | None = None
        self._drawn_plot: Plot | None = None
        self._first_draw_timer = create_single_shot_timer(self, FIRST_DRAW_INTERVAL_MS, self._draw_first_plot)
        self._series_lengths: list[tuple[str, int]] = []  # detects a live series that grew in place
        self._title, self._legend = TextLabel(title, "heading"), TextLabel()
        self._legend.setTextFormat(Qt.TextFormat.RichText)
        for label in (self._title, self._legend):
            label.setAlignment(Qt.AlignmentFlag.AlignHCenter)
        self._lines: dict[str, pg.PlotDataItem] = {}
        self._is_zoomable = False
        self._layout = create_column(self._title, self._legend, spacing=0, margins=(2, 0, 8, 4))
        self.setLayout(self._layout)
        self.show_plot(Plot(title, "", ""))

    def showEvent(self, event: QShowEvent | None) -> None:
        if self._drawn_plot:
            self._label_axes()
        else:
            self._first_draw_timer.start()

    @cached_property
    def _view(self) -> pg.PlotWidget:
        """The plot widget, created on first use. Creating all thirty at startup would delay the window."""
        view = pg.PlotWidget(enableMenu=False)
        view.setMouseEnabled(False, False)
        view.hideButtons()
        view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        view.showGrid(y=True, alpha=0.15)
        view.setMinimumSize(120, 70)
        for axis_name in ("left", "bottom"):
            view.getAxis(axis_name).enableAutoSIPrefix(False)
            view.getAxis(axis_name).setStyle(maxTickLevel=1)
        self._layout.addWidget(view, 1)
        return view

    @cached_property
    def _marker(self) -> pg.InfiniteLine:
        return pg.InfiniteLine(pen=theme.TEXT)

    def show_plot(self, plot: Plot) -> None:
        """Draw `plot` unless it is unchanged. Curves are decimated to MAX_POINT_COUNT points."""
        if not self.plot or plot.title != self.plot.title:
            self._title.set_message(plot.title)
            if plot.title in PLOT_TOOLTIPS:
                with_tooltip(self, PLOT_TOOLTIPS[plot.title])
        self.plot = plot
        if self._drawn_plot:
            self._draw_plot(plot)

    def _draw_first_plot(self) -> None:
        assert self.plot
        if time.perf_counter() - Chart._last_first_draw_s < FIRST_DRAW_INTERVAL_MS / 1000:
            self._first_draw_timer.start()
        elif not self._drawn_plot:
            self._draw_plot(self.plot)
            Chart._last_first_draw_s = time.perf_counter()

    def _draw_plot(self, plot: Plot) -> None:
        drawn, lengths = self._drawn_plot, [(series.name, len(series.x)) for series in plot.nonempty_series]
        if plot == drawn and lengths == self._series_lengths:
            return
        has_same_labels = drawn and replace(plot, series=()) == replace(drawn, series=())
        needs_labels = not (has_same_labels and lengths and self._series_lengths)
        self._drawn_plot, self._series_lengths = plot, lengths
        if needs_labels and self.isVisible():
            self._label_axes()
        colors = _assign_colors(plot)
        if list(self._lines) != [name for name, _ in lengths]:
            self._view.clear()
            self._lines = {series.name: self._add_line(series, colors[series.name]) for series in plot.nonempty_series}
            entries = (_format_legend_entry(series.name, colors[series.name]) for series in plot.legend_series)
            self._legend.setText(" · ".join(entries))
        self._legend.setVisible(len(plot.series) > 1 and bool(lengths))
        for series in plot.nonempty_series:
            stride = 1 if series.style == "ticks" else -(-len(series.x) // MAX_POINT_COUNT)
            x, y = (np.array(values, float)[::-stride][::-1] for values in (series.x, series.y))
            self._lines[series.name].setData(x, y)
        if lengths or plot.x_span:
            self._update_axis_ranges(plot)

    def link_x_axis(self, other: "Chart") -> None:
        """Share the x axis with `other`, so that stacked charts align and the mouse wheel zooms both."""
        self._view.setXLink(other._view)
        for chart in (self, other):
            chart._is_zoomable = True
            chart._view.getAxis("left").setWidth(LINKED_AXIS_WIDTH_PX)
            chart._view.setMouseEnabled(True, False)

    def set_marker(self, x: float | None) -> None:
        """Draw a vertical line at `x`, or hide it if `x` is None."""
        self._marker.setVisible(x is not None)
        self._marker.setValue(x or 0)
        if not self._marker.scene():
            self._view.addItem(self._marker, ignoreBounds=True)

    def _add_line(self, series: Series, color: str) -> pg.PlotDataItem:
        """Add an empty curve in the style of `series` to the view, and return it."""
        if series.style == "ticks":
            return self._view.plot(pen=None, symbol="|", symbolBrush=color, symbolPen=color, symbolSize=3)
        pen_style = Qt.PenStyle.DashLine if series.style == "dashed" else Qt.PenStyle.SolidLine
        is_single_marker = series.style == "dashed" and len(set(series.x)) < 2
        symbol = "o" if series.style in ("points", "dots") else "x" if is_single_marker else None
        pen = None if series.style == "dots" else pg.mkPen(color, style=pen_style)
        return self._view.plot(pen=pen, symbol=symbol, symbolBrush=color, symbolPen=None, symbolSize=7)

    def _label_axes(self) -> None:
        plot = self.plot
        assert plot
        for axis_name, label in (("bottom", plot.x_label), ("left", plot.y_label)):
            self._view.getAxis(axis_name).setLabel(label)
            self._view.getAxis(axis_name).setStyle(showValues=bool(plot.nonempty_series))

    def _update_axis_ranges(self, plot: Plot) -> None:
        """Fit the axes to the data. Unless the chart is zoomable, space the x ticks by 1, 2 or 5 × 10ⁿ."""
        x, y = (np.concatenate([[], *(line.getData()[axis] for line in self._lines.values())]) for axis in (0, 1))
        x, y = np.append(x, plot.x_span or ()), np.append(y[np.isfinite(y)], plot.y_span or ())
        left, right = (x.min(), x.max()) if x.max() > x.min() else (0, 2 * x.max() or 1)
        self._view.setRange(xRange=(left, right), yRange=(y.min(), y.max()) if y.size else (0, 1), padding=0.06)
        if self._is_zoomable:
            self._view.setLimits(xMin=left, xMax=right, minXRange=(right - left) / 100)
            return
        decade = 10 ** math.floor(math.log10(min_step := (right - left) / 4))
        step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= min_step or factor == 10)
        self._view.getAxis("bottom").setTickSpacing(levels=[(max(step, 1) if plot.has_integer_x else step, 0)])


class ChartGrid(QWidget):
    """A grid with one chart for each of `plots`, in row-major order."""

    def __init__(self, plots: Sequence[Plot], column_count: int = 3) -> None:
        super().__init__()
        self.charts, grid = [Chart() for _ in plots], QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        for index, chart in enumerate(self.charts):
            grid.addWidget(chart, *divmod(index, column_count))
            grid.setColumnStretch(index % column_count, 1)
            grid.setRowStretch(index // column_count, 1)
        self.show_plots(plots)

    def show_plots(self, plots: Sequence[Plot]) -> None:
        """Draw one plot in each chart."""
        for chart, plot in zip(self.charts, plots, strict=True):
            chart.show_plot(plot)


def _format_legend_entry(name: str, color: str) -> str:
    """Return `name` as HTML in `color`, escaped and with non-breaking spaces."""
    return f'<span style="color: {color}">{html.escape(name).replace(" ", "&nbsp;")}</span>'


def _assign_colors(plot: Plot) -> dict[str, str]:
    """Return the color of each series of `plot`, by name."""
    if plot.uses_color_scale:
        names = [series.name for series in plot.nonempty_series]
        return dict(zip(names, create_color_scale(len(names)), strict=True))
    colors: dict[str, str] = {}
    for group, members in groupby(plot.series, lambda series: series.group):
        palette = theme.SERIES_COLORS if group is None else theme.GROUP_COLORS[group]
        colors |= dict(zip((series.name for series in members), cycle(palette)))
    return colors | {series.name: theme.RED for series in plot.series if series.is_limit}
