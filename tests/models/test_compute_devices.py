"""The Models on every compute device and precision. The CUDA cases run if torch finds a GPU, and need no Qt."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from app.errors import LabError
from app.files.runs.store import Run
from app.lab import Lab
from benchmarks.fiber_baselines import optimize_masks_with_adam
from models.core import compute as compute_module
from models.core.compute import ComputeContext, ignore_progress
from models.core.control_loop import SampleBatch
from models.fiber.base import ModelSetup
from models.fiber.dense import DenseActor, DenseVAE
from models.fiber.mask_optimization.unrolled import ProjectionLoss, UnrolledActor
from models.fiber.preprocessing.binning import Binning
from models.fiber.tracking import tracker as tracker_module
from models.fiber.tracking.tracker import DeformationTracker
from models.fiber.transmission import phase_retrieval
from models.fiber.transmission.adaptive_vae import AdaptiveVAE
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.ggs import GGS
from models.fiber.transmission.pixel_fit import RefinementOptions, refine_pixels
from models.fiber.transmission.refinement import PixelProblem
from models.fiber.transmission.weight_space import WeightSpace
from tests.support.compute_devices import DEVICES, SynchronizationCounter, needs_gpu
from tests.support.recording_fixtures import add_polariser_mosaic, correlate_speckle, create_matrix, record_frames
from tests.support.simulated_bench import (
    SHORT_TRAINING_SETTINGS,
    SimulatedBench,
    create_small_config,
    generate_spot_targets,
    measure_random_probes,
    render_spot_targets,
    train_fiber_model,
)


def create_actor(model, step_count=28):
    return DenseActor(model) if isinstance(model, DenseVAE) else UnrolledActor(step_count, 0, model.compute.device)


@pytest.mark.parametrize(("model_type", "frame_count"), [(FieldVAE, 240), (GGS, 1300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_matrix_model_every_device_and_precision_matches_true_matrix(device, dtype, model_type, frame_count):
    if model_type is GGS and dtype == torch.bfloat16 != ComputeContext.from_names(device).dtype:
        pytest.skip("this processor only emulates bfloat16")
    rig = SimulatedBench()
    samples = measure_random_probes(rig, frame_count)
    with torch.device("meta"):  # a tensor that is created without a device fails here, as it would on a GPU
        model, held_out = train_fiber_model(samples, ComputeContext(torch.device(device), dtype), model_type)
        (camera_targets, targets), actor = render_spot_targets(model, 6), create_actor(model)
        actor.fit(model, targets, 2, ignore_progress)
        masks = actor.compute_inputs(model, targets, ignore_progress)
        assert model.score_prediction(held_out) > 0.97
    assert (
        rig.r(masks, camera_targets)
        > rig.r(optimize_masks_with_adam(rig.get_transmission(), camera_targets.flatten(1), 200), camera_targets) - 0.01
    )


@pytest.mark.parametrize("device", DEVICES)
def test_dense_networks_every_device_improve_correlation(device):
    rig = SimulatedBench()
    samples = measure_random_probes(rig, 1500)
    with torch.device("meta"):
        model, _ = train_fiber_model(samples, ComputeContext.from_names(device), DenseVAE, 100)
        (camera_targets, targets), actor = render_spot_targets(model, 6), create_actor(model)
        before = actor.compute_inputs(model, targets, ignore_progress)
        actor.fit(model, targets, 60, ignore_progress)
        after = actor.compute_inputs(model, targets, ignore_progress)
    assert rig.r(after, camera_targets) > rig.r(before, camera_targets) + 0.1


@pytest.mark.parametrize("model_type", [FieldVAE, GGS, DenseVAE])
def test_fit_more_steps_and_chunks_add_no_synchronization(model_type, monkeypatch):
    compute = ComputeContext(torch.device("cpu"), torch.float32)
    model, _ = train_fiber_model(measure_random_probes(SimulatedBench(), 240), compute, model_type)
    targets = render_spot_targets(model, 20)[1]

    def count_synchronizations(step_count, chunk_values):
        compute.chunk_values, actor = chunk_values, create_actor(model, step_count)
        options = replace(phase_retrieval.OPTIONS, vortex_attempts=((1.0, 0.0),), min_reheat_step_count=10 * step_count)
        monkeypatch.setattr(phase_retrieval, "OPTIONS", options)
        with SynchronizationCounter() as counter:
            model.fit_probes(model._probes, 0, step_count, ignore_progress, warm=True)
            actor.fit(model, targets, step_count, ignore_progress)
            actor.compute_inputs(model, targets, ignore_progress)
        return counter.counts

    assert count_synchronizations(2, 2**21) == count_synchronizations(9, 2**14) != {}


def fit_mosaic_model(compute, side):
    """Return a Model of an unsettled SLM and a polariser mosaic, with its training and held-out data."""
    shape = side, side
    matrix = add_polariser_mosaic(*(create_matrix(4, shape, 0.2, seed) for seed in (0, 1)), shape)
    arrays = record_frames(matrix, 200, shape, response=lambda masks: 0.85 * masks + 0.15 * np.roll(masks, 1, 0))
    masks, frames = map(torch.from_numpy, arrays)
    model = AdaptiveVAE(Binning.from_speckle(frames.to(compute.device)), ModelSetup((4, 4), 1e6, compute))
    data = model.bin_samples(SampleBatch(masks, frames, torch.ones(200, device="cpu"))).with_previous_masks()
    model.fit_probes(data[:-30], 0, 16, ignore_progress)
    return model, data[:-30], data[-30:]


@pytest.mark.parametrize("side", [16, 40])  # with and without a first fit in the output basis
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_select_refinement_every_device_and_precision_refines_pixels(device, dtype, side):
    if dtype == torch.bfloat16 != ComputeContext.from_names(device).dtype:
        pytest.skip("this processor only emulates bfloat16")
    with torch.device("meta"):
        model, training, held_out = fit_mosaic_model(ComputeContext(torch.device(device), dtype), side)
        model.select_refinement(held_out, 0, ignore_progress)
        model.set_probes(training)
        model.fit(8, ignore_progress)
        assert model.refinement.response_type == "transient"
        assert FieldVAE.from_state(model.get_state(), model.setup).score_prediction(held_out) > 0.96


def test_refine_pixels_more_steps_and_chunks_add_no_synchronization():
    model, training, _ = fit_mosaic_model(compute := ComputeContext(torch.device("cpu"), torch.float32), 16)
    problem = PixelProblem.with_flat_prior(model._get_pixel_data(training), compute, ignore_progress)
    start, options = model._get_pixel_weights(problem.space), RefinementOptions(True, 0.1, 0.03, "transient")

    def count_synchronizations(step_count, chunk_values):
        compute.chunk_values = chunk_values
        with SynchronizationCounter() as counter:
            refine_pixels(problem.space, problem.data, start, options, step_count, ignore_progress)
        return counter.counts

    assert count_synchronizations(2, 2**21) == count_synchronizations(9, 2**12)


def create_tracker(rig, compute):
    model, _ = train_fiber_model(measure_random_probes(rig, 240), compute)
    return DeformationTracker(FieldVAE.from_state(model.get_state(), model.setup))


def measure_batch(model, rig, masks):
    frames = torch.from_numpy(rig.measure(masks.cpu().numpy())).float()
    return model.bin_samples(SampleBatch(masks, frames, torch.ones(len(masks), device="cpu")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_tracker_every_device_and_precision_tracks_bent_fiber(device, dtype):
    if dtype == torch.bfloat16 != ComputeContext.from_names(device).dtype:
        pytest.skip("this processor only emulates bfloat16")
    rig, compute = SimulatedBench(), ComputeContext(torch.device(device), dtype)
    tracker = create_tracker(rig, compute)
    model = tracker.model
    rig.bend(1)
    held_out = model.bin_samples(measure_random_probes(rig, 250))[-10:]
    with torch.device("meta"):
        data = measure_batch(model, rig, tracker.design_probes(0, 70, 0, ignore_progress, is_bright=False))
        tracker.add_deformation(
            tracker.fit_deformation(data, 0.5, 0.01, ignore_progress).with_validation_error(0.05), 4
        )
        assert model.score_prediction(held_out) > 0.9
        rig.bend(0.5)
        intermediate = measure_batch(model, rig, held_out.masks)
        tracker.set_latent(tracker.infer_latent(intermediate[:3]).z, 0.05)
        assert (score := model.score_prediction(intermediate[3:])) > 0.9
        tracker.match_known_deformation(intermediate[:1])
        tracker.track_frames(intermediate, ignore_progress)
        assert model.score_prediction(intermediate[3:]) > score
        assert tracker.sample_latent(intermediate).shape == (10, 6)
        assert tracker.compute_sketch().isfinite().all()
        model.drift = 0.1
        model.fit_probes(
            measure_batch(model, rig, torch.cat([data.masks, data.masks + 1, -data.masks])),
            0,
            4,
            ignore_progress,
            warm=True,
        )
        assert model.drift_matrices.isfinite().all()


def test_fit_deformation_more_steps_add_no_synchronization(monkeypatch):
    tracker = create_tracker(rig := SimulatedBench(), compute := ComputeContext(torch.device("cpu"), torch.float32))
    model = tracker.model
    data = measure_batch(model, rig, tracker.design_probes(0, 50, 0, ignore_progress, is_bright=False))

    def count_synchronizations(step_count, chunk_values):
        compute.chunk_values = chunk_values
        monkeypatch.setattr(
            tracker_module, "OPTIONS", replace(tracker_module.OPTIONS, deformation_step_range=(step_count, step_count))
        )
        with SynchronizationCounter() as counter:
            tracker.fit_deformation(data, 0.5, 0, ignore_progress)
        return counter.counts

    assert count_synchronizations(6, 2**21) == count_synchronizations(20, 2**13)


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_lab_out_of_memory_retries_with_smaller_chunks(monkeypatch):
    """The simulated GPU has memory for 60 frames or 3 targets at a time."""
    backproject, evaluate = WeightSpace._backproject_rows, ProjectionLoss.evaluate_phases

    def backproject_with_limit(space, weights, factor):
        return backproject(
            space,
            weights,
            lambda rows, intensity: factor(rows, intensity) if len(intensity) <= 60 else raise_out_of_memory(),
        )

    def evaluate_with_limit(objective, phases, normalized):
        return (
            evaluate(objective, phases, normalized)
            if len(phases) <= 3 or torch.is_grad_enabled()
            else raise_out_of_memory()
        )

    monkeypatch.setattr(WeightSpace, "_backproject_rows", backproject_with_limit)
    monkeypatch.setattr(ProjectionLoss, "evaluate_phases", evaluate_with_limit)
    monkeypatch.setattr(compute_module, "MIN_CHUNK_VALUES", 2**10)
    lab = Lab(create_small_config({"compute": {"device": "cpu"}}))
    assert lab.calibrate("run", 240).converged
    assert lab.control("run", generate_spot_targets(8), rounds=1).measured_correlation > 0.98


def test_calibrate_persistent_out_of_memory_reports_gpu_and_keeps_frames(monkeypatch, tmp_path):
    rig = SimulatedBench()
    with monkeypatch.context() as patch:
        patch.setattr(WeightSpace, "_backproject_rows", raise_out_of_memory)
        with pytest.raises(LabError, match=r"GPU ran out of memory.*frames are kept"):
            rig.lab().calibrate("run", 240)
    assert Run(tmp_path / "run").count_calibration_frames() == 240
    assert rig.lab().calibrate("run", 240).converged
    assert len(rig.masks) == 240


def test_cli_without_qt_imports():
    code = "import sys; sys.modules['PyQt6'] = None; import app.cli, "
    code += "app.procedures.calibration.calibrate, app.procedures.projection.control"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@needs_gpu
@pytest.mark.parametrize(
    ("model", "frame_count", "min_correlation"), [("field", 240, 0.98), ("ggs", 1300, 0.98), ("dense", 3000, 0.5)]
)
def test_run_created_on_gpu_continues_on_cpu(model, frame_count, min_correlation):
    gpu, cpu = (
        Lab(
            create_small_config({"compute": {"device": device}} | (SHORT_TRAINING_SETTINGS if model == "dense" else {}))
        )
        for device in ("cuda", "cpu")
    )
    gpu.calibrate("run", frame_count, model=model)
    scores = [
        lab.control("run", generate_spot_targets(10), rounds=2, goal=1).measured_correlation for lab in (gpu, cpu)
    ]
    assert np.min(scores) > min_correlation
    assert gpu.preview("run", generate_spot_targets(2)).predicted.max() > 0
    assert gpu.play("run", rate_hz=1000).measured_correlation > min_correlation - 0.05
    assert model == "dense" or gpu.focus("run", 12, 12).measured_enhancement > 30


@needs_gpu
def test_hold_deformation_fitted_on_gpu_works_on_both_devices(rig):
    gpu, cpu = (rig.lab(compute={"device": device}) for device in ("cuda", "cpu"))
    rig.bend(1)
    assert gpu.recover("run").outcome == "learned"
    rig.path = lambda frames: 1 - frames / 100
    for lab in (cpu, gpu):
        rig.masks.clear()
        assert lab.verify("run").converged
        assert lab.hold("run", generate_spot_targets(1), cycles=60, rate_hz=1e4).measured_correlation > 0.97


@needs_gpu
@pytest.mark.parametrize("source", ["matrix", "recording"])
def test_import_on_gpu_solves_and_controls_on_both_devices(source):
    rig = SimulatedBench()
    gpu, cpu = (rig.lab(compute={"device": device}) for device in ("cuda", "cpu"))
    samples = measure_random_probes(rig, 260)
    masks, frames = samples.inputs.numpy(), samples.outputs.numpy()
    if source == "matrix":
        gpu.import_matrix("run", np.vstack([rig.matrix, 0.1 * rig.matrix.sum(0)]).T)
    else:
        gpu.import_recording("run", masks[:240], frames[:240])
    for lab in (gpu, cpu):
        assert correlate_speckle(lab.predict_frames("run", masks[240:]), frames[240:]) > 0.97
        assert lab.solve_masks("run", ["digits:3", *generate_spot_targets(2)]).predicted_correlation > 0.85
        assert lab.control("run", generate_spot_targets(3), rounds=1).measured_correlation > 0.98
