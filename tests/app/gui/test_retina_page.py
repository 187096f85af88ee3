"""The Retina page."""

from pathlib import Path

import numpy as np
from PyQt6.QtWidgets import QFileDialog

from tests.support.retina_fixtures import make_quick_retina_lab, make_recording


def test_retina_page_dropped_recording_trains_and_exports_stimuli(user, monkeypatch):
    stimulus, spikes, _ = make_recording()
    np.savez("cells.npz", stimulus=stimulus, spikes=spikes)
    window = user.open_window(make_quick_retina_lab(model_steps=1, actor_steps=1))
    page = user.show_page("Retina")
    user.select_option(page.form.system, "Proxy of a recording")
    user.click(page.action)
    assert user.notice_text == "Choose a recording first."
    user.enter_text(page.form.recording.line_edit, "nowhere.h5")
    user.click(page.action)
    assert ("no such file" in user.notice_text, page.run_directory, Path("runs").exists()) == (True, None, False)

    user.drop_files("cells.npz")
    user.click(page.action)
    assert "a proxy fitted to cells.npz" in user.notice_text
    assert "a proxy fitted to cells.npz" in page.warning_label.text()
    assert [len(series.x) for series in page.charts.charts[0].plot.series] == [2, 2, 2, 2]
    assert page.charts.charts[2].plot.nonempty_series
    assert window.session.review is None

    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: "out")
    user.click(page.export_button)
    user.answers.append("Replace")
    user.select_option(page.format, "HDF5, .h5")
    user.click(page.export_button)
    assert sorted(path.name for path in Path("out").iterdir()) == ["codes.h5", "reduced.h5", "stimuli.json"]


def test_retina_page_stored_run_opens_without_replacing_fiber_run(user, run, retina_run):
    window = user.open_window(make_quick_retina_lab(), run)
    window.session.preferences.add_recent_run(retina_run)
    runs = user.show_page("Runs")
    runs.run_list.setCurrentRow(0)
    user.select_option(runs.comparison_run, "run")
    assert runs.run_list.item(0).text().startswith("retina\nproxy, bottleneck 4")
    assert runs.charts.charts[0].plot.title == "Correlation by round"
    user.click(runs.activate_button)
    page, movies = window.retina, window.retina.movies
    assert (page.isVisible(), window.session.run_directory) == (True, run)

    movies.slider.setValue(100)
    assert np.array_equal(movies.original.image, np.load("cells.npz")["stimulus"][8100 + 39 + 100])
    user.select_option(movies.round, next(name for number, name in movies.round.options.items() if number == 1))
    assert np.array_equal(movies.reduced.image, page.retina.reduced(1).frames[100])
    user.select_option(movies.cell, movies.cell.options[2])
    raster, rates = (chart.plot.series for chart in movies.charts.charts)
    assert len(raster[0].x) == np.count_nonzero(page.retina.original().trials[..., 2])
    assert np.allclose(raster[2].x, np.flatnonzero(np.load("cells.npz")["spikes"][8139:8944, 2]) / 100)
    assert np.allclose(rates[1].y, 100 * page.retina.reduced(1).rates[:, 2])
    user.click(movies.play_button)
    user.wait_until(lambda: movies.slider.value() > 100)
