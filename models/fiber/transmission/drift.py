"""A fiber that moves during its calibration: C(z) = C₀ + Σ z_k C_k, where z changes smoothly and ends at 0.

Each C_k accepts the same input fields as C₀, so it enters the same fit as a copy of the inputs, weighted by z_k.
Shapes: K frames, N inputs, R basis functions, J drift matrices C_k.
"""

import torch
from torch import Tensor

# Prior variances of the linear drift and of the slowest oscillation about it, relative to the lost speckle correlation.
# Origin: empirical, on the emulator.
DRIFT_VARIANCES = (2.0, 0.3)


def compute_drift_path(frame_count: int, device: torch.device) -> Tensor:
    """Return the (K, J) z of each of `frame_count` frames."""
    linear = torch.linspace(1, 0, frame_count, device=device)[:, None]
    return torch.cat([linear, torch.sin(torch.pi * linear * torch.arange(1, len(DRIFT_VARIANCES), device=device))], 1)


def compute_earlier_matrices(matrix: Tensor, drift_matrices: Tensor) -> list[Tensor]:
    """Return the matrices at the first frame and halfway, or [] if the (J, N + 1, R) `drift_matrices` are empty."""
    z = compute_drift_path(3, matrix.device)[:2].to(drift_matrices.dtype)
    return list(matrix + torch.tensordot(z, drift_matrices, 1)) if len(drift_matrices) else []


class CalibrationDrift:
    """Converts between the drift model and a fit of 1 + J stacked matrices, which all have the same prior."""

    def __init__(self, frame_count: int, lost_correlation: float, device: torch.device) -> None:
        """J is 0 if `lost_correlation`, the loss of speckle correlation over `frame_count` frames, is 0."""
        variances = [1.0, *(variance * lost_correlation for variance in DRIFT_VARIANCES if lost_correlation)]
        self._std = torch.tensor(variances, device=device).sqrt()
        z = torch.nn.functional.pad(compute_drift_path(frame_count, device), (1, 0), value=1)
        self.frame_weights = z[:, : len(variances)] * self._std  # (K, 1 + J) of each stacked matrix in each frame

    def stack_matrices(self, matrix: Tensor, drift_matrices: Tensor) -> Tensor:
        """Return the (N + 1, R) C₀ with any (J, N + 1, R) C_k below it, as the fit scales them."""
        if len(self._std) == 1 or not len(drift_matrices):
            return matrix
        return torch.cat([matrix, (drift_matrices / self._std[1:, None, None]).flatten(0, 1)])

    def split_matrix(self, stacked: Tensor) -> tuple[Tensor, Tensor]:
        """Return C₀ and the (J, N + 1, R) C_k of the fit's `stacked` matrix."""
        matrices = stacked.unflatten(0, (len(self._std), -1))
        return matrices[0], matrices[1:] * self._std[1:, None, None]
