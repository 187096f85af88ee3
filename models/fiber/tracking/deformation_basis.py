"""The latent space of the fiber's deformation: C(z) = Σ z_k C_k, with complex z, over a few stored states C_k.

Shapes: K frames, N inputs, R coefficients of all incoherent channels, P core pixels, S stored states.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.core.compute import compute_norm, split_complex, sum_channel_intensities
from models.fiber.tracking.vamp import AmplitudeObservations
from models.fiber.transmission.functions import BasisFunctions
from models.fiber.transmission.operator import MAX_UNCERTAINTY_FRACTION


@dataclass(frozen=True)
class LatentSearchOptions:
    """Constants of the search for z. Origin: empirical, on the emulator."""

    max_pixel_count: int = 900  # sampled from each frame, which is enough for a few dozen unknowns
    ridge: float = 0.002  # weight of the prior, relative to that of the frames
    step_count: int = 30
    momentum: float = 0.6
    pruning_step: int = 4  # the search starts from every state, and is pruned after this many steps
    survivor_count: int = 3  # starts that continue after pruning


OPTIONS = LatentSearchOptions()
MIN_UNCERTAINTY_RATIO = 0.1  # variance of the last direction that `truncate_uncertainty` keeps, over the largest


@dataclass(frozen=True)
class DeformationState:
    """The transmission matrix of the fiber in one deformation, with its error."""

    matrix: Tensor  # (N + 1, R) complex
    uncertainty_factor: Tensor  # (N + 1, D) complex: see `Transmission`
    error: float  # error variance as a fraction of the field's variance, including `uncertainty_variance`
    storage_key: tuple[int, int] | None = None  # set by the caller once the state is stored

    @property
    def uncertainty_variance(self) -> float:
        """The part of `error` that lies in the directions of `uncertainty_factor`."""
        return float(compute_norm(self.uncertainty_factor)) ** 2

    def with_validation_error(self, error: float) -> "DeformationState":
        """Return this state with the `error` of held-out frames, and its uncertainty scaled down to fit in it."""
        error = min(max(error, 0.01), 1)
        scale = min(1, MAX_UNCERTAINTY_FRACTION * error / max(self.uncertainty_variance, 1e-30)) ** 0.5
        return replace(self, uncertainty_factor=self.uncertainty_factor * scale, error=error)

    def truncate_uncertainty(self) -> "DeformationState":
        """Return this state with only the leading directions of its uncertainty factor."""
        values, vectors = torch.linalg.eigh(self.uncertainty_factor.mH @ self.uncertainty_factor)
        leading = vectors[:, values > MIN_UNCERTAINTY_RATIO * values[-1]]
        return replace(self, uncertainty_factor=self.uncertainty_factor @ leading)


class DeformationBasis:
    """The stored states. The first `calibrated_count` come from the calibration, and are never dropped."""

    def __init__(self, calibrated: list[DeformationState]) -> None:
        self.states: list[DeformationState] = []
        self.calibrated_count = len(calibrated)
        self.matrix_norm = compute_norm(calibrated[0].matrix)
        self._gram = calibrated[0].matrix.new_zeros(0, 0)  # inner products of the matrices, over matrix_norm²
        for state in calibrated:
            self.add_state(state, len(calibrated))

    def __len__(self) -> int:
        return len(self.states)

    def add_state(self, state: DeformationState, max_state_count: int) -> None:
        """Append `state`. Beyond `max_state_count`, drop the older states that the others explain best."""
        self.states.append(state)
        row = torch.stack([torch.vdot(other.matrix.flatten(), state.matrix.flatten()) for other in self.states])
        self._gram = torch.nn.functional.pad(self._gram, (0, 1, 0, 1))
        self._gram[:, -1], self._gram[-1] = row.conj() / self.matrix_norm**2, row / self.matrix_norm**2
        while len(self) > max(max_state_count, self.calibrated_count + 1):
            ridge = 1e-4 * torch.eye(len(self), device=row.device)
            unexplained = 1 / torch.linalg.inv(self._gram + ridge).diagonal().real
            # A state's own error is not information that the other states lack.
            novelty = unexplained - unexplained.new_tensor([other.error for other in self.states])
            dropped = self.calibrated_count + int(novelty[self.calibrated_count : -1].argmin())
            kept = [index for index in range(len(self)) if index != dropped]
            self.states, self._gram = [self.states[index] for index in kept], self._gram[kept][:, kept]

    def get_unit_latent(self, index: int) -> Tensor:
        """Return the (S,) z that selects the state at `index`."""
        return torch.eye(len(self), dtype=self._gram.dtype, device=self._gram.device)[index]

    def find_nearest_state(self, z: Tensor) -> DeformationState:
        """Return the stored state whose matrix correlates best with C(`z`)."""
        return self.states[int(((z @ self._gram).abs() / self._gram.diagonal().real.sqrt()).argmax())]

    def estimate_error(self, z: Tensor) -> float:
        """Return the larger of the nearest state's error and the mean error of the states, weighted by |`z`|²."""
        weights = z.abs().square()
        mean_error = float(weights @ weights.new_tensor([state.error for state in self.states]) / weights.sum())
        return max(self.find_nearest_state(z).error, mean_error)

    def combine_states(self, z: Tensor) -> DeformationState:
        """Return the state C(`z`), with the error and the uncertainty of the nearest stored state."""
        matrix = torch.zeros_like(self.states[0].matrix)
        for weight, state in zip(z, self.states, strict=True):
            matrix.addcmul_(state.matrix, weight)
        return replace(self.find_nearest_state(z), matrix=matrix, storage_key=None)

    def compute_coefficients(self, inputs: Tensor) -> Tensor:
        """Return the (S, K, R) basis coefficients of each state's output for (K, N + 1) `inputs`."""
        return torch.stack([inputs @ state.matrix for state in self.states])

    def infer_latent(
        self, observations: AmplitudeObservations, functions: BasisFunctions, frame_subsets: Tensor
    ) -> Tensor:
        """Return the (J, S) most likely z for each of the (J, K) boolean `frame_subsets`.

        The fields are linear in z, so the search alternates two projections: impose the measured modulus, then take the
        nearest z. Each result is scaled so that C(z) has the norm of the calibrated matrix.
        """
        pixels = slice(None, None, -(-observations.amplitude.shape[1] // OPTIONS.max_pixel_count))
        coefficients = self.compute_coefficients(observations.inputs)
        fields = functions.expand_complex(coefficients)[..., pixels].transpose(1, 2)
        is_valid, channel_count = ~observations.is_invalid[:, pixels], fields.shape[1]
        weight = (frame_subsets[..., None] & is_valid).flatten(1)[:, None]
        fields, amplitude = (
            fields.flatten(1) * is_valid.flatten().repeat(channel_count),
            observations.amplitude[:, pixels].flatten() * weight,
        )
        gram = (fields * weight.repeat(1, 1, channel_count)) @ fields.mH
        ridge = OPTIONS.ridge * gram.diagonal(dim1=1, dim2=2).real.mean() + 1e-20
        pseudoinverse = fields.mH @ torch.linalg.inv(gram + ridge * torch.eye(len(self), device=gram.device))

        def compute_channels(z: Tensor) -> tuple[Tensor, Tensor]:
            """Return the fields of each channel, on the third axis, and their norm."""
            channels = (z @ fields).unflatten(2, (channel_count, -1))
            return channels, sum_channel_intensities(split_complex(channels)).add_(1e-30).sqrt_()

        def select_best(z: Tensor, count: int) -> Tensor:
            squared_error = (compute_channels(z)[1] * weight - amplitude).square().sum(2)
            return z.take_along_dim(squared_error.argsort(1)[:, :count, None], 1)

        z = previous = torch.eye(len(self), dtype=gram.dtype, device=gram.device).expand_as(gram)
        for step in range(OPTIONS.step_count):
            if step == OPTIONS.pruning_step:
                z = previous = select_best(z, OPTIONS.survivor_count)
            channels, norm = compute_channels(z + OPTIONS.momentum * (z - previous))
            z, previous = (channels * (amplitude / norm)[:, :, None]).flatten(2) @ pseudoinverse, z
        z = select_best(z, 1)[:, 0]
        return z / ((z @ self._gram) * z.conj()).sum(1, keepdim=True).real.clamp(min=1e-30).sqrt()
