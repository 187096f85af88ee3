"""Format the results of imaging steps, and prepare their panels and plots."""

import numpy as np

from app.files.export.checkpoint import DenoiserMetadata
from app.files.runs.imaging_results import ImageResult, PairsResult
from app.files.runs.plot_data import Plot, Series
from app.procedures.imaging import results
from app.procedures.imaging.options import METHOD_NAMES
from app.reporting.plots.image_grid import STD_PANEL_TITLE
from app.reporting.text.plurals import format_count
from drivers.types import Real

_AcquisitionResult = results.ReconstructionResult | results.PatternRecordingResult | PairsResult
_TrainingResult = results.PriorTrainingResult | results.DenoiserResult | results.DictionaryResult
ImagingResult = _AcquisitionResult | _TrainingResult | results.DenoisedFramesResult


def format_imaging_result(result: ImagingResult) -> list[str]:
    """Return the lines of any imaging `result`, followed by its warnings."""
    match result:
        case results.ReconstructionResult():
            lines, warnings = _format_reconstruction(result), result.warnings
        case results.PatternRecordingResult():
            summary = f"The run has {result.patterns:,} patterns, for which {result.frames:,} frames were exposed now."
            next_action = [] if result.emulated else ["Put the sample in without moving the fiber."]
            lines, warnings = [summary, *next_action], []
        case results.PriorTrainingResult(prior=prior):
            lines = [
                f"Learned a prior from {prior.samples:,} samples, with noise at {prior.noise:.0%} of their spread.",
                f"Held-out residual {prior.held_out_residual:.2f}, from {prior.residual_before:.2f} before learning.",
                f"Wrote {result.file}.",
            ]
            warnings = [] if result.converged else ["it predicts held-out signals badly, so use sparse Bayes instead."]
            warnings += result.warnings
        case PairsResult():
            exposures = f"The short exposure is {result.ratio:.3g} of the long one."
            lines, warnings = [f"Recorded {result.pairs:,} pairs of {result.of}. {exposures}"], []
        case results.DenoiserResult(denoiser=metadata):
            saved = [f"Wrote {result.file}, and its filters in {result.picture}."] if result.picture else []
            lines = [f"{format_denoiser_title(metadata).removeprefix('Emulated: ')}.", *saved]
            retrain_warning = "it is worse than none. Train it for longer."
            blur_warning = "a Gaussian blur does as well." if result.converged else retrain_warning
            warnings = ([blur_warning] if metadata.denoised_db < metadata.blurred_db + 0.1 else []) + result.warnings
        case results.DenoisedFramesResult():
            summary = f"Denoised {format_count(result.count, 'frame')}{_format_destination(result.file)}."
            lines, warnings = [f"{summary} They are estimates: measure and calibrate on the raw ones."], result.warnings
        case results.DictionaryResult():
            atoms = f"{len(result.atoms)} atoms ({result.network})"
            sizes = ", ".join(map(str, np.bincount(result.clusters)))
            lines = [
                f"Coded {result.pictures:,} images with {atoms}{_format_destination(result.file)}.",
                f"{result.active_share:.0%} of the codes are active, and the error is {result.error:.2f}.",
                f"The clusters hold {sizes}.",
            ]
            warnings = result.warnings
    return lines + [f"Warning: {warning}" for warning in warnings]


def summarize_image(result: ImageResult) -> dict[str, str]:
    """Return a reconstruction's method and errors by label. A value that does not apply is ""."""
    return {
        "Method": METHOD_NAMES.get(result.method, result.method),
        "Patterns": f"{result.patterns:,}",
        "Held-out residual": f"{result.held_out_residual:.2f}",
        "Repeat error": "" if result.repeat_error is None else f"{result.repeat_error:.2f}",
        "r with the sample": "" if result.true_correlation is None else f"{result.true_correlation:.3f}",
        "Binned by": f"{result.bin_px} × {result.bin_px}" if result.bin_px > 1 else "",
    }


def format_image_title(result: results.ReconstructionResult) -> str:
    """Return the title of a reconstruction's figure."""
    method = f"{result.patterns:,} patterns, by {METHOD_NAMES[result.method]}"
    quality = f"Held-out residual {result.held_out_residual:.2f}" + ("" if result.converged else ", not converged")
    return f"{'Emulated: ' if result.emulated else ''}{method}. {quality}"


def get_image_panels(result: results.ReconstructionResult) -> dict[str, Real]:
    """Return the (H, W) images of a reconstruction by panel title."""
    images = result.pictures
    panels = {"Mean": images.mean, STD_PANEL_TITLE: np.sqrt(images.variance)}
    optional_panels = {"Background": images.background, "The emulator's sample": images.truth}
    return panels | {title: array for title, array in optional_panels.items() if array is not None}


def create_held_out_plot(result: results.ReconstructionResult | None) -> Plot:
    """Plot predicted against measured held-out signals, in standard deviations of the measured signal."""
    series = []
    if result:
        measured, predicted = result.pictures.held_out_measured, result.pictures.held_out_predicted
        x, y = (((array - measured.mean()) / (measured.std() or 1)).tolist() for array in (measured, predicted))
        series = [Series("patterns", x, y, "dots"), Series("ideal", [min(x), max(x)], [min(x), max(x)], "dashed")]
    return Plot("Held-out patterns", "measured (σ)", "predicted (σ)", series)


def summarize_denoiser(metadata: DenoiserMetadata) -> dict[str, str]:
    """Return a denoiser's architecture and PSNR scores by label."""
    return {
        "Network": metadata.settings.network,
        "Scored on": f"a fifth of {metadata.pairs:,} pairs" + (", emulated" if metadata.emulated else ""),
        "Short exposure": f"{metadata.noisy_db:.1f} dB",
        "Gaussian blur": f"{metadata.blurred_db:.1f} dB, σ {metadata.blur_px:.1f} px",
        "Denoised": f"{metadata.denoised_db:.1f} dB",
        "Equivariance error": f"{metadata.equivariance_error:.2%}",
    }


def format_denoiser_title(metadata: DenoiserMetadata) -> str:
    """Return a sentence, without a full stop, that compares a denoiser's PSNR with the baselines."""
    return (
        f"{'Emulated: ' if metadata.emulated else ''}The {metadata.settings.network} network scores "
        f"{metadata.denoised_db:.1f} dB on held-out pairs, the best Gaussian blur {metadata.blurred_db:.1f}, "
        f"and the short exposures {metadata.noisy_db:.1f}"
    )


def _format_reconstruction(result: results.ReconstructionResult) -> list[str]:
    patterns = " ".join(filter(None, [f"{result.patterns:,}", result.source, "patterns"]))
    pixels = f"{result.shape[0]} × {result.shape[1]} pixels"
    if result.bin_px > 1:
        pixels += f", in bins of {result.bin_px},"
    step = f"step {result.step}"
    storage = f"the run's {step}" if result.kept else f"from {step}, and is kept only if you save it"
    residual = f"{result.held_out_residual:.2f} of the signal's spread"
    repeats = "" if result.repeat_error is None else f", and repeated patterns give {result.repeat_error:.2f}"
    return [
        f"Reconstructed {pixels} from {patterns}, by {METHOD_NAMES[result.method]}.",
        f"On {result.held_out:,} held-out patterns the residual is {residual}{repeats}.",
        *([] if result.true_correlation is None else [f"r = {result.true_correlation:.3f} with the sample itself."]),
        *([f"Wrote {result.file}."] if result.file else []),
        *([f"It is {storage}."] if result.run and not result.file else []),
    ]


def _format_destination(file: object) -> str:
    return f" into {file}" if file else ""
