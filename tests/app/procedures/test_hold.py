"""Image stabilisation, its correlation alarm and its event log."""

import csv
import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from app.errors import LabError
from app.files.runs.event_log import MAX_LOG_POINTS, Cycle, EventLog, Note
from app.lab import Lab
from app.procedures.events import Monitor
from app.procedures.stabilization.alarm import CorrelationAlarm
from drivers.types import BenchError
from tests.support.simulated_bench import generate_spot_targets

TARGET = generate_spot_targets(1)


def run_hold(lab, listener=lambda event: None, **options):
    return lab.hold("run", TARGET, rate_hz=1e4, monitor=Monitor(listener), **options)


def list_note_types():
    return [note.kind for note in Lab.open("run").log().notes]


def test_hold_static_fiber_makes_no_corrections(rig):
    result = run_hold(rig.lab(), cycles=60)
    assert (result.converged, result.ended, result.moved) == (True, "done", False)
    assert (result.alarms, result.corrections) == (0, 0)
    assert (result.frames, result.probe_frames) == (len(rig.masks), 8) == (68, 8)
    assert np.mean([cycle.measured_correlation for cycle in Lab.open("run").log().cycles]) == pytest.approx(
        result.mean_frame_correlation
    )
    assert result.uptime == 1


def test_hold_mean_correlation_and_uptime_include_probe_time(rig, monkeypatch):
    # The fake clock advances 1 s per frame.
    monkeypatch.setattr("app.procedures.stabilization.hold._Hold._read_clock_s", lambda _: len(rig.masks))
    rig.path = lambda frame_count: 2.5 * (frame_count > 40)
    result = run_hold(rig.lab(), cycles=100)
    cycles, duration_s = Lab.open("run").log().cycles[:-1], len(rig.masks) - 9
    assert result.probe_frames > 100
    assert result.measured_correlation == pytest.approx(
        sum(cycle.measured_correlation for cycle in cycles if cycle.action != "probes") / duration_s
    )
    assert result.uptime == pytest.approx(
        sum(cycle.measured_correlation >= cycle.alarm for cycle in cycles) / duration_s
    )


def test_hold_slow_drift_is_tracked_without_probes(rig, monkeypatch):
    # A drifted image may be dim enough for a test for clipping, whose frames would count in `probe_frames`.
    monkeypatch.setattr("app.procedures.acquisition.linearity.LinearityMonitor._screen_peak", lambda *_: None)
    rig.path = lambda frame_count: frame_count / 120
    uncorrected = run_hold(rig.lab(), cycles=120, recover=False)
    rig.masks.clear()
    result = run_hold(rig.lab(), cycles=120)
    assert (uncorrected.last_correlation < 0.9, uncorrected.converged) == (True, False)
    assert (uncorrected.corrections, uncorrected.alarms) == (0, 1)
    assert (result.lowest_correlation > 0.96, result.probe_frames, result.moved) == (True, 8, True)


def test_hold_abrupt_bend_is_learned_and_return_is_inferred(rig):
    rig.path = lambda frame_count: 2.2 * (20 < frame_count < 330)
    result = run_hold(rig.lab(), frames=350)
    assert list_note_types() == ["start", "alarm", "probes", "learned", "clear", "alarm", "clear", "end"]
    assert (result.converged, result.recoveries, result.frames, len(rig.masks)) == (True, 1, 350, 350)
    actions = [cycle.action for cycle in Lab.open("run").log().cycles]
    assert (actions.count("probes"), "inferred" in actions) == (1, True)
    assert rig.lab().verify("run").fiber == "unchanged"

    Lab.export("run", "out", what="plots")
    tables = [Path(f"out/{name}.csv").read_text("utf-8-sig").splitlines() for name in ("events", "hold-cycles")]
    assert [row["kind"] for row in csv.DictReader(tables[0])] == list_note_types()
    assert len(tables[1]) == result.cycles + 1
    assert all(Path(f"out/{name}.png").exists() for name in ("held-image", "latent-path"))


@pytest.mark.parametrize(("final_bend", "learned_count"), [(0, 0), (1.5, 1)])
def test_hold_moving_fiber_defers_recovery_until_stable(rig, final_bend, learned_count):
    rig.path = lambda index: 0 if index < 20 else 3 * (index % 7) + 3 if index < 70 else final_bend
    result = run_hold(rig.lab(), frames=400 if learned_count else 90)
    assert (result.converged, result.last_correlation > 0.97) == (True, True)
    assert list_note_types().count("learned") == learned_count
    assert "still moving" in Lab.open("run").log().notes[3].text


def test_hold_bend_before_first_image_does_not_lower_alarm_threshold(rig):
    rig.path = lambda frame_count: 1.1 * (frame_count >= 8)
    result = run_hold(rig.lab(), frames=40, recover=False)
    assert (result.alarm > 0.94, result.converged, result.moved) == (True, False, True)


def test_hold_small_frame_limit_reserves_frames_for_image(rig):
    rig.bend(1.5)
    assert run_hold(rig.lab(), frames=40).frames == len(rig.masks) == 40


def test_hold_last_cycle_returns_without_waiting(rig, monkeypatch):
    monkeypatch.setattr(Monitor, "wait_until", lambda *_: pytest.fail("wait_until was called after the last cycle."))
    assert rig.lab().hold("run", TARGET, cycles=1, rate_hz=0.01).cycles == 1


@pytest.mark.parametrize("power_factor", [0.06, 5])
def test_hold_laser_power_change_reports_neither_movement_nor_darkness(rig, power_factor):
    def scale_power(event):
        if isinstance(event, Cycle) and len(rig.masks) == 12:
            rig.mean *= power_factor

    result = run_hold(rig.lab(), scale_power, cycles=25)
    assert (result.converged, result.moved, "dark" in list_note_types()) == (True, False, False)


def test_hold_light_loss_raises_alarm_without_recovery(rig):
    rig.fault = lambda frames: frames * (not 20 <= len(rig.masks) < 70) * (0.4 if len(rig.masks) >= 70 else 1)
    result = run_hold(rig.lab(), cycles=90)
    assert list_note_types() == ["start", "alarm", "dark", "light", "clear", "end"]
    assert (result.probe_frames, result.converged, result.last_correlation > 0.98) == (8, True, True)


def test_hold_unreachable_alarm_threshold_limits_probe_frames(rig):
    result = run_hold(rig.lab(), cycles=400, alarm=0.9999)
    assert (result.converged, result.alarms, result.recoveries, result.moved) == (False, 1, 0, False)
    assert "above" in result.warnings[0]
    assert result.probe_frames <= 8 + 4 * 4


def test_hold_stop_returns_result_and_device_error_keeps_log(rig):
    monitor = Monitor(lambda event: isinstance(event, Cycle) and len(rig.masks) > 12 and monitor.stop())
    assert rig.lab().hold("run", TARGET, rate_hz=1e4, monitor=monitor).ended == "stopped"
    rig.fault = lambda frames: frames if len(rig.masks) < 30 else 1 / 0
    with pytest.raises(BenchError, match="ZeroDivision"):
        run_hold(rig.lab())
    reader = Lab.open("run")
    assert (reader.hold_steps[-1].result.ended, len(reader.log().cycles)) == ("interrupted", 9)


@pytest.mark.parametrize(
    "options", [{"cycles": 0}, {"frames": 5}, {"duration_s": float("nan")}, {"alarm": 1.5}, {"index": 1}]
)
def test_hold_invalid_options_raise_before_acquisition(rig, options):
    with pytest.raises(LabError):
        run_hold(rig.lab(), **options)
    assert not rig.masks


def test_hold_many_cycles_keep_object_count_bounded(rig, monkeypatch):
    monkeypatch.setattr("app.procedures.stabilization.hold.MAX_PENDING_LOG_ENTRIES", 50)
    monkeypatch.setattr("app.procedures.stabilization.image_stabilizer.MAX_TRACKED_FRAMES", 4)
    rig.path, object_counts = lambda frame_count: 0.6 * np.sin(frame_count / 40), []

    def count_objects(event):
        if isinstance(event, Cycle) and len(rig.masks) in (100, 300):
            gc.collect()
            object_counts.append(sum(type(instance) in (torch.Tensor, Cycle, Note) for instance in gc.get_objects()))

    assert run_hold(rig.lab(), count_objects, cycles=300).corrections > 20
    assert object_counts[1] < object_counts[0] + 40


@given(st.integers(1, 5 * MAX_LOG_POINTS), st.integers(0, 99))
def test_event_log_many_entries_stays_bounded_and_keeps_minimum(entry_count, seed):
    log, correlations = EventLog(), np.random.default_rng(seed).random(entry_count)
    for index, correlation in enumerate(correlations.tolist()):
        log.add_entry(Cycle(index, correlation, 0, "none"))
    times = [cycle.time for cycle in log.cycles]
    assert (len(times) <= MAX_LOG_POINTS, times) == (True, sorted(times))
    assert min(cycle.measured_correlation for cycle in log.cycles) == correlations.min()


@given(st.lists(st.floats(0, 1), max_size=80), st.floats(0.1, 0.99))
def test_alarm_correlation_below_threshold_is_always_raised(correlations, threshold):
    alarm, changes = CorrelationAlarm(0.9, threshold), []
    for correlation in correlations:
        changes.append(alarm.update_state(correlation, is_same_mask=True))
        assert alarm.is_raised or correlation >= threshold
    transitions = [change for change in changes if change]
    assert transitions == (["alarm", "clear"] * 40)[: len(transitions)]
