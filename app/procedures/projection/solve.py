"""Compute and store masks from the Model alone. No bench is opened, so every score is a prediction."""

import torch

from app.config.schema import Config, resolve_training_defaults
from app.files import resource_limits
from app.files.runs.manifest import SolveResult, SolveStep
from app.files.runs.store import Run
from app.files.target_sources.target import TargetSet
from app.procedures import checkpoints
from app.procedures.acquisition.recorder import estimate_disk_bytes
from app.procedures.events import Monitor
from app.procedures.projection import mask_files, target_mapping
from app.procedures.validation.fiber import load_valid_model
from models.core.compute import scale_progress
from models.core.metrics import compute_pearson
from models.fiber.transmission.operator import HasTransmission


@checkpoints.wrap_out_of_memory_errors()
def solve_masks(run: Run, config: Config, targets: TargetSet, monitor: Monitor) -> SolveResult:
    """Compute masks for `targets`, and store them in a new solve step.

    Difficult targets get extra optimization steps, which replace the later rounds of a control step.
    """
    calibration, model, tracker = load_valid_model(run, config)
    record = run.manifest.bench
    assert record
    renderer = target_mapping.place_on_camera(targets.targets, model, config.control.placement)
    mask_files.check_target_memory(model, len(renderer))
    disk_bytes = estimate_disk_bytes(len(renderer), 0, float_count=model.core_mask.numel() + model.input_count)
    resource_limits.check_disk_space(run.directory, disk_bytes, f"{len(renderer):,} masks")
    core_targets, warnings = target_mapping.map_to_core(renderer, model, monitor)

    progress = monitor.create_progress_callback("Finding the masks", "actor")
    if isinstance(model, HasTransmission):
        # The unrolled Actor is not trained: that would take most of the time, and gain under 0.001 in correlation.
        unrolled = checkpoints.create_unrolled_actor(run, config)
        is_held_out = torch.zeros(len(renderer), dtype=torch.bool)
        masks = unrolled.compute_inputs(model, core_targets, scale_progress(progress, 0, 0.5))
        masks = unrolled.polish_masks(model, core_targets, masks, scale_progress(progress, 0.5, 1))
    else:
        actor, is_held_out = model.create_actor(run.manifest.seed), target_mapping.select_held_out(len(renderer))
        assert actor
        step_count = resolve_training_defaults(config, calibration.model).actor_steps
        actor.fit(model, core_targets[~is_held_out], step_count, scale_progress(progress, 0, 0.9))
        masks = actor.compute_inputs(model, core_targets, scale_progress(progress, 0.9, 1))
    scores = torch.empty(len(renderer))
    for indices, images in renderer.iter_chunks():
        monitor.report_progress("Predicting the images", indices.start / len(renderer))
        rows = slice(indices.start, indices.stop)
        predicted = model.binning.expand_images(model.predict_frames(masks[rows]))
        scores[rows] = compute_pearson(predicted, torch.from_numpy(images).to(predicted.device)).cpu()

    step = run.begin_step(SolveStep, config, has_bench=False)
    mask_files.save_targets(run, step, renderer, is_held_out, model, monitor)
    mask_files.save_predictions(run, step, SolveResult.round, masks, model)
    displayable = record.renderer.clip_to_displayable(masks.cpu().numpy())
    arrays = {"masks": displayable, "predicted_correlation": scores.numpy()}
    run.write_arrays(step, f"round-{SolveResult.round:03}", arrays)
    model_warnings = checkpoints.list_model_warnings(calibration, tracker)
    step.result = SolveResult(
        emulated=record.emulated,
        model=calibration.model,
        converged=not model_warnings,
        targets=len(renderer),
        predicted_correlation=float(scores.mean()),
        warnings=[*targets.skipped, *warnings, *model_warnings, *run.corruption_warnings.values()],
    )
    run.save()
    step.result.attach_masks(record.renderer.convert_to_arrays(displayable))
    return step.result
