"""The fast products agree with their dense definitions, and the two input spaces agree with each other."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from app.lab import Lab
from app.procedures.acquisition.probe_dataset import generate_random_masks
from app.procedures.calibration import trainer
from drivers.slm.panel.geometry import Panel
from models.core import matrix_products
from models.core.compute import ComputeContext, ignore_progress, join_complex, sample_normal, split_complex
from models.core.matrix_products import ComplexMatrix, compute_gram_matrix, multiply_complex_matrices, multiply_matrices
from models.fiber.mask_optimization import unrolled
from models.fiber.transmission import iterative_space, probe_blocks
from models.fiber.transmission.adaptive_vae import AdaptiveVAE
from models.fiber.transmission.drift import CalibrationDrift
from models.fiber.transmission.functions import CosineFunctions, DenseFunctions, load_functions
from models.fiber.transmission.input_space import EigenSpace
from models.fiber.transmission.input_spectrum import InputSpectrum
from models.fiber.transmission.iterative_space import IterativeSpace, create_input_space
from models.fiber.transmission.operator import Transmission, TransmissionOperator, to_input_fields
from models.fiber.transmission.prior import InputPrior, estimate_prior_from_matrix, estimate_prior_from_power
from models.fiber.transmission.probe_blocks import ProbeOperator, generate_structured_levels
from tests.support.compute_devices import DEVICES
from tests.support.simulated_bench import create_faulty_config, generate_spot_targets

CPU = torch.device("cpu")
CPU_FLOAT32 = ComputeContext(CPU, torch.float32)
SEEDS = st.integers(0, 10**6)


def sample_complex(*shape, seed):
    return join_complex(sample_normal(2, *shape, seed=seed, device=CPU))


def assert_relatively_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


def create_disc_mask(height, width):
    y, x = torch.meshgrid(torch.linspace(-1.2, 1.2, height), torch.linspace(-1.2, 1.2, width), indexing="ij")
    return torch.hypot(y, x) < 1


def create_structured_fields(seed, indices, shape):
    levels = np.stack([generate_structured_levels(seed, index, shape, 256) for index in indices])
    return to_input_fields(torch.from_numpy(levels * (2 * np.pi / 256)).float())


def create_window_prior(side):
    """Return a prior that accepts a disc of positions and an off-centre disc of angles."""
    angles = torch.fft.ifftshift(create_disc_mask(side + 4, side + 4)).roll(1, 0).float()
    return InputPrior.from_windows(create_disc_mask(side, side).float(), angles, 0, 0.03)


@given(SEEDS, st.integers(1, 9), st.integers(1, 9), st.integers(1, 9))
def test_complex_matrix_products_match_native_products(seed, row_count, column_count, width):
    matrix = sample_complex(row_count, column_count, seed=seed)
    right, left = sample_complex(column_count, width, seed=seed + 1), sample_complex(width, row_count, seed=seed + 2)
    product = ComplexMatrix.from_complex(matrix, torch.float32)
    assert_relatively_close(join_complex(product.multiply(split_complex(right))), matrix @ right)
    assert_relatively_close(join_complex(product.multiply(split_complex(left.T), is_adjoint=True)), matrix.mH @ left.T)
    assert_relatively_close(multiply_complex_matrices(left, matrix, torch.float64), left @ matrix)
    assert_relatively_close(join_complex(compute_gram_matrix(split_complex(matrix))), matrix @ matrix.mH)


def test_multiply_matrices_by_convolution_matches_matmul(monkeypatch):
    monkeypatch.setattr(matrix_products, "MIN_CONVOLUTION_SIDES", (1, 1, 1))
    a, b = sample_normal(30, 20, seed=0, device=CPU), sample_normal(40, 30, seed=1, device=CPU)
    assert_relatively_close(multiply_matrices(a.T, b.T), a.T @ b.T)
    assert_relatively_close(multiply_matrices(b, a), b @ a)


@given(SEEDS, st.integers(8, 20), st.integers(8, 20), st.floats(0.1, 0.8), st.integers(1, 3))
def test_cosine_functions_match_their_dense_matrix(seed, height, width, band, channel_count):
    core_mask = create_disc_mask(height, width)[2:]  # the grid's border cuts the core
    functions, frequencies = CosineFunctions.from_band(core_mask, band)
    weights = 1 + sample_normal(int(core_mask.sum()), seed=seed, device=CPU).abs()
    dense = DenseFunctions(functions.expand(torch.eye(len(functions)))[:, 0]).scale_pixels(weights)
    functions = load_functions(functions.get_state(), core_mask).scale_pixels(weights)
    coefficients = sample_normal(2, 3, channel_count * len(functions), seed=seed, device=CPU)
    fields = dense.expand(coefficients)
    assert frequencies.max() < band
    assert_relatively_close(functions.expand(coefficients), fields)
    assert_relatively_close(functions.project(fields), dense.project(fields))
    assert_relatively_close(functions.pad_functions().expand(coefficients), functions.pad_values(fields))


def test_cosine_functions_are_orthonormal_on_padded_and_coarse_pixels():
    core_mask = create_disc_mask(40, 34)
    functions, _ = CosineFunctions.from_band(core_mask, 0.2)
    coarse = functions.downsample_functions()
    intensity = functions.downsample_intensity(torch.ones(1, int(core_mask.sum())))
    identity = torch.eye(len(functions))
    for variant in functions.pad_functions(), coarse:
        assert_relatively_close(variant.project(variant.expand(identity)), identity)
    assert intensity.shape[1] < 0.5 * core_mask.sum()
    assert float(intensity.sum()) == pytest.approx(float(core_mask.sum()), rel=0.03)


@given(SEEDS)
def test_downsample_intensity_is_intensity_of_downsampled_field(seed):
    functions, _ = CosineFunctions.from_band(torch.nn.functional.pad(torch.ones(40, 34, dtype=bool), (1,) * 4), 0.2)
    coefficients = sample_normal(2, 3, len(functions), seed=seed, device=CPU)
    fine, coarse = (f.expand(coefficients).square().sum((0, 2)) for f in (functions, functions.downsample_functions()))
    assert_relatively_close(functions.downsample_intensity(fine), coarse)


@given(SEEDS, st.integers(2, 7), st.integers(2, 7), st.floats(0, 0.5))
def test_input_spectrum_loses_at_most_tolerance_and_has_adjoint(seed, height, width, tolerance):
    matrix = sample_complex(height * width + 1, 5, seed=seed)
    spectrum = InputSpectrum.from_matrix(matrix, (height, width), tolerance)
    inputs = torch.nn.functional.pad(torch.eye(height * width)[:, None], (0, 0, 0, 1))
    spectra = spectrum.forward(inputs)
    fields = TransmissionOperator(spectrum.transform_matrix(matrix), None, torch.float32).forward(spectra)
    error = join_complex(fields.transpose(0, 1)) - matrix[:-1] - matrix[-1]
    assert error.norm() ** 2 <= (tolerance + 1e-5) * matrix[:-1].norm() ** 2
    other = sample_normal(*spectra.shape, seed=seed + 1, device=CPU)
    assert (spectra * other).sum() == pytest.approx(float((inputs * spectrum.adjoint(other)).sum()), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_actor_with_input_spectrum_reaches_correlation_of_all_inputs(device, monkeypatch):
    prior = InputPrior.from_windows(torch.ones(16, 16), create_disc_mask(16, 16).float(), 0, 0.03)
    matrix = prior.apply(sample_complex(257, 30, seed=0)).to(device)
    transmission = Transmission.from_matrix(matrix, 30, (16, 16), ComputeContext(matrix.device, torch.float32), 0.03)
    transmission = replace(transmission, uncertainty_factor=0.02 * transmission.matrix[:, :3])
    targets = (sample_normal(40, 30, seed=1, device=matrix.device) > 0.5).float()
    actor, objective = unrolled.UnrolledActor(28, 0.003, matrix.device), unrolled.ProjectionLoss(transmission, 0)
    correlations = []
    for min_column_count in 31, 1:
        monkeypatch.setattr(unrolled, "OPTIONS", replace(unrolled.OPTIONS, min_spectrum_columns=min_column_count))
        masks = actor.compute_inputs(transmission, targets, ignore_progress).flatten(1)
        correlations.append(float(objective.evaluate_phases(masks, objective.normalize_targets(targets))[2].mean()))
    assert len(unrolled._select_spectrum(transmission, 40).index) < 180
    assert correlations[1] > max(correlations[0] - 0.003, 0.95)


@given(SEEDS, st.booleans(), st.sampled_from([3, 9]))
def test_transmission_operator_adjoint_preserves_inner_product(seed, has_basis, batch_size):
    functions = DenseFunctions(sample_normal(4, 6, seed=seed, device=CPU)) if has_basis else None
    operator = TransmissionOperator(sample_complex(8, 4, seed=seed + 1), functions, torch.float32)
    inputs = sample_normal(batch_size, 2, 7, seed=seed + 2, device=CPU)
    fields = operator.forward(inputs) - operator.forward(0 * inputs)
    other = sample_normal(*fields.shape, seed=seed + 3, device=CPU)
    assert (fields * other).sum() == pytest.approx(float((inputs * operator.adjoint(other)).sum()), abs=1e-3)


@settings(max_examples=10)
@given(SEEDS, st.integers(16, 35), st.integers(16, 35))
def test_probe_operator_with_missing_and_arbitrary_masks_matches_dense_products(seed, height, width):
    indices = [*range(20), *range(25, 70), *range(1020, 1060)]
    arbitrary = to_input_fields(9 * sample_normal(5, height, width, seed=seed, device=CPU))
    fields = torch.cat([create_structured_fields(seed, indices, (height, width)), arbitrary])
    fields *= 1 + sample_normal(len(fields), 1, seed=seed, device=CPU).abs()  # exposures
    operator = ProbeOperator(fields, (height, width))
    matrix, rows = sample_complex(fields.shape[1], 3, seed=seed), sample_complex(len(fields), 3, seed=seed + 1)
    assert operator.dense_index.tolist() == list(range(len(indices), len(fields)))
    assert_relatively_close(operator.forward(matrix), fields @ matrix)
    assert_relatively_close(operator.adjoint(rows), fields.mH @ rows)


def test_probe_operator_phase_stepping_series_forms_no_block():
    masks = (9 * sample_normal(1, 32, 32, seed=0, device=CPU)).repeat(8, 1, 1)
    masks[range(8), 0, range(8)] += 1
    assert len(ProbeOperator(to_input_fields(masks), (32, 32)).dense_index) == 8


@pytest.mark.parametrize(("first_structured", "dense_count"), [(None, 40), (10, 10)])
def test_generate_random_masks_forms_blocks_from_first_structured_index(first_structured, dense_count):
    fields = to_input_fields(torch.from_numpy(generate_random_masks(3, range(40), (40, 40), Panel(), first_structured)))
    assert ProbeOperator(fields, (40, 40)).dense_index.tolist() == list(range(dense_count))
    assert fields[:, :-1].mean(1).abs().max() < 0.1


def test_input_prior_is_hermitian_and_is_recovered_from_samples():
    prior = create_window_prior(12)
    covariance = prior.apply(torch.eye(prior.size) + 0j)
    assert_relatively_close(covariance.mH, covariance)
    assert float(covariance.trace().real) == pytest.approx(1 + 0.03 + prior.unmodulated, rel=1e-4)
    matrix = torch.linalg.cholesky(covariance) @ sample_complex(prior.size, 700, seed=0)
    fields = to_input_fields(9 * sample_normal(600, 12, 12, seed=1, device=CPU))
    power = (fields @ matrix).abs().square().sum(1)
    from_power = estimate_prior_from_power(fields[:, :-1].view(-1, 12, 12), power, ignore_progress)
    flat_error = (InputPrior.create_flat((12, 12), CPU).apply(matrix) - covariance @ matrix).norm()
    for estimate in estimate_prior_from_matrix(matrix, (12, 12)), from_power:
        assert (estimate.apply(matrix) - covariance @ matrix).norm() < 0.6 * flat_error


@given(SEEDS, st.integers(3, 40))
def test_eigen_space_fields_match_its_matrix(seed, frame_count):
    inputs = to_input_fields(6 * sample_normal(frame_count, 3, 3, seed=seed, device=CPU))
    space = EigenSpace(inputs, InputPrior.create_flat((3, 3), CPU), 1e-3, CPU_FLOAT32, ignore_progress)
    weights = space.sample_weights(5, seed)
    assert_relatively_close(space.forward(weights), split_complex(inputs @ space.compute_matrix(weights)), 2e-3)
    assert_relatively_close(space.adjoint(space.forward(weights)), weights, 2e-3)


@given(SEEDS, st.integers(3, 12), st.integers(2, 12))
def test_equalize_weights_keeps_singular_vectors_and_shrinks_largest_values(seed, row_count, column_count):
    inputs = torch.eye(row_count, 17) + 0j
    space = EigenSpace(inputs, InputPrior.create_flat((4, 4), CPU), 1e-3, CPU_FLOAT32, ignore_progress)
    weights = space.sample_weights(column_count, seed)
    left, before, right = torch.linalg.svd(join_complex(weights), full_matrices=False)
    space.equalize_weights(weights, 0.2)
    ratios = (left.mH @ join_complex(weights) @ right.mH) / before
    torch.testing.assert_close(ratios, ratios.diag().real.diag() + 0j, atol=2e-3, rtol=0)
    assert (ratios.diag().real.diff() > -1e-4).all()
    assert 0 < ratios[0, 0].real < 1


@given(SEEDS, st.integers(5, 30))
def test_uncertainty_factor_spans_only_unprobed_directions(seed, frame_count):
    inputs = to_input_fields(9 * sample_normal(frame_count + 50, 8, 8, seed=seed, device=CPU))
    space = EigenSpace(inputs[:frame_count], InputPrior.create_flat((8, 8), CPU), 1e-3, CPU_FLOAT32, ignore_progress)
    variance = (inputs @ space.compute_uncertainty_factor()).abs().square().sum(1)
    assert variance[:frame_count].max() < 0.01
    assert 0.15 < variance[frame_count:].mean() < 1 - frame_count / 65


@pytest.mark.parametrize(("drift", "unmodulated"), [(0, 0.02), (0.2, 0.02), (0, 0.5)])
@pytest.mark.parametrize("device", DEVICES)
def test_iterative_space_converges_to_eigen_space(device, drift, unmodulated, monkeypatch):
    monkeypatch.setattr(iterative_space, "OPTIONS", replace(iterative_space.OPTIONS, min_rank=100))
    context, prior = ComputeContext(torch.device(device), torch.float32), create_window_prior(probe_blocks.TILE_SIDE)
    prior = replace(prior, positions=prior.positions.to(device), angles=prior.angles.to(device))
    prior = replace(prior, unmodulated=unmodulated)
    bright = 4 * to_input_fields(0.3 * sample_normal(6, 16, 16, seed=0, device=CPU))  # alike, as the Actor's masks are
    inputs = torch.cat([create_structured_fields(0, range(192, 320), (16, 16)), bright]).to(device)
    matrix = prior.apply(sample_complex(prior.size, 4, seed=1).to(device))
    with torch.device("meta"):  # a tensor that is created without a device fails here
        frame_weights = CalibrationDrift(len(inputs), drift, context.device).frame_weights
        space = create_input_space(lambda: inputs, frame_weights, prior, 1e-4, context, ignore_progress)
        exact, target = space.to_eigen_space(), split_complex(inputs @ matrix)
        noise = (0.1 * space.mean_eigenvalue).expand(4)
        weights = space.compute_weights(matrix)
        assert_relatively_close(space.forward(weights), target, 0.1)
        for _ in range(20):
            weights = space.update_weights(weights, target - space.forward(weights), noise)
        expected = exact.compute_matrix(exact.fit_weights(target, noise, weights, target))
        assert isinstance(space, IterativeSpace)
        assert_relatively_close(space.compute_matrix(weights), expected, 0.06)
        exact.mean_eigenvalue = space.mean_eigenvalue  # it sets the noise, and each space estimates it differently
        factors = space.compute_uncertainty_factor(), exact.compute_uncertainty_factor()
        assert_relatively_close(*(factor @ factor.mH for factor in factors), 0.15)


def test_calibrate_with_structured_probes_fits_matrix_free_and_controls(monkeypatch):
    monkeypatch.setattr(probe_blocks, "MIN_STRUCTURED_MODES", 10)
    monkeypatch.setattr(probe_blocks, "BLOCK_LENGTH", 32)
    monkeypatch.setattr(
        iterative_space, "OPTIONS", replace(iterative_space.OPTIONS, min_rank=100, max_dense_fraction=0.7)
    )
    spaces, construct = [], IterativeSpace.__init__
    monkeypatch.setattr(IterativeSpace, "__init__", lambda *arguments: spaces.append(construct(*arguments)))
    lab = Lab(create_faulty_config(slm={"input_shape": (16, 16)}))
    assert lab.calibrate("run", 240).held_out_correlation > 0.9
    assert spaces
    assert lab.open("run").manifest.first_structured_probe == 96
    assert lab.control("run", generate_spot_targets(4), rounds=1).measured_correlation > 0.98


@pytest.mark.parametrize(("max_dropped_fraction", "dropped_count"), [(0.03, 0), (0.5, 96)])
def test_calibrate_with_structured_probes_drops_pilot_only_if_small(max_dropped_fraction, dropped_count, monkeypatch):
    monkeypatch.setattr(probe_blocks, "MIN_STRUCTURED_MODES", 10)
    monkeypatch.setattr(probe_blocks, "BLOCK_LENGTH", 32)
    monkeypatch.setattr(trainer, "MAX_DROPPED_FRACTION", max_dropped_fraction)
    counts, fit = [], AdaptiveVAE._fit
    monkeypatch.setattr(
        AdaptiveVAE, "_fit", lambda model, data, *rest: [counts.append(len(data)), fit(model, data, *rest)]
    )
    result = Lab(create_faulty_config(slm={"input_shape": (16, 16)})).calibrate("run", 300)
    assert result.converged
    assert counts == [result.probes - dropped_count]
