"""The unrolled Actor: phase conjugation, followed by a fixed number of gradient steps through the frozen Model.

Only each step's size, momentum and look-ahead are learned, so they transfer to new targets and to a refitted Model.
Shapes: T or B targets, N = h · w inputs, P core pixels. r is the Pearson correlation of an image with its target.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from models.core.compute import ProgressCallback, run_cancellable, scale_progress, sum_channel_intensities
from models.fiber.transmission.input_spectrum import InputSpectrum
from models.fiber.transmission.operator import HasTransmission, Transmission, TransmissionOperator, to_flat_phase_fields

# The initial schedule. Its rows are the log step size, the logit of the momentum, and the look-ahead, at evenly spaced
# times from the first step to the last. Origin: learned on emulated and measured fibers, with digits and photographs.
# benchmarks/actor_schedule.py learns such a schedule, and scores it against this one.
SCHEDULE = (
    (-2.53, -1.77, -2.05, -2.01, -2.21, -2.28, -2.45, -3.19),
    (-0.29, 0.39, 1.56, 1.68, 1.79, 1.88, 1.62, 1.58),
    (0.16, 0.27, 0.17, -0.02, 0.06, 0.01, 0.04, 0.36),
)


@dataclass(frozen=True)
class UnrolledActorOptions:
    """Constants of the unrolled Actor. Origin: empirical, on the emulator."""

    training_target_count: int = 16  # sampled again in each round
    learning_rate: float = 0.04  # of the schedule
    squared_gradient_decay: float = 0.95  # for each step
    # As a target's in-band fraction falls from the first value to the second, its light weight rises 1000-fold.
    focus_band_range: tuple[float, float] = (0.8, 0.5)
    max_deficit: float = 0.025  # a target with a larger 1 - r gets another pass through all steps
    extra_pass_count: int = 2  # at most
    adjustment_stride: int = 2  # a mask that is nearly right needs only every second step
    min_polished_correlation: float = 0.85  # below this, r is limited by too few inputs and not by too few steps
    polishing_step_count: int = 300
    polishing_rate: float = 0.4
    min_spectrum_targets: int = 32  # for an `InputSpectrum` to amortise the transform of the matrix
    min_spectrum_columns: int = 600  # of the matrix, for it to amortise the transforms in each step
    max_spectrum_fraction: float = 0.85  # of the frequencies, likewise
    spectrum_error_fraction: float = 0.15  # of the Model's error, that the skipped frequencies may add


OPTIONS = UnrolledActorOptions()


class NormalizedTargets(NamedTuple):
    """Targets with the statistics that `ProjectionLoss` needs at every step."""

    targets: Tensor  # (B, P), each with unit norm after subtracting its mean
    mean: Tensor  # (B, 1), over the whole frame
    envelope_covariance: Tensor  # (B, 1)
    light_weight: Tensor  # (B, 1), the w of the loss


class ProjectionLoss:
    """The Actor's loss, 1 - r - w · log(intensity on target), through a fixed transmission matrix.

    r is the correlation expected from the real fiber. The Model's error adds a speckle field of variance v, so a
    predicted intensity I has a mean of I + v and a mean square of (I + v)² + (2Iv + v²) / S, with S channels. A mask
    therefore has a low r if its image is dim, or if it relies on poorly probed input directions.

    For a target finer than the speckle grain, such as one pixel, a far dimmer super-oscillating spot would increase r
    slightly. w is raised for such a target, so that the result is an ordinary focus.
    """

    def __init__(self, transmission: Transmission, light_weight: float, spectrum: InputSpectrum | None = None) -> None:
        """With a `spectrum`, the products skip the other frequencies of the inputs."""
        dtype, factor, self._spectrum = transmission.compute.dtype, transmission.uncertainty_factor, spectrum
        if spectrum:
            transmission = replace(transmission, matrix=spectrum.transform_matrix(transmission.matrix))
            factor = None if factor is None else spectrum.transform_matrix(factor)
        transmission, self._pad_values = transmission.pad_pixels()
        self.operator, self._channel_count = transmission.create_operator(), transmission.channel_count
        self._uncertainty = None if factor is None else TransmissionOperator(factor, None, dtype)
        self._transmission, self._light_weight, self._encoding = transmission, light_weight, transmission.encoding
        self._profiles = torch.stack([torch.ones_like(transmission.envelope), transmission.envelope])
        self._envelope_sum, self._envelope_square = self._profiles @ transmission.envelope

    def compute_conjugate_masks(self, targets: Tensor) -> Tensor:
        """Return (B, N) masks by phase conjugation of fields with the (B, P) `targets` intensity and zero phase."""
        fields = to_flat_phase_fields(self._pad_values(targets).clamp(min=0).sqrt(), self._channel_count)
        return self._encoding.project_field(self._to_inputs(self.operator.adjoint(fields)))

    def _to_inputs(self, spectra: Tensor) -> Tensor:
        return self._spectrum.adjoint(spectra) if self._spectrum else spectra

    def normalize_targets(self, targets: Tensor) -> NormalizedTargets:
        """Return (B, P) `targets` intensities in the form that `evaluate_phases` takes."""
        area, (high, low), targets = self._transmission.frame_area, OPTIONS.focus_band_range, self._pad_values(targets)
        total, on_envelope = (targets @ self._profiles.T).split(1, 1)
        scale = (_dot_rows(targets, targets) - total.square() / area).clamp(min=1e-12).rsqrt()
        fineness = (high - self._compute_in_band_fraction(targets.clamp(min=0).sqrt())[:, None]) / (high - low)
        weight = (self._light_weight * 1000 ** fineness.clamp(0, 1)).clamp(max=3)
        mean = total * scale / area
        return NormalizedTargets(targets * scale, mean, on_envelope * scale - self._envelope_sum * mean, weight)

    def _compute_in_band_fraction(self, amplitude: Tensor) -> Tensor:
        """Return the (B,) fraction of the power of (B, P) `amplitude` that is no finer than the speckle grain."""
        if (functions := self._transmission.functions) and self._transmission.is_band_limited:
            in_band = functions.expand(functions.project(amplitude[:, None]))[:, 0]
            return torch.cosine_similarity(amplitude, in_band).square()
        # Without a band-limited basis, compare how well the matrix reproduces each field and a flat one.
        amplitude = torch.cat([amplitude, self._transmission.envelope.sqrt()[None]])
        fields = to_flat_phase_fields(amplitude, self._channel_count)
        inputs = self.operator.adjoint(fields)
        reproduced = self.operator.forward(inputs) - self.operator.forward(torch.zeros_like(inputs[:1]))
        similarity = torch.cosine_similarity(fields.flatten(1), reproduced.flatten(1).float())
        return similarity[:-1] / similarity[-1]

    def evaluate_phases(self, phases: Tensor, normalized: NormalizedTargets) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (B,) loss of (B, N) `phases`, its (B, N) analytic gradient, and the (B,) expected r."""
        (targets, target_mean, envelope_covariance, weight), area = normalized, self._transmission.frame_area
        inputs = self._encoding.to_split_field(phases)
        spectra = self._spectrum.forward(inputs) if self._spectrum else inputs
        fields = self.operator.forward(spectra).unflatten(2, (self._channel_count, -1))
        intensity = sum_channel_intensities(fields.transpose(0, 1)).float()
        variance = self._transmission.error + torch.zeros_like(target_mean)  # v, over the envelope
        if self._uncertainty:
            uncertain_fields = self._uncertainty.forward(spectra)
            variance = variance + uncertain_fields.flatten(1).float().square().sum(1, keepdim=True)

        total, on_envelope = (intensity @ self._profiles.T).split(1, 1)
        on_target = _dot_rows(intensity, targets).clamp(min=1e-20)
        mean = (total + variance * self._envelope_sum) / area
        excess = 1 + 1 / self._channel_count  # mean square of the error's intensity, over its squared mean
        cross_term = excess * (on_envelope + variance * self._envelope_square)
        squares = torch.linalg.vector_norm(intensity, dim=1, keepdim=True).square()
        squares = squares + variance * (cross_term + excess * on_envelope)
        scale = (squares - area * mean.square()).clamp(min=1e-20).rsqrt()
        r = (on_target - total * target_mean + variance * envelope_covariance) * scale

        norm_term = r * scale.square()  # from differentiating the image's norm, in the denominator of r
        slope = 2 * torch.cat([scale * target_mean - norm_term * mean, excess * norm_term * variance], 1)
        slope = (
            (slope @ self._profiles)
            .addcmul_(intensity, 2 * norm_term)
            .addcmul_(targets, -2 * (scale + weight / on_target))
        )
        gradient = self.operator.adjoint((fields * slope.to(fields.dtype)[:, None, None]).flatten(2)).float()
        if self._uncertainty:
            variance_slope = norm_term * (cross_term - mean * self._envelope_sum) - scale * envelope_covariance
            gradient = gradient.addcmul(self._uncertainty.adjoint(uncertain_fields), 2 * variance_slope[..., None])
        loss = 1 - r - weight * (on_target / (area * target_mean)).log()
        return loss[:, 0], self._encoding.compute_mask_gradient(inputs, self._to_inputs(gradient)), r[:, 0]


def _dot_rows(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _select_spectrum(transmission: Transmission, target_count: int) -> InputSpectrum | None:
    """Return the input frequencies that matter at the Model's error, or None if all inputs are as fast."""
    matrix = transmission.matrix
    if target_count < OPTIONS.min_spectrum_targets or matrix.shape[1] < OPTIONS.min_spectrum_columns:
        return None
    tolerance = OPTIONS.spectrum_error_fraction * transmission.error
    spectrum = InputSpectrum.from_matrix(matrix, transmission.input_shape, tolerance)
    return spectrum if len(spectrum.index) <= OPTIONS.max_spectrum_fraction * len(matrix) else None


class UnrolledActor(nn.Module):
    """Computes phase masks from 0 to `max_phase`, the SLM's stroke, for (T, P) target intensities on the core."""

    def __init__(
        self, step_count: int, light_weight: float, device: torch.device, seed: int = 0, max_phase: float = 2 * torch.pi
    ) -> None:
        super().__init__()
        self.light_weight, self._max_phase = light_weight, max_phase
        rows = [np.interp(np.linspace(0, 1, step_count), np.linspace(0, 1, len(row)), row) for row in SCHEDULE]
        self.schedule = nn.Parameter(torch.tensor(np.stack(rows), dtype=torch.float32, device=device))
        self._generator = torch.Generator().manual_seed(seed)

    def forward(
        self,
        objective: ProjectionLoss,
        targets: Tensor,
        progress: ProgressCallback,
        start: Tensor | None = None,
        stride: int = 1,
    ) -> tuple[Tensor, Tensor]:
        """Return (B, N) phases, and the (B,) expected 1 - r before the last step.

        `start` replaces conjugation. Only every `stride`-th step of the schedule is taken, ending with the last.
        """
        phases = objective.compute_conjugate_masks(targets) if start is None else start
        normalized = objective.normalize_targets(targets)
        velocity, squares = torch.zeros_like(phases), torch.zeros_like(phases)
        schedule = self.schedule[:, (self.schedule.shape[1] - 1) % stride :: stride]
        sizes = -schedule[0].exp() * torch.arange(1, schedule.shape[1] + 1, device=phases.device).sqrt()
        for size, momentum, look_ahead in zip(sizes, schedule[1].sigmoid(), schedule[2], strict=True):
            progress()
            extrapolated = self._clamp_to_stroke(torch.addcmul(phases, velocity, look_ahead))
            _, gradient, r = objective.evaluate_phases(extrapolated, normalized)
            # Inputs couple with very different strengths, so each step is normalised by that input's own gradients.
            squares.mul_(OPTIONS.squared_gradient_decay).addcmul_(gradient.detach(), gradient.detach())
            step = (squares + (0.002 * squares.mean(1, keepdim=True) + 1e-30)).rsqrt_() * gradient
            velocity = (momentum * velocity).addcmul_(step, size)
            phases = phases + velocity
        return self._clamp_to_stroke(phases), 1 - r

    def _clamp_to_stroke(self, phases: Tensor) -> Tensor:
        """Return the nearest phases within the stroke. The steps update unclamped phases, which can cross the gap."""
        half_gap = torch.pi - self._max_phase / 2
        if half_gap <= 0:
            return phases
        return ((phases + half_gap).remainder(2 * torch.pi) - half_gap).clamp(0, self._max_phase)

    def fit(self, model: HasTransmission, targets: Tensor, step_count: int, progress: ProgressCallback) -> None:
        """Train the schedule through all unrolled steps on a sample of `targets`, and keep the one of lowest loss.

        Only the gradient's sign is used, because its magnitude varies by orders of magnitude through so many steps.
        """
        objective = ProjectionLoss(model.get_transmission(), self.light_weight)
        order = torch.randperm(len(targets), generator=self._generator, device="cpu")
        batch = targets[order[: OPTIONS.training_target_count]]
        min_loss, best = targets.new_full((), torch.inf), self.schedule.data.clone()
        for step in range(step_count):
            phases, _ = self(objective, batch, progress)
            loss = objective.evaluate_phases(phases, objective.normalize_targets(batch))[0].mean()
            best, min_loss = torch.where(loss < min_loss, self.schedule.data, best), min_loss.fmin(loss.detach())
            if step + 1 < step_count:
                (gradient,) = run_cancellable(partial(torch.autograd.grad, loss, self.schedule), progress)
                self.schedule.data -= OPTIONS.learning_rate * gradient.sign()
            progress((step + 1) / step_count, loss.detach())
        self.schedule.data = best

    @torch.no_grad()
    def adjust_masks(
        self, model: HasTransmission, targets: Tensor, masks: Tensor, progress: ProgressCallback
    ) -> Tensor:
        """Return (T, h, w) masks that are optimised from `masks`, for a `model` that has changed slightly."""
        transmission = model.get_transmission()
        objective = ProjectionLoss(transmission, self.light_weight)
        phases, _ = self(objective, targets, progress, masks.flatten(1), OPTIONS.adjustment_stride)
        return transmission.encoding.normalize_masks(phases.view_as(masks))

    @torch.no_grad()
    def polish_masks(
        self, model: HasTransmission, targets: Tensor, masks: Tensor, progress: ProgressCallback
    ) -> Tensor:
        """Return the (T, h, w) `masks`, after Adam on those that an ill-conditioned matrix left unconverged."""
        transmission = model.get_transmission()
        objective, phases = ProjectionLoss(transmission, self.light_weight), masks.flatten(1).clone()
        for rows in transmission.compute.split_rows(len(targets), 2 * targets.shape[1]):
            loss, _, r = objective.evaluate_phases(phases[rows], objective.normalize_targets(targets[rows]))
            is_unconverged = (r > OPTIONS.min_polished_correlation) & (r < 1 - OPTIONS.max_deficit)
            if len(selected := is_unconverged.nonzero()[:, 0]):
                start, normalized = phases[rows][selected], objective.normalize_targets(targets[rows][selected])
                chunk_progress = scale_progress(progress, rows.start / len(targets), rows.stop / len(targets))
                polished = self._run_adam(objective, normalized, start, chunk_progress)
                is_better = objective.evaluate_phases(polished, normalized)[0] < loss[selected]
                phases[rows.start + selected] = torch.where(is_better[:, None], polished, start)
        return transmission.encoding.normalize_masks(phases.view_as(masks))

    def _run_adam(
        self, objective: ProjectionLoss, normalized: NormalizedTargets, start: Tensor, progress: ProgressCallback
    ) -> Tensor:
        phases, step_count = start.clone(), OPTIONS.polishing_step_count
        optimizer = torch.optim.Adam([phases], OPTIONS.polishing_rate, (0.9, 0.99), eps=1e-12)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        for step in range(step_count):
            phases.grad = objective.evaluate_phases(self._clamp_to_stroke(phases), normalized)[1]
            optimizer.step()
            scheduler.step()
            progress((step + 1) / step_count)
        return self._clamp_to_stroke(phases)

    @torch.no_grad()
    def compute_inputs(self, model: HasTransmission, targets: Tensor, progress: ProgressCallback) -> Tensor:
        """Return the (T, h, w) masks of `targets`, in radians from 0 to 2π."""
        transmission = model.get_transmission()
        spectrum = run_cancellable(lambda: _select_spectrum(transmission, len(targets)), progress)
        objective = run_cancellable(lambda: ProjectionLoss(transmission, self.light_weight, spectrum), progress)

        def run_pass(batch: Tensor, start: Tensor | None, pass_progress: ProgressCallback) -> tuple[Tensor, Tensor]:
            """Return `forward` of `batch`, computed in chunks."""
            results = []
            for rows in transmission.compute.split_rows(len(batch), 2 * batch.shape[1]):
                results.append(self(objective, batch[rows], pass_progress, None if start is None else start[rows]))
                pass_progress(rows.stop / len(batch))
            return torch.cat([phases for phases, _ in results]), torch.cat([deficit for _, deficit in results])

        def run_all_passes() -> Tensor:
            phases, deficit = run_pass(targets, None, scale_progress(progress, 0, 0.5))
            count = OPTIONS.extra_pass_count
            for index in range(count):
                pass_progress = scale_progress(progress, 0.5 + 0.5 * index / count, 0.5 + 0.5 * (index + 1) / count)
                if len(rows := (deficit > OPTIONS.max_deficit).nonzero()[:, 0]):
                    phases[rows], deficit[rows] = run_pass(targets[rows], phases[rows], pass_progress)
            progress(1.0)
            return phases.view(-1, *transmission.input_shape)

        return transmission.encoding.normalize_masks(transmission.compute.retry_on_out_of_memory(run_all_passes))
