"""List the monitors, cameras and VISA instruments that this computer can reach."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

from app.procedures.results import ScanResult
from app.services.paths import PathName, expand_path
from drivers.camera.settings import list_cameras
from drivers.instruments.settings import list_resources
from drivers.slm.screen import list_monitors
from drivers.types import BenchError


def scan_devices(producer: PathName | None = None, backend: str = "") -> ScanResult:
    """List monitors, cameras and VISA instruments. The search for the last two may broadcast on the network.

    Args:
        producer: A GenTL producer (.cti file). Default: every producer on GENICAM_GENTL64_PATH.
        backend: A pyvisa backend, such as "@py". Default: pyvisa's choice.

    Returns:
        The devices by type. A type that cannot be listed adds a message to `problems`, and does not affect the others.
    """
    result, producer_path = ScanResult(), expand_path(producer) if producer else None

    def try_listing(device_type: str, list_devices: Callable[[], Iterable[Any]]) -> list[Any]:
        try:
            return list(list_devices())
        except BenchError as error:
            result.problems.append(f"{device_type}: {error}")
            return []

    result.monitors = [asdict(monitor) for monitor in try_listing("Monitors", list_monitors)]
    result.cameras = [asdict(camera) for camera in try_listing("Cameras", partial(list_cameras, producer_path))]
    result.instruments = try_listing("Instruments", partial(list_resources, backend))
    return result
