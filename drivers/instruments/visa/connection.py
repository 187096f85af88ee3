"""A VISA connection that keeps commands and replies synchronized after timeouts and interruptions."""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import pyvisa
from pyvisa.constants import StatusCode
from pyvisa.resources import SerialInstrument

from drivers.instruments.settings import VisaSettings
from drivers.instruments.visa.resources import open_resource
from drivers.types import BenchError

T = TypeVar("T")
CHUNK_BYTES = 256
COMMAND_DELAY_S = 0.02  # processing time for a command whose reply is not read


class CommandRejectedError(BenchError):
    """The instrument replied to a command with an error."""


@dataclass(frozen=True)
class ProtocolSpec:
    """An instrument's line protocol. Each pattern is a regular expression that is searched for in a reply."""

    role: str  # names the instrument in error messages, such as "shutter"
    model: str  # the supported models, for error messages
    write_termination: str
    read_termination: str
    identity_query: str
    identity_pattern: str  # must match no other reply
    error_pattern: str | None = None
    last_line_pattern: str = ""  # ends a multi-line reply; by default the first `read_termination` ends it
    framing_commands: tuple[str, ...] = ()  # sent on connecting, so that replies end with `last_line_pattern`
    baud: int = 115200


class VisaConnection:
    """The connection to one instrument. Only the identity query is sent until the model has been verified.

    An instrument replies in order. After an incomplete exchange, the connection therefore resynchronizes by querying
    the identity and discarding every reply that precedes it, however late that reply arrives.
    """

    def __init__(self, protocol: ProtocolSpec, settings: VisaSettings, slowest_command_s: float = 0.0) -> None:
        """Open `settings.resource`, or raise BenchError. `slowest_command_s` is added to the timeout."""
        self.label = f"{protocol.role} at {settings.resource}"
        self.identity = ""
        self.lock = threading.RLock()  # acquire it to make several exchanges atomic
        self._protocol, self._settings = protocol, settings
        self._timeout_s = settings.timeout_s + slowest_command_s
        self._exit_stack = ExitStack()
        self._is_closed = True
        self._is_synchronized = False
        self._pending_identity_count = 0  # identity queries without a reply yet, which may be lost or late
        self.reopen()

    def reopen(self) -> None:
        """Close the resource if it is open, open it, and verify the instrument's identity."""
        protocol = self._protocol
        with self.lock, self.close_on_error():
            self.close()
            port = open_resource(self.label, self._settings, protocol.read_termination, protocol.baud, self._timeout_s)
            self._resource = self._exit_stack.enter_context(port)
            self._is_closed = self._is_synchronized = False
            self.identity = self._resynchronize(last_line="")
            for command in protocol.framing_commands:
                self.write_without_reply(command)

    def close(self) -> None:
        """Release the resource. Repeated calls have no effect."""
        with self.lock:
            self._is_closed = True
            self._exit_stack.close()

    @contextmanager
    def close_on_error(self) -> Iterator[None]:
        """Close the connection if the block raises. For a driver's constructor, whose caller cannot close it."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def create_error(self, predicate: str) -> BenchError:
        """Return a BenchError with the instrument as its subject, followed by `predicate`."""
        return BenchError(f"The {self.label} {predicate}")

    def query(self, command: str, parse: Callable[[str], T]) -> T:
        """Send `command` once and return `parse(reply)`. `parse` must raise ValueError for a malformed reply.

        Raises CommandRejectedError for an error reply, and BenchError for a timeout or a malformed reply.
        """
        with self.lock:
            if not self._is_synchronized:
                self._resynchronize(self._protocol.last_line_pattern)
            self._is_synchronized = False
            self.write_command(command)
            deadline = time.monotonic() + self._timeout_s
            while True:
                if (reply := self._read_reply(deadline, self._protocol.last_line_pattern)) is None:
                    raise self._create_timeout_error(command)
                if not self._match_identity(reply):
                    break
            self._pending_identity_count = 0
            if error_code := self._match_error(reply):
                self._is_synchronized = True
                raise CommandRejectedError(f"The {self.label} refused `{command}` with {error_code}.")
            try:
                value = parse(reply)
            except ValueError:
                raise self.create_error(f"answered `{command}` with {reply[:80]!r}. Check its cable.") from None
            self._is_synchronized = True
            return value

    def write_command(self, command: str) -> None:
        """Send a command that has no reply."""
        with self.lock:
            if self._is_closed:
                raise self.create_error("has been released. Open it again.")
            try:
                self._resource.write(command, termination=self._protocol.write_termination)
            except Exception as error:
                raise self._create_connection_error(error) from error

    def write_without_reply(self, command: str) -> None:
        """Send a command even if the instrument has stopped responding. Any reply is discarded."""
        with self.lock:
            self._is_synchronized = False
            self.write_command(command)
            time.sleep(COMMAND_DELAY_S)

    def _resynchronize(self, last_line: str) -> str:
        if not isinstance(self._resource, SerialInstrument):
            with suppress(Exception):  # aborts a stalled USB transfer; not every backend implements it
                self._resource.clear()
        # Replies to pending identity queries may precede a late reply, so read one more identity than are pending.
        identities = [self._query_identity(last_line) for _ in range(self._pending_identity_count + 1)]
        self._is_synchronized = True
        return identities[-1]

    def _query_identity(self, last_line: str) -> str:
        """Query the identity, and discard replies until one matches it."""
        self._send_identity_query()
        deadline = time.monotonic() + self._timeout_s
        first_reply, has_retried = "", False
        while (reply := self._read_reply(deadline, last_line)) is not None:
            if identity := self._match_identity(reply):
                self._pending_identity_count -= 1
                return identity
            first_reply = first_reply or reply
            if self._match_error(reply) and not has_retried:
                # Stray bytes in the instrument's input buffer corrupt the first command, so repeat it. Flushing them
                # with an empty line instead could execute them.
                self._send_identity_query()
                has_retried = True
        if first_reply and not self.identity:
            advice = "Check its `resource`."
            raise self.create_error(f"is not a {self._protocol.model}: it answered {first_reply[:80]!r}. {advice}")
        raise self._create_timeout_error(self._protocol.identity_query)

    def _send_identity_query(self) -> None:
        self._pending_identity_count += 1
        self.write_command(self._protocol.identity_query)

    def _read_reply(self, deadline: float, last_line: str) -> str | None:
        """Return one complete reply, or None if it has not arrived by `deadline` (monotonic seconds)."""
        resource, termination, text = self._resource, self._protocol.read_termination, ""
        while time.monotonic() < deadline:
            try:
                # pyvisa's own read methods do not time out while bytes keep arriving.
                with resource.ignore_warning(StatusCode.success_max_count_read):
                    chunk, _ = resource.visalib.read(resource.session, CHUNK_BYTES)
            except Exception as error:
                if isinstance(error, pyvisa.VisaIOError) and error.error_code == StatusCode.error_timeout:
                    break
                raise self._create_connection_error(error) from error
            text += chunk.decode("ascii", "replace")
            if text.endswith(termination) and re.search(last_line, reply := text.removesuffix(termination).strip()):
                return reply
        return None

    def _match_identity(self, reply: str) -> str | None:
        match = re.search(self._protocol.identity_pattern, reply, re.IGNORECASE)
        return match[0].strip() if match else None

    def _match_error(self, reply: str) -> str | None:
        match = re.search(self._protocol.error_pattern, reply) if self._protocol.error_pattern else None
        return match[0] if match else None

    def _create_timeout_error(self, command: str) -> BenchError:
        baud_text = f" at {self._protocol.baud} baud" if isinstance(self._resource, SerialInstrument) else ""
        advice = f"Check that it is switched on, and is a {self._protocol.model}{baud_text}."
        return self.create_error(f"did not answer `{command}` within {self._timeout_s:.3g} s. {advice}")

    def _create_connection_error(self, error: Exception) -> BenchError:
        return BenchError(f"Lost the connection to the {self.label} ({error}). Check its cable and power.")


def parse_finite_float(reply: str) -> float:
    """Return `reply` as a float. Raise ValueError if it is not a finite number."""
    if not math.isfinite(value := float(reply)):
        raise ValueError(reply)
    return value
