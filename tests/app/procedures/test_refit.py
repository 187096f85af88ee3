"""Refitting a model to the stored frames of a run."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from app.cli.application import cli
from app.errors import LabError, Stopped
from app.files.runs.store import Run
from app.lab import Lab
from app.procedures.events import Monitor, Progress
from tests.support.simulated_bench import SimulatedBench, generate_spot_targets


def test_refit_moved_run_needs_no_bench_and_model_is_reused(tmp_path):
    rig = SimulatedBench()
    monitor = Monitor(lambda event: isinstance(event, Progress) and "Fitting" in event.stage and monitor.stop())
    with pytest.raises(Stopped):
        rig.lab().calibrate("run", 240, monitor=monitor)
    shutil.move("run", "copy")
    Path("lab_config.yaml").write_text(
        "bench: {driver: function, function: 'absent:rig', input_shape: [9, 9], full_scale: 1}"
    )
    cli_result = CliRunner().invoke(cli, ["refit", "copy", "--json"])
    result = json.loads(cli_result.stdout)
    assert (cli_result.exit_code, result["frames"], result["emulated"], result["converged"]) == (0, 240, False, True)
    assert "bench" not in Run(tmp_path / "copy").manifest.steps[-1].config
    assert rig.lab().calibrate("copy", 240).already_done
    assert len(rig.masks) == 240
    assert rig.lab().control("copy", generate_spot_targets(3), rounds=1).measured_correlation > 0.98


def test_refit_without_convergence_keeps_previous_model(rig):
    failed_result = Lab().refit("run", model="ggs")
    assert (failed_result.model, failed_result.converged, failed_result.kept) == ("ggs", False, False)
    assert "Too few frames" in failed_result.causes[0]
    result = rig.lab().control("run", generate_spot_targets(3), rounds=1)
    assert (result.model, result.converged) == ("field", True)
    assert rig.lab().calibrate("run", 240).model == "field"


def test_refit_without_usable_frames_raises_and_keeps_manifest(tmp_path):
    with pytest.raises(LabError, match="not a run"):
        Lab().refit("absent")
    rig = SimulatedBench()
    rig.fault = lambda frames: 0 * frames
    rig.lab().calibrate("run", 240)
    original_manifest = (tmp_path / "run/manifest.json").read_bytes()
    with pytest.raises(LabError, match="too few usable frames"):
        Lab().refit("run")
    assert (tmp_path / "run/manifest.json").read_bytes() == original_manifest
