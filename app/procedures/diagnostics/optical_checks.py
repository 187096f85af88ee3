"""The second stage of `check`: measure the SLM's phase response, the speckle and the drift on a tuned bench."""

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from app.config.model_registry import MODELS
from app.config.schema import ModelName
from app.procedures.acquisition import fault_messages
from app.procedures.acquisition.bench_tuner import SWEEP_LEVEL_COUNT, BenchTuner, is_miscalibrated
from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.acquisition.linearity import OPTIONS as LINEARITY_OPTIONS
from app.procedures.acquisition.linearity import update_clip_level, verify_exposure
from app.procedures.acquisition.probe_dataset import MIN_RELATIVE_INTENSITY
from app.procedures.diagnostics import findings, plots
from app.procedures.diagnostics.results import CheckResult, CoreCircle, Finding
from app.procedures.diagnostics.steadiness import SteadinessChecker
from app.procedures.diagnostics.thresholds import THRESHOLDS
from drivers.slm.panel.geometry import TWO_PI, Panel, PhaseCurve
from drivers.types import Real
from models.fiber.diagnostics import bench_statistics, jitter
from models.fiber.diagnostics.bench_statistics import compute_difference_variance
from models.fiber.preprocessing import speckle_statistics
from models.fiber.preprocessing.binning import find_bad_pixels
from models.fiber.preprocessing.channel_statistics import (
    compute_frame_factor,
    compute_pixel_contrast,
    estimate_channels,
)
from models.fiber.preprocessing.pixel_statistics import compute_std_mean
from models.fiber.preprocessing.regions import find_regions

STAGE = "Measuring the speckle"
BATCH_COUNT, MASKS_PER_BATCH = 4, 16  # of random masks, for the speckle statistics
INVERTED_PAIR_COUNT = 16  # pairs of masks that differ by π, for the unmodulated light
REFERENCE_MASK_COUNT = 3  # masks that are measured repeatedly, for the drift
IMAGE_EXPOSURE = 1 / 32  # the typical exposure of a projected image, relative to that of speckle
CALIBRATION_OVERHEAD_FRAMES = 36  # frames of a calibration that are not fitted


def estimate_frame_count(
    model_name: ModelName, mode_count: int, input_count: int, channel_count: int, *, is_amplitude: bool
) -> int:
    """Return the frames of a calibration on a steady bench with `channel_count` strong channels."""
    spec = MODELS[model_name]
    _, probe_count = spec.load_class().estimate_probe_counts(mode_count, input_count, is_amplitude)
    factor = compute_frame_factor(channel_count) if spec.has_output_basis else 1
    return int(probe_count * factor) + CALIBRATION_OVERHEAD_FRAMES


class OpticalChecker:
    """Measures the optics of a bench whose exposure and timing are tuned, and records them in `result`.

    `phase_curve_key` is the config key under which a corrected phase curve is proposed.
    """

    def __init__(self, tuner: BenchTuner, acquirer: StackAcquirer, result: CheckResult, phase_curve_key: str) -> None:
        self._curve_key = phase_curve_key
        self._bench, self._tuner, self._acquirer, self._result = tuner.bench, tuner, acquirer, result
        self._is_phase_modulated = tuner.bench.panel.modulation == "phase"
        self._repeatability = result.repeatability or 0.0
        self._reference_masks = tuner.generate_masks(REFERENCE_MASK_COUNT)
        self._speckle_level = self._stray_level = 0.0  # counts per core pixel, of speckle and of stray light
        self._references: dict[int, Tensor] = {}  # by the frame count at their acquisition

    def run_checks(self, model_name: ModelName, planned_frames: int | None, watch_s: float) -> None:
        """Measure the phase curve, the core, the speckle, its fluctuations and, for `watch_s` seconds, the drift.

        The drift is extrapolated to `planned_frames`, which defaults to the number that `model_name` needs. Raises
        NoSpeckleError if frames become dark.
        """
        bench, acquirer, result = self._bench, self._acquirer, self._result
        assumed, curve = bench.panel, self._measure_curve()
        steadiness = SteadinessChecker(bench, acquirer, result)
        repeats = steadiness.acquire_repeats(self._tuner.generate_masks(1)[0])
        start_frame, start_s = acquirer.frame_count, acquirer.busy_s
        (first, first_doses), (second, doses) = ((self._acquire_references(), acquirer.doses) for _ in range(2))
        totals = torch.stack([first, second]).sum((2, 3))
        if bench_statistics.is_meter_adding_noise(totals, torch.stack([first_doses, doses])):
            message, advice = fault_messages.NOISY_METER, fault_messages.NOISY_METER_ADVICE
            result.add_finding(Finding(code="meter", message=message, advice=advice))
        # NumPy requests huge pages, which fill several times faster than torch's own allocations.
        frames = torch.from_numpy(np.empty((BATCH_COUNT * MASKS_PER_BATCH, *first.shape[1:]), np.float32))
        for batch in frames.split(MASKS_PER_BATCH):
            batch.copy_(acquirer.acquire_frames(STAGE, "trial", self._tuner.generate_masks(MASKS_PER_BATCH)))
            self._acquire_references()
        core, bandwidth = acquirer.run_cancellable(lambda: self._measure_core(frames))
        self._stray_level = acquirer.run_cancellable(lambda: _estimate_stray_level(frames))
        pixels = frames.flatten(1)[:, core]
        frame_means = torch.cat([first.flatten(1)[:, core], pixels]).mean(1)
        self._speckle_level = float(frame_means.quantile(0.9)) - self._stray_level
        self._require_light(pixels)
        if stale_fraction := bench_statistics.measure_stale_fraction(pixels, self._repeatability):
            result.add_finding(findings.describe_stale_frames(stale_fraction))
            result.notes.append(findings.INCOMPLETE_NOTE)
            return
        variance = float(compute_difference_variance(pixels[1:], pixels[:-1]).mean())
        noise = float(compute_difference_variance(first.flatten(1)[:, core], second.flatten(1)[:, core]).mean())
        self._require_light(repeats.flatten(1)[:, core])
        variance_ratio = variance / float((pixels - self._stray_level).square().mean())
        steadiness.measure_fluctuations(repeats, core, variance_ratio, self._stray_level)
        noise = min(noise, variance * (1 - self._repeatability))  # drift inflates the first estimate
        result.evidence.plots.append(plots.plot_speckle_statistics(pixels - self._stray_level))
        if update_clip_level(bench, list(frames)):
            result.saturated = bench_statistics.measure_saturated_fraction(frames, bench.full_scale)
            result.brightness = self._speckle_level / bench.full_scale
        has_noisy_doses = any(finding.code == "meter" for finding in result.findings)
        if bench.can_set_exposure and acquirer.frames_per_mask == 1 and not has_noisy_doses:
            references = torch.stack([stack[0] for stack in list(self._references.values())[-2:]])
            laser_noise = max(LINEARITY_OPTIONS.default_laser_noise, 2**0.5 * (result.laser_noise or 0))  # of a ratio
            verify_exposure(bench, acquirer.source, self._reference_masks[0], IMAGE_EXPOSURE, references, laser_noise)
        self._measure_modulation(pixels - self._stray_level, core, noise)
        acquirer.run_cancellable(lambda: self._measure_channels(frames, bandwidth))
        self._acquire_references()
        for interval in range(1, BATCH_COUNT + 1):
            while acquirer.busy_s - start_s < watch_s * interval / BATCH_COUNT:
                progress = (acquirer.busy_s - start_s) / watch_s
                acquirer.acquire_frames("Watching the fiber", "trial", self._tuner.generate_masks(8), progress=progress)
            if acquirer.frame_count > max(self._references):
                self._acquire_references()

        result.frame_s = (acquirer.busy_s - start_s) / (acquirer.frame_count - start_frame)
        sizes = result.modes or 0, math.prod(bench.input_shape), result.channels or 1
        frame_count = estimate_frame_count(model_name, *sizes, is_amplitude=not self._is_phase_modulated)
        result.planned_frames = planned_frames or frame_count
        margin = THRESHOLDS.drift_fluctuation_ratio * steadiness.correlation_loss
        has_fast_drift = self._measure_drift(core, variance, result.frame_s, result.planned_frames, margin)
        steadiness.report_fluctuations(has_fast_drift=has_fast_drift)
        if has_fast_drift:
            # Such fast drift would be mistaken for a phase-curve error or for unmodulated light.
            result.findings = [finding for finding in result.findings if finding.code != "unmodulated"]
            curve = result.unmodulated = None
        if self._tuner.can_sweep:
            self._report_curve(assumed, curve)

    def _measure_drift(self, core: Tensor, variance: float, frame_s: float, planned_frames: int, margin: float) -> bool:
        """Record the decorrelation of the reference frames. Return whether it would corrupt a phase sweep.

        `margin` is as for `fit_correlation_decay`.
        """
        result = self._result
        stacks = list(self._references.values())
        if result.jitter_px:  # each to its predecessor, which still matches it if the fiber drifts
            stacks = list(accumulate(stacks, lambda previous, frames: jitter.remove_jitter(frames, previous)))
        pixels = torch.stack([frames.flatten(1)[:, core] for frames in stacks])
        self._require_light(pixels)
        lags, correlations = bench_statistics.compute_pairwise_correlations(pixels, list(self._references), variance)
        decay = bench_statistics.fit_correlation_decay(lags, correlations, pixels[0].numel(), margin)
        result.evidence.plots.append(plots.plot_drift(lags * frame_s, correlations, decay, frame_s))
        result.planned_correlation = correlation = decay.predict_correlation(planned_frames) if decay else 1.0
        result.decorrelation_s = decay.time_constant * frame_s if decay else None
        if result.decorrelation_s is not None and correlation < THRESHOLDS.min_drift_correlation:
            result.add_finding(findings.describe_drift(result.decorrelation_s, planned_frames, correlation))
        return bool(decay and decay.predict_correlation(SWEEP_LEVEL_COUNT) < THRESHOLDS.min_drift_correlation)

    def _require_light(self, pixels: Tensor) -> None:
        """Raise NoSpeckleError if any of the (..., P) frames `pixels` is dark.

        The difference statistics normalise out the laser power, so they cannot detect a dark frame themselves.
        """
        if float(pixels.mean(-1).min()) - self._stray_level < MIN_RELATIVE_INTENSITY * self._speckle_level:
            raise speckle_statistics.NoSpeckleError

    def _acquire_references(self) -> Tensor:
        """Acquire, store and return the frames of the reference masks."""
        frames = self._acquirer.acquire_frames(STAGE, "trial", self._reference_masks)
        self._references[self._acquirer.frame_count] = frames
        return frames

    def _measure_curve(self) -> PhaseCurve | None:
        """Measure the phase curve, if the bench supports a sweep, and apply it if the configured curve is wrong."""
        if not self._tuner.can_sweep:
            return None
        frames = self._acquirer.acquire_frames("Finding the core", "trial", self._tuner.generate_masks(8))
        curve = self._tuner.measure_curve(bench_statistics.sample_core_pixels(frames))
        if curve and is_miscalibrated(self._bench.panel, curve, self._repeatability):
            self._bench.update_tuning(curve=curve)
        return curve

    def _report_curve(self, assumed: Panel, curve: PhaseCurve | None) -> None:
        """Record the measured `curve`, with a finding if it differs from that of `assumed` or its stroke is short."""
        result = self._result
        if curve is None:
            result.notes.append(findings.NO_CURVE_NOTE)
            return
        measured = replace(assumed, curve=curve)
        result.evidence.plots.append(plots.plot_phase_curve(assumed, measured))
        result.phase_curve, result.stroke_rad = list(curve), measured.stroke * TWO_PI
        if is_miscalibrated(assumed, curve, self._repeatability):
            result.add_finding(findings.describe_phase_curve_error(assumed, measured))
            result.propose_setting(self._curve_key, list(curve))
        elif measured.stroke < findings.MIN_STROKE_TURNS:
            result.add_finding(findings.describe_short_stroke(measured))

    def _measure_core(self, frames: Tensor) -> tuple[Tensor, float]:
        """Record the core in the (K, H, W) `frames`. Return its flat pixel indices and the field bandwidth."""
        result, input_count = self._result, math.prod(self._bench.input_shape)
        modulated = frames if self._is_phase_modulated else speckle_statistics.remove_static_light(frames)
        envelope = bench_statistics.remove_hot_pixels(speckle_statistics.estimate_envelope(modulated))
        is_illuminated = speckle_statistics.find_illuminated_area(envelope)
        level = speckle_statistics.compute_core_brightness(envelope)
        row, column, radius = (regions := find_regions(envelope))[0]
        result.core = CoreCircle(row=row, column=column, radius_px=radius)
        result.brightness = level / self._bench.full_scale
        spans = [is_illuminated.any(axis).nonzero() for axis in (1, 0)]
        crop = modulated[:, *(slice(max(int(span[0]) - 4, 0), int(span[-1]) + 5) for span in spans)]
        bandwidth = speckle_statistics.estimate_field_band(crop)
        result.modes = speckle_statistics.estimate_mode_count(crop, bandwidth) // len(regions)  # they share an input
        result.grain_px = speckle_statistics.GRAIN_FWHM_FACTOR / bandwidth if math.isfinite(bandwidth) else None
        if level < THRESHOLDS.min_mean_count and (frames[0] % 1 == 0).all():
            result.add_finding(findings.describe_quantization_noise(level))
        if bandwidth > fault_messages.MAX_FIELD_BANDWIDTH:
            result.notes.append(fault_messages.UNDERSAMPLED_SPECKLE)
        elif input_count < THRESHOLDS.min_inputs_per_mode * result.modes:
            result.notes.append(f"{input_count} inputs are too few for {result.modes} modes. Use 2.5 per mode or more.")
        edges = torch.cat([envelope[0], envelope[-1], envelope[:, 0], envelope[:, -1]])
        if (edges > 0.5 * level).float().mean() > 0.1:
            result.notes.append("The frame cuts off part of the core. Widen or move the camera's region, if you can.")
        core = bench_statistics.sample_core_pixels(modulated)
        return core[~find_bad_pixels(modulated).flatten()[core]], bandwidth

    def _measure_modulation(self, pixels: Tensor, core: Tensor, noise: float) -> None:
        """Record the unmodulated light and the contrast. `pixels` is (K frames of random masks, P core pixels).

        A flat wavefront couples into the fiber better than a random one, so the unmodulated fraction at the SLM is
        smaller than its fraction in the speckle.
        """
        result, shape, max_input = self._result, self._bench.input_shape, np.pi if self._is_phase_modulated else 1.0

        def acquire_frames(masks: Real, exposure: float = 1.0) -> Tensor:
            stage = "Measuring the unmodulated light"
            return self._acquirer.acquire_frames(stage, "trial", masks.astype(np.float32), exposure)

        flat = acquire_frames(max_input * np.arange(2)[:, None, None] * np.ones(shape), 0.25).flatten(1)[:, core]
        mean = float(pixels.mean())
        # Clipping removes the same fraction of speckle's intensity as the fraction of pixels that it affects.
        is_saturated = speckle_statistics.find_saturated_pixels(flat, self._bench.full_scale)
        retained = 1 - is_saturated.float().mean(1).clamp(max=0.9)
        flat = flat.mean(1) / (retained * self._acquirer.doses)
        if self._is_phase_modulated:
            signs = np.random.default_rng(0).integers(2, size=(INVERTED_PAIR_COUNT, 1, *shape))
            masks = max_input * np.concatenate([signs, 1 - signs], 1).reshape(-1, *shape)
            frames = acquire_frames(masks)
            if result.jitter_px:
                frames[1::2] = jitter.remove_jitter(frames[1::2], frames[::2])
            pairs = frames.flatten(1)[:, core].unflatten(0, (-1, 2))
            self._require_light(pairs)
            fraction = bench_statistics.estimate_unmodulated_fraction(pairs, noise)
            result.unmodulated = fraction * mean / max(float(flat.mean()), mean)
            if fraction < THRESHOLDS.max_contrast_unmodulated:
                self._measure_contrast(pixels, pairs, noise)
        else:
            fraction = result.unmodulated = max(float(flat[0] / flat[1].clamp(min=1e-30)), 0)
        if result.unmodulated > THRESHOLDS.max_unmodulated_flat and fraction > THRESHOLDS.max_unmodulated_speckle:
            result.add_finding(findings.describe_unmodulated_light(result.unmodulated))

    def _measure_contrast(self, pixels: Tensor, pairs: Tensor, noise: float) -> None:
        """Record the speckle contrast at the best-modulated pixels, unless saturation or noise would bias it."""
        indices = bench_statistics.select_modulated_pixels(pairs)
        pixels = pixels[:, indices]
        saturated = float(speckle_statistics.find_saturated_pixels(pixels, self._bench.full_scale).float().mean())
        unmodulated = bench_statistics.estimate_unmodulated_fraction(pairs[..., indices], noise)
        is_noisy = self._repeatability < THRESHOLDS.min_contrast_repeatability
        if is_noisy or saturated > THRESHOLDS.max_contrast_saturation:
            return
        self._result.contrast = bench_statistics.estimate_contrast(pixels, noise, unmodulated, saturated)

    def _measure_channels(self, frames: Tensor, bandwidth: float) -> None:
        """Record the channels of the (K, H, W) `frames` of random masks, and report the cause of a low contrast."""
        result = self._result
        if (contrast := result.contrast) is None:
            return
        result.channels = 1
        if contrast >= np.clip(0.9 * compute_pixel_contrast(bandwidth), 0.75, 0.82):
            return
        estimate = estimate_channels(
            frames[:, *bench_statistics.find_brightest_window(frames.mean(0))] - self._stray_level, 1
        )
        result.channels = estimate.strong_count
        # A constant background lowers the contrast as further channels do, but leaves the skewness of one channel.
        if estimate.from_skewness - 1 < THRESHOLDS.max_background_skewness * (estimate.from_contrast - 1):
            result.add_finding(findings.describe_background(contrast))
        else:
            result.notes.append(findings.describe_channels(contrast, result.channels))


def _estimate_stray_level(frames: Tensor) -> float:
    """Return the median count outside the core in the (K, H, W) `frames`, or 0 if they show too little of that area."""
    std, mean = compute_std_mean(frames)
    deviation = bench_statistics.remove_hot_pixels(std)
    is_surround = deviation < 0.15 * speckle_statistics.compute_core_brightness(deviation)
    return float(mean[is_surround].median()) if is_surround.float().mean() > 0.03 else 0.0
