"""Sub-pixel shifts of frames, which remove the jitter of the image on the camera.

Shapes: K frames of H × W pixels. A shift is (y, x) in pixels, and is positive towards higher indices.
"""

import torch
from torch import Tensor

from models.core.metrics import compute_pearson, compute_speckle_correlation

MAX_LAG_PX = 3  # of the integer search that starts the Gauss-Newton steps, and of the padding against wrap-around
NEWTON_STEP_COUNT = 3
MIN_SIDE_PX = 12  # smaller frames have too few pixels to tell a shift from chance
MIN_ALIGNED_CORRELATION, MIN_CORRELATION_GAIN = 0.75, 0.02  # for `align_frames` to shift a frame; empirical
MAX_COMMON_SHIFT = 2.5  # in standard deviations of the shifts; a larger one is a displacement, not jitter


def shift_frames(frames: Tensor, shifts: Tensor) -> Tensor:
    """Return (K, H, W) `frames`, each moved by its row of the (K, 2) `shifts`."""
    spectra, y, x = _transform_padded(frames)
    return _invert_padded(spectra * (-y * shifts[:, :1, None]).exp() * (-x * shifts[:, 1:, None]).exp(), frames)


def compute_shift_slopes(frames: Tensor) -> Tensor:
    """Return the (K, 2, H, W) derivatives of `shift_frames` in the shift, at zero."""
    spectra, y, x = _transform_padded(frames)
    return torch.stack([_invert_padded(-spectra * frequency, frames) for frequency in (y, x)], 1)


def estimate_shifts(frames: Tensor, references: Tensor) -> Tensor:
    """Return the (K, 2) shifts of `frames` from `references`. Both are (K, H, W), and may differ by a gain."""
    frames, references = (images - images.mean((1, 2), keepdim=True) for images in (frames, references))
    padded = torch.nn.functional.pad(frames, (MAX_LAG_PX,) * 4)
    spectrum = torch.fft.rfft2(padded) * torch.fft.rfft2(references, padded.shape[1:]).conj()
    lag_count = 2 * MAX_LAG_PX + 1
    peak = torch.fft.irfft2(spectrum, padded.shape[1:])[:, :lag_count, :lag_count].flatten(1).argmax(1)
    shifts = torch.stack([peak // lag_count, peak % lag_count], 1).float() - MAX_LAG_PX
    design = torch.cat([compute_shift_slopes(references), references[:, None]], 1).flatten(2)
    design = design / design.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    solver = torch.linalg.inv_ex(design @ design.mT + 1e-6 * torch.eye(3, device=frames.device)).inverse @ design
    for _ in range(NEWTON_STEP_COUNT):
        weights = (solver @ shift_frames(frames, -shifts).flatten(1)[..., None])[..., 0]
        shifts = shifts + (weights[:, :2] / weights[:, 2:].clamp(min=1e-30)).clamp(-MAX_LAG_PX, MAX_LAG_PX)
    return shifts


def align_frames(frames: Tensor, references: Tensor) -> Tensor:
    """Return (K, H, W) `frames` without their jitter relative to `references`, which show the same masks.

    A frame is unchanged unless a shift clearly improves its match. A shift that all frames share is kept.
    """
    before = compute_pearson(frames, references)
    if min(frames.shape[1:]) < MIN_SIDE_PX or before.min() > 1 - MIN_CORRELATION_GAIN:
        return frames
    shifts = estimate_shifts(frames, references)
    if len(shifts) > 2:
        common, limit = shifts.mean(0), MAX_COMMON_SHIFT * shifts.var(0).mean().sqrt()
        shifts = shifts - common + common.clamp(-limit, limit)
    aligned = shift_frames(frames, -shifts)
    is_improved = compute_pearson(aligned, references) > (before + MIN_CORRELATION_GAIN / 4).clamp(
        min=MIN_ALIGNED_CORRELATION
    )
    return torch.where(is_improved[:, None, None], aligned, frames)


def correlate_repeats(frames: Tensor, repeats: Tensor) -> float:
    """Return the speckle correlation of two (K, H, W) sets of frames of the same masks, without their jitter."""
    return compute_speckle_correlation(frames, align_frames(repeats, frames))


def _transform_padded(frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the spectra of the padded `frames`, and 2πi times their frequencies in y and in x."""
    padded = torch.nn.functional.pad(frames, (MAX_LAG_PX,) * 4, "replicate")
    y = torch.fft.fftfreq(padded.shape[1], device=frames.device)[:, None]
    x = torch.fft.rfftfreq(padded.shape[2], device=frames.device)
    return torch.fft.rfft2(padded), 2j * torch.pi * y, 2j * torch.pi * x


def _invert_padded(spectra: Tensor, frames: Tensor) -> Tensor:
    padded: Tensor = torch.fft.irfft2(spectra, [side + 2 * MAX_LAG_PX for side in frames.shape[1:]])
    return padded[:, MAX_LAG_PX:-MAX_LAG_PX, MAX_LAG_PX:-MAX_LAG_PX]
