"""The retina task: the Actor against its baselines, the proxy against a linear-nonlinear model, time and memory."""

import json
import os
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import h5py
import numpy as np
import torch
from interfaces import time_command
from pages import format_ranges, format_table

from app.config.schema import RetinaSettings
from app.lab import Lab
from app.procedures.events import Monitor
from app.services.retina import create_emulated_recording
from models.retina.clips import HISTORY_FRAME_COUNT

SHORT_PAPER_SETTINGS = {"preset": "paper", "minutes": 5, "model_steps": 20, "actor_steps": 10, "rounds": 1}


@contextmanager
def enter_temporary_directory(**settings):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("lab_config.yaml").write_text(json.dumps({"retina": settings}))
        yield


def run_retina_command(*arguments):
    seconds, peak_bytes, _, stdout = time_command("retina", *arguments, "--json")
    print(arguments, f"{seconds:.0f} s", stdout, flush=True)
    return json.loads(stdout), {"time: s": round(seconds), "memory": peak_bytes / 1e9}


def run_retina_benchmark(options):
    rows = []
    for size in (9, 4, 1):
        trials = []
        for seed in options.seeds[:3]:
            with enter_temporary_directory(seed=seed, bottleneck=size):
                result, cost = run_retina_command("demo")
            correlations = {
                f"round {round_result['round']}": round_result["correlation"] for round_result in result["rounds"][:1]
            }
            correlations |= {"Actor": result["correlation"]} | result["baselines"]
            trials.append(
                {"bottleneck": size, "ceiling": result["ceiling"], "r": result["correlation"]}
                | {name: score / result["ceiling"] for name, score in correlations.items()}
                | cost
            )
        rows.append(format_ranges(trials))
    return [format_table(rows)]


def save_emulated_recording(path, seed, minutes):
    """Save an emulated recording in deep-retina's layout, and return the ceiling of its test group."""
    movies, cells, _ = create_emulated_recording(RetinaSettings(seed=seed, minutes=minutes), [], 1, Monitor())
    with h5py.File(path, "w") as file:
        for group, movie in {"train": movies.training, "test": movies.held_out}.items():
            stimulus, offset = file.create_dataset(f"{group}/stimulus", (len(movie.frame_range), *movie.shape), "u1"), 0
            for block in movie.iter_blocks():
                stimulus[offset : (offset := offset + len(block))] = block
            clips = (
                stimulus[start : start + HISTORY_FRAME_COUNT + 500]
                for start in range(0, offset - HISTORY_FRAME_COUNT, 500)
            )
            scaled_clips = (clip[None] / np.float32(255) for clip in clips)
            responses = zip(
                *((cells.present_movies(movie)[0], cells.compute_rates(movie)) for movie in scaled_clips), strict=True
            )
            spikes, rates = (np.concatenate(parts, 1)[0] for parts in responses)
            file[f"{group}/response/binned"] = np.pad(spikes.T, ((0, 0), (HISTORY_FRAME_COUNT, 1)))
    return compute_mean_correlation(rates, spikes)


def save_linear_recording(path, seed, frame_count=60_000, shape=(30, 40), cell_count=20):
    """Save exactly linear-nonlinear cells under binary noise, the LN model's best case, and return their ceiling."""
    rng, (rows, columns) = np.random.default_rng(seed), np.indices(shape)
    stimulus = rng.choice(np.int8([-1, 1]), (frame_count // 3, *shape)).repeat(3, 0)
    taps = np.exp(-(((np.arange(30) - 6) / 3) ** 2)) - 0.6 * np.exp(-(((np.arange(30) - 13) / 5) ** 2))
    drives = []
    for row, column in rng.uniform(0.2, 0.8, (cell_count, 2)) * shape:
        field = rng.choice([-1, 1]) * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 18)
        drives.append(np.convolve(np.tensordot(stimulus, field.astype("f4")), taps)[:frame_count])
    rates = 0.15 * np.logaddexp(0, 2.5 * np.transpose(drives) / np.std(drives, 1) - 2)
    np.savez_compressed(path, stimulus=stimulus, spikes=(spikes := rng.poisson(rates)))
    return compute_mean_correlation(rates[-frame_count // 10 :], spikes[-frame_count // 10 :])


def compute_mean_correlation(rates, spikes):
    return float(np.mean([np.corrcoef(*pair)[0, 1] for pair in zip(rates.T, spikes.T, strict=True)]))


def run_retina_proxy_benchmark(options):
    cases = {
        "emulated, 360,000 frames": ("a.h5", lambda path, seed: save_emulated_recording(path, seed, 60), 3),
        "emulated, 12,000 frames": ("a.h5", lambda path, seed: save_emulated_recording(path, seed, 2), 3),
        "20 LN cells, 60,000 frames of noise": ("a.npz", save_linear_recording, 1),
    }
    rows = []
    for name, (path, save, seed_count) in cases.items():
        trials = []
        for seed in options.seeds[:seed_count]:
            with enter_temporary_directory(seed=seed, rounds=1):
                true_correlation = save(path, seed)
                result, cost = run_retina_command("learn", "run", "--recording", path)
            fit = result["proxy"]
            trials.append(
                {
                    "recording": name,
                    "true rate": true_correlation,
                    "proxy": fit["correlation"],
                    "its CNN": fit["cnn_correlation"],
                }
                | {"LN": fit["linear_nonlinear_correlation"]}
                | {"proxy minus LN": fit["correlation"] - fit["linear_nonlinear_correlation"]}
                | {"Actor": result["share_of_ceiling"], **cost}
            )
        rows.append(format_ranges(trials))
    return [format_table(rows)]


def run_retina_sizes_benchmark(options):
    paper = {"preset": "paper"} if torch.cuda.is_available() else SHORT_PAPER_SETTINGS
    rows = []
    for settings in (paper, {"cold_start": False}):
        with enter_temporary_directory(seed=options.seeds[0], **settings):
            result, cost = run_retina_command("learn", "run")
        rows.append(
            {"settings": ", ".join(f"{key} {str(value).lower()}" for key, value in settings.items())}
            | {
                "Actor": result["share_of_ceiling"],
                "best baseline": max(result["baselines"].values()) / result["ceiling"],
            }
            | format_ranges([cost])
        )
    return [format_table(rows)]


def run_retina_interfaces_benchmark(options):
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    from window import measure_action, open_window

    import app.procedures.retina.train  # noqa: F401  Keep the torch import out of the timings.
    from app.gui.application import create_application

    application, rows = create_application(), []
    for minutes in (0.5, 20):
        with enter_temporary_directory(seed=options.seeds[0], minutes=minutes, rounds=1):
            row = {
                "minutes of movie": str(minutes),
                "command line: s": run_retina_command("learn", "command")[1]["time: s"],
            }
            save_emulated_recording("a.h5", options.seeds[1], 3 * minutes)
            _, exported = run_retina_command("export", "command", "out", "--stimulus", "a.h5", "--format", "h5")
            start_time, lab = time.perf_counter(), Lab()
            lab.retina("python")
            row["Python: s"] = round(time.perf_counter() - start_time)
        with open_window(lab.config) as window:
            window.show_page(window.retina.NAME)
            seconds, stall_s = measure_action(window, window.retina.action.click)
            latent_s, _ = measure_action(window, lambda page=window.retina: page.tabs.setCurrentIndex(2))
        rows.append(
            row
            | {"window: s": round(seconds), "stall: ms": round(1000 * stall_s), "t-SNE: s": f"{latent_s:.1f}"}
            | {"export: s": exported["time: s"], "export: GB": f"{exported['memory']:.1f}"}
        )
    application.quit()
    return [format_table(rows)]
