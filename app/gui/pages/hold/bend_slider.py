"""A slider that bends the emulator's fiber, even while a step runs."""

from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QSlider, QWidget

from app.gui.session import Session
from app.gui.widgets.layouts import create_column, create_row
from app.gui.widgets.text import TextLabel, create_heading, with_tooltip

TICKS_PER_BEND_UNIT = 50  # for the step-index fiber; a measured series has one tick per matrix


class BendSlider(QWidget):
    """Sets the emulator's bend. Hidden for other benches."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._ticks_per_unit = session, TICKS_PER_BEND_UNIT
        self._range_settings: object = None  # settings for which the range has been requested
        tooltip = "A bend of 1 halves the speckle correlation with bend 0. A measured series moves in whole steps."
        self.slider = with_tooltip(QSlider(Qt.Orientation.Horizontal), tooltip)
        self._value_label = TextLabel(wrap=False)
        self._value_label.setMinimumWidth(36)
        slider_row = create_row(self.slider, self._value_label, stretch=self.slider)
        self.setLayout(create_column(create_heading("Bend the fiber"), slider_row))
        self.slider.setEnabled(False)
        self.slider.valueChanged.connect(self._apply_bend)

    def refresh(self, is_page_visible: bool) -> None:
        """Update the slider's range if the bench settings have changed and `is_page_visible`."""
        lab = self._session.lab
        self.setVisible(lab.emulated)
        settings = lab.config.bench
        if settings.driver != "emulator" or settings == self._range_settings or not is_page_visible:
            return
        self._range_settings, self._ticks_per_unit = settings, 1 if settings.matrix else TICKS_PER_BEND_UNIT
        self.slider.setEnabled(False)
        if settings.matrix:  # The length of the series is known only after its file is read.
            self._session.bench_executor.submit_latest("bends", lambda: lab.bends, self._set_range)
        else:
            self._set_range(lab.bends)

    def _set_range(self, bend_range: tuple[float, float]) -> None:
        self.slider.blockSignals(True)
        self.slider.setRange(*(round(self._ticks_per_unit * limit) for limit in bend_range))
        self.slider.setPageStep(max(self._ticks_per_unit // 5, 5))
        self.slider.setValue(round(self._ticks_per_unit * self._session.lab.bent))
        self.slider.blockSignals(False)
        self.slider.setEnabled(bend_range[0] < bend_range[1])
        self._value_label.set_message(f"{self._session.lab.bent:g}")

    def _apply_bend(self, position: int) -> None:
        self._session.lab.bend(position / self._ticks_per_unit)
        self._value_label.set_message(f"{position / self._ticks_per_unit:g}")
