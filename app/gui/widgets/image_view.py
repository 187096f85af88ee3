"""A widget that displays an image with a title and a caption."""

import functools
from typing import Any

import numpy as np
import pyqtgraph as pg
from PyQt6.QtCore import QRectF, Qt, pyqtSignal
from PyQt6.QtWidgets import QFrame, QGraphicsEllipseItem

from app.gui import theme
from app.gui.widgets.layouts import create_column
from app.gui.widgets.text import TextLabel, with_tooltip
from drivers.slm.panel.geometry import TWO_PI, Modulation
from drivers.types import Real

MAX_DISPLAY_SIDE_PX = 1024  # Larger images are downsampled by averaging for display.
Levels = tuple[float, float]  # The minimum and maximum of a color scale.


class ImageView(QFrame):
    """A zoomable image. View coordinates are image pixels, with the first pixel's center at (0.5, 0.5)."""

    clicked = pyqtSignal(int, int)  # row and column of the clicked pixel

    def __init__(self, title: str, tooltip: str, colormap: str = "inferno", view: pg.ViewBox | None = None) -> None:
        super().__init__()
        self.setObjectName("card")
        with_tooltip(self, tooltip if view else f"{tooltip} Scroll to zoom; right-click to reset the zoom.")
        self.image: Real | None = None
        self.title, self.caption = TextLabel(title, "heading"), TextLabel(severity="plain")
        self.view, self._item = view or pg.ViewBox(enableMenu=False), pg.ImageItem()
        self._colormap = ""
        self._set_colormap(colormap)
        self.view.setAspectLocked()
        self.view.invertY()
        self._outline = QGraphicsEllipseItem()
        self._outline.setPen(pg.mkPen(theme.BLUE, style=Qt.PenStyle.DashLine))
        self._outline.hide()
        for item in (self._item, self._outline):
            self.view.addItem(item)
        self.canvas = pg.GraphicsView()
        self.canvas.setCentralItem(self.view)
        self.canvas.setMinimumSize(60, 60)
        self.canvas.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.canvas.scene().sigMouseClicked.connect(self._handle_click)
        for label in (self.title, self.caption):
            label.setAlignment(Qt.AlignmentFlag.AlignHCenter)
        items = self.title, self.canvas, self.caption
        self.setLayout(create_column(*items, stretch=self.canvas, spacing=2, margins=(4, 0, 4, 4)))

    def show_image(
        self, image: Real | None, caption: str = "", levels: Levels | None = None, severity: theme.Severity = "plain"
    ) -> None:
        """Display the (H, W) `image`, or clear the view if it is None.

        `levels` is the range of the color scale, by default from 0 to the image's maximum. `severity` colors the
        `caption`.
        """
        previous, self.image = self.image, image
        self.caption.set_message(caption, severity)
        if image is None:
            self._item.clear()
            self._outline.hide()
            return
        displayed, factor = image, -(-max(image.shape) // MAX_DISPLAY_SIDE_PX)
        for axis in (0, 1):
            displayed = pg.downsample(displayed, factor, axis, nanPolicy="propagate") if factor > 1 else displayed
        self._item.setImage(displayed, levels=levels or (0, max(float(displayed.max()), 1e-30)))
        self._item.setRect(QRectF(0, 0, displayed.shape[1] * factor, displayed.shape[0] * factor))
        if previous is None or previous.shape != image.shape:
            self._reset_zoom()

    def show_mask(self, mask: Real | None, modulation: Modulation) -> None:
        """Display an SLM `mask` with the colormap and range of its `modulation`."""
        is_phase = modulation == "phase"
        self._set_colormap("CET-C1" if is_phase else "CET-L1")
        caption = "phase, 0 to 2π" if is_phase else "amplitude, 0 to 1"
        self.show_image(mask, "" if mask is None else caption, (0, TWO_PI if is_phase else 1))

    def show_core(self, core: tuple[float, float, float] | None) -> None:
        """Outline the fiber core, given as (row, column, radius) in pixels. None hides the outline."""
        self._outline.setVisible(core is not None)
        if core:
            self._outline.setRect(core[1] + 0.5 - core[2], core[0] + 0.5 - core[2], 2 * core[2], 2 * core[2])

    def _reset_zoom(self) -> None:
        if self.image is not None:
            self.view.setRange(QRectF(0, 0, self.image.shape[1], self.image.shape[0]), padding=0.01)

    def _set_colormap(self, name: str) -> None:
        if name != self._colormap:
            self._colormap = name
            self._item.setLookupTable(_get_lookup_table(name))

    def _handle_click(self, event: Any) -> None:
        if event.button() == Qt.MouseButton.RightButton:
            self._reset_zoom()
        point = self.view.mapSceneToView(event.scenePos())
        row, column = int(np.floor(point.y())), int(np.floor(point.x()))
        is_inside = self.image is not None and 0 <= row < self.image.shape[0] and 0 <= column < self.image.shape[1]
        if is_inside and event.button() == Qt.MouseButton.LeftButton and not event.double():
            self.clicked.emit(row, column)


@functools.cache
def _get_lookup_table(colormap: str) -> Any:
    return pg.colormap.get(colormap).getLookupTable(nPts=256)


def get_camera_title(is_emulated: bool) -> str:
    """Return the title of a view that shows camera frames."""
    return "Emulated camera" if is_emulated else "Camera"
