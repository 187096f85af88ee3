"""State shared by all pages: the Lab, the current run, the targets and the active step."""

import gc
import importlib
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from PyQt6.QtCore import QObject, pyqtSignal

from app import errors
from app.config.model_registry import MODELS
from app.files.runs.index import is_run_directory
from app.files.runs.manifest import BenchRecord, CalibrationResult
from app.files.runs.reader import RunReader
from app.files.runs.store import generate_run_path
from app.files.runs.validity import find_model_staleness
from app.files.target_sources.target import Target
from app.gui.theme import Severity
from app.gui.widgets.preferences import UserPreferences
from app.gui.worker import ErrorCallback, SerialExecutor, SuccessCallback
from app.lab import Lab
from app.procedures.events import Event, Monitor, RoundFinished
from app.procedures.results import VerificationResult
from app.reporting.text.results import STOPPED_MESSAGE, Result, describe_event, format_result, needs_emulation_notice
from app.services.bench_factory import get_modulation
from drivers.bench.lock import BenchInUseError
from drivers.slm.panel.geometry import Modulation
from drivers.types import BenchError

T = TypeVar("T")
LOG_LEVELS: dict[Severity, int] = {"warning": logging.WARNING, "error": logging.ERROR}


@dataclass(frozen=True)
class Notice:
    """A message for the notice bar."""

    text: str
    severity: Severity
    next_page: str | None = None  # name of the page that the user should visit next


def bind_task(function: Callable[..., T], /, *args: object, **kwargs: object) -> Callable[[Monitor], T]:
    """Return a task for `Session.start_step` that calls `function` with these arguments and the step's `monitor`."""
    return lambda monitor: function(*args, **kwargs, monitor=monitor)


class Session(QObject):
    """Shared state of the pages, and the runner of steps.

    A step is one call to the Lab on the bench thread. At most one is active; `active_step` is its name. All methods
    must be called on the GUI thread.
    """

    changed = pyqtSignal()  # Any state that a page or the navigation bar displays has changed.
    bench_connected = pyqtSignal()
    run_opened = pyqtSignal()
    retina_opened = pyqtSignal(object)  # Path of the run directory
    event_received = pyqtSignal(object)  # Event of the active step
    notice_changed = pyqtSignal(object)  # Notice, or None to clear the notice bar
    message_logged = pyqtSignal(str)

    def __init__(self, lab: Lab, preferences: UserPreferences) -> None:
        super().__init__()
        self.lab, self.preferences = lab, preferences
        self.run_directory, self.placement = generate_run_path("run").absolute(), lab.config.control.placement
        self.light_weight = lab.config.control.light_weight
        self.review: RunReader | None = None
        self.targets: list[Target] = []
        self.is_connected = self.is_pausable = self.is_paused = self.is_stop_requested = self.is_alarm_active = False
        self.has_unapplied_settings = False  # The Set up form differs from the Lab's settings.
        self.active_step: str | None = None
        self._corruption_error = ""  # latest error about a corrupt file of the current run
        self._monitor, self._executors = Monitor(), list[SerialExecutor]()
        # Many device libraries must be called from the thread that opened the device.
        self.bench_executor = self.create_executor()
        self._torch_import: Future[None] | None = None
        self.event_received.connect(self._handle_event)

    @property
    def is_idle(self) -> bool:
        """Whether no executor has a pending task."""
        return not any(executor.pending_count for executor in self._executors)

    @property
    def calibration(self) -> CalibrationResult | None:
        """The calibration result of the current run, or None if it has no fitted Model."""
        return self.review.calibration if self.review else None

    @property
    def can_track(self) -> bool:
        """Whether the current run's Model can track a moving fiber, which recovery and hold require."""
        calibration = self.calibration
        return bool(calibration and calibration.converged and MODELS[calibration.model].supports_tracking)

    @property
    def is_model_stale(self) -> bool:
        """Whether the current run records that the fiber has moved since its Model was fitted."""
        return bool(self.review and find_model_staleness(self.review.run))

    @property
    def bench_record(self) -> BenchRecord | None:
        """The record of the bench that the current run is linked to, if any."""
        return self.review.manifest.bench if self.review else None

    @property
    def is_emulated(self) -> bool:
        """Whether the current run is emulated. For a new run, whether the bench is."""
        return self.review.is_emulated if self.review else self.lab.emulated

    @property
    def has_bench(self) -> bool:
        """Whether a bench that is compatible with the current run is connected. The emulator always is."""
        if self.review and self.review.run.needs_link:
            return self.is_connected and not self.lab.emulated
        return (self.is_connected or self.lab.emulated) and self.is_emulated == self.lab.emulated

    @property
    def modulation(self) -> Modulation:
        """The SLM modulation of the current run, or of the config for a new run."""
        return self.bench_record.renderer.modulation if self.bench_record else get_modulation(self.lab.config)

    def create_executor(self) -> SerialExecutor:
        """Create a background thread that counts towards `is_idle` and is closed with the session."""
        self._executors.append(SerialExecutor(self.report_error))
        return self._executors[-1]

    def preload_torch(self) -> None:
        """Start importing torch on the bench thread, once, so that the first step does not wait for it."""
        self._torch_import = self._torch_import or self.bench_executor.submit(_import_procedures)

    def wrap_after_torch_import(self, task: Callable[[], T]) -> Callable[[], T]:
        """Return a callable that waits for the torch import and then calls `task`.

        Use it on executors other than the bench's, because two threads must not import torch concurrently.
        """
        self.preload_torch()
        torch_import = self._torch_import
        return lambda: (torch_import and torch_import.result()) or task()

    def open_run(self, directory: Path) -> None:
        """Make `directory` the current run. A missing or empty one becomes a run at its first calibration."""
        self.review = Lab.open(directory) if is_run_directory(directory) else None
        self.run_directory, self._corruption_error = directory.absolute(), ""
        if self.review:
            self.preferences.add_recent_run(directory)
        self.notice_changed.emit(None)
        self.run_opened.emit()
        self.changed.emit()

    def reopen_run(self, directory: Path) -> None:
        """Open an existing run, and verify its calibration if its bench is available.

        No device is opened only for this verification. A retina run is shown on the Retina page and does not replace
        the current run.
        """
        if Lab.open(directory).run.is_retina:
            self.preferences.add_recent_run(directory)
            self.retina_opened.emit(directory)
            return
        self.open_run(directory)
        # An imported run is linked to a bench only by a step that the user starts.
        is_linked = not (self.review and self.review.run.needs_link)
        is_calibrated = self.calibration and self.calibration.converged
        if is_calibrated and self.has_bench and is_linked and not self.has_unapplied_settings:
            self.verify_calibration()
        else:
            suffix = " Its calibration has not been verified against the fiber." if self.calibration else ""
            self.show_notice(f"{self.run_directory.name} is now the current run.{suffix}", "good", "Control")

    def verify_calibration(self) -> None:
        """Start a step that tests the current run's Model against the fiber."""

        def on_success(verdict: VerificationResult) -> None:
            self.report_result(verdict, "Control")
            if self._corruption_error:  # A page found a corrupt file meanwhile; keep that error visible.
                self.show_notice(" ".join([self._corruption_error, *format_result(verdict)]), "error")

        def on_error(error: Exception) -> None:
            if isinstance(error, errors.LabError):
                self.show_notice(f"The run's calibration could not be verified. {error}", "warning")
            else:
                self.report_error(error)

        task = bind_task(self.lab.verify, self.run_directory)
        self.start_step("verify", task, on_success, on_error, acquires_frames=True)

    def start_step(
        self,
        step: str,
        task: Callable[[Monitor], T],
        on_success: SuccessCallback[T],
        on_error: ErrorCallback | None = None,
        *,
        acquires_frames: bool = False,
        is_pausable: bool = False,
    ) -> None:
        """Run `task(monitor)` on the bench thread under the name `step`. Do nothing if a step is active.

        `on_success(result)` or `on_error(exception)`, by default `report_error`, is then called on the GUI thread. A
        step that `acquires_frames` is rejected while the Set up form has unapplied settings, and marks the bench as
        connected if it succeeds. `is_pausable` enables the Pause button.
        """

        def finish_step(callback: Callable[..., object], result: object) -> None:
            self.active_step, self.is_pausable, self.is_paused, self.is_alarm_active = None, False, False, False
            self._reload_run()
            self.changed.emit()
            if acquires_frames and not isinstance(result, Exception):
                self.mark_connected()
            callback(result)
            self.changed.emit()

        if self.active_step:
            return
        if self.has_unapplied_settings and acquires_frames:
            self.changed.emit()
            self.show_notice("The Set up settings are not applied. Correct or revert them.", "error", "Set up")
            return
        self.preload_torch()
        self.active_step, self.is_stop_requested, self.is_pausable = step, False, is_pausable
        self._monitor = monitor = Monitor(self.event_received.emit)
        self.log_message(f"Started: {step}")
        self.notice_changed.emit(None)
        self.changed.emit()
        callbacks = partial(finish_step, on_success), partial(finish_step, on_error or self.report_error)
        self.bench_executor.submit(lambda: task(monitor), *callbacks)

    def start_acquisition(
        self, step: str, task: Callable[..., T], on_success: SuccessCallback[T], on_error: ErrorCallback | None = None
    ) -> None:
        """Start a pausable step that acquires frames. `task` is a bound Lab method that takes the keyword `monitor`."""
        self.start_step(step, bind_task(task), on_success, on_error, acquires_frames=True, is_pausable=True)

    def start_export(self, file: Path, write_file: Callable[[], object]) -> None:
        """Run `write_file` as a step, and report that it wrote `file`."""
        self.start_step("export", lambda _: write_file(), lambda _: self.show_notice(f"Wrote {file}.", "good"))

    def call_reporting_errors(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the GUI thread, and show a LabError as a notice."""
        try:
            callback()
        except errors.LabError as error:
            self.report_error(error)

    def mark_connected(self) -> None:
        """Record that the bench has responded."""
        self.is_connected = True
        self.bench_connected.emit()
        self.changed.emit()

    def set_paused(self, is_paused: bool) -> None:
        """Pause or resume the active step, if it is pausable."""
        self.is_paused = is_paused and self.is_pausable
        if self.is_paused:
            self._monitor.pause()
        else:
            self._monitor.resume()
        self.changed.emit()

    def stop_step(self) -> None:
        """Request that the active step stop. This does not block."""
        self.is_stop_requested = True
        self._monitor.stop()
        self.set_paused(False)

    def report_result(self, result: Result, next_page: str | None = None) -> None:
        """Show `result` as a notice. Suggest `next_page` if it converged, or Hold if the Model needs recovery."""
        lines = format_result(result)
        has_warning = not result.converged or any(line.startswith("Warning") for line in lines)
        text = " ".join(["Emulated:", *lines] if needs_emulation_notice(result) else lines)
        recovery_page = "Hold" if self.is_model_stale and self.can_track else None
        suggested_page = recovery_page or (next_page if result.converged else None)
        self.show_notice(text, "warning" if has_warning else "good", suggested_page)

    def show_notice(self, text: str, severity: Severity, next_page: str | None = None) -> None:
        """Log `text` and show it in the notice bar, with a button for `next_page` if there is one."""
        self.log_message(text, severity)
        self.notice_changed.emit(Notice(text, severity, next_page))

    def report_error(self, error: BaseException, stopped_message: str = STOPPED_MESSAGE) -> None:
        """Show `error` as a notice with its remedy. An unexpected exception is logged with its traceback."""
        match error:
            case errors.Stopped():
                self.show_notice(stopped_message, "plain")
            case BenchInUseError():
                self.show_notice(str(error), "error")
            case BenchError():
                self.is_connected = False
                advice = "Fix the fault, then test the connection in Set up. No stored data is lost."
                self.show_notice(f"{error}\n{advice}", "error", "Set up")
            case errors.MovedError() if self.can_track:
                self.show_notice(str(error), "error", "Hold")
            case errors.LabError():
                if isinstance(error, errors.CorruptFileError):
                    self._corruption_error = str(error)
                self.show_notice(str(error), "error")
            case OSError():
                advice = "Check that the directory exists, is writable and has free space, then retry."
                self.show_notice(f"{error}\n{advice}", "error")
            case _ if errors.is_out_of_memory(error):
                self.show_notice(errors.OUT_OF_MEMORY_MESSAGE, "error")
            case _:
                self.preferences.logger.error("Unexpected", exc_info=error)
                advice = f"This is a bug in FiberPilot. Retry, and report it with {self.preferences.log_file}."
                self.show_notice(f"{type(error).__name__}: {error}\n{advice}", "error")
        self.changed.emit()

    def log_message(self, text: str, severity: Severity = "plain") -> None:
        """Append `text` to the log file and to the log view."""
        with suppress(OSError):
            self.preferences.logger.log(LOG_LEVELS.get(severity, logging.INFO), "%s", text)
        self.message_logged.emit(text)

    def close(self) -> None:
        """Stop the active step, wait for it and release the bench. Raises BenchError if the shutter stays open."""
        self._monitor.stop()
        try:
            self.bench_executor.close(self.lab.close)
        finally:
            for executor in self._executors:
                executor.close()
            gc.unfreeze()  # Otherwise torch's libraries report leaks at exit.
            if is_run_directory(self.run_directory):
                self.preferences.add_recent_run(self.run_directory)

    def _handle_event(self, event: Event) -> None:
        if line := describe_event(event):
            self.log_message(line)
        if isinstance(event, RoundFinished):
            self._reload_run()

    def _reload_run(self) -> None:
        try:
            self.review = Lab.open(self.run_directory)
            self.preferences.add_recent_run(self.run_directory)
        except errors.USER_FACING_ERRORS:
            self.review = None


def _import_procedures() -> None:
    """Import the procedures that depend on torch."""
    # A full garbage collection traverses all of torch's objects and would block the GUI for about 0.2 s.
    gc.disable()
    try:
        for name in ("calibration.cost_estimate", "projection.control", "stabilization.hold"):
            importlib.import_module(f"app.procedures.{name}")
        gc.freeze()
    finally:
        gc.enable()
