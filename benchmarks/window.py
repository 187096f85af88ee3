"""Measure the window's responsiveness and its overhead on a run, and write its section of the performance pages.

xvfb-run -s "-screen 0 1366x768x24" python benchmarks/window.py [--small] [--pairs N]

The stall is the longest interval between two ticks of a 5 ms timer, so it includes those 5 ms.
"""

import argparse
import gzip
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from pages import format_table, write_section
from PIL import Image
from PyQt6.QtCore import QEventLoop, Qt, QTimer

from app.config.schema import Config
from app.files.targets import load_digits
from app.gui.application import create_application
from app.gui.main_window import MainWindow
from app.gui.widgets.preferences import UserPreferences
from app.lab import Lab

TARGET_COUNT = 10_000
FIRST_PAINT_SCRIPT = """
import os, sys
from app.cli.application import main
from app.gui.widgets.navigation import NavigationButton
from PyQt6.QtCore import QTimer
paint = NavigationButton.paintEvent
NavigationButton.paintEvent = lambda button, event: (paint(button, event), QTimer.singleShot(0, lambda: os._exit(0)))[0]
main()
"""


def measure_until(condition):
    """Run the event loop until `condition()` is true. Return the duration and the longest stall, in seconds."""
    loop, timer, ticks = QEventLoop(), QTimer(), [time.perf_counter()]
    timer.setTimerType(Qt.TimerType.PreciseTimer)
    timer.timeout.connect(lambda: (ticks.append(time.perf_counter()), condition() and loop.quit()))
    timer.start(5)
    loop.exec()
    return ticks[-1] - ticks[0], max(np.diff(ticks))


def measure_action(window, action):
    """Call `action` and return (duration, longest stall) in seconds until the session of `window` is idle."""
    QTimer.singleShot(0, action)
    start_time = time.perf_counter()
    return measure_until(lambda: window.session.is_idle and time.perf_counter() > start_time + 0.02)


@contextmanager
def open_window(config=None):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        window = MainWindow(Lab(config or Config()), UserPreferences(Path(directory)))
        window.show()
        measure_action(window, window.session.preload_torch)
        yield window
        window.close()


def measure_startup():
    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", FIRST_PAINT_SCRIPT],
                cwd=directory,
                env=os.environ | {"XDG_DATA_HOME": directory},
                check=True,
            )
            times.append(time.perf_counter() - start_time)
    return [format_row("the window is painted, worst of 5 starts", max(times))]


def format_row(label, seconds, stall_s=None):
    stall = "" if stall_s is None else f"{1000 * stall_s:.0f} ms"
    return {"what": label, "time": f"{seconds:.1f} s", "longest stall": stall, "against Python": ""}


def measure_workflow(preset, pair_count, seed):
    """Measure the stalls of calibration and control, then time `pair_count` pairs of the window and Python.

    The time of the first step includes building the emulator.
    """
    config, times, stall_runs = Config(bench={"driver": "emulator", "preset": preset, "seed": seed}), {}, {}

    def run_in_window(measure_stalls=False):
        """Measure either the stalls or the durations, because the stall timer slows the step."""
        with open_window(config) as window:
            window.targets.add_sources(["digits:20"])
            for step, page in (("calibrate", window.calibrate), ("control", window.control)):
                measure_action(window, partial(window.show_page, page.NAME))
                if measure_stalls:
                    stall_runs[step] = measure_action(window, page.action.click)
                    continue
                loop, start_time = QEventLoop(), time.perf_counter()
                connection = window.session.changed.connect(lambda loop=loop: window.session.active_step or loop.quit())
                page.action.click()
                loop.exec()
                times.setdefault((step, "window"), []).append(time.perf_counter() - start_time)
                window.session.changed.disconnect(connection)
            assert window.session.review.control_steps, window.notice_bar.notice

    def run_in_python():
        with tempfile.TemporaryDirectory() as directory, Lab(config) as lab:
            for step, arguments in (("calibrate", ()), ("control", ("digits:20",))):
                start_time = time.perf_counter()
                getattr(lab, step)(directory, *arguments)
                times.setdefault((step, "Python"), []).append(time.perf_counter() - start_time)

    run_in_window(measure_stalls=True)
    for pair_index in range(pair_count):
        for run_steps in (run_in_window, run_in_python)[:: (-1) ** pair_index]:
            run_steps()
    rows = []
    for step, (seconds, stall_s) in stall_runs.items():
        rows.append(format_row(f"{step}, `{preset}`", seconds, stall_s))
        if pair_count:
            window_s, python_s = (statistics.median(times[step, interface]) for interface in ("window", "Python"))
            rows[-1] |= {"time": f"{window_s:.1f} s", "against Python": f"{window_s / python_s - 1:+.1%}"}
    return rows


def measure_scrolling(window, view):
    """Scroll `view` from top to bottom in 100 jumps, waiting after each until all visible items are drawn."""
    bar, stalls = view.verticalScrollBar(), []
    start_time = time.perf_counter()
    for fraction in np.linspace(0, 1, 100):
        stalls.append(measure_action(window, partial(bar.setValue, round(fraction * bar.maximum())))[1])
    return time.perf_counter() - start_time, max(stalls)


def measure_torch_import():
    """Time the background import of torch. It must run before anything else imports torch."""
    with tempfile.TemporaryDirectory() as directory:
        window = MainWindow(Lab(Config()), UserPreferences(Path(directory)))
        window.show()
        measure_action(window, lambda: None)
        rows = [format_row("torch then loads behind it", *measure_action(window, window.session.preload_torch))]
        window.close()
    return rows


def measure_large_target_list():
    images = np.tile(load_digits(), (60, 1, 1))
    with open_window() as window:
        Path("images").mkdir()
        for index in range(TARGET_COUNT):
            Image.fromarray(images[index]).resize((128, 128)).save(f"images/{index}.png", compress_level=1)
        Path("images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4i", 2051, *images.shape) + images.tobytes(), 1)
        )
        page = window.targets
        measure_action(window, partial(window.show_page, page.NAME))
        rows = [
            format_row(
                "60,000 digits load from an IDX file",
                *measure_action(window, partial(page.add_sources, ["images-idx3-ubyte.gz"])),
            )
        ]
        measure_action(window, page.clear_button.click)
        rows += [
            format_row(
                f"{TARGET_COUNT:,} PNG files load", *measure_action(window, partial(page.add_sources, ["images"]))
            )
        ]
        assert len(window.session.targets) == TARGET_COUNT
        rows += [format_row("their gallery is scrolled through in 100 jumps", *measure_scrolling(window, page.gallery))]
        rows += [
            format_row(
                "all are selected and inverted",
                *measure_action(window, lambda: (page.gallery.selectAll(), page.placement_editor.invert.click())),
            )
        ]
        measure_action(window, page.placement_editor.reset_button.click)
        measure_action(window, window.calibrate.action.click)
        window.control.rounds.setValue(1)
        measure_action(window, partial(window.show_page, "Control"))
        rows += [
            format_row("all are projected, one round on `quick`", *measure_action(window, window.control.action.click))
        ]
        return [
            *rows,
            format_row("their scores are scrolled through", *measure_scrolling(window, window.control.table)),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="omit the `paper` preset")
    parser.add_argument("--pairs", type=int, default=5, help="pairs of `quick` runs, window and Python. Default: 5")
    parser.add_argument("--seed", type=int, default=500)
    options = parser.parse_args()
    application = create_application()
    rows = (
        measure_startup()
        + measure_torch_import()
        + measure_large_target_list()
        + measure_workflow("quick", options.pairs, options.seed)
    )
    rows += [] if options.small else measure_workflow("paper", 0, options.seed)
    from compare import machine

    blocks = [
        format_table(rows),
        f"`window.py`: emulator, seed {options.seed}; {machine()}; Qt on {application.platformName()}.",
    ]
    print("\n\n".join(blocks))
    write_section(Path(__file__).parents[1] / "docs", "window", blocks)


if __name__ == "__main__":
    main()
