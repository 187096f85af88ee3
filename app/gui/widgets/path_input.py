"""An input for file paths, and file dialogs that start in the last used directory."""

from pathlib import Path

from PyQt6.QtWidgets import QFileDialog, QLineEdit, QWidget

from app.errors import LabError
from app.files.targets import FILE_PATTERNS
from app.gui.widgets import controls
from app.gui.widgets.layouts import create_row
from app.gui.widgets.preferences import UserPreferences
from app.gui.widgets.text import with_tooltip
from app.services.paths import expand_path

DEFAULT_KEY = "imaging"  # preferences key of the last used directory


class PathInput(QWidget):
    """A line edit with a browse button. `label` names the file in prompts, e.g. "the masks"."""

    def __init__(
        self, preferences: UserPreferences, label: str, tooltip: str, file_filter: str, directory_key: str = DEFAULT_KEY
    ) -> None:
        super().__init__()
        self._label = label

        def browse_file() -> None:
            if file := prompt_open_path(self, preferences, label, file_filter, directory_key):
                self.line_edit.setText(str(file))

        self.line_edit = with_tooltip(QLineEdit(), tooltip)
        browse_button = controls.create_button("…", f"Choose {label}.", browse_file)
        self.setLayout(create_row(self.line_edit, browse_button, stretch=self.line_edit))
        with_tooltip(self, tooltip)

    def get_path(self) -> Path:
        """Return the entered path. Raises LabError if the input is empty."""
        if not (path := parse_path(self.line_edit)):
            raise LabError(f"Choose {self._label} first.")
        return path


def parse_path(line_edit: QLineEdit) -> Path | None:
    """Return the expanded path in `line_edit`, or None if it is empty."""
    text = line_edit.text().strip().strip('"')  # Windows copies paths with quotes.
    return expand_path(text) if text else None


def prompt_open_path(
    parent: QWidget, preferences: UserPreferences, description: str, file_filter: str, directory_key: str = DEFAULT_KEY
) -> Path | None:
    """Prompt for an existing file that matches the Qt `file_filter`. Return None if canceled."""
    directory, filters = preferences.get_last_directory(directory_key), f"{file_filter};;All files (*)"
    selection = QFileDialog.getOpenFileName(parent, f"Choose {description}", directory, filters)[0]
    return _record_selection(preferences, directory_key, selection)


def prompt_save_path(parent: QWidget, preferences: UserPreferences, name: str, formats: dict[str, str]) -> Path | None:
    """Prompt for an output file. Return None if canceled.

    `formats` maps each allowed suffix to its label. If the returned file exists, the user has agreed to replace it.
    """
    dialog = QFileDialog(parent, "Save as", preferences.get_last_directory(DEFAULT_KEY))
    filters = {f"{label} (*{suffix})": suffix for suffix, label in formats.items()}
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setNameFilters(filters)
    dialog.setDefaultSuffix(next(iter(formats)))
    dialog.filterSelected.connect(lambda selection: dialog.setDefaultSuffix(filters[selection]))
    dialog.selectFile(name)
    selection = dialog.selectedFiles()[0] if dialog.exec() else ""
    dialog.deleteLater()
    if selection and Path(selection).suffix.lower() not in formats:  # e.g. "beads_0.5um"
        selection += f".{dialog.defaultSuffix()}"
        question = f"{selection} exists. Replace it?"
        if Path(selection).exists() and not controls.ask_question(parent, question, "Replace"):
            return None
    return _record_selection(preferences, DEFAULT_KEY, selection)


def prompt_image_files(parent: QWidget, preferences: UserPreferences, title: str, directory_key: str) -> list[str]:
    """Prompt for image or array files. Return an empty list if canceled."""
    file_filter = f"Images and arrays ({' '.join(FILE_PATTERNS)});;All files (*)"
    files = QFileDialog.getOpenFileNames(parent, title, preferences.get_last_directory(directory_key), file_filter)[0]
    _record_selection(preferences, directory_key, files[0] if files else "")
    return files


def prompt_image_directory(parent: QWidget, preferences: UserPreferences, title: str, directory_key: str) -> str:
    """Prompt for a directory of images. Return "" if canceled."""
    directory = QFileDialog.getExistingDirectory(parent, title, preferences.get_last_directory(directory_key))
    _record_selection(preferences, directory_key, directory)
    return directory


def prompt_export_directory(parent: QWidget, preferences: UserPreferences) -> str:
    """Prompt for the output directory of an export. Return "" if canceled."""
    if directory := QFileDialog.getExistingDirectory(parent, "Export to", preferences.get_last_directory("export")):
        preferences.set_last_directory("export", Path(directory))
    return directory


def _record_selection(preferences: UserPreferences, directory_key: str, selection: str) -> Path | None:
    """Store the directory of `selection` under `directory_key`. Return its path, or None if it is empty."""
    if selection:
        preferences.set_last_directory(directory_key, Path(selection).parent)
    return Path(selection) if selection else None
