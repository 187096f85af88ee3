"""After any step detects that the fiber moved, every consumer rejects the stale Model and masks."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from app.errors import LabError, MovedError
from app.files.runs.validity import find_model_staleness
from app.lab import Lab
from app.procedures.events import Monitor, RoundFinished
from tests.support.simulated_bench import create_small_config, generate_spot_targets

RUN = Path("run")
CHECKS = {
    "verify": lambda lab: lab.verify(RUN),
    "control": lambda lab: lab.control(RUN, generate_spot_targets(1), rounds=1),
    "hold": lambda lab: lab.hold(RUN, generate_spot_targets(1), cycles=3, rate_hz=1e4, recover=False),
    "recover": lambda lab: lab.recover(RUN, 4),
    "calibrate": lambda lab: lab.calibrate(RUN, 400),
    "play": lambda lab: lab.play(RUN, rate_hz=1000),
    "focus": lambda lab: lab.focus(RUN, 12, 12),
    "record_patterns": lambda lab: lab.record_patterns(RUN, 100),
}


@pytest.fixture
def lab(rig):
    """Return the Lab of a run that has masks in step 2."""
    (lab := rig.lab()).solve_masks(RUN, generate_spot_targets(2))
    return lab


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_validation_records_move_until_fiber_returns(rig, lab, check):
    rig.bend(1.7)
    with suppress(LabError):
        check(lab)
    with pytest.raises(MovedError, match="The fiber has moved"):
        Lab.export(RUN, "out", step=2)
    assert (Lab.compare(RUN).runs[0]["Fiber"][:5], Path("out").exists()) == ("moved", False)
    rig.bend(0)
    assert lab.verify(RUN).fiber == "unchanged"
    assert Lab.export(RUN, "out", step=2).converged


def test_consumers_reject_stale_model(rig, lab):
    rig.bend(1)
    lab.verify(RUN)
    consumers = [
        lambda: lab.preview(RUN, generate_spot_targets(1)),
        lambda: lab.solve_masks(RUN, generate_spot_targets(1)),
        lambda: lab.predict_frames(RUN, np.zeros((14, 14))),
        lambda: lab.get_transmission_matrix(RUN),
        lambda: lab.export(RUN, "out", what="matrix"),
        lambda: lab.measure_sample(RUN, 100, source="predicted"),
        lambda: lab.measure_sample(RUN, 100, source="recorded"),
        lambda: lab.play(RUN),
    ]
    for consume in consumers:
        with pytest.raises(MovedError, match=r"measured a likeness of 0\.[456]"):
            consume()
    for what in ("masks", "matrix"):
        Lab.export(RUN, "out", what=what, allow_stale=True)
        sidecar = json.loads(Path(f"out/{what}.json").read_text())
        assert (sidecar["converged"], "The fiber has moved" in sidecar["warnings"][-1]) == (False, True)
    assert lab.refit(RUN).converged
    assert find_model_staleness(Lab.open(RUN).run)


def test_masks_are_valid_only_in_original_deformation_state(rig, lab):
    rig.bend(1)
    assert lab.recover(RUN).converged
    with pytest.raises(MovedError, match="masks of step 2"):
        Lab.export(RUN, "out")
    lab.solve_masks(RUN, generate_spot_targets(2))
    assert rig.true_r(RUN, Path("bent")) > 0.95

    rig.bend(0)
    assert lab.verify(RUN).fiber == "known"
    with pytest.raises(MovedError, match="masks of step 4"):
        Lab.export(RUN, "out")
    assert Lab.export(RUN, "out", step=2).converged
    lab.solve_masks(RUN, generate_spot_targets(2))  # at the z that the validation measured
    assert rig.true_r(RUN, Path("straight")) > 0.95


def test_masks_measured_on_moved_fiber_are_valid_until_next_move(rig, lab):
    rig.bend(0.6)
    assert lab.control(RUN, generate_spot_targets(2)).likeness < 0.9
    assert lab.verify(RUN).fiber == "moved"
    assert rig.true_r(RUN, Path("out")) > 0.9
    rig.bend(0)
    lab.verify(RUN)
    with pytest.raises(MovedError):
        Lab.export(RUN, "again")


def test_move_during_control_invalidates_its_best_round(rig, lab):
    monitor = Monitor(lambda event: isinstance(event, RoundFinished) and rig.bend(1.5))
    result = lab.control(RUN, generate_spot_targets(2), rounds=2, goal=1, monitor=monitor)
    assert (result.round, result.converged, "The fiber has moved" in result.warnings[-1]) == (1, False, True)
    with pytest.raises(MovedError):
        Lab.export(RUN, "out")


def test_move_during_hold_is_recorded(rig, lab):
    rig.path = lambda frame_count: frame_count / 30
    assert lab.hold(RUN, generate_spot_targets(1), cycles=30, rate_hz=1e4, recover=False).moved
    with pytest.raises(MovedError):
        Lab.export(RUN, "out")


def test_repeated_validations_add_no_step_and_do_not_accumulate(lab):
    for _ in range(4):
        lab.verify(RUN)
    assert [len(step.validations) for step in Lab.open(RUN).manifest.steps] == [0, 2]


def test_amplitude_run_phase_only_operation_names_remedy():
    lab = Lab(create_small_config({"model": {"steps": 5}}))
    lab.calibrate(RUN, 120, model="dense", inputs="amplitude")
    for call in (lambda: lab.focus(RUN, 12, 12), lambda: lab.get_transmission_matrix(RUN), lambda: lab.recover(RUN)):
        with pytest.raises(LabError, match="calibrate a new run with those"):
            call()
