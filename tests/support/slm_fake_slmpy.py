"""A fake slmPy on the fake wx, which reproduces the defects of the real package."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import wx


class SLMdisplay:
    def __init__(self, monitor=1, isImageLock=False, alwaysTop=False):
        ready = threading.Event()
        print("a warning without a newline", end="", flush=True)

        def run_event_loop():
            app = wx.App()
            if wx.read_desktop_config()["fault"] == "raises":
                raise ValueError("Invalid monitor")
            self.vt = SimpleNamespace(frame=wx.Frame(monitor))
            if wx.read_desktop_config()["fault"] != "hangs":
                ready.set()
            app.MainLoop()

        threading.Thread(target=run_event_loop, daemon=True).start()
        ready.wait()

    def updateArray(self, array, sleep=0.2):
        """Call `tostring`, which numpy has removed, and return before the image is painted."""
        rgb = np.dstack([array] * 3) if array.ndim == 2 else array
        image = np.frombuffer(rgb.tostring(), np.uint8).reshape(rgb.shape)
        time.sleep(sleep)
        frame = self.vt.frame
        frame.pending.append(image)
        wx.CallAfter(frame.ProcessPendingEvents)
        wx.CallAfter(frame.Window.Update)
