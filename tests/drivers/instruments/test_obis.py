from contextlib import closing

import pytest

from drivers.instruments.base import LaserStatus
from drivers.instruments.settings import LaserSettings, open_laser
from drivers.types import BenchError
from tests.support.fakes.instruments import FakeObis, needs_pty

pytestmark = needs_pty
SHORT_TIMEOUT_S = 0.25
ON, OFF, SETPOINT = "SOUR:AM:STAT ON", "SOUR:AM:STAT OFF", "SOUR:POW:LEV:IMM:AMPL"


def connect(fake, **settings):
    return closing(open_laser(LaserSettings(**{**fake.config, "max_power_mw": 20, **settings})))


def list_write_commands(fake):
    """Return the received commands that can affect emission."""
    return [command for command in fake.commands if not command.endswith("?") and ":COMM:" not in command]


@pytest.mark.parametrize("handshake", [False, True])
@pytest.mark.parametrize("prompt", [False, True])
def test_open_succeeds_with_any_handshake_and_prompt_state(handshake, prompt):
    with FakeObis(handshake=handshake, prompt=prompt) as fake, connect(fake) as laser:
        assert laser.get_status().setpoint_mw == 10
        assert (fake.handshake, fake.prompt, fake.baud, laser.identity) == (True, False, 115200, fake.identity)


@pytest.mark.parametrize("on", [False, True])
def test_open_and_close_leave_emission_unchanged(on):
    with FakeObis(on=on, autostart=on) as fake:
        with connect(fake) as laser:
            assert laser.get_status() == LaserStatus(
                on=on,
                emitting=on,
                setpoint_mw=10,
                measured_mw=10 * on,
                wavelength_nm=532,
                mode="CWP",
                asleep=False,
                warming_up=False,
                in_safety_delay=False,
                interlock_open=False,
                key_at_standby=False,
                autostart=on,
                faults=(),
            )
        assert list_write_commands(fake) == []


@pytest.mark.parametrize("on", [False, True])
def test_turn_on_sets_mode_and_power_before_emission(on):
    with FakeObis(on=on, mode="DIGITAL", setpoint_mw=100) as fake, connect(fake) as laser:
        assert laser.turn_on(12.5).emitting
        assert list_write_commands(fake) == [OFF, "SOUR:AM:INT CWP", f"{SETPOINT} 0.01250", ON]
        assert fake.peak_mw == 12.5
        laser.check_ready()


@pytest.mark.parametrize(
    ("max_power_mw", "initial_mw", "requested_mw", "expected_mw"),
    [(20, 10, 20, 20), (4.9, 4.9, None, 4.9), (20, 7.77, None, 7.77), (5.007, 1, 5.006, 5.0), (20, 1, 5.006, 5.01)],
)
def test_turn_on_rounds_setpoint_within_max_power(max_power_mw, initial_mw, requested_mw, expected_mw):
    with FakeObis(setpoint_mw=initial_mw) as fake, connect(fake, max_power_mw=max_power_mw) as laser:
        assert laser.turn_on(requested_mw).setpoint_mw == fake.output_mw == expected_mw
        laser.check_ready()


@pytest.mark.parametrize(
    ("state", "requested_mw", "message"),
    [
        ({}, 20.001, "may not give 20.001 mW: `max_power_mw` is 20"),
        ({}, float("inf"), "may not give inf mW"),
        ({}, float("nan"), "not nan mW"),
        ({}, -1, "gives 1 to 110 mW, not -1 mW"),
        ({"limits_mw": (0, 15)}, 16, "to 15 mW, not 16 mW"),
        ({"limits_mw": (0, 15), "setpoint_mw": 0}, None, "not 0 mW.*--power-mw"),
        ({"setpoint_mw": 20.01}, None, "set to 20.01 mW, above `max_power_mw`.*--power-mw"),
        ({"asleep": True}, 21, "may not give 21 mW"),
        ({"interlock_open": True}, 5, "open interlock"),
        ({"key_at_standby": True}, 5, "key switch"),
        ({"fault_word": 0x80021}, 5, "fault: base plate temperature, over-current, fault bit 19"),
        ({"reply_overrides": {"SYST:STAT?": "00000020"}}, 5, "fault: status 00000020"),
    ],
)
def test_turn_on_when_rejected_changes_nothing(state, requested_mw, message):
    with FakeObis(**state) as fake, connect(fake) as laser:
        with pytest.raises(BenchError, match=message):
            laser.turn_on(requested_mw)
        assert list_write_commands(fake) == []


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"setpoint_mw": 100, "reply_overrides": {f"{SETPOINT} 0.02000": None}}, "took 100 mW when set to 20 mW"),
        ({"reply_overrides": {f"{SETPOINT}?": "0.02001"}}, "20.01 mW, above `max_power_mw`"),
        ({"reply_overrides": {f"{SETPOINT} 0.02000": "ERR-220"}}, "refused .* with ERR-220"),
        ({"mode": "ANALOG", "reply_overrides": {"SOUR:AM:INT CWP": None}}, "stayed in ANALOG mode"),
        ({"reply_overrides": {ON: None}}, "stayed off"),
        ({"asleep": True, "reply_overrides": {"SOUR:TEMP:APR ON": None}}, "stayed in sleep mode"),
    ],
)
def test_turn_on_with_readback_mismatch_does_not_emit(state, message):
    with FakeObis(**state) as fake, connect(fake) as laser:
        with pytest.raises(BenchError, match=message):
            laser.turn_on(20)
        assert (fake.on, fake.peak_mw) == (False, 0)


def test_turn_on_without_confirmation_turns_laser_off():
    with FakeObis() as fake, connect(fake, timeout_s=SHORT_TIMEOUT_S) as laser:
        fake.hooks[ON] = lambda: fake.reply_schedule.append(0)
        with pytest.raises(BenchError, match="did not answer"):
            laser.turn_on(5)
        assert (fake.peak_mw, fake.on) == (5, False)


def test_turn_off_succeeds_despite_faults():
    state = {"fault_word": 1, "interlock_open": True, "setpoint_mw": 100, "reply_overrides": {"SYST:STAT?": "ERR-400"}}
    with FakeObis(on=True, **state) as fake, connect(fake) as laser:
        fake.input_buffer = b"noise"
        laser.turn_off()
        assert not fake.on


def test_turn_off_without_replies_still_stops_emission():
    with FakeObis(on=True) as fake, connect(fake, timeout_s=SHORT_TIMEOUT_S) as laser:
        laser.get_status()
        fake.drops_replies = True
        with pytest.raises(BenchError, match="did not answer"):
            laser.get_status()
        with pytest.raises(BenchError, match="may still be on"):
            laser.turn_off()
        assert not fake.on


def test_turn_off_with_laser_still_on_raises():
    with FakeObis(on=True) as fake, connect(fake) as laser:
        fake.reply_overrides[OFF] = None
        with pytest.raises(BenchError, match=r"may still be on.*stayed on"):
            laser.turn_off()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"on": False}, "is off. Start it with `fiberpilot laser on`"),
        ({"asleep": True}, "sleep mode.*`fiberpilot laser on`"),
        ({"warming_up": True}, "warming up"),
        ({"interlock_open": True}, "open interlock"),
        ({"fault_word": 2}, "diode temperature"),
        ({"setpoint_mw": 20.01}, "above `max_power_mw`"),
        ({"mode": "ANALOG"}, "ANALOG mode"),
        ({"setpoint_mw": 0}, "gives no light"),
        ({"reply_overrides": {"SYST:STAT?": "00000008"}}, "gives no light"),
        ({"reply_overrides": {"SOUR:POW:LEV?": "0.03000"}}, "measures 30 mW"),
    ],
)
def test_check_ready_reports_cause_and_changes_nothing(state, message):
    with FakeObis(**{"on": True, **state}) as fake, connect(fake) as laser:
        with pytest.raises(BenchError, match=message):
            laser.check_ready()
        assert list_write_commands(fake) == []


@pytest.mark.parametrize("on", [False, True])
def test_turn_on_in_sleep_mode_emits_at_new_setpoint(on):
    with FakeObis(asleep=True, on=on, setpoint_mw=100) as fake, connect(fake) as laser:
        assert not laser.get_status().emitting
        assert laser.turn_on(5).measured_mw == fake.peak_mw == 5
        assert list_write_commands(fake) == [f"{SETPOINT} 0.00500", "SOUR:TEMP:APR ON", ON]


def test_check_ready_during_safety_delay_raises():
    with FakeObis(has_safety_delay=True) as fake, connect(fake) as laser:
        status = laser.turn_on(5)
        assert (status.on, status.emitting, status.in_safety_delay) == (True, False, True)
        with pytest.raises(BenchError, match="safety delay"):
            laser.check_ready()
        fake.in_safety_delay = False
        laser.check_ready()


def test_status_with_ready_and_warm_up_bits_reports_emitting():
    with FakeObis(on=True, reply_overrides={"SYST:STAT?": "00000106"}) as fake, connect(fake) as laser:
        assert laser.get_status().emitting


def test_query_after_timeout_discards_late_handshake():
    with FakeObis() as fake, connect(fake, timeout_s=SHORT_TIMEOUT_S) as laser:
        initial_status = laser.get_status()
        fake.reply_schedule.append(0.5)
        with pytest.raises(BenchError, match="did not answer"):
            laser.get_status()
        assert laser.get_status() == initial_status


def test_unsupported_optional_queries_do_not_raise():
    reply_overrides = dict.fromkeys(["SYST:LOCK?", "SYST:AUT?", "SYST:CDRH?", "SOUR:TEMP:APR?"], "ERR-100")
    with FakeObis(reply_overrides=reply_overrides) as fake, connect(fake) as laser:
        status = laser.turn_on(5)
        assert (status.emitting, status.autostart) == (True, None)


def test_commands_through_controller_include_channel_number():
    identity = "Coherent, Inc. - OBIS MINI-CONTROLLER - v2.0.2 - 20120416"
    with FakeObis(channel=2, identity=identity) as fake:
        with connect(fake, channel=2) as laser:
            assert laser.turn_on(5).faults == ()
            laser.turn_off()
        assert list_write_commands(fake) == ["SOUR2:POW:LEV:IMM:AMPL 0.00500", "SOUR2:AM:STAT ON", "SOUR2:AM:STAT OFF"]
        with connect(fake, channel=3) as laser, pytest.raises(BenchError, match=r"channel 3 .*ERR-241.*`channel`"):
            laser.get_status()
