"""Import a lab's own code (a bench function or a driver class), and report the exceptions that it raises.

A lab often has a `drivers/`, `models/` or `app.py`, and FiberPilot's packages occupy those names in `sys.modules`.
Swapping `sys.modules` entries around each call would break imports in other threads. Instead, an `__import__` hook
redirects the import statements of all code outside FiberPilot: if a directory on `sys.path` has the requested module,
it is loaded under a private parent package, as in `_external_1a2b3c4d.drivers.camera`. Otherwise the statement gets
FiberPilot's module. Lookups by string (`importlib.import_module`, pickle) are not redirected.
"""

import builtins
import hashlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from drivers.types import BenchError, TerminationRequest

PROJECT_PACKAGES = ("app", "drivers", "models")


def is_import_path(text: str) -> bool:
    """Return whether `text` has the form `module:attribute`, where the module may be dotted but is not a file name."""
    module_name, _, attribute = text.partition(":")
    return not module_name.endswith(".py") and all(map(str.isidentifier, [*module_name.split("."), attribute]))


def import_attribute(import_path: str, config_directory: Path) -> Any:
    """Return the object that `import_path` (`module:attribute`) names, or raise BenchError.

    `config_directory` is searched before `sys.path`. It stays on `sys.path`, because the code may import other modules
    from there when it is called.
    """
    module_name, _, attribute = import_path.partition(":")
    _install_import_hook()
    sys.path[:] = [str(config_directory), *(entry for entry in sys.path if entry != str(config_directory))]
    importlib.invalidate_caches()
    module_name = _redirect_module_name(module_name)
    module_file = config_directory / f"{module_name}.py"
    if module_file.exists() and getattr(sys.modules.get(module_name), "__file__", None) != str(module_file):
        sys.modules.pop(module_name, None)  # imported from another config's directory
    with wrap_external_errors(f"Cannot load {import_path} from {config_directory} or PYTHONPATH"):
        return getattr(importlib.import_module(module_name), attribute)


@contextmanager
def wrap_external_errors(prefix: str) -> Iterator[None]:
    """Convert an exception or `sys.exit` to a BenchError with `prefix`, the cause, and its line in the lab's file."""
    try:
        yield
    except TerminationRequest:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename]
        frames = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parent)]
        line_numbers = [frame.lineno for frame in frames if frame.filename == frames[0].filename]
        location = f" ({Path(frames[0].filename).name}, line {line_numbers[-1]})" if frames else ""
        raise BenchError(f"{prefix}: {type(error).__name__}: {error}{location}") from error


@cache
def _install_import_hook() -> None:
    """Replace `builtins.__import__`, once in a process."""
    original_import = builtins.__import__
    # Once these are in sys.modules, FiberPilot's lazy imports cannot find a lab's package on sys.path instead.
    for package in PROJECT_PACKAGES:
        importlib.import_module(package)

    def import_module(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        importer_package = str(globals.get("__name__")).partition(".")[0] if globals else None
        is_project_code = importer_package in (*PROJECT_PACKAGES, "fiberpilot")
        if level or is_project_code or (new_name := _redirect_module_name(name)) == name:
            return original_import(name, globals, locals, fromlist, level)
        module = original_import(new_name, globals, locals, fromlist, level)
        # Without a fromlist, `module` is the private parent package, but `import drivers.camera` must bind `drivers`.
        return module if fromlist else getattr(module, name.partition(".")[0])

    builtins.__import__ = import_module


def _redirect_module_name(name: str) -> str:
    """Return the private name of a lab's module `name` if it collides with FiberPilot's packages, and else `name`."""
    if name.partition(".")[0] not in PROJECT_PACKAGES:
        return name
    *packages, last_name = name.split(".")
    for directory in (Path(entry).absolute() for entry in sys.path):
        is_project_root = (directory / "drivers" / "machine_state.py").exists()  # of any copy of FiberPilot
        if not is_project_root and PathFinder.find_spec(last_name, [str(directory.joinpath(*packages))]):
            parent_name = f"_external_{hashlib.sha256(os.fsencode(directory)).hexdigest()[:8]}"
            sys.modules.setdefault(parent_name, ModuleType(parent_name)).__path__ = [str(directory)]
            return f"{parent_name}.{name}"
    return name
