"""The phase gauge: intensity measurements leave one phase undetermined at each pixel."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor


def estimate_phase_gauge(
    matrix: Tensor, core_mask: Tensor, is_bright: Tensor, strength: float = 1.0
) -> tuple[Tensor, float]:
    """Return (P,) unit factors that align each column of the (N, P) `matrix` with its neighbours.

    The (h, w) `core_mask` gives the positions of the P pixels. The second result is the largest phase difference of the
    factors between adjacent `is_bright` (P,) pixels, in radians.

    Neighbouring fields are in phase on average, so the lowest eigenvector of the graph Laplacian of their correlations
    holds the phase error. Its slopes are multiplied by `strength`.
    """
    pixel_count = matrix.shape[1]
    index = torch.where(core_mask, core_mask.flatten().cumsum(0).view_as(core_mask) - 1, -1)
    first = torch.cat([index[1:].flatten(), index[:, 1:].flatten()])
    second = torch.cat([index[:-1].flatten(), index[:, :-1].flatten()])
    is_edge = (first >= 0) & (second >= 0)
    first, second = first[is_edge], second[is_edge]
    columns = matrix.T.contiguous()
    norms = torch.view_as_real(columns).flatten(1).norm(dim=1).clamp(min=1e-15)
    pairs = zip(first.split(256), second.split(256), strict=True)
    products = torch.cat([torch.linalg.vecdot(columns[b], columns[a]) for a, b in pairs])
    correlation = products / norms[first] / norms[second]
    coherence, i, j = correlation.cpu().numpy().astype(complex), first.cpu().numpy(), second.cpu().numpy()

    edge_weights = abs(coherence) ** 4 * np.exp(1j * strength * np.angle(coherence))
    graph = sparse.coo_array((edge_weights, (i, j)), (pixel_count,) * 2)
    adjacency = (graph + graph.conj().T).tocsc()
    solver = splu((sparse.diags_array(abs(adjacency).sum(1) + 1e-6) - adjacency).tocsc())
    eigenvector = np.ones(pixel_count, complex)
    for _ in range(30):  # inverse iteration
        eigenvector = solver.solve(eigenvector)
        eigenvector /= abs(eigenvector).max()
    is_bright_edge = (is_bright[first] & is_bright[second]).cpu().numpy()
    max_slope = abs(np.angle(eigenvector[i] * eigenvector[j].conj()))[is_bright_edge].max(initial=0)
    return torch.from_numpy(np.exp(-1j * np.angle(eigenvector))).to(matrix), float(max_slope)
