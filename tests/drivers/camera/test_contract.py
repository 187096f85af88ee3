"""The contract of every camera driver. To add a driver, write a `CameraCase` factory and list it in `CASES`."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from drivers.emulator.devices import EmulatedBench
from drivers.emulator.settings import EmulatorSettings
from tests.support.camera_producers import SHAPE, get_node_map, needs_tlsimu, open_tlsimu, open_viky
from tests.support.fakes.camera import FakeDevice
from tests.support.simulated_bench import SMALL_BENCH_SETTINGS


@dataclass
class CameraCase:
    open: Callable  # () -> Camera, with the same settings each time
    shape: tuple[int, int]
    change_scene: Callable  # (camera) -> a predicate for whether a frame was exposed after the change
    can_set_exposure: bool = True


def create_viky_case(monkeypatch):
    def change_scene(camera):
        ball_size = get_node_map(camera).BouncingBallSize
        side_px = ball_size.value = 30 if ball_size.value == 20 else 20
        return lambda frame: (frame == 0).sum() == side_px**2

    return CameraCase(open_viky, SHAPE, change_scene, can_set_exposure=False)


def create_tlsimu_case(monkeypatch):
    def change_scene(camera):
        """Queue a stale frame with an extra trigger, because TLSimu's test pattern depends only on the frame count."""
        stale_value = (int(camera.grab_frame()[0, 0]) + 1) % 256
        get_node_map(camera).TriggerSoftware.execute()
        time.sleep(0.2)
        return lambda frame: frame[0, 0] != stale_value

    return CameraCase(open_tlsimu, SHAPE, change_scene, can_set_exposure=False)


def create_node_map_case(trigger, monkeypatch):
    device = FakeDevice()

    def change_scene(camera):
        level = device.scene = device.scene + 1
        return lambda frame: (frame == level).all()

    return CameraCase(partial(device.open, monkeypatch, trigger=trigger), (48, 64), change_scene)


def create_emulated_case(monkeypatch):
    settings = EmulatorSettings(
        **SMALL_BENCH_SETTINGS | {"camera": SMALL_BENCH_SETTINGS["camera"] | {"buffered_frames": 2, "hot_pixels": 0}}
    )
    benches = []

    def open_camera():
        benches.append(EmulatedBench(settings))
        return benches[-1].camera

    def change_scene(camera):
        is_open = not benches[-1].shutter.is_open
        benches[-1].shutter.set_open(is_open)
        return lambda frame: (frame.std() > 20) == is_open

    return CameraCase(open_camera, (26, 26), change_scene)


CASES = [
    pytest.param(create_emulated_case, id="emulated"),
    pytest.param(create_viky_case, id="viky"),
    pytest.param(create_tlsimu_case, id="TLSimu", marks=needs_tlsimu),
    pytest.param(partial(create_node_map_case, "software"), id="triggered"),
    pytest.param(partial(create_node_map_case, "none"), id="free-running"),
]


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    return request.param(monkeypatch)


@pytest.fixture
def camera(case):
    with closing(case.open()) as camera:
        yield camera


def test_grab_frame_returns_counts_within_full_scale(case, camera):
    frame = camera.grab_frame()
    assert (frame.shape, frame.dtype) == (case.shape, np.uint16)
    assert type(camera.full_scale) is int
    assert 0 < frame.max() <= camera.full_scale


def test_grab_frame_returns_independent_writable_array(camera):
    frame = camera.grab_frame()
    frame_copy = frame.copy()
    later_frames = [camera.grab_frame() for _ in range(3)]
    assert frame.flags.writeable
    assert np.array_equal(frame, frame_copy)
    assert not any(np.shares_memory(frame, other) for other in later_frames)


def test_grab_frame_after_scene_change_returns_fresh_frame(case, camera):
    for pause_s in (0, 0.2):
        camera.grab_frame()
        time.sleep(pause_s)
        is_fresh = case.change_scene(camera)
        assert is_fresh(camera.grab_frame())


def test_set_exposure_returns_nearest_supported_value(case, camera):
    if not case.can_set_exposure:
        assert camera.exposure_s is None
        return
    min_exposure_s, max_exposure_s = camera.set_exposure(1e-12), camera.set_exposure(1e6)
    assert 1e-12 < min_exposure_s < max_exposure_s < 1e6
    actual_s = camera.set_exposure(0.0123456)
    assert actual_s == camera.exposure_s == pytest.approx(0.0123456, rel=0.01)
    assert camera.set_exposure(actual_s) == actual_s


def test_camera_after_repeated_close_reopens_with_same_full_scale(case, camera):
    full_scale = camera.full_scale
    camera.close()
    camera.close()
    with closing(case.open()) as reopened:
        assert reopened.full_scale == full_scale
        assert reopened.grab_frame().shape == case.shape
