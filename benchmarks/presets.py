"""The time and memory of a default calibration against the fiber's mode count, for each preset of the emulator."""

import tempfile
import time
from pathlib import Path

from methods import compute_model_masks
from pages import format_table
from testbed import Testbed, record_peak_memory, run_in_subprocess, time_call

from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.events import Monitor, Progress
from drivers.emulator.settings import EMULATOR_PRESETS


def calibrate_preset(preset, seed):
    """Return the costs of a default calibration, and the r of the first masks."""
    row, start_time, last_report = {}, time.perf_counter(), None

    def print_progress(event):
        nonlocal last_report
        if isinstance(event, Progress) and (report := (event.stage, round(event.done, 1))) != last_report:
            print(f"{preset}, {time.perf_counter() - start_time:.0f} s:", *(last_report := report), flush=True)

    with tempfile.TemporaryDirectory() as run:
        with record_peak_memory(row):
            testbed = Testbed({"preset": preset}, seed)
            result, seconds = time_call(lambda: testbed.lab.calibrate(run, monitor=Monitor(print_progress)))
        byte_count = sum(path.stat().st_size for path in Path(run).rglob("*") if path.is_file())
        row |= {"frames": result.frames, "seconds": seconds, "held out": result.held_out_correlation}
        print(row, flush=True)
        model = checkpoints.load_calibrated_model(Run(Path(run)), testbed.lab.config)[1]
    sizes = {"modes": len(testbed.bench.fiber.modes.u), "macropixels": testbed.input_count}
    scores = testbed.correlate_masks(compute_model_masks(testbed, model))
    return {"preset": preset} | sizes | row | {"run, MB": round(byte_count / 1e6)} | scores


def run_presets_benchmark(options):
    presets = list(EMULATOR_PRESETS)[: 1 if options.small else None]
    rows = [run_in_subprocess(calibrate_preset, preset, options.seeds[0]) for preset in presets]
    columns = "preset", "modes", "macropixels", "frames", "seconds", "memory", "run, MB", "held out", "digits"
    return [format_table(rows, columns)]
