"""Stateful instruments on pseudo-terminals, which the real pyvisa-py and pyserial can open. Not for Windows.

with FakeSC10() as fake:
    shutter = open_shutter(ShutterSettings(**fake.config))
"""

import os
import re
import select
import sys
import threading
from collections import deque

import pytest

needs_pty = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")


class FakeInstrument:
    """A fake serial instrument. `state` sets initial attributes, which may also be read or changed while it runs."""

    terminator = b"\n"
    is_unresponsive = False  # ignores all input, as if powered off
    drops_replies = False  # executes commands, but sends no replies
    input_buffer = b""  # bytes received since the last terminator

    def __init__(self, **state):
        import tty

        self.commands = []
        self.reply_overrides = {}  # command -> the reply to send instead of executing it
        self.hooks = {}  # command -> a callback, called once between execution and reply
        self.reply_schedule = deque()  # pending replies to send after each command; 0.5 sends half a reply
        for name, value in state.items():
            getattr(self, name)
            setattr(self, name, value)
        self._pending_replies = deque()
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.port = os.ttyname(self._slave)
        self.resource = f"ASRL{self.port}::INSTR"
        self._stop_read, self._stop_write = os.pipe()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._is_connected = True
        self._thread.start()

    @property
    def config(self):
        """The config keys that connect a driver to this instrument."""
        return {"resource": self.resource, "backend": "@py"}

    @property
    def baud(self):
        import termios

        return {termios.B9600: 9600, termios.B115200: 115200}.get(termios.tcgetattr(self._slave)[5])

    def send_text(self, text):
        os.write(self._master, text.encode("latin-1"))

    def unplug(self):
        if self._is_connected:
            self._is_connected = False
            os.write(self._stop_write, b".")
            self._thread.join()
            for descriptor in (self._master, self._slave, self._stop_read, self._stop_write):
                os.close(descriptor)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unplug()

    def _serve(self):
        while self._stop_read not in select.select([self._master, self._stop_read], [], [])[0]:
            received = os.read(self._master, 1024)
            if not self.is_unresponsive:
                *lines, self.input_buffer = (self.input_buffer + received).split(self.terminator)
                for line in lines:
                    self._handle_command(line.decode("latin-1").strip())

    def _handle_command(self, command):
        self.commands.append(command)
        reply = self.format_reply(
            command, self.reply_overrides[command] if command in self.reply_overrides else self.execute_command(command)
        )
        if reply and not self.drops_replies:
            self._pending_replies.append(reply)
        count = self.reply_schedule.popleft() if self.reply_schedule else len(self._pending_replies)
        hook = self.hooks.pop(command, None)
        if count == 0.5:
            reply = self._pending_replies.popleft()
            self.send_text(reply[: len(reply) // 2])
            self._pending_replies.appendleft(reply[len(reply) // 2 :])
        if hook:
            hook()
        for _ in range(min(int(count), len(self._pending_replies))):
            self.send_text(self._pending_replies.popleft())


class FakePM100(FakeInstrument):
    identity = "Thorlabs,PM100D,P0012345,2.8.0"
    sensor = "S120C,1234567,01-Jan-2024,1,18,289"
    range_nm = (400, 1100)
    wavelength_nm = 1064
    unit = "DBM"
    auto_range = False
    averages = 100
    delta_mode = False
    reference_w = 1e-3  # subtracted in delta mode
    power_w = 1.5e-3  # a float, or a callable that returns one
    error = '-113,"Undefined header"'

    def format_reply(self, command, value):
        return "" if value is None else f"{value}\n"

    def execute_command(self, command):
        match command.split():
            case ["*IDN?"]:
                return self.identity
            case ["*CLS"]:
                self.error = None
            case ["SYST:ERR:NEXT?"]:
                error, self.error = self.error, None
                return error or '+0,"No error"'
            case ["SYST:SENSOR:IDN?"]:
                return self.sensor
            case ["SENS:CORR:WAV?", "MIN" | "MAX" as end]:
                return f"{self.range_nm[end == 'MAX']:E}"
            case ["SENS:CORR:WAV?"]:
                return f"{self.wavelength_nm:E}"
            case ["SENS:CORR:WAV", value] if self.range_nm[0] <= float(value) <= self.range_nm[1]:
                self.wavelength_nm = round(float(value))
            case ["SENS:POW:DC:UNIT", "W" | "DBM" as unit]:
                self.unit = unit
            case ["SENS:POW:DC:UNIT?"]:
                return self.unit
            case ["SENS:POW:DC:RANG:AUTO", "ON" | "OFF" as switch]:
                self.auto_range = switch == "ON"
            case ["SENS:AVER:COUN", count]:
                self.averages = int(count)
            case ["SENS:POW:REF:STAT", "0" | "1" as switch]:
                self.delta_mode = switch == "1"
            case ["SENS:POW:REF:STAT?"]:
                return int(self.delta_mode)
            case ["MEAS:POW?"]:
                power_w = self.power_w() if callable(self.power_w) else self.power_w
                return f"{power_w - self.delta_mode * self.reference_w:.8E}"
            case _:
                self.error = '-113,"Undefined header"'
        return None


class FakeSC10(FakeInstrument):
    terminator = b"\r"
    identity = "THORLABS SC10 VERSION 1.07"
    mode = 1
    enabled = False
    interlock_tripped = False
    stuck_open = None  # True or False holds the blade open or closed
    travel_poll_count = 0  # the number of `closed?` queries after a toggle that return the old position
    open_count = 0
    _remaining_travel_polls = 0

    @property
    def is_open(self):
        if self.stuck_open is not None:
            return self.stuck_open
        return self.enabled and self.mode == 1 and not self.interlock_tripped

    def format_reply(self, command, value):
        return f"{command}\r> " if value is None else f"{command}\r{value}\r> "

    def execute_command(self, command):
        was_open = self.is_open
        match command.split("="):
            case ["id?"]:
                return self.identity
            case ["ens?"]:
                return int(self.enabled)
            case ["mode?"]:
                return self.mode
            case ["interlock?"]:
                return int(self.interlock_tripped)
            case ["closed?"]:
                self._remaining_travel_polls -= 1
                return int(self.is_open if self._remaining_travel_polls >= 0 else not self.is_open)
            case ["ens"]:
                self.enabled, self._remaining_travel_polls = not self.enabled, self.travel_poll_count
            case ["mode", "1" | "2" | "3" | "4" | "5" as mode]:
                self.mode = int(mode)
            case _:
                return "Command error CMD_NOT_DEFINED"
        self.open_count += self.is_open and not was_open
        return None


class FakeObis(FakeInstrument):
    identity = "Coherent, Inc - OBIS 532nm LS 100mW - V1.0.1 - Dec 14 2010"
    channel = None  # the channel number, if connected through a controller
    handshake = True
    prompt = False
    on = False
    mode = "CWP"
    setpoint_mw = 10.0
    limits_mw = (1.0, 110.0)
    wavelength_nm = 532
    asleep = False
    warming_up = False
    has_safety_delay = False
    in_safety_delay = False  # set at turn-on if `has_safety_delay`, until the test clears it
    interlock_open = False
    key_at_standby = False
    autostart = False
    fault_word = 0
    peak_mw = 0.0  # the maximum of `output_mw` after any command

    @property
    def emitting(self):
        is_inhibited = self.warming_up or self.in_safety_delay or self.interlock_open or self.key_at_standby
        return self.on and not is_inhibited and not self.asleep and not self.fault_word

    @property
    def output_mw(self):
        return self.setpoint_mw if self.emitting and self.mode != "DIGITAL" else 0.0

    def format_reply(self, command, value):
        if str(value).startswith("ERR"):
            lines = [value] if self.handshake else []
        else:
            lines = ([] if value is None else [value]) + ["OK"] * self.handshake
        return "".join(f"{line}\r\n" for line in lines) + "\r\n> " * self.prompt

    def execute_command(self, command):
        subsystem, channel, suffix = re.fullmatch(r"([^\d:]*)(\d?)(.*)", command, re.DOTALL).groups()
        is_laser_command = subsystem in ("SOUR", "SYST") and not suffix.startswith(":COMM")
        if is_laser_command and channel != str(self.channel or ""):
            return "ERR-241" if self.channel else "ERR-100"
        reply = (
            self._get_query_replies().get(subsystem + suffix)
            if suffix.endswith("?") or subsystem == "*IDN?"
            else self._execute_set_command(subsystem + suffix)
        )
        self.peak_mw = max(self.peak_mw, self.output_mw)
        return "ERR-100" if reply is None and command.endswith("?") else reply

    def _get_query_replies(self):
        switch = ("OFF", "ON")
        controller = 1 << 31 if self.channel else 0
        flags = {
            0x1: self.fault_word,
            0x2: self.on and not self.fault_word,
            0x4: self.emitting,
            0x8: not self.on,
            0x10: self.in_safety_delay,
            0x100: self.warming_up,
            0x2000000: self.key_at_standby,
            0x4000000: self.interlock_open and self.channel,
        }
        return {
            "*IDN?": self.identity,
            "SOUR:AM:STAT?": switch[self.on],
            "SOUR:AM:SOUR?": self.mode,
            "SOUR:TEMP:APR?": switch[not self.asleep],
            "SOUR:POW:LEV:IMM:AMPL?": f"{self.setpoint_mw / 1000:.5f}",
            "SOUR:POW:LEV?": f"{self.output_mw / 1000:.5f}",
            "SOUR:POW:LIM:LOW?": f"{self.limits_mw[0] / 1000:.5f}",
            "SOUR:POW:LIM:HIGH?": f"{self.limits_mw[1] / 1000:.5f}",
            "SYST:STAT?": f"{sum(bit for bit, is_set in flags.items() if is_set) | controller:08X}",
            "SYST:FAUL?": f"{self.fault_word | controller:08X}",
            "SYST:LOCK?": switch[not self.interlock_open],
            "SYST:CDRH?": switch[self.has_safety_delay],
            "SYST:AUT?": switch[self.autostart],
            "SYST:INF:WAV?": self.wavelength_nm,
        }

    def _execute_set_command(self, command):
        match command.split():
            case ["SYST:COMM:HAND", "ON" | "OFF" as switch]:
                self.handshake = switch == "ON"
            case ["SYST:COMM:PROM", "ON" | "OFF" as switch]:
                self.prompt = switch == "ON"
            case ["SOUR:TEMP:APR", "ON" | "OFF" as switch]:
                self.asleep = switch == "OFF"
            case ["SOUR:AM:STAT", "ON"]:
                self.in_safety_delay |= self.has_safety_delay and not self.on
                self.on = True
            case ["SOUR:AM:STAT", "OFF"]:
                self.on = self.in_safety_delay = False
            case ["SOUR:AM:INT", "CWP" | "CWC" as mode]:
                self.mode = mode
            case ["SOUR:POW:LEV:IMM:AMPL", watts]:
                power_mw = round(1000 * float(watts), 2)
                if not self.limits_mw[0] <= power_mw <= self.limits_mw[1]:
                    return "ERR-220"
                self.setpoint_mw = power_mw
            case _:
                return "ERR-100"
        return None
