"""The Calibrate page's form for importing a recording or a measured transmission matrix."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PyQt6.QtWidgets import QLineEdit, QWidget

from app.files.runs.manifest import CalibrationResult
from app.gui.widgets.controls import CollapsibleSection, create_checkbox
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.layouts import create_column, create_form, create_row, wrap_in_frame
from app.gui.widgets.path_input import PathInput, parse_path
from app.gui.widgets.preferences import UserPreferences
from app.gui.widgets.text import with_tooltip
from app.lab import Lab
from drivers.types import MAX_FRAME_SIDE, MAX_INPUT_SIDE, Shape

ARRAY_FILES = "Arrays (*.npy *.npz *.mat *.h5 *.hdf5)"
STACK_FILES = "Arrays and image stacks (*.npy *.npz *.mat *.h5 *.hdf5 *.tif *.tiff)"


class ShapeInput(QWidget):
    """Inputs for a height and a width, each at most `max_side`."""

    def __init__(self, max_side: int, tooltip: str) -> None:
        super().__init__()
        self.sides = [NumberInput(0, max_side, 1, tooltip, none_text="Auto") for _ in range(2)]
        self.setLayout(create_row(*self.sides))
        with_tooltip(self, tooltip)

    def get_shape(self) -> Shape | None:
        """Return (height, width), or None if both are Auto. A single Auto side equals the other."""
        height, width = (side.get_optional_int() for side in self.sides)
        side = height or width
        return (height or side, width or side) if side else None


class ImportForm(QWidget):
    """Collects the arguments of `Lab.import_recording` or `Lab.import_matrix`."""

    def __init__(self, preferences: UserPreferences) -> None:
        super().__init__()
        self._is_matrix = False
        create_input = partial(PathInput, preferences, directory_key="import")
        self.masks = create_input("the masks", "(K, h, w) radians or grey levels: a file, or a directory.", STACK_FILES)
        self.frames = create_input("the frames", "(K, H, W) counts, one frame for each mask.", STACK_FILES)
        self.dark = create_input("the dark frames", "One dark frame, or a stack to average.", STACK_FILES)
        tooltip = "The grey level that gives a phase of 2π, if the masks are grey levels."
        self.two_pi_level = NumberInput(0, 1e6, 1, tooltip, decimals=2, none_text="Masks are radians")
        tooltip = "Saturation level of the camera. Auto uses the maximum count."
        self.full_scale = NumberInput(0, 1e9, 1, tooltip, unit="counts", none_text="Auto")
        self.matrix = create_input("the matrix", "Complex (pixels, macropixels), or (modes, modes).", ARRAY_FILES)
        tooltip = "For a matrix in the mode basis, if its own file does not contain the profiles."
        self.modes_in = create_input("the input mode profiles", tooltip, ARRAY_FILES)
        self.modes_out = create_input("the output mode profiles", tooltip, ARRAY_FILES)
        self.input_shape = ShapeInput(MAX_INPUT_SIDE, "Height and width of a flattened mask. Auto is square.")
        self.frame_shape = ShapeInput(MAX_FRAME_SIDE, "Height and width of a flattened frame. Auto is square.")
        self.order = ChoiceInput({"rows": "Row by row", "columns": "By columns (MATLAB)"}, "How grids were flattened.")
        tooltip = "Variable name, for a file with several variables."
        self.masks_key, self.frames_key, self.key = (with_tooltip(QLineEdit(), tooltip) for _ in range(3))
        self.index = NumberInput(-1, 1e6, 1, "Zero-based index of the matrix in a series.", none_text="Not a series")
        self.index.set_value_silently(None)
        conventions = {None: "Auto", "out": "Output", "in": "Input", "none": "Neither"}
        tooltip = "Which mode profiles are conjugated. Auto is the output's, or neither if they are (modes, 2, y, x)."
        self.conjugate_modes = ChoiceInput(conventions, tooltip)
        polarisations = {0: "Polarisation 0", 1: "Polarisation 1"}
        self.input_polarisation = ChoiceInput(polarisations, "The polarisation that the SLM drives.")
        analysers = {None: "Auto", "polariser": "Polariser", "none": "None", "splitter": "Splitter"}
        tooltip = "What is in front of the camera. Auto is a polariser, or none for an array of channels."
        self.analyser = ChoiceInput(analysers, tooltip)
        tooltip = "The polarisation that the polariser passes, or the splitter's left image."
        self.output_polarisation = ChoiceInput(polarisations, tooltip)
        self.channels = create_checkbox("First axis is channels", "Their intensities add. It is not a series.")
        self.transpose = create_checkbox("Array is (macropixels, pixels)", "Transpose the matrix.")
        self.conjugate = create_checkbox("Opposite phase sign", "Conjugate the matrix.")
        for path_input in (self.dark, self.modes_in, self.modes_out):
            path_input.line_edit.setPlaceholderText("Optional")

        recording = {"Masks": self.masks, "Frames": self.frames, "Dark": self.dark, "2π level": self.two_pi_level}
        recording_options = {"Full scale": self.full_scale, "Masks key": self.masks_key, "Frames key": self.frames_key}
        matrix = {"Matrix": self.matrix, "Modes in": self.modes_in, "Modes out": self.modes_out}
        matrix_options = {"Key": self.key, "Index": self.index, "Conjugate": self.conjugate_modes}
        matrix_options |= {"Input": self.input_polarisation, "Analyser": self.analyser}
        matrix_options |= {"Output": self.output_polarisation}
        self._recording_sections = wrap_in_frame(create_form(recording)), wrap_in_frame(create_form(recording_options))
        matrix_column = create_column(create_form(matrix_options), self.transpose, self.conjugate, self.channels)
        self._matrix_sections = wrap_in_frame(create_form(matrix)), wrap_in_frame(matrix_column)
        grids = create_form({"Macropixels": self.input_shape, "Pixels": self.frame_shape, "Flattened": self.order})
        self.advanced = CollapsibleSection(grids, self._recording_sections[1], self._matrix_sections[1])
        self.setLayout(create_column(self._recording_sections[0], self._matrix_sections[0], self.advanced))

    def select_source(self, is_matrix: bool) -> None:
        """Show the inputs for a transmission matrix if `is_matrix`, otherwise those for a recording."""
        self._is_matrix = is_matrix
        for section in self._recording_sections:
            section.setVisible(not is_matrix)
        for section in self._matrix_sections:
            section.setVisible(is_matrix)

    def build_import(self, lab: Lab, run_directory: Path) -> Callable[..., CalibrationResult]:
        """Return the import method of `lab`, with `run_directory` and the form's values bound.

        The caller passes `monitor`. Raises LabError if a required path is empty.
        """
        input_shape, frame_shape = self.input_shape.get_shape(), self.frame_shape.get_shape()
        if self._is_matrix:
            return partial(
                lab.import_matrix,
                run_directory,
                self.matrix.get_path(),
                modes_in=parse_path(self.modes_in.line_edit),
                modes_out=parse_path(self.modes_out.line_edit),
                input_shape=input_shape,
                frame_shape=frame_shape,
                order=self.order.get_value(),
                key=self.key.text().strip() or None,
                index=self.index.get_optional_int(),
                transpose=self.transpose.isChecked(),
                conjugate=self.conjugate.isChecked(),
                conjugate_modes=self.conjugate_modes.get_value(),
                channels=self.channels.isChecked(),
                input_polarisation=self.input_polarisation.get_value(),
                analyser=self.analyser.get_value(),
                output_polarisation=self.output_polarisation.get_value(),
            )
        return partial(
            lab.import_recording,
            run_directory,
            self.masks.get_path(),
            self.frames.get_path(),
            full_scale=self.full_scale.get_optional_value(),
            dark=parse_path(self.dark.line_edit),
            two_pi_level=self.two_pi_level.get_optional_value(),
            input_shape=input_shape,
            frame_shape=frame_shape,
            order=self.order.get_value(),
            masks_key=self.masks_key.text().strip() or None,
            frames_key=self.frames_key.text().strip() or None,
        )
