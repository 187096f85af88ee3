"""Select the monitor that is the SLM."""

from dataclasses import dataclass

from drivers.slm.settings import MAX_EXTRA_COLUMNS
from drivers.types import BenchError, Shape


@dataclass(frozen=True)
class DisplayInfo:
    """A monitor. Sizes and positions are in physical pixels, regardless of desktop scaling."""

    index: int
    name: str
    width_px: int
    height_px: int
    left_px: int
    top_px: int
    primary: bool

    def __str__(self) -> str:
        name = f' "{self.name}"' if self.name else ""
        return f"{self.index}{name} ({self.width_px}x{self.height_px}{', primary' if self.primary else ''})"

    def fits_panel(self, shape: Shape) -> bool:
        """Return whether this monitor has the panel's `shape`, with at most MAX_EXTRA_COLUMNS more columns."""
        return self.height_px == shape[0] and 0 <= self.width_px - shape[1] <= MAX_EXTRA_COLUMNS

    def overlaps(self, other: "DisplayInfo") -> bool:
        """Return whether this monitor shares desktop area with `other`, as a mirrored monitor does."""
        x_offset, y_offset = self.left_px - other.left_px, self.top_px - other.top_px
        return -self.width_px < x_offset < other.width_px and -self.height_px < y_offset < other.height_px


def select_monitor(monitors: list[DisplayInfo], requested: int | str | None, shape: Shape) -> DisplayInfo:
    """Return the monitor whose index or name is `requested`, or raise BenchError unless it fits the panel's `shape`.

    If `requested` is None, return the only monitor that fits and is neither the primary nor a mirror of it.
    """
    size = f"{shape[1]}x{shape[0]}"

    def create_error(reason: str) -> BenchError:
        return BenchError(f"{reason} The monitors are: {', '.join(map(str, monitors)) or 'none'}.")

    if requested is None:
        primary_monitors = [monitor for monitor in monitors if monitor.primary] or monitors[:1]
        candidates = [monitor for monitor in monitors if monitor.fits_panel(shape)]
        matches = [monitor for monitor in candidates if not any(map(monitor.overlaps, primary_monitors))]
        if not candidates:
            raise create_error(f"No monitor is {size}, the SLM's size. Connect it, and extend the desktop onto it.")
        if not matches:
            advice = "Extend the desktop onto the SLM, or set `monitor` to cover the primary."
            raise create_error(f"Only the primary monitor, or a mirror of it, is {size}. {advice}")
    else:
        matches = [monitor for monitor in monitors if requested in (monitor.index, monitor.name)]
        if not matches:
            raise create_error(f"There is no monitor {requested!r}.")
    if len(matches) > 1:
        raise create_error("Several monitors could be the SLM. Set `monitor` to its index.")
    if not matches[0].fits_panel(shape):
        raise create_error(f"Monitor {requested!r} is not {size}, the SLM's size. Change its resolution, or `monitor`.")
    return matches[0]
