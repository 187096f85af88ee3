"""The Export page: writes a run's results in formats for other programs."""

from functools import partial
from pathlib import Path

from PyQt6.QtCore import QUrl
from PyQt6.QtGui import QDesktopServices
from PyQt6.QtWidgets import QLineEdit, QPlainTextEdit

from app.config.model_registry import MODELS
from app.errors import MovedError, Stopped
from app.files.export.writers import ExportResult, WouldOverwriteError
from app.gui.page import Page
from app.gui.pages.control.page import get_step_labels
from app.gui.session import Session, bind_task
from app.gui.theme import Severity
from app.gui.widgets import controls
from app.gui.widgets.controls import create_button, create_checkbox
from app.gui.widgets.inputs import ChoiceInput
from app.gui.widgets.layouts import create_column, create_form, create_row, wrap_in_frame
from app.gui.widgets.path_input import parse_path, prompt_export_directory
from app.gui.widgets.text import TextLabel, create_heading, with_tooltip
from app.lab import Lab
from app.reporting.text.plurals import format_count
from app.reporting.text.results import list_export_warnings

ARRAY_FORMATS = {"npy": "NumPy, .npy", "mat": "MATLAB, .mat", "h5": "HDF5, .h5"}
PANEL_FORMATS = {"png": "Panel-ready: PNG", "bmp": "Panel-ready: BMP", "csv": "Panel-ready: Santec CSV"}
MASK_FORMATS = {key: f"Radians: {name}" for key, name in ARRAY_FORMATS.items()} | PANEL_FORMATS
EXPORT_TYPES = {
    "masks": (
        "Masks",
        "The best round's masks, in target order. Panel-ready images are exactly what the SLM displayed. "
        "masks.json maps them to the targets, and lists the corrections that they include.",
    ),
    "matrix": ("Transmission matrix", "Complex, from macropixels to camera pixels. matrix.json describes its use."),
    "plots": ("Plots", "Each curve and the quality map, as PNG and as CSV."),
    "report": ("Report", "A one-page A4 PDF with metrics, plots, example targets and your notes."),
}
HINT = "Export results for other programs. Existing files are replaced only after confirmation."
MAX_LISTED_FILES = 14


class ExportPage(Page):
    """Runs one `Lab.export` job for each selected export type, in sequence."""

    NAME = "Export"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._listed_steps: object = None
        self._is_exported, self._output_directory = False, Path()
        self._jobs: list[partial[ExportResult]] = []
        self._results: list[ExportResult] = []
        self._skipped: list[str] = []
        self.action = create_button("Export", "Write the selected items.", self._start_export, is_primary=True)
        self.checkboxes = {
            export_type: create_checkbox(title, description, checked=export_type in ("masks", "report"))
            for export_type, (title, description) in EXPORT_TYPES.items()
        }
        self.formats = {"masks": ChoiceInput(MASK_FORMATS, "One array, or one image per mask.")}
        self.formats["matrix"] = ChoiceInput(ARRAY_FORMATS, "File format.")
        self.step = ChoiceInput({}, "The projection or solve step to export.")
        self.directory_input = with_tooltip(QLineEdit(), "Created if it does not exist.")
        self.browse_button = create_button("…", "Choose the directory.", self._choose_directory)
        tooltip = "Open it in the file manager."
        self.open_directory_button = create_button("Open directory", tooltip, self._open_directory)
        self.file_list = QPlainTextEdit()
        self.file_list.setReadOnly(True)
        self.file_list.setTabChangesFocus(True)
        self.file_list.setPlaceholderText("No files exported.")

        cards = []
        for export_type, checkbox in self.checkboxes.items():
            checkbox.toggled.connect(self.refresh)
            if (choice := self.formats.get(export_type)) is not None:
                choice.setMinimumWidth(210)
            header = create_row(checkbox, None, *([choice] if choice is not None else []))
            description = TextLabel(EXPORT_TYPES[export_type][1], severity="plain")
            cards.append(wrap_in_frame(create_column(header, description), is_card=True))
        directory_layout = create_row(self.directory_input, self.browse_button, stretch=self.directory_input)
        directory_row = with_tooltip(wrap_in_frame(directory_layout), "Output directory.")
        sidebar = create_column(create_form({"Directory": directory_row, "Projection": self.step}), *cards, None)
        footer = create_row(None, self.open_directory_button)
        content = create_column(create_heading("Exported files"), self.file_list, footer, stretch=self.file_list)
        self.build_layout(HINT, sidebar, wrap_in_frame(content), 600)
        session.run_opened.connect(self._handle_run_opened)
        self._handle_run_opened()

    def get_status(self) -> tuple[str, Severity]:
        return ("exported", "good") if self._is_exported else ("not exported", "plain")

    def refresh(self) -> None:
        session, review = self.session, self.session.review
        calibration, steps = session.calibration, get_step_labels(review)
        if (session.run_directory, steps) != self._listed_steps:
            self._listed_steps, self._is_exported = (session.run_directory, steps), False
            self.step.set_options(steps)
        has_matrix = calibration and not MODELS[calibration.model].has_own_actor
        is_available = {"masks": steps, "matrix": has_matrix, "plots": calibration, "report": calibration}
        for export_type, widget in [*self.checkboxes.items(), *self.formats.items()]:
            widget.setEnabled(bool(is_available[export_type]))
        self.step.setEnabled(bool(steps))
        self.action.setEnabled(bool(self._get_selected_types()) and not session.active_step)
        warning = "There are no masks until you project or solve." if calibration else "Calibrate or open a run."
        self.hint.set_message(HINT if steps else warning, "plain" if steps else "warning")
        self.open_directory_button.setEnabled(bool(self.file_list.toPlainText()))

    def _handle_run_opened(self) -> None:
        self.directory_input.setText(str(Path("exports", self.session.run_directory.name)))
        self.file_list.clear()

    def _get_selected_types(self) -> list[str]:
        return [name for name, checkbox in self.checkboxes.items() if checkbox.isChecked() and checkbox.isEnabled()]

    def _choose_directory(self) -> None:
        if directory := prompt_export_directory(self, self.session.preferences):
            self.directory_input.setText(directory)

    def _open_directory(self) -> None:
        QDesktopServices.openUrl(QUrl.fromLocalFile(str(self._output_directory)))

    def _start_export(self) -> None:
        if not (directory := parse_path(self.directory_input)):
            self.session.show_notice("Enter an output directory.", "error")
            return
        self._output_directory, self._results, self._skipped = directory.absolute(), [], []
        formats = {export_type: choice.get_value() for export_type, choice in self.formats.items()}
        export = partial(Lab.export, self.session.run_directory, self._output_directory, step=self.step.get_value())
        self._jobs = [partial(export, formats.get(name, ""), what=name) for name in self._get_selected_types()]
        self.file_list.clear()
        self._start_next_job()

    def _start_next_job(self) -> None:
        """Start the next queued export, or report the totals if none remains."""
        if self._jobs:
            self.session.start_step("export", bind_task(self._jobs[0]), self._handle_job_result, self._handle_job_error)
        elif self._results:
            self._is_exported, count = not self._skipped, sum(len(result.files) for result in self._results)
            lines = [f"Wrote {format_count(count, 'file')} to {self._output_directory}."]
            lines += [f"The {name} export was skipped, and its earlier files are unchanged." for name in self._skipped]
            if any(result.measured is False for result in self._results):
                lines[0] += " The masks' scores are predicted, not measured."
            warnings = [warning for result in self._results for warning in list_export_warnings(result)]
            lines += [f"Warning: {warning}" for warning in dict.fromkeys(warnings)]
            self.session.show_notice(" ".join(lines), "warning" if len(lines) > 1 else "good")

    def _handle_job_result(self, result: ExportResult) -> None:
        self._results.append(result)
        files = result.files if len(result.files) <= MAX_LISTED_FILES else [*result.files[:3], "…", *result.files[-2:]]
        self.file_list.appendPlainText("\n".join(files))
        self._jobs.pop(0)
        if self.session.is_stop_requested and self._jobs:
            self.session.report_error(Stopped())
        else:
            self._start_next_job()

    def _handle_job_error(self, error: Exception) -> None:
        """Offer to override or skip if the output exists or the Model is stale. Report any other `error`."""
        export_type = self._jobs[0].keywords["what"]
        if isinstance(error, WouldOverwriteError):
            question, confirm_label, option = f"{error.description} Replace the {export_type}?", "Replace", "overwrite"
        elif isinstance(error, MovedError):
            question = f"{error}\n\nExport the {export_type} anyway?"
            confirm_label, option = "Export anyway", "allow_stale"
        else:
            self.session.report_error(error)
            return
        answer = controls.ask_question(self, question, confirm_label, "Skip")
        if answer == "Skip":
            self._skipped.append(export_type)
            self._jobs.pop(0)
        elif answer:
            self._jobs[0] = partial(self._jobs[0], **{option: True})
        if answer:
            self._start_next_job()
