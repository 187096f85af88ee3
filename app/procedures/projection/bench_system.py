"""The bench as the System of Algorithm 1: it displays the Actor's masks, and scores the camera's images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.files import resource_limits
from app.files.runs.store import BlockHeader, FrameBlock, FrameRole, Run
from app.files.target_sources.placement import TargetRenderer
from app.procedures.acquisition import bench_state, probe_dataset
from app.procedures.acquisition.fault_messages import NoLightError
from app.procedures.acquisition.frame_budget import FrameBudget
from app.procedures.acquisition.linearity import LinearityMonitor
from app.procedures.acquisition.recorder import FrameRecorder, convert_to_samples, estimate_disk_bytes
from drivers.bench.base import Bench
from drivers.types import Real
from models.core.control_loop import SampleBatch
from models.core.metrics import compute_pearson, compute_support_mask
from models.fiber.base import GridModel
from models.fiber.preprocessing.registration import align_frames

DIMMING_FACTORS = (1, 8, 64)  # successive divisors of the exposure, tried until an image no longer saturates
SELECTION_SCORE = "selection_score"  # the key of the score that ranks rounds; it is not stored


@dataclass(frozen=True)
class ProjectionOptions:
    """Constants for exposing and resuming images. Every value is empirical, on the emulator."""

    peak_fraction: float = 0.65  # of full scale, at which an image's predicted peak is exposed
    resume_check_count: int = 3  # stored frames that are measured again before the others are reused
    resume_tolerance: float = 0.005  # the allowed change in the correlation of each
    resume_noise_tolerance: float = 0.15  # added to that, times 1 - repeatability


OPTIONS = ProjectionOptions()


def compute_exposures(bench: Bench, model: GridModel, masks: Tensor, brightness: float) -> Real:
    """Return (B,) factors of the speckle exposure, in half stops, at which the images of `masks` do not saturate.

    Images can be tens of times brighter than speckle. `brightness` is the bench's intensity relative to the Model's.
    The factors are 1 if the bench has no exposure control.
    """
    if not bench.can_set_exposure:
        return np.ones(len(masks))
    peaks = torch.cat([model.predict_frames(chunk).amax((1, 2)) for chunk in masks.split(256)]).cpu().numpy()
    peaks *= 1 + 2 * model.error  # a margin for the Model's prediction error
    factors = OPTIONS.peak_fraction * model.setup.full_scale / (brightness * peaks.clip(min=1e-30).astype(float))
    return np.asarray(2 ** (np.floor(2 * np.log2(factors.clip(max=1))) / 2))


def dim_until_unsaturated(
    bench: Bench, model: GridModel, measure: Callable[[float], SampleBatch]
) -> tuple[Tensor, Tensor]:
    """Call `measure` with each of DIMMING_FACTORS until no pixel saturates, or once if the exposure is fixed.

    Returns the frames and total intensities of the last measurement, as `inspect_illuminated_frames` does.
    """
    for dimming in DIMMING_FACTORS if bench.can_set_exposure else DIMMING_FACTORS[:1]:
        frames, _, intensities = inspect_illuminated_frames(model, measure(dimming))
        if not model.find_saturated_pixels(frames).any():
            break
    return frames, intensities


def check_round_disk_space(run: Run, model: GridModel, target_count: int) -> None:
    """Raise LabError if the frames, predictions and masks of one round would not fit on the disk."""
    float_count = model.core_mask.numel() + 3 * model.input_count  # a mask is in the plan, the block and the round
    byte_count = estimate_disk_bytes(target_count, model.binning.bad_pixels.numel(), float_count=float_count)
    resource_limits.check_disk_space(run.directory, byte_count, f"A round of {target_count:,} targets")


def inspect_illuminated_frames(model: GridModel, samples: SampleBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (B, H, W) frames with bad pixels interpolated, their predictions and their (B,) total intensities.

    The predictions are on the Model's grid; they and the intensities are at the speckle exposure. Raises NoLightError
    for a dark frame, so that it is not scored as a poor image.
    """
    frames, predicted, intensities, is_illuminated = _inspect_frames(model, samples)
    if not is_illuminated.all():
        raise NoLightError
    return frames, predicted, intensities


def _inspect_frames(model: GridModel, samples: SampleBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the values of `inspect_illuminated_frames`, then (B,) booleans for the frames that are illuminated."""
    frames = model.interpolate_bad_pixels(samples.outputs.to(model.compute.device))
    predicted = model.predict_frames(samples.inputs)
    intensities = compute_intensities(model, frames, samples.exposure)
    return frames, predicted, intensities, intensities >= compute_min_intensities(model, predicted)


def compute_intensities(model: GridModel, frames: Tensor, doses: Tensor) -> Tensor:
    """Return the (B,) total counts in the core of (B, H, W) `frames` with (B,) `doses`, at the speckle exposure."""
    return model.binning.reduce_frames(frames)[:, model.core_mask].sum(1) / doses.to(frames.device)


def compute_min_intensities(model: GridModel, predicted: Tensor) -> Tensor:
    """Return the (B,) intensities below which frames with the (B, grid) `predicted` counts are dark."""
    return probe_dataset.MIN_RELATIVE_INTENSITY * predicted.sum((1, 2)).clamp(max=float(model.envelope.sum()))


class BenchSystem:
    """Measures and scores the masks of each round of a control step, and reuses the frames of interrupted steps."""

    def __init__(self, recorder: FrameRecorder, model: GridModel, renderer: TargetRenderer) -> None:
        """Measure the mask of maximum throughput, which is the reference for each image's `light_share`."""
        self._recorder, self._model, self._renderer = recorder, model, renderer
        self._resumed_headers, self._round = list[BlockHeader](), 0
        self.resumed_frame_count = 0  # frames of interrupted steps that were reused
        save = partial(bench_state.save_clip_level, recorder.bench, recorder.run)
        self._linearity = LinearityMonitor(FrameBudget(recorder.bench), recorder.source, model, save)
        mask = model.find_brightest_mask()[None]

        def measure(dimming: float) -> SampleBatch:
            (block,) = self._record_images("Measuring the throughput", "brightest", mask, np.arange(1), dimming)
            return convert_to_samples(block)

        _, intensity = dim_until_unsaturated(recorder.bench, model, measure)
        self._max_intensity = float(intensity * model.binning.pixel_area)

    def resume_blocks(self, headers: list[BlockHeader], repeatability: float) -> bool:
        """Reuse the frames of the blocks `headers`, if a few of their masks still give the same images.

        Returns whether they do. The last frame is always checked, because a step is often stopped after a fault.
        """
        check_count = OPTIONS.resume_check_count
        ends = {-(-len(headers) * part // check_count) for part in range(1, check_count + 1)}
        checked = dict(filter(None, (self._read_last_illuminated(headers[:end]) for end in sorted(ends))))
        tolerance = OPTIONS.resume_tolerance + OPTIONS.resume_noise_tolerance * (1 - repeatability)
        for target_index, stored in checked.items():
            indices = torch.tensor([target_index])
            (block,) = self._record_images("Checking the stored frames", "trial", stored.inputs, indices.numpy())
            old_score = float(self.score_images(indices, stored)[SELECTION_SCORE])
            new_score = float(self.score_images(indices, convert_to_samples(block))[SELECTION_SCORE])
            # The sampling variance of the difference, which matters for a dim image of low correlation.
            variance = 2 * (1 - old_score**2) * (1 - repeatability) / (float(block.exposure[0]) * block.frames.size)
            if abs(new_score - old_score) > max(tolerance, 4 * max(variance, 0) ** 0.5):
                return False
        self._resumed_headers = headers
        return True

    def play(self, inputs: Tensor) -> Iterator[tuple[Tensor, SampleBatch]]:
        """Measure the next round's (T, h, w) masks `inputs`. Yield (target indices, samples) in any order."""
        self._round += 1
        is_pending = np.ones(len(inputs), bool)
        yield from self._iter_resumed(inputs, is_pending)
        if len(indices := np.flatnonzero(is_pending)):
            check_round_disk_space(self._recorder.run, self._model, len(indices))
            stage = f"Round {self._round}: exposing {len(indices)} masks"
            for block in self._record_images(stage, "target", inputs[torch.from_numpy(indices)], indices):
                yield torch.from_numpy(block.index), convert_to_samples(block)

    def _iter_resumed(self, masks: Tensor, is_pending: NDArray[np.bool_]) -> Iterator[tuple[Tensor, SampleBatch]]:
        """Yield this round's stored frames that are illuminated and match `masks`, and clear them in `is_pending`."""
        headers = [header for header in self._resumed_headers if header.round == self._round]
        for position, header in enumerate(headers):
            self._recorder.monitor.report_progress(f"Round {self._round}: reading its frames", position / len(headers))
            if not (block := self._recorder.run.read_block_if_intact(header)):
                continue
            samples, indices = convert_to_samples(block), torch.from_numpy(block.index)
            expected = torch.from_numpy(self._recorder.bench.panel.clip_to_displayable(masks[indices].cpu().numpy()))
            is_same_mask = (samples.inputs == expected).flatten(1).all(1)
            is_illuminated = _inspect_frames(self._model, samples)[-1].cpu()
            if (rows := is_same_mask & is_illuminated & torch.from_numpy(is_pending)[indices]).any():
                is_pending[indices[rows].numpy()] = False
                self.resumed_frame_count += int(rows.sum())
                yield indices[rows], _select_rows(samples, rows)

    def _read_last_illuminated(self, headers: list[BlockHeader]) -> tuple[int, SampleBatch] | None:
        """Return the target index and the sample of the last illuminated frame in these blocks, if any."""
        for block in filter(None, map(self._recorder.run.read_block_if_intact, reversed(headers))):
            samples = convert_to_samples(block)
            if len(rows := _inspect_frames(self._model, samples)[-1].cpu().nonzero()):
                return int(block.index[int(rows[-1])]), _select_rows(samples, rows[-1])
        return None

    def score_images(self, indices: Tensor, samples: SampleBatch) -> dict[str, Tensor]:
        """Return (B,) scores by name, of `samples` against the targets `indices`. Raises NoLightError."""
        model, device = self._model, self._model.compute.device
        frames, predicted, _ = inspect_illuminated_frames(self._model, samples)
        targets = torch.from_numpy(self._renderer.render_batch(indices.tolist())).to(device)
        exposure = samples.exposure.to(device)
        predicted = model.binning.expand_images(predicted) * exposure[:, None, None]
        is_saturated = model.find_saturated_pixels(frames)
        counts_on_target = (frames * compute_support_mask(targets)).sum((1, 2))
        # Saturated pixels take their predicted value, or saturation would favour a dimmer round over a better one.
        restored = torch.where(is_saturated, frames.maximum(predicted), frames)
        scores = {
            "measured_correlation": compute_pearson(frames, targets),
            "predicted_correlation": compute_pearson(predicted, targets),
            "light_share": (counts_on_target / (exposure * self._max_intensity)).clamp(0, 1),
            "saturated_pixels": is_saturated.sum((1, 2)),
            SELECTION_SCORE: compute_pearson(
                align_frames(restored, predicted) if model.has_jitter else restored, targets
            ),
        }
        return {name: values.cpu() for name, values in scores.items()}

    def _record_images(
        self, stage: str, role: FrameRole, masks: Tensor, indices: NDArray[np.int64], dimming: float = 1
    ) -> Iterator[FrameBlock]:
        """Record `masks`, grouped by exposure. After a suspect block, recalibrate the bench and repeat from there."""
        exposure = compute_exposures(self._recorder.bench, self._model, masks, self._recorder.brightness * dimming)
        rows = np.argsort(-exposure, kind="stable")  # the rows that have no accepted frame yet
        is_suspect = False

        def screen_block(block: FrameBlock) -> bool:
            nonlocal is_suspect
            is_suspect = self._linearity.screen_samples(convert_to_samples(block), exposure[rows[: len(block.index)]])
            return is_suspect

        for block in self._recorder.record_blocks(
            stage, role, indices[rows], masks.cpu().numpy()[rows], exposure[rows], self._round, is_suspect=screen_block
        ):
            if is_suspect:
                self._linearity.recalibrate_bench()
                yield from self._record_images(stage, role, masks[torch.from_numpy(rows)], indices[rows], dimming)
                return
            rows = rows[len(block.index) :]
            yield block


def _select_rows(samples: SampleBatch, rows: Tensor) -> SampleBatch:
    return SampleBatch(samples.inputs[rows], samples.outputs[rows], samples.exposure[rows])
