"""The commands that work on stored runs, without a bench."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from app.cli.decorators import CommandGroup, without_lab
from app.cli.options import OutputDirectory, Overwrite, RunDirectory, Step

if TYPE_CHECKING:
    from app.cli.step_types import Monitor, Result

cli = CommandGroup()

RunDirectories = Annotated[list[Path], Argument(metavar="RUN...", help="Run directories.")]


FORMAT_HELP = "One array file, or one panel image per mask."
WHAT_HELP = "Default: masks, or a retina's stimuli."
ALLOW_STALE_HELP = "Export even if the fiber is known to have moved, marked as not converged."


@cli.register_step("export", without_lab)
def export_results(
    monitor: "Monitor",
    run: RunDirectory,
    out: OutputDirectory,
    format: Annotated[str, Option(metavar="npy|mat|h5|png|bmp|csv", help=FORMAT_HELP)] = "npy",
    what: Annotated[str | None, Option(metavar="masks|matrix|stimuli|plots|report", help=WHAT_HELP)] = None,
    step: Step = None,
    overwrite: Overwrite = False,
    allow_stale: Annotated[bool, Option("--allow-stale", help=ALLOW_STALE_HELP)] = False,
) -> "Result":
    """Write the masks of control or solve, the transmission matrix, the plots or a one-page report."""
    from app.lab import Lab

    options: dict[str, Any] = {"step": step, "overwrite": overwrite, "allow_stale": allow_stale}
    return Lab.export(run, out, format.lower(), what=what and what.lower(), monitor=monitor, **options)


@cli.register_step("show", without_lab)
def show_runs(monitor: "Monitor", runs: RunDirectories) -> "Result":
    """Print a summary of one run, or of several side by side."""
    from app.files.targets import expand_glob
    from app.lab import Lab

    return Lab.compare(*(path for pattern in runs for path in expand_glob(pattern)))


@cli.register_step("note", without_lab)
def add_note(monitor: "Monitor", run: RunDirectory, text: Annotated[str, Argument(metavar="TEXT")]) -> "Result":
    """Append a line to a run's notes."""
    from app.lab import Lab

    Lab.set_notes(run, "\n".join(filter(None, [Lab.open(run).manifest.notes, text])))
    return Lab.compare(run)
