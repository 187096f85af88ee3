"""The events that a running step emits, and the Monitor that receives them and stops or pauses the step."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from app.errors import Stopped
from app.files.runs.event_log import Cycle, Note, Place
from app.files.runs.history import HeldOutSpeckle
from app.files.runs.manifest import LinkResult, RoundResult
from app.files.runs.retina_results import RetinaRound
from drivers.types import Real

if TYPE_CHECKING:
    from torch import Tensor

    from models.core.compute import ProgressCallback

PROGRESS_INTERVAL_S = 0.1  # the minimum time between two Progress events of one stage
NetworkName = Literal["model", "actor"]


@dataclass(frozen=True)
class Progress:
    """The progress of the step's current stage."""

    stage: str
    done: float  # completed fraction of the stage, from 0 to 1
    left_s: float | None  # estimated seconds until the stage ends, or None if unknown


@dataclass(frozen=True)
class Loss:
    """The training loss of one iteration of the Model or the Actor."""

    network: NetworkName
    value: float


@dataclass(frozen=True)
class Exposed:
    """A recent mask and its camera frame. The arrays are copies, so a listener may keep them."""

    mask: Real  # (h, w)
    frame: Real  # (H, W) counts
    target: Real | None  # (H, W), if the mask projects a target
    frames: int  # the number of frames that the step has acquired


@dataclass(frozen=True)
class Validated:
    """A fit was scored on held-out frames."""

    frames: int  # the number of frames used so far
    held_out_correlation: float  # of predicted with measured speckle, corrected for noise
    speckle: HeldOutSpeckle | None  # images for display; None during a recovery


@dataclass(frozen=True)
class Repeated:
    """A reference mask was measured again, to detect movement of the fiber."""

    frames: int  # the number of frames used so far
    steadiness: float  # speckle correlation with the mask's first frame, corrected for noise


@dataclass(frozen=True)
class Corrected:
    """A bench fault was detected and compensated."""

    message: str


@dataclass(frozen=True)
class Linked:
    """An imported run was linked to the bench."""

    result: LinkResult


@dataclass(frozen=True)
class Replacing:
    """An export is about to replace or remove the files that the message names."""

    message: str


@dataclass(frozen=True)
class RoundFinished:
    """A round has finished, and its inputs, outputs and scores are stored in the run."""

    result: RoundResult | RetinaRound


@dataclass(frozen=True)
class Played:
    """A stored mask was displayed and measured during playback."""

    index: int  # of the target in its step
    target: Real  # (H, W)
    mask: Real  # (h, w)
    frame: Real  # (H, W) counts
    measured_correlation: float  # Pearson correlation of the frame with the target


@dataclass(frozen=True)
class Previewed:
    """A fast reconstruction of the sample from the patterns measured so far."""

    picture: Real
    patterns: int  # the number of patterns that it uses


_ProgressEvent = Progress | Loss | Exposed | Validated | Repeated
_NoticeEvent = Corrected | Linked | Replacing
_ResultEvent = RoundFinished | Played | Previewed
Event = _ProgressEvent | _NoticeEvent | _ResultEvent | Cycle | Note | Place


class Monitor:
    """Receives the events of a step, and stops or pauses it. Pass one as the `monitor` argument of a Lab method.

    `listener` is called with each event on the step's thread, so it should return quickly. `stop`, `pause` and `resume`
    may be called from any thread.
    """

    def __init__(self, listener: Callable[[Event], None] = lambda event: None) -> None:
        self._listeners = [listener]
        self.paused_s = 0.0  # the total duration of the pauses so far
        self._is_stopped, self._is_paused, self._state_changed = False, False, threading.Condition()
        self._stage, self._progress, self._stage_start_s, self._last_report_s = "", 0.0, 0.0, 0.0
        self._pending_losses: deque[tuple[NetworkName, Tensor]] = deque()

    def emit(self, event: Event) -> None:
        """Pass `event` to every listener."""
        for listener in self._listeners:
            listener(event)

    @contextmanager
    def attach_listener(self, listener: Callable[[Event], None]) -> Iterator[None]:
        """Pass the events of the `with` block to `listener` too, before the other listeners."""
        self._listeners.insert(0, listener)
        try:
            yield
            self._flush_losses()
        finally:
            self._listeners.remove(listener)

    def stop(self) -> None:
        """Make the step save its frames and raise Stopped. A stopped Monitor cannot be reused."""
        self._is_stopped = True
        self.resume()

    def pause(self) -> None:
        """Block the step before its next frame or iteration. The shutter keeps its state."""
        self._is_paused = True

    def resume(self) -> None:
        """Let a paused step continue."""
        with self._state_changed:
            self._is_paused = False
            self._state_changed.notify_all()

    def raise_if_stopped(self) -> None:
        """Block while the step is paused, then raise Stopped if `stop` has been called."""
        if self._is_paused:
            paused_at = time.monotonic()
            with self._state_changed:
                self._state_changed.wait_for(lambda: self._is_stopped or not self._is_paused)
            self._stage_start_s += (pause_s := time.monotonic() - paused_at)
            self.paused_s += pause_s
        if self._is_stopped:
            raise Stopped

    def wait_until(self, deadline_s: float) -> None:
        """Sleep until `time.monotonic()` reaches `deadline_s`. Raises Stopped as soon as `stop` is called."""
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            with self._state_changed:
                self._state_changed.wait_for(lambda: self._is_stopped, min(remaining_s, PROGRESS_INTERVAL_S))
            self.raise_if_stopped()

    def report_progress(self, stage: str, done: float) -> None:
        """Report that the fraction `done` of `stage` is complete. Events are rate-limited. Raises Stopped."""
        self.raise_if_stopped()
        now = time.monotonic()
        if stage != self._stage or done < self._progress:
            self._stage, self._stage_start_s, self._last_report_s = stage, now, 0.0
        self._progress = done
        if done >= 1 or now - self._last_report_s >= PROGRESS_INTERVAL_S:
            self._last_report_s, elapsed_s = now, now - self._stage_start_s
            self._flush_losses()
            self.emit(Progress(stage, done, elapsed_s * (1 - done) / done if elapsed_s and done else None))

    def queue_loss(self, network: NetworkName, loss: "Tensor | None") -> None:
        """Queue `loss`, from any thread. It is emitted with the next progress report, to limit GPU synchronization."""
        if loss is not None:
            self._pending_losses.append((network, loss))

    def create_progress_callback(self, stage: str, network: NetworkName | None = None) -> "ProgressCallback":
        """Return a callback that reports the progress of `stage`, and the losses of `network` if that is set."""

        def report(done: float | None = None, loss: "Tensor | None" = None) -> None:
            if network:
                self.queue_loss(network, loss)
            if done is None and stage == self._stage:
                self.raise_if_stopped()
            else:
                self.report_progress(stage, done or 0.0)

        return report

    def _flush_losses(self) -> None:
        while self._pending_losses:
            network, loss = self._pending_losses.popleft()
            self.emit(Loss(network, float(loss)))
