"""The Imaging page."""

from pathlib import Path

import numpy as np

from app.gui.widgets import path_input
from app.lab import Lab
from tests.support.imaging_fixtures import compute_correlation, make_point_sample, make_speckle, simulate_signal
from tests.support.simulated_bench import create_small_config


def stub_file_dialogs(monkeypatch, **files):
    for dialog, name in files.items():
        monkeypatch.setattr(path_input, f"prompt_{dialog}_path", lambda *_, name=name: Path(name))


def test_sample_tab_measured_stored_and_dropped_data_reconstructs_sample(user, monkeypatch):
    window = user.open_window(Lab(create_small_config()))
    tab = (page := user.show_page("Imaging")).sample
    tab.pattern_count.setValue(100)
    user.click(page.action)
    beads = tab.view.mean.image
    assert user.notice_text.startswith("Emulated: Reconstructed")
    assert compute_correlation(beads, tab.view.comparison.image) > 0.8
    assert (window.navigation_buttons["Calibrate"].severity, tab.view.uncertainty.image.min() > 0) == ("plain", True)

    user.select_option(tab.sample, "Resolution chart")
    user.select_option(tab.method, "FISTA")
    user.click(page.action)
    user.select_option(tab.step, "Step 2: beads, 100 patterns")
    assert np.array_equal(tab.view.mean.image, beads)
    user.click(tab.reconstruct_button)
    assert (tab.metrics_panel.rows["Method"], tab.result.step) == ("FISTA", 2)
    stub_file_dialogs(monkeypatch, save="beads.npz")
    user.click(tab.save_button)
    assert np.load("beads.npz")["emulated"]
    window.session.open_run(Path("another"))
    user.wait_until_idle()
    assert tab.view.mean.image is None

    np.save("p.npy", patterns := make_speckle(60, (12, 12)))
    np.savetxt("y.csv", simulate_signal(patterns, truth := make_point_sample((12, 12), 2)))
    user.drop_files("p.npy", "y.csv")
    user.click(page.action)
    assert compute_correlation(tab.view.mean.image, truth) > 0.98
    assert "Emulated" not in user.notice_text + tab.view.mean.title.text()


def test_denoise_tab_recorded_pairs_trains_saves_and_applies_denoiser(user, run, monkeypatch):
    user.open_window(Lab(create_small_config()), run)
    page = user.show_page("Imaging")
    page.tabs.setCurrentIndex(1)
    user.click(page.action)
    assert "Record pairs first" in user.notice_text
    user.click((tab := page.denoise).record_button)
    user.select_option(tab.network, "Learned group")
    tab.steps.setValue(3)
    user.click(page.action)
    assert all(view.image is not None and view.isVisible() for view in tab.image_views.values())
    stub_file_dialogs(monkeypatch, save="mine.safetensors")
    user.click(tab.save_button)
    user.drop_files("mine.safetensors")
    assert tab.title.text() == "mine.safetensors"
    np.save("dim.npy", frame := 5 * make_speckle(1, (20, 30))[0])
    stub_file_dialogs(monkeypatch, open="dim.npy", save="clean.npy")
    user.click(tab.apply_button)
    assert compute_correlation(np.load("clean.npy"), frame) > 0.5
    assert tab.image_views["Denoised"].image.shape == (20, 30)
