"""Estimate the frames, time, memory and disk space of a calibration before acquiring any frame."""

import functools
import math
import timeit
from dataclasses import dataclass
from pathlib import Path

import torch

from app.config.model_registry import MODELS, FitSize
from app.config.schema import Config, ModelName, resolve_training_defaults
from app.files import resource_limits
from app.files.runs.index import is_run_directory
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.acquisition import probe_dataset, recorder
from app.procedures.calibration import calibrate, trainer
from app.procedures.diagnostics.optical_checks import estimate_frame_count
from app.procedures.results import CostEstimateResult
from drivers.types import Shape
from models.core.compute import ComputeContext

INPUTS_PER_MODE = 2.5  # assumed: a bench whose SLM is well matched to the fiber
GRID_PIXELS_PER_MODE = 9  # typical size of the Model's grid
PIXEL_PROCESSING_S = 2.5e-8  # to store, interpolate and bin one camera pixel
RESIDENT_BYTES = 500_000_000  # Python and its libraries


@dataclass(frozen=True)
class BenchProfile:
    """The properties of a bench that determine the cost of a calibration."""

    input_shape: Shape
    is_amplitude: bool
    frame_shape: Shape
    frame_s: float
    mode_count: int | None  # None unless a check has measured it
    channel_count: int = 1  # of similar power


def estimate_calibration_cost(
    run_directory: Path, config: Config, model_name: ModelName, frames: int | None, profile: BenchProfile
) -> CostEstimateResult:
    """Estimate the cost of `calibrate_model`. The sizes of an existing run in `run_directory` override `profile`."""
    input_count, pixel_count = math.prod(profile.input_shape), math.prod(profile.frame_shape)
    spec, mode_count, existing_count = MODELS[model_name], profile.mode_count, 0
    channel_count = profile.channel_count
    run = Run(run_directory) if is_run_directory(run_directory) else None
    if run and run.manifest.bench and (frame_shape := run.get_frame_shape()):
        input_count, pixel_count = math.prod(run.manifest.bench.input_shape), math.prod(frame_shape)
        existing_count, latest = run.count_calibration_frames(), run.find_latest_calibration()
        mode_count, channel_count = (latest[1].modes, latest[1].channels) if latest else (mode_count, channel_count)
    mode_count = mode_count or round(input_count / INPUTS_PER_MODE)
    frame_limit = max(frames or calibrate.get_default_frame_limit(config, model_name, input_count), existing_count)
    needed_count = estimate_frame_count(
        model_name, mode_count, input_count, channel_count, is_amplitude=profile.is_amplitude
    )
    frame_count = max(frames or min(needed_count, frame_limit), existing_count)
    channel_count = channel_count if spec.has_output_basis else 1
    new_count, grid_size = frame_count - existing_count, min(pixel_count, GRID_PIXELS_PER_MODE * mode_count)

    fit_bytes = trainer.estimate_fit_bytes(input_count, frame_count, grid_size * channel_count, model_name, mode_count)
    memory_bytes = RESIDENT_BYTES + max(fit_bytes, probe_dataset.PILOT_BYTES_PER_PIXEL * pixel_count)
    weight_bytes = 8 * input_count * (mode_count * channel_count if spec.has_output_basis else grid_size)
    disk_bytes = recorder.estimate_disk_bytes(new_count, pixel_count, input_count) + weight_bytes
    warnings = [] if resource_limits.fits_in_memory(memory_bytes) else ["That exceeds this computer's usable memory."]
    if disk_bytes > (free_bytes := resource_limits.get_free_disk_bytes(run_directory)):
        warnings.append(f"The disk has only {resource_limits.format_byte_count(free_bytes)} free.")

    step_count = resolve_training_defaults(config, model_name).model_steps
    is_matrix_free = trainer.is_matrix_free(model_name, mode_count, input_count)
    fit_size = FitSize(step_count, input_count, frame_count, grid_size, mode_count, is_matrix_free)
    product_count = channel_count * spec.count_operations(fit_size)
    products_per_s = _measure_products_per_s(checkpoints.select_compute(config).device.type, config.compute.precision)
    preprocessing_s = PIXEL_PROCESSING_S * pixel_count * (frame_count + probe_dataset.PILOT_PROBE_COUNT)
    return CostEstimateResult(
        emulated=config.bench.driver == "emulator",
        frames=frame_count,
        new_frames=new_count,
        most_frames=frame_limit,
        exposing_s=new_count * profile.frame_s,
        fitting_s=1 + product_count / products_per_s + preprocessing_s,
        memory_bytes=memory_bytes,
        disk_bytes=disk_bytes,
        rough=profile.mode_count is None,
        warnings=warnings,
    )


@functools.cache
def _measure_products_per_s(device: str, precision: str) -> float:
    """Return this computer's multiplications per second, from the fastest of eight matrix products."""
    compute = ComputeContext.from_names(device, precision)
    side = 512 if device == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=compute.dtype, device=compute.device)
    return side**3 / min(timeit.repeat(lambda: float((matrix @ matrix)[0, 0]), repeat=8, number=1))
