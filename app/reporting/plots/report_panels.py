"""Draw plots and images into the matplotlib axes of a report or an exported figure.

matplotlib is imported lazily, as the window and `fiberpilot show` import this module without drawing.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from app.errors import CorruptFileError
from app.files.runs.plot_data import Plot, create_color_scale
from app.files.runs.reader import RunReader
from app.files.runs.retina_reader import RetinaStepReader
from drivers.types import Real

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

TARGET_COLUMN_COUNT, MOVIE_COLUMN_COUNT = 6, 5
LINE_FORMATS = {"line": "-", "points": "o-", "dots": "o", "ticks": "|", "dashed": "x--"}
IMAGE_AXES_OPTIONS = {"xticks": [], "yticks": [], "frame_on": False}


def draw_plot(plot: Plot, axes: "Axes") -> None:
    """Draw `plot` into `axes`, with a legend if it has several series."""
    from matplotlib.ticker import MaxNLocator

    if plot.uses_color_scale:
        axes.set_prop_cycle(color=create_color_scale(len(plot.nonempty_series)))
    for series in plot.nonempty_series:
        label = series.name if any(series is listed for listed in plot.legend_series) else None
        color = "tab:red" if series.is_limit else None
        axes.plot(series.x, series.y, LINE_FORMATS[series.style], label=label, color=color, markersize=4, linewidth=1.2)
    axes.set(title=plot.title, xlabel=plot.x_label, ylabel=plot.y_label)
    if plot.y_span:
        axes.update_datalim([(plot.nonempty_series[0].x[0], y) for y in plot.y_span])
    if plot.x_span:
        axes.set_xlim(plot.x_span)
    if plot.has_integer_x:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if len(plot.nonempty_series) > 1:
        if plot.x_span:  # a time trace fills the axes, so add space for the legend
            axes.set_ylim(top=1.45 * axes.get_ylim()[1])
        axes.legend(fontsize="small", edgecolor="none", loc="upper left" if plot.x_span else "best")
    axes.grid(alpha=0.25)


def draw_quality_map(quality: Real, axes: "Axes") -> None:
    """Draw the (h, w) per-pixel held-out correlation `quality` into `axes`."""
    axes.figure.colorbar(axes.imshow(quality, "viridis", vmin=0, vmax=1), label="held-out correlation")
    axes.set(title="Quality of each pixel", xticks=[], yticks=[])


def draw_targets(reader: RunReader, step_number: int, figure: "SubFigure") -> None:
    """Draw targets of a control or solve step with their masks and frames.

    They are evenly spaced in rank from the best to the worst, so that the selection is representative.
    """
    step, result = reader.get_mask_step(step_number)
    scores = reader.scores(step, result.round)
    is_measured = "measured_correlation" in scores
    score_type = "measured" if is_measured else "predicted"
    correlations = scores[f"{score_type}_correlation"]
    ranked = np.argsort(-correlations)
    indices = ranked[np.linspace(0, len(ranked) - 1, min(TARGET_COLUMN_COUNT, len(ranked))).round().astype(int)]
    figure.suptitle("Targets, from the best to the worst")
    grid = figure.subplots(3, TARGET_COLUMN_COUNT, subplot_kw=IMAGE_AXES_OPTIONS)
    for index, column in zip(indices.tolist(), grid.T, strict=False):
        try:
            capture = reader.shot(step, result.round, index)
        except CorruptFileError:  # the report's warnings name the file
            continue
        images = capture.target, capture.mask, capture.frame if is_measured else capture.predicted
        for axes, image, colormap in zip(column, images, ("gray", "twilight", "inferno"), strict=True):
            if image is not None:
                axes.imshow(image, colormap, vmin=0)
        label = scores["names"][index]
        column[0].set_title(label if len(label) <= 18 else f"…{label[-17:]}", fontsize=7)
        column[2].set_xlabel(f"{score_type} r = {correlations[index]:.3f}", fontsize=7)
    for axes, label in zip(grid[:, 0], ("target", "mask", "camera" if is_measured else "prediction"), strict=True):
        axes.set_ylabel(label)


def draw_movies(retina: RetinaStepReader, figure: "SubFigure") -> None:
    """Draw evenly spaced frames of the original and the reduced held-out movie, and the latent embedding."""
    original, reduced = retina.original().frames, retina.reduced().frames
    frames, latent = map(figure.add_subfigure, figure.add_gridspec(1, 2, width_ratios=[3, 2]))  # type: ignore[call-overload]
    frames.suptitle("The held-out movie")
    grid = frames.subplots(4, MOVIE_COLUMN_COUNT, subplot_kw=IMAGE_AXES_OPTIONS)
    pairs = [*grid[:2].T, *grid[2:].T]
    for index, (upper, lower) in zip(np.linspace(0, len(original) - 1, len(pairs)).astype(int), pairs, strict=True):
        upper.imshow(original[index], "gray", vmin=0, vmax=255)
        lower.imshow(reduced[index], "gray", vmin=0, vmax=255)
    for axes, label in zip(grid[:, 0], 2 * ("original", "reduced"), strict=True):
        axes.set_ylabel(label)
    series = (embedding := retina.create_embedding()).nonempty_series
    draw_plot(replace(embedding, series=[*series[:1], *series[-2:]]), latent.subplots())
