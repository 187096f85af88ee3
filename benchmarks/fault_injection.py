"""Inject faults into real commands (signals, a full disk, bad frames), then repeat each command. Linux only."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import h5py
from pages import format_table

from app.lab import Lab

FRAME_COUNT, TARGET_COUNT, CYCLE_COUNT = 400, 150, 170
HOLD_HZ = 50
COMMANDS = {
    "calibrate": ["calibrate", "run", "--frames", FRAME_COUNT],
    "control": ["control", "run", f"digits:{TARGET_COUNT}", "--rounds", 2, "--goal", 1],
    "hold": ["hold", "run", "digits:1", "--cycles", CYCLE_COUNT, "--rate-hz", HOLD_HZ],
}
KILL_COUNT, INTERRUPT_COUNT, DEFAULT_TRIAL_COUNT = 10, 4, 2  # trials per command
MAX_LOST_FRAMES, VALIDATION_FRAMES = 64, 9
BENCH = {"driver": "function", "function": "faulty_bench:measure_frames", "input_shape": [14, 14], "full_scale": 3900}


class Trial:
    """One command in its own directory. A failed check raises AssertionError."""

    def __init__(self, name, directory, calibrated_run, rng):
        self.name, self.directory, self.rng, self.run = name, directory, rng, directory / "run"
        (directory / "lab_config.yaml").write_text(json.dumps({"bench": BENCH}))
        # The bench lock is per source file, so concurrent trials each need a copy.
        shutil.copy(Path(__file__).with_name("faulty_bench.py"), directory)
        if name != "calibrate":
            shutil.copytree(calibrated_run, self.run)
        self.total_frame_count = {"calibrate": FRAME_COUNT, "control": 2 * TARGET_COUNT, "hold": CYCLE_COUNT}[name]

    @property
    def exposed_count(self):
        return path.stat().st_size if (path := self.directory / "exposed").exists() else 0

    def start_command(self):
        command = [Path(sys.executable).with_name("fiberpilot"), *map(str, COMMANDS[self.name]), "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.directory, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)

    def start_and_wait(self):
        """Start the command and return its process at a random point.

        Except in a hold, a third of these points are at a pause in acquisition, such as a fit.
        """
        process, frame_count = self.start_command(), self.rng.randrange(1, self.total_frame_count - 30)
        if self.name != "hold" and self.rng.random() < 1 / 3:
            frame_count = self.rng.choice(
                [FRAME_COUNT] if self.name == "calibrate" else [VALIDATION_FRAMES, VALIDATION_FRAMES + TARGET_COUNT]
            )
        while self.exposed_count < frame_count and process.poll() is None:
            time.sleep(0.001)
        time.sleep(self.rng.uniform(0, 0.1))
        return process

    def assert_exit_status(self, process, *statuses):
        stdout, stderr = process.communicate(timeout=120)
        assert process.returncode in statuses, (process.returncode, stderr)
        assert "Traceback" not in stderr, stderr
        return json.loads(stdout or "{}")

    def assert_error(self, expected_message, process=None):
        message = self.assert_exit_status(process or self.start_command(), 2)["error"]
        assert expected_message in message, message

    @contextmanager
    def inject_fault(self, fault_type, first_index):
        (self.directory / "fault").write_text(f"{fault_type} {first_index}")
        yield
        (self.directory / "fault").unlink()

    def repeat_command(self, unusable_count=0):
        """Repeat the command and check its result. Return the number of lost frames, excluding `unusable_count`."""
        exposed_before = self.exposed_count
        if self.name == "hold":
            reader = Lab.open(self.run)
            stored_count = sum(
                len(reader.log(step.number).cycles) + step.result.probe_frames for step in reader.hold_steps
            )
        expected_status = 3 if self.name == "control" else 0  # a goal of 1 cannot be reached
        result = self.result = self.assert_exit_status(self.start_command(), expected_status)
        if self.name == "calibrate":
            assert (result["converged"], result["frames"] <= FRAME_COUNT) == (True, True), result
            lost_count = self.exposed_count - result["frames"]
        elif self.name == "control":
            assert result["measured_correlation"] > result["predicted_correlation"] - 0.02, result
            validation_count = result["resumed_frames"] + result["frames"] - self.total_frame_count
            lost_count = (
                exposed_before - min(exposed_before, VALIDATION_FRAMES + 2, validation_count) - result["resumed_frames"]
            )
            lost_count += max(validation_count - (VALIDATION_FRAMES + 2 + 3), 0)  # a test for clipping repeats a block
        else:
            assert result["cycles"] == CYCLE_COUNT, result
            lost_count = (
                exposed_before - stored_count - (0 if reader.hold_steps else min(exposed_before, VALIDATION_FRAMES - 1))
            )
        assert lost_count - unusable_count <= (2 * HOLD_HZ if self.name == "hold" else MAX_LOST_FRAMES), lost_count
        return max(lost_count - unusable_count, 0)


def kill_process(trial, _):
    (process := trial.start_and_wait()).kill()
    trial.assert_exit_status(process, -signal.SIGKILL)
    return trial.repeat_command()


def interrupt_process(trial, _):
    (process := trial.start_and_wait()).send_signal(signal.SIGINT)
    trial.assert_exit_status(process, *([130, 0] if trial.name == "hold" else [130]))
    return trial.repeat_command()


def create_camera_fault(fault_type, expected_message):
    def run_fault(trial, _):
        with trial.inject_fault(fault_type, first_index := trial.rng.randrange(30, trial.total_frame_count - 100)):
            if (fault_type, trial.name) == ("dark", "hold"):  # a hold raises its alarm and waits for the light
                trial.assert_exit_status(trial.start_command(), 3)
                assert "dark" in [note.kind for note in Lab.open(trial.run).log().notes]
            else:
                trial.assert_error(expected_message)
        return trial.repeat_command(trial.exposed_count - first_index if fault_type == "dark" else 0)

    return run_fault


def create_bench_swap(fault_type, expected_message):
    def run_fault(trial, _):
        with trial.inject_fault("dropped", 140):
            trial.assert_error("does not answer")
        exposed_before = trial.exposed_count
        with trial.inject_fault(fault_type, 0):
            if (fault_type, trial.name) == ("other", "hold"):  # a hold attempts a recovery and reports its result
                assert trial.assert_exit_status(trial.start_command(), 0, 3)["probe_frames"] > VALIDATION_FRAMES
                return 0
            trial.assert_error(expected_message)
        if trial.name == "calibrate":  # the validation frames are stored and counted
            return trial.repeat_command(trial.exposed_count - exposed_before if fault_type == "shape" else 0)
        return trial.repeat_command(trial.exposed_count - exposed_before)

    return run_fault


def truncate_block(trial, _):
    with trial.inject_fault("dropped", trial.total_frame_count - 60):
        trial.assert_error("does not answer")
    blocks = sorted(trial.run.glob("step-002/frames-*.h5" if trial.name == "control" else "step-001/frames-*.h5"))
    with h5py.File(path := trial.rng.choice(blocks)) as block:
        frame_count = len(block["index"])
    os.truncate(path, trial.rng.randrange(path.stat().st_size))
    lost_count = trial.repeat_command(0 if trial.name == "hold" else frame_count)
    assert any(path.name in warning for warning in trial.result["warnings"]), trial.result
    return lost_count


def start_second_process(trial, _):
    (first_process := trial.start_and_wait()).send_signal(signal.SIGSTOP)
    exposed_before = trial.exposed_count
    trial.assert_error("in use by another")
    for path in trial.run.glob("step-*/*.h5"):
        h5py.File(path).close()
    assert trial.exposed_count == exposed_before
    first_process.send_signal(signal.SIGCONT)
    trial.assert_exit_status(first_process, 3 if trial.name == "control" else 0)
    return 0


@contextmanager
def move_run_to_disk(trial, disk):
    with tempfile.TemporaryDirectory(dir=disk) as disk_directory:
        if trial.run.exists():
            shutil.move(trial.run, disk_directory)
        Path(disk_directory, "run").mkdir(exist_ok=True)
        trial.run.symlink_to(Path(disk_directory, "run"))
        yield Path(disk_directory)


def fill_disk(trial, disk):
    with move_run_to_disk(trial, disk) as disk_directory:
        (process := trial.start_and_wait()).send_signal(signal.SIGSTOP)
        with (disk_directory / "filler").open("wb", 0) as filler, suppress(OSError):
            while filler.write(bytes(4096)):
                pass
        process.send_signal(signal.SIGCONT)
        message = trial.assert_exit_status(process, 2)["error"]
        assert "No space left" in message or "MB free" in message, message
        (disk_directory / "filler").unlink()
        return trial.repeat_command()


def remount_read_only(trial, disk):
    """Remount `disk` read-only, because file permissions do not restrict root."""
    with move_run_to_disk(trial, disk):
        (process := trial.start_and_wait()).kill()
        trial.assert_exit_status(process, -signal.SIGKILL)
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
        try:
            exposed_before = trial.exposed_count
            trial.assert_error("Read-only file system")
            assert trial.exposed_count == exposed_before
        finally:
            subprocess.run(["mount", "-o", "remount,rw", disk], check=True)
        return trial.repeat_command()


FAULTS = {
    "killed at a random moment": (kill_process, KILL_COUNT),
    "Ctrl-C at a random moment": (interrupt_process, INTERRUPT_COUNT),
    "the camera drops out": (create_camera_fault("dropped", "does not answer"), DEFAULT_TRIAL_COUNT),
    "NaN frames": (create_camera_fault("nan", "NaN"), DEFAULT_TRIAL_COUNT),
    "dark frames": (create_camera_fault("dark", "light has gone out"), DEFAULT_TRIAL_COUNT),
    "a truncated block": (truncate_block, DEFAULT_TRIAL_COUNT),
    "a second process": (start_second_process, 1),
    "resumed on another fiber": (create_bench_swap("other", "another bench"), 1),
    "resumed with another frame shape": (create_bench_swap("shape", "frames of shape"), 1),
}
DISK_FAULTS = {"the disk fills": (fill_disk, DEFAULT_TRIAL_COUNT), "the disk is read-only": (remount_read_only, 1)}


def run_trial(description, calibrated_run, disk, name, seed):
    """Inject the fault `description` into the command `name`. Return the lost frame count, or None if a check fails."""
    run_fault, _ = (FAULTS | DISK_FAULTS)[description]
    with tempfile.TemporaryDirectory() as directory:
        try:
            return run_fault(Trial(name, Path(directory), calibrated_run, random.Random(seed)), disk)
        except AssertionError as error:
            print(f"FAILED: {name}, {description}: {error!r}", file=sys.stderr, flush=True)
            return None


def run_mishaps_benchmark(options):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # children of a background job inherit SIG_IGN
    rng, rows = random.Random(options.first_seed), []
    with tempfile.TemporaryDirectory() as calibration_directory:
        calibration = Trial("calibrate", Path(calibration_directory), None, rng)
        calibration.assert_exit_status(calibration.start_command(), 0)
        for description, (_, trial_count) in (FAULTS | (DISK_FAULTS if options.small_disk else {})).items():
            names, run = [*COMMANDS] * trial_count, partial(run_trial, description, calibration.run, options.small_disk)
            with ThreadPoolExecutor(1 if description in DISK_FAULTS else os.cpu_count()) as pool:
                lost_counts = list(pool.map(run, names, [rng.getrandbits(32) for _ in names]))
            passed = [(name, count) for name, count in zip(names, lost_counts, strict=True) if count is not None]
            rows.append({"fault": description, "passed": f"{len(passed)} of {len(names)}"})
            for command in COMMANDS:
                max_count = max((count for name, count in passed if name == command), default="")
                rows[-1][f"{command}: max frames lost"] = max_count
            print(rows[-1], file=sys.stderr, flush=True)
    return [format_table(rows)]
