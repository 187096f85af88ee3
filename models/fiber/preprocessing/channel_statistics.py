"""The number of mutually incoherent channels in speckle, such as polarisations, from its intensity distribution.

The sum of S equal channels has a gamma distribution, with a contrast of 1 / √S and a skewness of 2 / √S.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from models.fiber.preprocessing import speckle_statistics

MAX_CHANNEL_COUNT = 4
MAX_SKEWNESS_RATIO = 1.25  # of the two estimates; derived: an unmodulated field gives 1.3 or more from 1.5 channels
MIN_SAMPLE_COUNT = 4000  # pixels times frames, below which the skewness is too uncertain to use


@dataclass(frozen=True)
class ChannelEstimate:
    """Two estimates of the number of channels, which need not be integers."""

    from_contrast: float  # counts weak channels too, but a background raises it
    from_skewness: float  # ignores weak channels and a background, but noise and saturation raise it

    @property
    def strong_count(self) -> int:
        """The number of channels of similar power, or 1 if the distribution is too symmetric for such a sum."""
        if self.from_skewness > MAX_SKEWNESS_RATIO * self.from_contrast:  # as with a strong unmodulated field
            return 1
        return min(max(round(min(self.from_contrast, self.from_skewness)), 1), MAX_CHANNEL_COUNT)


def compute_frame_factor(channel_count: int) -> float:
    """Return the frames that `channel_count` strong channels need, relative to one. Empirical, on the emulator."""
    return 1 + 0.65 * (channel_count - 1)


def estimate_channels(frames: Tensor, pixel_area: float) -> ChannelEstimate:
    """Estimate the channels of (K, h, w) `frames` of random masks, with `pixel_area` camera pixels in each pixel."""
    frames = frames[: speckle_statistics.MAX_BAND_FRAMES]
    envelope = speckle_statistics.estimate_envelope(frames)
    min_envelope = speckle_statistics.MIN_BRIGHT_FRACTION * speckle_statistics.compute_core_brightness(envelope)
    values, band = frames[:, envelope >= min_envelope].double(), speckle_statistics.estimate_field_band(frames)
    if values.numel() < MIN_SAMPLE_COUNT:
        return ChannelEstimate(1, 1)
    values = values / (values / values.mean(0)).mean(1, keepdim=True).clamp(min=0.1)  # removes the laser's noise
    count, deviation = len(values), values - values.mean(0)
    variance, third_cumulant = values.var(0), deviation.pow(3).sum(0) * count / ((count - 1) * (count - 2))
    squared_contrast = float(variance.sum() / (values.mean(0).square() - variance / count).sum())
    skewness = float(third_cumulant.sum() / variance.pow(1.5).sum()) * (1 + 3 / count)  # the factor removes a bias
    pixel_contrast = compute_pixel_contrast(band / pixel_area**0.5) if band < math.inf else 1.0
    return ChannelEstimate(pixel_contrast**2 / squared_contrast, 4 / max(skewness, 0.1) ** 2)


def compute_pixel_contrast(band: float) -> float:
    """Return the contrast left after a pixel averages over its area, for a field's `band` in cycles per pixel."""
    points = torch.cartesian_prod(*[torch.arange(8, device="cpu") / 8] * 2)
    return float(speckle_statistics.compute_jinc(min(band, 1) * torch.cdist(points, points)).square().mean().sqrt())
