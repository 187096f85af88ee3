"""The convolutional networks, against `rot90` and least squares, and as denoisers."""

import numpy as np
import pytest
import torch

from models.core.compute import ComputeContext, ignore_progress
from models.core.training import minimize_loss
from models.inverse import denoising
from models.inverse.banks import FilterBank, LearnedGroupBank, RotationBank, create_rotation_matrix
from models.inverse.convolutional import Design, Network
from models.inverse.denoising import Denoiser, ExposureModel, blur_frames, compute_psnr, find_best_blur_width

SMALL = {"filters": 8, "side": 5, "layers": 3}


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def rotate_90(images):
    return torch.from_numpy(np.rot90(images.detach().numpy(), 1, (-2, -1)).copy())


def compute_equivariance_error(network, images):
    codes, after = (network.encode(item).unflatten(1, (-1, 4)) for item in (images, rotate_90(images)))
    assert codes.abs().max() > 0.01
    return max(
        (after - rotate_90(codes).roll(1, 2)).abs().max(),
        (network(rotate_90(images)) - rotate_90(network(images))).abs().max(),
    )


def train_network(network, noisy, clean, steps):
    losses = []

    def loss(_):
        losses.append((network(noisy) - clean).square().mean() + network.compute_penalty())
        return losses[-1:]

    minimize_loss(network.parameters(), 0.02, steps, loss, ignore_progress)
    return losses[0].item(), losses[-1].item()


def make_spots(frame_count, side=32):
    return 40 * blur_frames((torch.rand(frame_count, side, side) < 0.008).float(), 0.9)


def test_network_before_and_after_training_is_equivariant():
    network, images = Network(Design(**SMALL)).double(), torch.randn(2, 12, 12).double()
    assert compute_equivariance_error(network, images) < 1e-10
    train_network(network, images, blur_frames(images, 1), 20)
    assert compute_equivariance_error(network, images) < 1e-10


def test_network_unequal_thresholds_is_not_equivariant():
    images = torch.randn(2, 12, 12).double()
    filters = RotationBank(torch.randn(2, 5, 5).double()).compute_filters().detach()
    network = Network(Design(tied=True, **SMALL), [FilterBank(filters)])
    assert compute_equivariance_error(network, images) < 1e-10
    network.log_thresholds.data.normal_()
    assert compute_equivariance_error(network, images) > 1e-2


def test_rotation_bank_order_k_has_one_kth_of_parameters():
    def count_parameters(kind, order=4):
        return sum(item.numel() for item in Network(Design(kind, 12, order=order)).banks.parameters())

    assert count_parameters("plain") == 4 * count_parameters("equivariant") == 6 * count_parameters("equivariant", 6)


def test_rotation_bank_order_6_approximates_smooth_filters():
    y, x = torch.meshgrid(*[torch.arange(-4.0, 5)] * 2, indexing="ij")
    blob = torch.exp(-(x**2 + y**2) / 6)
    filters = RotationBank((x * blob)[None], 6).compute_filters()
    expected = (0.5 * x - 0.75**0.5 * y) * blob
    assert (filters[1] - expected / expected.norm()).norm() < 0.1
    assert torch.allclose(filters[3], -filters[0], atol=1e-6)


def test_equivariant_network_trained_on_horizontal_bars_generalizes_to_vertical():
    clean = 3.0 * (torch.rand(16, 16, 1) < 0.2).expand(-1, -1, 16)
    noisy, errors = clean + torch.randn(clean.shape), {}
    for kind in ("equivariant", "plain"):
        train_network(network := Network(Design(kind, **SMALL)), noisy[:8], clean[:8], 40)
        pairs = (noisy[8:], clean[8:]), (rotate_90(noisy[8:]), rotate_90(clean[8:]))
        errors[kind] = [(network(inputs) - expected).square().mean().item() for inputs, expected in pairs]
    assert errors["equivariant"][1] == pytest.approx(errors["equivariant"][0], rel=1e-5)
    assert errors["plain"][1] > max(1.5 * errors["plain"][0], errors["equivariant"][1])


@pytest.mark.parametrize("closure", ["none", "exact"])
def test_learned_group_with_90_degree_action_equals_rotation_bank(closure):
    base, images, design = torch.randn(2, 5, 5).double(), torch.randn(2, 9, 9).double(), Design(tied=True, **SMALL)
    learned = Network(design, [LearnedGroupBank(base, 4, closure, create_rotation_matrix(5, 0.25))])
    assert torch.equal(learned.encode(images), Network(design, [RotationBank(base)]).encode(images))


@pytest.mark.parametrize("transform", [rotate_90, lambda patches: patches.roll(1, -1)], ids=["turn", "shift"])
def test_learned_group_patch_pairs_recovers_action(transform):
    bank = LearnedGroupBank(torch.randn(1, 6, 6), 4 if transform is rotate_90 else 6, "none")
    patches = torch.randn(2000, 6, 6)
    x, y = patches.flatten(1), transform(patches).flatten(1)
    minimize_loss([bank.action], 0.05, 300, lambda _: [(x @ bank.actions()[0].T - y).square().mean()], ignore_progress)
    learned = bank.actions()[0].detach().numpy()
    assert np.abs(learned - np.linalg.lstsq(x.numpy(), y.numpy())[0].T).max() < 1e-3
    assert np.abs(learned - transform(torch.eye(36).view(36, 6, 6)).flatten(1).T.numpy()).max() < 1e-3
    assert bank.compute_closure_errors().sqrt() < 1e-2


def test_learned_group_after_training_is_invertible_and_closed_as_configured():
    clean, closure_errors = make_spots(4, 16), {}
    for closure in ("none", "penalty", "exact"):
        network = Network(Design("learned-group", closure=closure, tied=True, **SMALL))
        before = network.last.actions().detach().clone()
        first, last = train_network(network, clean + torch.randn(clean.shape), clean, 40)
        assert last < 0.8 * first
        assert (network.last.actions() - before).norm() > 0.1
        assert torch.linalg.svdvals(network.last.actions()).min() > 0.1
        closure_errors[closure] = network.last.compute_closure_errors().max()
    assert closure_errors["none"] > closure_errors["penalty"] > 1e-8 > closure_errors["exact"]


def test_dense_sparse_denoiser_spots_on_halo_separates_components():
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 32)] * 2, indexing="ij")
    halo, points = 8 * torch.rand(24, 1, 1) * torch.exp(-(x**2) - y**2), make_spots(24)
    noisy = (clean := halo + points) + torch.randn(clean.shape)
    denoiser = Denoiser(Design("dense-sparse", **SMALL), 0, 0, 1)
    denoiser.fit(noisy[:16], clean[:16], 50)
    estimates = (
        noisy[16:],
        blur_frames(noisy[16:], find_best_blur_width(noisy[:16], clean[:16])),
        denoiser(noisy[16:]).detach(),
    )
    raw, blur, denoised = (compute_psnr(item, clean[16:]) for item in estimates)
    print(f"noisy {raw:.1f} dB, Gaussian blur {blur:.1f} dB, network {denoised:.1f} dB")
    assert denoised > raw + 3
    dense, rest = denoiser.network.parts(noisy[16:])
    assert torch.allclose(dense + rest, denoiser.network(noisy[16:]), atol=1e-4)
    assert torch.corrcoef(torch.stack([rest.flatten(), points[16:].flatten()]))[0, 1] > 0.7


def test_exposure_model_from_pairs_recovers_ratio_and_noise():
    intensity = 20 * torch.rand(40, 32, 32) ** 4
    model = ExposureModel.from_pixels(
        2 * torch.poisson(intensity) + 3 * torch.randn(intensity.shape) + 100, 2 * torch.poisson(50 * intensity) + 100
    )
    assert (model.ratio, model.black, model.gain, model.floor) == pytest.approx((0.02, 100, 2, 9), rel=0.1)


def test_denoise_frames_tiled_matches_untiled(monkeypatch):
    denoiser, frames = Denoiser(Design(**SMALL), 0, 1, 4), 10 * torch.rand(2, 50, 70)
    monkeypatch.setattr(denoising, "TILE_SIDE_PX", 16)
    assert torch.allclose(
        denoiser.denoise_frames(frames, ComputeContext.from_names("cpu")), denoiser(frames), atol=1e-4
    )
