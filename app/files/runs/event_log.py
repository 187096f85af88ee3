"""The event log of fiber tracking: hold cycles, notes, and the path of the latent state z.

A step writes its log in blocks as it runs, so memory use does not grow with its duration.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np

from app.files.formats.hdf5 import read_arrays
from app.files.runs.manifest import HoldAction, HoldStep, LogTail, Step
from app.files.runs.plot_data import Plot, Series, encode_csv
from app.files.runs.storage_keys import LOG_KEYS
from app.files.runs.store import Run

MAX_LOG_POINTS, MAX_LOG_NOTES = 1000, 2000  # that an EventLog keeps in memory
MIN_PLOT_GAP_S = 2  # the plot always connects cycles that are at most this far apart
CSV_TABLE_GROUPS = {"events": "notes", "hold-cycles": "cycles"}
NoteType = Literal[
    "start", "alarm", "clear", "dark", "light", "probes", "unchanged", "inferred", "learned", "failed", "end"
]


@dataclass(frozen=True)
class Cycle:
    """One camera frame of the image that a hold stabilizes."""

    time: float  # Unix time in seconds, as in the other entries
    measured_correlation: float
    alarm: float  # the alarm threshold for that correlation
    action: HoldAction  # taken on this frame


@dataclass(frozen=True)
class Note:
    """A tracking event, such as an alarm or a recovery, with its message."""

    time: float
    kind: NoteType
    text: str


@dataclass(frozen=True)
class Place:
    """An estimate of the fiber's latent state z, as a low-dimensional `sketch`."""

    time: float
    sketch: list[float]


LogEntry = Cycle | Note | Place
ENTRY_GROUPS: dict[str, type[LogEntry]] = {"cycles": Cycle, "notes": Note, "places": Place}


@dataclass
class EventLog:
    """Log entries in bounded memory, for plotting.

    When it is full, adjacent cycles merge into the one with the lower correlation, so that every dip stays visible.
    """

    cycles: list[Cycle] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    _cycles_per_point: int = 1  # doubles whenever `cycles` is full
    _cycles_in_last_point: int = 0

    def add_entry(self, entry: LogEntry) -> None:
        """Append `entry`, and downsample or drop older entries if its list is full."""
        match entry:
            case Cycle():
                self._add_cycle(entry)
            case Note():
                self.notes = [*self.notes[1 - MAX_LOG_NOTES :], entry]
            case Place():
                self.places.append(entry)
                if len(self.places) > MAX_LOG_POINTS:
                    self.places = self.places[::2]

    def _add_cycle(self, cycle: Cycle) -> None:
        if self._cycles_in_last_point:
            self.cycles[-1] = _select_lower_correlation(self.cycles[-1], cycle)
        else:
            self.cycles.append(cycle)
        self._cycles_in_last_point = (self._cycles_in_last_point + 1) % self._cycles_per_point
        if len(self.cycles) == MAX_LOG_POINTS and not self._cycles_in_last_point:
            self.cycles = list(map(_select_lower_correlation, self.cycles[::2], self.cycles[1::2]))
            self._cycles_per_point *= 2


def _select_lower_correlation(first: Cycle, second: Cycle) -> Cycle:
    return min(first, second, key=lambda cycle: cycle.measured_correlation)


class LogWriter:
    """Buffers the log entries of a step in `pending_entries`, and writes them as numbered blocks."""

    def __init__(self, run: Run, step: Step) -> None:
        self._run, self._step, self._block_count = run, step, 0
        self.pending_entries: list[LogEntry] = []
        self.last_write_time = time.monotonic()

    def write_block(self, **arrays: Any) -> None:
        """Write the pending entries, and the additional datasets `arrays`, as the next block."""
        for group, keys in LOG_KEYS.items():
            rows = self._dump_pending_entries(group)
            arrays |= {f"{group}/{key}": [row[key] for row in rows] or np.zeros(0) for key in keys}
        self._run.write_arrays(self._step, _get_block_path(self._run, self._step, self._block_count + 1).stem, arrays)
        self._block_count, self.pending_entries, self.last_write_time = self._block_count + 1, [], time.monotonic()

    def get_tail(self) -> LogTail | None:
        """Return the pending cycles for the manifest, or None.

        Writing a block every few seconds instead would create tens of thousands of files a day.
        """
        cycles = [tuple(row.values()) for row in self._dump_pending_entries("cycles")]
        return LogTail(block=self._block_count + 1, cycles=cycles) if cycles else None

    def _dump_pending_entries(self, group: str) -> list[dict[str, Any]]:
        entries = (entry for entry in self.pending_entries if isinstance(entry, ENTRY_GROUPS[group]))
        return list(map(LOG_KEYS[group].dump_record, entries))


def read_log_entries(run: Run, step: Step, *groups: str) -> Iterator[LogEntry]:
    """Yield the entries of `step` in `groups`, which are keys of `ENTRY_GROUPS`, reading one block at a time."""
    for path in sorted(run.get_path(step, "").glob("log-*.h5")):
        with run.skip_if_corrupt(path, "its part of the log is left out"):
            stored = read_arrays(path, *(f"{group}/{key}" for group in groups for key in LOG_KEYS[group]))
            for group in groups:
                columns = (stored[f"{group}/{key}"].tolist() for key in LOG_KEYS[group])
                yield from (_load_entry(group, row) for row in zip(*columns, strict=False))
    tail = step.log_tail if "cycles" in groups and isinstance(step, HoldStep) else None
    if tail and not _get_block_path(run, step, tail.block).exists():
        yield from (_load_entry("cycles", row) for row in tail.cycles)


def _load_entry(group: str, row: tuple[Any, ...]) -> LogEntry:
    entry_type: Callable[..., LogEntry] = ENTRY_GROUPS[group]
    return LOG_KEYS[group].load_record(entry_type, dict(zip(LOG_KEYS[group], row, strict=True)))


def _get_block_path(run: Run, step: Step, number: int) -> Path:
    return run.get_path(step, f"log-{number:06}.h5")


def read_log(run: Run, hold: Step | None) -> EventLog:
    """Read the cycles of the step `hold`, all notes of `run`, and the path of z since the latest calibration."""
    log, latest = EventLog(), run.find_latest_calibration()
    for step in run.manifest.steps:
        groups = ["notes", "cycles"] if step is hold else ["notes"]
        if latest and step.number > latest[0].number:
            groups.append("places")
        for entry in read_log_entries(run, step, *groups):
            log.add_entry(entry)
    return log


def create_time_axis(times: list[float]) -> tuple[list[float], str]:
    """Return the Unix `times` relative to the first, in a unit that suits their span, and the unit's name."""
    span = times[-1] - times[0] if times else 0
    unit, seconds = ("hours", 3600) if span > 10_000 else ("minutes", 60) if span > 180 else ("seconds", 1)
    return [(value - times[0]) / seconds for value in times], unit


def create_hold_plot(log: EventLog) -> Plot:
    """Plot a hold's correlation and alarm threshold, with gaps where it was paused or displayed probes."""
    points, intervals = [], np.diff([cycle.time for cycle in log.cycles + log.cycles[-1:]]).tolist()
    max_interval_s = max(MIN_PLOT_GAP_S, 6 * statistics.median(intervals or [0]))
    for cycle, interval_s in zip(log.cycles, intervals, strict=True):
        points.append((cycle.time, cycle.measured_correlation))
        if cycle.action == "probes" or interval_s > max_interval_s:
            points.append((cycle.time, math.nan))
    times, unit = create_time_axis([timestamp for timestamp, _ in points])
    end_cycles = log.cycles[:1] + log.cycles[-1:]
    measured = Series("measured", times, [correlation for _, correlation in points])
    alarm = Series("alarm", times[:1] + times[-1:], [cycle.alarm for cycle in end_cycles], "dashed", is_limit=True)
    return Plot("Held image", unit, "r", [measured, alarm], (0.95, 1.0))


def encode_log_tables(run: Run) -> dict[str, bytes]:
    """Return all notes and all cycles of `run` as CSV files, by their names in `CSV_TABLE_GROUPS`."""

    def iter_rows(group: str) -> Iterator[list[str]]:
        for step in run.manifest.steps:
            for entry in read_log_entries(run, step, group):
                timestamp, *values = LOG_KEYS[group].dump_record(entry).values()
                iso_time = datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="milliseconds")
                cells = [value if isinstance(value, str) else f"{value:.5f}" for value in values]
                yield [str(step.number), iso_time, *cells]

    groups = {name: group for name, group in CSV_TABLE_GROUPS.items() if next(iter_rows(group), None)}
    return {name: encode_csv(["step", *LOG_KEYS[group]], iter_rows(group)) for name, group in groups.items()}
