"""Format the results of verifying a calibration and of holding an image."""

from app.files.runs.manifest import CalibrationResult, HoldResult
from app.files.runs.validity import describe_model_remedy
from app.procedures.diagnostics.results import format_duration
from app.procedures.messages import describe_validity
from app.procedures.results import VerificationResult
from app.reporting.text.plurals import format_count


def format_verification(result: VerificationResult) -> str:
    """Return one line that states whether the fiber has moved, and the remedy if it has."""
    validity = f"{describe_validity(result.model, result.likeness)}, in {result.frames} frames"
    remedy = describe_model_remedy(result.model)
    return {
        "unchanged": f"The calibration still holds: {validity}.",
        "known": f"The fiber has moved to a known deformation state, which control and hold will find: {validity}.",
        "moved": f"The fiber has moved, or this is another bench: {validity}. {remedy} before you use it.",
    }[result.fiber]


def format_calibration_validity(result: CalibrationResult) -> str:
    """Return one line that states whether an earlier calibration is still valid."""
    if result.likeness is None:
        return "No frame was taken, so the fiber was not checked."
    validity = describe_validity(result.model, result.likeness)
    if result.converged:
        return f"It still holds: {validity}."
    return f"Warning: the fiber has moved: {validity}. {describe_model_remedy(result.model)}."


def format_hold(result: HoldResult) -> list[str]:
    """Return the lines of a hold's scores, event counts and final state."""
    mean = f"measured r = {result.measured_correlation:.3f} on average (0 while probing)"
    scores = f"{mean}, and {result.lowest_correlation:.3f} in the worst frame"
    if result.uptime is not None:
        scores = f"uptime {result.uptime:.1%}, {scores}"
    lines = [
        f"Held the image for {format_duration(result.duration_s)}: {scores}.",
        f"{format_count(result.alarms, 'alarm')}, {format_count(result.corrections, 'correction')} and "
        f"{format_count(result.recoveries, 'recovery', 'recoveries')}. "
        f"Of {result.frames:,} frames, {result.probe_frames:,} showed speckle in place of the image.",
    ]
    if not result.converged:
        lines.append(f"Warning: it ended in alarm, at r = {result.last_correlation:.3f}.")
    elif result.moved:
        lines.append("The fiber is in an unknown deformation state: recover it before you project other images.")
    return lines
