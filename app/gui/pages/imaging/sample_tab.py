"""The compressive imaging tab of the Imaging page."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from PyQt6.QtWidgets import QGridLayout, QWidget

from app.files.formats.signals import detect_roles
from app.files.runs.acquisitions import list_acquired_steps
from app.files.runs.manifest import ImageStep
from app.files.targets import FILE_PATTERNS
from app.gui.session import Session, bind_task
from app.gui.widgets import path_input
from app.gui.widgets.charts import Chart
from app.gui.widgets.controls import CollapsibleSection, create_button
from app.gui.widgets.image_view import ImageView
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.layouts import create_column, create_form, create_row, wrap_in_frame
from app.gui.widgets.path_input import PathInput
from app.gui.widgets.text import KeyValuePanel, TextLabel, create_heading
from app.lab import Lab
from app.procedures.events import Event, Previewed
from app.procedures.imaging.options import DEFAULT_PATTERN_COUNT, MAX_PATTERN_COUNT, METHOD_NAMES, MIN_PATTERN_COUNT
from app.procedures.imaging.results import PriorTrainingResult, ReconstructionResult
from app.reporting.plots.image_grid import compute_display_range
from app.reporting.text.imaging import create_held_out_plot, get_image_panels, summarize_image

STACK_FILE_FILTER = "Frames (*.npy *.npz *.mat *.h5 *.hdf5 *.tif *.tiff *.png)"
CHECKPOINT_FILE_FILTER = "Learned by FiberPilot (*.safetensors)"
OUTPUT_FORMATS = {".npz": "NumPy arrays", ".mat": "MATLAB", ".h5": "HDF5", ".png": "A figure"}
METHOD_TOOLTIP = (
    "Sparse Bayes needs no tuning. FISTA suits point sources, and group sparsity extended samples. "
    "Dense plus sparse subtracts a smooth background."
)
HINTS = {
    "emulator": "Illuminate an emulated sample with speckle, and read one integrated signal per pattern.",
    "bench": "Record patterns or calibrate without the sample. Then insert the sample and measure it.",
    "files": "Reconstruct a sample from saved patterns and their signal. You can drop both files here.",
}


class SampleView(QWidget):
    """The reconstructed sample, its uncertainty, a comparison image and the held-out signal plot."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = ImageView("Sample", "Sample transmission, or with the power meter, watts per camera count.")
        tooltip = "Posterior standard deviation. In empty regions it indicates the detection limit."
        self.uncertainty = ImageView("Uncertainty", tooltip, "viridis")
        self.comparison = ImageView("", "The emulator's ground truth, or the subtracted background.")
        self.chart, self.warning_label, grid = Chart(), TextLabel(severity="warning"), QGridLayout()
        for index, widget in enumerate((self.mean, self.uncertainty, self.comparison, self.chart)):
            grid.addWidget(widget, *divmod(index, 2))
            grid.setColumnStretch(index % 2, 1)
            grid.setRowStretch(index // 2, 1)
        self.setLayout(create_column(grid, self.warning_label, stretch=grid))
        self.show_result(None)

    def show_result(self, result: ReconstructionResult | None) -> None:
        """Display `result`, or clear the view if it is None."""
        panels = get_image_panels(result) if result else {}
        titles = [*panels, "", "", ""]
        for view, title in zip((self.mean, self.uncertainty, self.comparison), titles, strict=False):
            levels = compute_display_range(title, panels) if title else None
            suffix = " and over" if view is self.uncertainty else ""
            scale = f"{levels[0]:.3g} to {levels[1]:.3g}{suffix}" if levels else ""
            view.show_image(panels.get(title), scale, levels)
        self.mean.title.set_message("Emulated sample, reconstructed" if result and result.emulated else "Sample")
        self.comparison.title.set_message(titles[2])
        self.chart.show_plot(create_held_out_plot(result))
        self.warning_label.show_message(" ".join(result.warnings) if result else "")


class SampleTab(QWidget):
    """The sidebar of the compressive imaging tab. `view` displays its result."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.view = SampleView()
        self._executor = session.create_executor()
        preferences = session.preferences
        self.result: ReconstructionResult | None = None
        self._listed_state: object = None
        # The session creates a new Run object after each step, which invalidates this cache.
        self._find_acquisitions = lru_cache(1)(list_acquired_steps)
        self.data_source = ChoiceInput({"bench": "The bench", "files": "Saved files"}, "Source of the data.")
        tooltip = "The emulated sample at the distal end of the fiber."
        samples = {"beads": "A dozen beads", "chart": "Resolution chart", "picture": "Image file"}
        self.sample = ChoiceInput(samples, tooltip)
        file_filter = f"Images ({' '.join(FILE_PATTERNS)})"
        self.image_file = PathInput(preferences, "an image", "Scaled to fit the core.", file_filter)
        tooltip = "Number of patterns. More improve the resolution."
        self.pattern_count = NumberInput(MIN_PATTERN_COUNT, MAX_PATTERN_COUNT, 100, tooltip)
        self.pattern_count.set_value_silently(DEFAULT_PATTERN_COUNT)
        tooltip = "Recorded patterns are the run's frames. A calibrated Model predicts any number without acquisition."
        self.pattern_source = ChoiceInput({"auto": "Auto", "recorded": "Recorded", "predicted": "Predicted"}, tooltip)
        tooltip = "The detector behind the sample. Configure the meter under Advanced in Set up."
        self.detector = ChoiceInput({"camera": "Camera, summed", "meter": "Power meter"}, tooltip)
        tooltip = "Camera exposure relative to that for speckle."
        self.exposure = NumberInput(0.001, 10_000, 1, tooltip, unit="×", decimals=3, value=1)
        tooltip = "An (M, H, W) file, or a directory of images."
        self.patterns = PathInput(preferences, "the patterns", tooltip, STACK_FILE_FILTER)
        file_filter = "Signals (*.npy *.npz *.mat *.h5 *.csv *.txt)"
        self.signal = PathInput(preferences, "the signal", "One value per pattern, as an array or text.", file_filter)
        methods = {key: name[0].upper() + name[1:] for key, name in METHOD_NAMES.items()}
        self.method = ChoiceInput(methods, METHOD_TOOLTIP)
        self.prior = PathInput(preferences, "a prior", "A prior learned from similar samples.", CHECKPOINT_FILE_FILTER)
        tooltip = "Exact EM, or covariance-free by conjugate gradients."
        self.solver = ChoiceInput({"auto": "Auto", "exact": "Exact", "cg": "Covariance-free"}, tooltip)
        self.gradient = ChoiceInput({"output": "Output", "network": "Network"}, "Gradient for learning a prior.")
        tooltip = "Remove the sample first. Calibration frames count."
        self.record_button = create_button("Record patterns", tooltip, self._record_patterns)
        self.step, self.title = ChoiceInput({}, "The sample measurements of this run."), create_heading("")
        tooltip = "Reconstruct the selected measurement with the method above."
        reconstruct = partial(session.call_reporting_errors, self._reconstruct_stored)
        self.reconstruct_button = create_button("Solve again", tooltip, reconstruct)
        self.save_button = create_button("Save…", "Save the mean and variance, or a figure.", self._save_result)
        tooltip = "Learn the sample statistics and the noise from this run's measurements with the latest detector."
        self.learn_prior_button = create_button("Learn a prior…", tooltip, self._learn_prior)
        self.metrics_panel = KeyValuePanel()

        rows: dict[str, QWidget] = {"From": self.data_source, "Sample": self.sample, "Image": self.image_file}
        rows |= {"Pattern count": self.pattern_count, "Detector": self.detector, "Patterns": self.patterns}
        self._form = create_form(rows | {"Signal": self.signal, "Method": self.method, "Prior": self.prior})
        rows = {"Patterns": self.pattern_source, "Exposure": self.exposure, "Solver": self.solver}
        advanced = CollapsibleSection(create_form(rows | {"Prior gradient": self.gradient}))
        measurement_buttons = create_row(self.reconstruct_button, self.learn_prior_button)
        self._measurement_section = wrap_in_frame(create_column(self.step, measurement_buttons))
        result_widgets = self._measurement_section, self.title, self.metrics_panel, self.save_button
        self.setLayout(create_column(self._form, advanced, self.record_button, *result_widgets))
        for choice in (self.sample, self.method, self.detector):
            choice.currentIndexChanged.connect(self.refresh)
        self.step.currentIndexChanged.connect(self._show_step)
        session.event_received.connect(self._handle_event)

    @property
    def action_text(self) -> str:
        return "Measure" if self._uses_bench else "Reconstruct"

    @property
    def hint(self) -> str:
        return HINTS["files" if not self._uses_bench else "emulator" if self.session.lab.emulated else "bench"]

    def refresh(self) -> None:
        """Show the inputs that apply to the selected options, and list the current run's measurements."""
        session, uses_bench = self.session, self._uses_bench
        is_emulated = uses_bench and session.lab.emulated
        visibility = {self.sample: is_emulated, self.image_file: is_emulated and self.sample.get_value() == "picture"}
        visibility |= {self.pattern_count: uses_bench, self.detector: uses_bench}
        visibility |= {self.patterns: not uses_bench, self.signal: not uses_bench}
        for widget, is_visible in (visibility | {self.prior: self.method.get_value() == "prior"}).items():
            self._form.setRowVisible(widget, is_visible)
        self.pattern_source.setEnabled(uses_bench)
        self.exposure.setEnabled(uses_bench and self.detector.get_value() == "camera")
        self.record_button.setVisible(uses_bench and not is_emulated)
        self.save_button.setVisible(bool(self.result))
        steps = self._find_acquisitions(session.review.run) if session.review else []
        state = session.run_directory, uses_bench, [step.number for step in steps]
        if not session.active_step and state != self._listed_state:
            self._listed_state = state
            labels = {step.number: _format_step_label(step) for step in steps}
            self.step.set_options(labels, steps[-1].number if steps else None)
            if uses_bench or (self.result and self.result.run):
                self._show_step()
        self._measurement_section.setVisible(uses_bench and bool(steps))
        self.learn_prior_button.setEnabled(sum(bool(step.result and step.result.converged) for step in steps) > 1)

    def handle_dropped_files(self, files: list[str]) -> None:
        """Assign each file to the prior, sample, patterns or signal input, by its suffix and content."""
        for path in map(Path, files):
            suffix = path.suffix.lower()
            if suffix == ".safetensors":
                inputs, choice, key = [self.prior], self.method, "prior"
            elif suffix in (".png", ".jpg", ".jpeg", ".bmp") and self.session.lab.emulated:
                inputs, choice, key = [self.image_file], self.sample, "picture"
                self.data_source.set_value_silently("bench")
            else:
                inputs, choice, key = [getattr(self, role) for role in detect_roles(path)], self.data_source, "files"
            choice.set_value_silently(key)
            for widget in inputs:
                widget.line_edit.setText(str(path))

    def start_action(self) -> None:
        """Measure a sample, or reconstruct one from files. Raises LabError if a required path is empty."""
        lab, run, options = self.session.lab, self.session.run_directory, self._get_solver_options()
        if not self._uses_bench:
            task = partial(lab.image, self.patterns.get_path(), self.signal.get_path(), **options)
            self._start_reconstruction("image", task)
            return
        sample = self.sample.get_value() if lab.emulated else None
        options["sample"] = self.image_file.get_path() if sample == "picture" else sample
        options["source"] = self.pattern_source.get_value()
        options |= {"detector": self.detector.get_value(), "exposure": self.exposure.value()}
        task = partial(lab.measure_sample, run, self.pattern_count.get_optional_int(), **options)
        self._start_reconstruction("sample", task)

    @property
    def _uses_bench(self) -> bool:
        return bool(self.data_source.get_value() == "bench")

    def _get_solver_options(self) -> dict[str, Any]:
        prior = self.prior.get_path() if self.method.get_value() == "prior" else None
        return {"method": self.method.get_value(), "prior": prior, "solver": self.solver.get_value()}

    def _start_reconstruction(self, step: str, task: Callable[..., ReconstructionResult]) -> None:
        def on_success(result: ReconstructionResult) -> None:
            self._executor.cancel_latest("stored")
            self._show_result(result)
            self.session.report_result(result)

        def on_error(error: Exception) -> None:
            self._show_result(self.result)  # Replace any preview.
            suffix = " Any readings are kept: see Solve again." if step == "sample" else ""
            self.session.report_error(error, f"Stopped.{suffix}")

        step_options = {"acquires_frames": step == "sample", "is_pausable": step == "sample"}
        self.session.start_step(step, bind_task(task), on_success, on_error, **step_options)

    def _record_patterns(self) -> None:
        session = self.session
        task = partial(session.lab.record_patterns, session.run_directory, self.pattern_count.get_optional_int())
        session.start_acquisition("patterns", task, session.report_result)

    def _reconstruct_stored(self) -> None:
        task = partial(self.session.lab.image_again, self.session.run_directory, step=self.step.get_value())
        self._start_reconstruction("image", partial(task, **self._get_solver_options()))

    def _learn_prior(self) -> None:
        session, gradient = self.session, self.gradient.get_value()
        if not (file := path_input.prompt_save_path(self, session.preferences, "prior", {".safetensors": "A prior"})):
            return

        learn = bind_task(session.lab.learn_prior, file, session.run_directory, gradient=gradient, overwrite=True)

        def on_success(result: PriorTrainingResult) -> None:
            self.prior.line_edit.setText(str(result.file))
            self.method.set_value_silently("prior" if result.converged else self.method.get_value())
            session.report_result(result)

        session.start_step("prior", learn, on_success)

    def _save_result(self) -> None:
        session, result = self.session, self.result
        if result and (file := path_input.prompt_save_path(self, session.preferences, "image", OUTPUT_FORMATS)):
            session.start_export(file, partial(Lab.save_image, result, file, True))

    def _show_step(self) -> None:
        """Load and display the stored image of the selected measurement, if it has one."""
        review, number = self.session.review, self.step.get_value()
        steps = self._find_acquisitions(review.run) if review else []
        if review and self._uses_bench and any(step.number == number and step.result for step in steps):
            task = partial(Lab.stored_image, review.directory, number)
            self._executor.submit_latest("stored", task, self._show_result, self.session.report_error)
        else:
            self._executor.cancel_latest("stored")
            self._show_result(None)

    def _show_result(self, result: ReconstructionResult | None) -> None:
        self.result = result
        self.view.show_result(result)
        title = "" if not result else f"Result of step {result.step}" if result.step else "Result from files"
        self.title.set_message(title)
        metrics = summarize_image(result) if result else {}
        self.metrics_panel.show_rows({name: value for name, value in metrics.items() if value})
        self.session.changed.emit()

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, Previewed):
            self.view.show_result(None)
            self.view.mean.show_image(event.picture, f"FISTA preview from {event.patterns:,} patterns")


def _format_step_label(step: ImageStep) -> str:
    detector = ", meter" if step.detector == "meter" else ""
    status = f"{step.result.patterns:,} patterns" if step.result else "no image"
    return f"Step {step.number}: {step.sample or step.started[11:16]}{detector}, {status}"
