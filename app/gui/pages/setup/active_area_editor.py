"""Editor of the SLM's active area. On the emulator it sets the beam's offset and size on the input facet."""

from typing import Any

import pyqtgraph as pg
from PyQt6.QtCore import QRectF, Qt, pyqtSignal
from PyQt6.QtWidgets import QGraphicsEllipseItem, QGraphicsRectItem, QWidget

from app.config.schema import Config
from app.gui import theme
from app.gui.widgets.controls import create_single_shot_timer
from app.gui.widgets.inputs import NumberInput
from app.gui.widgets.layouts import create_column, create_form
from app.gui.widgets.text import with_tooltip


class ActiveAreaEditor(QWidget):
    """A draggable box with inputs for its center and size."""

    area_changed = pyqtSignal(dict)  # new values by dotted key, relative to the `bench` section

    def __init__(self) -> None:
        super().__init__()
        self._bench: Any = None
        self._unit_shape = (1.0, 1.0)  # (height, width) of the area at size 1
        self.center_y, self.center_x = (NumberInput(0, 1, 1, "Centre of the active area.") for _ in range(2))
        self.extent = NumberInput(0, 1, 1, "")
        view, canvas = pg.ViewBox(enableMouse=False, enableMenu=False, lockAspect=True, invertY=True), pg.GraphicsView()
        canvas.setCentralItem(view)
        canvas.setFixedHeight(110)
        canvas.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._view, self._panel, self._core = view, QGraphicsRectItem(), QGraphicsEllipseItem()
        self.roi = pg.ROI((0, 0), (1, 1), pen=theme.GREEN, rotatable=False, aspectLocked=True)
        self.roi.addScaleHandle((1, 1), (0.5, 0.5), lockAspect=True)
        for outline in (self._panel, self._core):
            outline.setPen(pg.mkPen(theme.DIM))
            view.addItem(outline)
        view.addItem(self.roi)
        with_tooltip(canvas, "Drag the box to move it, or its corner to resize it. A run needs its original area.")
        form = create_form({"Centre y": self.center_y, "Centre x": self.center_x, "Size": self.extent})
        self.setLayout(create_column(canvas, form))
        self._emit_timer = create_single_shot_timer(self, 120, self._emit_area)
        for number_input in (self.center_y, self.center_x, self.extent):
            number_input.valueChanged.connect(lambda: self._emit_timer.start())
        self.roi.sigRegionChangeFinished.connect(self._handle_roi_change)

    def show_config(self, config: Config, *, force: bool = False) -> None:
        """Display the active area of `config`. Unchanged bench settings are skipped unless `force` is set."""
        bench = config.bench
        self.setEnabled(bench.driver == "devices" or (bench.driver == "emulator" and not bench.matrix))
        if (bench == self._bench and not force) or self._emit_timer.isActive():
            return
        self._bench = bench
        if bench.driver == "devices":
            (height, width), (rows, columns) = bench.panel.format.shape, bench.input_shape
            size, (top, left) = bench.panel.compute_active_area(bench.input_shape)
            self._unit_shape, center = (rows, columns), (top + size * rows / 2, left + size * columns / 2)
            self._configure_center_inputs(QRectF(0, 0, width, height), "px", 0, 4)
            max_size = min(height // rows, width // columns)
            self._configure_size_input(1, max_size, "px/macropixel", 0, "Width of one macropixel, in SLM pixels.")
            self._show_area(center, size)
        elif bench.driver == "emulator":
            core = bench.fiber.core_um
            self._unit_shape = core, core
            self._configure_center_inputs(QRectF(-core, -core, 2 * core, 2 * core), "µm", 1, 0.5)
            self._core.setRect(-core / 2, -core / 2, core, core)
            tooltip = "Size of the SLM's image relative to the core diameter or the NA."
            self._configure_size_input(0.1, 4, "× core", 2, tooltip)
            self._show_area(bench.launch.offset_um, bench.launch.span)
        self._panel.setVisible(bench.driver == "devices")
        self._core.setVisible(bench.driver == "emulator")
        self.roi.setVisible(self.isEnabled())

    def _configure_center_inputs(self, bounds: QRectF, unit: str, decimals: int, step: float) -> None:
        self.center_y.configure_range(bounds.top(), bounds.bottom(), step, unit, decimals)
        self.center_x.configure_range(bounds.left(), bounds.right(), step, unit, decimals)
        self._panel.setRect(bounds)
        self._view.setRange(bounds, padding=0.03)

    def _configure_size_input(self, minimum: float, maximum: float, unit: str, decimals: int, tooltip: str) -> None:
        self.extent.configure_range(minimum, maximum, 0.05 if decimals else 1, unit, decimals)
        with_tooltip(self.extent, tooltip)

    def _show_area(self, center: tuple[float, float], size: float) -> None:
        for number_input, value in zip((self.center_y, self.center_x, self.extent), (*center, size), strict=True):
            number_input.set_value_silently(value)
        height, width = (size * side for side in self._unit_shape)
        self.roi.setPos((center[1] - width / 2, center[0] - height / 2), finish=False)
        self.roi.setSize((width, height), finish=False)

    def _handle_roi_change(self) -> None:
        position = self.roi.pos() + self.roi.size() / 2
        self._show_area((position.y(), position.x()), self.roi.size().x() / self._unit_shape[1])
        self._emit_area()

    def _emit_area(self) -> None:
        center, size = [self.center_y.value(), self.center_x.value()], self.extent.value()
        if self._bench.driver == "devices":  # Clamp the area to the panel.
            limits = zip(center, self._unit_shape, self._bench.panel.format.shape, strict=True)
            center = [min(max(value, size * side / 2), extent - size * side / 2) for value, side, extent in limits]
            self.area_changed.emit({"panel.centre_px": center, "panel.macro_px": round(size)})
        else:
            self.area_changed.emit({"launch.offset_um": center, "launch.span": size})
        self._show_area((center[0], center[1]), size)
