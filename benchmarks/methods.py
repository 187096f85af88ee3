"""The compared methods. Each `run_*` method takes (testbed, frame_count, row) and returns masks for the targets.

A method that calibrates also stores its frame count and duration in `row`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from testbed import Testbed, read_clock_s, record_peak_memory, time_call

from app.files.targets import load_digits
from benchmarks.fiber_baselines import ComplexMatrix, measure_by_phase_stepping, optimize_masks_with_adam
from models.core.compute import ignore_progress
from models.core.control_loop import ControlLoop, SampleBatch
from models.fiber.mask_optimization.unrolled import UnrolledActor

DENSE_ROUNDS = 10
HELD_OUT = slice(4, None, 5)  # the targets that `control` holds out from the Actor's training


def create_actor(testbed):
    config = testbed.lab.config
    return UnrolledActor(config.actor.unrolled_steps, config.control.light_weight, testbed.compute.device)


def flatten_targets(testbed):
    return torch.from_numpy(testbed.all_targets).flatten(1).to(testbed.compute.device)


def compute_model_masks(testbed, model):
    """Return the masks that the untrained Actor finds through `model`, with no feedback."""
    targets = torch.from_numpy(testbed.all_targets).to(testbed.compute.device)
    targets = model.binning.reduce_images(targets)[:, model.core_mask]
    masks = create_actor(testbed).compute_inputs(model, targets / targets.amax(1, keepdim=True), ignore_progress)
    return masks.cpu().numpy()


def run_lab_model(testbed, frame_count, row, model, min_target_count=0, rounds=1):
    """Calibrate and control through the Lab. The scored targets take the held-out indices, and digits the rest."""
    scored_targets = testbed.all_targets
    targets = testbed.place_targets(load_digits()[: max(5 * len(scored_targets), min_target_count)])
    targets[HELD_OUT][: len(scored_targets)] = scored_targets
    with tempfile.TemporaryDirectory() as directory:
        run, output_directory = Path(directory, "run"), Path(directory, "out")
        calibration, row["seconds"] = time_call(lambda: testbed.lab.calibrate(run, frame_count, model=model))
        control, seconds = time_call(lambda: testbed.lab.control(run, targets, rounds=rounds, placement="frame"))
        row["frames"] = calibration.frames
        if rounds > 1:  # the control rounds also train the Model
            row["frames"] += control.frames
            row["seconds"] += seconds
        testbed.lab.export(run, output_directory)
        return np.load(output_directory / "masks.npy")[HELD_OUT][: len(scored_targets)]


def run_field_vae(testbed, frame_count, row):
    return run_lab_model(testbed, frame_count, row, "field")


def run_ggs(testbed, frame_count, row):
    return run_lab_model(testbed, frame_count, row, "ggs")


def run_dense_networks(testbed, frame_count, row):
    return run_lab_model(testbed, frame_count, row, "dense", min_target_count=960, rounds=DENSE_ROUNDS)


def run_phase_stepping(testbed, frame_count, row):
    start_time, bench = read_clock_s(), testbed.bench
    bench.begin_acquisition()
    bench.tune_exposure(testbed.generate_masks(1)[0])

    def measure_frames(masks):
        return torch.from_numpy(bench.measure_frames(masks.numpy())[0] * ~bench.camera.hot_pixel_mask).float()

    matrix, core_mask = measure_by_phase_stepping(measure_frames, bench.input_shape, testbed.seed)
    row |= {"frames": bench.camera.frame_count, "seconds": read_clock_s() - start_time}
    return (
        create_actor(testbed)
        .compute_inputs(
            testbed.get_transmission(matrix, 0.03), flatten_targets(testbed)[:, core_mask.flatten()], ignore_progress
        )
        .cpu()
        .numpy()
    )


class HolographicSystem:
    """A System that returns complex fields with the camera's shot noise, as measured with a reference arm."""

    def __init__(self, testbed):
        camera = testbed.lab.config.bench.camera
        self._testbed, self._rng = testbed, np.random.default_rng(testbed.seed)
        self._noise = (2 * camera.photons_per_s * (camera.exposure_s or 0.01)) ** -0.5

    def play(self, inputs):
        testbed = self._testbed
        fields = np.stack(
            [testbed.bench.fiber.compute_field(testbed.compute_slm_field(mask), 0) for mask in inputs.cpu().numpy()]
        )
        fields = fields + self._noise * self._rng.standard_normal((*fields.shape, 2)) @ [1, 1j]
        yield torch.arange(len(inputs)), SampleBatch(inputs, torch.from_numpy(fields).cfloat(), torch.ones(len(inputs)))


def run_complex_fields(testbed, frame_count, row):
    start_time, system, model = (
        read_clock_s(),
        HolographicSystem(testbed),
        ComplexMatrix(testbed.bench.input_shape, testbed.compute),
    )
    for _, samples in system.play(torch.from_numpy(testbed.generate_masks(frame_count))):
        model.add_samples(samples)
    model.fit(1, ignore_progress)
    row |= {"frames": frame_count, "seconds": read_clock_s() - start_time}
    targets, loop = flatten_targets(testbed), ControlLoop(system, model, create_actor(testbed), lambda *_: {}, 1, 0)
    return next(loop.run_rounds(targets, torch.arange(len(targets)), 1, lambda _: True)).inputs.cpu().numpy()


def run_phase_conjugation(testbed, frame_count, row):
    return (
        optimize_masks_with_adam(testbed.get_transmission(testbed.true_matrix), flatten_targets(testbed), 0)
        .cpu()
        .numpy()
    )


def run_actor_on_true_matrix(testbed, frame_count, row):
    return (
        create_actor(testbed)
        .compute_inputs(testbed.get_transmission(testbed.true_matrix, 0.01), flatten_targets(testbed), ignore_progress)
        .cpu()
        .numpy()
    )


def run_adam_on_true_matrix(testbed, frame_count, row):
    return (
        optimize_masks_with_adam(testbed.get_transmission(testbed.true_matrix), flatten_targets(testbed), 500, 0.3)
        .cpu()
        .numpy()
    )


def run_trial(method, settings, seed, frames_per_input=None, target_set_names=("digits",), **config):
    """Run `method` on one fiber. Return a row of frames, seconds, memory, r per target set and power on target.

    If `frames_per_input` is None, the method chooses its frame count.
    """
    testbed, row = Testbed(settings, seed, target_set_names, **config), {}
    with record_peak_memory(row):
        masks = method(testbed, frames_per_input and int(frames_per_input * testbed.input_count), row)
    if "frames" in row:
        row["per input"] = row["frames"] / testbed.input_count
    return row | testbed.score_masks(masks, noisy=method is not run_adam_on_true_matrix)
