"""Functions that arrange widgets in rows, columns, forms and splitters."""

from collections.abc import Mapping
from functools import partial

from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QBoxLayout, QFormLayout, QFrame, QLabel, QLayout, QScrollArea, QSplitter, QWidget

Direction = QBoxLayout.Direction
LayoutItem = QWidget | QLayout | None  # None inserts stretchable space.
Margins = tuple[int, int, int, int]  # left, top, right and bottom, in pixels


def _create_box_layout(
    direction: Direction, *items: LayoutItem, stretch: LayoutItem = None, spacing: int = -1, margins: Margins = (0,) * 4
) -> QBoxLayout:
    """Lay out `items` along `direction`. A `spacing` of -1 selects the style's default."""
    layout = QBoxLayout(direction)
    layout.setContentsMargins(*margins)
    layout.setSpacing(spacing)
    for item in items:
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item, item is stretch)
        else:
            layout.addWidget(item, item is stretch)
    return layout


create_row = partial(_create_box_layout, Direction.LeftToRight)
"""Lay out `items` horizontally. The item `stretch` takes the remaining width."""

create_column = partial(_create_box_layout, Direction.TopToBottom)
"""Lay out `items` vertically. The item `stretch` takes the remaining height."""


def create_form(rows: Mapping[str, QWidget]) -> QFormLayout:
    """Create a form from a mapping of labels to widgets. Each label copies its widget's tooltip."""
    layout = QFormLayout()
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setVerticalSpacing(5)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for label_text, widget in rows.items():
        (label := QLabel(label_text)).setToolTip(widget.toolTip())
        layout.addRow(label, widget)
    return layout


def wrap_in_frame(layout: QLayout, *, is_card: bool = False) -> QFrame:
    """Return a widget that contains `layout`, with a background and margins if `is_card`."""
    (frame := QFrame()).setLayout(layout)
    if is_card:
        frame.setObjectName("card")
        layout.setContentsMargins(10, 8, 10, 8)
    return frame


def create_scroll_area(layout: QLayout) -> QScrollArea:
    """Wrap `layout` in a frameless scroll area."""
    area = QScrollArea()
    area.setWidget(wrap_in_frame(layout))
    area.setWidgetResizable(True)
    area.setFrameShape(QScrollArea.Shape.NoFrame)
    area.setMinimumWidth(200)
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    return area


def create_splitter(orientation: Qt.Orientation, sizes: dict[QWidget, int]) -> QSplitter:
    """Create a splitter of the widgets in `sizes`, which maps each to its initial size in pixels."""
    splitter = QSplitter(orientation)
    splitter.setChildrenCollapsible(False)
    splitter.setHandleWidth(6)
    for index, widget in enumerate(sizes):
        splitter.addWidget(widget)
        splitter.setStretchFactor(index, 1)
    splitter.setSizes(sizes.values())
    return splitter


def create_equal_width_row(*widgets: QWidget) -> QWidget:
    """Return a row in which all `widgets` have the same width, regardless of their captions."""
    layout = create_row(*widgets)
    for index, widget in enumerate(widgets):
        widget.setSizePolicy(widget.sizePolicy().Policy.Ignored, widget.sizePolicy().Policy.Expanding)
        layout.setStretch(index, 1)
    return wrap_in_frame(layout)
