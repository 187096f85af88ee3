"""The charts of z over a calibration's frames."""

from app.files.runs.latent_trace import LATENT_GROUPS, LatentTrace, create_latent_plots
from app.gui.widgets.charts import Chart
from app.gui.widgets.layouts import create_equal_width_row
from app.gui.widgets.text import with_tooltip

MIN_HEIGHT_PX = 170  # a saved layout without this row would otherwise flatten its plots
TOOLTIPS = (
    "Each frame's brightness and background, inferred by the encoder. A few percent can be the Model's own error.",
    "Each frame's displacement on the camera, in camera pixels, inferred by the encoder.",
    "Each frame's change of the SLM's stroke, and the unsettled remainder of the previous mask.",
    "Each frame's tilt of the launch, as the phase at the edge of the SLM's active area.",
)


class LatentCharts:
    """A row with one chart for each group of variables. `widget` is hidden while there is no trace."""

    def __init__(self) -> None:
        self.charts = [Chart(group.title) for group in LATENT_GROUPS]
        for chart, tooltip in zip(self.charts, TOOLTIPS, strict=True):
            with_tooltip(chart, tooltip)
        self.widget = create_equal_width_row(*self.charts)
        self.widget.setMinimumHeight(MIN_HEIGHT_PX)
        self.widget.hide()

    def show_trace(self, trace: LatentTrace | None) -> None:
        """Draw the active variables of `trace`, and hide the other charts."""
        for chart, plot in zip(self.charts, create_latent_plots(trace), strict=True):
            chart.setVisible(bool(plot.series))
            chart.show_plot(plot)
        self.widget.setVisible(trace is not None)
