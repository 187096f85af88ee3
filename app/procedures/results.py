"""Results that are returned to the caller and not stored in a run. `--json` omits their array fields."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from app.config.schema import ModelName
from app.files.runs.manifest import CalibrationResult, ControlResult, FiberStatus
from app.files.runs.retina_results import RetinaResult
from drivers.types import Real

ExcludedArray = Annotated[Real, SkipValidation, Field(exclude=True, repr=False)]


class TransientResult(BaseModel):
    """Base class of the results that a run does not store. `emulated` is True if the emulator supplied the data."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    emulated: bool
    converged: ClassVar[bool] = True


class DemoResult(BaseModel):
    """The calibration and the projection that the demo ran."""

    run: Path  # the run directory
    picture: Path  # the saved figure
    emulated: bool
    converged: bool
    calibration: CalibrationResult
    control: ControlResult


class RetinaDemoResult(RetinaResult):
    """The result of the retina demo, with the paths that it wrote."""

    run: Path  # the run directory
    picture: Path  # the saved figure


class SnapshotResult(TransientResult):
    """One camera frame and its statistics, in counts."""

    frame: ExcludedArray  # (H, W) counts, including the dark level unless a bench function subtracted it
    full_scale: float
    mean: float
    peak: float  # excludes hot pixels
    saturated_pixels: int  # excludes hot pixels
    exposure_s: float | None
    power_w: float | None  # None if there is no power meter
    shutter_open: bool | None  # None if there is no shutter


class ConnectionResult(TransientResult):
    """The devices of a bench that was opened."""

    devices: dict[str, str]  # each device's response


class CostEstimateResult(TransientResult):
    """The estimated frames, time, memory and disk space of a calibration that has not been run."""

    frames: int  # the run's expected total
    new_frames: int  # the part of that total which is still to be acquired
    most_frames: int  # the frame limit, which a slowly converging calibration reaches
    exposing_s: float
    fitting_s: float
    memory_bytes: int
    disk_bytes: int
    rough: bool  # True if no check has measured this bench, so that the config's nominal values were used
    warnings: list[str]


class VerificationResult(TransientResult):
    """Whether a run's calibration is still valid."""

    model: ModelName
    fiber: FiberStatus  # "known" means that the fiber moved to a deformation state that the Model can represent
    likeness: float  # calibration validity: the speckle correlation relative to its baseline, from 0 to 1
    frames: int
    warnings: list[str] = []

    @property
    def converged(self) -> bool:  # type: ignore[override]
        """Whether the Model still describes the fiber."""
        return self.fiber != "moved"


class BendResult(TransientResult):
    """The new bend of the emulated fiber."""

    bend: float
    file: Path  # the config file that it was saved in


class PreviewResult(TransientResult):
    """The Model's prediction for a set of targets. Nothing is measured."""

    target: ExcludedArray  # (H, W), the first target on the camera's pixels
    predicted: ExcludedArray  # (H, W), its predicted image
    masks: Annotated[Real | None, SkipValidation, Field(exclude=True, repr=False)]  # (T, h, w); None if dense Model
    names: list[str]
    predicted_correlation: list[float]  # one value per target
    core: tuple[float, float, float]  # row, column and radius of the first target's region, in camera pixels
    regions: list[tuple[float, float, float]]  # all illuminated regions, in the order of their numbers
    grain_px: float  # FWHM of a speckle grain
    warnings: list[str]


class FocusResult(TransientResult):
    """A focus on one camera pixel, and its enhancement."""

    mask: ExcludedArray  # (h, w)
    frame: ExcludedArray  # (H, W) measured counts
    predicted: ExcludedArray  # (H, W) predicted counts
    core: tuple[float, float, float]  # row, column and radius, in camera pixels
    row: int
    column: int
    measured_enhancement: float  # the pixel's intensity, divided by its mean for random masks
    is_lower_bound: bool = False  # True if the pixel saturates at the bench's shortest exposure
    theoretical_enhancement: float  # of an ideal focus with `lit_inputs` inputs
    lit_inputs: float  # the effective number of illuminated inputs
    frames: int
    warnings: list[str]


class PredictionResult(TransientResult):
    """A file of frames that the Model predicted. Nothing is measured."""

    file: Path
    shape: tuple[int, int, int]  # (T, H, W)
    measured: Literal[False] = False
    is_sequence: bool  # each frame also depends on the previous mask, because the recording's SLM had not settled
    is_clipped: bool  # counts are clipped at full scale, as the recording's were
    warnings: list[str]


class PlayResult(TransientResult):
    """The playback of one round's stored masks."""

    step: int
    round: int
    shown: int  # the number of masks displayed, including repeats
    rate_hz: float  # the achieved rate
    measured_correlation: float  # the mean over the displayed masks
    warnings: list[str]


class RunSummaryResult(TransientResult):
    """Summaries of stored runs."""

    runs: list[dict[str, str]]  # for each run, formatted text by heading


class EquipmentResult(BaseModel):
    """Base class of the results that describe real devices."""

    emulated: ClassVar[bool] = False
    converged: ClassVar[bool] = True


class ScanResult(EquipmentResult):
    """The devices that were detected on this computer."""

    monitors: list[dict[str, Any]] = []
    cameras: list[dict[str, Any]] = []
    instruments: list[str] = []  # VISA resources
    problems: list[str] = []  # the errors of the searches that failed


class LaserResult(EquipmentResult):
    """The state of the laser."""

    on: bool
    emitting: bool
    setpoint_mw: float
    measured_mw: float
    max_power_mw: float  # the limit in the config
    wavelength_nm: float
    warnings: list[str]
