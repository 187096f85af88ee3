"""Results of the imaging steps. Their arrays are excluded from `--json`."""

from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, SkipValidation

from app.files.export.checkpoint import DenoiserMetadata, PriorMetadata
from app.files.runs.acquisitions import ReconstructionImages
from app.files.runs.imaging_results import ImageResult
from app.procedures.results import ExcludedArray, TransientResult
from drivers.types import AnyArray, Real

EXCLUDED_FIELD = Field(exclude=True, repr=False)


class ReconstructionResult(ImageResult):
    """A reconstructed image with its diagnostics."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    pictures: Annotated[ReconstructionImages, SkipValidation, EXCLUDED_FIELD]
    run: Path | None = None
    step: int | None = None
    source: str | None = None  # "recorded" or "predicted", for the patterns of a run
    kept: bool = False  # whether the run stores this as the step's image
    file: Path | None = None
    inputs: Annotated[tuple[Path, ...], EXCLUDED_FIELD] = ()  # input files, which saving must never overwrite

    @property
    def mean(self) -> Real:
        """The (H, W) reconstructed image."""
        return self.pictures.mean

    @property
    def variance(self) -> Real:
        """The (H, W) posterior variance of each pixel."""
        return self.pictures.variance


class PatternRecordingResult(TransientResult):
    """The outcome of recording illumination patterns."""

    patterns: int  # total in the run
    frames: int  # exposed by this call


class PriorTrainingResult(TransientResult):
    """A trained sample prior and its file."""

    file: Path
    prior: PriorMetadata
    warnings: list[str] = Field(default_factory=list)

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return self.prior.held_out_residual < min(1.1 * self.prior.residual_before, 0.9)


class DenoiserResult(TransientResult):
    """A denoiser that was trained or loaded, and its file."""

    file: Path
    denoiser: DenoiserMetadata
    panels: Annotated[dict[str, Real], SkipValidation, EXCLUDED_FIELD]  # images by title
    picture: Path | None = None
    warnings: list[str] = Field(default_factory=list)

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return self.denoiser.denoised_db > self.denoiser.noisy_db


class DenoisedFramesResult(TransientResult):
    """Frames after denoising."""

    frames: ExcludedArray  # (N, H, W)
    first: ExcludedArray  # the first frame before denoising
    count: int
    file: Path | None
    warnings: list[str]


class DictionaryResult(TransientResult):
    """A learned dictionary, with the codes and the cluster labels of its N training images."""

    codes: ExcludedArray  # (N, atoms)
    atoms: ExcludedArray  # (atoms, side, side)
    clusters: Annotated[AnyArray, SkipValidation, EXCLUDED_FIELD]  # (N,)
    network: str
    pictures: int
    active_share: float  # fraction of the codes that are nonzero
    error: float  # norm of the reconstruction error, relative to that of the centered images
    file: Path | None
    warnings: list[str]
