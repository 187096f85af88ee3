"""A fake wx. In its directory, it reads monitors and faults from `desktop.json` and paints to `screen.npy`."""

import json
import queue
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

BLACK, BG_STYLE_PAINT = "black", "paint"
EVT_PAINT, EVT_ERASE_BACKGROUND, EVT_CLOSE = "paint", "erase", "close"
MODULE_DIRECTORY = Path(__file__).parent
_calls = queue.SimpleQueue()


def read_desktop_config():
    return json.loads((MODULE_DIRECTORY / "desktop.json").read_text())


def CallAfter(function, *arguments):
    _calls.put((function, arguments))


def GetMousePosition():
    return 0, 0


class App:
    thread = None

    def __init__(self):
        assert App.thread is None, "a second wx.App"
        App.thread = threading.current_thread()

    def MainLoop(self):
        while True:
            function, arguments = _calls.get()
            function(*arguments)


class Display:
    def __init__(self, index):
        assert threading.current_thread() is App.thread, "wx was used from another thread"
        self._index = index
        self._name, self._geometry = read_desktop_config()["monitors"][index]

    @staticmethod
    def GetCount():
        return len(read_desktop_config()["monitors"])

    def GetName(self):
        return self._name

    def GetGeometry(self):
        return self._geometry

    def IsPrimary(self):
        return self._index == 0


class Window:
    def __init__(self):
        self.handlers, self.rect, self.image = {}, None, None

    def Bind(self, event, handler):
        self.handlers[event] = handler

    def GetScreenRect(self):
        return self.rect

    def SetBackgroundColour(self, colour):
        self.colour = colour

    def SetBackgroundStyle(self, style):
        self.style = style

    def Update(self):
        """Defer painting until the display's next refresh, although the caller requests it immediately."""
        threading.Timer(0.02, CallAfter, [self._paint]).start()

    def _paint(self):
        if EVT_ERASE_BACKGROUND not in self.handlers:
            (MODULE_DIRECTORY / "flashed").touch()
        skipped = []
        self.handlers.get(EVT_PAINT, lambda event: event.Skip())(SimpleNamespace(Skip=lambda: skipped.append(True)))
        if skipped and self.rect == read_desktop_config()["monitors"][1][1]:
            np.save(MODULE_DIRECTORY / "next.npy", self.image)
            (MODULE_DIRECTORY / "next.npy").replace(MODULE_DIRECTORY / "screen.npy")


class Frame(Window):
    def __init__(self, monitor):
        super().__init__()
        self.Window, self.pending, self._is_full_screen = Window(), [], True
        self.Window.rect = Display(
            0 if read_desktop_config()["fault"] in ("misplaced", "stuck") else monitor
        ).GetGeometry()

    def ShowFullScreen(self, full):
        self._is_full_screen = full
        if full:
            x = self.Window.rect[0]
            self.Window.rect = next(
                rect for _, rect in read_desktop_config()["monitors"] if rect[0] <= x < rect[0] + rect[2]
            )

    def SetSize(self, *rect):
        if not self._is_full_screen and read_desktop_config()["fault"] != "stuck":
            self.Window.rect = list(rect)

    def ProcessPendingEvents(self):
        while self.pending:
            self.Window.image = self.pending.pop(0)

    def Hide(self):
        (MODULE_DIRECTORY / "hidden").touch()
