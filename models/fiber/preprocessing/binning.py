"""The map from camera pixels to the Model's grid: interpolate bad pixels, crop, bin to 2.4 pixels per grain.

The sublattices of a polariser mosaic sample different fields. On the grid they are separate tiles with a dark gap
between them, so that each is modelled like a core of its own. Shapes: K or B frames, H × W camera pixels, h × w grid
pixels.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from models.core.cosine_transform import create_resampling
from models.fiber.preprocessing import sensor, speckle_statistics
from models.fiber.preprocessing.pixel_statistics import filter_median
from models.fiber.preprocessing.sensor import SensorLayout, find_responsive_pixels, list_sublattices
from models.fiber.preprocessing.speckle_statistics import compute_core_brightness, estimate_band_from_batches

GRID_BAND = 0.21  # the field's band on the grid, in cycles per pixel; derived: the intensity's is under Nyquist
STUCK_CONTRAST = 0.05  # standard deviation over mean, below which a detector counts as stuck
MAX_UNBINNED_SIDE = 20  # pixels; binning fewer would save nothing
TILE_GAP = 4  # pixels of the grid: more than a grain


@dataclass(frozen=True)
class Binning:
    """A separable resampling that keeps the low frequencies of a cosine transform.

    Unlike summing blocks of pixels, it does not blur any field that the fiber can transmit, and it allows any ratio.
    """

    bad_pixels: Tensor  # (H, W) booleans: hot, stuck or flickering pixels
    row_weights: Tensor  # (h, H) weights of the camera's rows in each of the grid's
    column_weights: Tensor  # (w, W)
    gain: Tensor | None = None  # (H, W) fixed relative gain of the pixels, if it is not uniform
    period: int = 1  # of the mosaic; the grid has this many tiles along each axis

    @staticmethod
    def from_speckle(frames: Tensor | Sequence[Tensor], dark: Tensor | None = None) -> "Binning":
        """Estimate the binning from (K, H, W) `frames` of random masks, or batches of them. A few dozen suffice.

        `dark` is the (H, W) dark frame that was subtracted. That hid its hot pixels, which reappear at any other
        exposure. Raises NoSpeckleError if the frames have no illuminated area.
        """
        batches = [frames] if isinstance(frames, Tensor) else frames
        moments = torch.stack(_compute_moments(batches))
        layout = sensor.detect_layout(batches, moments[:2].amin(0).clamp(min=0))
        period, gain = layout.period, torch.ones_like(moments[0])
        if period == 1 and layout.has_correlated_neighbours:
            gain = sensor.estimate_mosaic_gain(moments[0])
        moments /= gain
        bad_pixels = _detect_bad_pixels(batches, moments, dark, layout)
        mean, std = _interpolate_pixels(moments[:2], bad_pixels, period)
        is_filled = speckle_statistics.is_frame_filled(batches, mean, std)
        core_mask = speckle_statistics.find_illuminated_area(torch.minimum(std, mean).clamp(min=0), is_filled=is_filled)
        spans = _find_spans(core_mask, period)
        ratio = math.inf
        if layout.has_correlated_neighbours:
            brightest = max(list_sublattices(period), key=lambda sublattice: float(std[*spans][sublattice].sum()))
            corrected = (_interpolate_pixels(batch / gain, bad_pixels, period) for batch in batches)
            crops = (batch[:, *spans][:, *brightest] for batch in corrected)
            ratio = estimate_band_from_batches(mean[*spans][brightest], crops) / GRID_BAND
        axes = zip(spans, core_mask.shape, strict=True)
        rows, columns = (_build_tiled_axis(span, side, ratio, period, bad_pixels.device) for span, side in axes)
        binning = Binning(bad_pixels, rows, columns, None, period)
        images = torch.cat([mean[None], _interpolate_pixels(batches[0][:1] / gain, bad_pixels, period)])
        filtered = binning.expand_images(binning.reduce_images(images))
        gain *= sensor.estimate_pixel_gain(images, filtered, sum(map(len, batches)))
        return binning if bool((gain == 1).all()) else replace(binning, gain=gain)

    @staticmethod
    def create_identity(shape: tuple[int, int], device: torch.device) -> "Binning":
        """Return the binning whose grid is the camera's `shape` itself."""
        rows, columns = (torch.eye(side, device=device) for side in shape)
        return Binning(torch.zeros(shape, dtype=torch.bool, device=device), rows, columns)

    @staticmethod
    def from_state(state: Mapping[str, Tensor]) -> "Binning":
        """Return the binning that `get_state` gave `state` for."""
        arrays = state["binning.bad"], state["binning.rows"], state["binning.columns"], state.get("binning.gain")
        return Binning(*arrays, int(state.get("binning.period", 1)))

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors by their stored keys."""
        state = {"bad": self.bad_pixels, "rows": self.row_weights, "columns": self.column_weights, "gain": self.gain}
        state["period"] = self.row_weights.new_tensor(self.period, dtype=torch.int64)
        return {f"binning.{key}": value for key, value in state.items() if value is not None}

    @property
    def shape(self) -> tuple[int, int]:
        """The (h, w) of the grid."""
        return len(self.row_weights), len(self.column_weights)

    @property
    def pitch(self) -> tuple[float, float]:
        """Camera pixels between neighbouring pixels of the grid, in y and in x."""
        return self.period * _compute_pitch(self.row_weights), self.period * _compute_pitch(self.column_weights)

    @property
    def pixel_area(self) -> float:
        """Camera pixels in one pixel of the grid."""
        return _compute_pitch(self.row_weights) * _compute_pitch(self.column_weights)

    @property
    def frame_area(self) -> float:
        """The area of the camera's whole frame, in pixels of the grid."""
        return self.bad_pixels.numel() / self.pixel_area

    def interpolate_bad_pixels(self, frames: Tensor) -> Tensor:
        """Return (B, H, W) `frames` with each bad pixel replaced by the mean of its valid neighbours."""
        if self.gain is None:
            return _interpolate_pixels(frames, self.bad_pixels, self.period)
        return _interpolate_pixels(frames / self.gain, self.bad_pixels, self.period).mul_(self.gain)

    def reduce_images(self, images: Tensor) -> Tensor:
        """Resample (B, H, W) `images` to (B, h, w), in the same units."""
        return self.row_weights @ images @ self.column_weights.T

    def reduce_frames(self, frames: Tensor) -> Tensor:
        """Reduce (B, H, W) counts to the grid, with the pixels' gain divided out."""
        return self.reduce_images(frames if self.gain is None else frames / self.gain)

    def expand_images(self, images: Tensor) -> Tensor:
        """Resample (B, h, w) `images` to (B, H, W) counts, with the pixels' gain applied and zeros outside the crop."""
        frames = self.row_weights.T @ (images * self.pixel_area) @ self.column_weights
        return frames if self.gain is None else frames.mul_(self.gain)

    def interleave_tiles(self, images: Tensor) -> Tensor:
        """Reorder (..., h, w) images of the grid as on the camera, without gaps. With no mosaic nothing changes."""
        if self.period == 1:
            return images
        rows, columns = (_sort_by_position(axis) for axis in (self.row_weights, self.column_weights))
        return images[..., rows[:, None], columns]

    def to_camera_circle(self, row: float, column: float, radius: float) -> tuple[float, float, float]:
        """Convert a circle on the grid, with its tiles interleaved, to (y, x, radius) in camera pixels."""
        axes = (self.row_weights, row), (self.column_weights, column)
        y, x = (int(axis.any(0).nonzero()[0]) + (index + 0.5) * _compute_pitch(axis) - 0.5 for axis, index in axes)
        return y, x, radius * min(_compute_pitch(self.row_weights), _compute_pitch(self.column_weights))


def _compute_pitch(axis: Tensor) -> float:
    """Return the camera pixels for each grid pixel, from the weights of one `axis`."""
    return int(axis.any(0).sum()) / int(axis.any(1).sum())


def _sort_by_position(axis: Tensor) -> Tensor:
    """Return the indices of the grid's pixels along one axis, without gaps, in the order of their camera positions."""
    used = axis.any(1).nonzero()[:, 0]
    return used[axis[used].argmax(1).argsort(stable=True)]


def _find_spans(core_mask: Tensor, period: int) -> list[slice]:
    """Return the y and x ranges that hold the (H, W) `core_mask` with a margin. Each starts on a mosaic cell."""
    spans = []
    for reduced_axis in (1, 0):
        indices = core_mask.any(reduced_axis).nonzero()
        first, last = int(indices[0]), int(indices[-1])
        margin = 2 + (last - first) // 20
        start, stop = max(first - margin, 0), last + 1 + margin
        spans.append(slice(start - start % period, min(stop + stop % period, core_mask.shape[1 - reduced_axis])))
    return spans


def _build_tiled_axis(span: slice, pixel_count: int, ratio: float, period: int, device: torch.device) -> Tensor:
    """Return the (grid pixels, `pixel_count`) weights of one axis: a tile for each offset in the mosaic's `period`."""
    blocks = []
    for offset in range(period):
        positions = torch.arange(span.start + offset, span.stop, period, device=device)
        weights = _build_resampling(len(positions), ratio, device)
        blocks.append(weights.new_zeros(len(weights), pixel_count).index_copy_(1, positions, weights))
        blocks.append(weights.new_zeros(TILE_GAP, pixel_count))
    return torch.cat(blocks[:-1])


def _build_resampling(count: int, ratio: float, device: torch.device) -> Tensor:
    """Return (about `count` · `ratio`, `count`) weights, or the identity if resampling would save little."""
    if ratio >= 0.8 or count <= MAX_UNBINNED_SIDE:
        return torch.eye(count, device=device)
    output_count = min(count, max(12, math.ceil(count * ratio)))
    return create_resampling(output_count, count, output_count, device) * math.sqrt(output_count / count)


def find_bad_pixels(frames: Tensor) -> Tensor:
    """Return (H, W) booleans for the bad pixels of a few dozen (K, H, W) `frames` of random masks."""
    return _detect_bad_pixels([frames], torch.stack(_compute_moments([frames])), None, SensorLayout(1, True))


def _detect_bad_pixels(batches: Sequence[Tensor], moments: Tensor, dark: Tensor | None, layout: SensorLayout) -> Tensor:
    """Return (H, W) booleans from the (3, H, W) `moments` of `batches`. An unusual gain alone is not a fault."""
    mean, std = moments[0], moments[1]
    masks = torch.zeros_like(moments, dtype=torch.bool)
    for sublattice in list_sublattices(layout.period):
        sublattice_dark = None if dark is None else dark.expand_as(mean)[sublattice]
        masks[:, *sublattice] = _compare_with_neighbours(moments[:, *sublattice], sublattice_dark)
    is_offset, is_outlier, is_hot = masks[0], masks[1], masks[2]
    if not layout.has_correlated_neighbours:  # each detector is tested alone; a dead one is just dark
        return is_hot | (is_offset & (std < STUCK_CONTRAST * mean))
    is_brighter = std > 1.5 * _filter_median(std, 5)  # with static light, a higher gain looks like an offset
    suspects = is_outlier | (is_offset & is_brighter)
    return is_hot | ((is_offset | is_outlier) & ~find_responsive_pixels(batches, suspects, layout.period))


def _compute_moments(batches: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pixel's mean, standard deviation and minimum, without a copy of all frames at once."""
    frames = [frame for batch in batches for frame in batch]
    mean = reduce(torch.add, frames) / len(frames)
    squares = reduce(torch.add, ((frame - mean).square_() for frame in frames))
    return mean, (squares / (len(frames) - 1)).sqrt(), reduce(torch.minimum, frames)


def _compare_with_neighbours(moments: Tensor, dark: Tensor | None) -> Tensor:
    """Return (3, H, W) booleans: pixels with an offset, with too low or high a variance, and hot pixels."""
    mean, std, minimum = moments
    median_std = _filter_median(std, 3)
    brightness = compute_core_brightness(torch.minimum(median_std, _filter_median(mean, 3)).clamp(min=0))
    # A spot of unmodulated light also has an offset, but it fluctuates more than its surround.
    excess_std = (std - _filter_median(std, 5)).clamp(min=0)
    is_offset = minimum - _filter_median(minimum, 5) > 0.3 * brightness + median_std * 0.5 + 3 * excess_std
    is_hot = torch.zeros_like(is_offset) if dark is None else find_hot_pixels(dark, brightness)
    is_stuck = (std < 0.2 * median_std) & (median_std > 0.2 * brightness)
    return torch.stack([is_offset, is_stuck | (std > 4 * median_std + 0.3 * brightness), is_hot])


def find_hot_pixels(dark: Tensor, speckle_level: float) -> Tensor:
    """Return booleans for the pixels of a `dark` frame that are far above their neighbours.

    The threshold scales with `speckle_level`, the mean counts of speckle.
    """
    excess = dark - _filter_median(dark, 5)
    return excess > 0.2 * speckle_level + 10 * excess.abs().median()


def _filter_median(image: Tensor, size: int) -> Tensor:
    return torch.from_numpy(filter_median(image.cpu().numpy(), size)).to(image.device)


def _interpolate_pixels(frames: Tensor, bad_pixels: Tensor, period: int) -> Tensor:
    row, column = bad_pixels.nonzero(as_tuple=True)
    offsets = period * torch.tensor([[-1, 1, 0, 0], [0, 0, -1, 1]], device=bad_pixels.device)
    near_row = (row[:, None] + offsets[0]).clamp(0, bad_pixels.shape[0] - 1)
    near_column = (column[:, None] + offsets[1]).clamp(0, bad_pixels.shape[1] - 1)
    is_valid = ~bad_pixels[near_row, near_column]
    result = frames.clone()
    result[:, row, column] = (frames[:, near_row, near_column] * is_valid).sum(2) / is_valid.sum(1).clamp(min=1)
    return result
