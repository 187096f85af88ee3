"""The encoder of z, the registration of frames, and calibration on an unsteady bench."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from app.lab import Lab
from models.core.compute import sample_normal
from models.core.metrics import compute_pearson
from models.fiber.preprocessing.registration import align_frames, correlate_repeats, estimate_shifts, shift_frames
from models.fiber.transmission.encoder import LATENT_VARIABLES, SHIFT, get_broad_prior
from tests.support.simulated_bench import (
    CPU_FLOAT32,
    SimulatedBench,
    create_faulty_config,
    measure_random_probes,
    train_fiber_model,
)

CPU, FRAME_COUNT = torch.device("cpu"), 24
SHIFTS = st.tuples(st.floats(-2, 2), st.floats(-2, 2))


@pytest.fixture(scope="module")
def model():
    return train_fiber_model(measure_random_probes(SimulatedBench(), 260), CPU_FLOAT32)[0]


@pytest.fixture(scope="module")
def frames():
    return measure_random_probes(SimulatedBench((40, 40), 15), 4).outputs


def disturb_frames(model, name, z):
    """Return noise-free frames of the Model's first probes, in which the variable `name` has the (K,) values `z`."""
    data, z, ramp = model._probes[:FRAME_COUNT], z[:, None, None], torch.linspace(-1, 1, 14)
    phases = {"stroke": data.masks, "pointing y": ramp[:, None], "pointing x": ramp}
    phases["remainder"] = data.masks.roll(1, 0) - data.masks
    frames = model.predict_frames(data.masks + z * phases.get(name, 0))
    if name.startswith("shift"):
        frames = shift_frames(frames, z[:, 0] * torch.tensor([name == "shift y", name == "shift x"]))
    image_changes = {"gain": frames, "background": model.envelope.mean()}
    return replace(data, frames=frames + z * image_changes.get(name, 0))


@given(SHIFTS, st.floats(0.5, 2))
def test_estimate_shifts_any_shift_and_gain_is_recovered(frames, shift, gain):
    shifts = torch.tensor([shift] * len(frames))
    torch.testing.assert_close(estimate_shifts(gain * shift_frames(frames, shifts), frames), shifts, atol=0.03, rtol=0)


def test_align_frames_removes_jitter_but_not_displacement_or_other_speckle(frames):
    jitter = 0.8 * sample_normal(len(frames), 2, seed=0, device=CPU)
    assert correlate_repeats(frames, shift_frames(frames, jitter)) > 0.99
    assert correlate_repeats(frames, shift_frames(frames, torch.full_like(jitter, 2))) < 0.7
    assert torch.equal(align_frames(frames.roll(1, 0), frames), frames.roll(1, 0))


@pytest.mark.parametrize("index", range(len(LATENT_VARIABLES)), ids=[variable.name for variable in LATENT_VARIABLES])
def test_encode_frames_each_variable_is_inferred_in_its_unit(model, index):
    variable = LATENT_VARIABLES[index]
    z = 0.5 * variable.broad_std * sample_normal(FRAME_COUNT, seed=index, device=CPU)
    inferred = model.encode_frames(disturb_frames(model, variable.name, z), get_broad_prior(model.basis)).z[:, index]
    assert compute_pearson(inferred[None], z[None]) > 0.98
    assert float(inferred.std() / z.std()) == pytest.approx(1, abs=0.15)


def test_encode_frames_large_beta_widens_posterior_and_shrinks_mean(model, monkeypatch):
    data = disturb_frames(model, "stroke", 0.05 * sample_normal(FRAME_COUNT, seed=0, device=CPU))
    narrow = model.encode_frames(data, get_broad_prior(model.basis))
    monkeypatch.setattr(model, "setup", replace(model.setup, beta=1e4))
    wide = model.encode_frames(data, get_broad_prior(model.basis))
    assert (wide.variance > 10 * narrow.variance).all()
    assert wide.z[:, 4].std() < 0.5 * narrow.z[:, 4].std()


@pytest.mark.parametrize(("jitter_px", "expected_std"), [(0.05, 0), (0.3, 0.3)])
def test_update_latent_std_ignores_jitter_below_floor(model, monkeypatch, jitter_px, expected_std):
    shifts = sample_normal(FRAME_COUNT, seed=0, device=CPU)
    monkeypatch.setattr(model, "latent_std", model.latent_std)
    model.update_latent_std(disturb_frames(model, "shift x", jitter_px * shifts / shifts.std()))
    assert model.latent_std[SHIFT][1] == pytest.approx(expected_std, rel=0.15)


def test_align_frames_wrong_prediction_does_not_distort_frames(model, monkeypatch):
    """After a bend the Model predicts other speckle, and the frames that it aligns are those of the recovery."""
    data = model._probes[:FRAME_COUNT]
    monkeypatch.setattr(model, "latent_std", (0, 0, 0.06, 0.06, 0, 0, 0, 0))
    aligned = model.align_frames(replace(data, masks=data.masks.roll(1, 0))).frames
    undone = shift_frames(aligned, -estimate_shifts(aligned, data.frames))
    assert compute_pearson(undone[:, model.core_mask], data.frames[:, model.core_mask]).mean() > 0.999


def test_calibrate_jittering_image_converges_and_fiber_is_not_reported_as_moved():
    lab = Lab(create_faulty_config(camera={"jitter_px": 0.5}, launch={"laser_noise": 0.1}, slm={"flicker": 0.04}))
    result = lab.calibrate("run", 300)
    assert result.converged
    assert result.held_out_correlation > 0.93
    assert "an image that jitters" in result.structure
    assert [lab.verify("run").fiber for _ in range(5)] == ["unchanged"] * 5
    lab.bend(1)
    assert lab.verify("run").fiber == "moved"
