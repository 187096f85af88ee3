"""Detect repeated trials in a stimulus, so that no repeat of the held-out frames is used for training."""

import numpy as np
from numpy.typing import NDArray

WINDOW_FRAMES = 100  # consecutive frames that must match in a repeat; fewer match by chance under full-field flicker
Checksums = NDArray[np.uint64]  # (T,) one for each frame; equal frames have equal checksums
FrameMask = NDArray[np.bool_]


def measure_unique_frames(checksums: Checksums) -> tuple[int, int]:
    """Return the number of frames that are not repeats, and the index at which they end, from the frames' `checksums`.

    A frame is not a repeat if the window that ends with it occurs for the first time. The index excludes a static image
    at the end, except for half a window.
    """
    first_indices = np.unique(_hash_windows(checksums), return_index=True)[1]
    last_unique = int(first_indices.max())
    stop = len(checksums) if last_unique + WINDOW_FRAMES == len(checksums) else last_unique + 1  # start of the repeats
    changes = np.flatnonzero(checksums[1:stop] != checksums[: stop - 1])
    return len(first_indices) + WINDOW_FRAMES - 1, min(stop, int(changes.max(initial=0)) + WINDOW_FRAMES // 2)


def find_repeated_frames(checksums: Checksums, other_checksums: Checksums) -> FrameMask:
    """Return a (T,) mask of the frames in every window of `checksums` that also occurs in `other_checksums`.

    A window that shows only one static image is not counted as a repeat.
    """
    changes = np.concatenate([[0], np.cumsum(checksums[1:] != checksums[:-1])])
    is_moving = changes[WINDOW_FRAMES - 1 :] > changes[: 1 - WINDOW_FRAMES]
    is_shared = np.isin(_hash_windows(checksums), _hash_windows(other_checksums)) & is_moving
    return np.convolve(is_shared, np.ones(WINDOW_FRAMES)) > 0


def _hash_windows(checksums: Checksums) -> Checksums:
    """Return the (T − WINDOW_FRAMES + 1,) hashes of all windows of consecutive `checksums`."""
    weights = np.random.default_rng(0).integers(2**63, size=WINDOW_FRAMES, dtype=np.uint64)
    return np.asarray(np.convolve(checksums, weights * np.uint64(2) + np.uint64(1), "valid"), np.uint64)
