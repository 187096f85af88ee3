"""Select one channel or slice of a TIFF hyperstack, so that its pages form a single sequence."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile

from app.files.formats.ambiguity import AmbiguousSourceError
from app.files.formats.axis_detection import MAX_CHANNELS
from drivers.formats.selectors import extract_selector, reject_selectors

ALL_PAGES = "pages"


class AxisSelection:
    """Applies the selectors channelN and sliceN, counted from 1 as in ImageJ, or `pages` for every page."""

    def __init__(self, path: Path, selectors: Sequence[str]) -> None:
        self._path = path
        self._selectors, self._used_selectors = selectors, {ALL_PAGES}

    def find_excluded_offsets(self, file: tifffile.TiffFile) -> set[int]:
        """Return the file offsets of the pages that belong to other channels or slices."""
        offsets = set()
        for series in file.series if file.is_imagej or file.is_ome or file.is_shaped or file.is_lsm else []:
            selected = set(self.select_pages(series, len(series)))
            if len(selected) < len(series):
                pages = (page for index, page in enumerate(series) if index not in selected)
                offsets |= {page.offset for page in pages if page and page.parent is file}
        return offsets

    def select_pages(self, series: tifffile.TiffPageSeries, page_count: int) -> list[int]:
        """Return the indices of the selected pages among the `page_count` of `series`."""
        all_axes = zip(series.axes, series.shape, strict=True)
        axes = [(axis, size) for axis, size in all_axes if axis not in "YXS" and size > 1]
        sizes = [size for _, size in axes]
        if ALL_PAGES in self._selectors or not axes or math.prod(sizes) != page_count:
            return list(range(page_count))
        # tifffile labels the only axis of an ImageJ stack as channels, however long it is.
        is_channel = [axis == "C" and (len(axes) > 1 or size <= MAX_CHANNELS) for axis, size in axes]
        sequence_axes = [index for index in range(len(axes)) if not is_channel[index]]
        sequence_axis = max(sequence_axes, key=lambda index: (axes[index][0] == "T", sizes[index]), default=None)
        key = tuple(
            slice(None) if index == sequence_axis else self._select_index("slice" if axis == "Z" else "channel", size)
            for index, (axis, size) in enumerate(axes)
        )
        return [int(index) for index in np.ravel(np.arange(page_count).reshape(sizes)[key])]

    def select_sample(self, page: tifffile.TiffPage) -> int | None:
        """Return the selected index if each pixel of `page` holds several channels that are not colour or alpha."""
        is_grey = page.photometric <= tifffile.PHOTOMETRIC.MINISBLACK
        if not is_grey or page.samplesperpixel == 1 or any(page.extrasamples):
            return None
        return self._select_index("channel", page.samplesperpixel, allows_all_pages=False)

    def check_all_used(self) -> None:
        """Raise ValueError if a selector matched no axis of the file."""
        reject_selectors([selector for selector in self._selectors if selector not in self._used_selectors])

    def _select_index(self, axis_name: str, size: int, *, allows_all_pages: bool = True) -> int:
        """Return the zero-based index that a selector gives for `axis_name`, or raise AmbiguousSourceError."""
        selector, _ = extract_selector(self._selectors, re.compile(rf"{axis_name}\d+").fullmatch)
        if not selector or not 1 <= (number := int(selector.removeprefix(axis_name))) <= size:
            choices = {f"{axis_name}{number}": "" for number in range(1, size + 1)}
            question = f"{self._path} has {size} {axis_name}s, {axis_name}1 to {axis_name}{size}. Which should be read?"
            choices |= {ALL_PAGES: "every page in turn"} if allows_all_pages else {}
            ending = f", or :{ALL_PAGES} for every page in turn." if allows_all_pages else "."
            raise AmbiguousSourceError(question, choices, f"Append :{axis_name}1, for example, to the path{ending}")
        self._used_selectors.add(selector)
        return number - 1
