"""The parent's side of an SLM window that runs in a child process. `server.py` is the child's side.

A separate process is needed because GUI toolkits require the main thread, wx and Qt crash in the same process, and
slmPy cannot be opened twice in one process.
"""

import json
import mmap
import queue
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import IO, Any

import numpy as np

from drivers.slm.monitors import DisplayInfo, select_monitor
from drivers.slm.settings import WindowSlmSettings
from drivers.slm.validation import validate_slm_image
from drivers.slm.window_process.server import REPLY_PREFIX, create_image_buffers
from drivers.types import BenchError, Shape, SlmImage

_EXIT_TIMEOUT_S = 1.0


class WindowProcess:
    """Runs `script`, a file in this package, under the interpreter `python`, and calls its `Window`'s methods."""

    def __init__(self, python: str, script: str, inherited_fds: tuple[int, ...] = ()) -> None:
        """Start the process. On POSIX it inherits the file descriptors `inherited_fds`."""
        command = [python, *(str(Path(__file__).parent / name) for name in ("server.py", script))]
        # Detach the child from the terminal, so that only the parent receives Ctrl-C.
        detach_options: dict[str, Any]
        if sys.platform == "win32":
            detach_options = {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}
        else:
            detach_options = {"start_new_session": True, "pass_fds": inherited_fds}
        try:
            self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, **detach_options)
        except OSError as error:
            raise BenchError(f"Cannot start {python} for the SLM window: {error.strerror}.") from error
        assert self._process.stdin is not None
        self._requests = self._process.stdin
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._last_output: deque[str] = deque(maxlen=3)
        self._request_id = 0
        self._failure_message = ""
        # A thread reads the replies, because Windows cannot read a pipe with a timeout.
        self._reader = threading.Thread(target=self._read_replies, args=[self._process.stdout], name="slm", daemon=True)
        self._reader.start()

    def call_method(self, method: str, timeout_s: float, **arguments: Any) -> Any:
        """Return the result of `Window.<method>(**arguments)`, or raise BenchError.

        After a timeout or an exit of the process, every later call raises the same error.
        """
        if self._failure_message:
            raise BenchError(self._failure_message)
        self._request_id += 1
        deadline = time.monotonic() + timeout_s
        with suppress(OSError):  # an exited process is reported below, with its last output
            self._requests.write(json.dumps([self._request_id, method, arguments]).encode() + b"\n")
            self._requests.flush()
        try:
            while reply := self._replies.get(timeout=max(0, deadline - time.monotonic())):
                if reply["id"] != self._request_id:
                    continue  # the reply to a call that Ctrl-C interrupted
                if "error" in reply:
                    raise BenchError(reply["error"])
                return reply["result"]
        except queue.Empty:
            self._process.kill()
            self.close()
            stage = "draw" if method == "show_image" else "start"
            self._failure_message = f"The SLM window did not {stage} within {timeout_s:g} s."
        else:
            self.close()
            self._failure_message = f"The SLM window's process ended with status {self._process.returncode}."
        if self._last_output:
            self._failure_message += f" Its last output: {' '.join(self._last_output)}"
        raise BenchError(self._failure_message)

    def list_monitors(self, timeout_s: float) -> list[DisplayInfo]:
        """List the monitors as the window's toolkit reports them."""
        return [DisplayInfo(index, *row) for index, row in enumerate(self.call_method("list_monitors", timeout_s))]

    def close(self) -> None:
        """Close the request pipe, which ends the process, and kill it if it does not exit."""
        with suppress(OSError):
            self._requests.close()
        try:
            self._process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._reader.join(_EXIT_TIMEOUT_S)

    def _read_replies(self, output: IO[bytes]) -> None:
        """Queue each reply, then None at end of file. Keep the last lines of other output for error messages."""
        try:
            with output:
                for line in output:
                    text, prefix, reply = line.decode(errors="replace").partition(REPLY_PREFIX)
                    if text.strip():
                        self._last_output.append(text.strip()[:400])
                    if prefix:
                        self._last_output.clear()  # earlier output is unrelated to a later failure
                        self._replies.put(json.JSONDecoder().raw_decode(reply)[0])
        finally:
            self._replies.put(None)


class WindowSLM:
    """Implements SLM. Images reach the window process through shared memory, and commands through its pipe."""

    def __init__(
        self,
        python: str,
        script: str,
        settings: WindowSlmSettings,
        shape: Shape,
        monitors: list[DisplayInfo] | None = None,
        **options: Any,
    ) -> None:
        """Open the window. If `monitors` is None, query the process for them. `options` go to `Window.open`."""
        self.shape = shape
        self._timeout_s = settings.timeout_s
        self._lock = threading.Lock()
        byte_count = 4 * shape[0] * shape[1]
        with ExitStack() as stack:
            # The shared memory has no file name on either platform, so a killed process leaves no file behind.
            if sys.platform == "win32":
                handle = f"fiberpilot-{uuid.uuid4()}"
                memory = mmap.mmap(-1, byte_count, tagname=handle)
                self._process = WindowProcess(python, script)
            else:
                with tempfile.TemporaryFile(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as file:
                    file.truncate(byte_count)
                    handle = file.fileno()
                    memory = mmap.mmap(handle, byte_count)
                    self._process = WindowProcess(python, script, inherited_fds=(handle,))
            stack.callback(self._process.close)
            self._buffers = create_image_buffers(memory, shape)
            if monitors is None:
                monitors = self._process.list_monitors(settings.start_timeout_s)
            self.monitor = select_monitor(monitors, settings.monitor, shape)
            arguments = {"memory": handle, "shape": shape, "monitor": asdict(self.monitor)}
            self._process.call_method("open", settings.start_timeout_s, **arguments, **options)
            stack.pop_all()

    def show_image(self, image: SlmImage) -> None:
        validate_slm_image(image, self.shape)
        with self._lock:
            if not self._buffers:
                raise BenchError("The SLM is closed.")
            np.copyto(self._buffers[image.dtype.name], image)
            self._process.call_method("show_image", self._timeout_s, dtype_name=image.dtype.name)

    def close(self) -> None:
        with self._lock:
            self._buffers = {}
            self._process.close()
