import sys

import numpy as np
import pytest

from app.errors import Stopped
from app.lab import Lab
from drivers.emulator.devices import EmulatedBench
from drivers.emulator.settings import EmulatorSettings
from drivers.types import BenchError
from tests.support.simulated_bench import SMALL_BENCH_SETTINGS, SimulatedBench

MASKS = np.random.default_rng(0).uniform(0, 2 * np.pi, (30, 14, 14)).astype(np.float32)


def create_tuned_bench(**camera):
    bench = EmulatedBench(
        EmulatorSettings(**SMALL_BENCH_SETTINGS | {"camera": SMALL_BENCH_SETTINGS["camera"] | camera})
    )
    bench.begin_acquisition()
    bench.tune_exposure(MASKS[0])
    return bench, bench.tuning


def test_tune_exposure_stops_at_the_frame_whose_poll_raises():
    bench, _ = create_tuned_bench()
    bench.update_tuning(lag_frames=6)
    last_frame = bench.camera.frame_count + 2

    def poll():
        if bench.camera.frame_count >= last_frame:
            raise Stopped

    with pytest.raises(Stopped):
        bench.tune_exposure(MASKS[0], poll=poll)
    assert bench.camera.frame_count == last_frame


@pytest.mark.parametrize("photons_per_s", [2e3, 1e5, 1e8])
def test_tune_exposure_with_hot_pixels_converges_over_wide_flux_range(photons_per_s):
    bench, tuning = create_tuned_bench(photons_per_s=photons_per_s, hot_pixels=0.005)
    frames = bench.measure_frames(MASKS)[0] / bench.full_scale
    assert tuning.frames == bench.camera.frame_count - len(MASKS)
    assert 0.05 < frames[:, 8:18, 8:18].mean() < 0.25
    assert (frames > 0.95).mean() < 0.01


def test_measure_frames_subtracts_dark_level():
    bench, _ = create_tuned_bench(photons_per_s=0, black_level=0.1, hot_pixels=0.02, exposure_s=0.001)
    assert np.abs(bench.measure_frames(MASKS)[0].mean(0)).max() < 50  # of 410, and more on hot pixels


def test_measure_frames_with_buffering_camera_returns_fresh_frames():
    unbuffered, buffered = (
        create_tuned_bench(buffered_frames=count, exposure_s=0.005)[0].measure_frames(MASKS)[0] for count in (0, 3)
    )
    assert np.corrcoef(unbuffered.ravel(), buffered.ravel())[0, 1] > 0.99


def test_function_bench_imports_function_from_config_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for level in (3, 40):
        directory = tmp_path / f"lab {level}"
        directory.mkdir()
        (directory / "a_rig.py").write_text(f"import numpy\ndef measure(m): return numpy.full((len(m), 8, 9), {level})")
        (directory / "c.yaml").write_text(
            "bench: {driver: function, function: 'a_rig:measure', input_shape: [14, 14], full_scale: 255}"
        )
        frames, exposure = Lab(directory / "c.yaml").bench.measure_frames(MASKS, 0.25)
        assert (frames.shape, frames.mean(), set(exposure)) == ((30, 8, 9), level, {1})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda masks: 1 / 0, "ZeroDivisionError"),
        (lambda masks: None, "real counts"),
        (lambda masks: np.ones((20, 20)), r"shape \(30, H, W\)"),
        (lambda masks: np.ones((30, 20, 20), complex), "real counts"),
        (lambda masks: np.full((30, 20, 20), np.nan), "NaN"),
    ],
)
def test_function_bench_with_faulty_function_raises_error_naming_it(function, message):
    with pytest.raises(BenchError, match=f"test_rig:measure.*{message}"):
        SimulatedBench().lab(function).bench.measure_frames(MASKS)


def test_function_bench_tolerates_argument_mutation_and_buffer_reuse():
    buffer = np.zeros((30, 8, 8), np.float32)

    def measure(masks):
        masks[:] = 0
        buffer[:] += 1
        return buffer

    bench = SimulatedBench().lab(measure).bench
    first, second = bench.measure_frames(MASKS)[0], bench.measure_frames(MASKS)[0]
    assert (first.mean(), second.mean()) == (1, 2)
    assert MASKS.any()
