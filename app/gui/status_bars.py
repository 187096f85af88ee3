"""The bars around every page: bench and run at the top; notice, progress and log at the bottom."""

from datetime import datetime
from pathlib import Path

from PyQt6.QtCore import pyqtSignal
from PyQt6.QtWidgets import QFileDialog, QFrame, QPlainTextEdit, QProgressBar, QWidget

from app.errors import USER_FACING_ERRORS
from app.files.runs.store import generate_run_path
from app.gui import theme
from app.gui.session import Notice, Session
from app.gui.widgets.controls import create_button, set_enabled
from app.gui.widgets.layouts import create_column, create_row
from app.gui.widgets.text import TextLabel, with_tooltip
from app.lab import Lab
from app.procedures.events import Event, Progress
from app.reporting.text.results import describe_progress
from app.services.bench_factory import describe_bench

MAX_NOTICE_LENGTH = 600
REOPEN_TOOLTIP = "If the bench is connected, the shutter opens for four frames to verify the calibration."
BADGE_STYLE = "QLabel {{ background: {}; color: {}; border-radius: 3px; padding: 4px 8px; font-weight: bold; }}"


class TopBar(QWidget):
    """Shows the bench, the active alarms and the current run, with buttons to change the run."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.bench_label, self.alarm_label, self.run_label = (TextLabel(wrap=False) for _ in range(3))
        self.alarm_label.setStyleSheet(BADGE_STYLE.format(theme.RED, "black"))
        tooltip = "Start a new run in a new directory, e.g. for another fiber."
        self.new_run_button = create_button("New run", tooltip, lambda: session.open_run(generate_run_path("run")))
        tooltip = f"Open an existing run. {REOPEN_TOOLTIP}"
        self.open_run_button = create_button("Open…", tooltip, lambda: prompt_and_open_run(self, session))
        buttons = self.new_run_button, self.open_run_button
        self.setLayout(create_row(self.bench_label, self.alarm_label, None, self.run_label, *buttons))
        session.changed.connect(self._refresh)

    def _refresh(self) -> None:
        session, lab = self._session, self._session.lab
        bench = describe_bench(lab.config)[:70]
        self.bench_label.set_message(f"EMULATED: no light is measured ({bench})" if lab.emulated else f"Bench: {bench}")
        badge_colors = (theme.AMBER, "black") if lab.emulated else (theme.PANEL, theme.TEXT)
        self.bench_label.setStyleSheet(BADGE_STYLE.format(*badge_colors))
        alarms = {
            "IMAGE ALARM": session.is_alarm_active,
            "LASER ON": lab.laser_may_be_on,
            "SHUTTER OPEN": lab.shutter_open and not (lab.emulated or session.active_step),
        }
        self.alarm_label.show_message(", ".join(alarm for alarm, is_active in alarms.items() if is_active))
        suffix = " (new)" if not session.review else " (emulated)" if session.is_emulated and not lab.emulated else ""
        self.run_label.set_message(f"Run: {session.run_directory.name[:40]}{suffix}")
        with_tooltip(self.run_label, str(session.run_directory))
        set_enabled([self.new_run_button, self.open_run_button], not session.active_step)


def prompt_and_open_run(parent: QWidget, session: Session) -> Path | None:
    """Prompt for a run directory, add it to the recent runs, and open it unless a step is active.

    Return the directory, or None if the dialog was canceled or the run cannot be read.
    """
    initial_directory = next((path for path in session.run_directory.parents if path.exists()), "")
    if not (directory := QFileDialog.getExistingDirectory(parent, "Open a run directory", str(initial_directory))):
        return None
    try:
        session.preferences.add_recent_run(Lab.open(directory).directory)
        if not session.active_step:
            session.reopen_run(Path(directory))
    except USER_FACING_ERRORS as error:
        session.report_error(error)
        return None
    return Path(directory)


class NoticeBar(QFrame):
    """Shows the latest notice, typically the result or the error of the last step."""

    page_requested = pyqtSignal(str)

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.setObjectName("notice")
        self.notice: Notice | None = None
        self.current_page = ""
        self.label = TextLabel()
        self.next_button = create_button("", "Open the suggested page.", self._request_next_page)
        dismiss = create_button("✕", "Dismiss this notice. It stays in the log.", lambda: self.show_notice(None))
        self.setLayout(create_row(self.label, self.next_button, dismiss, stretch=self.label, margins=(12, 5, 6, 5)))
        session.notice_changed.connect(self.show_notice)
        self.hide()

    def show_notice(self, notice: Notice | None) -> None:
        """Display `notice`, truncated to MAX_NOTICE_LENGTH characters. None hides the bar."""
        self.notice = notice
        self.setVisible(notice is not None)
        if notice:
            suffix = "… See the log for the full text." if len(notice.text) > MAX_NOTICE_LENGTH else ""
            is_error = notice.severity == "error"
            self.label.set_message(notice.text[:MAX_NOTICE_LENGTH] + suffix, "error" if is_error else None)
            if not is_error:
                self.label.setStyleSheet("")
            self.next_button.setText(f"Go to {notice.next_page}" if is_error else f"Next: {notice.next_page}")
            self.next_button.setVisible(notice.next_page not in (None, self.current_page))
            border_color = theme.SEVERITY_COLORS[notice.severity]
            self.setStyleSheet(f"QFrame#notice {{ background: {theme.PANEL}; border-left: 4px solid {border_color}; }}")

    def _request_next_page(self) -> None:
        self.page_requested.emit(self.notice and self.notice.next_page)


class StepBar(QWidget):
    """The active step's progress bar, the Pause and Stop buttons, and the log view."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._stage = session, ""
        self.progress_bar, self.log_view = QProgressBar(), QPlainTextEdit()
        tooltip = "Pause before the next frame. The shutter stays open."
        self.pause_button = create_button("Pause", tooltip, lambda: session.set_paused(not session.is_paused))
        tooltip = "Stop the step and close the shutter. Acquired frames are kept."
        self.stop_button = create_button("Stop", tooltip, session.stop_step)
        tooltip = f"Show this session's messages. Log file: {session.preferences.log_file}"
        self.log_button = create_button("Log", tooltip, lambda: None)
        self.log_button.setCheckable(True)
        self.log_button.toggled.connect(self.log_view.setVisible)
        self.pause_button.setMinimumWidth(80)
        self.log_view.setReadOnly(True)
        self.log_view.setTabChangesFocus(True)
        self.log_view.setMaximumBlockCount(2000)
        self.log_view.setFixedHeight(96)
        self.log_view.hide()
        buttons = self.pause_button, self.stop_button, self.log_button
        self.setLayout(create_column(self.log_view, create_row(self.progress_bar, *buttons, stretch=self.progress_bar)))
        session.changed.connect(self._refresh)
        session.event_received.connect(self._handle_event)
        session.message_logged.connect(lambda text: self.log_view.appendPlainText(f"{datetime.now():%H:%M:%S}  {text}"))

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, Progress) and not self._session.is_stop_requested:
            self._stage = describe_progress(event)
            self.progress_bar.setValue(round(100 * event.done))
            self._refresh()

    def _refresh(self) -> None:
        step = self._session.active_step
        is_paused, is_stopping = self._session.is_paused, self._session.is_stop_requested
        if not step:
            self._stage = ""
            self.progress_bar.setValue(0)
        status = "Stopping" if is_stopping else "Paused" if is_paused else self._stage or "Starting"
        self.progress_bar.setFormat(status if step else "Ready")
        self.pause_button.setText("Continue" if is_paused else "Pause")
        self.pause_button.setEnabled(self._session.is_pausable and not is_stopping)
        self.stop_button.setEnabled(bool(step))
