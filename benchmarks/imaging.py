"""Accuracy of compressive imaging, the learned prior, the denoisers and the dictionaries on the emulator."""

import tempfile
import time
from collections import defaultdict
from importlib import resources
from pathlib import Path

import numpy as np
from pages import format_ranges, format_table
from scipy.optimize import linear_sum_assignment
from skimage import data
from sklearn.cluster import KMeans

from app.config.schema import Config
from app.files.runs.acquisitions import list_acquired_steps, read_acquisition
from app.files.runs.store import Run
from app.files.targets import load_digits
from app.lab import Lab
from app.procedures.imaging.options import METHOD_NAMES
from drivers.emulator import samples as emulated

METHODS = [method for method in METHOD_NAMES if method != "prior"]
RELATIVE_NOISE = 0.03  # added to each reading, on top of the emulator's noise


def create_lab(seed):
    return Lab(Config(bench={"driver": "emulator", "seed": seed}))


def compute_correlation(a, b):
    """Return Pearson's r between the flattened arrays."""
    return float(np.corrcoef(a.ravel(), b.ravel())[0, 1])


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def acquire_sample(lab, run, pattern_count, **options):
    lab.measure_sample(run, pattern_count, method="ridge", **options)
    return read_acquisition(opened_run := Run(run), list_acquired_steps(opened_run)[-1])


def score_method(lab, acquisition, signal, method):
    """Return r, the duration, and the coverage of the 95% intervals on and off the sample in the illuminated core.

    A pixel is on the sample if it exceeds a tenth of the sample's peak.
    """
    truth, mean_pattern = acquisition.truth, acquisition.patterns.values.mean(0)
    result, seconds = time_call(lab.image, acquisition.patterns.values, signal, method=method)
    covered, is_on_sample = np.abs(result.mean - truth) < 1.96 * np.sqrt(result.variance), truth > 0.1 * truth.max()
    is_illuminated = mean_pattern > np.median(mean_pattern) / 2
    return {
        "r": compute_correlation(result.mean, truth),
        "on": covered[is_on_sample].mean(),
        "off": covered[is_illuminated & ~is_on_sample].mean(),
        "seconds": seconds,
    }


def run_beads_benchmark(options):
    """Score each method on ten fibers, each with different beads."""
    rows, default_diameter_um = defaultdict(list), emulated.BEAD_DIAMETER_UM
    for seed in range(options.first_seed, options.first_seed + 10):
        with tempfile.TemporaryDirectory() as directory, create_lab(seed) as lab:
            for emulated.BEAD_DIAMETER_UM in (1.0, default_diameter_um):
                acquisition = acquire_sample(lab, Path(directory), 300)
                signal = acquisition.signal * np.random.default_rng(seed).normal(1, RELATIVE_NOISE, 300)
                ghost_correlation = compute_correlation(
                    (signal - signal.mean()) @ acquisition.patterns.values.reshape(300, -1), acquisition.truth
                )
                for method in METHODS:
                    score = score_method(lab, acquisition, signal, method)
                    rows[emulated.BEAD_DIAMETER_UM, METHOD_NAMES[method]].append(
                        score | {"ratio": score["r"] / ghost_correlation}
                    )
                rows[emulated.BEAD_DIAMETER_UM, "correlation imaging"].append({"r": ghost_correlation})
    table_rows = []
    for (diameter_um, method), trials in sorted(rows.items(), key=lambda item: item[0][0]):
        table_row = {"beads": f"{diameter_um:g} µm", "method": method, "r": format_ranges(trials)["r"]}
        if "on" in trials[0]:
            ratios = [row["ratio"] for row in trials]
            table_row["ratio to correlation imaging"] = f"{min(ratios):.2f}–{max(ratios):.2f}"
            table_row |= {
                f"coverage {side} beads": f"{np.mean([row[side] for row in trials]):.1%}" for side in ("on", "off")
            }
            table_row["seconds"] = float(np.median([row["seconds"] for row in trials]))
        table_rows.append(table_row)
    return [format_table(table_rows)]


def run_samples_benchmark(options):
    """Tabulate the mean r over three fibers for each sample, with only the emulator's noise."""
    cases = {"beads": "beads", "chart": "chart", "a digit": "digits:3", "a photograph": data.camera()}
    methods, priors = defaultdict(lambda: defaultdict(list)), defaultdict(lambda: defaultdict(list))
    for seed in options.seeds[:3]:
        with tempfile.TemporaryDirectory() as directory, create_lab(seed) as lab:
            lab.calibrate(run := Path(directory, "run"))
            for name, sample in cases.items():
                acquisition, row = acquire_sample(lab, run, 300, sample=sample), methods[name]
                for method in METHODS:
                    row[METHOD_NAMES[method]].append(score_method(lab, acquisition, acquisition.signal, method)["r"])
                predicted = lab.measure_sample(run, 300, sample=sample, source="predicted")
                row["sparse Bayes, predicted patterns"].append(predicted.true_correlation)
            for pattern_count in (60, 150):
                _evaluate_prior(lab, run, pattern_count, Path(directory, "prior.safetensors"), priors[pattern_count])
    return [
        format_table([{"sample": name} | _average_columns(row) for name, row in methods.items()]),
        "A prior learned from the signals of 30 digits, tested on 10 other digits and on beads:",
        format_table([{"patterns": pattern_count} | _average_columns(row) for pattern_count, row in priors.items()]),
    ]


def _evaluate_prior(lab, run, pattern_count, prior_path, row):
    """Learn a prior from 30 digits, and append its scores on 10 other digits and on beads to the lists in `row`."""
    acquisitions = [acquire_sample(lab, run, pattern_count, sample=digit) for digit in load_digits()[:40]]
    patterns, signals = acquisitions[0].patterns.values, np.stack([item.signal for item in acquisitions[:30]])
    learned, seconds = time_call(lab.learn_prior, prior_path, patterns=patterns, signals=signals, overwrite=True)
    errors = [item.signal - (patterns * item.truth).sum((1, 2)) for item in acquisitions[:30]]
    for name, test_acquisitions in (
        ("digits", acquisitions[30:]),
        ("beads", [acquire_sample(lab, run, pattern_count)]),
    ):
        for method, method_options in (("sparse Bayes", {}), ("the prior", {"prior": prior_path})):
            row[f"{name}: {method}"] += [
                compute_correlation(lab.image(patterns, item.signal, **method_options).mean, item.truth)
                for item in test_acquisitions
            ]
    row["learned / true noise"].append(learned.prior.noise_in_signal / np.var(errors, 1).mean() ** 0.5)
    row["seconds"].append(seconds)


def _average_columns(row):
    return {key: float(np.mean(values)) for key, values in row.items()}


def run_denoisers_benchmark(options):
    """Tabulate each denoiser's PSNR on held-out frame pairs of one fiber."""
    columns, seconds = {}, defaultdict(list)
    with tempfile.TemporaryDirectory() as directory, create_lab(options.first_seed) as lab:
        lab.calibrate(run := Path(directory, "run"))
        spots = np.zeros((100, 24, 24))
        for image, rng in zip(spots, np.random.default_rng(options.first_seed).spawn(100), strict=True):
            image.flat[rng.choice(image.size, 5, replace=False)] = 1
        for name, targets in (("speckle", None), ("digits", "digits:100"), ("spots", spots)):
            if targets is not None:
                lab.control(run, targets, rounds=1)
            lab.record_pairs(run)
            column = columns[name] = {}
            for network in ("plain", "group", "dense-sparse", "equivariant", "learned-group"):
                result, duration_s = time_call(
                    lab.train_denoiser, Path(directory, f"{name}-{network}.safetensors"), run, network=network
                )
                column |= {
                    "short exposure": result.denoiser.noisy_db,
                    "tuned Gaussian blur": result.denoiser.blurred_db,
                }
                column[network] = result.denoiser.denoised_db
                seconds[network].append(duration_s)
    table_rows = [
        {"denoiser": name}
        | {scene: f"{column[name]:.1f} dB" for scene, column in columns.items()}
        | {"seconds": float(np.median(seconds[name])) if name in seconds else ""}
        for name in columns["speckle"]
    ]
    return [format_table(table_rows)]


def run_clusters_benchmark(options):
    """Tabulate k-means accuracy on the 1,000 built-in digits, with clusters optimally matched to labels."""
    with (resources.files("app.files") / "data" / "digits.npz").open("rb") as stream:
        labels = np.load(stream)["labels"]

    def score_clusters(name, cluster_digits):
        accuracies = []
        for seed in options.seeds:
            np.add.at(counts := np.zeros((10, 10)), (cluster_digits(seed), labels), 1)
            accuracies.append(counts[linear_sum_assignment(-counts)].sum() / len(labels))
        return {
            "representation": name,
            "mean": f"{np.mean(accuracies):.1%}",
            "range": f"{min(accuracies):.0%}–{max(accuracies):.0%}",
        }

    def create_clusterer(**settings):
        return lambda seed: Lab().learn_codes("digits:1000", seed=seed, **settings).clusters

    pixels = load_digits().reshape(1000, -1) / 255
    table_rows = [score_clusters("pixels", lambda seed: KMeans(10, n_init=10, random_state=seed).fit_predict(pixels))]
    table_rows += [
        score_clusters(f"sparse codes, λ {weight}", create_clusterer(network="sparse", weight=weight))
        for weight in (0.05, 0.15, 0.3)
    ]
    return [format_table([*table_rows, score_clusters("group-sparse codes, λ 0.45", create_clusterer())])]
