"""Inter-process locks on a bench's devices. The operating system releases the locks of a process that crashes."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from filelock import BaseFileLock, FileLock, Timeout

from drivers.machine_state import STATE_DIRECTORY_VARIABLE, ProcessRecord, prepare_state_path, read_record, write_record
from drivers.types import BenchError


class BenchInUseError(BenchError):
    """Another process, or another Lab of this one, is using a device."""


@dataclass
class _DeviceLock:
    """A file lock that this process owns, with one entry in `users` for each active `lock_devices` block."""

    file_lock: BaseFileLock
    users: list[object | None] = field(default_factory=list)


_device_locks: dict[str, _DeviceLock] = {}
_mutex = threading.RLock()


@contextmanager
def lock_devices(devices: Iterable[str], user: object | None = None) -> Iterator[None]:
    """Lock the named `devices` against other processes, or raise BenchInUseError that names the current owner.

    The lock is reentrant within this process, except between two different `user` objects that are not None.
    """
    with ExitStack() as stack:
        for device in sorted(set(devices)):
            _acquire_lock(device, user)
            stack.callback(_release_lock, device, user)
        yield


def _acquire_lock(device: str, user: object | None) -> None:
    with _mutex:
        if device not in _device_locks:
            _device_locks[device] = _DeviceLock(_acquire_file_lock(device))
        users = _device_locks[device].users
        if user and any(other not in (None, user) for other in users):
            raise BenchInUseError(f"The bench is in use by another Lab of this program, which has {device}.")
        users.append(user)


def _release_lock(device: str, user: object | None) -> None:
    with _mutex:
        (device_lock := _device_locks[device]).users.remove(user)
        if not device_lock.users:
            _device_locks.pop(device).file_lock.release()


def _acquire_file_lock(device: str) -> BaseFileLock:
    try:
        path = prepare_state_path(device, ".lock")
        file_lock = FileLock(path, mode=0o666, thread_local=False)
        file_lock.acquire(blocking=False)
        write_record(path.with_suffix(".holder"), ProcessRecord.create(device))
    except Timeout:
        owner = read_record(path.with_suffix(".holder")) or "another FiberPilot"
        raise BenchInUseError(f"The bench is in use by {owner}, which has {device}. Wait for it, or stop it.") from None
    except OSError as error:
        advice = f"Set {STATE_DIRECTORY_VARIABLE} to a writable directory."
        raise BenchError(f"Cannot lock the bench: {error}. {advice}") from error
    return file_lock
