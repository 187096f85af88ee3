"""The command line: exit statuses, output streams, error messages and lazy imports."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from app.files.targets import load_targets
from app.services import process
from tests.support.cli_runner import run_cli
from tests.support.paths import REPOSITORY_ROOT
from tests.support.simulated_bench import create_small_config, generate_spot_targets

CLI_COMMAND = [sys.executable, "-c", "from app.cli import main; main()"]


@pytest.fixture
def _small_config_file():
    Path("lab_config.yaml").write_text(create_small_config().model_dump_json())


@pytest.mark.usefixtures("_small_config_file")
def test_cli_calibrate_control_export_writes_masks():
    np.save("targets.npy", generate_spot_targets(5))
    calibrated = run_cli("calibrate", "run [a]", "--frames", "240", "--json")
    assert (calibrated.exit_code, json.loads(calibrated.stdout)["frames"]) == (0, 240)
    assert " left" in calibrated.stderr
    controlled = run_cli("control", "run [a]", "targets.npy", "--rounds", "1")
    assert controlled.exit_code == 0
    assert re.search(r"measured r = 0\.9.*predicted r = 0\.9.*emulator, not a bench", controlled.stdout, re.DOTALL)
    assert run_cli("export", "run [a]", "out", "--format", "npy").exit_code == 0
    assert np.load("out/masks.npy").shape == (5, 14, 14)


def test_demo_with_configured_bench_uses_emulator():
    Path("lab_config.yaml").write_text(
        "bench: {driver: function, function: 'no:no', input_shape: [9, 9], full_scale: 9}"
    )
    result = json.loads(run_cli("demo", "--json").stdout)
    assert result["emulated"]
    assert result["calibration"]["frames_per_input"] <= 1.6
    assert result["control"]["measured_correlation"] >= 0.98
    with Image.open(result["picture"]) as image:
        assert image.width > image.height > 300
    assert run_cli("demo", "--config", "lab_config.yaml").exit_code == 2
    failed = run_cli("calibrate", "run")
    assert (failed.exit_code, Path("run").exists()) == (2, False)
    assert "Cannot load no:no" in failed.stderr


@pytest.mark.usefixtures("_small_config_file")
def test_step_without_convergence_exits_3():
    for arguments in (["calibrate", "run", "--frames", "50"], ["control", "run", "digits:2", "--rounds", "1"]):
        result = run_cli(*arguments)
        assert result.exit_code == 3
        assert "did not converge" in result.stdout


@pytest.mark.usefixtures("_small_config_file", "run")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("calibrate run --config no.yaml", "no config file no.yaml"),
        ("--config lab_config.yaml calibrate run", "follows the command"),
        ("control nowhere digits", "not a run"),
        ("control run lab_config.yaml", "Cannot read the target"),
        ("control run digits:0", "1 to 1000"),
        ("control run digits --rounds 0", "rounds is 0"),
        ("control run digits --placement middle", "'core' or 'frame'"),
        ("hold run digits:1 --scale 0", "scale"),
        ("export run out --format xls", "npy, mat, h5, png, bmp, csv"),
        ("export run lab_config.yaml", "Cannot write"),
    ],
)
def test_command_with_invalid_input_exits_2_with_one_message(line, message):
    result = run_cli(*line.split())
    assert (result.exit_code, result.stdout, result.stderr.count("Error:")) == (2, "", 1)
    assert message in result.stderr


def test_help_and_export_import_neither_torch_nor_qt(run):
    script = (
        "import sys; from app.cli.application import cli\n"
        "for arguments in (['--help'], ['export', 'run', 'out']): cli(arguments, standalone_mode=False)\n"
        "sys.exit(bool({'torch', 'PyQt6'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
    assert Path("out/masks.npy").exists()


def test_json_output_with_printing_bench_function_stays_valid():
    Path("loud.py").write_text("import os\ndef measure(masks): print('python'); os.write(1, b'library'); 1 / 0")
    Path("lab_config.yaml").write_text(
        "bench: {driver: function, function: 'loud:measure', input_shape: [9, 9], full_scale: 9}"
    )
    command = [*CLI_COMMAND, "calibrate", "run", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "(loud.py, line 2)" in json.loads(result.stdout)["error"]
    assert "library" in result.stderr


@pytest.mark.usefixtures("run")
def test_wildcard_argument_expands_unless_file_exists():
    for name in ("a10", "a2", "a[2]", "b"):
        np.save(name, generate_spot_targets(1)[0])

    def load_target_names(*sources):
        return [target.name for target in load_targets(sources).targets]

    assert load_target_names("a*.npy") == ["a2.npy", "a10.npy", "a[2].npy"]
    assert load_target_names("a[2].npy", "a[?].npy") == ["a[2].npy"] * 2
    assert len(json.loads(run_cli("show", "r?n", "--json").stdout)["runs"]) == 1
    assert "no target file c*.npy" in run_cli("preview", "run", "c*.npy").stderr


def test_console_close_event_interrupts_step_and_waits(monkeypatch):
    calls = []
    monkeypatch.setattr(process.signal, "raise_signal", calls.append)
    monkeypatch.setattr(process.time, "sleep", calls.append)
    assert [process.handle_console_event(event) for event in (0, 1, 2)] == [False, False, True]
    assert calls == [signal.SIGINT, process.CONSOLE_CLOSE_TIMEOUT_S]


def test_usage_error_with_json_option_prints_json():
    command = [*CLI_COMMAND, "calibrate", "run", "--json", "--frames", "x"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "--frames" in json.loads(result.stdout)["error"]) == (2, True)


@pytest.mark.usefixtures("_small_config_file")
def test_scripting_page_example_exports_masks(capsys):
    page = (REPOSITORY_ROOT / "docs/scripting.md").read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert np.load("masks/masks.npy").shape == (6, 14, 14)
    assert "measured 0.9" in capsys.readouterr().out
