"""Fibers that mix polarisations and benches that are unsteady: frames, fidelity, recovery, and the worth of z."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import methods
import numpy as np
import torch
from moving import calibrate_testbed, compute_true_correlation, get_measured_fiber_settings
from pages import format_ranges, format_table
from testbed import Testbed, time_call

from app.files.runs.store import Run
from app.procedures import checkpoints
from models.core.compute import ignore_progress
from models.core.control_loop import SampleBatch
from models.core.metrics import compute_pearson, compute_speckle_correlation
from models.fiber.base import ModelSetup
from models.fiber.preprocessing.binning import Binning
from models.fiber.transmission import encoder
from models.fiber.transmission.field_vae import FieldVAE

NO_POLARISER = {"camera": {"polariser": False}}
UNSTEADY = {"camera": {"jitter_px": 0.5}, "launch": {"laser_noise": 0.1}, "slm": {"flicker": 0.04}}
SMALL_FIBER = {"fiber": {"core_um": 17}, "slm": {"input_shape": (18, 18)}, "camera": {"frame_shape": (34, 34)}}
ABLATION_FRAME_COUNT = 500
# Part of z -> (description of the disturbance, its settings, the indices of the part in z).
DISTURBANCES = {
    "gain": ("10% laser noise", {"launch": {"laser_noise": 0.1}}, [0]),
    "background": ("stray light that varies by 20% of the speckle", {}, [1]),
    "shift": ("0.5 px of jitter", {"camera": {"jitter_px": 0.5}}, [2, 3]),
    "stroke": ("8% flicker", {"slm": {"flicker": 0.08}}, [4]),
    "pointing": ("0.15° of pointing jitter", {"launch": {"pointing_jitter_deg": 0.15}}, [5, 6]),
    "remainder": ("an SLM with 8% left to settle", {"slm": {"response_s": 0.02}}, [7]),
}


def score_true_images(testbed, masks):
    """Return the mean r of the digits in the noise-free, jitter-free intensity of `masks`."""
    intensity = torch.from_numpy(testbed.compute_true_intensity(masks)).float()
    return float(compute_pearson(intensity, torch.from_numpy(testbed.all_targets)).mean())


def run_channel_trial(settings, seed, frames_per_input):
    """Calibrate and control with default settings. Return a row with the known-matrix limit."""
    testbed = Testbed(settings, seed)
    limit = score_true_images(testbed, methods.run_adam_on_true_matrix(testbed, None, {}))
    with tempfile.TemporaryDirectory() as directory:
        run, frame_count = Path(directory, "run"), frames_per_input and int(frames_per_input * testbed.input_count)
        calibration, seconds = time_call(lambda: testbed.lab.calibrate(run, frame_count))
        first_correlation = compute_true_correlation(testbed, run)
        control = testbed.lab.control(run, testbed.all_targets, placement="frame")
    correlation = score_true_images(testbed, control.masks)
    row = {"converged": calibration.converged, "channels": calibration.channels}
    row |= {"per input": calibration.frames_per_input, "seconds": seconds, "first r": first_correlation}
    row |= {"r": correlation, "measured r": control.measured_correlation, "limit": limit, "gap": limit - correlation}
    print(settings, seed, row, flush=True)
    return row


def run_channels_benchmark(options):
    cases = [
        ("polariser", {}, None),
        ("polariser, `--frames 338`", {}, 0.5),
        ("no polariser", NO_POLARISER, None),
        ("unsteady", UNSTEADY, None),
    ]
    if options.step_index_matrix:
        measured = NO_POLARISER | {"matrix": {"file": options.step_index_matrix.resolve()}}
        cases.append(("measured step-index fiber, no polariser", measured, None))
    rows = []
    for name, settings, frames_per_input in cases:
        trials = [run_channel_trial(settings, seed, frames_per_input) for seed in options.seeds]
        converged_count = sum(trial.pop("converged") for trial in trials)
        rows.append({"bench": name, "converged": f"{converged_count} of {len(trials)}"} | format_ranges(trials))
    return [format_table(rows)]


def fit_with_latents(part, seed, *, is_used, beta=1):
    """Fit a disturbed bench with or without `part` of z. Return the Model's speckle correlation with the steady one."""
    _, disturbance, indices = DISTURBANCES[part]
    testbed = Testbed(
        {key: SMALL_FIBER.get(key, {}) | disturbance.get(key, {}) for key in SMALL_FIBER | disturbance}, seed
    )
    bench, masks, steady = testbed.bench, testbed.generate_masks(ABLATION_FRAME_COUNT + 100), Testbed(SMALL_FIBER, seed)
    masks, test_masks = masks[:ABLATION_FRAME_COUNT], masks[ABLATION_FRAME_COUNT:]
    bench.begin_acquisition()
    bench.tune_exposure(masks[0])
    if part == "remainder":
        bench.update_tuning(settle_s=0.05)
    frames = torch.from_numpy(bench.measure_frames(masks)[0])
    if part == "background":
        levels = np.random.default_rng(seed).normal(0, 0.2, (len(frames), 1, 1))
        frames += torch.from_numpy(levels).float() * frames.mean(0).median()
    setup = ModelSetup(bench.input_shape, bench.full_scale, testbed.compute, beta=beta)
    model = FieldVAE(Binning.from_speckle(frames[:96].to(setup.compute.device)), setup)
    variables = [
        variable if is_used or index not in indices else variable._replace(broad_std=0)
        for index, variable in enumerate(encoder.LATENT_VARIABLES)
    ]
    with patch.object(encoder, "LATENT_VARIABLES", variables):
        probes = model.bin_samples(SampleBatch(torch.from_numpy(masks), frames, torch.ones(len(masks))))
        model.fit_probes(probes, seed, 16, ignore_progress)
    predicted = model.binning.expand_images(model.predict_frames(torch.from_numpy(test_masks))).cpu()
    return compute_speckle_correlation(predicted, torch.from_numpy(steady.compute_true_intensity(test_masks)).float())


def run_latents_benchmark(options):
    rows, seeds = [], options.seeds[:3]
    for part, (description, _, _) in DISTURBANCES.items():
        trials = [
            {"without": fit_with_latents(part, seed, is_used=False), "with": fit_with_latents(part, seed, is_used=True)}
            for seed in seeds
        ]
        rows.append({"part of z": part, "disturbance": description} | format_ranges(trials))
        print(rows[-1], flush=True)
    scores = {
        f"β = {beta:,}": fit_with_latents("shift", seeds[0], is_used=True, beta=beta) for beta in (1, 100, 10_000)
    }
    return [format_table(rows), "With the jitter, on one fiber:", format_table([scores])]


def run_single_frame_trials(settings, seed):
    """Learn every fifth step of the measured series. Then infer each of them again from one frame of speckle."""
    with calibrate_testbed(settings, seed) as (testbed, run):
        steps, rows, bench = range(5, int(testbed.lab.bends[1]) + 1, 5), [], testbed.bench
        for step in steps:
            testbed.lab.bend(step)
            testbed.lab.recover(run)
        tracker = checkpoints.load_calibrated_model(Run(run), testbed.lab.config).tracker
        model, masks = tracker.model, testbed.generate_masks(1000)[-len(steps) :]
        bench.begin_acquisition()
        for step, mask in zip(np.random.default_rng(seed).permutation(steps).tolist(), masks, strict=True):
            testbed.lab.bend(step)
            row = {"r before": score_true_images(testbed, methods.compute_model_masks(testbed, model))}
            frames, doses = map(torch.from_numpy, bench.measure_frames(mask[None]))
            samples = SampleBatch(torch.from_numpy(mask[None]), frames, doses.float())
            tracker.match_known_deformation(model.bin_samples(samples))
            rows.append(row | {"r": score_true_images(testbed, methods.compute_model_masks(testbed, model))})
    return rows


def run_bends_benchmark(options):
    rows = []
    for name, settings in (("polariser", {}), ("no polariser", NO_POLARISER)):
        trials = []
        for seed in options.seeds:
            with calibrate_testbed(settings, seed) as (testbed, run):
                testbed.lab.bend(1)
                row = {"r before": compute_true_correlation(testbed, run)}
                frame_count = testbed.lab.recover(run).frames
                row |= {"frames": frame_count, "of a calibration": frame_count / Run(run).count_calibration_frames()}
                trials.append(row | {"r": compute_true_correlation(testbed, run)})
            print(name, trials[-1], flush=True)
        rows.append({"bench": name} | format_ranges(trials))
    blocks = [format_table(rows)]
    if options.matrix:
        settings = get_measured_fiber_settings(options)
        trials = [row for seed in options.seeds for row in run_single_frame_trials(settings, seed)]
        blocks += ["A bend of the measured fiber that was learned earlier, inferred from one frame:"]
        blocks += [format_table([format_ranges(trials)])]
    return blocks
