"""Display a script's own masks, and return the camera's frames. Nothing is stored."""

import numpy as np
import torch

from app.files import resource_limits
from app.files.runs.store import Run
from app.procedures.acquisition import bench_state, linearity
from app.procedures.acquisition.bench_tuner import BenchTuner
from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.events import Monitor
from app.procedures.projection.bench_system import DIMMING_FACTORS
from drivers.bench.base import Bench
from drivers.types import Real
from models.fiber.preprocessing.speckle_statistics import find_saturated_pixels

STAGE = "Measuring the frames"
BATCH_SIZE = 64  # masks between two checks for saturation


def measure_frames(bench: Bench, run: Run | None, masks: Real, monitor: Monitor) -> Real:
    """Return the (T, H, W) dark-subtracted counts of (T, h, w) `masks`, scaled to the speckle exposure.

    With a `run`, the bench is set as for its calibration, and the counts are in the units of its predictions.
    """
    gain, black_level = 1.0, 0.0
    if run:
        imported = run.manifest.imported
        gain = bench_state.restore_bench(bench, run).gain / (imported.field_scale**2 if imported else 1)
        black_level = imported.black_level if imported else 0.0
    acquirer = StackAcquirer(bench, monitor, gain=gain)
    if not run and bench.tuning.dark is None:
        BenchTuner(bench, acquirer.acquire_frames, 0).tune_with_extra_lag()
    masks = bench.panel.clip_to_displayable(bench.panel.convert_from_arrays(masks))
    frames = np.empty(0, np.float32)
    for start in range(0, len(masks), BATCH_SIZE):
        batch = _measure_unsaturated(bench, acquirer, masks[start : start + BATCH_SIZE], start / len(masks))
        if not start:
            byte_count = len(masks) * batch[0].nbytes
            resource_limits.check_free_memory(byte_count, f"{len(masks):,} frames", "Pass fewer masks.")
            frames = np.empty((len(masks), *batch.shape[1:]), np.float32)
        frames[start : start + len(batch)] = batch + black_level
    return frames


def _measure_unsaturated(bench: Bench, acquirer: StackAcquirer, masks: Real, progress: float) -> Real:
    """Return the frames of `masks`, with each saturated pixel replaced from a shorter exposure if the bench has one."""
    counts = acquirer.acquire_frames(STAGE, "trial", masks, progress=progress)
    is_saturated = find_saturated_pixels(counts, bench.full_scale)
    frames = counts / acquirer.doses.float()[:, None, None]
    for dimming in DIMMING_FACTORS[1:] if bench.can_set_exposure else ():
        if not len(rows := is_saturated.flatten(1).any(1).nonzero()[:, 0]):
            break
        if not bench.tuning.exposure_response:
            test_mask = BenchTuner(bench, acquirer.acquire_frames, 0).generate_masks(1)[0]
            linearity.verify_exposure(bench, acquirer.source, test_mask, 1 / dimming)
        counts = acquirer.acquire_frames(STAGE, "trial", masks[rows.numpy()], 1 / dimming, progress)
        frames[rows] = torch.where(is_saturated[rows], counts / acquirer.doses.float()[:, None, None], frames[rows])
        is_saturated[rows] &= find_saturated_pixels(counts, bench.full_scale)
    return frames.numpy()
