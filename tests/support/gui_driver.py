"""Drives the main window with simulated mouse and keyboard input."""

from pathlib import Path

from PyQt6.QtCore import QMimeData, QPointF, Qt, QUrl
from PyQt6.QtGui import QDropEvent

from app.gui.main_window import MainWindow
from app.gui.widgets import controls
from app.gui.widgets.preferences import UserPreferences

LEFT_BUTTON = Qt.MouseButton.LeftButton


class GuiDriver:
    """Simulates a user. Dialogs take their replies from `answers` and are recorded in `questions`."""

    def __init__(self, qtbot, monkeypatch):
        self.qtbot, self.windows, self.answers, self.questions = qtbot, [], [], []
        monkeypatch.setattr(controls, "ask_question", self._answer_question)

    def open_window(self, lab, run=None):
        """Show a main window for `lab`, with the directory `run` as its current run if there is one."""
        self.window = MainWindow(lab, UserPreferences(Path("preferences").absolute()))
        self.windows.append(self.window)
        self.window.show()
        if run:
            self.window.session.open_run(Path(run))
        self.wait_until_idle()
        return self.window

    def show_page(self, name):
        """Click the navigation button `name` and return its page."""
        self.click(self.window.navigation_buttons[name])
        return self.window.pages[name]

    def click(self, widget, wait=True):
        """Click a visible, enabled `widget`. If `wait` is set, wait until the session is idle."""
        assert widget.isVisible()
        assert widget.isEnabled()
        self.qtbot.mouseClick(
            widget,
            LEFT_BUTTON,
            pos=widget.rect().center() if widget.inherits("QPushButton") else _get_indicator_position(widget),
        )
        if wait:
            self.wait_until_idle()

    def click_pixel(self, image_view, row, column):
        point = image_view.canvas.mapFromScene(image_view.view.mapViewToScene(QPointF(column + 0.5, row + 0.5)))
        self.qtbot.mouseClick(image_view.canvas.viewport(), LEFT_BUTTON, pos=point)
        self.wait_until_idle()

    def enter_text(self, line_edit, text):
        line_edit.selectAll()
        self.qtbot.keyClick(line_edit, Qt.Key.Key_Delete)
        self.qtbot.keyClicks(line_edit, text)
        self.qtbot.keyClick(line_edit, Qt.Key.Key_Return)

    def select_option(self, choice, text):
        assert choice.isEnabled()
        choice.setCurrentIndex(index := choice.findText(text))
        assert index >= 0
        choice.activated.emit(index)
        self.wait_until_idle()

    def drop_files(self, *paths):
        data = QMimeData()
        data.setUrls([QUrl.fromLocalFile(str(Path(path).absolute())) for path in paths])
        modifiers = Qt.KeyboardModifier.NoModifier
        self.window.dropEvent(QDropEvent(QPointF(), Qt.DropAction.CopyAction, data, LEFT_BUTTON, modifiers))
        self.wait_until_idle()

    def wait_until(self, condition):
        self.qtbot.waitUntil(lambda: bool(condition()), timeout=30_000)

    def wait_until_idle(self):
        self.qtbot.wait(1)
        self.wait_until(lambda: self.window.session.is_idle or self.window.isHidden())

    @property
    def notice_text(self):
        """The text of the current notice, or ""."""
        notice = self.window.notice_bar.notice
        return notice.text if notice else ""

    def _answer_question(self, parent, question, *answers):
        self.questions.append(question)
        answer = self.answers.pop(0)
        assert answer in (*answers, None)
        return answer


def _get_indicator_position(widget):
    """Return a point on a checkbox's indicator, as clicks beyond its label are ignored."""
    point = widget.rect().center()
    point.setX(8)
    return point


def get_curves(charts):
    """Return the y values of every non-empty series in the ChartGrid `charts`, by (plot title, series name)."""
    return {
        (chart.plot.title, series.name): list(series.y)
        for chart in charts.charts
        for series in chart.plot.nonempty_series
    }
