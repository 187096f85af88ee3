"""The camera's pixel layout and fixed gain pattern, estimated from frames of random masks.

Shapes: K frames of H × W camera pixels, passed as a sequence of (B, H, W) batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from models.fiber.preprocessing import speckle_statistics
from models.fiber.preprocessing.speckle_statistics import compute_core_brightness, measure_neighbour_correlation

MOSAIC_PERIOD = 2
MIN_MOSAIC_EXCESS = 0.05  # correlation at two pixels minus that at one; a single field's sidelobes stay under 0.02
PAIR_VARIANCE = 0.05  # of the correlation of two unrelated pixels, which with few inputs does not average out
MIN_GAIN_DEVIATION = 0.02  # a smaller fixed pattern changes the speckle correlation by under 0.001
MIN_MOSAIC_GAIN_RATIO = 1.15
MIN_GAIN = 0.05  # dividing by less would only amplify noise


@dataclass(frozen=True)
class SensorLayout:
    """How the camera's pixels sample the optical field."""

    period: int  # pixels between neighbours that sample the same field: 2 under a polariser mosaic, otherwise 1
    has_correlated_neighbours: bool


def detect_layout(batches: Sequence[Tensor], envelope: Tensor) -> SensorLayout:
    """Classify the sensor by the correlation of nearby pixels across frames, which no fixed gain changes.

    `envelope` is the (H, W) mean speckle intensity. Within one field the correlation falls with distance, so a
    higher correlation at two pixels than at one identifies a mosaic.
    """
    smoothed = torch.nn.functional.avg_pool2d(envelope[None], 3, 1, 1, count_include_pad=False)[0]
    pixels = speckle_statistics.sample_pixels(smoothed >= 0.3 * compute_core_brightness(smoothed), MOSAIC_PERIOD)
    offsets = (0, 1), (1, 0), (1, 1)
    near = [measure_neighbour_correlation(batches, pixels, offset) for offset in offsets]
    far = [measure_neighbour_correlation(batches, pixels, (MOSAIC_PERIOD * y, MOSAIC_PERIOD * x)) for y, x in offsets]
    noise = ((1 / sum(map(len, batches)) + PAIR_VARIANCE) / max(len(pixels), 1)) ** 0.5
    if max(second - first for first, second in zip(near, far, strict=True)) > MIN_MOSAIC_EXCESS + 4 * noise:
        return SensorLayout(MOSAIC_PERIOD, has_correlated_neighbours=True)
    threshold = speckle_statistics.MIN_NEIGHBOUR_CORRELATION + 2 * noise
    return SensorLayout(1, has_correlated_neighbours=min(near[:2]) >= threshold)


def find_responsive_pixels(batches: Sequence[Tensor], suspects: Tensor, period: int) -> Tensor:
    """Return (H, W) booleans for the `suspects` whose counts follow their neighbours', and so differ only in gain."""
    y, x = suspects.nonzero(as_tuple=True)
    offsets = period * y.new_tensor([[0, -1, 1, 0, 0], [0, 0, 0, -1, 1]])
    near_y, near_x = y[:, None] + offsets[0], x[:, None] + offsets[1]
    is_inside = (near_y >= 0) & (near_y < len(suspects)) & (near_x >= 0) & (near_x < suspects.shape[1])
    series = torch.cat([batch[:, near_y * is_inside, near_x * is_inside] for batch in batches]) * is_inside
    series = torch.nn.functional.normalize(series - series.mean(0), dim=0, eps=1e-30)
    correlation = torch.cosine_similarity(series[..., 0], series[..., 1:].sum(2), dim=0)
    return torch.zeros_like(suspects).index_put_((y, x), correlation > 3 / len(series) ** 0.5)


def list_sublattices(period: int) -> list[tuple[slice, slice]]:
    """Return the y and x slices of each of a mosaic's `period`² sublattices."""
    return [(slice(y, None, period), slice(x, None, period)) for y, x in product(range(period), repeat=2)]


def estimate_mosaic_gain(mean: Tensor) -> Tensor:
    """Return the (H, W) relative gain of a 2 × 2 colour filter array from the mean frame, or ones if there is none."""
    gain, sublattices = torch.ones_like(mean), list_sublattices(MOSAIC_PERIOD)
    height, width = (side - side % MOSAIC_PERIOD for side in mean.shape)
    cells = torch.stack([mean[:height, :width][sublattice].flatten() for sublattice in sublattices])
    cell_mean = cells.mean(0).clamp(min=0)
    ratios = (cells / cell_mean)[:, cell_mean >= 0.3 * compute_core_brightness(cell_mean)]
    medians = ratios.nanmedian(1).values
    # The ratios' scatter prevents a false mosaic among a few large detectors whose means differ by chance.
    standard_error = (ratios - medians[:, None]).abs().nanmedian() * 2 / max(ratios.shape[1], 1) ** 0.5
    if medians.max() > MIN_MOSAIC_GAIN_RATIO * medians.min() + 4 * standard_error:
        for sublattice, median in zip(sublattices, medians / medians.mean(), strict=True):
            gain[sublattice] = median.clamp(min=MIN_GAIN)
    return gain


def estimate_pixel_gain(images: Tensor, filtered: Tensor, frame_count: int) -> Tensor:
    """Return the (H, W) relative gain that binning would lose, or ones if noise explains it.

    `images` is (2, H, W): the mean of `frame_count` frames, and one frame. `filtered` is the same after binning and
    expanding. Speckle passes through that unchanged, so what the mean loses is the pixels' own gain.
    """
    is_bright = filtered[0] > 0.2 * compute_core_brightness(filtered[0].clamp(min=0))
    residual = ((images - filtered) / filtered[0]).where(is_bright, 0)
    deviation, frame_deviation = residual[:, is_bright].abs().nanmedian(1).values.tolist()
    if deviation > max(MIN_GAIN_DEVIATION, 3 * frame_deviation / frame_count**0.5):
        return (1 + residual[0]).clamp(min=MIN_GAIN)
    return torch.ones_like(images[0])
