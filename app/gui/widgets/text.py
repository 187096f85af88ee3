"""Labels, tooltips and text formatting. User-supplied text is never interpreted as markup."""

import html
import re
from collections.abc import Mapping
from typing import TypeVar

from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QFormLayout, QFrame, QLabel, QWidget

from app.gui import theme

W = TypeVar("W", bound=QWidget)


class TextLabel(QLabel):
    """A selectable plain-text label. `style_name` selects a rule of the style sheet."""

    def __init__(
        self, text: str = "", style_name: str = "", severity: theme.Severity | None = None, *, wrap: bool = True
    ) -> None:
        super().__init__()
        self.setObjectName(style_name)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setWordWrap(wrap)
        self.setIndent(0)
        if wrap:
            self.setMinimumWidth(40)  # A long path must not widen the window.
        self.set_message(text, severity)

    def set_message(self, text: str, severity: theme.Severity | None = None) -> None:
        """Set `text` in the color of `severity`. None keeps the current color."""
        self.setText(text)
        if severity and (style := f"QLabel {{ color: {theme.SEVERITY_COLORS[severity]}; }}") != self.styleSheet():
            self.setStyleSheet(style)

    def show_message(self, text: str) -> None:
        """Set the text, and hide the label if `text` is empty."""
        self.setText(text)
        self.setVisible(bool(text))


class KeyValuePanel(QFrame):
    """A read-only table of names and values, hidden while empty."""

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self._form, self.rows = QFormLayout(self), dict[str, str]()
        self.hide()

    def show_rows(self, rows: Mapping[str, str]) -> None:
        """Replace the table's content with `rows`."""
        self.rows = dict(rows)
        while self._form.rowCount():
            self._form.removeRow(0)
        for name, value in rows.items():
            self._form.addRow(TextLabel(name, severity="plain", wrap=False), TextLabel(value))
        self.setVisible(bool(rows))


def create_heading(text: str) -> TextLabel:
    """Create a bold section heading."""
    return TextLabel(text, "heading")


def with_tooltip(widget: W, tooltip: str) -> W:
    """Set the plain-text `tooltip` on `widget` and return the widget."""
    widget.setToolTip(format_tooltip(tooltip))
    return widget


def format_tooltip(text: str) -> str:
    """Escape `text` as rich text, because Qt wraps only rich-text tooltips."""
    return f"<p>{html.escape(text)}</p>"


def shorten_target_name(name: str) -> str:
    """Return the target `name` without its directory and file suffix."""
    return name if name.startswith("text: ") else re.sub(r"\.[A-Za-z]\w{1,3}(?=\[|$)", "", name.rpartition("/")[2])
