"""Mathematical properties of the latent space of deformations."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.core.compute import join_complex, sample_normal
from models.fiber.tracking.deformation_basis import DeformationBasis, DeformationState
from models.fiber.tracking.vamp import AmplitudeObservations, TemporalPrior
from models.fiber.transmission.functions import DenseFunctions

CPU = torch.device("cpu")
SEEDS = st.integers(0, 10**6)


def sample_complex_normal(*shape, seed):
    return join_complex(sample_normal(2, *shape, seed=seed, device=CPU))


def create_basis(matrices):
    first, *others = (
        DeformationState(matrix, matrix[:, :0], 0.01, (0, index)) for index, matrix in enumerate(matrices)
    )
    basis = DeformationBasis([first])
    for state in others:
        basis.add_state(state, 4)
    return basis


@given(SEEDS, st.floats(0.1, 10))
def test_infer_latent_any_brightness_recovers_matrix(seed, brightness):
    matrices = sample_complex_normal(20, 30, seed=seed) + 0.5 * sample_complex_normal(3, 20, 30, seed=seed + 1)
    basis, inputs = create_basis(matrices), sample_complex_normal(3, 20, seed=seed + 2)
    expected = basis.combine_states(
        0.3 * sample_complex_normal(3, seed=seed + 3) + basis.get_unit_latent(seed % 3)
    ).matrix
    no_pixels = torch.zeros(3, 30, dtype=torch.bool)
    observations = AmplitudeObservations(inputs, brightness * (inputs @ expected).abs(), no_pixels, no_pixels[0])
    inferred = basis.combine_states(
        basis.infer_latent(observations, DenseFunctions(torch.eye(30)), torch.ones(1, 3, dtype=torch.bool))[0]
    ).matrix
    assert (
        float(torch.vdot(inferred.flatten(), expected.flatten()).abs() / (basis.matrix_norm * expected.norm())) > 0.99
    )
    assert float(inferred.norm()) == pytest.approx(float(basis.matrix_norm), rel=1e-3)


@given(SEEDS)
def test_infer_latent_excluded_frame_has_no_effect(seed):
    basis, inputs = (
        create_basis(sample_complex_normal(3, 20, 30, seed=seed)),
        sample_complex_normal(2, 20, seed=seed + 1),
    )
    no_pixels, frame_subsets = torch.zeros(2, 30, dtype=torch.bool), torch.tensor([[True, False]])
    observations = AmplitudeObservations(
        inputs, sample_complex_normal(2, 30, seed=seed + 2).abs(), no_pixels, no_pixels[0]
    )
    other = replace(observations, amplitude=torch.stack([observations.amplitude[0], observations.amplitude[1].flip(0)]))
    torch.testing.assert_close(
        *(
            basis.infer_latent(variant, DenseFunctions(torch.eye(30)), frame_subsets)
            for variant in (observations, other)
        )
    )


@given(SEEDS)
def test_add_state_full_basis_drops_redundant_state(seed):
    a, b, c, d = sample_complex_normal(4, 20, 30, seed=seed)
    basis = create_basis([a, b, 0.6 * a + 0.8j * d, c, d])
    assert [state.storage_key[1] for state in basis.states] == [0, 1, 3, 4]


@given(st.floats(0, 1), st.floats(0, 1), st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_temporal_prior_is_covariance_ending_at_total_change(jump, drift, times):
    covariance = TemporalPrior.from_drift(jump, torch.tensor(times), drift).covariance
    assert torch.linalg.eigvalsh(covariance).min() > -1e-5
    assert float(covariance[-1, -1]) == pytest.approx(jump + drift, abs=1e-6)
