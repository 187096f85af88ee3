"""Summaries of runs, for `fiberpilot show`, the window and the report."""

from collections.abc import Iterable
from itertools import chain

from app.files.runs.reader import RunReader
from app.procedures.results import RunSummaryResult
from app.reporting.text.run_presenters import create_presenter


def summarize_run(reader: RunReader, step: int | None = None) -> dict[str, str]:
    """Return the results of a run and its `step`, by default the latest, by label. A missing one is "" or absent."""
    steps = reader.manifest.steps
    started = steps[0].started[:16].replace("T", " ") if steps else ""
    results = create_presenter(reader, step).summarize_step()
    return {"Run": reader.directory.resolve().name, "Started": started, **results, "Notes": reader.manifest.notes}


def list_summary_labels(summaries: Iterable[dict[str, str]]) -> list[str]:
    """Return the distinct labels of `summaries` in order, except "Notes"."""
    return [label for label in dict.fromkeys(chain(*summaries)) if label != "Notes"]


def format_run_headline(reader: RunReader) -> str:
    """Return a one-line summary of a run."""
    return create_presenter(reader).format_headline()


def format_run_comparison(result: RunSummaryResult) -> list[str]:
    """Return the lines of a table with one column for each run, followed by the runs' notes."""
    labels = list_summary_labels(result.runs)
    columns = [labels, *([run.get(label) or "-" for label in labels] for run in result.runs)]
    padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    table = ["   ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return table + [f"Notes on {run['Run']}: {run['Notes']}" for run in result.runs if run["Notes"]]
