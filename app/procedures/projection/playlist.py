"""Everything that playback needs for each mask, prepared in advance so that the loop does no file or Model work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from app.files.formats import hdf5
from app.files.runs.manifest import ControlStep, MaskStep
from app.files.runs.reader import RunReader
from app.procedures.events import Monitor
from app.procedures.projection.bench_system import compute_exposures, compute_min_intensities
from drivers.bench.base import Bench
from drivers.types import Real
from models.fiber.base import GridModel

STAGE = "Preparing the masks"
PREDICTION_BATCH_SIZE = 256
MAX_CACHED_TARGET_BYTES = 2**29  # further target images are read when their frames are scored


@dataclass(frozen=True)
class PlaylistItem:
    """One target of a round."""

    index: int
    mask: Real  # (h, w), as stored
    exposure: float  # relative to the speckle exposure
    min_intensity: Tensor  # scalar: the total counts at the speckle exposure below which its frame is dark
    targets_path: Path
    cached_target: Real | None

    def read_target(self) -> Real:
        """Return the (H, W) target image."""
        if self.cached_target is not None:
            return self.cached_target
        return hdf5.read_arrays(self.targets_path, "targets", row=self.index)["targets"]


def load_playlist(
    bench: Bench,
    reader: RunReader,
    model: GridModel,
    step: MaskStep,
    round: int,
    targets: Sequence[int],
    gain: float,
    monitor: Monitor,
) -> list[PlaylistItem]:
    """Return an item for each index in `targets`, from one `round` of `step`. `gain` is the bench's brightness."""
    indices, path = sorted(set(targets)), reader.run.get_path(step, "targets.h5")
    images = _read_targets(path, indices, monitor)
    if isinstance(step, ControlStep):
        masks, exposures = reader.read_displayed_masks(step, round, indices)
    else:
        masks, exposures = reader.read_round_masks(step, round)[indices], np.ones(len(indices))
    min_intensities: list[Tensor] = []
    for start in range(0, len(indices), PREDICTION_BATCH_SIZE):
        monitor.report_progress(STAGE, (1 + start / len(indices)) / 2)
        rows = slice(start, start + PREDICTION_BATCH_SIZE)
        batch = torch.from_numpy(bench.panel.clip_to_displayable(masks[rows]))
        min_intensities += compute_min_intensities(model, model.predict_frames(batch))
        if not isinstance(step, ControlStep):  # a solve step has no measured exposure
            exposures[rows] = compute_exposures(bench, model, batch, gain)
    items = {
        index: PlaylistItem(index, mask, min(float(exposure), 1), min_intensity, path, images.get(index))
        for index, mask, exposure, min_intensity in zip(indices, masks, exposures, min_intensities, strict=True)
    }
    return [items[index] for index in targets]


def _read_targets(path: Path, indices: list[int], monitor: Monitor) -> dict[int, Real]:
    """Return the images of as many of `indices` as fit in MAX_CACHED_TARGET_BYTES, by index."""
    images = {}
    with hdf5.open_datasets(path, "targets") as datasets:
        dataset = datasets["targets"]
        cached_indices = indices[: MAX_CACHED_TARGET_BYTES * len(dataset) // dataset.nbytes]
        for row, index in enumerate(cached_indices):
            monitor.report_progress(STAGE, row / len(cached_indices) / 2)
            images[index] = dataset[index]
    return images
