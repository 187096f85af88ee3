"""Compute a run's transmission matrix, and export it for other programs."""

import zlib
from typing import Any

import torch

from app.config.schema import Config
from app.errors import LabError
from app.files.export.directory import ExportDirectory
from app.files.export.writers import ARRAY_FORMATS, ExportResult, check_format, encode_arrays
from app.files.runs.store import Run
from app.files.runs.validity import find_model_staleness
from app.procedures import checkpoints
from app.procedures.validation.fiber import load_valid_model
from drivers.types import Complex
from models.fiber.preprocessing.speckle_statistics import scatter_to_grid
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.operator import HasTransmission

FORMULA = (
    "counts = |matrix @ [exp(i * mask), 1]|^2, with the mask in true radians and flattened row by row, as is the grid. "
    "The last column is the unmodulated light."
)
CHANNELS_FORMULA = (
    "counts = sum over s of |matrix[s] @ [exp(i * mask), 1]|^2, where the first axis counts the incoherent channels. "
    "The mask is in true radians and flattened row by row, as is the grid. The last column is the unmodulated light."
)
LEARNED_CHANNELS = "It was learned from intensity, so each pixel's channels are known up to a unitary mixture."
LEARNED_PHASES = "It was learned from intensity, so each row's phase is not measured."
IMPORTED_PHASES = "Each row has the phase that it was imported with."


def compute_matrix(run: Run, allow_stale: bool) -> tuple[Complex, dict[str, Any]]:
    """Return the (pixels, inputs + 1) transmission matrix of the run's Model, and the metadata of `matrix.json`.

    A Model of several incoherent channels gives (channels, pixels, inputs + 1). Raises LabError if the Model has no
    matrix, and MovedError if the fiber has moved, unless `allow_stale` is set.
    """
    config = Config.model_validate({"compute": {"device": "cpu"}})
    calibration, model, tracker = load_valid_model(run, config, allow_stale=allow_stale)
    if not isinstance(model, HasTransmission):
        raise LabError(f"The {calibration.model} Model learns no matrix. {checkpoints.advise_field_model(model)}")
    transmission, binning, imported = model.get_transmission(), model.binning, run.manifest.imported
    column_count, channel_count = len(transmission.matrix), transmission.channel_count
    fields = torch.cat(list(transmission.iter_fields())).flatten(0, 1)
    fields *= transmission.intensity_unit**0.5 * (imported.field_scale if imported else 1)
    output_phase = model.output_phase if isinstance(model, FieldVAE) else None
    images = scatter_to_grid(fields if output_phase is None else fields * torch.exp(1j * output_phase), model.core_mask)
    if binning.gain is not None:
        images *= binning.reduce_images(binning.gain).clamp(min=0).sqrt()
    images = binning.interleave_tiles(images)

    exported_fields = {"emulated", "converged", "model", "source", "frames", "held_out_correlation"}
    metadata = calibration.model_dump(include=exported_fields)
    if tracker and (step := run.find_current_state_step()):
        metadata |= {"recovered_in_step": step.number, "held_out_correlation": 1 - model.error}
        metadata["converged"] = not tracker.is_provisional
    metadata["warnings"] = [staleness] if (staleness := find_model_staleness(run)) else []
    metadata["converged"] &= not staleness
    row, column, _ = binning.to_camera_circle(0, 0, 0)
    next_row, next_column, _ = binning.to_camera_circle(1, 1, 0)
    formula, learned_note = (FORMULA, LEARNED_PHASES) if channel_count == 1 else (CHANNELS_FORMULA, LEARNED_CHANNELS)
    metadata |= {
        "about": f"{formula} {learned_note if output_phase is None else IMPORTED_PHASES}",
        "channels": channel_count,
        "input_shape": model.setup.input_shape,
        "grid_shape": tuple(images.shape[1:]),
        "grid_origin_px": (row, column),
        "grid_pitch_px": (next_row - row, next_column - column),
        "mosaic_period": binning.period,
    }
    matrix = images.reshape(column_count, channel_count, -1).permute(1, 2, 0).squeeze(0)
    return matrix.contiguous().numpy(), metadata


def export_matrix(run: Run, destination: ExportDirectory, file_format: str, allow_stale: bool) -> ExportResult:
    """Write the result of `compute_matrix` to `destination`, as `matrix.<file_format>` and `matrix.json`."""
    check_format(file_format, ARRAY_FORMATS)
    matrix, metadata = compute_matrix(run, allow_stale)
    metadata["values_crc32"] = zlib.crc32(matrix.data)  # the other keys of two imported matrices may be equal
    files = [(f"matrix.{file_format}", encode_arrays({"matrix": matrix}, file_format))]
    patterns = [f"matrix.{suffix}" for suffix in ARRAY_FORMATS]
    written = destination.write_files("matrix.json", metadata, files, patterns=patterns)
    return ExportResult.model_validate(written | {key: metadata[key] for key in ("emulated", "converged", "warnings")})
