"""The buttons of the navigation bar, which lists the pages in workflow order."""

from PyQt6.QtCore import QRect, QSize, Qt
from PyQt6.QtGui import QColor, QFont, QKeySequence, QPainter, QPaintEvent, QPen
from PyQt6.QtWidgets import QAbstractButton

from app.gui import theme
from app.gui.widgets.text import with_tooltip

SEVERITY_SYMBOLS: dict[theme.Severity, str] = {"good": "✓", "warning": "!", "error": "!"}


class NavigationButton(QAbstractButton):
    """Shows a page's `name` and status. `number`, from 1, determines its badge and its shortcut."""

    def __init__(self, number: int, name: str) -> None:
        super().__init__()
        self._number, self.status_text = number, ""
        self.severity: theme.Severity = "plain"
        self.setText(name)
        self.setCheckable(True)
        self.setAutoExclusive(True)
        self.setShortcut(shortcut := QKeySequence(f"Ctrl+{'Alt+' if number > 10 else ''}{number % 10}"))
        self.setAttribute(Qt.WidgetAttribute.WA_Hover)
        with_tooltip(self, shortcut.toString(QKeySequence.SequenceFormat.NativeText))

    def show_status(self, status_text: str, severity: theme.Severity) -> None:
        """Display `status_text` below the page's name, in the color of `severity`."""
        if (status_text, severity) != (self.status_text, self.severity):
            self.status_text, self.severity = status_text, severity
            self.setAccessibleDescription(status_text)
            self.update()

    def sizeHint(self) -> QSize:
        return QSize(172, 56)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        painter, color, center_y = QPainter(self), QColor(theme.SEVERITY_COLORS[self.severity]), self.height() // 2
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        if self.isChecked() or self.underMouse() or self.hasFocus():
            painter.fillRect(self.rect(), QColor(theme.RAISED if self.isChecked() else theme.WINDOW))
        if self.isChecked():
            painter.fillRect(0, 0, 3, self.height(), QColor(theme.BLUE))
        painter.setPen(QPen(color, 1.5))
        painter.drawEllipse(badge := QRect(12, center_y - 12, 24, 24))
        (bold_font := QFont(self.font())).setBold(True)
        painter.setFont(bold_font)
        painter.drawText(badge, Qt.AlignmentFlag.AlignCenter, SEVERITY_SYMBOLS.get(self.severity, str(self._number)))
        painter.setPen(QColor(theme.TEXT))
        painter.drawText(46, center_y - 3, self.text())
        painter.setFont(self.font())
        painter.setPen(color)
        elided_status = self.fontMetrics().elidedText(self.status_text, Qt.TextElideMode.ElideRight, self.width() - 48)
        painter.drawText(46, center_y + 15, elided_status)
        painter.end()
