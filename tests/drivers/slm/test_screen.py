"""The `screen` driver, and the child process that it shares with `slmpy`, on a virtual desktop."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import psutil
import pytest

from drivers.slm.monitors import DisplayInfo
from drivers.slm.screen import list_monitors
from drivers.types import BenchError
from tests.support.paths import REPOSITORY_ROOT
from tests.support.slm_fixtures import (
    SHAPE,
    list_window_processes,
    needs_programs,
    needs_xorg,
    needs_xvfb,
    open_test_slm,
)
from tests.support.virtual_desktop import (
    HAS_XVFB,
    XorgDesktop,
    convert_to_rgb24,
    dual_output_desktop,
    generate_noise,
    run_process,
    virtual_desktop,
    wait_until,
)

IMAGE = generate_noise(SHAPE)


@contextmanager
def expect_keyboard_interrupt():
    """Raise KeyboardInterrupt 0.1 s into the block, and assert that it propagates."""
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_displayed(desktop, image, name="SLM"):
    return np.array_equal(desktop.read_pixels(name), convert_to_rgb24(image))


@pytest.fixture
def desktop():
    if not HAS_XVFB:
        pytest.skip("needs Xvfb and xrandr")
    with virtual_desktop(SHAPE) as desktop:
        yield desktop
    assert not list_window_processes()


@pytest.mark.parametrize("platform", ["offscreen", "minimal"])
def test_open_on_headless_qt_platform_raises(platform):
    with pytest.raises(BenchError, match=f"'{platform}' platform.*Unset QT_QPA_PLATFORM"):
        open_test_slm("screen", {"QT_QPA_PLATFORM": platform}, shape=(800, 800), monitor=0)


@needs_xvfb
def test_list_monitors_without_display_reports_qt_error():
    with mock.patch.dict(os.environ, DISPLAY="", QT_QPA_PLATFORM="xcb"), pytest.raises(BenchError) as error_info:
        list_monitors()
    assert "could not connect to display" in str(error_info.value)


@pytest.mark.parametrize(
    "scaling", [{"QT_SCALE_FACTOR": "1.1"}, {"QT_FONT_DPI": "168"}, {"QT_SCREEN_SCALE_FACTORS": "1;1.25"}]
)
def test_list_monitors_with_scaling_returns_physical_pixels(desktop, scaling):
    with mock.patch.dict(os.environ, desktop.env | scaling):
        assert list_monitors() == [
            DisplayInfo(0, "DESK", 64, 90, 0, 0, True),
            DisplayInfo(1, "SLM", 150, 90, 64, 0, False),
        ]


@needs_xvfb
def test_primary_monitor_is_used_only_if_named():
    with virtual_desktop(SHAPE, desk_columns=0) as desktop:
        with pytest.raises(BenchError, match=r'Only the primary.*0 "SLM" \(150x90, primary\)'):
            open_test_slm("screen", desktop.env)
        assert not list_window_processes()
        with open_test_slm("screen", desktop.env, monitor="SLM") as slm:
            slm.show_image(IMAGE)
            assert is_displayed(desktop, IMAGE)


def test_narrow_panel_is_drawn_top_left_and_leaves_primary_monitor_unchanged(desktop):
    primary_pixels = desktop.read_pixels("DESK")
    with open_test_slm("screen", desktop.env, shape=(90, 142)) as slm:
        slm.show_image(IMAGE[:, :142])
        assert is_displayed(desktop, np.pad(IMAGE[:, :142], [(0, 0), (0, 8)]))
        assert np.array_equal(desktop.read_pixels("DESK"), primary_pixels)


@needs_xvfb
def test_second_slm_opens_and_reopens_without_affecting_first():
    with virtual_desktop(SHAPE, SHAPE) as desktop, open_test_slm("screen", desktop.env, monitor="SLM") as first:
        first.show_image(IMAGE)
        for seed in (1, 2):
            with open_test_slm("screen", desktop.env, monitor="SLM2") as second:
                second.show_image(generate_noise(SHAPE, seed=seed))
                assert is_displayed(desktop, generate_noise(SHAPE, seed=seed), "SLM2")
        assert is_displayed(desktop, IMAGE)


@needs_xvfb
def test_self_check_on_16_bit_display_raises():
    with virtual_desktop(SHAPE, depth=16) as desktop:
        with pytest.raises(BenchError, match=r"test pixels wrongly.*24-bit"):
            open_test_slm("screen", desktop.env)
        with open_test_slm("screen", desktop.env, self_check=False) as slm:
            assert slm.monitor.name == "SLM"


def test_consecutive_images_do_not_flicker(desktop):
    levels = (100, 101)
    with open_test_slm("screen", desktop.env) as slm:
        slm.show_image(np.full(SHAPE, levels[0], np.uint8))
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(lambda: [slm.show_image(np.full(SHAPE, level, np.uint8)) for level in levels * 200])
            observed_levels = set()
            while not future.done():
                observed_levels |= set(np.unique(desktop.read_pixels() & 0xFF))
            future.result()
    assert observed_levels <= set(levels)


@needs_programs("openbox", "xdotool", "xmessage")
def test_window_stays_on_top_and_ignores_focus_and_input(desktop):
    def get_focused_window():
        return desktop.run_command("xdotool", "getwindowfocus", "-f")

    def get_active_title():
        command = ["xdotool", "getactivewindow", "getwindowname"]
        return subprocess.run(command, env=os.environ | desktop.env, capture_output=True, text=True).stdout.strip()

    def open_other_window(title, geometry):
        return run_process(
            desktop.env, "xmessage", "-title", title, "-xrm", "*input: true", "-geometry", geometry, "text"
        )

    with desktop.window_manager(), open_other_window("first", "40x30+0+0"):
        assert wait_until(lambda: get_active_title() == "first")
        initial_focus = get_focused_window()
        with open_test_slm("screen", desktop.env) as slm:
            slm.show_image(IMAGE)
            desktop.run_command(
                "xdotool", "mousemove", "140", "40", "click", "1", "click", "3", "key", "Escape", "space"
            )
            assert get_focused_window() == initial_focus
            with open_other_window("second", "60x40+100+20"):
                assert wait_until(lambda: get_active_title() == "second")
                assert is_displayed(desktop, IMAGE)
                slm.show_image(~IMAGE)
                assert is_displayed(desktop, ~IMAGE)


@needs_xvfb
@needs_programs("xset")
def test_open_wakes_blanked_display():
    with virtual_desktop(SHAPE, SHAPE) as desktop, open_test_slm("screen", desktop.env, monitor="SLM") as reference_slm:
        reference_slm.show_image(IMAGE)
        desktop.run_command("xset", "s", "noblank", "s", "activate")
        assert wait_until(lambda: not is_displayed(desktop, IMAGE))
        with open_test_slm("screen", desktop.env, monitor="SLM2"):
            assert wait_until(lambda: is_displayed(desktop, IMAGE), 5)


def test_unplugged_monitor_hides_window_and_raises(desktop):
    with open_test_slm("screen", desktop.env) as slm:
        slm.show_image(IMAGE)
        desktop.remove_monitor("SLM")
        assert wait_until(lambda: not is_displayed(desktop, IMAGE))
        with pytest.raises(BenchError, match="SLM was unplugged"):
            slm.show_image(IMAGE)
        assert set(np.unique(desktop.read_pixels("DESK"))) <= {0, 0xFFFFFF}


@needs_xorg
def test_window_follows_moved_monitor_and_raises_on_resize():
    image = generate_noise(XorgDesktop.SHAPE)
    with dual_output_desktop() as desktop, open_test_slm("screen", desktop.env, shape=XorgDesktop.SHAPE) as slm:
        slm.show_image(image)
        desktop.configure_slm_output("--below", "DUMMY0")
        assert wait_until(lambda: np.array_equal(desktop.read_pixels(left=0, top=600), convert_to_rgb24(image)))
        desktop.configure_slm_output("--mode", "800x600")
        with pytest.raises(BenchError, match="changed from 640x480 to 800x600"):
            wait_until(lambda: slm.show_image(image))


def test_show_image_after_child_exit_raises_every_time(desktop):
    with open_test_slm("screen", desktop.env) as slm:
        list_window_processes()[0].kill()
        for _ in range(2):
            with pytest.raises(BenchError, match="process ended"):
                slm.show_image(IMAGE)


def test_show_image_with_hung_child_raises_and_terminates_it(desktop):
    with open_test_slm("screen", desktop.env, timeout_s=0.2) as slm:
        list_window_processes()[0].suspend()
        with pytest.raises(BenchError, match=r"did not draw within 0\.2 s"):
            slm.show_image(IMAGE)
        assert not list_window_processes()


PARENT_SCRIPT = """
import pathlib, signal, time, numpy
from drivers.slm.factory import open_slm
from drivers.slm.settings import ScreenSettings
signal.signal(signal.SIGINT, signal.default_int_handler)
slm = open_slm(ScreenSettings(driver="screen"), (90, 150), pathlib.Path())
try:
    print("open", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    slm.show_image(numpy.full((90, 150), 7, numpy.uint8))
    print("shown", flush=True)
    time.sleep(60)
"""


def test_child_ignores_sigint_and_exits_with_parent(desktop):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with run_process(
        desktop.env, sys.executable, "-c", PARENT_SCRIPT, cwd=REPOSITORY_ROOT, start_new_session=True, **output
    ) as parent:
        assert parent.stdout.readline() == "open\n"
        (window,) = list_window_processes(psutil.Process(parent.pid))
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == "shown\n"
        assert is_displayed(desktop, np.full(SHAPE, 7, np.uint8))
        parent.kill()
        assert wait_until(lambda: not is_alive(window))
        assert parent.stdout.read() == ""


def test_show_image_after_interrupt_discards_stale_reply(desktop):
    with open_test_slm("screen", desktop.env, timeout_s=0.5) as slm:
        window = list_window_processes()[0]
        window.suspend()
        with expect_keyboard_interrupt():
            slm.show_image(IMAGE)
        window.resume()
        assert wait_until(lambda: is_displayed(desktop, IMAGE))
        window.suspend()
        with pytest.raises(BenchError, match="did not draw"):
            slm.show_image(~IMAGE)
