"""Editor of a run's notes, with autosave."""

from pathlib import Path

from PyQt6.QtWidgets import QPlainTextEdit, QWidget

from app.errors import USER_FACING_ERRORS
from app.gui.session import Session
from app.gui.widgets import controls
from app.gui.widgets.controls import create_single_shot_timer
from app.gui.widgets.layouts import create_column, create_row
from app.gui.widgets.text import TextLabel, create_heading, with_tooltip
from app.lab import Lab


class _NotesDraft:
    """The edited notes of the run in `directory`."""

    def __init__(self, directory: Path, stored_text: str) -> None:
        self.directory, self.text, self.saved_text = directory, stored_text, stored_text
        self._written_text, self._external_text = stored_text, ""

    def save(self) -> None:
        """Write the notes if they changed. Text that another program has added meanwhile is appended."""
        text, current_text = self.text, Lab.open(self.directory).manifest.notes
        if text != self.saved_text:
            new_text = current_text.removeprefix(self._written_text).strip("\n")
            added = "" if current_text == self._written_text else "\n" + new_text
            Lab.set_notes(self.directory, merged := text + self._external_text + added)
            self.saved_text, self._written_text, self._external_text = text, merged, self._external_text + added


class NotesEditor(QWidget):
    """Edits the notes of one run at a time, and retains unsaved drafts of other runs."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._drafts = session, dict[Path, _NotesDraft]()
        self._current_draft: _NotesDraft | None = None
        self.editor = with_tooltip(QPlainTextEdit(), "Notes are saved in the run as you type.")
        self.editor.setPlaceholderText("Which fiber, what changed, what you saw…")
        self.editor.setTabChangesFocus(True)
        self.status_label = TextLabel(severity="plain", wrap=False)
        header = create_row(create_heading("Notes"), None, self.status_label)
        self.setLayout(create_column(header, self.editor, stretch=self.editor))
        self._save_timer = create_single_shot_timer(self, 800, self.save_drafts)
        self.editor.textChanged.connect(self._handle_edit)

    def show_run(self, directory: Path | None, stored_text: str = "") -> None:
        """Display the notes of the run in `directory`, or disable the editor if it is None.

        If that run is already displayed, `stored_text` is ignored, because the user may be typing.
        """
        if directory and self._current_draft and directory == self._current_draft.directory:
            return
        self.save_drafts()
        self._current_draft = None
        if directory and directory not in (draft.directory for draft in self._get_unsaved_drafts()):
            self._drafts[directory] = _NotesDraft(directory, stored_text)
        self.editor.setPlainText(self._drafts[directory].text if directory else "")
        self._current_draft = self._drafts[directory] if directory else None
        self.editor.setEnabled(directory is not None)
        self.status_label.set_message("")

    def save_drafts(self) -> None:
        """Queue unsaved drafts on the bench thread, so that they wait for a step that has locked the run."""
        self._save_timer.stop()
        for draft in self._get_unsaved_drafts():
            self._session.bench_executor.submit(draft.save, self._handle_saved, self._handle_save_error)

    def confirm_close(self) -> bool:
        """Save all drafts, blocking. If one fails, return whether the user agrees to close anyway."""
        for draft in self._get_unsaved_drafts():
            try:
                self._session.bench_executor.run_blocking(draft.save)
            except USER_FACING_ERRORS as error:
                question = f"The notes of {draft.directory.name} are not saved. {error}"
                if not controls.ask_question(self, question, "Close anyway"):
                    return False
        return True

    def handle_close(self) -> None:
        """Copy unsaved drafts to the log, and try once more to save them."""
        for draft in self._get_unsaved_drafts():
            self._session.log_message(f"Backup of the unsaved notes of {draft.directory}: {draft.text}")
        self.save_drafts()

    def _get_unsaved_drafts(self) -> list[_NotesDraft]:
        return [draft for draft in self._drafts.values() if draft.text != draft.saved_text]

    def _handle_edit(self) -> None:
        if self._current_draft:
            self._current_draft.text = self.editor.toPlainText()
            self.status_label.set_message("saved after this step" if self._session.active_step else "saving", "plain")
            self._save_timer.start()

    def _handle_saved(self, _: None) -> None:
        if not self._get_unsaved_drafts():
            self.status_label.set_message("saved", "good")

    def _handle_save_error(self, error: Exception) -> None:
        self.status_label.set_message("not saved", "error")
        self._session.report_error(error)
