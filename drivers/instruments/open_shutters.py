"""Track the shutters that may be open. Each has a record file, which remains if its process is killed."""

import atexit
from contextlib import closing, suppress

from drivers.external_code import wrap_external_errors
from drivers.instruments.base import Shutter
from drivers.machine_state import ProcessRecord, get_state_directory, prepare_state_path, read_record, write_record
from drivers.types import BenchError

RECORD_SUFFIX = ".shutter"
_open_shutters: dict[str, Shutter] = {}  # those of this process, by resource name


class TrackedShutter:
    """Gives an external shutter the safeguards of a built-in one: a record while open, and closing at exit."""

    def __init__(self, shutter: Shutter, resource: str) -> None:
        self._shutter, self._resource = shutter, resource
        atexit.register(self.close)

    def set_open(self, is_open: bool) -> None:
        """Record the shutter as open before opening it, and as closed only after it has closed."""
        if is_open:
            mark_shutter_open(self._resource, self)
        with wrap_external_errors(f"The shutter {self._resource} failed and may be open"):
            self._shutter.set_open(is_open)
        if not is_open:
            mark_shutter_closed(self._resource)

    def close(self) -> None:
        """Block the beam, and release the device even if that fails."""
        atexit.unregister(self.close)
        with closing(self._shutter):
            self.set_open(False)


def mark_shutter_open(resource: str, shutter: Shutter) -> None:
    """Record that `shutter`, named `resource`, may be open. Call this before commanding it to open."""
    _open_shutters[resource] = shutter
    try:
        write_record(prepare_state_path(resource, RECORD_SUFFIX), ProcessRecord.create(resource))
    except OSError as error:
        raise BenchError(f"The shutter stays closed, as its state cannot be recorded: {error}.") from error


def mark_shutter_closed(resource: str) -> None:
    """Delete the record of the shutter `resource`. Call this once it has confirmed that it is closed."""
    _open_shutters.pop(resource, None)
    with suppress(OSError):  # a remaining record only causes an unnecessary warning
        prepare_state_path(resource, RECORD_SUFFIX).unlink(missing_ok=True)


def close_open_shutters() -> None:
    """Close every shutter that this process opened, from any thread. A shutter that fails keeps its record."""
    for shutter in list(_open_shutters.values()):
        with suppress(BenchError):
            shutter.set_open(False)


def list_abandoned_shutters() -> list[ProcessRecord]:
    """Return the records of shutters whose process ended without closing them."""
    records = map(read_record, sorted(get_state_directory().glob(f"*{RECORD_SUFFIX}")))
    return [record for record in records if record and not record.is_running()]
