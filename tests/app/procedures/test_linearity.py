"""Clipping, ineffective exposure and corrupt counts give a correct result or a reported cause."""

from pathlib import Path

import numpy as np
import pytest

from app.errors import LabError
from app.files.runs.store import Run
from app.lab import Lab
from app.reporting.text.results import describe_result
from drivers.types import BenchError
from tests.support.simulated_bench import SimulatedBench, create_small_config, generate_spot_targets

PIXEL = 9, 15
DARK = np.random.default_rng(0).normal(100, 10, (26, 26)).round()
FLAT_FIELD = np.random.default_rng(1).normal(1, 0.04, (26, 26))
CAMERAS = {  # name: (response from intensity to counts, clipping level)
    "12-bit": (lambda intensity: intensity.round().clip(max=4095), 4095),
    "normalised": (lambda intensity: intensity.clip(max=4095) / 4095, 1),
    "flat-field": (
        lambda intensity: ((intensity * FLAT_FIELD + DARK).round().clip(max=4095) - DARK) / FLAT_FIELD,
        3995,
    ),
}


def compute_enhancement(rig, result):
    speckle_mean = (
        rig.mean
        * rig.get_transmission().matrix.abs().square().sum(0).view(26, 26)[PIXEL]
        * rig.get_transmission().intensity_unit
    )
    return rig.light(result.mask[None])[0][PIXEL] / float(speckle_mean)


def list_finding_codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize(("camera", "mean"), [("12-bit", 250), ("normalised", 250), ("flat-field", 900)])
def test_focus_clipping_camera_detects_and_stores_full_scale(camera, mean):
    rig = SimulatedBench(mean=mean)
    rig.fault, level = CAMERAS[camera]
    assert rig.lab().calibrate("run", 240).converged
    result = rig.lab().focus("run", *PIXEL)
    assert result.measured_enhancement == pytest.approx(compute_enhancement(rig, result), rel=0.08)
    assert not result.is_lower_bound
    assert Run(Path("run")).manifest.bench.full_scale == pytest.approx(level, rel=0.05)
    assert (
        rig.lab().focus("run", *PIXEL).frames == rig.lab(bench={"full_scale": level}).focus("run", *PIXEL).frames == 5
    )


@pytest.mark.parametrize("step", ["control", "hold"])
def test_projection_clipping_level_above_speckle_reduces_exposure(rig, step):
    rig.fault = lambda intensity: intensity.clip(max=16383)
    if step == "control":
        result = rig.lab().control("run", generate_spot_targets(4), rounds=1)
        assert result.measured_correlation == pytest.approx(rig.true_r(Path("run"), Path("out")), abs=0.003)
        assert Lab.open("run").shot(Lab.open("run").control()[0], 1, 0).frame.max() < 16383
    else:
        result = rig.lab().hold("run", generate_spot_targets(1), cycles=3, rate_hz=1e4)
    assert result.measured_correlation > 0.98
    assert "clips at 16,383" in result.warnings[0]
    assert Run(Path("run")).manifest.bench.full_scale == 16383


@pytest.mark.parametrize(
    ("mean", "get_dose", "message"),
    [
        (450, lambda exposure: 1.0, "no effect"),
        (1400, lambda exposure: max(exposure, 0.33), "clamped"),
        (3000, lambda exposure: (exposure + 0.04) / 1.04, "clamped"),
    ],
)
def test_focus_nonlinear_exposure_measures_actual_dose(rig, mean, get_dose, message):
    rig.mean = mean
    result = rig.lab(lambda masks, exposure: rig.measure(masks, get_dose(exposure))).focus("run", *PIXEL)
    assert result.measured_enhancement == pytest.approx(compute_enhancement(rig, result), rel=0.1)
    assert message in result.warnings[0]


def test_focus_ignored_exposure_without_clipping_gives_true_enhancement(rig):
    result = rig.lab(lambda masks, exposure: rig.rng.poisson(rig.light(masks))).focus("run", *PIXEL)
    assert result.measured_enhancement == pytest.approx(compute_enhancement(rig, result), rel=0.1)


@pytest.mark.parametrize("has_keyword", [True, False])
def test_focus_unavoidable_saturation_reports_lower_bound(rig, has_keyword):
    rig.fault = lambda intensity: intensity.clip(max=40_000)
    measure = (lambda masks, exposure: rig.measure(masks)) if has_keyword else (lambda masks: rig.measure(masks))
    result = rig.lab(measure).focus("run", *PIXEL)
    true_peak = rig.light(result.mask[None])[0][PIXEL]
    assert result.measured_enhancement == pytest.approx(compute_enhancement(rig, result) * 40_000 / true_peak, rel=0.1)
    assert result.is_lower_bound
    assert "enhancement at least" in describe_result(result)


def test_calibrate_saturated_speckle_reports_ignored_exposure():
    rig = SimulatedBench(mean=60_000)
    result = rig.lab(lambda masks, exposure: rig.measure(masks)).calibrate("run", 240)
    assert "ignores or clamps" in result.causes[0]
    assert len(rig.masks) == 16


def test_check_counts_above_full_scale_are_not_reported_as_saturated():
    rig = SimulatedBench()
    result = rig.lab(bench={"full_scale": 4095}).check()
    assert (list_finding_codes(result), result.saturated) == (["full_scale"], pytest.approx(0, abs=0.002))


def test_check_wrong_full_scale_and_ignored_exposure_reports_both():
    rig = SimulatedBench(mean=700)
    rig.fault = CAMERAS["12-bit"][0]
    result = rig.lab(lambda masks, exposure: rig.measure(masks)).check()
    assert (list_finding_codes(result), result.full_scale) == (["full_scale", "exposure"], 4095)


def test_calibrate_overstated_device_full_scale_uses_measured_level(run):
    lab = Lab(create_small_config())
    camera, grab_frame = lab.bench.camera, lab.bench.camera.grab_frame

    def grab_12_bits():
        camera.full_scale = 4095
        frame, camera.full_scale = grab_frame(), 65535
        return frame

    camera.grab_frame, camera.full_scale = grab_12_bits, 65535
    assert "clips at" in lab.calibrate("new", 240).corrections[0]
    expected = Lab(create_small_config()).focus(run, 12, 12).measured_enhancement
    assert lab.focus("new", 12, 12).measured_enhancement == pytest.approx(expected, rel=0.1)


def test_focus_unapplied_device_exposure_gives_true_enhancement(run):
    expected = Lab(create_small_config()).focus(run, 12, 12)
    lab = Lab(create_small_config(camera={"frame_shape": [26, 26], "full_well_e": 1e5}))
    camera, speckle_s = lab.bench.camera, Run(run).manifest.bench.exposure_s

    def set_exposure(exposure_s):
        camera.exposure_s = max(exposure_s, 0.5 * speckle_s)  # the focus requests 0.35
        return exposure_s

    camera.set_exposure = set_exposure
    result = lab.focus(run, 12, 12)
    assert result.measured_enhancement == pytest.approx(expected.measured_enhancement, rel=0.1)


@pytest.mark.parametrize(("buffer_count", "lag"), [(1, 0), (6, 1)])
def test_reused_frame_buffer_is_reported_by_check_and_corrected_by_calibrate(buffer_count, lag):
    rig, buffers = SimulatedBench(), np.empty((buffer_count, 26, 26))
    rig.lag = lag

    def measure(masks):
        frames = []
        for mask in masks:
            frames.append(buffers[len(rig.masks) % buffer_count])
            frames[-1][:] = rig.measure(mask[None])[0]
        return np.stack(frames)

    settings = {"lag_frames": lag}
    check_result = rig.lab(measure, settings).check()
    assert (list_finding_codes(check_result), check_result.lag_frames) == (["buffer"], lag)
    rig.masks.clear()
    result = rig.lab(measure, settings).calibrate("run", 260)
    assert (result.held_out_correlation > 0.95, result.frames, len(rig.masks)) == (True, 260, 260)
    assert "reuses its frame buffer" in result.corrections[0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda intensity: (intensity + DARK).astype(np.uint16) - DARK.astype(np.uint16), "wrap around"),
        (lambda intensity: intensity - 1000, "over-subtracted"),
        (lambda intensity: intensity - 5000, "over-subtracted"),
        (lambda intensity: (intensity - 1000).clip(min=0), "over-subtracted"),
    ],
)
def test_dark_frame_subtraction_error_is_reported_by_every_step(rig, fault, cause):
    rig.fault = fault
    lab = rig.lab()
    assert [cause in finding.message for finding in lab.check().findings] == [True]
    assert cause in lab.calibrate("new", 240).causes[0]
    for step in (lambda: lab.focus("run", *PIXEL), lambda: lab.control("run", generate_spot_targets(1))):
        with pytest.raises(BenchError, match=cause):
            step()


def test_focus_fractional_position_rounds_to_nearest_pixel_and_warns(rig):
    result = rig.lab().focus("run", 12.5, np.float32(12.2))
    assert (result.row, result.column, result.frames) == (13, 12, 5)
    assert np.unravel_index(result.frame.argmax(), (26, 26)) == (13, 12)
    assert "row 13, column 12" in result.warnings[0]
    for row in (np.nan, np.inf, "12", None, [1, 2]):
        with pytest.raises(LabError, match="row of a focus must be a finite number"):
            rig.lab().focus("run", row, 12)


def test_snap_mask_array_is_displayed_or_rejected_with_cause():
    rig, mask = SimulatedBench(), np.random.default_rng(0).uniform(-np.pi, np.pi, (14, 14))
    for array in (mask, mask[None], mask.tolist()):
        assert np.corrcoef(rig.lab().snap(array).frame.ravel(), rig.light(mask[None]).ravel())[0, 1] > 0.99
        assert rig.masks[-1] == pytest.approx(mask % (2 * np.pi), abs=1e-5)
    for array, cause in [
        (mask[:9], r"shape \(9, 14\)"),
        (mask * 1j, "complex128"),
        (mask * np.nan, "NaN"),
        (np.full((14, 14), 128), "grey levels"),
        ([[1], [1, 2]], "no array"),
    ]:
        with pytest.raises(LabError, match=cause):
            rig.lab().snap(array)
