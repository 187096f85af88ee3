"""Methods that measure the field itself, and the mask solvers that the unrolled Actor is compared with.

Each matrix method provides a `Transmission`, so that it can use the same Actor as the field VAE.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from models.core.compute import ComputeContext, ProgressCallback, compute_intensity, split_complex
from models.core.control_loop import SampleBatch
from models.core.metrics import compute_pearson
from models.fiber.preprocessing.speckle_statistics import find_core
from models.fiber.transmission.gauge import estimate_phase_gauge
from models.fiber.transmission.operator import Transmission, to_exposed_fields, to_input_fields

PHASE_STEP_COUNT = 3


class ComplexMatrix:
    """A Model for the paper's fully measured case: a System whose outputs are (B, ...) complex fields."""

    def __init__(self, input_shape: tuple[int, int], compute: ComputeContext) -> None:
        self._input_shape, self._compute = input_shape, compute
        self._inputs: list[Tensor] = []
        self._fields: list[Tensor] = []

    def add_samples(self, samples: SampleBatch) -> None:
        """Add `samples` to the training data. Raises ValueError unless their outputs are complex."""
        if not samples.outputs.is_complex():
            raise ValueError("ComplexMatrix needs complex fields. For intensities, use the field VAE or GGS.")
        device = self._compute.device
        self._inputs.append(to_exposed_fields(samples.inputs.to(device), samples.exposure.to(device)))
        self._fields.append(samples.outputs.flatten(1).to(device))

    def fit(self, step_count: int, progress: ProgressCallback) -> None:
        """Solve least squares in closed form. A small ridge stabilises it at about one frame for each input."""
        inputs, fields = torch.cat(self._inputs), torch.cat(self._fields)
        gram = inputs.mH @ inputs
        gram.diagonal().mul_(1.003)
        self.matrix: Tensor = torch.linalg.solve(gram, inputs.mH @ fields)
        progress(1.0)

    def get_transmission(self) -> Transmission:
        """Return the fitted matrix."""
        return Transmission.from_matrix(self.matrix, self.matrix.shape[1], self._input_shape, self._compute)


def measure_by_phase_stepping(
    measure: Callable[[Tensor], Tensor], input_shape: tuple[int, int], seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Return the (N + 1, P) matrix and its (H, W) core mask, by interference with a co-propagating reference.

    `measure` maps (B, h, w) radians to (B, H, W) counts. Half of the inputs are constant and form the reference. The
    others show each Fourier pattern at three phases, which gives their fields times the reference's conjugate. The two
    halves then swap roles, so that every input is measured, and the cross term of both passes aligns their phases.
    """
    input_count = math.prod(input_shape)
    generator = torch.Generator().manual_seed(seed)
    order, base_phases = (
        torch.randperm(input_count, generator=generator),
        2 * math.pi * torch.rand(input_count, generator=generator),
    )
    shifts = 2 * math.pi * torch.arange(PHASE_STEP_COUNT) / PHASE_STEP_COUNT
    passes = []
    for modulated in order.tensor_split(2):
        index = torch.arange(len(modulated))
        patterns = 2 * math.pi * (torch.outer(index, index) % len(modulated)) / len(modulated)
        masks = base_phases.repeat(len(modulated), PHASE_STEP_COUNT, 1)
        masks[:, :, modulated] += patterns[:, None] + shifts[:, None]
        frames = measure(masks.remainder(2 * math.pi).view(-1, *input_shape)).unflatten(0, (-1, PHASE_STEP_COUNT))
        beats = (frames * torch.exp(-1j * shifts)[:, None, None]).mean(1)
        passes.append((modulated, frames, torch.fft.fft(beats, dim=0, norm="forward")))

    core_mask, _ = find_core(torch.cat([frames[:, 0] for _, frames, _ in passes]))
    matrix = torch.zeros(input_count + 1, int(core_mask.sum()), dtype=torch.complex64)
    cross_terms = []
    for modulated, frames, rows in passes:
        # With a the reference's intensity and b the mean of the patterns', the frames give a + b and a · b.
        total, product = frames.mean((0, 1))[core_mask], compute_intensity(rows[:, core_mask]).sum(0)
        fluctuation = frames.mean(1)[:, core_mask].std(
            0
        )  # near b, because speckle's standard deviation equals its mean
        difference = (total.square() - 4 * product).clamp(min=0).sqrt()
        reference = (total + torch.where(fluctuation < total / 2, difference, -difference)) / 2
        matrix[modulated] = rows[:, core_mask] / reference.clamp(min=0.002 * total.mean()).sqrt()
        cross_terms.append(rows[:, core_mask].sum(0))
        matrix[modulated] *= torch.exp(-1j * base_phases[modulated])[:, None]
    matrix[passes[1][0]] *= (cross_terms[0].conj() + cross_terms[1]).sgn().conj()
    rotation, _ = estimate_phase_gauge(matrix[:-1], core_mask, torch.ones(matrix.shape[1], dtype=torch.bool))
    return matrix * rotation, core_mask


def optimize_masks_with_adam(
    transmission: Transmission, targets: Tensor, step_count: int, learning_rate: float = 0.6
) -> Tensor:
    """Return (T, h, w) masks for (T, P) `targets`: phase conjugation, then Adam on the correlation, in float32."""

    def compute_fields(phases: Tensor) -> Tensor:
        coefficients = split_complex(to_input_fields(phases) @ transmission.matrix)
        return (
            functions.expand(coefficients) if functions else coefficients.unflatten(2, (transmission.channel_count, -1))
        )

    amplitude, functions = targets.clamp(min=0).sqrt(), transmission.functions
    amplitude = functions.project(amplitude[:, None]) if functions else amplitude
    first_channel = transmission.matrix[:-1, : amplitude.shape[1]]
    phases = (amplitude.to(first_channel.dtype) @ first_channel.mH).angle().requires_grad_()
    surround = (0, max(0, round(transmission.frame_area) - targets.shape[1]))
    targets = torch.nn.functional.pad(targets, surround)
    optimizer = torch.optim.Adam([phases], learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(step_count, 1))
    for _ in range(step_count):
        optimizer.zero_grad()
        intensity = compute_fields(phases).square().sum((0, 2))
        (-compute_pearson(torch.nn.functional.pad(intensity, surround), targets).sum()).backward()
        optimizer.step()
        scheduler.step()
    return phases.detach().view(-1, *transmission.input_shape).remainder(2 * torch.pi)
