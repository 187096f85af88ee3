"""The Runs page: plots, metrics and notes of stored runs, and comparison of two. It needs no bench."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QHeaderView, QListWidget, QListWidgetItem, QTableWidget, QTableWidgetItem, QTabWidget

from app.errors import USER_FACING_ERRORS
from app.files.runs.history import EMPTY_FIBER_PLOTS, TrainingHistory
from app.files.runs.index import is_run_directory
from app.files.runs.plot_data import Plot, overlay_plots
from app.gui.page import Page
from app.gui.pages.calibrate.page import SpeckleComparison
from app.gui.pages.runs.notes_editor import NotesEditor
from app.gui.session import Session
from app.gui.status_bars import REOPEN_TOOLTIP, prompt_and_open_run
from app.gui.theme import Severity
from app.gui.widgets.charts import ChartGrid
from app.gui.widgets.controls import create_button
from app.gui.widgets.inputs import ChoiceInput
from app.gui.widgets.layouts import create_column, create_equal_width_row, create_form, wrap_in_frame
from app.gui.widgets.text import TextLabel, create_heading, format_tooltip, with_tooltip
from app.lab import Lab
from app.reporting.text.run_summary import format_run_headline, list_summary_labels, summarize_run

MAX_LISTED_RUNS = 500
INCOMPATIBLE_RUNS_TEXT = "Fiber and retina plots cannot be overlaid, so only the first run is plotted."
NO_CURVES_TEXT = "Some plots are empty: an older version or a killed step stored no curves, or the file is corrupt."


@dataclass(frozen=True)
class _RunData:
    """The data of one run that the page displays, loaded on a background thread."""

    metadata: dict[str, str]
    notes: str
    plots: list[Plot]
    history: TrainingHistory
    is_emulated: bool


def _load_run(directory: Path) -> _RunData:
    review = Lab.open(directory)
    metadata = summarize_run(review)
    notes = metadata.pop("Notes")
    return _RunData(metadata, notes, review.plots(), review.read_calibration_history(), review.is_emulated)


def _find_runs(recent: list[Path]) -> dict[Path, str]:
    """Return headlines by directory: the `recent` runs that exist, then others under runs/, newest first."""
    directories = filter(is_run_directory, Path("runs").absolute().glob("*/"))
    others = sorted(directories, key=lambda path: -path.stat().st_mtime)
    headlines = {}
    for directory in [*recent, *others[:MAX_LISTED_RUNS]]:
        if directory not in headlines and is_run_directory(directory):
            try:
                headlines[directory] = format_run_headline(Lab.open(directory))
            except USER_FACING_ERRORS:
                headlines[directory] = "cannot be read"
    return headlines


class RunsPage(Page):
    """Lists runs and displays the selected one, optionally overlaid with a second."""

    NAME = "Runs"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._executor, self._directories = session.create_executor(), list[Path]()
        self._listed_state: object = None
        tooltip = f"No bench is required. {REOPEN_TOOLTIP}"
        self.action = create_button("Open a run…", tooltip, self._prompt_for_run, is_primary=True)
        self.run_list = with_tooltip(QListWidget(), "Recent runs, and the others under runs/.")
        self.run_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.run_list.setSpacing(2)
        tooltip = f"Make it the current run. {REOPEN_TOOLTIP}"
        self.activate_button = create_button("Work on this run", tooltip, self._activate_run)
        self.comparison_run = ChoiceInput({}, "Overlay a second run's curves and list its metrics.")
        self.notes = NotesEditor(session)
        self.summary = create_heading("")
        self.status_label = TextLabel(severity="plain")
        self.charts = ChartGrid(EMPTY_FIBER_PLOTS)
        self.speckle = SpeckleComparison()
        self.metadata_table = QTableWidget()
        self.metadata_table.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.metadata_table.setTabKeyNavigation(False)
        if (header := self.metadata_table.horizontalHeader()) is not None:
            header.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.tabs = QTabWidget()
        self.tabs.addTab(self.charts, "Plots")
        self.tabs.addTab(self.metadata_table, "Summary")
        self.tabs.addTab(create_equal_width_row(*self.speckle.widgets), "Speckle")

        comparison_form = create_form({"Compare with": self.comparison_run})
        sidebar = create_column(self.run_list, self.activate_button, comparison_form, self.notes)
        sidebar.setStretchFactor(self.run_list, 3)
        sidebar.setStretchFactor(self.notes, 2)
        content = wrap_in_frame(create_column(self.summary, self.tabs, self.status_label, stretch=self.tabs))
        self.build_layout("Inspect stored runs, add notes, and compare two runs.", sidebar, content)
        self.run_list.currentRowChanged.connect(self._handle_selection)
        self.run_list.itemDoubleClicked.connect(self._activate_run)
        self.comparison_run.currentIndexChanged.connect(self._load_selected_runs)
        self._show_runs([])

    def get_status(self) -> tuple[str, Severity]:
        return "stored runs", "plain"

    def refresh(self) -> None:
        session = self.session
        is_other_run = self._selected_directory not in (None, session.run_directory)
        self.activate_button.setEnabled(is_other_run and not session.active_step)
        if not self.isVisible():
            self._listed_state = None
        elif (state := (session.run_directory, session.review)) != self._listed_state:
            is_newly_shown, self._listed_state = self._listed_state is None, state
            self._reload_run_list(session.run_directory if is_newly_shown else None)

    def confirm_close(self) -> bool:
        return self.notes.confirm_close()

    def handle_close(self) -> None:
        self.notes.handle_close()

    @property
    def _selected_directory(self) -> Path | None:
        row = self.run_list.currentRow()
        return self._directories[row] if self._directories and row >= 0 else None

    def _reload_run_list(self, preferred: Path | None) -> None:
        """Reload the list and select `preferred`. None keeps the current selection."""
        task = partial(_find_runs, self.session.preferences.get_recent_runs())
        self._executor.submit_latest("list", task, lambda headlines: self._show_run_list(headlines, preferred))

    def _show_run_list(self, headlines: dict[Path, str], preferred: Path | None) -> None:
        previous, self._directories = self._selected_directory, list(headlines)
        self.run_list.blockSignals(True)
        self.run_list.clear()
        for directory, headline in headlines.items():
            suffix = "  (current)" if directory == self.session.run_directory else ""
            item = QListWidgetItem(f"{directory.name}{suffix}\n{headline}")
            item.setToolTip(format_tooltip(str(directory)))
            self.run_list.addItem(item)
        row = next((self._directories.index(path) for path in (preferred, previous) if path and path in headlines), 0)
        self.run_list.setCurrentRow(row)
        self.run_list.blockSignals(False)
        options = {None: "none"} | {directory: directory.name for directory in headlines}
        self.comparison_run.set_options(options, self.comparison_run.get_value())
        self._handle_selection() if preferred or self._selected_directory != previous else self._load_selected_runs()

    def _prompt_for_run(self) -> None:
        if directory := prompt_and_open_run(self, self.session):
            self._reload_run_list(directory.absolute())

    def _activate_run(self) -> None:
        if self._selected_directory and not self.session.active_step:
            try:
                self.session.reopen_run(self._selected_directory)
            except USER_FACING_ERRORS as error:
                self.session.report_error(error)

    def _handle_selection(self) -> None:
        self.notes.show_run(None)
        self._load_selected_runs()

    def _load_selected_runs(self) -> None:
        paths = [path for path in dict.fromkeys([self._selected_directory, self.comparison_run.get_value()]) if path]
        self._executor.submit_latest("runs", lambda: [*map(_load_run, paths)], self._show_runs, self._handle_load_error)
        self.refresh()

    def _handle_load_error(self, error: Exception) -> None:
        self._show_runs([])
        self.session.report_error(error)

    def _show_runs(self, runs: list[_RunData]) -> None:
        """Display zero, one or two `runs`."""
        letters = "AB"[: len(runs)]
        names = [run.metadata["Run"][:60] + (" (emulated)" if run.is_emulated else "") for run in runs]
        are_incompatible = len({run.plots[0].title for run in runs}) > 1
        if len(runs) > 1 and not are_incompatible:
            pairs = zip(*(run.plots for run in runs), strict=True)
            # Spike plots (those with x_span) of two retinas are unrelated, so only the first run's is drawn.
            groups = [dict(zip(letters[: 1 if pair[0].x_span else 2], pair, strict=False)) for pair in pairs]
            self.charts.show_plots([overlay_plots(group) for group in groups])
            names = [f"{letter}: {name}" for letter, name in zip(letters, names, strict=True)]
        else:
            self.charts.show_plots(runs[0].plots if runs else EMPTY_FIBER_PLOTS)
        self.speckle.show_history(runs[0].history if runs else TrainingHistory(), bool(runs and runs[0].is_emulated))
        self.summary.set_message("     ".join(names) or "No run selected")
        lacks_curves = any(run.history.held_out and not run.history.model_loss for run in runs)
        status = INCOMPATIBLE_RUNS_TEXT if are_incompatible else NO_CURVES_TEXT if lacks_curves else ""
        self.status_label.show_message(status)
        self.notes.show_run(self._selected_directory if runs else None, runs[0].notes if runs else "")

        row_names = list_summary_labels(run.metadata for run in runs)[1:]
        self.metadata_table.setRowCount(len(row_names))
        self.metadata_table.setColumnCount(len(runs))
        self.metadata_table.setVerticalHeaderLabels(row_names)
        self.metadata_table.setHorizontalHeaderLabels(names)
        for column, run in enumerate(runs):
            for row, row_name in enumerate(row_names):
                self.metadata_table.setItem(row, column, QTableWidgetItem(run.metadata.get(row_name) or "–"))
