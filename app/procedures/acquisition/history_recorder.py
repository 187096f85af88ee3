"""Collect a step's training curves from its events, and store them in the run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from app.errors import LabError
from app.files.runs.history import TrainingHistory
from app.files.runs.store import Run
from app.procedures.events import Event, Loss, Monitor, Repeated, Validated


def append_event(history: TrainingHistory, event: Event) -> None:
    """Append the value of a Loss, Validated or Repeated `event` to its curve in `history`. Ignore other events."""
    match event:
        case Loss():
            (history.model_loss if event.network == "model" else history.actor_loss).append(event.value)
        case Validated():
            history.held_out.append((event.frames, event.held_out_correlation))
            history.speckle = event.speckle
        case Repeated():
            history.steadiness.append((event.frames, event.steadiness))


@contextmanager
def record_history(run: Run, monitor: Monitor) -> Iterator[None]:
    """Record the curves of the `with` block. If it begins a step, save them there, also after an exception."""
    history, initial_step_count = TrainingHistory(), len(run.manifest.steps)

    def save_history() -> None:
        if len(run.manifest.steps) > initial_step_count:
            history.save(run, run.manifest.steps[-1])

    try:
        with monitor.attach_listener(partial(append_event, history)):
            yield
    except BaseException:
        with suppress(LabError):  # a write error must not replace the exception that ended the step
            save_history()
        raise
    save_history()
