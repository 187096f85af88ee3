"""The window of the `slmpy` driver: unmodified slmPy, with workarounds. It runs in a child process, under `server.py`.

This may run under the lab's own Python, 3.8 or later. wx must be called only from slmPy's wx thread.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import NDArray

_INSTALL_ADVICE = (
    f'Install it from its repository, not from PyPI: "{sys.executable}" -m pip install '
    "git+https://github.com/wavefrontshaping/slmPy (on Linux, take wxPython from the distribution or conda-forge). "
    "Or set `python` to an interpreter that has it, or use `driver: screen`."
)
_MONITOR_CHANGE_MESSAGE = "A monitor was unplugged, added or resized. Check the SLM's, and open the bench again."
_MOVE_DELAY_S = 0.2  # a window manager moves a window asynchronously
_MOVE_TIMEOUT_S = 1.0

# Set before wx is imported. Desktop scaling would stretch the window, and Wayland does not report window positions.
os.environ.update(GDK_SCALE="1", GDK_BACKEND="x11")
if sys.platform == "win32":
    with suppress(OSError):
        ctypes.windll.shcore.SetProcessDpiAwareness(2)  # per-monitor DPI awareness

try:
    import numpy as np
    import slmpy

    if not hasattr(slmpy, "SLMdisplay"):
        cause = f"The slmpy in {sys.executable} is not slmPy: the package of that name on PyPI is unrelated."
        raise RuntimeError(f"{cause} Uninstall that one. {_INSTALL_ADVICE}")
    import wx
except ImportError as error:
    raise RuntimeError(f"{sys.executable} cannot load slmPy ({error}). {_INSTALL_ADVICE}") from error


class _RgbArray(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    """An (H, W, 3) array that provides `tostring`, which slmPy calls and NumPy 2.3 removed."""

    def tostring(self) -> memoryview:
        return self.data


class Window:
    """Displays images on one monitor through slmPy."""

    def __init__(self) -> None:
        self._frame: Any = None
        self._monitor_error = ""
        self._paint_event: threading.Event | None = None

    def list_monitors(self) -> list[tuple[str, int, int, int, int, bool]]:
        """Return (name, width, height, left, top, is_primary) for each monitor. This process cannot then `open`."""
        try:
            self._app = wx.App()
        except SystemExit as error:
            raise RuntimeError(f"wx cannot open the desktop: {error}") from error
        return _query_monitors()

    def open(self, monitor: dict[str, Any], buffers: dict[str, NDArray[Any]]) -> None:
        """Cover `monitor`, a DisplayInfo as a dict. `buffers` are the shared (H, W) images by dtype name."""
        self._index, self._buffers = monitor["index"], buffers
        self._identity = (monitor["name"], monitor["width_px"], monitor["height_px"])
        self._rgb = np.zeros((monitor["height_px"], monitor["width_px"], 3), np.uint8).view(_RgbArray)
        self._slm = slmpy.SLMdisplay(monitor=self._index, isImageLock=False, alwaysTop=True)
        self._frame = self._slm.vt.frame
        _call_in_wx(self._configure_window)
        self._move_to_monitor()
        self.show_image("uint8")

    def show_image(self, dtype_name: str) -> None:
        """Draw the buffer `dtype_name`, and return once it has been painted."""
        if not _call_in_wx(self._covers_monitor):
            self._move_to_monitor()
        painted = threading.Event()
        _call_in_wx(self._draw_buffer, self._buffers[dtype_name], painted)
        painted.wait()  # the parent process enforces the timeout

    def process_events(self) -> None:
        """Check that the monitors are unchanged. slmPy's thread handles the window events."""
        if self._frame is not None:
            _call_in_wx(self._check_monitors)

    def _configure_window(self) -> None:
        for window in (self._frame, self._frame.Window):
            # Erasing the background flashes white between masks.
            window.SetBackgroundColour(wx.BLACK)
            window.Bind(wx.EVT_ERASE_BACKGROUND, lambda event: None)
        self._frame.Window.SetBackgroundStyle(wx.BG_STYLE_PAINT)
        self._frame.Window.Bind(wx.EVT_PAINT, self._on_paint)
        self._frame.Bind(wx.EVT_CLOSE, lambda event: None)
        self._monitor_count = wx.Display.GetCount()

    def _check_monitors(self) -> None:
        """Hide the window if any monitor has changed, because the desktop could move it over the user's screen."""
        monitors = _query_monitors()
        has_same_count = len(monitors) == self._monitor_count > self._index
        is_unchanged = has_same_count and monitors[self._index][:3] == self._identity
        if not (is_unchanged or self._monitor_error):
            self._monitor_error = _MONITOR_CHANGE_MESSAGE
            self._frame.Hide()

    def _covers_monitor(self) -> bool:
        self._check_monitors()
        if self._monitor_error:
            raise RuntimeError(self._monitor_error)
        left, top, width, height = wx.Display(self._index).GetGeometry()
        x, y, w, h = self._frame.Window.GetScreenRect()
        return bool((x, y) == (left, top) and w >= width and h >= height)  # 1 px larger without a window manager

    def _wait_until_positioned(self) -> bool:
        deadline = time.monotonic() + _MOVE_TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(_MOVE_DELAY_S)
            if _call_in_wx(self._covers_monitor):
                return True
        return False

    def _move_to_monitor(self) -> None:
        """Move the window to its monitor. Some versions of wx always enter full screen on the primary monitor."""
        if self._wait_until_positioned():
            return
        left, top, width, height = _call_in_wx(lambda: tuple(wx.Display(self._index).GetGeometry()))
        _call_in_wx(self._frame.ShowFullScreen, False)
        time.sleep(_MOVE_DELAY_S)
        _call_in_wx(self._frame.SetSize, left + width // 4, top + height // 4, width // 2, height // 2)
        time.sleep(_MOVE_DELAY_S)
        _call_in_wx(self._frame.ShowFullScreen, True)
        if not self._wait_until_positioned():
            x, y, w, h = _call_in_wx(lambda: tuple(self._frame.Window.GetScreenRect()))
            raise RuntimeError(
                f"slmPy's window is {w}x{h} at ({x}, {y}), and will not move to monitor {self._index}, "
                f"{width}x{height} at ({left}, {top}). Use `driver: screen`."
            )

    def _draw_buffer(self, buffer: NDArray[Any], painted: threading.Event) -> None:
        for channel, shift in enumerate((16, 8, 0)):
            self._rgb[:, : buffer.shape[1], channel] = buffer if buffer.dtype == np.uint8 else buffer >> shift
        # updateArray only posts an event, whose handler only requests a repaint, so force both.
        self._slm.updateArray(self._rgb, sleep=0)
        self._frame.ProcessPendingEvents()
        self._paint_event = painted
        self._frame.Window.Update()

    def _on_paint(self, event: Any) -> None:
        event.Skip()  # propagates the event to slmPy's handler, which paints
        if self._paint_event is not None:
            wx.CallAfter(_confirm_paint, self._paint_event)
            self._paint_event = None


def _confirm_paint(painted: threading.Event) -> None:
    wx.GetMousePosition()  # a round trip to the display server, which replies after it has drawn
    painted.set()


def _query_monitors() -> list[tuple[str, int, int, int, int, bool]]:
    monitors = []
    for display in map(wx.Display, range(wx.Display.GetCount())):
        left, top, width, height = display.GetGeometry()
        monitors.append((display.GetName(), width, height, left, top, display.IsPrimary()))
    return monitors


def _call_in_wx(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in the wx thread, and return its result or raise its exception."""
    future: Future[Any] = Future()

    def call_function() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    wx.CallAfter(call_function)
    return future.result()
