"""The input side of a fit: the weights that represent a matrix, and the posterior mean of a matrix given its fields.

For inputs X with the prior covariance Σ, the fields X C of all frames have the covariance G = X Σ Xᴴ. Given fields Z
with a noise variance s, the most probable matrix is Σ Xᴴ (G + s)⁻¹ Z. `EigenSpace` computes that exactly, and
`IterativeSpace` by products with G alone.

Shapes: K frames, N inputs, r weights in each of R columns. A leading 2 marks a split complex tensor.
"""

import bisect
import copy
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from models.core import compute
from models.core.compute import (
    ComputeContext,
    ProgressCallback,
    compute_norm,
    join_complex,
    run_cancellable,
    split_complex,
)
from models.core.matrix_products import ComplexMatrix, compute_gram_matrix, multiply_complex_matrices
from models.fiber.transmission.prior import InputPrior

# Both are relative to a weighted mean eigenvalue. Origin: empirical, on the emulator.
RETRIEVAL_NOISE_VARIANCE = 0.02  # approximate error of retrieved fields; a direction with a smaller λ is not learned
MIN_UNCERTAIN_VARIANCE = 0.03  # posterior variance from which a direction is included in the uncertainty factor
RANK_COUNT = 24  # of `create_approximation`; each distinct shape makes the libraries keep more buffers
UNCERTAIN_DIRECTIONS, FRAMES_PER_DIRECTION = 384, 6  # the larger count bounds the rank of the uncertainty factor
MAX_SAMPLED_FIELDS = 512


class InputSpace(ABC):
    """Coordinates for the matrix: (2, r, R) weights, on which the fields and the matrix both depend linearly."""

    # The fraction of a field's self-feedback that annealing subtracts from its next estimate. Empirical.
    onsager_coefficient = 0.45

    frame_count: int
    trace: Tensor  # of G
    mean_eigenvalue: Tensor  # of G: see `compute_weighted_mean_eigenvalue`

    def __init__(self, prior: InputPrior, context: ComputeContext, progress: ProgressCallback) -> None:
        self.prior, self.compute, self.progress = prior, context, progress

    @abstractmethod
    def forward(self, weights: Tensor) -> Tensor:
        """Return the (2, K, R) fields of all frames."""

    @abstractmethod
    def sample_weights(self, column_count: int, seed: int) -> Tensor:
        """Return random weights of `column_count` columns, whose fields resemble those of the prior."""

    @abstractmethod
    def update_weights(self, weights: Tensor, change: Tensor, noise: Tensor) -> Tensor:
        """Return the most probable weights given the fields of `weights` plus the (2, K, R) `change`.

        `noise` is the (R,) variance s of those fields, in the units of G. `weights` and `change` may be overwritten.
        """

    @abstractmethod
    def fit_weights(self, target: Tensor, noise: Tensor, weights: Tensor, fields: Tensor) -> Tensor:
        """Return the most probable weights, up to a positive factor, given the (2, K, R) `target` fields.

        `weights` is an estimate with the `fields` of `forward`. `weights` and `target` may be overwritten.
        """

    @abstractmethod
    def sample_fields(self, weights: Tensor) -> Tensor:
        """Return (2, k, R) fields that are typical of `weights`, without the unmodulated light."""

    @abstractmethod
    def compute_weights(self, matrix: Tensor) -> Tensor:
        """Return the weights of an (N + 1, R) `matrix`. Inputs beyond its rows transmit no light."""

    @abstractmethod
    def compute_matrix(self, weights: Tensor) -> Tensor:
        """Return the most probable matrix C under the prior that has these `weights`."""

    @abstractmethod
    def to_eigen_space(self) -> "EigenSpace":
        """Return the `EigenSpace` of the same inputs and prior."""

    @abstractmethod
    def _apply_posterior_covariance(self, vectors: Tensor) -> Tensor:
        """Return (Σ - Σ Xᴴ (G + s)⁻¹ X Σ) · (N + 1, c) `vectors`, at the noise of RETRIEVAL_NOISE_VARIANCE."""

    @abstractmethod
    def create_approximation(self, shrinkage: float) -> Self:
        """Return a faster space whose `fit_weights` suffices for a noise of `shrinkage` times the mean eigenvalue."""

    def equalize_weights(self, weights: Tensor, strength: float) -> None:  # noqa: B027
        """Shrink the largest singular values of the matrix over its prior in place, by one Newton-Schulz step.

        A fiber amplifies no input, so they are bounded. The default does nothing, as the step needs dense products.
        """

    def compute_uncertainty_factor(self) -> Tensor:
        """Return the (N + 1, D) factor L of the poorly probed input directions, in order of rising variance.

        L Lᴴ is the leading part of the posterior covariance. So |x L|² is the variance of the error that those
        directions add to the field of an input x, relative to the mean speckle intensity.
        """
        size, apply_covariance = self.prior.size, self._apply_posterior_covariance
        sketch_size = min(size // 4, max(UNCERTAIN_DIRECTIONS, self.frame_count // FRAMES_PER_DIRECTION)) + 1
        sketch = join_complex(compute.sample_normal(2, size, sketch_size, seed=0, device=self.compute.device))
        modulated = self.prior.apply(sketch)[:-1]
        mean_variance = compute_norm(modulated).square() / (sketch[:-1].conj() * modulated).real.sum()
        span = torch.linalg.qr(apply_covariance(apply_covariance(sketch))).Q
        values, vectors = torch.linalg.eigh(span.mH @ apply_covariance(span))
        is_kept = values > MIN_UNCERTAIN_VARIANCE * mean_variance
        return torch.matmul(span, vectors[:, is_kept] * values[is_kept].sqrt())


class EigenSpace(InputSpace):
    """With G = U diag(λ) Uᴴ, the fields are U W. The weights W have independent priors, so each update is exact."""

    def __init__(
        self,
        inputs: Tensor,
        prior: InputPrior,
        min_eigenvalue: float,
        context: ComputeContext,
        progress: ProgressCallback,
    ) -> None:
        """Decompose (K, N + 1) `inputs` X under `prior` Σ. Drop each λ below `min_eigenvalue` times the mean.

        With the inputs of `stack_inputs`, each block of N + 1 has the same prior.
        """
        super().__init__(prior, context, progress)
        self.inputs, self.frame_count = inputs, len(inputs)
        decomposition = run_cancellable(lambda: _decompose(inputs, prior, min_eigenvalue), progress)
        self.eigenvalues, vectors, self.weights_to_matrix = decomposition
        self.trace, self.mean_eigenvalue = self.eigenvalues.sum(), compute_weighted_mean_eigenvalue(self.eigenvalues)
        self._vectors, self._first = ComplexMatrix.from_complex(vectors, context.dtype), 0  # U from this column on
        self._relative_eigenvalues: list[float] = (self.eigenvalues / self.mean_eigenvalue).tolist()

    def create_approximation(self, shrinkage: float) -> Self:
        """Drop the directions whose λ is below the noise."""
        subspace = copy.copy(self)
        subspace._first = bisect.bisect(self._relative_eigenvalues[:-1], shrinkage)
        subspace._first -= subspace._first % max(1, len(self.eigenvalues) // RANK_COUNT)
        subspace._vectors = ComplexMatrix(self._vectors.parts[..., subspace._first - self._first :])
        return subspace

    def forward(self, weights: Tensor) -> Tensor:
        return self._vectors.multiply(weights[:, self._first :])

    def adjoint(self, fields: Tensor) -> Tensor:
        """Return the (2, r, R) product of Uᴴ and (2, K, R) `fields`."""
        weights = self._vectors.multiply(fields, is_adjoint=True).float()
        return torch.nn.functional.pad(weights, (0, 0, self._first, 0)) if self._first else weights

    def sample_weights(self, column_count: int, seed: int) -> Tensor:
        noise = compute.sample_normal(2, len(self.eigenvalues), column_count, seed=seed, device=self.compute.device)
        return noise.mul_(self.eigenvalues.sqrt()[:, None])

    def update_weights(self, weights: Tensor, change: Tensor, noise: Tensor) -> Tensor:
        return self.shrink_weights(self.adjoint(change).add_(weights), noise)

    def fit_weights(self, target: Tensor, noise: Tensor, weights: Tensor, fields: Tensor) -> Tensor:
        return self.shrink_weights(self.adjoint(target), noise)

    def shrink_weights(self, weights: Tensor, noise: Tensor) -> Tensor:
        """Multiply `weights` in place by λ / (λ + `noise`)."""
        return weights.mul_(self.eigenvalues[:, None] / (self.eigenvalues[:, None] + noise))

    def equalize_weights(self, weights: Tensor, strength: float) -> None:
        weights, prior_std = weights[:, self._first :], self.eigenvalues[self._first :, None].sqrt()
        whitened = (weights / prior_std).to(self.compute.dtype)
        gram = compute_gram_matrix(whitened)
        largest = torch.linalg.vector_norm(gram.float()).square() / gram[0].diagonal().float().sum()
        cubed = ComplexMatrix.from_split(gram, self.compute.dtype).multiply(whitened)
        weights.addcmul_(cubed, prior_std * (-strength / largest.clamp(min=1e-30)))

    def sample_fields(self, weights: Tensor) -> Tensor:
        return weights[:, -MAX_SAMPLED_FIELDS:-1]  # unmodulated light may dominate the strongest direction

    def compute_weights(self, matrix: Tensor) -> Tensor:
        fields = run_cancellable(
            lambda: multiply_complex_matrices(self.inputs[:, : len(matrix)], matrix), self.progress
        )
        return self.adjoint(split_complex(fields))

    def compute_matrix(self, weights: Tensor) -> Tensor:
        return run_cancellable(
            lambda: multiply_complex_matrices(self.weights_to_matrix, join_complex(weights)), self.progress
        )

    def to_eigen_space(self) -> "EigenSpace":
        return self

    def _apply_posterior_covariance(self, vectors: Tensor) -> Tensor:
        self.progress()
        to_matrix, values = self.weights_to_matrix[: len(vectors)], self.eigenvalues[:, None]
        gain = values.square() / (values + RETRIEVAL_NOISE_VARIANCE * self.mean_eigenvalue)
        return self.prior.apply(vectors) - multiply_complex_matrices(
            to_matrix, gain * multiply_complex_matrices(to_matrix.mH, vectors)
        )


def stack_inputs(inputs: Tensor, frame_weights: Tensor) -> Tensor:
    """Return the (K, B · (N + 1)) inputs of B stacked matrices, from (K, N + 1) `inputs` and (K, B) `frame_weights`."""
    return inputs if frame_weights.shape[1] == 1 else (frame_weights[..., None] * inputs[:, None]).flatten(1)


def compute_weighted_mean_eigenvalue(variance: Tensor) -> Tensor:
    """Return Σλ² / Σλ of the ascending eigenvalues `variance`: the eigenvalue of a direction that carries light.

    The largest is excluded, because unmodulated light can inflate it.
    """
    return variance[:-1].square().sum() / variance[:-1].sum()


def find_leading_eigenpairs(gram: Tensor, min_eigenvalue: float) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues of `gram` above `min_eigenvalue` times their weighted mean, and the vectors."""
    values, vectors = torch.linalg.eigh(gram)
    is_kept = values > min_eigenvalue * compute_weighted_mean_eigenvalue(values)
    return values[is_kept], vectors[:, is_kept]


def _decompose(inputs: Tensor, prior: InputPrior, min_eigenvalue: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return λ (r,), U (K, r) and Σ Xᴴ U / λ (N + 1, r), computed from the smaller of the two Gram matrices."""
    frame_count, input_count = inputs.shape
    if frame_count < 1.1 * input_count:
        weighted = prior.apply(inputs.conj().resolve_conj().T)
        values, vectors = find_leading_eigenpairs(multiply_complex_matrices(inputs, weighted), min_eigenvalue)
        return values, vectors, multiply_complex_matrices(weighted, vectors / values)
    root = torch.linalg.cholesky(prior.apply(torch.eye(input_count, dtype=inputs.dtype, device=inputs.device)))
    values, vectors = find_leading_eigenpairs(root.mH @ (inputs.mH @ inputs) @ root, min_eigenvalue)
    to_matrix = root @ (vectors / values.sqrt())
    return values, inputs @ to_matrix, to_matrix
