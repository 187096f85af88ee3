"""Every name that users' programs and stored files depend on. A name may be added, but never removed or changed.

`public_contract.json` lists them. To add a release's new names, run this file with UPDATE_PUBLIC_CONTRACT=1.
"""

import importlib
import inspect
import json
import os
from pathlib import Path
from typing import get_args

import h5py
import safetensors.numpy
from pydantic import BaseModel
from typer.main import get_command

from app.cli.application import cli
from app.files.runs.manifest import Manifest
from app.reporting.text.results import Result
from fiberpilot import Config, Lab
from tests.support.simulated_bench import create_small_config, generate_spot_targets

CONTRACT_PATH = Path(__file__).parent / "public_contract.json"
DOCUMENTED_IMPORTS = {
    "fiberpilot": "Lab Config Monitor LabError MovedError Stopped BenchError",
    "app.lab": "Lab",
    "app.config": "Config",
    "app.errors": "LabError MovedError Stopped",
    "app.files.layout": "Layout",
    "app.files.targets": "load_targets",
    "app.procedures.events": "Monitor Progress Loss Exposed Validated Repeated Corrected Linked Replacing "
    "RoundFinished Played Cycle Note Place",
    "drivers.types": "BenchError",
    "models.inverse.convolutional": "Design Network",
    "models.inverse.dictionary": "Autoencoder Coding",
    "models.inverse.operators": "CosineRows Dense",
    "models.inverse.proximal": "dense_and_sparse grouped lasso",
    "models.inverse.sparse_bayes": "sparse_bayes",
    "models.inverse.unrolling": "Latent fit",
}


def list_commands(command, prefix="fiberpilot"):
    """Yield the full name of `command`, of its long options, and of those of its subcommands."""
    yield prefix
    for parameter in command.params:
        yield from (f"{prefix} {name}" for name in (*parameter.opts, *parameter.secondary_opts) if name[:2] == "--")
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_commands(subcommand, f"{prefix} {name}")


def list_keys(annotation, prefix=""):
    """Yield the dotted path of every serialized field of a pydantic type."""
    for argument in get_args(annotation):
        yield from list_keys(argument, prefix)
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (path := f"{prefix}{field.alias or name}")
            yield from list_keys(field.annotation, f"{path}.")
    else:
        yield from (f"{prefix}{name}" for name in getattr(annotation, "__dataclass_fields__", ()))


def list_python_names():
    """Yield each documented import, with its parameters, and the parameters of each public method of Lab."""
    objects = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module, names in DOCUMENTED_IMPORTS.items()
        for name in names.split()
    }
    objects |= {f"Lab.{name}": member for name, member in inspect.getmembers(Lab) if not name.startswith("_")}
    for name, member in objects.items():
        yield name
        if callable(member) and not (inspect.isclass(member) and issubclass(member, BaseException)):
            yield from (f"{name}({parameter})" for parameter in inspect.signature(member).parameters)


def list_stored_keys(run):
    """Yield the key of each array in the safetensors and HDF5 files of `run`, prefixed with the file type."""
    for path in run.glob("step-*/*"):
        file_type = path.stem.rstrip("-0123456789")
        if path.suffix == ".safetensors":
            yield from (f"{file_type}:{key}" for key in safetensors.numpy.load_file(path))
        elif path.suffix == ".h5":
            with h5py.File(path) as file:
                file.visit((keys := []).append)
            yield from (f"{file_type}:{key}" for key in keys)


def test_public_names_and_stored_keys_are_unchanged(run):
    with Lab(create_small_config()) as lab:
        lab.measure_sample(run, 40, method="ridge")
        lab.bend(1)
        lab.hold(run, generate_spot_targets(1), cycles=1)
    result_types = [*get_args(Result), *(subclass for base in get_args(Result) for subclass in base.__subclasses__())]
    actual = {
        "commands": set(list_commands(get_command(cli))),
        "config keys": set(list_keys(Config)),
        "result fields": {key for result in result_types for key in list_keys(result, f"{result.__name__}:")},
        "python names": set(list_python_names()),
        "manifest keys": set(list_keys(Manifest)),
        "stored arrays": set(list_stored_keys(run)),
    }
    expected = json.loads(CONTRACT_PATH.read_text("utf-8"))
    assert {group: missing for group, names in expected.items() if (missing := set(names) - actual[group])} == {}
    if os.environ.get("UPDATE_PUBLIC_CONTRACT"):
        CONTRACT_PATH.write_text(json.dumps({group: sorted(names) for group, names in actual.items()}, indent=0) + "\n")
