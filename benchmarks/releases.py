"""This version beside earlier ones, each in its own process, on the same emulated `paper` bench and the same probes."""

import multiprocessing
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from pages import format_table
from testbed import PAPER, Testbed

FRAMES_PER_INPUT = 0.5
CLIENT_PATH = Path(__file__).with_name("release_client.py")


def serve_bench(connection, seed):
    """Answer the requests of `release_client.py` with a new emulator, and return the row that it reports."""
    testbed = Testbed(PAPER, seed)
    bench, bench_s, gaps_s, bend_per_call, reply_time = testbed.bench, 0.0, [], 0.0, 0.0
    bench.begin_acquisition()
    bench.tune_exposure(testbed.generate_masks(1)[0])
    while True:
        (kind, *arguments), request_time = connection.recv(), time.perf_counter()
        if kind == "result":
            return arguments[0]
        if kind == "measure":
            bench.set_bend(bench.fiber.bend + bend_per_call)
            reply = bench.measure_frames(*arguments)[0]
            bench_s += time.perf_counter() - request_time
            gaps_s.append(request_time - reply_time)
        elif kind == "describe":
            settings = {"input_shape": bench.input_shape, "full_scale": float(bench.full_scale)}
            reply = settings, int(FRAMES_PER_INPUT * testbed.input_count), seed
        else:
            reply, bench_s, gaps_s, bend_per_call = (bench_s, gaps_s), 0.0, [], arguments[0] if arguments else 0.0
        connection.send(reply)
        reply_time = time.perf_counter()


def run_version(source_directory, seed):
    connection, client_end = multiprocessing.Pipe()
    command = sys.executable, CLIENT_PATH, str(client_end.fileno())
    with subprocess.Popen(command, cwd=source_directory, pass_fds=[client_end.fileno()]):
        client_end.close()
        row = serve_bench(connection, seed)
    version = tomllib.loads((source_directory / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    print(version, row, flush=True)
    return {"version": version} | row


def run_releases_benchmark(options):
    earlier, current = (run_version(path, options.seeds[0]) for path in (options.baseline, CLIENT_PATH.parents[1]))
    costs = [key for key in current if key not in ("version", "digits")]
    ratios = {"version": "ratio"} | {key: f"{earlier[key] / current[key]:.1f}×" for key in costs}
    rows = [row | {key: f"{row[key]:.2f}" for key in costs} for row in (earlier, current)]
    return [format_table([*rows, ratios])]
