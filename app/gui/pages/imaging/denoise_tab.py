"""The denoising tab of the Imaging page: trains, inspects and applies a denoiser."""

from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from PyQt6.QtWidgets import QWidget

from app.files.export.checkpoint import NetworkSettings
from app.files.export.writers import write_export_file
from app.files.runs.acquisitions import list_pairs_steps
from app.files.runs.store import generate_run_path
from app.gui.pages.imaging.sample_tab import CHECKPOINT_FILE_FILTER, STACK_FILE_FILTER
from app.gui.session import Session, bind_task
from app.gui.widgets import path_input
from app.gui.widgets.controls import CollapsibleSection, create_button, set_enabled
from app.gui.widgets.image_view import ImageView
from app.gui.widgets.inputs import ChoiceInput, NumberInput
from app.gui.widgets.layouts import create_column, create_equal_width_row, create_form, create_row, wrap_in_frame
from app.gui.widgets.path_input import PathInput
from app.gui.widgets.text import KeyValuePanel, create_heading
from app.lab import Lab
from app.procedures.imaging.options import DEFAULT_EXPOSURE_RATIO, DEFAULT_PAIR_COUNT
from app.procedures.imaging.results import DenoisedFramesResult, DenoiserResult
from app.reporting.plots.image_grid import SIGNED_PANEL_TITLES, compute_display_range
from app.reporting.text.imaging import summarize_denoiser
from drivers.types import Real

NETWORK_LABELS = {
    "equivariant": "Equivariant",
    "plain": "Plain",
    "group": "Group-sparse",
    "dense-sparse": "Dense plus sparse",
    "learned-group": "Learned group",
}
PANEL_TOOLTIPS = {
    "Short exposure": "A frame that the denoiser was not trained on.",
    "Gaussian blur": "With the width that performed best on the training pairs.",
    "Denoised": "An estimate. Measure and calibrate on raw frames.",
    "Long exposure": "Scaled to the counts of the short exposure.",
    "Filters": "Filters of the last layer. Each row is one orbit or group, if the network has them.",
    "Group matrices": "Each maps a flattened filter to the next in its row. One orbit constrains little of it.",
}
OUTPUT_FORMATS = {".npy": "NumPy array", ".tif": "TIFF", ".mat": "MATLAB", ".h5": "HDF5"}


class DenoiseTab(QWidget):
    """The sidebar of the denoising tab. `view` contains its images."""

    action_text = "Train"
    hint = "Train an unrolled network on pairs of short and long exposures, and apply it to dim frames."

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, preferences, defaults = session, session.preferences, NetworkSettings()
        self.result: DenoiserResult | None = None
        self._find_pairs = lru_cache(1)(list_pairs_steps)  # The session creates a new Run object after each step.
        self.data_source = ChoiceInput({"run": "This run's pairs", "files": "Saved files"}, "Source of the pairs.")
        tooltip = "Maximum pair count. Uses the latest targets, or else speckle."
        self.pair_count = NumberInput(2, 10_000, 50, tooltip, value=DEFAULT_PAIR_COUNT)
        tooltip = "Short exposure time / long exposure time."
        self.ratio = NumberInput(0.0001, 0.5, 0.01, tooltip, decimals=4, value=DEFAULT_EXPOSURE_RATIO)
        create_stack_input = partial(PathInput, preferences, file_filter=STACK_FILE_FILTER)
        self.short = create_stack_input("the short exposures", "An (N, H, W) file, or a directory of images.")
        self.long = create_stack_input("the long exposures", "The same scenes, in the same order.")
        tooltip = "The equivariant network commutes with rotations and needs few pairs."
        self.network = ChoiceInput(NETWORK_LABELS, tooltip)
        self.filters = NumberInput(2, 128, 4, "Filters per layer: a multiple of 4.", value=defaults.filters)
        self.layers = NumberInput(1, 30, 1, "Unrolled FISTA iterations.", value=defaults.layers)
        self.steps = NumberInput(1, 100_000, 100, "Number of training steps.", value=defaults.steps)
        tooltip = "Record in the current run, which needs speckle frames."
        self.record_button = create_button("Record pairs", tooltip, self._record_pairs)
        self.open_button = create_button("Open…", "Open a saved denoiser.", self._choose_denoiser)
        self.save_button = create_button("Save as…", "A copy is always stored under runs/.", self._save_denoiser)
        tooltip = "Choose short exposures, then an output file."
        self.apply_button = create_button("Apply to frames…", tooltip, self._apply_denoiser)
        self.title, self.metrics_panel = create_heading(""), KeyValuePanel()
        self.image_views = {
            name: ImageView(name, tooltip, "CET-D1" if name in SIGNED_PANEL_TITLES else "inferno")
            for name, tooltip in PANEL_TOOLTIPS.items()
        }

        views = list(self.image_views.values())
        rows = create_column(create_equal_width_row(*views[:4]), create_equal_width_row(*views[4:]))
        self.view = wrap_in_frame(rows)
        rows.setStretch(0, 5)
        rows.setStretch(1, 6)
        source_rows = {"Pairs": self.pair_count, "Ratio": self.ratio, "Short": self.short, "Long": self.long}
        self._form = create_form({"From": self.data_source, **source_rows, "Network": self.network})
        advanced = create_form({"Filters": self.filters, "Layers": self.layers, "Steps": self.steps})
        result_items = self.title, self.metrics_panel, create_row(self.open_button, self.save_button), self.apply_button
        self.setLayout(create_column(self._form, CollapsibleSection(advanced), self.record_button, *result_items))
        self._show_panels({})

    def refresh(self) -> None:
        """Show the inputs of the selected data source, and enable the buttons that need a denoiser."""
        uses_run_pairs, review = self.data_source.get_value() == "run", self.session.review
        for widget in (self.pair_count, self.ratio, self.short, self.long):
            self._form.setRowVisible(widget, uses_run_pairs == (widget in (self.pair_count, self.ratio)))
        self.record_button.setVisible(uses_run_pairs)
        self.record_button.setText("Record new pairs" if review and self._find_pairs(review.run) else "Record pairs")
        set_enabled([self.save_button, self.apply_button], bool(self.result))

    def handle_dropped_files(self, files: list[str]) -> None:
        """Open a dropped denoiser, or fill the path inputs. A file with "long" in its name is the long exposure."""
        if files[0].lower().endswith(".safetensors"):
            self._open_denoiser(Path(files[0]))
            return
        self.data_source.set_value_silently("files")
        files = sorted(files, key=lambda file: "long" in Path(file).name.lower())
        widgets = [self.long] if "long" in Path(files[0]).name.lower() else [self.short, self.long]
        for widget, file in zip(widgets, files, strict=False):
            widget.line_edit.setText(file)

    def start_action(self) -> None:
        """Train a denoiser. Raises LabError if a required path is empty."""
        session, network = self.session, self.network.get_value()
        options = {name: getattr(self, name).get_optional_int() for name in ("filters", "layers", "steps")}
        if self.data_source.get_value() != "run":
            options |= {"short": self.short.get_path(), "long": self.long.get_path()}
        elif session.review and list_pairs_steps(session.review.run):
            options["run"] = session.run_directory
        else:
            session.show_notice("This run has no pairs of exposures yet. Record pairs first.", "error")
            return
        file = generate_run_path("denoiser").absolute() / f"{network}.safetensors"
        train = bind_task(session.lab.train_denoiser, file, network=network, **options)
        on_error = partial(session.report_error, stopped_message="Training stopped. No denoiser was saved.")
        session.start_step("denoiser", train, self._show_result, on_error)

    def _record_pairs(self) -> None:
        session = self.session
        if not session.bench_record:
            message = "Recording pairs needs a run with bench settings. Calibrate or record patterns first."
            session.show_notice(message, "error")
            return
        pair_count, ratio = self.pair_count.get_optional_int(), self.ratio.value()
        record = partial(session.lab.record_pairs, session.run_directory, pair_count, ratio=ratio)
        session.start_acquisition("pairs", record, session.report_result)

    def _choose_denoiser(self) -> None:
        if file := path_input.prompt_open_path(self, self.session.preferences, "a denoiser", CHECKPOINT_FILE_FILTER):
            self._open_denoiser(file)

    def _open_denoiser(self, file: Path) -> None:
        self.session.start_step("open", lambda _: Lab.open_denoiser(file), self._show_result)

    def _save_denoiser(self) -> None:
        session, result, formats = self.session, self.result, {".safetensors": "A denoiser"}
        if result and (file := path_input.prompt_save_path(self, session.preferences, result.file.stem, formats)):
            session.start_export(file, lambda: write_export_file(file, result.file.read_bytes(), overwrite=True))

    def _apply_denoiser(self) -> None:
        session, preferences, result = self.session, self.session.preferences, self.result
        if not (result and (frames := path_input.prompt_open_path(self, preferences, "the frames", STACK_FILE_FILTER))):
            return

        def on_success(denoised: DenoisedFramesResult) -> None:
            first_frame = denoised.frames.reshape(-1, *denoised.first.shape)[0]
            filter_panels = {name: panel for name, panel in result.panels.items() if name in SIGNED_PANEL_TITLES}
            black_level = np.float32(result.denoiser.black)
            frame_panels = {"Short exposure": denoised.first - black_level, "Denoised": first_frame - black_level}
            self._show_panels(frame_panels | filter_panels)
            session.report_result(denoised)

        if output_path := path_input.prompt_save_path(self, preferences, f"{frames.stem}-denoised", OUTPUT_FORMATS):
            denoise = bind_task(session.lab.denoise, result.file, frames, output_path, overwrite=True)
            session.start_step("denoise", denoise, on_success)

    def _show_result(self, result: DenoiserResult) -> None:
        self.result = result
        self.title.set_message(result.file.name[:32])
        self.metrics_panel.show_rows(summarize_denoiser(result.denoiser))
        self._show_panels(result.panels)
        self.session.report_result(result)

    def _show_panels(self, panels: dict[str, Real]) -> None:
        for name, view in self.image_views.items():
            view.show_image(panels.get(name), "", compute_display_range(name, panels) if name in panels else None)
            view.setVisible(name in panels or name in ("Short exposure", "Denoised", "Filters"))
