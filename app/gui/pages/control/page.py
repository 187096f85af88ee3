"""The Control page: computes and projects masks for the targets, and displays any stored round."""

from collections.abc import Callable
from functools import partial

from PyQt6.QtCore import Qt

from app.config.model_registry import MODEL_SELECTION_ADVICE, MODELS
from app.config.schema import ControlSettings
from app.errors import Stopped
from app.files.formats.hdf5 import Arrays
from app.files.runs.history import TrainingHistory, create_control_plots
from app.files.runs.manifest import ControlResult, ControlStep, RoundResult, SolveResult
from app.files.runs.reader import RunReader, TargetCapture
from app.gui.page import REDRAW_INTERVAL_MS, Page
from app.gui.pages.control.comparison_view import ComparisonView
from app.gui.pages.control.score_table import ScoreTable
from app.gui.session import Session, bind_task
from app.gui.theme import Severity
from app.gui.widgets.charts import ChartGrid
from app.gui.widgets.controls import CollapsibleSection, create_button, create_checkbox, create_single_shot_timer
from app.gui.widgets.image_view import get_camera_title
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.layouts import create_column, create_form, create_row, create_splitter
from app.gui.widgets.text import create_heading, with_tooltip
from app.procedures.acquisition.history_recorder import append_event
from app.procedures.events import Event, Exposed, Played, RoundFinished
from app.procedures.results import FocusResult
from app.reporting.text.plurals import format_count

RESUME_HINT = "The last projection was interrupted. It resumes if the targets and settings are unchanged."
HINT = "Compute the masks, project them, and score the camera frames."
SOLVE_HINT = "No bench is connected, so the masks are solved through the Model and their scores are predicted."
SOLVE_TOOLTIP = "Compute and store the masks without a bench. Their scores are predicted."
PROJECT_TOOLTIP = "Project the masks on the bench, in rounds until the goal is met."


def get_step_labels(review: RunReader | None, *, measured_only: bool = False) -> dict[int, str]:
    """Return a label for each step of `review` that has masks, by step number, newest first.

    `measured_only` omits solve steps.
    """
    labels = {}
    for step in reversed((review.control_steps if measured_only else review.mask_steps) if review else []):
        count, label = step.result.targets if step.result else 0, "Step" if step.kind == "control" else "Solved"
        labels[step.number] = f"{label} {step.number}: {format_count(count, 'target')}, {step.started[11:16]}"
    return labels


def format_round_label(round_number: int, best_round: int) -> str:
    """Return the label of `round_number` for a list of rounds, marking `best_round`."""
    return f"Round {round_number}, best" if round_number == best_round else f"Round {round_number}"


class ControlPage(Page):
    """Runs `Lab.control`, `solve_masks`, `focus` and `play`, and displays their plots, scores and images."""

    NAME = "Control"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._executor = session.create_executor()
        self._displayed_config: ControlSettings | None = None
        self._load_capture: Callable[[int], TargetCapture] | None = None  # for the round in the table
        self._prior_history, self._history, self._rounds = TrainingHistory(), TrainingHistory(), list[RoundResult]()
        self._listed_state: object = None  # the run, calibration and steps that the inputs list
        self._shows_live_frames = True  # Show live frames until the user selects a target or a round.
        self.action = create_button("", "", lambda: self._start_masks(project=session.has_bench), is_primary=True)
        self.alternative_button = create_button("", "", lambda: self._start_masks(project=not session.has_bench))
        tooltip = f"{MODEL_SELECTION_ADVICE} A Model other than the run's is first fitted to the run's frames."
        self.model = ChoiceInput({key: spec.name for key, spec in MODELS.items()}, tooltip)
        tooltip = "Measured correlation to reach. With Auto, rounds end when it stops improving."
        self.goal = NumberInput(0, 1, 0.005, tooltip, decimals=3)
        self.goal.setPrefix("r = ")
        tooltip = "Each round projects every mask once and refits the Model. The best round is kept."
        self.rounds = NumberInput(0, 1000, 1, tooltip)
        tooltip = "Higher gives brighter images with lower correlation. Try 0.03."
        self.light_weight = NumberInput(0, 1, 0.01, tooltip, decimals=4)
        self.step = ChoiceInput({}, "The projection and solve steps of this run.")
        self.round = ChoiceInput({}, "The round to display.")
        self.round.setMinimumContentsLength(10)
        self.table = ScoreTable()
        tooltip = "Project the selected masks, or all, in table order."
        self.play_button = create_button("Play", tooltip, self._start_playback)
        self.rate = NumberInput(0.1, 1000, 1, "Maximum number of masks per second.", unit="Hz", decimals=1, value=2)
        self.loop = create_checkbox("Loop", "Repeat until Stop is pressed.")
        self.restart_checkbox = create_checkbox("Restart", "Do not reuse the frames of the interrupted projection.")
        self.charts = ChartGrid(create_control_plots(TrainingHistory(), TrainingHistory(), []))
        self.comparison = ComparisonView()

        settings = create_form({"Model": self.model, "Goal": self.goal})
        advanced = CollapsibleSection(create_form({"Max rounds": self.rounds, "Light weight": self.light_weight}))
        selection = create_row(self.step, self.round, stretch=self.step)
        playback = create_row(self.play_button, self.rate, self.loop, stretch=self.play_button)
        projection_items = settings, self.restart_checkbox, self.alternative_button, advanced
        score_items = create_heading("Scores"), selection, self.table, playback
        sidebar = create_column(*projection_items, *score_items, stretch=self.table)
        content = create_splitter(Qt.Orientation.Vertical, {self.charts: 270, self.comparison.widget: 290})
        self.build_layout(HINT, sidebar, content, 330)
        self._redraw_timer = create_single_shot_timer(self, REDRAW_INTERVAL_MS, self._draw_plots)
        self.step.currentIndexChanged.connect(lambda: self._show_step())
        self.round.activated.connect(self._handle_selection)
        self.round.currentIndexChanged.connect(self._request_scores)
        self.light_weight.valueChanged.connect(partial(setattr, session, "light_weight"))
        self.table.current_target_changed.connect(self._handle_selection)
        self.table.clicked.connect(self._handle_selection)
        self.comparison.frame.clicked.connect(self._start_focus)
        session.event_received.connect(self._handle_event)

    def get_status(self) -> tuple[str, Severity]:
        if self.session.active_step == "control":
            return "paused" if self.session.is_paused else "projecting", "plain"
        review = self.session.review
        if not review or not review.mask_steps:
            return "no masks", "plain"
        step, result = review.get_mask_step(review.mask_steps[-1].number)
        if review.find_mask_staleness(step):
            return "masks out of date", "warning"
        if isinstance(result, SolveResult):
            return f"predicted r {result.predicted_correlation:.3f}", "plain" if result.converged else "warning"
        return f"measured r {result.measured_correlation:.3f}", "good" if result.converged else "warning"

    def refresh(self) -> None:
        session, review = self.session, self.session.review
        calibration, count = session.calibration, len(session.targets)
        can_project = session.has_bench or not calibration
        targets = format_count(count, "target") if count else "the targets"
        self.action.setText(f"{'Project' if can_project else 'Solve'} {targets}")
        self.alternative_button.setText("Solve without the bench" if can_project else "Connect and project")
        for button, is_projection in ((self.action, can_project), (self.alternative_button, not can_project)):
            with_tooltip(button, PROJECT_TOOLTIP if is_projection else SOLVE_TOOLTIP)
            button.setEnabled(bool(calibration and count) and not session.active_step)
        warning = "Calibrate first." if not calibration else "" if count else "Add targets, or click the camera frame."
        if session.lab.config.control != self._displayed_config:
            self._show_config(session.lab.config.control)
        last_step = review.manifest.steps[-1] if review and review.manifest.steps and not session.active_step else None
        is_resumable = isinstance(last_step, ControlStep) and bool(last_step.unfinished)
        self.restart_checkbox.setVisible(is_resumable)
        hint = RESUME_HINT if is_resumable else HINT if can_project else SOLVE_HINT
        self.hint.set_message(warning or hint, "warning" if warning else "plain")
        for widget in (self.model, self.goal, self.rounds, self.light_weight, self.step, self.rate, self.loop):
            widget.setEnabled(not session.active_step)
        self.play_button.setEnabled(bool(review and review.mask_steps) and not session.active_step)
        self.comparison.modulation = session.modulation
        self.comparison.set_focus_enabled(self._can_focus)
        self.comparison.frame.title.set_message(get_camera_title(session.is_emulated))
        state = session.run_directory, calibration, get_step_labels(review)
        if session.active_step != "control" and state != self._listed_state:
            self._listed_state = state
            self.model.set_value_silently(calibration and calibration.model)
            self.step.set_options(get_step_labels(review))
            self._show_step()
        self._draw_plots()

    @property
    def _can_focus(self) -> bool:
        return bool(self.session.calibration) and not self.session.active_step

    def _show_config(self, settings: ControlSettings) -> None:
        """Initialize the inputs from `settings`. A value that the config sets can be changed but not unset."""
        self._displayed_config, self.session.placement = settings, settings.placement
        self.goal.set_config_value(settings.goal, "Auto")
        self.rounds.set_config_value(settings.rounds, "Auto")
        self.light_weight.setValue(settings.light_weight)

    def _show_step(self, round_number: int | None = None) -> None:
        """List the selected step's rounds and display `round_number`, by default the best round."""
        review, step_number = self.session.review, self.step.get_value()
        result = review.get_mask_step(step_number)[1] if review and step_number else None
        results = list(result.rounds) if isinstance(result, ControlResult) else []
        rounds = {result.round: "Predicted"} if result else {}
        if result and results:
            rounds = {n: format_round_label(n, result.round) for n in range(1, len(results) + 1)}
        self.round.set_options(rounds, round_number or (result and result.round))
        self._request_scores()
        if self.session.active_step != "control":
            self._prior_history, self._history, self._rounds = TrainingHistory(), TrainingHistory(), results
            self._executor.cancel_latest("curves")
            if review:
                task = partial(review.read_histories, step_number)
                self._executor.submit_latest("curves", task, self._show_histories)

    def _show_histories(self, histories: tuple[TrainingHistory, TrainingHistory]) -> None:
        self._prior_history, self._history = histories
        self._draw_plots()

    def _request_scores(self) -> None:
        review, step_number, round_number = self.session.review, self.step.get_value(), self.round.get_value()
        self._executor.cancel_latest("capture")
        self._load_capture = None
        if review and step_number:
            step = review.get_mask_step(step_number)[0]
            show_scores = partial(self._show_scores, load_capture=partial(review.shot, step, round_number))
            task = partial(review.scores, step, round_number)
            self._executor.submit_latest("scores", task, show_scores, self._handle_scores_error)
        else:
            self._executor.cancel_latest("scores")
            self._show_scores({})

    def _show_scores(self, scores: Arrays, load_capture: Callable[[int], TargetCapture] | None = None) -> None:
        self._load_capture = load_capture
        self.table.show_scores(scores)
        self._request_capture()

    def _handle_scores_error(self, error: Exception) -> None:
        self.table.show_scores({})
        self._handle_capture_error(error)

    def _handle_capture_error(self, error: Exception) -> None:
        self.comparison.show_live(None, None, None, "")
        self.session.report_error(error)

    def _handle_selection(self) -> None:
        self._shows_live_frames = False
        self._request_capture()

    def _request_capture(self) -> None:
        """Load the current target's images in the background, or a speckle frame if there are no scores."""
        review, scores, target = self.session.review, self.table.scores, self.table.target_index

        def show_capture(capture: TargetCapture) -> None:
            measured = scores["measured_correlation"][target] if "measured_correlation" in scores else None
            predicted = scores["predicted_correlation"][target]
            self.comparison.show_capture(capture, scores["names"][target], predicted, measured)

        on_error = self._handle_capture_error
        if self._load_capture:
            self._executor.submit_latest("capture", partial(self._load_capture, target), show_capture, on_error)
        elif not scores:
            self.comparison.show_live(None, None, None, "")
            if review and review.calibration and self.session.active_step != "control":
                show_speckle = partial(self.comparison.show_live, None, None, caption="speckle")
                self._executor.submit_latest("capture", review.read_speckle_frame, show_speckle, on_error)

    def _start_masks(self, *, project: bool) -> None:
        start_step = self._start_projection if project else self._start_solve
        start_step()

    def _start_projection(self) -> None:
        session, review = self.session, self.session.review
        assert review
        task = partial(
            session.lab.control,
            session.run_directory,
            list(session.targets),
            model=self.model.get_value(),
            rounds=self.rounds.get_optional_int(),
            placement=session.placement,
            goal=self.goal.get_optional_value(),
            light_weight=session.light_weight,
            resume=not self.restart_checkbox.isChecked(),
        )
        self.restart_checkbox.setChecked(False)
        self._history, self._rounds, self._shows_live_frames, self._listed_state = TrainingHistory(), [], True, None
        self._executor.submit_latest(
            "curves", review.read_calibration_history, lambda prior: self._show_histories((prior, self._history))
        )
        self.step.set_options({})
        self.round.set_options({})
        self._request_scores()
        session.start_acquisition("control", task, self._report_masks)

    def _start_solve(self) -> None:
        session = self.session
        solve = partial(session.lab.solve_masks, session.run_directory, list(session.targets))
        task = bind_task(solve, placement=session.placement, light_weight=session.light_weight)
        session.start_step("solve", task, self._report_masks, is_pausable=True)

    def _report_masks(self, result: ControlResult | SolveResult) -> None:
        self.session.report_result(result, "Export")

    def _start_focus(self, row: int, column: int) -> None:
        if self._can_focus:
            task = bind_task(self.session.lab.focus, self.session.run_directory, row, column)
            self.session.start_step("focus", task, self._show_focus, acquires_frames=True)

    def _show_focus(self, result: FocusResult) -> None:
        self._executor.cancel_latest("capture")
        self.comparison.show_focus(result)
        self.session.report_result(result)

    def _start_playback(self) -> None:
        task = partial(
            self.session.lab.play,
            self.session.run_directory,
            step=self.step.get_value(),
            round=self.round.get_value(),
            targets=self.table.get_playback_order() or None,
            rate_hz=self.rate.value(),
            repeats=None if self.loop.isChecked() else 1,
        )
        self.session.start_acquisition("play", task, self.session.report_result, self._handle_playback_error)

    def _handle_playback_error(self, error: Exception) -> None:
        self._request_capture()
        if not isinstance(error, Stopped):
            self.session.report_error(error)

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, Played) and self.isVisible():
            name = self.table.scores["names"][event.index] if self.table.scores else ""
            caption = f"played: r = {event.measured_correlation:.3f}"
            self.comparison.show_live(event.target, event.mask, event.frame, caption, name)
        if self.session.active_step != "control":
            return
        append_event(self._history, event)
        if isinstance(event, Exposed) and self._shows_live_frames and self.isVisible():
            self.comparison.show_live(event.target, event.mask, event.frame, f"live, frame {event.frames:,}")
        elif isinstance(event, RoundFinished) and isinstance(event.result, RoundResult):
            self._rounds.append(event.result)
            self.step.set_options(get_step_labels(self.session.review))
            self._show_step(event.result.round if self._shows_live_frames else self.round.get_value())
        if not self._redraw_timer.isActive():
            self._redraw_timer.start()

    def _draw_plots(self) -> None:
        if self.isVisible():
            self.charts.show_plots(create_control_plots(self._prior_history, self._history, self._rounds))
