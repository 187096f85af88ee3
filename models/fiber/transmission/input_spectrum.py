"""The spatial frequencies of the inputs that a fiber accepts. A product with only those rows of a matrix is faster.

Shapes: B masks, N = h · w inputs, F kept frequencies, c columns. Split fields are real and (B, 2, ...).
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from models.core.compute import join_complex

CHUNK_COLUMNS = 128  # of a matrix, in one FFT call
MAX_SAMPLED_COLUMNS = 512  # of a matrix; enough to estimate the power of each frequency to a few percent


@dataclass(frozen=True)
class InputSpectrum:
    """The unitary Fourier transform of the inputs, restricted to some frequencies."""

    shape: tuple[int, int]  # (h, w)
    index: Tensor  # (F,) in the flattened frequencies

    @classmethod
    def from_matrix(cls, matrix: Tensor, shape: tuple[int, int], tolerance: float) -> Self:
        """Return the fewest frequencies that lose at most the fraction `tolerance` of the power of `matrix`."""
        whole = cls(shape, torch.arange(len(matrix) - 1, device=matrix.device))
        sampled = whole.transform_matrix(matrix[:, :: -(-matrix.shape[1] // MAX_SAMPLED_COLUMNS)])[:-1]
        power, order = torch.view_as_real(sampled).square().sum((1, 2)).sort()
        return cls(shape, order[power.cumsum(0) >= tolerance * power.sum()].sort().values)

    def transform_matrix(self, matrix: Tensor) -> Tensor:
        """Return the (F + 1, c) matrix that acts on spectra as the (N + 1, c) `matrix` does on inputs."""
        result = matrix.new_empty(len(self.index) + 1, matrix.shape[1])
        for source, target in zip(matrix.split(CHUNK_COLUMNS, 1), result.split(CHUNK_COLUMNS, 1), strict=True):
            spectra = torch.fft.ifft2(source[:-1].T.reshape(-1, *self.shape), norm="ortho").flatten(1)
            target[:-1], target[-1] = spectra.T[self.index], source[-1]
        return result

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (B, 2, F) spectra of (B, 2, N) `inputs`."""
        spectra = torch.fft.fft2(join_complex(inputs.transpose(0, 1)).unflatten(1, self.shape), norm="ortho")
        return torch.view_as_real(spectra.flatten(1).gather(1, self.index.expand(len(inputs), -1))).mT

    def adjoint(self, spectra: Tensor) -> Tensor:
        """Apply the adjoint of `forward` to (B, 2, F) `spectra`."""
        kept = join_complex(spectra.transpose(0, 1))
        whole = kept.new_zeros(len(kept), self.shape[0] * self.shape[1]).scatter_(1, self.index.expand_as(kept), kept)
        return torch.view_as_real(torch.fft.ifft2(whole.unflatten(1, self.shape), norm="ortho").flatten(1)).mT
