"""Verification and recovery of a calibration after the fiber has moved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from app.errors import LabError, Stopped
from app.files.runs.store import Run
from app.lab import Lab
from app.procedures.events import Exposed, Monitor
from drivers.types import BenchError
from models.core.metrics import compute_speckle_correlation
from tests.support.cli_runner import run_cli
from tests.support.simulated_bench import SimulatedBench, create_small_config, create_tiny_bench, generate_spot_targets


def measure_true_correlation(rig):
    rig.lab().control("run", generate_spot_targets(6), rounds=1)
    shutil.rmtree("out", ignore_errors=True)
    return rig.true_r(Path("run"), Path("out"))


def test_recover_new_bend_uses_under_half_of_calibration_frames(rig):
    rig.bend(1)
    assert (rig.lab().verify("run").fiber, len(rig.masks)) == ("moved", 4)
    result = rig.lab().recover("run")
    assert (result.outcome, result.converged, result.shapes, result.emulated) == ("learned", True, 2, False)
    assert result.correlation_before == pytest.approx(0.5, abs=0.1)
    assert result.frames == len(rig.masks) - 4 < 0.5 * 240
    assert rig.lab().verify("run").fiber == "unchanged"
    assert measure_true_correlation(rig) > 0.985
    assert Lab.open("run").find_control_result().warnings == []


def test_bend_between_known_states_is_inferred_by_recover_and_control(rig):
    for bend in (0.6, 1.2):
        rig.bend(bend)
        assert rig.lab().recover("run").outcome == "learned"
    rig.bend(0.3)
    assert rig.lab().verify("run").fiber == "known"
    result = rig.lab().recover("run")
    assert (result.outcome, result.frames, result.converged) == ("inferred", 4, True)
    assert result.held_out_correlation > 0.96
    rig.bend(0.9)
    assert measure_true_correlation(rig) > 0.985
    assert rig.lab().verify("run").fiber == "unchanged"


def test_recover_halfway_to_coarsely_learned_state_needs_no_probes(rig):
    rig.bend(1)
    assert rig.lab().recover("run", 50).held_out_correlation < 0.94
    rig.bend(0.45)
    assert rig.lab().recover("run").frames == 4


def test_recover_static_fiber_with_dimmer_laser_uses_four_frames(rig):
    rig.mean /= 3
    result = rig.lab().recover("run", 500)
    assert (result.outcome, result.frames, result.converged) == ("unchanged", 4, True)
    assert Run(Path("run")).get_fiber_state() is None


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("frame_limit", [4, 9, 19, 25, 47])
def test_recover_insufficient_frame_limit_is_respected_without_convergence(rig, frame_limit, lag):
    rig.lag = lag
    with Run.open_locked(Path("run")) as run:
        run.manifest.bench.lag_frames = lag
        run.save()
    rig.bend(1.5)
    result = rig.lab().recover("run", frame_limit)
    assert result.frames == len(rig.masks) <= frame_limit
    assert (result.converged, result.needs_calibration) == (False, False)
    assert result.held_out_correlation > result.correlation_before - 0.1


def test_recover_non_bend_fault_requests_calibration_and_keeps_model(rig):
    rig.response = lambda masks: masks[:, ::-1] + 3 * np.random.default_rng(0).random((14, 14))
    rig.fault = lambda frames: frames + frames[:, ::-1]
    result = rig.lab().recover("run")
    assert (result.converged, result.needs_calibration) == (False, True)
    healthy_rig = SimulatedBench()
    assert healthy_rig.lab().recover("run").frames == 4
    assert measure_true_correlation(healthy_rig) > 0.985


def test_recover_changed_lag_reports_unchanged_fiber(rig):
    rig.lag = 1
    result = rig.lab().recover("run")
    assert (result.outcome, result.converged) == ("unchanged", True)
    assert "lag" in result.warnings[0]


def test_recover_without_exposure_keyword_limits_probes_to_speckle_intensity(rig):
    rig.bend(1)
    assert rig.lab(lambda masks: rig.measure(masks)).recover("run").converged
    total_intensities = rig.light(np.array(rig.masks)).sum((1, 2))
    assert total_intensities[4:-7].mean() == pytest.approx(total_intensities[:4].mean(), rel=0.25)


def test_recover_drift_during_probes_converges_to_final_state(rig):
    rig.path = lambda frame_count: 0.6 + min(frame_count, 150) / 300
    assert rig.lab().recover("run", 150).converged
    assert measure_true_correlation(rig) > 0.98


@pytest.mark.parametrize("error_type", [Stopped, BenchError])
def test_recover_stop_or_light_loss_during_probes_keeps_model(rig, error_type):
    def measure(masks, exposure):
        if (is_after_fault := len(rig.masks) > 30) and error_type is Stopped:
            monitor.stop()
        return rig.measure(masks, exposure) * (not is_after_fault)

    rig.bend(1)
    monitor = Monitor(lambda event: isinstance(event, Exposed))
    with pytest.raises(error_type):
        rig.lab(measure).recover("run", monitor=monitor)
    assert Run(Path("run")).get_fiber_state() is None
    assert list(Path("run/step-002").glob("frames-*.h5"))


def test_recover_many_bends_bounds_state_count_and_keeps_calibration(rig):
    for direction in range(5):
        rig.bend(0.8, direction)
        result = rig.lab(model={"shapes": 4}).recover("run")
        assert (result.converged, result.shapes) == (True, min(direction + 2, 4))
    rig.bend(0)
    assert rig.lab().recover("run", 4).held_out_correlation > 0.97


def test_refit_after_recovery_keeps_deformation_states(rig):
    rig.bend(1)
    rig.lab().recover("run")
    assert rig.lab(calibration={"seed": 5}, model={"steps": 9}).refit("run").kept
    result = rig.lab().recover("run", 4)
    assert min(result.correlation_before, result.held_out_correlation) > 0.93


def test_recover_unconverged_state_is_still_reported_as_moved(rig):
    rig.bend(1.3)
    result = rig.lab().recover("run", 30)
    assert (result.outcome, result.converged) == ("learned", False)
    assert rig.lab().verify("run").fiber == "moved"
    with pytest.raises(LabError, match="Recover the run"):
        rig.lab().preview("run", generate_spot_targets(1))
    assert not Lab.export("run", "out", what="matrix", allow_stale=True).converged
    metadata = json.loads(Path("out/matrix.json").read_text())
    assert metadata["held_out_correlation"] == pytest.approx(result.held_out_correlation)


@pytest.mark.parametrize("frame_limit", [20, 30])
def test_recover_mispaired_frames_fails_and_keeps_model(rig, frame_limit):
    rig.lag = 1
    assert rig.lab().recover("run", frame_limit).outcome == "failed"
    assert Run(Path("run")).get_fiber_state() is None


def test_fiber_movement_warns_of_stale_masks_until_fiber_returns(rig):
    rig.lab().control("run", generate_spot_targets(2), rounds=1)
    rig.bend(1.2)
    assert "fiber has moved" in rig.lab().play("run", rate_hz=1000).warnings[0]
    rig.lab().recover("run")
    assert "masks of step 2" in Lab.export("run", "out", allow_stale=True).warnings[0]
    rig.bend(0)
    assert rig.lab().play("run", rate_hz=1000).warnings == rig.lab().focus("run", 12, 12).warnings == []


def test_control_small_bend_restores_correlation_over_rounds(rig):
    rig.bend(0.6)
    result = rig.lab().control("run", generate_spot_targets(6), rounds=3, goal=1)
    assert "Recover the run" in result.warnings[0]
    assert result.rounds[0].measured_correlation < 0.97 < 0.985 < result.measured_correlation


def test_calibrate_with_drift_models_it_in_latent_state():
    rig = SimulatedBench()
    rig.path = lambda frame_count: 0.57 * min(frame_count / 400, 1)
    result = rig.lab().calibrate("run", 400)
    masks = np.array(rig.masks[-100:])
    intensities = (torch.from_numpy(source_rig.light(masks)).float() for source_rig in (rig, SimulatedBench()))
    assert compute_speckle_correlation(*intensities) == pytest.approx(0.8, abs=0.03)
    assert result.held_out_correlation > 0.96  # a static transmission matrix would give 0.94
    assert measure_true_correlation(rig) > 0.985
    rig.path = None
    rig.bend(0.1)
    recovery = rig.lab().recover("run", 4)
    assert (recovery.outcome, recovery.held_out_correlation > 0.95) == ("inferred", True)


def test_ggs_model_supports_verify_but_not_recover():
    rig = create_tiny_bench()
    rig.lab().calibrate("few", 40)
    with pytest.raises(LabError, match="did not converge"):
        rig.lab().verify("few")
    rig.lab().calibrate("ggs", model="ggs")
    assert rig.lab().verify("ggs").fiber == "unchanged"
    rig.bend(1)
    assert rig.lab().verify("ggs").fiber == "moved"
    with pytest.raises(LabError, match="Only the field VAE"):
        rig.lab().recover("ggs")


def test_calibrate_finished_run_after_bend_reports_no_convergence(rig):
    rig.bend(1)
    result = rig.lab().calibrate("run")
    assert (result.already_done, result.converged, len(rig.masks)) == (True, False, 4)


def test_cli_bend_verify_recover_and_hold_return_expected_exit_codes(run):
    Path("lab_config.yaml").write_text(create_small_config().model_dump_json(exclude_unset=True, indent=1))
    assert run_cli("verify", "run").exit_code == 0
    assert run_cli("bend", "-1").exit_code == 0
    assert run_cli("verify", "run").exit_code == 3
    for invalid_arguments in (
        ["bend", "7"],
        ["recover", "run", "--frames", "1"],
        ["recover", "nowhere"],
        ["hold", "run", "digits"],
    ):
        assert run_cli(*invalid_arguments).exit_code == 2
    assert run_cli("recover", "run", "--frames", "4").exit_code == 3
    assert json.loads(run_cli("recover", "run", "--json").stdout)["outcome"] == "learned"
    hold_result = run_cli("hold", "run", "spots:3", "--cycles", "3", "--json")
    summary = json.loads(hold_result.stdout)
    assert (hold_result.exit_code, summary["cycles"], summary["emulated"]) == (0, 3, True)


def test_bend_on_function_bench_raises(rig):
    with pytest.raises(LabError, match="Only the emulator"):
        rig.lab().bend(1)
