"""The `slmpy` driver: a slmPy window on the monitor that is the SLM, run by an interpreter that has slmPy."""

import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

from drivers.slm.settings import SlmpySettings
from drivers.slm.window_process.client import WindowProcess, WindowSLM
from drivers.types import BenchError, Shape

_WINDOW_SCRIPT = "wx_window.py"


def open_slmpy(settings: SlmpySettings, shape: Shape, config_directory: Path) -> WindowSLM:
    """Open the window for a panel of `shape`. A relative `settings.python` starts from `config_directory`."""
    python = _find_interpreter(settings.python, config_directory) if settings.python else sys.executable
    # Listing monitors uses its own process: it needs a wx.App, and slmPy must create the only one in its process.
    with closing(WindowProcess(python, _WINDOW_SCRIPT)) as process:
        monitors = process.list_monitors(settings.start_timeout_s)
    return WindowSLM(python, _WINDOW_SCRIPT, settings, shape, monitors)


def _find_interpreter(name: str, config_directory: Path) -> str:
    # Symbolic links are not resolved, because a virtual environment's python links to the base interpreter.
    path = config_directory.absolute() / os.path.expanduser(name)  # noqa: PTH111 (Path raises on an unknown ~user)
    interpreter = shutil.which(str(path)) or (shutil.which(name) if Path(name).name == name else None)
    if interpreter is None:
        raise BenchError(f"There is no program {name}. Set `python` to the interpreter that has slmPy.")
    return interpreter
