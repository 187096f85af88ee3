"""The three layer stacks of the paper's Table 3. Movies have shape (B, T, h, w) and values in [0, 1]; P = h · w.

    FrameEncoder   3×3 conv, pool, 3×3 conv, pool, 3×3 conv, dense
    FrameDecoder   dense, 3×3 conv, upsample, pad, 3×3 conv, upsample, 3×3 conv, sigmoid
    Readout        21×21 conv, causal 40-tap filter, 15×15 conv, dense, exponential

docs/retina.md lists each deviation from the paper and its reason. Module attribute names are checkpoint keys.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.retina.clips import FILTER_TAP_COUNT, HISTORY_FRAME_COUNT, Shape

READOUT_CHANNEL_COUNT = 4
READOUT_KERNEL_FRACTIONS = (21 / 50, 15 / 50)  # kernel sides relative to the frame side, from Table 3
Channels = tuple[int, int, int]  # of the three convolutions
LOGIT_EPSILON = 1e-5  # keeps the bypass image inside (0, 1), so that its logit is finite
ENCODER_CONVOLUTION_WEIGHT = 0.2  # weight of the convolutions when they are added to a bypass


@dataclass(frozen=True)
class NetworkPreset:
    """Network size and training settings. "paper" follows the paper, and "quick" is a smaller network."""

    max_side_px: int  # larger frames are downsampled to this size
    channel_counts: Channels
    learning_rate: float
    batch_size: int  # clips


NETWORK_PRESETS = {"quick": NetworkPreset(25, (8, 8, 8), 1e-3, 4), "paper": NetworkPreset(50, (64, 32, 16), 1e-4, 5)}


@dataclass(frozen=True)
class MovieStatistics:
    """Pixel statistics of the original movies, and spike statistics of their responses."""

    shape: Shape
    mean: Tensor  # (P,)
    covariance: Tensor  # (P, P)
    mean_spikes: Tensor  # (cells,) mean count in a bin
    max_spikes: Tensor  # (cells,)


class Standardization(nn.Module):
    """Subtracts the mean frame from a movie and scales the result to unit contrast."""

    mean: Tensor
    contrast: Tensor

    def __init__(self, statistics: MovieStatistics) -> None:
        super().__init__()
        self.register_buffer("mean", statistics.mean.view(statistics.shape).clone())
        self.register_buffer("contrast", statistics.covariance.diagonal().mean().sqrt().clamp(min=1e-4))

    def forward(self, movies: Tensor) -> Tensor:
        return (movies - self.mean) / self.contrast


def _create_convolution(input_channels: int, output_channels: int) -> nn.Conv2d:
    layer = nn.Conv2d(input_channels, output_channels, 3, padding=1)
    nn.init.kaiming_normal_(layer.weight)
    assert layer.bias is not None
    nn.init.constant_(layer.bias, 0.1)
    return layer


def _zero_parameters(layer: nn.Module) -> None:
    for weight in layer.parameters():
        nn.init.zeros_(weight)


def _halve_shape(shape: Shape) -> Shape:
    return max(shape[0] // 2, 1), max(shape[1] // 2, 1)


def _create_pooling(shape: Shape) -> nn.Module:
    return nn.MaxPool2d((min(shape[0], 2), min(shape[1], 2)))


class FrameEncoder(nn.Module):
    """Maps each frame to a vector."""

    def __init__(self, statistics: MovieStatistics, channels: Channels, output_size: int, has_bypass: bool) -> None:
        """With `has_bypass`, a linear map is added to the convolutions, whose output starts at zero."""
        super().__init__()
        shape, (first, second, third) = statistics.shape, channels
        height, width = _halve_shape(_halve_shape(shape))
        self.standardised = Standardization(statistics)
        self.layers = nn.Sequential(  # pooling before the ReLU is equivalent, and leaves a quarter of the values
            *(_create_convolution(1, first), _create_pooling(shape), nn.ReLU()),
            *(_create_convolution(first, second), _create_pooling(_halve_shape(shape)), nn.ReLU()),
            *(_create_convolution(second, third), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(third * height * width, output_size)),
        )
        self.bypass = nn.Parameter(torch.zeros(len(statistics.mean), output_size)) if has_bypass else None
        if has_bypass:
            _zero_parameters(self.layers[-1])

    def forward(self, movies: Tensor) -> Tensor:
        """Return the (B, T, output_size) codes of `movies`."""
        movies = self.standardised(movies)
        codes: Tensor = self.layers(movies.flatten(0, 1)[..., None].permute(0, 3, 1, 2)).unflatten(0, movies.shape[:2])
        if self.bypass is None:
            return codes
        linear = movies.flatten(2) @ (self.bypass / math.sqrt(len(self.bypass)))
        return torch.add(linear, codes, alpha=ENCODER_CONVOLUTION_WEIGHT)

    @torch.no_grad()
    def set_bypass(self, analysis: Tensor) -> None:
        """Set the linear map to `analysis` (P, k), from a mean-subtracted frame to the first k outputs."""
        assert self.bypass is not None
        self.bypass[:, : analysis.shape[1]] = analysis * self.standardised.contrast * len(analysis) ** 0.5


class FrameDecoder(nn.Module):
    """Maps each code vector to a frame."""

    def __init__(self, statistics: MovieStatistics, channels: Channels, input_size: int, has_bypass: bool) -> None:
        """With `has_bypass`, the convolutions start at zero output and correct an image that is linear in the code."""
        super().__init__()
        shape, (first, second, third) = statistics.shape, channels
        half_shape = _halve_shape(shape)
        self._feature_shape = (*_halve_shape(half_shape), third)
        upsampled_shape = min(half_shape[0], 2 * self._feature_shape[0]), min(half_shape[1], 2 * self._feature_shape[1])
        padding = 0, half_shape[1] - upsampled_shape[1], 0, half_shape[0] - upsampled_shape[0]
        self.standardised = Standardization(statistics)
        self.dense = nn.Linear(input_size, self._feature_shape[0] * self._feature_shape[1] * third)
        self.layers = nn.Sequential(
            *(nn.ReLU(), _create_convolution(third, second), nn.ReLU(), nn.Upsample(upsampled_shape)),
            *([nn.ZeroPad2d(padding)] if any(padding) else []),
            *(_create_convolution(second, first), nn.ReLU(), nn.Upsample(shape), nn.Conv2d(first, 1, 3, padding=1)),
        )
        self.bypass = nn.Parameter(torch.zeros(input_size, len(statistics.mean))) if has_bypass else None
        if has_bypass:
            _zero_parameters(self.layers[-1])

    def forward(self, codes: Tensor) -> Tensor:
        """Return the movies for `codes` (B, T, input_size)."""
        mean, contrast = self.standardised.mean, self.standardised.contrast
        features = self.dense(codes).view(-1, *self._feature_shape).permute(0, 3, 1, 2)
        logits: Tensor = self.layers(features).view(*codes.shape[:2], *mean.shape)
        if self.bypass is not None:
            logits = logits + (mean + (codes @ (contrast * self.bypass)).view_as(logits)).logit(LOGIT_EPSILON)
        return logits.sigmoid()

    @torch.no_grad()
    def set_bypass(self, synthesis: Tensor) -> None:
        """Set the linear map to `synthesis` (k, P), from a code to a mean-subtracted frame."""
        assert self.bypass is not None
        self.bypass.copy_(synthesis / self.standardised.contrast)


def apply_causal_filters(signals: Tensor, taps: Tensor) -> Tensor:
    """Filter `signals` (C, B, T, X) along T with `taps` (C, FILTER_TAP_COUNT), where tap 0 is the current frame.

    Returns (C, B, T − HISTORY_FRAME_COUNT, X).
    """
    times = torch.arange(signals.shape[2], device=signals.device)
    lags = times[HISTORY_FRAME_COUNT:, None] - times
    tap_indices = torch.where((lags >= 0) & (lags < FILTER_TAP_COUNT), lags, FILTER_TAP_COUNT)
    matrices = functional.pad(taps, (0, 1))[:, tap_indices]
    return matrices[:, None] @ signals


def create_biphasic_filters(count: int) -> Tensor:
    """Return (`count`, FILTER_TAP_COUNT) initial temporal filters: ON and OFF pairs of increasing delay."""
    times, index = torch.arange(FILTER_TAP_COUNT), torch.arange(count)[:, None]
    lobe = torch.exp(-(((times - 6 - 4 * (index // 2)) / 3) ** 2) / 2)
    rebound = torch.exp(-(((times - 14 - 6 * (index // 2)) / 5) ** 2) / 2)
    return 0.2 * (1 - 2 * (index % 2)) * (lobe - rebound / 2)


def _compute_gain(fan_in: int, reference_fan_in: int) -> float:
    """Return the factor for a layer's weights that lets one learning rate suit every frame size."""
    return min(reference_fan_in / fan_in, math.sqrt(reference_fan_in / fan_in))


class Readout(nn.Module):
    """Predicts each cell's firing rate from a movie."""

    def __init__(self, statistics: MovieStatistics) -> None:
        super().__init__()
        shape = statistics.shape
        first, second = ([2 * int(side * fraction / 2) + 1 for side in shape] for fraction in READOUT_KERNEL_FRACTIONS)
        self._valid_shape = [side - kernel + 1 for side, kernel in zip(shape, first, strict=True)]
        output_shape = [side - kernel + 1 for side, kernel in zip(self._valid_shape, second, strict=True)]
        rows, columns = (torch.exp(-((11 * torch.arange(-(n // 2), n // 2 + 1) / n) ** 2) / 2) for n in first)
        gaussian = rows[:, None] * columns
        self.standardised = Standardization(statistics)
        feature_count = READOUT_CHANNEL_COUNT * output_shape[0] * output_shape[1]
        spatial_gain, pooling_gain = _compute_gain(gaussian.numel(), 121) / 5, _compute_gain(second[0] * second[1], 49)
        self._gains = spatial_gain, pooling_gain, _compute_gain(feature_count, 324) / 3
        jitter = 0.02 * torch.randn(READOUT_CHANNEL_COUNT, *first)
        self.spatial = nn.Parameter(gaussian / gaussian.sum() / self._gains[0] + jitter)
        self.temporal = nn.Parameter(create_biphasic_filters(READOUT_CHANNEL_COUNT))
        self.threshold = nn.Parameter(torch.zeros(READOUT_CHANNEL_COUNT))
        self.pooling = nn.Parameter(0.04 * torch.randn(READOUT_CHANNEL_COUNT, READOUT_CHANNEL_COUNT, *second))
        self.pooling_bias = nn.Parameter(torch.full([READOUT_CHANNEL_COUNT], 0.1))
        self.dense = nn.Parameter(0.003 * torch.randn(len(statistics.mean_spikes), feature_count))
        self.bias = nn.Parameter(statistics.mean_spikes.clamp(min=1e-4).log())

    def forward(self, movies: Tensor) -> Tensor:
        """Return the (B, T − HISTORY_FRAME_COUNT, cells) logarithm of the expected spike count per bin."""
        shape, (rows, columns) = movies.shape[2:], self._valid_shape
        kernels = torch.fft.rfft2(self.spatial * self._gains[0], shape).conj()
        # With one input channel and a kernel this large, the FFT is three to five times faster than conv2d.
        filtered = torch.fft.irfft2(torch.fft.rfft2(self.standardised(movies)) * kernels[:, None, None], shape)
        signals = apply_causal_filters(filtered[..., :rows, :columns].flatten(3), self.temporal)
        signals = signals.permute(1, 2, 3, 0) + self.threshold
        subunits = signals.relu().reshape(-1, rows, columns, READOUT_CHANNEL_COUNT).permute(0, 3, 1, 2)
        pooled = functional.conv2d(subunits, self.pooling * self._gains[1], self.pooling_bias)
        drive = functional.linear(pooled.relu().flatten(1), self.dense * self._gains[2], self.bias)
        return drive.view(len(movies), -1, len(self.bias))
