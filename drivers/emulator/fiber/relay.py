"""The relay lenses at both ends of the fiber. Paraxial propagation is separable, so each axis is one matrix.

The field on the facet is sampled at G points `facet_um` per axis. The lenses pass all frequencies below its Nyquist
limit.
"""

import numpy as np

from drivers.emulator.settings import EmulatorSettings
from drivers.types import Complex, Real

SUBSAMPLES_PER_PIXEL = 4  # per SLM pixel and axis


def create_centered_grid(count: int) -> Real:
    """Return `count` unit-spaced coordinates that are symmetric about 0."""
    return np.arange(count) - (count - 1) / 2


def compute_launch_matrix(settings: EmulatorSettings, axis: int, facet_um: Real) -> Complex:
    """Return the (G, n) field on the facet from each of the SLM's n rows (`axis` 0) or columns (`axis` 1)."""
    fiber, slm, launch = settings.fiber, settings.slm, settings.launch
    pixel_count = slm.input_shape[axis] * slm.macro_px
    # Positions are in units of the core's radius in the image plane, and of the NA in the Fourier plane.
    position = create_centered_grid(pixel_count * SUBSAMPLES_PER_PIXEL) * 2 * launch.span
    position = position / (min(slm.input_shape) * slm.macro_px * SUBSAMPLES_PER_PIXEL)
    tilt = np.sin(np.radians(launch.tilt_deg[axis])) / fiber.wavelength_um
    nyquist = 0.5 / (facet_um[1] - facet_um[0])

    def compute_plane_waves(frequency: Real, source_um: Real) -> Complex:
        phase = 2 * source_um[:, None] * frequency - fiber.wavelength_um * launch.defocus_um * frequency**2
        return np.asarray(np.exp(1j * np.pi * phase) * (np.abs(frequency) < nyquist))

    if launch.plane == "fourier":
        field = compute_plane_waves(position * fiber.na / fiber.wavelength_um + tilt, facet_um - launch.offset_um[axis])
    else:
        image_um = position * fiber.core_um / 2 + launch.offset_um[axis]
        frequency = create_centered_grid(16 * len(facet_um)) * nyquist / (8 * len(facet_um))
        field = compute_plane_waves(frequency, facet_um) @ np.exp(-2j * np.pi * np.outer(frequency - tilt, image_um))
    if launch.beam_radius:
        field = field * np.exp(-((position / (launch.span * launch.beam_radius)) ** 2))
    summed: Complex = field.reshape(len(facet_um), pixel_count, SUBSAMPLES_PER_PIXEL).sum(2)
    return (summed / np.linalg.norm(summed, 2)).astype(np.complex64)


class CameraRelay:
    """Images the output facet onto the camera's n rows (`axis` 0) or columns (`axis` 1).

    The field first goes to F points in the camera's object plane. They are twice as dense as the facet's, so they also
    sample the intensity, which `intensity_weights` (n, F) then averages over each pixel.
    """

    def __init__(self, settings: EmulatorSettings, axis: int, facet_um: Real) -> None:
        camera, fiber, step_um = settings.camera, settings.fiber, facet_um[1] - facet_um[0]
        pixel_um = camera.span * fiber.core_um / min(camera.frame_shape)
        # Defocus spreads the light beyond the facet's grid, and jitter moves it.
        margin = int(np.ceil((abs(camera.defocus_um) * fiber.na + 4 * camera.jitter_px * pixel_um) / step_um))
        plane_um = create_centered_grid(2 * (len(facet_um) + 2 * margin)) * step_um / 2
        frequency = create_centered_grid(2 * len(plane_um)) / (2 * len(plane_um) * step_um)
        fresnel = np.exp(-1j * np.pi * fiber.wavelength_um * camera.defocus_um * frequency**2) / len(frequency)
        # Entry (i, j) of the propagator depends only on the distance between the two points, which is a lag.
        self._lag_indices = np.arange(len(plane_um))[:, None] + 2 * np.arange(len(facet_um))[::-1]
        lags_um = plane_um[0] - facet_um[-1] + np.arange(self._lag_indices.max() + 1) * step_um / 2
        self._spectra = (np.exp(2j * np.pi * np.outer(lags_um, frequency)) * fresnel).astype(np.complex64)
        self._phase_per_px = (-2j * np.pi * pixel_um * frequency).astype(np.complex64)

        point_count = int(np.ceil(4 * pixel_um / step_um)) if camera.pixel_blur else 1
        subpixel_offsets = create_centered_grid(point_count) / point_count
        position_px = create_centered_grid(camera.frame_shape[axis])[:, None] + subpixel_offsets
        distance_um = (position_px[..., None] - camera.offset_px[axis]) * pixel_um - plane_um
        self.intensity_weights: Real = np.sinc(2 * distance_um / step_um).mean(1).astype(np.float32)

    def compute_propagator(self, shift_px: float = 0) -> Complex:
        """Return the (F, G) matrix from the facet to the object plane, with the image moved by `shift_px`."""
        return np.asarray((self._spectra @ np.exp(self._phase_per_px * float(shift_px)))[self._lag_indices])
