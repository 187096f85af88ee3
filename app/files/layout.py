"""The position, size and orientation of a target in the fiber core."""

from typing import Any, Literal

from pydantic import Field, field_validator

from drivers.types import Settings


class Layout(Settings):
    """The transform that is applied to a target before it is projected.

    The target is first inverted (1 − intensity) if `invert` is set, then fitted to the core, then scaled and rotated
    about its centre, and finally shifted by `down` and `across`. If the frame has several illuminated regions, the
    core is the one that `region` selects, and the others stay dark.
    """

    scale: float = Field(default=1.0, ge=0.05, le=4)  # relative to the size that just fits the core
    angle_deg: float = Field(default=0.0, ge=-360, le=360)  # anticlockwise in the camera image
    down: float = Field(default=0.0, ge=-1, le=1)  # y offset, in core radii
    across: float = Field(default=0.0, ge=-1, le=1)  # x offset to the right, in core radii
    invert: bool = False
    region: int | Literal["each"] = 1  # numbered from 1, row by row; "each" repeats the target in all regions

    @field_validator("region", mode="before")
    @classmethod
    def _parse_region(cls, value: Any) -> int | str:
        """Accept the text of an option too, and give one message for both members of the union."""
        text = str(value).strip().lower()
        if text != "each" and not (text.isdecimal() and int(text) >= 1):
            raise ValueError(f"must be a number from 1, or each, but is {value!r}")
        return text if text == "each" else int(text)
