import time
from contextlib import closing

import pytest

from drivers.instruments.settings import PowerMeterSettings, open_power_meter
from drivers.types import BenchError
from tests.support.fakes.instruments import FakePM100, needs_pty

pytestmark = needs_pty


def connect(fake, **settings):
    return closing(open_power_meter(PowerMeterSettings(**{**fake.config, "wavelength_nm": 632.8, **settings})))


@pytest.mark.parametrize(
    "model", ["PM100D", "PM100A", "PM100USB", "PM100D2", "PM100D3", "PM101", "PM101A", "PM160", "PM160T-HP", "PM400"]
)
def test_open_sets_unit_wavelength_range_and_averages(model):
    with FakePM100(identity=f"Thorlabs,{model},P1,2.4.0") as fake, connect(fake, averages=7) as meter:
        assert (fake.unit, fake.wavelength_nm, fake.auto_range, fake.averages) == ("W", 633, True, 7)
        assert (meter.identity, meter.sensor, meter.wavelength_nm) == (fake.identity, "S120C", 633)


@pytest.mark.parametrize("power_w", [1.25e-3, -2e-10])
def test_read_power_sends_one_query(power_w):
    with FakePM100(power_w=power_w) as fake, connect(fake) as meter:
        fake.commands.clear()
        assert meter.read_power_w() == power_w
        assert fake.commands == ["MEAS:POW?"]


@pytest.mark.parametrize("value", [9.9e37, -9.9e37, 9.91e37, float("inf"), float("nan")])
def test_read_power_over_range_or_non_finite_raises(value):
    with FakePM100(power_w=value) as fake, connect(fake) as meter:
        with pytest.raises(BenchError, match="over its range"):
            meter.read_power_w()
        fake.power_w = 1e-3
        assert meter.read_power_w() == 1e-3


def test_read_power_in_delta_mode_returns_absolute_power():
    with FakePM100(delta_mode=True, reference_w=1e-3, power_w=1.5e-3) as fake, connect(fake) as meter:
        assert meter.read_power_w() == 1.5e-3


def test_open_with_original_pm100_raises():
    with FakePM100(identity="THORLABS,PM100,M00200000,1.2") as fake:
        with pytest.raises(BenchError, match="is not a Thorlabs PM100A, PM100D, "):
            connect(fake, timeout_s=0.25)
        assert fake.commands == ["*IDN?"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"sensor": "no sensor,,,0,0,0"}, "has no sensor"),
        ({"sensor": "ES111C,1,01-Jan-2024,3,18,34"}, "ES111C, which does not measure power"),
        ({"range_nm": (700, 1800)}, "S120C, which covers 700 to 1800 nm, not 632.8 nm"),
        ({"reply_overrides": {"SENS:CORR:WAV 632.8": None}}, "stayed at 1064 nm"),
        ({"reply_overrides": {"SENS:POW:DC:UNIT W": None}}, "would not measure in watts"),
        ({"delta_mode": True, "reply_overrides": {"SENS:POW:REF:STAT 0": None}}, "stayed in delta mode"),
        ({"reply_overrides": {"SYST:ERR:NEXT?": '-222,"Data out of range"'}}, "refused .*Data out of range"),
    ],
)
def test_open_with_setup_failure_reports_cause_and_releases_port(state, message):
    with FakePM100(**state) as fake:
        for _ in range(2):
            with pytest.raises(BenchError, match=message):
                connect(fake)


def test_read_power_with_long_averaging_extends_timeout():
    with FakePM100() as fake, connect(fake, averages=3000, timeout_s=0.05) as meter:
        fake.hooks["MEAS:POW?"] = lambda: time.sleep(0.15)
        assert meter.read_power_w() == fake.power_w
