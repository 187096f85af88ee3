"""Speed: calibration at the paper's size against GGS 2-1, the Actor against Adam, and concurrent fitting."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from methods import create_actor, run_field_vae, run_trial
from pages import format_table
from testbed import FOURIER, PAPER, Testbed, run_in_subprocess, time_call

from app.files.runs.store import Run
from app.files.targets import load_digits
from app.procedures import checkpoints
from app.procedures.calibration import calibrate
from benchmarks.fiber_baselines import optimize_masks_with_adam
from models.core.compute import ignore_progress
from models.fiber.transmission.operator import to_input_fields

GGS_STEPS, GGS_FRAMES_PER_INPUT = 100, 5
TIMED_PIXEL_COUNT, TIMED_STEP_COUNT = 800, 3
GGS_PRECISION = {"precision": "float32"}
VAE_FRAMES_PER_INPUT = 0.5
SETTLE_S = 1 / 30


def estimate_ggs_seconds(seed):
    """Estimate the time of GGS's iterations from a subset of pixels, excluding acquisition and the pseudo-inverse."""
    testbed = Testbed(PAPER, seed)
    envelope = testbed.compute_true_intensity(testbed.generate_masks(200)).mean(0)
    core_pixel_count = int(
        (envelope > 0.02 * np.median(envelope)).sum().clip(max=np.pi * (testbed.core[2] / 0.97) ** 2)
    )
    inputs = to_input_fields(torch.from_numpy(testbed.generate_masks(GGS_FRAMES_PER_INPUT * testbed.input_count))).to(
        testbed.compute.device
    )
    inverse = inputs.mH.contiguous().resolve_conj() / len(inputs)  # same shape and cost as the pseudo-inverse
    amplitude = torch.rand(len(inputs), TIMED_PIXEL_COUNT, device=inputs.device)

    def run_steps(inputs, inverse, amplitude):
        matrix = inverse[:, :TIMED_PIXEL_COUNT] + 0
        for _ in range(TIMED_STEP_COUNT):
            fields = inputs @ matrix
            matrix = inverse @ (fields * (amplitude / abs(fields)))

    libraries = [(inputs, inverse, amplitude)]
    if inputs.is_cpu:  # numpy's BLAS is the faster on some processors
        libraries.append([array.numpy() for array in libraries[0]])
    seconds = min(time_call(lambda arrays=arrays: run_steps(*arrays))[1] for arrays in libraries * 2)
    return seconds * GGS_STEPS / TIMED_STEP_COUNT * core_pixel_count / TIMED_PIXEL_COUNT


def run_calibration_benchmark(options):
    seed, ggs_s = options.seeds[0], run_in_subprocess(estimate_ggs_seconds, options.seeds[0])
    rows = [
        {"method": f"GGS 2-1, {GGS_STEPS} complex64 steps alone", "per input": GGS_FRAMES_PER_INPUT, "seconds": ggs_s}
    ]
    for name, frames_per_input in (("field VAE", VAE_FRAMES_PER_INPUT), ("field VAE, automatic stopping", None)):
        row = run_in_subprocess(run_trial, run_field_vae, PAPER, seed, frames_per_input, compute=GGS_PRECISION)
        rows.append({"method": name, "faster by": f"{ggs_s / row['seconds']:.0f}×"} | row)
        print(rows[-1], flush=True)
    return [format_table(rows, ("method", "per input", "seconds", "memory", "digits", "faster by"))]


def calibrate_with_digits(testbed, run, frames_per_input):
    """Calibrate, and return the Model and the 1,000 built-in digits on the camera's grid and on the Model's."""
    testbed.lab.calibrate(run, frames_per_input and int(frames_per_input * testbed.input_count))
    model = checkpoints.load_calibrated_model(Run(Path(run)), testbed.lab.config)[1]
    placed_targets = testbed.place_targets(load_digits())
    return (
        model,
        placed_targets,
        model.binning.reduce_images(torch.from_numpy(placed_targets).to(testbed.compute.device))[:, model.core_mask],
    )


def compare_actor_with_adam(settings, seed):
    testbed = Testbed(settings, seed)
    with tempfile.TemporaryDirectory() as run:
        model, placed_targets, targets = calibrate_with_digits(testbed, run, None)
    targets, placed_targets = targets / targets.amax(1, keepdim=True), torch.from_numpy(placed_targets)
    mirrored = model.binning.reduce_images(placed_targets[:100].flip(2).to(targets.device))[:, model.core_mask]
    actor = create_actor(testbed)
    _, training_s = time_call(lambda: actor.fit(model, mirrored, 5, ignore_progress))
    row = {"training, s": f"{training_s:.2f}"}
    solvers = {
        "Actor": lambda: actor.compute_inputs(model, targets, ignore_progress),
        "Adam": lambda: optimize_masks_with_adam(model.get_transmission(), targets, 100),
    }
    seconds = {}
    for name, solve in solvers.items():
        masks, seconds[name] = min((time_call(solve) for _ in range(3)), key=lambda result: result[1])
        testbed.targets = {"digits": placed_targets.numpy()}
        row |= {
            f"{name}, r": f"{testbed.score_masks(masks.cpu().numpy())['digits']:.4f}",
            f"{name}, s": f"{seconds[name]:.2f}",
        }
    return row | {"faster by": f"{seconds['Adam'] / seconds['Actor']:.1f}×"}


def run_actor_benchmark(options):
    benches = {"quick, image plane": {}, "quick, Fourier plane": FOURIER}
    return [
        format_table(
            [
                {"bench": name} | run_in_subprocess(compare_actor_with_adam, bench, options.seeds[0])
                for name, bench in benches.items()
            ]
        )
    ]


def calibrate_slow_bench(settings, seed, is_concurrent):
    if not is_concurrent:
        calibrate.OPTIONS = replace(calibrate.OPTIONS, min_idle_frame_s=np.inf)
    testbed, exposure_times_s = Testbed(settings, seed), []
    testbed.bench.wait_for_settling, measure_frames = lambda _: time.sleep(SETTLE_S), testbed.bench.measure_frames

    def measure_and_time(*arguments, **options):
        frames, seconds = time_call(lambda: measure_frames(*arguments, **options))
        exposure_times_s.append(seconds)
        return frames

    testbed.bench.measure_frames = measure_and_time
    with tempfile.TemporaryDirectory() as run:
        result, seconds = time_call(lambda: testbed.lab.calibrate(run))
    idle_s = f"{seconds - sum(exposure_times_s):.1f}"
    return {
        "frames": result.frames,
        "seconds": seconds,
        "bench idle, s": idle_s,
        "held out": result.held_out_correlation,
    }


def run_overlap_benchmark(options):
    benches = {"quick": {}} | ({} if options.small else {"paper": PAPER})
    rows = [
        {"bench": name, "fits": schedule}
        | run_in_subprocess(calibrate_slow_bench, settings, options.seeds[0], schedule == "during acquisition")
        for name, settings in benches.items()
        for schedule in ("after acquisition", "during acquisition")
    ]
    return [format_table(rows)]


def time_refit_and_masks(seed):
    testbed = Testbed(PAPER, seed)
    with tempfile.TemporaryDirectory() as run:
        model, _, targets = calibrate_with_digits(testbed, run, VAE_FRAMES_PER_INPUT)  # also warms up the device
        _, refit_s = time_call(lambda: testbed.lab.refit(run))
    masks_s = min(
        time_call(lambda: create_actor(testbed).compute_inputs(model, targets, ignore_progress))[1] for _ in range(2)
    )
    return {"device": testbed.compute.device.type, "`refit`, s": f"{refit_s:.2f}", "1,000 masks, s": f"{masks_s:.2f}"}


def run_device_benchmark(options):
    return [format_table([run_in_subprocess(time_refit_and_masks, options.seeds[0])])]
