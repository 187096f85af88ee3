"""The protocol that a spatial light modulator (SLM) driver implements."""

from typing import Protocol

from drivers.types import Shape, SlmImage


class SLM(Protocol):
    """A display for panel-sized images. Its methods raise BenchError on failure."""

    @property
    def shape(self) -> Shape:
        """The panel's (rows, columns)."""

    def show_image(self, image: SlmImage, /) -> None:
        """Display `image`, of the panel's shape, and return once it is drawn. The caller may then reuse the array.

        The bench, not the driver, waits for the liquid crystal to settle.
        """

    def close(self) -> None:
        """Release the display. Repeated calls have no effect."""
