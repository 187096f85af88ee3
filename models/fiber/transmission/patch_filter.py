"""A soft output basis: a Wiener filter on each small patch of pixels, estimated from the matrix itself.

It assumes no band limit, core or pixel phase. Neighbours that share a field have columns in a low-rank subspace, and
the filter suppresses what lies outside it. Shapes: r input directions, P core pixels, B patches of M pixels.
"""

import torch
from torch import Tensor

from models.core.compute import ComputeContext, join_complex, split_complex

PATCH_SIDE, PATCH_STRIDE = 4, 2  # larger patches have too many pixels for the covariance that 64 inputs can estimate


class PatchFilter:
    """Denoises the columns of a matrix on overlapping patches of pixels."""

    def __init__(self, pixel_map: Tensor, compute: ComputeContext) -> None:
        """`pixel_map` is an (h, w) image of each core pixel's column index, and -1 elsewhere."""
        padded = torch.nn.functional.pad(pixel_map, (PATCH_STRIDE, PATCH_SIDE - 1) * 2, value=-1)
        patches = padded.unfold(0, PATCH_SIDE, PATCH_STRIDE).unfold(1, PATCH_SIDE, PATCH_STRIDE)
        patches = patches.reshape(-1, PATCH_SIDE**2)
        self._patches, self._compute = patches[(patches >= 0).any(1)] + 1, compute  # (B, M); 0 is the padding column

    def filter_weights(self, weights: Tensor, threshold: float) -> Tensor:
        """Filter (2, r, P) split `weights` by G² (G² + threshold²)⁻¹, with G each patch's (M, M) correlation matrix."""
        columns = torch.nn.functional.pad(join_complex(weights).T, (0, 0, 1, 0))
        norms = torch.linalg.vector_norm(torch.view_as_real(columns), dim=(1, 2))[:, None].clamp(min=1e-20)
        columns = columns / norms
        damping = threshold**2 * torch.eye(PATCH_SIDE**2, device=columns.device)
        total = torch.view_as_real(torch.zeros_like(columns))
        for rows in self._compute.split_rows(len(self._patches), 2 * PATCH_SIDE**2 * columns.shape[1]):
            patches = columns[self._patches[rows]]
            correlation = patches @ patches.mH
            squared = correlation @ correlation
            filtered = torch.linalg.solve_ex(squared + damping, squared).result @ patches
            total.index_add_(0, self._patches[rows].flatten(), torch.view_as_real(filtered.flatten(0, 1)))
        return split_complex((torch.view_as_complex(total) * norms)[1:].T) / (PATCH_SIDE // PATCH_STRIDE) ** 2
