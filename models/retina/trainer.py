"""Training of the retina networks in bounded memory, with the Poisson loss and validation-based weight selection."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from models.core.compute import ComputeContext, ProgressCallback
from models.core.training import minimize_loss
from models.retina.clips import CLIP_FRAME_COUNT, ClipSource, FloatArray
from models.retina.layers import MovieStatistics, NetworkPreset

ModuleT = TypeVar("ModuleT", bound=nn.Module)
ClipLoss = Callable[[Tensor, Tensor], Tensor]  # (movies, spikes) -> mean loss over the clips
Seed = Sequence[int]  # the entropy of a NumPy generator
MAX_LOG_RATE = 8.0


@dataclass(frozen=True)
class ClipTrainingOptions:
    """Limits of `ClipTrainer`. All are empirical."""

    max_gradient_norm: float = 0.1
    max_epochs: int = 40  # ends the training on a short recording early
    max_statistics_clips: int = 400  # clips from which the movie statistics are computed
    max_statistics_stride: int = 5  # frame stride at that clip count; it is smaller for fewer clips
    validation_count: int = 10  # validations per fit
    max_validation_clips: int = 32


OPTIONS = ClipTrainingOptions()


def compute_poisson_nll(log_rates: Tensor, spikes: Tensor) -> Tensor:
    """Return each bin's negative Poisson log-likelihood up to a constant: the paper's Eq. 4 with its sign corrected.

    Above MAX_LOG_RATE the exponential continues linearly.
    """
    return log_rates.clamp(max=MAX_LOG_RATE).exp() * (1 + (log_rates - MAX_LOG_RATE).relu()) - spikes * log_rates


def select_evenly(indices: Sequence[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced items of `indices`."""
    count = min(max_count, len(indices))
    return [indices[position * len(indices) // count] for position in range(count)]


class ClipTrainer:
    """Trains networks on a store of clips, with only one batch in memory at a time."""

    def __init__(
        self, clips: ClipSource, preset: NetworkPreset, compute: ComputeContext, seed: Seed, progress: ProgressCallback
    ) -> None:
        self.clips, self.preset, self.compute = clips, preset, compute
        self.rng = np.random.default_rng(seed)
        self.original_indices = range(len(clips))  # each round appends their reduced copies in the same order
        validation_size = min(OPTIONS.max_validation_clips, max(len(clips) // 10, 1))
        self.validation_indices = select_evenly(self.original_indices, validation_size)  # excluded from all training
        self.statistics = self._compute_statistics(progress)

    def build_network(self, factory: Callable[[], ModuleT]) -> ModuleT:
        """Call `factory` on the CPU, so that a seed gives the same weights on every device, and move the result."""
        with torch.device("cpu"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(self.rng.integers(2**32)))
            return factory().to(self.compute.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    def to_tensor(self, values: FloatArray) -> Tensor:
        """Return `values` as a tensor on the compute device."""
        return torch.from_numpy(values).to(self.compute.device)

    def split_batch(self, count: int, is_narrow: bool = False) -> list[slice]:
        """Split `count` clips into slices that suit the device. `is_narrow` networks have no wide convolutions."""
        height, width = self.clips.shape
        channel_count = 4 if is_narrow else self.preset.channel_counts[0] // 2
        values_per_frame = height * width * channel_count + 4 * self.clips.cell_count
        return self.compute.split_rows(count, CLIP_FRAME_COUNT * values_per_frame)

    def iter_batches(self, indices: Sequence[int], is_narrow: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the movies and the spike counts of the clips at `indices`, as tensors on the compute device."""
        for rows in self.split_batch(len(indices), is_narrow):
            frames, spikes = self.clips.read_clips(indices[rows])
            yield self.to_tensor(frames), self.to_tensor(spikes)

    def train_network(
        self,
        network: nn.Module,
        loss: ClipLoss,
        indices: Sequence[int],
        steps: int,
        progress: ProgressCallback,
        learning_rate: float | None = None,
        is_narrow: bool = False,
    ) -> None:
        """Minimize `loss` over the clips at `indices`, for at most `steps` steps. The preset sets the default rate.

        The validation clips and their reduced copies are excluded from training. `network` ends in evaluation mode,
        with the weights that had the lowest validation loss, which may be the initial ones.
        """
        offsets = range(0, max(indices) + 1, len(self.original_indices))
        validation = [offset + index for offset in offsets for index in self.validation_indices]
        training = sorted(set(indices) - set(validation))
        validation = select_evenly(validation, OPTIONS.max_validation_clips)
        batch_size = min(self.preset.batch_size, len(training))
        steps = min(steps, OPTIONS.max_epochs * len(training) // batch_size)
        order = np.concatenate([self.rng.permutation(training) for _ in range(steps * batch_size // len(training) + 1)])
        weights = list(network.parameters())
        best_weights, best_loss = [weight.detach().clone() for weight in weights], weights[0].new_full((), torch.inf)

        def iter_losses(clip_indices: Sequence[int]) -> Iterator[Tensor]:
            for movies, spikes in self.iter_batches(clip_indices, is_narrow):
                yield loss(movies, spikes) * len(movies) / len(clip_indices)
                progress()

        @torch.no_grad()
        def validate() -> None:
            network.eval()
            validation_loss = torch.stack(list(iter_losses(validation))).sum()
            for best_weight, weight in zip(best_weights, weights, strict=True):
                best_weight.copy_(torch.where(validation_loss < best_loss, weight, best_weight))
            best_loss.copy_(torch.fmin(validation_loss, best_loss))
            progress(None, validation_loss)

        def report_progress(done: float | None = None, loss: Tensor | None = None) -> None:
            # The batch loss is not reported: it depends more on the clips than on the fit.
            progress(done and 0.98 * done)

        def iter_step_losses(step: int) -> Iterator[Tensor]:
            if step % max(steps // OPTIONS.validation_count, 4 * len(validation) // batch_size, 1) == 0:
                validate()
            network.train()
            return iter_losses(order[step * batch_size : (step + 1) * batch_size].tolist())

        if steps:
            rate, max_norm = learning_rate or self.preset.learning_rate, OPTIONS.max_gradient_norm
            minimize_loss(weights, rate, steps, iter_step_losses, report_progress, max_gradient_norm=max_norm)
            validate()
            with torch.no_grad():
                for weight, best_weight in zip(weights, best_weights, strict=True):
                    weight.copy_(best_weight)
        network.eval()
        progress(1.0)

    def _compute_statistics(self, progress: ProgressCallback) -> MovieStatistics:
        """Return the statistics of the original clips on the CPU, where the networks are built."""
        (height, width), device = self.clips.shape, self.compute.device
        total, products = torch.zeros(height * width, device=device), torch.zeros(2 * [height * width], device=device)
        mean_spikes, max_spikes = (torch.zeros(self.clips.cell_count, device=device) for _ in range(2))
        indices, count, center = select_evenly(self.original_indices, OPTIONS.max_statistics_clips), 0, None
        stride = -(-OPTIONS.max_statistics_stride * len(indices) // OPTIONS.max_statistics_clips)
        for movies, spikes in self.iter_batches(indices, is_narrow=True):
            frames = movies[:, ::stride].flatten(2).flatten(0, 1)
            # Centering keeps a low-contrast movie from being lost to rounding.
            center = frames.mean() if center is None else center
            frames = frames - center
            total, count = total + frames.sum(0), count + len(frames)
            products.addmm_(frames.T, frames)
            mean_spikes = mean_spikes + spikes.mean(1).sum(0) / len(indices)
            max_spikes = max_spikes.maximum(spikes.amax((0, 1)))
            progress()
        assert center is not None
        mean = total / count
        statistics = mean + center, products / count - mean.outer(mean), mean_spikes, max_spikes
        return MovieStatistics((height, width), *(tensor.cpu() for tensor in statistics))
