"""z in physical units: its values, its summary, and its charts in the Calibrate page."""

from pathlib import Path

import numpy as np
import pytest

from app.lab import Lab
from app.reporting.text.results import describe_result
from tests.support.simulated_bench import create_faulty_config


def get_visible_series(page):
    charts = (chart for chart in page.latent_charts.charts if chart.isVisible())
    return {series.name: series.y for chart in charts for series in chart.plot.series}


def test_calibrate_page_jitter_is_plotted_in_camera_pixels_and_restored(user):
    camera = {"jitter_px": 0.6, "frame_shape": [78, 78]}  # the Model bins these frames
    lab = Lab(create_faulty_config(camera=camera, launch={"laser_noise": 0.1}))
    window = user.open_window(lab)
    page = user.show_page("Calibrate")
    assert not page.latent_charts.widget.isVisible()
    page.frames.setValue(260)
    user.click(page.action)
    user.wait_until(page.latent_charts.widget.isVisible)
    series, result = get_visible_series(page), window.session.calibration
    assert [np.std(series["shift y"]), np.std(series["shift x"])] == pytest.approx([0.6, 0.6], rel=0.15)
    assert 5 < np.std(series["gain"]) < 15  # the matrix absorbs part of the gain of the frames that it is fitted to
    assert [item.name for item in result.unsteady] == ["gain", "shift y", "shift x"]
    assert f"shift x {result.unsteady[2].spread:.2f} px" in describe_result(result)

    directory = window.session.run_directory
    window.session.open_run(Path("empty"))
    assert not page.latent_charts.widget.isVisible()
    window.session.open_run(directory)
    user.wait_until(page.latent_charts.widget.isVisible)
    assert get_visible_series(page) == series

    (path := directory / "step-001" / "latent-trace.h5").write_bytes(b"corrupt")
    assert Lab.open(directory).read_latent_trace() is None
    path.unlink()  # as in an older run
    assert Lab.open(directory).read_latent_trace() is None


def test_calibrate_steady_bench_lists_nothing_as_unsteady():
    result = Lab(create_faulty_config()).calibrate("run")
    assert (result.converged, result.unsteady) == (True, [])
    assert "gain" in Lab.open("run").read_latent_trace().get_variables()
