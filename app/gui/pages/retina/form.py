"""The settings form of the Retina page."""

from pathlib import Path
from typing import Any, get_args

from PyQt6.QtWidgets import QLineEdit, QWidget

from app.config.schema import RetinaSettings
from app.files.retina.array_discovery import SUFFIXES, is_recording
from app.gui.widgets.controls import CollapsibleSection, create_button
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.layouts import create_column, create_form, create_row, wrap_in_frame
from app.gui.widgets.path_input import PathInput, parse_path, prompt_image_directory, prompt_image_files
from app.gui.widgets.preferences import UserPreferences
from app.gui.widgets.text import with_tooltip

SYSTEM_LABELS = {"emulator": "Emulated retina", "proxy": "Proxy of the emulated retina"}
SYSTEM_LABELS |= {"recording": "Proxy of a recording"}
RECORDING_PATTERNS = " ".join(f"*{suffix}" for suffix in SUFFIXES)


class RetinaForm(QWidget):
    """Collects the arguments of `Lab.retina`."""

    def __init__(self, preferences: UserPreferences) -> None:
        super().__init__()
        self._preferences, self._image_paths = preferences, list[str]()
        self._displayed_config: RetinaSettings | None = None
        tooltip = "The system under study. A proxy is fitted to the whole recording; the learner uses a third of it."
        self.system = ChoiceInput(SYSTEM_LABELS, tooltip)
        tooltip = "An image file or directory, scanned by the emulated eye movements."
        self.images_input = with_tooltip(QLineEdit(), tooltip)
        self.images_input.setPlaceholderText("built-in images")
        tooltip = "`stimulus` and `spikes` in an .npz or .mat, or deep-retina's HDF5."
        self.recording = PathInput(preferences, "a recording", tooltip, f"Recordings ({RECORDING_PATTERNS})", "retina")
        self.recording.line_edit.setPlaceholderText(".npz, .mat or .h5")
        sizes = get_args(RetinaSettings.model_fields["bottleneck"].annotation)
        self.bottleneck = ChoiceInput({size: str(size) for size in sizes}, "Code dimension of each frame.")
        tooltip = "Quick takes a few minutes on two cores. The paper's sizes need a GPU."
        self.preset = ChoiceInput({"quick": "Quick", "paper": "The paper's sizes"}, tooltip)
        self.rounds = NumberInput(1, 20, 1, "Each round fits the Model and Actor, then presents the reduced movies.")
        tooltip = "Duration of the emulated training movie."
        self.minutes = NumberInput(0.2, 240, 5, tooltip, unit="min", decimals=1)
        self.seed = NumberInput(0, 2**32 - 1, 1, "Random seed of the emulated retina and movies.")

        files_button = create_button("…", "Choose files.", self._choose_images)
        directory_button = create_button("Directory", "Choose a directory.", self._choose_directory)
        images_layout = create_row(self.images_input, files_button, directory_button, stretch=self.images_input)
        self._images_row = with_tooltip(wrap_in_frame(images_layout), "Source images of the movies.")
        source_rows = {"System": self.system, "Images": self._images_row, "Recording": self.recording}
        self._form = create_form({**source_rows, "Bottleneck": self.bottleneck, "Networks": self.preset})
        advanced = CollapsibleSection(create_form({"Rounds": self.rounds, "Movie": self.minutes, "Seed": self.seed}))
        self.setLayout(create_column(self._form, advanced))
        self.system.currentIndexChanged.connect(self._update_row_visibility)
        self.images_input.textEdited.connect(self._image_paths.clear)
        self._update_row_visibility()

    def show_config(self, settings: RetinaSettings) -> None:
        """Initialize the inputs from `settings`, if those have changed."""
        if settings != self._displayed_config:
            self._displayed_config = settings
            for name in ("bottleneck", "preset", "rounds", "minutes", "seed"):
                getattr(self, name).set_value_silently(getattr(settings, name))

    def handle_dropped_files(self, files: list[str]) -> None:
        """Use `files` as the recording if they are a single recording file, otherwise as source images."""
        if len(files) == 1 and is_recording(Path(files[0])):
            self.system.set_value_silently("recording")
            self.recording.line_edit.setText(files[0])
        else:
            self.system.set_value_silently("proxy" if self.system.get_value() == "proxy" else "emulator")
            self._set_image_paths(files)
        self._update_row_visibility()

    def get_options(self) -> dict[str, Any]:
        """Return keyword arguments for `Lab.retina`. Raises LabError if a required recording path is empty."""
        options = {"bottleneck": self.bottleneck.get_value(), "preset": self.preset.get_value()}
        options |= {"rounds": self.rounds.get_optional_int(), "seed": self.seed.get_optional_int()}
        if self.system.get_value() == "recording":
            return options | {"recording": self.recording.get_path()}
        images = list(self._image_paths) or parse_path(self.images_input) or []
        is_proxy = self.system.get_value() == "proxy"
        return options | {"pictures": images, "minutes": self.minutes.value(), "proxy": is_proxy}

    def _update_row_visibility(self) -> None:
        uses_recording = self.system.get_value() == "recording"
        self._form.setRowVisible(self._images_row, not uses_recording)
        self._form.setRowVisible(self.recording, uses_recording)
        self.minutes.setEnabled(not uses_recording)

    def _set_image_paths(self, files: list[str]) -> None:
        self._image_paths[:] = files
        self.images_input.setText(files[0] if len(files) == 1 else f"{len(files):,} files")

    def _choose_images(self) -> None:
        if files := prompt_image_files(self, self._preferences, "Images for the movies", "retina"):
            self._set_image_paths(files)

    def _choose_directory(self) -> None:
        if directory := prompt_image_directory(self, self._preferences, "Choose a directory of images", "retina"):
            self._set_image_paths([directory])
