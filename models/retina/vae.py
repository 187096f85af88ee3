"""The Model and the Actor of the retina task.

Model   frame → FrameEncoder → z → FrameDecoder → Readout → firing rate of each cell
Actor   frame → FrameEncoder → bottleneck → FrameDecoder → reduced frame
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from models.core.compute import ProgressCallback, scale_progress
from models.retina.clips import CLIP_FRAME_COUNT, FloatArray
from models.retina.layers import FrameDecoder, FrameEncoder, MovieStatistics, NetworkPreset, Readout
from models.retina.subspace import LinearCodes
from models.retina.trainer import MAX_LOG_RATE, ClipTrainer, compute_poisson_nll

LIKELIHOOD_WEIGHT = 400  # weight of the mean Poisson loss per bin, relative to the mean KL term per latent
INITIAL_LOG_VARIANCE = -6.0  # of q(z | frame)
# For training the readout alone: the learning rate, and its steps per Model step (K1).
READOUT_LEARNING_RATE, COLD_START_STEP_FACTOR = 6e-3, 9


@dataclass(frozen=True)
class ClipResponses:
    """Clips that were presented to the retina, and the spike counts that they evoked."""

    frames: FloatArray  # (B, CLIP_FRAME_COUNT, h, w), at the networks' resolution
    spikes: FloatArray  # (B, CLIP_BIN_COUNT, cells)


def fit_readout(trainer: ClipTrainer, readout: Readout, steps: int, progress: ProgressCallback) -> None:
    """Train `readout` directly on the original frames, for `steps` steps."""

    def compute_loss(movies: Tensor, spikes: Tensor) -> Tensor:
        return compute_poisson_nll(readout(movies), spikes).mean()

    indices = trainer.original_indices
    trainer.train_network(readout, compute_loss, indices, steps, progress, READOUT_LEARNING_RATE, is_narrow=True)


class RetinaNetworks(nn.Module):
    """The encoder, decoder and readout of the Model."""

    def __init__(self, statistics: MovieStatistics, preset: NetworkPreset, latent_size: int, has_bypass: bool) -> None:
        super().__init__()
        self.encoder = FrameEncoder(statistics, preset.channel_counts, 2 * latent_size, has_bypass)
        self.decoder = FrameDecoder(statistics, preset.channel_counts, latent_size, has_bypass)
        self.readout = Readout(statistics)

    def encode(self, movies: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of q(z | frame), each (B, T, latent_size)."""
        mean, log_variance = self.encoder(movies).chunk(2, -1)
        return mean, (log_variance + INITIAL_LOG_VARIANCE).clamp(max=4)

    def forward(self, movies: Tensor) -> Tensor:
        """Return the log rates for `movies`, with z at its mean."""
        log_rates: Tensor = self.readout(self.decoder(self.encode(movies)[0]))
        return log_rates


class RetinaVAE:
    """The Model: a variational autoencoder that predicts spike counts from movies."""

    def __init__(self, trainer: ClipTrainer, latent_size: int, linear_codes: LinearCodes | None) -> None:
        """With `linear_codes`, the networks have linear bypasses, which the first `fit` initializes."""
        self.trainer, self.linear_codes, self._latent_size = trainer, linear_codes, latent_size
        self._is_cold_start = linear_codes is not None
        statistics, preset, has_bypass = trainer.statistics, trainer.preset, self._is_cold_start
        self.networks = trainer.build_network(lambda: RetinaNetworks(statistics, preset, latent_size, has_bypass))

    def add_samples(self, samples: ClipResponses) -> None:
        """Append `samples` to the training clips."""
        self.trainer.clips.add_clips(samples.frames, samples.spikes)

    def fit(self, steps: int, progress: ProgressCallback) -> None:
        """Minimize the negative ELBO of Eq. 2, with the likelihood of Eq. 4, divided by LIKELIHOOD_WEIGHT."""
        trainer, networks = self.trainer, self.networks
        if self._is_cold_start and self.linear_codes:
            fit_readout(trainer, networks.readout, COLD_START_STEP_FACTOR * steps, scale_progress(progress, 0, 0.7))
            self.linear_codes.estimate_fisher_axes(networks.readout, progress)
            analysis, synthesis = self.linear_codes.compute_fisher_code(self._latent_size)
            networks.encoder.set_bypass(analysis)
            networks.decoder.set_bypass(synthesis)
            self._is_cold_start, progress = False, scale_progress(progress, 0.7, 1)

        def compute_loss(movies: Tensor, spikes: Tensor) -> Tensor:
            if not networks.training:
                return compute_poisson_nll(networks(movies), spikes).mean()
            mean, log_variance = networks.encode(movies)
            log_rates = networks.readout(networks.decoder(self._sample(mean, log_variance)))
            divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
            return compute_poisson_nll(log_rates, spikes).mean() + divergence / LIKELIHOOD_WEIGHT

        trainer.train_network(networks, compute_loss, range(len(trainer.clips)), steps, progress)

    @torch.no_grad()
    def predict_rates(self, movies: Tensor) -> Tensor:
        """Return the (B, T − HISTORY_FRAME_COUNT, cells) expected spike counts for `movies`."""
        log_rates: Tensor = self.networks(movies)
        return log_rates.clamp(max=MAX_LOG_RATE).exp()

    @torch.no_grad()
    def sample_latents(self, frames: Tensor) -> Tensor:
        """Return one sample of z for each of the `frames` (K, h, w), shape (K, latent_size)."""
        return self._sample(*self.networks.encode(frames[None]))[0]

    def _sample(self, mean: Tensor, log_variance: Tensor) -> Tensor:
        noise = self.trainer.to_tensor(self.trainer.rng.standard_normal(mean.shape, "f4"))
        return mean + (log_variance / 2).exp() * noise


class FrameReducer(nn.Module):
    """The Actor's network: an autoencoder with a bottleneck of `code_size` values per frame."""

    def __init__(self, statistics: MovieStatistics, preset: NetworkPreset, code_size: int, has_bypass: bool) -> None:
        super().__init__()
        self.code_size = code_size
        self.encoder = FrameEncoder(statistics, preset.channel_counts, code_size, has_bypass)
        self.decoder = FrameDecoder(statistics, preset.channel_counts, code_size, has_bypass)

    @staticmethod
    def from_pca(trainer: ClipTrainer, code_size: int, linear_codes: LinearCodes | None) -> "FrameReducer":
        """Build a reducer that is initialized as PCA, or randomly and without bypasses if `linear_codes` is None."""
        has_bypass = linear_codes is not None
        reducer = trainer.build_network(lambda: FrameReducer(trainer.statistics, trainer.preset, code_size, has_bypass))
        if linear_codes:
            reducer.set_bypass(*linear_codes.compute_pca_code(code_size))
        return reducer

    @staticmethod
    def from_state(state: dict[str, Tensor], preset: NetworkPreset) -> "FrameReducer":
        """Restore a reducer from its `state` dictionary, which also determines the frame shape and the code size."""
        mean, code_size = state["encoder.standardised.mean"], state["decoder.dense.weight"].shape[1]
        placeholder = MovieStatistics((mean.shape[0], mean.shape[1]), mean.flatten(), mean.new_ones(1, 1), mean, mean)
        reducer = FrameReducer(placeholder, preset, code_size, "encoder.bypass" in state)
        reducer.load_state_dict(state)
        return reducer.to(mean.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    def forward(self, movies: Tensor) -> Tensor:
        reduced: Tensor = self.decoder(self.encoder(movies))
        return reduced

    def set_bypass(self, analysis: Tensor, synthesis: Tensor) -> None:
        """Set the linear bypasses to `analysis` (P, k) and `synthesis` (k, P)."""
        self.encoder.set_bypass(analysis)
        self.decoder.set_bypass(synthesis)


class RetinaActor:
    """The Actor. Its `targets` are indices of original clips, and the inputs that it computes are their codes."""

    def __init__(self, model: RetinaVAE, code_size: int) -> None:
        self.reducer, self._is_cold_start = FrameReducer.from_pca(model.trainer, code_size, model.linear_codes), True

    def fit(self, model: RetinaVAE, targets: Tensor, steps: int, progress: ProgressCallback) -> None:
        """Minimize the Poisson loss of the original spikes under the rates that `model` predicts for reduced movies."""
        if self._is_cold_start and model.linear_codes:
            self.reducer.set_bypass(*model.linear_codes.compute_fisher_code(self.reducer.code_size))
        self._is_cold_start = False

        def compute_loss(movies: Tensor, spikes: Tensor) -> Tensor:
            return compute_poisson_nll(model.networks(self.reducer(movies)), spikes).mean()

        model.networks.requires_grad_(False)
        try:
            model.trainer.train_network(self.reducer, compute_loss, targets.tolist(), steps, progress)
        finally:
            model.networks.requires_grad_(True)

    @torch.no_grad()
    def compute_inputs(self, model: RetinaVAE, targets: Tensor, progress: ProgressCallback) -> Tensor:
        """Return the (len(`targets`), CLIP_FRAME_COUNT, code_size) codes of the target clips."""
        codes = torch.empty(len(targets), CLIP_FRAME_COUNT, self.reducer.code_size, device=model.trainer.compute.device)
        offset = 0
        for movies, _ in model.trainer.iter_batches(targets.tolist()):
            codes[offset : (offset := offset + len(movies))] = self.reducer.encoder(movies)
            progress(offset / len(targets))
        return codes
