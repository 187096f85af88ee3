"""Plots of the latent space: the path of z over time, and the paper's 2-D embedding of the latent samples."""

from collections.abc import Mapping

import numpy as np

from app.files.runs.event_log import Place, create_time_axis
from app.files.runs.plot_data import Plot, Series, SeriesStyle
from drivers.types import Real

MAX_EMBEDDING_SAMPLES, MIN_EMBEDDING_SAMPLES = 1200, 5  # of all rounds together
MAX_PERPLEXITY = 30  # scikit-learn's default


def create_latent_path_plots(states: list[Place]) -> list[Plot]:
    """Plot the latent states `states` on their first two principal axes, with the first state at the origin."""
    times, unit = create_time_axis([state.time for state in states] if len(states) > 1 else [])
    first_axis, second_axis = list[float](), list[float]()
    if len(states) > 1:
        offsets = np.array([state.sketch for state in states]) - states[0].sketch
        axes = np.linalg.eigh(np.cov(offsets.T)).eigenvectors[:, :-3:-1]
        coordinates = offsets @ axes
        first_axis, second_axis = (coordinates * np.sign(coordinates[np.abs(coordinates).argmax(0), [0, 1]])).T.tolist()
    style: SeriesStyle = "points" if len(states) <= 50 else "line"
    over_time = [Series("first axis", times, first_axis, style), Series("second axis", times, second_axis, style)]
    path = [Series("path", first_axis, second_axis, style), Series("latest", first_axis[-1:], second_axis[-1:], "dots")]
    path_plot = Plot("Latent path", "first axis", "second axis", path)
    return [Plot("Latent state over time", unit, "z", over_time), path_plot]


def create_embedding_plot(groups: Mapping[str, Real]) -> Plot:
    """Return a t-SNE plot of `groups`, which holds (K, Z) latent samples by name, in the order of their rounds.

    The plot is empty if there are too few samples, or if the Model has no latent variable.
    """
    max_count = max(MAX_EMBEDDING_SAMPLES // len(groups), 1) if groups else 0
    subsets = {name: samples[:max_count] for name, samples in groups.items() if samples.size}
    sizes, series = [len(samples) for samples in subsets.values()], []
    if sum(sizes) >= MIN_EMBEDDING_SAMPLES:
        from sklearn.manifold import TSNE

        samples = np.nan_to_num(np.concatenate(list(subsets.values())))
        points = TSNE(perplexity=min(MAX_PERPLEXITY, (len(samples) - 1) / 3), random_state=0).fit_transform(samples)
        parts = zip(subsets, np.split(points, np.cumsum(sizes[:-1])), strict=True)
        series = [Series(name, xy[:, 0].tolist(), xy[:, 1].tolist(), "dots") for name, xy in parts]
    return Plot("Latent samples", "t-SNE 1", "t-SNE 2", series, uses_color_scale=True)
