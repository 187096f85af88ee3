"""`import-matrix`, `solve`, and imported runs on a bench."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from benchmarks.fiber_baselines import optimize_masks_with_adam
from fiberpilot import Config, Lab, LabError
from tests.support.cli_runner import run_cli
from tests.support.recording_fixtures import (
    compute_intensity,
    correlate_speckle,
    create_matrix,
    create_two_polarisation_arrays,
)
from tests.support.simulated_bench import (
    SimulatedBench,
    create_small_config,
    generate_spot_targets,
    measure_random_probes,
)

MATRIX = create_matrix(4, (6, 6))
RNG = np.random.default_rng(0)
MODE_MATRIX, MODES_IN, MODES_OUT = (RNG.normal(size=(5, size, 2)) @ [1, 1j] for size in (5, 16, 36))
RANDOM_MASKS = RNG.uniform(0, 2 * np.pi, (6, 14, 14))


def get_bench_matrix(rig):
    """Return the (pixels, inputs + 1) matrix of `rig`, whose last column is its unmodulated light."""
    return np.vstack([rig.matrix, 0.1 * rig.matrix.sum(0)]).T


def assert_imported(expected, run="run"):
    matrix = Lab.get_transmission_matrix(run)
    assert matrix.dtype == np.complex64
    np.testing.assert_allclose(matrix[..., : expected.shape[-1]], expected, atol=1e-4 * np.abs(expected).max())


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 999), st.integers(2, 6), st.integers(4, 9), st.integers(4, 9), st.integers(-12, 12))
def test_import_matrix_round_trip_keeps_values_and_phases(seed, input_side, height, width, exponent):
    shutil.rmtree("run", ignore_errors=True)
    matrix = create_matrix(input_side, (height, width), seed=seed) * 10.0**exponent
    masks = np.random.default_rng(seed).uniform(0, 6, (3, input_side, input_side))
    result = (lab := Lab(Config())).import_matrix("run", matrix, frame_shape=(height, width))
    assert (result.source, result.frames, result.held_out_correlation) == ("matrix", 0, None)
    assert_imported(matrix)
    expected = compute_intensity(matrix, masks, (height, width))
    np.testing.assert_allclose(lab.predict_frames("run", masks), expected, atol=1e-4 * expected.max())


def test_import_matrix_file_layouts_give_same_matrix():
    expected = MODES_OUT.conj().T @ MODE_MATRIX @ MODES_IN
    column_major = expected.reshape(6, 6, 4, 4).transpose(1, 0, 3, 2).reshape(36, 16)
    np.savez("all.npz", tm=np.stack([MODE_MATRIX + 1, MODE_MATRIX]), modes_in=MODES_IN, modes_out=MODES_OUT)
    savemat("tm.mat", {"T": np.dstack([MODE_MATRIX, MODE_MATRIX + 1]), "other": MODE_MATRIX})
    savemat("in.mat", {"U": MODES_IN.T.reshape(4, 4, 5)})
    np.save("out.npy", MODES_OUT.conj().T)
    savemat("pixels.mat", {"T": column_major})
    np.save("flipped.npy", expected.T.conj())
    commands = [
        "all.npz --index 1",
        "tm.mat --key T --index 0 --modes-in in.mat --modes-out out.npy --conjugate-modes none",
        "pixels.mat --order columns",
        "flipped.npy --transpose --conjugate --input-shape 4 4",
    ]
    for index, command in enumerate(commands):
        result = run_cli("import-matrix", f"run{index}", *command.split())
        assert "4 × 4 inputs to 6 × 6 pixels" in result.stdout, result.output
        assert_imported(expected, f"run{index}")


def test_import_matrix_exported_matrix_keeps_unmodulated_light(run):
    Lab.export(run, "out", what="matrix")
    shape = json.loads(Path("out/matrix.json").read_text())["grid_shape"]
    Lab(Config()).import_matrix("copy", "out/matrix.npy", frame_shape=shape)
    assert_imported(Lab.get_transmission_matrix(run), "copy")


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (MATRIX.real, {}, "is real"),
        (MATRIX[:35], {}, "35 pixels.*--frame-shape"),
        (MATRIX[:, :15], {}, "15 inputs.*--input-shape"),
        (np.stack([MATRIX] * 2), {}, "series of 2.*--index"),
        (MATRIX * np.r_[1, np.nan, np.ones(14)], {}, r"NaN.*\(0, 1\)"),
        (MODE_MATRIX, {}, "--modes-in"),
        (MODE_MATRIX, {"modes_in": MODES_IN[:4], "modes_out": MODES_OUT}, "5 modes"),
        (MODE_MATRIX, {"modes_in": np.ones((5, 3, 4, 4)), "modes_out": MODES_OUT}, "2 polarisations"),
        (MATRIX, {"input_polarisation": 1}, "one input polarisation"),
        (MATRIX, {"output_polarisation": 1}, "one output polarisation"),
        (MATRIX, {"analyser": "splitter"}, "needs two output polarisations"),
        (np.stack([MATRIX] * 5), {"channels": True}, "5 channels"),
        (np.stack([MATRIX] * 2), {"channels": True, "index": 0}, "exclude each other"),
        (np.stack([0 * MATRIX, MATRIX]), {"channels": True, "analyser": "polariser"}, "zero for these polarisations"),
        (MATRIX, {"order": "F"}, "order"),
        ("absent.npy", {}, "absent.npy"),
    ],
)
def test_import_matrix_bad_input_names_cause_and_creates_no_run(matrix, options, message):
    with pytest.raises(LabError, match=message):
        Lab(Config()).import_matrix("run", matrix, **options)
    assert not Path("run").exists()


@pytest.mark.parametrize("layout", ["vectorial", "blocks"])
def test_import_matrix_two_polarisations_follow_options(layout):
    arrays, expected = create_two_polarisation_arrays(layout)
    np.savez("m.npz", **arrays)
    matrices = {
        "": expected[0, :, :, 0].reshape(36, 16),
        "--input-polarisation 1 --output-polarisation 1": expected[1, :, :, 1].reshape(36, 16),
        "--analyser none": expected[..., 0, :].reshape(2, 36, 16),
        "--analyser splitter": np.hstack(expected[..., 0, :]).reshape(72, 16),
    }
    for index, (options, matrix) in enumerate(matrices.items()):
        result = run_cli("import-matrix", f"run{index}", "m.npz", *options.split())
        assert result.exit_code == 0, result.output
        assert_imported(matrix, f"run{index}")


@pytest.mark.parametrize(("layout", "analyser", "polariser"), [("blocks", None, True), ("vectorial", "none", False)])
def test_import_matrix_two_polarisations_link_to_emulator_of_same_file(layout, analyser, polariser):
    np.savez("m.npz", **create_two_polarisation_arrays(layout)[0])
    lab = Lab(Config(bench={"driver": "emulator", "matrix": {"file": "m.npz"}, "camera": {"polariser": polariser}}))
    lab.import_matrix("run", "m.npz", analyser=analyser)
    assert lab.verify("run").fiber == "unchanged"
    assert Lab.open("run").run.link_step.result.measured_correlation > 0.99


@pytest.mark.parametrize("file_format", ["npy", "mat", "h5"])
def test_export_matrix_channels_follow_formula_and_round_trip(file_format):
    channels = np.stack([create_matrix(4, (6, 6), seed=seed) for seed in (0, 1)])
    (lab := Lab(Config())).import_matrix("run", channels, channels=True)
    Lab.export("run", "out", what="matrix", format=file_format)
    metadata, matrix = json.loads(Path("out/matrix.json").read_text()), Lab.get_transmission_matrix("run")
    assert (matrix.shape, metadata["channels"], "sum over s" in metadata["about"]) == ((2, 36, 17), 2, True)
    counts = sum(compute_intensity(channel[:, :-1], RANDOM_MASKS[:, :4, :4], (6, 6)) for channel in matrix)
    np.testing.assert_allclose(lab.predict_frames("run", RANDOM_MASKS[:, :4, :4]), counts, atol=1e-4 * counts.max())
    assert "2 incoherent channels" in lab.import_matrix("copy", f"out/matrix.{file_format}").structure
    assert_imported(matrix, "copy")


def test_solve_masks_imported_matrix_approaches_limit_and_is_marked_predicted():
    rig, row_phases = SimulatedBench(), np.exp(7j * RNG.random((26 * 26, 1)))
    lab = rig.lab(lambda masks: pytest.fail("The bench was opened."))
    lab.import_matrix("run", get_bench_matrix(rig) * row_phases)
    result = lab.solve_masks("run", generate_spot_targets(4))
    review = Lab.open("run")
    step, stored = review.get_mask_step()
    targets = torch.from_numpy(np.stack([review.shot(step, 1, index).target for index in range(4)]))
    true_correlation = rig.r(torch.from_numpy(result.masks), targets)
    assert (
        true_correlation
        > rig.r(optimize_masks_with_adam(rig.get_transmission(), targets.flatten(1), 300), targets) - 0.01
    )
    assert result.predicted_correlation == pytest.approx(true_correlation, abs=1e-3)
    assert stored == result

    assert Lab.export("run", "out").measured is False
    np.testing.assert_array_equal(np.load("out/masks.npy"), result.masks)
    sidecar = Path("out/masks.json").read_text()
    assert json.loads(sidecar)["measured"] is False
    assert "measured_correlation" not in sidecar + result.model_dump_json()
    assert Lab.export("run", "out", what="report").files == ["report.pdf"]
    assert len(lab.preview("run", "run").masks) == 4


def test_solve_masks_dense_model_trains_its_own_actor():
    lab = Lab(Config(model={"steps": 40}, actor={"steps": 40}))
    samples = measure_random_probes(SimulatedBench(), 200)
    lab.import_recording("run", samples.inputs.numpy(), samples.outputs.numpy(), model="dense")
    result = lab.solve_masks("run", generate_spot_targets(3))
    assert (result.model, result.masks.shape) == ("dense", (3, 14, 14))
    assert lab.predict_frames("run", result.masks).shape == (3, 26, 26)


def test_solve_masks_calibrated_run_keeps_measured_steps_separate(run):
    lab = Lab(create_small_config())
    solved = lab.solve_masks(run, generate_spot_targets(2))
    assert solved.emulated
    assert (Lab.export(run, "solved").measured, Lab.export(run, "measured", step=2).measured) == (False, True)
    assert Lab.open(run).control()[0].number == 2
    assert lab.play(run, rate_hz=1000).measured_correlation == pytest.approx(solved.predicted_correlation, abs=0.02)
    controlled = lab.control(run, generate_spot_targets(2), rounds=2, goal=1)
    np.testing.assert_array_equal(controlled.masks, Lab.open(run).get_masks())


@pytest.mark.parametrize("source", ["matrix", "recording"])
def test_imported_run_matching_bench_runs_every_step(source):
    rig = SimulatedBench()
    lab = rig.lab()
    if source == "matrix":
        lab.import_matrix("run", get_bench_matrix(rig) * 1e-7)
    else:
        samples = measure_random_probes(rig, 240)
        lab.import_recording("run", samples.inputs.numpy(), samples.outputs.numpy() * 1e4)
    rig.masks.clear()
    predicted = lab.predict_frames("run", RANDOM_MASKS)
    assert lab.verify("run").fiber == "unchanged"
    assert len(rig.masks) <= 24
    np.testing.assert_allclose(
        lab.predict_frames("run", RANDOM_MASKS), predicted, rtol=1e-4, atol=1e-4 * predicted.max()
    )
    assert lab.measure_frames(RANDOM_MASKS, run="run").mean() == pytest.approx(predicted.mean(), rel=0.05)

    controlled = lab.control("run", generate_spot_targets(3), rounds=1)
    assert (controlled.measured_correlation > 0.98, controlled.saturated_targets) == (True, 0)
    focus = lab.focus("run", 12, 12)
    assert 0.6 < focus.measured_enhancement / focus.theoretical_enhancement < 1.3
    assert lab.play("run", rate_hz=1000).measured_correlation > 0.98
    rig.bend(1)
    assert lab.recover("run").outcome == "learned"
    assert lab.hold("run", generate_spot_targets(1), cycles=3, rate_hz=1e4).measured_correlation > 0.96


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda images: images.conj(), "phase sign is the opposite.*--conjugate"),
        (lambda images: images.transpose(1, 0, 3, 2), "frames are the bench's transposed.*--order"),
        (lambda images: images[::-1], "its frames are the bench's flipped in y"),
        (lambda images: images[..., ::-1], "its masks are the bench's flipped in x"),
        (lambda images: images[:24, :24], "24 × 24 pixels, but this bench has 26 × 26"),
        (lambda images: images[..., :12, :12], "12 × 12 inputs, but this bench has 14 × 14"),
        (lambda images: SimulatedBench(seed=9).matrix.T.reshape(images.shape), "No flip, transposition or phase sign"),
    ],
)
def test_imported_run_mismatched_bench_names_mismatch(transform, message):
    rig = SimulatedBench()
    images = transform(rig.matrix.T.reshape(26, 26, 14, 14))
    (lab := rig.lab()).import_matrix("run", images.reshape(images.shape[0] ** 2, -1))
    placeholder = Lab.open("run").manifest.bench
    with pytest.raises(LabError, match=message):
        lab.control("run", generate_spot_targets(1))
    assert Lab.open("run").manifest.bench == placeholder
    assert Lab.open("run").run.needs_link


def test_recover_import_of_moved_fiber_converges():
    rig = SimulatedBench()
    (lab := rig.lab()).import_matrix("run", get_bench_matrix(rig))
    rig.bend(2)
    assert lab.recover("run").converged
    assert lab.control("run", generate_spot_targets(2), rounds=1).measured_correlation > 0.96


def test_link_bench_finds_unmodulated_light_and_hot_pixels():
    rig = SimulatedBench()
    rig.fault = lambda frames: np.where(np.arange(26 * 26).reshape(26, 26) % 171 == 170, 65535, frames)
    matrix = rig.matrix.T.copy()
    rig.light = lambda masks: (
        3000 * np.abs((np.exp(1j * masks).reshape(len(masks), -1) + 0.4j) @ rig.matrix).reshape(-1, 26, 26) ** 2
    )
    (lab := rig.lab()).import_matrix("run", matrix)
    assert lab.control("run", generate_spot_targets(2), rounds=1).measured_correlation > 0.98
    link = Lab.open("run").run.link_step.result
    assert link.unmodulated_field == pytest.approx((0, 0.4), abs=0.03)
    assert link.measured_correlation > 0.98


def test_recover_import_of_another_bench_leaves_run_unlinked():
    rig = SimulatedBench()
    (lab := rig.lab()).import_matrix("run", create_matrix(14, (26, 26), 0.05))
    assert not lab.recover("run", 40).converged
    assert Lab.open("run").run.needs_link


def test_imported_run_on_emulator_is_marked_emulated():
    np.save("matrix.npy", SimulatedBench().matrix.T)
    lab = Lab(Config(bench={"driver": "emulator", "matrix": {"file": "matrix.npy"}}))
    assert not lab.import_matrix("run", "matrix.npy").emulated
    assert lab.control("run", generate_spot_targets(2), rounds=1).emulated
    assert Lab.open("run").is_emulated
    assert Lab.export("run", "out").emulated
    assert not lab.bench.is_shutter_open
    with pytest.raises(LabError, match="linked to the emulator"):
        SimulatedBench().lab().verify("run")


def test_measure_frames_bright_masks_are_not_saturated(rig):
    lab = rig.lab()
    focus_mask = lab.focus("run", 12, 12).mask
    masks = np.concatenate([RANDOM_MASKS, focus_mask[None]])
    frames = lab.measure_frames(masks)
    assert (frames.shape, frames.dtype) == ((7, 26, 26), np.float32)
    assert correlate_speckle(frames[:6], rig.light(RANDOM_MASKS)) > 0.99
    assert frames[-1].max() == pytest.approx(rig.light(focus_mask[None]).max(), rel=0.1)
    assert frames[-1].max() > 2 * 65535


def test_measure_frames_untuned_emulator_subtracts_dark_level():
    with Lab(create_small_config()) as lab:
        frames = lab.measure_frames(RANDOM_MASKS[0])
        assert not lab.bench.is_shutter_open
    assert frames.shape == (1, 26, 26)
    assert abs(frames[0, 0, 0]) < 0.02 * frames.max()
