"""The field VAE on cameras and SLMs that violate its assumptions, and properties of the code that handles them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import unitary_group

from app.procedures.calibration.trainer import split_recording
from fiberpilot import Config, Lab
from models.core.compute import join_complex, sample_normal, split_complex
from models.core.metrics import compute_pearson
from models.fiber.diagnostics.frame_alignment import find_shifts
from models.fiber.preprocessing.binning import Binning
from models.fiber.transmission.basis import OutputBasis
from models.fiber.transmission.patch_filter import PatchFilter
from models.fiber.transmission.slm_response import normalize_table
from tests.support.recording_fixtures import (
    add_polariser_mosaic,
    compute_intensity,
    correlate_speckle,
    create_matrix,
    predict_by_ggs,
    record_frames,
)
from tests.support.simulated_bench import CPU_FLOAT32, SimulatedBench, generate_spot_targets

CPU, SEEDS = torch.device("cpu"), st.integers(0, 2**16)
RANDOM_GAIN = np.exp(0.8 * np.random.default_rng(0).normal(size=(44, 44)))


def create_mosaic(frame_shape, band):
    return add_polariser_mosaic(*(create_matrix(4, frame_shape, band, seed) for seed in (0, 1)), frame_shape)


def add_reference(matrix):
    """Make the first input as strong as all others together, like a reference beam."""
    return matrix * np.r_[4, np.ones(15)] / 2**0.5


@pytest.mark.parametrize(
    ("matrix", "shape", "gain", "finding"),
    [
        (create_matrix(), (8, 8), RANDOM_GAIN[:8, :8], "uncorrelated neighbouring pixels"),
        (add_reference(create_matrix()), (8, 8), 1, "uncorrelated neighbouring pixels"),
        (create_matrix(4, (12, 12), 0.15), (12, 12), RANDOM_GAIN[:12, :12], "speckle that fills the frame"),
        (create_matrix(4, (16, 16), 0.36), (16, 16), 1, "undersampled speckle"),
        (create_matrix(4, (44, 44), 0.05), (44, 44), RANDOM_GAIN**0.3, "a fixed pattern of pixel gain"),
        (create_matrix(4, (16, 16), 0.15), (16, 16), np.tile([[0.2, 1], [1, 0.1]], (8, 8)), "pattern of pixel gain"),
        (create_mosaic((16, 18), 0.12), (16, 18), 1, "a 2 × 2 sensor mosaic"),
        (create_matrix(4, (26, 26)), (26, 26), 1, "without the output basis"),
    ],
    ids=["detectors", "reference", "filled", "undersampled", "gain", "colour", "polariser", "many-modes"],
)
def test_import_recording_unusual_sensor_matches_ggs(matrix, shape, gain, finding):
    (masks, frames), (test_masks, test_frames) = (record_frames(matrix, 130, shape, seed, gain) for seed in (1, 2))
    result = (lab := Lab(Config())).import_recording("run", masks, frames)
    predicted = lab.predict_frames("run", test_masks)
    score = correlate_speckle(predicted, test_frames)
    assert finding in result.structure
    assert score > max(0.98, correlate_speckle(predict_by_ggs(masks, frames, test_masks), test_frames) - 0.01)
    assert result.held_out_correlation == pytest.approx(score, abs=0.02)
    assert predicted.mean() == pytest.approx(test_frames.mean(), rel=0.03)
    if lab.get_matrix_metadata("run")["grid_shape"] == shape:
        exported = compute_intensity(lab.get_transmission_matrix("run")[:, :-1], test_masks, shape)
        assert correlate_speckle(exported, test_frames) > 0.97


def test_import_recording_few_frames_neighbours_beat_ggs():
    matrix = add_polariser_mosaic(*(create_matrix(6, (40, 40), 0.2, seed) for seed in (0, 1)), (40, 40))
    (masks, frames), (test_masks, test_frames) = (record_frames(matrix, 110, (40, 40), seed) for seed in (1, 2))
    (lab := Lab(Config())).import_recording("run", masks, frames)
    assert correlate_speckle(lab.predict_frames("run", test_masks), test_frames) > 0.95
    assert correlate_speckle(predict_by_ggs(masks, frames, test_masks), test_frames) < 0.7


def test_import_recording_unsettled_slm_predicts_sequence_and_settled_frames():
    def apply_lag(masks):
        return masks + 0.15 * (np.concatenate([masks[:1], masks[:-1]]) - masks)

    matrix, lab = create_matrix(4, (12, 12)), Lab(Config())
    (masks, frames), (test_masks, test_frames) = (
        record_frames(matrix, 500, (12, 12), s, response=apply_lag) for s in (1, 2)
    )
    assert "an SLM that had not settled" in lab.import_recording("run", masks, frames).structure
    settled = lab.predict_frames("run", test_masks, settled=True)
    assert correlate_speckle(lab.predict_frames("run", test_masks), test_frames) > 0.98
    assert correlate_speckle(settled, test_frames) < 0.9
    assert correlate_speckle(settled, compute_intensity(matrix, test_masks, (12, 12))) > 0.98
    assert lab.write_predictions("run", test_masks, "predicted.npy").is_sequence


def test_solve_masks_recording_with_wrong_stroke_corrects_masks():
    matrix, lab = create_matrix(4, (8, 8)), Lab(Config())
    result = lab.import_recording("run", *record_frames(matrix, 300, response=lambda masks: 1.25 * masks))
    assert "an inaccurate grey-to-phase curve" in result.structure
    masks = np.random.default_rng(5).uniform(0, 2 * np.pi, (6, 4, 4))
    targets = compute_intensity(matrix, masks)
    solved = lab.solve_masks("run", targets, placement="frame", light_weight=0)
    shown = compute_intensity(matrix, 1.25 * solved.masks)
    true_correlation = float(compute_pearson(torch.from_numpy(shown), torch.from_numpy(targets)).mean())
    assert true_correlation == pytest.approx(solved.predicted_correlation, abs=0.01)
    assert correlate_speckle(lab.predict_frames("run", solved.masks), shown) > 0.99


@given(SEEDS, st.floats(0.75, 1.2))
def test_normalize_table_constant_field_moves_to_unmodulated_light(seed, stroke):
    phases = 2 * torch.pi * (torch.arange(16) + 0.5) / 16
    offset, factor = join_complex(sample_normal(2, 2, seed=seed, device=CPU))
    table = (factor.sgn() * torch.exp(1j * stroke * phases) + 0.1 * offset) * torch.exp(-1j * phases)
    matrix = join_complex(sample_normal(2, 17, 5, seed=seed + 1, device=CPU))
    normalized, converted = normalize_table(table[:, None], matrix)
    true_fields = torch.exp(1j * stroke * phases)
    expected = (table * torch.exp(1j * phases)) @ matrix[:-1] + matrix[-1]
    torch.testing.assert_close(normalized[:, 0] * torch.exp(1j * phases), true_fields, atol=1e-3, rtol=0)
    torch.testing.assert_close(true_fields @ converted[:-1] + converted[-1], expected, atol=1e-2, rtol=0)


def test_calibrate_polariser_mosaic_controls_and_recovers_with_refined_model():
    rig = SimulatedBench()
    second_polarisation = unitary_group.rvs(len(rig._exit), random_state=1) @ rig._exit
    rig._exit, lab = add_polariser_mosaic(rig._exit.T, second_polarisation.T, (26, 26)).T, rig.lab(bench={"batch": 16})
    rig.bend(0)
    result = lab.calibrate("run", 420)
    assert "each pixel was refined" in result.structure
    assert result.held_out_correlation > 0.97
    controlled = lab.control("run", generate_spot_targets(3), rounds=1)
    assert controlled.measured_correlation == pytest.approx(controlled.predicted_correlation, abs=0.025)
    assert controlled.measured_correlation > 0.92  # the limit for these targets behind four analysers is 0.95
    rig.bend(0.6)
    assert lab.verify("run").fiber == "moved"
    assert lab.recover("run").held_out_correlation > 0.9


def test_calibrate_fault_free_bench_keeps_basis(run):
    assert Lab.open(run).calibration.structure == "On held-out frames, the output basis and the input prior hold."


@given(SEEDS, st.integers(-3, 3))
def test_find_shifts_any_shift_is_recovered(seed, shift):
    masks, frames = record_frames(create_matrix(seed=seed), 100, seed=seed)
    shifted = torch.from_numpy(np.roll(frames, shift, 0)).flatten(1)
    assert {estimate for _, estimate in find_shifts(torch.from_numpy(masks), shifted)} == {shift}
    assert not find_shifts(torch.from_numpy(masks[::-1].copy()), shifted)


@given(SEEDS, st.integers(1, 30), st.integers(2, 30))
def test_basis_from_fields_round_trip_is_exact(seed, rows, pixels):
    fields = join_complex(sample_normal(2, rows, pixels, seed=seed, device=CPU))
    basis = OutputBasis.from_fields(
        torch.ones(1, pixels, dtype=torch.bool), fields.abs().square().sum(0), fields, 1e-11
    )
    assert len(basis.functions) <= min(2 * rows, pixels)
    torch.testing.assert_close(basis.expand_coefficients(basis.project_fields(fields)), fields, atol=1e-4, rtol=0)


@given(SEEDS, st.integers(1, 7), st.integers(1, 7))
def test_patch_filter_commutes_with_pixel_gain_and_phase(seed, height, width):
    patches = PatchFilter(torch.arange(height * width).view(height, width), CPU_FLOAT32)
    weights = sample_normal(2, 20, height * width, seed=seed, device=CPU)
    factors = join_complex(sample_normal(2, height * width, seed=seed + 1, device=CPU))
    expected = join_complex(patches.filter_weights(weights, 0.5)) * factors
    torch.testing.assert_close(
        join_complex(patches.filter_weights(split_complex(join_complex(weights) * factors), 0.5)),
        expected,
        atol=1e-3,
        rtol=0,
    )
    torch.testing.assert_close(patches.filter_weights(weights, 1e-3), weights, atol=0.02, rtol=0)


def test_binning_mosaic_round_trip_keeps_each_sublattice():
    frames = torch.from_numpy(
        compute_intensity(create_mosaic((64, 60), 0.04), np.random.default_rng(0).uniform(0, 7, (96, 4, 4)), (64, 60))
    ).float()
    binning = Binning.from_state(Binning.from_speckle(frames).get_state())
    assert binning.period == 2
    assert max(binning.shape) < 50
    assert compute_pearson(binning.expand_images(binning.reduce_frames(frames)), frames).min() > 0.99


@given(SEEDS, st.integers(24, 200), st.integers(1, 3))
def test_split_recording_repeated_masks_stay_in_one_partition(seed, count, repeats):
    masks = sample_normal(count, 2, 2, seed=seed, device=CPU).repeat(repeats, 1, 1)
    training_rows, held_out_rows = split_recording(masks, seed)
    assert not {row % count for row in training_rows} & {row % count for row in held_out_rows}
    assert len(training_rows) + repeats * len(held_out_rows) == len(masks)
