"""Verify that counts are proportional to light: find the camera's clipping level and its response to `exposure`.

The frames that a step acquires anyway are screened first. Only a suspect frame costs additional frames.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from app.procedures.acquisition import fault_messages
from app.procedures.acquisition.frame_budget import FrameBudget
from app.procedures.acquisition.frame_source import FrameSource
from app.procedures.acquisition.probe_dataset import MIN_RELATIVE_INTENSITY, generate_random_masks
from drivers.bench.base import Bench, ExposureResponse
from drivers.types import Real
from models.core.control_loop import SampleBatch
from models.fiber.base import GridModel
from models.fiber.diagnostics import count_faults, jitter
from models.fiber.preprocessing.speckle_statistics import SATURATION_RANGE, find_saturated_pixels
from models.fiber.transmission.operator import HasTransmission

EXPOSURE_SERIES = 2 ** (-np.arange(1, 25) / 2)  # the exposure factors of images, in half stops


@dataclass(frozen=True)
class LinearityOptions:
    """Thresholds of the linearity tests. Each is empirical, on the emulator, unless its comment gives an origin."""

    level_tolerance: float = 0.04  # relative; derived: SATURATION_RANGE covers a level this close to full scale
    dose_tolerance: float = 0.05  # relative, in addition to three standard deviations of the noise
    default_laser_noise: float = 0.05  # relative standard deviation between frames, if a step has not measured it
    nonlinear_model_tolerance: float = 2.0  # relative error in total intensity of a Model with no transmission matrix
    bright_exposure_count: int = 14  # the longest exposures of the series, from which the laser noise is estimated
    max_outlier_count: int = 2  # exposures of the series that may deviate in a proportional response
    min_valid_pixels: int = 16  # for estimating a dose
    max_model_error: float = 0.8  # fraction of the variance, above which a predicted peak is no evidence of clipping


OPTIONS = LinearityOptions()


def update_clip_level(bench: Bench, frames: Sequence[Tensor]) -> bool:
    """Set the bench's full scale from (H, W) `frames` of distinct random masks. Return whether it changed."""
    level = count_faults.find_speckle_clip_level(frames)
    return _set_clip_level(bench, level or count_faults.extend_full_scale(frames[-1], bench.full_scale))


def _set_clip_level(bench: Bench, level: float | None) -> bool:
    if level is None or abs(level / bench.full_scale - 1) <= OPTIONS.level_tolerance:
        return False
    bench.update_tuning(clip_level=level)
    return True


def verify_exposure(
    bench: Bench,
    source: FrameSource,
    mask: Real,
    exposure: float,
    references: Tensor | None = None,
    laser_noise: float = OPTIONS.default_laser_noise,
) -> None:
    """Measure the dose of `exposure` on the (h, w) random `mask`. If it is wrong, measure the whole exposure response.

    `references` are (2, H, W) frames of `mask` at the speckle exposure, if the caller has them.
    """
    if references is None:
        references = _measure_frames(source, mask[None].repeat(2, 0), np.ones(2))[0]
    frame, reported = _measure_frames(source, mask[None], np.array([exposure]))
    # A hot pixel's counts need not follow the exposure, and would dominate the covariance.
    anchor = references[:1]
    references = torch.cat([anchor, jitter.remove_jitter(references[1:], anchor)]).flatten(1)
    is_valid = (references < SATURATION_RANGE[0] * bench.full_scale).all(0)
    is_valid &= references[0] <= references[0].kthvalue(math.ceil(0.97 * references.shape[1])).values
    if int(is_valid.sum()) < OPTIONS.min_valid_pixels:
        return
    doses, errors = count_faults.estimate_doses(jitter.remove_jitter(frame, anchor).flatten(1), references, is_valid)
    if _is_consistent(doses.numpy(), errors.numpy() + laser_noise * reported, reported).all():
        return
    frames, _ = _measure_frames(source, mask[None].repeat(len(EXPOSURE_SERIES), 0), EXPOSURE_SERIES)
    doses, errors = count_faults.estimate_doses(jitter.remove_jitter(frames, anchor).flatten(1), references, is_valid)
    bench.update_tuning(exposure_response=_fit_response(doses.numpy(), errors.numpy(), laser_noise))


def _is_consistent(doses: Real, errors: Real, expected: Real | float) -> np.typing.NDArray[np.bool_]:
    return np.asarray(np.abs(doses - expected) <= OPTIONS.dose_tolerance * expected + 3 * errors)


def _fit_response(doses: Real, errors: Real, expected_noise: float) -> ExposureResponse | None:
    """Return the response from the `doses` measured at EXPOSURE_SERIES, or None if it is proportional."""
    # On a log scale the response is piecewise straight, so its second differences are the laser's noise. Their median
    # is 0.67 √6 standard deviations of one frame, and a dose is the ratio of two frames.
    curvature = np.abs(np.diff(np.log(doses[: OPTIONS.bright_exposure_count].clip(min=1e-30)), 2))
    laser_noise = min(float(np.median(curvature)) / (0.67 * 3**0.5), 2 * OPTIONS.default_laser_noise)
    laser_noise = max(laser_noise, expected_noise) if expected_noise > OPTIONS.default_laser_noise else laser_noise
    errors = errors + np.abs(doses) * laser_noise
    is_proportional = _is_consistent(doses, errors, EXPOSURE_SERIES) | (doses <= 0)
    if is_proportional.sum() >= len(doses) - OPTIONS.max_outlier_count:
        return None
    floor = float(np.median(doses[-4:]))
    is_clamped = _is_consistent(doses, errors, floor) & (floor > EXPOSURE_SERIES)
    doses = np.where(is_proportional, EXPOSURE_SERIES, doses)
    if is_clamped.any():
        floor = float(doses[is_clamped].mean())
        doses[is_clamped] = 1.0 if is_clamped[0] and floor > EXPOSURE_SERIES[0] ** 0.5 else floor
    return ((1.0, 1.0), *zip(EXPOSURE_SERIES.tolist(), doses.tolist(), strict=True))


def _measure_frames(source: FrameSource, masks: Real, exposures: Real) -> tuple[Tensor, Real]:
    batches = source.stream_frames(masks, exposures, lambda _: source.monitor.raise_if_stopped())
    frames, doses = zip(*batches, strict=True)
    return torch.from_numpy(np.concatenate(frames)), np.concatenate(doses)


def list_bench_warnings(bench: Bench) -> list[str]:
    """Return the faults that were detected on `bench` and compensated."""
    warnings = [fault_messages.describe_clip_level(bench)] if bench.tuning.clip_level else []
    if response := bench.tuning.exposure_response:
        warnings.append(fault_messages.describe_exposure_response(response))
    if bench.reuses_buffer:
        warnings.append(fault_messages.REUSED_BUFFER)
    return warnings


class LinearityMonitor:
    """Compares one step's images with the Model's predictions, and recalibrates the bench where they disagree."""

    def __init__(
        self,
        budget: FrameBudget,
        source: FrameSource,
        model: GridModel,
        save_clip_level: Callable[[], None],
        laser_noise: float = OPTIONS.default_laser_noise,
    ) -> None:
        """Tests acquire their frames from `source`, within `budget`. `save_clip_level` stores a changed full scale."""
        self._budget, self._bench, self._source, self._model = budget, budget.bench, source, model
        self._save_clip_level, self._laser_noise = save_clip_level, laser_noise
        self._tested_peak = 0.0  # the highest predicted count of an image that was tested for clipping
        self._verified_exposures = {1.0}
        self._suspect_image: tuple[Real, float, Tensor, Tensor] | None = None  # mask, exposure, frame, pixels to test
        self._suspect_exposure: float | None = None

    def screen_samples(self, samples: SampleBatch, exposures: Real) -> bool:
        """Return whether `samples`, requested at (B,) `exposures`, need `recalibrate_bench`. Acquires no frame."""
        mask_count = len(EXPOSURE_SERIES) + len(count_faults.ATTENUATIONS) + 3
        if not self._budget.can_measure(mask_count, sequence_count=mask_count):
            return False
        if self._model.error <= OPTIONS.max_model_error:
            self._screen_peak(samples, exposures)
        if not self._suspect_image:  # clipping also changes the total intensity
            self._screen_doses(samples, exposures)
        return bool(self._suspect_image or self._suspect_exposure)

    def recalibrate_bench(self) -> None:
        """Test what `screen_samples` suspected, and update the bench's clipping level or exposure response."""
        bench, previous_full_scale = self._bench, self._bench.full_scale
        if self._suspect_image and self._test_clipping(*self._suspect_image):
            self._model.setup = replace(self._model.setup, full_scale=bench.full_scale)
            self._tested_peak = 0.0 if bench.full_scale > previous_full_scale else self._tested_peak
            self._save_clip_level()
        if exposure := self._suspect_exposure:
            mask = bench.panel.clip_to_displayable(generate_random_masks(0, [0], bench.input_shape, bench.panel))[0]
            verify_exposure(bench, self._source, mask, exposure, laser_noise=self._laser_noise)
            self._verified_exposures.add(exposure)
        self._suspect_image = self._suspect_exposure = None

    def _screen_peak(self, samples: SampleBatch, exposures: Real) -> None:
        """Mark the brightest frame as suspect if its peak exceeds full scale, or is well below the prediction."""
        model, full_scale = self._model, self._bench.full_scale
        frames = samples.outputs.cpu().masked_fill(model.binning.bad_pixels.cpu(), 0)
        row = int(frames.amax((1, 2)).argmax())
        frame, mask = frames[row], samples.inputs[row : row + 1]
        peak = float(frame.max())
        if find_saturated_pixels(frame.max(), full_scale):
            return
        predicted = model.binning.expand_images(model.predict_frames(mask))[0].cpu() * float(samples.exposure[row])
        if predicted.max() <= self._tested_peak or frame.sum() < MIN_RELATIVE_INTENSITY**2 * predicted.sum():
            return
        is_illuminated = (predicted > 0) & ~model.binning.bad_pixels.cpu()
        if peak > full_scale or count_faults.has_peak_deficit(frame[is_illuminated], predicted[is_illuminated]):
            self._suspect_image = mask[0].cpu().numpy(), float(exposures[row]), frame, is_illuminated
            self._tested_peak = (1 + count_faults.MIN_PEAK_DEFICIT) * float(predicted.max())

    def _screen_doses(self, samples: SampleBatch, exposures: Real) -> None:
        """Mark an exposure as suspect if the total intensity of its frames disagrees with the prediction."""
        model = self._model
        tolerance = OPTIONS.dose_tolerance + 3 * self._laser_noise + model.error
        tolerance = tolerance if isinstance(model, HasTransmission) else OPTIONS.nonlinear_model_tolerance
        for exposure in set(exposures.tolist()) - self._verified_exposures:
            rows = np.flatnonzero(exposures == exposure)[:4].tolist()
            batch = model.bin_samples(SampleBatch(samples.inputs[rows], samples.outputs[rows], samples.exposure[rows]))
            measured = batch.frames[:, model.core_mask].sum(1)
            expected = model.predict_measurement(batch)[:, model.core_mask].sum(1)
            ratio = float((measured / expected.clamp(min=1e-30)).median())
            if ratio > MIN_RELATIVE_INTENSITY and abs(math.log(ratio)) > math.log(1 + tolerance):
                self._suspect_exposure = exposure
            elif ratio > MIN_RELATIVE_INTENSITY:
                self._verified_exposures.add(exposure)

    def _test_clipping(self, mask: Real, exposure: float, frame: Tensor, is_illuminated: Tensor) -> bool:
        """Dim the image with the SLM, which needs no exposure control. Return whether the full scale changed."""
        bench, attenuations = self._bench, np.array(count_faults.ATTENUATIONS)[:, None, None]
        if bench.panel.modulation == "phase":  # phase errors of ±φ scale the image by cos² φ
            signs = np.random.default_rng(0).choice([-1, 1], (len(attenuations), *mask.shape))
            masks = (mask + signs * np.arccos(np.sqrt(attenuations))) % (2 * np.pi)
        else:
            masks = mask * np.sqrt(attenuations)
        masks = bench.panel.clip_to_displayable(masks.astype(np.float32))
        attenuated, _ = _measure_frames(self._source, masks, np.full(len(masks), exposure))
        level = count_faults.find_image_clip_level(frame[is_illuminated], attenuated[:, is_illuminated])
        return _set_clip_level(bench, level or count_faults.extend_full_scale(frame.max(), bench.full_scale))
