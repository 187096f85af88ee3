"""The options of `import-recording` and `import-matrix`."""

from typing import Annotated, Literal

from pydantic import Field

from app.files.formats.frames import MIN_FRAME_SIDE
from drivers.types import MAX_FRAME_SIDE, InputSide, Settings

DetectorSide = Annotated[int, Field(ge=MIN_FRAME_SIDE, le=MAX_FRAME_SIDE)]


class GridOptions(Settings):
    """The grids of flattened arrays. By default they are square."""

    input_shape: tuple[InputSide, InputSide] | None = None
    frame_shape: tuple[DetectorSide, DetectorSide] | None = None
    order: Literal["rows", "columns"] = "rows"  # MATLAB flattens column by column


class RecordingOptions(GridOptions):
    """How to interpret recorded masks and frames. The keys name variables in array files."""

    full_scale: float | None = Field(default=None, gt=0)  # counts at which the camera saturates, before any dark frame
    two_pi_level: float | None = Field(default=None, gt=0)
    masks_key: str | None = None
    frames_key: str | None = None


class MatrixOptions(GridOptions):
    """How to interpret a measured transmission matrix. `key` names its variable in an array file."""

    key: str | None = None
    index: int | None = Field(default=None, ge=0)  # in a series of matrices
    transpose: bool = False  # the array is (inputs, pixels)
    conjugate: bool = False  # its phase has the opposite sign to the SLM's
    conjugate_modes: Literal["out", "in", "none"] | None = None  # None is "out", or "none" for (modes, 2, y, x)
    channels: bool = False  # the first of three axes counts incoherent channels, and is not a series
    input_polarisation: Literal[0, 1] = 0
    analyser: Literal["polariser", "none", "splitter"] | None = None  # None is "polariser", or "none" for channels
    output_polarisation: Literal[0, 1] = 0  # that the polariser passes, or that is on the left behind a splitter
