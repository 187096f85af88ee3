"""Score a tracked Model on a few new random masks, and infer the fiber's latent state z from them."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from app.files.runs.manifest import CalibrationResult
from app.files.runs.store import Run
from app.procedures.acquisition import probe_dataset
from app.procedures.acquisition.fault_messages import NoLightError
from app.procedures.acquisition.probe_dataset import MIN_RELATIVE_INTENSITY, MIN_USABLE_CORRELATION, correct_for_noise
from drivers.bench.base import Bench
from drivers.types import Real
from models.fiber.base import BinnedBatch, GridModel
from models.fiber.tracking.tracker import DeformationTracker

TEST_FRAME_COUNT = 4
# Empirical, on the emulator.
MIN_SCORE_GAIN = 0.005  # in held-out correlation, for which a new state replaces the current one
ERROR_TOLERANCE = 1.25, 0.02  # (factor, offset): a valid Model's error is at most factor × baseline error + offset
MAX_ERROR_SCATTER = 0.25  # relative scatter of the error between sets of test frames
MAX_SQUARED_LATENT_NORM = 1.5  # above this |z|², the fiber is outside the known deformations, and gets no tolerance


def generate_test_masks(run: Run, bench: Bench, step_number: int, first_index: int, count: int) -> Real:
    """Return `count` random masks from `first_index` on, in a sequence that is unique to the step `step_number`."""
    indices = (step_number << 32) + first_index + np.arange(count)
    return probe_dataset.generate_random_masks(run.manifest.seed, indices.tolist(), bench.input_shape, bench.panel)


@dataclass(frozen=True)
class SpeckleTest:
    """The outcome of `evaluate_speckle`. Its scores are held-out speckle correlations, corrected for noise."""

    data: BinnedBatch  # the illuminated frames, with `gain` multiplied into their exposures
    gain: float  # measured intensity over the intensity predicted from the exposures
    score_before: float  # at the tracker's current state
    score_after: float  # at `z`, or equal to `score_before` if that is None
    z: Tensor | None  # the inferred latent state, if it scores better than the current one
    baseline_error: float  # the expected error of the known deformations at the better state

    @property
    def validity(self) -> float:
        """The better score as a fraction of the baseline score, from 0 to 1."""
        # The error of a Model of few probes depends on the mask, so a few frames give it only approximately.
        baseline_score = 1 - self.baseline_error * (1 + min(self.baseline_error, MAX_ERROR_SCATTER))
        return min(max(self.score_after / max(baseline_score, 0.1), 0.0), 1.0)

    @property
    def is_model_valid(self) -> bool:
        """Whether the error at the better state is close enough to the baseline that no recovery is needed."""
        is_extrapolated = self.z is not None and self.z.abs().square().sum() > MAX_SQUARED_LATENT_NORM
        factor, offset = (1, 0) if is_extrapolated else ERROR_TOLERANCE
        baseline_error = min(self.baseline_error, 1 - GridModel.MIN_CONVERGED_CORRELATION)
        return 1 - self.score_after <= factor * baseline_error + offset


def evaluate_speckle(tracker: DeformationTracker, data: BinnedBatch, calibration: CalibrationResult) -> SpeckleTest:
    """Score `data` at the tracker's state and at the state inferred from it. The tracker's z is not changed.

    Dark frames are dropped. Raises NoLightError if the last frame is dark.
    """
    gains = tracker.estimate_gains(data)
    is_illuminated = gains >= MIN_RELATIVE_INTENSITY * gains.max().clamp(min=0.2)
    if not is_illuminated[-1]:  # earlier frames may be dark only because the camera lags the shutter
        raise NoLightError
    data = data[is_illuminated.nonzero()[:, 0].tolist()]
    data = replace(data, exposure=data.exposure * (gain := float(gains[is_illuminated].mean())))
    score_before = correct_for_noise(tracker.model.score_prediction(data), calibration.effective_repeatability)
    if len(data) > 1:
        inferred = tracker.infer_latent(data)
        score = correct_for_noise(inferred.score, calibration.effective_repeatability)
        if score > max(score_before + MIN_SCORE_GAIN, MIN_USABLE_CORRELATION):
            return SpeckleTest(data, gain, score_before, score, inferred.z, tracker.estimate_baseline_error(inferred.z))
    return SpeckleTest(data, gain, score_before, score_before, None, tracker.baseline_error)
