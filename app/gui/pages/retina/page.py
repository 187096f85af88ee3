"""The Retina page: the paper's second task. It uses a separate run, so the session's fiber run is unaffected."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PyQt6.QtWidgets import QTabWidget

from app.errors import Stopped
from app.files.export.writers import ExportResult, WouldOverwriteError
from app.files.runs.history import TrainingHistory
from app.files.runs.retina_reader import MovieResponse, RetinaStepReader, create_training_plots
from app.files.runs.retina_results import RetinaResult
from app.files.runs.store import generate_run_path
from app.gui.page import REDRAW_INTERVAL_MS, Page
from app.gui.pages.control.page import format_round_label
from app.gui.pages.export import ARRAY_FORMATS
from app.gui.pages.retina.form import RECORDING_PATTERNS, RetinaForm
from app.gui.pages.retina.views import LatentPanels, MovieView
from app.gui.session import Session, bind_task
from app.gui.theme import Severity
from app.gui.widgets import controls
from app.gui.widgets.charts import ChartGrid
from app.gui.widgets.controls import create_button, create_single_shot_timer, set_enabled
from app.gui.widgets.inputs import ChoiceInput
from app.gui.widgets.layouts import create_column, create_form, create_row, wrap_in_frame
from app.gui.widgets.path_input import prompt_export_directory, prompt_open_path
from app.gui.widgets.text import KeyValuePanel, TextLabel, create_heading
from app.lab import Lab
from app.procedures.acquisition.history_recorder import append_event
from app.procedures.events import Event, Loss, RoundFinished
from app.procedures.messages import describe_retina_system, list_retina_warnings
from app.reporting.text.retina import summarize_retina

HINT = "Reduce each movie frame to a low-dimensional code that preserves the retinal response. Needs no bench."
EXPORT_TYPES = {"stimuli": "Reduced held-out movie", "file": "Reduced stimulus file…", "plots": "Plots"}
EXPORT_TYPES |= {"report": "Report"}
HIDDEN_METRICS = ("Movies", "Cells", "Predicted r")


@dataclass(frozen=True)
class _RetinaData:
    """The data of one step and round that the page displays, loaded on a background thread."""

    retina: RetinaStepReader
    steps: dict[int, str]
    history: TrainingHistory
    round_number: int
    responses: tuple[MovieResponse, MovieResponse]


def _load_retina_data(directory: Path, step: int | None, round_number: int | None) -> _RetinaData:
    retina = (review := Lab.open(directory)).retina(step)
    results = {entry.number: entry.result for entry in review.retina_steps if entry.result}
    steps = {number: f"Step {number}: bottleneck {result.bottleneck}" for number, result in results.items()}
    responses = retina.original(), retina.reduced(round_number)
    history = TrainingHistory.load(review.run, retina.step)
    return _RetinaData(retina, steps, history, round_number or retina.result.round, responses)


class RetinaPage(Page):
    """Runs `Lab.retina`, and displays and exports its results."""

    NAME = "Retina"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.run_directory: Path | None = None
        self.retina: RetinaStepReader | None = None
        self._history = TrainingHistory()
        self._executor = session.create_executor()
        self._embedding_executor = session.create_executor()
        self._embedding_key: object = None
        self._has_finished_round = False  # whether the active step has finished a round
        self._selected_round: int | None = None  # selected by the user; None shows the best round
        tooltip = "Train the Model and the Actor in a new run under runs/."
        start_training = partial(session.call_reporting_errors, self._start_training)
        self.action = create_button("Learn", tooltip, start_training, is_primary=True)
        self.form = RetinaForm(session.preferences)
        self.metrics_panel = KeyValuePanel()
        self.warning_label = TextLabel(severity="warning")
        self.title, self.step = create_heading(""), ChoiceInput({}, "The training steps of this run.")
        tooltip = "Reduced movies keep the stimulus's size and units, and include codes."
        self.export_type = ChoiceInput(EXPORT_TYPES, tooltip)
        self.format = ChoiceInput(ARRAY_FORMATS, "File format.")
        tooltip = "Choose a directory. Asks before replacing files."
        self.export_button = create_button("Export…", tooltip, self._prompt_export)
        self.movies, self.latent, self.tabs = MovieView(), LatentPanels(), QTabWidget()
        self.charts = ChartGrid(create_training_plots(self._history, None), column_count=2)
        self.tabs.addTab(self.movies.widget, "Movies and spikes")
        self.tabs.addTab(self.charts, "Learning")
        self.tabs.addTab(self.latent, "Latent space")

        format_row = create_row(self.format, self.export_button, stretch=self.format)
        self._export_section = wrap_in_frame(create_column(create_form({"Export": self.export_type}), format_row))
        sidebar = create_column(self.form, self.title, self.step, self.metrics_panel, self._export_section, None)
        content = wrap_in_frame(create_column(self.tabs, self.warning_label, stretch=self.tabs))
        self.build_layout(HINT, sidebar, content, 310)
        self._redraw_timer = create_single_shot_timer(self, REDRAW_INTERVAL_MS, self._draw_plots)
        self.tabs.currentChanged.connect(self._draw_plots)
        self.export_type.currentIndexChanged.connect(self.refresh)
        self.step.currentIndexChanged.connect(lambda: self._request_data(self.step.get_value()))
        rounds = self.movies.round
        rounds.currentIndexChanged.connect(lambda: self._request_data(self.step.get_value(), rounds.get_value()))
        session.event_received.connect(self._handle_event)
        session.retina_opened.connect(self._open_run)
        self._show_data(None)

    def get_status(self) -> tuple[str, Severity]:
        if self.session.active_step == "retina":
            return "paused" if self.session.is_paused else "learning", "plain"
        if not self.retina:
            return "optional", "plain"
        result = self.retina.result
        if not result.converged:
            return "did not converge", "warning"
        return f"{result.share_of_ceiling:.0%} of ceiling", "good"

    def refresh(self) -> None:
        is_idle = not self.session.active_step
        self.form.show_config(self.session.lab.config.retina)
        set_enabled([self.action, self.form, self.step], is_idle)
        self._export_section.setEnabled(is_idle and bool(self.retina))
        self.format.setEnabled(self.export_type.get_value() in ("stimuli", "file"))
        self._draw_plots()

    def handle_dropped_files(self, files: list[str]) -> bool:
        if self.form.isEnabled():
            self.form.handle_dropped_files(files)
        return True

    def _open_run(self, directory: Path) -> None:
        self.run_directory, self._history = directory.absolute(), TrainingHistory()
        self._show_data(None)
        self._request_data()

    def _start_training(self) -> None:
        session, options = self.session, self.form.get_options()
        previous_directory = self.run_directory
        directory = generate_run_path("retina").absolute()

        def finish_step(result: RetinaResult | Exception) -> None:
            if self._has_finished_round:
                session.preferences.add_recent_run(directory)
            else:
                self.run_directory, self._history = previous_directory, TrainingHistory()
            self._request_data()
            if isinstance(result, Stopped) and not self._has_finished_round:
                session.show_notice("Stopped before the end of the first round, so there is no result.", "plain")
            elif isinstance(result, Exception):
                session.report_error(result)
            else:
                session.report_result(result)

        self._executor.cancel_latest("read")
        self._selected_round = None
        self.run_directory, self._history, self._has_finished_round = directory, TrainingHistory(), False
        self._show_data(None)
        self.tabs.setCurrentWidget(self.charts)
        task = bind_task(session.lab.retina, directory, **options)
        session.start_step("retina", task, finish_step, finish_step, is_pausable=True)

    def _handle_event(self, event: Event) -> None:
        if self.session.active_step == "retina" and isinstance(event, Loss | RoundFinished):
            append_event(self._history, event)
            if isinstance(event, RoundFinished):
                self._has_finished_round = True
                self._request_data(round_number=self._selected_round)
            if not self._redraw_timer.isActive():
                self._redraw_timer.start()

    def _request_data(self, step: int | None = None, round_number: int | None = None) -> None:
        """Load and display `step` and `round_number`, by default the latest step and its best round."""
        self._selected_round = round_number
        if self.run_directory:
            task = partial(_load_retina_data, self.run_directory, step, round_number)
            self._executor.submit_latest("read", task, self._show_data, self._handle_load_error)

    def _handle_load_error(self, error: Exception) -> None:
        self.movies.show_movies(None, 0)
        self.movies.round.setEnabled(bool(self.movies.round.options))
        self.session.report_error(error)

    def _show_data(self, data: _RetinaData | None) -> None:
        self.retina = data.retina if data else None
        self.title.set_message(f"Result: {self.run_directory.name[:30]}" if self.run_directory and data else "")
        self.step.set_options(data.steps if data else {}, data and data.retina.step.number)
        self.step.setVisible(len(self.step.options) > 1)
        rounds, metrics, notes = {}, {}, []
        if data:
            result = data.retina.result
            self._history = self._history if self.session.active_step == "retina" else data.history
            rounds = {entry.round: format_round_label(entry.round, result.round) for entry in result.rounds}
            summary = summarize_retina(result)
            metrics = {name: value for name, value in summary.items() if value and name not in HIDDEN_METRICS}
            warnings = result.warnings if self.session.active_step == "retina" else list_retina_warnings(result)
            notes = [describe_retina_system(result), *warnings]
        self.movies.round.set_options(rounds, data and data.round_number)
        self.movies.show_movies(data.responses if data else None, data.retina.result.bottleneck if data else 0)
        self.metrics_panel.show_rows(metrics)
        self.warning_label.set_message(" ".join(notes)[:400])
        self.warning_label.setVisible(bool(data))
        self.session.changed.emit()

    def _draw_plots(self) -> None:
        retina = self.retina
        if self.charts.isVisible():
            self.charts.show_plots(create_training_plots(self._history, retina.result if retina else None))
        embedding_key = retina and (self.run_directory, retina.step.number, len(retina.result.rounds))
        if self.latent.isVisible() and embedding_key != self._embedding_key:
            self._embedding_key = embedding_key
            self._embedding_executor.cancel_latest("samples")
            self.latent.show_embedding(None, "Embedding the samples…" if retina else "")
            if retina:
                callbacks = self.latent.show_embedding, self._handle_embedding_error
                self._embedding_executor.submit_latest("samples", retina.create_embedding, *callbacks)

    def _handle_embedding_error(self, error: Exception) -> None:
        self.latent.show_embedding(None)
        self.session.report_error(error)

    def _prompt_export(self) -> None:
        preferences, export_type, stimulus = self.session.preferences, self.export_type.get_value(), None
        if export_type == "file":
            file_filter = f"Stimuli (*.npy {RECORDING_PATTERNS})"
            if not (stimulus := prompt_open_path(self, preferences, "a stimulus", file_filter, "retina")):
                return
        if not self.run_directory or not (output_directory := prompt_export_directory(self, preferences)):
            return
        options = {"what": "stimuli" if stimulus else export_type, "stimulus": stimulus, "step": self.step.get_value()}
        job = partial(Lab.export, self.run_directory, output_directory, self.format.get_value(), **options)
        self._start_export(job)

    def _start_export(self, job: partial[ExportResult], overwrite: bool = False) -> None:
        """Run the export `job`, and offer to repeat it with `overwrite` if its output exists."""

        def on_error(error: Exception) -> None:
            if not isinstance(error, WouldOverwriteError):
                self.session.report_error(error)
            elif controls.ask_question(self, f"{error.path} exists. Replace the earlier export there?", "Replace"):
                self._start_export(job, overwrite=True)

        self.session.start_step("export", bind_task(job, overwrite=overwrite), self.session.report_result, on_error)
