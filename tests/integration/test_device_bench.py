"""The `devices` bench from end to end: the real drivers, with a fiber between the SLM's pixels and the camera."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import loadmat

from app.config.schema import Config
from app.errors import LabError, Stopped
from app.files.runs.store import read_block
from app.lab import Lab
from app.procedures.events import Exposed, Monitor
from drivers.bench import devices
from drivers.slm.panel.calibration_files import read_flatness
from drivers.types import BenchError
from tests.support.camera_producers import VIKY
from tests.support.cli_runner import run_cli
from tests.support.device_bench import SHAPE, FakeOptics, create_device_config
from tests.support.fakes.instruments import needs_pty
from tests.support.paths import REPOSITORY_ROOT
from tests.support.simulated_bench import generate_spot_targets
from tests.support.slm_fixtures import needs_xvfb
from tests.support.virtual_desktop import virtual_desktop, wait_until


@needs_xvfb
def test_device_bench_with_screen_driver_calibrates_and_controls(monkeypatch):
    table = FakeOptics()
    monkeypatch.setattr(devices.GenICamSettings, "open", lambda *_: table)
    with virtual_desktop(SHAPE) as desktop, Lab(create_device_config()) as lab:
        for name, value in desktop.env.items():
            monkeypatch.setenv(name, value)
        table.read_pixels = lambda: desktop.read_pixels() & 0xFF
        result = lab.calibrate("run", 260)
        assert (result.converged, result.emulated, result.corrections, table.frame_count) == (True, False, [], 260)
        assert lab.control("run", generate_spot_targets(3), rounds=1).measured_correlation > 0.98


def test_check_with_grating_and_flatness_map_measures_stroke(table):
    table.stroke = 1.3
    lab = Lab(create_device_config())
    result = lab.check(apply=True)
    assert [finding.code for finding in result.findings] == ["stroke"]
    assert (result.stroke_rad, result.dark_level) == pytest.approx((1.3 * 2 * np.pi, 100), rel=0.02)
    assert not lab.check().findings


def test_export_in_every_format_matches_displayed_image(table):
    lab = Lab(create_device_config())
    lab.calibrate("run", 220)
    lab.control("run", generate_spot_targets(1), rounds=1)
    Path("bow.bmp").unlink()
    for file_format in ("png", "bmp", "csv", "npy", "mat", "h5", "mat", "h5"):
        Lab.export("run", "out", file_format)
    for name in ("out/mask-00000.png", "out/mask-00000.bmp"):
        with Image.open(name) as image:
            assert np.array_equal(image, table.shown_images[-1])
    assert read_flatness(Path("out/mask-00000.csv"), SHAPE) == pytest.approx(table.shown_images[-1] * (np.pi / 512))
    with h5py.File("out/masks.h5") as file:
        assert np.array_equal(file["masks"], np.load("out/masks.npy"))
    assert np.array_equal(loadmat("out/masks.mat")["masks"], np.load("out/masks.npy"))
    corrections = json.loads(Path("out/masks.json").read_text())["corrections"]
    assert corrections == {"arrays": [], "pictures": ["flatness", "grating"]}


def test_export_of_ten_bit_panel_writes_colours_or_levels(table):
    table.read_pixels = lambda: (table.picture >> 16 & 0xFF) + (table.picture & 3) / 4
    lab = Lab(create_device_config(panel=create_device_config().bench.panel.model_dump() | {"packing": "meadowlark"}))
    assert lab.calibrate("run", 220).converged
    lab.control("run", generate_spot_targets(1), rounds=1)
    for file_format in ("bmp", "csv"):
        Lab.export("run", "out", file_format)
    with Image.open("out/mask-00000.bmp") as image:
        assert np.array_equal(np.asarray(image) @ [1, 0, 0.25], table.read_pixels())
    assert read_flatness(Path("out/mask-00000.csv"), SHAPE) == pytest.approx(table.read_pixels() * np.pi / 128)


def test_dense_model_with_amplitude_inputs_calibrates_on_phase_panel(table):
    lab = Lab(create_device_config().model_copy(update={"model": Config(model={"steps": 60}).model}))
    assert lab.calibrate("run", 900, model="dense", inputs="amplitude").held_out_correlation > 0.5


@needs_pty
def test_calibrate_after_device_loss_closes_shutter_and_resumes(table, instruments):
    shutter, _, _, sections = instruments
    table.power, table.lost_at = lambda: shutter.is_open, 150
    with Lab(create_device_config(shutter=sections["shutter"])) as lab:
        with pytest.raises(BenchError, match="unplugged"):
            lab.calibrate("run", 270)
        assert (shutter.is_open, table.closed) == (False, 2)
        table.lost_at = np.inf
        result = lab.calibrate("run", 270)
        assert (result.converged, result.frames, table.frame_count, shutter.is_open) == (True, 270, 270, False)
        monitor = Monitor(lambda event: isinstance(event, Exposed) and monitor.stop())
        with pytest.raises(Stopped):
            lab.control("run", generate_spot_targets(2), monitor=monitor)
        assert not shutter.is_open
        lab.control("run", generate_spot_targets(2), rounds=1)
    assert not shutter.is_open


@needs_pty
@pytest.mark.parametrize("before_shutter", [True, False])
def test_power_meter_records_dose_of_each_frame(table, instruments, before_shutter):
    shutter, meter, _, sections = instruments

    def compute_laser_power(frame_index):
        return 1 + 0.4 * np.sin(frame_index / 3) * (frame_index > 6)

    table.power = lambda: shutter.is_open * compute_laser_power(table.frame_count)
    meter.power_w = lambda: (
        1e-3 * compute_laser_power(table.frame_count) if before_shutter else 1e-3 * table.power() + 1e-4
    )
    with Lab(create_device_config(shutter=sections["shutter"], power_meter=sections["power_meter"])) as lab:
        assert lab.calibrate("run", 240).held_out_correlation > 0.97
        last_block = read_block(max(Path("run/step-001").glob("frames-*.h5")))
        assert last_block.exposure[-1] == pytest.approx(compute_laser_power(240), rel=1e-3)
        meter.power_w = 0.0
        with pytest.raises(BenchError, match="meter reads almost no light"):
            lab.control("run", generate_spot_targets(1))


@needs_pty
def test_power_meter_reading_only_noise_is_reported(table, instruments):
    _, meter, _, sections = instruments
    meter.power_w = lambda: table.rig.rng.normal(3e-9, 5e-10)
    with Lab(create_device_config(power_meter=sections["power_meter"])) as lab:
        assert [finding.code for finding in lab.check().findings] == ["meter"]
        with pytest.raises(BenchError, match="meter's readings scatter"):
            lab.calibrate("run")


def test_calibrate_with_changed_gain_or_roi_rejects_existing_run(table):
    Lab(create_device_config()).calibrate("run", 60)
    for key, value in {"gain_db": 6, "roi": {"width_px": 30, "height_px": 30}}.items():
        with pytest.raises(LabError, match=f"recorded with {key}"):
            Lab(create_device_config(camera={"producer": "a.cti", key: value})).calibrate("run", 200)


def test_check_stores_measured_curve_per_wavelength(table):
    wavelengths = {632.8: {"flatness": "bow.bmp"}, 1064: {"grey_2pi": 250}}
    panel = create_device_config().bench.panel.model_dump() | {
        "flatness": None,
        "wavelength_nm": 632.8,
        "wavelengths": wavelengths,
    }
    Path("c.yaml").write_text(create_device_config(panel=panel).model_dump_json())
    table.stroke = 1.3
    Lab("c.yaml").check(apply=True)
    assert Lab("c.yaml").bench.panel.stroke == pytest.approx(1.3, rel=0.02)
    Path("c.yaml").write_text(Path("c.yaml").read_text().replace(": 632.8,", ": 1064,"))
    assert Lab("c.yaml").bench.panel.stroke == pytest.approx(256 / 250)


@needs_pty
def test_emission_starts_only_on_laser_command(table, instruments):
    shutter, _, laser, sections = instruments
    Path("lab_config.yaml").write_text(
        create_device_config(shutter=sections["shutter"], laser=sections["laser"]).model_dump_json()
    )
    table.power = lambda: shutter.is_open * laser.on
    for arguments in (["check"], ["calibrate", "run"]):
        result = run_cli(*arguments)
        assert (result.exit_code, "fiberpilot laser on" in result.stderr) == (2, True)
    assert run_cli("laser", "on", "--power-mw", "11").exit_code == 2
    assert (laser.on, shutter.open_count) == (False, 0)
    assert json.loads(run_cli("laser", "on", "--power-mw", "8", "--json").stdout)["setpoint_mw"] == 8
    assert "No findings" in run_cli("check").stdout
    assert (laser.on, shutter.is_open) == (True, False)
    Path("lab_config.yaml").write_text(Path("lab_config.yaml").read_text().replace("macro_px", "a_typo"))
    assert "laser is off" in run_cli("laser", "off").stdout
    assert (laser.on, laser.peak_mw) == (False, pytest.approx(8))


@needs_pty
def test_lab_laser_methods_switch_emission(instruments):
    _, _, laser, sections = instruments
    lab = Lab(create_device_config(laser=sections["laser"]))
    assert (lab.laser_on(3).setpoint_mw, lab.laser_status().on, laser.on) == (3, True, True)
    assert (lab.laser_off().on, laser.on) == (False, False)


@needs_pty
def test_device_open_failure_releases_opened_devices(instruments):
    for _ in range(2):  # a shutter that was not released would be reported as busy
        with pytest.raises(BenchError, match=r"a\.cti"):
            Lab(create_device_config(shutter=instruments[3]["shutter"])).check()


@needs_pty
@pytest.mark.parametrize(
    ("arguments", "signal_number", "expected_exit_code"), [(["check"], signal.SIGQUIT, 130), ([], signal.SIGINT, 0)]
)
def test_termination_signal_closes_shutter(instruments, arguments, signal_number, expected_exit_code):
    """Without `arguments`, the GUI receives the signal while its close confirmation is open."""
    shutter, _, _, sections = instruments
    Path("lab_config.yaml").write_text(
        create_device_config(shutter=sections["shutter"], settle_s=0.3).model_dump_json()
    )
    script = (
        f"from tests.support.device_bench import {FakeOptics.__name__} as Fake, devices\n"
        "from app.cli.application import main\n"
        "import signal; signal.signal(signal.SIGQUIT, signal.SIG_DFL)\n"
        "from app.gui.main_window import MainWindow; from PyQt6.QtCore import QTimer\n"
        "MainWindow.showEvent = lambda w, _: (w.check.action.click(), QTimer.singleShot(0, w.close))\n"
        "devices.GenICamSettings.open = devices.open_slm = lambda *_, **__: Fake(); main()"
    )
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    with subprocess.Popen([sys.executable, "-c", script, *arguments], env=environment) as process:
        assert wait_until(lambda: shutter.is_open, 60)
        process.send_signal(signal_number)
    assert (process.returncode, shutter.is_open) == (expected_exit_code, False)


def test_default_bench_imports_no_device_libraries():
    script = (
        "import sys, app.lab; app.lab.Lab().bench; sys.exit(bool({'harvesters', 'pyvisa', 'PyQt6'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_devices_command_lists_cameras_resources_and_monitors():
    result = run_cli("devices", "--producer", str(VIKY), "--backend", "@sim")
    assert result.exit_code == 0
    assert all(part in result.stdout for part in ("serial 2", "ASRL1::INSTR", "Monitors: "))
