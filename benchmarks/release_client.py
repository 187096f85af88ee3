"""One version's side of `releases.py`: a day's work through the documented API, on a bench that the parent serves.

It runs with the version's source directory as its working directory, so it may import nothing else from here.
"""

import json
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

CONNECTION = Connection(int(sys.argv[1]))
BEND_PER_CYCLE, HOLD_CYCLE_COUNT = 0.03, 24


def request(*message):
    CONNECTION.send(message)
    return CONNECTION.recv()


def measure_frames(masks, exposure=1.0):
    return request("measure", masks, exposure)


def time_software(function, bend_per_call=0.0):
    """Return the result of `function`, its seconds outside the bench, and the gaps between the bench's calls."""
    request("start", bend_per_call)
    start_time, result = time.perf_counter(), function()
    seconds = time.perf_counter() - start_time
    bench_s, gaps_s = request("stop")
    return result, seconds - bench_s, gaps_s


def run_day(directory):
    from app.lab import Lab

    bench, frame_count, seed = request("describe")
    bench |= {"driver": "function", "function": "__main__:measure_frames"}
    config = {"bench": bench, "calibration": {"seed": seed}, "compute": {"device": "cpu", "precision": "float32"}}
    (directory / "lab_config.yaml").write_text(json.dumps(config))
    lab, run = Lab(directory / "lab_config.yaml"), directory / "run"
    _, calibration_s, _ = time_software(lambda: lab.calibrate(run, frame_count))
    byte_count = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    _, masks_s, _ = time_software(lambda: lab.preview(run, "digits:1000"))
    control = lab.control(run, "digits:30", rounds=1)
    hold, _, gaps_s = time_software(lambda: lab.hold(run, "digits:1", cycles=HOLD_CYCLE_COUNT), BEND_PER_CYCLE)
    correction_s = sorted(gaps_s, reverse=True)[hold.corrections // 2 + 1]  # the longest gap starts the hold
    row = {"`calibrate`, s": calibration_s, "1,000 masks, s": masks_s, "hold correction, s": correction_s}
    return row | {"run, MB": byte_count / 1e6, "digits": control.measured_correlation}


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    with tempfile.TemporaryDirectory() as temporary_directory:
        CONNECTION.send(("result", run_day(Path(temporary_directory))))
