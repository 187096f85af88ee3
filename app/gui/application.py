"""Startup and shutdown of the GUI process."""

import gc
import signal
import sys
from collections.abc import Iterable

from PyQt6.QtCore import QTimer
from PyQt6.QtWidgets import QApplication

from app.gui import theme
from app.gui.main_window import MainWindow
from app.lab import Lab

THREAD_SWITCH_INTERVAL_S = 0.001


def create_application() -> QApplication:
    """Create the QApplication with the dark theme."""
    application = QApplication(sys.argv[:1])
    application.setApplicationName("FiberPilot")
    application.setStyle("Fusion")
    application.setPalette(theme.create_palette())
    # Drawing a plot acquires the GIL many times. During a busy step, each acquisition waits for this interval.
    sys.setswitchinterval(THREAD_SWITCH_INTERVAL_S)
    return application


def show_window(lab: Lab, exit_signals: Iterable[int] = ()) -> None:
    """Show the main window for `lab` and run the event loop. `exit_signals` end it without confirmation."""
    application, window = create_application(), MainWindow(lab)
    # By default PyQt aborts the process on an unhandled exception, which would leave the shutter open.
    sys.excepthook = lambda _, error, __: window.session.report_error(error)
    window.show()
    gc.freeze()
    gc.enable()
    for signal_number in exit_signals:
        signal.signal(signal_number, lambda *_: application.exit())
    timer = QTimer(window)  # Python handles signals only while it executes Python code.
    timer.timeout.connect(window.session.preload_torch)
    timer.start(250)
    try:
        application.exec()
    finally:
        sys.excepthook = sys.__excepthook__
        window.release_resources()
