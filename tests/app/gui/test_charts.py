"""A chart defers its first drawing until it is shown, and then draws its latest plot."""

import pyqtgraph as pg

from app.files.runs.plot_data import Plot, Series
from app.gui.widgets.charts import ChartGrid


def test_chart_grid_draws_latest_plots_after_it_is_shown(qtbot):
    qtbot.addWidget(grid := ChartGrid([Plot("Loss", "step", "loss")] * 2))
    grid.show()
    grid.show_plots([Plot("Loss", "step", "loss", [Series("fit", [1, 2], [3, 4])])] * 2)
    assert not grid.findChildren(pg.PlotWidget)
    qtbot.waitUntil(lambda: len(grid.findChildren(pg.PlotWidget)) == 2)
    for view in grid.findChildren(pg.PlotWidget):
        assert (view.listDataItems()[0].getData()[1].tolist(), view.getAxis("left").labelText) == ([3, 4], "loss")
