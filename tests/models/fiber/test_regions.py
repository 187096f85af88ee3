"""The separate illuminated regions of a frame."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from models.fiber.preprocessing.binning import Binning
from models.fiber.preprocessing.regions import estimate_modes_per_region, find_regions, locate_regions
from models.fiber.preprocessing.speckle_statistics import estimate_envelope, find_core_circle
from tests.support.imaging_fixtures import make_speckle

Y, X = np.mgrid[:64, :64]


def render_discs(*discs):
    """Return the noisy envelope of `discs`, each (y, x, radius, brightness)."""
    image = np.max([brightness * (np.hypot(Y - y, X - x) < radius) for y, x, radius, brightness in discs], 0)
    return torch.tensor(ndimage.gaussian_filter(image, 0.7) * np.random.default_rng(0).gamma(50, 1, (64, 64))).float()


@pytest.mark.parametrize(
    "discs",
    [
        [(33, 15, 12, 1.0), (30, 48, 12, 1.0)],
        [(20, 30, 12, 1.0), (44, 30, 12, 1.0)],
        [(30, 20, 12, 1.0), (30, 42, 12, 1.0)],
        [(30, 14, 8, 0.25), (30, 44, 14, 1.0)],
        [(17, 16, 9, 1.0), (14, 46, 9, 1.0), (46, 16, 9, 1.0), (44, 46, 9, 1.0)],
    ],
    ids=["level", "touching", "overlapping", "unequal", "grid"],
)
def test_find_regions_lists_discs_row_by_row(discs):
    regions, expected = np.array(find_regions(render_discs(*discs))), np.array(discs)
    np.testing.assert_allclose(regions[:, :2], expected[:, :2], atol=1)
    np.testing.assert_allclose(regions[:, 2], 0.92 * expected[:, 2], rtol=0.1)  # the circle lies inside the disc


@pytest.mark.parametrize(
    "envelope",
    [
        render_discs((30, 30, 20, 1.0)),
        render_discs((30, 30, 20, 1.0)) * torch.from_numpy(np.hypot(Y - 30, X - 30) > 12),
        render_discs((30, 24, 16, 1.0), (30, 54, 3, 1.0)),
        render_discs((30, 44, 14, 1.0), (30, 12, 10, 0.05)),
        render_discs((30, 30, 99, 1.0))[:20],
        render_discs((30, 26, 14, 1.0), (30, 38, 14, 1.0)),
    ],
    ids=["disc", "ring", "speck", "ghost", "filled", "oval"],
)
def test_find_regions_one_region_keeps_core_circle(envelope):
    assert find_regions(envelope) == [find_core_circle(envelope)]


def test_estimate_modes_per_region_counts_neither_regions_nor_mosaic_tiles():
    def estimate_modes(frames):
        binning = Binning.from_speckle(frames)
        binned = binning.reduce_frames(frames)
        return len(locate_regions(estimate_envelope(binned), binning)), estimate_modes_per_region(binned, binning)

    speckle = torch.from_numpy(make_speckle(96, (64, 64), 5)).float()
    one, two = render_discs((30, 15, 13, 1.0)), render_discs((30, 15, 13, 1.0), (30, 47, 13, 1.0))
    assert estimate_modes(speckle * two) == (2, pytest.approx(estimate_modes(speckle * one)[1], rel=0.15))
    mosaic = speckle.clone()
    for index, (row, column) in enumerate([(0, 1), (1, 0), (1, 1)], 1):
        mosaic[:, row::2, column::2] = speckle.roll(index, 0)[:, row::2, column::2]
    assert estimate_modes(mosaic * one)[0] == 1
