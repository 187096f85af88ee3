"""Bench diagnostics from speckle alone: saturation, timing, contrast, unmodulated light and drift.

Most functions take (..., P) counts on P pixels of the core. Shapes: K frames of H × W camera pixels, M masks.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.fiber.preprocessing import speckle_statistics
from models.fiber.preprocessing.pixel_statistics import filter_median
from models.fiber.preprocessing.speckle_statistics import MIN_BRIGHT_FRACTION, find_illuminated_area

Array = NDArray[Any]
MAX_SAMPLED_PIXELS = 20_000
WINDOW_SIDE_PX = 162  # 168 with the padding of `registration`, which is a fast FFT size
# Origin of these two: empirical, on the emulator.
MAX_SETTLED_FRACTION = 0.005  # of the squared change between two masks, that remains in a settled frame
FLICKER_NOISE_FACTOR = 3  # allowance for the SLM's flicker, as a multiple of the median noise variance
DECAY_EXPONENTS = (1, 2)  # of time, for a random walk of the fiber and for a linear drift


def sample_core_pixels(frames: Tensor) -> Tensor:
    """Return (P,) flat indices of bright core pixels in (K, H, W) `frames` of a few masks. Raises NoSpeckleError."""
    is_bright = find_illuminated_area(speckle_statistics.estimate_envelope(frames), MIN_BRIGHT_FRACTION)
    index = is_bright.flatten().nonzero()[:, 0]
    return index[:: -(-len(index) // MAX_SAMPLED_PIXELS)]


def find_brightest_window(image: Tensor) -> list[slice]:
    """Return the y and x ranges, of at most WINDOW_SIDE_PX, that hold the most light of an (H, W) `image`."""
    sums = (profile.unfold(0, min(WINDOW_SIDE_PX, len(profile)), 1).sum(1) for profile in (image.sum(1), image.sum(0)))
    return [slice(start, start + WINDOW_SIDE_PX) for start in (int(values.argmax()) for values in sums)]


def measure_saturated_fraction(frames: Tensor, full_scale: float) -> float:
    """Return the saturated fraction of the bright pixels of (K, H, W) `frames`.

    It does not rely on speckle, which saturation may have erased.
    """
    is_saturated = speckle_statistics.find_saturated_pixels(frames, full_scale)
    if not is_saturated.any():
        return 0.0
    mean = remove_hot_pixels(frames.mean(0)).clamp(min=0)
    fraction = is_saturated.float().mean(0)
    is_hot = (fraction == 1) & (remove_hot_pixels(fraction) < 0.5)
    is_bright = mean >= MIN_BRIGHT_FRACTION * speckle_statistics.compute_core_brightness(mean)
    return float(fraction[is_bright & ~is_hot].mean().nan_to_num())


def remove_hot_pixels(image: Tensor) -> Tensor:
    """Return the 3 × 3 median filter of an (H, W) `image` on the CPU."""
    return torch.from_numpy(filter_median(image.numpy(), 3))


def remove_power_fluctuation(changes: Tensor, mean: Tensor) -> Tensor:
    """Return (..., P) `changes` minus their component along the `mean` frame, which the laser's power explains."""
    squared_norm = mean.square().sum(-1, keepdim=True).clamp(min=1e-30)
    return changes - mean * (changes * mean).sum(-1, keepdim=True) / squared_norm


def compute_difference_variance(a: Tensor, b: Tensor) -> Tensor:
    """Return half the (...) mean squared difference of (..., P) frames `a` and `b`, without power fluctuation.

    That is a frame's noise variance if both show one mask, and otherwise the variance of speckle.
    """
    return remove_power_fluctuation(a - b, a + b).square().mean(-1) / 2


@dataclass(frozen=True)
class FrameTiming:
    """The lags, in frames, at which the camera shows a change of mask. Lag 0 is the frame requested with it."""

    first_lag: int  # of the first frame that changes
    main_lag: int  # of the largest change
    last_lag: int  # of the last frame that changes
    blend_fraction: float  # fraction of the change that is not in the main frame
    repeatability: float  # speckle correlation of two settled frames; 0 if no frame follows its mask
    response: tuple[float, ...] = ()  # cumulative fraction of the change at each lag

    @property
    def is_sharp(self) -> bool:
        """Whether the whole change occurs between two consecutive frames."""
        return self.first_lag == self.last_lag


UNREPEATABLE_TIMING = FrameTiming(0, 0, 0, 0.0, 0.0)


def estimate_frame_timing(frames: Tensor, successors: Tensor) -> FrameTiming:
    """Return the timing from (M, S, P) `frames` of M masks, each of which was shown S times in a row.

    `successors` is (M · S - 1, P): all frames but the first, each aligned with the frame before it.
    """
    mask_count, repeat_count, pixel_count = frames.shape
    changes = compute_difference_variance(successors, frames.flatten(0, 1)[:-1])
    changes = changes[repeat_count - 1 :].view(mask_count - 1, repeat_count)
    differences = changes.mean(0)
    noise = float(differences.median())
    excess = (differences - noise).clamp(min=0)
    tolerance = noise * (0.35 + 6 * math.sqrt(2 / ((mask_count - 1) * pixel_count)))
    if excess.max() <= tolerance:
        return UNREPEATABLE_TIMING
    # An SLM's flicker changes all pixels together, so it does not average out as a camera's noise does.
    threshold = MAX_SETTLED_FRACTION * excess.sum() + tolerance + FLICKER_NOISE_FACTOR * noise
    # A slow response follows every change of mask, in the frames next to the main one. A peak of flicker does not.
    is_changed = (excess >= threshold) & (changes.median(0).values - noise >= threshold / 2)
    lags = [int(excess.argmax())]
    while lags[0] > 0 and is_changed[lags[0] - 1]:
        lags.insert(0, lags[0] - 1)
    while lags[-1] + 1 < repeat_count and is_changed[lags[-1] + 1]:
        lags.append(lags[-1] + 1)
    excess[: lags[0]] = excess[lags[-1] + 1 :] = 0
    speckle_variance = float(compute_difference_variance(frames[1:, -1], frames[:-1, -1]).mean())
    blend = 1 - float(excess.max() / excess[lags].sum())
    repeatability, response = max(1 - noise / max(speckle_variance, 1e-30), 0.0), excess.cumsum(0) / excess.sum()
    return FrameTiming(lags[0], int(excess.argmax()), lags[-1], blend, repeatability, tuple(response.tolist()))


def measure_stale_fraction(frames: Tensor, repeatability: float) -> float:
    """Return the fraction of (K, P) `frames`, each of a new random mask, that repeat the previous frame."""
    differences = compute_difference_variance(frames[1:], frames[:-1])
    return float((differences < min(0.2, 0.01 + 3 * (1 - repeatability)) * differences.median()).float().mean())


def measure_carryover_fraction(frames: Tensor) -> float:
    """Return the fraction of a frame that is carried over from the previous one.

    `frames` is (2M, P): M masks, then the same masks in reverse order. The two frames of one mask differ by that
    fraction of the difference between their predecessors.
    """
    forward, reverse = frames.chunk(2)
    first, second = forward[1:], reverse.flip(0)[1:]
    previous_change = forward[:-1] - frames[len(forward) - 1 : -2].flip(0)
    change = remove_power_fluctuation(first - second, first + second)
    return float((change * previous_change).sum() / previous_change.square().sum().clamp(min=1e-30))


def is_meter_adding_noise(totals: Tensor, doses: Tensor) -> bool:
    """Return whether dividing by the (2, M) `doses` makes the (2, M) `totals` of two frames of M masks agree less."""
    log_ratios = (values.clamp(min=1e-30).log().diff(dim=0) for values in (totals, totals / doses))
    raw_scatter, corrected_scatter = (values.square().mean().sqrt() for values in log_ratios)
    return bool(corrected_scatter > 0.03 + 1.5 * raw_scatter)


def estimate_unmodulated_fraction(pairs: Tensor, noise: float) -> float:
    """Return the unmodulated fraction of the light, from (K, 2, P) `pairs`: frames of masks and of their negatives.

    With m the mean of the modulated light and d the unmodulated light, a pixel's variance is m² + 2md, and half the
    variance of a pair's difference is 4md. `noise` is a frame's noise variance.
    """
    beat = max(float(compute_difference_variance(pairs[:, 0], pairs[:, 1]).mean()) - noise, 0) / 4
    modulated = max(float(pairs.var(0).mean()) - noise - 2 * beat, 0)
    return beat / max(beat + modulated, 1e-30)


def select_modulated_pixels(pairs: Tensor) -> Tensor:
    """Return the indices of the half of the pixels of (K, 2, P) `pairs` with the least unmodulated light.

    That light is a speckle pattern itself, so it differs between pixels.
    """
    beats = pairs.diff(dim=1).square().mean((0, 1)) / pairs.var(0).mean(0).clamp(min=1e-30)
    return beats.argsort()[: -(-len(beats) // 2)]


def estimate_contrast(frames: Tensor, noise: float, unmodulated: float, saturated: float) -> float:
    """Return the speckle contrast σ / mean of (K, P) `frames`: 1 for one polarisation, and 1 / √2 for two.

    It is corrected for the `noise` variance, and for the `unmodulated` and `saturated` fractions.
    """
    variance, mean = torch.var_mean(frames, 0)
    squares = float((mean.square() - variance / len(frames)).mean())
    measured = max(float(variance.mean()) - noise, 0) / max(squares, 1e-30)
    fraction = max(saturated, 1e-9)
    clipping_factor = 2 * (1 - fraction + fraction * math.log(fraction)) / (1 - fraction) ** 2 - 1
    return math.sqrt(measured / (clipping_factor * (1 - unmodulated**2)))


@dataclass(frozen=True)
class CorrelationDecay:
    """A speckle correlation of exp(-(t / time_constant) ** exponent), with t in frames."""

    time_constant: float
    exponent: int

    def predict_correlation(self, frame_count: float) -> float:
        """Return the speckle correlation after `frame_count` frames."""
        return math.exp(-((frame_count / self.time_constant) ** self.exponent))


def compute_pairwise_correlations(repeats: Tensor, times: list[int], variance: float) -> tuple[Array, Array]:
    """Return the time between each pair of `repeats`, and the pair's speckle correlation.

    `repeats` is (V, M, P): frames of the same M masks at each of V `times`. `variance` is a pixel's variance over
    random masks.
    """
    early, late = torch.triu_indices(len(repeats), len(repeats), 1)
    pairs = zip(early, late, strict=True)
    changes = np.array([float(compute_difference_variance(repeats[a], repeats[b]).mean()) for a, b in pairs])
    return np.array(times)[late.numpy()] - np.array(times)[early.numpy()], 1 - changes / variance


def fit_correlation_decay(
    lags: Array, correlations: Array, sample_count: int, margin: float
) -> CorrelationDecay | None:
    """Fit the result of `compute_pairwise_correlations`. Return None if the decay is within the noise.

    Each correlation was measured on `sample_count` pixel values. The decay must exceed the noise by `margin`, a loss
    of correlation that flicker or pointing jitter can cause by chance.
    """
    # Beyond this lag the speckle has decorrelated, so the measured correlation is noise.
    max_lag = min(lags[correlations < 0.25 * correlations.max()], default=np.inf)
    is_used = lags <= max_lag
    span = float(lags[is_used].max())
    lags, losses = lags[is_used] / span, -np.log(correlations[is_used].clip(0.02))
    fits = []
    for exponent in DECAY_EXPONENTS:
        design = np.stack([np.ones_like(lags), lags**exponent], 1)
        floor, loss = np.linalg.lstsq(design, losses)[0]
        fits.append((float(np.square(design @ [floor, loss] - losses).sum()), float(floor), float(loss), exponent))
    squared_error, floor, loss, exponent = min(fits)
    fit_tolerance = min(4 * math.sqrt(squared_error / len(lags)), 0.1)
    tolerance = max(floor, 0) * (0.2 + 6 * math.sqrt(2 / sample_count)) + fit_tolerance + margin
    return CorrelationDecay(span / loss ** (1 / exponent), exponent) if loss > 0.002 + tolerance else None
