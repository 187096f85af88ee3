"""Measure one image repeatedly, and correct its mask from the image's own frames."""

from collections import deque
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from app.files.runs.manifest import HoldAction
from app.files.target_sources.placement import TargetRenderer
from app.procedures.acquisition import bench_state, probe_dataset
from app.procedures.acquisition.frame_budget import FrameBudget
from app.procedures.acquisition.frame_source import FrameSource
from app.procedures.acquisition.linearity import LinearityMonitor
from app.procedures.acquisition.recorder import FrameRecorder
from app.procedures.projection.bench_system import DIMMING_FACTORS, compute_exposures
from drivers.types import Real
from models.core.control_loop import SampleBatch
from models.core.metrics import compute_pearson
from models.fiber.base import BinnedBatch
from models.fiber.mask_optimization.unrolled import UnrolledActor
from models.fiber.tracking.tracker import DeformationTracker

# Empirical, on the emulator.
MAX_TRACKED_FRAMES = 24  # the latest frames to which a correction is fitted
START_MASK_COUNT = 3  # a correction starts from the best of this many recent masks, which discards a harmful one
MIN_VISIBLE_CORRELATION = 0.5  # from which a frame counts as showing the image, however dim it is


@dataclass(frozen=True)
class StabilizedFrame:
    """One measurement of the image."""

    raw: dict[str, Real]  # the "mask", "frame" and "exposure", for the event log
    data: BinnedBatch  # the same on the Model's grid
    measured_correlation: float
    is_dark: bool


class ImageStabilizer:
    """Holds the mask of one target. Call `optimize_mask` first. The recorder's gain follows the laser's power."""

    def __init__(
        self,
        recorder: FrameRecorder,
        tracker: DeformationTracker,
        actor: UnrolledActor,
        renderer: TargetRenderer,
        core_target: Tensor,
        budget: FrameBudget,
    ) -> None:
        """`core_target` is the (1, P) target on the Model's core pixels. `budget` limits the linearity tests."""
        self._recorder, self._tracker, self._model = recorder, tracker, tracker.model
        self._actor, self._core_target, self.target = actor, core_target, renderer.render_batch([0])[0]
        self.source = FrameSource(recorder.bench, recorder.monitor, renderer.shape)  # too many frames to store
        save = partial(bench_state.save_clip_level, recorder.bench, recorder.run)
        self._linearity = LinearityMonitor(budget, recorder.source, tracker.model, save)
        self._tracked_frames: deque[BinnedBatch] = deque(maxlen=MAX_TRACKED_FRAMES)
        self._scored_masks: deque[tuple[float, Tensor]] = deque(maxlen=START_MASK_COUNT)
        self._last_valid_frame: BinnedBatch | None = None  # the latest frame that was neither dark nor saturated
        self._dimming = 1.0
        self.has_inferred_state = False  # the image's own frames have changed z
        self.is_saturated = False  # the image saturated up to the maximum dimming

    @property
    def predicted_correlation(self) -> float:
        """The correlation with the target that the Model predicts for the current mask."""
        return self._correlate_with_target(self._model.binning.expand_images(self._model.predict_frames(self._mask)))

    def estimate_validity(self) -> float | None:
        """Return the fiber's correlation with the tracker's state, or None if no frame of this mask was usable."""
        return None if self._last_valid_frame is None else self._tracker.estimate_correlation(self._last_valid_frame)

    def optimize_mask(self) -> None:
        """Compute the mask from a cold start, and discard the frames of earlier masks."""
        progress = self._recorder.monitor.create_progress_callback("Finding the mask", "actor")
        self._mask = self._actor.compute_inputs(self._model, self._core_target, progress)
        self._tracked_frames.clear()
        self._scored_masks.clear()
        self._last_valid_frame = None

    def acquire_frame(self, progress: float) -> StabilizedFrame:
        """Measure the current mask, and adapt the exposure and gain. `progress` is the hold's completed fraction."""
        model, recorder, bench = self._model, self._recorder, self._recorder.bench
        mask = bench.panel.clip_to_displayable(self._mask.cpu().numpy())
        exposure = compute_exposures(bench, model, self._mask, recorder.brightness * self._dimming)

        def report(_: float) -> None:
            recorder.monitor.report_progress("Holding the image", progress)

        ((frames, doses),) = self.source.stream_frames(mask, exposure, report, get_target=lambda _: self.target)
        frame = torch.from_numpy(frames).to(model.compute.device)
        samples = SampleBatch(torch.from_numpy(mask), frame, torch.from_numpy(doses * recorder.gain).float())
        if self._linearity.screen_samples(samples, exposure):
            self._linearity.recalibrate_bench()
            return self.acquire_frame(progress)
        is_clipped = bool(model.find_saturated_pixels(frame).any())
        self._dimming = min(2 * self._dimming, DIMMING_FACTORS[-1]) if is_clipped else max(0.99 * self._dimming, 1)
        self.is_saturated |= self._dimming == DIMMING_FACTORS[-1]
        data = model.bin_samples(samples)
        gain = float(self._tracker.estimate_gains(data))
        r = self._correlate_with_target(model.interpolate_bad_pixels(frame))
        # The total gain has a lower bound. Otherwise a slowly fading laser would never be detected as dark.
        min_total_gain = probe_dataset.MIN_RELATIVE_INTENSITY**2 * recorder.initial_gain
        is_dim = gain < probe_dataset.MIN_RELATIVE_INTENSITY or gain * recorder.gain < min_total_gain
        is_dark = gain <= 0 or (r < MIN_VISIBLE_CORRELATION and is_dim)
        if not is_dark:
            recorder.gain, recorder.brightness = gain * recorder.gain, gain * recorder.brightness
            self._last_valid_frame = self._last_valid_frame if is_clipped else data
        self._scored_masks.append((r, self._mask))
        return StabilizedFrame({"mask": mask[0], "frame": frames[0], "exposure": doses[0]}, data, r, is_dark)

    def correct_mask(self, frame: StabilizedFrame) -> HoldAction:
        """Update the Model from `frame` and adjust the mask. Return "inferred" if a known deformation matched.

        Only the frames passed to this method are tracked, because the information comes from the variety of masks.
        """

        def check_stopped(done: float | None = None, loss: Tensor | None = None) -> None:
            self._recorder.monitor.raise_if_stopped()

        if is_match := self._tracker.match_known_deformation(frame.data):
            self.has_inferred_state = True
            self._tracked_frames.clear()
        self._tracked_frames.append(frame.data)
        self._tracker.track_frames(BinnedBatch.concatenate(list(self._tracked_frames)), check_stopped)
        _, start_mask = max(self._scored_masks, key=lambda scored: scored[0])
        self._mask = self._actor.adjust_masks(self._model, self._core_target, start_mask, check_stopped)
        return "inferred" if is_match else "corrected"

    def _correlate_with_target(self, frame: Tensor) -> float:
        return float(compute_pearson(frame.cpu(), torch.from_numpy(self.target)[None]))
