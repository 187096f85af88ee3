"""Faults of a camera's counts, detected from the frames alone: clipping, wrap-around and a wrong dark level.

Every test compares counts with each other, so none depends on the bit depth or the scale.
Shapes: K frames of H × W camera pixels.
"""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from models.fiber.preprocessing.speckle_statistics import SATURATION_RANGE, compute_core_brightness

MAX_SAMPLED_PIXELS = 20_000
MIN_TIED_PIXELS = 6
# Relative to the peak. A fixed dark frame or flat field leaves ties exact, and a fresh dark frame adds its noise.
TIE_TOLERANCES = (0.0, 0.006, 0.02)
MIN_WRAPPED_FRACTION = 0.002
# Intensity of an image's attenuated copies. The last one separates a noisy plateau from an unclipped peak.
ATTENUATIONS = (0.98, 0.96, 0.93, 0.75)
HEADROOM = 3  # times one frame's peak, which later frames of speckle rarely exceed
MIN_PEAK_DEFICIT = 0.07
CONVERTER_LIMITS = {1.0} | {float(2**bits - 2**shift) for bits in range(8, 17) for shift in range(bits - 7)}


def find_speckle_clip_level(frames: Sequence[Tensor]) -> float | None:
    """Return the count at which (H, W) `frames` of distinct random masks clip, or None if they do not.

    A clipped pixel returns its own maximum in several frames, whatever dark frame or flat field was applied.
    The density of unclipped speckle falls with intensity, so it ties less often at its maximum than one rank below.
    """
    maximum, minimum = (reduce(extreme, frames).flatten() for extreme in (torch.maximum, torch.minimum))
    is_responsive = (minimum < 0.7 * maximum) & (maximum > 0)  # excludes stuck pixels
    if int(is_responsive.sum()) < MIN_TIED_PIXELS:
        uniform_count = float(maximum.median())
        return uniform_count if uniform_count in CONVERTER_LIMITS and minimum.median() == uniform_count else None
    peak = float(maximum[is_responsive].topk(MIN_TIED_PIXELS).values[-1])
    pixels = _subsample((is_responsive & (maximum >= 0.6 * peak)).nonzero()[:, 0])
    values, maximum = torch.stack([frame.flatten()[pixels] for frame in frames]), maximum[pixels]
    is_highest = values == maximum.max()  # with no per-pixel correction, different pixels tie too
    next_count = int((values == values.masked_fill(is_highest, -math.inf).max()).sum())
    if is_highest.any(0).sum() >= MIN_TIED_PIXELS + 4 * next_count:
        return float(maximum.max())
    for tolerance in TIE_TOLERANCES:
        is_top = values >= maximum - tolerance * peak
        lower = values.masked_fill(is_top, -math.inf)
        top_ties = is_top.sum(0) - 1
        lower_ties = (lower >= lower.amax(0) - tolerance * peak).sum(0) - 1
        if (top_ties > 0).sum() >= MIN_TIED_PIXELS and top_ties.sum() >= 4 * lower_ties.sum() + MIN_TIED_PIXELS:
            return _summarize_plateau(maximum[top_ties > 0])
    return None


def has_peak_deficit(measured: Tensor, predicted: Tensor) -> bool:
    """Return whether the brightest of (P,) `measured` counts are below the trend of the dimmer ones.

    A wrong gain or a decorrelated fiber gives measured = a · `predicted` + b on all pixels. Clipping bends that line.
    """
    is_dim, is_peak = measured < 0.8 * measured.max(), predicted >= 0.9 * predicted.max()
    if int(is_dim.sum()) < 8:
        return bool(measured.max() > 0)
    x, y = predicted[is_dim], measured[is_dim]
    slope = _compute_covariance(x, y) / max(_compute_covariance(x, x), 1e-30)
    expected = float(y.mean() + slope * (predicted[is_peak].mean() - x.mean()))
    return float(measured.max()) < (1 - MIN_PEAK_DEFICIT) * expected


def find_image_clip_level(counts: Tensor, attenuated: Tensor) -> float | None:
    """Return the count at which an image's (P,) `counts` clip, or None if they do not.

    `attenuated` is (len(ATTENUATIONS), P): the same pixels as the SLM dims the image. Only clipped ones stay constant.
    """
    peak = float(counts.max())
    changes = (attenuated - counts).abs()
    is_constant = (changes[:-1] == 0).all(0) | (changes <= TIE_TOLERANCES[-1] * counts).all(0)
    is_plateau = is_constant & (counts >= 0.6 * peak)
    is_frozen = bool((changes[-1] == 0).all())
    if peak <= 0 or is_frozen or is_constant[counts >= 0.9 * peak].float().mean() < 0.2:
        return None
    return _summarize_plateau(counts[is_plateau])


def extend_full_scale(frame: Tensor, full_scale: float) -> float:
    """Return `full_scale`, doubled until it leaves HEADROOM above a `frame` too bright to have clipped there."""
    values = frame.flatten()
    peak = float(values.topk(min(MIN_TIED_PIXELS, len(values))).values[-1])
    if peak > SATURATION_RANGE[1] * full_scale:
        return full_scale * 2.0 ** math.ceil(math.log2(HEADROOM * peak / full_scale))
    return full_scale


def has_wraparound(frames: Tensor) -> bool:
    """Return whether (K, H, W) frames of random masks hold negative counts that wrapped to the top of their type.

    Such pixels alternate between the two ends of the range. Clipped speckle also takes the values in between.
    """
    values = frames.flatten(1)[:, _subsample(torch.arange(frames[0].numel()))]
    if (peak := float(values.max())) <= 0:
        return False
    top_counts = (values > 0.9 * peak).sum(1)
    values = values[top_counts >= 0.5 * top_counts.max()] / peak  # an unilluminated frame is no evidence
    alternating = values[:, (values.amax(0) > 0.5) & (values.amin(0) < 0.25)]
    end_count = min(int((alternating > 0.9).sum()), int((alternating < 0.25).sum()))
    middle_count = int(((values > 0.5) & (values <= 0.9)).sum())
    return end_count >= max(16, MIN_WRAPPED_FRACTION * values.numel(), 10 * middle_count)


def estimate_dark_excess(frames: Tensor, repeatability: float = 0.0) -> float:
    """Return the dark level subtracted in excess from (K, H, W) frames of random masks, over the speckle's mean.

    It is a lower bound. Counts that were then clamped at 0 are distinguished from noise by the frames' `repeatability`.
    """
    frames = frames[:, :: max(1, frames[0].numel() // MAX_SAMPLED_PIXELS)]
    std = frames.std(0)
    # speckle's standard deviation equals its mean, whatever the offset
    if (mean := compute_core_brightness(std)) <= 0:
        return 0.0
    # Pixels are selected by their neighbours, so that their own noise does not bias the result.
    neighbours = (frames[..., :-2] + frames[..., 2:]).flatten()
    darkest = frames[..., 1:-1].flatten()[neighbours <= neighbours.kthvalue(1 + len(neighbours) // 16).values]
    floor = float(darkest.median())
    if -floor > 1.5 * float((darkest - floor).abs().median()):
        return -floor / mean
    if frames.min() < 0:
        return 0.0
    # Exponential statistics: subtracting b from speckle of mean m clamps a fraction 1 - exp(-b / m).
    is_core = torch.nn.functional.avg_pool2d(std[None], 3, 1, 1)[0] >= 0.5 * mean
    zero_fraction = float((frames[:, is_core & (std > 0)] == 0).float().mean(1).median().nan_to_num())
    margin = 2 * math.sqrt(max(1 - repeatability, 0)) + float(frames[frames > 0].min()) / mean
    excess = -math.log(max(1 - zero_fraction, 1e-3))
    return excess if excess > margin and repeatability > 0.5 else 0.0


def estimate_doses(frames: Tensor, references: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (K,) doses of (K, P) `frames` relative to (2, P) `references`, and their standard errors.

    All show one mask. dose = cov(frame, r₀) / cov(r₁, r₀) over the `is_valid` pixels, which neither a dark offset
    nor the references' noise biases.
    """
    indices = is_valid.nonzero()[:, 0]

    def center_frame(frame: Tensor) -> Tensor:
        values = frame.index_select(0, indices).double()
        return values.sub_(values.mean())

    first, second = map(center_frame, references)
    covariance, doses, errors = (first @ second).clamp(min=1e-30), [], []
    for values in map(center_frame, frames):  # one at a time, as a stack of megapixel frames exceeds the cache
        doses.append(values @ first / covariance)
        errors.append(values.sub_(second, alpha=float(doses[-1])).mul_(first).norm() / covariance)
    return torch.stack(doses), torch.stack(errors)


def _compute_covariance(x: Tensor, y: Tensor) -> float:
    return float(((x - x.mean()).double() * (y - y.mean())).mean())


def _subsample(pixels: Tensor) -> Tensor:
    return pixels[:: -(-len(pixels) // MAX_SAMPLED_PIXELS)]


def _summarize_plateau(counts: Tensor) -> float:
    """Return the median of clipped `counts`, lowered if a flat field spreads them below SATURATION_RANGE."""
    median = float(counts.median())
    # The 5% quantile of a normal distribution with this median absolute deviation. It ignores a few chance ties.
    low_quantile = median - 2.44 * float((counts - median).abs().median())
    return min(median, low_quantile / (SATURATION_RANGE[0] + 0.02))
