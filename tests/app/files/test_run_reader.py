"""Reading and exporting a stored run: curves, images, the transmission matrix, plots and the report."""

import csv
import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import loadmat

from app.errors import LabError, Stopped
from app.files.export.writers import WouldOverwriteError
from app.files.layout import Layout
from app.files.runs import latent_embedding
from app.lab import Lab
from app.procedures.events import Loss, Monitor
from tests.support.cli_runner import run_cli
from tests.support.paths import DATA_DIRECTORY
from tests.support.simulated_bench import SimulatedBench, create_small_config, create_tiny_bench, generate_spot_targets


def test_history_after_stop_equals_emitted_losses():
    emitted_losses = []

    def record_loss(event):
        emitted_losses.extend([event.value] if isinstance(event, Loss) else [])
        if should_stop and emitted_losses:
            monitor.stop()

    lab, monitor, should_stop = Lab(create_small_config()), Monitor(record_loss), True
    with pytest.raises(Stopped):
        lab.calibrate("run", 200, monitor=monitor)
    should_stop = False
    lab.calibrate("run", 240, monitor=Monitor(record_loss))
    assert Lab.open("run").read_calibration_history().model_loss == emitted_losses


def test_shot_reproduces_stored_scores(run):
    reader = Lab.open(run)
    step, result = reader.control()
    scores = reader.scores(step, result.round)
    for index in range(5):
        capture = reader.shot(step, result.round, index)
        assert np.array_equal(capture.mask, reader.read_round_masks(step, result.round)[index])
        predicted = np.corrcoef(capture.target.ravel(), capture.predicted.ravel())[0, 1]
        assert predicted == pytest.approx(scores["predicted_correlation"][index], abs=1e-4)
        assert capture.predicted.sum() == pytest.approx(capture.frame.sum(), rel=0.15)


@pytest.mark.parametrize("name", sorted(path.name for path in DATA_DIRECTORY.glob("run-*")))
def test_reader_any_format_exports_plots_and_accepts_notes(name, monkeypatch):
    monkeypatch.setattr("app.reporting.pdf_report._encode_figure", lambda figure, _: b"")  # rendering is tested below
    monkeypatch.setattr(latent_embedding, "MAX_EMBEDDING_SAMPLES", 30)  # limits the t-SNE of a retina run
    run = shutil.copytree(DATA_DIRECTORY / name, "run")
    reader = Lab.open(run)
    if not reader.run.is_retina:
        step, result = reader.control()
        assert reader.shot(step, result.round, 1).frame.max() > 0
    curve = "correlation-by-round" if reader.run.is_retina else "pearson-correlation"
    assert f"emulated-{curve}.csv" in Lab.export(run, "out", what="plots").files
    Lab.set_notes(run, "µ\nsecond")
    assert Lab.open(run).manifest == reader.manifest.model_copy(update={"notes": "µ\nsecond", "format_version": 11})


@pytest.mark.parametrize("model", ["field", "ggs"])
def test_export_matrix_predicts_camera_counts(model):
    rig = SimulatedBench((22, 30), 7.7, (1, 5), v_number=10.0, input_side=9)
    rig.lab().calibrate("run", 140 if model == "field" else 450, model=model)
    for file_format in ("npy", "mat", "h5"):
        Lab.export("run", "out", file_format, what="matrix")
    matrix, metadata = np.load("out/matrix.npy"), json.loads(Path("out/matrix.json").read_text())
    with h5py.File("out/matrix.h5") as file:
        assert np.array_equal(file["matrix"], matrix) & np.array_equal(loadmat("out/matrix.mat")["matrix"], matrix)
    mask = np.random.default_rng(1).uniform(0, 2 * np.pi, (1, *rig.input_shape))
    predicted = np.abs(matrix @ np.append(np.exp(1j * mask), 1)).reshape(metadata["grid_shape"]) ** 2
    (top, left), (height, width) = map(round, metadata["grid_origin_px"]), metadata["grid_shape"]
    expected = rig.light(mask)[0, top : top + height, left : left + width]
    assert metadata["grid_pitch_px"] == [1, 1]
    assert np.linalg.norm(predicted - expected) < 0.25 * np.linalg.norm(expected)


def test_export_plots_and_report_writes_expected_files(run):
    Lab.set_notes(run, "$5 or $\\broken{ 光纤\n" * 30)
    for what in ("plots", "report"):
        assert run_cli("export", str(run), "out", "--what", what).exit_code == 0
    with Path("out/emulated-pearson-correlation.csv").open(encoding="utf-8-sig") as file:
        measured = [float(row["r"]) for row in csv.DictReader(file) if row["series"] == "measured"]
    assert measured == pytest.approx([scores.measured_correlation for scores in Lab.open(run).control()[1].rounds])
    assert len(list(Path("out").glob("*.png"))) == len(list(Path("out").glob("*.csv"))) == 8
    assert len(re.findall(rb"/Type /Page\b", Path("out/report.pdf").read_bytes())) == 1
    Lab.set_notes(run, "changed")
    with pytest.raises(WouldOverwriteError):
        Lab.export(run, "out", what="report")


def test_cli_show_lists_notes_and_compares_runs(run):
    for line in ("one", "two"):
        assert run_cli("note", str(run), line).exit_code == 0
    summaries = json.loads(run_cli("show", str(run), str(DATA_DIRECTORY / "run-v1"), "--json").stdout)["runs"]
    assert [summary["Notes"] for summary in summaries] == ["one\ntwo", ""]
    assert re.search(r"Bench +EMULATED +EMULATED", run_cli("show", str(run), str(DATA_DIRECTORY / "run-v1")).stdout)


def test_control_other_model_refits_or_raises():
    lab, run = create_tiny_bench().lab(), "run"
    lab.calibrate(run, 120)
    with pytest.raises(LabError, match="GGS 2-1 did not converge"):
        lab.control(run, generate_spot_targets(1), model="ggs")
    assert lab.control(run, generate_spot_targets(1), rounds=1).model == "field"
    lab.calibrate(run, 450)
    assert lab.control(run, generate_spot_targets(1), rounds=1, model="ggs").model == "ggs"


def test_preview_targets_from_other_run_keep_position_in_core(run):
    Lab(create_small_config()).control(run, ["spots:0.3,0.5", "text:F"], layout=Layout(angle_deg=90), rounds=1)
    lab = SimulatedBench(frame=(40, 50), radius_px=15, centre_px=(2, -6)).lab()
    lab.calibrate("new", 260)
    reused = lab.preview("new", run)
    assert reused.names == Lab.open(run).scores(Lab.open(run).control()[0], 1)["names"].tolist()
    direct = lab.preview("new", "spots:0.3,0.5", layout=Layout(angle_deg=90))
    assert np.corrcoef(reused.target.ravel(), direct.target.ravel())[0, 1] > 0.95
    assert len(lab.preview("new", DATA_DIRECTORY / "run-v1").names) == 2


def test_export_plots_overwrite_removes_earlier_plots(run):
    Lab.export(run, "out", what="plots")
    files = Lab.export(DATA_DIRECTORY / "run-v1", "out", what="plots", overwrite=True).files
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(files)
