"""The full workflow in the main window, and its error handling."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QAbstractButton, QAbstractSpinBox, QComboBox, QMessageBox

from app.errors import Stopped
from app.files.runs.store import Run
from app.gui.widgets.controls import CollapsibleSection
from app.lab import Lab
from app.procedures.events import Monitor, RoundFinished
from drivers.emulator.devices import EmulatedCamera
from drivers.types import BenchError
from tests.support.gui_driver import get_curves
from tests.support.simulated_bench import (
    MINIMAL_TRAINING_SETTINGS,
    SimulatedBench,
    create_faulty_config,
    create_small_config,
    generate_spot_targets,
)


def correlate_images(first, second):
    return np.corrcoef(first.image.clip(0).ravel(), second.image.clip(0).ravel())[0, 1]


class CameraGate:
    """Blocks the emulated camera until it has a permit, and disconnects it at `disconnect_frame`."""

    def __init__(self, monkeypatch, permit_count):
        self.permits, self.frame_count, self.disconnect_frame, self.threads = (
            threading.Semaphore(permit_count),
            0,
            np.inf,
            set(),
        )
        grab_frame = EmulatedCamera.grab_frame

        def grab_when_permitted(camera):
            self.threads.add(threading.current_thread())
            assert self.permits.acquire(timeout=60)
            if self.frame_count >= self.disconnect_frame:
                raise BenchError("The <b>camera</b> was unplugged.")
            self.frame_count += 1
            return grab_frame(camera)

        monkeypatch.setattr(EmulatedCamera, "grab_frame", grab_when_permitted)


def test_window_full_workflow_calibrates_projects_and_exports(user):
    Path("lab_config.yaml").write_text(
        create_faulty_config(camera={"late_frames": 1, "frame_shape": [26, 34]}).model_dump_json()
    )
    window = user.open_window(Lab())
    assert "EMULATED" in window.top_bar.bench_label.text()
    assert not any(
        widget.isEnabled() for widget in (window.control.action, window.export.action, window.step_bar.stop_button)
    )

    user.click(window.setup.action)
    assert "26 × 34 pixels" in user.notice_text
    user.click(window.notice_bar.next_button)
    user.click(window.check.action)
    assert "Lag: Frames lag" in window.check.findings_label.text()
    assert window.check.charts["Response to a new mask"].plot.series[0].y[1:3] == pytest.approx([0, 1], abs=0.01)
    assert all(chart.plot.nonempty_series for chart in window.check.charts.values())
    user.click(window.check.apply_button)
    assert Lab().config.bench.lag_frames == 1

    page = user.show_page("Calibrate")
    user.enter_text(page.frames, "240")
    user.wait_until_idle()
    assert page.estimate.rows["Frames"] == "240"
    assert not page.warning_label.text()
    user.click(page.action)
    curves = get_curves(page.charts)
    assert curves["Calibration loss", "Model"][-1] < curves["Calibration loss", "Model"][0] - 1
    assert min(curves["Reference-mask drift", "repeated mask"]) > 0.95
    assert (
        correlate_images(page.speckle.predicted, page.speckle.measured) > 0.9 < np.nanmedian(page.speckle.quality.image)
    )
    assert page.action.text() == "Add 80 frames"
    user.click(page.action)
    assert "Calibrated from 320 frames" in user.notice_text
    assert len(get_curves(page.charts)["Held-out correlation", "unseen speckle"]) == 2

    np.save("blobs.npy", generate_spot_targets(5))
    user.drop_files("blobs.npy")
    user.wait_until(lambda: window.targets.placement_editor.preview.image is not None)
    assert "predicted r = 0.9" in window.targets.placement_editor.preview.caption.text()

    page = user.show_page("Control")
    user.enter_text(page.goal, "1")
    user.click(page.action)
    assert "goal of 1 was not reached" in user.notice_text
    curves, comparison = get_curves(page.charts), page.comparison
    assert min(len(curves["Actor loss", "Actor"]), len(curves["Model loss", "rounds"])) >= 4
    assert min(curves["Pearson correlation", name][2] for name in ("measured", "held out", "predicted")) > 0.97
    page.table.sortByColumn(1, Qt.SortOrder.AscendingOrder)
    page.table.selectRow(0)
    user.wait_until_idle()
    assert comparison.frame.caption.text() == f"measured r = {page.table.scores['measured_correlation'].min():.3f}"
    assert (
        min(
            correlate_images(comparison.target, comparison.frame),
            correlate_images(comparison.predicted, comparison.frame),
        )
        > 0.95
    )
    best_round_mask, worst_target_index = comparison.mask.image, page.table.target_index
    user.select_option(page.round, next(text for text in map(page.round.itemText, range(3)) if "best" not in text))
    assert not np.array_equal(comparison.mask.image, best_round_mask)

    user.click_pixel(comparison.frame, 10, 19)
    assert np.unravel_index(comparison.frame.image.argmax(), (26, 34)) == (10, 19)
    assert "in theory" in comparison.enhancement_label.text()
    user.enter_text(page.rate, "200")
    user.click(page.play_button)
    assert "Played 5 masks" in user.notice_text

    page = user.show_page("Export")
    user.enter_text(page.directory_input, "out")
    for export_type in ("matrix", "plots"):
        user.click(page.checkboxes[export_type])
    user.click(page.action)
    assert np.array_equal(np.load("out/masks.npy")[worst_target_index], best_round_mask)
    assert {"matrix.npy", "emulated-actor-loss.csv", "report.pdf"} < {path.name for path in Path("out").iterdir()}

    page = user.show_page("Runs")
    user.qtbot.keyClicks(page.notes.editor, "new patch cord")
    expected = ["good", "warning", "good", "good", "warning", "plain", "good", "plain", "plain", "plain"]
    assert [button.severity for button in window.navigation_buttons.values()] == expected
    assert window.close()
    assert Lab.open(window.session.run_directory).manifest.notes == "new patch cord"


def test_step_pause_stop_disconnect_and_close_keep_frames_and_close_shutter(user, monkeypatch):
    gate, lab = CameraGate(monkeypatch, 40), Lab(create_small_config())
    window = user.open_window(lab, "run")
    page, bar = user.show_page("Calibrate"), window.step_bar
    user.enter_text(page.frames, "300")
    user.click(page.action, wait=False)
    user.wait_until(lambda: gate.frame_count == 40)
    user.click(bar.pause_button, wait=False)
    gate.permits.release(60)
    user.qtbot.wait(200)
    assert gate.frame_count <= 40 + 32
    assert (bar.progress_bar.format(), window.navigation_buttons["Calibrate"].status_text) == ("Paused", "paused")

    user.click(bar.pause_button, wait=False)
    user.wait_until(lambda: gate.frame_count == 100)
    user.click(bar.stop_button, wait=False)
    gate.permits.release(1000)
    user.wait_until_idle()
    assert "Stopped" in user.notice_text
    assert (Run(Path("run")).count_calibration_frames(), lab.shutter_open) == (gate.frame_count, False)

    gate.disconnect_frame = 200
    assert page.action.text() == "Resume"
    user.click(page.action)
    assert all(
        part in window.notice_bar.label.text() for part in ("<b>camera</b> was unplugged", "test the connection")
    )
    assert "ERROR The <b>camera</b>" in window.session.preferences.log_file.read_text()
    gate.disconnect_frame = np.inf
    user.click(page.action)
    assert "Calibrated from 300 frames" in user.notice_text

    window.targets.add_sources(["digits:3"])
    page = user.show_page("Control")
    gate.permits = threading.Semaphore(0)
    user.click(page.action, wait=False)
    user.wait_until(lambda: lab.shutter_open)
    bench, user.answers = lab.bench, [None, "Stop and close"]
    assert not window.close()
    assert bar.progress_bar.format() != "Stopping"
    window.close()
    gate.permits.release(1000)
    user.wait_until(window.isHidden)
    assert (bench.shutter.is_open, Lab.open("run").control_steps) == (False, [])
    assert len(gate.threads) == 1
    assert threading.main_thread() not in gate.threads


def test_stop_button_paused_step_ends_step(user, run):
    window = user.open_window(Lab(create_small_config()), run)
    page = user.show_page("Control")
    user.click(page.loop)
    user.click(page.play_button, wait=False)
    user.wait_until(lambda: "played" in page.comparison.frame.caption.text())
    user.click(window.step_bar.pause_button, wait=False)
    user.click(window.step_bar.stop_button)
    assert (window.session.active_step, window.session.lab.shutter_open, user.notice_text) == (None, False, "")


def test_calibrate_page_dense_amplitude_run_restores_inputs_on_reopen(user):
    window = user.open_window(Lab(create_small_config(config=MINIMAL_TRAINING_SETTINGS)), "run")
    page = user.show_page("Calibrate")
    user.click(page.findChild(CollapsibleSection).toggle_button)
    assert not any(widget.isEnabled() for widget in (page.modulation, page.refit_button))
    user.enter_text(page.frames, "600")
    user.select_option(page.model, "dense VAE")
    user.select_option(page.modulation, "amplitude")
    user.click(page.action)
    user.click(page.refit_button)
    window.targets.add_sources(["digits:5"])
    user.enter_text(window.control.rounds, "2")
    user.click(user.show_page("Control").action)
    assert len(get_curves(window.control.charts)["Pearson correlation", "measured"]) == 2
    assert window.control.comparison.mask.caption.text() == "amplitude, 0 to 1"

    second = user.open_window(Lab(create_small_config()), "run")
    reopened_page = second.calibrate
    assert (
        reopened_page.model.get_value(),
        reopened_page.modulation.get_value(),
        reopened_page.modulation.isEnabled(),
    ) == (
        "dense",
        "amplitude",
        False,
    )
    user.click(second.top_bar.new_run_button)
    assert (
        reopened_page.model.get_value(),
        reopened_page.modulation.get_value(),
        reopened_page.frames.get_optional_value(),
    ) == (
        "field",
        "phase",
        None,
    )


def test_export_page_existing_file_requires_confirmation(user, run):
    user.open_window(Lab(create_small_config()), run)
    page = user.show_page("Export")
    user.select_option(page.formats["masks"], "Panel-ready: PNG")
    user.click(page.checkboxes["report"])
    user.enter_text(page.directory_input, "out")
    Path("out").mkdir()
    Path("out/mask-00001.png").write_text("existing")
    for answer in (None, "Skip"):
        user.answers = [answer]
        user.click(page.action)
        assert [path.read_text() for path in Path("out").iterdir()] == ["existing"]
    user.answers = ["Replace"]
    user.click(page.action)
    with Image.open(f"out/{json.loads(Path('out/masks.json').read_text())['targets'][1]['picture']}.png") as image:
        assert image.size == (28, 28)


def test_export_page_failed_control_exports_earlier_masks(user, run):
    window = user.open_window(Lab(create_small_config(seed=1)), run)
    window.targets.add_sources(["digits:2"])
    user.click(user.show_page("Control").action)
    assert "fiber has moved" in user.notice_text
    assert len(window.control.table.scores["names"]) == 5
    user.click(user.show_page("Export").checkboxes["report"])
    user.answers = ["Export anyway"]
    user.click(window.export.action)
    assert (len(np.load("exports/run/masks.npy")), "fiber has moved" in user.questions[0]) == (5, True)
    assert (window.navigation_buttons["Calibrate"].status_text, window.navigation_buttons["Control"].status_text) == (
        "fiber has moved",
        "masks out of date",
    )


def test_session_unexpected_exception_logs_traceback(user, monkeypatch):
    window = user.open_window(SimulatedBench().lab())
    monkeypatch.setattr(Lab, "check", lambda *_, **__: 1 / 0)
    user.click(user.show_page("Check").action)
    assert str(window.session.preferences.log_file) in user.notice_text
    assert "Traceback" in window.session.preferences.log_file.read_text()
    assert window.check.action.isEnabled()
    assert "EMULATED" not in window.top_bar.bench_label.text()


def test_window_close_shutter_failure_shows_error(user, monkeypatch):
    def close():
        raise BenchError("The shutter may be open.")

    lab, messages = Lab(create_small_config()), []
    monkeypatch.setattr(lab, "close", close)
    monkeypatch.setattr(QMessageBox, "critical", lambda *arguments: messages.append(arguments[-1]))
    user.open_window(lab).close()
    assert messages == ["The shutter may be open."]


def test_pages_small_screen_fit_and_have_tooltips(user):
    window = user.open_window(Lab(create_small_config()))
    for section in window.findChildren(CollapsibleSection):
        section.toggle_button.setChecked(True)
    window.step_bar.log_button.click()
    window.session.show_notice("A long message. " * 100, "error")
    window.resize(1366, 700)
    for name in window.pages:
        page = user.show_page(name)
        assert (window.width(), window.height()) == (1366, 700)
        settings = page.findChildren((QAbstractSpinBox, QComboBox, QAbstractButton))
        assert all(
            widget.toolTip()
            for widget in settings
            if widget.inherits("QPushButton") or not widget.inherits("QAbstractButton")
        )


def test_preferences_new_window_restores_layout_and_recent_runs(user, run):
    first = user.open_window(Lab(create_small_config()), run)
    first.resize(first.width(), 640)
    user.click(user.show_page("Control").findChild(CollapsibleSection).toggle_button)
    first.close()
    second = user.open_window(Lab(create_small_config()))
    assert (second.height(), second.control.findChild(CollapsibleSection).toggle_button.isChecked()) == (640, True)
    assert user.show_page("Runs").run_list.item(0).text().startswith("run\nemulated, 240 frames, measured r 0.9")


def test_control_page_stopped_projection_resumes_unless_restarted(user, run):
    lab, monitor = (
        Lab(create_small_config()),
        Monitor(lambda event: isinstance(event, RoundFinished) and monitor.stop()),
    )
    with pytest.raises(Stopped):
        lab.control(run, "digits:3", goal=1, monitor=monitor)
    copy = shutil.copytree(run, "copy")
    window = user.open_window(lab, run)
    window.targets.add_sources(["digits:3"])
    page = user.show_page("Control")
    assert "interrupted" in page.hint.text()
    user.click(page.action)
    assert "whose 3 frames were not exposed again" in user.notice_text
    assert not page.restart_checkbox.isVisible()
    window.session.open_run(Path(copy))
    user.wait_until_idle()
    user.click(page.restart_checkbox)
    user.click(page.action)
    assert ("Projected 3 targets" in user.notice_text, "resumed" in user.notice_text) == (True, False)


def test_reopen_run_valid_calibration_still_reports_corrupt_file(user, run):
    name = f"round-{Lab.open(run).control()[1].round:03}.h5"
    (run / "step-002" / name).write_bytes(b"")
    window = user.open_window(Lab(create_small_config()))
    user.show_page("Control")
    window.session.reopen_run(run)
    user.wait_until_idle()
    assert f"{name} is missing or corrupt" in user.notice_text
