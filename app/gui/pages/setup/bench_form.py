"""The form that edits the config's `bench` section."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from PyQt6.QtCore import pyqtSignal
from PyQt6.QtWidgets import QComboBox, QFileDialog, QFormLayout, QLineEdit, QWidget

from app.gui import theme
from app.gui.pages.setup import bench_fields
from app.gui.pages.setup.bench_fields import DRIVER_FIELDS, DRIVER_LABELS, INITIAL_SETTINGS, FieldSpec
from app.gui.widgets.controls import CollapsibleSection, create_button
from app.gui.widgets.inputs import ChoiceInput
from app.gui.widgets.layouts import create_column, create_form, create_row
from app.gui.widgets.text import with_tooltip
from app.procedures.results import ScanResult


class FieldEditor(QWidget):
    """The input widget of one FieldSpec. It emits `edited` with the parsed value, or None if cleared."""

    edited = pyqtSignal(object)

    def __init__(self, field: FieldSpec) -> None:
        super().__init__()
        line_count = {"pair": 2, "choice": 0, "measured": 0}.get(field.editor_type, 1)
        self.field, self.line_edits = field, [QLineEdit() for _ in range(line_count)]
        labels = {option: {None: "none", True: "yes", False: "no"}.get(option, str(option)) for option in field.options}
        self.choice = ChoiceInput(labels, field.tooltip)
        widgets: list[QWidget] = [self.choice] if field.editor_type in ("choice", "scanned") else [*self.line_edits]
        if field.editor_type == "scanned":
            self.choice.setLineEdit(self.line_edits[0])
            self.choice.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
            self.choice.setCompleter(None)
        if field.editor_type == "file":
            widgets.append(create_button("…", "Choose the file.", self._browse))
        if field.editor_type == "measured":
            tooltip = f"{field.tooltip} Remove it from the config."
            widgets.append(create_button("Remove", tooltip, lambda: self.edited.emit(None)))
        for line_edit in self.line_edits:
            line_edit.setPlaceholderText(field.placeholder)
            line_edit.setMinimumWidth(40)
            line_edit.textEdited.connect(self._emit_value)
        self.choice.activated.connect(self._emit_value)
        self.setLayout(create_row(*widgets))
        with_tooltip(self, field.tooltip)

    def set_value_silently(self, value: Any) -> None:
        """Display `value` without emitting `edited`."""
        if self.field.editor_type == "choice":
            self.choice.set_value_silently(value)
        values = value if isinstance(value, list) else [value] * len(self.line_edits)
        for line_edit, component in zip(self.line_edits, values, strict=False):
            line_edit.setText("" if component is None else str(component))

    def set_suggestions(self, names: list[str]) -> None:
        """List `names` in the drop-down, keeping the entered text."""
        entered_text = self.line_edits[0].text()
        self.choice.set_options({name: name for name in names})
        self.line_edits[0].setText(entered_text)

    def _browse(self) -> None:
        if file := QFileDialog.getOpenFileName(self, self.field.label)[0]:
            self.line_edits[0].setText(file)
            self._emit_value()

    def _emit_value(self) -> None:
        texts, editor_type = [line_edit.text().strip() for line_edit in self.line_edits], self.field.editor_type
        if editor_type == "choice":
            self.edited.emit(self.choice.get_value())
        elif editor_type == "pair":
            self.edited.emit([bench_fields.parse_number(text) for text in texts] if any(texts) else None)
        elif editor_type == "number" or (self.field.key == "slm.monitor" and texts[0].isdecimal()):
            self.edited.emit(bench_fields.parse_number(texts[0]))
        else:
            self.edited.emit(texts[0].strip('"') or None)


class BenchForm(QWidget):
    """Edits bench settings. Edits are stored per driver, so switching drivers does not discard them."""

    changed = pyqtSignal()

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.driver = ChoiceInput(DRIVER_LABELS, "The type of bench that displays masks and acquires frames.")
        self.editors = {name: {spec.key: FieldEditor(spec) for spec in specs} for name, specs in DRIVER_FIELDS.items()}
        self._base_settings = dict(INITIAL_SETTINGS)
        self._edits: dict[str, dict[str, Any]] = {driver: {} for driver in DRIVER_LABELS}
        self._forms: list[QFormLayout] = [create_form({"Bench": self.driver}), create_form({})]
        for driver, editors in self.editors.items():
            for key, editor in editors.items():
                self._forms[editor.field.is_advanced].addRow(editor.field.label, editor)
                editor.edited.connect(partial(self._record_edit, driver, key))
        self._advanced_section = CollapsibleSection(self._forms[1])
        self.setLayout(create_column(self._forms[0], self._advanced_section))
        self.driver.currentIndexChanged.connect(self._update_row_visibility)
        self.show_settings(settings, keep_edits=False)

    def get_settings(self) -> dict[str, Any]:
        """Return the selected driver's settings with the edits applied."""
        return self.capture_edits()({})

    def capture_edits(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """Return a function that applies the current edits to the active bench settings.

        If those are for another driver, it applies the edits to the selected driver's base settings.
        """
        driver = self.driver.get_value()
        base, edits = self._base_settings[driver], dict(self._edits[driver])

        def apply_edits(active_settings: dict[str, Any]) -> dict[str, Any]:
            tree = active_settings if active_settings.get("driver") == driver else base
            # Apply resources and drivers last, because they determine which other keys are valid.
            for key in sorted(edits, key=lambda key: key.endswith(("resource", "driver"))):
                tree = bench_fields.with_setting(tree, key, edits[key])
            return tree

        return apply_edits

    def highlight_errors(self, message: str) -> str:
        """Highlight the fields that the config error `message` names. Return it with labels in place of keys."""
        for key, editor in self.editors[self.driver.get_value()].items():
            message, match_count = re.subn(rf"\bbench\.{re.escape(key)}(\.\d)?\b(?!\.\w)", editor.field.label, message)
            if match_count:
                editor.setStyleSheet(f"QLineEdit {{ border: 1px solid {theme.RED}; }}")
                if editor.field.is_advanced:
                    self._advanced_section.toggle_button.setChecked(True)
        return message

    def show_settings(self, settings: dict[str, Any], *, keep_edits: bool) -> None:
        """Display the Lab's active `settings`. Pending edits are discarded unless `keep_edits` is set."""
        driver = settings["driver"]
        self._base_settings[driver] = settings
        if not keep_edits:
            self._edits[driver] = {}
            self.driver.set_value_silently(driver)
        for name, editors in self.editors.items():
            for key, editor in editors.items():
                editor.setStyleSheet("")
                base_value = bench_fields.get_nested_value(self._base_settings[name], key)
                editor.set_value_silently(self._edits[name].get(key, base_value))
        self._update_row_visibility()

    def show_scan_result(self, result: ScanResult) -> None:
        """Suggest the devices in `result`, and fill in an empty GenTL producer from the first camera."""
        editors = self.editors["devices"]
        editors["slm.monitor"].set_suggestions([monitor["name"] for monitor in result.monitors])
        editors["camera.serial"].set_suggestions([camera["serial"] for camera in result.cameras])
        for key, editor in editors.items():
            if key.endswith("resource"):
                editor.set_suggestions(result.instruments)
        has_producer = bool(editors["camera.producer"].line_edits[0].text())
        if result.cameras and bench_fields.has_genicam(self.get_settings()) and not has_producer:
            editors["camera.producer"].set_value_silently(producer := str(result.cameras[0]["producer"]))
            self._record_edit("devices", "camera.producer", producer)

    def _record_edit(self, driver: str, key: str, value: Any) -> None:
        self._edits[driver][key] = value
        self.editors[driver][key].setStyleSheet("")
        self._update_row_visibility()

    def _update_row_visibility(self) -> None:
        settings, selected_driver = self.get_settings(), self.driver.get_value()
        for driver, editors in self.editors.items():
            for editor in editors.values():
                is_visible = driver == selected_driver and bench_fields.is_field_applicable(editor.field, settings)
                self._forms[editor.field.is_advanced].setRowVisible(editor, is_visible)
        self.changed.emit()
