"""Per-pixel moments and median filters. On megapixel frames they are far faster than torch's and scipy's."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

Image = NDArray[np.floating[Any]]
MIN_LOOP_PIXELS = 2**15  # of a frame, from which a loop over frames is faster than the strided reduction of torch
MAX_CHUNK_VALUES = 2**18  # of a temporary array, so that it stays in the cache


def compute_std_mean(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's standard deviation and mean over (K, ...) `frames`, as `torch.std_mean(frames, 0)` does."""
    if not frames.is_cpu or frames[0].numel() < MIN_LOOP_PIXELS:
        return torch.std_mean(frames, 0)
    # Summing differences from the first frame makes a constant pixel's standard deviation exactly 0.
    mean = reduce(Tensor.add_, (frame - frames[0] for frame in frames)).div_(len(frames)).add_(frames[0])
    squares = reduce(Tensor.add_, ((frame - mean).square_() for frame in frames))
    return squares.div_(len(frames) - 1).sqrt_(), mean


def filter_median(image: Image, size: int) -> Image:
    """Return the median of each pixel's `size` × `size` neighbourhood in an (H, W) `image`, whose edges repeat."""
    padded, row_count = np.pad(image, size // 2, "edge"), max(1, MAX_CHUNK_VALUES // (size**2 * image.shape[1]))
    bands = (padded[start : start + row_count + size - 1] for start in range(0, len(image), row_count))
    return np.concatenate([_filter_by_network(band) if size == 3 else _filter_by_sorting(band, size) for band in bands])


def _filter_by_network(padded: Image) -> Image:
    """Return the 3 × 3 medians: the median of the columns' highest minimum, median median and lowest maximum."""
    rows = padded[:-2], padded[1:-1], padded[2:]
    by_column = reduce(np.minimum, rows), _compute_median(*rows), reduce(np.maximum, rows)
    minima, medians, maxima = ((values[:, :-2], values[:, 1:-1], values[:, 2:]) for values in by_column)
    return _compute_median(reduce(np.maximum, minima), _compute_median(*medians), reduce(np.minimum, maxima))


def _filter_by_sorting(padded: Image, size: int) -> Image:
    windows = sliding_window_view(padded, (size, size))
    return np.sort(windows.reshape(*windows.shape[:2], -1))[..., size**2 // 2].copy()


def _compute_median(a: Image, b: Image, c: Image) -> Image:
    return np.asarray(np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c)))
