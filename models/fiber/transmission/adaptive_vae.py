"""The default Model: a field VAE that can add channels, or relax its output basis B and its input prior.

Held-out frames decide. To relax them, each pixel's column of the matrix is refined, and B becomes the span of the
refined fields. Shapes: K frames, N inputs, r input directions, P core pixels.
"""

import copy
import math
from typing import Self

import torch
from torch import Tensor

from models.core.compute import (
    ProgressCallback,
    compute_intensity,
    join_complex,
    run_cancellable,
    sample_normal,
    scale_progress,
)
from models.fiber.base import BinnedBatch, ModelSetup
from models.fiber.preprocessing import speckle_statistics
from models.fiber.preprocessing.binning import Binning
from models.fiber.preprocessing.channel_statistics import MAX_CHANNEL_COUNT
from models.fiber.preprocessing.speckle_statistics import compute_core_brightness, find_core, scatter_to_grid
from models.fiber.transmission import slm_response
from models.fiber.transmission.basis import OutputBasis
from models.fiber.transmission.drift import CalibrationDrift
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.gauge import estimate_phase_gauge
from models.fiber.transmission.input_space import EigenSpace, InputSpace
from models.fiber.transmission.pixel_fit import PixelData, PixelFit, RefinementOptions
from models.fiber.transmission.refinement import PixelProblem, RefinementSelector, create_independent_options

# With more modes than both limits allow, B costs far more than fitting each pixel, and saves no frames.
MAX_BASIS_MODES, MAX_MODES_PER_INPUT = 500, 4
MAX_REFINED_RANK = 4500  # of the inputs; a refinement decomposes their Gram matrix, at the cube of this cost
# Another channel is tried if the contrast implies this many more, and kept for this gain in score. Empirical.
MIN_CHANNEL_EXCESS, MIN_CHANNEL_GAIN = 0.1, 0.004
CHANNEL_TRIAL_SCORE_RANGE = 0.5, 0.99  # below it there are too few frames; above it no channel is missing
NEW_CHANNEL_AMPLITUDE = 0.3  # of its random start, relative to the first channel
NEW_CHANNEL_STEP_COUNT = 16  # more ELBO steps make a weak channel fit the noise
REFINED_TOLERANCE, IMPORTED_TOLERANCE = 5e-4, 1e-11  # fraction of a matrix's power that its own basis may drop


def is_basis_affordable(mode_count: int, input_count: int) -> bool:
    """Return whether a fit in the output basis is worth its cost for `mode_count` modes and `input_count` inputs."""
    return mode_count <= max(MAX_BASIS_MODES, MAX_MODES_PER_INPUT * input_count)


class AdaptiveVAE(FieldVAE):
    """A `FieldVAE` with an optional refinement of each pixel, which `select_refinement` chooses."""

    refinement: RefinementOptions | None = None  # None while the fit stays in the output basis
    _basis_fit: FieldVAE | None = None  # the fit that a refinement started from
    _training: tuple[InputSpace, BinnedBatch] | None = None  # kept from `fit_probes` until `select_refinement`

    @classmethod
    def from_matrix(cls, matrix: Tensor, frame_shape: tuple[int, int], setup: ModelSetup) -> Self:
        """Return the Model of a measured (N + 1, S, H · W) matrix in √counts, on the camera's own pixels."""
        model = cls(Binning.create_identity(frame_shape, matrix.device), setup)
        envelope = compute_intensity(matrix).sum((0, 1))
        is_core = envelope > IMPORTED_TOLERANCE * compute_core_brightness(envelope)
        model.core_mask, model.envelope, model.error = is_core.view(frame_shape), envelope[is_core], 0.01
        fields = matrix[..., is_core]
        rotation = model._align_phases(fields[:, 0])
        model._set_fields(fields * rotation, fields[None][:0], IMPORTED_TOLERANCE)
        model.background, model.output_phase = torch.zeros_like(model.envelope), -rotation.angle()
        return model

    def select_refinement(self, held_out: BinnedBatch, seed: int, progress: ProgressCallback) -> None:
        if training := self._training:
            self._training = None
            self.compute.retry_on_out_of_memory(lambda: self._select_structure(*training, held_out, seed, progress))

    def _fit_probes(
        self, probes: BinnedBatch, seed: int, step_count: int, progress: ProgressCallback, warm: bool
    ) -> None:
        warm = warm and self._restore_basis_fit()
        self.refinement = self.background = self.response = self._basis_fit = None
        if warm or self._is_basis_affordable(probes, progress):
            self._training = self._fit_probes_in_basis(probes, seed, step_count, progress, warm).input_space, probes
        else:
            self._training = self._fit_probes_independently(probes, seed, progress), probes

    def _fit(self, data: BinnedBatch, step_count: int, progress: ProgressCallback) -> None:
        self._training = None
        if options := self.refinement:
            data = self.align_frames(data)
        if not options:
            space = self._refit_prior_and_matrix(data, step_count, progress).input_space
        elif options.is_independent:
            start = self.basis.expand_coefficients(self.matrix)[:, 0] / self.envelope.sqrt()
            space = self._refine_independent(data, start, options, progress)
        else:
            self._restore_basis_fit()
            space = self._refit_prior_and_matrix(data, step_count, scale_progress(progress, 0, 0.3)).input_space
            problem = PixelProblem(space.to_eigen_space(), self._get_pixel_data(data))
            self._refine_basis_fit(problem, options, scale_progress(progress, 0.3, 1))
        self.uncertainty_factor = space.compute_uncertainty_factor()

    def _is_basis_affordable(self, probes: BinnedBatch, progress: ProgressCallback) -> bool:
        if is_basis_affordable(probes.frames[0].numel(), self.input_count):  # there are no more modes than pixels
            return True
        mode_count = run_cancellable(lambda: speckle_statistics.estimate_mode_count(probes.frames), progress)
        return is_basis_affordable(mode_count, self.input_count)

    def _fit_probes_independently(self, probes: BinnedBatch, seed: int, progress: ProgressCallback) -> InputSpace:
        """Run phase retrieval on the pixels with no basis. `select_refinement` or `fit` then refines them."""
        self.core_mask, self.envelope = find_core(probes.frames / probes.exposure[:, None, None])
        problem = PixelProblem.with_flat_prior(self._get_pixel_data(probes), self.compute, progress)
        is_smoothed = speckle_statistics.estimate_field_band(probes.frames) < math.inf
        weights = problem.retrieve_weights(seed, progress, is_smoothed=is_smoothed)
        response = slm_response.create_table("ideal", weights.device)
        fit = PixelFit(weights, torch.zeros_like(self.envelope), response, torch.zeros_like(self.envelope))
        self._apply_pixel_fit(problem.space, fit, create_independent_options(is_smoothed=is_smoothed), progress)
        return problem.space

    def _select_structure(
        self, space: InputSpace, probes: BinnedBatch, held_out: BinnedBatch, seed: int, progress: ProgressCallback
    ) -> None:
        """Choose between more channels and a refinement of each pixel, which assumes one channel."""
        space.progress = progress  # the fit's callback may belong to a thread that has ended
        self.update_latent_std(held_out)
        candidate, has_basis = copy.copy(self), not self.refinement
        if self.channel_count == 1 and min(len(probes), self.input_count) <= MAX_REFINED_RANK:
            aligned = self.align_frames(probes), self.align_frames(held_out)
            self._select_refinement(space.to_eigen_space(), *aligned, seed, progress)
        score = self.score_prediction(held_out)
        implied_count = min(self.channel_estimate.from_contrast - MIN_CHANNEL_EXCESS, MAX_CHANNEL_COUNT)
        min_score, max_score = CHANNEL_TRIAL_SCORE_RANGE
        while has_basis and candidate.channel_count < implied_count and min_score < score < max_score:
            candidate._add_channel(probes, seed, progress)
            if (candidate_score := candidate.score_prediction(held_out)) < score + MIN_CHANNEL_GAIN:
                break
            self.__dict__, score = dict(vars(candidate)), candidate_score
        if not self.refinement:
            self.uncertainty_factor = space.compute_uncertainty_factor()

    def _add_channel(self, probes: BinnedBatch, seed: int, progress: ProgressCallback) -> None:
        """Refit with one more channel, which starts as a random mixture of the first channel's columns."""
        count, device = len(self.basis.functions), self.matrix.device
        mixture = join_complex(sample_normal(2, count, count, seed=seed, device=device)) / (2 * count) ** 0.5
        channel = self.matrix[:, :count] @ mixture * (NEW_CHANNEL_AMPLITUDE * self.basis.variance.sqrt())
        self.matrix = torch.cat([self.matrix, channel], 1)
        self.drift_matrices = torch.nn.functional.pad(self.drift_matrices, (0, count))
        self._fit_probes_in_basis(probes, seed, NEW_CHANNEL_STEP_COUNT, progress, warm=True)

    def _select_refinement(
        self, space: EigenSpace, probes: BinnedBatch, held_out: BinnedBatch, seed: int, progress: ProgressCallback
    ) -> None:
        problem = PixelProblem(space, self._get_pixel_data(probes))
        weight = self.envelope * ~self.bad_pixel_mask[self.core_mask]
        selector = RefinementSelector(problem, self._get_pixel_data(held_out), weight, progress)
        if self.refinement:
            weights = self._get_pixel_weights(space)
            options = selector.select_independent(weights[..., selector.pixels], self.refinement, seed)
            if options.is_start_smoothed != self.refinement.is_start_smoothed:
                restart_progress = scale_progress(progress, 0, 0)
                weights = problem.retrieve_weights(seed, restart_progress, is_smoothed=options.is_start_smoothed)
            self._apply_pixel_fit(space, problem.refine_weights(weights, options, progress), options, progress)
            return
        predicted = (self.predict_measurement(held_out)[:, self.core_mask] / self.envelope)[:, selector.pixels]
        selected = selector.select_after_basis(self._get_pixel_weights(space, selector.pixels), predicted, seed)
        if selected and selected.is_independent:
            self._refine_independent(probes, seed, selected, progress)
        elif selected:
            self._refine_basis_fit(problem, selected, progress)

    def _refine_basis_fit(self, problem: PixelProblem, options: RefinementOptions, progress: ProgressCallback) -> None:
        fit = problem.refine_weights(self._get_pixel_weights(problem.space), options, progress)
        self._basis_fit = copy.copy(self)
        self._apply_pixel_fit(problem.space, fit, options, progress)

    def _refine_independent(
        self, data: BinnedBatch, start: Tensor | int, options: RefinementOptions, progress: ProgressCallback
    ) -> InputSpace:
        """Fit the pixels with a flat prior. `start` is a seed, or an (N + 1, P) matrix over √envelope."""
        problem = PixelProblem.with_flat_prior(self._get_pixel_data(data), self.compute, progress)
        if isinstance(start, int) or problem.is_near_threshold:
            retrieval_progress = scale_progress(progress, 0, 0.5)
            weights = problem.retrieve_weights(start, retrieval_progress, is_smoothed=options.is_start_smoothed)
        else:
            weights = problem.space.compute_weights(start)
        fit = problem.refine_weights(weights, options, scale_progress(progress, 0.5, 1))
        self._apply_pixel_fit(problem.space, fit, options, progress)
        return problem.space

    def _apply_pixel_fit(
        self, space: InputSpace, fit: PixelFit, options: RefinementOptions, progress: ProgressCallback
    ) -> None:
        """Set the Model's matrix, for a settled SLM, from `fit`."""
        fields = space.compute_matrix(fit.weights) * self.envelope.sqrt()
        fields *= run_cancellable(lambda: self._align_phases(fields), progress)
        if options.is_independent:
            self._basis_fit, self._drift = None, CalibrationDrift(space.frame_count, 0, fields.device)
        fields, drift_fields = self._drift.split_matrix(fields)
        self.response = None
        if options.response_type != "ideal":
            self.response, fields = slm_response.normalize_table(fit.response, fields)
        run_cancellable(
            lambda: self._set_fields(fields[:, None], drift_fields[:, :, None], REFINED_TOLERANCE), progress
        )
        self.refinement, self.background = options, fit.background * self.envelope

    def _set_fields(self, fields: Tensor, drift_fields: Tensor, tolerance: float) -> None:
        """Set the basis and the matrices from (N + 1, S, P) `fields` and (J, N + 1, S, P) `drift_fields` in √counts."""
        self.basis = OutputBasis.from_fields(self.core_mask, self.envelope, fields, tolerance)
        self.matrix, self.drift_matrices = self.basis.project_fields(fields), self.basis.project_fields(drift_fields)
        self.uncertainty_factor, self.blur = self.matrix[:, :0], 0.0

    def _align_phases(self, fields: Tensor) -> Tensor:
        """Return the (P,) unit factors that flatten the phase of an (N + 1, P) matrix, as the Actor's start assumes."""
        is_bright = self.envelope > speckle_statistics.MIN_CORE_FRACTION * compute_core_brightness(self.envelope)
        bright_area = scatter_to_grid(is_bright[None], self.core_mask)[0]
        rotation = torch.ones_like(fields[0])
        rotation[is_bright], _ = estimate_phase_gauge(fields[:-1, is_bright], bright_area, is_bright[is_bright])
        return rotation

    def _restore_basis_fit(self) -> bool:
        """Undo any refinement. Return False if the Model has no fit in the band-limited basis to restore."""
        if fit := self._basis_fit:
            self.basis, self.blur = fit.basis, fit.blur
            self.matrix, self.drift_matrices = fit.matrix, fit.drift_matrices
            self.background = self.response = self._basis_fit = None
        return self.background is None

    def _get_pixel_data(self, data: BinnedBatch) -> PixelData:
        indices = torch.arange(1, len(self.envelope) + 1, device=self.core_mask.device)
        pixel_map = self.binning.interleave_tiles(scatter_to_grid(indices[None], self.core_mask)[0] - 1)
        intensity, clipped = data.frames[:, self.core_mask].div_(self.envelope), data.clipped[:, self.core_mask]
        encoding = self.setup.encoding
        return PixelData(data.masks, data.previous_masks, data.exposure, intensity, clipped, pixel_map, encoding)

    def _get_pixel_weights(self, space: InputSpace, pixels: Tensor | slice = slice(None)) -> Tensor:
        """Return the (2, r, pixels) weights of the current estimate, for fields over √envelope."""
        functions = self.basis.functions.scale_pixels((self.basis.scale / self.envelope).sqrt())
        chunks = self._get_start_weights(space).split(128, 1)
        return torch.cat([functions.expand(chunk)[:, :, 0, pixels] for chunk in chunks], 1)
