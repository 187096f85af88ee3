"""Distinguish a laser that does not emit from a sample that transmits no light."""

import numpy as np
import torch

from app.config.schema import Config
from app.errors import LabError
from app.files.runs.acquisitions import Acquisition
from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.events import Monitor
from app.procedures.imaging.readings import compute_repeat_error, find_light_loss
from drivers.bench.base import Bench
from drivers.types import Real

MAX_REPEAT_ERROR = 0.5  # above this, the signal is mostly noise
MIN_Z_SCORE, MIN_CORRELATION = 5, 0.05  # between repeated frames; the second allows for camera row noise
UNKNOWN_CAUSE = (
    "Either the laser is off or the sample is dark: this bench has no power meter or laser status, and its camera "
    "sees no speckle. Take the sample out and record patterns, which checks the light."
)


def diagnose_illumination(
    bench: Bench, config: Config, acquisition: Acquisition, masks: Real, exposure: float, monitor: Monitor
) -> str | None:
    """Return the cause of a signal that is mostly noise, or None if it is not. `masks` are an even number to show.

    Raises BenchError if the laser does not emit, and LabError if the signal vanished during the acquisition.
    """
    loss_index, repeat_error = find_light_loss(acquisition), compute_repeat_error(acquisition)
    if loss_index is None and repeat_error is not None and repeat_error <= MAX_REPEAT_ERROR:
        return None
    bench.begin_acquisition()  # queries the laser's status
    if _detect_speckle(bench, masks, exposure, monitor):
        cause = "The camera sees speckle, so the laser is on: the sample is dark, or the detector misses its light."
    elif bench.tuning.power_w and config.bench.driver == "devices" and config.bench.power_meter:
        cause = "The power meter reads light, so the laser is on: the sample is dark, or the beam is blocked."
    elif config.bench.driver == "devices" and config.bench.laser:
        cause = "The laser reports that it is on: the sample is dark, or the beam is blocked."
    else:
        cause = UNKNOWN_CAUSE
    if loss_index is not None:
        raise LabError(f"The light went out at reading {loss_index}. {cause} The run keeps the earlier readings.")
    return cause


def _detect_speckle(bench: Bench, masks: Real, exposure: float, monitor: Monitor) -> bool:
    """Return whether the difference between two masks' frames repeats. Dark level and room light cancel in it."""
    sequence = np.concatenate([masks, masks])
    frames = StackAcquirer(bench, monitor).acquire_frames("Checking the light", "trial", sequence, exposure)
    differences = frames[::2] - frames[1::2]
    first, second = (differences - differences.mean((1, 2), keepdim=True)).double().flatten().chunk(2)
    threshold = torch.maximum(MIN_Z_SCORE * (first * second).norm(), MIN_CORRELATION * first.norm() * second.norm())
    return bool(first @ second > threshold)
