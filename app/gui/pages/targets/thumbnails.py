"""The gallery of targets. Only visible thumbnails are rendered, on a background thread."""

import time
from collections import OrderedDict
from typing import Any

from PyQt6.QtCore import QAbstractListModel, QModelIndex, QSize, Qt, pyqtSignal
from PyQt6.QtGui import QColor, QImage, QPainter, QPaintEvent
from PyQt6.QtWidgets import QListView, QStyle, QStyledItemDelegate, QStyleOptionViewItem

from app.files.layout import Layout
from app.files.target_sources.placement import render_thumbnail
from app.files.target_sources.target import Target
from app.gui import theme
from app.gui.session import Session
from app.gui.widgets.controls import create_single_shot_timer
from app.gui.widgets.text import format_tooltip, shorten_target_name

THUMBNAIL_SIDE_PX, CELL_SIZE = 64, QSize(84, 92)
MAX_CACHED_THUMBNAILS, MAX_BATCH_DURATION_S = 3000, 0.1
PLACEHOLDER_TEXT = "Drop images or directories here.\n\nPNG, JPEG, BMP, TIFF, .npy, .npz, .mat, MNIST or EMNIST"


class _TargetListModel(QAbstractListModel):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[Target] = []

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.targets)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role not in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.ToolTipRole):
            return None
        target = self.targets[index.row()]
        tooltip = f"{target.name}, {target.shape[0]} × {target.shape[1]} pixels"
        return target.name if role == Qt.ItemDataRole.DisplayRole else format_tooltip(tooltip)


class _ThumbnailDelegate(QStyledItemDelegate):
    """Paints thumbnails from the cache `images`, and requests those that are missing or outdated."""

    rendered = pyqtSignal()

    def __init__(self, session: Session, model: _TargetListModel) -> None:
        super().__init__()
        self._model, self._executor = model, session.create_executor()
        self.images: OrderedDict[tuple[int, int], tuple[Layout, QImage]] = OrderedDict()
        self._pending_targets: dict[Target, None] = {}
        self._render_timer = create_single_shot_timer(self, 0, self._submit_pending)

    def sizeHint(self, option: QStyleOptionViewItem, index: QModelIndex) -> QSize:
        return CELL_SIZE

    def paint(self, painter: QPainter | None, option: QStyleOptionViewItem, index: QModelIndex) -> None:
        assert painter
        target, cell = self._model.targets[index.row()], option.rect
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(cell.adjusted(1, 1, -1, -1), QColor(theme.ACCENT))
        layout, image = self.images.get((target.stack_id, target.index), (None, None))
        if image:
            painter.drawImage(cell.left() + (cell.width() - THUMBNAIL_SIDE_PX) // 2, cell.top() + 6, image)
        if layout is not target.layout and layout != target.layout:
            self._pending_targets[target] = None
            self._render_timer.start()
        name = shorten_target_name(target.name)
        name = option.fontMetrics.elidedText(name, Qt.TextElideMode.ElideMiddle, cell.width() - 4)
        painter.setPen(QColor(theme.TEXT))
        painter.drawText(cell.adjusted(0, THUMBNAIL_SIDE_PX + 8, 0, 0), Qt.AlignmentFlag.AlignHCenter, name)

    def _submit_pending(self) -> None:
        """Render the pending targets. Those that stay visible and missing are requested again when painted."""
        if self._pending_targets and not self._executor.pending_count:
            targets, self._pending_targets = list(self._pending_targets), {}
            self._executor.submit(lambda: _render_thumbnails(targets[::-1]), self._cache_images)

    def _cache_images(self, images: dict[Target, QImage]) -> None:
        for target, image in images.items():
            self.images.pop((target.stack_id, target.index), None)
            self.images[target.stack_id, target.index] = target.layout, image
        while len(self.images) > MAX_CACHED_THUMBNAILS:
            self.images.popitem(last=False)
        self._pending_targets = {}
        self.rendered.emit()


class TargetGallery(QListView):
    """A multi-selection list of target thumbnails."""

    current_target_changed = pyqtSignal()

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._model = _TargetListModel()
        self.thumbnails = _ThumbnailDelegate(session, self._model)
        self.thumbnails.rendered.connect(self.redraw)
        self.setModel(self._model)
        self.setItemDelegate(self.thumbnails)
        self.setFlow(QListView.Flow.LeftToRight)
        self.setWrapping(True)
        self.setResizeMode(QListView.ResizeMode.Adjust)
        self.setUniformItemSizes(True)
        self.setLayoutMode(QListView.LayoutMode.Batched)
        self.setBatchSize(2000)
        self.setSelectionMode(QListView.SelectionMode.ExtendedSelection)
        self.setVerticalScrollMode(QListView.ScrollMode.ScrollPerPixel)

    def show_targets(self, targets: list[Target], current_index: int) -> None:
        """Display `targets` and select `current_index`.

        The list is not copied, so after replacing an item it is enough to call `redraw`.
        """
        self._model.beginResetModel()
        self._model.targets = targets
        self._model.endResetModel()
        self.setCurrentIndex(self._model.index(min(current_index, len(targets) - 1)))
        self.current_target_changed.emit()

    def redraw(self) -> None:
        """Schedule a repaint of the visible thumbnails."""
        if viewport := self.viewport():
            viewport.update()

    def currentChanged(self, current: QModelIndex, previous: QModelIndex) -> None:
        super().currentChanged(current, previous)
        self.current_target_changed.emit()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        super().paintEvent(event)
        if not self._model.targets and (viewport := self.viewport()):
            painter = QPainter(viewport)
            painter.setPen(QColor(theme.DIM))
            painter.drawText(viewport.rect(), Qt.AlignmentFlag.AlignCenter, PLACEHOLDER_TEXT)
            painter.end()


def _render_thumbnails(targets: list[Target]) -> dict[Target, QImage]:
    """Render `targets` in order for about MAX_BATCH_DURATION_S, as the view may have scrolled by then."""
    images, deadline = {}, time.monotonic() + MAX_BATCH_DURATION_S
    for target in targets:
        side = THUMBNAIL_SIDE_PX
        pixels = render_thumbnail(target, side).tobytes()
        images[target] = QImage(pixels, side, side, side, QImage.Format.Format_Grayscale8).copy()
        if time.monotonic() > deadline:
            break
    return images
