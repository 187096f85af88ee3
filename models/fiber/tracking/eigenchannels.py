"""The invariants of a bend: the inputs that the fiber accepts, its output fields and, nearly, its transmitted power.

All three are estimated from the calibrated matrix, which has M eigenchannels that transmit light. It is (N + 1, R),
with R the coefficients of all incoherent channels.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from models.core.compute import (
    ComputeContext,
    ProgressCallback,
    compute_norm,
    join_complex,
    run_cancellable,
    sample_normal,
)
from models.core.matrix_products import multiply_complex_matrices
from models.fiber.transmission.basis import OutputBasis
from models.fiber.transmission.input_space import compute_weighted_mean_eigenvalue, find_leading_eigenpairs
from models.fiber.transmission.operator import TransmissionOperator
from models.modulation.encodings import PHASE_ENCODING


@dataclass(frozen=True)
class EigenchannelOptions:
    """Variances are relative to the weighted mean eigenvalue. Origin: empirical, on the emulator."""

    min_eigenvalue: float = 0.02  # of a channel that is kept
    input_floor: float = 0.07  # prior variance added to each channel's input, so that weak channels can change
    output_floor: float = 0.1  # the same for each channel's output
    basis_floor: float = 0.03  # the same for any field of the basis, as the calibration determines weak channels poorly
    probe_step_count: int = 16  # projection steps that design a probe
    probe_relaxation: float = 1.5  # over-relaxation factor of those steps


OPTIONS = EigenchannelOptions()


@dataclass(frozen=True)
class OutputPrior:
    """A covariance of the coefficients: `vectors`ᴴ · diag(`variance`) · `vectors`."""

    variance: Tensor  # (R,), with a sum of 1
    vectors: Tensor | None  # (R, R) unitary, or None for the identity

    def filter_rows(self, rows: Tensor, gain: Tensor, dtype: torch.dtype) -> Tensor:
        """Return (K, R) `rows` with their components along `vectors` multiplied by the (K, R) `gain`."""
        if self.vectors is None:
            return rows * gain
        return multiply_complex_matrices(
            gain * multiply_complex_matrices(rows, self.vectors.mH, dtype), self.vectors, dtype
        )


class Eigenchannels:
    """The prior of a change of the matrix, from the calibrated matrix's singular vectors.

    A change with the norm of the matrix is `inputs` · Ξ, where the rows of Ξ are independent, with an `OutputPrior`.
    """

    def __init__(self, matrix: Tensor, basis: OutputBasis, context: ComputeContext) -> None:
        self.basis, self.compute, self.channel_count = basis, context, matrix.shape[1] // len(basis.functions)
        gram = multiply_complex_matrices(matrix.mH, matrix)
        self._values, self._vectors = values, vectors = find_leading_eigenpairs(gram, OPTIONS.min_eigenvalue)
        self.count, self._mean_value = len(values), compute_weighted_mean_eigenvalue(values)
        self._input_vectors = multiply_complex_matrices(matrix, vectors / values.sqrt())  # (N + 1, M), orthonormal
        self.inputs = self._input_vectors * (values + OPTIONS.input_floor * self._mean_value).sqrt()
        self.norm = compute_norm(self.inputs)

    @cached_property
    def output_prior(self) -> OutputPrior:
        """The prior of a change's output fields."""
        root = self._output_root
        covariance = multiply_complex_matrices(root, root.mH)
        variance, outputs = torch.linalg.eigh(covariance + torch.diag(self._floor))
        return OutputPrior(variance / variance.sum(), outputs.mH.resolve_conj())

    @cached_property
    def diagonal_output_prior(self) -> OutputPrior:
        """The diagonal of `output_prior` in the output basis. It saves two products with an (R, R) matrix a step."""
        variance = self._output_root.abs().square().sum(1) + self._floor
        return OutputPrior(variance / variance.sum(), None)

    @property
    def _output_root(self) -> Tensor:
        return (
            self._vectors * (self._values.clamp(max=self._mean_value) + OPTIONS.output_floor * self._mean_value).sqrt()
        )

    @property
    def _floor(self) -> Tensor:
        return OPTIONS.basis_floor * self._mean_value * self.basis.variance.repeat(self.channel_count)

    @cached_property
    def _power_coordinates(self) -> tuple[Tensor, Tensor, Tensor]:
        """The (R, R) maps to and from coordinates in which a row's squared norm is its power on the camera.

        A lossless change is unitary in them. The calibrated rows are the (M, M) third result times orthonormal rows.
        """
        functions, scale = self.basis.functions, self.basis.scale
        identity = torch.eye(len(functions), device=scale.device)
        # A field outside the core gets the least scale, so that the Gram matrix is regular.
        excess = [functions.project(functions.expand(rows) * (scale - scale.min())) for rows in identity.split(256)]
        root = torch.linalg.cholesky(torch.cat(excess) + scale.min() * identity)
        to_power, from_power = (
            torch.block_diag(*[part] * self.channel_count).cfloat() for part in (root, root.inverse())
        )
        rows = (self._vectors * self._values.sqrt()).mH @ to_power
        return to_power, from_power, torch.linalg.qr(rows.mH, "r").R.mH

    def project_towards_lossless(self, matrix: Tensor) -> Tensor:
        """Return `matrix` after one step towards transmitting the same power of each input as the calibrated one.

        This constrains unprobed inputs, whose fields must be orthogonal to those of the probed ones.
        """
        multiply = partial(multiply_complex_matrices, dtype=self.compute.dtype)
        to_power, from_power, triangular = self._power_coordinates
        rows = multiply(self._input_vectors.mH, matrix)
        unitary = torch.linalg.solve_triangular(triangular, multiply(rows, to_power), upper=False)
        unitary /= compute_norm(unitary) / self.count**0.5
        unitary = 1.5 * unitary - 0.5 * multiply(multiply(unitary, unitary.mH), unitary)  # a Newton-Schulz step
        return matrix + multiply(self._input_vectors, multiply(triangular @ unitary, from_power) - rows)

    def design_probes(self, start: int, count: int, brightness: float, seed: int, progress: ProgressCallback) -> Tensor:
        """Return (`count`, N) phase masks, from index `start` of the series that `seed` defines.

        Each block of M masks excites orthogonal mixtures of the channels, so no mask is redundant. Each mask transmits
        `brightness` times the power of a random one.
        """
        device, size = self._input_vectors.device, self.count
        blocks = range(start // size, math.ceil((start + count) / size))
        noise = torch.stack([join_complex(sample_normal(2, size, size, seed=seed + i, device=device)) for i in blocks])
        mixtures = run_cancellable(lambda: torch.linalg.qr(noise).Q, progress).flatten(0, 1)[start % size :][:count]
        targets = torch.view_as_real(mixtures).mT * (brightness * size) ** 0.5
        operator = TransmissionOperator(self._input_vectors, None, self.compute.dtype)
        phases = 10 * sample_normal(count, len(self._input_vectors) - 1, seed=seed + start + 1000, device=device)
        for step in range(OPTIONS.probe_step_count):
            fields = PHASE_ENCODING.to_split_field(phases)
            correction = OPTIONS.probe_relaxation * operator.adjoint(targets - operator.forward(fields))
            phases = PHASE_ENCODING.project_field(fields + correction)
            progress((step + 1) / OPTIONS.probe_step_count)
        return PHASE_ENCODING.normalize_masks(phases)
