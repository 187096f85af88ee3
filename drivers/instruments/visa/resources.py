"""Discover and open VISA resources, and describe failures to open them."""

import errno
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pyvisa
from pyvisa.constants import AccessModes, StatusCode
from pyvisa.resources import MessageBasedResource, Resource, SerialInstrument

from drivers.instruments.settings import VisaSettings
from drivers.types import BenchError


def scan_resources(backend: str) -> list[str]:
    """Return the sorted resource names that the VISA `backend` finds, or raise BenchError."""
    manager = _get_resource_manager(backend)
    try:
        with warnings.catch_warnings(action="ignore"):  # pyvisa-py warns of each network protocol that it cannot scan
            return sorted(manager.list_resources())
    except Exception as error:
        if getattr(error, "error_code", None) == StatusCode.error_resource_not_found:
            return []
        raise BenchError(f"VISA could not list its resources: {error}") from error


@contextmanager
def open_resource(
    label: str, settings: VisaSettings, read_termination: str, baud: int, timeout_s: float
) -> Iterator[MessageBasedResource]:
    """Yield `settings.resource` with exclusive access, or raise a BenchError that names it as `label`.

    `baud` applies only to serial ports.
    """
    manager = _get_resource_manager(settings.backend)
    timeout_ms = round(1000 * timeout_s)
    with ExitStack() as stack:
        try:
            stack.enter_context(_lock_serial_port(settings.visa_name))
            resource = manager.open_resource(settings.visa_name, AccessModes.exclusive_lock, timeout_ms)
            stack.callback(_close_resource, resource)
            if not resource.session:  # pyvisa-sim opens any name, and gives the null session for an unknown one
                raise FileNotFoundError(errno.ENOENT, "no such resource")
            if not isinstance(resource, MessageBasedResource):
                raise pyvisa.VisaIOError(StatusCode.error_invalid_resource_name)
            resource.timeout, resource.read_termination = timeout_ms, read_termination
            if isinstance(resource, SerialInstrument):
                resource.baud_rate = baud
        except Exception as error:  # each backend propagates its own library's exceptions
            raise BenchError(f"Cannot open the {label}: {describe_open_error(error)}") from error
        yield resource


def describe_open_error(error: Exception) -> str:
    """Return the cause and remedy of a failure to open a resource. On Windows, pyserial gives only a message."""
    text = " ".join(str(error).split())
    error_number = getattr(error, "errno", None)
    if "PySerial" in text:
        return "pyserial is missing. Install it: pip install pyserial"
    if "PyUSB" in text:
        return "pyusb or libusb is missing. Install them: pip install pyusb libusb-package"
    if error_number in (errno.EBUSY, errno.EAGAIN) or re.search(r"RSRC_(BUSY|LOCKED)|PermissionError\(13", text):
        return "another program is using it. Close that program, which may be the vendor's or another FiberPilot."
    if error_number == errno.EACCES or "no langid" in text:
        return "permission was denied. On Linux, join the group dialout for a serial port, or add a udev rule for USB."
    if error_number in (errno.ENOENT, errno.ENODEV) or re.search("RSRC_NFOUND|FileNotFoundError|No device found", text):
        return "it was not found. Check its cable and power; `fiberpilot devices` lists what is connected."
    if "INV_RSRC_NAME" in text:
        return "that names no instrument. Give a port such as COM3, or a name that `fiberpilot devices` lists."
    return text


def _get_resource_manager(backend: str) -> pyvisa.ResourceManager:
    """Return the shared resource manager of `backend`. Never close it: that closes all of its instruments."""
    try:
        return pyvisa.ResourceManager(backend)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise BenchError(
            f"The VISA backend {backend or 'of this computer'} cannot be loaded ({cause}). Install NI-VISA, "
            "or use the backend '@py' after: pip install pyvisa-py pyserial pyusb"
        ) from error


@contextmanager
def _lock_serial_port(name: str) -> Iterator[None]:
    """Lock the serial port `name` on POSIX, where two programs could otherwise read each other's replies."""
    with ExitStack() as stack:
        if sys.platform != "win32" and (port := re.match("ASRL(/.*?)(::INSTR)?$", name)) and Path(port[1]).exists():
            import fcntl

            descriptor = os.open(port[1], os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _close_resource(resource: Resource) -> None:
    with suppress(Exception):  # closing an unplugged port may fail
        resource.close()
