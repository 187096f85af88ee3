"""The live camera view, with a region of interest, a histogram and a power reading."""

import numpy as np
import pyqtgraph as pg
from PyQt6.QtCore import QRectF, Qt
from PyQt6.QtWidgets import QWidget

from app.gui import theme
from app.gui.widgets.controls import create_checkbox
from app.gui.widgets.image_view import ImageView, get_camera_title
from app.gui.widgets.layouts import create_column, create_row, wrap_in_frame
from app.gui.widgets.text import TextLabel, with_tooltip
from app.procedures.acquisition.snapshot import compute_histogram
from app.procedures.results import SnapshotResult
from app.reporting.text.bench import describe_power
from app.reporting.text.plurals import format_count


class LiveView:
    """Displays snapshots. The caller lays out `image_view`, `readout` and the two checkboxes."""

    def __init__(self) -> None:
        self.snapshot: SnapshotResult | None = None
        self._is_running = False
        self.image_view = ImageView("Camera", "The latest frame, without dark subtraction.")
        self.log_scale = create_checkbox("Log scale", "Display the intensity on a logarithmic scale.")
        self.use_region = create_checkbox("Region", "Compute the mean and histogram within an adjustable box.")
        self.region = pg.RectROI((0, 0), (1, 1), pen=theme.GREEN, rotatable=False, scaleSnap=True, translateSnap=True)
        self.region.hide()
        self.image_view.view.addItem(self.region, ignoreBounds=True)
        self.reading = TextLabel("", "reading", wrap=False)
        self.reading_caption, self.warning_label = TextLabel(severity="plain"), TextLabel(style_name="heading")
        self.reading.setMinimumWidth(300)
        self.histogram = with_tooltip(pg.PlotWidget(enableMenu=False), "Histogram of pixel counts, on a log scale.")
        self.histogram.setMouseEnabled(False, False)
        self.histogram.hideAxis("left")
        self.histogram.hideButtons()
        self.histogram.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.histogram.setFixedHeight(100)
        self.histogram.setMinimumWidth(100)
        self.histogram.getAxis("bottom").setStyle(maxTickLevel=0)
        self.bars = self.histogram.plot(stepMode="center", fillLevel=0, brush=theme.ACCENT, pen=theme.BLUE)

        labels = create_column(self.reading, self.reading_caption, self.warning_label, None, spacing=0)
        readout_row = create_row(labels, self.histogram)
        for index in range(2):
            readout_row.setStretch(index, 1)
        self.readout: QWidget = wrap_in_frame(readout_row, is_card=True)
        self.log_scale.toggled.connect(self._draw_frame)
        self.use_region.toggled.connect(self._reset_region)
        self.region.sigRegionChanged.connect(self._draw_frame)

    def show_snapshot(self, snapshot: SnapshotResult | None) -> None:
        """Display `snapshot`, or a placeholder if it is None."""
        previous, self.snapshot, self._is_running = self.snapshot, snapshot, True
        if snapshot is None:
            self.image_view.show_image(None, "Start the live view to see the camera.")
            self.show_stopped()
        if not (previous and snapshot and previous.frame.shape == snapshot.frame.shape):
            self._reset_region()
        self._draw_frame()

    def show_stopped(self) -> None:
        """Clear the readings, which could be mistaken for current values. The last frame stays visible."""
        self._is_running = False
        self.reading.set_message("")
        self.reading_caption.set_message("Start the live view to see the power and histogram.")
        self.warning_label.set_message("")
        self.bars.clear()
        self.histogram.hideAxis("bottom")

    def get_region_slices(self) -> tuple[slice, slice]:
        """Return the row and column slices of the region, or of the full frame if the region is off."""
        if not self.use_region.isChecked():
            return slice(None), slice(None)
        (left, top), (width, height) = (map(round, point) for point in (self.region.pos(), self.region.size()))
        return slice(max(top, 0), max(top, 0) + max(height, 1)), slice(max(left, 0), max(left, 0) + max(width, 1))

    def _reset_region(self) -> None:
        self.region.setVisible(bool(self.snapshot) and self.use_region.isChecked())
        if self.snapshot:
            height, width = self.snapshot.frame.shape
            self.region.maxBounds = QRectF(0, 0, width, height)
            self.region.setPos((width // 4, height // 4), update=False)
            self.region.setSize((width // 2, height // 2))
        self._draw_frame()

    def _draw_frame(self) -> None:
        if not (snapshot := self.snapshot):
            return
        self.image_view.title.set_message(get_camera_title(snapshot.emulated))
        exposure = f", {1000 * snapshot.exposure_s:.3g} ms" if snapshot.exposure_s else ""
        height, width = snapshot.frame.shape
        caption = f"{height} × {width} pixels{exposure}, peak {snapshot.peak:,.0f} of {snapshot.full_scale:,.0f} counts"
        # A dark frame must not be stretched to full brightness.
        max_level = max(snapshot.peak, 0.1 * snapshot.full_scale)
        if self.log_scale.isChecked():
            dark_level = max(float(np.quantile(snapshot.frame[::4, ::4], 0.02)), 0)
            log_frame = np.log1p((snapshot.frame - dark_level).clip(min=0))
            self.image_view.show_image(log_frame, caption, (0, float(np.log1p(max_level))))
        else:
            self.image_view.show_image(snapshot.frame, caption, (0, max_level))

        if self._is_running:
            self._update_readout(snapshot)

    def _update_readout(self, snapshot: SnapshotResult) -> None:
        pixels = snapshot.frame[self.get_region_slices()]
        counts, edges = compute_histogram(pixels, snapshot.full_scale)
        self.bars.setData(edges, np.log1p(counts))
        self.histogram.showAxis("bottom")
        mean = f"{pixels.mean():,.1f}" if pixels.size else "–"
        mean_caption = f"mean counts in the {'region' if self.use_region.isChecked() else 'frame'}"
        if snapshot.power_w is None:
            self.reading.set_message(mean)
            self.reading_caption.set_message(f"{'emulated ' if snapshot.emulated else ''}{mean_caption}")
        else:
            self.reading.set_message(describe_power(snapshot.power_w))
            self.reading_caption.set_message(f"on the power meter; {mean} {mean_caption}")
        if count := snapshot.saturated_pixels:
            self.warning_label.set_message(f"Saturated: {format_count(count, 'pixel')}", "error")
        else:
            self.warning_label.set_message("The shutter is closed" if snapshot.shutter_open is False else "", "warning")
