"""State files shared by all FiberPilot processes on this computer: bench locks and records of open shutters."""

import getpass
import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

STATE_DIRECTORY_VARIABLE = "FIBERPILOT_LOCK_DIRECTORY"
MAX_COMMAND_LENGTH = 80


class ProcessRecord(BaseModel):
    """Identifies the process that is using a device. It is stored as JSON in the state directory."""

    device: str
    pid: int
    process_start_time: float  # distinguishes a later process with the same pid
    user: str
    command: str
    since: str

    @classmethod
    def create(cls, device: str) -> "ProcessRecord":
        """Return a record that this process is using `device`."""
        user = "an unknown user"
        with suppress(KeyError, OSError):  # a container's user may have no name
            user = getpass.getuser()
        command = " ".join([Path(sys.argv[0]).name or "python", *sys.argv[1:]])[:MAX_COMMAND_LENGTH]
        return cls(
            device=device,
            pid=os.getpid(),
            process_start_time=psutil.Process().create_time(),
            user=user,
            command="".join(character if character.isprintable() else "?" for character in command),
            since=f"{datetime.now():%Y-%m-%d %H:%M:%S}",
        )

    def is_running(self) -> bool:
        """Return whether the recorded process still exists. One that cannot be inspected counts as running."""
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.process_start_time) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True

    def __str__(self) -> str:
        return f"`{self.command}` (process {self.pid} of {self.user}, since {self.since})"


def get_state_directory() -> Path:
    """Return a directory that is shared by all users and persists across reboots. It may not exist yet."""
    if configured_directory := os.environ.get(STATE_DIRECTORY_VARIABLE):
        return Path(configured_directory)
    shared_directory = os.environ.get("PROGRAMDATA", "/var/tmp")
    return Path(shared_directory if os.access(shared_directory, os.W_OK) else tempfile.gettempdir(), "fiberpilot-locks")


def prepare_state_path(device: str, suffix: str) -> Path:
    """Create the state directory if necessary, and return the path of the file for `device` in it."""
    directory = get_state_directory()
    with suppress(FileExistsError):
        directory.mkdir(parents=True)
        directory.chmod(0o777)
    return directory / (hashlib.sha256(os.fsencode(device)).hexdigest()[:24] + suffix)


def write_record(path: Path, record: ProcessRecord) -> None:
    """Write `record` to `path`, replacing any existing file."""
    path.unlink(missing_ok=True)  # it may belong to another user; mode "x" then follows no symbolic link
    with path.open("x", encoding="utf-8") as stream:
        stream.write(record.model_dump_json())


def read_record(path: Path) -> ProcessRecord | None:
    """Return the record at `path`, or None if it is missing or invalid."""
    with suppress(OSError, ValidationError):
        return ProcessRecord.model_validate_json(path.read_bytes())
    return None
