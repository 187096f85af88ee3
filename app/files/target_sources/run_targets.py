"""Load the targets of an earlier run, so that they can be projected again."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from app.files.formats.hdf5 import open_datasets, read_arrays
from app.files.formats.image_stack import ImageSequence, ImageType
from app.files.runs.reader import RunReader
from drivers.types import AnyArray

CORE_SIDE_RANGE = (128, 256)  # pixels; limits of the side of the square that the core is resampled to


def read_targets(run_directory: Path) -> tuple[ImageSequence, ImageType, list[str]]:
    """Return the images, their type and their names, from the latest step in `run_directory` that has masks.

    Where the run recorded the core, the images are cropped to it, so that each keeps its position in the core.
    """
    review = RunReader(run_directory)
    latest = review.mask_steps[-1].number if review.mask_steps else None
    path = review.run.get_path(review.get_mask_step(latest)[0], "targets.h5")
    stored = read_arrays(path, "names", "core", "target_cores")
    cores = stored.get("target_cores", [stored.get("core")] * len(stored["names"]))

    def iter_blocks() -> Iterator[AnyArray]:
        with open_datasets(path, "targets") as datasets:
            for image, core in zip(datasets["targets"], cores, strict=False):
                yield (image if core is None else _crop_core(image, *core))[None]

    sequence = ImageSequence(run_directory.name, len(stored["names"]), iter_blocks())
    return sequence, "core" if "core" in stored else "picture", list(stored["names"])


def _crop_core(image: AnyArray, row: float, column: float, radius: float) -> NDArray[np.uint8]:
    """Resample the square around the core at (`row`, `column`) with `radius` pixels, scaled to a peak of 255."""
    side = int(np.clip(2 * radius, *CORE_SIDE_RANGE))
    box = column + 0.5 - radius, row + 0.5 - radius, column + 0.5 + radius, row + 0.5 + radius
    square = Image.fromarray(image).transform((side, side), Image.Transform.EXTENT, box, Image.Resampling.BICUBIC)
    values = np.asarray(square).clip(0)
    return np.asarray(np.rint(255 * values / (values.max() or 1)), np.uint8)
