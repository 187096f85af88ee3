"""Tracking of a deforming fiber with a calibrated field VAE, whose matrix becomes a function C(z) of the deformation.

There are three updates, in order of cost. `infer_latent` finds z among the stored deformation states, `track_frames`
corrects the matrix along the masks that were just shown, and `fit_deformation` learns a new state from probes.
Shapes: K frames, N = h · w inputs, R coefficients of all incoherent channels, S stored states.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from models.core import compute
from models.core.compute import (
    ProgressCallback,
    compute_norm,
    join_complex,
    run_cancellable,
    sample_normal,
    split_complex,
)
from models.core.control_loop import SampleBatch
from models.fiber.base import BinnedBatch
from models.fiber.preprocessing.speckle_statistics import scatter_to_grid
from models.fiber.tracking.deformation_basis import DeformationBasis, DeformationState
from models.fiber.tracking.eigenchannels import Eigenchannels
from models.fiber.tracking.vamp import AmplitudeObservations, TemporalPrior, VampSolver
from models.fiber.transmission.drift import compute_earlier_matrices
from models.fiber.transmission.encoder import compute_beat
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.operator import estimate_effective_input_count, to_exposed_fields, to_input_fields

STATE_WEIGHT_STD = 0.1  # prior of the change of a state's weight from one frame to the next, in `sample_latent`
SKETCH_SIZE = 32  # complex random projections that represent a matrix in the latent view


@dataclass(frozen=True)
class TrackingOptions:
    """Constants of the tracker. Errors are fractions of the field's variance. Origin: empirical, on the emulator."""

    deformation_step_range: tuple[int, int] = (40, 100)  # VAMP iterations for a new state
    steps_times_correlation: float = 22.0  # within that range, a start that correlates less needs more iterations
    tracking_step_count: int = 16  # VAMP iterations for a correction
    temperature: float = 1.2  # initial variance floor, relative to the prior variance
    tracking_temperature: float = 0.3  # the same in `track_frames`, whose start has already fitted all but one frame
    probe_focus_fraction: float = 0.68  # total intensity of a bright probe, relative to that of a focus
    max_probe_brightness: float = 4.0  # relative to a random mask
    max_lossless_frames: float = 1.25  # for each eigenchannel; with more, a lossless prior adds nothing
    error_per_correlation: float = 0.8  # field error for each unit of lost speckle correlation
    max_match_error_ratio: float = 0.7  # of a stored state's error to the current error, for that state to be used
    unprobed_error: float = 0.1  # prior error of input directions that no recent frame has probed
    unprobed_error_slope: float = 0.5  # its increase with the error of C(z)
    min_drift: float = 0.01  # among the frames of a correction
    residual_error_fraction: float = 0.3  # of a state's error, that corrections do not remove


OPTIONS = TrackingOptions()


@dataclass(frozen=True)
class LatentEstimate:
    """The result of `DeformationTracker.infer_latent`."""

    z: Tensor  # (S,) complex, from all frames
    score: float  # leave-one-out speckle correlation: each frame is predicted from the z of the others


class DeformationTracker:
    """Holds a fitted field VAE, and updates its matrix, uncertainty and error as the fiber deforms."""

    def __init__(self, model: FieldVAE) -> None:
        model.scale_uncertainty()
        matrices = [model.matrix, *compute_earlier_matrices(model.matrix, model.drift_matrices)]
        states = [DeformationState(matrix, model.uncertainty_factor, model.error) for matrix in matrices]
        self.model, self.deformations = model, DeformationBasis(states)
        self.z = self.deformations.get_unit_latent(0)  # (S,) complex
        self._uncorrected_state = self.deformations.states[0]  # C(z), before any frames corrected it
        self._has_new_frames = False
        self.apply_correction(self._uncorrected_state)

    @property
    def current_state(self) -> DeformationState:
        """The state that the Model uses: C(z) with any correction."""
        return DeformationState(self.model.matrix, self.model.uncertainty_factor, self.model.error)

    @property
    def baseline_error(self) -> float:
        """`estimate_baseline_error` at the current z."""
        return self.estimate_baseline_error(self.z)

    @property
    def is_provisional(self) -> bool:
        """Whether z comes from a recovery that did not converge."""
        return self._uncorrected_state.error > self._max_baseline_error

    def estimate_baseline_error(self, z: Tensor) -> float:
        """Return the error to expect of C(`z`). It is capped, so that an unconverged state does not relax any test."""
        return min(self.deformations.estimate_error(z), self._max_baseline_error)

    def set_latent(self, z: Tensor, error: float) -> None:
        """Make C(`z`) the Model's matrix, with the validation `error`. Any correction is discarded."""
        self.z, self._uncorrected_state = z, self.deformations.combine_states(z).with_validation_error(error)
        self.apply_correction(self._uncorrected_state)

    def apply_correction(self, state: DeformationState) -> None:
        """Make `state` the Model's matrix, as a correction of C(z). z does not change."""
        model = self.model
        model.matrix, model.uncertainty_factor, model.error = state.matrix, state.uncertainty_factor, state.error

    def discard_correction(self) -> DeformationState:
        """Restore C(z), and return the corrected state that it replaces."""
        corrected = self.current_state
        self.apply_correction(self._uncorrected_state)
        return corrected

    def add_deformation(self, state: DeformationState, max_state_count: int) -> None:
        """Add `state` to the latent space, which keeps at most `max_state_count` states, and set z to it."""
        self.deformations.add_state(state, max_state_count)
        self.set_latent(self.deformations.get_unit_latent(-1), state.error)

    def score_state(self, state: DeformationState, held_out: BinnedBatch) -> float:
        """Return the speckle correlation with which `state` predicts `held_out`. The Model does not change."""
        candidate = copy.copy(self.model)
        candidate.matrix = state.matrix
        return candidate.score_prediction(held_out)

    def estimate_gains(self, data: BinnedBatch) -> Tensor:
        """Return the (K,) ratio of measured to predicted total intensity, which a deformation nearly preserves.

        The prediction excludes corrections. Their brightness errors would be attributed to the laser, and accumulate.
        """
        model = self.model
        coefficients = to_input_fields(data.masks, model.setup.encoding) @ self._uncorrected_state.matrix
        predicted = model.predict_measurement(data, model.predict_from_coefficients(coefficients))
        return data.frames[:, model.core_mask].sum(1) / predicted.sum((1, 2)).clamp(min=1e-30)

    def infer_latent(self, data: BinnedBatch) -> LatentEstimate:
        """Return the z that explains `data`, which holds two or more frames of random masks."""
        model = self.model
        # Row k omits frame k, and the last row uses all frames.
        frame_subsets = ~torch.eye(len(data) + 1, len(data), dtype=torch.bool, device=model.matrix.device)
        z = self.deformations.infer_latent(self._to_observations(data), model.basis.functions, frame_subsets)
        state_coefficients = self.deformations.compute_coefficients(to_input_fields(data.masks, model.setup.encoding))
        coefficients = torch.einsum("ks,skr->kr", z[:-1], state_coefficients)
        return LatentEstimate(z[-1], model.score_prediction(data, model.predict_from_coefficients(coefficients)))

    def match_known_deformation(self, data: BinnedBatch) -> bool:
        """Infer z from frames of any masks, and set it if it has a far lower error. Return whether it was set."""
        observations = self._to_observations(self._apply_frame_gains(data))
        all_frames = observations.clipped.new_ones(1, len(data))
        (z,) = self.deformations.infer_latent(observations, self.model.basis.functions, all_frames)
        state = self.deformations.combine_states(z)
        max_error = OPTIONS.max_match_error_ratio * self._estimate_field_error(observations, self.model.matrix)
        if is_match := self._estimate_field_error(observations, state.matrix) < max_error:
            self.set_latent(z, state.error)
        return is_match

    def estimate_correlation(self, data: BinnedBatch) -> float:
        """Return the speckle correlation of the fiber with the uncorrected C(z), from frames of any masks."""
        state = self._uncorrected_state
        error = self._estimate_field_error(self._to_observations(self._apply_frame_gains(data)), state.matrix)
        return 1 - (error - min(state.error, self._max_baseline_error)) / OPTIONS.error_per_correlation

    def track_frames(self, data: BinnedBatch, progress: ProgressCallback) -> None:
        """Correct the matrix from the latest few frames, in time order. Only the last has not been used before."""
        data = self._apply_frame_gains(data)
        latest = self._to_observations(data[-1:])
        drift = max(OPTIONS.min_drift, self._estimate_field_error(latest, self.model.matrix) / 2)
        uncorrected_error = self._estimate_field_error(latest, self._uncorrected_state.matrix)
        jump = OPTIONS.unprobed_error + OPTIONS.unprobed_error_slope * uncorrected_error
        times = torch.arange(1, len(data) + 1, device=self.model.matrix.device) / len(data)
        prior = TemporalPrior.from_drift(jump, times, drift)
        self._fit_change(data, prior, OPTIONS.tracking_step_count, OPTIONS.tracking_temperature, progress)

    def add_samples(self, samples: SampleBatch) -> None:
        """Append `samples` to the Model's replay buffer."""
        self.model.add_samples(samples)
        self._has_new_frames = True

    def fit(self, step_count: int, progress: ProgressCallback) -> None:
        """Correct the matrix from the replay buffer. The probes enter only through the matrix and its uncertainty."""
        if self._has_new_frames:
            data, state = self.model.get_observations(), self._uncorrected_state
            prior = TemporalPrior.from_drift(state.error - state.uncertainty_variance, data.exposure * 0, 0)
            self._fit_change(data, prior, step_count, OPTIONS.temperature, progress)
            self._has_new_frames = False

    def design_probes(
        self, start: int, count: int, seed: int, progress: ProgressCallback, *, is_bright: bool
    ) -> Tensor:
        """Return (`count`, h, w) masks, from index `start` of the series that best determines a new state.

        Unless `is_bright`, each transmits the intensity of a random mask.
        """
        channels, brightness = run_cancellable(lambda: self.eigenchannels, progress), 1.0
        if is_bright:
            input_count = estimate_effective_input_count(self.model.get_transmission())
            brightness = min(OPTIONS.probe_focus_fraction * input_count / channels.count, OPTIONS.max_probe_brightness)
        masks = channels.design_probes(start, count, max(brightness, 1), seed, progress)
        return masks.view(-1, *self.model.setup.input_shape)

    def can_use_lossless_prior(self, frame_count: int) -> bool:
        """Return whether `frame_count` frames are so few that assuming a lossless fiber may improve a new state."""
        return frame_count < OPTIONS.max_lossless_frames * self.eigenchannels.count

    def fit_deformation(
        self,
        data: BinnedBatch,
        correlation: float,
        drift: float,
        progress: ProgressCallback,
        *,
        is_lossless: bool = False,
    ) -> DeformationState:
        """Return the state at the last frame of `data`. Its error is 1 until `with_validation_error` sets it.

        `correlation` is the Model's speckle correlation at the first frame, and `drift` is the correlation that the
        fiber lost between the first frame and the last. `is_lossless` assumes that the camera receives the same power
        of each input as before, which a polariser behind a fiber that mixes polarisations contradicts.
        """
        channels, correlation = run_cancellable(lambda: self.eigenchannels, progress), min(max(correlation, 0.05), 0.99)
        state, times = self._uncorrected_state, torch.linspace(0, 1, len(data), device=self.model.matrix.device)
        prior = TemporalPrior.from_drift(max(1 - correlation - state.uncertainty_variance, 0.02), times, drift)
        min_steps, max_steps = OPTIONS.deformation_step_range
        step_count = min(max(round(OPTIONS.steps_times_correlation / correlation), min_steps), max_steps)

        outputs = run_cancellable(lambda: channels.output_prior, progress)

        def solve() -> DeformationState:
            mean = self.model.matrix * correlation**0.5
            solver = VampSolver(
                channels, outputs, self._to_observations(data), mean, state.uncertainty_factor, prior, progress
            )
            solver_progress = compute.scale_progress(progress, 0, 0.95)
            solver.run_iterations(step_count, OPTIONS.temperature, solver_progress, is_lossless=is_lossless)
            matrix = run_cancellable(lambda: self._normalize_matrix(solver.compute_matrix()), progress)
            factor = run_cancellable(solver.compute_uncertainty_factor, progress)
            return run_cancellable(DeformationState(matrix, factor, 1.0).truncate_uncertainty, progress)

        return self.model.compute.retry_on_out_of_memory(solve)

    def transform_to_current_basis(self, state: DeformationState, source: FieldVAE) -> DeformationState:
        """Return a `state` of `source`, another fit of the same frames, in this Model's basis and phase gauge."""

        def to_core_fields(matrix: Tensor) -> Tensor:
            """Return the (P, N + 1, channels) fields of a `matrix` of `source`, on this Model's core."""
            images = scatter_to_grid(source.basis.expand_coefficients(matrix).flatten(0, 1), source.core_mask)
            return images[:, self.model.core_mask].T.reshape(-1, len(matrix), source.channel_count)

        # Intensity leaves a unitary mixture of the channels undetermined at each pixel.
        calibrated_fields = self.model.basis.expand_coefficients(self.deformations.states[0].matrix).permute(2, 0, 1)
        left, _, right = torch.linalg.svd(to_core_fields(source.matrix).mH @ calibrated_fields, full_matrices=False)
        matrix = self.model.basis.project_fields((to_core_fields(state.matrix) @ (left @ right)).permute(1, 2, 0))
        return replace(state, matrix=self._normalize_matrix(matrix))

    def compute_sketch(self) -> Tensor:
        """Return a real (2 · SKETCH_SIZE,) random projection of the current matrix.

        It is linear in z, and approximately preserves distances when states are added or dropped.
        """
        return self._sketch_matrix(self.model.matrix)

    def compute_sketch_offset(self, z: Tensor) -> Tensor:
        """Return the sketch of C(`z`), scaled to the calibration's brightness, minus the calibration's sketch."""
        matrix, calibrated = self.deformations.combine_states(z).matrix, self.deformations.states[0].matrix
        return self._sketch_matrix(
            matrix * (self.deformations.matrix_norm / compute_norm(matrix))
        ) - self._sketch_matrix(calibrated)

    def _sketch_matrix(self, matrix: Tensor) -> Tensor:
        left, right = self._sketch_projections
        # The global phase is unobservable, so it is aligned with the calibration's.
        rotation = torch.vdot(matrix.flatten(), self.deformations.states[0].matrix.flatten()).sgn()
        return torch.view_as_real(((left @ matrix) * right).sum(1) * rotation / self.deformations.matrix_norm).flatten()

    def sample_latent(self, data: BinnedBatch) -> Tensor:
        """Return a (K, Z) sample of the encoder's posterior for each frame of `data`, as an offset from the current z.

        The columns are the Model's active variables and, if S > 1, each state's real and imaginary weight. Each is in
        units of its prior's standard deviation.
        """
        model, inputs = self.model, to_exposed_fields(data.masks, data.exposure, self.model.setup.encoding)
        fields = model.basis.functions.expand(split_complex(inputs @ model.matrix))
        changes = (
            STATE_WEIGHT_STD * self.deformations.compute_coefficients(inputs) if len(self.deformations) > 1 else ()
        )
        slopes = [compute_beat(model.basis, fields, change * unit) for change in changes for unit in (1, -1j)]
        posterior = model.encode_frames(data, model.get_latent_prior(), extra_slopes=slopes).posterior
        noise = sample_normal(*posterior.mean.shape, 1, seed=len(data), device=inputs.device)
        root: Tensor = torch.linalg.cholesky_ex((posterior.covariance + posterior.covariance.mT) / 2).L
        return posterior.mean + (root @ noise)[..., 0]

    @property
    def _max_baseline_error(self) -> float:
        return max(self.deformations.states[0].error, 1 - self.model.MIN_CONVERGED_CORRELATION)

    @cached_property
    def eigenchannels(self) -> Eigenchannels:
        """The eigenchannels of the calibrated matrix."""
        return Eigenchannels(self.deformations.states[0].matrix, self.model.basis, self.model.compute)

    @cached_property
    def _sketch_projections(self) -> tuple[Tensor, Tensor]:
        shape, device = self.model.matrix.shape, self.model.matrix.device
        left, right = (join_complex(sample_normal(2, SKETCH_SIZE, n, seed=n, device=device)).sgn() for n in shape)
        return left, right / SKETCH_SIZE**0.5

    def _fit_change(
        self, data: BinnedBatch, prior: TemporalPrior, step_count: int, temperature: float, progress: ProgressCallback
    ) -> None:
        """Fit the change from the current matrix to `data`, and apply it unless the solver diverged."""
        channels, state = run_cancellable(lambda: self.eigenchannels, progress), self._uncorrected_state

        def solve() -> DeformationState:
            observations = self._to_observations(data)
            solver = VampSolver(
                channels,
                channels.diagonal_output_prior,
                observations,
                self.model.matrix,
                state.uncertainty_factor,
                prior,
                progress,
            )
            solver.run_iterations(step_count, temperature, progress)
            matrix = run_cancellable(solver.compute_matrix, progress)
            return DeformationState(matrix, run_cancellable(solver.compute_uncertainty_factor, progress), 0.0)

        corrected = self.model.compute.retry_on_out_of_memory(solve)
        if corrected.matrix.isfinite().all():
            residual_error = OPTIONS.residual_error_fraction * min(state.error, self.baseline_error)
            self.apply_correction(replace(corrected, error=corrected.uncertainty_variance + residual_error))

    def _normalize_matrix(self, matrix: Tensor) -> Tensor:
        """Return `matrix`, scaled to the norm of the calibrated one."""
        return matrix.mul(self.deformations.matrix_norm / compute_norm(matrix))

    def _apply_frame_gains(self, data: BinnedBatch) -> BinnedBatch:
        """Return `data` with each frame's gain, which is the laser's power, included in its exposure."""
        return replace(data, exposure=data.exposure * self.estimate_gains(data).clamp(min=1e-3))

    def _to_observations(self, data: BinnedBatch) -> AmplitudeObservations:
        """Return the field amplitudes of `data`, with the jitter, the background and the pixel blur removed."""
        model, core_mask = self.model, self.model.core_mask
        counts = model.align_frames(data).frames[:, core_mask]
        if model.background is not None:
            counts = counts.addr_(data.exposure, model.background, alpha=-1)
        counts = counts.sub(model.basis.compute_laplacian(counts), alpha=model.blur)
        amplitude = counts.div_(model.basis.scale).clamp_(min=0).sqrt_()
        inputs = to_exposed_fields(data.masks, data.exposure, model.setup.encoding)
        return AmplitudeObservations(inputs, amplitude, data.clipped[:, core_mask], model.bad_pixel_mask[core_mask])

    def _estimate_field_error(self, observations: AmplitudeObservations, matrix: Tensor) -> float:
        """Return the field error of `matrix`. A frame shows only one of the two real errors of each strong channel."""
        residual = self.model.basis.compute_intensity(observations.inputs @ matrix).sqrt() - observations.amplitude
        squared_error = residual.masked_fill(observations.is_invalid, 0).square().sum()
        return 2 * self.model.strong_channel_count * float(squared_error / observations.amplitude.square().sum())
