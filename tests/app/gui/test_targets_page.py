"""The Targets and Runs pages."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PyQt6.QtCore import QPoint, Qt
from PyQt6.QtWidgets import QFileDialog, QInputDialog

from app.files.layout import Layout
from app.files.runs.store import Run
from app.lab import Lab
from tests.support.gui_driver import get_curves
from tests.support.paths import DATA_DIRECTORY
from tests.support.simulated_bench import (
    SimulatedBench,
    create_faulty_config,
    create_small_config,
    generate_spot_targets,
)


def test_targets_page_add_remove_and_undo_update_list(user, monkeypatch):
    Path("images").mkdir()
    for name, image in zip(("10.png", "2.png", "1.png"), generate_spot_targets(3), strict=True):
        Image.fromarray((80 * image).astype(np.uint8)).save(f"images/{name}")
    Image.new("L", (9, 9)).save("images/blank.png")
    Path("images/notes.txt").write_text("stray")
    Path("broken.jpg").write_text("no image")
    session = user.open_window(Lab(create_small_config())).session
    user.drop_files("images", "broken.jpg")
    page = user.window.targets
    assert ("blank.png" in user.notice_text, "broken.jpg" in user.notice_text, "notes.txt" in user.notice_text) == (
        True,
        True,
        False,
    )

    monkeypatch.setattr(QInputDialog, "getText", lambda *_: ("Hi", True))
    monkeypatch.setattr(QInputDialog, "getInt", lambda *_: (2, True))
    for button in (page.text_button, page.spots_button, page.digits_button):
        user.click(button)
    names = ["1.png", "2.png", "10.png", "text: Hi", "spots: 2", "digits[0]", "digits[1]"]
    assert [target.name for target in session.targets] == names
    user.wait_until(lambda: len(page.gallery.thumbnails.images) == 7)
    user.click(page.remove_button)
    assert [target.name for target in session.targets] == [*names[:5], names[6]]
    user.click(page.clear_button)
    assert page.placement_editor.placement_view.image is None
    user.click(page.undo_button)
    user.click(page.keep_button)
    assert [target.name for target in session.targets] == names[:1]


def test_placement_editor_dragged_target_is_projected_at_offset(user, run):
    window = user.open_window(Lab(create_small_config()), run)
    window.targets.add_sources(["spots:1", "text:many small words"])
    page = user.show_page("Targets")
    editor, canvas = page.placement_editor, page.placement_editor.placement_view.canvas.viewport()
    start = canvas.rect().center()
    user.qtbot.mousePress(canvas, Qt.MouseButton.LeftButton, pos=start)
    for step in range(1, 5):
        user.qtbot.wait(15)
        user.qtbot.mouseMove(canvas, start + QPoint(canvas.width() * step // 20, 0))
    user.qtbot.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=start + QPoint(canvas.width() // 5, 0))
    first, second = (target.layout for target in window.session.targets)
    assert (first.across, first.down, second) == (pytest.approx(0.45, abs=0.15), pytest.approx(0, abs=0.02), Layout())

    user.qtbot.keyClick(page.gallery, Qt.Key.Key_Right)
    user.wait_until(lambda: "finer than a speckle grain" in editor.warning_label.text())
    user.click(user.show_page("Control").action)
    row, column = np.unravel_index(window.control.comparison.frame.image.argmax(), (26, 26))
    assert (row, column) == (pytest.approx(13, abs=1.5), pytest.approx(11.6 + 10 * first.across, abs=1.5))

    user.show_page("Targets")
    user.enter_text(editor.layout_inputs["angle_deg"], "90")
    user.click(editor.invert)
    user.click(editor.apply_to_all_button)
    assert {target.layout for target in window.session.targets} == {Layout(angle_deg=90, invert=True)}


def test_placement_editor_offers_regions_of_calibration(user):
    lab = Lab(create_faulty_config(camera={"polariser": "splitter"}))
    lab.import_matrix("run", lab.bench.compute_true_matrix().reshape(197, -1).T, frame_shape=(26, 52))
    window = user.open_window(lab, "run")
    window.targets.add_sources(["spots:1"])
    editor = user.show_page("Targets").placement_editor
    user.wait_until(editor.region.isVisible)
    assert list(editor.region.options.values()) == ["Region 1", "Region 2", "Each region"]
    user.select_option(editor.region, "Region 2")
    user.wait_until(lambda: editor.preview.image is not None)
    assert editor.preview.image.max(0).argmax() == pytest.approx(38, abs=2)
    user.click(editor.reset_button)
    assert window.session.targets[0].layout == Layout(region=2)


def test_runs_page_old_format_opens_and_compares_without_bench(user, run, monkeypatch):
    def measure(masks):
        pytest.fail("The bench was used.")

    shutil.copytree(DATA_DIRECTORY / "run-v1", "runs/<b>old")
    window = user.open_window(SimulatedBench().lab(measure))
    page = user.show_page("Runs")
    assert list(get_curves(page.charts)) == [("Held-out correlation", "unseen speckle")] + [
        ("Pearson correlation", name) for name in ("measured", "held out", "predicted")
    ]
    user.click(page.activate_button)
    assert user.show_page("Control").comparison.frame.image is not None
    assert "(emulated)" in window.top_bar.run_label.text()

    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(run))
    user.click(user.show_page("Runs").action)
    assert {title for title, _ in get_curves(page.charts)} == {chart.plot.title for chart in page.charts.charts}
    user.qtbot.keyClicks(page.notes.editor, "first")
    user.select_option(page.comparison_run, "<b>old")
    assert {("Pearson correlation", f"{letter}: measured") for letter in "AB"} < set(get_curves(page.charts))
    assert [page.metadata_table.item(2, column).text() for column in range(2)] == ["14 × 14, phase", "6 × 6, phase"]
    page.run_list.setCurrentRow(1)
    user.wait_until_idle()
    assert (Lab.open(run).manifest.notes, page.notes.editor.toPlainText()) == ("first", "")

    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: ".")
    user.click(page.action)
    assert ("is not a run" in user.notice_text, window.session.run_directory) == (True, run)


def test_notes_editor_concurrent_step_writer_and_lock_preserve_notes(user, run):
    other = Path(shutil.copytree(run, "runs/other"))
    window = user.open_window(Lab(create_small_config()), run)
    page = user.show_page("Runs")
    page.run_list.setCurrentRow(1)
    user.wait_until_idle()
    user.qtbot.keyClicks(page.notes.editor, "mine")
    window.check.action.click()
    user.wait_until_idle()
    Lab.set_notes(other, f"{Lab.open(other).manifest.notes}\ntheirs")
    user.qtbot.keyClicks(page.notes.editor, " too")
    with Run.open_locked(other):
        user.answers = [None]
        assert not window.close()
    assert window.close()
    assert (Lab.open(other).manifest.notes, Lab.open(run).manifest.notes) == ("mine too\ntheirs", "")


def test_control_page_corrupt_run_clears_previous_scores(user, run):
    damaged = Path(shutil.copytree(run, "damaged"))
    for path in damaged.glob("step-002/round-*.h5"):
        path.write_text("lost")
    window = user.open_window(Lab(create_small_config()), run)
    window.session.open_run(damaged)
    user.wait_until_idle()
    assert ("corrupt" in user.notice_text, window.control.table.scores, window.control.comparison.frame.image) == (
        True,
        {},
        None,
    )
