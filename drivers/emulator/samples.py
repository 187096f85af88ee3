"""Synthetic samples for the emulated fiber's distal end: (H, W) transmissions in [0, 1], on the camera's pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from drivers.types import Real, Shape

BEAD_COUNT, BEAD_DIAMETER_UM = 12, 0.5  # the beads are below the fiber's resolution, so that they can measure it
MAX_BEAD_OFFSET = 0.85  # distance from the center, in core radii
BAR_WIDTHS = (0.14, 0.11, 0.08, 0.055)  # in core radii
QUADRANT_SIGNS = ((-1, -1), (-1, 1), (1, 1), (1, -1))  # (y, x) of each group of bars
MIN_SUBSAMPLES_PER_SIDE = 256  # samples are rendered on this grid, then averaged into pixels
CoreGeometry = tuple[float, float, float]  # row, column and radius, in camera pixels


def render_beads(shape: Shape, core: CoreGeometry, diameter: float, seed: int) -> Real:
    """Return BEAD_COUNT discs of random brightness at random subpixel positions. `diameter` is in core radii."""
    rng, (y, x) = np.random.default_rng([seed, BEAD_COUNT]), _create_subsample_grid(shape, core)
    radii, angles = MAX_BEAD_OFFSET * np.sqrt(rng.random(BEAD_COUNT)), rng.uniform(0, 2 * np.pi, BEAD_COUNT)
    image = np.zeros((len(y), len(x)), np.float32)
    for radius, angle, brightness in zip(radii, angles, rng.uniform(0.5, 1, BEAD_COUNT), strict=True):
        inside = np.hypot(y - radius * np.sin(angle), x - radius * np.cos(angle)) <= diameter / 2
        image[inside] = brightness
    return _average_subsamples(image, shape)


def render_resolution_chart(shape: Shape, core: CoreGeometry) -> Real:
    """Return four groups of three bars, one per quadrant, of decreasing width and alternating orientation."""
    y, x = _create_subsample_grid(shape, core)
    image = np.zeros((len(y), len(x)), bool)
    for index, (width, (y_sign, x_sign)) in enumerate(zip(BAR_WIDTHS, QUADRANT_SIGNS, strict=True)):
        a, b = (y - 0.36 * y_sign) / width + 2.5, (x - 0.36 * x_sign) / width + 2.5
        image |= (a >= 0) & (a < 5) & (b >= 0) & (b < 5) & ((b if index % 2 else a) % 2 < 1)
    return _average_subsamples(image, shape)


def _create_subsample_grid(shape: Shape, core: CoreGeometry) -> tuple[Real, Real]:
    """Return the y (column vector) and x coordinates of the subsamples, in core radii from the core's center."""
    per_pixel = -(-MIN_SUBSAMPLES_PER_SIDE // min(shape))
    y, x = (((np.arange(per_pixel * shape[axis]) + 0.5) / per_pixel - 0.5 - core[axis]) / core[2] for axis in (0, 1))
    return y[:, None], x


def _average_subsamples(image: NDArray[Any], shape: Shape) -> Real:
    return np.asarray(image.reshape(shape[0], -1, shape[1], len(image) // shape[0]).mean((1, 3)), np.float32)
