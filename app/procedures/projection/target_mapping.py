"""Place targets on the camera, and map them onto the Model's grid."""

import torch
from torch import Tensor

from app.errors import LabError
from app.files.target_sources.placement import TargetRenderer
from app.files.target_sources.target import Target
from app.procedures.events import Monitor
from models.fiber.base import GridModel

MIN_CORE_FRACTION = 0.9  # of a target's intensity that must lie in the core to avoid a warning


def place_on_camera(targets: list[Target], model: GridModel, placement: str, upsampling: int = 1) -> TargetRenderer:
    """Return a renderer of `targets` on the camera's pixels, each subdivided `upsampling` times per axis.

    The `placement` "core" fits each target into the region that its layout selects. Raises LabError if there is none.
    """
    height, width = (upsampling * side for side in model.binning.bad_pixels.shape)
    if placement != "core":
        if target := next((target for target in targets if target.layout.region != 1), None):
            problem = f"The target {target.name} has region {target.layout.region}, which needs placement 'core'."
            raise LabError(f"{problem} Placement '{placement}' covers the whole frame.")
        return TargetRenderer(targets, (height, width), None)
    offset = (upsampling - 1) / 2
    regions = [(upsampling * y + offset, upsampling * x + offset, upsampling * r) for y, x, r in model.locate_regions()]
    return TargetRenderer(targets, (height, width), regions)


def select_held_out(count: int) -> Tensor:
    """Return (`count`,) booleans for the targets kept from the Actor's training: every fifth, or the last of 2 to 4."""
    index = torch.arange(count)
    return index % 5 == 4 if count >= 5 else (index == count - 1) & (index > 0)


def map_to_core(renderer: TargetRenderer, model: GridModel, monitor: Monitor) -> tuple[Tensor, list[str]]:
    """Return the (T, P) targets on the Model's core pixels, each with a peak of 1, and any warning.

    A target that extends beyond the core gets a warning. Raises LabError if under 1% of one lies in the core.
    """
    core_targets, fractions = [], []
    for indices, chunk in renderer.iter_chunks():
        monitor.report_progress("Placing the targets", indices.start / len(renderer))
        images = torch.from_numpy(chunk).to(model.compute.device)
        core_pixels = model.binning.reduce_images(images)[:, model.core_mask]
        fractions += (core_pixels.sum(1) * model.binning.pixel_area / images.sum((1, 2)).clamp(min=1e-30)).tolist()
        core_targets.append(core_pixels / core_pixels.amax(1, keepdim=True).clamp(min=1e-30))
    fraction = min(fractions)
    name = renderer.targets[fractions.index(fraction)].name
    if fraction < 0.01:
        raise LabError(f"The target {name} lies outside the lit core. Move it, or fit it inside with placement 'core'.")
    warning = f"{1 - fraction:.0%} of the target {name} lies outside the lit core, where the fiber sends no light."
    return torch.cat(core_targets), [warning] if fraction < MIN_CORE_FRACTION else []
