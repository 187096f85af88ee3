"""Focusing on one pixel, compared with OpenWFS's DualReference on the same emulator."""

import tempfile
from pathlib import Path

import astropy.units as u
import numpy as np
from openwfs.algorithms import DualReference, FourierDualReference
from openwfs.core import Detector, PhaseSLM
from pages import format_ranges, format_table
from testbed import LAUNCHES, Testbed

SPOTS = ((0, 0), (0.4, -0.2), (-0.3, 0.6))  # (y, x) in core radii
FRAMES_PER_INPUT = (0.75, 1.05)
FIBER_BAND = 10.5  # cycles across the SLM: `quick` accepts 11.4 in either plane, and few plane waves lie beyond this


class PhaseBuffer(PhaseSLM):
    def set_phases(self, values, update=True):
        self.phases = np.array(values)

    def update(self):
        pass


class PixelDetector(Detector):
    """One pixel of the emulated camera. A saturated frame is retaken at a shorter exposure, and is not counted."""

    def __init__(self, bench, panel, spot):
        super().__init__(data_shape=(), pixel_size=None, duration=0 * u.ms, latency=0 * u.ms, multi_threaded=False)
        self._bench, self._panel, self._spot, self._exposure, self.frame_count = bench, panel, spot, 1.0, 0

    def _fetch(self):
        self.frame_count += 1
        while True:
            frames, exposures = self._bench.measure_frames(self._panel.phases[None], self._exposure)
            if frames[0][self._spot] < 0.9 * self._bench.full_scale:
                return np.array(frames[0][self._spot] / exposures[0])
            self._exposure /= 2


def create_full_dual_reference(feedback, panel, shape):
    """Return a DualReference that uses every plane wave of each half of the SLM, at four phase steps."""
    rows, columns = shape[0], shape[1] // 2
    ky, kx, y, x = np.ix_(range(rows), range(columns), range(rows), range(shape[1]))
    patterns = (2 * np.pi * (ky * y / rows + kx * x / columns)).reshape(-1, *shape)
    is_right_half = np.broadcast_to(np.arange(shape[1]) >= columns, shape)
    return DualReference(feedback=feedback, slm=panel, phase_patterns=(patterns, patterns), group_mask=is_right_half)


def create_band_limited_dual_reference(feedback, panel, shape):
    """Return a DualReference that uses only the plane waves within the fiber's NA, at three phase steps."""
    return FourierDualReference(feedback=feedback, slm=panel, slm_shape=shape, phase_steps=3, k_radius=FIBER_BAND)


def compare_methods(settings, seed):
    """Return (frame count, mean enhancement) by method. Enhancement is relative to the mean for random masks."""
    testbed = Testbed(settings, seed)
    bench, (row, column, radius) = testbed.bench, testbed.core
    spots = [(round(row + radius * y), round(column + radius * x)) for y, x in SPOTS]
    spots = [spot for spot in spots if not bench.camera.hot_pixel_mask[spot]]
    mean_intensity = testbed.compute_true_intensity(testbed.generate_masks(1000)).mean(0)

    def compute_enhancement(mask, spot):
        return testbed.compute_true_intensity(mask[None])[0][spot] / mean_intensity[spot]

    results = {}
    targets = np.zeros((len(spots), *mean_intensity.shape), np.float32)
    targets[range(len(spots)), *zip(*spots, strict=True)] = 1
    for frames_per_input in FRAMES_PER_INPUT:
        with tempfile.TemporaryDirectory() as directory:
            run, output_directory = Path(directory, "run"), Path(directory, "out")
            frame_count = testbed.lab.calibrate(run, int(frames_per_input * testbed.input_count)).frames
            frame_count += testbed.lab.control(run, targets, rounds=1, placement="frame").frames
            testbed.lab.export(run, output_directory)
            gains = [
                compute_enhancement(*pair) for pair in zip(np.load(output_directory / "masks.npy"), spots, strict=True)
            ]
        results[f"field VAE, {frames_per_input} per input"] = frame_count, np.mean(gains)

    bench.begin_acquisition()
    for name, create_algorithm in (
        ("DualReference, all plane waves", create_full_dual_reference),
        ("DualReference, within the NA", create_band_limited_dual_reference),
    ):
        gains = []
        for spot in spots:
            panel = PhaseBuffer()
            pixel = PixelDetector(bench, panel, spot)
            gains.append(
                compute_enhancement(-np.angle(create_algorithm(pixel, panel, bench.input_shape).execute().t), spot)
            )
        results[name] = pixel.frame_count, np.mean(gains)
    return results


def run_focus_benchmark(options):
    rows = []
    for plane in ("image plane", "Fourier plane"):
        comparisons = [compare_methods(LAUNCHES[plane], seed) for seed in options.seeds[:2]]
        for name in comparisons[0]:
            best = [
                max(gain for method, (_, gain) in comparison.items() if method.startswith("Dual"))
                for comparison in comparisons
            ]
            rows_by_seed = [
                {
                    "frames": comparison[name][0],
                    "enhancement": comparison[name][1],
                    "of the best DualReference": comparison[name][1] / best_gain,
                }
                for comparison, best_gain in zip(comparisons, best, strict=True)
            ]
            rows.append({"quick": plane, "method": name} | format_ranges(rows_by_seed))
    return [format_table(rows)]
