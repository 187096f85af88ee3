"""Run the manual's commands and examples as printed, on a small emulated fiber."""

import gzip
import re
import shlex
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from typer.main import get_command

from app.cli.application import cli
from app.lab import Lab
from tests.support.cli_runner import run_cli
from tests.support.paths import REPOSITORY_ROOT
from tests.support.retina_fixtures import make_recording, save_deep_retina
from tests.support.simulated_bench import (
    SimulatedBench,
    create_small_config,
    generate_spot_targets,
    measure_random_probes,
)

PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CHANGELOG.md",
    REPOSITORY_ROOT / "THIRD_PARTY_NOTICES.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]
QUICK_CONFIG = {
    "retina": {"minutes": 0.2, "model_steps": 2, "actor_steps": 1, "rounds": 1},
    "actor": {"steps": 1, "unrolled_steps": 20},
}
QUICK_OPTIONS = {"hold": ["--cycles", "3"], "train": ["--steps", "10"], "prior": ["--steps", "5"]}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text("utf-8"), re.DOTALL)


def run_page_commands(page, allowed=(0,), **config):
    """Run the shell examples of `page`, and return their outputs. A comment may declare a non-zero exit status."""
    Path("lab_config.yaml").write_text(
        create_small_config(QUICK_CONFIG | config).model_dump_json(exclude_unset=True, indent=1)
    )
    printed = []
    for line in re.findall(r"^(?:.*uv run )?fiberpilot (.*)", "".join(read_code_blocks(page, "sh")), re.MULTILINE):
        if (words := shlex.split(line, comments=True)) == ["retina", "demo"]:
            continue  # tests/app/procedures/test_retina.py runs it
        result = run_cli(*words, *(more for word in words[:2] for more in QUICK_OPTIONS.get(word, [])))
        assert result.exit_code in ([3] if "# exits 3" in line else allowed), (line, result.output)
        printed.append(result.stdout)
    return printed


def test_readme_commands_run():
    demo, *_, held = run_page_commands("README.md")
    assert "The figure is" in demo
    assert "Held the image" in held
    assert np.load("masks/masks.npy").shape == (20, 14, 14)


def test_tutorial_commands_run_and_h5py_reads_result():
    printed = "".join(run_page_commands("docs/tutorial.md"))
    for words in ("No findings", "Predicted r", "Projected 6 targets", "first try", "Learned a new deformation"):
        assert words in printed
    assert Path("masks/report.pdf").exists()
    exec(*read_code_blocks("docs/run-directories.md", "python"), names := {})
    assert (names["masks"].shape[1:], names["frames"].shape[1:]) == ((14, 14), (26, 26))


def test_targets_page_examples_run(run):
    shutil.copytree(run, "runs/first")
    images = (255 * generate_spot_targets(3) / generate_spot_targets(3).max()).astype("u1")
    Image.fromarray(images[0]).save("logo.png")
    idx = struct.pack(">4I", 0x803, *images.shape) + images.tobytes()
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx))
    assert "Projected 3 targets" in run_page_commands("docs/targets.md")[0]
    exec(*read_code_blocks("docs/targets.md", "python"), {"lab": Lab()})
    assert Lab.open("runs/first").find_control_result().targets == 12


def test_importing_page_commands_and_script_run():
    rig = SimulatedBench()
    samples = measure_random_probes(rig, 250)
    np.save("levels.npy", np.rint(samples.inputs.numpy()[:240] * 256 / (2 * np.pi)).astype("u1"))
    tifffile.imwrite("frames.tif", samples.outputs.numpy()[:240] + 100, photometric="minisblack")
    np.save("dark.npy", np.full((26, 26), 100))
    np.save("test_masks.npy", samples.inputs.numpy()[240:])
    np.save("matrix.npy", rig.matrix.T)
    run_page_commands("docs/importing.md")
    assert (np.load("predicted.npy").shape, np.load("masks/masks.npy").shape) == ((10, 26, 26), (4, 14, 14))
    exec(*read_code_blocks("docs/importing.md", "python"), names := {})
    assert np.corrcoef(names["predicted"].ravel(), names["measured"].ravel())[0, 1] > 0.98


def test_imaging_page_examples_run():
    frames = measure_random_probes(SimulatedBench(), 100).outputs.numpy()
    np.save("P.npy", frames)
    np.save("Y.npy", frames[:, 10, 12] + frames[:, 15, 9])
    tifffile.imwrite("frames.tif", frames[:5], photometric="minisblack")
    run_page_commands("docs/imaging.md")
    assert np.load("OUT.npz")["mean"].shape == np.load("again.npz")["variance"].shape == (26, 26)
    assert tifffile.imread("clean.tif").shape == (5, 26, 26)


def test_retina_page_examples_run():
    Path("photos").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(255, size=(64, 64), dtype="u1")).save("photos/noise.png")
    save_deep_retina("cells.h5", make_recording(), make_recording(300))
    np.save("movie.npy", make_recording(60)[0])
    run_page_commands("docs/retina.md", (0, 3))  # so few steps need not converge
    assert np.load("out/codes.npy").shape == (60, 9)


def test_dense_networks_page_examples_run():
    brief = {"model": {"steps": 5}, "actor": {"steps": 2}, "control": {"rounds": 1}}
    brief["calibration"] = {"most_frames_per_input": 2}
    assert "1,000 targets" in run_page_commands("docs/paper-networks.md", (0, 3), **brief)[1]


def iter_commands(group=None, path=()):
    group = group or get_command(cli)
    yield path, group
    for name, command in getattr(group, "commands", {}).items():
        yield from iter_commands(command, (*path, name))


def test_documented_commands_and_options_match_cli():
    options = {
        path: {word for item in command.params for word in (*item.opts, *item.secondary_opts) if word.startswith("--")}
        for path, command in iter_commands()
    }
    text = "".join(page.read_text("utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    for line in re.findall(r"^(?:    |uv run )?fiberpilot ([^#\n]*(?:\n {8}\[.*)?)", text, re.MULTILINE):
        words = tuple(line.split())
        path = max((path for path in options if words[: len(path)] == path), key=len)
        assert path or words[0].startswith("-"), line
        assert set(re.findall(r"--[\w-]+", line)) <= options[path] | {"--help"}, line
    named = set(re.findall(r"--[\w-]+", text))
    missing = {word for own in options.values() for word in own if word not in named and f"--no{word[1:]}" not in named}
    assert not missing
    assert not [path for path in options if " ".join(path) not in text]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / name if name else page
        assert path.exists(), name
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", item.lower()).replace(" ", "-") for item in headings], (
            anchor
        )
    indexes = "".join((REPOSITORY_ROOT / name).read_text("utf-8") for name in ("README.md", "docs/performance.md"))
    assert page.parent == REPOSITORY_ROOT or f"{page.name})" in indexes


EXTENSION_SCRIPT = """
import pathlib, sys, types, numpy as np
from PyQt6.QtWidgets import QApplication
from app.config import Config
from app.gui.main_window import MainWindow
from app.lab import Lab
from drivers.camera.base import Camera
from drivers.registry import open_device

device = types.SimpleNamespace(exposure_s=0.01, snap=lambda: np.full((9, 9), 7))
sys.modules["acme"] = types.SimpleNamespace(Device=lambda index: device)
camera = {"driver": "acme_camera:AcmeSettings", "index": 0}
bench = {"driver": "devices", "input_shape": [9, 9], "panel": {"preset": "hamamatsu"}, "camera": camera}
print(open_device(Config(bench=bench).bench.camera, Camera, pathlib.Path.cwd()).grab_frame().sum())

lab = Lab()
print(lab.calibrate("run", 300, model="extended").model, lab.control("run", "digits:2", rounds=1).converged)
application, window = QApplication([]), MainWindow(lab)
window.show_page("Snapshot")
window.snapshot.action.click()
while window.session.active_step:
    application.processEvents()
print(window.snapshot.view.image.shape, "extended" in window.calibrate.model.options)
window.release_resources()
"""


def test_architecture_examples_add_camera_model_and_page():
    for package in ("app", "drivers", "models"):
        shutil.copytree(REPOSITORY_ROOT / package, package)
    shutil.copy(REPOSITORY_ROOT / "fiberpilot.py", ".")
    for example in read_code_blocks("docs/architecture.md", "python"):
        Path(example.split()[1]).write_text(example, "utf-8")
    model, page = re.findall(r"`:\n\n    (.*)", (REPOSITORY_ROOT / "docs/architecture.md").read_text("utf-8"))
    for name, pattern, replacement in (
        ("app/config/model_registry.py", r"MODELS = _ModelRegistry\(", rf"\g<0>{model}"),
        ("app/gui/main_window.py", "DEFAULT_WINDOW_SIZE = ", r"from app.gui.pages.snapshot import SnapshotPage\n\g<0>"),
        ("app/gui/main_window.py", r"self.imaging = .*", rf"\g<0>; {page}"),
    ):
        Path(name).write_text(re.sub(pattern, replacement, Path(name).read_text("utf-8"), count=1), "utf-8")
    shutil.copy(REPOSITORY_ROOT / "tests/data/run-v7/lab_config.yaml", ".")
    result = subprocess.run([sys.executable, "-c", EXTENSION_SCRIPT], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["567", "extended True", "(11, 12) True"], result.stderr
