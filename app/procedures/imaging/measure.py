"""Illuminate a sample with the patterns, and read one total signal per pattern."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from app.config.schema import Config
from app.errors import LabError
from app.files.formats.patterns import BinnedPatterns
from app.files.runs import acquisitions
from app.files.runs.acquisitions import Acquisition
from app.files.runs.manifest import ImageStep
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.acquisition.frame_source import FrameSource
from app.procedures.acquisition.recorder import MAX_BLOCK_FRAMES, MAX_BLOCK_S
from app.procedures.events import Monitor, Previewed
from app.procedures.imaging import pattern_sources
from app.procedures.imaging.illumination import diagnose_illumination
from app.procedures.imaging.options import MIN_PATTERN_COUNT, MeasurementOptions
from app.procedures.imaging.reconstruction import LoadedPrior, validate_prior
from drivers.bench.base import NO_SAMPLE_METER_MESSAGE, Bench
from drivers.types import Real
from models.fiber.preprocessing.speckle_statistics import SATURATION_RANGE
from models.inverse.regularized_solvers import compute_preview
from models.inverse.sensing_problem import SensingProblem

MEASUREMENT_STAGE = "Measuring the sample"
REPEAT_COUNT = 8  # the first patterns are repeated at the end, to measure noise and drift
MIN_PREVIEW_INTERVAL_S, MAX_PREVIEW_TIME_FRACTION = 0.3, 0.1


@checkpoints.wrap_out_of_memory_errors()
def acquire_readings(
    bench: Bench,
    run: Run,
    config: Config,
    settings: MeasurementOptions,
    sample: tuple[str, Real] | None,
    prior: LoadedPrior | None,
    monitor: Monitor,
) -> tuple[ImageStep, Acquisition, str | None]:
    """Measure the sample as a new step of `run`. Return the step, its acquisition, and a diagnosis.

    The diagnosis is the cause of a signal that is mostly noise, or None. `sample` is the emulator's (name,
    transmission) and is only stored. `prior` is only validated. Readings are saved in blocks, also if the measurement
    fails.
    """
    if settings.detector == "meter" and not bench.sample_meter:
        raise LabError(NO_SAMPLE_METER_MESSAGE)
    source, masks, patterns = pattern_sources.prepare_patterns(bench, run, config, settings, monitor)
    validate_prior(prior, patterns.grid.frame_shape)
    step = run.begin_step(ImageStep, config, source=source, detector=settings.detector, sample=sample and sample[0])
    acquisitions.write_patterns(run, step, patterns, masks, sample[1] if sample else None)
    sequence, previews = np.concatenate([masks, masks[:REPEAT_COUNT]]), _PreviewEmitter(patterns, config, monitor)
    read_camera = partial(_iter_camera_readings, exposure=settings.exposure)
    iter_readings = _iter_meter_readings if settings.detector == "meter" else read_camera
    signal, saturated, saved_count, deadline = list[float](), list[bool](), 0, time.monotonic() + MAX_BLOCK_S

    def save_readings() -> None:
        nonlocal saved_count, deadline
        start, saved_count, deadline = saved_count, len(signal), time.monotonic() + MAX_BLOCK_S
        if start < saved_count:
            acquisitions.write_readings(run, step, start, signal[start:], saturated[start:])

    try:
        for reading, is_saturated in iter_readings(bench, sequence, monitor):
            signal.append(reading)
            saturated.append(is_saturated)
            if len(signal) - saved_count >= MAX_BLOCK_FRAMES or time.monotonic() >= deadline:
                save_readings()
            previews.emit_if_due(signal)
    finally:
        save_readings()
    acquisition = acquisitions.read_acquisition(run, step)
    noise_cause = diagnose_illumination(bench, config, acquisition, masks[:REPEAT_COUNT], settings.exposure, monitor)
    return step, acquisition, noise_cause


def _iter_meter_readings(bench: Bench, masks: Real, monitor: Monitor) -> Iterator[tuple[float, bool]]:
    """Yield the sample meter's reading for each mask, and False for its saturation."""
    for index, mask in enumerate(masks):
        monitor.report_progress(MEASUREMENT_STAGE, index / len(masks))
        yield bench.read_sample_meter(mask), False


def _iter_camera_readings(bench: Bench, masks: Real, monitor: Monitor, exposure: float) -> Iterator[tuple[float, bool]]:
    """Yield for each mask the frame's sum per unit exposure, and whether the frame is saturated."""
    progress = partial(monitor.report_progress, MEASUREMENT_STAGE)
    for frames, exposures in FrameSource(bench, monitor).stream_frames(masks, np.full(len(masks), exposure), progress):
        is_full_scale = frames >= SATURATION_RANGE[0] * bench.full_scale
        # Adjacent pairs exclude hot pixels.
        is_saturated = np.count_nonzero(is_full_scale[..., 1:] & is_full_scale[..., :-1], (1, 2)) > 0
        yield from zip((frames.sum((1, 2), np.float64) / exposures).tolist(), is_saturated.tolist(), strict=True)


class _PreviewEmitter:
    """Emits approximate reconstructions during a measurement, within a bounded fraction of its time."""

    def __init__(self, patterns: BinnedPatterns, config: Config, monitor: Monitor) -> None:
        self._grid, self._monitor, self._next_time = patterns.grid, monitor, 0.0
        self._patterns = torch.from_numpy(patterns.values).to(checkpoints.select_compute(config).device)

    def emit_if_due(self, signal: list[float]) -> None:
        count, start_time = len(signal), time.monotonic()
        if start_time < self._next_time or not MIN_PATTERN_COUNT <= count <= len(self._patterns) or not np.ptp(signal):
            return
        readings = self._patterns.new_tensor(signal, dtype=torch.float64)
        problem = SensingProblem.from_readings(self._patterns[:count], readings)
        image = compute_preview(problem).nan_to_num().view(problem.shape).cpu().numpy()
        self._monitor.emit(Previewed(self._grid.expand_image(image), count))
        elapsed_s = time.monotonic() - start_time
        self._next_time = start_time + max(MIN_PREVIEW_INTERVAL_S, elapsed_s / MAX_PREVIEW_TIME_FRACTION)
