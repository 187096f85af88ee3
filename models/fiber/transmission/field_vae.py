"""The field VAE: a Model whose only assumption about the fiber is that it is linear in the optical field.

    frame = Σ_s | [exp(iφ), 1] · C_s · B |²

The S channels are mutually incoherent, like two polarisations. This module fits the matrices C_s in a band-limited
output basis B, and `encoder.py` infers how each frame departs from this equation. `adaptive_vae.py` chooses S and
relaxes B, where doing so improves the held-out score.

Shapes: K frames, N inputs, S channels, P core pixels of the binned grid, R basis functions, Z latent variables.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from models.core.compute import (
    ProgressCallback,
    compute_norm,
    join_complex,
    run_cancellable,
    scale_progress,
    split_complex,
)
from models.fiber.base import BinnedBatch, GridModel
from models.fiber.preprocessing.channel_statistics import ChannelEstimate, estimate_channels
from models.fiber.transmission import encoder, operator, probe_blocks, slm_response
from models.fiber.transmission.basis import OutputBasis
from models.fiber.transmission.drift import CalibrationDrift
from models.fiber.transmission.encoder import LATENT_VARIABLES, EncodedFrames, FrameEncoder, LatentSpread
from models.fiber.transmission.input_space import InputSpace
from models.fiber.transmission.iterative_space import create_input_space
from models.fiber.transmission.objective import ElboObjective
from models.fiber.transmission.phase_retrieval import reheat_weights, retrieve_weights
from models.fiber.transmission.prior import InputPrior, estimate_prior_from_matrix, estimate_prior_from_power
from models.fiber.transmission.weight_space import WeightSpace

MAX_STATISTICS_FRAMES = 1500  # from which the envelope and the roughly 100 parameters of the prior are estimated


@dataclass(frozen=True)
class FieldFitOptions:
    """Constants of the field VAE's fit. Origin: empirical, on the emulator."""

    probes_per_mode: tuple[float, float] = (1.25, 1.72)  # to converge, and for images near their limit
    matrix_free_probe_factor: float = 1.15  # of the second count, as that fit is less exact
    min_cold_eigenvalue: float = 0.05  # of an input direction in the cold start, relative to the weighted mean
    min_eigenvalue: float = 0.004  # the same in all later fits
    debias_step_count: int = 3  # ELBO steps after the cold start, whose shrunken matrix would give too narrow a prior
    full_uncertainty_error: float = 0.12  # below this error, the Actor gets only the most uncertain directions
    marginal_frames_per_field: float = 0.9  # below this, the prior is estimated from the matrix twice
    spread_frame_count: int = 48  # from which the spread of each latent variable is estimated
    cycle_step_count: int = 10  # ELBO steps between runs of the encoder; a single cycle would bias the brightness
    jitter_cycle_step_count: int = 4  # the same if the image jitters
    jitter_step_factor: int = 2  # by which the steps are then multiplied


OPTIONS = FieldFitOptions()


class FieldVAE(GridModel):
    """A transmission matrix in an output basis, fitted by phase retrieval and then by maximising the ELBO."""

    basis: OutputBasis
    matrix: Tensor  # (N + 1, S · R) complex: the C_s side by side
    uncertainty_factor: Tensor  # (N + 1, D) complex: see `InputSpace.compute_uncertainty_factor`
    blur = 0.0  # see `SensorModel.blur`
    drift_matrices: Tensor  # (J, N + 1, S · R) complex: the C_k of `CalibrationDrift`; J is 0 without drift
    # These three are None for a fit that stays in the band-limited basis.
    background: Tensor | None = None  # (P,) counts of incoherent light
    response: Tensor | None = None  # the table of `slm_response`, relative to a settled SLM
    output_phase: Tensor | None = None  # (P,) radians that restore an imported matrix's own phases
    latent_std: LatentSpread = (0.0,) * len(LATENT_VARIABLES)  # of each variable of z; 0 if it is negligible
    channel_estimate = ChannelEstimate(1, 1)  # from the frames of the latest cold start
    _drift: CalibrationDrift  # of the latest fit
    _is_uncertainty_scaled = False

    @staticmethod
    def estimate_probe_counts(mode_count: int, input_count: int, is_amplitude: bool) -> tuple[int, int]:
        minimum, recommended = (int(n * min(max(mode_count, 100), input_count)) for n in OPTIONS.probes_per_mode)
        is_matrix_free = min(mode_count, input_count) >= probe_blocks.MIN_STRUCTURED_MODES
        return minimum, int(recommended * OPTIONS.matrix_free_probe_factor) if is_matrix_free else recommended

    @property
    def channel_count(self) -> int:
        return self.matrix.shape[1] // len(self.basis.functions)

    @property
    def strong_channel_count(self) -> float:
        """The number of equal channels that would give the same speckle contrast, from 1 to S."""
        if self.channel_count == 1:
            return 1.0
        channels = self.matrix.unflatten(1, (self.channel_count, -1)).transpose(0, 1).flatten(1)
        gram = channels @ channels.mH
        return float(gram.diagonal().real.sum().square() / gram.abs().square().sum())

    @property
    def has_jitter(self) -> bool:
        return any(self.latent_std[encoder.SHIFT])

    def predict_frames(self, masks: Tensor) -> Tensor:
        inputs = operator.to_input_fields(masks.to(self.compute.device), self.setup.encoding)
        return self.predict_from_coefficients(inputs @ self.matrix)

    def predict_sequence(self, masks: Tensor, previous_masks: Tensor) -> Tensor:
        if self.response is None:
            return self.predict_frames(masks)
        masks, previous_masks = masks.to(self.compute.device), previous_masks.to(self.compute.device)
        indices = slm_response.index_table(self.response, masks, previous_masks)
        inputs = slm_response.apply_table(self.response, indices, operator.to_input_fields(masks, self.setup.encoding))
        return self.predict_from_coefficients(inputs @ self.matrix)

    def get_transmission(self) -> operator.Transmission:
        """Return the matrix and its error model, in units of the mean speckle intensity."""
        unit, factor = self.envelope.mean(), self._get_scaled_uncertainty()
        arrays = self.matrix, self.basis.functions.scale_pixels((self.basis.scale / unit).sqrt()), self.envelope / unit
        geometry = self.binning.frame_area, self.setup.input_shape
        error_model = self.error - float(compute_norm(factor)) ** 2, factor if factor.numel() else None
        transmission = operator.Transmission(*arrays, *geometry, self.compute, *error_model, unit)
        return replace(transmission, is_band_limited=self.background is None, encoding=self.setup.encoding)

    def find_brightest_mask(self) -> Tensor:
        return operator.find_brightest_mask(self.get_transmission())

    def predict_from_coefficients(self, coefficients: Tensor) -> Tensor:
        """Return the (B, grid) counts of fields with the complex (B, S · R) basis `coefficients`."""
        basis = self.basis
        counts = basis.compute_intensity(coefficients) * basis.scale
        if self.background is not None:
            return basis.to_images(counts.add_(self.background).clamp_(min=0))
        return basis.to_images(counts + self.blur * basis.compute_laplacian(counts))

    def encode_frames(
        self,
        data: BinnedBatch,
        prior_std: LatentSpread,
        expected: Tensor | None = None,
        extra_slopes: Sequence[Tensor] = (),
    ) -> EncodedFrames:
        """Infer z from `data`. `expected` is as for `remove_jitter`, and the others as for `FrameEncoder`."""
        expected = self.predict_measurement(data) if expected is None else expected
        predicted, frames = expected[:, self.core_mask] / self.basis.scale, self._get_scaled_intensity(data)
        is_valid = ~(data.clipped | self.bad_pixel_mask)[:, self.core_mask]
        frame_encoder = FrameEncoder(self.basis, self.matrix, self.setup, prior_std)
        return frame_encoder.encode_with_unknown_noise(data, frames, predicted, is_valid, extra_slopes)

    def remove_jitter(self, data: BinnedBatch, expected: Tensor | None = None) -> BinnedBatch:
        return self._remove_latents(data, slice(encoder.INPUT_SIDE.start), expected)

    def align_frames(self, data: BinnedBatch) -> BinnedBatch:
        """Return `data` without each frame's image shift. Removing the gain too would feed its error into a fit."""
        return self._remove_latents(data, encoder.SHIFT, None)

    def _remove_latents(self, data: BinnedBatch, indices: slice, expected: Tensor | None) -> BinnedBatch:
        prior_std = [0.0] * len(self.latent_std)
        prior_std[indices] = self.latent_std[indices]
        if not any(prior_std):
            return data
        steady = self.encode_frames(data, tuple(prior_std), expected).steady_frames
        return replace(data, frames=self.basis.to_images(steady * self.basis.scale))

    def update_latent_std(self, data: BinnedBatch) -> None:
        """Set `latent_std` from the last frames of `data`. Fitted frames show less of the spread than held-out ones."""
        encoded = self.encode_frames(data[-OPTIONS.spread_frame_count :], encoder.get_broad_prior(self.basis))
        self.latent_std = encoder.estimate_spread(encoded, self.basis, self.setup.beta)

    def get_latent_prior(self) -> LatentSpread:
        """Return `latent_std`, with a broad prior for the gain and the background, which cost little to infer."""
        broad_std = encoder.get_broad_prior(self.basis)[: encoder.SHIFT.start]
        return tuple(map(max, self.latent_std, broad_std)) + self.latent_std[len(broad_std) :]

    def estimate_image_error(self, speckle_error: float, *, has_unprobed_modes: bool) -> float:
        if self.has_jitter:  # the error then lies in all input directions
            return speckle_error
        # The Actor avoids poorly probed inputs, and the error in several channels partly averages out.
        avoidable = min(
            float(compute_norm(self.uncertainty_factor)) ** 2, operator.MAX_UNCERTAINTY_FRACTION * speckle_error
        )
        return (speckle_error - avoidable if has_unprobed_modes else speckle_error) / self.strong_channel_count

    def scale_uncertainty(self) -> None:
        """Scale the uncertainty factor to the measured error once. Any factor that is assigned later is used as is."""
        self.uncertainty_factor, self._is_uncertainty_scaled = self._get_scaled_uncertainty(), True

    def _get_scaled_uncertainty(self) -> Tensor:
        """Return the highest-variance columns of the uncertainty factor, scaled to explain part of `self.error`."""
        factor = self.uncertainty_factor
        if self._is_uncertainty_scaled:
            return factor
        ratio = operator.MAX_UNCERTAINTY_FRACTION * self.error / max(float(compute_norm(factor)) ** 2, 1e-30)
        first_column = int(factor.shape[1] * max(0, 1 - self.error / OPTIONS.full_uncertainty_error))
        return factor[:, first_column:].mul(min(1, ratio) ** 0.5)

    def _fit_probes(
        self, probes: BinnedBatch, seed: int, step_count: int, progress: ProgressCallback, warm: bool
    ) -> None:
        self._fit_probes_in_basis(probes, seed, step_count, progress, warm)

    def _fit_probes_in_basis(
        self, probes: BinnedBatch, seed: int, step_count: int, progress: ProgressCallback, warm: bool
    ) -> WeightSpace:
        """Run phase retrieval and then the ELBO steps. Return the coordinates of the last step."""
        pass_count = 1
        if not warm:
            self._fit_cold_start(probes, seed, scale_progress(progress, 0, 0.55))
            # Near the threshold of convergence the first prior is inaccurate, as are the first shifts with jitter.
            dimension = self.channel_count * self.basis.functions.dimension
            is_marginal = len(probes) < OPTIONS.marginal_frames_per_field * dimension
            progress, pass_count = scale_progress(progress, 0.55, 1), 2 if is_marginal or self.has_jitter else 1
        for index in range(pass_count):
            pass_progress = scale_progress(progress, index / pass_count, (index + 1) / pass_count)
            space = self._create_space(probes, None, OPTIONS.min_eigenvalue, progress)
            weights = self._get_start_weights(space.input_space)
            intensity = self._downsample_intensity(self.align_frames(probes))
            weights = reheat_weights(space, self.basis, intensity, weights, scale_progress(pass_progress, 0.15, 0.5))
            del intensity
            count = step_count if index == pass_count - 1 else OPTIONS.debias_step_count
            self._maximize_elbo(space, weights, probes, count, scale_progress(pass_progress, 0.5, 1))
        return space

    def _fit_cold_start(self, probes: BinnedBatch, seed: int, progress: ProgressCallback) -> None:
        """Estimate the channels, the basis and an initial matrix, under the prior from the frames' total power."""
        frames = probes.frames[:MAX_STATISTICS_FRAMES] / probes.exposure[:MAX_STATISTICS_FRAMES, None, None]
        self.channel_estimate = estimate_channels(frames, self.binning.pixel_area)
        channel_count = self.channel_estimate.strong_count
        self.basis = run_cancellable(lambda: OutputBasis.from_speckle(frames, channel_count), progress)
        self.core_mask, self.envelope = self.basis.core_mask, self.basis.envelope
        row = join_complex(frames.new_zeros(2, channel_count * len(self.basis.functions)))
        self.matrix = row.expand(self.input_count + 1, -1)  # it has its shape, but takes no memory until it is fitted
        self.latent_std, self.blur = FieldVAE.latent_std, 0.0
        masks, total_counts = probes.masks[: len(frames)], self.basis.to_core(frames).sum(1)
        prior = estimate_prior_from_power(self.setup.encoding.to_field(masks), total_counts, progress)
        space = self._create_space(probes, prior, OPTIONS.min_cold_eigenvalue, progress)
        weights = retrieve_weights(
            space, self.basis, self._downsample_intensity(probes), seed, scale_progress(progress, 0.15, 0.9)
        )
        self._maximize_elbo(space, weights, probes, OPTIONS.debias_step_count, scale_progress(progress, 0.9, 1))

    def _fit(self, data: BinnedBatch, step_count: int, progress: ProgressCallback) -> None:
        input_space = self._refit_prior_and_matrix(data, step_count, progress).input_space
        self.uncertainty_factor = input_space.compute_uncertainty_factor()

    def _refit_prior_and_matrix(self, data: BinnedBatch, step_count: int, progress: ProgressCallback) -> WeightSpace:
        """Estimate the prior from the matrix, then take `step_count` steps on the ELBO. Return their coordinates."""
        space = self._create_space(data, None, OPTIONS.min_eigenvalue, progress)
        start = self._get_start_weights(space.input_space)
        self._maximize_elbo(space, start, data, step_count, scale_progress(progress, 0.3, 1))
        return space

    def _get_weights(self) -> dict[str, Tensor]:
        matrices = {"matrix": self.matrix, "doubt": self.uncertainty_factor, "slopes": self.drift_matrices}
        weights = {"blur": self.envelope.new_tensor(self.blur), "latent_std": self.envelope.new_tensor(self.latent_std)}
        # Rounding a fit in the basis adds 1e-7 to its error of 0.01 or more. Any other matrix may be exact.
        dtype = torch.float16 if self.background is None else torch.float32
        weights |= {key: split_complex(matrix).to(dtype) for key, matrix in matrices.items()}
        response = None if self.response is None else split_complex(self.response)
        optional = {"background": self.background, "response": response, "output_phase": self.output_phase}
        return self.basis.get_state() | weights | {key: value for key, value in optional.items() if value is not None}

    def _load_weights(self, state: dict[str, Tensor]) -> None:
        self.basis = OutputBasis.from_state(state)
        self.matrix, self.blur = join_complex(state["matrix"]), float(state["blur"])
        self.uncertainty_factor, self.drift_matrices = join_complex(state["doubt"]), join_complex(state["slopes"])
        self.latent_std = tuple(state["latent_std"].tolist())
        self.background, self.output_phase = state.get("background"), state.get("output_phase")
        self.response = join_complex(state["response"]) if "response" in state else None

    def _get_scaled_intensity(self, data: BinnedBatch) -> Tensor:
        """Return the (K, P) counts of `data` on the core, over the basis's scale."""
        return self.basis.to_core(data.frames).div_(self.basis.scale)

    def _downsample_intensity(self, data: BinnedBatch) -> Tensor:
        """Return the non-negative `_get_scaled_intensity` on the pixels of `BasisFunctions.downsample_functions`."""
        downsample = self.basis.functions.downsample_intensity
        intensity = data.frames.new_empty(len(data), downsample(self.envelope[None]).shape[1])
        for rows in self.compute.split_rows(len(data), len(self.envelope)):
            intensity[rows] = downsample(self._get_scaled_intensity(data[rows])).clamp_(min=0)
        return intensity

    def _create_space(
        self, data: BinnedBatch, prior: InputPrior | None, min_eigenvalue: float, progress: ProgressCallback
    ) -> WeightSpace:
        """Return the coordinates of `data`. If `prior` is None, estimate it from the matrix and add drift."""
        self._drift = CalibrationDrift(len(data), 0 if prior else self.drift, self.compute.device)
        shape, functions = self.setup.input_shape, self.basis.functions
        prior = prior or run_cancellable(lambda: estimate_prior_from_matrix(self.matrix, shape), progress)
        get_inputs = partial(operator.to_exposed_fields, data.masks, data.exposure, self.setup.encoding)
        space = create_input_space(get_inputs, self._drift.frame_weights, prior, min_eigenvalue, self.compute, progress)
        envelope = functions.pad_values(self.envelope / self.basis.scale)
        variance, energy = self.basis.variance.repeat(self.channel_count), float(envelope.sum() * data.exposure.sum())
        return WeightSpace(space, functions.pad_functions(), len(envelope), variance, energy)

    def _get_start_weights(self, space: InputSpace) -> Tensor:
        """Return the (2, r, R) weights of the current estimate in `space`."""
        return space.compute_weights(self._drift.stack_matrices(self.matrix, self.drift_matrices))

    def _maximize_elbo(
        self, space: WeightSpace, weights: Tensor, data: BinnedBatch, step_count: int, progress: ProgressCallback
    ) -> None:
        """Take `step_count` steps from `weights`, re-running the encoder in cycles, and store the matrix."""
        self._store_weights(space, weights)
        known_std = self.latent_std
        self.update_latent_std(data)
        self.latent_std = tuple(map(max, self.latent_std, known_std))
        if data.previous_masks is None and self.latent_std[encoder.REMAINDER]:
            data = data.with_previous_masks()
        cycle_step_count = OPTIONS.cycle_step_count
        if self.has_jitter:  # the matrix has fitted part of each frame's shift, which takes several cycles to move to z
            step_count, cycle_step_count = step_count * OPTIONS.jitter_step_factor, OPTIONS.jitter_cycle_step_count
        cycle_count = -(-step_count // cycle_step_count)
        for cycle in range(cycle_count):
            frame_encoder = FrameEncoder(self.basis, self.matrix, self.setup, self.get_latent_prior())
            objective = ElboObjective(space, weights, frame_encoder, data, self.bad_pixel_mask[self.core_mask])
            cycle_progress = scale_progress(progress, cycle / cycle_count, (cycle + 1) / cycle_count)
            weights = objective.optimize_weights(weights, (step_count + cycle) // cycle_count, cycle_progress)
            self.blur = objective.sensor.blur
            del objective, frame_encoder  # they hold a copy of the frames, and the previous matrix
            self._store_weights(space, weights)

    def _store_weights(self, space: WeightSpace, weights: Tensor) -> None:
        self.matrix, self.drift_matrices = self._drift.split_matrix(space.input_space.compute_matrix(weights))
        self.uncertainty_factor = self.matrix[:, :0]  # empty until `fit` computes it
