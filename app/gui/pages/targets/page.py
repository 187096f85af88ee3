"""The Targets page: builds the list of images to project."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from PyQt6.QtCore import Qt
from PyQt6.QtGui import QKeySequence, QShortcut
from PyQt6.QtWidgets import QInputDialog

from app.errors import Stopped
from app.files.formats.ambiguity import AmbiguousSourceError
from app.files.formats.image_sources import get_natural_sort_key
from app.files.layout import Layout
from app.files.target_sources.synthetic import MAX_SPOTS
from app.files.target_sources.target import Target, TargetSet
from app.files.targets import DEFAULT_DIGIT_COUNT, MAX_LOADED_TARGETS, MAX_TARGETS, load_targets
from app.gui.page import Page
from app.gui.pages.targets.placement_editor import PlacementEditor
from app.gui.pages.targets.thumbnails import TargetGallery
from app.gui.session import Session
from app.gui.theme import Severity
from app.gui.widgets import controls
from app.gui.widgets.controls import create_button, get_selected_rows
from app.gui.widgets.layouts import create_column, create_row
from app.gui.widgets.path_input import prompt_image_directory, prompt_image_files
from app.gui.widgets.text import TextLabel
from app.procedures.events import Monitor
from app.reporting.text.plurals import format_count

MAX_ANSWER_BUTTONS = 6


class TargetsPage(Page):
    """Edits `Session.targets`: a gallery of thumbnails next to the placement editor."""

    NAME = "Targets"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._executor, self._monitor = session.create_executor(), Monitor()
        self._undo_targets: list[Target] | None = None  # the list before the last removal or "Apply to all"
        self.gallery = gallery = TargetGallery(session)
        tooltip = "Images, stacks and arrays. You can also drop files here."
        self.action = create_button("Add files…", tooltip, self._choose_files, is_primary=True)
        tooltip = "All images in a directory, or the targets of a run."
        self.directory_button = create_button("Directory…", tooltip, self._choose_directory)
        self.text_button = create_button("Text…", "A few letters, in bold.", self._prompt_text)
        self.spots_button = create_button("Spots…", "Spots spread over the core.", self._prompt_spots)
        self.digits_button = create_button("Digits…", "Handwritten digits from MNIST, built in.", self._prompt_digits)
        tooltip = "Remove the selected targets. No file is deleted."
        self.remove_button = create_button("Remove", tooltip, self._remove_selected)
        tooltip = "Remove all unselected targets."
        self.keep_button = create_button("Keep selected", tooltip, lambda: self._keep_rows(get_selected_rows(gallery)))
        self.clear_button = create_button("Clear", "Remove all targets.", lambda: self._keep_rows([]))
        self.undo_button = create_button("Undo", "Undo the last removal, or Apply to all.", self._undo)
        tooltip = "Cancel loading. The list is unchanged."
        self.cancel_button = create_button("Stop loading", tooltip, self._cancel_loading)
        self.count_label = TextLabel(severity="plain")
        self.placement_editor = PlacementEditor(session)

        source_buttons = self.directory_button, self.text_button, self.spots_button, self.digits_button
        edit_buttons = self.undo_button, self.keep_button, self.remove_button, self.clear_button
        header = create_row(*source_buttons, None, self.cancel_button)
        footer = create_row(self.count_label, *edit_buttons, stretch=self.count_label)
        sidebar = create_column(header, gallery, footer, stretch=gallery)
        hint = "White is high intensity. Select targets to move, scale, rotate or invert them."
        self.build_layout(hint, sidebar, self.placement_editor, 550)
        gallery.current_target_changed.connect(self._show_current_target)
        self.placement_editor.layout_edited.connect(lambda layout: self._set_layout(get_selected_rows(gallery), layout))
        self.placement_editor.apply_to_all_requested.connect(self._set_layout_of_all)
        context = Qt.ShortcutContext.WidgetShortcut
        QShortcut(QKeySequence.StandardKey.Delete, gallery, self._remove_selected, context=context)

    def add_sources(self, sources: Sequence[str]) -> None:
        """Load `sources` (paths, or specifications such as "digits:5") in the background and append the targets."""
        sorted_sources, monitor = sorted(sources, key=get_natural_sort_key), self._monitor
        task = partial(load_targets, sorted_sources, monitor.raise_if_stopped, lenient=True, most=MAX_LOADED_TARGETS)
        self._executor.submit(task, self._append_targets, partial(self._handle_load_error, sorted_sources))
        self.session.changed.emit()

    def get_status(self) -> tuple[str, Severity]:
        count = len(self.session.targets)
        if self._executor.pending_count or not count:
            return "loading" if self._executor.pending_count else "no targets", "plain"
        return format_count(count, "target"), "good" if count <= MAX_TARGETS else "warning"

    def refresh(self) -> None:
        self.count_label.set_message(self.get_status()[0])
        self.cancel_button.setVisible(bool(self._executor.pending_count))
        self.undo_button.setVisible(self._undo_targets is not None)
        controls.set_enabled([self.remove_button, self.keep_button, self.clear_button], bool(self.session.targets))
        self._show_current_target()

    def handle_close(self) -> None:
        self._monitor.stop()

    def _append_targets(self, loaded: TargetSet) -> None:
        session, count = self.session, len(loaded.targets)
        self._undo_targets = None
        self._set_targets(session.targets + loaded.targets, len(session.targets))
        lines = [f"Added {format_count(count, 'target')}.", *loaded.skipped]
        if exceeds_limit := len(session.targets) > MAX_TARGETS:
            lines.insert(1, f"Control accepts at most {MAX_TARGETS:,}: select some and press Keep selected.")
        next_page = None if exceeds_limit else "Control" if session.calibration else "Calibrate"
        session.show_notice(" ".join(lines), "warning" if len(lines) > 1 else "good", next_page)

    def _handle_load_error(self, sources: list[str], error: Exception) -> None:
        if isinstance(error, AmbiguousSourceError):
            self._ask_for_selector(sources, error)
        elif isinstance(error, Stopped):
            self.session.changed.emit()
        else:
            self.session.report_error(error)

    def _ask_for_selector(self, sources: list[str], error: AmbiguousSourceError) -> None:
        """Prompt for the ambiguous source's selector and reload `sources`. Cancel omits that source."""
        descriptions = "".join(f"\n{name.capitalize()}: {text}." for name, text in error.choices.items() if text)
        question, answers = f"{error.question}\n{descriptions}", [name.capitalize() for name in error.choices]
        if len(answers) <= MAX_ANSWER_BUTTONS:
            answer = controls.ask_question(self, question, *answers)
        else:
            item, is_accepted = QInputDialog.getItem(self, "FiberPilot", question, answers, editable=False)
            answer = item if is_accepted else None
        remaining, source = list(sources), sources[error.source_index]
        remaining[error.source_index : error.source_index + 1] = [f"{source}:{answer.lower()}"] if answer else []
        if remaining:
            self.add_sources(remaining)
        self.session.changed.emit()

    def _cancel_loading(self) -> None:
        self._monitor.stop()
        self._monitor = Monitor()

    def _set_targets(self, targets: list[Target], current_index: int) -> None:
        self.session.targets = targets
        self.gallery.show_targets(targets, current_index)
        self.session.changed.emit()

    def _keep_rows(self, rows: Iterable[int], current_index: int = 0) -> None:
        self._undo_targets = targets = self.session.targets
        self._set_targets([targets[row] for row in sorted(rows)], current_index)

    def _remove_selected(self) -> None:
        if rows := get_selected_rows(self.gallery):
            self._keep_rows(set(range(len(self.session.targets))) - rows, min(rows))

    def _undo(self) -> None:
        targets, self._undo_targets = self._undo_targets or [], None
        self._set_targets(targets, 0)

    def _set_layout(self, rows: Iterable[int], layout: Layout) -> None:
        """Apply `layout` to the targets in `rows`, or to the current target if `rows` is empty."""
        targets, self._undo_targets = self.session.targets, None
        self.undo_button.hide()
        for index in rows or [self.gallery.currentIndex().row()]:
            targets[index] = replace(targets[index], layout=layout)
        self.gallery.redraw()
        self._show_current_target()

    def _set_layout_of_all(self, layout: Layout) -> None:
        previous = list(self.session.targets)
        self._set_layout(range(len(previous)), layout)
        self._undo_targets = previous
        self.refresh()

    def _show_current_target(self) -> None:
        if self.isVisible():
            index, targets = self.gallery.currentIndex().row(), self.session.targets
            self.placement_editor.show_target(targets[index] if 0 <= index < len(targets) else None)

    def _choose_files(self) -> None:
        if files := prompt_image_files(self, self.session.preferences, "Add targets", "targets"):
            self.add_sources(files)

    def _choose_directory(self) -> None:
        if directory := prompt_image_directory(self, self.session.preferences, "Add a directory", "targets"):
            self.add_sources([directory])

    def _prompt_text(self) -> None:
        self._add_builtin("text", *QInputDialog.getText(self, "Text", "A few letters. Type \\n to start a line."))

    def _prompt_spots(self) -> None:
        self._add_builtin("spots", *QInputDialog.getInt(self, "Spots", "Number of spots in the core:", 3, 1, MAX_SPOTS))

    def _prompt_digits(self) -> None:
        answer = QInputDialog.getInt(self, "Digits", "Digits (max 1,000):", DEFAULT_DIGIT_COUNT, 1, 1000)
        self._add_builtin("digits", *answer)

    def _add_builtin(self, prefix: str, value: str | int, is_accepted: bool | None) -> None:
        """Add the source `prefix:value`, unless the dialog that asked for `value` was cancelled."""
        if is_accepted:
            self.add_sources([f"{prefix}:{value}"])
