"""The separate illuminated regions of one frame, such as the two images behind a splitter, or the cores of a fiber.

Regions are listed row by row, from the top left. The depth of a pixel is its distance from the nearest dark pixel.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from models.fiber.preprocessing import speckle_statistics
from models.fiber.preprocessing.binning import Binning
from models.fiber.preprocessing.speckle_statistics import NoSpeckleError, find_core_circle

Circle = tuple[float, float, float]  # y, x and radius, in pixels


@dataclass(frozen=True)
class RegionOptions:
    """What counts as a region. The values are empirical."""

    min_brightness: float = 0.15  # of the brightness of all illuminated pixels
    min_radius_px: float = 2.5
    min_relative_radius: float = 0.4  # of the largest region's
    max_saddle_depth: float = 0.7  # between two regions, over the smaller one's radius
    min_covered_fraction: float = 0.6  # of the illuminated area that the circles cover; an irregular area is one region


OPTIONS = RegionOptions()


def find_regions(envelope: Tensor) -> list[Circle]:
    """Return the largest circle in each region of the (H, W) `envelope`. There is at least one."""
    seeds = _find_depth_peaks(envelope)
    if len(seeds) < 2:
        return [find_core_circle(envelope)]
    labels = label_pixels(seeds, envelope)
    return _sort_by_rows([find_core_circle(envelope * (labels == index)) for index in range(len(seeds))])


def label_pixels(regions: list[Circle], image: Tensor) -> Tensor:
    """Return, for each pixel of the (H, W) `image`, the index of the nearest edge of a circle in `regions`."""
    rows, columns = (torch.arange(side, dtype=torch.float32, device=image.device) for side in image.shape)
    return torch.stack([torch.hypot(rows[:, None] - y, columns - x) - radius for y, x, radius in regions]).argmin(0)


def locate_regions(envelope: Tensor, binning: Binning) -> list[Circle]:
    """Return the regions of an `envelope` on the grid of `binning`, in camera pixels. A mosaic's tiles are merged."""
    envelope = binning.interleave_tiles(envelope[None])
    if binning.period > 1:  # an analyser that passes little light must not leave holes in the core
        envelope = torch.nn.functional.avg_pool2d(envelope, 3, 1, 1, count_include_pad=False)
    return [binning.to_camera_circle(*circle) for circle in find_regions(envelope[0])]


def estimate_modes_per_region(frames: Tensor, binning: Binning) -> int:
    """Return the mean mode count of a region, from (K, grid) `frames` of random masks. Raises NoSpeckleError.

    All regions, and all tiles of a sensor mosaic, share one input side, so their modes do not add.
    """
    region_count = len(locate_regions(speckle_statistics.estimate_envelope(frames), binning))
    return speckle_statistics.estimate_mode_count(frames) // (region_count * binning.period**2)


def _find_depth_peaks(envelope: Tensor) -> list[Circle]:
    """Return the local maxima of the depth that a low saddle separates, or none if the area is irregular."""
    try:
        is_illuminated = speckle_statistics.find_illuminated_area(envelope, OPTIONS.min_brightness).cpu().numpy()
    except NoSpeckleError:
        return []
    depth: NDArray[np.float64] = np.asarray(ndimage.distance_transform_edt(np.pad(is_illuminated, 1)))[1:-1, 1:-1]
    min_radius = max(OPTIONS.min_radius_px, OPTIONS.min_relative_radius * depth.max())
    peaks, is_visited, labels = list[Circle](), np.zeros(depth.shape, bool), np.zeros(depth.shape, np.int32)
    while (radius := (unvisited := depth * ~is_visited).max()) >= min_radius:
        ndimage.label(depth > OPTIONS.max_saddle_depth * radius, np.ones((3, 3)), output=labels)
        component = labels == labels.flat[unvisited.argmax()]
        if not is_visited[component].any():
            y, x = np.argwhere(component).mean(0)
            peaks.append((float(y), float(x), float(radius)))
        is_visited |= component
    covered_area = math.pi * sum(radius**2 for _, _, radius in peaks)
    return peaks if covered_area >= OPTIONS.min_covered_fraction * is_illuminated.sum() else []


def _sort_by_rows(circles: list[Circle]) -> list[Circle]:
    """Return `circles` from left to right in each row. A row holds the centres that are level with its top circle."""
    rows: list[list[Circle]] = []
    for circle in sorted(circles):
        if not rows or circle[0] > rows[-1][0][0] + rows[-1][0][2]:
            rows.append([])
        rows[-1].append(circle)
    return [circle for row in rows for circle in sorted(row, key=lambda circle: circle[1])]
