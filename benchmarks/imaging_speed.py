"""Time and memory of imaging and denoising through each interface, on small and large inputs."""

import os

import numpy as np
from imaging import compute_correlation, time_call
from interfaces import time_command
from pages import format_table
from scipy import fft
from scipy.ndimage import gaussian_filter

from app.lab import Lab

# (pattern count, pattern side in pixels, speckle grain in pixels)
CASES = ((300, 50, 2), (3000, 50, 2), (1000, 100, 2), (300, 1024, 40))


def write_case(pattern_count, side_px, grain_px, rng):
    """Write patterns to P.npy and signals to Y.npy for 12 beads of half a speckle grain. Return the sample."""
    pupil = np.hypot(*np.meshgrid(*[fft.fftfreq(side_px)] * 2)) < 0.5 / grain_px
    core = np.hypot(*np.mgrid[-1 : 1 : side_px * 1j, -1 : 1 : side_px * 1j]) < 0.9
    sample = np.zeros((side_px, side_px))
    sample[tuple(rng.integers(0.2 * side_px, 0.8 * side_px, (2, 12)))] = 1
    sample, signal = gaussian_filter(sample, grain_px / 4), np.empty(pattern_count)
    patterns = np.lib.format.open_memmap("P.npy", "w+", np.uint16, (pattern_count, side_px, side_px))
    for index in range(pattern_count):
        field = np.zeros(pupil.shape, np.complex64)
        field[pupil] = np.exp(2j * np.pi * rng.random(pupil.sum())) * side_px**2 / pupil.sum() ** 0.5
        patterns[index] = 1000 * np.abs(fft.ifft2(field)) ** 2 * core
        signal[index] = np.vdot(patterns[index], sample) * rng.normal(1, 0.03)
    np.save("Y.npy", signal)
    return sample


def time_image_command(*arguments):
    seconds, peak_bytes, status, _ = time_command("image", *arguments, "--overwrite")
    assert status == 0, arguments
    return {"command": f"{seconds:.1f} s", "memory": peak_bytes / 1e9}


def run_imaging_interfaces_benchmark(options):
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    from window import measure_action, open_window

    from app.gui.application import create_application

    application = create_application()
    rng, lab, rows = np.random.default_rng(options.first_seed), Lab(), []
    with open_window() as window:

        def time_window_action(page):
            window_s, stall_s = measure_action(window, page.action.click)
            return {"window": f"{window_s:.1f} s", "longest stall": f"{1000 * stall_s:.0f} ms"}

        window.show_page("Imaging")
        page = window.imaging
        measure_action(window, page.action.click)  # loads the libraries
        for pattern_count, side_px, grain_px in CASES:
            sample = write_case(pattern_count, side_px, grain_px, rng)
            row = {"job": f"{pattern_count:,} patterns of {side_px:,} × {side_px:,}, grain {grain_px} px"}
            row |= time_image_command("--patterns", "P.npy", "--signal", "Y.npy", "--out", "out.npz")
            result, seconds = time_call(lab.image, "P.npy", "Y.npy")
            page.handle_dropped_files(["P.npy", "Y.npy"])
            rows.append(row | {"Python": f"{seconds:.1f} s"} | time_window_action(page))
            rows[-1]["r"] = compute_correlation(result.mean, sample)
        page.tabs.setCurrentIndex(1)
        for pattern_count, side_px in ((100, 50), (10, 1024)):
            write_case(pattern_count, side_px, 4, rng)
            np.save("short.npy", rng.poisson(np.load("P.npy") / 100).astype(np.uint16))
            row = {"job": f"training on {pattern_count} pairs of {side_px:,} × {side_px:,}"}
            row |= time_image_command("train", "--short", "short.npy", "--long", "P.npy", "--out", "d.safetensors")
            _, seconds = time_call(lab.train_denoiser, "d.safetensors", short="short.npy", long="P.npy", overwrite=True)
            page.handle_dropped_files(["short.npy", "P.npy"])
            rows.append(row | {"Python": f"{seconds:.1f} s"} | time_window_action(page))
            row = {"job": "denoising those frames"} | time_image_command(
                "denoise", "d.safetensors", "short.npy", "--out", "c.npy"
            )
            rows.append(row | {"Python": f"{time_call(lab.denoise, 'd.safetensors', 'short.npy')[1]:.1f} s"})
    application.quit()
    return [format_table(rows)]
