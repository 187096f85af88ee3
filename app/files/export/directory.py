"""Writing an export into a directory that may hold an earlier export, or the user's own files.

Each export ends with a JSON sidecar, whose `checksums` list the files that it wrote. A later export of that kind
removes only files that the sidecar lists and that are unchanged.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel, ValidationError

from app.atomic import write_files_atomically
from app.errors import LabError
from app.files.export.writers import WouldOverwriteError, format_file_names

StreamWriter = Callable[[BinaryIO], object]


class Sidecar(BaseModel, extra="allow"):
    """The JSON file that describes an export. Its extra fields are the export's metadata."""

    checksums: dict[str, str] = {}  # SHA-256 by file name


@dataclass(frozen=True)
class ExportDirectory:
    """The output directory of an export, and whether existing files in it may be replaced."""

    path: Path
    overwrite: bool
    announce: Callable[[str], None]  # receives the names of the files that are about to be replaced or removed

    def write_files(
        self,
        sidecar_name: str,
        metadata: Mapping[str, Any],
        files: Iterable[tuple[str, bytes | StreamWriter]],
        *,
        patterns: Collection[str] = (),
        inputs: Collection[Path] = (),
    ) -> dict[str, Any]:
        """Write `files` and their sidecar, all or none. Returns the fields of an ExportResult that describe that.

        An earlier export with the same `metadata` holds the same data in another format, so its files stay. Other
        files that match the glob `patterns` could pass for this export's, and are listed as `unrelated`. No file in
        `inputs` is ever replaced.
        """
        sidecar_path, metadata = self.path / sidecar_name, json.loads(json.dumps(metadata))
        earlier = _read_sidecar(sidecar_path)
        is_same_export = bool(earlier and earlier.model_extra == metadata)
        listed = earlier.checksums if earlier else {}
        local_names = [name for name in listed if Path(name).name == name]
        recorded = {name: listed[name] for name in local_names if _hash_file(self.path / name) == listed[name]}
        removed: list[Path] = []
        with write_files_atomically(removed) as stage:
            checksums = {}
            for name, content in files:
                with stage(self.path / name) as stream:
                    stream.write(content) if isinstance(content, bytes) else content(stream)
                    stream.seek(0)
                    checksums[name] = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
            existing = {name: path for name in checksums if (path := self.path / name).exists()}
            previous = {name: recorded.get(name) or _hash_file(path) for name, path in existing.items()}
            replaced = [path for name, path in existing.items() if previous[name] != checksums[name]]
            if not is_same_export:
                removed += [self.path / name for name in recorded if name not in checksums]
                if sidecar_path.exists():
                    replaced.append(sidecar_path)
                recorded = {}
            self._check_overwrite(replaced, removed, inputs)
            with stage(sidecar_path) as stream:
                stream.write(json.dumps(metadata | {"checksums": recorded | checksums}, indent=1).encode())
        present = {path.name for pattern in patterns for path in self.path.glob(pattern)}
        changes = {"replaced": [path.name for path in replaced], "removed": [path.name for path in removed]}
        unrelated = sorted(present - {*recorded, *checksums, sidecar_name})
        return {"folder": self.path, "files": [*checksums, sidecar_name], **changes, "unrelated": unrelated}

    def _check_overwrite(self, replaced: list[Path], removed: list[Path], inputs: Collection[Path]) -> None:
        """Raise unless `replaced` and `removed` may be changed, and announce them."""
        for source in inputs:
            if any(path.samefile(source) for path in replaced + removed):
                raise LabError(f"{source} would be replaced by this export. Choose another directory.")
        if (replaced or removed) and not self.overwrite:
            raise WouldOverwriteError(replaced, removed)
        for verb, paths in (("Replacing", replaced), ("Removing the earlier export's", removed)):
            if paths:
                self.announce(f"{verb} {format_file_names(path.name for path in paths)} in {self.path}.")


def _read_sidecar(path: Path) -> Sidecar | None:
    with suppress(OSError, ValidationError):
        return Sidecar.model_validate_json(path.read_bytes())
    return None


def _hash_file(path: Path) -> str | None:
    """Return None if `path` is not a readable file."""
    with suppress(OSError, ValueError), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
    return None
