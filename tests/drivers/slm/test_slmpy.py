"""The `slmpy` driver, on the fake slmPy and wx, and on the real ones if installed."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest

from drivers.slm.window_process import server
from drivers.types import BenchError
from tests.support.slm_fixtures import (
    REAL_PYTHON,
    SHAPE,
    FakeSlmpy,
    list_window_processes,
    needs_programs,
    needs_slmpy,
    needs_xorg,
    open_test_slm,
)
from tests.support.virtual_desktop import XorgDesktop, convert_to_rgb24, dual_output_desktop, generate_noise, wait_until

IMAGE = generate_noise(SHAPE)
WINDOW_PROCESS_DIRECTORY = Path(server.__file__).parent
INSTALL_COMMAND_PATTERN = r"pip install git\+https://github.com/wavefrontshaping/slmPy"


def test_window_on_wrong_monitor_moves_without_flicker(tmp_path):
    fake = FakeSlmpy(tmp_path, "misplaced")
    with open_test_slm("slmpy", fake.env, shape=(90, 142), monitor="SLM") as slm:
        slm.show_image(IMAGE[:, :142])
    assert np.array_equal(fake.read_pixels(), convert_to_rgb24(np.pad(IMAGE[:, :142], [(0, 0), (0, 8)])))
    assert not (tmp_path / "flashed").exists()


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        ("stuck", {}, r"64x48 at \(0, 0\), and will not move to monitor 1"),
        (None, {"monitor": 2}, r'no monitor 2.*1 "SLM" \(150x90\)'),
        ("raises", {}, "ValueError: Invalid monitor"),
        ("hangs", {"start_timeout_s": 1}, "did not start within 1 s"),
    ],
    ids=["stuck", "absent", "raises", "hangs"],
)
def test_open_with_window_failure_raises(tmp_path, fault, settings, message):
    with pytest.raises(BenchError, match=message):
        open_test_slm("slmpy", FakeSlmpy(tmp_path, fault).env, **settings)
    assert not list_window_processes()


def test_resized_monitor_hides_window_and_raises(tmp_path):
    fake = FakeSlmpy(tmp_path)
    with open_test_slm("slmpy", fake.env) as slm:
        fake.configure_desktop((60, 100))
        assert wait_until((tmp_path / "hidden").exists)
        with pytest.raises(BenchError, match="unplugged, added or resized"):
            slm.show_image(IMAGE)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class ModularityOptimizer: ...", "on PyPI is unrelated"),
        ("raise ImportError('The wxPython module is required')", "cannot load slmPy .The wxPython module"),
    ],
    ids=["unrelated", "no-wx"],
)
def test_open_with_wrong_installation_raises_with_install_advice(tmp_path, source, message):
    (tmp_path / "slmpy.py").write_text(source)
    with pytest.raises(BenchError, match=f"{message}.*{INSTALL_COMMAND_PATTERN}"):
        open_test_slm("slmpy", {"PYTHONPATH": str(tmp_path)})


def test_driver_directory_shadows_no_user_module(tmp_path):
    fake = FakeSlmpy(tmp_path)
    (tmp_path / "settings.py").write_text("IS_USER_MODULE = True")
    with (tmp_path / "slmpy.py").open("a") as module:
        module.write("from settings import IS_USER_MODULE\n")
    with pytest.raises(BenchError, match="no monitor 2"):  # so slmpy was imported
        open_test_slm("slmpy", fake.env, monitor=2)


@pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script")
def test_interpreter_path_is_relative_to_config_directory(tmp_path):
    fake = FakeSlmpy(tmp_path)
    python = tmp_path / "my lab" / "env" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\necho Welcome\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    with open_test_slm("slmpy", python="env/python", directory=tmp_path / "my lab") as slm:
        slm.show_image(IMAGE)
    assert np.array_equal(fake.read_pixels(), convert_to_rgb24(IMAGE))
    with pytest.raises(BenchError, match="no program env/python"):
        open_test_slm("slmpy", python="env/python", directory=tmp_path)


@pytest.mark.parametrize("script", ["server.py", "wx_window.py"])
def test_child_scripts_are_standalone_and_parse_on_python_3_8(script):
    nodes = list(
        ast.walk(ast.parse((WINDOW_PROCESS_DIRECTORY / script).read_text(encoding="utf-8"), feature_version=(3, 8)))
    )
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in imported} <= {*sys.stdlib_module_names, "numpy", "slmpy", "wx"}


@needs_slmpy
@needs_xorg
@needs_programs("openbox")
def test_real_slmpy_uses_second_output_and_detects_its_removal():
    image = generate_noise(XorgDesktop.SHAPE)
    with (
        dual_output_desktop() as desktop,
        desktop.window_manager(),
        open_test_slm("slmpy", desktop.env, shape=XorgDesktop.SHAPE, python=REAL_PYTHON) as slm,
    ):
        slm.show_image(image)
        assert np.array_equal(desktop.read_pixels(), convert_to_rgb24(image))
        desktop.configure_slm_output("--off")
        with pytest.raises(BenchError, match="unplugged"):
            wait_until(lambda: slm.show_image(image))
