"""Imaging and denoising on a bench, and the files that they store."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from app.config.schema import Config
from app.errors import LabError, Stopped
from app.files.runs.acquisitions import list_acquired_steps, read_acquisition, read_exposure_pairs
from app.files.runs.store import Run
from app.lab import Lab
from app.procedures.events import Monitor, Previewed
from drivers.bench import devices
from drivers.types import BenchError
from tests.support.cli_runner import run_cli
from tests.support.device_bench import FakeOptics, create_device_config
from tests.support.fakes.instruments import FakePM100, needs_pty
from tests.support.imaging_fixtures import compute_correlation, make_point_sample, make_speckle, simulate_signal
from tests.support.paths import DATA_DIRECTORY, REPOSITORY_ROOT
from tests.support.simulated_bench import create_small_config


def run_image_command(command_line):
    return run_cli("image", *command_line.split())


def test_image_12_beads_300_patterns_3_percent_noise_recovers_sample():
    lab, events = Lab(Config(bench={"driver": "emulator", "seed": 11})), []
    measured = lab.image_demo("run", method="ridge", monitor=Monitor(events.append))
    assert measured.file.exists()
    assert any(isinstance(event, Previewed) for event in events)
    acquisition = read_acquisition(run := Run(Path("run")), list_acquired_steps(run)[0])
    patterns, truth = acquisition.patterns.values, acquisition.truth
    signal = acquisition.signal * np.random.default_rng(0).normal(1, 0.03, 300)
    result = lab.image(patterns, signal)
    assert compute_correlation(result.mean, truth) >= max(
        0.9, 2 * compute_correlation((signal - signal.mean()) @ patterns.reshape(300, -1), truth)
    )
    is_covered = np.abs(result.mean - truth) < 1.96 * np.sqrt(result.variance)
    assert is_covered[truth > 0.1 * truth.max()].mean() > 0.8
    assert is_covered[truth == 0].mean() > 0.95
    assert np.sqrt(result.variance).min() > 0.005


def test_measure_sample_calibrated_run_reuses_patterns_and_predicts_after_bend(run):
    lab = Lab(create_small_config())
    assert lab.record_patterns(run, 150).frames == 8
    chart = lab.measure_sample(run, 150, sample="chart", detector="meter", method="group")
    assert (chart.source, chart.emulated, chart.held_out_residual < 0.4) == ("recorded", True, True)
    assert np.array_equal(Lab.stored_image(run).mean, chart.mean)
    assert np.allclose(lab.image_again(run, method="group").mean, chart.mean, atol=1e-6 * chart.mean.max())
    assert lab.verify(run).fiber == "unchanged"  # the sample has been removed
    lab.bend(0.7)
    assert lab.recover(run).outcome == "learned"
    assert ((beads := lab.measure_sample(run, 150)).source, beads.true_correlation > 0.75) == ("predicted", True)
    with pytest.raises(LabError, match="has moved since"):
        lab.measure_sample(run, 150, source="recorded")


def test_measure_sample_function_bench_requires_patterns_and_keeps_readings_on_failure(rig):
    lab, sample = rig.lab(), np.pad(make_point_sample((12, 12), 3), 7)
    with pytest.raises(LabError, match="Record patterns first"):
        lab.measure_sample("new")
    assert lab.record_patterns("new", 100).patterns == 100
    for options, error in (({"count": 200}, "record patterns first"), ({"sample": "beads"}, "Only the emulator")):
        with pytest.raises(LabError, match=error):
            lab.measure_sample("new", **options)
    with pytest.raises(LabError, match="no meter"):
        lab.measure_sample("new", detector="meter")
    assert "Is the sample in place?" in lab.measure_sample("new", method="ridge").warnings[-1]

    rig.fault = lambda frames: frames * (1 - 0.7 * np.pad(np.ones((6, 6)), 10))
    with pytest.raises(LabError, match="take it out"):
        lab.record_patterns("new", 200)

    failure_frame = len(rig.masks) + 80
    rig.fault = lambda frames: frames * sample if len(rig.masks) < failure_frame else 1 / 0
    with pytest.raises(BenchError, match="ZeroDivisionError"):
        lab.measure_sample("new")
    result = lab.image_again("new")
    assert (result.emulated, 80 <= result.patterns < 100, compute_correlation(result.mean, sample) > 0.95) == (
        False,
        True,
        True,
    )
    rig.fault = lambda frames: frames
    assert lab.calibrate("new", 240).converged


@needs_pty
def test_measure_sample_pm100_detector_reconstructs_in_watts(monkeypatch):
    table, sample = FakeOptics(), np.pad(make_point_sample((12, 12), 3), 7)
    monkeypatch.setattr(devices.GenICamSettings, "open", lambda *_: table)
    monkeypatch.setattr(devices, "open_slm", lambda *_, **__: table)
    with (
        FakePM100(power_w=lambda: 1e-9 * ((table.grab_frame() - 100.0) * sample).sum()) as meter,
        Lab(create_device_config(sample_meter=meter.config | {"wavelength_nm": 532})) as lab,
    ):
        lab.record_patterns("run", 60)
        result = lab.measure_sample("run", detector="meter")
    assert (result.emulated, meter.wavelength_nm, compute_correlation(result.mean, sample) > 0.95) == (False, 532, True)
    assert result.mean[sample > 0] == pytest.approx(1e-9 * sample[sample > 0], rel=0.1)  # watts per count


def test_measure_sample_with_lag_and_bleaching_recovers_initial_sample(rig):
    rig.lag, lab, sample = 2, rig.lab(), np.pad(make_point_sample((12, 12), 8), 7)
    lab.record_patterns("new", 100)
    start = len(rig.masks)
    rig.fault = lambda frames: frames * sample * (1 - (len(rig.masks) - start) / 500)
    result = lab.measure_sample("new")
    assert result.converged
    assert "bleaching" in result.warnings[-1]
    assert result.mean.sum() == pytest.approx(sample.sum(), rel=0.05)  # brightness before bleaching


def test_prior_trained_on_signals_outperforms_sparse_bayes_with_few_patterns():
    patterns, rng = make_speckle(100, (16, 16)), np.random.default_rng(0)
    y, x = np.mgrid[:16, :16]
    samples = [np.exp(-((y - a) ** 2 + (x - b) ** 2) / 2).sum(0) for a, b in rng.uniform(2, 7, (33, 2, 4, 1, 1))]
    signals = np.stack([simulate_signal(patterns, sample, 0.3, seed) for seed, sample in enumerate(samples)])
    np.savez("all.npz", patterns=patterns, signals=signals[:30].T)
    result = run_image_command("prior --patterns all.npz --signal all.npz --out p.safetensors --steps 40 --json")
    prior = json.loads(result.stdout)["prior"]
    assert prior["held_out_residual"] < prior["residual_before"]
    assert prior["noise"] == pytest.approx(0.29, rel=0.25)
    scores = [
        np.mean(
            [
                compute_correlation(Lab().image(patterns[:20], signals[n, :20], **options).mean, samples[n])
                for n in (30, 31, 32)
            ]
        )
        for options in ({"prior": "p.safetensors"}, {})
    ]
    assert scores[0] > max(scores[1], 0.9)
    with pytest.raises(LabError, match="learned on frames of shape"):
        Lab().image(patterns[:, 1:], signals[0], prior="p.safetensors")
    with pytest.raises(LabError, match="it holds a prior"):
        Lab().denoise("p.safetensors", patterns)


def test_denoiser_trained_on_bench_pairs_outperforms_blur_and_loads_from_file(run):
    Path("lab_config.yaml").write_text(create_small_config().model_dump_json())
    assert "40 pairs of speckle" in run_cli("image", "pairs", "run", "--speckle", "--count", "40").stdout
    trained = run_image_command("train run --out d.safetensors --steps 60 --layers 3 --json")
    metadata = json.loads(trained.stdout)["denoiser"]
    assert metadata["denoised_db"] > metadata["blurred_db"] + 0.3 > metadata["noisy_db"]
    assert (metadata["emulated"], metadata["equivariance_error"] < 1e-5, Path("d.png").exists()) == (True, True, True)
    short, long = read_exposure_pairs(Run(run))
    np.save("short.npy", short[32:])
    assert "trained on the emulator" in run_image_command("denoise d.safetensors short.npy --out clean.npy").stdout
    denoised, expected = np.load("clean.npy"), metadata["ratio"] * long[32:]
    assert np.square(denoised - expected).mean() < 0.5 * np.square(short[32:] - expected).mean()
    assert "differ from the training data" in Lab().denoise("d.safetensors", long[0]).warnings[0]
    assert Lab().record_pairs(run).pairs == 5


@pytest.mark.parametrize(
    ("corrupt_pairs", "message"),
    [
        (lambda short, long: (long, short), "swapped"),
        (lambda short, long: (short[::-1], long), "in the same order"),
        (lambda short, long: (short[1:], long), "must be pairs"),
        (lambda short, long: (long, long), "the same frames"),
        (lambda short, long: (short, 0 * long), "blank"),
    ],
)
def test_train_denoiser_invalid_pairs_raise_without_output(corrupt_pairs, message):
    intensity, rng = make_speckle(10, (32, 32)), np.random.default_rng(0)
    short, long = corrupt_pairs(rng.poisson(3 * intensity), rng.poisson(300 * intensity))
    with pytest.raises(LabError, match=message):
        Lab().train_denoiser("d.safetensors", short=short, long=long, steps=1)
    assert not list(Path().glob("d.*"))


def test_train_denoiser_stopped_writes_no_file():
    intensity, monitor = make_speckle(4, (32, 32)), Monitor(lambda event: monitor.stop())
    with pytest.raises(Stopped):
        Lab().train_denoiser(
            "d.safetensors", short=np.random.default_rng(0).poisson(intensity), long=intensity, monitor=monitor
        )
    assert not list(Path().glob("d.*"))


def test_learn_codes_group_sparse_clusters_digits_better_than_sparse():
    def compute_accuracy(network):
        clusters, counts = Lab().learn_codes("digits:1000", network=network, steps=25).clusters, np.zeros((10, 10))
        np.add.at(counts, (clusters, np.load(REPOSITORY_ROOT / "app/files/data/digits.npz")["labels"]), 1)
        return counts[linear_sum_assignment(-counts)].sum() / 1000

    assert compute_accuracy("group") > compute_accuracy("sparse") + 0.03


@pytest.mark.parametrize("page", ["imaging", "constrained-networks"])
def test_imaging_docs_examples_give_expected_results(page, capsys):
    Path("lab_config.yaml").write_text(create_small_config().model_dump_json())
    namespace = {}
    exec(
        "\n".join(
            re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / f"docs/{page}.md").read_text("utf-8"), re.DOTALL)
        ),
        namespace,
    )
    assert namespace["point"].mean[3, 4] > 0.9 if page == "imaging" else namespace["sparse"][:4].min() > 0.8


def test_version_6_run_and_learned_files_load_completely():
    run = shutil.copytree(DATA_DIRECTORY / "run-v6", "run")
    stored = Lab.stored_image(run)
    assert compute_correlation(stored.mean, stored.pictures.truth) == pytest.approx(stored.true_correlation)
    assert Lab().image_again(run).true_correlation > stored.true_correlation - 0.05
    assert Lab().image_again(run, prior=DATA_DIRECTORY / "prior-v1.safetensors").converged
    short, long = read_exposure_pairs(Run(Path(run)))
    assert "Group matrices" in Lab.open_denoiser(file := DATA_DIRECTORY / "denoiser-v1.safetensors").panels
    assert compute_correlation(Lab().denoise(file, short).frames, long) > compute_correlation(short, long)
