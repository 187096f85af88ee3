"""The clip format of retina movies, and frame resampling. This module does not import torch.

A clip has 39 history frames, followed by 161 frames that each have a bin of spike counts. Consecutive clips overlap by
the history. In shapes, B counts clips, T frames, and h × w is the frame size.
"""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

FILTER_TAP_COUNT = 40  # frames that a firing rate depends on, including the current one
HISTORY_FRAME_COUNT, CLIP_BIN_COUNT = FILTER_TAP_COUNT - 1, 161
CLIP_FRAME_COUNT = HISTORY_FRAME_COUNT + CLIP_BIN_COUNT
BIN_DURATION_S = 0.01
FloatArray = NDArray[np.floating[Any]]
Shape = tuple[int, int]


class ClipSource(Protocol):
    """A store of clips that may be much larger than memory."""

    shape: Shape
    cell_count: int

    def __len__(self) -> int: ...

    def read_clips(self, indices: Sequence[int]) -> tuple[FloatArray, FloatArray]:
        """Return (B, CLIP_FRAME_COUNT, h, w) frames in [0, 1] and (B, CLIP_BIN_COUNT, cell_count) spike counts."""

    def add_clips(self, frames: FloatArray, spikes: FloatArray) -> None:
        """Append clips, in the shapes that `read_clips` returns."""


def limit_shape(shape: Shape, max_side: int) -> Shape:
    """Return `shape`, scaled down at the same aspect ratio if a side exceeds `max_side`."""
    scale = min(1, max_side / max(shape))
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def resample_frames(frames: FloatArray, shape: Shape) -> FloatArray:
    """Resample `frames` (..., H, W) to `shape`. Each output pixel is the mean over the area that it covers."""
    height, width = frames.shape[-2:]
    if (height, width) == shape:
        return frames
    resampled_rows = frames.reshape(-1, width) @ _compute_overlap_weights(shape[1], width).T
    return _compute_overlap_weights(shape[0], height) @ resampled_rows.reshape(*frames.shape[:-1], -1)


@functools.lru_cache(16)
def _compute_overlap_weights(output_size: int, input_size: int) -> FloatArray:
    """Return the (`output_size`, `input_size`) area weights. Each row sums to 1."""
    edges, pixels = np.linspace(0, input_size, output_size + 1)[:, None], np.arange(input_size)
    overlaps = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return np.asarray(overlaps.clip(min=0) * output_size / input_size, np.float32)


def join_clips(clips: FloatArray, includes_history: bool = True) -> FloatArray:
    """Concatenate consecutive `clips` (B, T, ...) without overlap. `includes_history` keeps the first one's history."""
    return np.concatenate([clips[0, : HISTORY_FRAME_COUNT if includes_history else 0], *clips[:, HISTORY_FRAME_COUNT:]])
