"""The Gaussian prior on the matrix's columns: which input positions and angles the fiber accepts.

Whichever plane the SLM is in, the fiber transmits a window a of positions and a window b of angles, so

    Σ(p, q) = a(p) a*(q) Σ_k b(k) exp(ik(q - p)).

Σ covers N = h · w inputs and the unmodulated light, which is last. It is applied as a window, an FFT and a window.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from models.core.compute import ProgressCallback, compute_intensity
from models.core.metrics import compute_pearson

MAX_WINDOW_COLUMNS = 768  # of a matrix; enough to estimate each value of a window to a few percent
CHUNK_VALUES = 2**18  # complex values in one FFT call
MIN_SIGNIFICANCE = 3.0  # standard deviations by which the windows must predict the power of held-out frames
OUTLINE_STD, DETAIL_STD = 1.5, 0.25  # prior of a window's logits: see `_create_window_basis`; empirical
MIN_UNMODULATED_FRACTION = 0.02  # of the power; empirical, on the emulator
WINDOW_STEP_COUNT = 15  # of L-BFGS


@dataclass(frozen=True)
class InputPrior:
    """Σ, as an operator."""

    positions: Tensor  # (h, w) complex window a
    angles: Tensor  # window b on the padded FFT grid
    floor: float  # variance added to each input, so that the data can override the windows
    unmodulated: float  # variance of the unmodulated light

    @classmethod
    def from_windows(cls, positions: Tensor, angles: Tensor, unmodulated: float, floor: float) -> Self:
        """Return the prior whose windows have a total variance of 1. `unmodulated` and `floor` are relative to that."""
        angles = angles / (angles.mean() * positions.abs().square().sum())
        return cls(positions + 0j, angles, floor / positions.numel(), max(unmodulated, MIN_UNMODULATED_FRACTION))

    @classmethod
    def create_flat(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        """Return the isotropic prior of inputs of `shape`."""
        zeros, variance = torch.zeros(shape, device=device), 1 / (math.prod(shape) + 1)
        return cls(zeros + 0j, zeros, variance, variance)

    @property
    def size(self) -> int:
        """N + 1."""
        return self.positions.numel() + 1

    def apply(self, matrix: Tensor) -> Tensor:
        """Return Σ · `matrix`, for an (N + 1, c) `matrix`. If several are stacked vertically, each is multiplied."""
        shape, columns = self.positions.shape, matrix.T.reshape(-1, self.size)
        result, chunk_length = torch.empty_like(columns), max(1, CHUNK_VALUES // self.size)
        for source, target in zip(columns.split(chunk_length), result.split(chunk_length), strict=True):
            images = source[:, :-1].unflatten(1, shape)
            spectra = torch.fft.ifft2(images * self.positions.conj(), self.angles.shape, norm="forward")
            filtered = torch.fft.fft2(spectra.mul_(self.angles / self.angles.numel()))[:, : shape[0], : shape[1]]
            torch.mul(filtered, self.positions, out=target[:, :-1].unflatten(1, shape)).add_(images, alpha=self.floor)
            target[:, -1] = self.unmodulated * source[:, -1]
        return result.view(matrix.shape[1], -1).T


def estimate_prior_from_power(fields: Tensor, total: Tensor, progress: ProgressCallback) -> InputPrior:
    """Fit smooth windows to each frame's total power x Σ xᴴ, from (K, h, w) input `fields` and the (K,) `total`."""
    shape, device = fields.shape[1:], fields.device
    grid = _get_angle_grid_shape(shape)
    bases = _create_window_basis(shape, False, device), _create_window_basis(grid, True, device)
    sizes = [basis.shape[-1] for basis in bases]

    def compute_windows(weights: Tensor) -> list[Tensor]:
        return [(basis @ piece + 1).sigmoid() for basis, piece in zip(bases, weights[2:].split(sizes), strict=True)]

    def predict_power(weights: Tensor, inputs: Tensor) -> Tensor:
        """Return the (B,) power of (B, h, w) `inputs`, which interfere with the unmodulated field."""
        positions, angles = compute_windows(weights)
        unmodulated = torch.complex(weights[0], weights[1]) * MIN_UNMODULATED_FRACTION**0.5
        windowed = (positions * (chunk + unmodulated) for chunk in inputs.split(max(1, CHUNK_VALUES // shape.numel())))
        spectra = (torch.view_as_real(torch.fft.fft2(chunk, grid)) for chunk in windowed)
        transmittance = angles.square().flatten().repeat_interleave(2)
        return torch.cat([spectrum.square().flatten(1) @ transmittance for spectrum in spectra])

    def fit_windows(start: Tensor, is_used: Tensor) -> Tensor:
        weights, inputs, measured = start.clone().requires_grad_(), fields[is_used], total[is_used] / total.mean()

        def evaluate_loss() -> Tensor:
            """Return the negative log posterior, at the most likely noise variance, and store its gradient."""
            progress()
            predicted = predict_power(weights, inputs)
            variance = (predicted / predicted.mean() - measured).var() + 1e-8
            loss = (len(predicted) * variance.log() + weights.square().sum()) / 2
            (weights.grad,) = torch.autograd.grad(loss, weights)
            return loss.detach()

        torch.optim.LBFGS([weights], max_iter=WINDOW_STEP_COUNT, max_eval=30, line_search_fn="strong_wolfe").step(
            evaluate_loss
        )
        return weights.detach()

    held_out = torch.arange(len(total), device=device) % 4 == 3
    weights = fit_windows(total.new_zeros(2 + sum(sizes)), ~held_out)
    correlation = compute_pearson(predict_power(weights, fields[held_out])[None], total[None, held_out])
    # Behind a diffuser there are no windows, and windows fitted to noise would severely bias the fit.
    is_significant = correlation * held_out.sum().sqrt() > MIN_SIGNIFICANCE
    weights = fit_windows(weights, torch.ones_like(held_out)) if is_significant else torch.zeros_like(weights)
    positions, angles = compute_windows(weights)
    power = predict_power(weights, torch.cat([torch.zeros_like(fields[:1]), fields[:128]]))
    return InputPrior.from_windows(positions, angles.square(), float(power[0] / power[1:].mean()), floor=0.04)


def estimate_prior_from_matrix(matrix: Tensor, shape: tuple[int, int]) -> InputPrior:
    """Estimate the windows from an (N + 1, R) `matrix` with inputs of `shape`. They are far sharper than from power."""
    sampled = matrix[:, :: -(-matrix.shape[1] // MAX_WINDOW_COLUMNS)]
    columns = sampled[:-1].T.reshape(-1, *shape)
    positions = compute_intensity(columns).sum(0)
    wavefront = _estimate_curvature(columns, 1)[:, None] * _estimate_curvature(columns, 2)
    angles = torch.zeros(_get_angle_grid_shape(shape), device=matrix.device)
    for chunk in columns.split(max(1, CHUNK_VALUES // positions.numel())):
        angles += compute_intensity(torch.fft.fft2(chunk.conj() * wavefront, angles.shape)).sum(0)
    unmodulated = float(compute_intensity(sampled[-1]).sum() / positions.sum())
    return InputPrior.from_windows(_widen(positions).sqrt() * wavefront, _widen(angles), unmodulated, floor=0.03)


def _widen(window: Tensor) -> Tensor:
    """Return `window` with a flatter top. The prior shrinks the matrix most where it is weak, which narrows it."""
    relative = window * (window.sum() / window.square().sum())
    return torch.mul(relative, (relative + 0.15) ** -0.25)


def _get_angle_grid_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the padded FFT shape for inputs of `shape`. Padding stops the SLM's opposite edges from wrapping."""
    rows, columns = (int(next_fast_len(n + min(n // 4 + 1, 5))) for n in shape)
    return rows, columns


def _create_window_basis(shape: tuple[int, ...], is_periodic: bool, device: torch.device) -> Tensor:
    """Return (*`shape`, m) functions whose standard normal mixtures are the logits of likely windows.

    An aperture is roughly one round blob, so the few terms that describe its centre and radius have a far broader prior
    than the detail. Behind a polariser the total power is too noisy to determine detail.
    """
    y, x = torch.meshgrid(*(2 * torch.arange(n, device=device) / n for n in shape), indexing="ij")
    if is_periodic:
        outline = [function(math.pi * axis) for axis in (y, x) for function in (torch.cos, torch.sin)]
    else:
        y, x = y - y.mean(), x - x.mean()
        outline = [y, x, 2 * (y.square() + x.square()) - 1]
    smooth_y, smooth_x = (_create_smooth_basis(n, is_periodic, device) for n in shape)
    detail = (smooth_y[:, None, :, None] * smooth_x[:, None]).flatten(2)
    return torch.cat([OUTLINE_STD * torch.stack([torch.ones_like(y), *outline], 2), DETAIL_STD * detail], 2)


def _create_smooth_basis(count: int, is_periodic: bool, device: torch.device) -> Tensor:
    """Return (`count`, m) functions whose standard normal mixtures have a correlation length of `count` / 6."""
    position = torch.arange(count, device=device) / count
    distance = position[:, None] - position
    distance = torch.sin(math.pi * distance) / math.pi if is_periodic else distance
    values, vectors = torch.linalg.eigh(torch.exp(-18 * distance.square()))
    is_kept = values > 1e-3 * values[-1]
    return torch.mul(vectors[:, is_kept], values[is_kept].sqrt())


def _estimate_curvature(columns: Tensor, axis: int) -> Tensor:
    """Return unit factors for the quadratic phase along `axis` of (R, h, w) `columns`: defocus or a curved panel."""
    count = columns.shape[axis]
    slopes = (columns.narrow(axis, 1, count - 1) * columns.narrow(axis, 0, count - 1).conj()).sum((0, 3 - axis))
    position = torch.arange(count, device=columns.device) - (count - 1) / 2
    curvatures = torch.linspace(-math.pi, math.pi, 401, device=columns.device) / count
    fits = (slopes * torch.exp(-1j * curvatures[:, None] * position[1:])).sum(1).abs()
    return torch.exp(0.5j * curvatures[fits.argmax()] * position.square())
