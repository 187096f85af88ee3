"""The Qt window of the `screen` driver. It runs in a child process, under `server.py`."""

import os
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PyQt6 import sip
from PyQt6.QtCore import QEvent, QMessageLogContext, QPoint, QRect, QRectF, Qt, QtMsgType, qInstallMessageHandler
from PyQt6.QtGui import QBackingStore, QExposeEvent, QGuiApplication, QImage, QPainter, QRegion, QScreen, QWindow

_DISPLAY_PLATFORMS = ("windows", "xcb", "wayland", "cocoa")
_IMAGE_FORMATS = {"uint8": QImage.Format.Format_Grayscale8, "uint32": QImage.Format.Format_RGB32}
_APPEAR_TIMEOUT_S = 2.0  # desktops animate a new window, so it is not visible at once


class Window:
    """Displays images on one monitor, with one image pixel per monitor pixel."""

    def __init__(self) -> None:
        self._app = _start_qt()
        self._platform = self._app.platformName()
        if not self._platform.startswith(_DISPLAY_PLATFORMS):
            cause = f"Qt is using its '{self._platform}' platform, which shows nothing on a monitor."
            raise RuntimeError(f"{cause} Unset QT_QPA_PLATFORM, and run from the desktop that the SLM is part of.")
        self._surface: _Surface | None = None
        self._monitor_error = ""

    def list_monitors(self) -> list[tuple[str, int, int, int, int, bool]]:
        """Return (name, width, height, left, top, is_primary) for each monitor, in physical pixels."""
        self._screens = self._app.screens()
        primary = self._app.primaryScreen()
        return [(item.name(), *_get_native_size(item), *_get_origin(item), item is primary) for item in self._screens]

    def open(self, monitor: dict[str, Any], buffers: dict[str, NDArray[Any]], self_check: bool) -> None:
        """Cover `monitor`, a DisplayInfo as a dict. `buffers` are the shared (H, W) images by dtype name."""
        self._screen = self._screens[monitor["index"]]
        self._name, self._size = monitor["name"], (monitor["width_px"], monitor["height_px"])
        self._buffers = buffers
        self._surface = _Surface(self._screen, self._platform, _wrap_buffer(buffers["uint8"]))
        # Wayland gives no screenshots, and those of macOS need a permission and are colour managed.
        if self_check and self._platform in ("windows", "xcb"):
            self._check_pixels()
        self.show_image("uint8")

    def show_image(self, dtype_name: str) -> None:
        """Draw the buffer `dtype_name`, and return once the display server has processed it."""
        assert self._surface is not None
        self._surface.image = _wrap_buffer(self._buffers[dtype_name])
        self.process_events()
        deadline = time.monotonic() + _APPEAR_TIMEOUT_S
        while not (self._monitor_error or self._surface.covers_screen(self._screen)):
            if time.monotonic() > deadline:
                raise RuntimeError(f"The desktop does not let the SLM window cover monitor {self._name}.")
            time.sleep(0.01)
            self.process_events()
        if not self._monitor_error:
            if self._platform in ("windows", "xcb"):  # on other platforms, raising the window takes the focus
                self._surface.raise_()
            self._surface.draw_image()
            self._app.sync()
            self._track_monitor()
        if self._monitor_error:
            raise RuntimeError(self._monitor_error)

    def process_events(self) -> None:
        """Handle pending window events, and check that the monitor is unchanged."""
        self._app.processEvents()
        self._track_monitor()

    def _track_monitor(self) -> None:
        """Keep the window on its monitor. If that is unplugged or resized, hide it, or it would cover the desktop."""
        if self._surface is None or self._monitor_error:
            return
        if self._screen not in self._app.screens() or self._screen.name() != self._name:
            self._monitor_error = f"The SLM's monitor {self._name} was unplugged. Connect it, and open the bench again."
        elif (size := _get_native_size(self._screen)) != self._size:
            change = f"changed from {self._size[0]}x{self._size[1]} to {size[0]}x{size[1]}"
            self._monitor_error = f"The SLM's monitor {self._name} {change}. Set it back, and open the bench again."
        elif not self._surface.covers_screen(self._screen):
            self._surface.cover_screen(self._screen)
        if self._monitor_error:
            self._surface.hide()

    def _check_pixels(self) -> None:
        """Display a random image, and raise RuntimeError unless a screenshot matches it exactly."""
        buffer = self._buffers["uint32"]
        buffer[:] = np.random.default_rng(0).integers(0xFF000000, 2**32, buffer.shape, np.uint32)
        deadline = time.monotonic() + _APPEAR_TIMEOUT_S
        while True:
            self.show_image("uint32")
            screenshot = self._screen.grabWindow(sip.voidptr(0)).toImage()
            if screenshot.isNull():  # XWayland provides no screenshots
                break
            image = screenshot.convertToFormat(_IMAGE_FORMATS["uint32"]).copy(0, 0, buffer.shape[1], buffer.shape[0])
            actual = np.frombuffer(image.constBits().asstring(buffer.nbytes), np.uint32).reshape(buffer.shape)
            mismatch_count = np.count_nonzero((actual ^ buffer) & 0xFFFFFF)
            if not mismatch_count:
                break
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"Monitor {self._name} shows {mismatch_count} of {buffer.size} test pixels wrongly. Set it to "
                    "24-bit colour without HDR, and close whatever covers it. `self_check: false` skips this test."
                )
            time.sleep(0.05)
        buffer[:] = 0


class _Surface(QWindow):
    """A frameless QWindow. Unlike a widget, it has no background to erase and ignores keys and clicks."""

    def __init__(self, screen: QScreen, platform: str, image: QImage) -> None:
        super().__init__(screen)
        self.image = image
        self._store = QBackingStore(self)
        self._is_managed = platform != "xcb"
        types = Qt.WindowType
        flags = types.FramelessWindowHint | types.WindowStaysOnTopHint | types.WindowDoesNotAcceptFocus
        flags |= types.Tool if platform == "windows" else types.Window  # a tool window has no taskbar button
        if not self._is_managed:
            flags |= types.BypassWindowManagerHint  # X window managers may move the window to another monitor
        self.setFlags(flags)
        self.setProperty("_q_showWithoutActivating", True)
        self.setTitle("FiberPilot SLM")
        self.setCursor(Qt.CursorShape.BlankCursor)
        self.cover_screen(screen)

    def covers_screen(self, screen: QScreen) -> bool:
        return self.isExposed() and self.geometry() == screen.geometry()

    def cover_screen(self, screen: QScreen) -> None:
        self.setGeometry(screen.geometry())
        if self._is_managed:
            self.setWindowStates(Qt.WindowState.WindowFullScreen)
        self.setVisible(True)

    def draw_image(self) -> None:
        if self._store.size() != self.size():
            self._store.resize(self.size())
        region = QRegion(QRect(QPoint(), self.size()))
        ratio = self.devicePixelRatio()
        target = QRectF(0, 0, self.image.width() / ratio, self.image.height() / ratio)
        self._store.beginPaint(region)
        painter = QPainter(self._store.paintDevice())
        painter.setCompositionMode(QPainter.CompositionMode.CompositionMode_Source)
        painter.fillRect(QRectF(target.right(), 0, self.width() - target.right(), self.height()), Qt.GlobalColor.black)
        painter.drawImage(target, self.image)
        painter.end()
        self._store.endPaint()
        self._store.flush(region)

    def exposeEvent(self, event: QExposeEvent | None) -> None:
        if self.isExposed():
            self.draw_image()

    def event(self, event: QEvent | None) -> bool:
        if event is not None and event.type() == QEvent.Type.Close:
            event.ignore()
            return True
        return super().event(event)


def _start_qt() -> QGuiApplication:
    """Start Qt with high-DPI scaling disabled, so that on Windows and X11 its coordinates are physical pixels."""
    for name in ("QT_SCALE_FACTOR", "QT_SCREEN_SCALE_FACTORS"):
        os.environ.pop(name, None)
    os.environ["QT_ENABLE_HIGHDPI_SCALING"] = "0"
    warnings: list[str] = []

    def handle_message(message_type: QtMsgType, context: QMessageLogContext, message: str | None) -> None:
        """Exit with the cause, which is Qt's first warning, before Qt aborts for lack of a display."""
        warnings.append(message or "")
        if message_type == QtMsgType.QtFatalMsg:
            print(f"Qt cannot open the desktop: {warnings[0]}", file=sys.stderr, flush=True)
            os._exit(1)

    qInstallMessageHandler(handle_message)
    app = QGuiApplication(["fiberpilot-slm"])
    qInstallMessageHandler(None)
    return app


def _get_native_size(screen: QScreen) -> tuple[int, int]:
    size = screen.size() * screen.devicePixelRatio()
    return size.width(), size.height()


def _get_origin(screen: QScreen) -> tuple[int, int]:
    corner = screen.geometry().topLeft() * screen.devicePixelRatio()
    return corner.x(), corner.y()


def _wrap_buffer(buffer: NDArray[Any]) -> QImage:
    """Return a QImage that shares the memory of the (H, W) `buffer`."""
    rows, columns = buffer.shape
    address: Any = sip.voidptr(buffer.ctypes.data)
    return QImage(address, columns, rows, buffer.strides[0], _IMAGE_FORMATS[buffer.dtype.name])
