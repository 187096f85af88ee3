"""On a slow bench, fitting runs concurrently with acquisition."""

import itertools
import threading
import time
from types import SimpleNamespace

import pytest

from app.errors import Stopped
from app.files.runs.store import Run
from app.procedures.acquisition import frame_source
from app.procedures.calibration import calibrate
from app.procedures.events import Loss, Monitor, Validated
from drivers.types import BenchError
from models.fiber.transmission.field_vae import FieldVAE
from tests.support.simulated_bench import SimulatedBench, generate_spot_targets


@pytest.fixture
def fit_started(monkeypatch):
    """Classify every bench as slow, and return an event that is set when a fit starts."""
    started, fit_probes = threading.Event(), FieldVAE.fit_probes
    monkeypatch.setattr(calibrate, "OPTIONS", calibrate.CalibrationOptions(min_idle_frame_s=0))
    monkeypatch.setattr(FieldVAE, "fit_probes", lambda *args, **kwargs: (started.set(), fit_probes(*args, **kwargs)))
    return started


@pytest.mark.parametrize("min_large_mode_count", [0, 500])
def test_calibrate_slow_bench_starts_fit_during_acquisition(fit_started, min_large_mode_count, monkeypatch):
    monkeypatch.setattr(
        calibrate,
        "OPTIONS",
        calibrate.CalibrationOptions(min_idle_frame_s=0, min_large_mode_count=min_large_mode_count),
    )
    rig, threads, events = SimulatedBench(), set(), []

    def measure(masks, exposure):
        threads.add(threading.current_thread())
        assert len(rig.masks) < 250 or fit_started.wait(60)
        return rig.measure(masks, exposure)

    monitor = Monitor(lambda event: (events.append(event), threads.add(threading.current_thread())))
    result = rig.lab(measure).calibrate("run", 400, monitor=monitor)
    assert result.frames == len(rig.masks) == 400
    assert result.held_out_correlation > 0.98
    assert sum(isinstance(event, Validated) for event in events) == 2
    assert sum(isinstance(event, Loss) for event in events) > 60
    assert threads == {threading.current_thread()}
    assert rig.lab().control("run", generate_spot_targets(3), rounds=1).measured_correlation > 0.98


def test_calibrate_slow_bench_uses_same_frame_count_as_fast_bench(request):
    fast_result = SimulatedBench().lab().calibrate("fast")
    request.getfixturevalue("fit_started")
    slow_result = SimulatedBench().lab().calibrate("slow")
    assert (slow_result.frames, slow_result.ended) == (fast_result.frames, "goal")


@pytest.mark.parametrize("error_type", [BenchError, Stopped])
def test_calibrate_acquisition_failure_ends_fit_and_keeps_frames(fit_started, error_type, tmp_path):
    rig, monitor, initial_thread_count = SimulatedBench(), Monitor(), threading.active_count()

    def measure(masks):
        if len(rig.masks) > 200 and fit_started.wait(60):
            if error_type is BenchError:
                raise OSError("unplugged")
            monitor.stop()
        return rig.measure(masks)

    with pytest.raises(error_type):
        rig.lab(measure).calibrate("run", 400, monitor=monitor)
    assert threading.active_count() <= initial_thread_count + 1  # the persistent worker thread of `run_cancellable`
    assert Run(tmp_path / "run").count_calibration_frames() == len(rig.masks) < 400
    assert rig.lab().calibrate("run", 400).converged
    assert len(rig.masks) == 400


def test_calibrate_cpu_bound_bench_fits_only_after_acquisition(monkeypatch):
    ticks = itertools.count()
    clocks = {"perf_counter": lambda: next(ticks), "thread_time": lambda: next(ticks), "monotonic": time.monotonic}
    monkeypatch.setattr(frame_source, "time", SimpleNamespace(**clocks))  # each call computes for 2 s
    monkeypatch.setattr(calibrate, "fit_during_acquisition", lambda *_: pytest.fail("a fit ran during acquisition"))
    assert SimulatedBench().lab().calibrate("run", 200).converged


def test_calibrate_background_fit_error_propagates(fit_started, monkeypatch):
    monkeypatch.setattr(FieldVAE, "fit_probes", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        SimulatedBench().lab().calibrate("run", 400)


@pytest.mark.parametrize("frame_count", [260, 280, 300])
def test_calibrate_flickering_light_terminates_and_reports_dark_frames(fit_started, frame_count):
    rig = SimulatedBench()
    rig.fault = lambda counts: counts * (len(rig.masks) <= 20 or len(rig.masks) % 4 == 0)
    result = rig.lab(bench={"batch": 1}).calibrate("run", frame_count)
    assert result.frames == len(rig.masks) == frame_count
    assert "frames were dark" in result.causes[0]
