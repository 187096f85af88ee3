"""Format results, events and progress. The terminal and the window display the same text."""

from app.config.model_registry import MODELS
from app.files.export.writers import ExportResult, format_file_names
from app.files.resource_limits import format_byte_count
from app.files.runs import manifest
from app.files.runs.event_log import Note
from app.files.runs.retina_results import RetinaResult, RetinaRound
from app.procedures import results
from app.procedures.diagnostics.results import CheckResult, format_duration
from app.procedures.events import Corrected, Event, Linked, Progress, Repeated, Replacing, RoundFinished, Validated
from app.procedures.messages import describe_recovery, describe_retina_system
from app.reporting.text.bench import format_check, format_device_scan, format_laser_status, format_snapshot
from app.reporting.text.calibration import MIN_REPEAT_CORRELATION, format_calibration
from app.reporting.text.imaging import ImagingResult, format_imaging_result
from app.reporting.text.plurals import format_count
from app.reporting.text.retina import describe_retina_round, format_retina_result
from app.reporting.text.run_summary import format_run_comparison
from app.reporting.text.tracking import format_hold, format_verification

_MaskResult = manifest.ControlResult | manifest.SolveResult
_StepResult = manifest.CalibrationResult | _MaskResult | manifest.RecoveryResult | manifest.HoldResult | RetinaResult
_BenchResult = CheckResult | results.LaserResult | results.ScanResult
Result = _StepResult | ExportResult | ImagingResult | results.DemoResult | _BenchResult | results.TransientResult
STOPPED_MESSAGE = "Stopped. All that the step had stored is kept."


def describe_result(result: Result) -> str:
    """Return the full text of `result`, with a notice if it comes from the emulator."""
    notice = ["This is the emulator, not a bench."] if needs_emulation_notice(result) else []
    return "\n".join(format_result(result) + notice)


def needs_emulation_notice(result: Result) -> bool:
    """Return whether `result` is emulated and its text does not state that. Retina results always state it."""
    match result:
        case RetinaResult() | ExportResult(caveat=str()):
            return False
        case results.RunSummaryResult() if any("System" in run for run in result.runs):
            return False
    return result.emulated


def describe_round(result: manifest.RoundResult | RetinaRound) -> str:
    """Return the scores of one control or retina round."""
    if isinstance(result, RetinaRound):
        return describe_retina_round(result)
    held_out = result.held_out_correlation
    measured = f"measured r = {result.measured_correlation:.3f}"
    measured += "" if held_out is None else f" ({held_out:.3f} on held-out targets)"
    return f"{measured}, predicted r = {result.predicted_correlation:.3f}, light on target {result.light_share:.0%}"


def describe_estimate(result: results.CostEstimateResult) -> dict[str, str]:
    """Return the estimated frames, time, memory and disk space of a calibration, by label."""
    is_fixed, acquired_count = result.frames == result.most_frames, result.frames - result.new_frames
    frames = f"{result.frames:,}" if is_fixed else f"about {result.frames:,}, at most {result.most_frames:,}"
    return {
        "Frames": frames + (f" ({acquired_count:,} already acquired)" if acquired_count else ""),
        "Time": f"about {format_duration(result.exposing_s + result.fitting_s)}",
        "Memory": f"about {format_byte_count(result.memory_bytes)}",
        "Disk": f"about {format_byte_count(result.disk_bytes)}",
    }


def describe_enhancement(result: results.FocusResult) -> str:
    """Return the measured and the theoretical intensity enhancement of a focus."""
    bound = "at least " if result.is_lower_bound else ""
    measured, theoretical = result.measured_enhancement, result.theoretical_enhancement
    return f"enhancement {bound}{measured:.0f} measured, {theoretical:.0f} in theory"


def list_export_warnings(result: ExportResult) -> list[str]:
    """Return the warnings of an export, including those for an unconverged result and for unrelated files."""
    warnings = [] if result.converged else ["the exported result is marked as not converged."]
    if result.unrelated:
        warnings.append(f"not part of this export, and left unchanged: {format_file_names(result.unrelated)}.")
    return warnings + result.warnings


def describe_event(event: Event) -> str | None:
    """Return a log line for `event`, or None if it is not logged."""
    match event:
        case Validated():
            return f"{event.frames} frames: held-out speckle correlation {event.held_out_correlation:.3f}"
        case Repeated() if event.steadiness < MIN_REPEAT_CORRELATION:
            return f"{event.frames} frames: the fiber is moving. A repeated mask correlates at {event.steadiness:.2f}."
        case Corrected() | Replacing():
            return event.message
        case Linked():
            correlation, frames = event.result.measured_correlation, event.result.frames
            return f"The import was checked on this bench in {frames} frames: speckle correlation {correlation:.3f}."
        case Note():
            return event.text
        case RoundFinished():
            return f"Round {event.result.round}: {describe_round(event.result)}"
    return None


def describe_progress(event: Progress) -> str:
    """Return the stage of `event`, with the remaining time if that is known."""
    if event.left_s is None or event.done >= 1:
        return event.stage
    remaining = f"{event.left_s / 60:.0f} min" if event.left_s > 100 else f"{max(event.left_s, 1):.0f} s"
    return f"{event.stage}, about {remaining} left"


def format_result(result: Result) -> list[str]:
    """Return the lines of `result`, including its warnings. Raises TypeError for an unknown type."""
    if isinstance(result, ImagingResult):
        return format_imaging_result(result)
    match result:
        case manifest.CalibrationResult():
            return format_calibration(result) + _format_warnings(result.warnings)
        case manifest.SolveResult():
            count = format_count(result.targets, "target")
            summary = f"Solved masks for {count}: predicted r = {result.predicted_correlation:.3f}"
            return [f"{summary}. Nothing was measured.", *_format_warnings(result.warnings)]
        case results.PredictionResult():
            frame_count, height, width = result.shape
            lines = [f"Wrote {frame_count:,} predicted frames of {height} × {width} pixels to {result.file}."]
            if result.is_sequence:
                lines.append("Each follows the mask before it, as in the recording. --settled predicts each alone.")
            if result.is_clipped:
                lines.append("The counts stop at full scale, as the recording's camera saturated.")
            return lines + _format_warnings(result.warnings)
        case manifest.ControlResult():
            count = format_count(result.targets, "target")
            summary = f"Projected {count}" if result.converged else f"Control of {count} did not converge"
            summary += f" ({MODELS[result.model].name})"
            best = f"{summary}. Best round, {result.round} of {len(result.rounds)}: {describe_round(result)}."
            resumed = f"It resumed an interrupted step, whose {result.resumed_frames:,} frames were not exposed again."
            return [best, *([resumed] if result.resumed_frames else []), *_format_warnings(result.warnings)]
        case results.VerificationResult():
            stale = ["masks of another deformation state are out of date."] if result.fiber == "known" else []
            return [format_verification(result), *_format_warnings(stale + result.warnings)]
        case manifest.RecoveryResult():
            return [describe_recovery(result), *_format_warnings(result.warnings)]
        case manifest.HoldResult():
            return format_hold(result) + _format_warnings(result.warnings)
        case RetinaResult():
            image_lines = [f"The figure is {result.picture}."] if isinstance(result, results.RetinaDemoResult) else []
            lines = format_retina_result(result) + _format_warnings(result.warnings)
            return [*lines, *image_lines, describe_retina_system(result)]
        case results.BendResult():
            return [f"The fiber's bend is now {result.bend:g}, as bench.bend in {result.file}."]
        case ExportResult():
            files = " and ".join(result.files) if len(result.files) <= 2 else f"{len(result.files)} files"
            source = f", from round {result.round} of step {result.step}" if result.round else ""
            if result.measured is False:
                source = f", from solve step {result.step}. Their scores are predicted, not measured"
            lines = [f"Wrote {files} to {result.folder}{source}.", *filter(None, [result.caveat])]
            return lines + _format_warnings(list_export_warnings(result))
        case CheckResult():
            return format_check(result)
        case results.LaserResult():
            return format_laser_status(result)
        case results.ScanResult():
            return format_device_scan(result)
        case results.ConnectionResult():
            return [f"{device} {answer}." for device, answer in result.devices.items()]
        case results.SnapshotResult():
            return format_snapshot(result)
        case results.CostEstimateResult():
            rough = ["This is rough, as no check has measured the bench."] if result.rough else []
            return [f"{name}: {text}" for name, text in describe_estimate(result).items()] + rough + result.warnings
        case results.PreviewResult():
            scores = result.predicted_correlation
            worst = f", and {min(scores):.3f} for {result.names[scores.index(min(scores))]}"
            summary = f"Predicted r = {sum(scores) / len(scores):.3f}{worst if len(scores) > 1 else ''}"
            return [f"{summary}. Nothing was measured.", *_format_warnings(result.warnings)]
        case results.FocusResult():
            position = f"Focus at row {result.row}, column {result.column}"
            theory = f"π/4 (N − 1) + 1 for N = {result.lit_inputs:.0f} illuminated inputs"
            return [f"{position}: {describe_enhancement(result)}, {theory}.", *_format_warnings(result.warnings)]
        case results.PlayResult():
            rate_and_score = f"{result.rate_hz:.3g} a second: measured r = {result.measured_correlation:.3f}"
            played = f"Played {result.shown} masks of round {result.round} of step {result.step}, at {rate_and_score}."
            return [played, *_format_warnings(result.warnings)]
        case results.RunSummaryResult():
            return format_run_comparison(result)
        case results.DemoResult():
            lines = format_result(result.calibration) + format_result(result.control)
            return [*lines, f"The figure is {result.picture}."]
    raise TypeError(result)


def _format_warnings(warnings: list[str]) -> list[str]:
    return [f"Warning: {warning}" for warning in warnings]
