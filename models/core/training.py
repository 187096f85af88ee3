"""The gradient descent loop of all the paper's networks."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from models.core.compute import ProgressCallback

REPORT_INTERVAL_STEPS = 10  # the reported loss is the mean over this many steps


def minimize_loss(
    weights: Iterable[Tensor],
    learning_rate: float,
    step_count: int,
    iter_losses: Callable[[int], Iterable[Tensor]],
    progress: ProgressCallback,
    weight_decay: float = 0,
    max_gradient_norm: float | None = None,
) -> None:
    """Update `weights` by AdamW, with a 10-step warm-up and a linear decay over the second half of the steps.

    The loss of a step is the sum of `iter_losses(step)`. Each term is differentiated when it is yielded, so only one
    autograd graph is in memory at a time. `max_gradient_norm` clips the gradient, if it is given.
    """
    weights = list(weights)
    is_fused = not any(weight.is_complex() for weight in weights)
    optimizer = torch.optim.AdamW(weights, learning_rate, weight_decay=weight_decay, betas=(0.9, 0.99), fused=is_fused)
    loss_sum, unreported_steps = weights[0].real.new_zeros(()), 0
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = learning_rate * min(1, (step + 1) / 10, 2 * (1 - step / step_count))
        for loss in iter_losses(step):
            loss.backward(inputs=weights)
            loss_sum = loss_sum + loss.detach()
            progress()
        if max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(weights, max_gradient_norm)
        optimizer.step()
        optimizer.zero_grad()
        unreported_steps += 1
        is_report_due = unreported_steps == REPORT_INTERVAL_STEPS or step == step_count - 1
        progress((step + 1) / step_count, loss_sum / unreported_steps if is_report_due else None)
        if is_report_due:
            loss_sum, unreported_steps = torch.zeros_like(loss_sum), 0
