"""Export the best masks of a control or solve step as arrays, or as SLM images."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from app.errors import LabError
from app.files.export.directory import ExportDirectory
from app.files.export.writers import ARRAY_FORMATS, ExportResult, check_format, encode_arrays
from app.files.imports.mask_arrays import MAX_INTEGER_RADIANS
from app.files.runs.manifest import ControlResult, Manifest
from app.files.runs.reader import RunReader
from app.files.runs.validity import reject_stale
from drivers.slm.panel.calibration_files import SANTEC_HEADER_CELL
from drivers.slm.panel.geometry import TWO_PI, Panel
from drivers.slm.panel.renderer import MaskRenderer
from drivers.types import Real, SlmImage

MASK_IMAGE_FORMATS = ("png", "bmp", "csv")
MASK_FORMATS = ARRAY_FORMATS + MASK_IMAGE_FORMATS
EXPORTED_SCORE_KEYS = ("measured_correlation", "predicted_correlation", "light_share")


def export_masks(
    reader: RunReader,
    destination: ExportDirectory,
    file_format: str,
    step_number: int | None,
    allow_stale: bool,
    report_progress: Callable[[float], None],
) -> ExportResult:
    """Write the masks of the step `step_number`, by default the latest, in `file_format`, with masks.json.

    Raises MovedError if the fiber has moved since that step, unless `allow_stale`. `report_progress` receives the
    completed fraction.
    """
    check_format(file_format, MASK_FORMATS)
    step, result = reader.get_mask_step(step_number)
    assert reader.manifest.bench
    masks, scores = reader.read_round_masks(step, result.round), reader.scores(step, result.round)
    is_measured = isinstance(result, ControlResult)
    summary: dict[str, Any] = {"step": step.number, "round": result.round, "measured": is_measured}
    summary |= result.model_dump(include={"emulated", "converged", "warnings"})
    staleness = reject_stale(reader.find_mask_staleness(step), allow_stale=allow_stale)
    summary |= {"warnings": result.warnings + staleness, "converged": result.converged and not staleness}
    panel, flatness = reader.manifest.bench.renderer, reader.run.read_tuning_array("flatness")
    if panel.flatness and flatness is None and file_format in MASK_IMAGE_FORMATS:
        raise LabError(f"{reader.directory} has lost its flatness.h5, without which the images would be wrong.")
    two_pi_level = _get_two_pi_level(reader.manifest)
    bits = (math.ceil(two_pi_level) - 1).bit_length() if two_pi_level else panel.bits
    if file_format == "bmp" and panel.packing == "grey" and bits > 8:
        raise LabError(f"A BMP cannot hold {bits}-bit grey levels. Choose png or csv.")
    if two_pi_level:
        summary["two_pi_level"] = two_pi_level
    summary |= {"inputs": panel.modulation, "corrections": _list_applied_corrections(panel)}
    stems = [f"mask-{index:05}" for index in range(len(masks))]
    keys = [key for key in EXPORTED_SCORE_KEYS if key in scores]
    targets = [
        {"index": index, "picture": stems[index], "name": name} | {key: float(scores[key][index]) for key in keys}
        for index, name in enumerate(scores["names"])
    ]
    names = [f"{stem}.{file_format}" for stem in (stems if file_format in MASK_IMAGE_FORMATS else ["masks"])]

    def generate_files() -> Iterator[tuple[str, bytes]]:
        for index, data in enumerate(_encode_masks(masks, file_format, panel, flatness, two_pi_level)):
            report_progress(index / len(names))
            yield names[index], data

    patterns = [f"mask-{'[0-9]' * 5}.{suffix}" for suffix in MASK_IMAGE_FORMATS]
    patterns += [f"masks.{suffix}" for suffix in ARRAY_FORMATS]
    metadata = summary | {"targets": targets}
    file_fields = destination.write_files("masks.json", metadata, generate_files(), patterns=patterns)
    warnings = result.interruption_warnings + staleness if isinstance(result, ControlResult) else staleness
    return ExportResult.model_validate(summary | file_fields | {"warnings": warnings})


def _get_two_pi_level(manifest: Manifest) -> float | None:
    """Return the grey level of 2π in an imported recording's own images, unless a panel of the config renders them."""
    if not manifest.imported or (manifest.bench and manifest.bench.renderer.shape):
        return None
    level = manifest.imported.two_pi_level
    return level if level and MAX_INTEGER_RADIANS < level <= 2**16 else None


def _list_applied_corrections(panel: Panel) -> dict[str, list[str]]:
    """Return the corrections that arrays and images already include, so that other software does not repeat them."""
    corrections: dict[str, object] = {"phase curve": panel.curve, "flatness": panel.flatness}
    corrections |= {"grating": panel.has_grating, "sign": panel.sign < 0}
    applied = [name for name, is_applied in corrections.items() if is_applied]
    return {"arrays": [] if panel.shape else applied, "pictures": applied}


def _encode_masks(
    masks: Real, file_format: str, panel: Panel, flatness: Real | None, two_pi_level: float | None
) -> Iterator[bytes]:
    """Yield one file with all (T, h, w) `masks` for an array format, or else one image file for each mask."""
    if file_format in ARRAY_FORMATS:
        yield encode_arrays({"masks": panel.convert_to_arrays(masks)}, file_format)
        return
    if two_pi_level:
        levels = np.rint(panel.convert_to_commands(masks) * (two_pi_level / TWO_PI)) % math.ceil(two_pi_level)
        yield from (_encode_image(image, file_format) for image in levels.astype("u1" if two_pi_level <= 256 else "u2"))
        return
    shape = masks.shape[1], masks.shape[2]
    renderer = MaskRenderer(replace(panel, packing="grey") if file_format == "csv" else panel, shape, flatness)
    for mask in masks:
        yield _encode_image(renderer.render_mask(mask), file_format)


def _encode_image(pixels: SlmImage, file_format: str) -> bytes:
    """Return SLM `pixels` as PNG, BMP or Santec CSV. uint32 pixels are packed RGB."""
    if file_format == "csv":
        level_strings = np.array([str(level) for level in range(int(pixels.max()) + 1)], object)
        lines = [",".join([SANTEC_HEADER_CELL, *map(str, range(pixels.shape[1]))])]
        lines += [f"{row_index},{','.join(row)}" for row_index, row in enumerate(level_strings[pixels].tolist())]
        return "\r\n".join([*lines, ""]).encode()
    if pixels.dtype == np.uint32:
        image = Image.frombytes("RGB", pixels.shape[::-1], pixels.astype("<u4").tobytes(), "raw", "BGRX")
    else:
        image = Image.fromarray(pixels)
    image.save(stream := io.BytesIO(), file_format, compress_level=1)
    return stream.getvalue()
