"""Load targets from files, directories, earlier runs, arrays, text, spot patterns and the built-in digits."""

import glob
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray

from app.errors import LabError, wrap_read_errors
from app.files.formats import axis_detection, idx
from app.files.formats.ambiguity import AmbiguousSourceError
from app.files.formats.image_sources import SUFFIXES, get_natural_sort_key, iter_image_files, read_images
from app.files.formats.image_stack import BLOCK_PIXELS, NOT_FINITE, ImageSequence, ImageStack, ImageType
from app.files.runs.index import is_run_directory
from app.files.target_sources import run_targets, signed, synthetic
from app.files.target_sources.target import Target, TargetSet, TargetSource
from drivers.formats.selectors import extract_selector, reject_selectors, split_selectors
from drivers.types import AnyArray

MAX_TARGETS = 20_000  # in one control step
MAX_LOADED_TARGETS = 1_000_000  # in the window's list, from which a control step's targets are selected
DEFAULT_DIGIT_COUNT = 20
MAX_REPORTED_ITEMS = 10  # unusable images of a file, or omitted files of a directory, that are named individually
FILE_PATTERNS: list[str] = [*(f"*{suffix}" for suffix in sorted(SUFFIXES)), *idx.FILE_PATTERNS]
Item = TypeVar("Item")


def load_digits() -> NDArray[np.uint8]:
    """Return the built-in handwritten digits from MNIST, with shape (1000, 28, 28)."""
    with (resources.files("app.files") / "data" / "digits.npz").open("rb") as stream:
        return np.asarray(np.load(stream)["images"])


def load_targets(
    sources: TargetSource | Sequence[TargetSource],
    tick: Callable[[], None] = lambda: None,
    *,
    lenient: bool = False,
    most: int = MAX_TARGETS,
    default_conversion: str | None = None,
) -> TargetSet:
    """Load the targets of `sources`, in order. Return them with a message for each item that was skipped.

    A source is a path to a file, directory or run, optionally with wildcards and :SELECTOR suffixes; `digits:COUNT`,
    `text:WORDS` or `spots:COUNT`; an (H, W) or (T, H, W) array; or a `Target`. `tick` is called frequently and may
    raise to cancel. If `lenient` is set, unusable sources are skipped, as unusable files in a directory always are.

    Raises LabError if a source is unusable, if no target remains, or if the targets exceed the count `most` or half of
    the free memory. An image with negative values raises `AmbiguousSourceError`, unless a selector of its source or
    `default_conversion` names one of `signed.CONVERSIONS`.
    """
    loader = _TargetLoader(tick, most, default_conversion)
    for index, source in enumerate(as_source_list(sources)):
        if isinstance(source, Target):
            loader.add_target(source)
            continue
        loader.source_text = None if isinstance(source, np.ndarray) else os.fspath(source)
        try:
            loader.add_or_skip(loader.add_source, source, lenient)
        except AmbiguousSourceError as error:
            error.source_index = index
            raise
    if not loader.result.targets:
        raise LabError(" ".join(["There are no usable targets.", *loader.result.skipped[:3]]))
    return loader.result


def as_source_list(sources: TargetSource | Sequence[TargetSource]) -> Sequence[TargetSource]:
    """Return `sources` as a sequence, wrapping a single source in a list."""
    return [sources] if isinstance(sources, str | PathLike | np.ndarray | Target) else sources


def expand_glob(name: str | PathLike[str]) -> list[Path]:
    """Expand ~, * and ? in `name`, which Windows shells do not do, and return the matches in natural order.

    A name that exists or matches nothing is returned as the only item.
    """
    if os.path.exists(name):  # noqa: PTH110  pathlib raises on an overlong name
        return [Path(name)]
    pattern = os.path.expanduser(name)  # noqa: PTH111
    matches = glob.glob(pattern.replace("[", "[[]")) if {"*", "?"} & set(pattern) else []  # noqa: PTH207
    return [Path(match) for match in sorted(matches, key=get_natural_sort_key) or [pattern]]


class _TargetLimitError(LabError):
    """The targets exceed the count limit or the memory limit. A lenient load does not skip this error."""


class _TargetLoader:
    """Accumulates the targets of one `load_targets` call in `result`, and enforces the count and memory limits."""

    def __init__(self, check_cancelled: Callable[[], None], max_count: int, default_conversion: str | None) -> None:
        self.result, self._check_cancelled, self._max_count = TargetSet(), check_cancelled, max_count
        self._remaining_bytes = psutil.virtual_memory().available // 2
        self._remaining_count = math.inf  # images that may still be read from the current source (FILE:COUNT)
        self._default_conversion = self._conversion = default_conversion
        self.source_text: str | None = None  # the current source as the user wrote it, unless it is an array
        self._selectors: list[str] = []  # of the current source, for its file reader

    def add_target(self, target: Target) -> None:
        """Append a `target` that is already loaded."""
        self._check_cancelled()
        if len(self.result.targets) >= self._max_count:
            raise _TargetLimitError(f"{self._describe_limit()} Choose fewer.")
        self.result.targets.append(target)

    def add_or_skip(self, add: Callable[[Item, bool], None], source: Item, lenient: bool) -> None:
        """Call `add` on `source`. If `lenient` is set, record a failure as a skip message instead of raising it."""
        self._check_cancelled()
        try:
            add(source, lenient)
        except LabError as error:
            if not lenient or isinstance(error, _TargetLimitError | AmbiguousSourceError):
                raise
            self.result.skipped.append(f"Skipped: {error}")

    def add_source(self, source: str | PathLike[str] | AnyArray, lenient: bool) -> None:
        """Append the targets of `source`, dispatching on its type and prefix."""
        self._remaining_count, self._conversion, self._selectors = math.inf, self._default_conversion, []
        text = source if isinstance(source, str) else ""
        if isinstance(source, np.ndarray):
            self._add_array("array", source, lenient)
        elif text.startswith("text:"):
            self._add_array(*synthetic.render_text(text.removeprefix("text:")), lenient, "drawing")
        elif text.startswith("spots:"):
            self._add_array(*synthetic.render_spots(text.removeprefix("spots:")), lenient, "core")
        elif (digits_match := re.fullmatch(r"digits(?::(\d{1,9}))?", text)) and not Path(text).is_file():
            if Path(text).is_dir():
                raise LabError("'digits' names both the built-in digits and a directory. Write ./digits or digits:20.")
            count = int(digits_match[1] or DEFAULT_DIGIT_COUNT)
            if not 1 <= count <= 1000:
                raise LabError(f"The count in {source} must be 1 to 1000, the number of built-in digits.")
            self._add_array("digits", load_digits()[:count], lenient)
        elif (matches := _expand_source_glob(source)) != [Path(source)]:
            for path in matches:
                self.add_or_skip(self.add_source, path, lenient)
        else:
            path = self._parse_source(os.fspath(source))
            add = self._add_run if _has_run_steps(path) else self._add_directory if path.is_dir() else self._add_file
            add(path, lenient)

    def _parse_source(self, source: str) -> Path:
        """Return the path of FILE:SELECTOR, and store its count, its conversion and its other selectors."""
        path, selectors = split_selectors(source)
        if not os.path.exists(path):  # noqa: PTH110  pathlib raises on an overlong name
            other_sources = "digits:COUNT, text:WORDS and spots:COUNT"
            raise LabError(f"There is no target file {source}. Other targets are {other_sources}.")
        with wrap_read_errors(f"the target {path}"):
            count, selectors = extract_selector(selectors, re.compile(r"\d{1,9}").fullmatch)
            conversion, self._selectors = extract_selector(selectors, signed.CONVERSIONS.__contains__)
        self._remaining_count = int(count) if count else math.inf
        self._conversion = conversion or self._default_conversion
        if not self._remaining_count:
            raise LabError(f"{source} selects no images. The count must be 1 or more.")
        return path

    def _add_array(self, name: str, array: AnyArray, lenient: bool, image_type: ImageType = "picture") -> None:
        self._add_sequences([axis_detection.split_into_images(name, array, "script")], lenient, image_type, None)

    def _add_run(self, directory: Path, _: bool) -> None:
        with wrap_read_errors(f"the target {directory}"):
            reject_selectors(self._selectors)
        (sequence, image_type, names), start = run_targets.read_targets(directory), len(self.result.targets)
        self._add_sequences([sequence], False, image_type, directory)
        added = self.result.targets[start:]
        self.result.targets[start:] = [replace(target, name=name) for target, name in zip(added, names, strict=False)]

    def _add_directory(self, directory: Path, _: bool) -> None:
        files, omitted = [], list[Path]()
        for file in _iter_with_read_errors(directory, iter_image_files(directory, omitted.append)):
            self._check_cancelled()
            files += [file] if file else []
            self._check_limits(directory.name, min(len(files), self._remaining_count), 0, directory)
        if not files:
            self.result.skipped.append(f"Skipped: The directory {directory} has no image files.")
        if omitted:
            names = ", ".join(str(path.relative_to(directory)) for path in omitted[:MAX_REPORTED_ITEMS])
            if len(omitted) > MAX_REPORTED_ITEMS:
                names += f" and {len(omitted) - MAX_REPORTED_ITEMS:,} more"
            advice = "Convert a drawing to PNG, and pass an HDF5 file or a subdirectory by its own path."
            self.result.skipped.append(f"Skipped: {names} in {directory}. {advice}")
        for file in files:
            if self._remaining_count:
                start = len(self.result.targets)
                self.add_or_skip(self._add_file, file, True)
                if subdirectories := file.relative_to(directory).parent.parts:
                    prefix, added = "/".join(subdirectories), self.result.targets[start:]
                    self.result.targets[start:] = [replace(target, name=f"{prefix}/{target.name}") for target in added]

    def _add_file(self, path: Path, lenient: bool) -> None:
        self._add_sequences(_iter_with_read_errors(path, read_images(path, self._selectors)), lenient, "picture", path)

    def _add_sequences(
        self, sequences: Iterable[ImageSequence], lenient: bool, image_type: ImageType, path: Path | None
    ) -> None:
        """Append the images of one source. If reading fails partway, none of them is appended."""
        targets: list[Target] = []
        messages: list[str] = []
        unusable_count, remaining_count = 0, self._remaining_count
        stacks: dict[tuple[int, ...], ImageStack] = defaultdict(lambda: ImageStack(image_type))
        for sequence in sequences:
            count, page, stack = int(min(sequence.count, remaining_count)), 0, None
            self._check_limits(sequence.name, len(targets) + count, count * sequence.bytes_per_image, path)
            for block in _iter_with_read_errors(path, sequence.blocks):
                self._check_cancelled()
                block = block[: count - page]
                self._check_limits(sequence.name, 0, block.nbytes, path)
                # Images of different shapes go to different stacks, which are scaled independently.
                stack = stacks[block.shape[1:]] if stack is None else stack
                pages = range(page, page := page + len(block))
                names = [f"{sequence.name}[{n}]" for n in pages] if sequence.count > 1 else [sequence.name]
                if self._conversion:
                    block = signed.convert_to_intensity(block, self._conversion)
                else:
                    signed.check_unsigned(block, names, self.source_text)
                start, rejected = len(stack), stack.add_images(block)
                reported = list(rejected)[: MAX_REPORTED_ITEMS - len(messages)]
                messages += [f"The target {names[n]} {rejected[n]}." for n in reported]
                if not lenient and (corrupt := [names[n] for n, cause in rejected.items() if cause == NOT_FINITE]):
                    raise LabError(f"The target {corrupt[0]} {NOT_FINITE}.")
                valid_names = [name for n, name in enumerate(names) if n not in rejected]
                targets += [Target(name, stack, index) for index, name in enumerate(valid_names, start)]
                unusable_count += len(rejected)
                self._remaining_bytes -= len(valid_names) * block[0].nbytes
                if page == count < sequence.count:
                    break
            if not (remaining_count := remaining_count - count):
                break
        if messages and not targets and not lenient:
            raise LabError(messages[0])
        for large_stack in (stack for stack in stacks.values() if stack.pixel_count > BLOCK_PIXELS):
            # Precompute the radius, so that the first thumbnail is not delayed.
            for _ in large_stack.measure_bounding_radius(invert=False):
                self._check_cancelled()
        if (unreported_count := unusable_count - len(messages)) > 0:
            messages.append(f"{unreported_count:,} more unusable images of {path.name if path else 'the array'}.")
        self._remaining_count = remaining_count
        self.result.targets += targets
        self.result.skipped += [f"Skipped: {message}" for message in messages]

    def _check_limits(self, name: str, count: float, byte_count: int, path: Path | None) -> None:
        """Raise `_TargetLimitError` unless `count` more targets and `byte_count` more bytes are within the limits."""
        free_count = self._max_count - len(self.result.targets)
        if count <= free_count and byte_count <= self._remaining_bytes:
            return
        advice = f"To load only the first 100, write {path}:100" if path and free_count >= 100 else "Use fewer."
        if count > free_count:
            raise _TargetLimitError(f"{self._describe_limit(f'With {name}, there')} {advice}")
        raise _TargetLimitError(f"The targets up to {name} fill this computer's memory. {advice}")

    def _describe_limit(self, prefix: str = "There") -> str:
        scope = "for one control step" if self._max_count == MAX_TARGETS else "for loading at once"
        return f"{prefix} are more than {self._max_count:,} targets, the limit {scope}."


def _has_run_steps(path: Path) -> bool:
    """Return whether `path` is a run with steps. An image directory may have an unrelated manifest file."""
    return is_run_directory(path) and (path / "step-001").is_dir()


def _expand_source_glob(source: str | PathLike[str]) -> list[Path]:
    """Expand ~, * and ? in `source`, and repeat its selectors after each match."""
    parts = os.fspath(source).split(":")
    for count in range(len(parts), 0, -1):
        paths = expand_glob(":".join(parts[:count]))
        if parts[count - 1] and os.path.exists(paths[0]):  # noqa: PTH110  pathlib raises on an overlong name
            is_literal = paths == [Path(":".join(parts[:count]))]
            return [Path(source)] if is_literal else [Path(":".join([str(path), *parts[count:]])) for path in paths]
    return [Path(source)]


def _iter_with_read_errors(path: Path | None, items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, converting read errors to a LabError that names `path`."""
    with wrap_read_errors(f"the target {path or 'array'}"):
        yield from items
