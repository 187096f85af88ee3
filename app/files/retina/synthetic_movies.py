"""Generate stimulus movies that imitate eye movements over photographs: fixational drift, interrupted by saccades."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from app.errors import LabError
from app.files.formats.images import to_grey
from app.files.retina.movie_stream import Movie, RetinaRecording
from app.files.target_sources.target import TargetSource
from app.files.targets import load_targets
from drivers.formats.arrays import Blocks
from drivers.types import Real, Shape

PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "rocket")  # scikit-image's
MAX_IMAGES = 1000
GreyImage = NDArray[np.uint8]


@dataclass(frozen=True)
class MovieOptions:
    """The parameters of the synthetic stimulus. They are design choices, not fitted to a recording."""

    side_range: tuple[int, int] = (300, 512)  # pixels; an image is resized so that its shorter side is in this range
    max_aspect_ratio: int = 3  # the longer side is cropped to this multiple of the shorter side
    contrast: float = 0.2  # standard deviation of every image, about a mean of 0.5
    held_out_fraction: float = 0.2  # of each image's width, on the right, which only held-out movies show
    bins_per_position: int = 3  # time bins for which the gaze is stationary
    position_count_range: tuple[int, int] = (7, 27)  # gaze positions between two saccades
    drift_px: float = 0.6  # standard deviation of the step between two positions


OPTIONS = MovieOptions()


def load_images(
    sources: Sequence[TargetSource], check_cancelled: Callable[[], None]
) -> tuple[list[GreyImage], list[str]]:
    """Return the normalised images of `sources`, or the built-in photographs, and a message for each skipped file.

    `check_cancelled` is called frequently and may raise. Raises LabError if a source is unusable.
    """
    if not sources:
        from skimage import data

        return [_normalize_image(to_grey(np.atleast_3d(getattr(data, name)()))) for name in PHOTOGRAPHS], []
    try:
        loaded, images = load_targets(sources, check_cancelled, most=MAX_IMAGES, default_conversion="shifted"), []
    except LabError as error:
        raise LabError(_reword_message(str(error))) from error
    for target in loaded.targets:
        check_cancelled()
        images.append(_normalize_image(target.image))
    return images, list(map(_reword_message, loaded.skipped))


def make_movies(
    images: list[GreyImage], shape: Shape, training_frame_count: int, held_out_frame_count: int, seed: int
) -> RetinaRecording:
    """Return a training and a held-out movie of frames of `shape`, without spikes, from disjoint parts of `images`."""
    split_columns = [round((1 - OPTIONS.held_out_fraction) * image.shape[1]) for image in images]
    left = [image[:, :column] for image, column in zip(images, split_columns, strict=True)]
    right = [image[:, column:] for image, column in zip(images, split_columns, strict=True)]
    training = Movie("movie", shape, range(training_frame_count), partial(_generate_frames, left, shape, (seed, 1)))
    read_held_out_blocks = partial(_generate_frames, right, shape, (seed, 2))
    held_out = Movie("held-out movie", shape, range(held_out_frame_count), read_held_out_blocks)
    return RetinaRecording(None, training, held_out, (0, 255))


def _reword_message(message: str) -> str:
    """Replace "target" by "image" in a `message` from `load_targets`, because these images are not targets."""
    return re.sub(r"\b([Tt]he|no|usable|Other|\d) target(s?)\b", r"\1 image\2", message)


def _normalize_image(image: Real) -> GreyImage:
    """Crop and resize `image`, and normalise its mean and contrast, according to `OPTIONS`."""
    height, width = (min(side, OPTIONS.max_aspect_ratio * min(image.shape)) for side in image.shape)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    scale = np.clip(min(height, width), *OPTIONS.side_range) / min(height, width)
    cropped = Image.fromarray(np.asarray(image[top : top + height, left : left + width], np.float32))
    values = np.asarray(cropped.resize((round(width * scale), round(height * scale)), Image.Resampling.BICUBIC))
    values = 0.5 + (values - values.mean()) * OPTIONS.contrast / max(values.std(), 1e-12)
    return np.asarray(np.rint(255 * values.clip(0, 1)), np.uint8)


def _generate_frames(images: list[GreyImage], shape: Shape, seed: tuple[int, int], start: int, stop: int) -> Blocks:
    """Yield the frames `start` to `stop` of the movie that `seed` determines, one fixation per block."""
    rng, offset = np.random.default_rng(seed), 0
    views = [sliding_window_view(image, shape) for image in images]
    while offset < stop:
        view = views[rng.integers(len(views))]
        max_corner = np.subtract(view.shape[:2], 1)
        origin, position_count = rng.uniform(0, max_corner), rng.integers(*OPTIONS.position_count_range)
        trajectory = origin + rng.normal(0, OPTIONS.drift_px, (position_count, 2)).cumsum(0)
        rows, columns = trajectory.round().clip(0, max_corner).astype(int).repeat(OPTIONS.bins_per_position, 0).T
        selection = slice(max(start - offset, 0), stop - offset)
        yield view[rows[selection], columns[selection]]
        offset += len(rows)
