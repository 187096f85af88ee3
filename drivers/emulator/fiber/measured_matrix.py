"""An emulated fiber that applies a measured transmission matrix, or a time series of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from drivers.emulator.fiber.base import Analyser, EmulatedFiber, Scene
from drivers.emulator.settings import EmulatedCameraSettings, MatrixSettings
from drivers.formats.matrix_file import MatrixFile, ModeProfiles
from drivers.types import MAX_FRAME_SIDE, MAX_INPUT_SIDE, Complex, Real, Shape


class MeasuredFiber(EmulatedFiber):
    """A fiber whose pixel matrix at step k is modes_outᴴ · tm[k] · modes_in, or tm[k] without modes.

    `bend` is an offset in steps from `settings.step`. The file includes the optics, so jitter has no effect.
    """

    def __init__(self, settings: MatrixSettings, macro_px: int, camera: EmulatedCameraSettings) -> None:
        self._settings, self._macro_px = settings, macro_px
        file = self._file = MatrixFile(settings.file)
        key = settings.key or file.find_matrix_key("matrix.key")
        series = _normalize_peak(file.read_array(key, 3))
        file.require_complex(key)
        self._series = series.reshape(-1, *series.shape[-2:])
        step_count, output_count, input_count = self._series.shape
        modes_in = file.read_profiles("modes_in", input_count) if "modes_in" in file.variables else None
        modes_out = file.read_profiles("modes_out", output_count) if "modes_out" in file.variables else None
        if input_count < min(step_count, output_count) and not (modes_in or settings.input_shape):
            raise file.create_error(
                f"{key} is {series.shape}, which looks like (output, input, step). Put the steps first, as "
                "MATLAB's permute(tm, [3 1 2]) does, or set matrix.input_shape if they are"
            )
        if settings.step >= step_count:
            raise file.create_error(f"matrix.step is {settings.step}, but its steps run from 0 to {step_count - 1}")
        self.bend_range = (float(-settings.step), float(step_count - 1 - settings.step))

        if settings.input_polarisation and (not modes_in or modes_in.values.shape[1] == 1):
            raise file.create_error("matrix.input_polarisation is 1, but the file has one input polarisation")
        self._modes_in = _normalize_peak(modes_in.values[:, settings.input_polarisation]) if modes_in else None
        self._modes_out = None
        if modes_out:
            values = modes_out.values if modes_out.is_vectorial else modes_out.values.conj()
            self._modes_out = _normalize_peak(values.reshape(output_count, -1).T)
        self._polarisation_count = modes_out.values.shape[1] if modes_out else 1
        self._analyser = Analyser(camera, self._polarisation_count)

        matrix = self._series[settings.step]
        matrix = matrix if self._modes_in is None else matrix @ self._modes_in
        matrix = matrix if self._modes_out is None else self._modes_out @ matrix
        pixel_count = len(matrix) // self._polarisation_count
        self._image_shape = self._resolve_shape("frame_shape", modes_out, pixel_count, MAX_FRAME_SIDE)
        self.image_count = self._analyser.image_count
        self.frame_shape = self._image_shape[0], self._image_shape[1] * self.image_count
        self.input_shape = self._resolve_shape("input_shape", modes_in, matrix.shape[1], MAX_INPUT_SIDE)
        # Profiles that came as images are flattened row by row, whatever the order of flat arrays.
        self._orders: list[Any] = [
            "C" if settings.order == "rows" or (modes and modes.shape) else "F" for modes in (modes_in, modes_out)
        ]
        channels = self._analyser.filter_fields(matrix.reshape(1, self._polarisation_count, pixel_count, -1))
        power = np.square(np.abs(channels), dtype=np.float64).sum(0)
        envelope = power.reshape(pixel_count, self.image_count, -1).sum(2)
        if not envelope.any():
            raise file.create_error("no light passes from matrix.input_polarisation through camera.polariser")
        self._scale = float(np.sqrt(envelope.sum() / np.square(envelope).sum()))

    def compute_intensities(self, scenes: Sequence[Scene]) -> Real:
        return np.asarray(np.square(np.abs(self.compute_channels(scenes))).sum(1))

    def compute_channels(self, scenes: Sequence[Scene]) -> Complex:
        return np.stack([self._apply_matrix(scene.slm_field, scene.frame_index) for scene in scenes])

    def _apply_matrix(self, slm_field: Complex, frame_index: int) -> Complex:
        settings, (input_order, output_order) = self._settings, self._orders
        last_step = len(self._series) - 1
        elapsed_steps = frame_index // settings.frames_per_step if settings.frames_per_step else 0
        step = settings.step + round(self.bend) + elapsed_steps
        if settings.there_and_back and last_step:
            step = last_step - abs(step % (2 * last_step) - last_step)
        field = slm_field[:: self._macro_px, :: self._macro_px].ravel(input_order)
        for matrix in (self._modes_in, self._series[min(step, last_step)], self._modes_out):
            field = field if matrix is None else matrix @ field
        images = [
            part.reshape(self._image_shape, order=output_order) for part in np.split(field, self._polarisation_count)
        ]
        return self._analyser.filter_fields(np.array([images]) * self._scale)

    def _resolve_shape(self, name: str, modes: ModeProfiles | None, size: int, max_side: int) -> Shape:
        """Return the grid of `size` pixels: that of `modes`, else that of the setting `name`, else a square."""
        shape: Shape = (modes and modes.shape) or getattr(self._settings, name) or (math.isqrt(size), math.isqrt(size))
        if math.prod(shape) != size or max(shape) > max_side:
            raise self._file.create_error(
                f"set matrix.{name} to a grid of {size} pixels, at most {max_side} a side. "
                f"The matrix's axes are read as (step, output, input), and are {self._series.shape}"
            )
        return shape


def _normalize_peak(array: Complex) -> Complex:
    return np.ascontiguousarray(array / np.abs(array).max(), np.complex64)
