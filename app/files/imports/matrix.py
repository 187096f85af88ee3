"""Read a measured transmission matrix as (channels, pixels, inputs), from the pixel basis or from the mode basis."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from app.errors import LabError, wrap_read_errors
from app.files.formats.frames import MIN_FRAME_SIDE, ArraySource
from app.files.imports.options import MatrixOptions
from app.files.resource_limits import check_free_memory
from drivers.formats.matrix_file import MatrixFile
from drivers.types import MAX_FRAME_SIDE, MAX_INPUT_SIDE, BenchError, Complex, Shape

BYTES_PER_ELEMENT = 80  # peak memory of an import, including the double-precision copies that compute its basis
MAX_CHANNEL_COUNT = 4  # of an exported matrix


@dataclass(frozen=True)
class ImportedMatrix:
    """A transmission matrix in the pixel basis, with its input and output grids."""

    values: Complex  # (channels, pixels, inputs + 1), flattened row by row; the last column is the unmodulated light
    input_shape: Shape
    frame_shape: Shape
    order: Literal["rows", "columns"]  # in which the file's grids were flattened


@dataclass(frozen=True)
class _MatrixSide:
    """The input or the output side of a matrix."""

    size: int  # of the flattened grid
    profiles: Complex | None = None  # (modes, polarisations, size)
    shape: Shape | None = None  # if the profiles came as images, which are flattened row by row here


def read_matrix(
    matrix: ArraySource, modes_in: ArraySource | None, modes_out: ArraySource | None, options: MatrixOptions
) -> ImportedMatrix:
    """Read `matrix`, or with mode profiles `modes_out`ᵀ · `matrix` · `modes_in`, as `options` describe it.

    Raises LabError if an array is invalid, a grid cannot be determined, or the result exceeds the free memory.
    """
    try:
        file = _open_file(matrix, "tm")
        values = _select_channels(file, options, has_modes=modes_in is not None or "modes_in" in file.variables)
        output_side = _read_side(file, modes_out, "out", values.shape[1], options)
        input_side = _read_side(file, modes_in, "in", values.shape[2], options)
    except BenchError as error:
        raise LabError(str(error)) from error

    frame_shape = _infer_grid(output_side, options.frame_shape, "frame", (MIN_FRAME_SIDE, MAX_FRAME_SIDE))
    has_constant = input_side.shape is None and _has_constant_input(input_side.size, options.input_shape)
    modulated_side = _MatrixSide(input_side.size - has_constant, None, input_side.shape)
    input_shape = _infer_grid(modulated_side, options.input_shape, "input", (2, MAX_INPUT_SIDE))
    output_profiles, analyser = output_side.profiles, options.analyser or ("none" if len(values) > 1 else "polariser")
    channel_count = len(values) * (1 if output_profiles is None else output_profiles.shape[1])
    _validate_polarisations(input_side, channel_count, analyser, options)
    description = f"a matrix of {output_side.size:,} pixels and {input_side.size:,} inputs"
    element_count = (1 if analyser == "polariser" else channel_count) * output_side.size * input_side.size
    check_free_memory(BYTES_PER_ELEMENT * element_count, description, "Crop or bin its pixels.")

    values = values if input_side.profiles is None else values @ input_side.profiles[:, options.input_polarisation]
    if output_profiles is not None:
        values = (output_profiles.transpose(1, 2, 0) @ values[:, None]).reshape(channel_count, output_side.size, -1)
    values = np.roll(values, -options.output_polarisation, 0)[: 1 if analyser == "polariser" else None]
    if not values.any():
        raise LabError("The matrix is zero for these polarisations. Change --input-polarisation or --analyser.")
    values = np.pad(values.conj() if options.conjugate else values, ((0, 0), (0, 0), (0, int(not has_constant))))
    rows = _index_row_major(output_side, frame_shape, options)
    columns = np.append(_index_row_major(input_side, input_shape, options), values.shape[2] - 1)
    values = values[:, rows[:, None], columns]
    if analyser == "splitter":
        images = np.concatenate(values.reshape(2, *frame_shape, -1), 1)
        values, frame_shape = images.reshape(1, -1, len(columns)), (frame_shape[0], 2 * frame_shape[1])
    return ImportedMatrix(values, input_shape, frame_shape, options.order)


def _validate_polarisations(input_side: _MatrixSide, channel_count: int, analyser: str, options: MatrixOptions) -> None:
    """Raise LabError if `options` or `analyser` need a polarisation that the matrix does not have."""
    if options.input_polarisation and (input_side.profiles is None or input_side.profiles.shape[1] == 1):
        raise LabError("--input-polarisation is 1, but the matrix has one input polarisation.")
    if options.output_polarisation >= channel_count:
        raise LabError("--output-polarisation is 1, but the matrix has one output polarisation.")
    if analyser == "splitter" and channel_count != 2:
        raise LabError(f"--analyser splitter needs two output polarisations, but the matrix has {channel_count}.")


def _open_file(source: ArraySource, default_key: str) -> MatrixFile:
    with wrap_read_errors(f"the array {default_key}"):
        source = source if isinstance(source, Path) else np.asarray(source)
    return MatrixFile(source, default_key)


def _select_channels(file: MatrixFile, options: MatrixOptions, *, has_modes: bool) -> Complex:
    """Return the (channels, outputs, inputs) matrix. An array of three axes holds channels, or else a series.

    Without input mode profiles (`has_modes`), a column for the unmodulated light marks the channels of an export.
    """
    key = options.key or file.find_matrix_key("--key")
    series = file.read_array(key, 3)
    file.require_complex(key)
    if options.channels and options.index is not None:
        raise LabError("--channels and --index exclude each other: the third axis holds channels or a series.")
    if series.ndim == 2:
        series = series[None]
    elif series.shape[2] < min(series.shape[:2]) or series.shape[0] == series.shape[1] != series.shape[2]:
        series = np.moveaxis(series, 2, 0)  # MATLAB puts a series along the last axis
    series = series.swapaxes(1, 2) if options.transpose else series
    is_export = options.index is None and not has_modes and _has_constant_input(series.shape[2], options.input_shape)
    if (options.channels or is_export) and len(series) <= MAX_CHANNEL_COUNT:
        return series
    if options.channels:
        raise file.create_error(f"{key} has {len(series):,} channels, and --channels allows {MAX_CHANNEL_COUNT}")
    if (options.index is None and len(series) > 1) or (options.index or 0) >= len(series):
        advice = f"Set --index to one of 0 to {len(series) - 1}"
        advice += ", or --channels if their intensities add" if 1 < len(series) <= MAX_CHANNEL_COUNT else ""
        raise file.create_error(f"{key} is a series of {len(series):,} matrices. {advice}")
    return np.asarray(series[options.index or 0][None])


def _read_side(
    file: MatrixFile, source: ArraySource | None, side: Literal["in", "out"], mode_count: int, options: MatrixOptions
) -> _MatrixSide:
    """Read the profiles of `side` from `source`, or else from the matrix's own `file` if it has them."""
    key = f"modes_{side}"
    if source is not None:
        file = _open_file(source, key)
        key = next(iter(file.variables)) if len(file.variables) == 1 else key
    elif key not in file.variables:
        return _MatrixSide(mode_count)
    profiles = file.read_profiles(key, mode_count)
    is_conjugated = side == (options.conjugate_modes or ("none" if profiles.is_vectorial else "out"))
    values = profiles.values.conj() if is_conjugated else profiles.values
    return _MatrixSide(values.shape[2], values, profiles.shape)


def _has_constant_input(column_count: int, input_shape: Shape | None) -> bool:
    """Return whether there is one column more than the grid has, as in a matrix that `export` wrote."""
    return column_count == (math.prod(input_shape) if input_shape else math.isqrt(column_count) ** 2) + 1


def _infer_grid(side: _MatrixSide, shape: Shape | None, name: str, limits: tuple[int, int]) -> Shape:
    """Return the grid of `side`: that of its profiles, else `shape`, else a square. `limits` bound its side lengths."""
    shape = side.shape or shape or (math.isqrt(side.size), math.isqrt(side.size))
    if math.prod(shape) != side.size or not all(limits[0] <= length <= limits[1] for length in shape):
        raise LabError(
            f"The matrix has {side.size:,} {'pixels' if name == 'frame' else 'inputs'}, which is no usable grid of "
            f"{shape[0]:,} × {shape[1]:,}. Set --{name}-shape to their grid, of {limits[0]} to {limits[1]:,} a side. "
            "If the array is (inputs, pixels), pass --transpose. If it is in the mode basis, pass --modes-in and "
            "--modes-out."
        )
    return shape


def _index_row_major(side: _MatrixSide, shape: Shape, options: MatrixOptions) -> NDArray[Any]:
    """Return the position, along the matrix's axis, of each element of the grid in row-major order."""
    is_column_major = options.order == "columns" and side.shape is None
    return np.arange(math.prod(shape)).reshape(shape, order="F" if is_column_major else "C").ravel()
