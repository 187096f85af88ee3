"""The base class of all pages."""

from typing import ClassVar

from PyQt6.QtCore import Qt
from PyQt6.QtGui import QShowEvent
from PyQt6.QtWidgets import QLayout, QPushButton, QWidget

from app.gui.session import Session
from app.gui.theme import Severity
from app.gui.widgets.layouts import create_column, create_row, create_scroll_area, create_splitter
from app.gui.widgets.text import TextLabel

REDRAW_INTERVAL_MS = 500  # for live plots


class Page(QWidget):
    """A page with a title, a hint, a primary button, a sidebar of settings and a content area.

    A subclass sets `NAME`, creates `action` (the primary button) and its other widgets, then calls `build_layout`.
    """

    NAME: ClassVar[str]
    action: QPushButton

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        session.changed.connect(self.refresh)

    def get_status(self) -> tuple[str, Severity]:
        """Return the short status text and its severity for the navigation bar."""
        return "", "plain"

    def refresh(self) -> None:
        """Update the widgets from the session's state. Called when it changes and when the page is shown."""

    def handle_dropped_files(self, files: list[str]) -> bool:
        """Return whether the page handled the dropped `files`. Unhandled files are added as targets."""
        return False

    def confirm_close(self) -> bool:
        """Return whether the window may close. An override may prompt the user."""
        return True

    def handle_close(self) -> None:
        """Stop background tasks and save pending data before the window closes."""

    def showEvent(self, event: QShowEvent | None) -> None:
        self.refresh()

    def build_layout(self, hint: str, sidebar: QLayout, content: QWidget, sidebar_width_px: int = 290) -> None:
        """Lay out the header with `hint` above a scrollable `sidebar` and the `content` widget."""
        title, self.hint = TextLabel(self.NAME, "title", wrap=False), TextLabel(hint, severity="plain")
        header = create_row(title, self.hint, self.action, stretch=self.hint, spacing=14)
        sidebar.setContentsMargins(0, 0, 6, 0)
        widths_px = {create_scroll_area(sidebar): sidebar_width_px, content: 1180 - sidebar_width_px}
        body = create_splitter(Qt.Orientation.Horizontal, widths_px)
        body.setStretchFactor(0, 0)
        self.setLayout(create_column(header, body, stretch=body))
