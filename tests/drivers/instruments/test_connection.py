"""Behaviour common to all instruments: settings, connection, and reply synchronisation."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import pyvisa
from pydantic import ValidationError
from pyvisa.constants import StatusCode

from drivers.instruments.settings import (
    LaserSettings,
    PowerMeterSettings,
    ShutterSettings,
    list_resources,
    open_laser,
    open_power_meter,
    open_shutter,
)
from drivers.instruments.visa.resources import describe_open_error
from drivers.types import BenchError
from tests.support.fakes.instruments import FakeObis, FakePM100, FakeSC10, needs_pty
from tests.support.paths import REPOSITORY_ROOT

SHORT_TIMEOUT_S = 0.25
USB_METER = "USB0::0x1313::0x8078::P0012345::0::INSTR"
SIMULATED_METER = r"""
spec: "1.1"
devices:
  meter:
    eom:
      USB INSTR: {q: "\n", r: "\n"}
    dialogues:
      - {q: "*IDN?", r: "Thorlabs,PM100D,P0012345,2.8.0"}
      - {q: "SYST:SENSOR:IDN?", r: "S120C,1234567,01-Jan-2024,1,18,289"}
      - {q: "SENS:CORR:WAV? MIN", r: "4.0E+02"}
      - {q: "SENS:CORR:WAV? MAX", r: "1.1E+03"}
      - {q: "SENS:CORR:WAV?", r: "5.32E+02"}
      - {q: "SYST:ERR:NEXT?", r: '+0,"No error"'}
      - {q: "SENS:POW:DC:UNIT?", r: "W"}
      - {q: "SENS:POW:REF:STAT?", r: "0"}
      - {q: "MEAS:POW?", r: "2.5E-04"}
resources:
  USB0::0x1313::0x8078::P0012345::INSTR: {device: meter}
"""


def connect_meter(**settings):
    return open_power_meter(PowerMeterSettings(wavelength_nm=532, **settings))


def connect_shutter(**settings):
    return open_shutter(ShutterSettings(**settings))


def connect_laser(**settings):
    return open_laser(LaserSettings(max_power_mw=20, **settings))


each_instrument = pytest.mark.parametrize(
    ("role", "fake_class", "connect", "operation"),
    [
        ("power meter", FakePM100, connect_meter, lambda device: device.read_power_w()),
        ("shutter", FakeSC10, connect_shutter, lambda device: device.set_open(False)),
        ("laser", FakeObis, connect_laser, lambda device: device.get_status()),
    ],
    ids=["meter", "shutter", "laser"],
)


@pytest.fixture
def simulator(tmp_path):
    (tmp_path / "meter.yaml").write_text(SIMULATED_METER)
    return f"{tmp_path / 'meter.yaml'}@sim"


@pytest.mark.parametrize(
    ("resource_name", "expected_name"),
    [
        ("COM3", "ASRL3::INSTR"),
        (" com12 ", "ASRL12::INSTR"),
        ("ASRLCOM3::INSTR", "ASRL3::INSTR"),
        ("/dev/ttyUSB0", "ASRL/dev/ttyUSB0::INSTR"),
        (USB_METER, USB_METER),
    ],
)
def test_visa_name_normalises_plain_port_names(resource_name, expected_name):
    assert ShutterSettings(resource=resource_name).visa_name == expected_name


@pytest.mark.parametrize(
    ("settings_class", "settings", "invalid_key"),
    [
        (LaserSettings, {}, "max_power_mw"),
        (LaserSettings, {"max_power_mw": float("nan")}, "max_power_mw"),
        (LaserSettings, {"max_power_mw": 5, "channel": "1:AM:STAT ON"}, "channel"),
        (PowerMeterSettings, {}, "wavelength_nm"),
        (PowerMeterSettings, {"wavelength_nm": 532e-9}, "wavelength_nm"),
        (ShutterSettings, {"baud": 19200}, "baud"),
        (ShutterSettings, {"timeout_s": 0}, "timeout_s"),
        (ShutterSettings, {"resource": " "}, "resource"),
    ],
)
def test_invalid_settings_are_rejected(settings_class, settings, invalid_key):
    with pytest.raises(ValidationError, match=invalid_key):
        settings_class(**{"resource": "COM3", **settings})


def test_open_without_libraries_raises_with_install_advice():
    script = """
import sys
sys.modules.update(pyvisa=None, serial=None, usb=None)
from drivers.instruments.settings import ShutterSettings, open_shutter
from drivers.types import BenchError
for resource in ("COM3", "COM3", "USB0::0x1313::0x8078::P0::INSTR"):
    try:
        open_shutter(ShutterSettings(resource=resource, backend="@py"))
    except BenchError as error:
        print(error)
    if sys.modules.get("pyvisa", True) is None:
        del sys.modules["pyvisa"]
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=60
    )
    assert re.findall(r"pip install (\w+)", result.stdout) == ["pyvisa", "pyserial", "pyusb"], result.stderr


def test_open_without_backend_raises_with_install_advice():
    with pytest.raises(BenchError, match=r"backend @absent cannot be loaded.*pip install pyvisa-py"):
        connect_shutter(resource="COM3", backend="@absent")


def test_list_resources_returns_resource_names(simulator):
    assert list_resources(simulator) == [USB_METER]


def test_list_resources_without_devices_returns_empty_list(tmp_path):
    (tmp_path / "none.yaml").write_text('{spec: "1.1", devices: {}, resources: {}}')
    assert list_resources(f"{tmp_path / 'none.yaml'}@sim") == []


def test_usb_meter_on_backend_without_clear_reads_power(simulator):
    with closing(connect_meter(resource=USB_METER, backend=simulator)) as device:
        assert device.read_power_w() == 2.5e-4


def test_open_with_unknown_resource_reports_not_found(simulator):
    with pytest.raises(BenchError, match="shutter at COM7: it was not found"):
        connect_shutter(resource="COM7", backend=simulator)


def test_open_with_malformed_resource_name_raises():
    with pytest.raises(BenchError, match="shutter at my shutter: that names no instrument"):
        connect_shutter(resource="my shutter", backend="@py")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (OSError("could not open port 'COM3': PermissionError(13, 'Zugriff verweigert', None, 5)"), "another program"),
        (OSError("could not open port 'COM3': FileNotFoundError(2, 'Nicht gefunden', None, 2)"), "not found"),
        (pyvisa.VisaIOError(StatusCode.error_resource_busy), "another program"),
        (pyvisa.VisaIOError(StatusCode.error_resource_locked), "another program"),
        (pyvisa.VisaIOError(StatusCode.error_resource_not_found), "not found"),
        (PermissionError(13, "Permission denied"), "dialout"),
        (ValueError("No device found."), "not found"),
    ],
)
def test_describe_open_error_explains_errors_of_all_platforms(error, advice):
    assert advice in describe_open_error(error)


@needs_pty
@each_instrument
def test_open_with_missing_port_raises_error_naming_it(role, fake_class, connect, operation, tmp_path):
    with pytest.raises(BenchError, match=re.escape(f"{role} at {tmp_path}/ttyUSB0: it was not found")):
        connect(resource=f"{tmp_path}/ttyUSB0", backend="@py")


@needs_pty
@each_instrument
def test_open_with_busy_port_raises_and_preserves_first_connection(role, fake_class, connect, operation):
    with fake_class() as fake:
        with closing(connect(**fake.config)) as first:
            with pytest.raises(BenchError, match=f"{role} at {fake.port}: another program"):
                connect(resource=fake.port, backend="@py")
            operation(first)
        connect(resource=fake.port, backend="@py").close()


@needs_pty
@each_instrument
def test_operation_after_disconnection_raises_error_naming_port(role, fake_class, connect, operation):
    with fake_class() as fake:
        device = connect(**fake.config)
    with pytest.raises(BenchError, match=f"Lost the connection to the {role} at {fake.resource}"):
        operation(device)
    if fake_class is FakeSC10:
        with pytest.raises(BenchError, match="may be open"):
            device.close()
    device.close()


@needs_pty
@each_instrument
def test_open_with_wrong_instrument_raises_after_only_identity_query(role, fake_class, connect, operation):
    with fake_class(identity="ACME,Kettle,1,2") as fake:
        with pytest.raises(BenchError, match=f"{role} at {fake.resource} is not a .*ACME,Kettle"):
            connect(**fake.config, timeout_s=SHORT_TIMEOUT_S)
        assert fake.commands in (["*IDN?"], ["id?"])


@needs_pty
def test_open_failure_releases_port():
    with FakePM100(is_unresponsive=True) as fake:
        with pytest.raises(BenchError, match=f"power meter at {fake.resource} did not answer") as error_info:
            connect_meter(**fake.config, timeout_s=SHORT_TIMEOUT_S)
        fake.is_unresponsive = False
        connect_meter(**fake.config).close()
        assert "switched on" in str(error_info.value)


@needs_pty
def test_read_after_close_raises():
    with FakePM100() as fake:
        device = connect_meter(**fake.config)
        device.close()
        with pytest.raises(BenchError, match="has been released"):
            device.read_power_w()


@needs_pty
def test_close_leaves_other_instruments_open():
    with FakePM100() as first, FakeSC10() as second, closing(connect_meter(**first.config)) as device:
        connect_shutter(**second.config).close()
        assert device.read_power_w() == first.power_w


@needs_pty
@pytest.mark.parametrize(
    ("reply_schedule", "failure_count"),
    [([0], 1), ([0.5], 1), ([0, 0, 2, 0, 1], 3)],
    ids=["late", "partial", "late-after-late-identity"],
)
def test_query_after_timeout_discards_late_reply(reply_schedule, failure_count):
    with FakePM100() as fake, closing(connect_meter(**fake.config, timeout_s=SHORT_TIMEOUT_S)) as device:
        fake.reply_schedule.extend(reply_schedule)
        fake.power_w = 1.0
        for _ in range(failure_count):
            with pytest.raises(BenchError, match="did not answer"):
                device.read_power_w()
        for power_w in (2.0, 3.0):
            fake.power_w = power_w
            assert device.read_power_w() == power_w


@needs_pty
def test_concurrent_queries_do_not_interleave():
    with FakeObis() as fake, closing(connect_laser(**fake.config)) as device, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: device.get_status(), range(12))) == {device.get_status()}


@needs_pty
def test_query_after_lost_replies_recovers():
    with FakePM100() as fake, closing(connect_meter(**fake.config, timeout_s=SHORT_TIMEOUT_S)) as device:
        fake.is_unresponsive = True
        for _ in range(2):
            with pytest.raises(BenchError, match="did not answer"):
                device.read_power_w()
        fake.is_unresponsive = False
        assert device.read_power_w() == fake.power_w


@needs_pty
def test_line_noise_fails_only_one_reading():
    with FakePM100() as fake, closing(connect_meter(**fake.config)) as device:
        fake.send_text("\xff\xfe\n")
        with pytest.raises(BenchError, match="answered `MEAS:POW"):
            device.read_power_w()
        assert device.read_power_w() == fake.power_w
        fake.power_w = 2.0
        assert device.read_power_w() == 2.0


@needs_pty
def test_query_with_unterminated_reply_times_out():
    with FakePM100() as fake, closing(connect_meter(**fake.config, timeout_s=SHORT_TIMEOUT_S)) as device:
        stop_event = threading.Event()

        def send_unterminated_reply():
            for _ in range(4000):
                if stop_event.wait(0.005):
                    return
                fake.send_text("1" * 20)

        fake.hooks["MEAS:POW?"] = send_unterminated_reply
        try:
            with pytest.raises(BenchError, match="did not answer"):
                device.read_power_w()
        finally:
            stop_event.set()
