"""Persistent user data: window layout, recent runs, last used directories and the log file."""

import logging
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from PyQt6.QtCore import QByteArray, QSettings, QStandardPaths
from PyQt6.QtWidgets import QSplitter, QWidget

from app.gui.widgets.controls import CollapsibleSection

MAX_RECENT_RUNS = 20
MAX_LOG_BYTES = 2_000_000


class UserPreferences:
    """Stores window.ini and fiberpilot.log in `directory`, by default the user's data directory."""

    def __init__(self, directory: Path | None = None) -> None:
        data_directory = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.GenericDataLocation)
        directory = directory or Path(data_directory, "FiberPilot")
        with suppress(OSError):  # The GUI works without it; logging reports the cause on stderr.
            directory.mkdir(parents=True, exist_ok=True)
        self._settings = QSettings(str(directory / "window.ini"), QSettings.Format.IniFormat)
        self.log_file = directory / "fiberpilot.log"
        self._handler = RotatingFileHandler(self.log_file, "a", MAX_LOG_BYTES, 2, "utf-8", True, "backslashreplace")
        self._handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.logger = logging.Logger("fiberpilot")
        self.logger.addHandler(self._handler)

    def close(self) -> None:
        """Write the settings to disk and close the log file."""
        self._settings.sync()
        self.logger.removeHandler(self._handler)  # Otherwise a late message would reopen the file.
        self._handler.close()

    def get_recent_runs(self) -> list[Path]:
        """Return the recent run directories, newest first."""
        return [Path(name) for name in self._settings.value("recent", [], list) if isinstance(name, str)]

    def add_recent_run(self, directory: Path) -> None:
        """Move `directory` to the front of the recent runs."""
        runs = dict.fromkeys([directory.absolute(), *self.get_recent_runs()])
        self._settings.setValue("recent", [str(path) for path in runs][:MAX_RECENT_RUNS])

    def get_last_directory(self, key: str) -> str:
        """Return the directory last used by the file dialogs of `key`, or ""."""
        return str(self._settings.value(f"folders/{key}", ""))

    def set_last_directory(self, key: str, directory: Path) -> None:
        """Store the `directory` last used by the file dialogs of `key`."""
        self._settings.setValue(f"folders/{key}", str(directory))

    def save_layout(self, name: str, widget: QWidget) -> None:
        """Store under `name` a window's geometry, or a page's splitter positions and expanded sections."""
        if widget.isWindow():
            self._settings.setValue(f"{name}/geometry", widget.saveGeometry())
            return
        for index, splitter in enumerate(widget.findChildren(QSplitter)):
            self._settings.setValue(f"{name}/splitter-{index}", splitter.saveState())
        for index, section in enumerate(widget.findChildren(CollapsibleSection)):
            self._settings.setValue(f"{name}/fold-{index}", section.toggle_button.isChecked())

    def restore_layout(self, name: str, widget: QWidget) -> None:
        """Apply to `widget` the layout that `save_layout` stored under `name`."""
        if widget.isWindow():
            widget.restoreGeometry(self._read_bytes(f"{name}/geometry"))
            return
        for index, splitter in enumerate(widget.findChildren(QSplitter)):
            splitter.restoreState(self._read_bytes(f"{name}/splitter-{index}"))
        for index, section in enumerate(widget.findChildren(CollapsibleSection)):
            section.toggle_button.setChecked(self._settings.value(f"{name}/fold-{index}") in (True, "true"))

    def _read_bytes(self, key: str) -> QByteArray:
        return value if isinstance(value := self._settings.value(key), QByteArray) else QByteArray()
