"""Read a retina step's movies, spikes and training curves. This needs no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from app.files.formats.hdf5 import read_arrays
from app.files.runs.history import TrainingHistory
from app.files.runs.latent_embedding import create_embedding_plot
from app.files.runs.manifest import RetinaStep
from app.files.runs.plot_data import Plot, Series, create_indexed_series
from app.files.runs.retina_results import RetinaResult
from app.files.runs.store import Run
from drivers.types import Real
from models.retina.clips import BIN_DURATION_S, HISTORY_FRAME_COUNT

# The stored names of the first and the last group of latent samples.
INITIAL_GROUP, TRUE_SYSTEM_GROUP = "start", "true system"
BLOCK_FRAME_COUNT = 2000
MIN_RATE_AXIS_HZ = 10  # always within the y range, so that a silent cell appears silent


@dataclass(frozen=True)
class MovieResponse:
    """The first seconds of the held-out movie, original or reduced, and the system's response."""

    name: str
    frames: Real  # (T, h, w) from 0 to 255
    rates: Real  # (T, cells) mean counts
    trials: Real  # (trials, T, cells) spikes
    correlations: Real  # (cells,) over the whole movie; NaN for a silent cell
    recorded: Real | None = None  # (T, cells) the spikes of the recording that the proxy was fitted to


class RetinaStepReader:
    """A read-only view of a retina step that finished a round, as `RunReader.retina` returns it."""

    def __init__(self, run: Run, step: RetinaStep, result: RetinaResult) -> None:
        self.run, self.step, self.result = run, step, result

    def original(self) -> MovieResponse:
        """Return the original held-out movie, and the system's response to it."""
        recorded = read_arrays(self.run.get_path(self.step, "held-out.h5"), "recorded")["recorded"]
        return replace(self._read_response("held-out", "original"), recorded=recorded if recorded.size else None)

    def reduced(self, round: int | None = None) -> MovieResponse:
        """Return the reduced held-out movie of `round`, by default the best round, and the response to it."""
        return self._read_response(f"round-{round or self.result.round:03}", "reduced")

    def read_codes(self) -> Real:
        """Return the best round's (T, bottleneck) codes of the whole held-out movie."""
        return read_arrays(self.run.get_path(self.step, f"round-{self.result.round:03}.h5"), "codes")["codes"]

    def iter_original_blocks(self) -> Iterator[Real]:
        """Yield the whole held-out movie in blocks of frames. It is stored whole only if it is synthetic."""
        for start in range(0, self.result.held_out_frames, BLOCK_FRAME_COUNT):
            rows = slice(start, start + BLOCK_FRAME_COUNT)
            yield read_arrays(self.run.get_path(self.step, "held-out.h5"), "stimulus", row=rows)["stimulus"]

    def create_plots(self) -> list[Plot]:
        """Return the four training plots, and the spike raster and firing rate of the cell with the median score."""
        original, reduced = self.original(), self.reduced()
        ranked = np.argsort(reduced.correlations)[: max(np.isfinite(reduced.correlations).sum(), 1)]
        curves = create_training_plots(TrainingHistory.load(self.run, self.step), self.result)
        return curves + create_cell_plots((original, reduced), int(ranked[len(ranked) // 2]))

    def create_embedding(self) -> Plot:
        """Embed the latest Model's z of held-out frames: reduced by each round's Actor, and unreduced."""
        rounds = [f"round {round_result.round}" for round_result in self.result.rounds]
        path = self.run.get_path(self.step, f"latent-{len(rounds):03}.h5")
        return create_embedding_plot(read_arrays(path, INITIAL_GROUP, *rounds, TRUE_SYSTEM_GROUP))

    def _read_response(self, name: str, movie_label: str) -> MovieResponse:
        path = self.run.get_path(self.step, f"{name}.h5")
        arrays = read_arrays(path, "trials", "correlations")
        bin_count = arrays["trials"].shape[1]
        rows = slice(HISTORY_FRAME_COUNT, HISTORY_FRAME_COUNT + bin_count)
        frames = read_arrays(path, "stimulus", row=rows)["stimulus"]
        rates = read_arrays(path, "rates", row=slice(bin_count))["rates"]
        label = f"{self.result.system}, {movie_label} movie"
        return MovieResponse(label, frames, rates, arrays["trials"], arrays["correlations"])


def create_training_plots(history: TrainingHistory, result: RetinaResult | None) -> list[Plot]:
    """Return the plots of correlation and Poisson loss by round, and of the Model's and the Actor's training loss."""
    rounds = result.rounds if result else []
    x_limits = [0.75, len(rounds) + 0.25] if rounds else []
    system = result.system if result else "system"
    losses = [create_indexed_series(system, [round_result.poisson_loss for round_result in rounds], "points")]
    scores = [create_indexed_series(system, [round_result.correlation for round_result in rounds], "points")]
    scores.append(create_indexed_series("predicted", [entry.predicted_correlation for entry in rounds], "dashed"))
    if result:
        best_baseline = max(result.baselines, key=lambda name: result.baselines[name])
        losses.append(Series("floor", x_limits, 2 * [result.ceiling_loss], is_limit=True))
        scores.append(Series(best_baseline, x_limits, 2 * [result.baselines[best_baseline]]))
        scores.append(Series("ceiling", x_limits, 2 * [result.ceiling], is_limit=True))
    model_loss = create_indexed_series("Model", history.model_loss)
    actor_loss = create_indexed_series("Actor", history.actor_loss)
    return [
        Plot("Correlation by round", "round", "r", scores, has_integer_x=True),
        Plot("Poisson loss by round", "round", "loss", losses, has_integer_x=True),
        Plot("Model's training", "checkpoint", "loss", [model_loss], has_integer_x=True),
        Plot("Actor's training", "checkpoint", "loss", [actor_loss], has_integer_x=True),
    ]


def create_cell_plots(responses: Sequence[MovieResponse], cell: int | None) -> list[Plot]:
    """Return the spike raster and the firing rate of `cell`, a zero-based index, for each of `responses`.

    If `cell` is None, return the first trial of every cell, and the mean rate.
    """
    rasters, rates = list[Series](), list[Series]()
    rows = {movie.name: movie.trials[0].T if cell is None else movie.trials[..., cell] for movie in responses}
    if responses and (recorded := responses[0].recorded) is not None and cell is not None:
        rows["recorded"] = recorded[None, :, cell]
    trial_count = len(responses[0].trials) if responses else 0
    for index, (name, spikes) in enumerate(rows.items()):
        row, bins = np.nonzero(spikes)
        row_offset = (0.2, -0.2)[index] if cell is None else (trial_count + 1, 0, 2 * trial_count + 2)[index]
        rasters.append(Series(name, (bins * BIN_DURATION_S).tolist(), (row + 1 + row_offset).tolist(), "ticks"))
    for response in responses:
        rate_hz = (response.rates.mean(1) if cell is None else response.rates[:, cell]) / BIN_DURATION_S
        rates.append(Series(response.name, (np.arange(len(rate_hz)) * BIN_DURATION_S).tolist(), rate_hz.tolist()))
    cell_label, x_span = "all cells" if cell is None else f"cell {cell + 1}", (0, rates[0].x[-1]) if rates else None
    y_span = (0, 1) if cell is None else (0, 2 * trial_count + 4)
    raster = Plot("Spikes", "seconds", "cell" if cell is None else f"{cell_label}, row", rasters, y_span, x_span=x_span)
    return [raster, Plot("Firing rate", "seconds", f"Hz, {cell_label}", rates, (0, MIN_RATE_AXIS_HZ), x_span=x_span)]


EMPTY_RETINA_PLOTS = create_training_plots(TrainingHistory(), None) + create_cell_plots((), None)
