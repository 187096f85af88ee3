"""Whether a run's Model, masks and recorded patterns still describe the fiber, from the validations stored in it.

Every step that checks the fiber stores a `Validation`, and every consumer asks this module. It needs no torch.
"""

import math
from dataclasses import dataclass
from itertools import zip_longest

from app.config.model_registry import MODELS
from app.config.schema import ModelName
from app.errors import MovedError
from app.files.runs.manifest import MIN_SPECKLE_CORRELATION_RATIO, CalibrationStep, Step, Validation
from app.files.runs.store import Run


@dataclass(frozen=True)
class FiberPosition:
    """The fiber's deformation state, relative to the Model of one calibration step."""

    calibration: int  # that step's number
    offset: list[float]  # of the latent sketch from the calibration's; empty for no offset
    correlation_ratio: float = 1.0  # speckle correlation with the Model at that offset, relative to the calibration's

    def matches(self, other: "FiberPosition") -> bool:
        """Return whether masks that were computed at this position are valid at `other`."""
        if self.calibration == other.calibration:
            distance = math.hypot(*(a - b for a, b in zip_longest(self.offset, other.offset, fillvalue=0.0)))
        else:  # two fits have unrelated sketches, so only the lengths compare
            distance = abs(math.hypot(*self.offset) - math.hypot(*other.offset))
        correlation = max(1 - distance**2 / 2, 0) ** 2  # of the speckle of two unit matrices at that distance
        ratio_change = abs(self.correlation_ratio - other.correlation_ratio)
        return correlation >= MIN_SPECKLE_CORRELATION_RATIO and ratio_change <= 1 - MIN_SPECKLE_CORRELATION_RATIO


def get_position(validation: Validation) -> FiberPosition:
    """Return the position that `validation` measured."""
    return FiberPosition(validation.calibration, validation.offset, validation.likeness)


def get_latest_validation(run: Run, before: Step | None = None) -> Validation | None:
    """Return the run's latest validation, or the latest one that preceded the step `before`."""
    steps = [step for step in run.manifest.steps if not before or step.number < before.number]
    return next((step.validations[-1] for step in reversed(steps) if step.validations), None)


def describe_model_remedy(model: ModelName | None) -> str:
    """Return the instruction, without a full stop, that makes a run of `model` usable after the fiber moved."""
    return "Recover the run" if model and MODELS[model].supports_tracking else "Calibrate a new run"


def describe_remedy(run: Run) -> str:
    """Return `describe_model_remedy` for the run's latest calibration, if it has one."""
    latest = run.find_latest_calibration()
    return describe_model_remedy(latest[1].model if latest else None)


def describe_validation(validation: Validation) -> str:
    """Return the command, the result and the time of `validation` as a clause."""
    timestamp = validation.time[:16].replace("T", " ")
    return f"`{validation.command}` measured a likeness of {validation.likeness:.2f} on {timestamp}"


def find_model_staleness(run: Run) -> str | None:
    """Return a message if the fiber is known to have moved away from the run's Model, or None."""
    if not (validation := get_latest_validation(run)):
        return None
    if validation.status == "moved":
        remedy = f"{describe_remedy(run)}, or verify it if the fiber is back."
        return f"The fiber has moved: {describe_validation(validation)}. {remedy}"
    latest = run.find_latest_calibration()
    if latest and not MODELS[latest[1].model].supports_tracking and not _is_at_calibration(validation):
        remedy = "Refit the run with the field VAE, or verify it if the fiber is back."
        return f"The fiber has moved since the frames that the {MODELS[latest[1].model].name} was fitted to. {remedy}"
    return None


def find_mask_staleness(run: Run, step: Step) -> str | None:
    """Return a message if the fiber is known to have moved since the control or solve `step`, or None."""
    if not _has_moved_since(run, step):
        return None
    validation = get_latest_validation(run)
    evidence = f": {describe_validation(validation)}" if validation and validation.status == "moved" else ""
    remedy = f"{describe_remedy(run)} and find the masks again" if evidence else "Run control or solve again"
    cause = f"The fiber has moved since the masks of step {step.number} were found{evidence}."
    return f"{cause} {remedy}, or verify the run if the fiber is back."


def are_patterns_stale(run: Run) -> bool:
    """Return whether the fiber is known to have left the state in which the calibration's frames were recorded."""
    if validation := get_latest_validation(run):
        return not _is_at_calibration(validation)
    exposed = [step for step in run.list_steps(CalibrationStep) if any(run.get_path(step, "").glob("frames-*.h5"))]
    return bool(exposed and run.find_last_state_step(after=exposed[-1].number))


def reject_stale(staleness: str | None, *, allow_stale: bool = False) -> list[str]:
    """Raise MovedError with `staleness`, unless that is None. With `allow_stale`, return it as a warning instead."""
    if staleness and not allow_stale:
        raise MovedError(staleness)
    return [staleness] if staleness else []


def _is_at_calibration(validation: Validation) -> bool:
    return validation.status != "moved" and get_position(validation).matches(FiberPosition(validation.calibration, []))


def _has_moved_since(run: Run, step: Step) -> bool:
    latest = get_latest_validation(run)
    has_own_validation = step.validations and step.validations[0].command == step.kind
    initial = step.validations[0] if has_own_validation else get_latest_validation(run, before=step)
    # Formats 1 to 8 stored no validations, only the states that steps found.
    has_earlier_state = any(other.state for other in run.manifest.steps if other.number <= step.number)
    if not latest or (not initial and has_earlier_state):
        return bool(run.find_last_state_step(after=step.number) or (latest and latest.status != "unchanged"))
    if latest.status == "moved" and not (initial and initial.status == "moved"):
        return True
    for calibration in run.list_steps(CalibrationStep):  # added frames make the moved fiber the new reference
        statuses = [check.status for check in calibration.validations if check.command == "calibrate"]
        if calibration.number > step.number and "moved" in statuses and statuses[-1] == "unchanged":
            return True
    position = get_position(initial) if initial else FiberPosition(latest.calibration, [])
    return not position.matches(get_position(latest))
