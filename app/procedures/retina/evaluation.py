"""Present reduced movies to the system: training clips for Algorithm 1, and held-out clips for the scores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from app.files.retina.clip_store import ClipStore
from app.procedures.retina.dataset import SpikingSystem, iter_clip_batches
from drivers.types import Real
from models.core.compute import ProgressCallback, scale_progress
from models.retina import metrics
from models.retina.baselines import MovieTransform
from models.retina.clips import HISTORY_FRAME_COUNT, join_clips, resample_frames
from models.retina.metrics import TrialAverage
from models.retina.trainer import ClipTrainer
from models.retina.vae import ClipResponses, FrameReducer, RetinaVAE

PREVIEW_CLIP_COUNT, RASTER_TRIAL_COUNT = 6, 10  # clips stored for the GUI, and trials in their raster plots
LATENT_SAMPLE_COUNT = 240
SCORING_TRIAL_COUNT = 20  # presentations of a movie from which its firing rates are estimated


def record_spikes(retina: SpikingSystem, frames: Real, trial_count: int = 1) -> Real:
    """Resample clips `frames` for `retina`, and return (trial_count, B, CLIP_BIN_COUNT, cells) spike counts."""
    return retina.present_movies(resample_frames(frames, retina.shape), trial_count)


def estimate_rates(retina: SpikingSystem, movies: Iterable[Real]) -> TrialAverage:
    """Present each batch of clips in `movies` SCORING_TRIAL_COUNT times, and return the mean response."""
    return TrialAverage.from_trials(record_spikes(retina, frames, SCORING_TRIAL_COUNT) for frames in movies)


@dataclass(frozen=True)
class ReducedMovieSystem:
    """The System of Algorithm 1. Its inputs are the Actor's codes, which it decodes one batch at a time."""

    retina: SpikingSystem
    reducer: FrameReducer
    trainer: ClipTrainer
    progress: ProgressCallback

    def play(self, inputs: Tensor) -> Iterator[tuple[Tensor, ClipResponses]]:
        """Yield the indices and the responses of each batch of the codes `inputs`."""
        for rows in self.trainer.split_batch(len(inputs)):
            self.progress(rows.start / len(inputs))
            frames = self._decode_frames(inputs[rows])
            indices = torch.arange(rows.start, rows.stop, device="cpu")
            yield indices, ClipResponses(frames, record_spikes(self.retina, frames)[0])

    def score_validation_clips(self, inputs: Tensor) -> float:
        """Correlate the spikes for the reduced validation clips with those for their originals."""
        indices = self.trainer.validation_indices

        def decode_batches() -> Iterator[Real]:
            for rows in self.trainer.split_batch(len(indices)):
                self.progress()
                yield self._decode_frames(inputs[indices[rows]])

        response = estimate_rates(self.retina, decode_batches())
        return response.compute_correlation(self.trainer.clips.read_clips(indices)[1])

    @torch.no_grad()
    def _decode_frames(self, codes: Tensor) -> Real:
        frames: Tensor = self.reducer.decoder(codes)
        return frames.cpu().numpy()


@dataclass(frozen=True)
class ReducedMovie:
    """The held-out movie after reduction by an Actor, with the responses to it."""

    codes: Real  # (T, code_size)
    preview_clips: Real  # the first PREVIEW_CLIP_COUNT clips
    response: TrialAverage  # measured on the system
    predicted_rates: Real  # (clips, CLIP_BIN_COUNT, cells), from the Model


class HeldOutEvaluator:
    """Scores reductions of the held-out movie against the spikes that the original evoked in the system."""

    def __init__(self, store: ClipStore, retina: SpikingSystem, trainer: ClipTrainer, report: ProgressCallback) -> None:
        self.clip_store, self._retina, self._trainer = store, retina, trainer
        batches = iter_clip_batches(store, scale_progress(report, 0, 0.5))
        self.spikes = np.concatenate([record_spikes(retina, frames)[0] for frames, _ in batches])
        # These trials are independent of `spikes`, whose own noise would otherwise raise the ceiling.
        repeats = iter_clip_batches(store, scale_progress(report, 0.5, 1))
        self.response = estimate_rates(retina, (frames for frames, _ in repeats))
        self._sample_stride = max(self.spikes[..., 0].size // LATENT_SAMPLE_COUNT, 1)

    def correlate_rates(self, rates: Real) -> float:
        """Return the mean correlation of `rates` with the spikes for the original movie."""
        return metrics.compute_mean_correlation(metrics.compute_moments(rates, self.spikes))

    @torch.no_grad()
    def score_baseline(self, reduce: MovieTransform, progress: ProgressCallback) -> float:
        """Return the correlation between the responses to the movie with and without the transform `reduce`."""
        reduced = (reduce(movies).cpu().numpy() for movies in self._iter_movies(progress))
        return estimate_rates(self._retina, reduced).compute_correlation(self.spikes)

    def predict_rates(self, model: RetinaVAE, progress: ProgressCallback) -> Real:
        """Return the rates that `model` predicts for the original movie."""
        return np.concatenate([model.predict_rates(movies).cpu().numpy() for movies in self._iter_movies(progress)])

    def sample_frames(self, progress: ProgressCallback) -> Tensor:
        """Return about LATENT_SAMPLE_COUNT evenly spaced original frames, shape (K, h, w)."""
        frames, offset = [], 0
        for movies in self._iter_movies(progress):
            new_frames = movies[:, HISTORY_FRAME_COUNT:].flatten(0, 1)
            frames.append(new_frames[offset :: self._sample_stride].clone())
            offset = (offset - len(new_frames)) % self._sample_stride
        return torch.cat(frames)

    @torch.no_grad()
    def reduce_movie(self, reducer: FrameReducer, model: RetinaVAE, progress: ProgressCallback) -> ReducedMovie:
        """Reduce the movie with `reducer`, and return it with the measured and the predicted responses."""
        codes, previews, predicted = list[Real](), list[Real](), list[Real]()

        def reduce_batches() -> Iterator[Real]:
            for movies in self._iter_movies(progress):
                codes.append((batch_codes := reducer.encoder(movies)).cpu().numpy())
                frames = (reduced := reducer.decoder(batch_codes)).cpu().numpy()
                previews.extend(frames[: PREVIEW_CLIP_COUNT - len(previews)])
                predicted.append(model.predict_rates(reduced).cpu().numpy())
                yield frames

        response = estimate_rates(self._retina, reduce_batches())
        return ReducedMovie(join_clips(np.concatenate(codes)), np.stack(previews), response, np.concatenate(predicted))

    def record_raster_trials(self, clips: Real) -> Real:
        """Return the (RASTER_TRIAL_COUNT, T, cells) spike counts of repeated presentations of `clips`."""
        spikes = record_spikes(self._retina, clips, RASTER_TRIAL_COUNT)
        return spikes.reshape(RASTER_TRIAL_COUNT, -1, self.spikes.shape[2])

    def _iter_movies(self, progress: ProgressCallback) -> Iterator[Tensor]:
        for rows in self._trainer.split_batch(len(self.clip_store)):
            progress(rows.start / len(self.clip_store))
            frames = self.clip_store.read_clips(range(len(self.clip_store))[rows])[0]
            yield self._trainer.to_tensor(resample_frames(frames, self._trainer.clips.shape))
