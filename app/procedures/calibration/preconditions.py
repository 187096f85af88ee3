"""Reject a calibration that cannot succeed: an invalid request, an imported run, or too little memory or disk."""

import math
from pathlib import Path

from app.config.schema import Config, ModelName
from app.errors import LabError
from app.files import resource_limits
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.acquisition import probe_dataset
from app.procedures.acquisition.recorder import estimate_disk_bytes
from app.procedures.calibration import trainer as training
from drivers.bench.base import Bench
from drivers.types import Shape

MIN_CALIBRATION_FRAMES = 40


def validate_calibration_request(bench: Bench, config: Config, model_name: ModelName, frames: int | None) -> None:
    """Raise LabError for an impossible calibration. Call this before creating a run or acquiring a frame."""
    checkpoints.validate_modulation(model_name, bench.panel.modulation)
    checkpoints.select_compute(config)
    if frames is not None and frames < MIN_CALIBRATION_FRAMES:
        requirement = f"at least {MIN_CALIBRATION_FRAMES} frames, and about 0.7 per input to converge"
        raise LabError(f"frames is {frames}, but a calibration needs {requirement}.")
    training.check_fit_memory(math.prod(bench.input_shape), frames or 0)


def reject_imported_run(run: Run) -> None:
    """Raise LabError if `run` was imported, because a calibration cannot add frames to it."""
    if imported := run.manifest.imported:
        problem = f"{run.directory} holds an imported {imported.source}, to which no frames can be added."
        raise LabError(f"{problem} Use recover if the fiber has moved, or start a new run.")


def check_frame_resources(directory: Path, frame_count: int, frame_shape: Shape, input_shape: Shape) -> None:
    """Raise LabError unless the pilot frames fit in memory, and `frame_count` more frames fit in `directory`."""
    pixel_count, size = math.prod(frame_shape), f"{frame_shape[0]:,} × {frame_shape[1]:,} pixels"
    memory_bytes, advice = probe_dataset.PILOT_BYTES_PER_PIXEL * pixel_count, "Set the camera's ROI around the core."
    resource_limits.check_total_memory(memory_bytes, f"Finding the core in {size}", advice)
    disk_bytes = estimate_disk_bytes(frame_count, pixel_count, math.prod(input_shape))
    resource_limits.check_disk_space(directory, disk_bytes, f"{frame_count:,} more frames of {size}")
