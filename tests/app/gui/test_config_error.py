"""The window with a config file that cannot be loaded."""

from pathlib import Path

import pytest

from app.errors import LabError
from app.gui.window_lab import create_window_lab

CONFIG_PATH = Path("lab_config.yaml")
VALID_CONFIG = "bench:\n  driver: function\n  function: rig:measure\n  input_shape: [4, 4]\n  full_scale: 255\n"


@pytest.mark.parametrize(
    "text",
    [VALID_CONFIG.replace("  full", "\tfull"), VALID_CONFIG.replace("255", "many"), "", "\0\1", "bench: [1"],
    ids=range(5),
)
def test_window_lab_invalid_config_opens_no_bench_and_writes_nothing(text):
    CONFIG_PATH.write_text(text)
    lab = create_window_lab()
    assert "lab_config.yaml" in lab.config_error
    for action in (lab.connect, lab.save, lambda: lab.calibrate("run"), lambda: lab.estimate("run")):
        with pytest.raises(LabError, match="There is no bench"):
            action()
    assert (list(Path().iterdir()), CONFIG_PATH.read_text()) == ([CONFIG_PATH], text)


def test_window_lab_missing_config_raises():
    with pytest.raises(LabError, match="There is no config file"):
        create_window_lab("typo.yaml")


def test_config_banner_invalid_config_shows_error_until_reload(user):
    CONFIG_PATH.write_text(VALID_CONFIG.replace("  full", "\tfull"))
    window = user.open_window(create_window_lab())
    assert window.config_banner.isVisible()
    assert "line 5 is indented with a tab" in window.config_banner.text()
    assert window.windowTitle() == "FiberPilot (no bench)"
    assert not any(
        [window.top_bar.bench_label.isVisible(), window.setup.form.isVisible(), window.setup.save_button.isEnabled()]
    )

    CONFIG_PATH.write_text(VALID_CONFIG.replace("255", "many"))
    user.click(window.setup.reload_button)
    assert "full_scale is 'many'" in window.config_banner.text()

    CONFIG_PATH.write_text(VALID_CONFIG + "control: {placement: frame}\n")
    user.click(window.setup.reload_button)
    assert (window.config_banner.isVisible(), window.setup.form.isVisible()) == (False, True)
    assert (window.setup.form.get_settings()["function"], window.session.placement) == ("rig:measure", "frame")
    assert not window.session.lab.unsaved
