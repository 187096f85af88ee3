"""A moving fiber: recovery against recalibration, drift during a calibration, and a hold against a fixed mask."""

import math
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
from methods import compute_model_masks
from pages import format_ranges, format_table
from testbed import FOURIER, LOW_LIGHT, PAPER, Testbed, run_in_subprocess, time_call

from app.files.runs.event_log import Cycle
from app.files.runs.store import Run
from app.files.targets import load_digits
from app.procedures import checkpoints
from app.procedures.events import Monitor
from models.core.metrics import compute_pearson, compute_speckle_correlation

STEP_UM = 2  # the indentation step of the measured series
LONG_HOLD_CYCLES = 10_000
UNLIMITED_RATE_HZ = 10_000


def get_measured_fiber_settings(options, **matrix_settings):
    return {"matrix": {"file": options.matrix.resolve(), **matrix_settings}}


@contextmanager
def calibrate_testbed(settings, seed, frame_count=None):
    testbed = Testbed(settings, seed)
    with tempfile.TemporaryDirectory() as directory:
        testbed.lab.calibrate(run := Path(directory, "run"), frame_count)
        yield testbed, run


@contextmanager
def copy_run(run):
    with tempfile.TemporaryDirectory() as directory:
        yield shutil.copytree(run, Path(directory, "run"))


def compute_true_correlation(testbed, run):
    """Return the noise-free mean r of the masks from the Model of `run`, in the fiber's current deformation state."""
    model = checkpoints.load_calibrated_model(Run(run), testbed.lab.config)[1]
    intensity = torch.from_numpy(testbed.compute_true_intensity(compute_model_masks(testbed, model))).float()
    return float(compute_pearson(intensity, torch.from_numpy(testbed.all_targets)).mean())


def recalibrate_fiber(testbed, frame_count=None):
    """Calibrate in a new run, and return its frames, seconds and true r."""
    with tempfile.TemporaryDirectory() as run:
        result, seconds = time_call(lambda: testbed.lab.calibrate(run, frame_count))
        return {"frames": result.frames, "seconds": seconds, "r": compute_true_correlation(testbed, Path(run))}


def run_recoveries(settings, seed, bends):
    """Return a (recovery row, recalibration row) pair for each of `bends`."""
    rows = []
    with calibrate_testbed(settings, seed) as (testbed, initial_run):
        for bend in bends:
            testbed.lab.bend(bend)
            with copy_run(initial_run) as run:
                row = {"r before": compute_true_correlation(testbed, run)}
                result, row["seconds"] = time_call(lambda run=run: testbed.lab.recover(run))
                row |= {"frames": result.frames, "r": compute_true_correlation(testbed, run)}
            row["recalibrated, same frames: r"] = recalibrate_fiber(testbed, result.frames)["r"]
            rows.append((row, recalibrate_fiber(testbed)))
    return rows


def run_intermediate_recoveries(settings, seed):
    """Recover at every fifth step of the measured series, then at the other steps in random order."""
    with calibrate_testbed(settings, seed) as (testbed, run):
        steps, training_frame_count, rows = range(int(testbed.lab.bends[1]) + 1), 0, []
        for step in steps[5::5]:
            testbed.lab.bend(step)
            training_frame_count += testbed.lab.recover(run).frames
        for step in np.random.default_rng(seed).permutation([step for step in steps if step % 5]).tolist():
            testbed.lab.bend(step)
            initial_correlation = compute_true_correlation(testbed, run)
            result, seconds = time_call(lambda: testbed.lab.recover(run, 4))
            rows.append(
                {
                    "frames to learn the series": training_frame_count,
                    "r before": initial_correlation,
                    "frames": result.frames,
                }
            )
            rows[-1] |= {"ms": 1000 * seconds, "r": compute_true_correlation(testbed, run)}
    return rows


def run_recover_benchmark(options):
    cases = [
        ("quick", {}, options.seeds[:3], (0.5, 1, 1.5)),
        ("quick, Fourier plane", FOURIER, options.seeds[:3], (1,)),
        ("quick, 10 photons a pixel", LOW_LIGHT, options.seeds[:2], (1,)),
        *([] if options.small else [("paper", PAPER, options.seeds[:1], (1,))]),
        *(
            [("measured fiber", get_measured_fiber_settings(options), options.seeds, (20, 25, 35))]
            if options.matrix
            else []
        ),
    ]
    rows = []
    for name, settings, seeds, bends in cases:
        fibers = [run_in_subprocess(run_recoveries, settings, seed, bends) for seed in seeds]
        for bend, trials in zip(bends, zip(*fibers, strict=True), strict=True):
            label = f"{STEP_UM * bend} µm" if "matrix" in settings else f"{bend:g}"
            recovery, recalibration = map(format_ranges, zip(*trials, strict=True))
            rows.append({"bench": name, "bend": label} | recovery)
            rows[-1] |= {f"recalibrated: {column}": cell for column, cell in recalibration.items()}
            print(rows[-1], flush=True)
    order = ("bench", "bend", "r before", "frames", "seconds", "r")
    blocks = [format_table(rows, [*order, *(key for key in rows[0] if key not in order)])]
    if options.matrix:
        intermediate_rows = [
            row
            for seed in options.seeds
            for row in run_in_subprocess(run_intermediate_recoveries, get_measured_fiber_settings(options), seed)
        ]
        blocks += [
            f"After a recovery at every {5 * STEP_UM} µm of the measured fiber, each intermediate depth is recovered:"
        ]
        blocks += [format_table([format_ranges(intermediate_rows)])]
    return blocks


def run_drift_trial(seed, frame_count, final_correlation):
    """Calibrate while the speckle correlation falls to `final_correlation` within `frame_count` frames.

    If `frame_count` is None, the decay takes as long as a static fiber's automatic calibration.
    """
    with calibrate_testbed({}, seed, frame_count) as (testbed, _):
        seconds = testbed.bench.read_clock_s()
    settings, row = {"fiber": {"drift_time_s": seconds / math.sqrt(-math.log(final_correlation))}}, {}
    with (
        patch("app.procedures.acquisition.probe_dataset.ProbeDataset.compute_drift", return_value=0),
        calibrate_testbed(settings, seed, frame_count) as (testbed, run),
    ):
        fixed = {"one fixed matrix: frames": testbed.bench.camera.frame_count}
        if Run(run).find_latest_calibration():
            fixed["one fixed matrix: r"] = compute_true_correlation(testbed, run)
    with calibrate_testbed(settings, seed, frame_count) as (testbed, run):
        masks = testbed.generate_masks(100)
        intensities = (
            torch.from_numpy(item.compute_true_intensity(masks)).float() for item in (testbed, Testbed(settings, seed))
        )
        row = {
            "final speckle correlation": compute_speckle_correlation(*intensities),
            "frames": testbed.bench.camera.frame_count,
        }
        return row | {"r": compute_true_correlation(testbed, run)} | fixed


def run_drift_benchmark(options):
    rows = []
    for frame_count, final_correlation in ((473, 0.8), (None, 0.8), (710, 0.6)):
        trials = [
            run_in_subprocess(run_drift_trial, seed, frame_count, final_correlation) for seed in options.seeds[:3]
        ]
        failure_count = sum("one fixed matrix: r" not in trial for trial in trials)
        rows.append({"`--frames`": str(frame_count or "none")} | format_ranges(trials))
        rows[-1]["one fixed matrix: no Model"] = failure_count
        print(rows[-1], flush=True)
    return [format_table(rows)]


def run_hold_trials(settings, seed, step_frame_counts):
    """Hold an image through the measured series and back, once for each of `step_frame_counts`."""
    rows, target = [], load_digits()[-1 - seed % 30]
    with calibrate_testbed(settings, seed) as (testbed, initial_run):
        steps = 2 * int(testbed.lab.bends[1]) + 1
        for frames_per_step in step_frame_counts:
            moving_settings, results = (
                {"matrix": settings["matrix"] | {"frames_per_step": frames_per_step, "there_and_back": True}},
                [],
            )
            for is_tracking in (True, False):
                with copy_run(initial_run) as run:
                    options = {"frames": steps * frames_per_step, "rate_hz": UNLIMITED_RATE_HZ, "recover": is_tracking}
                    results.append(Testbed(moving_settings, seed).lab.hold(run, target, **options))
            tracked, fixed = results
            rows.append(
                {"frames": tracked.frames, "probe frames": tracked.probe_frames, "corrections": tracked.corrections}
                | {"ms": 1000 * tracked.duration_s / tracked.frames, "mean r": tracked.mean_frame_correlation}
                | {"lowest r": tracked.lowest_correlation, "fixed mask: mean r": fixed.mean_frame_correlation}
                | {"fixed mask: lowest r": fixed.lowest_correlation}
            )
    return rows


def run_long_hold(seed, max_jump):
    """Hold an image on a fiber that oscillates, drifts, and jumps to a bend of up to `max_jump` every 1,000 cycles."""
    with calibrate_testbed({"fiber": {"drift_time_s": 300}}, seed) as (testbed, run):
        bends, cycle_count, memory_columns = (
            [0, *np.random.default_rng(seed).uniform(-max_jump, max_jump, LONG_HOLD_CYCLES // 1000)],
            0,
            {},
        )

        def handle_event(event):
            nonlocal cycle_count
            if isinstance(event, Cycle):
                cycle_count += 1
                testbed.lab.bend(bends[cycle_count // 1000] + 0.3 * math.sin(cycle_count / 100))
                if cycle_count % 2000 == 0:
                    memory_columns[f"MB at {cycle_count:,}"] = round(psutil.Process().memory_info().rss / 1e6)

        result = testbed.lab.hold(
            run, load_digits()[-1], cycles=LONG_HOLD_CYCLES, rate_hz=UNLIMITED_RATE_HZ, monitor=Monitor(handle_event)
        )
    row = {"jumps": f"up to {max_jump}" if max_jump else "none", "corrections": result.corrections}
    row |= {"recoveries": result.recoveries, "probe frames": result.probe_frames}
    return row | {"mean r": result.mean_frame_correlation} | memory_columns


def run_hold_benchmark(options):
    blocks, step_frame_counts = [], (2, 5, 10, 30)
    if options.matrix:
        fibers = [
            run_in_subprocess(run_hold_trials, get_measured_fiber_settings(options), seed, step_frame_counts)
            for seed in options.seeds
        ]
        trials = zip(step_frame_counts, zip(*fibers, strict=True), strict=True)
        blocks.append(
            format_table(
                [{"frames per step": str(frames_per_step)} | format_ranges(rows) for frames_per_step, rows in trials]
            )
        )
        print(blocks[-1], flush=True)
    return [
        *blocks,
        f"{LONG_HOLD_CYCLES:,} cycles on `quick`, with an oscillating bend, drift, and an optional jump every 1,000:",
        format_table([run_in_subprocess(run_long_hold, options.seeds[0], max_jump) for max_jump in (0, 1.5)]),
    ]
