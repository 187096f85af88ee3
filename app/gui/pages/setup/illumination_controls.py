"""Shutter and laser controls."""

from collections.abc import Callable
from functools import partial

from PyQt6.QtWidgets import QWidget

from app.gui.session import Session
from app.gui.widgets import controls
from app.gui.widgets.controls import create_button, create_single_shot_timer, set_enabled
from app.gui.widgets.inputs import NumberInput
from app.gui.widgets.layouts import create_column, create_row
from app.gui.widgets.text import TextLabel
from app.procedures.results import LaserResult
from app.reporting.text.bench import format_laser_status


class IlluminationControls(QWidget):
    """Opens and closes the shutter, switches the laser, and displays the laser's status."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._executor = session, session.create_executor()  # Laser commands must not wait for a frame.
        self._laser_status: LaserResult | None = None  # latest reported status
        self._is_turning_on = False
        self.shutter_button = create_button("", "The shutter closes when you leave this page.", self._toggle_shutter)
        tooltip = "Laser power, up to the config's limit."
        self.power = NumberInput(0, 1, 0.5, tooltip, unit="mW", decimals=2, none_text="Unchanged")
        tooltip = "Start emission at this power. No other action does."
        self.laser_on_button = create_button("Laser on", tooltip, self._turn_on)
        self.laser_off_button = create_button("Laser off", "Stop emission, even during a step.", self._turn_off)
        self.status_label = TextLabel(severity="plain")
        laser_row = create_row(self.power, self.laser_on_button, self.laser_off_button, stretch=self.power)
        self.setLayout(create_column(self.shutter_button, laser_row, self.status_label))
        self._poll_timer = create_single_shot_timer(self, 1000, self._poll_laser)
        session.changed.connect(self._refresh)
        session.bench_connected.connect(self._poll_laser)

    def set_shutter(self, is_open: bool) -> None:
        """Queue opening or closing the shutter on the bench thread, if the bench has a shutter."""
        session = self._session

        def move_shutter() -> bool:
            if should_move := is_open or session.lab.shutter_open:  # Closing must not open a disconnected bench.
                session.lab.set_shutter(is_open)
            return should_move

        def log_shutter(was_moved: bool) -> None:
            if was_moved:
                session.log_message(f"The shutter is {'open' if is_open else 'closed'}.")
                session.changed.emit()

        if self._has_shutter:
            session.bench_executor.submit(move_shutter, log_shutter)

    def confirm_close(self) -> bool:
        """Return whether the window may close. If the laser may be on, offer to turn it off first."""
        if not (self._is_turning_on or self._session.lab.laser_may_be_on):
            return True
        question = "The laser is on." if self._laser_status and self._laser_status.on else "The laser may be on."
        if (answer := controls.ask_question(self, question, "Turn it off", "Leave it on")) == "Turn it off":
            self._submit_command(self._session.lab.laser_off, lambda: (window := self.window()) and window.close())
        return answer == "Leave it on"

    @property
    def _has_shutter(self) -> bool:
        bench = self._session.lab.config.bench
        return bench.driver == "emulator" or (bench.driver == "devices" and bench.shutter is not None)

    @property
    def _max_power_mw(self) -> float | None:
        bench = self._session.lab.config.bench
        return bench.laser.max_power_mw if bench.driver == "devices" and bench.laser else None

    def _toggle_shutter(self) -> None:
        self.set_shutter(not self._session.lab.shutter_open)

    def _poll_laser(self) -> None:
        if self._max_power_mw or self._session.lab.laser_may_be_on:
            self._submit_command(self._session.lab.laser_status)

    def _turn_on(self) -> None:
        power_mw = self.power.get_optional_value()
        level = "its current setpoint" if power_mw is None else f"{power_mw:g} mW"
        if controls.ask_question(self, f"Start laser emission at {level}? Is the beam path safe?", "Start emission"):
            self._is_turning_on = True
            self._submit_command(partial(self._session.lab.laser_on, power_mw))

    def _turn_off(self) -> None:
        self._submit_command(self._session.lab.laser_off)

    def _submit_command(self, task: Callable[[], LaserResult], on_done: Callable[[], object] = lambda: None) -> None:
        """Run `task` on the laser thread, display its status and call `on_done`. Poll until emission starts."""
        session = self._session

        def show_status(result: LaserResult) -> None:
            if not self._laser_status or self._laser_status.on != result.on:
                session.log_message(" ".join(format_laser_status(result)))
            self._laser_status, self._is_turning_on = result, self._is_turning_on and bool(self._executor.pending_count)
            session.changed.emit()
            if result.on and not result.emitting:
                self._poll_timer.start()
            on_done()

        def on_error(error: Exception) -> None:
            if self._is_turning_on and session.lab.laser_may_be_on:
                self._poll_timer.start()
            self._laser_status, self._is_turning_on = None, False
            session.report_error(error)

        self._executor.submit(task, show_status, on_error)

    def _refresh(self) -> None:
        session, max_power_mw, lab = self._session, self._max_power_mw, self._session.lab
        verb = "Close" if lab.shutter_open else "Open"
        self.shutter_button.setText(f"{verb} the shutter" if self._has_shutter else "No shutter")
        self.shutter_button.setEnabled(self._has_shutter and not session.active_step)
        self.laser_off_button.setEnabled(bool(max_power_mw) or lab.laser_may_be_on)
        can_start = bool(max_power_mw) and not session.active_step and not session.has_unapplied_settings
        set_enabled([self.power, self.laser_on_button], can_start)
        self.power.setMaximum(max_power_mw or 1)
        if lab.laser_may_be_on:
            status = self._laser_status if self._laser_status and self._laser_status.on else None
            message = " ".join(format_laser_status(status)) if status else "The laser may be on."
            self.status_label.set_message(message, "error")
        elif not max_power_mw:
            self.status_label.set_message("No laser is configured.", "plain")
        elif self._laser_status and not session.has_unapplied_settings:
            self.status_label.set_message(" ".join(format_laser_status(self._laser_status)), "plain")
        else:
            self.status_label.set_message("Test the connection to read the laser status.", "plain")
