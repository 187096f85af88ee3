"""A sortable table of per-target scores."""

from typing import Any

import numpy as np
from PyQt6.QtCore import QAbstractTableModel, QModelIndex, QSignalBlocker, Qt, pyqtSignal
from PyQt6.QtWidgets import QHeaderView, QTableView

from app.files.formats.hdf5 import Arrays
from app.gui.widgets.controls import get_selected_rows
from app.gui.widgets.text import format_tooltip, shorten_target_name

Role = Qt.ItemDataRole
COLUMNS = {  # score key: (title, format, tooltip)
    "names": ("Target", "{}", "An asterisk marks a held-out target. Sorting by this column restores the list order."),
    "measured_correlation": ("Measured", "{:.3f}", "Pearson correlation of the target and the camera frame."),
    "predicted_correlation": ("Predicted", "{:.3f}", "Pearson correlation of the target and the Model's prediction."),
    "light_share": ("Light", "{:.0%}", "Measured power on the target, as a fraction of the maximum transmitted power."),
}
COLUMN_KEYS = list(COLUMNS)


class _ScoreModel(QAbstractTableModel):
    def __init__(self) -> None:
        super().__init__()
        self.scores: Arrays = {}
        self.order = np.arange(0)  # target index of each row

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.order)

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        return len(COLUMNS)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Role.DisplayRole) -> Any:
        if orientation == Qt.Orientation.Horizontal and role in (Role.DisplayRole, Role.ToolTipRole):
            title, _, tooltip = COLUMNS[COLUMN_KEYS[section]]
            return title if role == Role.DisplayRole else format_tooltip(tooltip)
        return None

    def data(self, index: QModelIndex, role: int = Role.DisplayRole) -> Any:
        if role not in (Role.DisplayRole, Role.ToolTipRole):
            return None
        key, target = COLUMN_KEYS[index.column()], self.order[index.row()]
        if role == Role.ToolTipRole:
            saturated_count = self.scores["saturated_pixels"][target] if "saturated_pixels" in self.scores else 0
            suffix = f", {saturated_count} saturated pixels" if saturated_count else ""
            return format_tooltip(self.scores["names"][target] + suffix)
        if key == "names":
            return shorten_target_name(self.scores[key][target]) + (" *" if self.scores["held_out"][target] else "")
        return COLUMNS[key][1].format(self.scores[key][target]) if key in self.scores else "–"

    def set_scores(self, scores: Arrays, column: int, is_descending: bool) -> None:
        """Replace the data with `scores`, sorted by `column`. Column 0 keeps the targets' original order."""
        self.beginResetModel()
        self.scores, order = scores, np.arange(len(scores.get("names", ())))
        if column > 0 and COLUMN_KEYS[column] in scores:
            order = np.argsort(scores[COLUMN_KEYS[column]], kind="stable")
        self.order = order[::-1] if is_descending else order
        self.endResetModel()


class ScoreTable(QTableView):
    """One row for each target. `target_index` is the current target, independent of the sort order."""

    current_target_changed = pyqtSignal()

    def __init__(self) -> None:
        super().__init__()
        self.target_index, self._model = 0, _ScoreModel()
        self.setModel(self._model)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setTabKeyNavigation(False)
        self.setMinimumHeight(110)
        header, row_header = self.horizontalHeader(), self.verticalHeader()
        assert header is not None
        assert row_header is not None
        row_header.hide()
        row_header.setDefaultSectionSize(self.fontMetrics().height() + 5)
        self._header = header
        for index, (title, _, _) in enumerate(COLUMNS.values()):
            header.resizeSection(index, self.fontMetrics().horizontalAdvance(title) + 22)
        header.setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        header.setHighlightSections(False)
        header.setSortIndicator(0, Qt.SortOrder.AscendingOrder)
        header.setSortIndicatorShown(True)
        header.sectionPressed.disconnect()  # Pressing a header would otherwise select its column.
        header.sortIndicatorChanged.connect(lambda: self.show_scores(self._model.scores))

    def show_scores(self, scores: Arrays) -> None:
        """Display `scores` in the current sort order, keeping the current target selected."""
        is_descending = self._header.sortIndicatorOrder() == Qt.SortOrder.DescendingOrder
        self._model.set_scores(scores, self._header.sortIndicatorSection(), is_descending)
        if scores:
            self.target_index = min(self.target_index, len(self._model.order) - 1)
            with QSignalBlocker(self):
                self.selectRow(int(np.flatnonzero(self._model.order == self.target_index)[0]))

    @property
    def scores(self) -> Arrays:
        return self._model.scores

    def get_playback_order(self) -> list[int]:
        """Return target indices in table order: those selected if there are several, otherwise all."""
        rows = sorted(get_selected_rows(self))
        return [int(target) for target in (self._model.order[rows] if len(rows) > 1 else self._model.order)]

    def currentChanged(self, current: QModelIndex, previous: QModelIndex) -> None:
        super().currentChanged(current, previous)
        if current.isValid():
            self.target_index = int(self._model.order[current.row()])
            self.current_target_changed.emit()
