"""Several incoherent channels: counting them, fitting them, and every step that uses the fit."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.core.compute import join_complex, sample_normal
from models.fiber.mask_optimization.unrolled import ProjectionLoss
from models.fiber.preprocessing.channel_statistics import estimate_channels
from models.fiber.transmission.operator import Transmission
from tests.support.simulated_bench import CPU_FLOAT32, create_tiny_bench, generate_spot_targets

CPU = torch.device("cpu")


def sample_speckle(amplitudes, reference=0.0):
    """Return frames that sum one independent speckle for each of `amplitudes`. The first has a static `reference`."""
    fields = join_complex(sample_normal(2, len(amplitudes), 96, 24, 24, seed=0, device=CPU)) / 2**0.5
    fields[0] += reference
    return (fields.abs() * torch.tensor(amplitudes)[:, None, None, None]).square().sum(0)


def create_two_channel_lab(second_fraction=1.0):
    """Return a Lab whose frames add the speckle of two tiny fibers, and the two fibers."""
    rigs = create_tiny_bench(), create_tiny_bench(seed=1)

    def measure(masks, exposure):
        return (rigs[0].measure(masks, exposure) + second_fraction * rigs[1].measure(masks, exposure)) / 2

    return rigs[0].lab(measure, bench={"batch": 16}), rigs


@pytest.mark.parametrize(
    ("amplitudes", "reference", "background", "expected"),
    [([1], 0, 0, 1), ([1, 1], 0, 0, 2), ([1, 1, 1], 0, 0, 3), ([1, 0.3], 0, 0, 1), ([1], 0, 0.6, 1), ([1], 1.5, 0, 1)],
)
def test_estimate_channels_counts_only_strong_incoherent_fields(amplitudes, reference, background, expected):
    assert estimate_channels(sample_speckle(amplitudes, reference) + background, 1).strong_count == expected


@given(st.integers(0, 1000), st.integers(1, 3))
def test_projection_loss_any_channel_count_has_autograd_gradient(seed, channel_count):
    matrix = join_complex(sample_normal(2, 10, channel_count, 12, seed=seed, device=CPU))
    loss = ProjectionLoss(Transmission.from_matrix(matrix, 16, (3, 3), CPU_FLOAT32, 0.1), 0.01)
    phases = sample_normal(2, 9, seed=seed + 1, device=CPU).requires_grad_()
    targets = loss.normalize_targets(sample_normal(2, 12, seed=seed + 2, device=CPU).square())
    value, gradient, _ = loss.evaluate_phases(phases, targets)
    torch.testing.assert_close(gradient, torch.autograd.grad(value.sum(), phases)[0], atol=1e-4, rtol=1e-3)


def test_two_equal_channels_calibrate_control_focus_recover_and_refit():
    lab, rigs = create_two_channel_lab()
    result = lab.calibrate("run")
    assert (result.converged, result.ended, result.channels) == (True, "goal", 2)
    control = lab.control("run", generate_spot_targets(2), rounds=2)
    assert control.measured_correlation == pytest.approx(control.predicted_correlation, abs=0.03)
    focus = lab.focus("run", 9, 9)
    assert focus.measured_enhancement > 0.4 * focus.theoretical_enhancement  # about half, as only one channel focuses
    for rig in rigs:
        rig.bend(0.8)
    assert lab.verify("run").fiber == "moved"
    assert lab.recover("run").held_out_correlation > 0.88
    assert lab.refit("run").channels == 2
    assert lab.verify("run").likeness > 0.9  # the learned deformation follows the new fit's mixture of the channels


def test_weak_second_channel_is_added_by_held_out_frames():
    lab, rigs = create_two_channel_lab(0.3)
    result = lab.calibrate("run", 300)
    assert result.channels == 2
    masks = np.random.default_rng(0).uniform(0, 2 * np.pi, (20, 9, 9)).astype(np.float32)
    stacks = *(rig.light(masks) for rig in rigs), lab.predict_frames("run", masks)
    first, second, predicted = ((frames - frames.mean(0)).ravel() for frames in stacks)
    assert np.corrcoef(predicted, first + 0.3 * second)[0, 1] > np.corrcoef(predicted, first)[0, 1]
