"""`import-recording` and `predict`, on common file layouts and common recording errors."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.io import savemat

from app.errors import Stopped
from app.files.imports.options import RecordingOptions
from app.files.imports.recording import compute_frame_statistics, open_recording
from app.files.runs.store import Run, read_block
from app.procedures.calibration.importing import pair_frames
from app.procedures.events import Progress
from fiberpilot import Config, Lab, LabError, Monitor
from tests.support.cli_runner import run_cli
from tests.support.recording_fixtures import compute_intensity, correlate_speckle, create_matrix, record_frames

MATRIX = create_matrix()
MASKS, FRAMES = record_frames(MATRIX, 100)
TEST_MASKS, TEST_FRAMES = record_frames(MATRIX, 50, seed=2)
LEVELS = np.rint(MASKS * 256 / (2 * np.pi)).astype(np.uint8)


@pytest.fixture
def lab():
    return Lab(Config())


def read_stored(run="run"):
    blocks = [read_block(header.path) for header in Run(Path(run)).list_calibration_headers()]
    return [np.concatenate([getattr(block, name) for block in blocks]) for name in ("index", "masks", "frames")]


def score_run(lab):
    return correlate_speckle(lab.predict_frames("run", TEST_MASKS), TEST_FRAMES)


def test_cli_imported_recording_predicts_solves_and_exports():
    dark = np.random.default_rng(0).integers(90, 110, (8, 8))
    np.save("levels.npy", LEVELS.reshape(100, 16))
    np.save("frames.npy", (FRAMES + dark).astype(np.uint16))
    np.save("dark.npy", np.stack([dark - 1, dark + 1]))
    options = "--two-pi-level", "256", "--dark", "dark.npy", "--full-scale", "65535", "--json"
    imported = json.loads(run_cli("import-recording", "run", "levels.npy", "frames.npy", *options).stdout)
    assert (imported["source"], imported["emulated"], imported["frames"]) == ("recording", False, 100)
    assert imported["held_out_correlation"] > 0.98
    np.testing.assert_allclose(read_stored()[2], FRAMES)

    np.save("test.npy", TEST_MASKS)
    for masks, frames in (("test.npy", TEST_FRAMES), ("levels.npy", FRAMES)):  # the run stores two_pi_level
        assert "predicted frames" in run_cli("predict", "run", masks, "out.npy", "--overwrite").stdout
        assert np.load("out.npy").dtype == np.float32
        assert correlate_speckle(np.load("out.npy"), frames) > 0.99
    assert run_cli("predict", "run", "test.npy", "out.npy").exit_code == 2
    assert run_cli("predict", "run", "test.npy", "test.npy", "--overwrite").exit_code == 2
    np.testing.assert_array_equal(np.load("test.npy"), TEST_MASKS)

    assert "Nothing was measured" in run_cli("solve", "run", "spots:1").stdout
    assert "predicted, not measured" in run_cli("export", "run", "masks").stdout
    assert np.load("masks/masks.npy").shape == (1, 4, 4)
    assert "not measured" in run_cli("show", "run").stdout


def save_matlab():
    savemat("all.mat", {"masks": MASKS.transpose(1, 2, 0), "frames": FRAMES.transpose(1, 2, 0), "exposure": 0.1})
    return "all.mat", "all.mat", {}


def save_matlab_columns():
    flattened = {"X": MASKS.transpose(2, 1, 0).reshape(16, 100), "Y": FRAMES.transpose(2, 1, 0).reshape(64, 100)}
    savemat("all.mat", flattened)
    return "all.mat", "all.mat", {"masks_key": "X", "frames_key": "Y", "order": "columns"}


def save_count_first_matlab():
    savemat("masks.mat", {"phi": MASKS - 2 * np.pi})
    with h5py.File("frames.h5", "w") as file:
        file["scan/camera"] = FRAMES
    return "masks.mat", "frames.h5", {}


def save_images():
    Path("masks").mkdir()
    for index, levels in enumerate(LEVELS):
        Image.fromarray(levels).save(f"masks/mask {index}.png")
    tifffile.imwrite("frames.TIF", FRAMES.astype(np.uint16), photometric="minisblack")
    return "masks", "frames.TIF", {"two_pi_level": 256}


@pytest.mark.parametrize("save_files", [save_matlab, save_matlab_columns, save_count_first_matlab, save_images])
def test_import_recording_any_layout_stores_same_arrays(lab, save_files):
    masks, frames, options = save_files()
    assert lab.import_recording("run", masks, frames, **options).converged
    _, stored_masks, stored_frames = read_stored()
    np.testing.assert_allclose(np.exp(1j * stored_masks), np.exp(1j * MASKS), atol=1e-5)
    np.testing.assert_array_equal(stored_frames, FRAMES)
    flattened = MASKS.reshape(100, 16, order="F" if "order" in options else "C")
    assert correlate_speckle(lab.predict_frames("run", flattened), FRAMES) > 0.99


def test_export_and_predict_imported_run_use_recorded_grey_scale(lab):
    lab.import_recording("run", MASKS * 200 / (2 * np.pi), FRAMES, two_pi_level=200)
    assert correlate_speckle(lab.predict_frames("run", TEST_MASKS * 200 / (2 * np.pi)), TEST_FRAMES) > 0.99
    solved = lab.solve_masks("run", "spots:1")
    Lab.export("run", "out", "png")
    levels = np.asarray(Image.open("out/mask-00000.png"))
    np.testing.assert_allclose(np.exp(2j * np.pi * levels / 200), np.exp(1j * solved.masks[0]), atol=0.02)


def drop_frame(row):
    masks, frames = record_frames(MATRIX, 400)
    return masks[:-1], np.delete(frames, row, 0)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((MASKS, FRAMES[:-1]), {}, "100 masks and 99 frames"),
        ((LEVELS, FRAMES), {}, "look like grey levels.*--two-pi-level"),
        ((np.degrees(MASKS), FRAMES), {}, "grey levels or degrees"),
        ((MASKS / (2 * np.pi), FRAMES), {}, "span only 0.99.* radians"),
        ((np.pi * (np.pi < MASKS), FRAMES), {}, "binary"),
        ((MASKS[:10], FRAMES[:10]), {}, "10 are distinct"),
        ((np.exp(1j * MASKS), FRAMES), {}, "complex"),
        ((MASKS, FRAMES.reshape(100, 64)[:, :60]), {}, "--frame-shape"),
        ((MASKS, FRAMES * np.nan), {}, "every frame holds NaN"),
        ((MASKS, FRAMES), {"dark": np.zeros((8, 9))}, r"dark frames.*\(count, 8, 8\)"),
        ((MASKS, FRAMES), {"dark": FRAMES + 5000}, "not above the dark level"),
        ((MASKS, FRAMES), {"full_scale": 255}, "--full-scale is 255"),
        ((MASKS, FRAMES), {"two_pi_level": -1}, "two_pi_level"),
        (("absent.npy", FRAMES), {}, "no file absent.npy"),
        *((drop_frame(row), {}, "dropped or repeated a frame") for row in (40, 200, 360)),
    ],
)
def test_import_recording_bad_input_names_cause_and_creates_no_run(lab, arrays, options, message):
    with pytest.raises(LabError, match=message):
        lab.import_recording("run", *arrays, **options)
    assert not Path("run").exists()


@pytest.mark.parametrize(("shift", "phrase"), [(1, "lag behind their masks by 1"), (-1, "ahead of their masks by 1")])
def test_import_recording_shifted_frames_are_realigned(lab, shift, phrase):
    result = lab.import_recording("run", MASKS, np.roll(FRAMES, shift, 0))
    assert phrase in result.corrections[0]
    assert result.frames == 99
    assert score_run(lab) > 0.99


def test_import_recording_weak_shift_is_detected_by_fitting(lab, monkeypatch):
    monkeypatch.setattr("app.procedures.calibration.importing.find_shifts", lambda masks, samples: [])
    assert "ahead of their masks by 1" in lab.import_recording("run", MASKS, np.roll(FRAMES, -1, 0)).corrections[0]
    assert score_run(lab) > 0.99
    with pytest.raises(LabError, match="rows 360 to 397 are shifted"):
        lab.import_recording("dropped", *drop_frame(360))


def test_import_recording_nan_rows_are_reported_and_omitted(lab):
    masks, frames = MASKS.copy(), FRAMES.copy()
    masks[7, 0, 0], frames[0, 2, 3], frames[41] = np.nan, np.inf, np.nan
    frames[:, 5, 5] = np.nan
    warnings = " ".join(lab.import_recording("run", masks, frames).warnings)
    assert "masks hold NaN or infinite values, and were left out: 7," in warnings
    assert "frames hold NaN or infinite values, and were left out: 0, 41," in warnings
    assert "1 pixels are NaN in every frame" in warnings
    assert read_stored()[0].tolist() == [row for row in range(100) if row not in (0, 7, 41)]
    assert score_run(lab) > 0.98


def test_import_recording_offset_and_saturation_predicts_raw_counts(lab):
    result = lab.import_recording("run", MASKS, (FRAMES + 800).clip(max=4095))
    assert "black level" in result.corrections[0]
    np.testing.assert_allclose(
        lab.predict_frames("run", TEST_MASKS).mean(), (TEST_FRAMES + 800).clip(max=4095).mean(), rtol=0.02
    )
    assert lab.write_predictions("run", TEST_MASKS, "out.npy").is_clipped
    assert np.load("out.npy").max() == pytest.approx(4095)


@pytest.mark.parametrize(("channel_count", "offset"), [(2, 0), (3, 0), (2, 600)])
def test_pair_frames_incoherent_channels_are_not_black_level(channel_count, offset):
    masks, frames = record_frames(create_matrix(8, (12, 12)), 200, (12, 12))
    for seed in range(1, channel_count):
        frames += record_frames(create_matrix(8, (12, 12), seed=seed), 200, (12, 12))[1]
    recording = open_recording(masks, frames + offset, None, RecordingOptions())
    statistics = compute_frame_statistics(recording.frames, lambda _: None)
    assert pair_frames(recording, statistics, RecordingOptions(), []).dark == pytest.approx(offset, rel=0.15)


def test_import_recording_phase_stepping_series_is_fitted(lab):
    patterns = 2 * np.pi * np.outer(np.arange(16), np.arange(16)) / 16
    is_stepped = np.random.default_rng(0).random((2, 1, 1, 16)) < 0.5
    masks = (patterns[:, None] + np.pi / 2 * np.arange(4)[:, None] * is_stepped).reshape(-1, 4, 4)
    result = lab.import_recording("run", masks, 1000 * compute_intensity(MATRIX, masks))
    assert not result.corrections
    assert score_run(lab) > 0.9


def test_import_recording_unrelated_frames_do_not_converge(lab):
    result = lab.import_recording("run", MASKS, FRAMES[::-1])
    assert not result.converged
    assert result.causes
    assert not lab.solve_masks("run", "spots:1").converged


def test_import_recording_overwrites_only_interrupted_import(lab):
    monitor = Monitor(lambda event: isinstance(event, Progress) and "Fitting" in event.stage and monitor.stop())
    with pytest.raises(Stopped):
        lab.import_recording("run", MASKS[:60], FRAMES[:60], monitor=monitor)
    assert lab.import_recording("run", MASKS, FRAMES).frames == 100
    manifest = Path("run/manifest.json").read_bytes()
    for call in (lambda: lab.import_recording("run", MASKS, FRAMES), lambda: lab.import_matrix("run", MATRIX)):
        with pytest.raises(LabError, match="already holds a run"):
            call()
    with pytest.raises(LabError, match="no frames can be added"):
        lab.calibrate("run")
    assert Path("run/manifest.json").read_bytes() == manifest
    assert lab.refit("run", model="ggs").source == "recording"
    assert score_run(lab) > 0.98


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.zeros((3, 5, 5)), r"should be \(count, 4, 4\)"),
        (LEVELS, "grey levels"),
        (np.degrees(MASKS), "grey levels or degrees"),
        (MASKS * np.nan, "Mask 0 .* NaN"),
    ],
)
def test_predict_frames_bad_masks_name_cause(lab, masks, message):
    lab.import_matrix("run", MATRIX)
    with pytest.raises(LabError, match=message):
        lab.predict_frames("run", masks)
