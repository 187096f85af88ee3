"""Display masks in batches, between which a step can stop, and pair each mask with its own frame."""

import time
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from app.files.runs.store import FrameRole
from app.procedures.events import PROGRESS_INTERVAL_S, Exposed, Monitor
from drivers.bench.base import Bench
from drivers.types import BenchError, Real
from models.core.compute import run_cancellable

MAX_CALL_S = 0.2  # the target duration of one call of the bench, which cannot be interrupted
MAX_CALL_FRAMES, MAX_CALL_BYTES = 32, 2**24  # the size limits of one call
T = TypeVar("T")


class FrameSource:
    """Streams frames from a bench, compensates the camera's lag, and adapts the batch size to the bench's speed."""

    def __init__(self, bench: Bench, monitor: Monitor, shape: tuple[int, ...] | None = None) -> None:
        """`shape` is the required (H, W) of the frames. By default the first frame sets it."""
        self._bench, self.monitor, self._shape = bench, monitor, shape
        self.frame_count = 0  # all frames acquired, including the discarded ones
        self.idle_frame_s = 0.0  # seconds per frame that the latest call of the bench spent waiting, not computing
        self.wall_s = 0.0  # total seconds in all calls
        self.batch_size = bench.batch_size or 1  # masks in the next call
        self._last_event_s = 0.0
        self._aliased_frame: Real | None = None  # a frame suspected of buffer reuse, until it is measured again

    def stream_frames(
        self,
        masks: Real,
        exposure: Real,
        progress: Callable[[float], None],
        *,
        raw: bool = False,
        get_target: Callable[[int], Real | None] = lambda row: None,
    ) -> Iterator[tuple[Real, Real]]:
        """Yield ((B, H, W) frames, (B,) doses) for the (K, h, w) `masks`, in order, one batch at a time.

        `exposure` holds (K,) factors of the speckle exposure. Each sequence of equal factors costs `lag_frames` extra
        frames. `progress` receives the completed fraction, `raw` is passed to the bench, and `get_target` returns the
        target of a row of `masks` for the Exposed events. Raises BenchError if the frame shape changes.
        """
        lag, yielded_count = self._bench.tuning.lag_frames, 0
        for factor, sequence in groupby(exposure.tolist()):
            mask_count = len(list(sequence))
            # The last mask is repeated `lag` times, until its frame arrives.
            rows, position = yielded_count + np.arange(mask_count + lag).clip(max=mask_count - 1), 0
            doses: list[float] = []
            while position < len(rows):
                progress(yielded_count / len(masks))
                batch = masks[rows[position : position + self.batch_size]]
                frames, batch_doses = self._measure_batch(batch, factor, raw)
                if _has_aliased_frames(batch, frames):
                    # The bench copies each call's result, so one mask a call is exact. Restart at the first lost frame.
                    self._bench.batch_size, self.batch_size, self._aliased_frame = 1, 1, frames[0]
                    rows, position, doses = rows[max(position - lag, 0) :], 0, []
                    continue
                doses += batch_doses.tolist()
                stale_count, position = max(lag - position, 0), position + len(frames)
                if valid_count := len(frames[stale_count:]):
                    yielded_count += valid_count
                    yield frames[stale_count:], np.array(doses[position - lag - valid_count : position - lag])
                    if time.monotonic() - self._last_event_s >= PROGRESS_INTERVAL_S:
                        self._last_event_s, row = time.monotonic(), yielded_count - 1
                        images = masks[row].copy(), frames[-1].copy(), get_target(row)
                        self.monitor.emit(Exposed(*images, self.frame_count))

    def _measure_batch(self, masks: Real, exposure: float, raw: bool) -> tuple[Real, Real]:
        """Call the bench once, and update the timing statistics and the next batch size."""
        start_s = time.perf_counter()  # Windows' monotonic clock ticks only 64 times a second
        start_cpu_s = time.thread_time()
        frames, doses = self._bench.measure_frames(masks, exposure, raw=raw)
        self.frame_count += len(frames)
        if self._aliased_frame is not None:  # a frozen camera, unlike a reused buffer, returns the same frame again
            self._bench.reuses_buffer = not np.array_equal(frames[0], self._aliased_frame)
            self._aliased_frame = None
        self._shape = self._shape or frames.shape[1:]
        if frames.shape[1:] != self._shape:
            raise BenchError(f"The camera gave frames of shape {frames.shape[1:]}, but this run's are {self._shape}.")
        frame_s = max(time.perf_counter() - start_s, 1e-6) / len(masks)
        self.idle_frame_s = max(frame_s - (time.thread_time() - start_cpu_s) / len(masks), 0)
        self.wall_s += frame_s * len(masks)
        max_batch_size = min(int(MAX_CALL_S / frame_s), MAX_CALL_FRAMES, MAX_CALL_BYTES // frames[0].nbytes)
        self.batch_size = self._bench.batch_size or max(1, min(4 * self.batch_size, max_batch_size))
        return frames, doses


def _has_aliased_frames(masks: Real, frames: Real) -> bool:
    """Return whether `frames` repeat bit for bit where `masks` do not, which indicates a reused ring buffer."""
    for period in np.flatnonzero((frames[1:, frames.shape[1] // 2] == frames[0, frames.shape[1] // 2]).all(1)) + 1:
        if np.array_equal(frames[period:], frames[:-period]):
            return bool(np.ptp(frames[0]) > 0) and not np.array_equal(masks[period:], masks[:-period])
    return False


class StackAcquirer:
    """Acquires whole stacks of frames into memory. Nothing is stored in a run."""

    def __init__(self, bench: Bench, monitor: Monitor, shape: tuple[int, ...] | None = None, gain: float = 1) -> None:
        """`gain` is the run's `BenchRecord.gain`, which `doses` then include."""
        self._bench, self._monitor, self.source = bench, monitor, FrameSource(bench, monitor, shape)
        self._gain = gain
        self.frames_per_mask = 1  # only the last frame of each mask is kept
        self.busy_s = 0.0  # total acquisition time, by the bench's clock
        self.doses = torch.ones(0)  # (K,) doses of the latest stack

    @property
    def frame_count(self) -> int:
        """The number of frames acquired, including the discarded ones."""
        return self.source.frame_count

    @property
    def wall_frame_s(self) -> float:
        """Mean wall-clock seconds per frame, which differ from the emulator's simulated time."""
        return self.source.wall_s / max(self.frame_count, 1)

    def acquire_frames(
        self, stage: str, role: FrameRole, masks: Real, exposure: float = 1.0, progress: float | None = None
    ) -> Tensor:
        """Return the (K, H, W) frames of (K, h, w) `masks` at the factor `exposure`, and set `doses`.

        If the stack is a small part of `stage`, pass the stage's completed fraction as `progress`.
        """
        masks, start_s = masks.repeat(self.frames_per_mask, 0), self._bench.read_clock_s()

        def report_progress(fraction: float) -> None:
            self._monitor.report_progress(stage, fraction if progress is None else progress)

        batches = self.source.stream_frames(masks, np.full(len(masks), exposure), report_progress, raw=role == "sweep")
        frames, doses, row_count = np.empty(0, np.float32), np.empty(len(masks)), 0
        for batch, batch_doses in batches:  # filled in place, to avoid a second copy of megapixel frames
            frames = frames if row_count else np.empty((len(masks), *batch.shape[1:]), np.float32)
            rows = slice(row_count, row_count := row_count + len(batch))
            frames[rows], doses[rows] = batch, batch_doses
        self.busy_s += self._bench.read_clock_s() - start_s
        self.doses = torch.from_numpy(self._gain * doses[self.frames_per_mask - 1 :: self.frames_per_mask])
        return torch.from_numpy(frames[self.frames_per_mask - 1 :: self.frames_per_mask])

    def run_cancellable(self, function: Callable[[], T]) -> T:
        """Return `function()`, computed so that a stop takes effect at once. For analyses that take seconds."""
        return run_cancellable(function, self._monitor.create_progress_callback("Reading the speckle", "model"))
