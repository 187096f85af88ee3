"""Calibration: frame counts, resumption, fault reports and bench identity."""

import numpy as np
import pytest
from scipy.stats import unitary_group

from app.config.schema import Config
from app.errors import LabError, Stopped
from app.files.runs.store import FrameBlock, Run, read_block
from app.lab import Lab
from app.procedures.acquisition.probe_dataset import ProbeDataset
from app.procedures.events import Monitor, Progress
from drivers.types import BenchError
from models.fiber.base import ModelSetup
from models.fiber.preprocessing.binning import Binning
from models.fiber.transmission.ggs import GGS
from tests.support.simulated_bench import (
    CPU_FLOAT32,
    FULL_SCALE,
    SimulatedBench,
    create_small_config,
    create_tiny_bench,
    generate_spot_targets,
    measure_random_probes,
)


def count_stored_frames(run):
    return sum(len(read_block(path).frames) for path in run.glob("step-*/frames-*.h5"))


@pytest.mark.parametrize(("frames", "plane", "min_correlation"), [(473, "fourier", 0.98), (338, "image", 0.97)])
def test_calibrate_0_7_and_0_5_frames_per_input_projects_digits(frames, plane, min_correlation):
    lab = Lab(Config(bench={"driver": "emulator", "seed": 8, "launch": {"plane": plane}}))
    result = lab.calibrate("run", frames)
    assert (result.converged, result.frames, lab.bench.camera.frame_count) == (True, frames, frames)
    assert lab.control("run", "digits:10", rounds=1).measured_correlation >= min_correlation


def test_calibrate_without_frame_count_stops_at_goal_and_adds_no_probes_on_rerun():
    rig = SimulatedBench()
    result = rig.lab().calibrate("run")
    assert (result.converged, result.ended, result.emulated) == (True, "goal", False)
    assert result.modes == pytest.approx(62, rel=0.2)
    assert rig.lab().calibrate("run", result.frames) == result.model_copy(update={"already_done": True})
    assert len(rig.masks) == result.frames <= 1.6 * 196
    assert rig.lab().calibrate("run").likeness > 0.97
    assert len(rig.masks) == result.frames + 4
    assert set(rig.exposures) == {1}


def test_calibrate_diffuser_before_fiber_converges():
    rig = SimulatedBench()
    rig.matrix = unitary_group.rvs(196, random_state=0) @ rig.matrix
    assert rig.lab().calibrate("run", 350).converged


def test_calibrate_realistic_camera_frames_converges(tmp_path):
    """Non-square frames with an off-centre core, 10-pixel grains, an offset, bad pixels and saturation."""
    rig = SimulatedBench((120, 170), 50, (-5, 25), mean=16_000)

    def add_sensor_defects(frames):
        frames[:, 3, 4] = frames[:, 50, 100] = FULL_SCALE
        frames[:, 60, 110] = 0
        return frames + 150

    rig.fault = add_sensor_defects
    assert rig.lab().calibrate("run", 240).converged
    assert rig.lab().control("run", generate_spot_targets(5), rounds=1).measured_correlation > 0.98
    assert rig.true_r(tmp_path / "run", tmp_path / "out") > 0.98


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("failure_frame", [2, 50, 150])
def test_calibrate_after_interruption_acquires_only_remaining_frames(failure_frame, error_type, tmp_path):
    rig = SimulatedBench()

    def measure_until_failure(masks):
        if len(rig.masks) >= failure_frame:
            raise error_type
        return rig.measure(masks)

    with pytest.raises(BenchError if error_type is RuntimeError else error_type):
        rig.lab(measure_until_failure).calibrate("run", 250)
    assert count_stored_frames(tmp_path / "run") == len(rig.masks) >= failure_frame
    rig.mean *= 0.6  # laser power is reduced before resuming
    result = rig.lab().calibrate("run", 250)
    assert result.frames == len(rig.masks) == 250
    assert result.held_out_correlation > 0.95
    assert len({mask.tobytes() for mask in rig.masks}) == result.probes + 5  # 5 masks test the phase stroke


def test_calibrate_stopped_during_fit_reuses_all_frames():
    rig = SimulatedBench()
    monitor = Monitor(lambda event: isinstance(event, Progress) and "Fitting" in event.stage and monitor.stop())
    with pytest.raises(Stopped):
        rig.lab().calibrate("run", 240, monitor=monitor)
    assert rig.lab().calibrate("run", 240).converged
    assert len(rig.masks) == 240


def test_calibrate_too_few_frames_reports_cause_and_can_be_extended():
    rig = SimulatedBench()
    result = rig.lab().calibrate("run", 60)
    assert not result.converged
    assert "Too few frames" in result.causes[0]
    control_result = rig.lab().control("run", generate_spot_targets(3), rounds=1)
    assert not control_result.converged
    assert "did not converge" in control_result.warnings[0]
    smaller_result, larger_result = (rig.lab().calibrate("run", frame_count) for frame_count in (200, 400))
    assert (larger_result.converged, larger_result.frames, len(rig.masks)) == (True, 400, 400 + control_result.frames)
    assert larger_result.held_out_correlation > smaller_result.held_out_correlation


def test_calibrate_incoherent_frames_report_cause_within_frame_limit():
    rigs = [create_tiny_bench(seed=seed) for seed in range(12)]
    rig = rigs[0]
    lab = rig.lab(
        lambda masks: sum(other.measure(masks) for other in rigs) / 4, calibration={"most_frames_per_input": 2}
    )
    result = lab.calibrate("run")
    assert not result.converged
    assert "Speckle contrast is 0." in " ".join(result.causes)
    assert len(rig.masks) <= 2 * 81


@pytest.mark.parametrize("noise_std", [8, 0])
def test_calibrate_dark_bench_fails_early_and_succeeds_after_repair(noise_std):
    rig = SimulatedBench()
    result = rig.lab(lambda masks: rig.rng.normal(0, noise_std, rig.measure(masks).shape)).calibrate("run", 240)
    assert (result.converged, result.ended, len(rig.masks)) == (False, "fault", 36)
    with pytest.raises(LabError, match="no Model"):
        rig.lab().control("run", generate_spot_targets(1))
    assert rig.lab().calibrate("run", 240).converged


@pytest.mark.parametrize("dark_indices", [range(3), range(5, 7), range(20)])
def test_calibrate_initial_dark_frames_do_not_inflate_score(dark_indices):
    rig = SimulatedBench()
    rig.fault = lambda frames: frames * (len(rig.masks) not in dark_indices)
    result = rig.lab(bench={"batch": 1}).calibrate("run", 260)
    assert result.repeatability > 0.98
    assert 0.97 < result.held_out_correlation < 1


def test_calibrate_failure_before_first_frame_allows_different_config():
    with pytest.raises(BenchError, match=r"ValueError.*simulated_bench.py, line \d+"):
        SimulatedBench().lab(bench={"input_shape": (16, 16)}).calibrate("run", 240)
    assert SimulatedBench().lab().calibrate("run", 240).converged


@pytest.mark.parametrize("failure_frame", [8, 110])
def test_calibrate_light_loss_excludes_dark_frames_from_fit(failure_frame):
    rig = SimulatedBench()
    rig.fault = lambda frames: frames * (len(rig.masks) < failure_frame)
    with pytest.raises(BenchError, match="light has gone out"):
        rig.lab(bench={"batch": 10}).calibrate("run", 320)
    rig.fault = lambda frames: frames
    assert rig.lab().calibrate("run", 320).held_out_correlation > 0.97
    assert rig.lab().control("run", generate_spot_targets(3), rounds=2, goal=1).measured_correlation > 0.98


@pytest.mark.parametrize(
    ("create_other_lab", "message"),
    [
        (lambda: SimulatedBench(seed=1).lab(), "fiber has moved"),
        (lambda: SimulatedBench((30, 26)).lab(), r"shape \(30, 26\)"),
        (lambda: SimulatedBench().lab(bench={"full_scale": 4095}), "full_scale"),
        (lambda: Lab(create_small_config()), "recorded on a bench, but this is the emulator"),
    ],
)
@pytest.mark.usefixtures("rig")
def test_run_with_different_bench_rejects_calibrate_and_control(create_other_lab, message, tmp_path):
    initial_result = Run(tmp_path / "run").find_latest_calibration()[1]
    for step in (
        lambda: create_other_lab().calibrate("run", 300),
        lambda: create_other_lab().control("run", generate_spot_targets(2)),
    ):
        with pytest.raises((LabError, BenchError), match=message):
            step()
    assert Run(tmp_path / "run").find_latest_calibration()[1] == initial_result
    assert SimulatedBench().lab().control("run", generate_spot_targets(2), rounds=1).converged


@pytest.mark.parametrize(("frames", "message"), [(5, "at least 40"), (10**10, "GB of memory")])
def test_calibrate_invalid_frame_count_raises_before_creating_run(frames, message, tmp_path):
    rig = SimulatedBench()
    with pytest.raises(LabError, match=message):
        rig.lab().calibrate("run", frames)
    assert not rig.masks
    assert not (tmp_path / "run").exists()


def test_probe_dataset_small_blocks_are_merged_into_chunks():
    """Each chunk allocated between megapixel frames pins megabytes of fragmented heap."""
    samples = measure_random_probes(SimulatedBench(), 300)
    probes = ProbeDataset(
        GGS(Binning.from_speckle(samples.outputs[:96]), ModelSetup((14, 14), FULL_SCALE, CPU_FLOAT32))
    )
    for index in np.arange(300).reshape(-1, 4):
        probes.add_block(
            FrameBlock("probe", 0, index, samples.inputs[index].numpy(), samples.outputs[index].numpy(), np.ones(4), 1)
        )
    assert [len(chunk) for chunk in probes._binned] == [128, 128, 44]
    assert (probes.get_batch().masks == samples.inputs).all()
