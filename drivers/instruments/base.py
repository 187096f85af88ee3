"""The protocols that power meter, shutter and laser drivers implement. Their methods raise BenchError on failure."""

from dataclasses import dataclass
from typing import Protocol


class PowerMeter(Protocol):
    """An optical power meter."""

    def read_power_w(self) -> float:
        """Take a new reading, in watts."""

    def close(self) -> None:
        """Release the device."""


class Shutter(Protocol):
    """A beam shutter."""

    def set_open(self, is_open: bool) -> None:
        """Open the shutter if `is_open`, else close it. Return once the device has confirmed that state."""

    def close(self) -> None:
        """Block the beam, and release the device."""


@dataclass(frozen=True)
class LaserStatus:
    """The state that a laser reports. The field names are keys of the `--json` output."""

    on: bool  # emission is enabled, so light can appear at any moment
    emitting: bool
    setpoint_mw: float
    measured_mw: float
    wavelength_nm: float
    mode: str  # for an OBIS, CWP is constant power, CWC is constant current, and the others follow an external input
    asleep: bool  # temperature control is off, so the laser cannot emit
    warming_up: bool
    in_safety_delay: bool
    interlock_open: bool
    key_at_standby: bool
    autostart: bool | None  # emission starts at power-up; None if this model does not report it
    faults: tuple[str, ...]


class Laser(Protocol):
    """A laser. Only `turn_on` may start emission; opening and closing the connection must not change it."""

    def get_status(self) -> LaserStatus:
        """Query the laser's current state."""

    def turn_on(self, power_mw: float | None = None) -> object:
        """Start emission at `power_mw`, or at the current setpoint. Reject a power above the config's maximum."""

    def turn_off(self) -> None:
        """Stop emission."""

    def check_ready(self) -> None:
        """Raise BenchError unless the laser is emitting at no more than the config's `max_power_mw`."""

    def close(self) -> None:
        """Release the device."""
