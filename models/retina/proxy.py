"""A proxy model that replaces a recorded retina in closed-loop experiments, and its linear-nonlinear (LN) component."""

import torch
from torch import Tensor, nn

from models.core.compute import ProgressCallback, scale_progress
from models.retina import layers
from models.retina.trainer import ClipTrainer, compute_poisson_nll
from models.retina.vae import fit_readout

FILTER_RANK, LN_LEARNING_RATE = 2, 3e-2
SPARSITY_WEIGHT = 4e-3  # L1 penalty on a spatial filter, relative to its cell's spike noise; empirical
MIXING_WEIGHT_COUNT = 11  # candidate weights of the CNN, from 0 to 1


class LinearNonlinear(nn.Module):
    """rate = scale · softplus(filter * movie + bias). Each cell's filter has FILTER_RANK space-time separable terms."""

    def __init__(self, statistics: layers.MovieStatistics) -> None:
        super().__init__()
        cell_count = len(statistics.mean_spikes)
        self.standardised = layers.Standardization(statistics)
        self.spatial = nn.Parameter(torch.zeros(len(statistics.mean), cell_count * FILTER_RANK))
        self.temporal = nn.Parameter(layers.create_biphasic_filters(2 * FILTER_RANK)[::2].repeat(cell_count, 1) * 5)
        self.bias = nn.Parameter(torch.zeros(cell_count))
        self.log_scale = nn.Parameter(statistics.mean_spikes.add(1e-4).log())

    def forward(self, movies: Tensor) -> Tensor:
        """Return the (B, T − HISTORY_FRAME_COUNT, cells) log rates for `movies`."""
        signals = self.standardised(movies).flatten(2) @ (self.spatial / len(self.spatial) ** 0.5)
        terms = layers.apply_causal_filters(signals.permute(2, 1, 0)[:, None], self.temporal / 5)[:, 0]
        drive = terms.unflatten(0, (-1, FILTER_RANK)).sum(1).permute(2, 1, 0) + self.bias
        return (nn.functional.softplus(drive) + 1e-6).log() + self.log_scale

    def fit(self, trainer: ClipTrainer, steps: int, progress: ProgressCallback) -> None:
        """Train on the original clips for `steps` steps, with an L1 penalty on the spatial filters."""
        noise = trainer.statistics.mean_spikes.sqrt().repeat_interleave(FILTER_RANK).to(self.spatial.device)
        penalty = SPARSITY_WEIGHT * noise / (len(self.bias) * len(self.spatial) ** 0.5)

        def compute_loss(movies: Tensor, spikes: Tensor) -> Tensor:
            loss = compute_poisson_nll(self(movies), spikes).mean()
            return loss + (penalty * self.spatial.abs()).sum() if self.training else loss

        indices = trainer.original_indices
        trainer.train_network(self, compute_loss, indices, steps, progress, LN_LEARNING_RATE, is_narrow=True)


class RetinaProxy(nn.Module):
    """A per-cell mixture of a CNN (the `Readout`, applied directly to the frames) and an LN model."""

    share: Tensor  # (cells,) weight of the CNN in the mixture; the name is a checkpoint key
    most: Tensor  # (cells,) log of the largest observed count; the name is a checkpoint key

    def __init__(self, statistics: layers.MovieStatistics) -> None:
        super().__init__()
        self.cnn, self.ln = layers.Readout(statistics), LinearNonlinear(statistics)
        self.register_buffer("share", torch.ones_like(statistics.mean_spikes))
        self.register_buffer("most", statistics.max_spikes.clamp(min=1e-4).log())  # bounds the exponential output

    @staticmethod
    def from_training(trainer: ClipTrainer, steps: int, progress: ProgressCallback) -> "RetinaProxy":
        """Train both components for `steps` steps each, then fit the mixture on the validation clips."""
        proxy = trainer.build_network(lambda: RetinaProxy(trainer.statistics))
        fit_readout(trainer, proxy.cnn, steps, scale_progress(progress, 0, 0.8))
        proxy.ln.fit(trainer, steps, scale_progress(progress, 0.8, 1))
        proxy._fit_mixing_weights(trainer)
        return proxy

    @torch.no_grad()
    def predict_components(self, movies: Tensor) -> tuple[Tensor, Tensor]:
        """Return the expected spike counts of the CNN and of the LN model."""
        return self.cnn(movies).minimum(self.most).exp(), self.ln(movies).minimum(self.most).exp()

    def forward(self, movies: Tensor) -> Tensor:
        """Return the (B, T − HISTORY_FRAME_COUNT, cells) expected spike counts for `movies`."""
        return self.mix_rates(*self.predict_components(movies))

    def mix_rates(self, cnn: Tensor, ln: Tensor) -> Tensor:
        """Return the per-cell mixture of the rates `cnn` and `ln`."""
        return ln.lerp(cnn, self.share)

    def _fit_mixing_weights(self, trainer: ClipTrainer) -> None:
        weights = torch.linspace(0, 1, MIXING_WEIGHT_COUNT, device=self.share.device)
        losses = weights.new_zeros(MIXING_WEIGHT_COUNT, len(self.share))
        for movies, spikes in trainer.iter_batches(trainer.validation_indices, is_narrow=True):
            cnn, ln = self.predict_components(movies)
            log_rates = (ln.lerp(cnn, weights[:, None, None, None]) + 1e-12).log()
            losses += compute_poisson_nll(log_rates, spikes).sum((1, 2))
        self.share = weights[losses.argmin(0)]
