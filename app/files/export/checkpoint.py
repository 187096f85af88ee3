"""Checkpoints of priors and denoisers: a safetensors file with JSON metadata. Loading one executes no code."""

import json
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from app.errors import LabError, wrap_read_errors
from app.files.export.writers import write_export_file
from app.files.formats.hdf5 import Arrays
from drivers.types import Settings

CHECKPOINT_FORMAT_VERSION, METADATA_KEY, MAX_CHECKPOINT_BYTES = 1, "fiberpilot", 10**9
NetworkType = Literal["plain", "group", "dense-sparse", "equivariant", "learned-group"]


class NetworkSettings(Settings):
    """The architecture and the training length of a convolutional denoiser."""

    network: NetworkType = "equivariant"
    filters: int = Field(default=16, ge=2, le=128)
    side: Literal[3, 5, 7, 9, 11] = 7
    layers: int = Field(default=4, ge=1, le=30)
    order: int = Field(default=4, ge=2, le=16)
    closure: Literal["none", "penalty", "exact"] = "exact"
    tied: bool = False
    ista: bool = False
    steps: int = Field(default=300, ge=1, le=100_000)


class CheckpointMetadata(BaseModel):
    """The header fields of every checkpoint. Field names are stored keys, here and in the subclasses."""

    model_config = ConfigDict(allow_inf_nan=False)

    format_version: int = CHECKPOINT_FORMAT_VERSION
    kind: str
    emulated: bool  # whether the training data was emulated


class PriorMetadata(CheckpointMetadata):
    """The header of a learned imaging prior."""

    kind: Literal["prior"] = "prior"
    frame_shape: tuple[int, int]
    samples: int
    gradient: str
    noise: float  # standard deviation, relative to that of the signals
    noise_in_signal: float  # the same, in the unit of the signals
    held_out_residual: float
    residual_before: float  # with the initial prior


class DenoiserMetadata(CheckpointMetadata):
    """The header of a denoiser. Scores are PSNR in dB, against the long exposures of held-out pairs."""

    kind: Literal["denoiser"] = "denoiser"
    settings: NetworkSettings
    black: float
    gain: float = Field(ge=0)
    floor: float = Field(gt=0)
    ratio: float
    brightest: float  # of the short exposures
    pairs: int
    noisy_db: float
    blurred_db: float
    blur_px: float
    denoised_db: float
    equivariance_error: float  # of the output, when a frame is rotated by 90°


MetadataT = TypeVar("MetadataT", PriorMetadata, DenoiserMetadata)


def save_checkpoint(path: Path, metadata: CheckpointMetadata, weights: Arrays, overwrite: bool) -> None:
    """Write `metadata` and `weights` to `path`. An existing, different file is replaced only with `overwrite`."""
    tensors = {key: value.copy(order="C") for key, value in weights.items()}
    write_export_file(path, safetensors.numpy.save(tensors, {METADATA_KEY: metadata.model_dump_json()}), overwrite)


def load_checkpoint(path: Path, metadata_type: type[MetadataT]) -> tuple[MetadataT, Arrays]:
    """Return the metadata and weights at `path`. Raises LabError unless it is a valid file of `metadata_type`."""
    expected_type = metadata_type.model_fields["kind"].default
    if not path.is_file():
        raise LabError(f"There is no file {path} for the {expected_type}.")
    with wrap_read_errors(f"the {expected_type} {path}"):
        if path.stat().st_size > MAX_CHECKPOINT_BYTES:
            raise ValueError(f"it is larger than {MAX_CHECKPOINT_BYTES:,} bytes")
        try:
            with safetensors.safe_open(path, "np") as file:
                header = json.loads((file.metadata() or {})[METADATA_KEY])
        except (KeyError, safetensors.SafetensorError):
            raise ValueError("it is corrupt, or FiberPilot did not save it") from None
        if header["format_version"] > CHECKPOINT_FORMAT_VERSION:
            raise ValueError("it was written by a newer FiberPilot. Upgrade to open it")
        if header["kind"] != expected_type:
            raise ValueError(f"it holds a {header['kind']}")
        weights = safetensors.numpy.load_file(path)
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise ValueError("its weights are not finite")
        try:
            return metadata_type.model_validate(header), weights
        except ValidationError:
            raise ValueError("its header is corrupt") from None
