"""Bench faults that a calibration detects or corrects without a preceding bench check."""

import re

import numpy as np
import pytest

from app.errors import LabError, Stopped
from app.lab import Lab
from app.procedures.events import Monitor, Repeated
from app.procedures.validation.bench_validator import BenchValidator
from drivers.types import BenchError
from tests.support.simulated_bench import SimulatedBench, create_faulty_config, generate_spot_targets


@pytest.mark.parametrize(
    ("fault", "correction"),
    [
        ({"response": lambda masks: 0.8 * masks}, "stroke is 1.6"),
        ({"response": lambda masks: 0.8 * np.angle(np.exp(1j * masks))}, "stroke is 1.[56]"),
        ({"response": lambda masks: 2 * masks}, "stroke is [34]"),
        ({"response": lambda masks: masks**1.5 / (2 * np.pi) ** 0.5}, "levels between"),
        ({"lag": 1}, "lag their masks by 1"),
        ({"mean": 200_000}, "exposure was cut"),
    ],
)
def test_calibrate_correctable_fault_corrects_exported_masks_within_frame_limit(fault, correction, tmp_path):
    rig = SimulatedBench()
    vars(rig).update(fault)
    result = rig.lab().calibrate("run", 300)
    assert (result.converged, result.frames, len(rig.masks)) == (True, 300, 300)
    assert len(result.corrections) == 1
    assert re.search(correction, result.corrections[0])
    control_result = rig.lab().control("run", generate_spot_targets(4), rounds=1)
    assert control_result.frames == len(rig.masks) - 300
    assert control_result.measured_correlation > 0.97
    assert rig.true_r(tmp_path / "run", tmp_path / "out") > 0.97
    assert 0 <= np.min(rig.masks) < np.max(rig.masks) <= 2 * np.pi


@pytest.mark.parametrize("fault", [{"camera": {"late_frames": 2, "photons_per_s": 1e7}}, {"slm": {"response_s": 0.05}}])
def test_calibrate_wrong_device_timing_retunes_devices(fault):
    lab = Lab(create_faulty_config(**fault))
    initial_frame_count = lab.bench.camera.frame_count
    result = lab.calibrate("run", 420)
    assert (result.converged, len(result.corrections)) == (True, 1)
    assert result.frames == lab.bench.camera.frame_count - initial_frame_count == 420
    assert (
        Lab(create_faulty_config(**fault)).control("run", generate_spot_targets(3), rounds=1).measured_correlation
        > 0.97
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"mean": 100_000}, "saturated"), ({"blend": 0.5}, "Frames lag"), ({"blend": 0.25}, "Frames lag")],
)
def test_calibrate_uncorrectable_fault_reports_cause_early(fault, cause):
    rig = SimulatedBench()
    vars(rig).update(fault)
    result = rig.lab(lambda masks: rig.measure(masks)).calibrate("run", 400)
    assert (result.converged, result.ended) == (False, "fault")
    assert cause in result.causes[0]
    assert len(rig.masks) < 40


@pytest.mark.parametrize("seed", range(4))
def test_calibrate_unsteady_bench_passes_validation_without_corrections(seed, monkeypatch):
    prepare_bench, outcomes = BenchValidator.prepare_bench, []

    def prepare_and_stop(validator, *arguments):
        prepare_bench(validator, *arguments)
        outcomes.append((validator.corrections, lab.bench.camera.frame_count))
        raise Stopped

    monkeypatch.setattr(BenchValidator, "prepare_bench", prepare_and_stop)
    lab = Lab(create_faulty_config(seed, camera={"jitter_px": 0.5}, launch={"laser_noise": 0.1}, slm={"flicker": 0.04}))
    with pytest.raises(Stopped):
        lab.calibrate("run")
    [(corrections, frame_count)] = outcomes
    assert corrections == []
    assert frame_count < 35  # a full phase sweep was not needed


def test_calibrate_intermittent_lag_reports_cause_early():
    rig = SimulatedBench()

    def measure(masks):
        rig.lag = int(len(rig.masks) % 15 == 14)
        return rig.measure(masks)

    assert "Frames lag" in rig.lab(measure, {"batch": 1}).calibrate("run", 400).causes[0]
    assert len(rig.masks) < 110


@pytest.mark.parametrize(("calibration_lag", "control_lag"), [(0, 1), (1, 0)])
def test_control_lag_changed_since_calibration_adapts_and_warns_once(calibration_lag, control_lag):
    rig = SimulatedBench()
    rig.lag = calibration_lag
    rig.lab().calibrate("run", 280)
    rig.lag = control_lag
    first_result, second_result = (rig.lab().control("run", generate_spot_targets(3), rounds=1) for _ in range(2))
    assert min(first_result.measured_correlation, second_result.measured_correlation) > 0.98
    assert (len(first_result.warnings), second_result.warnings) == (1, [])


def test_calibrate_fault_diagnosis_respects_frame_limit():
    rig = SimulatedBench()
    rig.lag = 1
    assert "Run a check" in rig.lab().calibrate("run", 40).causes[0]
    assert len(rig.masks) <= 40


def test_calibrate_fiber_moved_between_reference_frames_stops_acquisition():
    rig, events = SimulatedBench(), []

    def measure(masks):
        if len(rig.masks) >= 200:
            rig.matrix = moved_matrix
        return rig.measure(masks)

    moved_matrix = SimulatedBench(seed=1).matrix
    result = rig.lab(measure).calibrate("run", 2000, monitor=Monitor(events.append))
    assert [round(event.steadiness) for event in events if isinstance(event, Repeated)] == [1, 0]
    assert (result.ended, len(rig.masks) < 300) == ("fault", True)
    assert "fiber moved" in result.causes[0]


def test_calibrate_fiber_moved_while_extending_keeps_previous_model(rig):
    matrices = rig.matrix, SimulatedBench(seed=1).matrix

    def measure(masks):
        rig.matrix = matrices[len(rig.masks) > 20]
        return rig.measure(masks)

    with pytest.raises(LabError, match="fiber moved"):
        rig.lab(measure).calibrate("run", 2000)
    rig.matrix = matrices[0]
    assert rig.lab().control("run", generate_spot_targets(3), rounds=1).measured_correlation > 0.98
    assert rig.lab().refit("run").held_out_correlation > 0.95


def test_calibrate_lag_change_mid_run_resumes_from_last_reference_frame():
    rig = SimulatedBench()

    def measure(masks):
        rig.lag = int(len(rig.masks) > 180)
        return rig.measure(masks)

    with pytest.raises(BenchError, match="lag of the frames changed"):
        rig.lab(measure).calibrate("run", 500)
    result = rig.lab(measure).calibrate("run", 500)
    assert (result.frames, len(rig.masks), result.held_out_correlation > 0.97) == (500, 500, True)


def test_calibrate_fiber_moved_after_last_probe_reports_movement():
    rig, moved_matrix = SimulatedBench(), SimulatedBench(seed=1).matrix

    def measure(masks):
        rig.matrix = moved_matrix if len(rig.masks) >= 238 else rig.matrix
        return rig.measure(masks)

    assert "fiber moved" in rig.lab(measure, {"batch": 1}).calibrate("run", 240).causes[0]


def test_run_with_changed_phase_curve_rejects_calibrate_and_warns_in_control(rig):
    reconfigured_lab = rig.lab(bench={"phase_curve": [0, 5]})
    with pytest.raises(LabError, match="start a new run"):
        reconfigured_lab.calibrate("run", 300)
    assert (
        "another grey-to-phase curve" in reconfigured_lab.control("run", generate_spot_targets(2), rounds=1).warnings[0]
    )
