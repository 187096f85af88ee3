"""The stored results of imaging steps."""

from typing import ClassVar, Literal

from pydantic import BaseModel


class ImageResult(BaseModel):
    """The quality of one reconstruction. Errors are relative to the standard deviation of the signal."""

    emulated: bool
    method: str
    solver: str
    converged: bool  # the image is not inverted, and predicts held-out signals as well as the noise and sampling allow
    patterns: int
    shape: tuple[int, int]
    bin_px: int  # side length of the pixel bins that were reconstructed as one value
    held_out: int
    held_out_residual: float  # error of the predicted held-out signals
    noise: float  # the fitted noise level
    repeat_error: float | None = None  # between two readings of one pattern
    true_correlation: float | None = None  # with the emulator's sample
    warnings: list[str]


class PairsResult(BaseModel):
    """The outcome of recording pairs of short and long exposures for a denoiser."""

    emulated: bool
    converged: ClassVar[bool] = True
    pairs: int
    of: Literal["targets", "speckle"]
    ratio: float  # of the short exposure to the long one
