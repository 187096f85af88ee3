"""The driver of the Coherent OBIS laser, connected directly or through a multi-laser controller."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from drivers.instruments.base import LaserStatus
from drivers.instruments.coherent.obis_status import CONSTANT_POWER_MODE, StatusBit, decode_faults
from drivers.instruments.settings import LaserSettings
from drivers.instruments.visa.connection import CommandRejectedError, ProtocolSpec, VisaConnection, parse_finite_float
from drivers.types import BenchError

T = TypeVar("T")
PROTOCOL = ProtocolSpec(
    role="laser",
    model="Coherent OBIS",
    write_termination="\r\n",
    read_termination="\n",
    identity_query="*IDN?",
    identity_pattern=r"Coherent[^\r]*OBIS[^\r]*",
    error_pattern=r"ERR-?\d+",
    last_line_pattern=r"\b(OK|ERR-?\d+)$",
    framing_commands=("SYST:COMM:PROM OFF", "SYST:COMM:HAND ON"),
)
SETPOINT_STEP_MW = 0.01  # setpoints are written in watts, to five decimals
SETPOINT_TOLERANCE = 0.01  # relative; the laser rounds setpoints to its own step size
MONITOR_TOLERANCE = 0.1  # relative error allowed for the laser's internal photodiode
TOLERANCE_FLOOR_MW = 0.05  # absolute tolerance at low power


class Obis:
    """Implements Laser. Only `turn_on` starts emission. Connecting and closing leave it unchanged, on or off."""

    def __init__(self, settings: LaserSettings) -> None:
        self._max_mw, self._channel = settings.max_power_mw, settings.channel
        protocol = PROTOCOL
        if settings.channel:
            framing = (*PROTOCOL.framing_commands, *map(self._add_channel, PROTOCOL.framing_commands))
            protocol = replace(PROTOCOL, role=f"laser on channel {settings.channel}", framing_commands=framing)
        # No other query is sent here, so that an unrelated failure cannot prevent `turn_off`.
        self._connection = VisaConnection(protocol, settings)
        self.identity, self._create_error = self._connection.identity, self._connection.create_error

    def get_status(self) -> LaserStatus:
        """Query the laser's current state."""
        with self._connection.lock:
            on = self._query("SOUR:AM:STAT?", _parse_switch)
            status_word = self._query("SYST:STAT?", _parse_hexadecimal)
            # Sources differ on whether WARM_UP stays set once warm, so READY takes precedence.
            warming_up = bool(status_word & StatusBit.WARM_UP) and not status_word & StatusBit.READY
            in_safety_delay = bool(status_word & StatusBit.SAFETY_DELAY)
            asleep, has_interlock_bit = self._is_asleep(), bool(status_word & StatusBit.INTERLOCK_OPEN)
            return LaserStatus(
                on=on,
                emitting=bool(status_word & StatusBit.EMISSION) and not (asleep or warming_up or in_safety_delay),
                setpoint_mw=self._query("SOUR:POW:LEV:IMM:AMPL?", _parse_power_mw),
                measured_mw=self._query("SOUR:POW:LEV?", _parse_power_mw),
                wavelength_nm=self._query("SYST:INF:WAV?", parse_finite_float),
                mode=self._query("SOUR:AM:SOUR?", str),
                asleep=asleep,
                warming_up=warming_up,
                in_safety_delay=in_safety_delay,
                interlock_open=self._query_optional_switch("SYST:LOCK?") is False or has_interlock_bit,
                key_at_standby=bool(status_word & StatusBit.KEY_AT_STANDBY),
                autostart=self._query_optional_switch("SYST:AUT?"),
                faults=decode_faults(self._query("SYST:FAUL?", _parse_hexadecimal), status_word),
            )

    def turn_on(self, power_mw: float | None = None) -> LaserStatus:
        """Start emission at `power_mw`, or at the current setpoint. Light may appear only after a delay.

        Raises BenchError. A rejected request changes nothing, and any later failure turns the laser off.
        """
        with self._connection.lock:
            initial_status = self.get_status()
            setpoint_mw = self._validate_setpoint(power_mw, initial_status.setpoint_mw)
            self._check_no_faults(initial_status)
            try:
                if initial_status.mode != CONSTANT_POWER_MODE:
                    self._select_constant_power()
                self._set_power(setpoint_mw)
                if initial_status.asleep:  # after the setpoint, because a laser that is on emits as soon as it is warm
                    self._exit_sleep_mode()
                self._send_command("SOUR:AM:STAT ON")
                final_status = self.get_status()
                self._check_no_faults(final_status)
                if not final_status.on:
                    raise self._create_error("stayed off. Check its key switch and interlock.")
            except BaseException:
                self.turn_off()
                raise
            return final_status

    def turn_off(self) -> None:
        """Stop emission and verify it. The command is sent even if the laser has stopped responding."""
        with self._connection.lock:
            try:
                self._connection.write_without_reply(self._add_channel("SOUR:AM:STAT OFF"))
                if self._query("SOUR:AM:STAT?", _parse_switch):
                    self._send_command("SOUR:AM:STAT OFF")
                    if self._query("SOUR:AM:STAT?", _parse_switch):
                        raise self._create_error("stayed on after `SOUR:AM:STAT OFF`.")
            except BenchError as error:
                raise BenchError(f"The laser may still be on: turn its key, or cut its power. {error}") from error

    def check_ready(self) -> None:
        """Raise BenchError with a remedy unless the laser is emitting constant power of at most `max_power_mw`."""
        status, error = self.get_status(), self._create_error
        self._check_no_faults(status)
        if status.asleep:
            raise error("is in sleep mode, with its temperature control off. Start it with `fiberpilot laser on`.")
        if not status.on:
            raise error("is off. Start it with `fiberpilot laser on`.")
        if status.mode != CONSTANT_POWER_MODE:
            advice = "`fiberpilot laser on` selects constant power."
            raise error(f"is in {status.mode} mode, where its power is not held at the setpoint. {advice}")
        self._check_within_maximum(status.setpoint_mw)
        if status.warming_up:
            raise error("is warming up. Wait until `fiberpilot laser status` shows that it emits.")
        if status.in_safety_delay:
            raise error("is in its safety delay. Try again in 5 s.")
        if not status.emitting or status.measured_mw <= 0:
            raise error(f"is on at {status.setpoint_mw:g} mW, but gives no light. See `fiberpilot laser status`.")
        if status.measured_mw > self._max_mw * (1 + MONITOR_TOLERANCE) + TOLERANCE_FLOOR_MW:
            advice = "Stop it with `fiberpilot laser off`."
            raise error(f"measures {status.measured_mw:g} mW, above `max_power_mw` ({self._max_mw:g}). {advice}")

    def close(self) -> None:
        """Release the port, without changing emission."""
        self._connection.close()

    def _check_no_faults(self, status: LaserStatus) -> None:
        if status.faults:
            advice = "Remove the cause, then switch its power off and on."
            raise self._create_error(f"reports a fault: {', '.join(status.faults)}. {advice}")
        if status.key_at_standby:
            raise self._create_error("has its key switch at standby. Turn the key.")
        if status.interlock_open:
            raise self._create_error("has an open interlock. Close the interlock circuit.")

    def _check_within_maximum(self, setpoint_mw: float) -> None:
        if setpoint_mw > self._max_mw:
            advice = "Choose less with `fiberpilot laser on --power-mw P`."
            raise self._create_error(f"is set to {setpoint_mw:g} mW, above `max_power_mw` ({self._max_mw:g}). {advice}")

    def _validate_setpoint(self, power_mw: float | None, current_mw: float) -> float:
        """Return `power_mw`, or else `current_mw`, rounded to a setpoint. Raise if it is outside any limit."""
        if power_mw is None:
            self._check_within_maximum(current_mw)
        requested_mw = current_mw if power_mw is None else float(power_mw)
        if requested_mw > self._max_mw:
            raise self._create_error(f"may not give {requested_mw:.10g} mW: `max_power_mw` is {self._max_mw:g}.")
        setpoint_mw = round(requested_mw, 2)
        if setpoint_mw > self._max_mw:
            setpoint_mw = round(setpoint_mw - SETPOINT_STEP_MW, 2)
        low_mw = max(self._query("SOUR:POW:LIM:LOW?", _parse_power_mw), SETPOINT_STEP_MW)
        high_mw = self._query("SOUR:POW:LIM:HIGH?", _parse_power_mw)
        if not low_mw <= setpoint_mw <= high_mw:  # also rejects NaN
            advice = "Choose a power with `fiberpilot laser on --power-mw P`."
            raise self._create_error(f"gives {low_mw:g} to {high_mw:g} mW, not {requested_mw:g} mW. {advice}")
        return setpoint_mw

    def _select_constant_power(self) -> None:
        self._send_command("SOUR:AM:STAT OFF")  # changing the mode while on would emit at the old setpoint
        self._send_command(f"SOUR:AM:INT {CONSTANT_POWER_MODE}")
        if (mode := self._query("SOUR:AM:SOUR?", str)) != CONSTANT_POWER_MODE:
            raise self._create_error(f"stayed in {mode} mode. Select constant power in Coherent Connection.")

    def _is_asleep(self) -> bool:
        return self._query_optional_switch("SOUR:TEMP:APR?") is False

    def _exit_sleep_mode(self) -> None:
        self._send_command("SOUR:TEMP:APR ON")
        if self._is_asleep():
            raise self._create_error("stayed in sleep mode after `SOUR:TEMP:APR ON`. Switch its power off and on.")

    def _set_power(self, setpoint_mw: float) -> None:
        self._send_command(f"SOUR:POW:LEV:IMM:AMPL {setpoint_mw / 1000:.5f}")
        actual_mw = self._query("SOUR:POW:LEV:IMM:AMPL?", _parse_power_mw)
        if abs(actual_mw - setpoint_mw) > max(SETPOINT_TOLERANCE * setpoint_mw, TOLERANCE_FLOOR_MW):
            raise self._create_error(f"took {actual_mw:g} mW when set to {setpoint_mw:g} mW, so it was turned off.")
        self._check_within_maximum(actual_mw)

    def _query_optional_switch(self, query: str) -> bool | None:
        """Return an ON/OFF reply, or None if rejected: some queries exist only with a controller, or only without."""
        try:
            return self._query(query, _parse_switch)
        except CommandRejectedError:
            return None

    def _send_command(self, command: str) -> None:
        self._query(command, _check_empty_reply)

    def _query(self, command: str, parse: Callable[[str], T]) -> T:
        command = self._add_channel(command)
        try:
            return self._connection.query(command, lambda reply: parse(reply.removesuffix("OK").strip()))
        except CommandRejectedError as error:
            raise CommandRejectedError(f"{error} Behind a controller, `channel` must be the laser's bay.") from None

    def _add_channel(self, command: str) -> str:
        """Insert the controller channel, if any, after the first keyword of `command`."""
        return command.replace(":", f"{self._channel:d}:", 1) if self._channel else command


def _parse_switch(reply: str) -> bool:
    return bool(("OFF", "ON").index(reply.upper()))


def _parse_hexadecimal(reply: str) -> int:
    return int(reply, 16)


def _parse_power_mw(reply_w: str) -> float:
    return round(1000 * parse_finite_float(reply_w), 6)  # unrounded, 0.00490 W would exceed 4.9 mW


def _check_empty_reply(reply: str) -> None:
    if reply:
        raise ValueError(reply)
