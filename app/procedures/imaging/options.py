"""Options of the imaging steps. The CLI and the GUI read them at startup, so this module must not import torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from drivers.types import Settings
from models.inverse.method_types import Gradient, Method, Solver

METHOD_NAMES: dict[str, str] = {
    "bayes": "sparse Bayes",
    "fista": "FISTA",
    "group": "group sparsity",
    "background": "dense plus sparse",
    "ridge": "ridge regression",
    "prior": "a learned prior",
}
MIN_PATTERN_COUNT, DEFAULT_PATTERN_COUNT, MAX_PATTERN_COUNT = 20, 300, 100_000
DEFAULT_PAIR_COUNT, DEFAULT_EXPOSURE_RATIO = 100, 0.01
IMAGE_SUFFIXES, FRAME_SUFFIXES = (".npz", ".mat", ".h5", ".png"), (".npy", ".npz", ".mat", ".h5", ".tif", ".tiff")
CHECKPOINT_SUFFIXES = (".safetensors",)


class ReconstructionOptions(Settings):
    """How an image is reconstructed from patterns and readings."""

    method: Literal[Method, "prior"] = "bayes"
    solver: Solver = "auto"


class MeasurementOptions(Settings):
    """How a sample is measured: `count` patterns, at `exposure` times the run's exposure."""

    count: int | None = Field(default=None, ge=MIN_PATTERN_COUNT, le=MAX_PATTERN_COUNT)
    source: Literal["auto", "recorded", "predicted"] = "auto"
    detector: Literal["camera", "meter"] = "camera"
    exposure: float = Field(default=1, ge=1e-3, le=1e4)


class ExposurePairOptions(Settings):
    """`count` pairs whose short exposure is `ratio` times the long one. `speckle` forces random masks."""

    count: int = Field(default=DEFAULT_PAIR_COUNT, ge=2, le=10_000)
    ratio: float = Field(default=DEFAULT_EXPOSURE_RATIO, ge=1e-4, le=0.5)
    speckle: bool = False


class PriorTrainingOptions(Settings):
    """How a sample prior is trained by Bayesian unrolling."""

    gradient: Gradient = "output"
    steps: int = Field(default=80, ge=1, le=100_000)


class DictionaryOptions(Settings):
    """A dictionary of `groups` groups of `size` atoms, each `side` × `side` pixels, with sparsity `weight` λ."""

    network: Literal["sparse", "group", "dense-sparse"] = "group"
    groups: int = Field(default=10, ge=2, le=200)
    size: int = Field(default=16, ge=1, le=64)
    side: int = Field(default=14, ge=4, le=64)
    weight: float | None = Field(default=None, gt=0, lt=1)
    steps: int = Field(default=150, ge=1, le=100_000)
    ista: bool = False
    seed: int = Field(default=0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _validate_atom_count(self) -> Self:
        if self.groups * self.size > 4096:
            raise ValueError(f"groups × size must be at most 4,096, got {self.groups * self.size:,}")
        return self
