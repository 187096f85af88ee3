import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import pyvisa

from drivers.instruments.settings import ShutterSettings, open_shutter
from drivers.types import BenchError
from tests.support.fakes.instruments import FakeSC10, needs_pty
from tests.support.paths import REPOSITORY_ROOT

pytestmark = needs_pty
SHORT_TIMEOUT_S = 0.25


def connect(fake, **settings):
    return closing(open_shutter(ShutterSettings(**fake.config, **settings)))


@pytest.fixture
def send_sigint():
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job starts with SIGINT ignored
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("mode", [1, 4])
@pytest.mark.parametrize("enabled", [False, True])
def test_connect_selects_manual_mode_and_never_opens_shutter(mode, enabled):
    with FakeSC10(mode=mode, enabled=enabled) as fake, connect(fake) as shutter:
        assert (fake.mode, fake.enabled, fake.open_count) == (1, False, 0)
        assert shutter.identity == fake.identity


def test_connect_discards_partial_command_in_controller():
    with FakeSC10(input_buffer=b"ens") as fake, connect(fake):
        assert fake.open_count == 0


@pytest.mark.parametrize(("settings", "baud"), [({}, 9600), ({"baud": 115200}, 115200)])
def test_connect_uses_configured_baud_rate(settings, baud):
    with FakeSC10() as fake, connect(fake, **settings):
        assert fake.baud == baud


def test_set_open_toggles_only_if_state_differs():
    with FakeSC10() as fake, connect(fake) as shutter:
        for should_open in (True, True, False, False, True):
            shutter.set_open(should_open)
            assert fake.is_open == should_open
        assert fake.commands.count("ens") == 3


def test_set_open_after_front_panel_change_reaches_requested_state():
    with FakeSC10() as fake, connect(fake) as shutter:
        fake.enabled = True
        shutter.set_open(False)
        assert not fake.is_open
        fake.mode = 4
        shutter.set_open(True)
        assert fake.is_open


def test_set_open_waits_for_blade_travel():
    with FakeSC10(travel_poll_count=3) as fake, connect(fake) as shutter:
        fake.commands.clear()
        shutter.set_open(True)
        assert fake.commands.count("closed?") == 4


def test_set_open_with_tripped_interlock_raises():
    with FakeSC10(interlock_tripped=True) as fake, connect(fake) as shutter:
        with pytest.raises(BenchError, match="interlock has tripped"):
            shutter.set_open(True)
        assert "ens" not in fake.commands


def test_set_open_with_stuck_blade_raises_and_disables_output():
    with FakeSC10(stuck_open=False) as fake, connect(fake, timeout_s=SHORT_TIMEOUT_S) as shutter:
        with pytest.raises(BenchError, match="did not open"):
            shutter.set_open(True)
        assert not fake.enabled


@pytest.mark.parametrize(
    ("reply", "message"),
    [("Command error CMD_ARG_INVALID", "refused `mode=1` with CMD_ARG_INVALID"), (None, "would not enter manual")],
)
def test_connect_with_rejected_mode_raises(reply, message):
    with FakeSC10(mode=2, reply_overrides={"mode=1": reply}) as fake, pytest.raises(BenchError, match=message):
        connect(fake)


def test_set_open_after_late_reply_does_not_repeat_toggle():
    with FakeSC10() as fake, connect(fake, timeout_s=SHORT_TIMEOUT_S) as shutter:
        shutter.set_open(True)
        fake.reply_schedule.extend([1, 0])
        with pytest.raises(BenchError, match="may be open"):
            shutter.set_open(False)
        shutter.set_open(False)
        assert (fake.is_open, fake.open_count, fake.commands.count("ens")) == (False, 1, 2)


def test_close_after_reply_timeout_blocks_beam():
    with FakeSC10() as fake:
        with connect(fake, timeout_s=SHORT_TIMEOUT_S) as shutter:
            shutter.set_open(True)
            fake.reply_schedule.append(0.5)
        assert (fake.is_open, fake.open_count) == (False, 1)


def test_close_after_interrupted_reply_blocks_beam(send_sigint):
    with FakeSC10() as fake:
        with connect(fake) as shutter:
            fake.reply_schedule.extend([1, 1, 1, 0.5])
            fake.hooks["ens"] = send_sigint
            with pytest.raises(KeyboardInterrupt):
                shutter.set_open(True)
            assert fake.is_open
        assert not fake.is_open


def test_close_interrupted_by_sigint_blocks_beam(send_sigint):
    with FakeSC10() as fake, connect(fake) as shutter:
        shutter.set_open(True)
        fake.reply_schedule.append(0.5)
        fake.hooks["ens?"] = send_sigint
        with pytest.raises(KeyboardInterrupt):
            shutter.close()
        assert not fake.is_open


def test_close_after_resource_manager_closed_blocks_beam():
    with FakeSC10() as fake:
        with connect(fake) as shutter:
            shutter.set_open(True)
            pyvisa.ResourceManager("@py").close()
        assert not fake.is_open


@pytest.mark.parametrize(("fault_attribute", "normal_value"), [("is_unresponsive", False), ("stuck_open", None)])
def test_close_without_confirmation_raises_and_releases_port(fault_attribute, normal_value):
    with FakeSC10() as fake, connect(fake, timeout_s=SHORT_TIMEOUT_S) as shutter:
        shutter.set_open(True)
        setattr(fake, fault_attribute, True)
        with pytest.raises(BenchError, match=f"shutter may be open.*{fake.resource}"):
            shutter.close()
        setattr(fake, fault_attribute, normal_value)
        with connect(fake):
            assert not fake.is_open


def test_interpreter_exit_closes_shutter():
    script = """
import sys, weakref
weakref.finalize(sys, int)  # as torch does, before pyvisa registers its exit handler
from drivers.instruments.settings import ShutterSettings, open_shutter
open_shutter(ShutterSettings(resource=sys.argv[1], backend="@py")).set_open(True)
sys.exit(7)
"""
    with FakeSC10() as fake:
        command = [sys.executable, "-c", script, fake.port]
        result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=60)
        assert (result.returncode, result.stderr) == (7, "")
        assert (fake.open_count, fake.is_open) == (1, False)
        assert fake.commands.count("id?") == 1, "pyvisa closed the port first"
