"""Load GenTL producers (.cti files), and discover, open and release their cameras."""

import ctypes
import logging
import os
import signal
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from drivers.camera.genicam.harvesters_wrapper import core, gentl, get_gentl_property, wrap_camera_errors
from drivers.camera.settings import CameraInfo
from drivers.types import BenchError

SEARCH_PATH_VARIABLE = "GENICAM_GENTL64_PATH"
LOAD_WITH_ALTERED_SEARCH_PATH = 0x8  # makes Windows search the producer's directory and PATH for its DLLs
LOCK_TIMEOUT_S = 30
INSTALL_ADVICE = "Use the 64-bit .cti file of the camera's vendor, in the directory where it was installed."

# A producer can be loaded only once in a process, so its cameras share one Harvester.
_harvesters: dict[Path, Any] = {}
_reference_counts: Counter[Path] = Counter()
_lock = threading.Lock()


def scan_cameras(producer: Path | None) -> list[CameraInfo]:
    """List the cameras of `producer`, or of all on the search path. Raise BenchError only if every producer fails."""
    if producer is not None:
        with _use_producer(producer) as harvester:
            return list(_list_devices(harvester, producer))
    directories = [Path(entry) for entry in os.environ.get(SEARCH_PATH_VARIABLE, "").split(os.pathsep) if entry]
    files = {file.resolve(): file for directory in directories for file in sorted(directory.glob("*.cti"))}
    if not files:
        raise BenchError(f"There is no .cti file on {SEARCH_PATH_VARIABLE}. Install the vendor's GenTL producer.")
    cameras, errors = [], []
    for file in files.values():
        try:
            cameras += scan_cameras(file)
        except BenchError as error:
            errors.append(str(error))
    if len(errors) == len(files):
        raise BenchError(" ".join(errors))
    for message in errors:
        logging.getLogger(__name__).warning(message)
    return cameras


@contextmanager
def connect_camera(producer: Path, serial: str | None) -> Iterator[Any]:
    """Yield the harvesters ImageAcquirer of the camera with `serial`, or of the only camera if it is None."""
    with _use_producer(producer) as harvester:
        with _lock_producers():
            cameras = _list_devices(harvester, producer)
            camera = _select_camera(list(cameras), serial, producer)
            options = core.ParameterSet({core.ParameterKey.ENABLE_AUTO_CHUNK_DATA_UPDATE: False})
            with wrap_camera_errors(f"Cannot open {camera}"), _preserve_sigint_handler():
                try:
                    acquirer = harvester.create(cameras[camera], config=options)
                except (gentl.ResourceInUseException, gentl.AccessDeniedException, gentl.BusyException) as error:
                    raise BenchError(f"{camera} is in use. Close the program or window that has it open.") from error
        try:
            yield acquirer
        finally:
            harvester.image_acquirers.remove(acquirer)
            _destroy_acquirer(acquirer)


@contextmanager
def _preserve_sigint_handler() -> Iterator[None]:
    """Restore the SIGINT handler, which harvesters replaces with one that destroys the camera and does not raise."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _select_camera(cameras: list[CameraInfo], serial: str | None, producer: Path) -> CameraInfo:
    if not cameras:
        advice = "Check the cable and power, and that the producer is for this vendor and this interface (USB or GigE)."
        raise BenchError(f"The producer {producer.name} works, but finds no camera. {advice}")
    matches = [camera for camera in cameras if serial in (None, camera.serial)]
    # YAML drops the leading zeros of a bare number.
    matches = matches or [camera for camera in cameras if camera.serial.lstrip("0") == serial]
    if len(matches) == 1:
        return matches[0]
    message = "There are several cameras" if matches else f"No camera has the serial {serial}"
    raise BenchError(f"{message}. Set serial to that of one of these: {', '.join(map(str, cameras))}.")


def _list_devices(harvester: Any, producer: Path) -> dict[CameraInfo, Any]:
    """Map each camera to its device info. The key has the serial, as one camera may be on several interfaces."""
    cameras: dict[CameraInfo, Any] = {}
    with wrap_camera_errors(f"The producer {producer.name} cannot list its cameras", INSTALL_ADVICE):
        for device in harvester.device_info_list:
            # Device ids are not unique, so they are only a fallback.
            serial = get_gentl_property(device, "serial_number", None) or device.id_
            vendor = get_gentl_property(device, "vendor", "Unknown")
            camera = CameraInfo(vendor, get_gentl_property(device, "model", "camera"), serial, producer)
            cameras.setdefault(camera, device)
    return cameras


@contextmanager
def _lock_producers() -> Iterator[None]:
    if not _lock.acquire(timeout=LOCK_TIMEOUT_S):
        raise BenchError("A camera's producer has stopped responding. Restart FiberPilot.")
    try:
        yield
    finally:
        _lock.release()


@contextmanager
def _use_producer(producer: Path) -> Iterator[Any]:
    """Yield the producer's shared Harvester with an updated device list. Its last user unloads the producer."""
    with _lock_producers(), wrap_camera_errors(f"Cannot load the producer {producer}", INSTALL_ADVICE):
        file = producer.expanduser().absolute()
        key = file.resolve()
        if key in _harvesters:
            _update_device_list(_harvesters[key])
        else:
            _harvesters[key] = _load_producer(file)
        _reference_counts[key] += 1
    try:
        yield _harvesters[key]
    finally:
        with _lock_producers():
            _reference_counts[key] -= 1
            if not _reference_counts[key]:
                with suppress(Exception):
                    _harvesters.pop(key).reset()


def _load_producer(file: Path) -> Any:
    """Return a new Harvester for `file`. harvesters reports every load failure as an empty list, so check them."""
    if not file.is_file():
        raise BenchError(f"There is no producer file {file}. {INSTALL_ADVICE}")
    # genicam crashes the process on a library that is not a producer.
    if not hasattr(ctypes.CDLL(str(file), winmode=LOAD_WITH_ALTERED_SEARCH_PATH), "GCInitLib"):
        raise BenchError(f"{file} is not a GenTL producer. {INSTALL_ADVICE}")
    harvester = core.Harvester()
    try:
        harvester.add_file(str(file))
        harvester.update()
        if not harvester._systems or not (harvester.has_revised_device_info_list or harvester.device_info_list):
            advice = "Close any other Harvester in this process, or install the vendor's camera driver again."
            raise BenchError(f"The producer {file} does not start. {advice}")
    except BaseException:
        harvester.reset()
        raise
    return harvester


def _update_device_list(harvester: Any) -> None:
    """Discover newly connected cameras. `Harvester.update` is not used, because it closes the open cameras."""
    devices = []
    for interface in harvester._ifaces:
        with suppress(gentl.GenericException):  # an interface can disappear when its camera is unplugged
            interface.module.update_device_info_list(harvester.timeout_for_update)
            devices += [core.DeviceInfo(module=info, parent=interface) for info in interface.module.device_info_list]
    harvester.device_info_list[:] = devices


def _destroy_acquirer(acquirer: Any) -> None:
    """Release a camera even if it is disconnected, where `destroy` raises and would leave its handles open."""
    try:
        acquirer.destroy()
    except Exception:
        for module in [*acquirer.data_streams, acquirer.device]:
            with suppress(Exception):
                module.close()
        acquirer._is_valid = False  # prevents harvesters from retrying at exit
