"""Buttons, collapsible sections, dialogs and timers that the pages share."""

from collections.abc import Callable, Iterable

from PyQt6.QtCore import QObject, Qt, QTimer
from PyQt6.QtWidgets import QAbstractItemView, QCheckBox, QMessageBox, QPushButton, QSizePolicy, QToolButton, QWidget

from app.gui.widgets.layouts import LayoutItem, create_column, wrap_in_frame
from app.gui.widgets.text import with_tooltip


class CollapsibleSection(QWidget):
    """A section titled "Advanced" that hides `items` until it is expanded."""

    def __init__(self, *items: LayoutItem) -> None:
        super().__init__()
        self.toggle_button, self._content = QToolButton(), wrap_in_frame(create_column(*items))
        self.toggle_button.setObjectName("section_toggle")
        self.toggle_button.setText("Advanced")
        self.toggle_button.setCheckable(True)
        self.toggle_button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.toggle_button.toggled.connect(self._set_expanded)
        self.setLayout(create_column(self.toggle_button, self._content))
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self._set_expanded(False)

    def _set_expanded(self, is_expanded: bool) -> None:
        self.toggle_button.setArrowType(Qt.ArrowType.DownArrow if is_expanded else Qt.ArrowType.RightArrow)
        self._content.setVisible(is_expanded)


def create_button(text: str, tooltip: str, on_click: Callable[[], object], *, is_primary: bool = False) -> QPushButton:
    """Create a button that calls `on_click()`. `is_primary` styles it as the page's main action."""
    button = with_tooltip(QPushButton(text), tooltip)
    button.setObjectName("action" if is_primary else "")
    button.clicked.connect(lambda: on_click())
    return button


def create_checkbox(text: str, tooltip: str, *, checked: bool = False) -> QCheckBox:
    """Create a checkbox with a tooltip."""
    checkbox = with_tooltip(QCheckBox(text), tooltip)
    checkbox.setChecked(checked)
    return checkbox


def set_enabled(widgets: Iterable[QWidget], is_enabled: bool) -> None:
    """Enable or disable each of `widgets`."""
    for widget in widgets:
        widget.setEnabled(is_enabled)


def get_selected_rows(view: QAbstractItemView) -> set[int]:
    """Return the selected row indices of `view`. It reads ranges, which is fast for thousands of rows."""
    selection = view.selectionModel()
    assert selection
    ranges = list(selection.selection())  # type: ignore[call-overload]
    return {row for row_range in ranges for row in range(row_range.top(), row_range.bottom() + 1)}


def create_single_shot_timer(owner: QObject, delay_ms: int, callback: Callable[[], object]) -> QTimer:
    """Return a stopped timer that calls `callback` once, `delay_ms` after its latest `start`."""
    timer = QTimer(owner)
    timer.setSingleShot(True)
    timer.setInterval(delay_ms)
    timer.timeout.connect(callback)
    return timer


def ask_question(parent: QWidget, question: str, *answers: str) -> str | None:
    """Show `question` in a modal dialog. Return the selected one of `answers`, or None for Cancel (default)."""
    box = QMessageBox(QMessageBox.Icon.Question, "FiberPilot", question, QMessageBox.StandardButton.Cancel, parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    buttons = {box.addButton(answer, QMessageBox.ButtonRole.AcceptRole): answer for answer in answers}
    box.setDefaultButton(QMessageBox.StandardButton.Cancel)
    box.exec()
    box.deleteLater()
    return next((answer for button, answer in buttons.items() if button is box.clickedButton()), None)
