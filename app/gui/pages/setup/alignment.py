"""Manual alignment: the live view, and the settings that can change while it runs."""

from functools import partial
from typing import Any

from PyQt6.QtCore import Qt, pyqtSignal
from PyQt6.QtWidgets import QWidget

from app.errors import USER_FACING_ERRORS
from app.gui.pages.setup.active_area_editor import ActiveAreaEditor
from app.gui.pages.setup.bench_fields import get_nested_value, with_setting
from app.gui.pages.setup.illumination_controls import IlluminationControls
from app.gui.pages.setup.live_view import LiveView
from app.gui.session import Session
from app.gui.widgets import layouts
from app.gui.widgets.controls import create_button, create_single_shot_timer, set_enabled
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.text import create_heading
from app.procedures.acquisition.snapshot import EXPOSURE_RANGE_S, PATTERNS, PERIOD_RANGE, compute_camera_roi
from app.procedures.results import SnapshotResult

FRAME_INTERVAL_MS = 40
CHANGE_WARNING = "The current run was calibrated with the previous bench settings. Restore them, or start a new run."


class AlignmentPanel(QWidget):
    """The live view with controls for the test pattern, exposure, illumination and active area."""

    apply_settings_requested = pyqtSignal()  # The form's settings must be applied before the live view starts.

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._is_frame_pending = session, False
        self._snap_arguments: dict[str, Any] = {}  # arguments of the next `Lab.snap` call
        self.view = view = LiveView()
        self.area, self.illumination = ActiveAreaEditor(), IlluminationControls(session)
        tooltip = "Show live camera frames. Opens the shutter."
        self.live_button = create_button("Live view", tooltip, self._toggle_live_view)
        self.live_button.setCheckable(True)
        self.crop_button = create_button("Crop", "Set the camera's ROI to this region.", self._crop_to_region)
        remove_roi = partial(self._apply_settings, {"camera.roi": None})
        self.full_sensor_button = create_button("Full sensor", "Remove the camera's ROI.", remove_roi)
        self.pattern = ChoiceInput({name: name for name in PATTERNS} | {None: "keep last mask"}, "The SLM pattern.")
        self.pattern.set_value_silently("random")
        tooltip = "Period. For a lens, at its edge."
        self.period = NumberInput(*PERIOD_RANGE, 1, tooltip, unit="macropixels", decimals=1, value=8)
        min_ms, max_ms = (1000 * limit for limit in EXPOSURE_RANGE_S)
        self.exposure = NumberInput(min_ms, max_ms, 1, "For the live view only.", unit="ms", decimals=3, value=10)
        self.exposure.setStepType(NumberInput.StepType.AdaptiveDecimalStepType)
        tooltip = "Auto-expose for this pattern."
        self.auto_exposure_button = create_button("Auto", tooltip, lambda: self._update_snap_arguments("auto"))

        exposure_row = layouts.create_row(self.exposure, self.auto_exposure_button, stretch=self.exposure)
        exposure = layouts.wrap_in_frame(exposure_row)
        form = layouts.create_form({"Pattern": self.pattern, "Period": self.period, "Exposure": exposure})
        pattern_items = create_heading("Test pattern"), form
        illumination_items = create_heading("Illumination"), self.illumination
        area_items = create_heading("Active area"), self.area
        sidebar = layouts.create_column(*pattern_items, *illumination_items, *area_items, None)
        region_widgets = view.use_region, self.crop_button, self.full_sensor_button
        toolbar = layouts.create_row(self.live_button, view.log_scale, *region_widgets, None)
        column = layouts.create_column(toolbar, view.image_view, view.readout, stretch=view.image_view)
        sizes: dict[QWidget, int] = {layouts.wrap_in_frame(column): 570, layouts.create_scroll_area(sidebar): 300}
        splitter = layouts.create_splitter(Qt.Orientation.Horizontal, sizes)
        splitter.setStretchFactor(1, 0)
        self.setLayout(layouts.create_column(splitter))

        self._frame_timer = create_single_shot_timer(self, FRAME_INTERVAL_MS, self._request_frame)
        self.area.area_changed.connect(self._apply_settings)
        for signal in (session.changed, self.pattern.currentIndexChanged, view.use_region.toggled):
            signal.connect(self._refresh)
        self.pattern.currentIndexChanged.connect(lambda: self._update_snap_arguments("auto"))
        self.period.valueChanged.connect(lambda: self._update_snap_arguments(None))
        self.exposure.valueChanged.connect(lambda value: self._update_snap_arguments(value / 1000))
        view.show_snapshot(None)

    def stop_live_view(self) -> None:
        """Stop acquiring frames and close the shutter."""
        self.live_button.setChecked(False)
        self._frame_timer.stop()
        self.view.show_stopped()
        self.illumination.set_shutter(False)

    def _refresh(self) -> None:
        lab, is_idle = self._session.lab, not self._session.active_step
        has_devices = is_idle and lab.config.bench.driver == "devices"
        set_enabled([self.live_button, self.pattern], is_idle)
        set_enabled([self.exposure, self.auto_exposure_button], is_idle and lab.config.bench.driver != "function")
        self.period.setEnabled(is_idle and self.pattern.get_value() in ("checkerboard", "grating", "lens"))
        self.crop_button.setVisible(has_devices and self.view.use_region.isChecked() and bool(self.view.snapshot))
        self.full_sensor_button.setVisible(has_devices and bool(get_nested_value(lab.settings, "camera.roi")))
        self.area.show_config(lab.config)
        self.area.setEnabled(self.area.isEnabled() and is_idle)

    def _apply_settings(self, values: dict[str, Any]) -> None:
        """Apply `values`, by dotted key, without stopping the live view. Revert them if the bench rejects them."""
        session, lab = self._session, self._session.lab

        def task() -> None:
            was_open, previous = lab.shutter_open, lab.settings
            settings = previous
            for key, value in values.items():
                settings = with_setting(settings, key, value)
            lab.configure(settings)
            try:
                lab.snap()
            except USER_FACING_ERRORS:
                lab.configure(previous)
                raise
            if was_open and not lab.shutter_open:
                lab.set_shutter(True)

        def on_success(_: None) -> None:
            session.changed.emit()
            if session.bench_record:
                session.show_notice(CHANGE_WARNING, "warning")

        def on_error(error: Exception) -> None:
            self._handle_error(error)
            self.area.show_config(lab.config, force=True)

        session.bench_executor.submit_latest(",".join(values), task, on_success, on_error)
        if self.pattern.get_value() is None:  # Reconfiguring discards the last mask.
            self.pattern.setCurrentText("random")
        self._update_snap_arguments(self._snap_arguments.get("exposure_s") or self.exposure.value() / 1000)

    def _crop_to_region(self) -> None:
        if snapshot := self.view.snapshot:
            current_roi = get_nested_value(self._session.lab.settings, "camera.roi")
            region = compute_camera_roi(*self.view.get_region_slices(), snapshot.frame.shape, current_roi)
            self.view.use_region.setChecked(False)
            self._apply_settings({"camera.roi": region})

    def _update_snap_arguments(self, exposure_s: object) -> None:
        """Set the next frame's pattern and period, and `exposure_s` (seconds or "auto") unless it is None."""
        self._snap_arguments |= {"pattern": self.pattern.get_value(), "period": self.period.value()}
        self._snap_arguments |= {"exposure_s": exposure_s} if exposure_s else {}

    def _toggle_live_view(self) -> None:
        if not self.live_button.isChecked():
            self.stop_live_view()
        elif self._session.has_unapplied_settings:
            self.live_button.setChecked(False)
            self.apply_settings_requested.emit()
        else:
            self._session.notice_changed.emit(None)
            self.illumination.set_shutter(True)
            self._update_snap_arguments("auto")
            self._request_frame()

    def _request_frame(self) -> None:
        """Request a frame unless one is pending, so that frames never queue up."""
        if self._session.active_step:
            self._frame_timer.start()
        elif self.live_button.isChecked() and not self._is_frame_pending:
            arguments, self._snap_arguments, self._is_frame_pending = self._snap_arguments, {}, True
            task = partial(self._session.lab.snap, **arguments)
            self._session.bench_executor.submit(task, self._show_snapshot, self._handle_error)

    def _show_snapshot(self, snapshot: SnapshotResult) -> None:
        self._is_frame_pending, is_first = False, not (self._session.is_connected and self.view.snapshot)
        if self.live_button.isChecked():
            self.view.show_snapshot(snapshot)
            if snapshot.exposure_s and not self.exposure.hasFocus() and "exposure_s" not in self._snap_arguments:
                self.exposure.set_value_silently(1000 * snapshot.exposure_s)
            self._frame_timer.start()
        if is_first:
            self._session.mark_connected()

    def _handle_error(self, error: Exception) -> None:
        self._is_frame_pending = False
        self.stop_live_view()
        self._session.report_error(error)
