"""The schema of a run's `manifest.json`, including the step results that `--json` prints.

Every field name is a stored key, and must not change. A "noise-corrected" correlation is divided by the highest value
that the measurement noise allows.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, PrivateAttr

from app.files.runs.imaging_results import ImageResult, PairsResult
from app.files.runs.migrations import FORMAT_1_MODEL
from app.files.runs.retina_results import RetinaResult
from drivers.slm.panel.geometry import Panel, PhaseCurve
from drivers.types import Real

FORMAT_VERSION = 11
MIN_SPECKLE_CORRELATION_RATIO = 0.9  # of the calibrated speckle correlation, below which the fiber has moved
INTERRUPTION_PREFIX = "The step was interrupted"  # starts a control step's last warning until the step ends
FiberStatus = Literal["unchanged", "known", "moved"]  # "known": it moved to a state in the latent space
HoldAction = Literal["none", "corrected", "inferred", "probes"]  # of a hold, on one frame


class LatentVariation(BaseModel):
    """A variable of z that varies significantly between the frames of a calibration."""

    name: str
    spread: float  # standard deviation
    unit: str


class CalibrationResult(BaseModel):
    """The outcome of a calibration, a refit or an import."""

    emulated: bool
    model: str = FORMAT_1_MODEL
    converged: bool
    ended: Literal["goal", "plateau", "cap", "fault"]
    frames: int  # exposed by all of the run's calibrations
    frames_per_input: float
    probes: int  # frames of random masks that the Model learned from; 0 if there is no Model
    # Noise-corrected, between predicted and measured speckle. None for an imported matrix.
    held_out_correlation: float | None
    repeatability: float | None  # speckle correlation of two frames of one mask; None for an import
    modes: int
    causes: list[str] = []  # likely reasons for not converging
    corrections: list[str] = []  # bench faults that were detected and compensated
    steadiness: float | None = None  # noise-corrected correlation of the latest repeated mask with its first frame
    kept: bool = True  # false if it did not converge, and an earlier converged Model stays in use
    already_done: bool = False  # no frames were needed, so this is an earlier step's result
    likeness: float | None = None  # if validated: speckle correlation relative to the calibration's
    warnings: list[str] = []
    source: Literal["bench", "recording", "matrix"] = "bench"
    structure: str | None = None  # one line on the structure that the fit found, and the assumptions that it kept
    channels: int = 1  # mutually incoherent fields in the Model, such as polarisations
    unsteady: list[LatentVariation] = []

    @property
    def has_model(self) -> bool:
        return self.probes > 0 or self.source == "matrix"

    @property
    def effective_repeatability(self) -> float:
        """The repeatability, or 1 as for a noise-free bench if none was measured."""
        return 1.0 if self.repeatability is None else self.repeatability


@dataclass
class _MaskHolder:
    masks: Real | None = field(default=None, compare=False)  # a result equals its stored copy, which has none


class ResultWithMasks(BaseModel):
    """A result with its masks in memory. They are stored in the step's files, not in the manifest or `--json`."""

    _holder: _MaskHolder = PrivateAttr(default_factory=_MaskHolder)

    @property
    def masks(self) -> Real | None:
        """(T, h, w) float32, as `export` writes them. None in a result read from a run: see `RunReader.get_masks`."""
        return self._holder.masks

    def attach_masks(self, masks: Real) -> None:
        self._holder = _MaskHolder(masks)


class RoundResult(BaseModel):
    """The scores of one control round. Correlations are Pearson's r with the targets."""

    round: int
    measured_correlation: float
    predicted_correlation: float
    held_out_correlation: float | None  # measured, on the targets that the Actor did not train on
    light_share: float
    saturated_targets: int


class ControlResult(RoundResult, ResultWithMasks):
    """The outcome of a control step. The inherited scores are those of its best round."""

    emulated: bool
    model: str = FORMAT_1_MODEL
    converged: bool
    targets: int
    frames: int
    rounds: list[RoundResult]
    warnings: list[str]
    likeness: float | None = None  # speckle correlation at the start, relative to the calibration's, from 0 to 1
    resumed_frames: int = 0  # exposed by the interrupted steps that it resumed, and not included in `frames`

    @property
    def interruption_warnings(self) -> list[str]:
        return [warning for warning in self.warnings if warning.startswith(INTERRUPTION_PREFIX)]


class SolveResult(ResultWithMasks):
    """Masks that were computed without a bench. Every score is the Model's prediction."""

    round: ClassVar[int] = 1  # its files are those of a control step's first round
    emulated: bool
    model: str
    converged: bool  # the Model is valid
    measured: Literal[False] = False
    targets: int
    predicted_correlation: float  # the mean over the targets
    warnings: list[str]


class LinkResult(BaseModel):
    """The validation of an imported run on a bench."""

    emulated: bool
    frames: int
    measured_correlation: float  # noise-corrected, between predicted and measured speckle
    repeatability: float
    unmodulated_field: tuple[float, float] | None = None  # real and imaginary, if an imported matrix lacked it


class RecoveryResult(BaseModel):
    """The outcome of updating the Model after the fiber moved."""

    emulated: bool
    converged: bool
    # The Model was still valid; z was inferred from known deformations; a new one was learned; or nothing improved it.
    outcome: Literal["unchanged", "inferred", "learned", "failed"]
    frames: int
    correlation_before: float  # noise-corrected, between predicted and held-out speckle
    held_out_correlation: float  # likewise, for the Model after the recovery
    shapes: int  # the number of deformation states in the latent space
    needs_calibration: bool = False  # more frames of a recovery would not help
    still_moving: bool = False  # the fiber moves too fast for probes to be useful
    warnings: list[str] = []


class HoldResult(BaseModel):
    """The outcome of stabilizing one image. Correlations are Pearson's r with the target."""

    emulated: bool
    target: str
    converged: bool = False  # the alarm was off at the end
    ended: Literal["done", "stopped", "interrupted"] = "interrupted"
    cycles: int = 0  # each is one frame of the image
    duration_s: float = 0
    frames: int = 0  # total exposed
    probe_frames: int = 0  # speckle frames, during which the image was not displayed
    measured_correlation: float = 0  # the mean over time, with 0 while speckle replaces the image
    uptime: float | None = None  # fraction of the time with the image on the camera, at or above the alarm threshold
    mean_frame_correlation: float | None = None  # this and the next two are over the frames of the image
    lowest_correlation: float = 1
    last_correlation: float = 0
    alarm: float = 0  # the alarm threshold for the correlation
    alarms: int = 0
    corrections: int = 0  # of the mask, from frames of the image alone
    recoveries: int = 0  # using probes, that inferred or learned a deformation state
    moved: bool = False  # at the end the fiber was not at the run's stored state, so other images need a recovery
    warnings: list[str] = []


class BenchRecord(BaseModel):
    """The bench settings that all frames of a run share."""

    emulated: bool
    input_shape: tuple[int, int]
    renderer: Panel
    full_scale: float
    nominal_full_scale: float | None = None  # the config's or the camera's, if `full_scale` was measured
    exposure_s: float | None
    camera_setup: dict[str, str | float | None] = {}
    configured_curve: PhaseCurve | None = None  # the config's, where the run may have measured its own
    dimming: float = 1.0
    power_w: tuple[float, float] | None = None
    lag_frames: int = 0
    settle_s: float | None = None  # if it had to be longer than the config's
    corrections: list[str] = []
    void_probes: list[tuple[int, int]] = []  # half-open index ranges: dark, stale, or from another fiber
    tuning_frames: int
    tuned_in_step: int  # earlier calibrations detected a fault, and their frames are not used
    gain: float = 1.0  # ratio of this bench's counts to the Model's, which differ after an import


class FiberState(BaseModel):
    """The deformation states that span the field VAE's latent space, and the fiber's coordinates `z` in it."""

    calibration: int  # the number of the step whose deformation states come first
    shapes: list[tuple[int, int]]  # (step number, file number) of each additional deformation state
    z: list[tuple[float, float]]  # real and imaginary
    error: float


class Validation(BaseModel):
    """The outcome of one check of the fiber against the run."""

    time: str
    command: str
    status: FiberStatus
    likeness: float  # speckle correlation relative to the calibration's, from 0 to 1
    calibration: int  # the step of the Model in use, or 0
    z: list[tuple[float, float]] = []  # as in FiberState; empty for the calibrated state
    offset: list[float] = []  # of the latent sketch at that z from the calibration's


class Step(BaseModel):
    """One operation on a run, with its files in `step-NNN`. It has no result if it was stopped or failed."""

    kind: str
    number: int = Field(ge=1)
    started: str
    software: str
    config: dict[str, Any]
    state: FiberState | None = None  # set if the step updated the Model after the fiber moved
    validations: list[Validation] = []  # made during the step, or after it and before the next one


class CalibrationStep(Step):
    kind: Literal["calibrate"] = "calibrate"
    model: str = FORMAT_1_MODEL
    result: CalibrationResult | None = None
    only_patterns: bool = False  # its frames were for imaging, so it fitted no Model


class ControlStep(Step):
    kind: Literal["control"] = "control"
    result: ControlResult | None = None
    unfinished: str | None = None  # until it ends: a digest of its targets and settings, by which it can be resumed
    resumes: list[int] = []  # interrupted steps, whose frames of the targets count as this one's


class SolveStep(Step):
    kind: Literal["solve"] = "solve"
    result: SolveResult | None = None


class LinkStep(Step):
    kind: Literal["link"] = "link"
    result: LinkResult | None = None
    placeholder: BenchRecord | None = None  # the manifest's `bench` before this step


class RecoveryStep(Step):
    kind: Literal["recover"] = "recover"
    result: RecoveryResult | None = None


class LogTail(BaseModel):
    """The cycles that are not yet in a log block. They are ignored once the block numbered `block` exists."""

    block: int
    cycles: list[tuple[float, float, float, HoldAction]]


class HoldStep(Step):
    kind: Literal["hold"] = "hold"
    result: HoldResult | None = None
    log_tail: LogTail | None = None


class RetinaStep(Step):
    kind: Literal["retina"] = "retina"
    result: RetinaResult | None = None


class ImageStep(Step):
    kind: Literal["image"] = "image"
    source: Literal["recorded", "predicted"]  # of the patterns
    detector: Literal["camera", "meter"]
    sample: str | None  # the emulator's
    result: ImageResult | None = None

    @property
    def emulated(self) -> bool:
        return self.sample is not None


class PairsStep(Step):
    kind: Literal["pairs"] = "pairs"
    result: PairsResult | None = None


MaskStep = ControlStep | SolveStep
AnyStep = CalibrationStep | MaskStep | LinkStep | RecoveryStep | HoldStep | RetinaStep | ImageStep | PairsStep


class ImportRecord(BaseModel):
    """The source of an imported run's Model. Until the run is linked, the manifest's `bench` is a placeholder."""

    source: Literal["recording", "matrix"]
    step: int = 0  # the number of the import's step, once it is stored
    files: list[str]  # their names, without directories
    frame_shape: tuple[int, int]
    full_scale: float
    two_pi_level: float | None = None  # if the masks were grey levels
    order: Literal["rows", "columns"] = "rows"  # of flattened arrays
    black_level: float = 0.0  # counts that were estimated and subtracted, as no dark frame was given
    is_saturated: bool = False  # enough of the recording reached full scale for predictions to stop there too
    field_scale: float = 1.0  # ratio of an imported matrix to the Model's
    corrections: list[str] = []
    warnings: list[str] = []


class RunHeader(BaseModel):
    """The metadata that all steps of a run share."""

    format_version: int = FORMAT_VERSION
    seed: int  # of the random masks
    first_structured_probe: int | None = None  # the index from which the probes form blocks of tilts
    notes: str = ""
    bench: BenchRecord | None = None
    imported: ImportRecord | None = None


class Manifest(RunHeader):
    """The content of `manifest.json`: the run's header and its steps, oldest first."""

    steps: list[Annotated[AnyStep, Field(discriminator="kind")]] = []
