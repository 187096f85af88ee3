"""Statistics of speckle frames: the illuminated area (the core), its envelope, and the size of a speckle grain.

The envelope is the mean speckle intensity. The band is the field's highest spatial frequency, in cycles per pixel.
Shapes: K or B frames of H × W pixels, P core pixels.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from models.fiber.preprocessing.pixel_statistics import compute_std_mean, filter_median

BAND_EDGE_FRACTION = 0.004  # of the intensity spectrum's peak, at which the band ends
GRAIN_FWHM_FACTOR = 0.514  # a speckle grain's FWHM in pixels, times the band; derived from the jinc² profile
MIN_CORE_FRACTION, MIN_BRIGHT_FRACTION = 0.02, 0.35  # of the core's brightness
# Fractions of full scale. Dark-frame and flat-field corrections spread saturated counts over this range.
SATURATION_RANGE = (0.92, 1.5)
MAX_BAND_FRAMES, MAX_FFT_PIXELS = 256, 2**20  # for estimating the band, and for one FFT call
MIN_NEIGHBOUR_CORRELATION = 0.03  # below this, adjacent pixels count as independent
MAX_SAMPLED_PIXELS = 2048  # from which the correlation of neighbours is estimated
MIN_CORE_PIXELS = 8


class NoSpeckleError(Exception):
    """No region of the frames changes with the mask."""


def find_saturated_pixels(frames: Tensor, full_scale: float) -> Tensor:
    """Return booleans for the saturated pixels of `frames`. A count far above `full_scale` was not clipped."""
    return (frames >= SATURATION_RANGE[0] * full_scale) & (frames <= SATURATION_RANGE[1] * full_scale)


def compute_core_brightness(envelope: Tensor) -> float:
    """Return the intensity-weighted mean of `envelope`, to which the dark surround does not contribute."""
    return float(envelope.square().sum() / envelope.sum().clamp(min=1e-30))


def estimate_envelope(frames: Tensor) -> Tensor:
    """Return the (H, W) envelope of (K, H, W) `frames`: the smaller of each pixel's mean and standard deviation.

    The two are equal for speckle. Stray light raises only the mean, and noise only the standard deviation.
    """
    std, mean = compute_std_mean(frames)
    return torch.minimum(std, mean).clamp(min=0)


def remove_static_light(frames: Tensor) -> Tensor:
    """Rescale (K, H, W) `frames` of random amplitude masks to the statistics of their varying part alone.

    The masks' mean produces a fixed pattern I, and their variation a speckle of mean v. A pixel's variance over its
    mean, (2Iv + v²) / (I + v), lies between v and 2v for any I.
    """
    std, mean = compute_std_mean(frames)
    contrast = (std / mean.clamp(min=1e-30)).clamp(max=1)
    return (frames - mean + std.minimum(mean)) * contrast


def sample_pixels(selected: Tensor, margin: int) -> Tensor:
    """Return the (n, 2) y and x of a random sample of `selected` (H, W), at least `margin` from the far edges."""
    pixels = selected[:-margin, :-margin].nonzero()
    order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0), device="cpu")
    return pixels[order[:MAX_SAMPLED_PIXELS].to(pixels.device)]


def measure_neighbour_correlation(batches: Sequence[Tensor], pixels: Tensor, offset: tuple[int, int]) -> float:
    """Return the mean correlation across frames of the (n, 2) `pixels` with those at `offset` from them.

    `batches` are (B, H, W) frames. The fluctuation that all pixels share, such as the laser's power, is removed.
    """
    y, x = torch.cat([pixels, pixels + pixels.new_tensor(offset)]).T
    series = torch.cat([batch[:, y, x] for batch in batches])
    series = torch.nn.functional.normalize(series - series.mean(0), dim=0, eps=1e-30)
    common = torch.nn.functional.normalize(series.mean(1, keepdim=True), dim=0)
    series = torch.nn.functional.normalize(series - common @ (common.T @ series), dim=0)
    return float((series[:, : len(pixels)] * series[:, len(pixels) :]).sum() / max(len(pixels), 1))


def is_frame_filled(batches: Sequence[Tensor], mean: Tensor, std: Tensor) -> bool:
    """Return whether even the dimmest pixels hold speckle, so that there is no dark surround to exclude.

    `mean` and `std` are the (H, W) moments of the (B, H, W) `batches`. Noise differs from speckle in its contrast,
    or in the correlation of neighbours.
    """
    is_active = std > 0
    if not is_active.any():
        return False
    values = torch.minimum(mean, std)
    low, high = np.quantile(values[is_active].cpu().numpy(), [0.15, 0.85]).tolist()
    dim, bright = (sample_pixels(is_active & selected, 1) for selected in (values <= low, values >= high))
    if not len(dim) or not len(bright):
        return False
    dim_contrast, bright_contrast = (float((std / mean)[*pixels.T].median()) for pixels in (dim, bright))
    dim_correlation = measure_neighbour_correlation(batches, dim, (0, 1))
    bright_correlation = measure_neighbour_correlation(batches, bright, (0, 1))
    scatter = 0.4 / min(len(dim), len(bright)) ** 0.5  # of either estimate, with few inputs
    if bright_correlation < MIN_NEIGHBOUR_CORRELATION + scatter:
        return True  # independent detectors form no core, so each is tested by its own intensity
    has_speckle_contrast = abs(dim_contrast / bright_contrast - 1) < 0.3 + scatter
    has_speckle_grain = dim_correlation > 0.5 * bright_correlation - scatter
    return bool(low >= MIN_CORE_FRACTION * high and has_speckle_contrast and has_speckle_grain)


def find_illuminated_area(envelope: Tensor, fraction: float = MIN_CORE_FRACTION, *, is_filled: bool = False) -> Tensor:
    """Return (H, W) booleans for where `envelope` exceeds the noise floor by `fraction` of the core's brightness.

    If speckle fills the frame (`is_filled`), the dimmest pixels are not used as a noise floor. Raises NoSpeckleError if
    the area has too few pixels.
    """
    values, brightness = filter_median(envelope.cpu().numpy(), 3), compute_core_brightness(envelope)
    floor = float(np.quantile(values, 0.1))
    floor = floor if floor < 0.3 * brightness and not is_filled else 0  # otherwise the core fills the frame
    labels = np.zeros(values.shape, np.int32)
    ndimage.label(values > fraction * brightness + 1.3 * floor, output=labels)
    region_sums = np.bincount(labels.ravel(), values.ravel())
    region_sums[0] = 0
    area = ndimage.binary_fill_holes((region_sums > 0.02 * region_sums.max())[labels])
    if area is not None and is_filled:
        area |= envelope.cpu().numpy() > fraction * brightness
    if area is None or area.sum() < (MIN_CORE_PIXELS if is_filled else 2 * MIN_CORE_PIXELS):
        raise NoSpeckleError
    return torch.from_numpy(area).to(envelope.device)


def find_core(frames: Tensor, channel_count: int = 1) -> tuple[Tensor, Tensor]:
    """Return the (H, W) core mask of (K, H, W) `frames` and the (P,) envelope on it. Raises NoSpeckleError."""
    std, mean = compute_std_mean(frames)
    envelope = torch.minimum(std * channel_count**0.5, mean).clamp(min=0)
    core_mask = find_illuminated_area(envelope, is_filled=is_frame_filled([frames[:MAX_BAND_FRAMES]], mean, std))
    return core_mask, envelope[core_mask].clamp(min=1e-3 * compute_core_brightness(envelope))


def gather_core_pixels(images: Tensor, core_mask: Tensor, count: int) -> Tensor:
    """Return the (B, P) core pixels of (B, H, W) `images`. Passing P as `count` avoids a GPU synchronisation."""
    return images.flatten(1).index_select(1, _get_core_indices(core_mask, count))


def scatter_to_grid(values: Tensor, core_mask: Tensor) -> Tensor:
    """Return (B, H, W) images with the (B, P) `values` on `core_mask`, and zeros elsewhere."""
    images = values.new_zeros(len(values), core_mask.numel())
    return images.index_copy_(1, _get_core_indices(core_mask, values.shape[1]), values).view(-1, *core_mask.shape)


def _get_core_indices(core_mask: Tensor, count: int) -> Tensor:
    return core_mask.flatten().byte().argsort(descending=True, stable=True)[:count]


def compute_jinc(cycles: Tensor) -> Tensor:
    """Return 2 J₁(x) / x at x = 2π · `cycles`: the autocorrelation of a field whose spectrum fills a disc."""
    x = 2 * math.pi * cycles + 1e-6
    return torch.div(2 * torch.special.bessel_j1(x), x)


def compute_fft_radii(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the magnitude of each lag in pixels, and of each frequency in cycles per pixel, in FFT order."""
    y, x = (torch.fft.fftfreq(n, device=device) for n in shape)
    return torch.hypot(y[:, None] * shape[0], x * shape[1]), torch.hypot(y[:, None], x)


def estimate_field_band(frames: Tensor) -> float:
    """Return the field's band, which is half the intensity's, from (K, H, W) `frames` of random masks.

    It is infinite if neighbouring pixels are uncorrelated.
    """
    mean, batches = frames.mean(0), [frames[:MAX_BAND_FRAMES]]
    pixels = sample_pixels(mean >= MIN_BRIGHT_FRACTION * compute_core_brightness(mean), 1)
    # In the spectrum alone, a fluctuating laser is indistinguishable from one grain that covers the frame.
    correlation = min(measure_neighbour_correlation(batches, pixels, offset) for offset in ((0, 1), (1, 0)))
    return math.inf if correlation < MIN_NEIGHBOUR_CORRELATION else estimate_band_from_batches(mean, batches)


def estimate_band_from_batches(mean: Tensor, batches: Iterable[Tensor]) -> float:
    """Return the field's band from (B, H, W) `batches` with the (H, W) `mean`, whose neighbouring pixels correlate."""
    taper = torch.outer(*(_create_taper(n, mean.device) for n in mean.shape))
    spectrum = torch.zeros_like(mean[:, : mean.shape[1] // 2 + 1])
    for batch in batches:
        for chunk in batch.split(max(1, MAX_FFT_PIXELS // mean.numel())):
            transformed = torch.fft.rfft2((chunk - mean).mul_(taper))
            spectrum += (transformed.real.square() + transformed.imag.square()).sum(0)
    lag, frequency = compute_fft_radii(mean.shape, mean.device)
    covariance = torch.fft.irfft2(spectrum, mean.shape)
    spectrum = torch.cat([spectrum, spectrum[:, 1 : (mean.shape[1] + 1) // 2].flip(0, 1).roll(1, 0)], 1)  # Hermitian

    # An aliased spectrum has no edge, but the covariance is still jinc². Noise contributes only at lag 0.
    is_near = (lag > 0) & (lag < 24)
    bands = torch.logspace(-2.5, math.log10(0.5), 400, device=mean.device)
    templates = compute_jinc(bands[:, None] * lag[is_near]).square()
    fitted = float(bands[(templates @ covariance[is_near] / templates.norm(dim=1)).argmax()])

    side = min(mean.shape)
    ring = (frequency * side).round().long().flatten()
    rings = torch.bincount(ring, (spectrum - spectrum[frequency > 0.6].median()).flatten()) / torch.bincount(ring)
    profile = (rings[1:] / rings[1:].max()).nan_to_num().cpu().numpy()
    below = np.flatnonzero((profile < BAND_EDGE_FRACTION) & (np.arange(len(profile)) > profile.argmax()))
    edge = (below[0] + 0.5) / side / 2 if len(below) else 0.0
    return float(np.clip(edge, fitted, 1.6 * fitted))


def _create_taper(count: int, device: torch.device) -> Tensor:
    """Return a Tukey window of `count` samples, against spectral leakage from a core that the frame's edge cuts."""
    position = (torch.arange(count, device=device) + 0.5) / count
    return torch.sin(math.pi / 2 * (8 * torch.minimum(position, 1 - position)).clamp(max=1)).square()


def estimate_mode_count(frames: Tensor, band: float | None = None) -> int:
    """Return the approximate mode count: the core's area times that of the disc of `band`, by default estimated."""
    _, envelope = find_core(frames)
    area = float(envelope.sum()) / compute_core_brightness(envelope)
    return round(area * min(1, math.pi * (band or estimate_field_band(frames)) ** 2))


def apply_band_limit(images: Tensor, band: float) -> Tensor:
    """Return (B, h, w) intensity `images` after low-pass filtering their zero-phase field at `band`."""
    height, width = images.shape[1:]
    padded = (height + height // 4, width + width // 4)
    frequency_y = torch.fft.fftfreq(padded[0], device=images.device)[:, None]
    passband = torch.hypot(frequency_y, torch.fft.rfftfreq(padded[1], device=images.device)) <= band
    field: Tensor = torch.fft.irfft2(torch.fft.rfft2(images.clamp(min=0).sqrt(), padded) * passband, padded)
    return field[:, :height, :width].square()


def find_core_circle(envelope: Tensor) -> tuple[float, float, float]:
    """Return the (y, x, radius) in pixels of the largest circle in the bright region of the (H, W) `envelope`."""
    try:
        inside = np.pad(find_illuminated_area(envelope, MIN_BRIGHT_FRACTION).cpu().numpy(), 1)
    except NoSpeckleError:  # a few detectors of unequal gain form no core
        inside = np.pad((envelope > 0).cpu().numpy(), 1)
    depth = np.asarray(ndimage.distance_transform_edt(inside))[1:-1, 1:-1]
    row, column = np.argwhere(depth > depth.max() - 1).mean(0)
    return float(row), float(column), 0.97 * float(depth.max() - 0.5)
