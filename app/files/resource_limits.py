"""Check that a job fits into this computer's memory and disk space before it starts."""

import shutil
from pathlib import Path

import psutil

from app.errors import LabError

MAX_MEMORY_FRACTION = 0.8  # fraction of the total memory that one step may use


def get_free_disk_bytes(directory: Path) -> int:
    """Return the free space on the disk of `directory`, which need not exist yet."""
    directory = directory.absolute()
    return shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free


def fits_in_memory(byte_count: int) -> bool:
    """Return whether `byte_count` is at most `MAX_MEMORY_FRACTION` of the total memory."""
    return byte_count <= MAX_MEMORY_FRACTION * psutil.virtual_memory().total


def check_disk_space(directory: Path, byte_count: float, description: str) -> None:
    """Raise LabError if the disk of `directory` has less than `byte_count` free. `description` names the job."""
    if byte_count > (free_bytes := get_free_disk_bytes(directory)):
        required, available = format_byte_count(byte_count), format_byte_count(free_bytes)
        cause = f"{description} would take {required}, but the disk of {directory} has {available} free."
        raise LabError(f"{cause} Free some disk space, and repeat the step.")


def check_total_memory(byte_count: int, description: str, advice: str) -> None:
    """Raise LabError, ending in `advice`, if the job `description` needs more than its fraction of the total memory."""
    if not fits_in_memory(byte_count):
        required, total = format_byte_count(byte_count), format_byte_count(psutil.virtual_memory().total)
        raise LabError(f"{description} needs about {required} of memory, and this computer has {total}. {advice}")


def check_free_memory(byte_count: int, description: str, advice: str) -> None:
    """Raise LabError, ending in `advice`, if `byte_count` exceeds the memory that is free now.

    Call this before loading the data `description`, which adds to everything that is already in memory.
    """
    if byte_count > (free_bytes := psutil.virtual_memory().available):
        required, available = format_byte_count(byte_count), format_byte_count(free_bytes)
        raise LabError(f"With {description}, this needs {required} of memory, and {available} are free. {advice}")


def format_byte_count(byte_count: float) -> str:
    """Format `byte_count` in GB with one decimal, or below 1 GB in MB with two significant digits."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{float(f'{byte_count / 1e6:.2g}'):g} MB"
