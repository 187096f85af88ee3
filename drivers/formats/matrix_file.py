"""Read the arrays of a measured transmission matrix, for the emulator and for `import-matrix`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drivers.formats.arrays import NPY_VARIABLE_NAME, SUFFIXES, list_variables, wrap_array
from drivers.types import BenchError, Complex, Shape


@dataclass(frozen=True)
class ModeProfiles:
    """The fields of a matrix's modes on the input or the output grid."""

    values: Complex  # (modes, polarisations, pixels)
    shape: Shape | None  # if the profiles came as images, which are flattened row by row here
    # They came as (modes, 2, y, x). In that layout, output profiles are fields that need no conjugate.
    is_vectorial: bool = False


class MatrixFile:
    """The named arrays of a matrix file or of one array in memory. Every failure raises BenchError."""

    def __init__(self, source: Path | NDArray[Any], default_key: str = "tm") -> None:
        """`source` is an array file or an array. An unnamed array is known as `default_key`."""
        self._name = f"the matrix file {source}" if isinstance(source, Path) else f"the array {default_key}"
        if isinstance(source, Path) and source.suffix.lower() not in SUFFIXES:
            raise BenchError(f"The matrix file {source} must be .npy, .npz, .mat or .h5.")
        with self._wrap_read_errors():
            unnamed = NPY_VARIABLE_NAME
            variables = list_variables(source) if isinstance(source, Path) else {unnamed: wrap_array(unnamed, source)}
        self.variables = {default_key: variables[unnamed]} if list(variables) == [unnamed] else variables

    def find_matrix_key(self, option: str) -> str:
        """Return the name of the only array that can be the matrix, or raise an error that advises setting `option`."""
        matrices = (key for key, array in self.variables.items() if array.dtype.kind == "c" and len(array.shape) > 1)
        candidates = [key for key in matrices if not key.startswith("modes_")]
        if "tm" in self.variables or len(candidates) == 1:
            return "tm" if "tm" in self.variables else candidates[0]
        if len(self.variables) == 1:
            return next(iter(self.variables))
        raise self.create_error(f"set {option} to the name of the matrix, one of: {', '.join(self.variables)}")

    def read_array(self, key: str, max_axes: int) -> NDArray[Any]:
        """Return the array `key`, which must have 2 to `max_axes` axes, and be finite and not all zero."""
        if key not in self.variables:
            raise self.create_error(f"it holds no {key}, only {', '.join(self.variables)}")
        with self._wrap_read_errors():
            if (variable := self.variables[key]).dtype.kind not in "uifc":
                raise ValueError(f"{key} holds {variable.non_real_type or 'logical values'}, not numbers")
            if not 2 <= len(variable.shape) <= max_axes:
                raise ValueError(f"{key} is not a matrix of numbers: its shape is {variable.shape}")
            array = variable.read_all()
        if not (is_finite := np.isfinite(array)).all():
            first_index = tuple(int(index) for index in np.unravel_index(is_finite.argmin(), array.shape))
            raise self.create_error(f"{key} holds NaN or infinite values, the first at index {first_index}")
        if not array.any():
            raise self.create_error(f"{key} is all zero")
        return array

    def read_profiles(self, key: str, mode_count: int) -> ModeProfiles:
        """Return the array `key` as the profiles of `mode_count` modes, which its first or last axis counts.

        If it has half as many, they serve both polarisations: the matrix lists all modes of one, then of the other.
        """
        profiles = self.read_array(key, 4)
        counts = [mode_count] if profiles.ndim == 4 else [mode_count, mode_count / 2]
        axes = [axis for count in counts for axis in (0, -1) if profiles.shape[axis] == count]
        if not axes:
            requirement = f"its first or last axis must count the matrix's {mode_count} modes"
            raise self.create_error(f"{key} has shape {profiles.shape}, but {requirement}")
        profiles = np.moveaxis(profiles, axes[0], 0)
        shape = (profiles.shape[-2], profiles.shape[-1]) if profiles.ndim > 2 else None
        if profiles.ndim < 4:
            blocks = np.kron(np.eye(mode_count // len(profiles), dtype=bool), profiles.reshape(len(profiles), -1))
            return ModeProfiles(blocks.reshape(mode_count, -1, profiles[0].size), shape)
        if profiles.shape[1] > 2:
            raise self.create_error(f"{key} has shape {profiles.shape}, but must be (modes, 2 polarisations, y, x)")
        return ModeProfiles(profiles.reshape(*profiles.shape[:2], -1), shape, is_vectorial=True)

    def require_complex(self, key: str) -> None:
        """Raise BenchError unless the array `key` is complex."""
        if self.variables[key].dtype.kind != "c":
            raise self.create_error(f"{key} is real, but a transmission matrix is complex")

    def create_error(self, cause: str) -> BenchError:
        """Return an error that names this file and `cause`."""
        return BenchError(f"Cannot use {self._name}: {cause}.")

    @contextmanager
    def _wrap_read_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise BenchError(f"Cannot read {self._name}: {getattr(error, 'strerror', None) or error}.") from error
