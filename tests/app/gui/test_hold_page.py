"""The Hold page."""

from app.files.targets import load_targets
from app.lab import Lab
from tests.support.simulated_bench import MINIMAL_TRAINING_SETTINGS, create_small_config, generate_spot_targets


def test_hold_page_bend_raises_global_alarm_and_recovers_image(user, run):
    window = user.open_window(Lab(create_small_config({"hold": {"rate_hz": 200}})), run)
    page = user.show_page("Hold")
    assert (page.action.isEnabled(), page.hint.text()) == (False, "Add a target.")
    window.session.targets = load_targets(generate_spot_targets(2)).targets
    window.session.changed.emit()
    user.click(page.action, wait=False)
    user.wait_until(lambda: len(page.log.cycles) > 3)
    page.bend_slider.slider.setValue(85)
    window.show_page("Export")
    user.wait_until(lambda: window.navigation_buttons["Hold"].status_text == "ALARM")
    assert ("Alarm" in user.notice_text, window.top_bar.alarm_label.text()) == (True, "IMAGE ALARM")
    window.show_page("Hold")
    user.wait_until(lambda: "The image is back" in page.events.toPlainText())
    user.click(window.step_bar.stop_button)
    assert "Held the image" in user.notice_text
    assert not window.session.lab.shutter_open
    measured = page.chart.plot.series[0].y
    assert min(measured) < 0.9 < 0.95 < measured[-1]

    page.tabs.setCurrentIndex(1)
    user.wait_until_idle()
    assert all(chart.plot.nonempty_series for chart in (*page.latent.path.charts, page.latent.samples))
    reopened_window = user.open_window(Lab(create_small_config()), run)
    assert user.show_page("Hold").events.toPlainText() == page.events.toPlainText()
    assert reopened_window.navigation_buttons["Hold"].severity == "good"


def test_reopen_run_moved_fiber_is_detected_and_recovered(user, run):
    window = user.open_window(Lab(create_small_config(bend=1)))
    window.session.reopen_run(run)
    user.wait_until_idle()
    assert "The fiber has moved" in user.notice_text
    assert (window.navigation_buttons["Hold"].status_text, window.notice_bar.notice.next_page) == (
        "fiber has moved",
        "Hold",
    )
    page = user.show_page("Hold")
    assert page.bend_slider.slider.value() == 50
    user.click(page.recover_button)
    assert "Learned a new deformation" in user.notice_text
    assert (window.navigation_buttons["Control"].status_text, page.validity_label.text()[:17]) == (
        "masks out of date",
        "Calibration valid",
    )


def test_reopen_run_disconnected_bench_opens_no_device(user, rig, tmp_path):
    window = user.open_window(rig.lab())
    window.session.reopen_run(tmp_path / "run")
    page = user.show_page("Hold")
    assert (rig.masks, page.bend_slider.isVisible()) == ([], False)
    user.click(page.verify_button)
    window.session.reopen_run(tmp_path / "run")
    user.wait_until_idle()
    assert (len(rig.masks), "still holds" in user.notice_text) == (8, True)


def test_latent_view_dense_vae_plots_one_series_per_round(user):
    lab = Lab(create_small_config(MINIMAL_TRAINING_SETTINGS))
    lab.calibrate("run", 300, model="dense")
    lab.control("run", generate_spot_targets(12), rounds=3, goal=1)
    user.open_window(lab, "run")
    page = user.show_page("Hold")
    page.tabs.setCurrentIndex(1)
    user.wait_until_idle()
    assert [(series.name, len(series.x)) for series in page.latent.samples.plot.nonempty_series] == [
        (f"round {n}", 12) for n in (1, 2, 3)
    ]
    assert not page.recover_button.isEnabled()
