"""After a kill, device fault or storage fault, a step reports the cause, keeps its data and can be resumed."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from app import atomic
from app.cli.runner import run_step
from app.errors import LabError, Stopped
from app.files import resource_limits
from app.files.runs.acquisitions import read_exposure_pairs
from app.files.runs.manifest import ControlStep
from app.files.runs.store import Run
from app.lab import Lab
from app.procedures.acquisition.frame_source import MAX_CALL_FRAMES
from app.procedures.events import Monitor, RoundFinished
from app.reporting.text.results import describe_result
from drivers.types import BenchError
from tests.support.simulated_bench import (
    MINIMAL_TRAINING_SETTINGS,
    SimulatedBench,
    create_small_config,
    generate_spot_targets,
)

TARGETS = generate_spot_targets(100)
CHECK_FRAME_COUNT = 9  # frames acquired before the first control round
LATE_FAILURE_FRAME = CHECK_FRAME_COUNT + len(TARGETS) - MAX_CALL_FRAMES  # the last that a call is certain to follow
MAX_RESUME_FRAME_COUNT = 3  # additional frames acquired when resuming


def snapshot_run_before_writes(monkeypatch, rig, run_procedure, write_indices):
    """Simulate a kill: return (copy of the run, acquired frame count) at each fsync call in `write_indices`."""
    snapshots, write_counter = [], itertools.count()

    def copy_run(_):
        if (index := next(write_counter)) in write_indices:
            snapshots.append((shutil.copytree("run", f"killed-{index}"), len(rig.masks)))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_run)
        run_procedure()
    assert len(snapshots) == len(write_indices)
    return snapshots


def inject_fault_after(rig, frame_count, fault):
    rig.fault = lambda frames: fault(frames) if len(rig.masks) >= frame_count else frames


def run_control(rig, targets=TARGETS, run="run", **options):
    return rig.lab().control(run, targets, **{"rounds": 1} | options)


def interrupt_control(rig, failure_frame=CHECK_FRAME_COUNT + 60):
    inject_fault_after(rig, failure_frame, lambda frames: 1 / 0)
    with pytest.raises(BenchError):
        run_control(rig)
    rig.fault = lambda frames: frames


def test_calibrate_after_kill_acquires_only_remaining_frames(monkeypatch):
    rig = SimulatedBench()
    for run, acquired_count in snapshot_run_before_writes(
        monkeypatch, rig, lambda: rig.lab().calibrate("run", 240), (0, 4, 9, 12)
    ):
        rig.masks.clear()
        assert rig.lab().calibrate(run, 240).converged
        assert len(rig.masks) <= 240 - acquired_count + 64
        assert not list(Path(run).rglob("*.tmp"))


def test_control_after_kill_acquires_only_remaining_frames(rig, monkeypatch):
    options = {"rounds": 2, "goal": 1}
    for run, acquired_count in snapshot_run_before_writes(
        monkeypatch, rig, lambda: run_control(rig, **options), (1, 8, 14, 17)
    ):
        rig.masks.clear()
        result = run_control(rig, run=run, **options)
        assert 0 <= result.resumed_frames + len(rig.masks) - CHECK_FRAME_COUNT - 200 <= MAX_RESUME_FRAME_COUNT
        assert result.resumed_frames >= acquired_count - CHECK_FRAME_COUNT - 64
        assert rig.true_r(Path(run), Path(f"{run}-out")) > 0.98
        reader = Lab.open(run)
        step, _ = reader.control()
        assert np.array_equal(reader.shot(step, 1, 7).mask, reader.read_round_masks(step, 1)[7])


def test_hold_after_kill_keeps_logged_cycles(rig, monkeypatch):
    monkeypatch.setattr("app.procedures.stabilization.hold.MAX_BLOCK_S", 0)

    def copy_run(frames):
        if len(rig.masks) == 8 + 140:
            shutil.copytree("run", "killed")
        return frames

    rig.fault = copy_run
    assert rig.lab().hold("run", TARGETS[0], cycles=150, rate_hz=1e4).cycles == len(Lab.open("run").log().cycles) == 150
    reader = Lab.open("killed")
    assert 140 - 64 <= len(reader.log().cycles) == reader.hold_steps[0].result.cycles <= 140
    assert reader.hold_steps[0].result.ended == "interrupted"
    assert rig.lab().hold("killed", TARGETS[0], cycles=2).converged


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda frames: 1 / 0, "measure failed"),
        (lambda frames: frames * np.nan, "NaN"),
        (lambda frames: frames * 0, "light has gone out"),
        (lambda frames: frames[:, :20], r"shape \(20, 26\), but this run's are \(26, 26\)"),
    ],
)
def test_control_after_camera_fault_resumes_without_faulty_frames(rig, fault, message):
    inject_fault_after(rig, CHECK_FRAME_COUNT + 60, fault)
    with pytest.raises(BenchError, match=message):
        run_control(rig)
    rig.fault = lambda frames: frames
    result = run_control(rig)
    assert 60 <= result.resumed_frames < 100
    assert 1 <= result.resumed_frames + result.frames - CHECK_FRAME_COUNT - 100 <= MAX_RESUME_FRAME_COUNT
    assert "resumed an interrupted step" in describe_result(result)
    reader = Lab.open("run")
    assert reader.scores(reader.control()[0], 1)["measured_correlation"].min() > 0.95


def test_control_resumes_after_repeated_interruptions_but_not_after_completion(rig):
    interrupt_control(rig, CHECK_FRAME_COUNT + 30)
    interrupt_control(rig, len(rig.masks))  # during the fiber check
    interrupt_control(rig, len(rig.masks) + CHECK_FRAME_COUNT + MAX_RESUME_FRAME_COUNT + 30)
    assert run_control(rig).resumed_frames >= 60
    assert Run(Path("run")).list_steps(ControlStep)[-1].resumes == [2, 4]
    assert run_control(rig).resumed_frames == 0


def test_control_changed_targets_settings_or_fiber_does_not_resume(rig):
    interrupt_control(rig)
    for index, options in enumerate([{"targets": TARGETS[::-1]}, {"light_weight": 0.1}, {"resume": False}]):
        assert run_control(rig, run=shutil.copytree("run", f"other-{index}"), **options).resumed_frames == 0
    assert run_control(rig, run=shutil.copytree("run", "longer"), rounds=2, goal=0.5).resumed_frames > 0
    rig.bend(0.33)  # below the speckle test's movement threshold
    result = run_control(rig)
    assert (result.resumed_frames, result.likeness > 0.9) == (0, True)
    assert result.measured_correlation == pytest.approx(rig.true_r(Path("run"), Path("out")), abs=0.004)
    assert any("was not resumed" in warning for warning in result.warnings)


def test_control_transient_fiber_movement_does_not_resume(rig):
    rig.path = lambda frame_count: float(frame_count > CHECK_FRAME_COUNT + 10)
    interrupt_control(rig, LATE_FAILURE_FRAME)
    rig.path = None
    rig.bend(0)
    result = run_control(rig)
    assert (result.resumed_frames, result.measured_correlation > 0.98) == (0, True)


def test_control_frames_discarded_by_resume_false_are_not_resumed_later(rig):
    interrupt_control(rig)
    inject_fault_after(rig, 0, lambda frames: 1 / 0)
    with pytest.raises(BenchError):
        run_control(rig, resume=False)
    rig.fault = lambda frames: frames
    assert run_control(rig).resumed_frames == 0


def test_control_dense_actor_resumes_from_finished_rounds():
    lab = Lab(create_small_config({"model": {"steps": 30}, "actor": MINIMAL_TRAINING_SETTINGS["actor"]}))
    lab.calibrate("run", 300, model="dense")
    monitor = Monitor(lambda event: isinstance(event, RoundFinished) and monitor.stop())
    with pytest.raises(Stopped):
        lab.control("run", TARGETS[:5], rounds=2, goal=1, monitor=monitor)
    result = lab.control("run", TARGETS[:5], rounds=2, goal=1)
    assert (result.resumed_frames, len(result.rounds)) == (5, 2)
    original_weights, resumed_weights = (
        Path(f"run/step-00{step}/actor-001.safetensors").read_bytes() for step in (2, 3)
    )
    assert original_weights == resumed_weights


def truncate_file(path):
    path.write_bytes(truncated_bytes := path.read_bytes()[:3000])
    return truncated_bytes


@pytest.mark.parametrize("block_index", [1, 4, 6])
def test_calibrate_truncated_block_is_reported_and_skipped(rig, block_index):
    truncated_bytes = truncate_file(path := Path(f"run/step-001/frames-{block_index:06}.h5"))
    result = rig.lab().calibrate("run", 300)
    assert (result.converged, result.frames) == (True, 300)
    assert f"Warning: {path} is corrupt, so its frames are left out." in describe_result(result)
    assert path.read_bytes() == truncated_bytes


def test_control_truncated_block_reacquires_only_that_block(rig):
    interrupt_control(rig, LATE_FAILURE_FRAME)
    *intact_headers, last_header = Run(Path("run")).list_target_headers(Run(Path("run")).list_steps(ControlStep)[0])
    truncate_file(last_header.path)
    result = run_control(rig)
    assert result.resumed_frames == sum(len(header.index) for header in intact_headers) > 0
    assert result.warnings == [f"{last_header.path} is corrupt, so its frames are left out."]


def test_corrupt_deformation_or_model_file_is_rebuilt_by_recover_or_refit(rig):
    rig.bend(1)
    rig.lab().recover("run")
    truncate_file(Path("run/step-002/shape-001.safetensors"))
    with pytest.raises(LabError, match=r"shape-001\.safetensors is missing or corrupt.*Recover the run"):
        Lab.export("run", "out", what="matrix")
    result = rig.lab().recover("run")
    assert result.outcome == "learned"
    assert "shape-001.safetensors is missing or corrupt" in result.warnings[0]
    truncate_file(Path("run/step-001/model.safetensors"))
    with pytest.raises(LabError, match="Refit the run"):
        run_control(rig, TARGETS[:2])
    refitted = rig.lab().refit("run")
    assert refitted.converged
    assert "model.safetensors is missing or corrupt" in refitted.warnings[0]
    rig.bend(0)
    assert rig.lab().recover("run").outcome == "unchanged"
    assert rig.lab().verify("run").fiber == "unchanged"
    result = run_control(rig, TARGETS[:2])
    assert (result.measured_correlation > 0.95, result.warnings) == (True, [])


def read_first_round_masks(run):
    return Lab.open(run).read_round_masks(Lab.open(run).control()[0], 1)


@pytest.mark.parametrize(
    ("name", "read_file"),
    [
        ("step-002/round-001.h5", read_first_round_masks),
        ("step-001/model.safetensors", lambda run: Lab.export(run, "out", what="matrix")),
    ],
)
def test_read_file_with_zeroed_bytes_reports_corruption(run, name, read_file):
    data = (run / name).read_bytes()
    start = len(data) // 2
    if name.endswith("h5"):
        with h5py.File(run / name) as file:
            chunk = file["masks"].id.get_chunk_info(0)
        start = chunk.byte_offset + chunk.size // 2
    (run / name).write_bytes(data[:start] + bytes(64) + data[start + 64 :])
    with pytest.raises(LabError, match=f"{Path(name).name} is missing or corrupt"):
        read_file(run)


def test_acquisition_steps_on_light_loss_raise_bench_error(rig):
    run_control(rig, TARGETS[:3])
    lab = rig.lab()
    for step, illuminated_count in [
        (lambda: lab.play("run", rate_hz=1000), 1),
        (lambda: lab.focus("run", 12, 12), 4),
        (lambda: lab.record_pairs("run", 40, speckle=True), 32),
        (lambda: lab.record_patterns("run", 400), 40),
    ]:
        inject_fault_after(rig, len(rig.masks) + illuminated_count, lambda frames: frames * 0)
        with pytest.raises(BenchError, match="light has gone out"):
            step()
    assert read_exposure_pairs(Run(Path("run")))[1].sum((1, 2)).min() > 0
    rig.fault = lambda frames: frames
    assert lab.record_patterns("run", 400).patterns == 400


def test_export_on_full_disk_keeps_previous_files(rig, monkeypatch):
    run_control(rig, TARGETS[:3])
    Lab.export("run", "out")
    original_files = {path: path.read_bytes() for path in Path("out").iterdir()}
    monitor = Monitor(lambda event: isinstance(event, RoundFinished) and monitor.stop())
    with pytest.raises(Stopped):
        run_control(rig, TARGETS[3:7], rounds=2, goal=1, monitor=monitor)
    allowed_writes = iter(range(2))

    def fsync_until_full(_):
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        with pytest.raises(LabError, match="No space left"):
            Lab.export("run", "out", "png", overwrite=True)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == original_files
    assert Lab.export("run", "out", "png", overwrite=True).warnings == ["The step was interrupted after round 1."]


DISK_FULL_SCRIPT = """
import io, itertools, pathlib, types, numpy as np
from app.errors import LabError
from app.files.runs.store import Run

class FullDiskFile(io.FileIO):
    def write(self, data):
        if self.tell() + len(data) > free_bytes:
            raise OSError(28, "No space left on device")
        return super().write(data)

run = Run(pathlib.Path("run"))
pathlib.Path.open = lambda path, mode: FullDiskFile(path, "w+")
for free_bytes in itertools.count(0, 1500):
    try:
        with run.create_hdf5(types.SimpleNamespace(number=9), "full") as file:
            file["names"] = ["a"] * 20
            images = file.create_dataset("targets", (20, 30, 30), "f4", chunks=(1, 30, 30), compression=1)
            images[:] = np.random.default_rng(0).random(images.shape)
        break
    except LabError as error:
        assert "No space left" in str(error) and not list(pathlib.Path("run/step-009").iterdir())
print(free_bytes)
"""


@pytest.mark.usefixtures("rig")
def test_create_hdf5_disk_full_at_any_offset_raises_without_crash():
    result = subprocess.run([sys.executable, "-c", DISK_FULL_SCRIPT], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert int(result.stdout) > 60_000


def test_step_exceeding_disk_or_memory_raises_before_acquisition(rig, monkeypatch):
    large_frame_lab = Lab(create_small_config(camera={"frame_shape": [4096, 4096]}))
    with monkeypatch.context() as patch:
        patch.setattr(resource_limits.psutil, "virtual_memory", lambda: SimpleNamespace(total=8e9))
        with pytest.raises(LabError, match=r"4,096 × 4,096 pixels needs about .* GB of memory.*ROI"):
            large_frame_lab.calibrate("new")
    monkeypatch.setattr(resource_limits, "get_free_disk_bytes", lambda _: 100_000)
    with pytest.raises(LabError, match=r"240 more frames .* has 0\.1 MB free"):
        Lab(create_small_config()).calibrate("new", 240)
    with pytest.raises(LabError, match="A round of 100 targets would take"):
        run_control(rig)
    assert (rig.masks, Path("new").exists(), len(Run(Path("run")).manifest.steps)) == ([], False, 1)
    with pytest.raises(LabError, match="more frames of 26 × 26 pixels"):
        rig.lab().calibrate("new", 240)
    assert len(rig.masks) == 13  # a function bench's frame shape is unknown until it returns frames


def test_read_only_run_rejects_control_and_allows_verify(rig, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("app.files.runs.store.FileLock.acquire", raise_permission_error)
    with pytest.raises(LabError, match=r"Cannot write run: Permission denied\. It may be read-only"):
        run_control(rig)
    assert not rig.masks
    assert rig.lab().verify("run").fiber == "unchanged"


def test_locked_run_rejects_steps_before_opening_bench(run):
    lab = Lab(create_small_config())
    steps = [lab.calibrate, lab.verify, lab.recover, lab.play, lab.record_patterns, lambda run: lab.focus(run, 9, 9)]
    with Run.open_locked(run), pytest.MonkeyPatch.context() as patch:
        patch.setattr("app.files.runs.store.LOCK_TIMEOUT_S", 0)
        patch.setattr("app.services.bench_manager.open_bench", lambda *_: pytest.fail("The bench was opened."))
        for step in steps:
            with pytest.raises(LabError, match="in use by another FiberPilot"):
                step(run)
        with h5py.File(run / "step-001/frames-000001.h5") as file:
            assert file["frames"].shape == (4, 26, 26)


def test_write_atomically_transient_permission_error_retries_rename(tmp_path, monkeypatch):
    pending_errors, replace = [PermissionError(13, "Access is denied")] * 2, Path.replace

    def replace_after_errors(path, target):
        if pending_errors:
            raise pending_errors.pop()
        return replace(path, target)

    monkeypatch.setattr(atomic, "RETRY_DELAYS_S", (0, 0))
    monkeypatch.setattr(Path, "replace", replace_after_errors)
    with atomic.write_atomically(tmp_path / "manifest.json") as stream:
        stream.write(b"new")
    assert (tmp_path / "manifest.json").read_bytes() == b"new"


def swallow_interrupt(monitor):
    reference = weakref.ref(referent := set(), lambda _: raise_interrupt())
    del referent
    assert reference() is None
    monitor.raise_if_stopped()


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("step", "exit_code", "message"),
    [(swallow_interrupt, 130, "Stopped"), (lambda _: np.empty(2**60, "u1"), 2, "ran out of memory")],
)
def test_run_step_swallowed_interrupt_or_memory_error_exits_with_message(step, exit_code, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_step(step, as_json=True)
    assert exit_info.value.code == exit_code
    assert message in json.loads(capsys.readouterr().out)["error"]
