"""The driver of the Thorlabs SC10 shutter controller."""

import atexit
import sys
import time
from contextlib import suppress
from dataclasses import replace

from drivers.instruments.open_shutters import mark_shutter_closed, mark_shutter_open
from drivers.instruments.settings import ShutterSettings
from drivers.instruments.visa.connection import ProtocolSpec, VisaConnection
from drivers.types import BenchError

PROTOCOL = ProtocolSpec(
    role="shutter",
    model="Thorlabs SC10",
    write_termination="\r",
    read_termination=">",
    identity_query="id?",
    identity_pattern=r"(THORLABS )?SC10[^\r]*",
    error_pattern=r"CMD_[A-Z_]+",
)
MANUAL_MODE = 1
POLL_INTERVAL_S = 0.01


class SC10:
    """Implements Shutter. The beam is blocked on connecting, on `close()` and at interpreter exit."""

    def __init__(self, settings: ShutterSettings) -> None:
        self._connection = VisaConnection(replace(PROTOCOL, baud=settings.baud), settings)
        self.identity, self._create_error = self._connection.identity, self._connection.create_error
        self._timeout_s, self._resource = settings.timeout_s, settings.visa_name
        self._is_released = False
        with self._connection.close_on_error():
            self.set_open(False)  # first: if left enabled for a trigger, it would open on entering manual mode
            self._select_manual_mode()
        # Exit handlers run in reverse, so this precedes pyvisa's, which closes the port. weakref.finalize may not:
        # all finalizers share one handler, which may be older than pyvisa's.
        atexit.register(self._close_at_exit)

    def set_open(self, is_open: bool) -> None:
        """Open the shutter if `is_open`, else close it. Return once its position sensor confirms that state."""
        with self._connection.lock:
            if is_open:
                self._open_shutter()
                return
            try:
                self._move_shutter(False)
            except BenchError as error:
                raise _create_close_error(error) from error

    def close(self) -> None:
        """Block the beam, and release the port even if that fails."""
        with self._connection.lock:
            if self._is_released:
                return
            try:
                self._block_with_retry()
            except KeyboardInterrupt:
                self._block_with_retry()
                raise
            finally:
                self._is_released = True
                atexit.unregister(self._close_at_exit)
                self._connection.close()

    def _block_with_retry(self) -> None:
        try:
            self._move_shutter(False)
        except BenchError:
            try:
                # The cable may have been reconnected, or other code may have closed pyvisa's shared manager.
                self._connection.reopen()
                self._move_shutter(False)
            except BenchError as error:
                raise _create_close_error(error) from error

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except BenchError as error:
            print(error, file=sys.stderr)

    def _open_shutter(self) -> None:
        try:
            self._check_interlock()
            self._select_manual_mode()
            mark_shutter_open(self._resource, self)
            self._move_shutter(True)
        except BenchError:
            with suppress(BenchError):  # if left enabled, it could open unexpectedly later
                self._set_enabled(False)
            raise

    def _select_manual_mode(self) -> None:
        if self._query_integer("mode?") == MANUAL_MODE:
            return
        self._send_command(f"mode={MANUAL_MODE}")
        if self._query_integer("mode?") != MANUAL_MODE:
            raise self._create_error("would not enter manual mode. Select MAN on its front panel.")

    def _move_shutter(self, is_open: bool) -> None:
        self._set_enabled(is_open)
        deadline = time.monotonic() + self._timeout_s
        while self._query_integer("closed?") != (0 if is_open else 1):
            if time.monotonic() > deadline:
                if is_open:
                    self._check_interlock()
                action = "open" if is_open else "close"
                raise self._create_error(f"did not {action}. Check its key switch and the cable to its head.")
            time.sleep(POLL_INTERVAL_S)
        if not is_open:
            mark_shutter_closed(self._resource)

    def _set_enabled(self, enabled: bool) -> None:
        """Set the enable state. `ens` toggles it, so it is sent only immediately after reading the opposite state."""
        if bool(self._query_integer("ens?")) != enabled:
            self._send_command("ens")

    def _check_interlock(self) -> None:
        if self._query_integer("interlock?"):
            raise self._create_error("cannot open, because its interlock has tripped. Close the interlock circuit.")

    def _query_integer(self, query: str) -> int:
        return self._connection.query(query, lambda reply: int(_strip_echo(query, reply)))

    def _send_command(self, command: str) -> None:
        self._connection.query(command, lambda reply: _strip_echo(command, reply))


def _strip_echo(command: str, reply: str) -> str:
    """Return `reply` without the controller's echo of `command`. Raise ValueError if the echo is wrong."""
    echo, _, value = reply.partition("\r")
    if echo != command:
        raise ValueError(reply)
    return value


def _create_close_error(cause: BenchError) -> BenchError:
    return BenchError(f"The shutter may be open: block the beam by hand. {cause}")
