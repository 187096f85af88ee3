"""The proximal and Bayesian solvers on every device. The meta device exposes tensors created without a device."""

import pytest
import torch

from models.core.compute import ComputeContext, ignore_progress
from models.core.metrics import compute_pearson
from models.inverse.convolutional import Design
from models.inverse.denoising import Denoiser, ExposureModel, find_best_blur_width
from models.inverse.dictionary import Autoencoder, Coding, initialize_grouped_atoms
from models.inverse.imaging import reconstruct_sample
from models.inverse.operators import CosineRows
from models.inverse.sample_prior import SamplePrior
from models.inverse.sensing_problem import SensingProblem
from models.inverse.sparse_bayes import sparse_bayes
from tests.support.compute_devices import DEVICES
from tests.support.imaging_fixtures import make_point_sample, make_speckle

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize(
    ("method", "solver", "min_correlation"),
    [
        ("bayes", "exact", 0.99),
        ("bayes", "cg", 0.99),
        ("fista", "auto", 0.99),
        ("group", "auto", 0.8),
        ("background", "auto", 0.98),
        ("ridge", "cg", 0.6),
    ],
)
def test_reconstruct_sample_each_method_recovers_points(device, method, solver, min_correlation):
    patterns, truth = (
        torch.from_numpy(array).to(device) for array in (make_speckle(80, (12, 12)), make_point_sample((12, 12), 3))
    )
    with torch.device("meta"):
        result = reconstruct_sample(patterns, (patterns * truth).sum((1, 2)), method, solver, ignore_progress)
    assert compute_pearson(result.mean[None], truth[None]) > min_correlation
    assert result.variance.min() > 0
    assert result.converged


@pytest.mark.parametrize("solver", ["exact", "cg"])
def test_sparse_bayes_each_solver_recovers_spike(device, solver):
    rows = torch.randperm(64, generator=torch.Generator().manual_seed(0))[:32].to(device)
    z = torch.eye(64, device=device)[5]
    with torch.device("meta"):
        operator = CosineRows(64, rows)
        result = sparse_bayes(operator, operator.forward(z), 0.01, iterations=15, solver=solver)
    assert (result.posterior.mean - z).norm() < 0.02


@pytest.mark.parametrize("gradient", ["output", "network"])
def test_sample_prior_localized_samples_learns_envelope(device, gradient):
    patterns, prior = torch.from_numpy(make_speckle(60, (12, 12))).float().to(device), SamplePrior().to(device)
    samples = torch.rand(12, 12, 12, generator=torch.Generator().manual_seed(0)).to(device)
    samples[..., 3:] = 0
    with torch.device("meta"):
        prior.fit(
            [SensingProblem.from_readings(patterns, samples.flatten(1) @ patterns.flatten(1).T)],
            20,
            gradient,
            ignore_progress,
        )
        envelope = prior.compute_envelope((12, 12)).view(12, 12)
        assert (
            reconstruct_sample(patterns, (patterns * samples[0]).sum((1, 2)), prior, "auto", ignore_progress).residual
            < 0.7
        )
    assert envelope[:, :3].mean() > 2 * envelope[:, 7:].mean()


@pytest.mark.parametrize("kind", ["plain", "group", "dense-sparse", "equivariant", "learned-group"])
def test_denoiser_each_architecture_reduces_error(device, kind):
    clean = 20 * torch.from_numpy(make_speckle(8, (16, 16), 4)).float()
    short, clean = torch.poisson(clean, torch.Generator().manual_seed(0)).to(device), clean.to(device)
    denoiser = Denoiser(Design(kind, 8, 5, 2), 0, 1, 1).to(device)
    with torch.device("meta"):
        assert ExposureModel.from_pixels(short, 10 * clean).ratio == pytest.approx(0.1, rel=0.05)
        assert find_best_blur_width(short, clean) > 0.3
        before = denoiser.denoise_frames(short, ComputeContext.from_names(device))
        denoiser.fit(short, clean, 15)
        after = denoiser.denoise_frames(short, ComputeContext.from_names(device))
    assert (after - clean).norm() < 0.8 * (before - clean).norm()


def test_autoencoder_complex_data_reduces_error(device):
    y = torch.randn(60, 10, dtype=torch.complex64, generator=torch.Generator().manual_seed(0)).to(device)
    with torch.device("meta"):
        network = Autoencoder(initialize_grouped_atoms(y, 3, 2), Coding(0.1, 5, 2, dense=2))
        before = (network.decode(network.encode(y)) - y).norm()
        network.fit(y, 20, 0.03)
        assert (network.decode(network.encode(y)) - y).norm() < 0.95 * before
