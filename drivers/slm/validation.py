"""The image validation that all SLM drivers share."""

import numpy as np

from drivers.types import BenchError, Shape, SlmImage


def validate_slm_image(image: SlmImage, shape: Shape) -> None:
    """Raise BenchError unless `image` is uint8 or uint32 and has `shape`. A display would silently corrupt it."""
    if image.dtype not in (np.uint8, np.uint32):
        raise BenchError(f"The SLM takes uint8 grey levels or uint32 colours, but was given {image.dtype}.")
    if image.shape != shape:
        hint = " It is transposed." if image.shape[::-1] == shape else ""
        raise BenchError(f"The SLM takes images of shape {shape}, but was given {image.shape}.{hint}")
