"""The detectors of corrupt counts are independent of scale, and do not report valid speckle."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from models.fiber.diagnostics import count_faults

SEEDS, SCALES = st.integers(0, 10**6), st.sampled_from([1 / 4095, 1, 16])


def make_speckle(rng, frame_count, mean, radius=14, grain_px=1):
    field = ndimage.gaussian_filter(rng.normal(size=(2, frame_count, 32, 32)), (0, 0, grain_px, grain_px), mode="wrap")
    intensity = np.square(field).sum(0)
    is_core = np.hypot(*np.indices((32, 32)) - 15.5) < radius
    return rng.poisson(mean * is_core * intensity / intensity.mean()) + rng.normal(0, 2, intensity.shape)


def to_tensor(frames):
    return torch.from_numpy(frames).float()


@given(SEEDS, SCALES, st.sampled_from([4, 11, 96]), st.sampled_from([0, 1, 20, 3000]), st.sampled_from([14, 99]))
def test_detectors_valid_speckle_report_no_fault(seed, scale, frame_count, mean, radius):
    rng = np.random.default_rng(seed)
    frames = make_speckle(rng, frame_count, mean, radius, rng.choice([0, 1, 3])).round()
    frames[:, rng.random((32, 32)) < 0.01] = 65535
    for variant in (frames, frames.clip(min=0), frames + 100):
        assert count_faults.find_speckle_clip_level(list(to_tensor(variant * scale))) is None
        assert not count_faults.has_wraparound(to_tensor(variant * scale))
        assert count_faults.estimate_dark_excess(to_tensor(variant * scale), mean**2 / (mean**2 + mean + 4)) < 0.1


@given(SEEDS, SCALES, st.sampled_from([900, 4000, 50_000]), st.sampled_from([0, 0.03]), st.sampled_from([0, 8]))
def test_clip_level_any_scale_is_proportional_to_counts(seed, scale, mean, gain_deviation, dark_noise):
    rng = np.random.default_rng(seed)
    frames = make_speckle(rng, 96, mean).round().clip(max=4095)
    frames = to_tensor((frames - rng.normal(0, dark_noise, frames.shape)) * rng.normal(1, gain_deviation, (32, 32)))
    assert count_faults.find_speckle_clip_level(list(frames * scale)) == pytest.approx(4095 * scale, rel=0.02)
    assert not count_faults.has_wraparound(frames * scale)


@given(SEEDS, SCALES, st.sampled_from([(8, 20), (16, 400), (16, 5000), (32, 400)]))
def test_wraparound_any_unsigned_type_is_detected(seed, scale, camera):
    bits, mean = camera
    assert count_faults.has_wraparound(
        to_tensor(make_speckle(np.random.default_rng(seed), 4, mean).round() % 2**bits * scale)
    )


@given(SEEDS, SCALES, st.floats(0.3, 1.5), st.sampled_from([-np.inf, 0]))
def test_dark_excess_any_scale_is_relative_to_speckle(seed, scale, excess, floor):
    frames = (make_speckle(np.random.default_rng(seed), 11, 1000) - 1000 * excess).clip(min=floor)
    assert count_faults.estimate_dark_excess(to_tensor(frames * scale), 0.999) == pytest.approx(excess, rel=0.3)


@given(SEEDS, st.sampled_from([2, 4]), st.sampled_from([1000, 4000, 50_000]))
def test_wraparound_large_clipped_grains_are_not_reported(seed, frame_count, mean):
    frames = make_speckle(np.random.default_rng(seed), frame_count, mean, grain_px=3).clip(max=4095)
    assert not count_faults.has_wraparound(to_tensor(frames))
