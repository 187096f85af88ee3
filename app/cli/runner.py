"""Run one step from the command line, with progress on standard error and the result on standard output."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import NoReturn

from rich import progress
from rich.console import Console

from app.errors import OUT_OF_MEMORY_MESSAGE, USER_FACING_ERRORS, Stopped, is_out_of_memory
from app.files.runs.event_log import Cycle, Note
from app.procedures.events import Event, Monitor, Progress
from app.reporting.text.results import STOPPED_MESSAGE, Result, describe_event, describe_progress, describe_result
from app.services.process import EXIT_INTERRUPTED, warn_of_abandoned_shutters

EXIT_USER_ERROR, EXIT_NOT_CONVERGED = 2, 3
LOG_INTERVAL_S = 5  # The minimum interval between progress lines of one stage, if standard error is not a terminal.


def run_step(step: Callable[[Monitor], Result], as_json: bool) -> Result:
    """Call `step`, and print and return its result. With `as_json`, the text goes to standard error instead.

    Raises SystemExit, after printing one message, if the step is stopped or fails with a user-facing error.
    """
    warn_of_abandoned_shutters()
    try:
        # A user's bench function may print, but standard output is reserved for the result.
        with redirect_stdout(sys.stderr), _display_progress() as monitor, _stop_on_lost_interrupt(monitor):
            result = step(monitor)
    except USER_FACING_ERRORS as error:
        exit_with_error(str(error), as_json)
    except (KeyboardInterrupt, Stopped):
        exit_with_error(STOPPED_MESSAGE, as_json, EXIT_INTERRUPTED)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        exit_with_error(OUT_OF_MEMORY_MESSAGE, as_json)
    if as_json:
        print(json.dumps(result.model_dump(mode="json")))
    Console(stderr=as_json).out(describe_result(result), highlight=False)
    return result


def exit_with_error(message: str, as_json: bool = False, status: int = EXIT_USER_ERROR) -> NoReturn:
    """Print `message` to standard error, and with `as_json` also as JSON to standard output. Exit with `status`."""
    if as_json:
        print(json.dumps({"error": message}))
    print(f"Error: {message}" if status == EXIT_USER_ERROR else message, file=sys.stderr)
    raise SystemExit(status)


@contextmanager
def _stop_on_lost_interrupt(monitor: Monitor) -> Iterator[None]:
    """Stop `monitor` if Ctrl-C arrives in a finaliser, where Python discards exceptions. h5py runs many finalisers."""
    previous_hook = sys.unraisablehook
    sys.unraisablehook = lambda info: monitor.stop() if info.exc_type is KeyboardInterrupt else previous_hook(info)
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


@contextmanager
def _display_progress() -> Iterator[Monitor]:
    """Yield a Monitor that draws a progress bar in a terminal, and otherwise logs a line every LOG_INTERVAL_S."""
    console = Console(stderr=True)
    columns = progress.BarColumn(24), progress.TaskProgressColumn(), progress.TextColumn("{task.description}")
    logged_stage, next_log_time, score_text = "", 0.0, ""
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=1)

        def handle_event(event: Event) -> None:
            nonlocal logged_stage, next_log_time, score_text
            match event:
                case Cycle():
                    score_text = f"measured r = {event.measured_correlation:.3f}"
                    if not console.is_terminal and time.monotonic() > next_log_time:
                        next_log_time = time.monotonic() + LOG_INTERVAL_S
                        console.out(f"Holding the image: {score_text}", highlight=False)
                case Progress() if console.is_terminal:
                    bar.update(task, completed=event.done, description=f"{describe_progress(event)}  {score_text}")
                case Progress() if event.left_s and (event.stage != logged_stage or time.monotonic() > next_log_time):
                    logged_stage, next_log_time = event.stage, time.monotonic() + LOG_INTERVAL_S
                    console.out(describe_progress(event), highlight=False)
                case Note() if event.kind == "alarm":
                    console.bell()
                    console.out(event.text, highlight=False)
                case _ if line := describe_event(event):
                    console.out(line, highlight=False)

        yield Monitor(handle_event)
