"""The `screen` driver: a full-screen Qt window on the monitor that is the SLM."""

import sys
from contextlib import closing

from drivers.slm.monitors import DisplayInfo
from drivers.slm.settings import ScreenSettings
from drivers.slm.window_process.client import WindowProcess, WindowSLM
from drivers.types import Shape

_WINDOW_SCRIPT = "qt_window.py"


def open_screen(settings: ScreenSettings, shape: Shape) -> WindowSLM:
    """Open the window for a panel of `shape` (rows, columns), or raise BenchError."""
    return WindowSLM(sys.executable, _WINDOW_SCRIPT, settings, shape, self_check=settings.self_check)


def list_monitors(timeout_s: float = 30.0) -> list[DisplayInfo]:
    """List the monitors with the `screen` driver's names and indices. Raise BenchError if there is no display."""
    with closing(WindowProcess(sys.executable, _WINDOW_SCRIPT)) as process:
        return process.list_monitors(timeout_s)
