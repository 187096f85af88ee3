"""Conjugate gradients, sparse Bayes and Bayesian unrolling, against dense algebra and scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard
from scipy.stats import truncnorm
from sklearn.decomposition import FactorAnalysis
from sklearn.linear_model import ARDRegression
from torch.distributions import MultivariateNormal

from models.core.compute import ignore_progress
from models.core.training import minimize_loss
from models.inverse import unrolling
from models.inverse.conjugate import solve
from models.inverse.operators import CosineRows, Dense, RandomStream
from models.inverse.posterior import CovarianceFreeSolver, compute_exact_posterior
from models.inverse.sparse_bayes import compute_truncated_moment, sparse_bayes
from models.inverse.unrolling import Latent, compute_surrogate_loss

DTYPES = [torch.float64, torch.complex128]


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def make_gaussian_problem(rows=96, columns=256, dtype=torch.float64):
    """Return Φ, y, the prior variances, the noise variance, and the posterior covariance."""
    a, prior = torch.randn(rows, columns, dtype=dtype) / rows**0.5, torch.randn(columns).double().exp()
    noise = prior.new_tensor(0.1)
    return a, torch.randn(rows, dtype=dtype), prior, noise, torch.linalg.inv(a.mH @ a / noise + torch.diag(1 / prior))


def make_sparse_problem(dtype=torch.float32, active=16):
    a, z = torch.randn(128, 512, dtype=dtype) / 128**0.5, torch.zeros(512, dtype=dtype)
    z[:active] = torch.randn(active, dtype=dtype)
    return Dense(a), z, a @ z + 0.01 * torch.randn(128, dtype=dtype)


def compute_relative_error(learned, z):
    return float((learned.posterior.mean - z).norm() / z.norm())


@given(st.integers(0, 2**16), st.integers(1, 12), st.sampled_from(DTYPES))
def test_solve_batch_with_zero_system_converges_with_finite_gradient(seed, size, dtype):
    torch.manual_seed(seed)
    root = torch.randn(size, size, dtype=dtype, requires_grad=True)
    a = root @ root.mH + torch.eye(size)
    right_hand_side = torch.randn(3, size, dtype=dtype) * torch.tensor([[1e-9], [0], [1e9]])
    result = solve(lambda x: x @ a.T, right_hand_side, a.diagonal().real, 100, 1e-24)
    assert result.converged.all()
    assert ((result.x @ a.T - right_hand_side).norm(dim=1) <= 1e-9 * right_hand_side.norm(dim=1)).all()
    assert torch.autograd.grad(result.x.real.sum(), root)[0].isfinite().all()


def test_solve_too_few_steps_reports_no_convergence():
    a, y, *_ = make_gaussian_problem(30, 30)
    assert not solve(lambda x: x @ a.T @ a, y, torch.ones(30).double(), 3, 1e-6).converged


@pytest.mark.parametrize("dtype", DTYPES)
def test_e_step_exact_and_probed_match_dense_solve(dtype):
    a, y, prior, noise, covariance = make_gaussian_problem(dtype=dtype)
    covariance_free = CovarianceFreeSolver(Dense(a), prior, noise, 1e-24)
    for result in (
        compute_exact_posterior(a, y, prior, noise),
        covariance_free.estimate_posterior(y, torch.from_numpy(hadamard(256)).to(dtype)),
    ):
        assert (result.mean - covariance @ a.mH @ y / noise).abs().max() < 1e-8
        assert (result.variance - covariance.diagonal().real).abs().max() < 1e-8
    few_probes_error, many_probes_error = (
        covariance_free.estimate_posterior(y, RandomStream(0).sample_signs(prior, k).to(dtype)).variance
        - covariance.diagonal()
        for k in (16, 256)
    )
    assert 3 < few_probes_error.norm() / many_probes_error.norm() < 5.5


def test_sparse_bayes_cg_matches_exact_with_monotonic_evidence():
    operator, z, y = make_sparse_problem()
    exact, covariance_free = (sparse_bayes(operator, y, 0.01, solver=item, probes=20) for item in ("exact", "cg"))
    assert abs(compute_relative_error(covariance_free, z) - compute_relative_error(exact, z)) < 0.01
    assert compute_relative_error(covariance_free, z) < 0.05
    assert covariance_free.posterior.converged
    assert (covariance_free.posterior.variance / exact.posterior.variance)[:16].log().abs().median() < 0.3
    assert torch.stack(exact.log_evidence).diff().min() > -1e-6


def test_sparse_bayes_auto_selects_cheaper_solver():
    assert sparse_bayes(make_sparse_problem()[0], torch.ones(128), iterations=0).solver == "exact"
    assert sparse_bayes(CosineRows(4096, torch.arange(1024)), torch.ones(1024), iterations=0).solver == "cg"


def test_sparse_bayes_complex_grouped_positive_or_unknown_noise_recovers_truth():
    operator, z, y = make_sparse_problem(torch.complex64, 48)
    assert compute_relative_error(sparse_bayes(operator, y, 0.01, iterations=20, solver="cg", group=8), z) < 0.03
    operator, z, _ = make_sparse_problem()
    assert (
        compute_relative_error(
            sparse_bayes(operator, operator.forward(z.abs()), 0.01, iterations=30, positive=True), z.abs()
        )
        < 0.03
    )
    tall = Dense(torch.randn(200, 20))
    learned = sparse_bayes(tall, tall.forward(z[:20]) + 0.3 * torch.randn(200), iterations=10)
    assert learned.noise.sqrt() == pytest.approx(0.3, rel=0.15)


def test_exact_posterior_matches_scikit_learn():
    a = torch.randn(60, 30).double()
    y = a[:, :5].sum(1) + 0.1 * torch.randn(60)
    ard = ARDRegression(fit_intercept=False).fit(a, y)
    is_retained = ard.lambda_ < ard.threshold_lambda
    result = compute_exact_posterior(
        a[:, is_retained], y, torch.from_numpy(1 / ard.lambda_[is_retained]), a.new_tensor(1 / ard.alpha_)
    )
    assert np.allclose(result.mean, ard.coef_[is_retained], atol=1e-8)
    assert np.allclose(result.variance, np.diag(ard.sigma_), atol=1e-8)


def test_exact_posterior_true_prior_covers_95_percent():
    a, _, prior, noise, _ = make_gaussian_problem(24, 64)
    draws = prior.sqrt() * torch.randn(200, 64)
    result = [compute_exact_posterior(a, a @ z + noise.sqrt() * torch.randn(24), prior, noise) for z in draws]
    covered = [(item.mean - z).abs() < 1.96 * item.variance.sqrt() for item, z in zip(result, draws, strict=True)]
    assert 0.93 < torch.stack(covered).float().mean() < 0.97


@given(st.integers(-8, 8), st.floats(0.1, 10))
def test_truncated_moment_matches_scipy(mean, variance):
    expected = truncnorm(-mean / variance**0.5, np.inf, mean, variance**0.5).moment(2)
    assert compute_truncated_moment(*torch.tensor([mean, variance], dtype=torch.float64)).item() == pytest.approx(
        expected, rel=1e-5
    )


def test_truncated_moment_zero_variance_is_squared_positive_part():
    assert compute_truncated_moment(torch.tensor([-1.0, 2]), torch.zeros(2)).tolist() == [0, 4]


@pytest.mark.parametrize("dtype", DTYPES)
def test_posterior_samples_both_methods_match_covariance(dtype):
    a, y, prior, noise, covariance = make_gaussian_problem(20, 30, dtype)
    model = Latent(Dense(a), 1 / prior, (1 / noise).expand(20))
    solved = model.solve_system(model.sample_perturbations(y[None], 20_000, RandomStream(0)), 30)
    for samples in (
        solved,
        CovarianceFreeSolver(Dense(a), prior, noise, 1e-8).sample_posterior(y, 20_000, RandomStream(0)).deviations,
    ):
        assert (samples.T @ samples.conj() / 20_000 - covariance).norm() < 0.05 * covariance.norm()


def compute_gradient_error(steps, gradient, dtype=torch.float64):
    """Return the largest error of the surrogate's gradients, with exact probes, against the dense likelihood's."""
    torch.manual_seed(1)
    parts = [torch.randn(*shape, dtype=dtype) for shape in ((20, 30), (30,), (20,))]
    parts = [
        item.requires_grad_() for item in (parts[0] / 8, *parts[1:], torch.rand(30).double(), torch.rand(20).double())
    ]
    (a, mean, offset), gamma, psi, y = parts[:3], parts[3].exp(), parts[4].exp(), torch.randn(4, 20, dtype=dtype)
    covariance, center = a / gamma @ a.mH + torch.diag(1 / psi), a @ mean + offset
    if dtype.is_complex:
        residual = ((y - center).conj() * torch.linalg.solve(covariance, (y - center).T).T).sum(1).mean()
        dense = residual.real + torch.linalg.slogdet(covariance).logabsdet
    else:
        dense = -MultivariateNormal(center, covariance).log_prob(y).mean()
    expected = torch.autograd.grad(dense, parts, retain_graph=True)
    deltas = 30**0.5 * torch.linalg.cholesky(torch.diag(gamma) + a.mH * psi @ a).T.detach()
    actual = torch.autograd.grad(
        compute_surrogate_loss(Latent(Dense(a), gamma, psi, mean, offset), y, deltas, steps, gradient), parts
    )
    return max(float((item - expected_item).abs().max()) for item, expected_item in zip(actual, expected, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gradient", ["output", "network"])
def test_surrogate_gradient_matches_likelihood_gradient(gradient, dtype):
    assert compute_gradient_error(40, gradient, dtype) < 1e-8


def test_surrogate_near_convergence_network_gradient_is_more_accurate():
    assert compute_gradient_error(8, "network") < compute_gradient_error(8, "output") / 10


@pytest.mark.parametrize("missing", [0, 0.3])
def test_unrolling_factor_analysis_matches_exact_likelihood(missing):
    y = torch.randn(1000, 3) @ torch.randn(3, 20) + (0.5 + torch.rand(20)) * torch.randn(1000, 20) + 1
    is_observed = (torch.rand(1000, 1, 20) >= missing).float()

    def create_parameters():
        loadings = 0.1 * torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
        return [item.requires_grad_() for item in (loadings, torch.zeros(20), torch.zeros(20))]

    def compute_likelihood(a, offset, log_psi):
        psi, data = log_psi.exp() * is_observed[:, 0], y - offset
        precision, b = torch.eye(3) + a.T * psi[:, None] @ a, (psi * data) @ a
        fit = (psi * data**2).sum(1) - (b * torch.linalg.solve(precision, b)).sum(1) + precision.logdet()
        return -(fit + ((np.log(2 * np.pi) - log_psi) * is_observed[:, 0]).sum(1)).mean() / 2

    def create_batch(_):
        return Latent(
            Dense(actual[0]), torch.ones(3), actual[2].exp() * (is_observed if missing else 1), offset=actual[1]
        ), y

    unrolling.fit(actual := create_parameters(), create_batch, 200, 0.1, solver_steps=3, samples=1 if missing else 300)
    if missing:
        minimize_loss(
            reference := create_parameters(), 0.1, 200, lambda _: [-compute_likelihood(*reference)], ignore_progress
        )
    best = compute_likelihood(*reference).item() if missing else FactorAnalysis(3).fit(y).score(y)
    assert compute_likelihood(*actual).item() == pytest.approx(best, abs=0.05)
