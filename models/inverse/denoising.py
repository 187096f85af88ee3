"""Low-light denoisers that are trained on pairs of a short and a long exposure."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from models.core.compute import ComputeContext, ProgressCallback, ignore_progress
from models.core.training import minimize_loss
from models.inverse.convolutional import Design, Network
from models.inverse.operators import RandomStream

PATCH_SIDE_PX, BATCH_SIZE, LEARNING_RATE = 48, 8, 0.02  # training settings; empirical
TILE_SIDE_PX = 384  # side of the tile that is denoised at once, excluding its margin
INTENSITY_BIN_COUNT = 12  # intensity bins in which the noise variance is measured
BLUR_WIDTHS_PX = tuple(0.3 * 1.12**step for step in range(32))  # candidate standard deviations of the Gaussian baseline


@dataclass(frozen=True)
class ExposureModel:
    """The relation between short and long exposures, in counts of the short exposure.

    short = ratio · long + offset + noise,    var(noise) = floor + gain · (counts − black)
    """

    ratio: float
    offset: float
    black: float
    gain: float
    floor: float

    @staticmethod
    def from_pixels(short: Tensor, long: Tensor) -> "ExposureModel":
        """Fit the model to corresponding pixels of `short` and `long`. No pixel may be saturated."""
        order = long.flatten().argsort()
        short, long = (values.flatten()[order].double() for values in (short, long))
        ratio, offset = _fit_line(long, short)
        residuals = short - ratio * long - offset
        bins = zip(long.chunk(INTENSITY_BIN_COUNT), residuals.chunk(INTENSITY_BIN_COUNT), strict=True)
        moments = [torch.stack([ratio * x.mean(), error.square().mean()]) for x, error in bins]
        intensity, variance = torch.stack(moments).T
        gain, floor = _fit_line(intensity, variance, (variance + 0.01 * variance.mean() + 1e-30) ** -2)
        darkest = float(intensity[0])
        min_variance = max(gain * darkest + floor, 0.01 * float(variance.mean()))
        floor = min_variance if gain > 0 else float(variance.mean())
        return ExposureModel(ratio, offset, offset + darkest, max(gain, 0), floor)


class Denoiser(nn.Module):
    """A `Network` between the Anscombe transform, which scales the noise to unit variance, and its inverse."""

    def __init__(self, design: Design, black: float, gain: float, floor: float) -> None:
        """Build a denoiser for noise of variance `floor` + `gain` · (counts − `black`)."""
        super().__init__()
        self.network, self.black, self.gain, self.floor = Network(design), black, gain, floor
        self.log_lift = nn.Parameter(self.network.log_thresholds.new_zeros(()))

    def forward(self, frames: Tensor) -> Tensor:
        """Denoise `frames` (B, H, W). Input and output are in counts."""
        margin = min(self.network.design.side // 2, *(side - 1 for side in frames.shape[1:]))
        intensity = frames - self.black
        stabilized = 2 * intensity / ((self.gain * intensity + self.floor).relu().sqrt() + self.floor**0.5)
        padded = nn.functional.pad(stabilized[:, None], (margin,) * 4, "reflect")[:, 0]
        clean = self.network(padded)[:, margin : margin + frames.shape[1], margin : margin + frames.shape[2]]
        clean = clean * self.log_lift.exp()  # compensates for the shrinkage of thresholds and few layers
        result: Tensor = self.black + clean * self.floor**0.5 + self.gain * clean * clean.abs() / 4
        return result

    def fit(
        self, short: Tensor, clean: Tensor, steps: int, seed: int = 0, progress: ProgressCallback = ignore_progress
    ) -> None:
        """Minimize the squared error on random patches of `short` and `clean`, both (N, H, W).

        NaN pixels of `clean` are ignored. Bright patches are sampled more often than dark ones.
        """
        rng, device = RandomStream(seed), short.device
        sides = [min(PATCH_SIDE_PX, side) for side in short.shape[1:]]
        scale = (short - clean).square().nanmean()

        def compute_losses(_: int) -> list[Tensor]:
            count = 2 * BATCH_SIZE
            frame = rng.sample_integers(len(short), (count, 1, 1), device)
            rows, columns = (
                rng.sample_integers(frame_side - side + 1, (count, 1), device) + torch.arange(side, device=device)
                for frame_side, side in zip(short.shape[1:], sides, strict=True)
            )
            inputs, targets = (values[frame, rows[:, :, None], columns[:, None]] for values in (short, clean))
            ranks = torch.arange(BATCH_SIZE, device=device) ** 2 * 2 // BATCH_SIZE
            selected = targets.nansum((1, 2)).argsort(descending=True)[ranks]
            error = (self(inputs[selected]) - targets[selected].nan_to_num()) * targets[selected].isfinite()
            return [error.square().mean() / scale + self.network.compute_penalty()]

        minimize_loss(self.parameters(), LEARNING_RATE, steps, compute_losses, progress, max_gradient_norm=1)

    @torch.no_grad()
    def denoise_frames(
        self, frames: Tensor, compute: ComputeContext, progress: ProgressCallback = ignore_progress
    ) -> Tensor:
        """Denoise `frames` (N, H, W) in bounded memory, in tiles whose margins cover the receptive field."""
        design, (count, height, width) = self.network.design, frames.shape
        margin, result = design.layers * (design.side - 1), torch.empty_like(frames)
        corners = [(top, left) for top in range(0, height, TILE_SIDE_PX) for left in range(0, width, TILE_SIDE_PX)]
        for batch in compute.split_rows(count, min(height, TILE_SIDE_PX) * min(width, TILE_SIDE_PX) * design.filters):
            for tile_index, (top, left) in enumerate(corners):
                progress((batch.start + (batch.stop - batch.start) * tile_index / len(corners)) / count)
                top_margin, left_margin = min(top, margin), min(left, margin)
                bottom, right = top + TILE_SIDE_PX, left + TILE_SIDE_PX
                tile = frames[batch, top - top_margin : bottom + margin, left - left_margin : right + margin]
                clean = self(tile.to(compute.device))[:, top_margin:, left_margin:]
                result[batch, top:bottom, left:right] = clean[:, :TILE_SIDE_PX, :TILE_SIDE_PX].to(result.device)
        return result


def blur_frames(frames: Tensor, width: float) -> Tensor:
    """Blur `frames` with a Gaussian of standard deviation `width` pixels, renormalized at the edges."""

    def create_kernel(side: int) -> Tensor:
        positions = torch.arange(side, dtype=frames.dtype, device=frames.device)
        distances = (positions[:, None] - positions) / width
        return (-distances.square() / 2).masked_fill(distances.abs() > 5, -torch.inf).softmax(1)

    return create_kernel(frames.shape[-2]) @ frames @ create_kernel(frames.shape[-1]).T


def find_best_blur_width(short: Tensor, clean: Tensor, progress: ProgressCallback = ignore_progress) -> float:
    """Return the width in BLUR_WIDTHS_PX at which the blurred `short` has the highest PSNR against `clean`."""

    def score_width(width: float) -> float:
        progress()
        return compute_psnr(blur_frames(short, width), clean)

    return max(BLUR_WIDTHS_PX, key=score_width)


def compute_psnr(estimate: Tensor, clean: Tensor) -> float:
    """Return the PSNR of `estimate` in dB, with the range of `clean` as the peak. NaN pixels are ignored."""
    span = clean.nan_to_num(-torch.inf).max() - clean.nan_to_num(torch.inf).min()
    return float(10 * (span.square() / (estimate - clean).square().nanmean().clamp(min=1e-30)).log10())


def _fit_line(x: Tensor, y: Tensor, weights: Tensor | None = None) -> tuple[float, float]:
    """Return the slope and the intercept of the weighted least-squares line."""
    fractions = torch.ones_like(x) / len(x) if weights is None else weights / weights.sum()
    dx = x - fractions @ x
    slope = (fractions @ (dx * y)) / (fractions @ dx.square()).clamp(min=1e-300)
    return float(slope), float(fractions @ y - slope * (fractions @ x))
