"""Monitor selection and the SLM settings."""

import subprocess
import sys

import pytest
from pydantic import TypeAdapter, ValidationError

from drivers.slm.monitors import DisplayInfo, select_monitor
from drivers.slm.settings import DisplaySettings
from drivers.types import BenchError
from tests.support.paths import REPOSITORY_ROOT

PANEL_SHAPE = (1080, 1920)
DESK = DisplayInfo(0, "eDP-1", 1920, 1080, 0, 0, primary=True)
SLM = DisplayInfo(1, "HDMI-1", 1920, 1080, 1920, 0, primary=False)
OTHER = DisplayInfo(2, "DP-1", 1280, 1024, -1280, 0, primary=False)


@pytest.mark.parametrize(
    ("requested", "expected"), [(None, SLM), (1, SLM), ("HDMI-1", SLM), (0, DESK), ("eDP-1", DESK)]
)
def test_select_monitor_matches_size_index_or_name(requested, expected):
    assert select_monitor([DESK, SLM, OTHER], requested, PANEL_SHAPE) == expected


def test_select_monitor_allows_up_to_eight_extra_columns():
    assert select_monitor([DESK, SLM, OTHER], None, (1024, 1272)) == OTHER
    for shape in [(1024, 1271), (1024, 1281), (1020, 1280)]:
        with pytest.raises(BenchError, match="No monitor is"):
            select_monitor([DESK, SLM, OTHER], None, shape)


@pytest.mark.parametrize(
    ("monitors", "requested", "message"),
    [
        ([DESK], None, "Only the primary"),
        ([DisplayInfo(0, "unmarked", 1920, 1080, 0, 0, primary=False)], None, "Only the primary"),
        ([DESK, DisplayInfo(1, "mirror", 1920, 1080, 0, 0, primary=False)], None, "Only the primary"),
        ([DESK, SLM, DisplayInfo(2, "twin", 1920, 1080, 0, 1080, primary=False)], None, "Several"),
        ([DESK, SLM], 2, "no monitor 2"),
        ([DESK, SLM], "HDMI-2", "no monitor 'HDMI-2'"),
        ([DESK, SLM, OTHER], 2, "2 is not 1920x1080"),
    ],
)
def test_select_monitor_error_lists_monitors(monitors, requested, message):
    with pytest.raises(BenchError, match=message) as error_info:
        select_monitor(monitors, requested, PANEL_SHAPE)
    assert all(
        f'{monitor.index} "{monitor.name}" ({monitor.width_px}x' in str(error_info.value) for monitor in monitors
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"driver": "screen", "monitor": -1},
        {"driver": "screen", "monitor": True},
        {"driver": "screen", "timeout_s": 0},
        {"driver": "slmpy", "python": ""},
        {"driver": "slmpy-remote"},
        {"driver": "slmpy-remote", "host": "localhost", "port": 65536},
        {"driver": "slmpy-remote", "host": "localhost", "compression": "lzma"},
    ],
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(ValidationError):
        TypeAdapter(DisplaySettings).validate_python(settings)


def test_slm_drivers_import_no_gui_toolkit_in_parent_process():
    script = (
        "import sys, drivers.slm.factory; assert 'drivers.slm.window_process.client' not in sys.modules;"
        "import drivers.slm.screen, drivers.slm.slmpy_local; print({'PyQt6', 'wx', 'slmpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, text=True).strip() == "set()"
