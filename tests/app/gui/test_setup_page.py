"""The Set up page, on the emulator and on devices."""

from pathlib import Path

import numpy as np
import pytest
from PyQt6.QtCore import Qt

from app.config.schema import Config, iter_key_paths
from app.gui.pages.setup.bench_fields import DRIVER_FIELDS
from app.lab import Lab
from app.procedures.results import ScanResult
from drivers.instruments.coherent.obis import Obis
from drivers.types import BenchError
from tests.support.device_bench import create_device_config
from tests.support.fakes.instruments import needs_pty
from tests.support.simulated_bench import SMALL_BENCH_SETTINGS, create_small_config


def wait_for_new_snapshot(user):
    """Return a live-view snapshot that was requested after this call."""
    view = user.window.setup.alignment.view
    for _ in range(2):
        user.wait_until(lambda previous=view.snapshot: view.snapshot is not previous)
    return view.snapshot


def fill_form(user, driver, **texts):
    for key, text in texts.items():
        editor = user.window.setup.form.editors[driver][key.replace("__", ".")]
        assert editor.isVisible()
        for line_edit, part in zip(editor.line_edits, text.split("|"), strict=True):
            user.enter_text(line_edit, part)


def test_driver_fields_all_keys_exist_in_config():
    driver_names = ("screen", "slmpy", "slmpy-remote", "genicam")
    keys = {".".join(part for part in key if part not in driver_names) for key in iter_key_paths(Config)}
    assert {f"bench.{driver}.{field.key}" for driver, fields in DRIVER_FIELDS.items() for field in fields} < keys


def test_live_view_changed_controls_update_frame_and_readout(user):
    lab = Lab(create_small_config())
    page = user.open_window(lab).setup
    user.click(page.alignment.live_button)
    snapshot = wait_for_new_snapshot(user)
    assert (snapshot.shutter_open, page.alignment.view.warning_label.text(), page.alignment.view.reading.text()) == (
        True,
        "",
        f"{snapshot.mean:.1f}",
    )
    user.enter_text(page.alignment.exposure, "500")
    wait_for_new_snapshot(user)
    assert "Saturated" in page.alignment.view.warning_label.text()
    user.select_option(page.alignment.pattern, "grating")
    wait_for_new_snapshot(user)
    assert not page.alignment.view.warning_label.text()
    assert np.array_equal(np.unique(lab.bench.slm.image, axis=0)[0, :6], [0, 0, 32, 32, 64, 64])

    user.click(page.alignment.view.use_region)
    page.alignment.view.region.setPos((0, 0))
    page.alignment.view.region.setSize((3, 2))
    user.click(page.alignment.view.log_scale)
    assert f"{wait_for_new_snapshot(user).frame[:2, :3].mean():.1f}" == page.alignment.view.reading.text()
    assert page.alignment.view.image_view.image.max() < 9

    user.select_option(page.alignment.pattern, "random")
    centered_mean = wait_for_new_snapshot(user).mean
    user.enter_text(page.alignment.area.center_y, "9")
    user.wait_until(lambda: lab.config.bench.launch.offset_um[0] == 9)
    assert 1.2 * 82 < wait_for_new_snapshot(user).mean < 0.85 * centered_mean
    user.click(page.alignment.illumination.shutter_button)
    assert wait_for_new_snapshot(user).mean < 100
    assert page.alignment.view.warning_label.text() == "The shutter is closed"
    user.click(page.alignment.illumination.shutter_button)
    user.show_page("Check")
    assert (lab.shutter_open, page.alignment.live_button.isChecked()) == (False, False)


def test_setup_page_leaving_applies_settings_and_close_offers_save(user):
    Path("lab_config.yaml").write_text(f"# mine\nbench: {SMALL_BENCH_SETTINGS}\n")
    window = user.open_window(lab := Lab())
    fill_form(user, "emulator", seed="7")
    assert window.navigation_buttons["Set up"].severity == "warning"
    user.show_page("Check")
    assert (lab.config.bench.seed, Lab().config.bench.seed) == (7, 0)
    user.answers = [None, "Save"]
    assert not window.close()
    window.close()
    user.wait_until(window.isHidden)
    assert Lab().config == lab.config
    assert Path("lab_config.yaml").read_text().startswith("# mine")


def test_bench_form_invalid_value_is_reported_without_emulator_fallback(user):
    window = user.open_window(lab := Lab())
    user.select_option(window.setup.form.driver, "Python function")
    fill_form(user, "function", function="nowhere:measure", full_scale="65,535")
    user.click(window.setup.save_button)
    assert "Full scale (counts) is '65,535'" in user.notice_text
    assert not Path("lab_config.yaml").exists()
    fill_form(user, "function", full_scale="65535")
    user.click(window.setup.action)
    assert "Cannot load nowhere:measure" in user.notice_text
    assert (lab.emulated, window.navigation_buttons["Set up"].status_text) == (False, "not tested")


@needs_pty
def test_setup_page_scanned_devices_connect_save_and_switch_laser(user, table, instruments, monkeypatch):
    shutter, _, laser, sections = instruments
    camera = {"vendor": "V", "model": "M", "serial": "007", "producer": "maker.cti"}
    scan_result = ScanResult(cameras=[camera], instruments=[section["resource"] for section in sections.values()])
    monkeypatch.setattr(Lab, "scan", lambda *_: scan_result)
    monkeypatch.setenv("PYVISA_LIBRARY", "@py")
    page = user.open_window(Lab(create_device_config())).setup
    editors = page.form.editors["devices"]
    user.click(page.scan_button)
    user.select_option(editors["camera.serial"].choice, "007")
    for key, section in sections.items():
        user.select_option(editors[f"{key}.resource"].choice, section["resource"])
    fill_form(user, "devices", power_meter__wavelength_nm="532", laser__max_power_mw="10")
    user.click(page.action)
    assert all(part in user.notice_text for part in ("Shutter is closed", "Power meter reads", "is off"))
    user.click(page.save_button)
    assert (Lab().config.bench.camera.serial, Lab().config.bench.panel.flatness.name) == ("007", "bow.bmp")

    user.enter_text(page.alignment.illumination.power, "4")
    user.answers = [None, "Start emission"]
    user.click(page.alignment.illumination.laser_on_button)
    assert not laser.on
    user.click(page.alignment.illumination.laser_on_button)
    assert (laser.output_mw, user.window.top_bar.alarm_label.isVisible()) == (4, True)
    user.click(page.alignment.live_button)
    assert (wait_for_new_snapshot(user).power_w, shutter.is_open) == (
        pytest.approx(page.session.lab.bench.meter.read_power_w(), rel=0.2),
        True,
    )
    assert page.alignment.view.reading.text().endswith("W")

    user.select_option(page.alignment.pattern, "flat")
    close_count, previous_image = table.closed, wait_for_new_snapshot(user) and table.picture
    user.enter_text(page.alignment.area.center_x, "140")
    user.wait_until(lambda: page.session.lab.config.bench.panel.centre_px == (60, 94))
    wait_for_new_snapshot(user)
    assert (table.closed, shutter.is_open) == (close_count, True)
    assert not np.array_equal(table.picture[:, -10:], previous_image[:, -10:])

    table.lost_at = 0
    user.wait_until(lambda: "unplugged" in user.notice_text)
    assert (page.alignment.live_button.isChecked(), shutter.is_open) == (False, False)
    user.answers = ["Discard", "Turn it off"]
    user.window.close()
    user.wait_until(user.window.isHidden)
    assert not laser.on


@pytest.fixture
def live_bench(user, table, instruments):
    """The Set up page, shutter and laser, with the live view running and the laser on."""
    shutter, _, laser, sections = instruments
    Path("lab_config.yaml").write_text(
        create_device_config(shutter=sections["shutter"], laser=sections["laser"]).model_dump_json()
    )
    laser.on, page = True, user.open_window(Lab()).setup
    user.click(page.alignment.live_button)
    user.wait_until(lambda: user.window.top_bar.alarm_label.text() == "LASER ON, SHUTTER OPEN")
    yield page, shutter, laser
    user.window.release_resources()


@needs_pty
@pytest.mark.parametrize("trigger", ["reload", "invalid field", "page change during step"])
def test_live_view_any_exit_closes_shutter(user, live_bench, trigger):
    page, shutter, _ = live_bench
    if trigger == "invalid field":
        fill_form(user, "devices", input_shape="x|14")
    user.click({"reload": page.reload_button, "invalid field": page.action}.get(trigger, page.save_button), wait=False)
    if trigger == "page change during step":
        user.show_page("Check")
    user.wait_until_idle()
    assert (shutter.is_open, user.window.top_bar.alarm_label.text()) == (False, "LASER ON")


@needs_pty
def test_laser_off_after_bench_change_stops_emission(user, live_bench):
    page, _, laser = live_bench
    fill_form(user, "devices", laser__max_power_mw="2")
    assert not page.alignment.illumination.laser_on_button.isEnabled()
    user.select_option(page.form.driver, "Emulator")
    user.click(page.action)
    assert (page.session.lab.emulated, user.window.top_bar.alarm_label.text()) == (True, "LASER ON")
    user.click(page.alignment.illumination.laser_off_button)
    assert (laser.on, user.window.top_bar.alarm_label.isVisible()) == (False, False)


@needs_pty
def test_laser_status_no_response_assumes_emission(user, live_bench, monkeypatch):
    illumination, laser = live_bench[0].alignment.illumination, live_bench[2]
    user.click(illumination.laser_off_button)
    turn_on = Obis.turn_on

    def raise_no_response(obis):
        raise BenchError("It does not answer.")

    monkeypatch.setattr(
        Obis,
        "turn_on",
        lambda *arguments: (turn_on(*arguments), monkeypatch.setattr(Obis, "get_status", raise_no_response)),
    )
    user.answers = ["Start emission", None]
    user.click(illumination.laser_on_button)
    assert (laser.on, illumination.status_label.text()) == (True, "The laser may be on.")
    assert not user.window.close()


def test_session_invalid_bench_form_rejects_acquisition(user):
    window = user.open_window(lab := Lab(create_small_config()))
    fill_form(user, "emulator", seed="x")
    user.click(user.show_page("Check").action)
    assert ("not applied" in user.notice_text, window.notice_bar.next_button.text(), lab.checked) == (
        True,
        "Go to Set up",
        None,
    )


@pytest.mark.parametrize(("text", "expected"), [("40", 12), ("-3,5", -3.5), ("2 µm", 2), ("wide", 0.5)])
def test_number_input_entered_text_is_parsed_and_clamped(user, text, expected):
    number_input = user.open_window(Lab(create_small_config())).setup.alignment.area.center_y
    number_input.lineEdit().setText(text)
    user.qtbot.keyClick(number_input, Qt.Key.Key_Return)
    assert number_input.value() == expected
