"""The GenICam camera setup that a run records, and its validation when the run resumes."""

from pathlib import Path

import pytest

from app.errors import LabError
from app.files.runs.store import Run
from app.lab import Lab
from drivers.bench import devices
from drivers.camera.genicam import driver
from tests.support.device_bench import FakeOptics, create_device_config
from tests.support.fakes.camera import FakeDevice, create_enum, create_node


@pytest.fixture
def connect_device(monkeypatch):
    """The real driver configures the fake device, and the frames come from a simulated fiber."""
    table = FakeOptics()
    monkeypatch.setattr(devices, "open_slm", lambda *_, **__: table)

    def grab_frame(camera):
        table.exposure_s = camera.exposure_s
        return table.grab_frame()

    def connect_device(**nodes):
        device = FakeDevice(**nodes)
        device.open(monkeypatch).close()  # routes later connections to this device
        return device

    monkeypatch.setattr(driver.GenICamCamera, "grab_frame", grab_frame)
    return connect_device


def calibrate_run(frame_count, **camera):
    with Lab(create_device_config(camera={"producer": "a.cti", **camera})) as lab:
        lab.calibrate("run", frame_count)
    return Run(Path("run"))


def test_run_records_actual_camera_setup_and_rejects_changes(connect_device):
    nodes = {"Gain": None, "GainRaw": create_node("Integer", 480, Min=136, Max=542)}
    connect_device(**nodes, BlackLevel=create_node("Float", 4.0))
    assert calibrate_run(60).manifest.bench.camera_setup["actual_gain_raw"] == 136
    with pytest.raises(LabError, match=r"recorded with actual_gain_raw 136.*has 300"):
        calibrate_run(80, gain_raw=300)
    connect_device(**nodes, BlackLevel=create_node("Float", 8.0))
    with pytest.raises(LabError, match=r"recorded with BlackLevel 4.*has 8"):
        calibrate_run(80)


def test_run_with_only_configured_values_resumes_in_legacy_mode(connect_device, monkeypatch):
    nodes = {
        "Gain": None,
        "GainRaw": create_node("Integer", 480, Min=136, Max=542),
        "ReverseX": create_node("Boolean", 1),
    }
    device = connect_device(**nodes, PixelFormat=create_enum("Mono12"), AdcBitDepth=create_enum("Bit10", "Bit12"))
    with monkeypatch.context() as patch:
        patch.setattr(driver, "reset_features", lambda _: None)
        patch.setattr(driver.GenICamCamera, "get_setup", lambda _: {})
        assert calibrate_run(60).manifest.bench.camera_setup == {"gain_db": 0, "roi": None}
    with Lab(create_device_config()) as lab:
        lab.calibrate("run", 80)
        assert (device["GainRaw"], device["ReverseX"]) == (480, 1)
        lab.calibrate("new", 60)
        assert (device["GainRaw"], device["ReverseX"]) == (136, 0)
    assert Run(Path("new")).manifest.bench.camera_setup["actual_gain_raw"] == 136
    connect_device(AdcBitDepth=create_enum("Bit10", "Bit12"))
    with pytest.raises(LabError, match="recorded with gain_db"):
        calibrate_run(100, gain_db=6)
