"""Mathematical properties of the field VAE, the unrolled Actor and the control loop."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.fiber_baselines import optimize_masks_with_adam
from models.core.compute import (
    ignore_progress,
    sample_normal,
)
from models.core.control_loop import ControlLoop, SampleBatch
from models.core.metrics import compute_pearson, compute_speckle_correlation
from models.fiber.mask_optimization.unrolled import ProjectionLoss, UnrolledActor
from models.fiber.preprocessing.binning import Binning
from models.fiber.transmission import objective as objective_module
from models.fiber.transmission import phase_retrieval
from models.fiber.transmission.encoder import FrameEncoder, LatentPosterior, encode_latent
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.gauge import estimate_phase_gauge
from models.fiber.transmission.objective import ElboObjective
from tests.support.simulated_bench import (
    CPU_FLOAT32,
    FULL_SCALE,
    SimulatedBench,
    measure_random_probes,
    render_spot_targets,
    train_fiber_model,
)

CPU = torch.device("cpu")
SEEDS = st.integers(0, 10_000)


@pytest.fixture(scope="module")
def model():
    return train_fiber_model(measure_random_probes(SimulatedBench(), 240), CPU_FLOAT32)[0]


@pytest.fixture(scope="module")
def underdetermined_model():
    """A Model fitted to so few frames that some input directions were never probed."""
    return train_fiber_model(measure_random_probes(SimulatedBench(), 120), CPU_FLOAT32)[0]


@given(SEEDS, st.floats(0.01, 100), st.floats(-10, 10))
def test_pearson_any_gain_and_offset_matches_numpy(seed, gain, offset):
    a, b = sample_normal(2, 1, 5, 6, seed=seed, device=CPU)
    assert float(compute_pearson(gain * a + offset, b)) == pytest.approx(
        np.corrcoef(a.ravel(), b.ravel())[0, 1], abs=1e-3
    )
    assert compute_pearson(0 * a, b) == 0


@given(SEEDS)
def test_speckle_correlation_shared_envelope_is_ignored(seed):
    a, b, envelope = sample_normal(3, 4, 9, 9, seed=seed, device=CPU)
    assert compute_speckle_correlation(a + 9 * envelope[0], b + 9 * envelope[0]) == pytest.approx(
        compute_speckle_correlation(a, b), abs=1e-4
    )


@given(SEEDS, st.floats(0.1, 100))
def test_encoder_any_beta_maximizes_elbo(seed, beta):
    residual, *slopes = sample_normal(3, 1, 20, seed=seed, device=CPU)
    slopes, precision = torch.stack(slopes, 1), torch.full((1, 20), 0.5)
    q = encode_latent(residual, slopes, precision, beta)
    mean, covariance = q.mean.requires_grad_(), q.covariance.requires_grad_()
    squares = (residual - (mean[:, None] @ slopes)[:, 0]).square() + (slopes * (covariance @ slopes)).sum(1)
    ((precision * squares).sum() / 2 + beta * LatentPosterior(mean, covariance).divergence).backward()
    assert mean.grad.abs().max() < 1e-3
    assert covariance.grad.abs().max() < 1e-3


def create_objective(model):
    """Return the coordinates, the weights and the ELBO of `model` on its own probes, with no invalid pixels."""
    space = model._create_space(model._probes, None, 1e-3, ignore_progress)
    weights, data = space.input_space.compute_weights(model.matrix), model._probes
    encoder = FrameEncoder(model.basis, model.matrix, model.setup, model.get_latent_prior())
    data, bad_pixels = replace(data, clipped=data.clipped & False), model.envelope < 0
    return space, weights, ElboObjective(space, weights, encoder, data, bad_pixels)


def test_elbo_step_follows_autograd_gradient(model, monkeypatch):
    space, weights, objective = create_objective(model)
    monkeypatch.setattr(objective_module, "OPTIONS", replace(objective_module.OPTIONS, step_size=1, prior_weight=0))
    direction = objective.take_step(weights.clone(), torch.ones(()))[0] - weights
    fields = model.basis.functions.expand(space.input_space.forward(weights.requires_grad_()))
    amplitude = model.basis.functions.pad_values((fields.square().sum((0, 2)) + objective.sensor.offset).sqrt())
    delta = float(objective._max_residual.max())
    torch.nn.functional.huber_loss(amplitude, objective._amplitude.float(), reduction="sum", delta=delta).backward()
    torch.testing.assert_close(direction, -weights.grad, atol=1e-4, rtol=1e-3)


def test_latent_fluctuating_laser_correlates_with_power():
    samples = measure_random_probes(SimulatedBench(), 430)
    laser = 1 + 0.1 * sample_normal(430, seed=0, device=CPU)
    flickering = SampleBatch(samples.inputs, samples.outputs * laser[:, None, None], samples.exposure)
    model, held_out = train_fiber_model(flickering, CPU_FLOAT32)
    z = model.encode_frames(model._probes, model.get_latent_prior()).z
    assert compute_pearson(z[None, :, 0], laser[None, :-30]) > 0.9
    assert model.score_prediction(held_out) > 0.95


def test_phase_gauge_vortex_is_removed(model):
    y, x = (model.core_mask.nonzero() - torch.tensor([10.3, 14.6])).T
    fields = model.basis.functions.expand_complex(model.matrix[:-1])[:, 0]
    twisted = fields * torch.complex(x, y).sgn()
    rotation, max_slope = estimate_phase_gauge(twisted, model.core_mask, torch.ones(len(x), dtype=torch.bool))
    overlap = [
        abs(torch.vdot(f.flatten(), fields.flatten())) / fields.norm() ** 2 for f in (twisted, twisted * rotation)
    ]
    assert max_slope > 1
    assert overlap[0] < 0.5
    assert overlap[1] > 0.9


def test_reheat_weights_removal_of_vortex_that_worsens_fit_is_undone(model, monkeypatch):
    space = model._create_space(model._probes, None, 0.004, ignore_progress)
    start = model._get_start_weights(space.input_space)
    monkeypatch.setattr(phase_retrieval, "_flatten_phase", lambda *_: (start.clone(), 0.0))
    arguments = space, model.basis, model._downsample_intensity(model._probes)
    expected = phase_retrieval.reheat_weights(*arguments, start.clone(), ignore_progress)
    monkeypatch.setattr(phase_retrieval, "_flatten_phase", lambda *_: (start.flip(2), 3.0))
    torch.testing.assert_close(phase_retrieval.reheat_weights(*arguments, start.clone(), ignore_progress), expected)


def test_binning_offset_core_finds_bad_pixels_and_keeps_detail():
    rig = SimulatedBench((110, 150), 46, (4, -22))
    frames = measure_random_probes(rig, 96).outputs
    clean = frames[:4].clone()
    frames[:, 2, 3], frames[:, 60, 50] = FULL_SCALE, 0
    frames[:, 40, 60] += 9000
    binning = Binning.from_speckle(frames)
    assert binning.bad_pixels.nonzero().tolist() == [[2, 3], [40, 60], [60, 50]]
    assert max(binning.shape) < 36
    assert (
        compute_pearson(
            binning.expand_images(binning.reduce_images(binning.interpolate_bad_pixels(frames[:4]))), clean
        ).min()
        > 0.998
    )
    a, b = sample_normal(1, 110, 150, seed=0, device=CPU), sample_normal(1, *binning.shape, seed=1, device=CPU)
    assert (binning.reduce_images(a) * b).sum() * binning.pixel_area == pytest.approx(
        float((a * binning.expand_images(b)).sum()), rel=1e-3
    )


def test_field_vae_state_round_trip_keeps_predictions(model):
    masks = measure_random_probes(SimulatedBench(), 3).inputs
    restored = FieldVAE.from_state(model.get_state(), model.setup)
    pairs = (
        (item.predict_frames(masks) for item in (restored, model)),
        (item.uncertainty_factor for item in (restored, model)),
    )
    for actual, expected in pairs:
        assert (actual - expected).norm() <= 2**-11 * expected.norm()  # the rounding error of float16
    assert FieldVAE.from_state(restored.get_state(), model.setup).matrix.equal(restored.matrix)


@given(SEEDS, st.floats(0, 0.3))
def test_projection_loss_gradient_matches_autograd(underdetermined_model, seed, light_weight):
    phases = (6 * sample_normal(2, 196, seed=seed, device=CPU)).requires_grad_()
    objective = ProjectionLoss(underdetermined_model.get_transmission(), light_weight)
    loss, gradient, _ = objective.evaluate_phases(
        phases, objective.normalize_targets(render_spot_targets(underdetermined_model, 2)[1])
    )
    torch.testing.assert_close(gradient, torch.autograd.grad(loss.sum(), phases)[0], atol=1e-5, rtol=1e-3)


def test_projection_loss_zero_error_equals_one_minus_pearson():
    rig, targets = SimulatedBench(), sample_normal(3, 676, seed=0, device=CPU).square()
    phases, objective = 6 * sample_normal(3, 196, seed=1, device=CPU), ProjectionLoss(rig.get_transmission(), 0)
    assert 1 - objective.evaluate_phases(phases, objective.normalize_targets(targets))[0].mean() == pytest.approx(
        rig.r(phases, targets), abs=1e-4
    )


def test_actor_fit_lowers_loss_on_held_out_targets(model):
    targets, objective, actor = (
        render_spot_targets(model, 40)[1],
        ProjectionLoss(model.get_transmission(), 0),
        UnrolledActor(6, 0, CPU),
    )

    def compute_loss():
        return objective.evaluate_phases(
            actor.compute_inputs(model, targets[20:], ignore_progress).flatten(1),
            objective.normalize_targets(targets[20:]),
        )[0].mean()

    before = compute_loss()
    actor.fit(model, targets[:20], 20, ignore_progress)
    assert compute_loss() < 0.9 * before


def test_actor_default_schedule_matches_100_adam_steps(model):
    camera_targets, targets = render_spot_targets(model, 20)
    unrolled, adam = (
        UnrolledActor(28, 0.003, CPU).compute_inputs(model, targets, ignore_progress),
        optimize_masks_with_adam(model.get_transmission(), targets, 100),
    )
    assert SimulatedBench().r(unrolled, camera_targets) > SimulatedBench().r(adam, camera_targets) - 0.005


def test_actor_with_uncertainty_factor_improves_correlation(underdetermined_model):
    (camera_targets, targets), actor = render_spot_targets(underdetermined_model, 20), UnrolledActor(28, 0.003, CPU)
    isotropic = dataclasses.replace(
        underdetermined_model.get_transmission(), uncertainty_factor=None, error=underdetermined_model.error
    )
    deficit, isotropic_deficit = (
        1 - SimulatedBench().r(actor.compute_inputs(source, targets, ignore_progress), camera_targets)
        for source in (underdetermined_model, isotropic)
    )
    assert deficit < 0.8 * isotropic_deficit


@pytest.mark.parametrize("is_true_matrix", [False, True])
def test_actor_one_pixel_target_gives_brightest_focus(model, is_true_matrix):
    rig, target = SimulatedBench(), torch.zeros(1, 26, 26)
    target[0, 10, 15] = 1
    arguments = (
        (rig.get_transmission(), target.flatten(1))
        if is_true_matrix
        else (model, model.binning.reduce_images(target)[:, model.core_mask])
    )
    mask = UnrolledActor(28, 0.003, CPU).compute_inputs(*arguments, ignore_progress)
    assert rig.light(mask.numpy())[0, 10, 15] > 0.93 * rig.mean * np.abs(rig.matrix[:, 10 * 26 + 15]).sum() ** 2


def test_brightest_mask_exceeds_every_image(model):
    images = UnrolledActor(30, 1, CPU).compute_inputs(model, render_spot_targets(model, 10)[1], ignore_progress)
    assert model.predict_frames(torch.cat([model.find_brightest_mask()[None], images])).sum((1, 2)).argmax() == 0


def test_control_loop_custom_components_converges():
    class CubicSystem:
        def play(self, inputs):
            for indices in torch.arange(len(inputs)).flip(0).split(2):
                yield indices, SampleBatch(inputs[indices], inputs[indices] ** 3, torch.ones(len(indices)))

    class LookupTableModel:
        def __init__(self):
            self.x, self.y = [0.0, 2.0], [0.0, 8.0]

        def add_samples(self, samples):
            self.x, self.y = self.x + samples.inputs.tolist(), self.y + samples.outputs.tolist()

        def fit(self, step_count, progress):
            self.x, self.y = sorted(self.x), sorted(self.y)

    class InterpolatingActor:
        def fit(self, model, targets, step_count, progress):
            assert targets.tolist() == [1, 2]

        def compute_inputs(self, model, targets, progress):
            return torch.tensor(np.interp(targets, model.y, model.x))

    targets = torch.tensor([1.0, 2.0, 5.0])
    loop = ControlLoop(
        CubicSystem(),
        LookupTableModel(),
        InterpolatingActor(),
        lambda i, s: {"error": (s.outputs - targets[i]).abs(), "i": i},
        1,
        1,
    )
    rounds = list(loop.run_rounds(targets, targets < 3, 50, lambda result: result.scores["error"].max() < 1e-3))
    assert 1 < len(rounds) < 50
    assert rounds[-1].scores["i"].tolist() == [0, 1, 2]
    torch.testing.assert_close(rounds[-1].inputs.float() ** 3, targets, atol=1e-3, rtol=0)
