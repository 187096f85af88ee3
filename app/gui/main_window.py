"""The main window: the navigation bar, the pages, and the shutdown sequence."""

from functools import partial
from typing import TypeVar

from PyQt6.QtCore import Qt
from PyQt6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent
from PyQt6.QtWidgets import QMessageBox, QStackedWidget, QWidget

from app.errors import USER_FACING_ERRORS
from app.gui import theme
from app.gui.page import Page
from app.gui.pages.calibrate.page import CalibratePage
from app.gui.pages.check import CheckPage
from app.gui.pages.control.page import ControlPage
from app.gui.pages.export import ExportPage
from app.gui.pages.hold.page import HoldPage
from app.gui.pages.imaging.page import ImagingPage
from app.gui.pages.retina.page import RetinaPage
from app.gui.pages.runs.page import RunsPage
from app.gui.pages.setup.page import SetUpPage
from app.gui.pages.targets.page import TargetsPage
from app.gui.session import Session
from app.gui.status_bars import NoticeBar, StepBar, TopBar
from app.gui.widgets import controls
from app.gui.widgets.layouts import create_column, create_row, wrap_in_frame
from app.gui.widgets.navigation import NavigationButton
from app.gui.widgets.preferences import UserPreferences
from app.gui.widgets.text import TextLabel
from app.lab import Lab

P = TypeVar("P", bound=Page)
DEFAULT_WINDOW_SIZE = (1366, 700)  # pixels available on a 1366 × 768 screen


class MainWindow(QWidget):
    """The top-level window. It owns the Session that all pages share."""

    def __init__(self, lab: Lab, preferences: UserPreferences | None = None) -> None:
        super().__init__()
        self.setStyleSheet(theme.STYLE_SHEET)
        self.setAcceptDrops(True)
        self.session = session = Session(lab, preferences or UserPreferences())
        self._is_close_pending = self._is_released = False
        self.top_bar, self.notice_bar, self.step_bar = TopBar(session), NoticeBar(session), StepBar(session)
        self.config_banner = TextLabel(severity="error")
        self.pages: dict[str, Page] = {}  # in navigation order
        self.setup = self._add_page(SetUpPage)
        self.check = self._add_page(CheckPage)
        self.calibrate = self._add_page(CalibratePage)
        self.targets = self._add_page(TargetsPage)
        self.control = self._add_page(ControlPage)
        self.hold = self._add_page(HoldPage)
        self.export = self._add_page(ExportPage)
        self.runs = self._add_page(RunsPage)
        self.retina = self._add_page(RetinaPage)
        self.imaging = self._add_page(ImagingPage)
        self.navigation_buttons = {name: NavigationButton(number, name) for number, name in enumerate(self.pages, 1)}
        self._stack = QStackedWidget()
        self._build_layout()

        self.resize(*DEFAULT_WINDOW_SIZE)
        if screen := self.screen():
            self.resize(self.size().boundedTo(screen.availableSize()).expandedTo(self.minimumSizeHint()))
        for name, widget in self._persistent_widgets.items():
            session.preferences.restore_layout(name, widget)
        self.notice_bar.page_requested.connect(self.show_page)
        session.retina_opened.connect(lambda: self.show_page(self.retina.NAME))
        session.changed.connect(self._refresh)
        self.show_page(self.setup.NAME)
        session.changed.emit()

    def show_page(self, name: str) -> None:
        """Display the page `name`. The current notice is dismissed unless it is a warning or an error."""
        notice, self.notice_bar.current_page = self.notice_bar.notice, name
        self.notice_bar.show_notice(notice if notice and notice.severity in ("warning", "error") else None)
        self.navigation_buttons[name].setChecked(True)
        self._stack.setCurrentWidget(self.pages[name])

    def dragEnterEvent(self, event: QDragEnterEvent | None) -> None:
        if event and _get_local_paths(event):
            event.setDropAction(Qt.DropAction.CopyAction)  # MoveAction would let the file manager delete the files.
            event.accept()

    def dropEvent(self, event: QDropEvent | None) -> None:
        """Pass dropped files to the current page, or add them as targets if it does not handle them."""
        if event and (files := _get_local_paths(event)):
            event.setDropAction(Qt.DropAction.CopyAction)
            event.accept()
            if not self.pages[self.notice_bar.current_page].handle_dropped_files(files):
                self.show_page(self.targets.NAME)
                self.targets.add_sources(files)

    def closeEvent(self, event: QCloseEvent | None) -> None:
        if event and not self._is_released and not self._confirm_close():
            event.ignore()
            return
        try:
            self.release_resources()
        except USER_FACING_ERRORS as error:
            self.session.log_message(str(error), "error")
            QMessageBox.critical(self, "FiberPilot", str(error))
        self.session.preferences.close()

    def release_resources(self) -> None:
        """Stop the active step and release the bench without confirmation.

        Raises BenchError if the shutter cannot be closed.
        """
        if self._is_released:
            return
        self._is_released = True
        for page in self.pages.values():
            page.handle_close()
        for name, widget in self._persistent_widgets.items():
            self.session.preferences.save_layout(name, widget)
        self.session.close()

    def _add_page(self, page_type: type[P]) -> P:
        """Construct a page of `page_type` and register it under its NAME."""
        self.pages[page_type.NAME] = page = page_type(self.session)
        return page

    @property
    def _persistent_widgets(self) -> dict[str, QWidget]:
        """The widgets whose layout is saved, by their key in the preferences."""
        return {"window": self, **self.pages}

    def _confirm_close(self) -> bool:
        """Return whether the window can close now.

        If a step is active, offer to stop it; the window stays responsive and closes when the step has ended.
        """
        if not self.session.active_step:
            self._is_close_pending = False
            return all(page.confirm_close() for page in self.pages.values())
        question = "A step is running. Stop it and close? Stored data is kept, and a calibration can be resumed."
        if not self._is_close_pending and controls.ask_question(self, question, "Stop and close"):
            self._is_close_pending = True
            self.session.stop_step()
            self._refresh()  # The step may have ended while the dialog was open.
        return False

    def _build_layout(self) -> None:
        for name, page in self.pages.items():
            self._stack.addWidget(page)
            self.navigation_buttons[name].clicked.connect(partial(lambda name, _: self.show_page(name), name))
        button_column = create_column(*self.navigation_buttons.values(), None, spacing=0, margins=(0, 8, 0, 0))
        navigation = wrap_in_frame(button_column)
        navigation.setObjectName("navigation")
        rows = self.config_banner, self.top_bar, self._stack, self.notice_bar, self.step_bar
        body = create_column(*rows, stretch=self._stack, spacing=8, margins=(4, 8, 10, 8))
        self.setLayout(create_row(navigation, body, stretch=body))
        self._close_timer = controls.create_single_shot_timer(self, 0, self._close_after_step)

    def _refresh(self) -> None:
        config_error = self.session.lab.config_error
        status = " (no bench)" if config_error else " (emulated bench)" if self.session.lab.emulated else ""
        self.setWindowTitle(f"FiberPilot{status}")
        self.config_banner.show_message(f"NO BENCH: the config is not loaded. {config_error}" if config_error else "")
        self.top_bar.bench_label.setVisible(not config_error)
        for name, page in self.pages.items():
            self.navigation_buttons[name].show_status(*page.get_status())
        if self._is_close_pending and not self.session.active_step:
            self._close_timer.start()

    def _close_after_step(self) -> None:
        """Close the window, unless the stopped step reported an error.

        A step that fails while stopping may leave the shutter open, so the user must be able to read the error.
        """
        self._is_close_pending = False
        if not (self.notice_bar.notice and self.notice_bar.notice.severity == "error"):
            self.close()


def _get_local_paths(event: QDropEvent) -> list[str]:
    data = event.mimeData()
    return [url.toLocalFile() for url in data.urls() if url.isLocalFile()] if data else []
