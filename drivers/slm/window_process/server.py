"""The child process of an SLM window: `python server.py SCRIPT` serves the `Window` class that SCRIPT defines.

This file and the scripts may run under the lab's own Python, 3.8 or later, so they import nothing from FiberPilot.

A request is one line of JSON on standard input: [id, method, arguments]. A reply is one line on standard output:
REPLY_PREFIX, then a JSON object with "id" and either "result" or "error". A `Window` has the methods `list_monitors`,
`open`, `show_image` and `process_events`, and raises RuntimeError with a message for the user.
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this directory's files could shadow modules that a toolkit imports

import ctypes
import importlib.util
import json
import mmap
import os
import queue
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

# Distinguishes replies from the toolkit's own output on the same pipe.
REPLY_PREFIX = "@fiberpilot-reply@"
_POLL_INTERVAL_S = 0.05
_SCREENSAVER_RESET_INTERVAL_S = 20


def create_image_buffers(memory: mmap.mmap, shape: tuple[int, int]) -> dict[str, Any]:
    """Return (H, W) views of the shared `memory`, by dtype name."""
    import numpy as np  # imported late, so that an interpreter without it can report the error

    return {dtype_name: np.ndarray(shape, dtype_name, memory) for dtype_name in ("uint8", "uint32")}


def _attach_memory(handle: Any, shape: tuple[int, int]) -> mmap.mmap:
    size = 4 * shape[0] * shape[1]
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=handle)
    return mmap.mmap(handle, size)


def _prevent_display_sleep() -> None:
    """Prevent display sleep, which would blank the SLM during an unattended experiment, until the process exits."""
    if sys.platform == "win32":
        continuous, display, system = 0x80000000, 2, 1
        ctypes.windll.kernel32.SetThreadExecutionState(ctypes.c_uint(continuous | display | system))
        return
    with suppress(OSError):
        xlib = ctypes.CDLL("libX11.so.6")
        xlib.XOpenDisplay.restype = ctypes.c_void_p
        connection = ctypes.c_void_p(xlib.XOpenDisplay(None))

        def reset_screensaver() -> None:
            while True:
                xlib.XResetScreenSaver(connection)
                xlib.XFlush(connection)
                time.sleep(_SCREENSAVER_RESET_INTERVAL_S)

        if connection:
            threading.Thread(target=reset_screensaver, daemon=True).start()


def _start_request_reader() -> queue.SimpleQueue[bytes]:
    """Return a queue of request lines. The process exits, even if its window hangs, when the parent disconnects."""
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # On Windows, loading a library can block while another thread reads standard input. Read a duplicate instead.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def read_requests() -> None:
        for line in pipe:
            requests.put(line)
        os._exit(0)  # skips the toolkits' clean-up, in which wx crashes

    threading.Thread(target=read_requests, daemon=True).start()
    return requests


def _describe_error(error: BaseException | None) -> str:
    return str(error) if type(error) is RuntimeError else f"The SLM window failed: {type(error).__name__}: {error}"


def _exit_on_thread_error(failure: threading.ExceptHookArgs) -> None:
    """Print a thread's exception and exit, because slmPy would wait indefinitely for that thread."""
    print(*traceback.format_exception_only(failure.exc_type, failure.exc_value), file=sys.stderr, flush=True)
    os._exit(1)


def _create_window(script: str) -> Any:
    spec = importlib.util.spec_from_file_location("slm_window", script)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Window()


def _serve_requests(script: str) -> None:
    threading.excepthook = _exit_on_thread_error
    requests = _start_request_reader()
    window = None
    while True:
        try:
            request_id, method, arguments = json.loads(requests.get(timeout=_POLL_INTERVAL_S))
        except queue.Empty:
            if window is not None:
                window.process_events()
            continue
        try:
            window = window or _create_window(script)
            if method == "open":
                _prevent_display_sleep()
                shape = arguments.pop("shape")
                arguments["buffers"] = create_image_buffers(_attach_memory(arguments.pop("memory"), shape), shape)
            reply = {"id": request_id, "result": getattr(window, method)(**arguments)}
        except Exception as error:
            reply = {"id": request_id, "error": _describe_error(error)}
        os.write(1, f"{REPLY_PREFIX}{json.dumps(reply)}\n".encode())


if __name__ == "__main__":
    _serve_requests(sys.argv[1])
