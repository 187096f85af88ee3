"""The fixtures and settings of every test. conftest.py loads them in each process that runs tests."""

import os
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from threadpoolctl import threadpool_limits

from app.lab import Lab
from tests.support.device_bench import instruments, table  # noqa: F401
from tests.support.retina_fixtures import make_quick_retina_lab, make_recording
from tests.support.simulated_bench import SimulatedBench, create_small_config, generate_spot_targets

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core
    torch.set_num_threads(1)
    threadpool_limits(1)
    os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / ".data"))  # the GUI's persistent state
    monkeypatch.setenv("FIBERPILOT_LOCK_DIRECTORY", f"{tmp_path}-locks")
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test simulates a power failure


def create_shared_directory(tmp_path_factory, name, write_files):
    """Return the directory `name`, which `write_files(directory)` fills once for all xdist workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with FileLock(root / f"{name}.lock"):
        if not (root / name).exists():
            write_files(directory := tmp_path_factory.mktemp(name))
            directory.rename(root / name)
    return root / name


@pytest.fixture(scope="session")
def _finished_run(tmp_path_factory):
    def write_run(directory):
        with Lab(create_small_config()) as lab:
            lab.calibrate(directory / "run", 240)
            lab.control(directory / "run", generate_spot_targets(5))

    return create_shared_directory(tmp_path_factory, "finished", write_run) / "run"


@pytest.fixture
def run(_finished_run, tmp_path):
    """A run of the small emulator: calibrated in step 1, with five targets in step 2."""
    return shutil.copytree(_finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def _rig_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("rig") / "run"
    SimulatedBench().lab().calibrate(run, 240)
    return run


@pytest.fixture
def rig(_rig_run, tmp_path):
    """A simulated bench whose calibration is in the directory `run`."""
    shutil.copytree(_rig_run, tmp_path / "run")
    return SimulatedBench()


@pytest.fixture
def user(qtbot, monkeypatch):
    from tests.support.gui_driver import GuiDriver  # imported lazily, because a GPU server may have no Qt

    yield (user := GuiDriver(qtbot, monkeypatch))
    for window in user.windows:
        window.release_resources()
        window.close()
    assert not user.answers


@pytest.fixture(scope="session")
def _retina_run(tmp_path_factory):
    def write_run(directory):
        stimulus, spikes, _ = make_recording(9000)
        np.savez(directory / "cells.npz", stimulus=stimulus, spikes=spikes)
        make_quick_retina_lab().retina(directory / "retina", recording=directory / "cells.npz")

    return create_shared_directory(tmp_path_factory, "retina", write_run)


@pytest.fixture
def retina_run(_retina_run, tmp_path):
    """Two rounds on a proxy of the recording `cells.npz`, which is in the run's parent directory."""
    return shutil.copytree(_retina_run, tmp_path, dirs_exist_ok=True) / "retina"
