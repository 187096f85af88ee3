"""The Hold page's latent space tab."""

from functools import partial

from PyQt6.QtCore import Qt

from app.files.runs.event_log import Place
from app.files.runs.latent_embedding import create_embedding_plot, create_latent_path_plots
from app.files.runs.plot_data import Plot
from app.gui.pages.control.page import get_step_labels
from app.gui.session import Session
from app.gui.widgets.charts import Chart, ChartGrid
from app.gui.widgets.inputs import ChoiceInput
from app.gui.widgets.layouts import create_column, create_row, create_splitter, wrap_in_frame
from app.gui.widgets.text import TextLabel

NO_PATH_TEXT = "The trajectory of z appears after the field VAE has recovered from a fiber movement."
NO_SAMPLES_TEXT = "Latent samples need a control step of at least five frames, with the field VAE or dense VAE."


class LatentView:
    """The trajectory of the fiber's deformation state, and a t-SNE embedding of a control step's samples."""

    def __init__(self, session: Session) -> None:
        self._session, self._executor = session, session.create_executor()
        self._embedding_key: object = None
        self.path, self.samples = ChartGrid(create_latent_path_plots([]), column_count=1), Chart()
        self.samples.show_plot(create_embedding_plot({}))
        self.step = ChoiceInput({}, "The control step whose rounds are drawn.")
        self._path_label, self.status_label = TextLabel(NO_PATH_TEXT, severity="plain"), TextLabel(severity="plain")
        left = wrap_in_frame(create_column(self.path, self._path_label, stretch=self.path))
        footer = create_row(self.step, self.status_label, stretch=self.status_label)
        right = wrap_in_frame(create_column(self.samples, footer, stretch=self.samples))
        self.step.setMinimumContentsLength(22)
        self.widget = create_splitter(Qt.Orientation.Horizontal, {left: 400, right: 450})
        self.step.currentIndexChanged.connect(lambda: self.redraw(None))

    def redraw(self, states: list[Place] | None) -> None:
        """Plot `states` unless None, and update the embedding. Skipped while hidden, as t-SNE takes seconds."""
        if not self.widget.isVisible():
            return
        if states is not None:
            self.path.show_plots(create_latent_path_plots(states))
            self._path_label.setVisible(len(states) < 2)
        review = self._session.review
        labels = get_step_labels(review, measured_only=True)
        if labels != self.step.options:
            self.step.set_options(labels)
        step_number = self.step.get_value()
        frame_count = review.control(step_number)[1].frames if review and step_number else 0
        embedding_key = self._session.run_directory, step_number, frame_count
        if embedding_key != self._embedding_key:
            self._embedding_key = embedding_key
            self._executor.cancel_latest("samples")
            self._show_embedding(create_embedding_plot({}))
            if review and step_number:
                self.status_label.set_message("Embedding the samples…")
                self._executor.submit_latest("samples", partial(review.embedding, step_number), self._show_embedding)

    def _show_embedding(self, plot: Plot) -> None:
        self.samples.show_plot(create_embedding_plot({}))  # Reset first, so that the colors match the number of rounds.
        self.samples.show_plot(plot)
        self.status_label.set_message("" if plot.nonempty_series else NO_SAMPLES_TEXT)
