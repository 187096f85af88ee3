"""The linear operators and the proximal solvers, against scikit-learn and known dictionaries."""

from itertools import repeat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import Lasso, MultiTaskLasso

from models.inverse.dictionary import Autoencoder, Coding
from models.inverse.error_bars import DictionarySensing
from models.inverse.operators import Convolution, CosineRows, Dense, SeparableDictionary, estimate_norm_bound
from models.inverse.proximal import (
    ProximalLayer,
    dense_and_sparse,
    grouped,
    lasso,
    soft_threshold,
    threshold_nonnegative,
    unroll_layers,
)

SEEDS = st.integers(0, 2**16)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def make_unit_columns(*shape, dtype=torch.float64):
    return torch.nn.functional.normalize(torch.randn(*shape, dtype=dtype), dim=0)


def make_sparse_codes(count, size, active, group=1):
    """Return `count` code vectors, each with `active` nonzero groups of norm 1 to 2."""
    is_active = torch.rand(count, size // group).argsort(1) < active
    codes = torch.nn.functional.normalize(torch.randn(count, size // group, group, dtype=torch.float64), dim=2)
    return (codes * (is_active * (1 + torch.rand(is_active.shape)))[..., None]).flatten(1)


def fit_reference(model, a, y):
    return torch.from_numpy(model.set_params(fit_intercept=False, tol=1e-12, max_iter=10**5).fit(a, y).coef_)


@given(SEEDS, st.integers(2, 12), st.integers(2, 12), st.sampled_from([torch.float64, torch.complex128]))
def test_adjoint_each_operator_passes_inner_product_test(seed, a, b, dtype):
    torch.manual_seed(seed)
    families = SeparableDictionary((a, b), [(make_unit_columns(a, 3), make_unit_columns(b, 2)), None])
    cases = [
        (Dense(make_unit_columns(a, b, dtype=dtype)), (2, b)),
        (Convolution(make_unit_columns(3, 5, 5, dtype=dtype)), (2, 3, a, b)),
    ]
    if not dtype.is_complex:
        cases += [(families, (2, 6 + a * b)), (DictionarySensing(make_unit_columns(5, a * b), families), (6 + a * b,))]
        cases += [(CosineRows(a * b, torch.randperm(a * b)[:a], dtype), (2, a * b))]
    for operator, shape in cases:
        x = torch.randn(shape, dtype=dtype)
        y = torch.randn_like(image := operator.forward(x))
        assert torch.allclose((image * y.conj()).sum(), (x * operator.adjoint(y).conj()).sum())


@given(SEEDS, st.integers(2, 40))
def test_cosine_rows_match_scipy_dct(seed, size):
    torch.manual_seed(seed)
    rows = torch.randperm(size)[: 1 + seed % size]
    operator, matrix = CosineRows(size, rows, torch.float64), dct(np.eye(size), norm="ortho", axis=0)[rows.tolist()]
    assert np.allclose(operator.forward(torch.eye(size).double()).T, matrix)
    assert np.allclose(operator.to_dense(), matrix)
    assert np.allclose(operator.column_power, (matrix**2).sum(0))


def test_norm_bounds_are_tight_overestimates():
    matrix, filters = make_unit_columns(30, 50), Convolution(make_unit_columns(4, 5, 5))
    assert 1 <= estimate_norm_bound(Dense(matrix), matrix[0]) / torch.linalg.matrix_norm(matrix, 2) ** 2 <= 1.051
    assert (
        1 <= filters.compute_norm_bound() / estimate_norm_bound(filters, make_unit_columns(1, 4, 40, 40)) * 1.05 <= 1.2
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_unroll_one_orthonormal_layer_equals_soft_threshold(dtype):
    a, y = torch.linalg.qr(make_unit_columns(20, 20, dtype=dtype)).Q, torch.randn(20, dtype=dtype)
    u = a.mH @ y
    assert (
        unroll_layers(y, [ProximalLayer(Dense(a), 1, 0.5, soft_threshold)]) - u.sgn() * (u.abs() - 0.5).relu()
    ).abs().max() < 1e-12


@pytest.mark.parametrize("positive", [False, True])
def test_lasso_matches_scikit_learn(positive):
    a = make_unit_columns(64, 128)
    y = a @ make_sparse_codes(1, 128, 6)[0] + 0.01 * torch.randn(64)
    actual = lasso(Dense(a), y, 0.05, 3000, threshold_nonnegative if positive else soft_threshold)
    assert (actual - fit_reference(Lasso(0.05 / 64, positive=positive), a, y)).abs().max() < 1e-5


@given(SEEDS, st.sampled_from([torch.float64, torch.complex128]))
def test_ista_objective_is_monotonic(seed, dtype):
    torch.manual_seed(seed)
    a, y, objectives = Dense(make_unit_columns(10, 20, dtype=dtype)), torch.randn(10, dtype=dtype), []

    def record_objective(u, threshold):
        objectives.append((y - a.forward(x := soft_threshold(u, threshold))).norm() ** 2 / 2 + 0.1 * x.abs().sum())
        return x

    unroll_layers(
        y, repeat(ProximalLayer(a, 1 / estimate_norm_bound(a, a.matrix[0]), 0.1, record_objective), 20), momentum=False
    )
    assert torch.stack(objectives).diff().max() < 1e-12


def test_autoencoder_training_recovers_true_dictionary():
    """λ must be comparable to the codes. At 1/15 of their size, many dictionaries reconstruct equally well."""
    truth = make_unit_columns(32, 48)
    y = (0.3 * make_sparse_codes(4096, 48, 3) @ truth.T).float()
    network = Autoencoder((truth + 0.75 * make_unit_columns(32, 48)).float(), Coding(0.1, 25))

    def compute_similarity():
        cosines = (network.atoms.detach().T @ truth.float()).abs().numpy()
        return cosines[linear_sum_assignment(-cosines)].mean()

    assert compute_similarity() < 0.82
    network.fit(y, 80, 0.01)
    assert compute_similarity() > 0.97


@given(SEEDS, st.booleans())
def test_grouped_size_one_equals_elementwise_threshold(seed, positive):
    u = torch.randn(3, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    assert torch.allclose(
        grouped(1, positive=positive)(u, 0.4), (threshold_nonnegative if positive else soft_threshold)(u, 0.4)
    )


def test_grouped_positive_rectifies_first_with_finite_gradient():
    u = torch.tensor([3.0, -40, 4, 0, 0, 0], requires_grad=True)
    (shrunk := grouped(3, positive=True)(u, 1.0)).sum().backward()
    assert shrunk.tolist() == pytest.approx([2.4, 0, 3.2, 0, 0, 0])
    assert u.grad.isfinite().all()


def test_group_lasso_matches_scikit_learn_and_optimality_conditions():
    a = make_unit_columns(40, 80)
    y = a @ make_sparse_codes(1, 320, 4, 4).view(80, 4) + 0.01 * torch.randn(40, 4)
    actual = lasso(Dense(torch.kron(a, torch.eye(4))), y.flatten(), 0.05, 2000, grouped(4)).view(80, 4)
    assert (actual - fit_reference(MultiTaskLasso(0.05 / 40), a, y).T).abs().max() < 1e-5
    correlations, active = a.T @ (y - a @ actual), actual.norm(dim=1) > 0
    assert torch.allclose(correlations[active], 0.05 * torch.nn.functional.normalize(actual[active]), atol=1e-6)
    assert correlations[~active].norm(dim=1).max() <= 0.05


def test_autoencoder_one_layer_recovers_groups_and_support():
    truth, codes = make_unit_columns(256, 128), make_sparse_codes(2000, 128, 2, 2).view(2000, 64, 2)
    is_active = codes.norm(dim=2) > 0
    clean = (torch.nn.functional.normalize(codes, dim=2) * (4 + torch.rand(2000, 64, 1))).flatten(1) @ truth.T
    y = (clean + clean.std() / 10**0.5 * torch.randn(clean.shape)).float()
    start = (truth + make_unit_columns(256, 128)).float()

    def train_autoencoder(weight, group):
        network = Autoencoder(start, Coding(weight, 1, group, step=1.0))
        network.fit(y, 150, 0.005, 256)
        return network, ((network.encode(y).view(2000, 64, 2) != 0).any(2) == is_active).all(1).float().mean()

    network, exact = train_autoencoder(2, 2)
    bases = (torch.linalg.qr(atoms.T.reshape(64, 2, 256).mT).Q for atoms in (network.atoms.detach(), truth.float()))
    assert torch.linalg.svdvals(next(bases).mT @ next(bases)).mean() > 0.95
    assert exact > 0.95
    plain, _ = train_autoencoder(1.5, 1)
    assert ((plain.encode(y) != 0) == is_active.repeat_interleave(2, 1)).all(1).float().mean() < exact


@pytest.mark.parametrize("dense_weight", [1, np.inf])
def test_dense_and_sparse_matches_lasso_on_projected_problem(dense_weight):
    a, b = make_unit_columns(80, 8), make_unit_columns(80, 100)
    y = a @ torch.randn(8).double() + b @ make_sparse_codes(1, 100, 4)[0] + 0.01 * torch.randn(80)
    x, u = dense_and_sparse(a, b, y, 0.05, 2000, dense_weight)
    projector = a @ a.pinverse()
    w = torch.eye(80) - projector + projector / (1 + dense_weight) ** 0.5
    assert (u - fit_reference(Lasso(0.05 / 80), w @ b, w @ y)).abs().max() < 1e-5
    assert (a @ x - projector @ (y - b @ u) / (1 + 1 / dense_weight)).abs().max() < 1e-5


def test_dense_and_sparse_strong_dense_part_outperforms_lasso():
    a, b, u = make_unit_columns(80, 8), make_unit_columns(80, 100), make_sparse_codes(1, 100, 4)[0]
    y = b @ u + 10 * (b @ u).norm() * torch.nn.functional.normalize(a @ torch.randn(8).double(), dim=0)
    assert (dense_and_sparse(a, b, y, 0.01, 1000)[1] - u).norm() < 0.05 * u.norm()
    assert (lasso(Dense(b), y, 0.01, 1000) - u).norm() > 0.5 * u.norm()
