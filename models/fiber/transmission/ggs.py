"""GGS 2-1 (Huang et al., Photonics Research 9, 34): independent phase retrieval of each pixel.

It needs about five frames for each input, but assumes nothing about the speckle grain or the fiber's acceptance.
Shapes: N inputs, P core pixels.
"""

from dataclasses import replace

import torch
from torch import Tensor

from models.core import compute
from models.core.compute import ProgressCallback, compute_squared_magnitude, run_cancellable, split_complex
from models.fiber.base import BinnedBatch, GridModel
from models.fiber.preprocessing.speckle_statistics import compute_core_brightness, find_core, scatter_to_grid
from models.fiber.transmission.gauge import estimate_phase_gauge
from models.fiber.transmission.input_space import EigenSpace
from models.fiber.transmission.operator import Transmission, find_brightest_mask, to_exposed_fields, to_input_fields
from models.fiber.transmission.prior import InputPrior

# Origin of these constants: empirical, on the emulator.
COLD_STEP_COUNT = 100
INTENSITY_STEP_FRACTION = 0.8  # of the cold steps, that impose the intensity in place of the amplitude
PROBES_PER_INPUT = (4, 5)  # minimum and recommended
MIN_RELATIVE_EIGENVALUE = 1e-4  # of an input direction, relative to the weighted mean


class GGS(GridModel):
    """A transmission matrix with one free column for each pixel, fitted by generalised Gerchberg-Saxton."""

    matrix: Tensor  # (N + 1, P) complex, in √counts

    @staticmethod
    def estimate_probe_counts(mode_count: int, input_count: int, is_amplitude: bool) -> tuple[int, int]:
        return PROBES_PER_INPUT[0] * input_count, PROBES_PER_INPUT[1] * input_count

    def predict_frames(self, masks: Tensor) -> Tensor:
        fields = to_input_fields(masks.to(self.compute.device), self.setup.encoding) @ self.matrix
        return scatter_to_grid(compute_squared_magnitude(split_complex(fields)), self.core_mask)

    def get_transmission(self) -> Transmission:
        """Return the matrix, in units of the mean speckle intensity."""
        area, shape = self.binning.frame_area, self.setup.input_shape
        transmission = Transmission.from_matrix(self.matrix, area, shape, self.compute, self.error)
        return replace(transmission, encoding=self.setup.encoding)

    def find_brightest_mask(self) -> Tensor:
        return find_brightest_mask(self.get_transmission())

    def _fit_probes(
        self, probes: BinnedBatch, seed: int, step_count: int, progress: ProgressCallback, warm: bool
    ) -> None:
        """Always start cold, because a warm start would keep the pixels that are in local minima."""
        self.core_mask, self.envelope = find_core(probes.frames / probes.exposure[:, None, None])
        self._fit_matrix(probes, None, COLD_STEP_COUNT, progress)

    def _fit(self, data: BinnedBatch, step_count: int, progress: ProgressCallback) -> None:
        self._fit_matrix(data, self.matrix, step_count, progress)

    def _fit_matrix(self, data: BinnedBatch, start: Tensor | None, step_count: int, progress: ProgressCallback) -> None:
        """Iterate H ← X⁺(m ⊙ sgn(XH)) on the matrix H, for the inputs X and the measured amplitude m.

        If `start` is None, m is the intensity in the first steps, and the fields start with zero phase. That is far
        better than a random start, because any unmodulated light acts as a reference.
        """
        intensity_step_count = round(INTENSITY_STEP_FRACTION * step_count) if start is None else 0
        inputs = to_exposed_fields(data.masks, data.exposure, self.setup.encoding)
        flat_prior = InputPrior.create_flat(self.setup.input_shape, inputs.device)
        space = EigenSpace(inputs, flat_prior, MIN_RELATIVE_EIGENVALUE, self.compute, progress)
        frames = data.frames[:, self.core_mask].clamp_(min=0).div_(self.envelope)
        clipped = data.clipped[:, self.core_mask]
        pixel_count = len(self.envelope)
        matrix = inputs.new_empty(self.input_count + 1, pixel_count)
        # Matrix products with few columns are slow, so these chunks exceed the size that fits the cache.
        for pixels in self.compute.split_rows(pixel_count, len(frames) // 2):
            report = compute.scale_progress(progress, pixels.start / pixel_count, pixels.stop / pixel_count)
            intensity = frames[:, pixels].to(self.compute.dtype)
            amplitude = intensity.sqrt()
            if start is None:
                weights = space.adjoint(torch.stack([amplitude, torch.zeros_like(amplitude)]))
            else:
                weights = space.compute_weights(start[:, pixels] / self.envelope[pixels].sqrt())
            for step in range(step_count):
                fields = space.forward(weights)
                modulus = compute_squared_magnitude(fields).clamp_(min=1e-12).sqrt_()
                factor = (intensity if step < intensity_step_count else amplitude) / modulus
                if step > intensity_step_count:  # a saturated pixel is only a lower bound
                    factor = torch.where(clipped[:, pixels], factor.clamp(min=1), factor)
                weights = space.adjoint(fields.mul_(factor))
                report((step + 1) / step_count, (modulus[:64] - amplitude[:64]).float().square().mean().log() / 2)
            matrix[:, pixels] = space.compute_matrix(weights)
        is_bright = self.envelope > 0.2 * compute_core_brightness(self.envelope)
        rotation, _ = run_cancellable(lambda: estimate_phase_gauge(matrix[:-1], self.core_mask, is_bright), progress)
        self.matrix = matrix.mul_(rotation * self.envelope.sqrt())

    def _get_weights(self) -> dict[str, Tensor]:
        return {"matrix": split_complex(self.matrix)}

    def _load_weights(self, state: dict[str, Tensor]) -> None:
        self.matrix = compute.join_complex(state["matrix"])
