"""The training curves of a step: their storage and their plots."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from app.files.formats.hdf5 import read_arrays
from app.files.runs.manifest import RoundResult, Step
from app.files.runs.plot_data import Plot, Series, create_indexed_series
from app.files.runs.storage_keys import HISTORY_KEYS, SPECKLE_KEYS
from app.files.runs.store import Run
from drivers.types import Real

CORRELATION_SPAN = (0.9, 1.0)  # always within the y range of a calibration's correlation plots


@dataclass(frozen=True)
class HeldOutSpeckle:
    """The Model's prediction of a held-out frame. Each array is (h, w), on the Model's grid."""

    predicted: Real
    measured: Real
    quality: Real  # per-pixel correlation of the two over all held-out frames; NaN outside the core


@dataclass
class TrainingHistory:
    """The losses and correlations that were recorded during a step. `+` concatenates two histories."""

    model_loss: list[float] = field(default_factory=list)
    actor_loss: list[float] = field(default_factory=list)
    held_out: list[tuple[float, float]] = field(default_factory=list)  # (frame count, speckle correlation)
    steadiness: list[tuple[float, float]] = field(default_factory=list)  # (frame count, repeat correlation)
    speckle: HeldOutSpeckle | None = None

    def get_curves(self) -> dict[str, list[Any]]:
        """Return the curves by stored key."""
        return HISTORY_KEYS.dump_record(self)

    def __add__(self, later: "TrainingHistory") -> "TrainingHistory":
        joined = {name: values + later.get_curves()[name] for name, values in self.get_curves().items()}
        return replace(HISTORY_KEYS.load_record(TrainingHistory, joined), speckle=later.speckle or self.speckle)

    def save(self, run: Run, step: Step) -> None:
        """Write history.h5 of `step`, and speckle.h5 if there is a held-out prediction."""
        run.write_arrays(step, "history", {name: np.array(values, float) for name, values in self.get_curves().items()})
        if self.speckle:
            run.write_arrays(step, "speckle", SPECKLE_KEYS.dump_record(self.speckle))

    @staticmethod
    def load(run: Run, step: Step) -> "TrainingHistory":
        """Read the history of `step`. It is empty for a killed step, and for a run of version 0.3 or earlier."""
        history = TrainingHistory()
        if (path := run.get_path(step, "history.h5")).exists():
            with run.skip_if_corrupt(path, "its curves are not drawn"):
                curves = {key: values.tolist() for key, values in read_arrays(path, *HISTORY_KEYS).items()}
                history = HISTORY_KEYS.load_record(TrainingHistory, curves)
        if (path := run.get_path(step, "speckle.h5")).exists():
            with run.skip_if_corrupt(path, "its images are not drawn"):
                history.speckle = SPECKLE_KEYS.load_record(HeldOutSpeckle, read_arrays(path, *SPECKLE_KEYS))
        return history


def create_calibration_plots(history: TrainingHistory) -> list[Plot]:
    """Return the plots of a calibration's loss, held-out correlation and repeat correlation."""

    def plot_correlation(title: str, name: str, points: list[tuple[float, float]]) -> Plot:
        series = Series(name, [frames for frames, _ in points], [value for _, value in points], "points")
        return Plot(title, "frames", "correlation", [series], CORRELATION_SPAN, has_integer_x=True)

    model_loss = create_indexed_series("Model", history.model_loss)
    return [
        Plot("Calibration loss", "iteration", "loss", [model_loss], has_integer_x=True),
        plot_correlation("Held-out correlation", "unseen speckle", history.held_out),
        plot_correlation("Reference-mask drift", "repeated mask", history.steadiness),
    ]


def create_control_plots(prior: TrainingHistory, control: TrainingHistory, rounds: list[RoundResult]) -> list[Plot]:
    """Return the plots of a control step's Model loss, Actor loss and correlation by round.

    The first round uses the calibrated Model unchanged, so the Model's loss continues that of `prior`.
    """
    losses = [create_indexed_series("calibration", prior.model_loss)]
    losses.append(create_indexed_series("rounds", control.model_loss, start=len(prior.model_loss) + 1))
    held_out = [result.held_out_correlation for result in rounds if result.held_out_correlation is not None]
    scores = [
        create_indexed_series("measured", [result.measured_correlation for result in rounds], "points"),
        create_indexed_series("held out", held_out, "points"),
        create_indexed_series("predicted", [result.predicted_correlation for result in rounds], "dashed"),
    ]
    actor_loss = create_indexed_series("Actor", control.actor_loss)
    return [
        Plot("Model loss", "iteration", "loss", losses, has_integer_x=True),
        Plot("Actor loss", "iteration", "loss", [actor_loss], (0, 0.005), has_integer_x=True),
        Plot("Pearson correlation", "round", "r", scores, (0.97, 1.0), has_integer_x=True),
    ]


_EMPTY_HISTORY = TrainingHistory()
EMPTY_FIBER_PLOTS = create_calibration_plots(_EMPTY_HISTORY) + create_control_plots(_EMPTY_HISTORY, _EMPTY_HISTORY, [])
