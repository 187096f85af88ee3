"""Processes that share a bench, and processes that are terminated while its shutter is open."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from app.lab import Lab
from app.procedures.events import Exposed, Monitor
from drivers.bench.lock import BenchInUseError
from tests.support.cli_runner import run_cli
from tests.support.device_bench import create_device_config
from tests.support.fakes.instruments import FakeSC10, needs_pty
from tests.support.simulated_bench import generate_spot_targets

pytestmark = needs_pty
BENCH_FUNCTION_SOURCE = """
import os, time, numpy

def measure(masks):
    if os.environ.get("BLOCK_IN_MEASURE"):
        print("ready", flush=True)
        time.sleep(60)
    return numpy.ones((len(masks), 8, 8))
"""
DEVICE_SCRIPT = """
import signal, threading, time
from unittest.mock import Mock
from app.services import process
from drivers.bench import devices
from fiberpilot import Lab

devices.GenICamSettings.open = devices.open_slm = lambda *_, **__: Mock(["close"], exposure_s=0.01, full_scale=4095)
process.EXIT_TIMEOUT_S = 0.2
for number in process.TERMINATION_SIGNALS:  # A shell's background job inherits some as ignored.
    signal.signal(number, signal.SIG_DFL)
lab = Lab()

def open_shutter():
    lab.set_shutter(True)
    print("ready", flush=True)
    time.sleep(60)
"""


@contextmanager
def start_script(source, **environment):
    """Run `source` in a child process, yield the process once it prints "ready", and kill it afterwards."""
    command = [sys.executable, "-c", source]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


@pytest.fixture
def shutter():
    with FakeSC10() as fake:
        Path("lab_config.yaml").write_text(create_device_config(shutter=fake.config).model_dump_json())
        yield fake


@pytest.mark.parametrize(
    ("name", "last_line"),
    [
        ("SIGTERM", "open_shutter()"),
        ("SIGHUP", "threading.Thread(target=open_shutter).start(); time.sleep(60)"),
        ("SIGQUIT", "open_shutter()"),
    ],
)
def test_script_on_termination_signal_closes_shutter_and_exits(shutter, name, last_line):
    with start_script(DEVICE_SCRIPT + last_line) as process:
        assert shutter.is_open
        process.send_signal(number := getattr(signal, name))
        assert (process.wait(30), shutter.is_open, Lab().shutter_open) == (128 + number, False, False)


@pytest.mark.usefixtures("table")
def test_shutter_left_open_by_killed_process_is_reported_and_closed(shutter, caplog):
    with start_script(DEVICE_SCRIPT + "open_shutter()") as process:
        with pytest.raises(BenchInUseError, match=f"process {process.pid} of"):
            Lab().connect()
        assert shutter.is_open
    run_cli("show", "absent")
    assert "may be open" in caplog.text
    with Lab() as lab:
        assert lab.shutter_open
        lab.connect()
    assert (shutter.is_open, Lab().shutter_open) == (False, False)


def test_function_bench_lock_blocks_during_step_and_releases_on_crash(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("locked_rig.py").write_text(BENCH_FUNCTION_SOURCE)
    config = "bench: {driver: function, function: 'locked_rig:measure', input_shape: [4, 4], full_scale: 255}"
    for name in ("lab_config.yaml", "other.yaml"):
        Path(name).write_text(config)
    (idle_lab := Lab("other.yaml")).snap()
    with start_script("from fiberpilot import Lab; Lab().snap()", BLOCK_IN_MEASURE="1") as process:
        for lab in (idle_lab, Lab()):
            with pytest.raises(BenchInUseError, match=rf"process {process.pid} of .*locked_rig\.py"):
                lab.snap()
    assert idle_lab.snap().mean == 1


def test_second_lab_in_same_process_cannot_interrupt_step(rig):
    first, second, errors = rig.lab(), rig.lab(), []
    sys.modules["test_rig"].__file__ = "test_rig.py"

    def attempt_snapshot():
        with pytest.raises(BenchInUseError) as raised:
            second.snap()
        errors.append(str(raised.value))

    def handle_event(event):
        if isinstance(event, Exposed) and not errors:
            (thread := threading.Thread(target=attempt_snapshot)).start()
            thread.join()

    assert first.control("run", generate_spot_targets(1), rounds=1, monitor=Monitor(handle_event)).converged
    assert "another Lab" in errors[0]
