"""Time and memory of every fiber command, Python call and window page, at the base size and at ten times that."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from pages import format_table

FRAME_COUNT, TARGET_COUNT, SIDE_PX, LARGE_SIDE_PX = 555, 20, 320, 1024
SIZES = {  # (frame count, target count, camera side in pixels)
    "base": (FRAME_COUNT, TARGET_COUNT, SIDE_PX),
    "10× frames": (10 * FRAME_COUNT, TARGET_COUNT, SIDE_PX),
    "10× targets": (FRAME_COUNT, 10 * TARGET_COUNT, SIDE_PX),
    "10× pixels": (FRAME_COUNT, TARGET_COUNT, LARGE_SIDE_PX),
    "all 10×": (10 * FRAME_COUNT, 10 * TARGET_COUNT, LARGE_SIDE_PX),
}
INTERFACE_SIZES = {"base": SIZES["base"], "large": (FRAME_COUNT, 10 * TARGET_COUNT, LARGE_SIDE_PX)}
CYCLE_COUNT = 100  # of a hold on a static fiber


def time_command(*arguments):
    """Run `fiberpilot` with `arguments`. Return (seconds, peak memory in bytes, exit status, standard output)."""
    start_time, peak_bytes = time.perf_counter(), 0
    command = [Path(sys.executable).with_name("fiberpilot"), *map(str, arguments)]
    with (
        tempfile.TemporaryFile() as stdout_file,
        psutil.Popen(command, stdout=stdout_file, stderr=subprocess.DEVNULL) as process,
    ):
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        stdout_file.seek(0)
        return time.perf_counter() - start_time, peak_bytes, process.wait(), stdout_file.read().decode()


def write_config(directory, side_px, seed):
    bench = {"driver": "emulator", "seed": seed, "camera": {"frame_shape": [side_px, side_px], "photons_per_s": 3e4}}
    (path := directory / "config.yaml").write_text(json.dumps({"bench": bench}))
    return path


def time_commands(directory, frame_count, target_count, side_px, seed):
    from app.lab import Lab

    run, output_directory, digits, config = (
        directory / "run",
        directory / "out",
        f"digits:{target_count}",
        write_config(directory, side_px, seed),
    )
    with Lab(config) as lab:
        lab.snap("random")
        start_time = time.perf_counter()
        for _ in range(20):
            lab.bench.camera.grab_frame()
    cells = {"the emulator, per frame": f"{50 * (time.perf_counter() - start_time):.0f} ms"}
    arguments_by_name = {
        "connect": ["connect"],
        "snap": ["snap"],
        "check": ["check"],
        "calibrate --estimate": ["calibrate", run, "--frames", frame_count, "--estimate"],
        "calibrate": ["calibrate", run, "--frames", frame_count],
        "refit": ["refit", run],
        "preview": ["preview", run, digits],
        "control": ["control", run, digits, "--rounds", 1],
        "focus": ["focus", run, side_px // 2, side_px // 2],
        "play": ["play", run, "--rate-hz", 1000],
        "export": ["export", run, output_directory],
        **{
            f"export --what {what}": ["export", run, output_directory, "--what", what]
            for what in ("matrix", "plots", "report")
        },
        "show": ["show", run],
        "note": ["note", run, "A note."],
        "bend": ["bend", 1],
        "verify": ["verify", run],
        "recover": ["recover", run],
        "hold": ["hold", run, "digits:1", "--cycles", CYCLE_COUNT, "--rate-hz", 1000],
    }
    for name, arguments in arguments_by_name.items():
        seconds, peak_bytes, status, _ = time_command(*arguments, "--config", config)
        assert status == (3 if name == "verify" else 0), (name, status)
        cells[f"`{name}`"] = f"{seconds:.1f} s, {peak_bytes / 1e9:.2f} GB"
        print(name, cells[f"`{name}`"], file=sys.stderr, flush=True)
    return cells | {"the run on disk": f"{sum(path.stat().st_size for path in run.rglob('*.*')) / 1e9:.1f} GB"}


def format_columns(label, columns):
    names = next(iter(columns.values()))
    return format_table(
        [{label: name} | {key: cells.get(name, "") for key, cells in columns.items()} for name in names]
    )


def run_scale_benchmark(options):
    columns = {}
    for name, size in SIZES.items():
        if not (options.small and name == "all 10×"):
            with tempfile.TemporaryDirectory() as directory:
                columns[name] = time_commands(Path(directory), *size, options.first_seed)
    with tempfile.TemporaryDirectory() as directory:
        (help_s, *_), (demo_s, peak_bytes, *_) = time_command("--help"), time_command("demo", "--out", directory)
    return [
        format_columns("command", columns),
        f"`--help` takes {help_s:.2f} s, and `demo` {demo_s:.1f} s in {peak_bytes / 1e9:.2f} GB.",
    ]


def time_python_calls(config, run, frame_count, digits, side_px):
    """Time each Lab call, and its worst-case stop latency: the longest interval between two checks for a stop."""
    import app.procedures.calibration.calibrate  # noqa: F401  Keep the torch import out of the timings.
    from app.lab import Lab
    from app.procedures.events import Monitor

    class StopLatencyMonitor(Monitor):
        last_check_time, max_interval_s = None, 0.0

        def raise_if_stopped(self):
            now = time.perf_counter()
            self.max_interval_s = max(self.max_interval_s, now - (self.last_check_time or now))
            self.last_check_time = now

    def time_step(step, *arguments, **options):
        start_time, monitor = time.perf_counter(), StopLatencyMonitor()
        step(*arguments, **options, monitor=monitor)
        return f"{time.perf_counter() - start_time:.1f} s, Stop {monitor.max_interval_s:.2f} s"

    with Lab(config) as lab:
        cells = {
            "check": time_step(lab.check),
            "calibrate": time_step(lab.calibrate, run, frame_count),
            "control": time_step(lab.control, run, digits, rounds=1),
            "focus": time_step(lab.focus, run, side_px // 2, side_px // 2),
            "export masks and report": time_step(
                lambda monitor: [lab.export(run, run.with_name("out"), what=what) for what in ("masks", "report")]
            ).partition(",")[0],
        }
        lab.bend(1)
        cells |= {"verify": time_step(lab.verify, run), "recover": time_step(lab.recover, run)}
        return cells | {"hold": time_step(lab.hold, run, "digits:1", cycles=CYCLE_COUNT, rate_hz=1000)}


def time_window_actions(config, run, frame_count, digits, side_px):
    from window import measure_action, measure_until

    from app.gui.main_window import MainWindow
    from app.gui.widgets.preferences import UserPreferences
    from app.lab import Lab

    window, times = MainWindow(Lab(config), UserPreferences(run.parent)), {}
    window.show()
    measure_action(window, window.session.preload_torch)
    window.session.open_run(run)
    window.calibrate.frames.setValue(frame_count)
    window.control.rounds.setValue(1)
    window.targets.add_sources([digits])
    for page in (window.check, window.calibrate, window.control):
        measure_action(window, lambda page=page: window.show_page(page.NAME))
        times[page.NAME.lower()] = measure_action(window, page.action.click)
    window.export.directory_input.setText(str(run.with_name("clicked")))
    times["focus"] = measure_action(
        window, lambda: window.control.comparison.frame.clicked.emit(side_px // 2, side_px // 2)
    )
    times["export masks and report"] = measure_action(window, window.export.action.click)
    measure_action(window, lambda: window.show_page(window.hold.NAME))
    hold_page = window.hold
    window.session.lab.bend(1)
    hold_page.rate.setValue(1000)
    times |= {
        "verify": measure_action(window, hold_page.verify_button.click),
        "recover": measure_action(window, hold_page.recover_button.click),
    }
    hold_page.action.click()
    times["hold"] = measure_until(lambda: len(hold_page.log.cycles) >= CYCLE_COUNT)
    measure_action(window, window.session.stop_step)
    times["the latent view"] = measure_action(window, lambda: hold_page.tabs.setCurrentIndex(1))
    times["another target's images"] = measure_action(window, lambda: window.control.table.selectRow(7))
    window.close()

    window = MainWindow(Lab(config), UserPreferences(run.parent))
    window.show()
    measure_action(window, window.session.preload_torch)
    times["reopening the run"] = measure_action(window, lambda: window.session.reopen_run(run))
    window.targets.add_sources([digits])
    page_times = {
        name: measure_action(window, lambda name=name: window.show_page(name)) for name in reversed(window.pages)
    }
    times |= {f"opening {name}": page_times[name] for name in window.pages}
    view, snapshots = window.setup.alignment.view, []

    def has_thirty_snapshots():
        snapshots.extend([] if snapshots and snapshots[-1] is view.snapshot else [view.snapshot])
        return len(snapshots) > 30

    window.setup.alignment.live_button.click()
    measure_until(lambda: view.snapshot)
    times["30 frames of the live view"] = measure_until(has_thirty_snapshots)
    window.close()
    return {name: f"{seconds:.2f} s, stall {1000 * stall_s:.0f} ms" for name, (seconds, stall_s) in times.items()}


def run_interfaces_benchmark(options):
    if not os.environ.get("DISPLAY") and sys.platform == "linux":
        os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    from app.gui.application import create_application

    application, columns = create_application(), {}
    for name, (frame_count, target_count, side_px) in INTERFACE_SIZES.items():
        for interface, time_interface in (("window", time_window_actions), ("Python", time_python_calls)):
            with tempfile.TemporaryDirectory() as temporary:
                config = write_config(directory := Path(temporary), side_px, options.first_seed)
                columns[f"{name}: {interface}"] = time_interface(
                    config, directory / "run", frame_count, f"digits:{target_count}", side_px
                )
    application.quit()
    return [format_columns("step", columns)]
