"""Input widgets for numbers and for choices."""

import re
from collections.abc import Mapping
from typing import Any

from PyQt6.QtCore import QEvent, QLocale, QObject, QSignalBlocker, Qt
from PyQt6.QtGui import QFocusEvent, QValidator
from PyQt6.QtWidgets import QComboBox, QDoubleSpinBox, QToolTip, QWidget

from app.gui.widgets.controls import create_single_shot_timer
from app.gui.widgets.text import with_tooltip


class NumberInput(QDoubleSpinBox):
    """A spin box that clamps typed values. If `none_text` is set, the minimum displays it and means None."""

    def __init__(
        self,
        minimum: float,
        maximum: float,
        step: float,
        tooltip: str,
        *,
        unit: str = "",
        decimals: int = 0,
        none_text: str = "",
        value: float = 0,
    ) -> None:
        super().__init__()
        self.setLocale(QLocale.c())
        self.configure_range(minimum, maximum, step, unit, decimals)
        self.setValue(value)
        self.setSpecialValueText(none_text)
        self.setKeyboardTracking(False)
        self.setMinimumWidth(70)
        self._select_timer = create_single_shot_timer(self, 0, lambda: self.selectAll() if self.hasFocus() else None)
        with_tooltip(self, tooltip)
        _WheelEventFilter(self)

    def configure_range(self, minimum: float, maximum: float, step: float, unit: str, decimals: int) -> None:
        """Set the range, step, unit and precision without emitting signals."""
        with QSignalBlocker(self):
            self.setDecimals(decimals)
            self.setRange(minimum, maximum)
            self.setSingleStep(step)
            self.setSuffix(unit if unit in ("", "°") else f" {unit}")

    def validate(self, text: str | None, position: int) -> tuple[QValidator.State, str, int]:
        """Accept any number. Qt's validator drops keystrokes that exceed the range, which turns 40 into 4."""
        is_valid = text == self.specialValueText() != "" or self._parse_number(text) is not None
        return QValidator.State.Acceptable if is_valid else QValidator.State.Intermediate, text or "", position

    def valueFromText(self, text: str | None) -> float:
        """Parse `text` and clamp it to the range. A tooltip states the range if the value was clamped."""
        parsed = self._parse_number(text)
        value = self.minimum() if parsed is None else min(max(parsed, self.minimum()), self.maximum())
        if parsed not in (None, value) and self.isVisible():
            limits = f"Valid range: {self.minimum():g} to {self.maximum():g}."
            QToolTip.showText(self.mapToGlobal(self.rect().bottomLeft()), limits, self)
        return round(value, self.decimals())

    def focusInEvent(self, event: QFocusEvent | None) -> None:
        """Select the text, so that typing replaces it."""
        super().focusInEvent(event)
        self._select_timer.start()

    def _parse_number(self, text: str | None) -> float | None:
        """Return the only number in `text`, or None.

        A comma is the decimal separator, or the thousands separator if the input has no decimals.
        """
        normalized = (text or "").replace(",", "." if self.decimals() else "")
        numbers = re.findall(r"-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?", normalized)
        return float(numbers[0]) if len(numbers) == 1 else None

    def get_optional_value(self) -> float | None:
        """Return the value, or None if `none_text` is displayed."""
        return None if self.specialValueText() and self.value() == self.minimum() else self.value()

    def get_optional_int(self) -> int | None:
        """Return the value rounded to an integer, or None if `none_text` is displayed."""
        return None if (value := self.get_optional_value()) is None else round(value)

    def set_value_silently(self, value: float | None) -> None:
        """Set `value` without emitting signals. None selects the minimum."""
        with QSignalBlocker(self):
            self.setValue(self.minimum() if value is None else value)

    def set_config_value(self, value: float | None, none_text: str) -> None:
        """Display the positive config setting `value`. `none_text` is selectable only if the config omits it."""
        self.setSpecialValueText("" if value else none_text)
        self.setMinimum(10 ** -self.decimals() if value else 0)
        self.set_value_silently(value)


class ChoiceInput(QComboBox):
    """A combo box. `options` maps each value to its label."""

    def __init__(self, options: Mapping[Any, str], tooltip: str) -> None:
        super().__init__()
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(7)
        self.set_options(options)
        with_tooltip(self, tooltip)
        _WheelEventFilter(self)

    def set_options(self, options: Mapping[Any, str], selected_key: Any = None) -> None:
        """Replace the options and select `selected_key`, without emitting signals."""
        with QSignalBlocker(self):
            self.clear()
            self.options, self._keys = dict(options), list(options)
            self.addItems(options.values())
        self.set_value_silently(selected_key)

    def set_value_silently(self, key: Any) -> None:
        """Select `key`, or the first option if it is absent, without emitting signals."""
        with QSignalBlocker(self):
            self.setCurrentIndex(self._keys.index(key) if key in self._keys else 0)

    def get_value(self) -> Any:
        """Return the selected key, or None if there are no options."""
        return self._keys[self.currentIndex()] if self._keys else None


class _WheelEventFilter(QObject):
    """Ignores wheel events on an unfocused input, so that scrolling the page does not change it."""

    def __init__(self, widget: QWidget) -> None:
        super().__init__(widget)
        widget.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        widget.installEventFilter(self)

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        if event and event.type() == QEvent.Type.Wheel and isinstance(watched, QWidget) and not watched.hasFocus():
            event.ignore()
            return True
        return False
