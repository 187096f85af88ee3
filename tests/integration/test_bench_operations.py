"""The Lab's short operations: config changes, snapshots, estimates, previews, focusing and playing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st

from app.errors import LabError
from app.files.layout import Layout
from app.lab import Lab
from app.procedures.acquisition.snapshot import PATTERNS, compute_camera_roi, create_pattern_mask
from app.procedures.diagnostics.results import CheckResult
from app.procedures.events import Monitor, Played
from drivers.camera.settings import Roi
from models.fiber.preprocessing.speckle_statistics import apply_band_limit
from tests.support.cli_runner import run_cli
from tests.support.simulated_bench import (
    SMALL_BENCH_SETTINGS,
    SimulatedBench,
    create_faulty_config,
    create_small_config,
    generate_spot_targets,
)


@pytest.fixture(scope="module")
def calibrated_run(tmp_path_factory):
    rig, run_directory = SimulatedBench(), tmp_path_factory.mktemp("calibrated_run") / "run"
    rig.lab().calibrate(run_directory, 300)
    rig.lab().control(run_directory, generate_spot_targets(3), rounds=1)
    return run_directory


@given(st.sampled_from(PATTERNS), st.integers(2, 40), st.integers(2, 40), st.floats(2, 1000), st.booleans())
def test_pattern_mask_has_requested_shape_and_range(pattern, height, width, period, is_phase):
    mask = create_pattern_mask(pattern, (height, width), period, max_value := 2 * np.pi if is_phase else 1)
    assert mask.shape == (height, width)
    assert 0 <= mask.min() <= mask.max() <= np.float32(max_value)


@given(st.integers(16, 300), st.data())
def test_camera_roi_is_aligned_and_covers_selection(side, data):
    start = data.draw(st.integers(0, side - 1))
    span = slice(start, data.draw(st.integers(start + 1, side)))
    roi = Roi(**compute_camera_roi(span, span, (side, side), {"left_px": 32}))
    assert (roi.left_px - 32, roi.top_px % 16, roi.height_px % 16) == (roi.top_px, 0, 0)
    assert roi.top_px <= span.start
    assert min(span.stop, side // 16 * 16) <= roi.top_px + roi.height_px <= side


@given(st.integers(0, 100), st.floats(0.05, 0.7))
def test_band_limit_does_not_increase_total_intensity(seed, band):
    images = torch.rand(2, 12, 17, generator=torch.Generator().manual_seed(seed))
    assert (apply_band_limit(images, band).sum((1, 2)) <= images.sum((1, 2)) * 1.0001).all()
    assert torch.allclose(apply_band_limit(images, 1), images, atol=1e-5)


def test_save_after_external_change_keeps_file():
    lab = Lab()
    lab.configure(SMALL_BENCH_SETTINGS)
    lab.save()
    Path("lab_config.yaml").write_text(external_text := "bench: {driver: emulator, seed: 5}\n")
    lab.configure(SMALL_BENCH_SETTINGS | {"seed": 2})
    with pytest.raises(LabError, match="changed by another program"):
        lab.save()
    lab.configure(SMALL_BENCH_SETTINGS)
    with pytest.raises(LabError, match="changed by another program"):
        lab.apply(CheckResult(emulated=True, settings={"bench.lag_frames": 1}))
    lab.reload()
    assert (Path("lab_config.yaml").read_text(), lab.config.bench.seed, lab.unsaved) == (external_text, 5, False)


def test_check_apply_with_unsaved_settings_keeps_file():
    Path("lab_config.yaml").write_text(saved := "bench: {driver: emulator}\n")
    lab = Lab()
    lab.configure(create_faulty_config(camera={"late_frames": 1}).bench.model_dump(exclude_unset=True))
    assert lab.check(apply=True).applied
    assert Path("lab_config.yaml").read_text() == saved
    lab.save()
    assert Lab().config.bench.lag_frames == 1


def test_connect_and_snap_commands_report_shutter_and_frame():
    Path("lab_config.yaml").write_text(create_small_config().model_dump_json())
    assert "Shutter is closed" in run_cli("connect").stdout
    illuminated, dark = (
        json.loads(run_cli("snap", *arguments, "--json").stdout) for arguments in (["--out", "a.tif"], ["--dark"])
    )
    assert illuminated["mean"] == pytest.approx(tifffile.imread("a.tif").mean())
    assert (illuminated["saturated_pixels"], illuminated["shutter_open"], dark["shutter_open"]) == (0, True, False)
    assert run_cli("snap", "--out", "a.tif").exit_code == run_cli("snap", "--pattern", "x").exit_code == 2


def test_estimate_after_check_matches_calibration_cost():
    lab = Lab(create_small_config(camera={"frame_shape": [60, 80]}))
    assert lab.estimate("run").rough
    lab.check()
    estimate, result = lab.estimate("run"), lab.calibrate("run")
    assert estimate.frames == pytest.approx(result.frames, rel=0.3)
    assert estimate.disk_bytes == pytest.approx(sum(path.stat().st_size for path in Path("run").rglob("*.*")), rel=0.3)
    assert lab.estimate("run", 1000).new_frames == 1000 - result.frames
    assert "memory" in lab.estimate("run", 10**8).warnings[0]


def test_preview_with_fine_detail_predicts_lower_correlation_and_warns(calibrated_run):
    rig, layout = SimulatedBench(), Layout(scale=0.9, angle_deg=30)
    stripes = np.tile(np.arange(24) % 2, (24, 1))
    preview = rig.lab().preview(calibrated_run, [generate_spot_targets(1), stripes], layout=layout)
    assert not rig.masks
    assert ["finer than a speckle grain" in warning for warning in preview.warnings] == [True]
    assert preview.predicted_correlation[0] > max(0.99, preview.predicted_correlation[1] + 0.02)
    assert not rig.lab().preview(calibrated_run, generate_spot_targets(3)).warnings


@pytest.mark.parametrize("power_factor", [0.5, 2])
def test_focus_enhancement_matches_ground_truth_and_theory(calibrated_run, power_factor):
    rig = SimulatedBench(mean=3000 * power_factor)
    result = rig.lab().focus(calibrated_run, 9, 15)
    mean_intensity = rig.mean * np.square(np.abs(rig.matrix)).sum(0).reshape(26, 26)[9, 15]
    assert result.measured_enhancement == pytest.approx(
        rig.light(result.mask[None])[0, 9, 15] / mean_intensity, rel=0.2
    )
    assert result.measured_enhancement == pytest.approx(result.theoretical_enhancement, rel=0.2)
    assert (result.frames, result.warnings) == (len(rig.masks), [])


def test_focus_with_invalid_pixel_or_moved_fiber_names_cause(calibrated_run):
    for row, cause in ((0, "outside the lit core"), (26, "not in the frame")):
        with pytest.raises(LabError, match=cause):
            SimulatedBench().lab().focus(calibrated_run, row, 0)
    with pytest.raises(LabError, match="The fiber has moved"):
        SimulatedBench(seed=1).lab().focus(shutil.copytree(calibrated_run, "copy"), 12, 12)


def test_play_displays_stored_masks_in_requested_order(calibrated_run):
    rig, events = SimulatedBench(), []
    Lab.export(calibrated_run, "out")
    result = rig.lab().play(calibrated_run, targets=[2, 0], repeats=2, rate_hz=25, monitor=Monitor(events.append))
    assert np.array_equal(rig.masks, np.load("out/masks.npy")[[2, 0, 2, 0]])
    assert next(event.index for event in events if isinstance(event, Played)) == 2
    assert (result.shown, result.measured_correlation > 0.97, result.rate_hz <= 25) == (4, True, True)


def test_play_scores_batched_and_uncached_frames_alike(calibrated_run, monkeypatch):
    def play_masks(interval_s):
        monkeypatch.setattr("app.procedures.projection.playback.EVENT_INTERVAL_S", interval_s)
        return SimulatedBench().lab().play(calibrated_run, targets=[2, 0, 1, 2], rate_hz=1000).measured_correlation

    expected = play_masks(interval_s=0)
    monkeypatch.setattr("app.procedures.projection.playlist.MAX_CACHED_TARGET_BYTES", 4 * 26 * 26)
    assert play_masks(interval_s=10) == pytest.approx(expected, abs=1e-6)


def test_estimate_preview_focus_and_play_commands_print_json(run):
    Path("lab_config.yaml").write_text(create_small_config().model_dump_json())
    for arguments, key in (
        (["calibrate", "new", "--estimate"], "disk_bytes"),
        (["preview", "run", "text:A", "--rotate", "-20", "--invert"], "predicted_correlation"),
        (["focus", "run", "12", "12"], "measured_enhancement"),
        (["play", "run", "--rate-hz", "1000"], "measured_correlation"),
    ):
        assert json.loads(run_cli(*arguments, "--json").stdout)[key]
    assert not Path("new").exists()
    assert "scale" in run_cli("control", "run", "spots:1", "--scale", "0").stderr
