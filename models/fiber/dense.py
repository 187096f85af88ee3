"""The dense VAE and Actor of Rahmani, Psaltis and Moser's Tables 1 and 2. They assume no optics.

    encoder  mask → 2 · latent        decoder  z → N, sigmoid → P, sigmoid        Actor  target → N, sigmoid

docs/paper-networks.md lists each departure from the paper's text, with its reason.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from models.core.compute import ProgressCallback, sample_normal
from models.core.control_loop import SampleBatch
from models.core.metrics import compute_pearson
from models.core.training import minimize_loss
from models.fiber.base import BinnedBatch, GridModel, ModelSetup
from models.fiber.preprocessing.speckle_statistics import find_core, gather_core_pixels, scatter_to_grid
from models.modulation.encodings import select_encoding


@dataclass(frozen=True)
class DenseOptions:
    """Training constants of the dense networks. Origin: empirical, on the emulator."""

    batch_size: int = 128
    error_weight: float = 1e6  # of a pixel's mean squared error, relative to β times the KL term
    first_fit_factor: int = 4  # steps of the fit to the probes, as a multiple of the paper's K1
    model_rate: float = 0.8  # Adam's learning rate, times the width of the layers' input
    actor_rate: float = 10.0  # likewise
    max_recent_fraction: float = 0.75  # of a batch, that is drawn from about the last two rounds
    probes_per_input: tuple[int, int] = (8, 24)  # with and without a static field to interfere with
    weight_decay: float = 0.2  # of the Model
    warped_fraction: float = 0.5  # of the Actor's batch, whose targets get a random affine transform


OPTIONS = DenseOptions()


def _create_layer(input_size: int, output_size: int, seed: int, device: torch.device, gain: float = 0.6) -> nn.Linear:
    layer = nn.Linear(input_size, output_size, device="meta")
    noise = sample_normal(output_size, input_size, seed=seed, device=device)
    layer.weight = nn.Parameter(noise * gain / input_size**0.5)
    layer.bias = nn.Parameter(torch.zeros(output_size, device=device))
    return layer


class DenseNetworks(nn.Module):
    """The encoder and the decoder. The names of the layers are stored keys."""

    def __init__(self, setup: ModelSetup, pixel_count: int, latent_size: int, seed: int) -> None:
        super().__init__()
        self._encoding, input_count, device = setup.encoding, math.prod(setup.input_shape), setup.compute.device
        self.encoder = _create_layer(input_count * self._encoding.features_per_input, 2 * latent_size, seed, device)
        self.hidden = _create_layer(latent_size, input_count, seed + 1, device)
        self.output = _create_layer(input_count, pixel_count, seed + 2, device)
        self.light = _create_layer(input_count, 1, seed, device, gain=0)  # predicts the log of the total intensity
        self.encoder.weight.data[latent_size:], self.encoder.bias.data[latent_size:] = 0, -6
        self.output.bias.data[:] = -1

    def encode_masks(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of q(z | mask) for (B, N) `masks`."""
        mean, log_variance = self.encoder(self._encoding.to_features(masks)).chunk(2, 1)
        return mean, log_variance

    def decode_latent(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, P) field amplitude over the frame's maximum, and the (B,) log of the total intensity.

        The total is relative to that of a mean probe frame.
        """
        hidden = 2 * self.hidden(z).sigmoid() - 1
        return self.output(hidden).sigmoid(), self.light(hidden.detach())[:, 0]


class DenseVAE(GridModel):
    """The paper's Model: a VAE from masks to frames."""

    MIN_CONVERGED_CORRELATION = 0.1  # need only exceed chance, as training continues on the Actor's masks

    networks: DenseNetworks
    _new_frame_count = 0  # frames since the last fit

    @staticmethod
    def estimate_probe_counts(mode_count: int, input_count: int, is_amplitude: bool) -> tuple[int, int]:
        probe_count = OPTIONS.probes_per_input[0 if select_encoding(is_amplitude).has_static_field else 1] * input_count
        return probe_count, probe_count

    def add_samples(self, samples: SampleBatch) -> None:
        self._new_frame_count += len(samples.inputs)
        self._replay_capacity = max(self._replay_capacity, 8 * self.input_count, 5 * self._new_frame_count)
        super().add_samples(samples)

    @torch.no_grad()
    def predict_frames(self, masks: Tensor) -> Tensor:
        z, _ = self.networks.encode_masks(masks.to(self.compute.device).flatten(1))
        amplitude, log_total = self.networks.decode_latent(z)
        intensity = amplitude.square()
        gain = log_total.exp() * self.envelope.sum() / intensity.sum(1)
        return scatter_to_grid(intensity * gain[:, None], self.core_mask)

    @torch.no_grad()
    def sample_latent(self, data: BinnedBatch) -> Tensor:
        mean, log_variance = self.networks.encode_masks(data.masks.flatten(1))
        return mean + (log_variance / 2).exp() * sample_normal(*mean.shape, seed=len(data), device=mean.device)

    def find_brightest_mask(self) -> Tensor:
        """Return a flat mask, as an aligned fiber accepts a plane wave. The networks cannot find the optimum."""
        return self.envelope.new_full(self.setup.input_shape, self.setup.encoding.unit_value)

    def _fit_probes(
        self, probes: BinnedBatch, seed: int, step_count: int, progress: ProgressCallback, warm: bool
    ) -> None:
        if not warm:
            speckle = self.setup.extract_speckle(probes.frames / probes.exposure[:, None, None])
            self.core_mask, self.envelope = find_core(speckle)
            self.networks = DenseNetworks(self.setup, len(self.envelope), self.setup.latent_size, seed)
        self._fit(probes, OPTIONS.first_fit_factor * step_count, progress)

    def _fit(self, data: BinnedBatch, step_count: int, progress: ProgressCallback) -> None:
        """Minimise the negative β-weighted ELBO of the paper's Eq. 2, divided by `OPTIONS.error_weight`."""
        networks, masks, device = self.networks, data.masks.flatten(1), self.compute.device
        frames = data.frames[:, self.core_mask].clamp_(min=0)
        log_total = (frames.sum(1) / (data.exposure * self.envelope.sum())).clamp(min=1e-3).log()
        amplitude = frames.div_(frames.amax(1, keepdim=True).clamp(min=1e-30)).sqrt_()
        generator = torch.Generator(device).manual_seed(len(data))
        recency = torch.exp(torch.arange(-len(data), 0, device=device) / (2 * self._new_frame_count + 1))
        recent_fraction = OPTIONS.max_recent_fraction * min(1, self._new_frame_count / OPTIONS.batch_size) ** 0.5
        weights = recent_fraction * recency / recency.sum() + (1 - recent_fraction) / len(data)
        batches = torch.multinomial(weights, step_count * OPTIONS.batch_size, True, generator=generator)

        def compute_losses(step: int) -> list[Tensor]:
            rows = batches.view(step_count, OPTIONS.batch_size)[step]
            mean, log_variance = networks.encode_masks(masks[rows])
            noise = torch.randn(mean.shape, generator=generator, device=device)
            decoded, decoded_log_total = networks.decode_latent(mean + (log_variance / 2).exp() * noise)
            divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / (2 * OPTIONS.batch_size)
            error = nn.functional.mse_loss(decoded, amplitude[rows])
            total_error = nn.functional.mse_loss(decoded_log_total, log_total[rows])
            return [error + self.setup.beta / OPTIONS.error_weight * divergence + 0.01 * total_error]

        learning_rate = OPTIONS.model_rate / max(self.input_count, 200)
        minimize_loss(networks.parameters(), learning_rate, step_count, compute_losses, progress, OPTIONS.weight_decay)
        self._new_frame_count = 0

    def create_actor(self, seed: int) -> "DenseActor":
        return DenseActor(self, seed)

    def _get_weights(self) -> dict[str, Tensor]:
        return self.networks.state_dict(prefix="networks.")

    def _load_weights(self, state: dict[str, Tensor]) -> None:
        self.networks = DenseNetworks(self.setup, len(self.envelope), state["networks.hidden.weight"].shape[1], 0)
        self.networks.load_state_dict({key: state[f"networks.{key}"] for key in self.networks.state_dict()})


class DenseActor(nn.Module):
    """The paper's Actor: one dense layer. Its targets are (T, P) intensities on the core, with a peak of 1."""

    def __init__(self, model: DenseVAE, seed: int = 0) -> None:
        super().__init__()
        self._encoding, device = model.setup.encoding, model.compute.device
        output_count = model.input_count * self._encoding.features_per_input
        self.layer = _create_layer(len(model.envelope), output_count, seed, device, gain=0.02)
        self._generator = torch.Generator(device).manual_seed(seed)

    def forward(self, targets: Tensor) -> Tensor:
        """Return the (B, N) masks of (B, P) `targets`."""
        amplitude = targets.clamp(min=0).sqrt()
        return self._encoding.from_logits(self.layer(amplitude - amplitude.mean(1, keepdim=True)))

    def fit(self, model: DenseVAE, targets: Tensor, step_count: int, progress: ProgressCallback) -> None:
        """Maximise the correlation with `targets` that the frozen `model` predicts."""
        warped_count = round(OPTIONS.warped_fraction * OPTIONS.batch_size)

        def compute_losses(step: int) -> list[Tensor]:
            rows = torch.randint(len(targets), (OPTIONS.batch_size,), generator=self._generator, device=targets.device)
            batch = targets[rows]
            batch[:warped_count] = self._warp_targets(batch[:warped_count], model.core_mask)
            amplitude, _ = model.networks.decode_latent(model.networks.encode_masks(self(batch))[0])
            return [1 - compute_pearson(amplitude.square(), batch).mean()]

        minimize_loss(self.parameters(), OPTIONS.actor_rate / targets.shape[1], step_count, compute_losses, progress)

    @torch.no_grad()
    def compute_inputs(self, model: DenseVAE, targets: Tensor, progress: ProgressCallback) -> Tensor:
        """Return the (T, h, w) masks of `targets`, as amplitudes from 0 to 1 or phases from 0 to 2π."""
        masks = model.compute.retry_on_out_of_memory(
            lambda: torch.cat([self(targets[rows]) for rows in model.compute.split_rows(*targets.shape)])
        )
        progress(1.0)
        return self._encoding.normalize_masks(masks).view(-1, *model.setup.input_shape)

    def _warp_targets(self, targets: Tensor, core_mask: Tensor) -> Tensor:
        """Return (B, P) `targets` after random affine transforms, as data augmentation.

        A dense layer learns only the span of its targets, and a lab has far fewer than the paper's 20,000.
        """
        images = scatter_to_grid(targets, core_mask)[:, None]
        jitter = torch.randn(len(targets), 2, 3, generator=self._generator, device=core_mask.device)
        maps = torch.eye(2, 3, device=core_mask.device) + 0.15 * jitter
        grid = nn.functional.affine_grid(maps, list(images.shape), align_corners=False)
        warped = nn.functional.grid_sample(images, grid, align_corners=False)[:, 0]
        return gather_core_pixels(warped, core_mask, targets.shape[1])
