"""Decide whether the fiber has moved. Every step that validates the fiber records its outcome through this module."""

from datetime import datetime

import numpy as np
import torch

from app.config.schema import Config
from app.errors import LabError, MovedError
from app.files.runs.manifest import MIN_SPECKLE_CORRELATION_RATIO, CalibrationResult, FiberStatus, Validation
from app.files.runs.store import Run
from app.files.runs.validity import describe_remedy, find_model_staleness, get_latest_validation, reject_stale
from app.procedures import checkpoints, messages
from app.procedures.acquisition import probe_dataset
from app.procedures.acquisition.fault_messages import NoLightError
from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.diagnostics.findings import find_dark_level_fault
from app.procedures.events import Monitor
from app.procedures.validation.speckle_test import TEST_FRAME_COUNT, SpeckleTest, evaluate_speckle, generate_test_masks
from drivers.bench.base import Bench
from drivers.types import BenchError, Real
from models.core.control_loop import SampleBatch
from models.fiber.preprocessing.registration import correlate_repeats
from models.fiber.tracking.tracker import DeformationTracker

STAGE = "Checking the fiber"
MAX_CORRELATION_DROP = 0.04  # of an image from its earlier score, beyond which the fiber is validated again


def create_validation(
    run: Run,
    command: str,
    validity: float,
    tracker: DeformationTracker | None = None,
    z: torch.Tensor | None = None,
    *,
    has_matched_deformation: bool = False,
    is_provisional: bool = False,
) -> Validation:
    """Classify the fiber by `validity`, its relative speckle correlation, which is clipped to 0 to 1.

    The reference is the Model of `tracker`, or the calibration's own frames if that is None. `z` is the latent state at
    which `validity` was measured, by default the tracker's. `has_matched_deformation` states that `z` describes the
    fiber much better than the stored state, and `is_provisional` that it comes from a recovery that did not converge.
    """
    validity, offset, weights = min(max(validity, 0.0), 1.0), [], []
    if tracker and len(tracker.deformations) > 1:
        z = tracker.z if z is None else z
        offset = [round(value, 3) for value in tracker.compute_sketch_offset(z).tolist()]
        weights = torch.view_as_real(z).tolist()
    status: FiberStatus = "known" if has_matched_deformation else "unchanged"
    latest = run.find_latest_calibration()
    return Validation(
        time=datetime.now().astimezone().isoformat(timespec="seconds"),
        command=command,
        status="moved" if validity < MIN_SPECKLE_CORRELATION_RATIO or is_provisional else status,
        likeness=validity,
        calibration=latest[0].number if latest else 0,
        z=weights,
        offset=offset,
    )


def classify_speckle_test(run: Run, command: str, tracker: DeformationTracker, test: SpeckleTest) -> Validation:
    """Return the validation that `test` implies for the step `command`."""
    is_match = test.score_before < MIN_SPECKLE_CORRELATION_RATIO * test.score_after
    is_provisional = tracker.is_provisional and test.z is None and not test.is_model_valid
    return create_validation(
        run, command, test.validity, tracker, test.z, has_matched_deformation=is_match, is_provisional=is_provisional
    )


def record_validation(run: Run, validation: Validation) -> Validation:
    """Store `validation` in the last step of `run`, which the caller has locked, and return it.

    Of consecutive validations with one command and status, the first and the latest are kept.
    """
    validations = run.manifest.steps[-1].validations
    key = validation.command, validation.status
    if [(entry.command, entry.status) for entry in validations[-2:]] == [key, key]:
        validations.pop()
    validations.append(validation)
    run.save()
    return validation


def record_replay(run: Run, validation: Validation) -> Validation:
    """Record a comparison with the calibration's own frames, unless a recovered Model already explains its failure."""
    if validation.status == "moved" and run.find_current_state_step():
        return validation
    return record_validation(run, validation)


def store_validation(run: Run, validation: Validation) -> list[str]:
    """Record `validation`, locking `run` if necessary. Return a warning if a changed status could not be written."""
    if run.is_locked:
        record_validation(run, validation)
        return []
    warnings = []
    try:
        with Run.open_locked(run.directory) as locked:
            record_validation(locked, validation)
    except LabError as error:
        previous = get_latest_validation(run)
        if validation.status != (previous.status if previous else "unchanged"):
            warnings.append(f"The run does not record this outcome. {error}")
    run.manifest.steps[-1].validations.append(validation)
    return warnings


def measure_validation(
    bench: Bench, run: Run, command: str, loaded: checkpoints.LoadedModel, acquirer: StackAcquirer, monitor: Monitor
) -> tuple[Validation, SampleBatch]:
    """Measure TEST_FRAME_COUNT speckle frames, and return the validation and the samples. Neither is stored.

    A tracked Model is scored on new masks, and is set to the latent state that they indicate. For any other Model, the
    calibration's last probes are measured again. Raises BenchError for a dark or wrongly offset frame.
    """
    calibration, model, tracker = loaded

    def measure_masks(masks: Real) -> SampleBatch:
        frames = acquirer.acquire_frames(STAGE, "trial", masks)
        if fault := find_dark_level_fault(frames, calibration.effective_repeatability):
            raise BenchError(f"{fault.message} {fault.advice}")
        return SampleBatch(torch.from_numpy(masks), frames, acquirer.doses.float())

    if tracker:
        masks = generate_test_masks(run, bench, len(run.manifest.steps) + 1, 0, TEST_FRAME_COUNT)
        samples = measure_masks(bench.panel.clip_to_displayable(masks))
        test = evaluate_speckle(tracker, model.bin_samples(samples), calibration)
        validation = classify_speckle_test(run, command, tracker, test)
        if test.z is not None:
            tracker.set_latent(test.z, 1 - test.score_after)
        return validation, samples
    probes = checkpoints.load_probes(run, probe_dataset.ProbeDataset(model), monitor)
    indices = probes.indices[: calibration.probes][-TEST_FRAME_COUNT:]
    masks, recorded, _ = checkpoints.read_probe_frames(run, np.array(indices))
    frames = (samples := measure_masks(masks)).outputs
    assert run.manifest.bench
    if frames.sum() < 0.2 * probe_dataset.MIN_RELATIVE_INTENSITY * run.manifest.bench.gain * recorded.sum():
        raise NoLightError
    correlation = correlate_repeats(torch.from_numpy(recorded), frames)
    validity = correlation / max(calibration.effective_repeatability, probe_dataset.MIN_REPEATABILITY)
    return create_validation(run, command, validity), samples


def check_usable(run: Run, calibration: CalibrationResult, validation: Validation) -> list[str]:
    """Return a warning if the fiber has moved, for a step that measures its own result.

    Raises MovedError if the validity is below MIN_USABLE_CORRELATION.
    """
    if validation.status != "moved":
        return []
    evidence = messages.describe_validity(calibration.model, validation.likeness)
    message = f"The fiber has moved, or this is another bench: {evidence}. {describe_remedy(run)}"
    if validation.likeness < probe_dataset.MIN_USABLE_CORRELATION:
        raise MovedError(f"{message}.")
    return [f"{message} to do better."]


def load_valid_model(run: Run, config: Config, *, allow_stale: bool = False) -> checkpoints.LoadedModel:
    """Load the Model at the latent state that was last measured, for a step that acquires no frame.

    Raises MovedError if the Model is known not to describe the fiber, unless `allow_stale` is set.
    """
    loaded = checkpoints.load_calibrated_model(run, config)
    reject_stale(find_model_staleness(run), allow_stale=allow_stale)
    validation = get_latest_validation(run)
    if (tracker := loaded.tracker) and validation and validation.status != "moved":
        z = tracker.deformations.get_unit_latent(0)
        if validation.z:
            z = checkpoints.convert_latent_state(run, tracker, validation.z)
        if not torch.allclose(z, tracker.z):
            tracker.set_latent(z, tracker.estimate_baseline_error(z))
    return loaded
