"""In-memory stacks of target images that are scaled together, stored in their file's dtype to save memory."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from drivers.types import AnyArray, Real, Shape

BLOCK_PIXELS = 2**20  # per NumPy call, which bounds the delay for other threads and for cancellation
NOT_FINITE = "holds NaN or infinite values"
FOREGROUND_THRESHOLD = 0.05  # fraction of an image's peak, above which a pixel is foreground
# How an image is placed. "picture" is fitted to the core by its foreground pixels, or copied pixel for pixel. "drawing"
# has no size in camera pixels, so it is always fitted. "core" depicts the core itself, whose outline touches all four
# sides.
# The control step's resume digest hashes these strings, so they must not change.
ImageType = Literal["picture", "drawing", "core"]
_stack_ids = itertools.count()


@dataclass(frozen=True)
class ImageSequence:
    """The images of one file or variable. `count` is known from the header, before `blocks` decodes them."""

    name: str
    count: int
    blocks: Iterable[AnyArray]  # each (B, H, W)
    bytes_per_image: int = 0  # 0 if the file's header does not state it


def count_images_per_block(height: int, width: int) -> int:
    """Return how many images of `height` × `width` fit into `BLOCK_PIXELS`, clipped to 1 to 2048."""
    return max(1, min(2048, BLOCK_PIXELS // (height * width)))


@dataclass(frozen=True)
class _ImageBlock:
    """Consecutive (B, H, W) images of a stack, with the maximum of each."""

    planes: AnyArray
    peak: AnyArray  # (B, 1, 1)

    def get_intensity(self, pages: slice, rows: slice, invert: bool) -> Real:
        """Return `rows` of the images `pages`, normalised to a peak of 1, or 1 minus that if `invert` is set."""
        image = np.asarray(self.planes[pages, rows] / self.peak[pages], np.float32)
        np.maximum(image, 0, out=image)  # negative values are noise around zero
        return np.subtract(1, image, out=image) if invert else image

    def measure_radius(self, invert: bool, min_radius: float) -> float:
        """Return the bounding radius of this block's foreground, at least `min_radius`.

        Rows are scanned from the outside inwards, until no remaining row can increase the radius.
        """
        count, height, width = self.planes.shape
        y, x = (np.abs(np.arange(side, dtype=np.float32) - (side - 1) / 2) + 0.5 for side in (height, width))
        radius, step = max(min_radius, max(height, width) / 2), max(1, BLOCK_PIXELS // (count * width))
        for rows in sorted((slice(top, top + step) for top in range(0, height, step)), key=lambda rows: -y[rows].max()):
            if np.hypot(y[rows].max(), x[0]) <= radius:
                break
            max_x = ((self.get_intensity(slice(None), rows, invert) > FOREGROUND_THRESHOLD).any(0) * x).max(1)
            radius = max(radius, float(np.hypot(y[rows], max_x)[max_x > 0].max(initial=0)))
        return radius


class ImageStack:
    """Images of one shape and source. They share a bounding radius, so that a sequence keeps its geometry."""

    def __init__(self, image_type: ImageType = "picture") -> None:
        self.image_type, self.stack_id, self.pixel_count = image_type, next(_stack_ids), 0
        self._blocks: list[_ImageBlock] = []
        self._starts = [0]  # index of each block's first image, then the total count
        self._bounding_radii: dict[bool, float] = {}  # cached, by `invert`

    def __len__(self) -> int:
        return self._starts[-1]

    def add_images(self, planes: AnyArray) -> dict[int, str]:
        """Copy the valid images of the (B, H, W) `planes`. Return the reason for each rejected one, by its index."""
        planes = np.array(planes, planes.dtype.newbyteorder("="), order="C")
        float_dtype = np.result_type(planes, np.float32)
        low, high = planes.min((1, 2)).astype(float_dtype), planes.max((1, 2)).astype(float_dtype)
        is_finite = np.isfinite(low) & np.isfinite(high)
        is_valid = is_finite & (np.maximum(low, 0) < high)
        if is_valid.any():
            selection = slice(None) if is_valid.all() else is_valid
            self._blocks.append(_ImageBlock(planes[selection], high[selection, None, None]))
            self._starts.append(len(self) + int(is_valid.sum()))
            self.pixel_count += self._blocks[-1].planes.size
        finite_flags, maxima = is_finite.tolist(), high.tolist()
        rejected = np.flatnonzero(~is_valid).tolist()
        return {n: f"is blank: all its pixels are {maxima[n]:g}" if finite_flags[n] else NOT_FINITE for n in rejected}

    def get_shape(self, index: int) -> Shape:
        """Return the (height, width) of the image `index`."""
        _, height, width = self._locate_image(index)[0].planes.shape
        return height, width

    def get_raw_image(self, index: int) -> AnyArray:
        """Return the image `index` in its stored dtype, without normalisation."""
        block, page = self._locate_image(index)
        return np.asarray(block.planes[page])

    def get_intensity(self, index: int, invert: bool = False) -> Real:
        """Return the image `index` as float32 with a peak of 1, or 1 minus that if `invert` is set."""
        block, page = self._locate_image(index)
        return np.asarray(block.get_intensity(slice(page, page + 1), slice(None), invert)[0])

    def get_bounding_radius(self, invert: bool) -> float:
        """Return the radius, in pixels about the image centre, that contains every foreground pixel of the stack.

        It is at least half of the longer side. With `invert`, the foreground is that of the inverted images.
        """
        if self.image_type == "core":
            return self.get_shape(0)[0] / 2
        if invert not in self._bounding_radii:
            for _ in self.measure_bounding_radius(invert):
                pass
        return self._bounding_radii[invert]

    def measure_bounding_radius(self, invert: bool) -> Iterator[None]:
        """Compute and cache the bounding radius, yielding after each block so that the caller can cancel."""
        radius = 0.0
        for block in self._blocks:
            radius = block.measure_radius(invert, radius)
            yield
        self._bounding_radii[invert] = radius

    def _locate_image(self, index: int) -> tuple[_ImageBlock, int]:
        """Return the block that contains the image `index`, and the image's index within that block."""
        block = bisect_right(self._starts, index) - 1
        return self._blocks[block], index - self._starts[block]
