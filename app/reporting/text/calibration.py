"""The result of a calibration or an import as text."""

from app.config.model_registry import MODELS
from app.files.runs.manifest import CalibrationResult, LatentVariation
from app.reporting.text.plurals import format_count
from app.reporting.text.tracking import format_calibration_validity

MIN_REPEAT_CORRELATION = 0.9  # below this, the user is warned that the fiber is moving


def format_variation(variation: LatentVariation) -> str:
    """Return the name and the standard deviation of a variable of z, such as "shift x 0.52 px"."""
    spread = f"{variation.spread:.1f}%" if variation.unit == "%" else f"{variation.spread:.2f} {variation.unit}"
    return f"{variation.name} {spread}"


def format_calibration(result: CalibrationResult) -> list[str]:
    """Return the lines of a calibration's outcome, corrections and likely causes of failure."""
    if result.source == "matrix":
        summary = f"Imported a transmission matrix of about {result.modes:,} modes. {result.structure}"
        return [summary, "No frame has tested it. The first step on a bench does."]
    if result.source == "recording":
        outcome = "Fitted a recording of" if result.converged else "The fit did not converge on a recording of"
    elif result.converged or result.likeness is not None:
        outcome = "Calibrated from"
    else:
        outcome = "The calibration did not converge, after"
    frames = f"{result.frames} frames ({result.frames_per_input:.2f} per input)"
    lines = [f"{outcome} {frames}. Model: {MODELS[result.model].name}."]
    if result.probes:
        sizes = f"about {result.modes} modes in {format_count(result.channels, 'channel')}"
        lines.append(f"Held-out speckle correlation {result.held_out_correlation:.3f}; {sizes}.")
    if result.structure:
        lines.append(result.structure)
    if result.unsteady:
        lines.append(
            f"Unsteady between frames, and absorbed by z: {', '.join(map(format_variation, result.unsteady))}."
        )
    lines += [f"Corrected: {correction}" for correction in result.corrections]
    if result.corrections and result.source == "bench":
        lines.append("Apply a check's settings to save these, so that new runs need not find them again.")
    if result.converged and (result.steadiness or 1) < MIN_REPEAT_CORRELATION:
        lines.append(f"Warning: the fiber is moving. A repeated mask correlated at {result.steadiness:.2f}.")
    if not result.kept:
        lines.append("It was not kept: the run continues with its earlier Model, which is better.")
    if result.already_done:
        lines.append("That is the run's earlier result: a larger total of frames would add to it.")
        lines.append(format_calibration_validity(result))
    return lines + [f"Likely cause: {cause}" for cause in result.causes]
