"""Result descriptions that procedures store in runs and exports, and that the interfaces display too."""

from app.config.model_registry import MODELS
from app.config.schema import ModelName
from app.files.runs.manifest import RecoveryResult
from app.files.runs.retina_results import RetinaResult


def sanitize_text(text: str) -> str:
    """Return `text` with "?" for each character that UTF-8 cannot encode, as in an undecodable file name."""
    return text.encode(errors="replace").decode()


def describe_validity(model_name: ModelName, validity: float) -> str:
    """Return a clause that states `validity`, the speckle correlation relative to its value at calibration."""
    if MODELS[model_name].supports_tracking:
        return f"the calibration validity is {validity:.0%}"
    return f"speckle correlates at {validity:.2f} with the calibration's"


def describe_recovery(result: RecoveryResult) -> str:
    """Return the outcome of a recovery, and the next action if it did not converge."""
    if result.still_moving:
        return "The fiber is still moving, or the camera's timing has changed: a mask does not repeat. Retry later."
    score, frames = f"{result.held_out_correlation:.3f}", f"{result.frames:,} frames"
    improvement = f"held-out speckle correlation rose from {result.correlation_before:.3f} to {score}"
    summary = {
        "unchanged": f"The Model is unchanged after {frames}: held-out speckle correlation {score}.",
        "inferred": f"{'Matched a' if result.converged else 'Selected the nearest'} known deformation state "
        f"in {frames}: {improvement}.",
        "learned": f"Learned {'a' if result.converged else 'part of a'} new deformation from {frames}: {improvement}.",
        "failed": f"No fit improved on the Model in {frames}: held-out speckle correlation {score}.",
    }[result.outcome]
    if result.needs_calibration:
        return f"{summary} The change exceeds a bend, and needs a calibration: check the bench, and start a new run."
    return summary if result.converged else f"{summary} The fit did not converge: recover again with more frames."


def describe_retina_system(result: RetinaResult) -> str:
    """Return the notice that `result` was not measured on a real retina."""
    if result.system == "emulator":
        return "These figures come from an emulated retina, not from a real one."
    source = result.recording or "the emulated retina"
    return f"These figures come from a proxy fitted to {source}. No reduced movie was shown to a real retina."


def list_retina_warnings(result: RetinaResult) -> list[str]:
    """Return the warnings of `result`, and one more if its step was interrupted."""
    if result.interrupted:
        return [*result.warnings, f"The step was interrupted after round {len(result.rounds)}."]
    return list(result.warnings)
