"""The Set up page: edits, tests and saves the bench settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PyQt6.QtGui import QHideEvent

from app.errors import LabError
from app.gui.page import Page
from app.gui.pages.setup.alignment import AlignmentPanel
from app.gui.pages.setup.bench_fields import get_nested_value
from app.gui.pages.setup.bench_form import BenchForm
from app.gui.session import Session
from app.gui.theme import Severity
from app.gui.widgets import controls
from app.gui.widgets.controls import create_button
from app.gui.widgets.layouts import create_column, create_row
from app.gui.widgets.text import TextLabel
from app.lab import Lab
from app.procedures.results import ScanResult
from app.reporting.text.bench import format_device_scan


class SetUpPage(Page):
    """The bench form next to the alignment panel."""

    NAME = "Set up"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._settings = session.lab.settings  # the settings last passed to the form
        self._discarded_settings: object = None  # unsaved settings that the user has agreed to discard
        tooltip = "Apply the settings and test each device."
        self.action = create_button("Test connection", tooltip, self._test_connection, is_primary=True)
        self.form = BenchForm(self._settings)
        self.alignment = AlignmentPanel(session)
        self.save_status_label = TextLabel(severity="plain")
        tooltip = "List available devices. May broadcast on the network."
        self.scan_button = create_button("Scan", tooltip, self._scan_devices)
        self.save_button = create_button("Save", f"Write these settings to {session.lab.file}", self._save_settings)
        tooltip = "Reload the file, discarding unsaved settings."
        self.reload_button = create_button("Reload", tooltip, self._reload_settings)
        buttons = create_row(self.scan_button, self.save_button, self.reload_button)
        sidebar = create_column(buttons, self.save_status_label, self.form, None)
        self.build_layout("Configure the bench, then align it in the live view.", sidebar, self.alignment, 300)
        self.form.changed.connect(self._handle_form_change)
        self.alignment.apply_settings_requested.connect(self._apply_and_start_live_view)

    def get_status(self) -> tuple[str, Severity]:
        session = self.session
        if session.lab.config_error:
            return "config error", "error"
        if session.has_unapplied_settings:
            return "edited, not applied", "warning"
        status = "emulator" if session.lab.emulated else "connected"
        if not session.is_connected:
            return "not tested", "plain"
        return f"{status}, unsaved" if session.lab.unsaved else status, "good"

    def refresh(self) -> None:
        lab, is_idle = self.session.lab, not self.session.active_step
        if lab.settings != self._settings:
            self._settings = lab.settings
            self.form.show_settings(self._settings, keep_edits=True)
        is_loaded = not lab.config_error
        controls.set_enabled([self.action, self.form, self.save_button], is_idle and is_loaded)
        self.form.setVisible(is_loaded)
        self.alignment.setVisible(is_loaded)
        self.scan_button.setEnabled(is_idle and self.form.driver.get_value() == "devices")
        self.reload_button.setEnabled(is_idle and (lab.file.exists() or not is_loaded))
        if not is_loaded:
            self.save_status_label.set_message(
                f"Correct {lab.file} in a text editor, then press Reload. The file is unchanged. Until then, you can "
                "open and export runs, and steps that need no bench use the default settings.",
                "warning",
            )
        elif self._has_unsaved_settings:
            self.save_status_label.set_message(f"Not saved to {lab.file.name}.", "warning")
        else:
            status = f"Saved in {lab.file.name}." if lab.file.exists() else f"There is no {lab.file.name} yet."
            self.save_status_label.set_message(status, "plain")

    def confirm_close(self) -> bool:
        if self._has_unsaved_settings and self._discarded_settings != self.form.get_settings():
            question = f"The bench settings are not saved to {self.session.lab.file.name}."
            if (answer := controls.ask_question(self, question, "Save", "Discard")) == "Save":
                self._save_settings(lambda: (window := self.window()) and window.close())
            if answer != "Discard":
                return False
            self._discarded_settings = self.form.get_settings()
        return self.alignment.illumination.confirm_close()

    def hideEvent(self, event: QHideEvent | None) -> None:
        """On leaving the page, stop the live view, close the shutter and apply the form's settings."""
        if event and not event.spontaneous():
            self.alignment.stop_live_view()
            if self.session.has_unapplied_settings:
                self._apply_and_run("configure", lambda: None, lambda _: None)

    @property
    def _has_unsaved_settings(self) -> bool:
        return self.session.has_unapplied_settings or self.session.lab.unsaved

    def _handle_form_change(self) -> None:
        self.session.has_unapplied_settings = self.form.get_settings() != self._settings
        self.session.changed.emit()

    def _apply_and_run(self, step: str, task: Callable[[], Any], on_success: Callable[[Any], object]) -> None:
        """Start `step`, which applies the form's settings and then runs `task`. Invalid fields are highlighted."""
        session = self.session
        apply_edits = self.form.capture_edits()
        previous = self.session.lab.config
        is_applied = False

        def configure_and_run(_: object) -> Any:
            nonlocal is_applied
            # Read the settings here: a queued change of the active area may have modified them.
            session.lab.configure(apply_edits(session.lab.settings))
            is_applied = True
            return task()

        def finish_step(callback: Callable[[Any], object], result: Any) -> None:
            if is_applied:
                self.form.show_settings(session.lab.settings, keep_edits=False)
            elif isinstance(result, LabError):
                message = f"The bench settings are not applied. {self.form.highlight_errors(str(result))}"
                session.show_notice(message, "error", self.NAME)
                return
            if session.lab.config != previous:
                self._mark_disconnected()
            callback(result)

        on_error = partial(finish_step, session.report_error)
        session.start_step(step, configure_and_run, partial(finish_step, on_success), on_error)

    def _mark_disconnected(self) -> None:
        self.session.is_connected = False
        self.alignment.stop_live_view()
        self.alignment.view.show_snapshot(None)

    def _apply_and_start_live_view(self) -> None:
        live_button = self.alignment.live_button
        self._apply_and_run("configure", lambda: None, lambda _: live_button.click() if self.isVisible() else None)

    def _test_connection(self) -> None:
        def on_connected(result: Any) -> None:
            self.session.mark_connected()
            self.session.report_result(result, "Check")

        self.alignment.stop_live_view()
        self._apply_and_run("connect", self.session.lab.connect, on_connected)

    def _save_settings(self, on_finished: Callable[[], object] = lambda: None) -> None:
        def on_saved(file: Path) -> None:
            self.session.show_notice(f"Saved {file}.", "good")
            on_finished()

        self._apply_and_run("save", self.session.lab.save, on_saved)

    def _reload_settings(self) -> None:
        session = self.session

        def on_reloaded(_: None) -> None:
            self._mark_disconnected()
            self.form.show_settings(session.lab.settings, keep_edits=False)
            session.show_notice(f"Read {session.lab.file}.", "good")

        if not self._has_unsaved_settings or controls.ask_question(self, "Discard the unsaved settings?", "Reload"):
            self.alignment.stop_live_view()
            session.start_step("reload", lambda _: session.lab.reload(), on_reloaded)

    def _scan_devices(self) -> None:
        lab, producer = self.session.lab, get_nested_value(self.form.get_settings(), "camera.producer")

        def task(_: object) -> ScanResult:
            lab.close()  # An open camera may not be listed.
            return Lab.scan(producer and lab.file.parent / producer)

        def on_scanned(result: ScanResult) -> None:
            self.form.show_scan_result(result)
            self.session.log_message("\n".join(format_device_scan(result)))
            counts = ", ".join(f"{kind}: {len(devices)}" for kind, devices in result if kind != "problems")
            text = " ".join([f"Found {counts}. They are listed in the form's drop-downs.", *result.problems])
            self.session.show_notice(text, "warning" if result.problems else "good")

        self.alignment.stop_live_view()
        self.session.start_step("scan", task, on_scanned)
