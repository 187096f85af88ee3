"""The errors that the command line and the window report as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from drivers.types import BenchError


class LabError(Exception):
    """An input or a state that the user can correct. The message names the cause."""


class Stopped(Exception):
    """The user stopped a step. The frames that it had acquired are stored in the run."""


class CorruptFileError(LabError):
    """A file of a run is missing, or differs from what was written."""


class MovedError(LabError):
    """The fiber has moved too far from the Model for the call to continue."""


USER_FACING_ERRORS = (LabError, BenchError, OSError)
OUT_OF_MEMORY_MESSAGE = (
    "The computer ran out of memory. Close other programs, or use less data. No stored data is lost."
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation of main memory, which torch reports as a plain RuntimeError."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


@contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Convert any exception of a file decoder to a LabError that names `source`."""
    try:
        yield
    except (LabError, Stopped):
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error) or "it is corrupt"
        raise LabError(f"Cannot read {source}: {cause.rstrip('.')}.") from error
