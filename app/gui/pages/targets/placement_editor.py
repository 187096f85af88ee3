"""Editor of a target's position, scale and rotation in the core, with the Model's predicted image."""

import math
from functools import partial
from typing import Any

import pyqtgraph as pg
from PyQt6.QtCore import Qt, pyqtSignal
from PyQt6.QtWidgets import QWidget

from app.errors import LabError
from app.files.layout import Layout
from app.files.target_sources.placement import TargetRenderer
from app.files.target_sources.target import Target
from app.gui.session import Session
from app.gui.widgets.controls import CollapsibleSection, create_button, create_checkbox, create_single_shot_timer
from app.gui.widgets.image_view import ImageView
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.layouts import create_column, create_equal_width_row, create_form, create_row
from app.gui.widgets.text import TextLabel
from app.procedures.results import PreviewResult
from drivers.types import Real

CANVAS_SHAPE, CANVAS_CORE = (220, 220), (109.5, 109.5, 96.0)  # pixels; the core is (row, column, radius)


class _TransformViewBox(pg.ViewBox):  # type: ignore[misc]
    """A view that converts dragging and scrolling to incremental transforms of the target."""

    transformed = pyqtSignal(float, float, float, float)  # y and x shift in pixels, rotation in degrees, scale factor

    def mouseDragEvent(self, event: Any, axis: int | None = None) -> None:
        event.accept()
        position, last_position = self.mapToView(event.pos()), self.mapToView(event.lastPos())
        if event.button() == Qt.MouseButton.LeftButton and not event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.transformed.emit(position.y() - last_position.y(), position.x() - last_position.x(), 0, 1)
        else:
            center = self.viewRect().center()
            angles = [math.atan2(center.y() - point.y(), point.x() - center.x()) for point in (position, last_position)]
            self.transformed.emit(0, 0, math.degrees(angles[0] - angles[1]), 1)

    def wheelEvent(self, event: Any, axis: int | None = None) -> None:
        event.accept()
        self.transformed.emit(0, 0, 0, 1.05 ** (event.delta() / 120))


class PlacementEditor(QWidget):
    """Displays one target and emits the Layout that the user edits. The page applies it to the targets."""

    layout_edited = pyqtSignal(object)  # Layout for the selected targets
    apply_to_all_requested = pyqtSignal(object)  # Layout for all targets

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._render_executor = session.create_executor()
        self._preview_executor = session.create_executor()
        self._target: Target | None = None
        self._displayed_state: object = None
        self._last_preview: PreviewResult | None = None  # latest preview; provides the frame shape and the core
        view_box = _TransformViewBox(enableMenu=False)
        tooltip = "Drag to move, scroll to scale, Shift-drag to rotate. The circle is the core."
        self.placement_view = ImageView("In the core", tooltip, "CET-L1", view_box)
        self.placement_view.canvas.setCursor(Qt.CursorShape.SizeAllCursor)
        self.preview = ImageView("Predicted image", "The Model's prediction, not a measurement.")
        self.warning_label = TextLabel(severity="warning")
        self.warning_label.setMinimumHeight(2 * self.fontMetrics().height() + 2)
        self.layout_inputs = {
            "scale": NumberInput(0.05, 4, 0.05, "At 1, the target is inscribed in the core.", unit="×", decimals=2),
            "angle_deg": NumberInput(-360, 360, 5, "Anticlockwise.", unit="°"),
            "down": NumberInput(-1, 1, 0.05, "Downward offset, in core radii.", unit="radii", decimals=2),
            "across": NumberInput(-1, 1, 0.05, "Rightward offset, in core radii.", unit="radii", decimals=2),
        }
        self.invert = create_checkbox("Invert", "Invert the intensity, e.g. for black ink on white paper.")
        self.region = ChoiceInput({}, "The lit region for the target, numbered row by row. The others stay dark.")
        self.reset_button = create_button("Reset", "Centre the target at scale 1.", self._reset_layout)
        tooltip = "Apply this scale, angle, offset and region to all targets."
        self.apply_to_all_button = create_button("Apply to all", tooltip, self._apply_to_all)
        options = {"core": "Fit inside the core", "frame": "Pixel for pixel"}
        self.placement = ChoiceInput(options, "Pixel for pixel needs images with the camera's frame shape.")

        scale, angle, offset_y, offset_x = self.layout_inputs.values()
        images = create_equal_width_row(self.placement_view, self.preview)
        offset_form = create_form({"y offset": offset_y, "x offset": offset_x})
        inputs = create_row(create_form({"Scale": scale, "Rotate": angle}), offset_form)
        buttons = create_row(self.invert, self.region, None, self.reset_button, self.apply_to_all_button)
        advanced = CollapsibleSection(create_form({"Placement": self.placement}))
        self.setLayout(create_column(images, self.warning_label, inputs, buttons, advanced, stretch=images))
        self._preview_timer = create_single_shot_timer(self, 150, self._request_preview)
        view_box.transformed.connect(self._apply_transform)
        for key, number_input in self.layout_inputs.items():
            number_input.valueChanged.connect(partial(self._set_layout_field, key))
        self.invert.clicked.connect(partial(self._set_layout_field, "invert"))
        self.region.currentIndexChanged.connect(lambda: self._set_layout_field("region", self.region.get_value()))
        self.region.hide()
        self.placement.currentIndexChanged.connect(self._apply_placement)

    def show_target(self, target: Target | None) -> None:
        """Display `target`, and schedule its preview if the run is calibrated. None clears the editor."""
        session = self._session
        self.placement.set_value_silently(session.placement)
        state = target, session.placement, session.run_directory, session.calibration
        if state == self._displayed_state:
            return
        self._target, self._displayed_state, layout = target, state, target.layout if target else Layout()
        for widget in (*self.layout_inputs.values(), self.invert, self.reset_button, self.apply_to_all_button):
            widget.setEnabled(target is not None)
        for key, number_input in self.layout_inputs.items():
            number_input.set_value_silently(getattr(layout, key))
        self.invert.setChecked(layout.invert)
        self._show_regions()
        self._preview_executor.cancel_latest("preview")
        self.warning_label.set_message("")
        caption = "computing…" if session.calibration else "Calibrate to see the prediction."
        self.preview.show_image(None, caption if target else "")
        if target and session.calibration:
            self._preview_timer.start()
        self._render_target()

    def _show_regions(self) -> None:
        """Offer the regions of the latest preview. With one region, the input appears only to undo another value."""
        region = self._target.layout.region if self._target else 1
        count = len(self._last_preview.regions) if self._last_preview and self._session.calibration else 1
        options = {key: f"Region {key}" for key in (*range(1, count + 1), region) if key != "each"}
        self.region.set_options({**options, "each": "Each region"}, region)
        self.region.setVisible(self._target is not None and (count > 1 or region != 1))

    def _render_target(self) -> None:
        if not (target := self._target):
            self.placement_view.show_image(None)
            return
        preview, is_fitted_to_core = self._last_preview, self._session.placement == "core"
        shape = CANVAS_SHAPE if is_fitted_to_core else target.shape
        core = CANVAS_CORE if is_fitted_to_core else preview.core if preview and preview.target.shape == shape else None

        def show_rendered(image: Real) -> None:
            self.placement_view.show_image(image, "drag, scroll, or Shift-drag")
            self.placement_view.show_core(core)
            if target != self._target or is_fitted_to_core != (self._session.placement == "core"):
                self._render_target()

        # Submit only when idle. With submit_latest, a continuous drag would supersede every render.
        if not self._render_executor.pending_count:
            placed = TargetRenderer([target], shape, core if is_fitted_to_core else None)
            self._render_executor.submit(lambda: placed.render_batch([0])[0], show_rendered)

    def _request_preview(self) -> None:
        session = self._session
        if self._target and session.calibration:
            task = partial(session.lab.preview, session.run_directory, self._target, placement=session.placement)
            task_after_import = session.wrap_after_torch_import(task)
            self._preview_executor.submit_latest("preview", task_after_import, self._show_preview, self._handle_error)

    def _show_preview(self, preview: PreviewResult) -> None:
        self._last_preview, correlation = preview, preview.predicted_correlation[0]
        caption = f"predicted r = {correlation:.3f}; speckle grain {preview.grain_px:.1f} px"
        self.preview.show_image(preview.predicted, caption)
        self.preview.show_core(preview.core)
        self._show_regions()
        self.warning_label.set_message(" ".join(preview.warnings))
        self._render_target()

    def _handle_error(self, error: Exception) -> None:
        self.preview.show_image(None)
        self.warning_label.set_message(str(error)) if isinstance(error, LabError) else self._session.report_error(error)

    def _set_layout_field(self, key: str, value: float | str) -> None:
        if self._target:
            self.layout_edited.emit(self._target.layout.model_copy(update={key: value}))

    def _apply_transform(self, shift_y_px: float, shift_x_px: float, degrees: float, factor: float) -> None:
        """Compose the target's layout with an incremental transform, clamped to the inputs' ranges."""
        if self._target and self.placement_view.image is not None:
            layout = self._target.layout
            radius = CANVAS_CORE[2] if self._session.placement == "core" else min(self.placement_view.image.shape) / 2
            values = {
                "scale": layout.scale * factor,
                "angle_deg": (layout.angle_deg + degrees + 180) % 360 - 180,
                "down": layout.down + shift_y_px / radius,
                "across": layout.across + shift_x_px / radius,
            }
            for key, number_input in self.layout_inputs.items():
                values[key] = min(max(values[key], number_input.minimum()), number_input.maximum())
            self.layout_edited.emit(layout.model_copy(update=values))

    def _reset_layout(self) -> None:
        self.layout_edited.emit(Layout(region=self.region.get_value()))

    def _apply_to_all(self) -> None:
        if self._target:
            self.apply_to_all_requested.emit(self._target.layout)

    def _apply_placement(self) -> None:
        self._session.placement = self.placement.get_value()
        self.show_target(self._target)
