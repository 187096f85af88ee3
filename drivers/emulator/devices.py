"""The emulated SLM, camera, shutter and power meter, and the bench that connects them through a fiber."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from drivers.bench.device_bench import DeviceBench
from drivers.emulator.fiber.base import EmulatedFiber, Jitter, Scene
from drivers.emulator.fiber.measured_matrix import MeasuredFiber
from drivers.emulator.fiber.simulated import SimulatedFiber
from drivers.emulator.settings import EmulatedSLMSettings, EmulatorSettings, validate_bend
from drivers.slm.panel.geometry import Panel
from drivers.slm.validation import validate_slm_image
from drivers.types import BenchError, Complex, RawCounts, Real, Shape, SlmImage

EXPOSURE_RANGE_S = (1e-6, 1.0)
PHOTON_ENERGY_J, METER_RELATIVE_NOISE = 3.7e-19, 0.002  # the noise is relative to one reading
CORE_MASK_COUNT = 16
FRINGE_CYCLES = (2.3, 5.1)  # across the height and the width of the sensor


class EmulatedSLM:
    """An SLM whose pixels relax exponentially toward their gray levels as `advance_time` is called."""

    def __init__(self, settings: EmulatedSLMSettings, input_shape: Shape) -> None:
        self._settings, self._is_closed = settings, False
        self.shape: Shape = (input_shape[0] * settings.macro_px, input_shape[1] * settings.macro_px)
        self._dtype = np.uint8 if settings.bits <= 8 else np.uint16
        side, centre = settings.crosstalk / 4, 1 - settings.crosstalk
        self._crosstalk_kernel = np.array([[0, side, 0], [side, centre, side], [0, side, 0]])
        self.image: SlmImage = np.zeros(self.shape, self._dtype)
        self._levels = np.zeros(self.shape)

    @property
    def field(self) -> Complex:
        """The complex field that currently leaves each pixel, without flicker."""
        return self.compute_field(1.0)

    def compute_field(self, relative_stroke: float) -> Complex:
        """Return `field` at a moment when flicker multiplies the stroke by `relative_stroke`."""
        slm, level_count = self._settings, 2**self._settings.bits
        levels = ndimage.convolve(self._levels if slm.response_s else self.image, self._crosstalk_kernel, np.float32)
        if slm.modulation == "phase":
            phases = 2 * np.pi * slm.stroke * relative_stroke * (levels / level_count) ** slm.gamma
            modulated = np.cos(phases) + 1j * np.sin(phases)
        else:
            modulated = levels / (level_count - 1)
        return np.asarray(math.sqrt(1 - slm.unmodulated) * modulated + math.sqrt(slm.unmodulated), np.complex64)

    def show_image(self, image: SlmImage) -> None:
        if self._is_closed:
            raise BenchError("The SLM is closed.")
        if image.dtype != self._dtype or image.shape != self.shape:
            validate_slm_image(image, self.shape)
            raise BenchError(f"The emulated SLM shows only {self._settings.bits}-bit grey.")
        self.image = image.copy()

    def advance_time(self, seconds: float) -> None:
        """Let the pixels relax for `seconds`."""
        if self._settings.response_s:
            self._levels += (self.image - self._levels) * -math.expm1(-seconds / self._settings.response_s)

    def close(self) -> None:
        self._is_closed = True


class EmulatedShutter:
    """A shutter that blocks the laser while `is_open` is False."""

    is_open = True

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open

    def close(self) -> None:
        self.is_open = False


class EmulatedCamera:
    """A camera with shot noise, read noise, hot pixels, fringes, saturation and delayed frames.

    It also draws what varies from frame to frame: the laser's power, the SLM's flicker and the jitter.
    """

    def __init__(
        self, config: EmulatorSettings, slm: EmulatedSLM, fiber: EmulatedFiber, shutter: EmulatedShutter, rng: Generator
    ) -> None:
        camera = self._settings = config.camera
        self._slm, self._fiber, self._shutter, self._rng = slm, fiber, shutter, rng
        self._launch, self._flicker, (self._jitter_rng,) = config.launch, config.slm.flicker, rng.spawn(1)
        cycles = np.tensordot(np.divide(FRINGE_CYCLES, fiber.frame_shape), np.indices(fiber.frame_shape), 1)
        self.pixel_gain: Real = 1 + camera.fringes * np.cos(2 * np.pi * cycles)
        self.full_scale: int = 2**camera.bits - 1
        self.frame_count, self.exposure_s = 0, 0.01
        self.sample: Real | None = None  # (H, W) transmission at the distal end
        self.hot_pixel_mask = rng.random(fiber.frame_shape) < camera.hot_pixels
        self._dark_e_per_s = self.hot_pixel_mask * camera.full_well_e * rng.uniform(20, 200, fiber.frame_shape)
        # "phase-screen" adds a second, uncorrelated speckle, from a fixed random phase for each macropixel.
        self._cross_polarization: Complex | None = None
        if camera.polariser == "phase-screen":
            phases = np.kron(rng.uniform(0, 2 * np.pi, fiber.input_shape), np.ones((config.slm.macro_px,) * 2))
            self._cross_polarization = np.exp(1j * phases).astype(np.complex64)
        self._scenes: list[Scene] = []  # of exposures that are triggered, but not yet propagated
        self._intensities: deque[Real] = deque()  # of those that are propagated, but not yet read out
        self._buffer = deque(self._expose() for _ in range(camera.buffered_frames + camera.late_frames))

    def set_exposure(self, exposure_s: float) -> float:
        self.exposure_s = float(np.clip(exposure_s, *EXPOSURE_RANGE_S))
        return self.exposure_s

    def trigger_frame(self) -> None:
        """Record the scenes of a later `grab_frame`, so that the fiber propagates those of many frames together."""
        self._scenes += [self._capture_scene() for _ in range(self._settings.buffered_frames + 1)]

    def discard_triggers(self) -> None:
        """Discard the triggered frames that were not grabbed."""
        self._scenes.clear()
        self._intensities.clear()

    def grab_frame(self) -> RawCounts:
        """Return the next frame. `buffered_frames` are discarded first; `late_frames` emulate an undetected lag."""
        self._buffer.extend(self._expose() for _ in range(self._settings.buffered_frames + 1))
        return [self._buffer.popleft() for _ in range(self._settings.buffered_frames + 1)][-1]

    def close(self) -> None:
        pass

    def sample_photon_rate(self) -> Real:
        """Return the (H, W) photons per second behind the sample, with laser noise, of the next triggered scene.

        If there is none, the current scene is used, and time advances by one frame.
        """
        if not self._intensities:
            scenes, self._scenes = self._scenes or [self._capture_scene()], []
            intensities = self._fiber.compute_intensities(scenes)
            if self._cross_polarization is not None:
                crossed = [scene._replace(slm_field=scene.slm_field * self._cross_polarization) for scene in scenes]
                intensities = (intensities + self._fiber.compute_intensities(crossed)) / 2
            self._intensities.extend(intensities)
        intensity, photons_per_s = self._intensities.popleft(), self._settings.photons_per_s * self._shutter.is_open
        laser_rate = photons_per_s * self._rng.lognormal(0, self._launch.laser_noise)
        return laser_rate * (intensity if self.sample is None else intensity * self.sample)

    def _capture_scene(self) -> Scene:
        """Return the current scene with its flicker and jitter, and advance time by one frame."""
        camera, launch, (flicker, *noise) = self._settings, self._launch, self._jitter_rng.standard_normal(5).tolist()
        y, x, tilt_y, tilt_x = np.multiply(noise, np.repeat([camera.jitter_px, launch.pointing_jitter_deg], 2))
        slm_field, jitter = self._slm.compute_field(1 + self._flicker * flicker), Jitter((y, x), (tilt_y, tilt_x))
        self.frame_count += 1
        self._slm.advance_time(camera.frame_s)
        return Scene(slm_field, self.frame_count - 1, jitter)

    def _expose(self) -> RawCounts:
        camera, rng, rate = self._settings, self._rng, self.sample_photon_rate() * self.pixel_gain + self._dark_e_per_s
        electrons = rng.poisson(rate * self.exposure_s) + rng.normal(0, camera.read_noise_e, rate.shape)
        level = (electrons / camera.full_well_e + camera.black_level).clip(0, 1)
        return np.asarray(np.rint(level * self.full_scale), np.uint16)


class EmulatedMeter:
    """A power meter that collects all light that would reach the camera."""

    def __init__(self, camera: EmulatedCamera, rng: Generator) -> None:
        self._camera, self._rng = camera, rng

    def read_power_w(self) -> float:
        power_w = PHOTON_ENERGY_J * float(self._camera.sample_photon_rate().sum())
        return power_w * self._rng.normal(1, METER_RELATIVE_NOISE)

    def close(self) -> None:
        pass


class EmulatedBench(DeviceBench):
    """A bench of emulated devices. Its clock is simulated, so waiting takes no real time."""

    is_emulated, batch_size = True, None
    slm: EmulatedSLM
    camera: EmulatedCamera

    def __init__(self, settings: EmulatorSettings) -> None:
        fiber_rng, noise_rng = np.random.default_rng(settings.seed).spawn(2)
        matrix, macro_px = settings.matrix, settings.slm.macro_px
        self.fiber = MeasuredFiber(matrix, macro_px, settings.camera) if matrix else SimulatedFiber(settings, fiber_rng)
        self.set_bend(settings.bend)
        slm, shutter = EmulatedSLM(settings.slm, self.fiber.input_shape), EmulatedShutter()
        camera = EmulatedCamera(settings, slm, self.fiber, shutter, noise_rng)
        meter = EmulatedMeter(camera, noise_rng)
        panel = Panel(macro_px, settings.slm.bits, settings.slm.modulation)
        exposure_s = settings.camera.exposure_s
        tuning = settings.create_tuning(settings.phase_curve, exposure_s=exposure_s, settle_s=settings.settle_s)
        super().__init__(slm, camera, panel, self.fiber.input_shape, tuning, shutter=shutter, sample_meter=meter)
        self.set_shutter(False)
        self._unmodulated, self._frame_s, self._waited_s = settings.slm.unmodulated, settings.camera.frame_s, 0.0

    def set_bend(self, amount: float) -> None:
        """Set the fiber's bend from the next frame on. Thread-safe. Raises BenchError if `amount` is out of range."""
        validate_bend(amount, self.fiber.bend_range)
        self.fiber.bend = amount

    def compute_envelope(self) -> Real:
        """Return the mean intensity of random masks in one image of the output facet. A splitter's two are averaged."""
        rng, macropixel = np.random.default_rng(0), np.ones((self.panel.macro_px,) * 2)
        phases = (np.kron(rng.uniform(0, 2 * np.pi, self.input_shape), macropixel) for _ in range(CORE_MASK_COUNT))
        frames = self.fiber.compute_intensities([Scene(np.exp(1j * mask).astype(np.complex64), 0) for mask in phases])
        return np.asarray(np.mean(np.split(np.mean(frames, 0), self.fiber.image_count, 1), 0))

    def locate_core(self) -> tuple[float, float, float]:
        """Return the row, column and radius of the lit area of `compute_envelope`. Raises BenchError if dark."""
        intensity = self.compute_envelope()
        rows, columns = np.nonzero(intensity > 0.25 * np.square(intensity).sum() / max(intensity.sum(), 1e-30))
        if not len(rows):
            raise BenchError("No light reaches the emulated camera, so a sample cannot be positioned.")
        return float(rows.mean()), float(columns.mean()), math.sqrt(len(rows) / math.pi)

    def _iter_frames(self, masks: Real, *, raw: bool) -> Iterator[RawCounts]:
        try:
            for mask in masks:
                self.display_mask(mask, raw=raw)
                self.camera.trigger_frame()
            yield from (self.camera.grab_frame() for _ in masks)
        finally:
            self.camera.discard_triggers()

    def wait_for_settling(self, seconds: float) -> None:
        self._waited_s += seconds
        self.slm.advance_time(seconds)

    def read_clock_s(self) -> float:
        return self._waited_s + self._frame_s * self.camera.frame_count

    def compute_true_channels(self) -> Complex:
        """Return the (N + 1, S, H, W) matrices of all channels: each macropixel's fields, then the unmodulated light's.

        Only baselines and tests may use them; nothing that learns does.
        """
        macropixel = np.ones((self.panel.macro_px,) * 2, np.complex64)
        inputs = np.eye(math.prod(self.input_shape), dtype=np.complex64).reshape(-1, *self.input_shape)
        rows = self.fiber.compute_channels([Scene(np.kron(unit, macropixel), 0) for unit in inputs])
        return np.concatenate([rows * (1 - self._unmodulated) ** 0.5, rows.sum(0)[None] * self._unmodulated**0.5])

    def compute_true_matrix(self) -> Complex:
        """Return the (N + 1, H, W) transmission matrix of the strongest of `compute_true_channels`."""
        return self.compute_true_channels()[:, 0]
