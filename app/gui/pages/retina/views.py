"""Views of the Retina page: the original and reduced movies with their spikes, and the latent samples."""

import time
from dataclasses import replace

import numpy as np
from PyQt6.QtCore import Qt, QTimer
from PyQt6.QtWidgets import QSlider

from app.files.runs.plot_data import Plot
from app.files.runs.retina_reader import MovieResponse, create_cell_plots
from app.gui.widgets.charts import ChartGrid
from app.gui.widgets.controls import create_button, set_enabled
from app.gui.widgets.image_view import ImageView
from app.gui.widgets.inputs import ChoiceInput
from app.gui.widgets.layouts import create_column, create_equal_width_row, create_row, create_splitter, wrap_in_frame
from app.gui.widgets.text import TextLabel, with_tooltip
from app.reporting.text.plurals import format_count
from models.retina.clips import BIN_DURATION_S

FRAME_INTERVAL_MS, LATENT_PANEL_COUNT = 30, 4
EMPTY_LATENT_PLOTS = [Plot("", "", "")] * LATENT_PANEL_COUNT


class MovieView:
    """Plays the original and the reduced movie above the spike raster and firing rate of one cell."""

    def __init__(self) -> None:
        self._responses: tuple[MovieResponse, MovieResponse] | None = None
        self._bottleneck, self._start_time_s = 0, 0.0
        self.original = ImageView("Original", "The start of the held-out movie.", "CET-L1")
        self.reduced = ImageView("Reduced", "The same frame, after the Actor's bottleneck.", "CET-L1")
        self.play_button = create_button("Play", "Play both movies in real time.", self._toggle_playback)
        self.play_button.setCheckable(True)
        self.slider = with_tooltip(QSlider(Qt.Orientation.Horizontal), "The displayed frame.")
        self._time_label = TextLabel(wrap=False)
        self._time_label.setMinimumWidth(50)
        self.round = ChoiceInput({}, "The round whose Actor reduced the movie.")
        self.cell = ChoiceInput({}, "Each cell's correlation over the whole held-out movie, and its ceiling.")
        self.round.setMinimumContentsLength(12)
        self.cell.setMinimumContentsLength(22)
        self.charts = ChartGrid(create_cell_plots((), None), column_count=1)
        self.charts.charts[0].link_x_axis(self.charts.charts[1])
        images = create_equal_width_row(self.original, self.reduced)
        toolbar_widgets = self.play_button, self.slider, self._time_label, self.round, self.cell
        player = wrap_in_frame(create_column(images, create_row(*toolbar_widgets, stretch=self.slider), stretch=images))
        self.widget = create_splitter(Qt.Orientation.Vertical, {player: 220, self.charts: 330})
        self._timer = QTimer(self.widget)
        self._timer.timeout.connect(self._advance_frame)
        self.slider.valueChanged.connect(self._draw_frames)
        self.slider.actionTriggered.connect(self._synchronize_clock)
        self.cell.currentIndexChanged.connect(self._draw_cell)
        self.show_movies(None, 0)

    def show_movies(self, responses: tuple[MovieResponse, MovieResponse] | None, bottleneck: int) -> None:
        """Display the (original, reduced) `responses`, or nothing if None. `bottleneck` is the code dimension."""
        self._responses, self._bottleneck, cells = responses, bottleneck, dict[int | None, str]()
        if responses:
            scores = enumerate(zip(responses[1].correlations, responses[0].correlations, strict=True))
            cells = {
                cell: f"Cell {cell + 1}: " + (f"r {score:.2f} of {ceiling:.2f}" if np.isfinite(ceiling) else "silent")
                for cell, (score, ceiling) in scores
            }
            cells[None] = "All cells"
            self.slider.setMaximum(len(responses[0].frames) - 1)
        elif self.play_button.isChecked():
            self.play_button.click()
        first_active_cell = int(np.isfinite(responses[0].correlations).argmax()) if responses else 0
        self.cell.set_options(cells, self.cell.get_value() if self.cell.options else first_active_cell)
        set_enabled([self.play_button, self.slider, self.cell, self.round], bool(responses))
        self._draw_cell()

    def _toggle_playback(self) -> None:
        self._synchronize_clock()
        self._timer.start(FRAME_INTERVAL_MS) if self.play_button.isChecked() else self._timer.stop()

    def _synchronize_clock(self) -> None:
        """Set the playback clock to the slider's position."""
        self._start_time_s = time.monotonic() - self.slider.sliderPosition() * BIN_DURATION_S

    def _advance_frame(self) -> None:
        if self.widget.isVisible() and not self.slider.isSliderDown():
            frame = int((time.monotonic() - self._start_time_s) / BIN_DURATION_S)
            self.slider.setValue(frame % (self.slider.maximum() + 1))

    def _draw_cell(self) -> None:
        raster, rates = create_cell_plots(self._responses or (), self.cell.get_value())
        self.charts.show_plots([replace(raster, x_label=""), rates])
        self._draw_frames()

    def _draw_frames(self) -> None:
        frame = self.slider.value()
        self._time_label.set_message(f"{frame * BIN_DURATION_S:.2f} s" if self._responses else "")
        for chart in self.charts.charts:
            chart.set_marker(frame * BIN_DURATION_S if self._responses else None)
        if self._responses:
            self.original.show_image(self._responses[0].frames[frame], "held out", (0, 255))
            caption = f"{format_count(self._bottleneck, 'value')} per frame"
            self.reduced.show_image(self._responses[1].frames[frame], caption, (0, 255))
        else:
            self.original.show_image(None)
            self.reduced.show_image(None)


class LatentPanels(ChartGrid):
    """t-SNE panels as in Fig. 1 of the paper: one per training stage, each with the original frames' samples."""

    def __init__(self) -> None:
        super().__init__(EMPTY_LATENT_PLOTS, column_count=2)
        with_tooltip(self, "t-SNE of the Model's z for held-out frames, as each stage reduces them and as they are.")
        self.show_embedding(None)

    def show_embedding(self, plot: Plot | None, placeholder: str = "") -> None:
        """Draw up to LATENT_PANEL_COUNT evenly spaced stages of `plot`, or `placeholder` if it is None.

        The last series of `plot` contains the samples of the original frames.
        """
        self.show_plots([Plot(placeholder, "", ""), *EMPTY_LATENT_PLOTS[1:]])
        for index, chart in enumerate(self.charts):
            chart.setVisible(index < max(len(plot.nonempty_series) - 1 if plot else 0, 1))
        if plot and plot.nonempty_series:
            *stages, original = plot.nonempty_series
            stage_indices = np.unique(np.linspace(0, len(stages) - 1, LATENT_PANEL_COUNT).round().astype(int))
            xs, ys = (np.concatenate([getattr(series, axis) for series in plot.nonempty_series]) for axis in "xy")
            bounded_plot = replace(plot, x_span=(xs.min(), xs.max()), y_span=(ys.min(), ys.max()))
            for chart, stage in zip(self.charts, (stages[index] for index in stage_indices), strict=False):
                series = [replace(stage, name="reduced frames"), replace(original, name="original frames")]
                chart.show_plot(replace(bounded_plot, title=stage.name.capitalize(), series=series))
