"""Record short and long exposures of the same masks, as training data for a denoiser."""

from typing import Literal

import numpy as np

from app.config.schema import Config
from app.errors import LabError
from app.files.runs.acquisitions import create_illumination_test
from app.files.runs.imaging_results import PairsResult
from app.files.runs.manifest import PairsStep
from app.files.runs.reader import RunReader
from app.files.runs.store import Run
from app.procedures.acquisition.bench_state import restore_bench
from app.procedures.acquisition.fault_messages import NoLightError
from app.procedures.acquisition.frame_source import FrameSource
from app.procedures.acquisition.linearity import verify_exposure
from app.procedures.acquisition.recorder import FrameRecorder
from app.procedures.events import Monitor
from app.procedures.imaging.options import ExposurePairOptions
from app.procedures.validation.speckle_test import generate_test_masks
from drivers.bench.base import Bench
from drivers.types import Real

PAIR_BATCH_SIZE = 16  # masks per batch of short, then long exposures; small enough that the fiber does not drift
PAIR_STAGE = "Exposing pairs"


def record_pairs(bench: Bench, run: Run, config: Config, options: ExposurePairOptions, monitor: Monitor) -> PairsResult:
    """Record up to `options.count` pairs as a new step of `run`.

    The masks are those of the latest control step, each once. They are random if there is no such step or
    `options.speckle` is set. Raises LabError if the run has no bench record or the exposure cannot be set.
    """
    if not run.manifest.bench:
        raise LabError(f"{run.directory} is not yet set up for a bench. Calibrate, or record patterns, first.")
    if not bench.can_set_exposure:
        advice = "Record the pairs yourself, and train on the files."
        raise LabError(f"FiberPilot cannot set this bench's exposure. {advice}")
    restore_bench(bench, run)
    reader = RunReader(run.directory)
    uses_targets = not options.speckle and bool(reader.control_steps)
    if uses_targets:
        masks, exposure = _read_target_masks(reader, options.count)
    else:
        masks, exposure = generate_test_masks(run, bench, len(run.manifest.steps) + 1, 0, options.count), 1.0
    step, doses = run.begin_step(PairsStep, config), {"short": 0.0, "long": 0.0}
    recorder, test_illumination = FrameRecorder(bench, run, step, monitor), create_illumination_test(run)
    speckle_mask = bench.panel.clip_to_displayable(generate_test_masks(run, bench, step.number, 0, 1))[0]
    verify_exposure(bench, FrameSource(bench, monitor), speckle_mask, options.ratio * exposure)
    for start in range(0, len(masks), PAIR_BATCH_SIZE):
        index = np.arange(start, min(start + PAIR_BATCH_SIZE, len(masks)))
        first, middle, last = np.linspace(start, index[-1] + 1, 3) / len(masks)
        for role, factor, span in (("short", options.ratio, (first, middle)), ("long", 1, (middle, last))):
            exposures = np.full(len(index), factor * exposure)
            for block in recorder.record_blocks(PAIR_STAGE, role, index, masks[index], exposures, progress_range=span):  # type: ignore[arg-type]
                if not all(test_illumination(block)):
                    raise NoLightError
                doses[role] += float(block.exposure.sum())
    source: Literal["targets", "speckle"] = "targets" if uses_targets else "speckle"
    ratio = doses["short"] / doses["long"]
    step.result = PairsResult(emulated=bench.is_emulated, pairs=len(masks), of=source, ratio=ratio)
    run.save()
    return step.result


def _read_target_masks(reader: RunReader, count: int) -> tuple[Real, float]:
    """Return up to `count` masks of the latest control step, and one exposure at which few of them saturate."""
    step, result = reader.control(reader.resolve_control_number(None))
    masks = reader.read_round_masks(step, result.round)[:count]
    indices = range(0, len(masks), -(-len(masks) // 20))
    exposures = [reader.shot(step, result.round, target_index).exposure for target_index in indices]
    return masks, float(np.quantile(exposures, 0.1))
