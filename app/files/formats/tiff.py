"""Decode TIFF files to grey intensity planes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import TiffPage, TiffPageSeries

from app.files.formats import images
from app.files.formats.image_stack import ImageSequence
from app.files.formats.images import check_pixel_count, to_grey
from app.files.formats.tiff_axes import AxisSelection
from drivers.types import AnyArray


def read_images(path: Path, selectors: Sequence[str] = ()) -> Iterator[ImageSequence]:
    """Yield the pages of the TIFF file `path` as one sequence. `selectors` choose a channel or slice of a hyperstack.

    Decoder exceptions propagate.
    """
    # Pillow gets a stream: with a path, it memory-maps an uncompressed TIFF and misreads one with an orientation tag.
    with path.open("rb") as stream, tifffile.TiffFile(path) as file:
        pages, selection = [entry.aspage() for entry in file.pages], AxisSelection(path, selectors)
        if len(pages) == 1 and (file.is_imagej or file.is_shaped or file.is_stk) and file.series[0].is_truncated:
            yield _map_contiguous_stack(path, file.series[0], pages[0], selection)
            return
        # Skip the preview and mask pages that scanners and microscopes add.
        selected = [(n, page) for n, page in enumerate(pages) if not (page.is_reduced or page.is_mask)]
        if not (selected := selected or list(enumerate(pages))):
            raise ValueError("it is truncated or has no pages")
        excluded_offsets = selection.find_excluded_offsets(file)
        selected = [(n, page) for n, page in selected if page.offset not in excluded_offsets]
        sample_index = selection.select_sample(selected[0][1])
        selection.check_all_used()
        planes = _iter_planes(stream, selected, sample_index)
        yield ImageSequence(path.name, len(selected), (plane[None] for plane in planes))


def _map_contiguous_stack(path: Path, series: TiffPageSeries, page: TiffPage, axes: AxisSelection) -> ImageSequence:
    """Memory-map a stack whose index lists only the first page, as MetaMorph and, above 4 GB, ImageJ write it."""
    check_pixel_count((page.imagelength, page.imagewidth))
    if series.dataoffset is None or page.shaped[0] > 1:
        raise ValueError("it is a stack that lists only its first page. Save it as a sequence of images")
    dtype = np.dtype(page.parent.byteorder + series.dtype.char)
    stack = np.memmap(path, dtype, "r", series.dataoffset, series.size).reshape(-1, 1, *page.shaped[2:])
    indices = axes.select_pages(series, len(stack))
    axes.check_all_used()
    return ImageSequence(path.name, len(indices), (to_grey(stack[index]) for index in indices))


def _iter_planes(stream: BinaryIO, pages: list[tuple[int, TiffPage]], channel: int | None) -> Iterator[AnyArray]:
    """Yield an (H, W) plane for each (index, page) of `pages`. `channel` selects a sample within each pixel.

    tifffile decodes every sample type. Pillow decodes palettes, packed bits, and LZW, JPEG and fax compression.
    """
    image = None
    for page_index, page in pages:
        check_pixel_count((page.imagelength, page.imagewidth, page.imagedepth))
        is_white_zero = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags
        if _is_decoded_by_tifffile(page):
            values = page.asarray(squeeze=False)[:, 0]  # (planes, H, W, samples), of which the first or last is 1
            if values.dtype.kind == "c":
                raise ValueError("it holds complex values, but a target is a real intensity")
            values = np.moveaxis(values, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
            values = values if channel is None else values[..., channel : channel + 1]
            colour_count = 3 if page.photometric == tifffile.PHOTOMETRIC.RGB else 1
            if is_white_zero:
                values = np.dstack([_invert_levels(values[..., 0], page.bitspersample), values[..., 1:]])
            # Associated alpha is premultiplied, so only unassociated alpha is applied.
            has_alpha = page.extrasamples[:1] == (tifffile.EXTRASAMPLE.UNASSALPHA,)
            grey = to_grey(values[..., : colour_count + has_alpha])
            yield images.apply_orientation(grey, int(page.tags.valueof(images.ORIENTATION_TAG, 1)))
            continue
        try:
            image = image or images.open_image(stream)
        except ValueError:
            layout = f"{page.samplesperpixel} × {page.bitspersample} bits"
            cause = f"its pixels, of {layout}, are packed in a way that cannot be read"
            raise ValueError(f"{cause}. Save it uncompressed, with 8, 16 or 32 bits") from None
        plane = images.read_plane(stream, image, page_index)
        # Pillow inverts white-is-zero images only up to 8 bits.
        yield _invert_levels(plane, page.bitspersample) if is_white_zero and page.bitspersample > 8 else plane


def _is_decoded_by_tifffile(page: TiffPage) -> bool:
    """Return whether `page` has deep, signed or multichannel samples, in an encoding that tifffile supports."""
    has_channels = page.samplesperpixel > 1 and page.photometric != tifffile.PHOTOMETRIC.RGB
    return bool(
        (page.bitspersample in (16, 32, 64) or (page.bitspersample == 8 and (has_channels or page.dtype == np.int8)))
        and page.photometric <= tifffile.PHOTOMETRIC.RGB
        and page.compression in tifffile.TIFF.DECOMPRESSORS
        and page.predictor <= tifffile.PREDICTOR.HORIZONTAL
    )


def _invert_levels(values: AnyArray, bits: int) -> AnyArray:
    """Invert white-is-zero `values`. Signed and floating-point types have no fixed black, so their maximum is black."""
    if values.dtype.kind == "u":
        return np.asarray(2**bits - 1 - values)
    return np.asarray(np.subtract(values.max(), values, dtype=np.result_type(values, np.float32)))
