"""The retina task, from a recording or images to exported stimuli."""

import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy import io

from app.errors import LabError, Stopped
from app.files.export.writers import WouldOverwriteError
from app.files.runs import latent_embedding
from app.lab import Lab
from app.procedures.events import Monitor, RoundFinished
from models.retina.vae import RetinaVAE
from tests.support.cli_runner import run_cli
from tests.support.paths import REPOSITORY_ROOT
from tests.support.retina_fixtures import make_quick_retina_lab, make_recording

MINIMAL_TRAINING = {"model_steps": 1, "actor_steps": 1, "rounds": 1}


def save_recording(name="tiny.npz", **options):
    stimulus, spikes, _ = make_recording(**options)
    np.savez(name, stimulus=stimulus, spikes=spikes)
    return stimulus, spikes


def test_retina_demo_on_emulator_outperforms_every_baseline(monkeypatch):
    monkeypatch.setattr(latent_embedding, "MAX_EMBEDDING_SAMPLES", 30)  # limits the t-SNE of the summary figure
    Path("lab_config.yaml").write_text("retina: {minutes: 0.5, model_steps: 3, actor_steps: 1, rounds: 1}")
    cli_result = run_cli("retina", "demo", "--json")
    result = json.loads(cli_result.stdout)
    assert (cli_result.exit_code, result["system"], result["emulated"], result["cells"]) == (0, "emulator", True, 9)
    assert 0.3 < result["ceiling"] < 0.65
    assert result["ceiling"] > result["correlation"] > 1.1 * max(result["baselines"].values())
    assert "an emulated retina" in cli_result.stderr
    assert Path(result["picture"]).read_bytes().startswith(b"\x89PNG")

    assert run_cli("export", result["run"], "out").exit_code == 0
    original, reduced = np.load("out/original.npy"), np.load("out/reduced.npy")
    assert original.shape == reduced.shape == (result["held_out_frames"], 50, 50)
    assert np.corrcoef(original[:, 25, 25], reduced[:, 25, 25])[0, 1] > 0.6


def test_retina_recording_is_evaluated_through_fitted_proxy(retina_run):
    reader = Lab.open(retina_run)
    result = reader.retina().result
    assert (result.system, result.recording, result.converged, len(result.rounds)) == ("proxy", "cells.npz", True, 2)
    assert result.frames == pytest.approx(8100 / 3, rel=0.06)
    assert result.proxy.correlation > 0.98 * result.proxy.linear_nonlinear_correlation > 0.6
    assert result.share_of_ceiling > 0.85 > max(result.baselines.values()) / result.ceiling
    with h5py.File(retina_run / "step-001/held-out.h5") as file:
        pairs = zip(file["rates"][:].T, file["spikes"][:].T, strict=True)
        uncorrected = np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs])
    assert 0.95 * result.ceiling < uncorrected < result.ceiling
    assert all(plot.nonempty_series for plot in reader.plots())
    assert re.search(r"System +fitted PROXY", run_cli("show", str(retina_run)).stdout)
    assert not list(retina_run.glob(".*[!k]"))  # no temporary copy remains; only the lock file is hidden


def test_retina_latents_after_training_approach_true_system(retina_run):
    with h5py.File(retina_run / "step-001/latent-002.h5") as file:
        initial_error, final_error = (
            np.square(file[name][:] - file["true system"][:]).mean() for name in ("start", "round 2")
        )
    assert final_error < 0.95 * initial_error


def test_retina_held_out_frames_do_not_affect_weights(monkeypatch):
    stimulus, spikes = save_recording(frames=3000)
    np.savez(
        "other.npz",
        stimulus=np.vstack([stimulus[:2700], stimulus[:2699:-1] // 2]),
        spikes=np.vstack([spikes[:2700], spikes[:300]]),
    )
    sample_counts = []
    monkeypatch.setattr(RetinaVAE, "add_samples", lambda _, samples: sample_counts.append(len(samples.frames)))
    for name in ("tiny", "other"):
        make_quick_retina_lab(**MINIMAL_TRAINING).retina(name, recording=f"{name}.npz")
    for weights in ("proxy", "model-001", "actor-001"):
        assert len({Path(name, "step-001", f"{weights}.safetensors").read_bytes() for name in ("tiny", "other")}) == 1
    assert sum(sample_counts) == 2 * (16 // 3)


def test_retina_rescaled_stimulus_gives_same_correlation():
    stimulus, spikes = save_recording()
    np.savez("rescaled.npz", stimulus=1e6 + (stimulus - 127.5) / 64, spikes=spikes)
    original_result, rescaled_result = (
        make_quick_retina_lab(**MINIMAL_TRAINING).retina(name, recording=f"{name}.npz") for name in ("tiny", "rescaled")
    )
    assert rescaled_result.correlation == pytest.approx(original_result.correlation, abs=1e-3)


def test_retina_uncorrelated_spikes_exit_3_with_warning():
    stimulus, spikes = save_recording(frames=3000)
    np.savez("late.npz", stimulus=stimulus, spikes=np.roll(spikes, 500, 0))
    Path("lab_config.yaml").write_text(f"retina: {MINIMAL_TRAINING}")
    cli_result = run_cli("retina", "learn", "run", "--recording", "late.npz")
    assert cli_result.exit_code == 3
    assert "no better than chance" in cli_result.stdout


def test_retina_export_matches_scored_stimuli(retina_run):
    retina = Lab.open(retina_run).retina()
    assert Lab.export(retina_run, "out").files == ["codes.npy", "reduced.npy", "stimuli.json"]
    reduced, codes = np.load("out/reduced.npy"), np.load("out/codes.npy")
    assert (reduced.shape, codes.shape) == ((844, 6, 8), (844, 4))
    assert np.abs(reduced[39:] - retina.reduced().frames).max() < 0.51
    assert "frames 8,100 to 8,943" in json.loads(Path("out/stimuli.json").read_text())["frames"]

    Path("out/original.mat").write_text("the user's own")
    with pytest.raises(WouldOverwriteError):
        Lab.export(retina_run, "out", "h5", stimulus="cells.npz")
    cli_result = run_cli(
        "retina", "export", str(retina_run), "out", "--format=H5", "--stimulus=cells.npz", "--overwrite"
    )
    assert "a proxy fitted to cells.npz" in cli_result.stdout
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "codes.h5",
        "original.mat",
        "reduced.h5",
        "stimuli.json",
    ]
    with h5py.File("out/reduced.h5") as file:
        assert len(file["reduced"]) == 9000
        assert np.allclose(file["reduced"][8100:8944], reduced, atol=0.1)
    Lab.export(retina_run, "mat", "mat")
    assert np.array_equal(io.loadmat("mat/reduced.mat")["reduced"], reduced)


def test_retina_export_rejected_or_stopped_keeps_previous_files(retina_run):
    Lab.export(retina_run, "out")
    original_files, stimulus = {path: path.read_bytes() for path in Path("out").iterdir()}, make_recording(300)[0]
    for movie, message in ((stimulus / 255, "same units"), (stimulus[:, :5], "frames of 6 × 8")):
        np.save("movie.npy", movie)
        with pytest.raises(LabError, match=message):
            Lab.export(retina_run, "out", stimulus="movie.npy", overwrite=True)
    with pytest.raises(LabError, match="would be replaced"):
        Lab.export(retina_run, "out", stimulus="out/reduced.npy", overwrite=True)
    monitor = Monitor(lambda event: monitor.stop() if event.stage.startswith("Writing") else None)
    with pytest.raises(Stopped):
        Lab.export(retina_run, "out", stimulus="cells.npz", overwrite=True, monitor=monitor)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == original_files


def test_retina_stop_keeps_finished_rounds_and_goal_ends_training():
    save_recording()
    monitor = Monitor(lambda event: monitor.stop() if isinstance(event, RoundFinished) else None)
    with pytest.raises(Stopped):
        make_quick_retina_lab(**MINIMAL_TRAINING).retina("run", recording="tiny.npz", rounds=3, monitor=monitor)
    assert "interrupted after round 1" in Lab.export("run", "first").warnings[-1]
    result = make_quick_retina_lab(**MINIMAL_TRAINING).retina(
        "run", recording="tiny.npz", rounds=3, goal=0.01, bottleneck=9, model_steps=4
    )
    assert (len(result.rounds), Lab.open("run").retina().step.number) == (1, 2)
    Lab.export("run", "out", step=1)
    assert np.load("out/codes.npy").shape[1] == 4


@pytest.mark.usefixtures("run", "retina_run")
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("retina learn new --recording no.h5", "no such file"),
        ("retina learn new cells.npz", "give it as the recording"),
        ("retina learn new no.png", "no image file no.png"),
        ("retina learn new digits --recording cells.npz", "either pictures or a recording"),
        ("retina learn new --recording cells.npz --minutes 3", "all of a recording"),
        ("retina learn new --bottleneck 5", "1, 4, 9"),
        ("retina demo --preset large", "'quick' or 'paper'"),
        ("retina learn run", "a fiber's run"),
        ("retina export run new", "no reduced stimuli"),
        ("retina export retina new --step 2", "Set --step to one of"),
        ("retina export retina new --format png", "npy, mat, h5"),
        ("calibrate retina", "the retina task"),
        ("refit retina", "the retina task"),
        ("preview retina digits", "the retina task"),
        ("export retina new --what masks", "the retina task"),
    ],
)
def test_retina_cli_invalid_arguments_exit_2_without_output(command_line, message):
    result = run_cli(*command_line.split())
    assert (result.exit_code, message in result.stderr, Path("new").exists()) == (2, True, False), result.stderr


def test_retina_docs_example_exports_reduced_stimuli():
    save_recording("cells.npz")
    Path("lab_config.yaml").write_text(f"retina: {MINIMAL_TRAINING}")
    exec(
        *re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/retina.md").read_text("utf-8"), re.DOTALL),
        namespace := {},
    )
    assert namespace["rates"].shape == (161, 3)
    assert Path("reduced/reduced.h5").exists()


def test_retina_full_disk_raises_before_training(monkeypatch):
    save_recording()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10))
    with pytest.raises(LabError, match=r"working copy of the movies would take .* free"):
        make_quick_retina_lab().retina("run", recording="tiny.npz")
