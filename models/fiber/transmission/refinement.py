"""Model selection for the field VAE: held-out frames decide how far to relax the output basis and the input prior.

Candidates are compared on a strip of pixels through the core, which costs a few percent of a fit. Shapes: K frames, N
inputs, r input directions, P core pixels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from models.core.compute import ComputeContext, ProgressCallback, compute_intensity
from models.core.metrics import compute_speckle_correlation
from models.fiber.transmission import slm_response
from models.fiber.transmission.input_space import EigenSpace
from models.fiber.transmission.operator import to_exposed_fields
from models.fiber.transmission.pixel_fit import PixelData, PixelFit, RefinementOptions, refine_pixels, retrieve_pixels
from models.fiber.transmission.prior import InputPrior
from models.fiber.transmission.slm_response import ResponseType

STRIP_PIXELS, MIN_STRIP_ROWS, MAX_STRIP_COLUMNS = 384, 8, 128


@dataclass(frozen=True)
class SelectionOptions:
    """Constants of the selection. Scores are held-out speckle correlations. Origin: empirical, on the emulator."""

    screening_step_count: int = 6
    evaluation_step_count: int = 16
    min_gain: float = 0.005  # in score, for the fit to leave the output basis
    min_option_gain: float = 0.002  # for one candidate to replace another
    max_restart_score: float = 0.85  # above this, the first fit is not in a local minimum that a restart would escape
    max_cheap_inputs: int = 100  # up to which a restart costs so little that it is always tried
    ridges: tuple[float, ...] = (0.3, 3.0, 0.03)  # the first is the default
    independent_ridges: tuple[float, ...] = (0.1, 0.5, 0.01)
    smoothing: float = 0.03
    min_frames_per_input: float = 1.8  # for an independent fit; below 2 there are fewer equations than unknowns
    safe_frames_per_input: int = 5  # from which no pixel is likely to stay in a local minimum
    max_annealed_per_input: int = 8  # frames; more do not change which minimum is found
    min_eigenvalue: float = 1e-4  # of an input direction, relative to the weighted mean


OPTIONS = SelectionOptions()


def create_independent_options(*, is_smoothed: bool) -> RefinementOptions:
    """Return the options of an independent fit before held-out frames have tuned them."""
    smoothing = OPTIONS.smoothing if is_smoothed else 0.0
    return RefinementOptions(True, OPTIONS.independent_ridges[0], smoothing, "ideal", is_smoothed)


@dataclass(frozen=True)
class PixelProblem:
    """Training frames with their input space."""

    space: EigenSpace
    data: PixelData

    @staticmethod
    def with_flat_prior(data: PixelData, compute: ComputeContext, progress: ProgressCallback) -> "PixelProblem":
        """Return the problem of `data` with an isotropic input prior."""
        inputs = to_exposed_fields(data.masks, data.exposure, data.encoding)
        prior = InputPrior.create_flat(data.masks.shape[1:], inputs.device)
        return PixelProblem(EigenSpace(inputs, prior, OPTIONS.min_eigenvalue, compute, progress), data)

    @property
    def input_count(self) -> int:
        return self.data.masks[0].numel()

    @property
    def frames_per_input(self) -> float:
        return len(self.data.masks) / self.input_count

    @property
    def is_near_threshold(self) -> bool:
        """Whether the frames are so few that some pixels may be left in a local minimum."""
        return self.frames_per_input < OPTIONS.safe_frames_per_input

    def retrieve_weights(self, start: Tensor | int, progress: ProgressCallback, *, is_smoothed: bool) -> Tensor:
        """Return (2, r, P) weights from a seed, or from an (N + 1, P) estimate of the matrix."""
        problem = self._annealed_subset
        weights = start if isinstance(start, int) else problem.space.compute_weights(start)
        weights = retrieve_pixels(problem.space, problem.data, weights, progress, is_smoothed=is_smoothed)
        return weights if problem is self else self.space.compute_weights(problem.space.compute_matrix(weights))

    def refine_weights(self, start: Tensor, options: RefinementOptions, progress: ProgressCallback) -> PixelFit:
        """Refine all pixels from (2, r, P) `start`. With many frames for each input, fewer steps are taken."""
        step_count = 30 if self.frames_per_input < OPTIONS.max_annealed_per_input else 12
        return refine_pixels(self.space, self.data, start, options, step_count, progress)

    @cached_property
    def _annealed_subset(self) -> "PixelProblem":
        data = self.data
        if self.frames_per_input < 2 * OPTIONS.max_annealed_per_input:
            return self
        # A random subset, as consecutive frames of a phase-stepping series may leave input directions unprobed.
        order = torch.randperm(len(data.masks), generator=torch.Generator().manual_seed(0), device="cpu")
        rows = order[: OPTIONS.max_annealed_per_input * self.input_count].to(data.masks.device)
        masks, intensity, clipped = data.masks[rows], data.intensity[rows], data.clipped[rows]
        subset = PixelData(masks, None, data.exposure[rows], intensity, clipped, data.pixel_map, data.encoding)
        return PixelProblem.with_flat_prior(subset, self.space.compute, self.space.progress)


@dataclass(frozen=True)
class RefinementCandidate:
    """One set of options, with the problem and the start that it is evaluated on."""

    options: RefinementOptions
    problem: PixelProblem  # on the strip
    start: Tensor  # (2, r, strip pixels)
    score: float = -1.0  # until it is evaluated


class RefinementSelector:
    """Chooses `RefinementOptions` by their held-out score on a strip of pixels."""

    def __init__(self, problem: PixelProblem, held_out: PixelData, weight: Tensor, progress: ProgressCallback) -> None:
        """`weight` (P,) is each pixel's envelope, or 0 for a bad pixel, so that scores are those of counts."""
        pixel_map = _select_strip(problem.data.pixel_map)
        self.pixels = pixel_map[pixel_map >= 0]  # the strip's indices among all core pixels
        self._problem = PixelProblem(problem.space, problem.data.select_pixels(pixel_map))
        self._held_out, self._weight = held_out.select_pixels(pixel_map), weight[self.pixels]
        # Only cancellation is forwarded, because a candidate's loss is not the Model's.
        self._progress: ProgressCallback = lambda done=None, loss=None: progress()

    def select_after_basis(self, start: Tensor, predicted: Tensor, seed: int) -> RefinementOptions | None:
        """Return the options that score better than a fit in the output basis, or None if there are none.

        `start` is that fit's (2, r, strip pixels) weights, and `predicted` is its held-out intensity on the strip.
        """
        baseline = self._score_intensity(predicted)
        if baseline > 1 - OPTIONS.min_gain:
            return None
        options = RefinementOptions(False, OPTIONS.ridges[0], 0.0, self._response_types[-1])
        first = RefinementCandidate(options, self._problem, start)
        screened = self._evaluate(first, is_screening=True)
        is_promising = screened.score >= baseline + 0.6 * OPTIONS.min_gain
        best = self._tune(first, OPTIONS.ridges) if is_promising else screened
        is_cheap = self._problem.input_count <= OPTIONS.max_cheap_inputs
        has_enough_frames = self._problem.frames_per_input >= OPTIONS.min_frames_per_input
        can_improve = has_enough_frames and best.score < 1 - OPTIONS.min_gain
        if can_improve and (is_promising or is_cheap or baseline < OPTIONS.max_restart_score):
            unsmoothed, smoothed = (self._restart(seed, is_smoothed=is_smoothed) for is_smoothed in (False, True))
            best = self._choose(best, [self._tune(self._choose(unsmoothed, [smoothed]), OPTIONS.independent_ridges)])
        return best.options if best.score >= baseline + OPTIONS.min_gain else None

    def select_independent(self, start: Tensor, options: RefinementOptions, seed: int) -> RefinementOptions:
        """Return the best options for a fit that was retrieved with `options`, to the strip's weights `start`."""
        best = self._evaluate(RefinementCandidate(options, self._problem, start))
        # The margins are larger here, because restarting all pixels doubles the time.
        if options.is_start_smoothed and best.score < 1 - 4 * OPTIONS.min_gain:
            restarted = self._restart(seed, is_smoothed=False)
            best = restarted if restarted.score > best.score + 2 * OPTIONS.min_gain else best
        return self._tune(best, OPTIONS.independent_ridges).options

    @cached_property
    def _flat_problem(self) -> PixelProblem:
        return PixelProblem.with_flat_prior(self._problem.data, self._problem.space.compute, self._progress)

    @property
    def _response_types(self) -> tuple[ResponseType, ...]:
        return ("ideal",) if self._problem.data.previous_masks is None else ("ideal", "static", "transient")

    def _restart(self, seed: int, *, is_smoothed: bool) -> RefinementCandidate:
        start = self._flat_problem.retrieve_weights(seed, self._progress, is_smoothed=is_smoothed)
        options = create_independent_options(is_smoothed=is_smoothed)
        return self._evaluate(RefinementCandidate(options, self._flat_problem, start))

    def _tune(self, candidate: RefinementCandidate, ridges: Iterable[float]) -> RefinementCandidate:
        """Search one option at a time, from the simplest value of each."""
        best = replace(candidate, options=replace(candidate.options, response_type="ideal"))
        if best.score < 0:
            best = self._evaluate(best)
        variations: list[Callable[[RefinementOptions], list[RefinementOptions]]] = [
            lambda options: [replace(options, response_type=value) for value in self._response_types],
            lambda options: [replace(options, ridge=value) for value in ridges],
            lambda options: [replace(options, smoothing=value) for value in (0.0, OPTIONS.smoothing)],
        ]
        for vary in variations:
            others = [replace(best, options=options) for options in vary(best.options) if options != best.options]
            best = self._choose(best, map(self._evaluate, others))
        return best

    @staticmethod
    def _choose(best: RefinementCandidate, others: Iterable[RefinementCandidate]) -> RefinementCandidate:
        """Return `best`, replaced in turn by each of `others` that scores significantly higher."""
        for other in others:
            if other.score >= best.score + OPTIONS.min_option_gain:
                best = other
        return best

    def _evaluate(self, candidate: RefinementCandidate, *, is_screening: bool = False) -> RefinementCandidate:
        """Return `candidate` with its held-out score after a short refinement on the strip."""
        space, data, held_out = candidate.problem.space, candidate.problem.data, self._held_out
        step_count = OPTIONS.screening_step_count if is_screening else OPTIONS.evaluation_step_count
        fit = refine_pixels(space, data, candidate.start, candidate.options, step_count, self._progress)
        inputs = to_exposed_fields(held_out.masks, held_out.exposure, held_out.encoding)
        inputs = slm_response.apply_table(fit.response, held_out.index_table(fit.response), inputs)
        fields = inputs @ space.compute_matrix(fit.weights)[: inputs.shape[1]]
        return replace(candidate, score=self._score_intensity(compute_intensity(fields) + fit.background))

    def _score_intensity(self, predicted: Tensor) -> float:
        measured = self._held_out.intensity
        predicted = torch.where(self._held_out.clipped, predicted.minimum(measured), predicted).nan_to_num(0, 0, 0)
        return compute_speckle_correlation(predicted * self._weight, measured * self._weight)


def _select_strip(pixel_map: Tensor) -> Tensor:
    """Return the window of `pixel_map` that is centred on its widest rows, so that it includes the core's edges."""
    counts = (pixel_map >= 0).sum(1)
    widest_rows = (counts == counts.max()).nonzero()[:, 0]
    centre = int(widest_rows[len(widest_rows) // 2])
    row_count = max(MIN_STRIP_ROWS, STRIP_PIXELS // min(int(counts.max()), MAX_STRIP_COLUMNS))
    first_row = min(max(centre - row_count // 2, 0), max(len(pixel_map) - row_count, 0))
    first_column = int((pixel_map[centre] >= 0).nonzero()[0])
    return pixel_map[first_row : first_row + row_count, first_column : first_column + MAX_STRIP_COLUMNS]
