"""An emulated bench with its targets, on which every method is run and scored in the same way."""

import math
import multiprocessing
import string
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import psutil
import torch
from PIL import Image, ImageDraw, ImageFont

from app.config.schema import Config
from app.files.target_sources.placement import TargetRenderer
from app.files.targets import load_digits, load_targets
from app.lab import Lab
from app.procedures.acquisition.probe_dataset import generate_random_masks
from app.procedures.checkpoints import select_compute
from models.core.metrics import compute_pearson, compute_support_mask
from models.fiber.preprocessing.speckle_statistics import find_core_circle
from models.fiber.transmission.operator import Transmission, find_brightest_mask

MISALIGNED = {"offset_um": (3, -2), "tilt_deg": (2, 2.5), "defocus_um": 30}
LOW_LIGHT = {"camera": {"exposure_s": 1e-4, "full_well_e": 400, "read_noise_e": 1}}
FOURIER = {"launch": {"plane": "fourier"}}
LAUNCHES = {
    "image plane": {},
    "Fourier plane": FOURIER,
    "image plane, strongly misaligned": {"launch": MISALIGNED},
    "Fourier plane, strongly misaligned": {"launch": MISALIGNED | {"plane": "fourier"}},
}
PAPER = {"preset": "paper"}


def render_letters():
    font, images = ImageFont.load_default(56), []
    for letter in string.ascii_uppercase:
        image = Image.new("L", (64, 64))
        ImageDraw.Draw(image).text((32, 32), letter, 255, font, "mm", stroke_width=1)
        images.append(np.asarray(image))
    return np.stack(images)


def load_photographs():
    from skimage import color, data

    photos = [data.camera(), data.moon(), data.coins(), data.astronaut(), data.chelsea(), data.coffee()]
    grey_images = [color.rgb2gray(photo) if photo.ndim == 3 else photo for photo in photos]
    return [image[: min(image.shape), : min(image.shape)] for image in grey_images]


TARGETS = {"digits": lambda: load_digits()[-30:], "letters": render_letters, "photographs": load_photographs}


def run_in_subprocess(function, *arguments, **options):
    """Call `function` in a new process, so that earlier work does not inflate its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def read_clock_s():
    """Return `time.perf_counter()` after any queued GPU work has finished."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(function):
    """Return the result of calling `function`, and its duration in seconds."""
    start_time = read_clock_s()
    return function(), read_clock_s() - start_time


@contextmanager
def record_peak_memory(row):
    """Set `row["memory"]` to the peak resident size in GB, plus the GPU memory that torch reserved."""
    process, stop_event, rss_samples = psutil.Process(), threading.Event(), []

    def sample_memory():
        while not rss_samples or not stop_event.wait(0.02):
            rss_samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        yield
    finally:
        stop_event.set()
        sampler.join()
    row["memory"] = (max(rss_samples) + torch.cuda.max_memory_reserved()) / 1e9


class Testbed:
    """A Lab on an emulator with the bench `settings`, with access to the emulator's ground truth."""

    def __init__(self, settings, seed, target_set_names=("digits",), **config):
        self.seed, self.target_set_names = seed, target_set_names
        self.lab = Lab(
            Config(bench={"driver": "emulator", "seed": seed, **settings}, calibration={"seed": seed}, **config)
        )
        self.bench, self.compute = self.lab.bench, select_compute(self.lab.config)
        self.input_count = math.prod(self.bench.input_shape)

    def generate_masks(self, count):
        return generate_random_masks(self.seed, range(count), self.bench.input_shape, self.bench.panel)

    def compute_slm_field(self, mask):
        """Display `mask` and return the complex field that leaves the SLM."""
        self.bench.display_mask(mask)
        return self.bench.slm.field

    def compute_true_intensity(self, masks):
        """Return the noise-free (B, H, W) intensity for `masks`, in the fiber's current deformation state."""
        return np.stack(
            [
                self.bench.fiber.compute_intensity(self.compute_slm_field(mask), self.bench.camera.frame_count)
                for mask in masks
            ]
        )

    @cached_property
    def true_matrix(self):
        """The emulator's (N + 1, S, H · W) transmission matrix, without channels of under 1% of the light."""
        matrix = torch.from_numpy(self.bench.compute_true_channels()).flatten(2)
        power = matrix.abs().square().sum((0, 2))
        return matrix[:, power > 0.01 * power.sum()].to(self.compute.device, torch.complex64)

    @cached_property
    def core(self):
        """The core's (y, x, radius) in camera pixels."""
        fields = np.exp(1j * np.random.default_rng(0).uniform(0, 7, (300, *self.bench.input_shape)))
        macropixel = np.ones((self.bench.panel.macro_px,) * 2)
        frames = [
            self.bench.fiber.compute_intensity(np.kron(field, macropixel).astype(np.complex64), 0) for field in fields
        ]
        return find_core_circle(torch.from_numpy(np.mean(frames, 0)))

    def place_targets(self, sources):
        placed_targets = TargetRenderer(load_targets(sources).targets, self.bench.fiber.frame_shape, self.core)
        return placed_targets.render_batch(range(len(placed_targets)))

    @cached_property
    def targets(self):
        """The (T, H, W) targets placed inside the core, by target set name."""
        return {name: self.place_targets(TARGETS[name]()) for name in self.target_set_names}

    @property
    def all_targets(self):
        return np.concatenate(list(self.targets.values()))

    def get_transmission(self, matrix, error=0.0):
        return Transmission.from_matrix(
            matrix.to(self.compute.device),
            math.prod(self.bench.fiber.frame_shape),
            self.bench.input_shape,
            self.compute,
            error,
        )

    def capture_frames(self, masks):
        """Return a frame for each of `masks`, exposed to 65% of full scale, and the mask of pixels that are not hot."""
        bench, probes = self.bench, self.generate_masks(8)
        bench.begin_acquisition()
        bench.tune_exposure(probes[0])
        is_good_pixel = ~bench.camera.hot_pixel_mask
        counts_per_intensity = (bench.measure_frames(probes)[0] * is_good_pixel).sum() / (
            self.compute_true_intensity(probes) * is_good_pixel
        ).sum()
        exposures = (
            0.65 * bench.full_scale / (counts_per_intensity * self.compute_true_intensity(masks).max((1, 2)))
        ).clip(max=1)
        return np.stack(
            [bench.measure_frames(mask[None], factor)[0][0] for mask, factor in zip(masks, exposures, strict=True)]
        ), is_good_pixel

    def correlate_masks(self, masks, noisy=True):
        """Return each target set's mean r."""
        frames, is_good_pixel = self.capture_frames(masks)
        frames = frames if noisy else self.compute_true_intensity(masks)
        scores = compute_pearson(
            torch.from_numpy(frames[:, is_good_pixel]).float(), torch.from_numpy(self.all_targets[:, is_good_pixel])
        )
        set_scores = scores.split([len(targets) for targets in self.targets.values()])
        return {name: float(part.mean()) for name, part in zip(self.target_set_names, set_scores, strict=True)}

    def score_masks(self, masks, noisy=True):
        """Return `correlate_masks` and, as "light", the first target set's fraction of power on target."""
        scores = self.correlate_masks(masks, noisy)
        first_targets = torch.from_numpy(self.targets[self.target_set_names[0]])
        brightest_mask = find_brightest_mask(self.get_transmission(self.true_matrix)).cpu().numpy()
        power_on_target = (
            (self.compute_true_intensity(masks[: len(first_targets)]) * compute_support_mask(first_targets).numpy())
            .sum((1, 2))
            .mean()
        )
        power_fraction = float(power_on_target / self.compute_true_intensity(brightest_mask[None]).sum())
        return scores | {"light": power_fraction}
