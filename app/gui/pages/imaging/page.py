"""The Imaging page: compressive imaging and low-light denoising."""

from functools import partial

from PyQt6.QtWidgets import QTabWidget

from app.gui.page import Page
from app.gui.pages.imaging.denoise_tab import DenoiseTab
from app.gui.pages.imaging.sample_tab import SampleTab
from app.gui.session import Session
from app.gui.theme import Severity
from app.gui.widgets.controls import create_button
from app.gui.widgets.layouts import create_column

STEP_STATUS_TEXTS = {"patterns": "recording", "sample": "measuring", "pairs": "recording", "denoiser": "training"}


class ImagingPage(Page):
    """Hosts two tabs. Each provides its sidebar, `view`, `hint`, `action_text` and `start_action`."""

    NAME = "Imaging"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.sample, self.denoise, self.tabs = SampleTab(session), DenoiseTab(session), QTabWidget()
        self.action = create_button("", "Run with the settings in the sidebar.", self._start_action, is_primary=True)
        self.tabs.addTab(self.sample.view, "Compressive imaging")
        self.tabs.addTab(self.denoise.view, "Low-light denoising")
        self.build_layout("", create_column(self.sample, self.denoise, None), self.tabs, 300)
        self.tabs.currentChanged.connect(self.refresh)
        for tab in (self.sample, self.denoise):
            tab.data_source.currentIndexChanged.connect(self.refresh)

    def get_status(self) -> tuple[str, Severity]:
        if status_text := STEP_STATUS_TEXTS.get(self.session.active_step or ""):
            return "paused" if self.session.is_paused else status_text, "plain"
        if not (result := self.sample.result):
            return "no image", "plain"
        return f"residual {result.held_out_residual:.2f}", "warning" if result.warnings else "good"

    def refresh(self) -> None:
        for tab in (self.sample, self.denoise):
            tab.setVisible(tab is self._current_tab)
            tab.setEnabled(not self.session.active_step)
            tab.refresh()
        self.action.setText(self._current_tab.action_text)
        self.action.setEnabled(not self.session.active_step)
        self.hint.set_message(self._current_tab.hint)

    def handle_dropped_files(self, files: list[str]) -> bool:
        if not self.session.active_step:
            self.session.call_reporting_errors(partial(self._current_tab.handle_dropped_files, files))
            self.refresh()
        return True

    @property
    def _current_tab(self) -> SampleTab | DenoiseTab:
        return self.denoise if self.tabs.currentIndex() else self.sample

    def _start_action(self) -> None:
        self.session.call_reporting_errors(self._current_tab.start_action)
