"""Importing and solving in the window."""

import numpy as np

from fiberpilot import Config, Lab
from tests.support.recording_fixtures import create_matrix, create_two_polarisation_arrays, record_frames
from tests.support.simulated_bench import SimulatedBench, generate_spot_targets


def test_import_form_recording_solves_and_exports_without_bench(user):
    masks, frames = record_frames(create_matrix(), 100)
    np.save("levels.npy", np.rint(masks * 256 / (2 * np.pi)))
    np.save("frames.npy", frames)
    window = user.open_window(Lab(Config()))
    page = user.show_page("Calibrate")
    user.select_option(page.source, "Import a recording")
    user.click(page.action)
    assert user.notice_text == "Choose the masks first."
    user.enter_text(page.import_form.masks.line_edit, "levels.npy")
    user.enter_text(page.import_form.frames.line_edit, "frames.npy")
    user.click(page.action)
    assert "grey levels" in user.notice_text
    page.import_form.two_pi_level.setValue(256)
    user.click(page.action)
    assert "Fitted a recording of 100 frames" in user.notice_text
    assert "emulator" not in page.speckle.measured.title.text()

    window.targets.add_sources(["spots:1"])
    user.wait_until_idle()
    control = user.show_page("Control")
    assert control.action.text() == "Solve 1 target"
    user.click(control.action)
    assert "Nothing was measured" in user.notice_text
    assert window.navigation_buttons["Control"].status_text.startswith("predicted r")
    assert (control.comparison.frame.image, control.comparison.predicted.image.shape) == (None, (8, 8))
    user.click(user.show_page("Export").action)
    assert "predicted, not measured" in user.notice_text
    user.show_page("Hold")
    user.show_page("Runs")
    assert window.notice_bar.notice is None or window.notice_bar.notice.severity != "error"


def test_import_form_polarisation_options_select_block(user):
    arrays, expected = create_two_polarisation_arrays("vectorial")
    np.savez("matrix.npz", **arrays)
    session = user.open_window(Lab(Config())).session
    form = (page := user.show_page("Calibrate")).import_form
    user.select_option(page.source, "Import a matrix")
    user.enter_text(form.matrix.line_edit, "matrix.npz")
    user.click(form.advanced.toggle_button)
    user.select_option(form.input_polarisation, "Polarisation 1")
    user.select_option(form.analyser, "None")
    user.click(page.action)
    matrix = Lab.get_transmission_matrix(session.run_directory)
    np.testing.assert_allclose(matrix[..., :-1], expected[..., 1, :].reshape(2, 36, 16), atol=0.01)


def test_import_form_matrix_projects_on_bench(user):
    rig = SimulatedBench()
    np.save("matrix.npy", rig.matrix.T)
    np.save("targets.npy", generate_spot_targets(2))
    window = user.open_window(rig.lab())
    page = user.show_page("Calibrate")
    user.select_option(page.source, "Import a matrix")
    user.enter_text(page.import_form.matrix.line_edit, "matrix.npy")
    user.click(page.action)
    assert window.navigation_buttons["Calibrate"].status_text == "imported matrix"
    user.drop_files("targets.npy")
    control = user.show_page("Control")
    assert (control.action.text(), control.alternative_button.text()) == ("Solve 2 targets", "Connect and project")
    user.click(control.alternative_button)
    assert "Projected 2 targets" in user.notice_text
    assert control.action.text() == "Project 2 targets"
