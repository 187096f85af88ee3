"""The paper's dense networks, GGS 2-1, the baseline methods, and the selection of a Model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from app.config.schema import Config
from app.errors import LabError, Stopped
from app.files.runs.store import Run, read_block
from app.lab import Lab
from app.procedures.events import Loss, Monitor, Progress
from benchmarks.fiber_baselines import ComplexMatrix, measure_by_phase_stepping, optimize_masks_with_adam
from models.core.compute import join_complex, sample_normal, split_complex
from models.core.control_loop import ControlLoop, SampleBatch
from models.core.metrics import compute_pearson, compute_speckle_correlation
from models.fiber.mask_optimization.unrolled import UnrolledActor
from models.fiber.transmission.operator import to_input_fields
from tests.support.simulated_bench import (
    CPU_FLOAT32,
    MINIMAL_TRAINING_SETTINGS,
    SHORT_TRAINING_SETTINGS,
    SimulatedBench,
    create_small_config,
    generate_spot_targets,
    measure_random_probes,
)

CPU = torch.device("cpu")


def test_dense_networks_amplitudes_on_100_modes_exceed_0_6():
    bench = {"fiber": {"core_um": 15.3}, "slm": {"input_shape": (16, 16)}, "camera": {"frame_shape": (32, 32)}}
    lab = Lab(Config(bench={"driver": "emulator", "seed": 5} | bench, **SHORT_TRAINING_SETTINGS))
    calibration = lab.calibrate("run", model="dense", inputs="amplitude")
    assert (calibration.model, calibration.converged) == ("dense", True)
    result = lab.control("run", "digits:300", rounds=4)
    held_out = [result_round.held_out_correlation for result_round in result.rounds]
    assert held_out == sorted(held_out)
    assert held_out[-1] > max(0.6, held_out[0] + 0.03)

    run = Run(Path("run"))
    weights = run.read_weights(run.manifest.steps[0], "model")
    pixel_count = weights["basis.lit"].sum()
    shapes = [weights[f"networks.{layer}.weight"].shape for layer in ("encoder", "hidden", "output")]
    assert shapes == [(200, 256), (256, 100), (pixel_count, 256)]
    assert np.array_equal(
        weights["binning.bad"], lab.bench.camera.hot_pixel_mask
    )  # the static pattern must not be classified as hot pixels

    lab.export("run", "out")
    lab.export("run", "out", "png")
    masks = np.load("out/masks.npy")
    assert 0 <= masks.min() < masks.max() <= 1
    assert json.loads(Path("out/masks.json").read_text())["inputs"] == "amplitude"
    with Image.open("out/mask-00000.png") as image:
        assert np.array_equal(np.asarray(image)[::2, ::2], np.rint(255 * masks[0]))


def test_dense_settings_change_fit():
    def calibrate_dense(name, **model):
        events = []
        lab = Lab(create_small_config({"model": {"kind": "dense", "steps": 50} | model, "actor": {"steps": 30}}))
        score = lab.calibrate(name, 600, inputs="amplitude", monitor=Monitor(events.append)).held_out_correlation
        return lab, score, sum(isinstance(event, Loss) for event in events)

    lab, default_score, loss_count = calibrate_dense("default")
    assert calibrate_dense("narrow", latent=2)[1] < default_score - 0.2
    assert calibrate_dense("high_beta", beta=1e6)[1] < default_score - 0.2
    assert calibrate_dense("long", steps=100)[2] > 1.8 * loss_count
    assert len(lab.control("default", generate_spot_targets(5), rounds=9, goal=0.05).rounds) == 1


def test_function_bench_amplitude_modulation_receives_amplitudes():
    rig, received_masks = SimulatedBench(), []

    def measure(masks, exposure):
        received_masks.append(masks)
        return 2000 * exposure * np.square(np.abs(masks.reshape(len(masks), -1) @ rig.matrix)).reshape(-1, 26, 26)

    with pytest.raises(LabError, match=r"set bench\.modulation to amplitude"):
        rig.lab(measure).calibrate("run", model="dense", inputs="amplitude")
    with pytest.raises(LabError, match="Amplitudes need --model dense"):
        rig.lab(measure, {"modulation": "amplitude"}).calibrate("run")
    assert not Path("run").exists()
    lab = rig.lab(measure, {"modulation": "amplitude"}, model=SHORT_TRAINING_SETTINGS["model"])
    assert lab.calibrate("run", 800, model="dense").held_out_correlation > 0.8
    assert (np.concatenate(received_masks).min(), np.concatenate(received_masks).max()) == (0, 1)
    with pytest.raises(LabError, match="recorded with amplitude inputs"):
        rig.lab(measure).control("run", generate_spot_targets(2))


def test_ggs_one_pixel_per_grain_converges(tmp_path):
    rig = SimulatedBench((8, 8), 3.0, v_number=10.0, input_side=9)
    assert not rig.lab().calibrate("run", 124, model="ggs").converged
    result = rig.lab().calibrate("run")
    assert (result.model, result.converged) == ("ggs", True)
    assert 4 < result.frames_per_input <= 8
    assert rig.lab().control("run", generate_spot_targets(4), rounds=2, goal=1).model == "ggs"
    assert rig.true_r(tmp_path / "run", tmp_path / "out") > 0.97


def test_calibrate_failed_model_change_keeps_previous_model():
    rig = SimulatedBench()
    first = rig.lab().calibrate("run")
    with pytest.raises(LabError, match="fiber has moved"):
        SimulatedBench(seed=1).lab().calibrate("run", model="GGS")
    for model_type in ("ggs", "dense"):
        assert not rig.lab(model=MINIMAL_TRAINING_SETTINGS["model"]).calibrate("run", 100, model=model_type).kept
    repeated = rig.lab().calibrate("run")
    assert repeated == first.model_copy(update={"already_done": True, "likeness": repeated.likeness})
    assert rig.lab().control("run", generate_spot_targets(2), rounds=1).measured_correlation > 0.98


def test_calibrate_after_interruption_keeps_model_and_modulation():
    monitor = Monitor(lambda event: isinstance(event, Progress) and "Repeating" in event.stage and monitor.stop())
    with pytest.raises(Stopped):
        Lab(create_small_config()).calibrate("run", 300, model="dense", inputs="amplitude", monitor=monitor)
    lab = Lab(create_small_config(MINIMAL_TRAINING_SETTINGS))
    assert lab.calibrate("run", 300).model == "dense"
    assert max(read_block(path).masks.max() for path in Path("run").glob("*/frames-*")) == 1
    assert lab.calibrate("other", 240).converged  # the same Lab returns to phase masks


@pytest.mark.parametrize(("option", "message"), [("model", "field, dense, ggs"), ("inputs", "phase, amplitude")])
def test_calibrate_unknown_option_value_lists_valid_values(option, message):
    with pytest.raises(LabError, match=message):
        Lab(create_small_config()).calibrate("run", **{option: "paper"})
    assert not Path("run").exists()


def test_phase_stepping_three_frames_per_input_recovers_matrix():
    rig = SimulatedBench()
    matrix, core_mask = measure_by_phase_stepping(
        lambda masks: torch.from_numpy(rig.measure(masks.numpy())).float(), (14, 14)
    )
    assert len(rig.masks) == 3 * 196
    held_out = measure_random_probes(rig, 30)
    assert (
        compute_speckle_correlation(
            (to_input_fields(held_out.inputs) @ matrix).abs().square(), held_out.outputs[:, core_mask]
        )
        > 0.75
    )


def test_adam_true_matrix_exceeds_phase_conjugation():
    rig, targets = SimulatedBench(), torch.from_numpy(generate_spot_targets(4, 26)).float()
    conjugation, best = (
        rig.r(optimize_masks_with_adam(rig.get_transmission(), targets.flatten(1), n), targets) for n in (0, 200)
    )
    assert 0.8 < conjugation < best - 0.01


def test_control_loop_complex_field_system_converges():
    true_matrix, targets = (
        SimulatedBench().get_transmission().matrix,
        torch.from_numpy(generate_spot_targets(5, 26)).float().flatten(1),
    )

    class Holography:
        def play(self, inputs):
            fields = to_input_fields(inputs) @ true_matrix
            noisy = join_complex(
                split_complex(fields) + 0.03 * sample_normal(2, *fields.shape, seed=len(inputs), device=CPU)
            )
            yield torch.arange(len(inputs)), SampleBatch(inputs, noisy, torch.ones(len(inputs)))

    def score_batch(indices, samples):
        return {"r": compute_pearson(samples.outputs.abs().square(), targets[indices])}

    system, model = Holography(), ComplexMatrix((14, 14), CPU_FLOAT32)
    model.add_samples(next(system.play(9 * sample_normal(150, 14, 14, seed=0, device=CPU)))[1])
    loop = ControlLoop(system, model, UnrolledActor(32, 0.003, CPU), score_batch, 1, 2)
    scores = [
        result_round.scores["r"].mean()
        for result_round in loop.run_rounds(targets, torch.arange(4), 8, lambda _: False)
    ]
    assert scores[0] + 0.003 < scores[-1] > 0.98
    with pytest.raises(ValueError, match="needs complex fields"):
        model.add_samples(measure_random_probes(SimulatedBench(), 1))
