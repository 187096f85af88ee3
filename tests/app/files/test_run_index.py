"""A run's metadata survives a missing, corrupt or outdated manifest."""

import json
import shutil
from pathlib import Path

import pytest

from app.errors import LabError
from app.files.runs.store import Run
from app.lab import Lab
from tests.support.paths import DATA_DIRECTORY
from tests.support.simulated_bench import create_small_config, generate_spot_targets


def read_data_files(run):
    return {path: path.read_bytes() for path in run.glob("step-*/*") if path.name != "step.json"}


def test_restored_manifest_loses_no_later_step(rig):
    run, lab = Path("run"), rig.lab()
    earlier_manifest = (run / "manifest.json").read_bytes()
    lab.control(run, generate_spot_targets(3), rounds=1)
    Lab.set_notes(run, "written after the copy")
    expected = read_data_files(run)
    (run / "manifest.json").write_bytes(earlier_manifest)
    lab.control(run, generate_spot_targets(2), rounds=1)
    assert expected.items() < read_data_files(run).items()
    reader = Lab.open(run)
    assert [(step.number, step.result.targets) for step in reader.control_steps] == [(2, 3), (3, 2)]
    assert reader.manifest.notes == "written after the copy"


def test_step_directory_without_metadata_is_not_reused():
    run = Path(shutil.copytree(DATA_DIRECTORY / "run-v3", "run"))
    manifest = json.loads((run / "manifest.json").read_text())
    orphan_number = manifest["steps"].pop()["number"]
    (run / "manifest.json").write_text(json.dumps(manifest))
    expected = read_data_files(run)
    result = Lab(run / "lab_config.yaml").control(run, generate_spot_targets(2), rounds=1)
    assert expected.items() < read_data_files(run).items()
    assert Lab.open(run).control_steps[-1].number == orphan_number + 1
    assert f"Nothing describes {run / f'step-{orphan_number:03}'}" in result.warnings[0]


@pytest.mark.parametrize(
    "edit",
    [
        None,
        lambda text: "",
        lambda text: "[]",
        lambda text: text[:200],
        lambda text: text.replace('"seed": 0', '"seed": 5'),
        lambda text: text.replace('"calibrate"', '"calibration"'),
        lambda text: json.dumps(json.loads(text) | {"steps": []}),
    ],
)
def test_manifest_corrupt_is_rebuilt_from_step_records(run, edit):
    path, expected = run / "manifest.json", Lab.open(run).manifest
    edited = edit and edit(path.read_text())
    path.unlink() if edit is None else path.write_text(edited)
    assert (Lab.open(run).manifest, Lab.export(run, "out").step) == (expected, 2)
    Lab.set_notes(run, "")
    assert json.loads(path.read_text()) == expected.model_dump(mode="json")
    assert [backup.read_text() for backup in run.glob("manifest-replaced-*.json")] == ([edited] if edited else [])


def test_manifest_edited_notes_are_kept(run):
    path = run / "manifest.json"
    path.write_text(path.read_text().replace('"notes": ""', '"notes": "50 µm"'), encoding="utf-8-sig")
    assert Lab(create_small_config()).verify(run).warnings == []
    path.unlink()
    assert Lab.open(run).manifest.notes == "50 µm"


def test_step_record_corrupt_is_restored_from_manifest(run):
    expected = Lab.open(run).manifest
    (run / "step-001/step.json").write_text("{")
    Lab.set_notes(run, "")
    (run / "manifest.json").unlink()
    assert Lab.open(run).manifest == expected


@pytest.mark.parametrize("source", sorted(DATA_DIRECTORY.glob("run-v*")), ids=lambda path: path.name)
def test_run_any_format_survives_missing_manifest_after_write(source):
    run = Path(shutil.copytree(source, "run"))
    stored, data_files = Run(run), read_data_files(run)
    stored.list_calibration_headers()
    Lab.set_notes(run, stored.manifest.notes)
    assert (stored.corruption_warnings, list(run.glob("manifest-*")), read_data_files(run)) == ({}, [], data_files)
    (run / "manifest.json").unlink()
    rebuilt, expected = (opened.manifest.model_dump_json(exclude={"format_version"}) for opened in (Run(run), stored))
    assert rebuilt == expected


def test_stored_file_is_never_overwritten(run):
    with Run.open_locked(run) as opened, pytest.raises(LabError, match="never overwritten"):
        opened.write_arrays(opened.get_step(2), "targets", {"targets": 0})


def test_refit_missing_last_blocks_warns_and_keeps_better_model(run):
    blocks = sorted(run.glob("step-001/frames-*.h5"))
    for path in blocks[-3:]:
        path.unlink()
    result = Lab(create_small_config()).refit(run)
    assert result.warnings == [
        f"The blocks after {blocks[-4]} are missing, so {240 - result.frames} frames are left out."
    ]
    assert (result.kept, Run(run).get_calibration_step().number) == (False, 1)
