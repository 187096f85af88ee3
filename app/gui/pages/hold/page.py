"""The Hold page: stabilizes a projected image while the fiber moves, and recovers the calibration."""

from datetime import date, datetime
from functools import partial

from PyQt6.QtCore import Qt
from PyQt6.QtGui import QTextCursor
from PyQt6.QtWidgets import QApplication, QPlainTextEdit, QTabWidget

from app.config.model_registry import MODELS
from app.config.schema import HoldSettings
from app.files.runs.event_log import MAX_LOG_NOTES, Cycle, EventLog, Note, Place, create_hold_plot
from app.files.runs.manifest import FiberStatus, HoldResult
from app.files.runs.validity import get_latest_validation
from app.gui.page import REDRAW_INTERVAL_MS, Page
from app.gui.pages.hold.bend_slider import BendSlider
from app.gui.pages.hold.latent_view import LatentView
from app.gui.session import Notice, Session
from app.gui.theme import Severity
from app.gui.widgets import layouts
from app.gui.widgets.charts import Chart
from app.gui.widgets.controls import CollapsibleSection, create_button, create_checkbox, create_single_shot_timer
from app.gui.widgets.image_view import ImageView, get_camera_title
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.text import TextLabel, create_heading, shorten_target_name, with_tooltip
from app.procedures.events import Event, Exposed

HINT = "Keep one image on the camera while the fiber moves."
MAX_LISTED_TARGETS = 1000
STEP_STATUS_TEXTS = {"hold": "holding", "recover": "recovering", "verify": "verifying"}
FIBER_STATUSES: dict[FiberStatus, tuple[str, Severity]] = {
    "unchanged": ("Calibration valid", "good"),
    "known": ("Known deformation", "plain"),
    "moved": ("Fiber moved", "warning"),
}


class HoldPage(Page):
    """Runs `Lab.hold`, `verify` and `recover`, and displays the live correlation and the run's event log."""

    NAME = "Hold"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.log, self._executor = EventLog(), session.create_executor()
        self._displayed_config: HoldSettings | None = None
        self._loaded_log_key: object = None  # the run and steps for which the log was loaded
        self._latest_cycle: Cycle | None = None
        self.action = create_button("Hold the image", "Runs until you press Stop.", self._start_hold, is_primary=True)
        self.target = ChoiceInput({}, f"Lists the first {MAX_LISTED_TARGETS:,} targets.")
        tooltip = "Alarm threshold for the measured correlation. Auto is 0.04 below that of the first frame."
        self.alarm = NumberInput(0, 0.999, 0.01, tooltip, decimals=3)
        self.alarm.setPrefix("r = ")
        tooltip = "Correct the mask from the image frames, and acquire probes if the alarm persists. Off: monitor only."
        self.auto_recover = create_checkbox("Recover automatically", tooltip)
        self.rate = NumberInput(0.01, 10_000, 1, "Maximum frame rate.", unit="Hz", decimals=2)
        tooltip = "Frame budget of the Recover button. Auto uses the minimum that restores image quality."
        self.frames = NumberInput(0, 1e6, 50, tooltip, unit="frames", none_text="Auto")
        self.validity_label = TextLabel(severity="plain")
        tooltip = "Verify the calibration with four frames."
        self.verify_button = create_button("Check", tooltip, session.verify_calibration)
        tooltip = "Update the Model after the fiber has moved."
        self.recover_button = create_button("Recover", tooltip, self._start_recovery)
        self.bend_slider = BendSlider(session)
        self.events = with_tooltip(QPlainTextEdit(), "The alarms and recoveries stored in this run.")
        self.events.setReadOnly(True)
        self.events.setTabChangesFocus(True)
        self.events.setMaximumBlockCount(MAX_LOG_NOTES)
        self.events.setMinimumHeight(60)

        self.reading, self.state_label = TextLabel(style_name="reading", wrap=False), TextLabel(style_name="heading")
        for label in (self.reading, self.state_label):
            label.setAlignment(Qt.AlignmentFlag.AlignHCenter)
        self.chart, self.latent = Chart(), LatentView(session)
        self.target_view = ImageView("Target", "The target, resampled to the camera pixels.")
        self.mask_view = ImageView("Mask", "The mask sent to the SLM.")
        self.frame_view = ImageView("", "The latest camera frame.")
        readout = layouts.wrap_in_frame(layouts.create_column(None, self.reading, self.state_label, None), is_card=True)
        images = layouts.create_equal_width_row(self.target_view, self.mask_view, self.frame_view, readout)
        self.tabs = QTabWidget()
        self.tabs.addTab(layouts.create_splitter(Qt.Orientation.Vertical, {self.chart: 280, images: 250}), "Image")
        self.tabs.addTab(self.latent.widget, "Latent space")

        validity_widgets = self.validity_label, self.verify_button, self.recover_button
        sidebar = layouts.create_column(
            layouts.create_form({"Target": self.target, "Alarm": self.alarm}),
            self.auto_recover,
            CollapsibleSection(layouts.create_form({"Rate": self.rate, "Recovery frames": self.frames})),
            create_heading("Fiber"),
            layouts.create_row(*validity_widgets, stretch=self.validity_label),
            self.bend_slider,
            create_heading("Events"),
            self.events,
            stretch=self.events,
        )
        self.build_layout(HINT, sidebar, self.tabs, 330)
        self._redraw_timer = create_single_shot_timer(self, REDRAW_INTERVAL_MS // 2, self._draw_plots)
        self.tabs.currentChanged.connect(self._draw_plots)
        session.event_received.connect(self._handle_event)
        session.run_opened.connect(self._clear_images)

    def get_status(self) -> tuple[str, Severity]:
        session = self.session
        if session.is_alarm_active:
            return "ALARM", "error"
        if session.active_step in STEP_STATUS_TEXTS:
            return "paused" if session.is_paused else STEP_STATUS_TEXTS[session.active_step], "plain"
        if session.is_model_stale and session.can_track:
            return "fiber has moved", "warning"
        if not (result := self._last_hold_result):
            return "optional", "plain"
        return f"last measured r {result.last_correlation:.3f}", "good" if result.converged else "warning"

    def refresh(self) -> None:
        session, is_idle = self.session, not self.session.active_step
        if session.lab.config.hold != self._displayed_config:
            self._show_config(session.lab.config.hold)
        targets = session.targets[:MAX_LISTED_TARGETS]
        labels = {index: shorten_target_name(target.name) for index, target in enumerate(targets)}
        if is_idle and labels != self.target.options:
            self.target.set_options(labels, self.target.get_value())
        if session.calibration and not MODELS[session.calibration.model].supports_tracking:
            remedy = "refit the run with it" if session.modulation == "phase" else "calibrate a new phase-modulated run"
            warning = f"Only the field VAE tracks a moving fiber: {remedy}."
        else:
            warning = "Calibrate first." if not session.can_track else "" if labels else "Add a target."
        self.hint.set_message(warning or HINT, "warning" if warning else "plain")
        self.action.setEnabled(is_idle and not warning)
        self.verify_button.setEnabled(is_idle and bool(session.calibration and session.calibration.converged))
        self.recover_button.setEnabled(is_idle and session.can_track)
        for widget in (self.target, self.alarm, self.auto_recover, self.rate, self.frames):
            widget.setEnabled(is_idle)
        self.validity_label.set_message(*self._describe_validity())
        self.frame_view.title.set_message(get_camera_title(session.is_emulated))
        self.bend_slider.refresh(self.isVisible())
        steps = session.review.manifest.steps if session.review else []
        log_key = session.run_directory, [(step.number, bool(step.state)) for step in steps]
        if is_idle and self.isVisible() and log_key != self._loaded_log_key:
            self._loaded_log_key = log_key
            self._executor.submit_latest("log", session.review.log if session.review else EventLog, self._show_log)
        self._draw_plots()

    @property
    def _last_hold_result(self) -> HoldResult | None:
        review = self.session.review
        return review.hold_steps[-1].result if review and review.hold_steps else None

    def _describe_validity(self) -> tuple[str, Severity]:
        """Return the text and severity of the latest calibration validation."""
        session = self.session
        if session.active_step == "hold":
            return "Monitoring.", "plain"
        if not (session.review and (validation := get_latest_validation(session.review.run))):
            return "Not verified yet.", "plain"
        text, severity = FIBER_STATUSES[validation.status]
        return f"{text} ({_format_time(datetime.fromisoformat(validation.time).astimezone())}).", severity

    def _show_config(self, settings: HoldSettings) -> None:
        """Initialize the inputs from `settings`. An alarm that the config sets can be changed but not unset."""
        self._displayed_config = settings
        self.alarm.set_config_value(settings.alarm, "Auto")
        self.rate.set_value_silently(settings.rate_hz)
        self.auto_recover.setChecked(settings.recover)

    def _show_log(self, log: EventLog) -> None:
        self.log = log
        self.events.setPlainText("\n".join(map(_format_log_entry, log.notes)))
        self.events.moveCursor(QTextCursor.MoveOperation.End)
        self._draw_plots()

    def _clear_images(self) -> None:
        self._latest_cycle = None
        for view in (self.target_view, self.mask_view, self.frame_view):
            view.show_image(None)

    def _start_hold(self) -> None:
        session = self.session
        task = partial(
            session.lab.hold,
            session.run_directory,
            session.targets[self.target.get_value()],
            alarm=self.alarm.get_optional_value(),
            rate_hz=self.rate.value(),
            recover=self.auto_recover.isChecked(),
            placement=session.placement,
            light_weight=session.light_weight,
        )
        self._executor.cancel_latest("log")
        self.log, self._loaded_log_key = EventLog(notes=self.log.notes, places=self.log.places), None
        self._clear_images()
        session.start_acquisition("hold", task, session.report_result)

    def _start_recovery(self) -> None:
        task = partial(self.session.lab.recover, self.session.run_directory, self.frames.get_optional_int())
        self.session.start_acquisition("recover", task, partial(self.session.report_result, next_page="Control"))

    def _handle_event(self, event: Event) -> None:
        if self.session.active_step not in STEP_STATUS_TEXTS:
            return
        match event:
            case Exposed() if self.isVisible():
                if event.target is not None:
                    self.target_view.show_image(event.target, self.target.currentText()[:24])
                self.mask_view.show_mask(event.mask, "phase")
                self.frame_view.show_image(event.frame, "speckle" if event.target is None else "measured")
            case Cycle():
                self._latest_cycle = event
            case Note():
                self._latest_cycle = None if event.kind == "probes" else self._latest_cycle
                self.events.appendPlainText(_format_log_entry(event))
                self.events.moveCursor(QTextCursor.MoveOperation.End)
                self._update_alarm(event)
        if isinstance(event, Cycle | Note | Place):
            self.log.add_entry(event)
        if not self._redraw_timer.isActive():
            self._redraw_timer.start()

    def _update_alarm(self, entry: Note) -> None:
        """Raise or clear the alarm. It is visible on every page, beeps, and flags an inactive window."""
        if entry.kind in ("alarm", "clear"):
            self.session.is_alarm_active = entry.kind == "alarm"
            self.session.changed.emit()
        if self.session.is_alarm_active and entry.kind in ("alarm", "dark", "failed"):
            self.session.notice_changed.emit(Notice(entry.text, "error", self.NAME))
            QApplication.beep()
            QApplication.alert(self.window())
        elif entry.kind == "clear":
            self.session.notice_changed.emit(None)

    def _draw_plots(self) -> None:
        if not self.isVisible():
            return
        self.chart.show_plot(create_hold_plot(self.log))
        self.latent.redraw(self.log.places)
        if self.session.active_step == "hold" and self.session.is_paused:
            self.reading.set_message("–", "plain")
            self.state_label.set_message("paused", "plain")
        elif self.session.active_step == "hold":
            severity: Severity = "error" if self.session.is_alarm_active else "good"
            reading = f"{self._latest_cycle.measured_correlation:.3f}" if self._latest_cycle else "–"
            self.reading.set_message(reading, severity)
            self.state_label.set_message("ALARM" if self.session.is_alarm_active else "measured r", severity)
        else:
            result = self._last_hold_result
            self.reading.set_message(f"{result.measured_correlation:.3f}" if result else "–", "plain")
            uptime = f", uptime {result.uptime:.0%}" if result and result.uptime is not None else ""
            self.state_label.set_message(f"mean r of the last hold{uptime}" if result else "no hold yet", "plain")


def _format_log_entry(entry: Note) -> str:
    return f"{_format_time(datetime.fromtimestamp(entry.time))}  {entry.text}"


def _format_time(time: datetime) -> str:
    return time.strftime("%H:%M:%S" if time.date() == date.today() else "%d %b %H:%M")
