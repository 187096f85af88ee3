"""A bench function on a small emulated fiber, with fault injection.

It appends one byte per frame to the file `exposed`. The file `fault` holds a fault type and its first frame index.
"""

import time
from pathlib import Path

import numpy as np

from drivers.emulator.devices import EmulatedBench
from drivers.emulator.settings import EmulatorSettings

FRAME_S = 0.004
WORKING_DIRECTORY = Path.cwd()
FAULT, FIRST_FAULTY_INDEX = (
    (WORKING_DIRECTORY / "fault").read_text().split() if (WORKING_DIRECTORY / "fault").exists() else ("none", "0")
)
SETTINGS = {"fiber": {"core_um": 12}, "slm": {"input_shape": [14, 14]}, "camera": {"frame_shape": [26, 26]}}


def create_bench(seed):
    bench = EmulatedBench(EmulatorSettings(seed=seed, launch={"offset_um": [0.5, -0.3]}, **SETTINGS))
    bench.begin_acquisition()
    bench.tune_exposure(np.random.default_rng(0).uniform(0, 6.28, (14, 14)).astype(np.float32))
    return bench


BENCH, frame_count = create_bench(2 if FAULT == "other" else 1), 0


def measure_frames(masks, exposure=1.0):
    global frame_count
    frames = []
    for mask in masks:
        is_faulty, frame_count = frame_count >= int(FIRST_FAULTY_INDEX), frame_count + 1
        if is_faulty and FAULT == "dropped":
            raise TimeoutError("the camera does not answer")
        time.sleep(FRAME_S)
        frames.append(
            BENCH.measure_frames(mask[None], exposure)[0][0] * {"nan": np.nan, "dark": 0}.get(is_faulty and FAULT, 1)
        )
        with (WORKING_DIRECTORY / "exposed").open("ab") as log:
            log.write(b".")
    return np.stack(frames)[:, : 20 if FAULT == "shape" else None]
