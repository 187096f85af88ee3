"""The `fiberpilot` module: its exports, docstrings, reference page, notebook display and import check."""

import importlib
import inspect
import re
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

import fiberpilot
from app.reporting.text.results import describe_result
from fiberpilot import Lab
from tests.support import cli_runner
from tests.support.paths import REPOSITORY_ROOT

LAB_METHODS = {name: method for name, method in inspect.getmembers(Lab, inspect.isfunction) if name[0] != "_"}


def test_reference_page_matches_docstrings():
    generator = runpy.run_path(str(REPOSITORY_ROOT / "docs/generate_api.py"))
    assert generator["PAGE_PATH"].read_text("utf-8") == generator["render_page"](), "Run python docs/generate_api.py"


def test_lab_docstrings_describe_every_parameter_and_result():
    for name, method in LAB_METHODS.items():
        docstring, signature = inspect.getdoc(method), inspect.signature(method)
        documented = re.findall(r"^    \**([a-z_]+): ", docstring, re.MULTILINE)
        assert documented == [parameter for parameter in signature.parameters if parameter != "self"], name
        assert ("Returns:" in docstring) == (signature.return_annotation is not None), name


def test_module_exports_every_result_and_event_type():
    return_types = [inspect.signature(method).return_annotation for method in LAB_METHODS.values()]
    result_types = [result_type for result_type in return_types if hasattr(result_type, "model_fields")]
    assert {value.__name__ for value in (*result_types, *get_args(fiberpilot.Event))} <= set(fiberpilot.__all__)


def test_notebook_display_matches_command_line_text():
    with Lab() as lab:
        result, printed = lab.estimate("run"), []
    result._repr_pretty_(SimpleNamespace(text=printed.append), False)
    assert printed == [describe_result(result)]
    assert "emulator" in repr(lab)


def test_version_option_prints_installed_version():
    result = cli_runner.run_cli("--version")
    assert (result.exit_code, result.stdout) == (0, f"fiberpilot {version('fiberpilot')}\n")


@pytest.mark.parametrize(("name", "file_name"), [("app", "app.py"), ("drivers", "drivers/__init__.py")])
def test_import_with_shadowing_module_names_its_path(monkeypatch, name, file_name):
    Path(file_name).parent.mkdir(exist_ok=True)
    Path(file_name).write_text("raise AssertionError('The shadowing module was executed.')")
    monkeypatch.syspath_prepend(Path.cwd())
    for module_name in (name, "fiberpilot"):
        monkeypatch.delitem(sys.modules, module_name)
    with pytest.raises(ImportError, match=re.escape(f"{Path.cwd() / Path(file_name).parts[0]} shadows")):
        importlib.import_module("fiberpilot")
