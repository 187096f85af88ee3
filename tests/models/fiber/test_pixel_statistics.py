"""The fast pixel statistics equal those of scipy and torch."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from models.fiber.preprocessing import pixel_statistics


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("chunk_values", [1, 500, 2**18])
def test_filter_median_equals_scipy(size, chunk_values, monkeypatch):
    monkeypatch.setattr(pixel_statistics, "MAX_CHUNK_VALUES", chunk_values)
    for shape in [(1, 1), (2, 9), (17, 12)]:
        image = np.random.default_rng(0).integers(20, size=shape).astype(np.float32)
        expected = ndimage.median_filter(image, size, mode="nearest")
        assert np.array_equal(pixel_statistics.filter_median(image, size), expected)


def test_compute_std_mean_equals_torch_and_keeps_constant_pixels_exact():
    frames = 10 + torch.randn(7, 200, 210, generator=torch.Generator().manual_seed(0))
    frames[:, 0, 0] = 0.1
    original = frames.clone()
    std, mean = pixel_statistics.compute_std_mean(frames)
    torch.testing.assert_close((std, mean), torch.std_mean(original, 0), rtol=1e-4, atol=0)
    assert torch.equal(frames, original)
