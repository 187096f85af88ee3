"""Build the data of a retina step from a recording or an emulated retina: the spiking system and the clip stores."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from app.config.schema import RetinaSettings
from app.files import resource_limits
from app.files.retina.clip_store import ClipStore, create_record_dtype
from app.files.retina.movie_stream import Movie, RetinaRecording
from app.files.runs.retina_results import ProxyFit
from app.procedures.events import Monitor
from drivers.types import Real, Shape
from models.core.compute import ComputeContext, ProgressCallback
from models.retina import metrics
from models.retina.clips import CLIP_BIN_COUNT, CLIP_FRAME_COUNT, HISTORY_FRAME_COUNT, limit_shape, resample_frames
from models.retina.layers import NETWORK_PRESETS
from models.retina.proxy import RetinaProxy
from models.retina.trainer import ClipTrainer
from models.retina.vae import COLD_START_STEP_FACTOR

CLIP_BATCH_SIZE = 4
MAX_UNSCALED_SIDE_PX = 64  # larger held-out frames are stored at twice the networks' resolution
PROXY_STEP_FACTOR = 2 * COLD_START_STEP_FACTOR  # proxy training steps per Model step (K1)
ClipBatch = tuple[Real, Real]  # the frames and the spikes of several clips


class SpikingSystem(Protocol):
    """A retina as an experiment observes it: spike counts only, never the underlying rates."""

    shape: Shape

    def present_movies(self, movies: Real, trial_count: int = 1) -> Real:
        """Return the (trial_count, B, CLIP_BIN_COUNT, cells) spike counts of independent trials.

        `movies` are (B, CLIP_FRAME_COUNT, H, W), in [0, 1].
        """


class ProxySystem:
    """A `SpikingSystem` that draws Poisson spikes from a trained `RetinaProxy`."""

    def __init__(self, proxy: RetinaProxy, trainer: ClipTrainer) -> None:
        self.proxy, self.shape, self._trainer = proxy, trainer.clips.shape, trainer

    def present_movies(self, movies: Real, trial_count: int = 1) -> Real:
        rates = self.proxy(self._trainer.to_tensor(movies)).cpu().numpy()
        return self._trainer.rng.poisson(rates, (trial_count, *rates.shape)).astype(np.float32)

    def evaluate_fit(self, held_out: ClipStore, progress: ProgressCallback) -> ProxyFit:
        """Correlate the proxy and each of its components with the recorded spikes of `held_out`."""
        batches = []
        for frames, spikes in iter_clip_batches(held_out, progress):
            components = self.proxy.predict_components(self._trainer.to_tensor(resample_frames(frames, self.shape)))
            mixture = self.proxy.mix_rates(*components)
            batches.append([spikes, *(values.cpu().numpy() for values in (mixture, *components))])
        spikes, *rates = np.concatenate(batches, 1)
        mixed, cnn, ln = (metrics.compute_mean_correlation(metrics.compute_moments(values, spikes)) for values in rates)
        chance = metrics.estimate_chance_correlation(rates[0], spikes)
        return ProxyFit(correlation=mixed, cnn_correlation=cnn, linear_nonlinear_correlation=ln, chance=chance)


@dataclass(frozen=True)
class RetinaDataset:
    """The system to control, its clips, and the proxy's scores if the system is a proxy."""

    retina: SpikingSystem
    training: ClipStore  # at the networks' resolution
    held_out: ClipStore  # consecutive clips
    proxy_fit: ProxyFit | None


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, because NumPy's and torch's busy-waiting thread pools would compete."""
    with threadpool_limits(1, "blas"):
        yield


def iter_clip_batches(store: ClipStore, progress: ProgressCallback, count: int | None = None) -> Iterator[ClipBatch]:
    """Yield batches of frames and spikes from the first `count` clips of `store`, or from all if it is None."""
    indices = range(len(store))[:count]
    for start in indices[::CLIP_BATCH_SIZE]:
        progress(start / len(indices))
        yield store.read_clips(indices[start : start + CLIP_BATCH_SIZE])


def iter_normalized_frames(movie: Movie, value_range: tuple[float, float], shape: Shape) -> Iterator[Real]:
    """Yield the frames of `movie` in blocks, resampled to `shape`, with `value_range` mapped to [0, 1]."""
    for block in movie.iter_blocks():
        low, high = value_range
        frames = np.subtract(block, low, dtype=np.result_type(block, np.float32)) / (high - low)
        yield resample_frames(frames.astype(np.float32, copy=False), shape)


def require_clip_disk_space(path: Path, recording: RetinaRecording, settings: RetinaSettings, with_proxy: bool) -> None:
    """Raise LabError if the directory `path` lacks the disk space for the clip stores of all rounds."""
    clip_count = len(recording.training.frame_range) // CLIP_BIN_COUNT
    grid = limit_shape(recording.training.shape, NETWORK_PRESETS[settings.preset].max_side_px)
    copies = max(4, 1 + settings.rounds) / 3 if with_proxy else 1 + settings.rounds
    required_bytes = copies * clip_count * create_record_dtype(grid, recording.training.cell_count).itemsize
    resource_limits.check_disk_space(path, required_bytes, "The working copy of the movies")


@contextmanager
def open_dataset(
    directory: Path,
    recording: RetinaRecording,
    retina: SpikingSystem | None,
    with_proxy: bool,
    settings: RetinaSettings,
    compute: ComputeContext,
    monitor: Monitor,
) -> Iterator[RetinaDataset]:
    """Write `recording` to temporary clip stores in `directory`, and yield the dataset.

    `retina` generates the spikes of movies that have none. If it is None or `with_proxy` is set, a proxy is trained on
    all training clips and becomes the system, and a random third of those clips trains the Model and the Actor.
    """
    preset, shape = NETWORK_PRESETS[settings.preset], recording.training.shape
    grid = limit_shape(shape, preset.max_side_px)
    max_side = max(MAX_UNSCALED_SIDE_PX, 2 * preset.max_side_px)
    held_out_shape = shape if max(shape) <= max_side else (2 * grid[0], 2 * grid[1])
    stage = "Showing the movies to the emulated retina" if retina else "Reading the recording"

    def write_clips(movie: Movie, shape: Shape, stack: ExitStack, stage: str) -> ClipStore:
        store = None
        for frames, spikes in iter_movie_clips(movie, recording.value_range, retina.shape if retina else shape):
            spikes = retina.present_movies(frames)[0] if retina else spikes
            store = store or stack.enter_context(ClipStore.open_temporary(directory, shape, spikes.shape[2]))
            store.add_clips(resample_frames(frames, shape), spikes)
            monitor.report_progress(stage, len(store) * CLIP_BIN_COUNT / len(movie.frame_range))
        assert store
        return store

    with ExitStack() as stack:
        held_out = write_clips(recording.held_out, held_out_shape, stack, "Preparing the held-out movie")
        if retina and not with_proxy:
            yield RetinaDataset(retina, write_clips(recording.training, grid, stack, stage), held_out, None)
            return
        with ExitStack() as proxy_stack:
            all_clips = write_clips(recording.training, grid, proxy_stack, stage)
            progress = monitor.create_progress_callback("Fitting the proxy")
            trainer = ClipTrainer(all_clips, preset, compute, [settings.seed, 1], progress)
            proxy = RetinaProxy.from_training(trainer, PROXY_STEP_FACTOR * settings.model_steps, progress)
            system = ProxySystem(proxy, trainer)
            training = stack.enter_context(ClipStore.open_temporary(directory, grid, all_clips.cell_count))
            for index in sorted(trainer.rng.choice(len(all_clips), max(len(all_clips) // 3, 2), replace=False)):
                training.add_clips(*all_clips.read_clips([index]))
                monitor.raise_if_stopped()
        fit = system.evaluate_fit(held_out, monitor.create_progress_callback("Testing the proxy"))
        yield RetinaDataset(system, training, held_out, fit)


def iter_movie_clips(movie: Movie, value_range: tuple[float, float], shape: Shape) -> Iterator[ClipBatch]:
    """Yield the clips of `movie` in order, in small batches of frames in [0, 1] and their spike counts."""
    starts, buffered, buffer_start = deque(movie.list_clip_starts()), list[Real](), movie.frame_range.start
    spikes = np.zeros((movie.frame_range.stop, 0)) if movie.spikes is None else movie.spikes
    for block in iter_normalized_frames(movie, value_range, shape):
        buffered.append(block)
        if (stop := buffer_start + sum(map(len, buffered))) < buffer_start + CLIP_FRAME_COUNT:
            continue
        frames, complete_starts = np.concatenate(buffered).clip(0, 1), []
        while starts and starts[0] + CLIP_FRAME_COUNT <= stop:
            complete_starts.append(starts.popleft())
        if complete_starts:
            clips = [frames[start - buffer_start :][:CLIP_FRAME_COUNT] for start in complete_starts]
            counts = [spikes[start + HISTORY_FRAME_COUNT : start + CLIP_FRAME_COUNT] for start in complete_starts]
            yield np.stack(clips), np.stack(counts)
        if not starts:
            return
        buffered, buffer_start = [frames[starts[0] - buffer_start :]], min(starts[0], stop)
