"""Tests of whether recorded frames are paired with the masks that produced them.

For any transmission matrix, the covariance of frames k and l grows with |⟨exp(iφ_k), exp(iφ_l)⟩|². So the two
similarity matrices correlate only when each frame is paired with its own mask. That test needs no fit, but is weak for
few modes among many inputs, so a fitted Model tests the pairing again. Shapes: K frames, n sampled pixels.
"""

from dataclasses import replace

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, scale_progress
from models.core.metrics import compute_pearson
from models.fiber.base import BinnedBatch, GridModel
from models.modulation.encodings import PHASE_ENCODING

MAX_SHIFT = 8  # frames
# Long segments detect weak evidence, and short ones a dropped frame near either end.
SEGMENT_LENGTHS, MAX_SEGMENTS, MAX_TOTAL_ROWS = (32, 64, 128, 256, 512, 2048), 24, 4096  # the last two for each length
MIN_SIGNIFICANCE = 7.0  # standard deviations; 17 shifts of unrelated data stay under 5
MIN_ADVANTAGE = 1.3  # of a larger shift's significance over a smaller one's, as a periodic series fits several
MIN_FITTED_GAIN = 0.3  # of speckle correlation, for a fitted Model to prefer another pairing


def find_shifts(masks: Tensor, samples: Tensor) -> list[tuple[int, int]]:
    """Return (middle row, shift), in row order, for segments of the recording in which frame k + shift shows mask k.

    `masks` is (K, h, w) radians and `samples` is (K, n) counts. A segment that fits no shift is omitted.
    """
    fluctuations = samples.double() - samples.double().mean(0)
    fluctuations -= fluctuations.mean(1, keepdim=True)
    fluctuations = torch.nn.functional.normalize(fluctuations, dim=1, eps=1e-300).float()
    shifts = []
    for length in {min(length, len(masks)) for length in SEGMENT_LENGTHS}:
        segment_count = min(-(-2 * len(masks) // length) - 1, MAX_SEGMENTS, MAX_TOTAL_ROWS // length)
        for start in torch.linspace(0, len(masks) - length, segment_count).long().tolist():
            if (shift := _find_shift(masks[start : start + length], fluctuations[start : start + length])) is not None:
                shifts.append((start + length // 2, shift))
    return sorted(shifts)


def find_shift_by_fitting(
    model: GridModel, data: BinnedBatch, score: float, step_count: int, progress: ProgressCallback
) -> int:
    """Return the shift of ±1 with which a new fit like `model` far exceeds the held-out `score` on `data`, or 0."""
    held_out_count = min(max(len(data) // 10, 4), 64)
    pairings = {1: replace(data[1:], masks=data.masks[:-1]), -1: replace(data[:-1], masks=data.masks[1:])}
    for index, (shift, paired) in enumerate(pairings.items()):
        candidate = type(model)(model.binning, model.setup)
        fit_progress = scale_progress(progress, index / 2, (index + 1) / 2)
        candidate.fit_probes(paired[:-held_out_count], 0, step_count, fit_progress)
        if candidate.score_prediction(paired[-held_out_count:]) > score + MIN_FITTED_GAIN:
            return shift
    return 0


def find_shifted_rows(model: GridModel, data: BinnedBatch) -> list[int]:
    """Return the rows of `data` whose frames `model` explains far better by an adjacent mask than by their own."""
    mean_frame, rows = data.frames.mean(0)[model.core_mask], []
    for chunk in model.compute.split_rows(len(data), model.core_mask.numel()):
        indices = torch.arange(chunk.start - 1, chunk.stop + 1, device=mean_frame.device).clamp(0, len(data) - 1)
        predicted = model.predict_frames(data.masks[indices])[:, model.core_mask] - mean_frame
        measured = data.frames[chunk][:, model.core_mask] - mean_frame
        before, aligned, after = (compute_pearson(predicted[i : i + len(measured)], measured) for i in range(3))
        rows.append(torch.maximum(before, after) > aligned.clamp(min=0.4) + MIN_FITTED_GAIN)
    return torch.cat(rows).nonzero()[:, 0].tolist()


def _find_shift(masks: Tensor, fluctuations: Tensor) -> int | None:
    """Return the smallest shift whose significance is near the highest, or None if no shift is significant."""
    fields = PHASE_ENCODING.to_field(masks.flatten(1))
    mask_similarity = _double_center((fields @ fields.mH).abs().square())
    frame_similarity = _double_center(fluctuations @ fluctuations.T)
    significance = {}
    for shift in sorted(range(-MAX_SHIFT, MAX_SHIFT + 1), key=abs):
        count = len(masks) - abs(shift)
        mask_rows, frame_rows = (slice(max(offset, 0), max(offset, 0) + count) for offset in (-shift, shift))
        pair = mask_similarity[mask_rows, mask_rows].flatten(), frame_similarity[frame_rows, frame_rows].flatten()
        significance[shift] = float(torch.cosine_similarity(*pair, dim=0)) * count / 2**0.5
    highest = max(significance.values())
    if highest < MIN_SIGNIFICANCE:
        return None
    return next(shift for shift, value in significance.items() if MIN_ADVANTAGE * value >= highest)


def _double_center(similarity: Tensor) -> Tensor:
    """Return a (K, K) matrix without its diagonal, and without the mean of each row and column."""
    similarity = similarity.fill_diagonal_(0)
    means = similarity.sum(0) / (len(similarity) - 1)
    return (similarity - means - means[:, None] + means.mean()).fill_diagonal_(0)
