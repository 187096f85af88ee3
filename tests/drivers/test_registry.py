"""Devices with `driver: module:Class`, and lab code whose packages have the same names as FiberPilot's."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from app.config.schema import Config
from app.errors import LabError
from app.lab import Lab
from drivers.instruments.open_shutters import close_open_shutters
from drivers.machine_state import get_state_directory
from drivers.types import BenchError
from tests.support.cli_runner import run_cli
from tests.support.paths import REPOSITORY_ROOT

DRIVER_SOURCE = """
import numpy as np
from drivers.camera.settings import CameraSettings
from drivers.types import Settings

class Device:
    full_scale, exposure_s, shape = 4095, None, (20, 20)
    def __init__(self, level=0): self.level, self.states = level, []
    def grab_frame(self): return np.full((8, 9), self.level, np.uint16)
    def set_open(self, is_open): self.states.append(is_open)
    def set_exposure(self, exposure_s): raise NotImplementedError
    def read_power_w(self): return 0.002
    def show_image(self, image): pass
    def close(self): pass

class AcmeCamera(CameraSettings):
    level: int = 1
    def open(self, config_directory): return Device(self.level)

class AcmeDevice(Settings):
    def open(self, config_directory, *arguments):
        return Device()

class AcmeLaser(AcmeDevice):
    max_power_mw: float

class BrokenShutter(Settings):
    def open(self, config_directory): raise OSError("no port")
"""
BENCH = {
    "driver": "devices",
    "input_shape": [4, 4],
    "settle_s": 0,
    "panel": {"shape": [20, 20]},
    "slm": {"driver": "acme:AcmeDevice"},
    "camera": {"driver": "acme:AcmeCamera", "level": 7},
}


@pytest.fixture(autouse=True)
def _write_driver_module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("acme.py").write_text(DRIVER_SOURCE)
    yield
    sys.modules.pop("acme", None)


def test_external_camera_and_meter_snapshot_returns_their_values():
    with Lab(Config(bench=BENCH | {"power_meter": {"driver": "acme:AcmeDevice"}})) as lab:
        snapshot = lab.snap("flat")
    assert np.array_equal(snapshot.frame, np.full((8, 9), 7))
    assert snapshot.power_w == 0.002


def test_external_shutter_while_open_is_recorded_and_closed_on_termination():
    with Lab(Config(bench=BENCH | {"shutter": {"driver": "acme:AcmeDevice"}})) as lab:
        lab.set_shutter(True)
        states = lab.bench.shutter._shutter.states
        assert len(list(get_state_directory().glob("*.shutter"))) == 1
        close_open_shutters()
        assert states == [False, True, False]
        assert not list(get_state_directory().glob("*.shutter"))
        lab.set_shutter(True)
    assert states[-2:] == [True, False]


LASER_SOURCE = """
from drivers.instruments.base import LaserStatus
from drivers.types import Settings

powers_mw = [0.0]

class Laser(Settings):
    max_power_mw: float
    def open(self, config_directory): return self
    def get_status(self): return LaserStatus(*[powers_mw[-1] > 0] * 2, *[powers_mw[-1]] * 2, 532, "", *[False] * 6, ())
    def turn_on(self, power_mw): powers_mw.append(power_mw)
    def turn_off(self): powers_mw.append(0.0)
    def check_ready(self): pass
    def close(self): pass
"""


def test_external_laser_is_limited_and_turned_off_from_command_line():
    Path("bench").mkdir()
    Path("bench/acme_laser.py").write_text(LASER_SOURCE)
    config = Config(bench=BENCH | {"laser": {"driver": "acme_laser:Laser", "max_power_mw": 5}})
    Path("bench/config.yaml").write_text(config.model_dump_json())
    lab = Lab("bench/config.yaml")
    with pytest.raises(LabError, match="0 to 5, got 6"):
        lab.laser_on(6)
    assert lab.laser_on(4).on
    assert run_cli("laser", "off", "--config", "bench/config.yaml").exit_code == 0
    assert sys.modules.pop("acme_laser").powers_mw == [0, 4, 0]


@pytest.mark.filterwarnings("error")
def test_config_with_external_drivers_round_trips_without_import():
    laser = {"driver": "acme:AcmeLaser", "max_power_mw": 5}
    config = Config(bench=BENCH | {"laser": laser})
    stored = config.model_dump(mode="json")
    assert (stored["bench"]["camera"], stored["bench"]["laser"]) == (BENCH["camera"], laser)
    assert Config.model_validate(stored) == config
    Lab(config).close()
    assert "acme" not in sys.modules


@pytest.mark.parametrize(
    ("key", "section", "message"),
    [
        ("camera", {"driver": "absent:Camera"}, "Cannot load absent:Camera"),
        ("camera", {"driver": "acme:AcmeDevice"}, "subclass of drivers.camera.settings.CameraSettings"),
        ("camera", {"driver": "acme:AcmeCamera", "levle": 1}, "acme:AcmeCamera. levle: Extra inputs"),
        ("shutter", {"driver": "acme:BrokenShutter"}, r"OSError: no port \(acme.py, line \d+\)"),
        ("laser", {"driver": "acme:AcmeLaser", "max_power_mw": 5}, "lacks get_status, turn_on"),
    ],
)
def test_external_driver_invalid_raises_bench_error(key, section, message):
    with Lab(Config(bench=BENCH | {key: section})) as lab, pytest.raises(BenchError, match=message):
        lab.bench.begin_acquisition()


def test_external_driver_file_name_raises_lab_error():
    with pytest.raises(LabError, match=r"bench\.camera: driver 'acme\.py:A' must be module:Class"):
        Lab(Config()).configure(BENCH | {"camera": {"driver": "acme.py:A"}})


COLLIDING_FILES = {
    "app.py": "LEVEL = 1",
    "drivers/__init__.py": "",
    "drivers/camera.py": "from app import LEVEL as BASE\nLEVEL = BASE + 10",
    "models/__init__.py": "",
    "models/core.py": "LEVEL = 100",
    "drivers/rig.py": """
import numpy as np
import drivers.camera
from drivers.camera.settings import CameraSettings  # not in the lab's package, so it is FiberPilot's

def measure(masks):
    import app
    from models.core import LEVEL
    from . import camera
    assert camera is drivers.camera
    return np.full((len(masks), 8, 8), app.LEVEL + camera.LEVEL + LEVEL)
""",
    "rig.py": "from drivers.rig import measure",
}
COLLISION_SCRIPT = """
import importlib
from fiberpilot import Lab

for name in ("rig", "drivers_rig"):
    print(Lab(f"lab/{name}.yaml").snap("flat").mean)
from app.lab import Lab as ImportedAgain
print(ImportedAgain is Lab, importlib.import_module("models.inverse.method_types").__file__)
"""


def test_bench_function_with_colliding_package_names_imports_both():
    for name, source in COLLIDING_FILES.items():
        Path("lab", name).parent.mkdir(parents=True, exist_ok=True)
        Path("lab", name).write_text(source)
    for module in ("rig", "drivers.rig"):
        bench = f"{{driver: function, function: '{module}:measure', input_shape: [4, 4], full_scale: 255}}"
        Path("lab", f"{module.replace('.', '_')}.yaml").write_text(f"bench: {bench}")
    script = f"import sys; sys.path.insert(0, {str(REPOSITORY_ROOT)!r})\n{COLLISION_SCRIPT}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    expected = ["112.0", "112.0", f"True {REPOSITORY_ROOT / 'models' / 'inverse' / 'method_types.py'}"]
    assert result.stdout.splitlines() == expected, result.stderr
