"""The interface of an emulated fiber, and the analyser that selects which polarisations reach the camera."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drivers.emulator.settings import EmulatedCameraSettings
from drivers.types import Complex, Real, Shape


@dataclass(frozen=True)
class Jitter:
    """The displacements of one frame, each as (y, x)."""

    image_px: tuple[float, float] = (0, 0)  # of the image on the camera
    pointing_deg: tuple[float, float] = (0, 0)  # of the beam at the input facet


NO_JITTER = Jitter()


class Scene(NamedTuple):
    """What determines the light of one frame."""

    slm_field: Complex  # on the SLM's pixels
    frame_index: int  # the time base of the drift
    jitter: Jitter = NO_JITTER


class EmulatedFiber(ABC):
    """The optical path from the SLM to the camera sensor."""

    input_shape: Shape
    frame_shape: Shape
    image_count: int  # images of the output facet, side by side in the frame
    bend = 0.0
    bend_range: tuple[float, float]  # minimum and maximum of `bend`

    @abstractmethod
    def compute_intensities(self, scenes: Sequence[Scene]) -> Real:
        """Return the (B, H, W) intensity of `scenes`. A random mask gives about 1 in the core."""

    @abstractmethod
    def compute_channels(self, scenes: Sequence[Scene]) -> Complex:
        """Return the (B, S, H, W) mutually incoherent fields on the camera's pixels, the strongest first."""

    def compute_intensity(self, slm_field: Complex, frame_index: int, jitter: Jitter = NO_JITTER) -> Real:
        """Return `compute_intensities` of one scene."""
        return np.asarray(self.compute_intensities([Scene(slm_field, frame_index, jitter)])[0])

    def compute_field(self, slm_field: Complex, frame_index: int) -> Complex:
        """Return the (H, W) field of the strongest channel, which is nearly all of the light behind a polariser."""
        return np.asarray(self.compute_channels([Scene(slm_field, frame_index)])[0, 0])


class Analyser:
    """A polariser of finite extinction, no polariser, or a splitter that images the two polarisations side by side."""

    def __init__(self, camera: EmulatedCameraSettings, polarisation_count: int) -> None:
        """With a `polarisation_count` of 1, the fiber has no second polarisation, and all light passes."""
        leakage = 1.0 if camera.polariser is False else (camera.extinction_ratio or np.inf) ** -0.5
        self.image_count = 2 if camera.polariser == "splitter" and polarisation_count == 2 else 1
        self._amplitudes = np.array([1, leakage][: polarisation_count if leakage else 1], np.float32)

    def filter_fields(self, fields: Complex) -> Complex:
        """Return the (S, H, `image_count` · W) channels of (spectral components, polarisations, H, W) `fields`."""
        images = np.concatenate([fields, fields[:, ::-1]], -1) if self.image_count == 2 else fields
        passed = images[:, : len(self._amplitudes)] * self._amplitudes[:, None, None]
        return passed.reshape(-1, *passed.shape[2:])

    def compute_transmission(self, fields: Complex) -> float:
        """Return the mean fraction of the power of `fields`, shaped as for `filter_fields`, that is in one image."""
        power = np.linalg.norm(self.filter_fields(fields)) ** 2 / self.image_count
        return float(power / max(np.linalg.norm(fields) ** 2, 1e-30))
