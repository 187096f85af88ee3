"""Write the files that control and solve steps share: the targets, and the Model's predictions of their masks."""

from torch import Tensor

from app.files import resource_limits
from app.files.formats.hdf5_compression import write_compressed_rows
from app.files.runs.manifest import MaskStep
from app.files.runs.store import Run
from app.files.target_sources.placement import TargetRenderer
from app.procedures.events import Monitor
from app.procedures.messages import sanitize_text
from models.fiber.base import GridModel

MAX_WRITE_PIXELS = 2**19  # per write, because h5py blocks the window's thread while it compresses


def check_target_memory(model: GridModel, target_count: int) -> None:
    """Raise LabError if `target_count` targets and their masks, with working copies, would not fit in memory."""
    size = target_count * (20 * len(model.envelope) + 24 * model.input_count)
    resource_limits.check_total_memory(size, f"Finding masks for {target_count:,} targets", "Project fewer at a time.")


def save_targets(
    run: Run, step: MaskStep, renderer: TargetRenderer, is_held_out: Tensor, model: GridModel, monitor: Monitor
) -> None:
    """Write the targets' names, (T, H, W) images and (T,) held-out flags, and the core, to the step's targets.h5.

    With several regions, `core` is the first, and the (T, 3) `target_cores` has the region of each target.
    """
    with run.create_hdf5(step, "targets") as file:
        file["names"] = [sanitize_text(target.name) for target in renderer.targets]
        file["core"] = (regions := model.locate_regions())[0]
        if len(regions) > 1:
            file["target_cores"] = [renderer.get_core(target) or regions[0] for target in renderer.targets]
        file["held_out"] = is_held_out.numpy().astype("u1")
        shape = renderer.shape
        images = file.create_dataset("targets", (len(renderer), *shape), "f4", chunks=(1, *shape), compression=1)
        for indices, chunk in renderer.iter_chunks(MAX_WRITE_PIXELS):
            monitor.report_progress("Saving the targets", indices.start / len(renderer))
            images[indices.start : indices.stop] = chunk


def save_predictions(run: Run, step: MaskStep, round_number: int, masks: Tensor, model: GridModel) -> None:
    """Store the prediction of each of the (T, h, w) `masks`, as a round's refitted Model is not kept."""
    with run.create_hdf5(step, f"predicted-{round_number:03}") as file:
        file["rows"] = (model.binning.row_weights * model.binning.pixel_area).cpu().numpy()
        file["columns"] = model.binning.column_weights.cpu().numpy()
        row_ranges = model.compute.split_rows(len(masks), model.core_mask.numel())
        batches = (model.predict_frames(masks[rows]).float().cpu().numpy() for rows in row_ranges)
        write_compressed_rows(file, "predicted", len(masks), batches)
