"""A Gaussian prior over a lab's samples, learned from their signals alone by Bayesian unrolling.

    sample = envelope ⊙ (level + Gaussian field with an isotropic spectrum)

The envelope is a smooth function of position. Values are in the normalized units of the first training problem.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from models.core.compute import ProgressCallback, run_cancellable
from models.inverse import unrolling
from models.inverse.error_bars import DictionarySensing, compute_pixel_posterior
from models.inverse.method_types import Gradient
from models.inverse.operators import RandomStream, SeparableDictionary, create_dct_matrix
from models.inverse.sensing_problem import SampleEstimate, SensingProblem

SPECTRUM_KNOT_COUNT, ENVELOPE_KNOT_COUNT = 10, 7  # the second is per axis. Both determine the shapes of stored priors.
LEARNING_RATE, BATCH_SIZE, SAMPLE_COUNT = 0.12, 16, 8  # training settings; empirical
MAX_SOLVER_STEPS, SOLVER_TOLERANCE = 400, 1e-5
NOISE_RATIO_COUNT = 40  # candidate noise-to-prior variance ratios in `estimate_sample`


class SamplePrior(nn.Module):
    """The learned envelope, level, spectrum and noise. Parameter names are the keys of stored priors."""

    def __init__(self) -> None:
        super().__init__()
        self.log_spectrum = nn.Parameter(torch.zeros(SPECTRUM_KNOT_COUNT))
        self.log_envelope = nn.Parameter(torch.zeros(ENVELOPE_KNOT_COUNT, ENVELOPE_KNOT_COUNT))
        self.level, self.log_noise = nn.Parameter(torch.zeros(())), nn.Parameter(torch.tensor(math.log(0.2)))

    def compute_envelope(self, shape: tuple[int, int]) -> Tensor:
        """Return the flattened (P,) envelope for images of `shape`."""
        positions = (torch.linspace(0, ENVELOPE_KNOT_COUNT - 1, side, device=self.level.device) for side in shape)
        rows, columns = (_compute_interpolation_weights(axis, ENVELOPE_KNOT_COUNT) for axis in positions)
        return (rows @ self.log_envelope @ columns.T).exp().flatten()

    def compute_spectrum(self, shape: tuple[int, int]) -> Tensor:
        """Return the (P,) variance of each DCT coefficient. The initial values give a signal of about unit variance."""
        ky, kx = (torch.arange(side, device=self.level.device) * max(shape) / side for side in shape)
        log_frequency = ky[:, None].hypot(kx).flatten().log1p()
        initial = (-log_frequency).exp()
        positions = log_frequency / log_frequency.max() * (SPECTRUM_KNOT_COUNT - 1)
        learned = (2 * _compute_interpolation_weights(positions, SPECTRUM_KNOT_COUNT) @ self.log_spectrum).exp()
        return learned * initial / initial.sum() / 2

    def fit(self, problems: list[SensingProblem], steps: int, gradient: Gradient, progress: ProgressCallback) -> None:
        """Train on `problems` for `steps` steps. Each has (N, M) signals; all share one image shape and one unit."""
        shape, rng = problems[0].shape, RandomStream(0)
        dct = _create_dct_dictionary(problems[0])
        schedule = [problem for problem in problems for _ in range(-(-len(problem.signal) // BATCH_SIZE))]

        def create_batch(step: int) -> tuple[unrolling.Latent, Tensor]:
            problem, envelope = schedule[step % len(schedule)], self.compute_envelope(shape)
            y = problem.signal[rng.sample_permutation(len(problem.signal), envelope.device)[:BATCH_SIZE]]
            psi = (-2 * self.log_noise.clamp(min=-5)).exp().expand(y.shape[1])
            operator = DictionarySensing(problem.patterns * envelope, dct)
            offset = self.level / math.sqrt(math.prod(shape)) * operator.patterns.sum(1)
            precision = 1 / self.compute_spectrum(shape)
            return unrolling.Latent(operator, precision, psi, offset=offset, tolerance=SOLVER_TOLERANCE), y

        options = {"solver_steps": MAX_SOLVER_STEPS, "samples": SAMPLE_COUNT}
        unrolling.fit(self.parameters(), create_batch, steps, LEARNING_RATE, gradient, progress=progress, **options)

    @torch.no_grad()
    def estimate_sample(self, problem: SensingProblem, is_exact: bool, progress: ProgressCallback) -> SampleEstimate:
        """Return the posterior of `problem`. The level, scale and noise are refitted, as its units may differ."""
        envelope = self.compute_envelope(problem.shape)
        dct = _create_dct_dictionary(problem)
        spectrum = self.compute_spectrum(problem.shape)
        # The signals do not constrain the envelope at dark pixels, so it is clamped to its illuminated maximum.
        envelope = envelope.clamp(max=envelope[problem.bright_mask].max())
        patterns = problem.patterns * envelope
        covariance = DictionarySensing(patterns, dct).compute_covariances(spectrum, progress)[0]
        values, vectors = run_cancellable(lambda: torch.linalg.eigh(covariance.double()), progress)
        y, uniform_signal = problem.signal.double() @ vectors, patterns.sum(1).double() @ vectors
        ratios = values.mean() * torch.logspace(-4.5, 2, NOISE_RATIO_COUNT, dtype=y.dtype, device=y.device)
        variances = values.relu() + ratios[:, None]
        levels = (y * uniform_signal / variances).sum(1) / (uniform_signal.square() / variances).sum(1).clamp(min=1e-20)
        scales = ((y - levels[:, None] * uniform_signal).square() / variances).mean(1)
        best = (len(y) * scales.log() + variances.log().sum(1)).argmin()
        level, scale = levels[best].float(), scales[best].float()
        centered = replace(problem, patterns=patterns, signal=problem.signal - level * patterns.sum(1))
        noise = scale * ratios[best].float()
        estimate = compute_pixel_posterior(centered, dct, scale * spectrum, noise, is_exact, progress)
        mean, variance = envelope * (estimate.mean + level), envelope.square() * estimate.variance
        mask = problem.illuminated_mask
        return replace(estimate, mean=mean * mask, variance=variance.where(mask, variance.max()))


def _create_dct_dictionary(problem: SensingProblem) -> SeparableDictionary:
    device = problem.patterns.device
    rows, columns = (create_dct_matrix(side, torch.arange(side, device=device)).float().T for side in problem.shape)
    return SeparableDictionary(problem.shape, [(rows, columns)])


def _compute_interpolation_weights(positions: Tensor, knot_count: int) -> Tensor:
    """Return the (len(`positions`), `knot_count`) weights of linear interpolation between unit-spaced knots."""
    return (1 - (positions[:, None] - torch.arange(knot_count, device=positions.device)).abs()).relu()
