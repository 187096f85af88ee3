"""The Calibrate page: fits the Model to random-mask speckle, or imports a recording or a transmission matrix."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QFileDialog, QLineEdit

from app.config.model_registry import MODEL_SELECTION_ADVICE, MODELS
from app.errors import USER_FACING_ERRORS
from app.files.runs.history import TrainingHistory, create_calibration_plots
from app.files.runs.manifest import CalibrationResult, CalibrationStep
from app.gui.page import REDRAW_INTERVAL_MS, Page
from app.gui.pages.calibrate.import_form import ImportForm
from app.gui.pages.calibrate.latent_charts import LatentCharts
from app.gui.session import Session
from app.gui.theme import Severity
from app.gui.widgets import layouts
from app.gui.widgets.charts import ChartGrid
from app.gui.widgets.controls import CollapsibleSection, create_button, create_single_shot_timer
from app.gui.widgets.image_view import ImageView, get_camera_title
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.path_input import parse_path
from app.gui.widgets.text import KeyValuePanel, TextLabel, create_heading, with_tooltip
from app.procedures.acquisition.history_recorder import append_event
from app.procedures.events import Event, Exposed
from app.procedures.results import CostEstimateResult
from app.reporting.text.results import describe_estimate

STEPS = ("calibrate", "refit", "import")
SOURCES = {"bench": "The bench", "recording": "Import a recording", "matrix": "Import a matrix"}
SUGGESTED_TOTAL_FACTOR = 1.3  # suggested frame total, relative to that of a calibrated run


class SpeckleComparison:
    """Predicted and measured speckle of a held-out mask, and the per-pixel correlation map."""

    def __init__(self) -> None:
        self.predicted = ImageView("Predicted", "The Model's predicted speckle for a held-out mask.")
        self.measured = ImageView("Measured", "Measured speckle for the same mask, binned to the Model's grid.")
        tooltip = "Per-pixel correlation of predicted and measured intensity over the held-out frames."
        self.quality = ImageView("Quality map", tooltip, "viridis")
        self.widgets = self.predicted, self.measured, self.quality

    def show_history(self, history: TrainingHistory, is_emulated: bool) -> None:
        """Display the latest speckle comparison in `history`."""
        self.measured.title.set_message("Measured (emulator)" if is_emulated else "Measured")
        if not (speckle := history.speckle):
            for view in self.widgets:
                view.show_image(None, "none stored" if history.held_out else "after the first fit")
        elif speckle.quality is not self.quality.image:
            levels = 0, max(float(speckle.measured.max()), 1e-30)
            self.predicted.show_image(speckle.predicted, "held-out mask", levels)
            self.measured.show_image(speckle.measured, "same mask", levels)
            self.quality.show_image(speckle.quality, "0.5 (dark) to 1 (yellow)", (0.5, 1))


class CalibratePage(Page):
    """Starts, resumes, extends, refits or imports a calibration, with a cost estimate and live plots."""

    NAME = "Calibrate"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.history, self._executor = TrainingHistory(), session.create_executor()
        self._stored_frame_count = 0  # frames stored in the run, according to the latest estimate
        self._estimate_request: object = None  # inputs of the latest estimate
        tooltip = "Acquire or import data, and fit the Model."
        self.action = create_button("Calibrate", tooltip, self._start_action, is_primary=True)
        tooltip = "Acquire speckle on the bench, or import a recording or a transmission matrix."
        self.source = ChoiceInput(SOURCES, tooltip)
        self.import_form = ImportForm(session.preferences)
        self.directory_input = with_tooltip(QLineEdit(), "Stores frames, the Model and masks. Created when you start.")
        self.browse_button = create_button("…", "Choose an empty directory or an existing run.", self._choose_directory)
        tooltip = "Total frames, including those already stored. Auto continues until the fit stops improving."
        self.frames = NumberInput(0, 1e6, 100, tooltip, unit="frames", none_text="Auto")
        self.model = ChoiceInput({key: spec.name for key, spec in MODELS.items()}, MODEL_SELECTION_ADVICE)
        tooltip = "SLM modulation. Selectable for the dense VAE in a new run."
        self.modulation = ChoiceInput({"phase": "phase", "amplitude": "amplitude"}, tooltip)
        self.refit_button = create_button("Refit", "Refit the selected Model to the stored frames.", self._start_refit)
        self.estimate, self.warning_label = KeyValuePanel(), TextLabel(severity="plain")
        self.charts, self.speckle = ChartGrid(create_calibration_plots(self.history)), SpeckleComparison()
        self.live_view, self.latent_charts = ImageView("", "The latest camera frame."), LatentCharts()

        total_form = layouts.create_form({"Total": self.frames})
        cost_widgets = create_heading("Estimated cost"), self.estimate, self.warning_label
        self._bench_form = layouts.wrap_in_frame(layouts.create_column(total_form, *cost_widgets))
        model_rows = {"Model": self.model, "Modulation": self.modulation}
        self._model_form = CollapsibleSection(layouts.create_form(model_rows), self.refit_button)
        self.structure = TextLabel(severity="plain")
        sidebar = layouts.create_column(
            create_heading("Run directory"),
            layouts.create_row(self.directory_input, self.browse_button, stretch=self.directory_input),
            layouts.create_form({"Source": self.source}),
            self.import_form,
            self._bench_form,
            self._model_form,
            self.structure,
            None,
        )
        images = layouts.create_equal_width_row(self.live_view, *self.speckle.widgets)
        sizes = {self.charts: 280, images: 280, self.latent_charts.widget: 280}
        content = layouts.create_splitter(Qt.Orientation.Vertical, sizes)
        hint = "Learn the fiber's transmission matrix from the speckle of random masks, or import it."
        self.build_layout(hint, sidebar, content)
        self._redraw_timer = create_single_shot_timer(self, REDRAW_INTERVAL_MS, self._draw_history)
        self.directory_input.editingFinished.connect(self._open_entered_directory)
        self.frames.valueChanged.connect(self.refresh)
        self.source.currentIndexChanged.connect(self.refresh)
        self.modulation.currentIndexChanged.connect(self.refresh)
        self.model.currentIndexChanged.connect(self._suggest_total)
        session.event_received.connect(self._handle_event)
        session.run_opened.connect(self._handle_run_opened)
        self._handle_run_opened()

    def get_status(self) -> tuple[str, Severity]:
        if self.session.active_step in STEPS:
            return "paused" if self.session.is_paused else "calibrating", "plain"
        if self.session.is_model_stale:
            return "fiber has moved", "warning"
        if calibration := self.session.calibration:
            origin = "imported matrix" if calibration.source == "matrix" else f"{calibration.frames:,} frames"
            return (origin, "good") if calibration.converged else ("did not converge", "warning")
        steps = self.session.review.run.list_steps(CalibrationStep) if self.session.review else []
        is_started = any(not step.only_patterns for step in steps)
        return ("unfinished", "warning") if is_started else ("not calibrated", "plain")

    def refresh(self) -> None:
        session, is_busy = self.session, bool(self.session.active_step)
        record = session.bench_record
        steps = session.review.run.list_steps(CalibrationStep) if session.review else []
        total, calibration = self.frames.get_optional_int(), self.session.calibration
        stored_count = max(self._stored_frame_count, calibration.frames) if calibration else 0
        imported = session.review.manifest.imported if session.review else None
        is_import = self.source.get_value() != "bench"
        if session.active_step in STEPS:
            self.action.setText("Importing…" if session.active_step == "import" else "Calibrating…")
        elif is_import:
            self.action.setText("Import")
        elif record and steps and not steps[-1].result and not steps[-1].only_patterns:
            self.action.setText("Resume")
        elif calibration and total and calibration.model == self.model.get_value() and total > stored_count:
            self.action.setText(f"Add {total - stored_count:,} frames")
        else:
            self.action.setText("Calibrate")
        inputs = self.directory_input, self.browse_button, self.frames, self.model, self.source, self.import_form
        for widget in (self.action, *inputs):
            widget.setEnabled(not is_busy)
        self.import_form.select_source(self.source.get_value() == "matrix")
        self.import_form.setVisible(is_import)
        self._bench_form.setVisible(not is_import)
        self._model_form.setVisible(not is_import or bool(imported and imported.source == "recording"))
        self._model_form.toggle_button.setText("Model" if is_import else "Advanced")
        self.structure.set_message((calibration and calibration.structure) or "")
        self.refit_button.setEnabled(bool(record) and not (imported and imported.source == "matrix") and not is_busy)
        supports_amplitude = MODELS[self.model.get_value()].supports_amplitude
        is_modulation_editable = session.lab.config.bench.driver != "function" and supports_amplitude and not record
        if not is_modulation_editable:
            self.modulation.set_value_silently(session.modulation)
        self.modulation.setEnabled(is_modulation_editable and not is_busy)
        self.live_view.title.set_message(get_camera_title(session.lab.emulated and not is_import))
        if self.isVisible():
            self._draw_history()
            if not is_import:
                self._request_estimate()

    def _handle_run_opened(self) -> None:
        review, path, cwd = self.session.review, self.session.run_directory, Path.cwd()
        self.directory_input.setText(str(path.relative_to(cwd) if path.is_relative_to(cwd) else path))
        self.model.set_value_silently((review and review.run.get_model_name()) or self.session.lab.config.model.kind)
        if review:
            self.source.set_value_silently(review.manifest.imported.source if review.manifest.imported else "bench")
        self.history, self._stored_frame_count = TrainingHistory(), 0
        self.live_view.show_image(None)
        self._load_history()
        self._load_latent_trace()
        self.frames.set_value_silently(None)
        self._suggest_total()

    def _load_history(self) -> None:
        self._executor.cancel_latest("history")
        if review := self.session.review:
            self._executor.submit_latest("history", review.read_calibration_history, self._show_history)

    def _load_latent_trace(self) -> None:
        self._executor.cancel_latest("latent")
        if review := self.session.review:
            self._executor.submit_latest("latent", review.read_latent_trace, self.latent_charts.show_trace)
        else:
            self.latent_charts.show_trace(None)

    def _show_history(self, history: TrainingHistory) -> None:
        self.history = history
        self._draw_history()

    def _suggest_total(self) -> None:
        """Propose a larger frame total if the run is calibrated with the selected Model."""
        if (calibration := self.session.calibration) and calibration.model == self.model.get_value():
            total = max(SUGGESTED_TOTAL_FACTOR * calibration.frames, calibration.frames + 50)
            self.frames.set_value_silently(10 * math.ceil(total / 10))
        elif calibration:
            self.frames.set_value_silently(None)
        self.refresh()

    def _choose_directory(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Choose an empty directory or a run"):
            self.directory_input.setText(directory)
            self._open_entered_directory()

    def _open_entered_directory(self) -> bool:
        """Make the entered directory the current run. Return False and revert the input if that fails."""
        directory, total = parse_path(self.directory_input), self.frames.get_optional_int()
        try:
            if directory and directory.absolute() != self.session.run_directory:
                was_new = not self.session.review
                self.session.open_run(directory)
                if was_new and not self.session.review:
                    self.frames.setValue(total or 0)
        except (*USER_FACING_ERRORS, ValueError) as error:
            self.session.report_error(error)
            directory = None
        if not directory:
            self.directory_input.setText(str(self.session.run_directory))
        return bool(directory)

    def _request_estimate(self) -> None:
        session, choices = self.session, {"model": self.model.get_value(), "inputs": self.modulation.get_value()}
        lab, total = session.lab, self.frames.get_optional_int()
        lab_state = lab.config, id(lab.checked), lab.config_error
        request = session.run_directory, total, choices, session.review, lab_state
        if not session.active_step and request != self._estimate_request:
            self._estimate_request = request
            task = session.wrap_after_torch_import(partial(lab.estimate, session.run_directory, total, **choices))
            self._executor.submit_latest("estimate", task, self._show_estimate, self._handle_estimate_error)

    def _show_estimate(self, estimate: CostEstimateResult) -> None:
        self.estimate.show_rows(describe_estimate(estimate))
        caveats = ["Approximate until you run Check."] if estimate.rough else []
        message = " ".join(estimate.warnings + caveats)
        self.warning_label.set_message(message, "warning" if estimate.warnings else "plain")
        self._stored_frame_count = estimate.frames - estimate.new_frames
        self.refresh()

    def _handle_estimate_error(self, error: Exception) -> None:
        self.estimate.show_rows({})
        self.warning_label.set_message(str(error), "warning")

    def _start_action(self) -> None:
        if self.source.get_value() == "bench":
            self._start_calibration()
        elif self._open_entered_directory():
            self.session.call_reporting_errors(self._start_import)

    def _start_import(self) -> None:
        self._start_fit("import", self.import_form.build_import(self.session.lab, self.session.run_directory))

    def _start_calibration(self) -> None:
        if self._open_entered_directory():
            lab, choices = self.session.lab, {"model": self.model.get_value(), "inputs": self.modulation.get_value()}
            task = partial(lab.calibrate, self.session.run_directory, self.frames.get_optional_int(), **choices)
            self._prepare_history()
            self.session.start_acquisition("calibrate", task, self._handle_result, self._handle_error)

    def _start_refit(self) -> None:
        task = partial(self.session.lab.refit, self.session.run_directory, model=self.model.get_value())
        self._start_fit("refit", task)

    def _start_fit(self, step: str, task: Callable[..., CalibrationResult]) -> None:
        """Start a `step` that acquires no frames. `task` takes the keyword `monitor`."""
        self._prepare_history()
        self.session.start_step(
            step, lambda monitor: task(monitor=monitor), self._handle_result, self._handle_error, is_pausable=True
        )

    def _prepare_history(self) -> None:
        """Cancel any pending history load, and clear the history unless the step continues the same Model."""
        self._executor.cancel_latest("history")
        if not self.session.review or self.session.review.run.get_model_name() != self.model.get_value():
            self.history = TrainingHistory()

    def _handle_result(self, result: CalibrationResult) -> None:
        self.session.report_result(result, "Control" if self.session.targets else "Targets")
        self._load_latent_trace()
        if result.kept and result.probes:
            self._suggest_total()
        self._update_live_caption()

    def _handle_error(self, error: Exception) -> None:
        self.session.report_error(error)
        self._update_live_caption()

    def _update_live_caption(self) -> None:
        self.live_view.caption.set_message("last frame" if self.live_view.image is not None else "")

    def _handle_event(self, event: Event) -> None:
        if self.session.active_step not in STEPS:
            return
        append_event(self.history, event)
        if isinstance(event, Exposed) and self.isVisible():
            self.live_view.show_image(event.frame, f"live, frame {event.frames:,}")
        if not self._redraw_timer.isActive():
            self._redraw_timer.start()

    def _draw_history(self) -> None:
        if self.isVisible():
            self.charts.show_plots(create_calibration_plots(self.history))
            self.speckle.show_history(self.history, self.session.is_emulated and self.source.get_value() == "bench")
