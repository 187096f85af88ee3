"""The `slmpy-remote` driver: a TCP client of slmPy's `listen_port` on another computer.

A message is a 4-byte little-endian length followed by the compressed uint8 rows. The server replies `done` once it has
queued the image, or `err`. It accepts only one connection in its lifetime, and drops an image that is sent before it
has replied to the previous one.
"""

import bz2
import gzip
import socket
import struct
import sys
import threading
import time
import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from drivers.slm.settings import RemoteSlmpySettings
from drivers.slm.validation import validate_slm_image
from drivers.types import BenchError, Shape, SlmImage

_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "zlib": partial(zlib.compress, level=1),
    "gzip": partial(gzip.compress, compresslevel=1),
    "bz2": partial(bz2.compress, compresslevel=1),
    "none": bytes,
}
_NO_COLOUR_MESSAGE = "slmPy's server takes only 8-bit grey images. For a 10-bit panel use `driver: screen` or `slmpy`."


class RemoteSLM:
    """Implements SLM. Connecting displays a black image. Colour images are not supported."""

    def __init__(self, settings: RemoteSlmpySettings, shape: Shape, colour: bool = False) -> None:
        if colour:
            raise BenchError(_NO_COLOUR_MESSAGE)
        self.shape = shape
        self._settings = settings
        self._server = f"slmPy's server at {settings.host}:{settings.port}"
        self._buffer = np.zeros((shape[0], shape[1] + settings.spare_columns), np.uint8)
        self._size = f"{self._buffer.shape[1]}x{shape[0]}"
        self._lock = threading.RLock()
        self._is_pending = self._is_verified = False
        self._reply = b""
        try:
            self._socket = socket.create_connection((settings.host, settings.port), settings.timeout_s)
        except (OSError, UnicodeError) as error:
            advice = "Start it, and check `host` and `port`."
            raise BenchError(f"Cannot reach {self._server} ({error}). {advice}") from error
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Closing resets the connection, so that `listen_port` raises. After a normal close it loops.
            linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            # Neither size nor compression is negotiated, so they are verified by sending an image.
            self.show_image(np.zeros(shape, np.uint8))
        except BaseException:
            self.close()
            raise

    def show_image(self, image: SlmImage) -> None:
        validate_slm_image(image, self.shape)
        if image.dtype != np.uint8:
            raise BenchError(_NO_COLOUR_MESSAGE)
        with self._lock:
            if self._socket.fileno() < 0:
                raise BenchError(f"The connection to {self._server} is closed.")
            self._buffer[:, : self.shape[1]] = image
            payload = _COMPRESSORS[self._settings.compression](self._buffer.tobytes())
            deadline = time.monotonic() + self._settings.timeout_s
            try:
                self._wait_for_reply(deadline)  # to the previous image, if that call was interrupted
                self._send_payload(payload, deadline)
                self._wait_for_reply(deadline)
            except TimeoutError as error:
                cause = f"{self._server} did not answer within {self._settings.timeout_s:g} s."
                raise BenchError(f"{cause} Restart it: it serves only the first connection that it gets.") from error
            except OSError as error:
                self.close()
                message = f"{self._server} dropped the connection. Restart it."
                if not self._is_verified:
                    message += f" It needs a {self._size} monitor, `compression: {self._settings.compression}` as here,"
                    message += " and numpy older than 2.3."
                raise BenchError(message) from error

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def _send_payload(self, payload: bytes, deadline: float) -> None:
        self._set_socket_timeout(deadline)
        try:
            self._is_pending = True
            self._socket.sendall(struct.pack("<i", len(payload)) + payload)
        except BaseException:
            self.close()  # the server would parse the next message as the rest of this one
            raise

    def _wait_for_reply(self, deadline: float) -> None:
        while self._is_pending:
            self._set_socket_timeout(deadline)
            if not (received := self._socket.recv(4096)):
                raise ConnectionResetError
            self._reply += received
            if b"err" in self._reply and not self._is_verified:
                advice = "Check the panel's shape and `spare_columns` against its monitor."
                raise BenchError(f"{self._server} refused a {self._size} image. {advice}")
            # After 10 s without an image, the server replies `err` to each packet of the next, but displays it.
            self._reply = self._reply.replace(b"err", b"")
            if self._reply == b"done":
                self._is_pending, self._is_verified, self._reply = False, True, b""
            elif not any(valid_reply.startswith(self._reply) for valid_reply in (b"done", b"err")):
                self.close()
                raise BenchError(f"Expected {self._server}, but it answered {self._reply[:20]!r}. Check `port`.")

    def _set_socket_timeout(self, deadline: float) -> None:
        if (remaining_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(remaining_s)
