"""Detect a target with negative values, and convert it to an intensity as the user chooses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from app.files.formats.ambiguity import AmbiguousSourceError
from drivers.types import AnyArray

NOISE_SIGMAS = 4
NOISE_FLOOR_RANGE = (0.05, 0.5)  # fractions of the peak
MAX_NEGATIVE_ENERGY = 0.01  # fraction of the positive energy, both beyond the noise floor
SECOND_DIFFERENCE_MEDIAN = 0.6745 * 6**0.5  # of |x[i-1] - 2 x[i] + x[i+1]|, for white noise of unit variance


class Conversion(NamedTuple):
    """One interpretation of a signed image, with the NumPy `expression` that an error message suggests for it."""

    meaning: str
    expression: str
    apply: Callable[[AnyArray], AnyArray]  # takes and returns (B, H, W)


def _remove_offset(planes: AnyArray) -> AnyArray:
    return np.asarray(planes - np.minimum(planes.min((1, 2), keepdims=True), 0))


CONVERSIONS = {
    "squared": Conversion("a field, whose intensity is its square", "array**2", np.square),
    "absolute": Conversion("an intensity with a sign for its phase", "abs(array)", np.abs),
    "clipped": Conversion("an intensity whose negative values are dark", "array.clip(0)", lambda array: array.clip(0)),
    "shifted": Conversion("an intensity with an offset, whose minimum is dark", "array - array.min()", _remove_offset),
}


def check_unsigned(planes: AnyArray, names: Sequence[str], source: str | None) -> None:
    """Raise if one of the (B, H, W) `planes` has negative values that noise does not explain.

    `source` is the path as the user wrote it, or None for an array.
    """
    for index in np.flatnonzero(planes.min((1, 2)) < 0).tolist():
        if _is_signed(plane := planes[index]):
            cause = f"The target {names[index]} is signed, from {plane.min():.3g} to {plane.max():.3g}"
            question = f"{cause}, but an intensity cannot be negative. Which does it mean?"
            choices = {name: conversion.meaning for name, conversion in CONVERSIONS.items()}
            usage = {name: f"{source}:{name}" if source else entry.expression for name, entry in CONVERSIONS.items()}
            options = "; ".join(f"{usage[name]} for {meaning}" for name, meaning in choices.items())
            raise AmbiguousSourceError(question, choices, f"Pass {options}.")


def convert_to_intensity(planes: AnyArray, conversion: str) -> AnyArray:
    """Apply `CONVERSIONS[conversion]` to the (B, H, W) `planes`, in floating point."""
    with np.errstate(all="ignore"):  # the stack reports values that are not finite
        return CONVERSIONS[conversion].apply(planes.astype(np.result_type(planes, np.float32)))


def _is_signed(plane: AnyArray) -> bool:
    """Return whether `plane` has significant negative energy beyond a noise floor estimated from second differences."""
    minimum, peak = float(plane.min()), float(plane.max())
    if not np.isfinite([minimum, peak]).all() or minimum == peak or -minimum <= NOISE_FLOOR_RANGE[0] * peak:
        return False
    if -minimum >= 2 * peak:
        return True
    values = np.asarray(plane / peak, np.float32)
    differences = np.diff(values, 2, axis=int(np.argmax(values.shape)))
    sigma = np.median(np.abs(differences)) / SECOND_DIFFERENCE_MEDIAN if differences.size else 0
    floor = np.clip(NOISE_SIGMAS * sigma, *NOISE_FLOOR_RANGE)
    negative, positive = (np.square((sign * values - floor).clip(0)).sum() for sign in (-1, 1))
    return bool(negative > MAX_NEGATIVE_ENERGY * positive)
