"""The Lab calls that work on stored runs, and need neither a config nor a bench."""

from functools import partial
from pathlib import Path

from app.errors import LabError
from app.files.export.directory import ExportDirectory
from app.files.export.masks import export_masks
from app.files.export.writers import ExportResult
from app.files.runs.reader import RunReader
from app.files.runs.store import Run
from app.procedures.events import Monitor, Replacing
from app.procedures.messages import sanitize_text
from app.procedures.results import RunSummaryResult
from app.reporting.text.run_summary import summarize_run
from app.services.paths import PathName, expand_path
from app.services.run_context import require_fiber_run

EXPORT_TYPES = ("masks", "matrix", "stimuli", "plots", "report")
MAX_NOTES_LENGTH = 100_000  # characters


def export_results(
    run: PathName,
    out: PathName,
    format: str = "npy",
    *,
    what: str | None = None,
    stimulus: PathName | None = None,
    step: int | None = None,
    overwrite: bool = False,
    allow_stale: bool = False,
    monitor: Monitor | None = None,
) -> ExportResult:
    """Write a run's masks, transmission matrix, reduced stimuli, plots or report to files. It needs no bench.

    Args:
        run: The run directory.
        out: The output directory.
        format: "npy", "mat" or "h5" for arrays. Masks can also be written as panel images: "png", "bmp" or "csv".
        what: "masks", "matrix", "stimuli", "plots" or "report". Default: the masks of the best round, or for a
            retina run the reduced stimuli.
        stimulus: A file with a stimulus to reduce. Default: the held-out movie.
        step: The number of the step to export. Default: the latest.
        overwrite: Whether to replace an earlier export in `out`.
        allow_stale: Whether to export masks or a matrix even if the fiber is known to have moved since.
        monitor: Receives events, and can stop the export.

    Returns:
        The names of the files that were written, replaced and removed.

    Raises:
        MovedError: The masks or the matrix are out of date, and `allow_stale` is false.
        LabError: The run has nothing of that type, or a file exists and `overwrite` is false.
    """
    reader, monitor = open_run(run), monitor or Monitor()
    destination = ExportDirectory(expand_path(out), overwrite, lambda message: monitor.emit(Replacing(message)))
    what = what or reader.run_type.default_export
    if what not in EXPORT_TYPES:
        raise LabError(f"There is no {what!r} to export. Choose one of: {', '.join(EXPORT_TYPES)}.")
    # The modules that need torch or matplotlib are imported only for the exports that use them.
    if what == "stimuli" or stimulus:
        retina, stimulus_path = reader.retina(step), expand_path(stimulus) if stimulus else None
        from app.procedures.retina.export import export_stimuli

        return export_stimuli(retina, destination, format, stimulus_path, monitor)
    if what in ("masks", "matrix"):
        require_fiber_run(reader.run)
    if what == "masks":
        progress = partial(monitor.report_progress, "Exporting the masks")
        return export_masks(reader, destination, format, step, allow_stale, progress)
    if what == "matrix":
        from app.procedures.calibration.matrix_export import export_matrix

        return export_matrix(reader.run, destination, format, allow_stale)
    from app.reporting import pdf_report

    return (pdf_report.export_plots if what == "plots" else pdf_report.export_report)(reader, destination, step)


def open_run(run: PathName) -> RunReader:
    """Open a run for reading. It needs no bench.

    Args:
        run: The run directory.

    Returns:
        A reader of the run's plots, event log, scores and images.

    Raises:
        LabError: `run` is not a readable run.
    """
    return RunReader(expand_path(run))


def compare_runs(*runs: PathName) -> RunSummaryResult:
    """Summarise one or more runs side by side. It needs no bench.

    Args:
        *runs: The run directories.

    Returns:
        For each run, its main figures as formatted text, keyed by subject.

    Raises:
        LabError: One of `runs` is not a readable run.
    """
    readers = [open_run(run) for run in runs]
    is_emulated = all(reader.is_emulated for reader in readers)
    return RunSummaryResult(emulated=is_emulated, runs=[summarize_run(reader) for reader in readers])


def set_notes(run: PathName, notes: str) -> None:
    """Replace the notes of a run. It needs no bench.

    Args:
        run: The run directory.
        notes: The new text, of at most 100,000 characters.

    Raises:
        LabError: `notes` is too long, or another process has locked the run.
    """
    if len(notes) > MAX_NOTES_LENGTH:
        raise LabError(f"The notes have {len(notes):,} characters, and the limit is {MAX_NOTES_LENGTH:,}.")
    with Run.open_locked(expand_path(run)) as locked_run:
        locked_run.manifest.notes = sanitize_text(notes)  # JSON cannot store lone surrogates.
        locked_run.save()


def choose_demo_path(run_directory: Path) -> Path:
    """Return the path for a demo's figure: `demo.png`, or a name with the step number if that file exists."""
    path = run_directory / "demo.png"
    return path.with_stem(f"demo-{Run(run_directory).manifest.steps[-1].number:03}") if path.exists() else path
