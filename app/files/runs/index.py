"""A run's metadata on disk: one record in each step's directory, and the manifest, which is an index of them.

A record is written before the manifest, so it is never the older of the two, and it takes precedence. The manifest
alone holds the steps of formats 1 to 8, until the run is next written.
"""

import itertools
import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from app.atomic import retry_on_permission_error, write_bytes_atomically
from app.errors import LabError
from app.files.runs.manifest import FORMAT_VERSION, AnyStep, Manifest, RunHeader

MANIFEST_NAME, STEP_RECORD_NAME = "manifest.json", "step.json"


class StepRecord(RunHeader):
    """One step, and the run's header as it was when the record was written."""

    step: Annotated[AnyStep, Field(discriminator="kind")]


class _VersionHeader(BaseModel):
    format_version: int


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` contains a manifest or a step record."""
    return (directory / MANIFEST_NAME).is_file() or any(directory.glob(f"step-*/{STEP_RECORD_NAME}"))


def get_step_directory(run_directory: Path, number: int) -> Path:
    """Return the directory of the step `number`, which need not exist."""
    return run_directory / f"step-{number:03}"


def list_step_numbers(run_directory: Path) -> list[int]:
    """Return the numbers of the step directories on disk, whether or not any metadata describes them."""
    matches = (re.fullmatch(r"step-([0-9]{3,9})", path.name) for path in run_directory.glob("step-*"))
    return sorted({int(match[1]) for match in matches if match})


class RunIndex:
    """Reads and writes a run's metadata. `warnings` describes each inconsistency that it found, by path."""

    def __init__(self, directory: Path) -> None:
        """Read `manifest` from the run in `directory`, rebuilding it in memory from the step records."""
        self._directory, self._path = directory, directory / MANIFEST_NAME
        self.warnings: dict[Path, str] = {}
        records = self._read_records()
        self._saved_steps = {number: record.step.model_dump_json() for number, record in records.items()}
        stored, content = None, {}
        try:
            content = self._read_json(self._path)
            stored = Manifest.model_validate(content)
        except (FileNotFoundError, ValueError) as error:
            problem = "missing" if isinstance(error, FileNotFoundError) else "corrupt"
            if not records:
                raise LabError(f"{self._path} is {problem}, and no step has a {STEP_RECORD_NAME}: {error}") from error
            self.warnings[self._path] = f"{self._path} is {problem}, so it was rebuilt from the steps."

        steps = {step.number: step for step in stored.steps} if stored else {}
        steps |= {number: record.step for number, record in records.items()}
        header: RunHeader = records.get(max(steps, default=0)) or stored or records[max(records)]
        fields = {name: getattr(header, name) for name in RunHeader.model_fields}
        self.manifest = Manifest(**fields, steps=[steps[number] for number in sorted(steps)])
        self._is_manifest_current = bool(stored and _dump_without_notes(stored) == _dump_without_notes(self.manifest))
        if isinstance(notes := content.get("notes"), str):  # users edit this key by hand
            self.manifest.notes = notes if self._is_manifest_current else _merge_notes(header.notes, notes)
        for number in set(list_step_numbers(directory)) - set(steps):
            if any((orphan := get_step_directory(directory, number)).glob("[!.]*")):
                self.warnings[orphan] = f"Nothing describes {orphan}, so its files are left as they are, and unused."

    def repair_manifest(self) -> None:
        """Rewrite a manifest that differs from the step records, and keep its content. The caller holds the lock."""
        if self._is_manifest_current:
            return
        if self._path.exists() and (content := retry_on_permission_error(self._path.read_bytes)):
            names = (self._directory / f"manifest-replaced-{count}.json" for count in itertools.count(1))
            write_bytes_atomically(backup := next(path for path in names if not path.exists()), content)
            cause = f"{self._path} did not match the steps, and was rebuilt from them."
            self.warnings[self._path] = f"{cause} The earlier file is {backup.name}."
        self.save()

    def save(self) -> None:
        """Write the records of the steps that changed, that of the last step, and then the manifest."""
        manifest = self.manifest
        manifest.format_version = FORMAT_VERSION  # each format holds all of the earlier ones
        header = {name: getattr(manifest, name) for name in RunHeader.model_fields}
        for step in manifest.steps:
            serialized = step.model_dump_json()
            if step is manifest.steps[-1] or serialized != self._saved_steps.get(step.number):
                path = get_step_directory(self._directory, step.number) / STEP_RECORD_NAME
                write_metadata(path, StepRecord(**header, step=step))
                self._saved_steps[step.number] = serialized
        write_metadata(self._path, manifest)
        self._is_manifest_current = True

    def _read_records(self) -> dict[int, StepRecord]:
        """Return the valid records by step number. Any other step is taken from the manifest."""
        records = {}
        for number in list_step_numbers(self._directory):
            try:
                path = get_step_directory(self._directory, number) / STEP_RECORD_NAME
                record = StepRecord.model_validate(self._read_json(path))
            except (FileNotFoundError, NotADirectoryError, ValueError):
                continue
            if record.step.number == number:
                records[number] = record
        return records

    def _read_json(self, path: Path) -> dict[str, Any]:
        """Raises ValueError if `path` holds no versioned JSON object, and LabError if its format is newer."""
        content: dict[str, Any] = json.loads(retry_on_permission_error(path.read_bytes))
        if (version := _VersionHeader.model_validate(content).format_version) > FORMAT_VERSION:
            cause = f"{self._directory} was written by a newer FiberPilot, in format {version}."
            raise LabError(f"{cause} This one reads up to format {FORMAT_VERSION}: upgrade it. The run is unchanged.")
        return content


def write_metadata(path: Path, metadata: RunHeader) -> None:
    """Write a manifest or a step record to `path` atomically."""
    write_bytes_atomically(path, metadata.model_dump_json(indent=1).encode())


def _dump_without_notes(manifest: Manifest) -> str:
    return manifest.model_dump_json(exclude={"notes"})


def _merge_notes(recorded: str, edited: str) -> str:
    """Return text that holds both versions, as it is unknown which is the later."""
    if edited in recorded:
        return recorded
    return edited if recorded in edited else f"{recorded}\n{edited}"
