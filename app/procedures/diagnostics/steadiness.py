"""Measure what is unsteady on a bench from repeated frames: laser power, image position, SLM stroke and pointing."""

import numpy as np
from torch import Tensor

from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.diagnostics import findings
from app.procedures.diagnostics.results import CheckResult
from app.procedures.diagnostics.thresholds import THRESHOLDS
from drivers.bench.base import Bench
from drivers.types import Real
from models.fiber.diagnostics import fluctuations
from models.fiber.preprocessing.speckle_statistics import find_saturated_pixels

STAGE = "Measuring the steadiness"
REPEAT_COUNT, SETTLING_FRAME_COUNT = 24, 2  # frames of one mask that are used, and that are discarded before them
FLAT_EXPOSURE = 0.25  # a flat mask couples into the fiber several times better than a random one
MIN_UNSATURATED_PIXELS = 32


class SteadinessChecker:
    """Measures the frame-to-frame fluctuations of a tuned `bench`, and records them in `result`."""

    def __init__(self, bench: Bench, acquirer: StackAcquirer, result: CheckResult) -> None:
        self._bench, self._acquirer, self._result = bench, acquirer, result
        self.correlation_loss = 0.0  # of a repeated random mask, from flicker and pointing

    def acquire_repeats(self, mask: Real, exposure: float = 1.0) -> Tensor:
        """Return REPEAT_COUNT consecutive frames of the (h, w) `mask`."""
        masks = mask[None].repeat(SETTLING_FRAME_COUNT + REPEAT_COUNT, 0)
        return self._acquirer.acquire_frames(STAGE, "trial", masks, exposure)[SETTLING_FRAME_COUNT:]

    def measure_fluctuations(self, repeats: Tensor, core: Tensor, variance_ratio: float, stray_level: float) -> None:
        """Record the fluctuations of the `repeats` of a random mask. If its speckle varies, identify the cause.

        `variance_ratio` is the variance of speckle over its mean square, on the `core` pixels, without the
        `stray_level` counts of stray light.
        """
        result, panel = self._result, self._bench.panel
        measured = self._acquirer.run_cancellable(
            lambda: fluctuations.measure_fluctuations(repeats - stray_level, core)
        )
        result.laser_noise, result.jitter_px = measured.power_std, measured.jitter_px
        result.flicker = result.pointing_rad = 0.0
        self.correlation_loss = loss = measured.speckle_variance / variance_ratio
        if loss < THRESHOLDS.min_fluctuation_loss:
            return
        if loss > THRESHOLDS.min_explained_loss * (1 - (result.repeatability or 0)):
            result.findings = [item for item in result.findings if item != findings.describe_unstable_speckle()]
        # Flicker changes all inputs of a flat mask alike, which leaves its speckle unchanged.
        frames = self.acquire_repeats(
            np.full(self._bench.input_shape, panel.modulation != "phase", np.float32), FLAT_EXPOSURE
        )
        dose = float(self._acquirer.doses.mean())
        core = core[~find_saturated_pixels(frames.flatten(1)[:, core], self._bench.full_scale).any(0)]
        if len(core) < MIN_UNSATURATED_PIXELS:
            result.flicker = result.pointing_rad = None
            return
        flat = self._acquirer.run_cancellable(lambda: fluctuations.measure_fluctuations(frames, core))
        flat_loss = flat.speckle_variance / variance_ratio
        if flat_loss > THRESHOLDS.min_pointing_share * loss:
            result.pointing_rad = fluctuations.estimate_pointing_rad(min(flat_loss, loss))
        else:
            flat_gain = flat.mean_count / max(dose * measured.mean_count, 1e-30)
            result.flicker = fluctuations.estimate_flicker(loss - flat_loss, flat_gain)

    def report_fluctuations(self, *, has_fast_drift: bool) -> None:
        """Add a finding or a note for what is unsteady. With `has_fast_drift`, speckle changes are ignored."""
        result, sources = self._result, []
        if has_fast_drift:
            result.flicker = result.pointing_rad = None
        if (result.jitter_px or 0) > THRESHOLDS.max_jitter_grains * (result.grain_px or 1):
            sources.append(findings.describe_jitter(result.jitter_px or 0))
        if not has_fast_drift and self.correlation_loss > THRESHOLDS.max_fluctuation_loss:
            sources += findings.describe_speckle_fluctuation(result.flicker, result.pointing_rad)
        if (result.laser_noise or 0) > THRESHOLDS.max_laser_noise:
            laser = findings.describe_laser_noise(result.laser_noise or 0)
            if sources:
                sources.append(laser)
            else:
                result.notes.append(f"{laser.message} {findings.LASER_NOISE_NOTE}")
        for finding in sources:
            result.add_finding(finding)
        if sources:
            result.notes.append(findings.UNSTEADY_NOTE)
