"""Reconstruct the images of an acquisition, with their diagnostics and warnings."""

from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from app.config.schema import Config
from app.errors import LabError
from app.files.export.checkpoint import PriorMetadata, load_checkpoint
from app.files.resource_limits import format_byte_count
from app.files.runs.acquisitions import Acquisition, ReconstructionImages
from app.procedures import checkpoints
from app.procedures.events import Monitor
from app.procedures.imaging.convergence import find_defect, predicts_signal
from app.procedures.imaging.options import MIN_PATTERN_COUNT, ReconstructionOptions
from app.procedures.imaging.readings import compute_repeat_error, correct_readings
from app.procedures.imaging.results import ReconstructionResult
from app.procedures.imaging.weights import restore_weights
from drivers.types import Real, Shape
from models.core.compute import run_cancellable
from models.core.metrics import compute_pearson
from models.inverse.imaging import Reconstruction, SolverMemoryError, estimate_lag, reconstruct_sample
from models.inverse.sample_prior import SamplePrior

OUT_OF_MEMORY_ADVICE = "Use fewer patterns, or set compute.device to cpu."
MAX_ACCURATE_RESIDUAL = 0.5  # a larger held-out residual or repeat error causes a warning
LoadedPrior = tuple[PriorMetadata, SamplePrior]


def load_prior(path: Path) -> LoadedPrior:
    """Return the metadata and the parameters of the prior file at `path`."""
    metadata, weights = load_checkpoint(path, PriorMetadata)
    return metadata, restore_weights(SamplePrior(), weights, path)


def validate_prior(prior: LoadedPrior | None, frame_shape: Shape) -> None:
    """Raise LabError if `prior` was learned on frames of a shape other than `frame_shape`."""
    if prior and prior[0].frame_shape != frame_shape:
        raise LabError(f"The prior was learned on frames of shape {prior[0].frame_shape}, and these are {frame_shape}.")


def validate_readings(patterns: Real, signal: Real, noise_cause: str | None = None) -> None:
    """Raise LabError if there are too few `patterns`, or if they or the `signal`, (M,) or (N, M), are constant."""
    if len(patterns) < MIN_PATTERN_COUNT:
        raise LabError(f"There are {len(patterns)} patterns with a reading, and an image needs {MIN_PATTERN_COUNT}.")
    if not np.ptp(signal, -1).all():
        cause = noise_cause or "Check the light."
        raise LabError(f"The signal is the same for every pattern, so no image can be reconstructed. {cause}")
    if not np.ptp(patterns, 0).any():
        raise LabError("The patterns are all the same, so they cannot resolve a sample. Check the pattern file.")


@checkpoints.wrap_out_of_memory_errors(OUT_OF_MEMORY_ADVICE)
def reconstruct_image(
    acquisition: Acquisition,
    settings: ReconstructionOptions,
    prior: LoadedPrior | None,
    config: Config,
    emulated: bool,
    monitor: Monitor,
    noise_cause: str | None = None,
) -> ReconstructionResult:
    """Reconstruct `acquisition` under `prior`, or by `settings.method` if `prior` is None.

    `noise_cause` is the bench's diagnosis of a signal that is mostly noise, for use in warnings. Raises LabError if the
    readings are unusable or the exact solver does not fit in memory.
    """
    acquisition, corrections = correct_readings(acquisition)
    validate_readings(acquisition.patterns.values, acquisition.signal, noise_cause)
    validate_prior(prior, (grid := acquisition.patterns.grid).frame_shape)
    device, progress = checkpoints.select_compute(config).device, monitor.create_progress_callback("Reconstructing")
    patterns = torch.from_numpy(acquisition.patterns.values).to(device)
    signal = torch.from_numpy(acquisition.signal).to(device)
    method = prior[1].to(device) if prior else settings.method
    assert method != "prior"
    free_bytes = _get_free_bytes(device)
    try:
        reconstruction = reconstruct_sample(patterns, signal, method, settings.solver, progress, free_bytes)
    except SolverMemoryError as error:
        required, free = format_byte_count(error.required_bytes), format_byte_count(free_bytes)
        shortage = f"needs about {required} of memory for {len(signal):,} patterns, and {free} are free"
        raise LabError(f"The exact solver {shortage}. Reconstruct with the solver cg or auto.") from None
    progress(1.0)
    mean, variance = grid.expand_image(reconstruction.mean.cpu().numpy()), reconstruction.variance.cpu().numpy()
    if grid.bin_px > 1:  # add the variance of the unresolved gradient within a bin
        variance = variance + np.square(np.gradient(reconstruction.mean.cpu().numpy())).sum(0) / 12
    variance_image, background = grid.expand_image(variance, variance.max()), reconstruction.background
    background_image = None if background is None else grid.expand_image(background.cpu().numpy())
    measured, predicted = signal[reconstruction.held_out_indices].cpu().numpy(), reconstruction.predicted.cpu().numpy()
    images = ReconstructionImages(mean, variance_image, background_image, acquisition.truth, measured, predicted)
    repeat_error = compute_repeat_error(acquisition)
    if predicts_signal(reconstruction):
        defect = find_defect(reconstruction, repeat_error)
    else:
        lag = run_cancellable(partial(estimate_lag, patterns, signal), progress)
        cause = _explain_residual(lag, repeat_error, noise_cause)
        defect = f"The image does not predict held-out signals, so do not trust it. {cause}"
    verdict = [defect] if defect else []
    if not defect and reconstruction.residual > MAX_ACCURATE_RESIDUAL:
        cause = _explain_residual(None, repeat_error, noise_cause)
        verdict = [f"The image predicts held-out signals only roughly. {cause}"]
    warnings = verdict + _list_warnings(acquisition, reconstruction) + corrections
    if prior and prior[0].emulated and not emulated:
        warnings.append("The prior was learned on the emulator.")
    true_correlation = None
    if acquisition.truth is not None:
        truth = torch.from_numpy(acquisition.truth).double()[None]
        true_correlation = float(compute_pearson(torch.from_numpy(mean / np.ptp(mean))[None], truth))
    return ReconstructionResult(
        emulated=emulated,
        method=settings.method,
        solver=reconstruction.solver,
        converged=not defect and reconstruction.converged,
        patterns=len(signal),
        shape=grid.frame_shape,
        bin_px=grid.bin_px,
        held_out=len(reconstruction.held_out_indices),
        held_out_residual=reconstruction.residual,
        noise=reconstruction.noise,
        repeat_error=repeat_error,
        true_correlation=true_correlation,
        warnings=warnings,
        pictures=images,
    )


def _get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    return int(psutil.virtual_memory().available)


def _explain_residual(lag: int | None, repeat_error: float | None, noise_cause: str | None) -> str:
    """Return the most likely cause of a large held-out residual."""
    if (repeat_error or 0) > MAX_ACCURATE_RESIDUAL:
        cause = "Repeated patterns give other readings too, so there is too little light, or it is not steady."
        return f"{cause} {noise_cause}" if noise_cause else cause
    if lag:
        return f"Each reading seems to belong to the pattern {abs(lag)} {'before' if lag > 0 else 'after'} its own."
    return "There may be too few patterns, their order may not be the signal's, or the fiber may have moved."


def _list_warnings(acquisition: Acquisition, reconstruction: Reconstruction) -> list[str]:
    outliers, is_measured = reconstruction.outlier_indices.tolist(), len(acquisition.repeats) > 0
    totals = acquisition.patterns.values.sum((1, 2), np.float64)
    transmission = acquisition.signal.mean() / totals.mean() if is_measured else 0.0
    warnings = []
    if (level_uncertainty := abs(reconstruction.level_uncertainty)) > 0.05 * float(reconstruction.mean.abs().max()):
        cause = "All patterns hold the same total light, so an offset of the signal looks like a uniform sample."
        warnings.append(f"{cause} The whole image may be off by {level_uncertainty:.2g}.")
    if not reconstruction.converged:
        warnings.append("Conjugate gradients did not converge. Use the exact solver.")
    if outliers:
        warnings.append(f"Readings far from any fit were left out, at index {', '.join(map(str, outliers[:10]))}.")
    if (fraction := acquisition.saturated_fraction) > 0.1:
        warnings.append(f"{fraction:.0%} of the frames were saturated. Measure with less exposure.")
    if abs(transmission - 1) < 0.03:
        warnings.append("All of the light came through. Is the sample in place?")
    return warnings
