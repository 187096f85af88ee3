"""Display the stored masks of a control or solve step in sequence, and measure each image."""

import time
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from itertools import chain, repeat

import numpy as np
import torch

from app.config.schema import Config
from app.errors import LabError
from app.files.runs.manifest import ControlResult
from app.files.runs.reader import RunReader
from app.files.runs.validity import find_mask_staleness, reject_stale
from app.procedures import checkpoints
from app.procedures.acquisition.bench_state import restore_bench
from app.procedures.acquisition.fault_messages import NoLightError
from app.procedures.acquisition.frame_source import FrameSource, StackAcquirer
from app.procedures.events import Monitor, Played
from app.procedures.projection.bench_system import compute_intensities
from app.procedures.projection.playlist import PlaylistItem, load_playlist
from app.procedures.results import PlayResult
from app.procedures.validation.fiber import MAX_CORRELATION_DROP, measure_validation, store_validation
from drivers.bench.base import Bench
from drivers.types import Real
from models.core.metrics import compute_pearson
from models.fiber.base import GridModel

RATE_RANGE_HZ = (0.01, 1000.0)
EVENT_INTERVAL_S = 0.03  # the minimum time between two batches of scored frames, each with one Played event
MIN_BRIGHTNESS = 0.2  # of the calibration's; assumed when testing for dark frames, as playback measures no gain


class FrameScorer:
    """Scores played frames in batches on `executor`, so that the next masks do not wait for it."""

    def __init__(self, model: GridModel, min_brightness: float, monitor: Monitor, executor: Executor) -> None:
        """`min_brightness` is the bench's lowest expected intensity, relative to the Model's."""
        self._model, self._min_brightness, self._monitor, self._executor = model, min_brightness, monitor, executor
        self._queued: list[tuple[PlaylistItem, Real, float]] = []
        self._running: Future[tuple[float, Played]] | None = None
        self._correlation_sum = self._last_batch_s = 0.0

    def add_frame(self, item: PlaylistItem, frame: Real, dose: float, deadline_s: float) -> None:
        """Queue the (H, W) `frame` of `item`, and emit a batch that is scored by `time.monotonic()` = `deadline_s`.

        It blocks longer only if the previous batch is unfinished. Raises NoLightError if a scored frame is dark.
        """
        self._queued.append((item, frame, dose))
        if time.monotonic() - self._last_batch_s >= EVENT_INTERVAL_S:
            self._collect_batch()
            self._submit_batch()
        if self._running and wait([self._running], max(deadline_s - time.monotonic(), 0)).done:
            self._collect_batch()

    def compute_correlation_sum(self) -> float:
        """Score the remaining frames, and return the sum of all frames' correlations with their targets."""
        self._collect_batch()
        if self._queued:
            self._submit_batch()
            self._collect_batch()
        return self._correlation_sum

    def _submit_batch(self) -> None:
        self._running = self._executor.submit(self._score_batch, self._queued)
        self._queued, self._last_batch_s = [], time.monotonic()

    def _collect_batch(self) -> None:
        if self._running:
            (correlation_sum, event), self._running = self._running.result(), None
            self._correlation_sum += correlation_sum
            self._monitor.emit(event)

    def _score_batch(self, batch: list[tuple[PlaylistItem, Real, float]]) -> tuple[float, Played]:
        """Return the sum of the correlations in `batch`, and the event of its last frame."""
        model, (items, counts, doses) = self._model, zip(*batch, strict=True)
        frames = model.interpolate_bad_pixels(torch.from_numpy(np.stack(counts)).to(model.compute.device))
        intensities = compute_intensities(model, frames, self._min_brightness * torch.tensor(doses, device="cpu"))
        if not (intensities >= torch.stack([item.min_intensity for item in items])).all():
            raise NoLightError
        frames, targets, last = frames.cpu(), np.stack([item.read_target() for item in items]), items[-1]
        correlations = compute_pearson(frames, torch.from_numpy(targets)).tolist()
        event = Played(last.index, targets[-1], last.mask.copy(), frames[-1].numpy(), correlations[-1])
        return sum(correlations), event


def play_stored_masks(
    bench: Bench,
    reader: RunReader,
    config: Config,
    step_number: int | None,
    round: int | None,
    targets: Sequence[int] | None,
    rate_hz: float,
    repeats: int | None,
    monitor: Monitor,
) -> PlayResult:
    """Play the masks of `targets` at `rate_hz`, `repeats` times, or until stopped if that is None.

    `step_number`, `round` and `targets` default to the latest step, its best round and all its targets. Raises LabError
    for an argument out of range, and MovedError if the masks are stale.
    """
    step, result = reader.get_mask_step(step_number)
    round_count = len(result.rounds) if isinstance(result, ControlResult) else 1
    round = result.round if round is None else round
    targets = range(result.targets) if targets is None else targets
    if not 1 <= round <= round_count:
        raise LabError(f"Step {step.number} has no round {round}: it has {round_count}.")
    if not targets or not all(0 <= index < result.targets for index in targets):
        raise LabError(f"The targets of step {step.number} are numbered 0 to {result.targets - 1}.")
    if not RATE_RANGE_HZ[0] <= rate_hz <= RATE_RANGE_HZ[1]:
        raise LabError(f"The rate must be {RATE_RANGE_HZ[0]:g} to {RATE_RANGE_HZ[1]:g} masks a second, got {rate_hz}.")
    if repeats is not None and not 1 <= repeats <= 10**9:
        raise LabError(f"repeats must be 1 or more, and at most {10**9:,}, got {repeats}.")
    _, model, _ = loaded = checkpoints.load_calibrated_model(run := reader.run, config)
    gain, warnings = restore_bench(bench, run).gain, []

    def validate_fiber() -> str | None:
        """Validate the fiber, and return why the masks are stale, if they are."""
        acquirer = StackAcquirer(bench, monitor, tuple(model.binning.bad_pixels.shape), gain)
        validation, _ = measure_validation(bench, run, "play", loaded, acquirer, monitor)
        warnings.extend(store_validation(run, validation))
        return find_mask_staleness(run, step)

    if find_mask_staleness(run, step):  # the fiber may have returned to its earlier state
        reject_stale(validate_fiber())

    source = FrameSource(bench, Monitor(), tuple(model.binning.bad_pixels.shape))
    playlist = load_playlist(bench, reader, model, step, round, targets, gain, monitor)
    played_count = 0
    with ThreadPoolExecutor(1) as executor:
        scorer = FrameScorer(model, MIN_BRIGHTNESS * gain, monitor, executor)
        deadline_s, start_s = time.monotonic(), time.perf_counter()
        for item in chain.from_iterable(repeat(playlist) if repeats is None else repeat(playlist, repeats)):
            monitor.report_progress("Playing", played_count / (len(targets) * repeats) if repeats else 0)
            masks = bench.panel.clip_to_displayable(item.mask[None])
            ((frames, doses),) = source.stream_frames(masks, np.array([item.exposure]), lambda _: None)
            played_count, deadline_s = played_count + 1, max(deadline_s + 1 / rate_hz, time.monotonic())
            scorer.add_frame(item, frames[0], float(doses[0]), deadline_s)
            monitor.wait_until(deadline_s)
        achieved_rate_hz = played_count / (time.perf_counter() - start_s)
        correlation = scorer.compute_correlation_sum() / played_count
    score_type = "measured" if isinstance(result, ControlResult) else "predicted"
    original = float(reader.scores(step, round)[f"{score_type}_correlation"][list(targets)].mean())
    if correlation < original - MAX_CORRELATION_DROP:
        cause = validate_fiber() or "The fiber has not moved by enough to explain that. Run control again."
        warnings.append(f"These masks had a {score_type} r of {original:.3f} when they were found. {cause}")
    return PlayResult(
        emulated=bench.is_emulated,
        step=step.number,
        round=round,
        shown=played_count,
        rate_hz=achieved_rate_hz,
        measured_correlation=correlation,
        warnings=warnings,
    )
