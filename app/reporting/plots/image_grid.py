"""Render images side by side as a PNG, each with a title and a color bar."""

import io
from collections.abc import Mapping

import numpy as np

from drivers.types import Real

SIGNED_PANEL_TITLES, STD_PANEL_TITLE = ("Filters", "Group matrices"), "Standard deviation"


def render_panels_png(title: str, panels: Mapping[str, Real]) -> bytes:
    """Return a PNG with the heading `title`, of the 2-D `panels` by title."""
    from matplotlib.figure import Figure

    figure = Figure((3.3 * len(panels), 3.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, values) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        low, high = compute_display_range(name, panels)
        image = axes.imshow(values, "RdBu_r" if name in SIGNED_PANEL_TITLES else "inferno", vmin=low, vmax=high)
        figure.colorbar(image, shrink=0.75, extend="max" if name == STD_PANEL_TITLE else "neither")
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(stream := io.BytesIO(), format="png", dpi=110)
    return stream.getvalue()


def compute_display_range(name: str, panels: Mapping[str, Real]) -> tuple[float, float]:
    """Return the color limits of the panel `name`.

    A denoiser's example panels share the range of the long exposure. Slightly negative values are clipped to black.
    """
    if name in SIGNED_PANEL_TITLES:
        return -1, 1
    if name == STD_PANEL_TITLE:  # the standard deviation is far higher outside the illuminated area
        return 0, float(min(panels[name].max(), 5 * np.quantile(panels[name], 0.1)))
    values = panels.get("Long exposure", panels[name])
    low, high = float(np.min(values)), float(np.max(values))
    return (low, max(high, 0)) if -low > high / 2 else (0, high or 1)
