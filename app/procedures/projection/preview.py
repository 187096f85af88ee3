"""Predict the images that the fiber can form for a set of targets, from the Model alone."""

import math

import torch

from app.config.schema import Config
from app.files.runs.store import Run
from app.files.target_sources.placement import TargetRenderer
from app.files.target_sources.target import TargetSet
from app.procedures import checkpoints
from app.procedures.events import Monitor
from app.procedures.projection.target_mapping import map_to_core, place_on_camera
from app.procedures.results import PreviewResult
from app.procedures.validation.fiber import load_valid_model
from models.core.metrics import compute_pearson
from models.fiber.preprocessing.speckle_statistics import GRAIN_FWHM_FACTOR, apply_band_limit
from models.fiber.transmission.operator import HasTransmission

MIN_PIXELS_PER_GRAIN = 7  # targets are upsampled to this for the detail test, as the camera's pixels may hide detail
MIN_BLURRED_CORRELATION = 0.92  # of a target with its blur to the grain size; a lower one gets a warning. Empirical.


@checkpoints.wrap_out_of_memory_errors()
def predict_preview(run: Run, config: Config, targets: TargetSet, monitor: Monitor) -> PreviewResult:
    """Return the predicted correlations of `targets`, and the predicted image of the first.

    A Model without a transmission matrix would first have to train its Actor, so its prediction is the target blurred
    to the speckle grain.
    """
    calibration, model, tracker = load_valid_model(run, config)
    placement = config.control.placement
    renderer = place_on_camera(targets.targets, model, placement)
    core_targets, warnings = map_to_core(renderer, model, monitor)
    # The field's bandwidth in cycles per pixel. The mode count is a region's mean area times the band's area.
    regions = model.locate_regions()
    mean_area = math.pi * sum(radius**2 for _, _, radius in regions) / len(regions)
    band = math.sqrt(max(calibration.modes, 1) / (math.pi * mean_area))
    upsampling = max(1, round(MIN_PIXELS_PER_GRAIN * band / GRAIN_FWHM_FACTOR)) if placement == "core" else 1
    upsampled = place_on_camera(targets.targets, model, placement, upsampling)
    warnings += _list_detail_warnings(upsampled, band / upsampling, model.compute.device, monitor)
    masks = None
    if isinstance(model, HasTransmission):
        progress = monitor.create_progress_callback("Finding the masks", "actor")
        masks = checkpoints.create_unrolled_actor(run, config).compute_inputs(model, core_targets, progress)
    scores: list[float] = []
    for indices, chunk in renderer.iter_chunks():
        images = torch.from_numpy(chunk).to(model.compute.device)
        if masks is None:
            predicted = apply_band_limit(images, band)
        else:
            predicted = model.binning.expand_images(model.predict_frames(masks[indices.start : indices.stop]))
        if not scores:
            first_images = chunk[0], predicted[0].cpu().numpy()
        scores += compute_pearson(predicted, images).tolist()
    warnings += checkpoints.list_model_warnings(calibration, tracker)
    assert run.manifest.bench
    return PreviewResult(
        emulated=calibration.emulated,
        target=first_images[0],
        predicted=first_images[1],
        masks=None if masks is None else run.manifest.bench.renderer.convert_to_arrays(masks.cpu().numpy()),
        names=[target.name for target in renderer.targets],
        predicted_correlation=scores,
        core=renderer.get_core(renderer.targets[0]) or regions[0],
        regions=regions,
        grain_px=GRAIN_FWHM_FACTOR / band,
        warnings=targets.skipped + warnings,
    )


def _list_detail_warnings(renderer: TargetRenderer, band: float, device: torch.device, monitor: Monitor) -> list[str]:
    """Return a warning if any target has detail beyond `band`, in cycles per pixel."""
    correlations: list[float] = []
    for indices, chunk in renderer.iter_chunks():
        monitor.report_progress("Checking for fine detail", indices.start / len(renderer))
        images = torch.from_numpy(chunk).to(device)
        correlations += compute_pearson(apply_band_limit(images, band), images).tolist()
    count = sum(value < MIN_BLURRED_CORRELATION for value in correlations)
    worst_name = renderer.targets[correlations.index(min(correlations))].name
    subject = f"{count:,} targets, above all {worst_name}, have" if count > 1 else f"The target {worst_name} has"
    return [f"{subject} detail finer than a speckle grain, which will blur. Enlarge or simplify it."] if count else []
