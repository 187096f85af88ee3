"""Target, mask, prediction and camera frame, side by side."""

import numpy as np
from PyQt6.QtCore import Qt

from app.files.runs.reader import TargetCapture
from app.gui.widgets.image_view import ImageView
from app.gui.widgets.layouts import create_column, create_equal_width_row, create_row, wrap_in_frame
from app.gui.widgets.text import TextLabel
from app.procedures.results import FocusResult
from app.reporting.text.results import describe_enhancement
from drivers.slm.panel.geometry import Modulation
from drivers.types import Real


class ComparisonView:
    """Four image views for one target. `widget` contains them."""

    def __init__(self) -> None:
        self.modulation: Modulation = "phase"
        self.target = ImageView("Target", "The target, resampled to the camera pixels.")
        self.mask = ImageView("Mask", "The mask sent to the SLM.")
        self.predicted = ImageView("Prediction", "The Model's prediction in this round, not a measurement.")
        self.frame = ImageView("", "Click inside the core to focus the light there.")
        self.enhancement_label = TextLabel(style_name="heading", severity="good")
        self._focus_hint = TextLabel(severity="plain", wrap=False)
        images = create_equal_width_row(self.target, self.mask, self.predicted, self.frame)
        footer = create_row(self.enhancement_label, self._focus_hint, stretch=self.enhancement_label)
        self.widget = wrap_in_frame(create_column(images, footer, stretch=images))

    def set_focus_enabled(self, is_enabled: bool) -> None:
        """Show or hide the click-to-focus hint and cursor."""
        self._focus_hint.set_message("Click the camera frame to focus there." if is_enabled else "")
        self.frame.canvas.setCursor(Qt.CursorShape.CrossCursor if is_enabled else Qt.CursorShape.ArrowCursor)

    def show_live(
        self, target: Real | None, mask: Real | None, frame: Real | None, caption: str, name: str = ""
    ) -> None:
        """Display `target`, `mask` and `frame` without a prediction. `caption` labels the frame, `name` the target."""
        self.enhancement_label.set_message("")
        self.frame.show_core(None)
        self.target.show_image(target, _elide_name(name))
        self.mask.show_mask(mask, self.modulation)
        self.predicted.show_image(None)
        self.frame.show_image(frame, caption)

    def show_capture(self, capture: TargetCapture, name: str, predicted_r: float, measured_r: float | None) -> None:
        """Display a stored `capture` and its correlations. `measured_r` is None if it was only predicted."""
        self.show_live(capture.target, capture.mask, None, "", name)
        self.predicted.show_image(capture.predicted, f"predicted r = {predicted_r:.3f}")
        if measured_r is None:
            self.frame.show_image(None, "not measured")
        else:
            self.frame.show_image(capture.frame, f"measured r = {measured_r:.3f}", severity="good")

    def show_focus(self, result: FocusResult) -> None:
        """Display a focusing `result`, with the requested spot as the target."""
        spot = np.zeros_like(result.frame)
        half_width = max(spot.shape) // 200
        rows, columns = (slice(max(i - half_width, 0), i + half_width + 1) for i in (result.row, result.column))
        spot[rows, columns] = 1
        self.show_live(spot, result.mask, None, "", f"row {result.row}, column {result.column}")
        self.predicted.show_image(result.predicted, "predicted")
        self.frame.show_image(result.frame, "measured focus", severity="good")
        self.frame.show_core(result.core)
        self.enhancement_label.set_message(describe_enhancement(result).capitalize())


def _elide_name(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:10]}…{name[-13:]}"
