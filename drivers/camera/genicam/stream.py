"""Acquire GenTL buffers whose exposure started after the request, each with a timeout."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from drivers.camera.genicam.features import CameraFeatures
from drivers.camera.genicam.harvesters_wrapper import RECONNECT_ADVICE, core, get_gentl_property
from drivers.types import BenchError

POLL_INTERVAL_S = 0.02  # harvesters treats 0 as no timeout, and times longer waits with a non-monotonic clock
RETRIGGER_INTERVAL_S = 0.25  # between triggers, until the camera first responds
MAX_TRIGGER_RETRIES = 3  # per frame
BANDWIDTH_ADVICE = "Use a smaller roi, a USB 3 port of its own or, for GigE, jumbo frames."


class FrameTimeoutError(BenchError):
    """No buffer, complete or incomplete, arrived before the timeout."""


class _EventCounter(core.Callback):  # type: ignore[misc]
    """A harvesters callback that counts its events."""

    count = 0

    def emit(self, context: object = None) -> None:
        self.count += 1


class FreeRunningStream:
    """The stream of a camera without a software trigger. Acquisition is started and stopped for each frame."""

    timeout_advice = RECONNECT_ADVICE

    def __init__(self, acquirer: Any, features: CameraFeatures, timeout_s: float) -> None:
        if len(acquirer.data_streams) != 1:
            raise BenchError(f"The camera has {len(acquirer.data_streams)} data streams. Set it to give one.")
        self._acquirer, self._features, self._timeout_s = acquirer, features, timeout_s
        self._incomplete = _EventCounter()
        acquirer.add_callback(core.ImageAcquirer.Events.INCOMPLETE_BUFFER, self._incomplete)

    @contextmanager
    def acquire_buffer(self, exposure_s: float) -> Iterator[Any]:
        """Yield a new buffer, valid inside the `with` block. The timeout is extended by `exposure_s`."""
        try:
            self._acquirer.start()
            # Stopping lets the current exposure finish, so the first buffer may be from the previous acquisition.
            _requeue_buffer(self._wait_for_buffer(exposure_s))
            yield self._wait_for_buffer(exposure_s)
        finally:
            self.stop_acquisition()

    def stop_acquisition(self) -> None:
        """Stop acquisition, and discard the queued buffers."""
        self._acquirer.stop()

    def _send_trigger(self) -> None:
        """Request a frame. A free-running camera needs no trigger."""

    def _wait_for_buffer(self, exposure_s: float, retrigger_s: float | None = None) -> Any:
        """Trigger, again every `retrigger_s` if it is set, and return the next complete buffer. Raise on timeout."""
        timeout_s = self._timeout_s + exposure_s
        deadline, self._incomplete.count = time.monotonic() + timeout_s, 0
        while (remaining_s := deadline - time.monotonic()) > 0:
            self._send_trigger()
            if (buffer := self._fetch_buffer(min(remaining_s, retrigger_s or remaining_s))) is not None:
                return buffer
        if self._incomplete.count:
            raise BenchError(f"The camera sent only incomplete frames for {timeout_s:.3g} s. {BANDWIDTH_ADVICE}")
        raise FrameTimeoutError(f"The camera sent no frame in {timeout_s:.3g} s. {self.timeout_advice}")

    def _fetch_buffer(self, wait_s: float) -> Any:
        """Return the next buffer, or None if it is incomplete or does not arrive within `wait_s`."""
        deadline, incomplete_count = time.monotonic() + wait_s, self._incomplete.count
        while True:
            buffer = self._acquirer.try_fetch(timeout=POLL_INTERVAL_S, is_raw=True)
            if buffer is not None or self._incomplete.count > incomplete_count or time.monotonic() >= deadline:
                return buffer


class TriggeredStream(FreeRunningStream):
    """A software-triggered stream that stays running. A frame is used only if no earlier trigger is pending."""

    timeout_advice = f"{RECONNECT_ADVICE} If it never responds to a trigger, set trigger to none."
    _pending_triggers = 0  # triggers sent since the stream was last known to be empty

    @contextmanager
    def acquire_buffer(self, exposure_s: float) -> Iterator[Any]:
        is_running = self._acquirer.is_acquiring()
        queued_count = is_running and get_gentl_property(self._acquirer.data_streams[0], "num_awaiting_delivery", 0)
        is_stale = bool(self._pending_triggers or queued_count)
        if is_stale or not is_running:
            self._synchronize(exposure_s, is_stale)
        buffer = self._trigger_with_retries(exposure_s)
        self._pending_triggers = 0
        try:
            yield buffer
        finally:
            _requeue_buffer(buffer)

    def _send_trigger(self) -> None:
        self._pending_triggers += 1
        self._features.execute_command("TriggerSoftware")

    def _trigger_with_retries(self, exposure_s: float) -> Any:
        """Return a triggered buffer, draining the stream before each retry, as a timeout may be only a late frame.

        Otherwise the retry would return the late frame, and its own frame would be returned for the next mask.
        """
        for _ in range(MAX_TRIGGER_RETRIES):
            with suppress(FrameTimeoutError):
                return self._wait_for_buffer(exposure_s)
            self._synchronize(exposure_s, is_stale=True)  # raises if the camera ignores every trigger
        return self._wait_for_buffer(exposure_s)

    def _synchronize(self, exposure_s: float, is_stale: bool) -> None:
        """Restart acquisition and drain the stream.

        Frames arrive in order, so none is pending once a trigger has produced a frame and an idle period follows.
        """
        self.stop_acquisition()
        self._acquirer.start()
        start_s = time.monotonic()
        # A camera ignores triggers until it is ready.
        _requeue_buffer(self._wait_for_buffer(exposure_s, retrigger_s=exposure_s + RETRIGGER_INTERVAL_S))
        idle_s = exposure_s + (self._timeout_s if is_stale else 2 * (time.monotonic() - start_s) + POLL_INTERVAL_S)
        for _ in range(self._pending_triggers + self._acquirer.num_buffers):
            incomplete_count = self._incomplete.count
            if (buffer := self._fetch_buffer(idle_s)) is not None:
                _requeue_buffer(buffer)
            elif self._incomplete.count == incomplete_count:
                self._pending_triggers = 0
                return
        raise BenchError("The camera sends frames without a trigger. Set trigger to none.")


def _requeue_buffer(buffer: Any) -> None:
    buffer.parent.queue_buffer(buffer)
