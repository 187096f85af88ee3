"""Parse FILE:SELECTOR, which names a variable, a column, a channel or a unit of a file."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path


def split_selectors(source: str | os.PathLike[str]) -> tuple[Path, list[str]]:
    """Return the longest existing path before a colon, and the selectors after it. Without one, return `source`."""
    parts = os.fspath(source).split(":")
    for count in range(len(parts), 0, -1):
        if os.path.exists(name := ":".join(parts[:count])):  # noqa: PTH110  pathlib raises on an overlong name
            return Path(name), [part.replace(os.sep, "/") for part in parts[count:]]
    return Path(source), []


def extract_selector(selectors: Sequence[str], matches: Callable[[str], object]) -> tuple[str | None, list[str]]:
    """Return the one selector for which `matches` is true, if any, and the remaining selectors."""
    matched = [selector for selector in selectors if matches(selector)]
    if len(matched) > 1:
        raise ValueError(f"the selectors :{matched[0]} and :{matched[1]} conflict. Use one")
    return next(iter(matched), None), [selector for selector in selectors if selector not in matched]


def reject_selectors(selectors: Sequence[str]) -> None:
    """Raise ValueError if there are any `selectors`, for a file to which none applies."""
    if selectors:
        raise ValueError(f"the selector :{selectors[0]} does not apply to it")
