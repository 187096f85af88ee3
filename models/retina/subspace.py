"""Linear frame codes that initialize the bypass paths of the networks."""

import torch
from torch import Tensor

from models.core.compute import ProgressCallback, run_cancellable
from models.retina.layers import Readout
from models.retina.trainer import ClipTrainer, select_evenly

RELATIVE_RIDGE = 1e-3  # added to each component's variance, relative to the mean pixel variance
MAX_FISHER_CLIP_COUNT = 64


class LinearCodes:
    """Computes codes as pairs of matrices: analysis (P, k) and synthesis (k, P), for frames of P pixels.

    Analysis maps a mean-subtracted frame to k values of unit variance. Synthesis is the least-squares estimate of the
    whole frame, so that a reduced movie resembles the originals.
    """

    def __init__(self, trainer: ClipTrainer, progress: ProgressCallback) -> None:
        self._trainer, covariance = trainer, trainer.statistics.covariance.to(trainer.compute.device)
        variances, axes = run_cancellable(lambda: torch.linalg.eigh(covariance), progress)
        self._deviations = (variances.flip(0).clamp(min=0) + RELATIVE_RIDGE * variances.mean() + 1e-12).sqrt()
        self.principal_axes: Tensor = axes.flip(1)  # (P, P), in order of decreasing variance
        self._fisher_axes: Tensor | None = None

    def compute_pca_code(self, code_size: int) -> tuple[Tensor, Tensor]:
        """Return the code that minimizes the squared error of the pixels."""
        return self._build_code(torch.eye(len(self.principal_axes), code_size, device=self.principal_axes.device))

    def compute_fisher_code(self, code_size: int) -> tuple[Tensor, Tensor]:
        """Return the code that minimizes the Poisson loss to second order. Call `estimate_fisher_axes` first."""
        assert self._fisher_axes is not None
        selection = torch.eye(len(self.principal_axes), code_size, device=self.principal_axes.device)
        return self._build_code(self._fisher_axes @ selection)

    def estimate_fisher_axes(self, readout: Readout, progress: ProgressCallback) -> None:
        """Estimate the eigenvectors of the Fisher information that `readout` has about a whitened frame."""
        trainer, information = self._trainer, torch.zeros_like(self.principal_axes)
        indices = select_evenly(trainer.original_indices, MAX_FISHER_CLIP_COUNT)
        for movies, spikes in trainer.iter_batches(indices, is_narrow=True):
            log_rates = readout(movies.requires_grad_())
            noise = trainer.to_tensor(trainer.rng.standard_normal(spikes.shape, "f4"))
            (gradients,) = torch.autograd.grad(log_rates, movies, (log_rates.detach().clamp(max=3) / 2).exp() * noise)
            gradients = gradients.flatten(2).flatten(0, 1)
            information.addmm_(gradients.T, gradients)
            progress()
        unwhitening = self.principal_axes * self._deviations
        _, axes = run_cancellable(lambda: torch.linalg.eigh(unwhitening.T @ information @ unwhitening), progress)
        self._fisher_axes = axes.flip(1)

    def _build_code(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        analysis = (self.principal_axes / self._deviations) @ whitened
        return analysis, ((self.principal_axes * self._deviations) @ whitened).T
