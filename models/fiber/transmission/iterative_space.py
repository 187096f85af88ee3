"""The matrix-free input space, for structured probes: no product with a dense matrix, and no eigendecomposition.

The weights A are the dual variables of the regression: the matrix is Σ Xᴴ A, and the fields are G A. An update moves A
towards (G + s)⁻¹ Z by a few Chebyshev steps. The next update continues from there, so their errors do not accumulate.

Shapes: K frames, N inputs, B stacked matrices, R or c columns. A leading 2 marks a split complex tensor.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from models.core.compute import ComputeContext, ProgressCallback, join_complex, run_cancellable, sample_normal
from models.fiber.transmission.input_space import (
    MAX_SAMPLED_FIELDS,
    RETRIEVAL_NOISE_VARIANCE,
    EigenSpace,
    InputSpace,
    stack_inputs,
)
from models.fiber.transmission.prior import InputPrior
from models.fiber.transmission.probe_blocks import ProbeOperator


@dataclass(frozen=True)
class IterativeOptions:
    """Constants of the solver. Origin: empirical, on the emulator."""

    min_rank: int = 2200  # of the inputs, below which `EigenSpace` is faster
    max_dense_fraction: float = 0.3  # of the masks; with more outside any block, `EigenSpace` is faster
    fit_step_count: int = 2  # Chebyshev steps in `fit_weights`
    min_single_step_shrinkage: float = 0.2  # from this noise, relative to the mean eigenvalue, one step suffices
    single_step_onsager_coefficient: float = 0.52  # that step keeps more of the previous fields
    update_step_count: int = 3  # Chebyshev steps in `update_weights`
    start_noise_variance: float = 0.002  # relative, for the weights of a matrix; more would lose its weak directions
    start_step_count: int = 14  # conjugate gradient steps for the weights of a matrix; fewer degrade a warm start
    covariance_step_count: int = 16  # the same for the posterior covariance
    max_overshoot: float = 0.25  # of an update's polynomial, beyond the exact solution
    sketch_size: int = 8  # random vectors that estimate the spectrum of G
    power_step_count: int = 24  # that find its largest eigenvalue


OPTIONS = IterativeOptions()


class IterativeSpace(InputSpace):
    """An `InputSpace` that needs only the products of a `ProbeOperator` and an `InputPrior`."""

    _fit_step_count = OPTIONS.fit_step_count

    def __init__(
        self,
        probes: ProbeOperator,
        frame_weights: Tensor,
        prior: InputPrior,
        create_eigen_space: Callable[[ProgressCallback], EigenSpace],
        context: ComputeContext,
        progress: ProgressCallback,
    ) -> None:
        """`frame_weights` are the (K, B) weights of each stacked matrix in each frame."""
        super().__init__(replace(prior, unmodulated=0.0), context, progress)
        self._probes, self._frame_weights, self._create_eigen_space = probes, frame_weights, create_eigen_space
        self.frame_count, dense_index = probes.row_count, probes.dense_index
        sketch = join_complex(sample_normal(2, self.frame_count, OPTIONS.sketch_size, seed=0, device=context.device))
        sketch = sketch.sgn().index_fill_(0, dense_index, 0) / OPTIONS.sketch_size**0.5
        image = self._apply_gram(sketch)
        self.trace = (sketch.conj() * image).real.sum()
        self.mean_eigenvalue = image.index_fill_(0, dense_index, 0).norm().square() / self.trace

        # Two parts of G have large eigenvalues that would limit the step, so the preconditioner inverts them: the block
        # of the Actor's masks, which are bright and alike, and the unmodulated light, which all frames share.
        identity = torch.eye(len(dense_index), dtype=sketch.dtype, device=context.device)
        selection = sketch.new_zeros(self.frame_count, len(dense_index)).index_copy_(0, dense_index, identity)
        dense_gram = self._map_columns(self._apply_gram, selection)[dense_index]
        self._dense_inverse = torch.linalg.inv(dense_gram / self.mean_eigenvalue + identity)
        shared = probes.unmodulated * frame_weights * prior.unmodulated**0.5
        solved = self._solve_dense_block(shared.clone())
        capacitance = shared.mH @ solved + self.mean_eigenvalue * torch.eye(shared.shape[1], device=context.device)
        self._shared_factors = torch.linalg.solve(capacitance, solved, left=False), solved.mH.resolve_conj()  # Woodbury
        self.prior, self.trace = prior, self.trace + dense_gram.diagonal().real.sum() + shared.norm().square()
        for _ in range(OPTIONS.power_step_count):
            sketch = self._apply_gram(self._precondition(torch.nn.functional.normalize(sketch, dim=0)))
        self._max_eigenvalue = 1.03 * torch.linalg.vector_norm(sketch, dim=0).max()

    def create_approximation(self, shrinkage: float) -> Self:
        space = copy.copy(self)
        if shrinkage >= OPTIONS.min_single_step_shrinkage:
            space._fit_step_count, space.onsager_coefficient = 1, OPTIONS.single_step_onsager_coefficient
        return space

    def forward(self, weights: Tensor) -> Tensor:
        fields = torch.empty_like(weights)
        for columns in self._split_columns(weights.shape[2]):
            _assign_columns(fields, columns, self._apply_gram(join_complex(weights[..., columns])))
        return fields

    def sample_weights(self, column_count: int, seed: int) -> Tensor:
        return sample_normal(2, self.frame_count, column_count, seed=seed, device=self.compute.device)

    def update_weights(self, weights: Tensor, change: Tensor, noise: Tensor) -> Tensor:
        return self._reduce_residual(weights, change.float(), noise, OPTIONS.update_step_count)

    def fit_weights(self, target: Tensor, noise: Tensor, weights: Tensor, fields: Tensor) -> Tensor:
        # The factor leaves no residual along the fields, so that the steps need not correct the scale.
        target, flat = target.float(), fields.flatten()
        chunks = self.compute.split_rows(*fields.shape[1:])
        penalty = torch.stack([(weights[:, rows] * fields[:, rows]).sum((0, 1)) @ noise for rows in chunks]).sum()
        factor = (flat @ flat + penalty) / (flat @ target.flatten())
        return self._reduce_residual(weights, target.mul_(factor).sub_(fields), noise, self._fit_step_count)

    def sample_fields(self, weights: Tensor) -> Tensor:
        fields = self.forward(weights)[:, :MAX_SAMPLED_FIELDS]
        return fields - fields.mean(1, keepdim=True)

    def compute_weights(self, matrix: Tensor) -> Tensor:
        weights = matrix.real.new_empty(2, self.frame_count, matrix.shape[1])
        for columns in self._split_columns(matrix.shape[1]):
            fields = self._apply_inputs(matrix[:, columns])
            solution = self._solve(fields, OPTIONS.start_noise_variance, OPTIONS.start_step_count)
            _assign_columns(weights, columns, solution)
        return weights

    def compute_matrix(self, weights: Tensor) -> Tensor:
        row_count = self._frame_weights.shape[1] * self.prior.size
        matrix = weights.new_empty(row_count, weights.shape[2], dtype=torch.complex64)
        for columns in self._split_columns(weights.shape[2]):
            matrix[:, columns] = self._to_matrix(join_complex(weights[..., columns]))
        return matrix

    def to_eigen_space(self) -> EigenSpace:
        return self._create_eigen_space(self.progress)

    def _apply_posterior_covariance(self, vectors: Tensor) -> Tensor:
        def apply_covariance(chunk: Tensor) -> Tensor:
            weighted = self.prior.apply(chunk)
            solution = self._solve(
                self._apply_inputs(weighted), RETRIEVAL_NOISE_VARIANCE, OPTIONS.covariance_step_count
            )
            return weighted - self._to_matrix(solution)[: len(chunk)]

        return self._map_columns(apply_covariance, vectors)

    def _reduce_residual(self, weights: Tensor, change: Tensor, noise: Tensor, step_count: int) -> Tensor:
        """Add to `weights` an approximate solution of (G + `noise`) δ = `change` - `noise` · `weights`."""
        step_sizes = _compute_step_sizes(step_count)
        change.addcmul_(weights, noise, value=-1)
        for columns in self._split_columns(weights.shape[2]):
            residual, shift = join_complex(change[..., columns]), noise[columns]
            unit = 1 / (self._max_eigenvalue + shift)
            step = total = self._precondition(residual * (step_sizes[0] * unit))
            for size in step_sizes[1:]:
                step = self._precondition(residual.sub_(self._apply_gram(step)).sub_(step * shift) * (size * unit))
                total += step
            weights[..., columns] += torch.view_as_real(total).permute(2, 0, 1)
        return weights

    def _solve(self, fields: Tensor, noise_variance: float, step_count: int) -> Tensor:
        """Return (G + s)⁻¹ · (K, c) `fields` by conjugate gradients. `noise_variance` is s over the mean λ."""
        shift = noise_variance * self.mean_eigenvalue
        solution, residual = torch.zeros_like(fields), fields.clone()
        direction = self._precondition(residual.clone())
        energy = _dot_columns(residual, direction)
        for _ in range(step_count):
            image = self._apply_gram(direction).add_(shift * direction)
            size = energy / _dot_columns(direction, image).clamp(min=1e-30)
            solution += size * direction
            preconditioned, previous_energy = self._precondition(residual.sub_(image.mul_(size)).clone()), energy
            energy = _dot_columns(residual, preconditioned)
            direction = preconditioned.add_(direction.mul_(energy / previous_energy.clamp(min=1e-30)))
        return solution

    def _precondition(self, rows: Tensor) -> Tensor:
        """Apply the preconditioner to (K, c) `rows` in place."""
        left, right = self._shared_factors
        shared = right @ rows
        return self._solve_dense_block(rows).addmm_(left, shared, alpha=-1)

    def _solve_dense_block(self, rows: Tensor) -> Tensor:
        index = self._probes.dense_index
        return rows.index_copy_(0, index, self._dense_inverse @ rows[index]) if len(index) else rows

    def _apply_inputs(self, matrix: Tensor) -> Tensor:
        """Return the (K, c) fields of the first of the B stacked (N + 1, c) matrices, or of all."""
        first, *others = matrix.split(self.prior.size)
        fields = self._probes.forward(first)
        for block, weights in zip(others, self._frame_weights.T[1:], strict=False):
            fields.add_(self._probes.forward(block).mul_(weights[:, None]))
        return fields

    def _to_matrix(self, weights: Tensor) -> Tensor:
        """Return Σ Xᴴ · (K, c) `weights`: the B stacked matrices."""
        rows = weights, *(weights * column[:, None] for column in self._frame_weights.T[1:])
        blocks = [self.prior.apply(self._probes.adjoint(block)) for block in rows]
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def _apply_gram(self, weights: Tensor) -> Tensor:
        self.progress()
        return self._apply_inputs(self._to_matrix(weights))

    def _split_columns(self, count: int) -> list[slice]:
        return self.compute.split_rows(count, 3 * self.prior.size)

    def _map_columns(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        results = [function(values[:, columns]) for columns in self._split_columns(values.shape[1])]
        return torch.cat(results, 1) if results else values


def create_input_space(
    get_inputs: Callable[[], Tensor],
    frame_weights: Tensor,
    prior: InputPrior,
    min_eigenvalue: float,
    context: ComputeContext,
    progress: ProgressCallback,
) -> InputSpace:
    """Return the faster space for the (K, N + 1) fields of `get_inputs`, which a matrix-free space does not keep.

    `frame_weights` are the (K, B) weights of each stacked matrix, and `min_eigenvalue` is as for `EigenSpace`.
    """

    def create_eigen_space(progress: ProgressCallback) -> EigenSpace:
        return EigenSpace(stack_inputs(get_inputs(), frame_weights), prior, min_eigenvalue, context, progress)

    height, width = prior.positions.shape
    if min(len(frame_weights), height * width) >= OPTIONS.min_rank:
        probes = run_cancellable(lambda: ProbeOperator(get_inputs(), (height, width)), progress)
        if len(probes.dense_index) <= OPTIONS.max_dense_fraction * probes.row_count:
            return IterativeSpace(probes, frame_weights, prior, create_eigen_space, context, progress)
    return create_eigen_space(progress)


def _compute_step_sizes(count: int) -> list[float]:
    """Return the Chebyshev steps whose residual polynomial stays above -`max_overshoot` on eigenvalues up to 1."""
    centre = math.cosh(math.acosh(1 / OPTIONS.max_overshoot) / count)
    end = 1 if count % 2 else math.cos(math.pi / (2 * count))  # an even polynomial is cut at its last root
    roots = [(centre + math.cos(math.pi * (index + 0.5) / count)) / (centre + end) for index in range(count)]
    return [1 / root for root in roots]


def _dot_columns(a: Tensor, b: Tensor) -> Tensor:
    return (torch.view_as_real(a) * torch.view_as_real(b)).sum(0).sum(1)


def _assign_columns(split: Tensor, columns: slice, values: Tensor) -> None:
    split[..., columns] = torch.view_as_real(values).permute(2, 0, 1)
