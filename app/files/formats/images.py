"""Decode image files with Pillow to grey intensity planes, at their full bit depth and in their EXIF orientation."""

import math
import re
import sys
import warnings
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from app.files.formats.image_stack import BLOCK_PIXELS, ImageSequence
from drivers.types import AnyArray

MAX_PIXELS = 64_000_000
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".webp"}
UNSUPPORTED_SUFFIXES = {".heic", ".heif"}  # listed so that they get an error message instead of being ignored
TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ORIENTATION_TAG = 0x0112
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def read_images(path: Path) -> Iterator[ImageSequence]:
    """Yield the pages of the image file `path` as one sequence. Decoder exceptions propagate."""
    with path.open("rb") as stream:
        image = open_image(stream)
        # In a phone's multi-image JPEG (MPO), the additional images are previews and depth maps.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        yield ImageSequence(path.name, count, (read_plane(stream, image, page)[None] for page in range(count)))


def check_pixel_count(shape: tuple[int, ...]) -> None:
    """Raise ValueError if an image of `shape` has more than `MAX_PIXELS` pixels."""
    if math.prod(shape) > MAX_PIXELS:
        raise ValueError(f"it has {math.prod(shape):,} pixels, and the limit is {MAX_PIXELS:,}")


def to_grey(values: AnyArray) -> AnyArray:
    """Convert `values`, whose last axis is grey, grey and alpha, RGB or RGBA, to grey composited on black."""
    grey = values[..., 0]
    if (channels := values.shape[-1]) >= 3:
        grey = np.empty(grey.shape, np.result_type(values, LUMA_WEIGHTS))
        for rows in _iter_strips(*grey.shape[-2:]):
            grey[..., rows, :] = values[..., rows, :, :3] @ LUMA_WEIGHTS
    return _composite_on_black(grey, values[..., -1], np.result_type(grey, np.float32)) if channels in (2, 4) else grey


def apply_orientation(plane: AnyArray, orientation: int) -> AnyArray:
    """Return a view of `plane`, transposed and flipped as the EXIF `orientation` (1 to 8) specifies."""
    plane = plane.swapaxes(0, 1) if 5 <= orientation <= 8 else plane
    return plane[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _iter_strips(height: int, width: int) -> Iterator[slice]:
    """Yield row ranges of about `BLOCK_PIXELS`. Converting by strips avoids full-size copies of a large image."""
    step = max(1, BLOCK_PIXELS // width)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _composite_on_black(grey: AnyArray, alpha: AnyArray, dtype: np.dtype[Any]) -> AnyArray:
    """Multiply `grey` by `alpha`. An image that becomes all black (black ink on transparency) uses `alpha` instead."""
    if alpha.min() == alpha.max() > 0:
        return grey
    intensity: AnyArray = np.multiply(grey, alpha, dtype=dtype)
    np.copyto(intensity, alpha, where=~intensity.any((-2, -1), keepdims=True))
    return intensity


def open_image(stream: BinaryIO) -> Image.Image:
    """Read the header of the image in `stream`. Raises ValueError for an unknown format or an oversized image."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(stream)
    except UnidentifiedImageError:
        raise ValueError("it is not an image in a format that can be read, such as PNG, JPEG, BMP or TIFF") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has far more than {MAX_PIXELS:,} pixels, which is the limit") from None
    if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
        # Pillow scales 2- and 4-bit grey levels to 8 bits, but not the transparent level.
        scaled_level = image.info["transparency"] * {"L;2": 85, "L;4": 17}.get(_get_raw_mode(image), 1)
        image.info["transparency"] = scaled_level if scaled_level <= 255 else image.info["transparency"]
    return image


def _get_raw_mode(image: Any) -> str:
    """Return Pillow's raw mode (the stored sample format) of the current page, which must not be decoded yet."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def read_plane(stream: BinaryIO, image: Image.Image, page_index: int) -> AnyArray:
    """Decode the page `page_index` of `image`, which was opened from `stream`, to an (H, W) grey plane."""
    image.seek(page_index)
    check_pixel_count(image.size)
    if mode_match := re.fullmatch(r"(LA|RGB[AX]?);16([BLN])", _get_raw_mode(image)):
        return _decode_16_bit_colour(stream, page_index, mode_match[1], mode_match[2])
    if image.mode == "F" or image.mode.startswith("I"):
        values = _decode_page(image)
        return np.where(values == image.info["transparency"], 0, values) if "transparency" in image.info else values
    image.load()  # a GIF page's transparency is known only after decoding
    if not image.has_transparency_data:
        return _decode_page(image, "L")
    values = _decode_page(image, "RGBA", "LA")
    return _composite_on_black(values[..., 0], values[..., 1], np.dtype(np.uint16))


def _decode_page(image: Image.Image, *modes: str) -> AnyArray:
    """Decode the current page, convert it to each of `modes` in turn, and apply its orientation."""

    def convert_strip(rows: slice) -> AnyArray:
        return np.asarray(reduce(Image.Image.convert, modes, image.crop((0, rows.start, image.width, rows.stop))))

    image.load()  # for a TIFF, this applies the orientation and removes its tag
    first_row = convert_strip(slice(0, 1))
    values = np.empty((image.height, *first_row.shape[1:]), first_row.dtype)
    for rows in _iter_strips(image.height, image.width):
        values[rows] = convert_strip(rows)
    orientation = image.getexif().get(ORIENTATION_TAG)
    return apply_orientation(values, orientation if isinstance(orientation, int) else 1)


def _decode_16_bit_colour(stream: BinaryIO, page_index: int, bands: str, byte_order: str) -> AnyArray:
    """Decode a 16-bit colour page to grey.

    Pillow keeps only the high byte of each sample. Decoding again with the opposite byte order gives the low byte.
    """

    def decode_as(mode: str) -> tuple[NDArray[np.uint16], Any]:
        image: Any = open_image(stream)
        image.seek(page_index)
        image.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in image.tile
        ]
        return _decode_page(image).astype(np.uint16), image.info.get("transparency")

    if bands == "LA":
        octets, _ = decode_as("RGBA")
        return to_grey(octets[..., ::2] << 8 | octets[..., 1::2])
    is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
    (high, transparent), (low, _) = (decode_as(f"{bands};16{end}") for end in ("BL" if is_big_endian else "LB"))
    values = np.bitwise_or(np.left_shift(high, 8, out=high), low, out=high)
    del low
    return to_grey(values if transparent is None else np.dstack([values, (values != transparent).any(-1)]))
