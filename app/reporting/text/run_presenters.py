"""How each type of run appears in summaries, reports and export results."""

from typing import TYPE_CHECKING, Any, Protocol

from app.config.model_registry import MODELS
from app.files.runs.acquisitions import list_acquired_steps
from app.files.runs.manifest import HoldResult, ImageStep, SolveResult, SolveStep
from app.files.runs.reader import RunReader
from app.files.runs.retina_reader import RetinaStepReader
from app.files.runs.validity import find_model_staleness, get_latest_validation
from app.procedures.diagnostics.results import format_duration
from app.procedures.messages import describe_retina_system, list_retina_warnings
from app.reporting.plots.report_panels import draw_movies, draw_targets
from app.reporting.text.plurals import format_count
from app.reporting.text.retina import format_retina_headline, summarize_retina

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

RETINA_BANNERS = {
    "emulator": "EMULATED: no retina was measured",
    "proxy": "FITTED PROXY: no reduced movie was shown to a retina",
}


class RunPresenter(Protocol):
    """Presents one step of a run. Callers use this interface, and never test the type of the run."""

    banner: str  # the title that marks figures as not measured, or ""
    caveat: str  # the report's footnote
    empty_remedy: str  # what to do if there is nothing to plot, or ""

    def summarize_step(self) -> dict[str, str]:
        """Return the main results by label. The labels are keys of `show --json`, and must not change."""

    def format_headline(self) -> str:
        """Return a one-line summary, for lists of runs."""

    def draw_images(self, figure: "SubFigure") -> list[str]:
        """Draw the report's example images into `figure`, and return the warnings of their step."""

    def get_export_fields(self) -> dict[str, Any]:
        """Return the fields of an ExportResult that describe the step."""


def create_presenter(reader: RunReader, step_number: int | None = None) -> RunPresenter:
    """Return the presenter of the step `step_number`, or of the latest step with results if it is None."""
    if reader.retina_steps:
        return RetinaPresenter(reader.retina(step_number))
    return EmptyRetinaPresenter() if reader.run.is_retina else FiberPresenter(reader, step_number)


class FiberPresenter:
    """Presents a fiber run: its calibration, a control or solve step, and its latest hold and image."""

    def __init__(self, reader: RunReader, step_number: int | None) -> None:
        self._reader, self._step_number = reader, step_number
        self.banner = "EMULATED: no light was measured" if reader.is_emulated else ""
        self.caveat = "Dashed curves are predicted, not measured."
        self.empty_remedy = "" if reader.calibration else "Calibrate first."

    def summarize_step(self) -> dict[str, str]:
        reader, run, number = self._reader, self._reader.run, self._step_number
        bench, imported, calibration = reader.manifest.bench, reader.manifest.imported, reader.calibration
        control_number, control = reader.resolve_control_number(number), reader.find_control_result(number)
        state = state_step.state if (state_step := run.find_current_state_step()) else None
        hold = reader.hold_steps[-1].result if reader.hold_steps else None
        images = [step.result for step in run.list_steps(ImageStep) if step.result]
        link = run.link_step.result if run.link_step else None
        solve_steps = [step for step in run.list_steps(SolveStep) if step.result and number in (None, step.number)]
        solve = solve_steps[-1].result if solve_steps else None
        validation = get_latest_validation(run)
        summary = {
            "Bench": "EMULATED" if reader.is_emulated else "none yet" if run.needs_link else bench and "real",
            "Inputs": bench and f"{bench.input_shape[0]} × {bench.input_shape[1]}, {bench.renderer.modulation}",
            "Model": calibration and MODELS[calibration.model].name + _flag_convergence(calibration.converged),
            "Modes": calibration and f"about {calibration.modes:,}",
            "Calibration frames": calibration
            and calibration.frames
            and f"{calibration.frames:,} ({calibration.frames_per_input:.2f} per input)",
            "Held-out correlation": calibration and calibration.probes and f"{calibration.held_out_correlation:.3f}",
            "Repeatability": calibration and calibration.repeatability and f"{calibration.repeatability:.3f}",
            "Imported": imported and imported.source,
            "Match with the bench": link and f"{link.measured_correlation:.3f}",
            "Targets": control
            and f"{control.targets:,}, in step {control_number}{_flag_convergence(control.converged)}",
            "Best round": control
            and f"{control.round} of {len(control.rounds)}{', interrupted' if control.interruption_warnings else ''}",
            "Measured r": control and f"{control.measured_correlation:.3f}",
            "Measured r, held out": control and control.held_out_correlation and f"{control.held_out_correlation:.3f}",
            "Predicted r": control and f"{control.predicted_correlation:.3f}",
            "Light on target": control and f"{control.light_share:.0%}",
            "Solved targets": solve and f"{solve.targets:,}, in step {solve_steps[-1].number}",
            "Their predicted r": solve and f"{solve.predicted_correlation:.3f}, not measured",
            "Fiber": validation and f"{validation.status}, likeness {validation.likeness:.2f}",
            "Masks": self._list_staleness_warnings() and "out of date",
            "Shapes learned": state and len(state.shapes),
            "Since the fiber moved": state and f"held out {1 - state.error:.3f}",
            "Latest hold": hold and f"{format_duration(hold.duration_s)}, {_describe_hold_outcome(hold)}",
            "Its measured r": hold and f"{hold.measured_correlation:.3f}, lowest {hold.lowest_correlation:.3f}",
            "Its uptime": hold and hold.uptime is not None and f"{hold.uptime:.1%}",
            "Samples imaged": images
            and f"{len(images)}; the latest has a held-out residual of {images[-1].held_out_residual:.2f}",
        }
        return {label: str(value or "") for label, value in summary.items()}

    def format_headline(self) -> str:
        reader, imported = self._reader, self._reader.manifest.imported
        calibration, control = reader.calibration, reader.find_control_result(self._step_number)
        sample_count = len(list_acquired_steps(reader.run))
        latest = reader.mask_steps[-1].result if reader.mask_steps else None
        parts = [
            reader.is_emulated and "emulated",
            imported and f"imported {imported.source}",
            calibration and calibration.frames and f"{calibration.frames:,} frames",
            not calibration and not sample_count and "no Model",
            find_model_staleness(reader.run) and "fiber has moved",
            sample_count and f"{format_count(sample_count, 'sample')} imaged",
            control and f"measured r {control.measured_correlation:.3f}",
            isinstance(latest, SolveResult) and f"predicted r {latest.predicted_correlation:.3f}",
        ]
        return ", ".join(part for part in parts if part)

    def draw_images(self, figure: "SubFigure") -> list[str]:
        if not self._reader.mask_steps:
            return []
        step, result = self._reader.get_mask_step(self._step_number or self._reader.mask_steps[-1].number)
        draw_targets(self._reader, step.number, figure)
        return [f"in step {step.number}: {warning}" for warning in result.warnings] + self._list_staleness_warnings()

    def get_export_fields(self) -> dict[str, Any]:
        reader = self._reader
        result = reader.find_control_result(self._step_number) or reader.calibration
        step_number = reader.resolve_control_number(self._step_number)
        warnings = [*reader.run.corruption_warnings.values(), *self._list_staleness_warnings()]
        return {"step": step_number, "converged": bool(result and result.converged), "warnings": warnings}

    def _list_staleness_warnings(self) -> list[str]:
        """Return a warning if the fiber has moved since the step's masks were computed."""
        steps = [step for step in self._reader.mask_steps if self._step_number in (None, step.number)]
        return [staleness] if steps and (staleness := self._reader.find_mask_staleness(steps[-1])) else []


class RetinaPresenter:
    """Presents a retina step that finished a round."""

    def __init__(self, retina: RetinaStepReader) -> None:
        self._retina, self._result = retina, retina.result
        self.banner, self.caveat = RETINA_BANNERS[retina.result.system], describe_retina_system(retina.result)
        self.empty_remedy = ""

    def summarize_step(self) -> dict[str, str]:
        return summarize_retina(self._result, self._retina.step.number)

    def format_headline(self) -> str:
        return format_retina_headline(self._result)

    def draw_images(self, figure: "SubFigure") -> list[str]:
        draw_movies(self._retina, figure)
        return list_retina_warnings(self._result)

    def get_export_fields(self) -> dict[str, Any]:
        step, warnings = self._retina.step, list_retina_warnings(self._result)
        return {"step": step.number, "caveat": self.caveat, "warnings": warnings, "converged": self._result.converged}


class EmptyRetinaPresenter:
    """Presents a retina run in which no step finished a round."""

    banner, caveat, empty_remedy = RETINA_BANNERS["emulator"], "", ""

    def summarize_step(self) -> dict[str, str]:
        return {"System": "a retina, with no finished round"}

    def format_headline(self) -> str:
        return "retina, no finished round"

    def draw_images(self, figure: "SubFigure") -> list[str]:
        return []

    def get_export_fields(self) -> dict[str, Any]:
        return {"converged": False}


def _flag_convergence(has_converged: bool) -> str:
    return "" if has_converged else ", not converged"


def _describe_hold_outcome(hold: HoldResult) -> str:
    if hold.ended == "interrupted":
        return "interrupted"
    return format_count(hold.alarms, "alarm") if hold.converged else "ended in alarm"
