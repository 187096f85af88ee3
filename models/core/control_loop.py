"""Algorithm 1 of Rahmani, Psaltis and Moser, over any System, Model and Actor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from models.core.compute import ProgressCallback, ignore_progress, scale_progress


@dataclass(frozen=True)
class SampleBatch:
    """Inputs and measured outputs of a fiber's bench."""

    inputs: Tensor  # (B, ...)
    outputs: Tensor  # (B, ...)
    exposure: Tensor  # (B,) factor by which the measurement scaled each output


S = TypeVar("S")  # a batch of a System's inputs, with its outputs
S_co = TypeVar("S_co", covariant=True)
S_contra = TypeVar("S_contra", contravariant=True)


class System(Protocol[S_co]):
    """The physical system under control."""

    def play(self, inputs: Tensor) -> Iterator[tuple[Tensor, S_co]]:
        """Measure each of `inputs` once, in any order. Yield (indices into `inputs`, batch of samples)."""


class Model(Protocol[S_contra]):
    """A learned forward model of the System."""

    def add_samples(self, samples: S_contra) -> None:
        """Add `samples` to the training data."""

    def fit(self, step_count: int, progress: ProgressCallback) -> None:
        """Train for `step_count` steps on the training data, by the ELBO of the paper's Eq. 2."""


M = TypeVar("M", bound=Model[Any])
M_contra = TypeVar("M_contra", bound=Model[Any], contravariant=True)


class Actor(Protocol[M_contra]):
    """A learned inverse of the System, from target outputs to inputs."""

    def fit(self, model: M_contra, targets: Tensor, step_count: int, progress: ProgressCallback) -> None:
        """Train for `step_count` steps on `targets`, through the frozen `model`."""

    def compute_inputs(self, model: M_contra, targets: Tensor, progress: ProgressCallback) -> Tensor:
        """Return the System's input for each of `targets`."""


@dataclass(frozen=True)
class LoopRound:
    """The inputs that one round measured for T targets, and their scores by name."""

    number: int  # from 1
    inputs: Tensor  # (T, ...)
    scores: dict[str, Tensor]  # (T,) each


@dataclass
class ControlLoop(Generic[M, S]):
    """Each round fits the Model, fits the Actor, measures the Actor's inputs and adds them to the data."""

    system: System[S]
    model: M
    actor: Actor[M]
    score_batch: Callable[[Tensor, S], dict[str, Tensor]]  # scores of a batch, from its target indices and its samples
    model_steps: int  # K1 in the paper
    actor_steps: int  # K2 in the paper
    model_progress: ProgressCallback = ignore_progress
    actor_progress: ProgressCallback = ignore_progress
    learner: Model[S] | None = None  # updates `model` from the samples; by default `model` itself

    def run_rounds(
        self, targets: Tensor, training_indices: Tensor, max_rounds: int, is_goal_reached: Callable[[LoopRound], bool]
    ) -> Iterator[LoopRound]:
        """Yield up to `max_rounds` (the paper's I) rounds, and stop after one for which `is_goal_reached`.

        The Actor trains on `targets[training_indices]`. The inputs of all `targets` are measured.
        """
        learner = self.learner or self.model
        for number in range(1, max_rounds + 1):
            learner.fit(self.model_steps, self.model_progress)
            fit_progress = scale_progress(self.actor_progress, 0, 0.6)
            self.actor.fit(self.model, targets[training_indices], self.actor_steps, fit_progress)
            inputs = self.actor.compute_inputs(self.model, targets, scale_progress(self.actor_progress, 0.6, 1))
            # Filled in place, because small allocations between large frames fragment the heap.
            scores: dict[str, Tensor] = {}
            for indices, samples in self.system.play(inputs):
                for name, values in self.score_batch(indices, samples).items():
                    scores.setdefault(name, values.new_zeros(len(inputs), *values.shape[1:]))[indices] = values
                learner.add_samples(samples)
            result = LoopRound(number, inputs, scores)
            yield result
            if is_goal_reached(result):
                return
