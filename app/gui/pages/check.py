"""The Check page: bench diagnostics."""

from PyQt6.QtWidgets import QGridLayout

from app.files.runs.plot_data import Plot
from app.gui.page import Page
from app.gui.session import Session, bind_task
from app.gui.theme import Severity
from app.gui.widgets.charts import Chart
from app.gui.widgets.controls import CollapsibleSection, create_button, set_enabled
from app.gui.widgets.image_view import ImageView, get_camera_title
from app.gui.widgets.inputs import NumberInput
from app.gui.widgets.layouts import create_column, create_form, wrap_in_frame
from app.gui.widgets.text import KeyValuePanel, TextLabel
from app.procedures.diagnostics.results import PLOT_TITLES, CheckResult
from app.procedures.events import Event, Exposed
from app.reporting.text.bench import describe_settings, format_check_measurements
from app.reporting.text.plurals import format_count
from app.reporting.text.results import describe_result
from app.services.bench_setup import MAX_WATCH_S


class CheckPage(Page):
    """Runs `Lab.check`, displays its findings and plots, and applies the recommended settings."""

    NAME = "Check"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.result: CheckResult | None = None
        self._checked_bench = session.lab.config.bench  # the settings with which `result` was measured
        tooltip = "Acquires 290 to 550 frames and stores nothing."
        self.action = create_button("Check the bench", tooltip, self._start_check, is_primary=True)
        tooltip = "Apply and save them to the config."
        self.apply_button = create_button("Apply these settings", tooltip, self._start_apply, is_primary=True)
        self.verdict_label = TextLabel(style_name="heading")
        self.findings_label = TextLabel()
        self.settings_label = TextLabel(severity="plain")
        self.metrics_panel = KeyValuePanel()
        tooltip = "Calibration length for assessing drift."
        self.planned_frames = NumberInput(0, 1e6, 100, tooltip, unit="frames", none_text="Auto")
        tooltip = "Slow drift needs a longer duration to be detected."
        self.drift_duration = NumberInput(0, MAX_WATCH_S, 10, tooltip, unit="s", none_text="Auto")
        self.frame_view = ImageView("", "Speckle of a random mask, with the detected core.")
        self.charts = {title: Chart(title) for title in PLOT_TITLES}

        grid = QGridLayout()
        grid.setContentsMargins(0, 0, 0, 0)
        grid.addWidget(self.frame_view, 0, 0, 2, 1)
        for index, chart in enumerate(self.charts.values()):
            grid.addWidget(chart, index // 2, 1 + index % 2)
        for index in range(3):
            grid.setColumnStretch(index, 1)
        for index in range(2):
            grid.setRowStretch(index, 1)
        advanced = create_form({"Planned frames": self.planned_frames, "Drift test duration": self.drift_duration})
        labels = self.verdict_label, self.findings_label, self.settings_label
        sidebar = create_column(*labels, self.apply_button, self.metrics_panel, CollapsibleSection(advanced), None)
        hint = "Measure exposure, lag, phase stroke, contrast, steadiness and drift before calibrating."
        self.build_layout(hint, sidebar, wrap_in_frame(grid), 340)
        session.event_received.connect(self._handle_event)
        self._show_result(None)

    def get_status(self) -> tuple[str, Severity]:
        if self.session.active_step == "check":
            return "checking", "plain"
        if not self.result:
            return "not checked", "plain"
        if self.result.applied:
            return "check again", "warning"
        count = len(self.result.findings)
        return (format_count(count, "finding"), "warning") if count else ("healthy", "good")

    def refresh(self) -> None:
        if self.result and self._checked_bench != self.session.lab.config.bench and self.session.active_step != "apply":
            self._show_result(None)
        self.frame_view.title.set_message(get_camera_title(self.session.lab.emulated))
        set_enabled([self.action, self.apply_button], not self.session.active_step)

    def _start_check(self) -> None:
        plan, watch_s = self.planned_frames.get_optional_int(), self.drift_duration.value()
        task = bind_task(self.session.lab.check, plan=plan, watch_s=watch_s)
        self._show_result(None)
        self.session.start_step("check", task, self._handle_check_result, acquires_frames=True)

    def _handle_check_result(self, result: CheckResult) -> None:
        self.session.log_message(describe_result(result))
        self._show_result(result)
        if not result.findings:
            message = f"The {'emulated ' if result.emulated else ''}bench is healthy."
            self.session.show_notice(message, "good", "Calibrate")

    def _start_apply(self) -> None:
        lab, result = self.session.lab, self.result
        assert result
        self.session.start_step("apply", lambda _: lab.apply(result), self._handle_applied)

    def _handle_applied(self, result: CheckResult) -> None:
        lab = self.session.lab
        self._show_result(result)
        status = "They are not saved yet: press Save in Set up." if lab.unsaved else f"They are saved in {lab.file}."
        self.session.show_notice(f"{describe_settings(result)} {status} Repeat the check to confirm them.", "good")

    def _handle_event(self, event: Event) -> None:
        if self.session.active_step == "check" and isinstance(event, Exposed) and self.isVisible():
            self.frame_view.show_image(event.frame, f"live, frame {event.frames:,}")

    def _show_result(self, result: CheckResult | None) -> None:
        self.result, self._checked_bench = result, self.session.lab.config.bench
        if result is None:
            self.verdict_label.set_message("No report yet", "plain")
        elif result.findings:
            self.verdict_label.set_message("The bench needs attention", "warning")
        else:
            self.verdict_label.set_message("The bench is healthy", "good")
        report = result or CheckResult(emulated=False)
        paragraphs = [f"{item.code.capitalize()}: {item.message}\n→ {item.advice}" for item in report.findings]
        self.findings_label.show_message("\n\n".join(paragraphs + [f"Note: {note}" for note in report.notes]))
        self.settings_label.show_message(describe_settings(report) if report.settings else "")
        self.apply_button.setVisible(bool(report.settings) and not report.applied)
        self.metrics_panel.show_rows(format_check_measurements(report))
        self.frame_view.show_image(report.evidence.frame, "speckle with core outline" if report.core else "")
        self.frame_view.show_core((core.row, core.column, core.radius_px) if (core := report.core) else None)
        plots = {plot.title: plot for plot in report.evidence.plots}
        for title, chart in self.charts.items():
            chart.show_plot(plots.get(title) or Plot(title, "not measured" if result else "", ""))
