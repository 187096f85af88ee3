"""Crop and bin speckle patterns to the grid on which a compressive image is reconstructed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from app.errors import LabError
from app.files.formats.frames import FrameStream
from app.files.resource_limits import check_free_memory
from drivers.types import AnyArray, Real, Shape

MAX_UNBINNED_PIXELS, MAX_GRID_PIXELS = 96**2, 512**2  # smaller frames are neither cropped nor binned
SOLVER_BYTES_PER_PIXEL = 40  # for each pixel of each pattern
MIN_RELATIVE_VARIATION = 0.03  # fraction of the largest variation, below which a row or column is dark; empirical
GRAIN_SAMPLE_COUNT = 8  # frame differences from which the grain size is estimated


@dataclass(frozen=True)
class PatternGrid:
    """A grid of `shape` bins of `bin_px` × `bin_px` pixels, whose top left is at `corner` in a frame of `frame_shape`.

    The field names are keys in a run's patterns.h5.
    """

    frame_shape: Shape
    corner: Shape
    shape: Shape
    bin_px: int

    def bin_frames(self, frames: Real) -> Real:
        """Crop the (B, H, W) `frames`, and return the (B, h, w) sums over each bin."""
        cropped = frames[:, self._window[0], self._window[1]]
        rows = cropped[:, :: self.bin_px].copy()
        for offset in range(1, self.bin_px):
            offset_rows = cropped[:, offset :: self.bin_px]
            rows[:, : offset_rows.shape[1]] += offset_rows
        return rows if self.bin_px == 1 else np.add.reduceat(rows, np.arange(self.shape[1]) * self.bin_px, 2)

    def expand_image(self, image: AnyArray, fill_value: float = 0) -> AnyArray:
        """Upsample the (h, w) `image` to an (H, W) frame, with `fill_value` outside the grid."""
        frame = np.full(self.frame_shape, fill_value, image.dtype)
        window = frame[self._window]
        window[:] = image.repeat(self.bin_px, 0).repeat(self.bin_px, 1)[: window.shape[0], : window.shape[1]]
        return frame

    @property
    def _window(self) -> tuple[slice, slice]:
        (top, left), (height, width) = self.corner, self.shape
        return slice(top, top + height * self.bin_px), slice(left, left + width * self.bin_px)


@dataclass(frozen=True)
class BinnedPatterns:
    """M illumination patterns, and the grid that they were binned to."""

    values: Real  # (M, h, w)
    grid: PatternGrid


def bin_patterns(
    frames: FrameStream, report_progress: Callable[[float], None], grid: PatternGrid | None = None
) -> BinnedPatterns:
    """Read `frames` and bin them to `grid`, which by default is selected from the frames.

    `report_progress` receives fractions from 0 to 1. Raises LabError if the grid exceeds `MAX_GRID_PIXELS`, or if the
    reconstruction would exceed the free memory.
    """
    grid = grid or _select_grid(frames, lambda fraction: report_progress(fraction / 2))
    if (pixel_count := math.prod(grid.shape)) > MAX_GRID_PIXELS:
        cause = f"Cropped and binned as far as the grain size allows, {frames.name} have {pixel_count:,} pixels each"
        raise LabError(f"{cause}, and the limit is {MAX_GRID_PIXELS:,}. Crop them.")
    description = f"{frames.count:,} patterns of {pixel_count:,} pixels"
    check_free_memory(SOLVER_BYTES_PER_PIXEL * frames.count * pixel_count, description, "Use fewer, or crop them.")
    values, count = np.empty((frames.count, *grid.shape), np.float32), 0
    for block in frames.iter_blocks():
        values[count : (count := count + len(block))] = grid.bin_frames(block)
        report_progress(0.5 + count / frames.count / 2)
    return BinnedPatterns(values, grid)


def _select_grid(frames: FrameStream, report_progress: Callable[[float], None]) -> PatternGrid:
    """Crop to the illuminated area, and bin towards `MAX_UNBINNED_PIXELS` as far as the grain size allows."""
    if math.prod(frames.shape) <= MAX_UNBINNED_PIXELS:
        return PatternGrid(frames.shape, (0, 0), frames.shape, 1)
    variation, count, previous, differences = np.zeros(frames.shape, np.float32), 0, None, list[Real]()
    for block in frames.iter_blocks():
        for frame in block:
            if previous is not None:
                variation += np.abs(difference := frame - previous)
                if count % -(-frames.count // GRAIN_SAMPLE_COUNT) == 1:
                    differences.append(difference)
            previous, count = frame, count + 1
        report_progress(count / frames.count)
    # The minimum over adjacent pixels suppresses hot pixels, but not speckle grains, which are wider.
    power = np.square(np.minimum(variation[:, 1:], variation[:, :-1]) / max(variation.max(), 1e-30))
    spans = [_find_illuminated_range(power.mean(1 - axis), side) for axis, side in enumerate(frames.shape)]
    sides = [span.stop - span.start for span in spans]
    max_bin_px = math.ceil((math.prod(sides) / MAX_UNBINNED_PIXELS) ** 0.5)
    bin_px = _select_bin_width(np.stack(differences)[:, spans[0], spans[1]], max_bin_px) if differences else 1
    shape = math.ceil(sides[0] / bin_px), math.ceil(sides[1] / bin_px)
    return PatternGrid(frames.shape, (spans[0].start, spans[1].start), shape, bin_px)


def _find_illuminated_range(profile: Real, side: int) -> slice:
    """Return the range in which `profile` is not dark, widened by a margin and clipped to `side` pixels."""
    indices = np.flatnonzero(profile >= MIN_RELATIVE_VARIATION * profile.max())
    margin = 4 + (indices[-1] - indices[0]) // 16
    return slice(int(max(indices[0] - margin, 0)), int(min(indices[-1] + 2 + margin, side)))


def _select_bin_width(differences: Real, max_bin_px: int) -> int:
    """Return the widest bin, up to `max_bin_px`, across which the (K, H, W) `differences` keep half their covariance.

    The reference is the covariance of adjacent pixels, which unlike the variance contains no camera noise.
    """

    def compute_covariance(lag: int) -> float:
        vertical = float((differences[:, lag:] * differences[:, :-lag]).mean())
        return min(vertical, float((differences[..., lag:] * differences[..., :-lag]).mean()))

    differences = differences / max(np.abs(differences).max(), 1e-30)
    if (neighbour_covariance := compute_covariance(1)) < 0.3 * np.square(differences).mean():
        return 1
    lags = range(min(max_bin_px, min(differences.shape[1:]) // 4), 1, -1)
    return next((lag for lag in lags if compute_covariance(lag) >= neighbour_covariance / 2), 1)
