"""The protocols that a camera driver implements."""

from typing import Protocol, runtime_checkable

from drivers.types import RawCounts


class Camera(Protocol):
    """A monochrome camera with a linear response. Its methods raise BenchError on failure."""

    @property
    def full_scale(self) -> int:
        """The count at which a pixel saturates. It must depend only on the settings, and never on the frames."""

    @property
    def exposure_s(self) -> float | None:
        """The current exposure time, or None if it cannot be set."""

    def set_exposure(self, exposure_s: float) -> float:
        """Set the supported exposure time nearest to `exposure_s`, and return it."""

    def grab_frame(self) -> RawCounts:
        """Return a new (H, W) array of raw counts, from an exposure that started after this call."""

    def close(self) -> None:
        """Release the camera. Repeated calls have no effect."""


@runtime_checkable
class ReportingCamera(Camera, Protocol):
    """A camera that can read its settings back from the device."""

    def get_setup(self) -> dict[str, str | float]:
        """Return the device's values of the settings that affect the counts, except exposure. A run records them."""

    def set_legacy_mode(self, legacy: bool) -> None:
        """If `legacy`, configure the device as FiberPilot 0.8 did, which runs recorded by that version require."""
