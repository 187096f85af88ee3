"""FiberPilot's public API: `Lab` and `Config`, and the types of their errors, events and results."""

import importlib.util
from pathlib import Path


def _check_package_names() -> None:
    """Raise ImportError if a module of the user's would be imported in place of one of FiberPilot's packages.

    Loading FiberPilot's package regardless would silently hand it to the user's own `import drivers`.
    """
    for name in ("app", "drivers", "models"):
        spec, expected_path = importlib.util.find_spec(name), Path(__file__).parent / name / "__init__.py"
        if spec and spec.origin and Path(spec.origin).resolve() != expected_path.resolve():
            path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            remedy = f"Rename it, for example to lab_{path.name}, or run the script from a directory without it."
            raise ImportError(f"{path} shadows FiberPilot's package `{name}`. {remedy}")


_check_package_names()

# ruff: noqa: E402
from app.config.schema import Config
from app.errors import CorruptFileError, LabError, MovedError, Stopped
from app.files.export.writers import ExportResult
from app.files.layout import Layout
from app.files.runs.event_log import Cycle, Note, Place
from app.files.runs.imaging_results import PairsResult
from app.files.runs.manifest import CalibrationResult, ControlResult, HoldResult, RecoveryResult, SolveResult
from app.files.runs.reader import RunReader
from app.files.runs.retina_results import RetinaResult
from app.lab import Lab
from app.procedures.diagnostics.results import CheckResult
from app.procedures.events import (
    Corrected,
    Event,
    Exposed,
    Linked,
    Loss,
    Monitor,
    Played,
    Previewed,
    Progress,
    Repeated,
    Replacing,
    RoundFinished,
    Validated,
)
from app.procedures.imaging.results import (
    DenoisedFramesResult,
    DenoiserResult,
    DictionaryResult,
    PatternRecordingResult,
    PriorTrainingResult,
    ReconstructionResult,
)
from app.procedures.results import (
    ConnectionResult,
    CostEstimateResult,
    DemoResult,
    FocusResult,
    LaserResult,
    PlayResult,
    PredictionResult,
    PreviewResult,
    RetinaDemoResult,
    RunSummaryResult,
    ScanResult,
    SnapshotResult,
    VerificationResult,
)
from drivers.types import BenchError

__all__ = ["Config", "Lab", "Layout", "Monitor", "RunReader"]
# Errors
__all__ += ["BenchError", "CorruptFileError", "LabError", "MovedError", "Stopped"]
# Events
__all__ += ["Corrected", "Cycle", "Event", "Exposed", "Linked", "Loss", "Note", "Place", "Played", "Previewed"]
__all__ += ["Progress", "Repeated", "Replacing", "RoundFinished", "Validated"]
# Results of the bench calls
__all__ += ["CheckResult", "ConnectionResult", "LaserResult", "ScanResult", "SnapshotResult"]
# Results of calibration, projection and stored runs
__all__ += ["CalibrationResult", "CostEstimateResult", "PredictionResult", "RecoveryResult", "VerificationResult"]
__all__ += ["ControlResult", "DemoResult", "FocusResult", "HoldResult", "PlayResult", "PreviewResult", "SolveResult"]
__all__ += ["ExportResult", "RunSummaryResult"]
# Results of imaging and of the retina task
__all__ += ["DenoisedFramesResult", "DenoiserResult", "DictionaryResult", "PairsResult", "PatternRecordingResult"]
__all__ += ["PriorTrainingResult", "ReconstructionResult", "RetinaDemoResult", "RetinaResult"]
