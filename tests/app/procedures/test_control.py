"""Closed-loop projection of targets on a calibrated run."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from app.errors import LabError
from app.files.formats.hdf5 import read_arrays
from app.lab import Lab
from drivers.types import BenchError
from tests.support.simulated_bench import SimulatedBench, generate_spot_targets


@pytest.fixture(scope="module")
def calibrated_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("calibrated")
    # The default batch size adapts to wall time, which would make the rig's noise depend on the CPU load.
    SimulatedBench(mean=6000).lab(bench={"batch": 16}).calibrate(run, 220)
    return run


@pytest.fixture
def rig(calibrated_run, tmp_path):
    shutil.copytree(calibrated_run, tmp_path / "run")
    return SimulatedBench(mean=6000)


def test_control_round_displays_each_mask_once_at_reduced_exposure(rig, tmp_path):
    result = rig.lab().control("run", generate_spot_targets(10), rounds=2, goal=1)
    assert len(rig.masks) == result.frames <= 2 * 10 + 12
    assert max(rig.exposures[-20:]) < 1
    assert result.saturated_targets == 0
    assert not result.converged
    assert "goal of 1 was not reached" in result.warnings[0]
    assert result.measured_correlation == pytest.approx(rig.true_r(tmp_path / "run", tmp_path / "out"), abs=0.002)
    for mask in np.load("out/masks.npy"):
        assert sum(np.array_equal(mask, displayed_mask) for displayed_mask in rig.masks) == 1


def test_control_goal_reached_stops_after_first_round(rig):
    result = rig.lab().control("run", generate_spot_targets(3), rounds=5, goal=0.9)
    assert (result.converged, len(result.rounds)) == (True, 1)


def test_control_degraded_round_keeps_best_measured_round(rig, tmp_path):
    rig.fault = lambda frames: frames if len(rig.masks) < 9 + 4 else frames[:, ::-1]
    result = rig.lab().control("run", generate_spot_targets(4), rounds=2, goal=1)
    assert result.round == 1
    assert result.rounds[1].measured_correlation < 0.8 < 0.98 < result.rounds[1].predicted_correlation
    rig.fault = lambda frames: frames
    rig.lab().verify("run")
    assert rig.true_r(tmp_path / "run", tmp_path / "out") > 0.98


def test_control_small_fiber_movement_improves_over_rounds(rig):
    rig.matrix = 0.9 * rig.matrix + 0.44 * SimulatedBench(seed=1).matrix
    result = rig.lab().control("run", generate_spot_targets(10))
    assert "fiber has moved" in result.warnings[0]
    assert result.measured_correlation > result.rounds[0].measured_correlation + 0.005


def test_control_held_out_targets_are_scored_separately(rig, tmp_path):
    result = rig.lab().control("run", generate_spot_targets(10), rounds=1)
    scores = read_arrays(tmp_path / "run/step-002/round-001.h5", "measured_correlation")["measured_correlation"]
    assert result.held_out_correlation == pytest.approx(scores[[4, 9]].mean())
    assert rig.lab().control("run", generate_spot_targets(1), rounds=1).held_out_correlation is None


def test_control_light_weight_trades_correlation_for_light_fraction(rig):
    unweighted, weighted = (
        rig.lab().control("run", generate_spot_targets(8), rounds=1, light_weight=weight) for weight in (0, 0.5)
    )
    assert weighted.light_share > 1.03 * unweighted.light_share
    assert weighted.measured_correlation < unweighted.measured_correlation - 0.003
    assert weighted.light_share < 1


def test_control_without_exposure_keyword_warns_of_saturation(rig, tmp_path):
    result = rig.lab(lambda masks: rig.measure(masks)).control("run", generate_spot_targets(5), rounds=2, goal=1)
    assert set(rig.exposures) == {1}
    assert "`exposure` keyword" in result.warnings[-1]
    assert rig.true_r(tmp_path / "run", tmp_path / "out") > 0.98


@pytest.mark.parametrize("failure_frame", [8, 9, 13])
def test_control_light_loss_raises_and_keeps_finished_rounds(rig, failure_frame):
    rig.fault = lambda frames: frames * (len(rig.masks) < failure_frame)
    with pytest.raises(BenchError, match="light has gone out"):
        rig.lab(bench={"batch": 1}).control("run", generate_spot_targets(4), goal=1)
    assert Lab.open("run").calibration.converged
    assert len(Lab.open("run").control_steps) == (failure_frame == 13)
    if failure_frame == 13:
        Lab.export("run", "out")
        assert "interrupted after round 1" in Path("out/masks.json").read_text()


def test_control_invalid_targets_raise_before_acquisition(rig):
    corner_target = np.zeros((26, 26))
    corner_target[0, 0] = 1
    for targets, message in (
        (corner_target, "outside the lit core"),
        (generate_spot_targets(1), "camera's shape"),
        ("no.png", "no target"),
    ):
        with pytest.raises(LabError, match=message):
            rig.lab().control("run", targets, placement="frame")
    assert not rig.masks
    assert Lab.open("run").calibration.converged
    assert not Lab.open("run").control_steps
