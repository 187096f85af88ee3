"""Runs of every stored format open, and missing, corrupt or untrusted run files are handled safely."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from app.atomic import write_atomically
from app.config.model_registry import MODELS
from app.errors import LabError, Stopped
from app.files.runs.manifest import CalibrationStep
from app.files.runs.migrations import upgrade_model_weights
from app.files.runs.store import Run, read_block
from app.lab import Lab
from app.procedures.acquisition.probe_dataset import ProbeDataset
from app.procedures.checkpoints import load_model, load_probes
from app.procedures.events import Exposed, Monitor
from app.services.run_context import resolve_run_config
from tests.support.paths import DATA_DIRECTORY
from tests.support.simulated_bench import create_small_config, generate_spot_targets


def read_data_files(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*.*")
        if path.name not in ("manifest.json", "step.json", ".lock")
    }


def test_run_is_readable_with_plain_h5py(run):
    with h5py.File(run / "step-001/frames-000001.h5") as block:
        assert (block["masks"].shape, block["frames"].shape, block["role"][()]) == ((4, 14, 14), (4, 26, 26), b"probe")
        assert block["masks"].dtype == block["frames"].dtype == np.float32
    assert [step["kind"] for step in json.loads((run / "manifest.json").read_text())["steps"]] == [
        "calibrate",
        "control",
    ]


def test_stored_probes_take_under_40_percent_of_float32(run):
    with h5py.File(run / "step-001/frames-000004.h5") as block:
        datasets = block["frames"], block["masks"]
        assert sum(data.id.get_storage_size() for data in datasets) < 0.4 * sum(data.nbytes for data in datasets)


@pytest.mark.parametrize("name", sorted({path.parts[-3] for path in DATA_DIRECTORY.glob("run-*/*/frames-*.h5")}))
def test_write_block_extends_any_format_with_identical_arrays(name):
    with Run.open_locked(Path(shutil.copytree(DATA_DIRECTORY / name, "run"))) as run:
        step = run.list_calibrations()[0]
        headers = run.list_block_headers(step)
        original = max(headers, key=lambda header: len(header.index)).path
        run.write_block(step, len(headers) + 1, read_block(original))
    *_, appended = extended = Run(run.directory).list_block_headers(step)
    assert len(extended) == len(headers) + 1
    with h5py.File(original) as expected, h5py.File(appended.path) as actual:
        for key in ("frames", "masks", "exposure", "index"):
            assert actual[key][()].tobytes() == expected[key][()].tobytes()


def test_upgrade_model_weights_adds_only_missing_field_vae_arrays():
    weights = {"matrix": np.ones((2, 5, 3))}
    assert upgrade_model_weights(weights).keys() == {"matrix"}
    upgraded = upgrade_model_weights(weights := weights | {"basis.functions": np.ones(1)})
    assert (upgraded["doubt"].shape, upgraded["slopes"].shape) == ((2, 5, 0), (2, 0, 5, 3))
    assert upgrade_model_weights(weights | {"doubt": np.ones((2, 5, 1))})["doubt"].shape == (2, 5, 1)


def test_open_version_1_run_exports_and_continues():
    source = DATA_DIRECTORY / "run-v1"
    Lab.export(source, "out")
    assert np.load("out/masks.npy").shape == (2, 6, 6)
    run = shutil.copytree(source, "run")
    lab = Lab(source / "lab_config.yaml")
    assert lab.control(run, generate_spot_targets(2), rounds=2, goal=1).measured_correlation > 0.9
    assert lab.calibrate(run, 150).converged


def test_open_version_2_run_loads_every_model():
    source = DATA_DIRECTORY / "run-v2"
    run, lab = Path(shutil.copytree(source, "run")), Lab(source / "lab_config.yaml")
    steps = Run(run).list_steps(CalibrationStep)
    assert [step.result.model for step in steps] == ["field", "ggs", "dense"]
    for step in steps:
        model = load_model(Run(run), step, lab.config, MODELS[step.result.model].load_class())
        assert model.score_prediction(load_probes(Run(run), ProbeDataset(model), Monitor()).get_batch()) > 0.6
    Lab.export(run, "out")
    assert np.load("out/masks.npy").shape == (2, 4, 4)
    assert lab.control(run, generate_spot_targets(2), rounds=1).model == "dense"


def test_open_version_3_run_keeps_corrections_and_frame_count():
    source = DATA_DIRECTORY / "run-v3"
    run, lab = Path(shutil.copytree(source, "run")), Lab(source / "lab_config.yaml")
    calibration = Run(run).find_latest_calibration()[1]
    assert (len(calibration.corrections), Run(run).count_calibration_frames()) == (2, calibration.frames)
    Lab.export(run, "out")
    assert np.load("out/masks.npy").shape == (2, 6, 6)
    result = lab.control(run, generate_spot_targets(2), rounds=1)
    assert (result.measured_correlation > 0.85, result.warnings) == (True, [])


def test_open_version_4_run_keeps_log_and_fiber_state():
    source = DATA_DIRECTORY / "run-v4"
    run, lab = Path(shutil.copytree(source, "run")), Lab(source / "lab_config.yaml")
    reader = Lab.open(run)
    assert [step.kind for step in reader.manifest.steps] == ["calibrate", "recover", "hold", "control"]
    log = reader.log()
    assert (len(log.cycles), [note.kind for note in log.notes]) == (6, ["learned", "start", "end"])
    assert len(log.places) >= 2
    assert reader.embedding().nonempty_series
    assert lab.verify(run).fiber == "unchanged"
    lab.bend(0)
    assert lab.recover(run, 4).outcome == "inferred"


def test_open_version_5_run_keeps_retina_results():
    source = DATA_DIRECTORY / "run-v5"
    retina = Lab.open(source).retina()
    assert (retina.result.system, retina.result.converged, retina.original().recorded.shape) == (
        "proxy",
        True,
        (483, 1),
    )
    assert all(plot.nonempty_series for plot in retina.create_plots())
    Lab.export(source, "out")
    assert np.load("out/reduced.npy")[100, 1] == pytest.approx([130.0, 123.7, 125.3, 122.5], abs=0.1)


def test_open_version_8_run_keeps_its_import_masks_and_bench():
    source = DATA_DIRECTORY / "run-v8"
    run, lab = Path(shutil.copytree(source, "run")), Lab(source / "lab_config.yaml")
    reader = Lab.open(run)
    assert [step.kind for step in reader.manifest.steps] == ["calibrate", "solve", "link", "control"]
    assert (reader.manifest.imported.source, reader.calibration.frames) == ("recording", 150)
    assert reader.read_round_masks(reader.get_mask_step(2)[0], 1)[0, 0, :3] == pytest.approx(
        [1.0089, 4.3661, 3.1296], abs=1e-3
    )
    assert lab.predict_frames(run, np.zeros((6, 6)))[0, 5, 4:7] == pytest.approx([4893.8, 4651.9, 4125.4], rel=1e-3)
    assert lab.control(run, generate_spot_targets(2), rounds=1).measured_correlation > 0.95


def test_open_version_10_run_keeps_both_channels():
    run = Path(shutil.copytree(DATA_DIRECTORY / "run-v10", "run"))
    assert Lab.open(run).calibration.channels == len(Lab.get_transmission_matrix(run)) == 2
    assert Lab(run / "lab_config.yaml").verify(run).fiber == "unchanged"


def test_open_version_11_run_keeps_its_cosine_basis():
    run = Path(shutil.copytree(DATA_DIRECTORY / "run-v11", "run"))
    lab = Lab(run / "lab_config.yaml")
    assert "basis.frequencies" in Run(run).read_weights(Run(run).find_latest_calibration()[0], "model")
    assert lab.verify(run).fiber == "unchanged"
    assert lab.play(run, rate_hz=1000).measured_correlation > 0.85


def test_open_version_9_run_keeps_its_validations():
    run = Path(shutil.copytree(DATA_DIRECTORY / "run-v9", "run"))
    (run / "manifest.json").unlink()
    with pytest.raises(LabError, match="`verify` measured a likeness"):
        Lab.export(run, "out")
    assert Lab(run / "lab_config.yaml").verify(run).fiber == "unchanged"
    assert Lab.export(run, "out").step == 2


def test_open_version_9_run_keeps_scalar_emulator_after_retuning():
    run = Path(shutil.copytree(DATA_DIRECTORY / "run-v9", "run"))
    lab = Lab(run / "lab_config.yaml")
    assert lab.config.bench.fiber.polarisation_mixing == 1
    lab.snap()  # the live view opens the config's own emulator
    assert lab.verify(run).fiber == "unchanged"
    assert lab.play(run, rate_hz=1000).measured_correlation > 0.85
    lab.control(run, generate_spot_targets(1), rounds=1)
    with Run.open_locked(run) as locked_run:
        locked_run.manifest.bench.tuned_in_step = locked_run.manifest.steps[-1].number
        locked_run.save()
    assert resolve_run_config(lab.config, run).bench.fiber.polarisation_mixing == 0


def test_open_version_7_run_keeps_interrupted_steps():
    source = DATA_DIRECTORY / "run-v7"
    run, lab = Path(shutil.copytree(source, "run")), Lab(source / "lab_config.yaml")
    reader = Lab.open(run)
    assert (len(reader.log().cycles), reader.hold_steps[0].result.ended) == (65, "interrupted")
    step, result = reader.control(4)
    assert (step.resumes, result.resumed_frames) == ([3], 2)
    assert np.array_equal(reader.shot(step, 1, 1).mask, reader.read_round_masks(step, 1)[1])
    assert lab.control(run, generate_spot_targets(2), rounds=1).measured_correlation > 0.85


def test_open_version_3_run_keeps_curves_predictions_and_notes():
    reader = Lab.open(DATA_DIRECTORY / "run-v3-plots")
    assert all(series.y for plot in reader.plots() for series in plot.series)
    assert np.nanmedian(reader.read_calibration_history().speckle.quality) > 0.9
    capture = reader.shot(reader.control()[0], 2, 1)
    assert np.corrcoef(capture.predicted.ravel(), capture.frame.ravel())[0, 1] > 0.95
    assert reader.manifest.notes == "A small fiber."


def test_later_steps_leave_data_files_unchanged(run):
    earlier_files = read_data_files(run)
    Lab(create_small_config()).calibrate(run, 300)
    Lab(create_small_config()).control(run, generate_spot_targets(2))
    assert earlier_files.items() < read_data_files(run).items()


def test_write_atomically_failure_keeps_old_file(tmp_path):
    def write_partially():
        with write_atomically(tmp_path / "a") as stream:
            stream.write(b"half")
            raise OSError(28, "No space left on device")

    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(LabError, match="No space left"):
        write_partially()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_locked_run_rejects_writer_and_allows_reader(run):
    with Run.open_locked(run):
        with pytest.raises(LabError, match="in use"):
            Lab(create_small_config()).calibrate(run)
        assert Lab.export(run, "out").step == 2


def test_calibrate_nonempty_directory_is_rejected_unchanged(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(LabError, match="not a run"):
        Lab(create_small_config()).calibrate(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("manifest.json", lambda data: data.replace(b'"format_version": ', b'"format_version": 9'), "newer"),
        ("step-001/model.safetensors", lambda data: data[:3000], "model.safetensors is missing or corrupt"),
    ],
)
def test_control_corrupt_file_names_cause(run, name, corrupt, message):
    (run / name).write_bytes(corrupt((run / name).read_bytes()))
    with pytest.raises(LabError, match=message):
        Lab(create_small_config()).control(run, generate_spot_targets(1))


def test_calibrate_missing_block_continues_with_warning(run):
    (run / "step-001/frames-000004.h5").unlink()  # the first probes after the bench was tuned
    result = Lab(create_small_config()).calibrate(run, 300)
    assert (result.converged, Run(run).manifest.bench.tuned_in_step) == (True, 1)
    assert "frames-000004.h5 is missing" in result.warnings[0]


def test_verify_missing_dark_frame_names_file(run):
    (run / "step-001/dark.h5").unlink()
    with pytest.raises(LabError, match=r"dark\.h5 is missing"):
        Lab(create_small_config()).verify(run)


def test_run_unregistered_model_is_readable_and_refits(run):
    for path in run.rglob("*.json"):
        path.write_text(path.read_text().replace('"field"', '"theirs"'))
    assert (Lab.compare(run).runs[0]["Model"], Lab.export(run, "out").step) == ("Model 'theirs'", 2)
    with pytest.raises(LabError, match="has no Model 'theirs'"):
        Lab(create_small_config()).control(run, generate_spot_targets(1))
    assert Lab(create_small_config()).refit(run, model="field").converged


def test_control_missing_calibration_frames_raises(run):
    for path in run.glob("step-001/frames-*"):
        path.unlink()
    with pytest.raises(LabError, match="lost its calibration's frames"):
        Lab(create_small_config()).control(run, generate_spot_targets(1))


def test_export_png_equals_rendered_npy_masks(run):
    Lab.export(run, "out")
    Lab.export(run, "out", "png")
    masks = np.load("out/masks.npy")
    assert (masks.shape, masks.dtype) == ((5, 14, 14), np.float32)
    for index, mask in enumerate(masks):
        with Image.open(f"out/mask-{index:05}.png") as image:
            assert np.array_equal(image, np.kron(np.rint(mask * (256 / (2 * np.pi))) % 256, np.ones((2, 2))))
    sidecar = json.loads(Path("out/masks.json").read_text())
    assert sidecar["emulated"]
    assert [target["name"] for target in sidecar["targets"]] == [f"array[{n}]" for n in range(5)]


def test_export_existing_files_require_overwrite(run, tmp_path):
    Lab.export(run, "out", "png")
    earlier_files = read_data_files(tmp_path / "out")
    Lab(create_small_config()).control(run, generate_spot_targets(2))
    with pytest.raises(LabError, match="--overwrite"):
        Lab.export(run, "out", "png")
    assert read_data_files(tmp_path / "out") == earlier_files
    Lab.export(run, "out", "png", overwrite=True)
    assert len(list(Path("out").glob("*.png"))) == 2
    Lab.export(run, "out", step=2, overwrite=True)
    assert sorted(path.name for path in Path("out").iterdir()) == ["masks.json", "masks.npy"]


def test_export_after_interrupted_control_requires_step(run):
    monitor = Monitor(lambda event: isinstance(event, Exposed) and monitor.stop())
    with pytest.raises(Stopped):
        Lab(create_small_config()).control(run, generate_spot_targets(2), monitor=monitor)
    with pytest.raises(LabError, match=r"finished no round.*--step to one of: 2"):
        Lab.export(run, "out")
    assert Lab.export(run, "out", step=2).step == 2


@pytest.mark.parametrize("reference_type", ["link", "raw", "virtual"])
def test_read_round_masks_external_reference_is_rejected(run, tmp_path, reference_type):
    with h5py.File(other := tmp_path / "private.h5", "w") as file:
        file["masks"] = np.ones((5, 14, 14), "f4")
    with h5py.File(run / "step-002/round-001.h5", "r+") as file:
        del file["masks"]
        if reference_type == "link":
            file["masks"] = h5py.ExternalLink(str(other), "masks")
        elif reference_type == "raw":
            file.create_dataset("masks", (5, 14, 14), "f4", external=str(other))
        else:
            (layout := h5py.VirtualLayout((5, 14, 14), "f4"))[:] = h5py.VirtualSource(str(other), "masks", (5, 14, 14))
            file.create_virtual_dataset("masks", layout)
    reader = Lab.open(run)
    with pytest.raises(LabError, match="masks is a link or is stored in another file"):
        reader.read_round_masks(reader.control()[0], 1)


def test_open_run_never_imports_stored_bench_function(rig, monkeypatch):
    rig.lab().control("run", generate_spot_targets(2), rounds=1)
    for path in Path("run").rglob("*.json"):
        path.write_text(path.read_text().replace("test_rig:", "theirs:"))
    Path("run/theirs.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend("run")
    assert Lab.compare("run").runs[0]["Bench"] == "real"
    assert Lab(create_small_config()).preview("run", generate_spot_targets(1)).predicted_correlation[0] > 0.9
    assert Lab.export("run", "out", what="matrix").converged
    assert not Path("imported").exists()
