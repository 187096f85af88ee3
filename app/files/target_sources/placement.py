"""Render targets onto the camera's pixel grid: fit them to the core, and apply their layouts."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from app.errors import LabError
from app.files.formats.image_stack import ImageStack
from app.files.target_sources.target import Target
from drivers.types import Real, Shape

CHUNK_PIXELS = 2**22
MAX_UNCACHED_PIXELS = 2**18  # downscaled copies of larger images are cached
BILINEAR = Image.Resampling.BILINEAR
Circle = tuple[float, float, float]  # row, column and radius, in pixels


class TargetRenderer:
    """Renders `targets` to frames of `shape` on demand, so that many targets on a large camera do not exhaust memory.

    With a `core` (row, column, radius in pixels), each target is centred on it, at the largest scale at which its
    longer side and all its foreground pixels fit. Targets of one stack share a scale, so that a sequence keeps its
    geometry. Without a `core`, images are copied pixel for pixel, and the frame's inscribed circle serves as the core.
    Each target's layout is applied afterwards. `core` may also list the frame's regions: each layout's `region` then
    selects from them, and a target is clipped where another region is nearer.
    """

    def __init__(self, targets: list[Target], shape: Shape, core: Circle | list[Circle] | None) -> None:
        self.targets, self.shape, self._core = targets, shape, core
        for target in targets if isinstance(core, list) else []:
            self._list_region_indices(target)  # rejects a region that does not exist
        for target in [] if core else targets:
            if target.image_stack.image_type == "picture" and target.shape != shape:
                requirement = f"Placement 'frame' needs targets of the camera's shape, {shape}"
                raise LabError(f"{requirement}, but {target.name} is {target.shape}. Placement 'core' takes any size.")

    def __len__(self) -> int:
        return len(self.targets)

    def render_batch(self, indices: Iterable[int]) -> Real:
        """Return the targets at `indices` as (B, H, W) intensities."""
        return np.stack([self._render_target(self.targets[index]) for index in indices])

    def iter_chunks(self, max_pixels: int = CHUNK_PIXELS) -> Iterator[tuple[range, Real]]:
        """Yield (indices, frames) for all targets, in chunks of at most `max_pixels` and at least one frame."""
        chunk_size = max(1, max_pixels // (self.shape[0] * self.shape[1]))
        for start in range(0, len(self), chunk_size):
            indices = range(start, min(start + chunk_size, len(self)))
            yield indices, self.render_batch(indices)

    def get_core(self, target: Target) -> Circle | None:
        """Return the circle that `target` is fitted to, or the first of several. It is None without a core."""
        return self._core[self._list_region_indices(target)[0]] if isinstance(self._core, list) else self._core

    def _list_region_indices(self, target: Target) -> range:
        """Return the indices in `core` that the layout of `target` selects. Raises LabError if it selects none."""
        assert isinstance(self._core, list)
        region, count = target.layout.region, len(self._core)
        if region != "each" and region > count:
            available = f"{count} lit regions. Choose 1 to {count}, or each" if count > 1 else "only one lit region"
            raise LabError(f"The target {target.name} has region {region}, but the frame has {available}.")
        return range(count) if region == "each" else range(region - 1, region)

    @cached_property
    def _region_labels(self) -> NDArray[np.intp]:
        """The (H, W) index of the region whose edge is nearest to each pixel."""
        assert isinstance(self._core, list)
        rows, columns = (np.arange(side, dtype=np.float32) for side in self.shape)
        distances = [np.hypot(rows[:, None] - y, columns - x) - radius for y, x, radius in self._core]
        return np.asarray(np.argmin(distances, 0))

    def _render_target(self, target: Target) -> Real:
        if not isinstance(self._core, list) or len(self._core) == 1:
            return self._render_in_core(target, self.get_core(target))
        frame = np.zeros(self.shape, np.float32)
        for index in self._list_region_indices(target):
            np.copyto(frame, self._render_in_core(target, self._core[index]), where=self._region_labels == index)
        return frame

    def _render_in_core(self, target: Target, core: Circle | None) -> Real:
        layout, stack = target.layout, target.image_stack
        row, column, radius = core or _get_inscribed_circle(self.shape)
        is_fitted = core is not None or stack.image_type != "picture"
        source_radius = stack.get_bounding_radius(layout.invert) if is_fitted else radius
        if stack.image_type != "picture" or layout.scale != 1 or layout.angle_deg % 360 or layout.down or layout.across:
            centre = row + layout.down * radius, column + layout.across * radius
            return _render_transformed(target, self.shape, centre, layout.scale * radius / source_radius)
        if not is_fitted:
            return stack.get_intensity(target.index, layout.invert)
        height, width = (max(1, round(side * radius / source_radius)) for side in target.shape)
        resize = _resize_cached if math.prod(target.shape) > max(MAX_UNCACHED_PIXELS, height * width) else _resize_image
        frame = Image.new("F", self.shape[::-1])
        scaled = resize(stack, target.index, layout.invert, (width, height))
        frame.paste(scaled, (round(column - (width - 1) / 2), round(row - (height - 1) / 2)))
        return np.asarray(frame)


def render_thumbnail(target: Target, side: int) -> NDArray[np.uint8]:
    """Return `target` as (`side`, `side`) grey levels with a peak of 255, placed in a core that fills the square."""
    frame = TargetRenderer([target], (side, side), _get_inscribed_circle((side, side))).render_batch([0])[0]
    return np.asarray(np.rint(frame / (frame.max() or 1) * 255), np.uint8)


def _get_inscribed_circle(shape: Shape) -> Circle:
    """Return the (row, column, radius) of the largest centred circle in a frame of `shape`."""
    return (shape[0] - 1) / 2, (shape[1] - 1) / 2, min(shape) / 2


def _resize_image(stack: ImageStack, index: int, invert: bool, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(stack.get_intensity(index, invert)).resize(size, BILINEAR)


_resize_cached = lru_cache(maxsize=8)(_resize_image)


def _downscale_image(target: Target, zoom: float) -> Real:
    """Return the image of `target` scaled by `zoom`, or unscaled if `zoom` ≥ 1. A large image uses a cached copy."""
    stack, index, invert = target.image_stack, target.index, target.layout.invert
    if zoom >= 1:
        return stack.get_intensity(index, invert)

    def scale_size(factor: float) -> tuple[int, int]:
        return math.ceil(target.shape[1] * factor), math.ceil(target.shape[0] * factor)

    if math.prod(target.shape) <= MAX_UNCACHED_PIXELS:
        return np.asarray(_resize_image(stack, index, invert, scale_size(zoom)))
    # The cached scale is a power of two, so that it serves a range of zooms, and keeps at least MAX_UNCACHED_PIXELS.
    octaves = math.ceil(math.log2(max(zoom, math.sqrt(MAX_UNCACHED_PIXELS / math.prod(target.shape)))))
    return np.asarray(_resize_cached(stack, index, invert, scale_size(2.0**octaves)).resize(scale_size(zoom), BILINEAR))


def _render_transformed(target: Target, shape: Shape, centre: tuple[float, float], zoom: float) -> Real:
    """Render `target` to a frame of `shape`, rotated by its layout's angle about the sub-pixel `centre` (row, column).

    `zoom` is the number of camera pixels per image pixel.
    """
    frame = np.zeros(shape, np.float32)
    cos, sin = math.cos(angle := math.radians(target.layout.angle_deg)), math.sin(angle)
    half_height, half_width = (side * zoom / 2 for side in target.shape)
    extents = half_height * abs(cos) + half_width * abs(sin), half_height * abs(sin) + half_width * abs(cos)
    rows, columns = (
        range(max(0, math.floor(middle - extent)), min(side, math.ceil(middle + extent) + 1))
        for middle, extent, side in zip(centre, extents, shape, strict=True)
    )
    if not rows or not columns:
        return frame

    # A downscaled image is rendered at twice the camera's resolution and averaged, to avoid both aliasing and blur.
    oversampling = 2 if zoom < 1 else 1
    source = _downscale_image(target, oversampling * zoom)
    scale_y, scale_x = source.shape[0] / (2 * half_height), source.shape[1] / (2 * half_width)
    # Pad the image with its edge pixels. Its outline is applied below, as the covered fraction of each camera pixel.
    margin = min(math.ceil(max(scale_y, scale_x)) + 1, 8)
    top, left = rows.start - 0.5 - centre[0], columns.start - 0.5 - centre[1]
    offset_x = scale_x * (left * cos - top * sin + half_width) + margin
    offset_y = scale_y * (left * sin + top * cos + half_height) + margin
    to_source_x = scale_x * cos / oversampling, -scale_x * sin / oversampling, offset_x
    to_source_y = scale_y * sin / oversampling, scale_y * cos / oversampling, offset_y
    padded = Image.fromarray(np.pad(source, margin, "edge"))
    size = oversampling * len(columns), oversampling * len(rows)
    rotated = padded.transform(size, Image.Transform.AFFINE, to_source_x + to_source_y, BILINEAR)

    y = np.arange(len(rows), dtype=np.float32)[:, None] + (top + 0.5)
    x = np.arange(len(columns), dtype=np.float32) + (left + 0.5)
    if target.image_stack.image_type == "core":
        coverage = _compute_coverage(np.hypot(y, x), half_width)
    else:
        coverage = _compute_coverage(x * cos - y * sin, half_width) * _compute_coverage(x * sin + y * cos, half_height)
    frame[rows.start : rows.stop, columns.start : columns.stop] = np.asarray(rotated.reduce(oversampling)) * coverage
    return frame


def _compute_coverage(position: Real, half_width: float) -> Real:
    """Return the fraction of a pixel centred at `position` that lies within ±`half_width`."""
    return np.asarray(np.clip(half_width + 0.5 - np.abs(position), 0, min(1, 2 * half_width)))
