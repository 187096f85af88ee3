"""Acquire frames and store every one in the run, in blocks."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from app.files.runs.manifest import Step
from app.files.runs.store import FrameBlock, FrameRole, Run
from app.files.target_sources.placement import TargetRenderer
from app.procedures.acquisition.frame_source import FrameSource
from app.procedures.events import Monitor
from drivers.bench.base import Bench
from drivers.types import Real
from models.core.control_loop import SampleBatch

MAX_BLOCK_FRAMES, MAX_BLOCK_S, MAX_BLOCK_BYTES = 64, 2.0, 2**24  # a block is written when it reaches any of these
# Compressed sizes, measured on the emulator. A pixel takes 1.2 bytes with a 12-bit camera, and 1.8 with a 16-bit one.
PIXEL_BYTES, RANDOM_INPUT_BYTES, FLOAT_BYTES = 1.5, 1.7, 3.3


def estimate_disk_bytes(frame_count: int, pixel_count: int, input_count: int = 0, float_count: int = 0) -> int:
    """Return the compressed size of `frame_count` frames of `pixel_count` integer counts.

    Each is stored with a random mask of `input_count` inputs, and with `float_count` arbitrary float32 values.
    """
    frame_bytes = PIXEL_BYTES * pixel_count + RANDOM_INPUT_BYTES * input_count + FLOAT_BYTES * float_count
    return round(frame_count * frame_bytes)


def convert_to_samples(block: FrameBlock) -> SampleBatch:
    """Return `block` as tensors, with its gain multiplied into the exposures."""
    exposure = (block.exposure * block.gain).astype(np.float32)
    return SampleBatch(*map(torch.from_numpy, (block.masks, block.frames, exposure)))


class FrameRecorder:
    """Acquires the frames of one step, and writes them to the run.

    `brightness` is the bench's intensity relative to the run's first frames. `gain` is the part of that change which no
    power meter has measured.
    """

    def __init__(
        self, bench: Bench, run: Run, step: Step, monitor: Monitor, renderer: TargetRenderer | None = None
    ) -> None:
        """`renderer` supplies the target images for the Exposed events."""
        self.bench, self.run, self.step, self.monitor, self._renderer = bench, run, step, monitor, renderer
        self.brightness = self.gain = self.initial_gain = run.manifest.bench.gain if run.manifest.bench else 1.0
        self._block_count = self._accounted_frame_count = 0
        self.source = FrameSource(bench, monitor, run.get_frame_shape())

    def record_blocks(
        self,
        stage: str,
        role: FrameRole,
        index: NDArray[np.int64],
        masks: Real,
        exposure: Real | None = None,
        round: int = 0,
        progress_range: tuple[float, float] = (0, 1),
        is_suspect: Callable[[FrameBlock], bool] = lambda block: False,
    ) -> Iterator[FrameBlock]:
        """Measure each of the (K, h, w) `masks` in order, and yield each block after writing it.

        `index` holds the (K,) probe or target indices, and `exposure` the (K,) exposure factors, 1 by default.
        `progress_range` is the part of `stage` that this call covers. A block for which `is_suspect` is true is stored
        with the role "trial", so that readers ignore it. After an exception, the pending frames are still written.
        """
        masks = masks if role == "sweep" else self.bench.panel.clip_to_displayable(masks)
        (start_progress, end_progress), renderer = progress_range, self._renderer
        batches = self.source.stream_frames(
            masks,
            np.ones(len(masks)) if exposure is None else exposure,
            lambda done: self.monitor.report_progress(stage, start_progress + done * (end_progress - start_progress)),
            raw=role == "sweep",
            get_target=lambda row: renderer.render_batch([index[row]])[0] if renderer and role == "target" else None,
        )
        end_row = 0
        while end_row < len(masks):
            pending: list[tuple[Real, Real]] = []
            start_row, deadline_s = end_row, time.monotonic() + MAX_BLOCK_S
            try:
                for frames, doses in batches:
                    pending.append((frames, doses))
                    end_row += len(frames)
                    max_frame_count = min(MAX_BLOCK_FRAMES, MAX_BLOCK_BYTES / frames[0].nbytes)
                    is_full = end_row - start_row + self.source.batch_size > max_frame_count
                    if end_row < len(masks) and (is_full or time.monotonic() >= deadline_s):
                        break
            finally:
                if pending:
                    frames, doses = map(np.concatenate, zip(*pending, strict=True))
                    rows = slice(start_row, start_row + len(frames))
                    dropped_count = self.source.frame_count - self._accounted_frame_count - len(frames)
                    block = FrameBlock(role, round, index[rows], masks[rows], frames, doses, self.gain, dropped_count)
                    block = replace(block, role="trial") if is_suspect(block) else block
                    self._block_count, self._accounted_frame_count = self._block_count + 1, self.source.frame_count
                    self.run.write_block(self.step, self._block_count, block)
            self.monitor.raise_if_stopped()
            yield block
        self.monitor.report_progress(stage, end_progress)
