"""Read an SLM panel's calibration files: the lookup table (LUT) from grey level to phase, and the flatness map."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from drivers.formats import arrays
from drivers.formats.selectors import extract_selector, reject_selectors, split_selectors
from drivers.formats.text import decode_text
from drivers.slm.panel.geometry import TWO_PI, PhaseCurve
from drivers.slm.panel.lut_file import load_curve
from drivers.slm.panel.phase_units import RADIANS_PER_UNIT, PhaseUnit, find_variable_unit, parse_phase_unit
from drivers.slm.settings import MAX_EXTRA_COLUMNS
from drivers.types import BenchError, Real, Shape

MAX_LUT_BYTES, MAX_MAP_BYTES = 10**6, 3 * 10**8
SANTEC_HEADER_CELL = "Y/X"
HOLOEYE_WAVEFRONT = "measurementtgi/data/wavefront"
_MAP_FORMATS = "an 8-bit BMP or PNG, a Santec CSV, or an array in a .npy, .npz, .mat or .h5"
_PATH_LENGTH = re.compile(r"([1-9]\d*(?:\.\d+)?)?(nm|um)")  # 633nm is one wave at 633 nm
_MAP_UNITS = (
    "rad, pi, waves, deg, grey (256 levels per turn), nm or um of optical path, or a wavelength such as 633nm for "
    "waves measured at it"
)


def read_lut(source: Path, unit: PhaseUnit | None, bits: int) -> PhaseCurve:
    """Return the phase in radians at each of the 2**`bits` grey levels, or raise BenchError.

    `source` is a path with optional `:selector` suffixes. The file has rows of grey level and phase, or one phase for
    each level. If `unit` is None, the file's own unit applies.
    """
    path, selectors = split_selectors(source)
    with _wrap_read_errors(path, "the lut", MAX_LUT_BYTES):
        return load_curve(path, selectors, unit, 2**bits)


def read_flatness(source: Path, shape: Shape, wavelength_nm: float | None = None) -> Real:
    """Return the flatness map in radians for a panel of `shape` (H, W), or raise BenchError.

    `source` is an 8-bit image or a Santec CSV, whose full range is 2π, or an array file with optional `:variable` and
    `:unit` suffixes. `wavelength_nm` is required if the unit is an optical path length.
    """
    path, selectors = split_selectors(source)
    with _wrap_read_errors(path, "the flatness map", MAX_MAP_BYTES):
        if path.suffix.lower() in arrays.SUFFIXES:
            values = _read_array_map(path, selectors, shape, wavelength_nm)
        else:
            reject_selectors(selectors)
            is_csv = path.suffix.lower() == ".csv"
            read_levels, level_count = (_read_santec_csv, 1024) if is_csv else (_read_grey_image, 256)
            values = read_levels(path, shape) * (TWO_PI / level_count)
        return np.array(values[:, : shape[1]], np.float32)


def _check_shape(map_shape: tuple[int, ...], shape: Shape) -> None:
    if len(map_shape) != 2 or map_shape[0] != shape[0] or not 0 <= map_shape[1] - shape[1] <= MAX_EXTRA_COLUMNS:
        advice = ". Transpose it" if map_shape == shape[::-1] else ""
        raise ValueError(f"its shape is {map_shape}, but the panel has {shape[0]} rows and {shape[1]} columns{advice}")


@contextmanager
def _wrap_read_errors(path: Path, description: str, max_bytes: int) -> Iterator[None]:
    """Check the file's size, and convert any exception in the block to a BenchError that names the file."""
    try:
        if path.stat().st_size > max_bytes:
            raise ValueError(f"it is larger than {max_bytes:,} bytes")
        yield
    except Exception as error:
        raise BenchError(f"Cannot read {description} {path}: {getattr(error, 'strerror', None) or error}.") from error


def _read_array_map(path: Path, selectors: list[str], shape: Shape, wavelength_nm: float | None) -> Real:
    """Return the map in an array file, in radians. `selectors` may name the variable and the unit."""
    try:
        variables = arrays.list_variables(path)
    except ValueError as error:
        raise ValueError(f"{error}. A map is {_MAP_FORMATS}") from None
    unit, names = extract_selector(selectors, lambda selector: selector not in variables and _is_map_unit(selector))
    key = ":".join(names) or (HOLOEYE_WAVEFRONT if HOLOEYE_WAVEFRONT in variables else None)
    candidates = [arrays.select_variable(variables, key)] if key else list(variables.values())
    maps = [array for array in candidates if not array.non_real_type and sum(side > 1 for side in array.shape) > 1]
    maps = [variable for variable in maps if variable.shape == shape] or maps
    if len(maps) != 1:
        advice = f". Choose one, as in {path}:VARIABLE" if maps else ""
        contents = arrays.describe_variables(variables)
        raise ValueError(f"it must hold one map of real values, but it holds {contents}{advice}")
    _check_shape(maps[0].shape, shape)
    values = maps[0].read_all()
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    if unit := unit or find_variable_unit(maps[0].name):
        return np.asarray(values * _compute_radians_per_unit(unit, wavelength_nm))
    value_range = f"from {values.min():g} to {values.max():g}"
    advice = f"Append the unit to the path, as in {path}:waves. It may be {_MAP_UNITS}"
    if maps[0].name == HOLOEYE_WAVEFRONT:
        raise ValueError(f"it is a Holoeye wavefront, {value_range}, whose unit is unknown. {advice}")
    if values.any() and (values.dtype.kind != "f" or (np.ptp(values) > 2 * TWO_PI and not (values % 1).any())):
        raise ValueError(f"it holds whole numbers {value_range}, like grey levels and unlike radians. {advice}")
    return values


def _is_map_unit(text: str) -> bool:
    return bool(parse_phase_unit(text) or text in ("grey", "gray") or _PATH_LENGTH.fullmatch(text))


def _compute_radians_per_unit(unit: str, wavelength_nm: float | None) -> float:
    if phase_unit := parse_phase_unit(unit):
        return RADIANS_PER_UNIT[phase_unit]
    if not (length := _PATH_LENGTH.fullmatch(unit)):
        return TWO_PI / 256
    if not wavelength_nm:
        raise ValueError(f"the unit {unit} needs bench.panel.wavelength_nm")
    return TWO_PI * float(length[1] or 1) * (1000 if length[2] == "um" else 1) / wavelength_nm


def _read_santec_csv(path: Path, shape: Shape) -> Real:
    """Return the 10-bit levels of a Santec CSV, which has a header row and a column of row indices."""
    text = decode_text(path.read_bytes()).text.replace(";", ",").replace("\t", ",").replace('"', "")
    lines = [(number, line.strip(", ")) for number, line in enumerate(text.splitlines(), 1) if line.strip(", ")]
    header = next((n for n, (_, line) in enumerate(lines[:-1]) if line.upper().startswith(SANTEC_HEADER_CELL)), None)
    if header is None:
        raise ValueError(f"a CSV map must be in Santec's layout, with {SANTEC_HEADER_CELL} in its first cell")
    lines = [(number, line) for number, line in lines[header + 1 :] if not line.startswith("#")]
    width = lines[0][1].count(",") if lines else 0
    _check_shape((sum(line[0].isdigit() for _, line in lines), width), shape)
    table = np.empty((len(lines), width + 1))
    for row, (number, line) in enumerate(lines):
        try:
            table[row] = np.loadtxt([line], delimiter=",").reshape(width + 1)
        except ValueError:
            raise ValueError(f"line {number} is not a row's number and {width} whole numbers: {line[:40]!r}") from None
    if (np.diff(table[:, 0]) != 1).any():
        raise ValueError("its first column must number the rows, in order")
    if len(invalid := np.argwhere(~np.isin(values := table[:, 1:], np.arange(1024)))):
        detail = f"line {lines[invalid[0, 0]][0]} has {values[tuple(invalid[0])]:g}"
        raise ValueError(f"its values must be whole numbers from 0 to 1023, but {detail}")
    return values


def _read_grey_image(path: Path, shape: Shape) -> Real:
    """Return the 8-bit grey levels of a lossless image file."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path)
    except (UnidentifiedImageError, Image.DecompressionBombError):
        raise ValueError(f"it must be {_MAP_FORMATS}") from None
    with image:
        if image.mode not in ("L", "P", "RGB", "RGBA", "LA") or image.format == "JPEG":
            raise ValueError("an image must be lossless, with 8-bit grey levels. Save other maps as radians in a .npy")
        _check_shape(image.size[::-1], shape)
        colours = np.asarray(image.convert("RGB"))
    if (colours != colours[..., :1]).any():
        raise ValueError("it is in colour, so its grey levels are ambiguous")
    return colours[..., 0].astype(float)
