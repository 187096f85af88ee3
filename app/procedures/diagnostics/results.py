"""The result of `check`: measured values, and findings with advice."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from app.files.runs.plot_data import Plot
from drivers.types import Real

_BenchFindingCode = Literal[
    "lag", "background", "stroke", "saturation", "dark", "unmodulated", "drift", "unsteady", "meter"
]
_CameraFindingCode = Literal["full_scale", "exposure", "buffer", "dark_level"]
FindingCode = Literal[_BenchFindingCode, _CameraFindingCode]
RESPONSE_TITLE, PHASE_CURVE_TITLE = "Response to a new mask", "Phase of each grey level"
STATISTICS_TITLE, DRIFT_TITLE = "Speckle statistics", "Drift"
PLOT_TITLES = RESPONSE_TITLE, PHASE_CURVE_TITLE, STATISTICS_TITLE, DRIFT_TITLE
SettingValue = float | int | list[float]


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, min or h, with two or three significant digits."""
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Finding(BaseModel):
    """One fault of the bench: what was measured, and how to correct it."""

    code: FindingCode
    message: str
    advice: str


class CoreCircle(BaseModel):
    """The centre and radius of the fiber core, in camera pixels."""

    row: float
    column: float
    radius_px: float


@dataclass
class CheckEvidence:
    """The data behind the measured values, for the stages that the check completed."""

    frame: Real | None = None  # (H, W) speckle of a random mask
    plots: list[Plot] = field(default_factory=list)
    wall_frame_s: float = 0.0  # wall-clock time per frame


class CheckResult(BaseModel):
    """The measurements and findings of `check`. A value is None if it could not be measured on this bench."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    emulated: bool
    findings: list[Finding] = []
    notes: list[str] = []  # observations that are not faults
    settings: dict[str, SettingValue] = {}  # the config's keys that should change, with their measured values
    applied: bool = False
    frames: int = 0
    frame_s: float | None = None
    exposure_s: float | None = None
    dark_level: float | None = None
    full_scale: float | None = None  # counts above dark: the measured clipping level, or else the stated one
    brightness: float | None = None  # mean speckle intensity, as a fraction of full scale
    saturated: float | None = None  # fraction of the core's pixels
    core: CoreCircle | None = None
    grain_px: float | None = None
    modes: int | None = None
    lag_frames: int | None = None
    settle_s: float | None = None
    repeatability: float | None = None  # without the laser's noise and the image's jitter
    contrast: float | None = None
    channels: int | None = None  # mutually incoherent fields of similar power, such as polarisations
    # These four are standard deviations between frames.
    laser_noise: float | None = None  # relative
    jitter_px: float | None = None  # of the image, along one axis
    flicker: float | None = None  # of the SLM's stroke, relative
    pointing_rad: float | None = None  # of the launch's tilt along one axis, as the phase at the core's edge
    stroke_rad: float | None = None
    phase_curve: list[float] | None = None
    unmodulated: float | None = None  # fraction of the intensity of a flat mask
    planned_frames: int | None = None
    decorrelation_s: float | None = None  # None if no drift was detected
    planned_correlation: float | None = None  # expected between the planned calibration's first and last frames
    evidence: Annotated[CheckEvidence, SkipValidation] = Field(default_factory=CheckEvidence, exclude=True, repr=False)

    def add_finding(self, finding: Finding) -> None:
        """Append `finding`, or merge its text into an existing finding with the same code."""
        for existing in self.findings:
            if existing.code == finding.code:
                existing.message += f" {finding.message}"
                existing.advice += f" {finding.advice}"
                return
        self.findings.append(finding)

    def propose_setting(self, key: str, value: SettingValue, configured: SettingValue | None = None) -> None:
        """Propose `value` for the config key bench.`key`, unless it equals the `configured` value."""
        if value != configured:
            self.settings[f"bench.{key}"] = value

    @property
    def converged(self) -> bool:
        """Always True: findings do not make the command fail."""
        return True
