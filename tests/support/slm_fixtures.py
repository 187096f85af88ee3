"""Fixtures for the SLM drivers: fakes of slmPy and its server, and the real ones if installed."""

import bz2
import gzip
import json
import os
import shutil
import socket
import subprocess
import threading
import zlib
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from pydantic import TypeAdapter

from drivers.slm.factory import open_slm
from drivers.slm.settings import DisplaySettings
from tests.support.virtual_desktop import HAS_XORG, HAS_XVFB, convert_to_rgb24, pack_rgb, run_process, virtual_desktop

SHAPE = (90, 150)  # not square, and its rows are no multiple of 4 bytes
SUPPORT_DIRECTORY = Path(__file__).parent
REAL_PYTHON = os.environ.get("FIBERPILOT_SLMPY_PYTHON")

needs_xvfb = pytest.mark.skipif(not HAS_XVFB, reason="needs Xvfb and xrandr")
needs_xorg = pytest.mark.skipif(not HAS_XORG, reason="needs Xorg and its dummy driver")
needs_slmpy = pytest.mark.skipif(
    not (HAS_XVFB and REAL_PYTHON), reason="needs Xvfb, and FIBERPILOT_SLMPY_PYTHON to name an interpreter with slmPy"
)


def needs_programs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


def open_test_slm(driver, env=(), shape=SHAPE, directory=Path(), colour=False, **overrides):
    """Return a context manager for the SLM that `driver` and `overrides` configure. Its child process gets `env`."""
    settings = TypeAdapter(DisplaySettings).validate_python({"driver": driver, **overrides})
    with mock.patch.dict(os.environ, env):
        return closing(open_slm(settings, shape, directory, colour=colour))


def list_window_processes(parent=None):
    """Return the running SLM window processes of `parent`, by default the current process."""
    processes = []
    for child in (parent or psutil.Process()).children():
        with suppress(psutil.NoSuchProcess):
            processes += [child] * any(argument.endswith("server.py") for argument in child.cmdline())
    return processes


class FakeSlmpy:
    """The fake slmPy and wx modules, installed in `directory`, with a primary monitor and an SLM."""

    def __init__(self, directory, fault=None, shape=SHAPE):
        self.directory, self.env = directory, {"PYTHONPATH": str(directory)}
        for name in ("wx", "slmpy"):
            shutil.copy(SUPPORT_DIRECTORY / f"slm_fake_{name}.py", directory / f"{name}.py")
        self.configure_desktop(shape, fault)

    def configure_desktop(self, shape, fault=None):
        monitors = [["DESK", [0, 0, 64, 48]], ["SLM", [64, 0, shape[1], shape[0]]]]
        (self.directory / "next.json").write_text(json.dumps({"monitors": monitors, "fault": fault}))
        (self.directory / "next.json").replace(self.directory / "desktop.json")

    def read_pixels(self):
        return pack_rgb(np.load(self.directory / "screen.npy"))


class FakeServer:
    """A fake slmPy server on loopback. It serves one connection, and exits on a frame that it cannot decode.

    `reply` is sent for each frame, one byte at a time, once `reply_enabled` is set.
    """

    def __init__(self, shape=SHAPE, compression="zlib", check_image_size=False):
        self.shape, self._check_image_size = shape, check_image_size
        self._decompress = {"zlib": zlib.decompress, "gzip": gzip.decompress, "bz2": bz2.decompress}.get(
            compression, bytes
        )
        self.reply, self.reply_enabled = b"done", threading.Event()
        self.reply_enabled.set()
        self.frames, self.last_message, self.has_overrun, self.exit_error = [], b"", False, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(20)
        self.connection_settings = {"host": "127.0.0.1", "port": self._listener.getsockname()[1]}
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def close(self):
        self.reply_enabled.set()
        socket.create_connection(self._listener.getsockname()).close()  # unblocks accept() if no client connected
        self._thread.join()
        self._listener.close()

    def read_pixels(self):
        return convert_to_rgb24(self.frames[-1])

    def _serve(self):
        try:
            with self._listener.accept()[0] as connection, connection.makefile("rb") as stream:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while header := stream.read(4):
                    payload = stream.read(int.from_bytes(header, "little"))
                    self.last_message = header + payload
                    frame = np.frombuffer(self._decompress(payload), np.uint8)
                    if self._check_image_size and frame.size != np.prod(self.shape):
                        connection.sendall(b"err")
                        continue
                    self.frames.append(frame.reshape(self.shape))
                    self.reply_enabled.wait()
                    connection.setblocking(False)
                    self.has_overrun |= bool(stream.peek(1))
                    connection.setblocking(True)
                    for byte in self.reply:
                        connection.sendall(bytes([byte]))
        except (OSError, ValueError, zlib.error) as error:
            self.exit_error = error


@contextmanager
def real_server(shape=SHAPE, idle_timeout_s=10):
    """Run the real slmPy server, and yield its process, connection settings and desktop."""
    with virtual_desktop(shape, desk_columns=0) as desktop:
        command = [REAL_PYTHON, SUPPORT_DIRECTORY / "slm_real_server.py", str(idle_timeout_s)]
        with run_process(desktop.env, *command, stdout=subprocess.PIPE, text=True) as process:
            yield process, {"host": "127.0.0.1", "port": int(process.stdout.readline().split()[1])}, desktop
