"""A small simulated fiber, and a user-supplied acquisition function on it that supports fault injection."""

import functools
import sys
import types

import numpy as np
import torch
from scipy.stats import unitary_group

from app.config.schema import Config
from app.files.formats.hdf5 import read_arrays
from app.files.target_sources.placement import TargetRenderer
from app.files.targets import load_targets
from app.lab import Lab
from app.procedures.acquisition.probe_dataset import generate_random_masks
from drivers.emulator.fiber.modes import solve_modes
from drivers.slm.panel.geometry import Panel
from models.core.compute import ComputeContext, ignore_progress
from models.core.control_loop import SampleBatch
from models.core.metrics import compute_pearson
from models.fiber.base import ModelSetup
from models.fiber.preprocessing.binning import Binning
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.operator import Transmission

SMALL_BENCH_SETTINGS = {  # 62 modes
    "driver": "emulator",
    "fiber": {"core_um": 12},
    "slm": {"input_shape": [14, 14]},
    "camera": {"frame_shape": [26, 26]},
    "launch": {"offset_um": [0.5, -0.3]},
}
FAST_ACTOR_SETTINGS = {"steps": 2, "unrolled_steps": 30}
SHORT_TRAINING_SETTINGS = {"model": {"steps": 100}, "actor": {"steps": 60}}  # for the dense networks
MINIMAL_TRAINING_SETTINGS = {"model": {"steps": 5}, "actor": {"steps": 2}}  # for tests that assert no score
FULL_SCALE = 65535
CPU_FLOAT32 = ComputeContext(torch.device("cpu"), torch.float32)


def create_small_config(config=None, **bench):
    return Config(**{"bench": SMALL_BENCH_SETTINGS | bench, "actor": FAST_ACTOR_SETTINGS} | (config or {}))


def create_faulty_config(seed=0, **sections):
    """Return the small emulator's config, with `sections` merged into its bench settings."""
    merged = {
        name: SMALL_BENCH_SETTINGS.get(name, {}) | keys if isinstance(keys, dict) else keys
        for name, keys in sections.items()
    }
    return create_small_config(seed=seed, **merged)


def generate_spot_targets(count, side_px=24):
    """Return `count` targets of Gaussian spots, smooth enough for a 62-mode fiber."""
    y, x = np.mgrid[-1 : 1 : side_px * 1j, -1 : 1 : side_px * 1j]
    centres = np.random.default_rng(0).uniform(-0.45, 0.45, (count, 3, 2, 1, 1))
    return np.exp(-((y - centres[:, :, 0]) ** 2 + (x - centres[:, :, 1]) ** 2) / 0.06).sum(1)


def measure_random_probes(rig, count):
    masks = generate_random_masks(0, range(count), (14, 14), Panel())
    return SampleBatch(torch.from_numpy(masks), torch.from_numpy(rig.measure(masks)).float(), torch.ones(count))


def train_fiber_model(samples, compute, model_class=FieldVAE, steps=20):
    """Fit a `model_class` to `samples`. Return it and the last 30 samples, which are held out."""
    model = model_class(
        Binning.from_speckle(samples.outputs[:96].to(compute.device)), ModelSetup((14, 14), FULL_SCALE, compute)
    )
    data = model.bin_samples(samples)
    model.fit_probes(data[:-30], 0, steps, ignore_progress)
    model.set_probes(data[:-30])
    model.fit(steps // 2, ignore_progress)
    model.error = max(0.01, 1 - model.score_prediction(data[-30:]))
    return model, data[-30:]


def render_spot_targets(model, count):
    """Return `count` targets, on the camera's pixels and on the binned core pixels of `model`."""
    images = torch.from_numpy(
        TargetRenderer(load_targets(generate_spot_targets(count)).targets, (26, 26), model.locate_core()).render_batch(
            range(count)
        )
    )
    return images, model.binning.reduce_images(images.to(model.compute.device))[:, model.core_mask]


@functools.cache
def _compute_mode_coupling(modes, seed):
    noise = np.random.default_rng(seed).normal(size=(2, modes, modes))
    delays, eigenvectors = np.linalg.eigh(noise[0] + noise[0].T + 1j * (noise[1] - noise[1].T))
    return 0.81 * delays / delays.std(), eigenvectors


@functools.cache
def _compute_mode_profiles(v_number, shape, radius_px, centre_px):
    """Return the read-only (modes, pixels) fields of unit norm, on a grid of `shape`."""
    y, x = np.meshgrid(*[np.arange(n) - (n - 1) / 2 - c for n, c in zip(shape, centre_px, strict=True)], indexing="ij")
    fields = solve_modes(v_number).compute_profiles(y.ravel() / radius_px, x.ravel() / radius_px)
    fields = fields / np.linalg.norm(fields, axis=1, keepdims=True)
    fields.flags.writeable = False
    return fields


def create_tiny_bench(seed=0):
    """Return a SimulatedBench of 27 modes and 9 × 9 inputs, for costly fits whose size is irrelevant."""
    return SimulatedBench((18, 18), 7.7, seed=seed, v_number=10.0, input_side=9)


class SimulatedBench:
    """A simulated bench with full mode mixing and point-sampled pixels. It shares only the emulator's mode solver."""

    def __init__(
        self, frame=(26, 26), radius_px=11.5, centre_px=(0, 0), seed=0, mean=3000.0, v_number=15.5, input_side=14
    ):
        self.input_shape = input_side, input_side
        self._exit = _compute_mode_profiles(v_number, frame, radius_px, centre_px)
        mixing = unitary_group.rvs(len(self._exit), random_state=seed)
        entry = _compute_mode_profiles(v_number, self.input_shape, 0.45 * input_side, (0.4, -0.3)).T @ mixing
        self._entry = entry * np.sqrt(np.pi * radius_px**2 / np.square(np.abs(entry @ self._exit)).sum())
        self.matrix = self._entry @ self._exit
        self.path = None  # maps the frame count to a bend strength
        self._applied_bend = None  # the (strength, seed) of the last call to `bend`
        self.frame, self.mean, self.rng = frame, mean, np.random.default_rng(seed)
        self.masks, self.exposures = [], []
        self.fault = lambda frames: frames
        self.response = lambda masks: masks  # the SLM's phase response
        self.lag, self.blend, self._previous_frames = 0, 0.0, [np.zeros(frame)] * 6

    def bend(self, strength, seed=0):
        """Couple all modes by a random Hermitian matrix from `seed`. `strength=1` halves the speckle correlation."""
        self._applied_bend = strength, seed
        delays, eigenvectors = _compute_mode_coupling(len(self._exit), seed)
        self.matrix = self._entry @ (eigenvectors * np.exp(1j * strength * delays)) @ eigenvectors.conj().T @ self._exit

    def light(self, masks):
        fields = (np.exp(1j * self.response(masks)).reshape(len(masks), -1) + 0.1) @ self.matrix
        return self.mean * np.square(np.abs(fields)).reshape(-1, *self.frame)

    def get_transmission(self):
        matrix = torch.from_numpy(np.vstack([self.matrix, 0.1 * self.matrix.sum(0)])).cfloat()
        return Transmission.from_matrix(matrix, matrix.shape[1], self.input_shape, CPU_FLOAT32)

    def r(self, masks, targets):
        return float(compute_pearson(torch.from_numpy(self.light(masks.cpu().numpy())).float(), targets).mean())

    def measure(self, masks, exposure=1.0):
        assert masks.dtype == np.float32
        if self.path and len(masks) > 1:
            return np.concatenate([self.measure(mask[None], exposure) for mask in masks])
        if self.path and (strength := self.path(len(self.masks)), 0) != self._applied_bend:
            self.bend(strength)
        intensity = self.light(masks) * exposure * self.rng.normal(1, 0.02, (len(masks), 1, 1))
        series = np.concatenate([self._previous_frames, intensity])
        self._previous_frames = series[-6:]
        intensity = (1 - self.blend) * series[6 - self.lag :][: len(masks)] + self.blend * series[5 - self.lag :][
            : len(masks)
        ]
        frames = self.fault(self.rng.poisson(intensity) + self.rng.normal(0, 8, intensity.shape)).clip(max=FULL_SCALE)
        self.masks += list(masks)
        self.exposures += [exposure] * len(masks)
        return frames

    def lab(self, function=None, bench=None, **config):
        sys.modules["test_rig"] = types.ModuleType("test_rig")
        sys.modules["test_rig"].measure = function or self.measure
        settings = {"driver": "function", "function": "test_rig:measure", "input_shape": self.input_shape}
        return Lab(
            Config(bench=settings | {"full_scale": FULL_SCALE} | (bench or {}), actor=FAST_ACTOR_SETTINGS, **config)
        )

    def true_r(self, run, output_directory):
        """Export `run`, and return its masks' noise-free mean correlation with their targets."""
        step = Lab.export(run, output_directory).step
        targets = read_arrays(run / f"step-{step:03}" / "targets.h5", "targets")["targets"]
        return self.r(torch.from_numpy(np.load(output_directory / "masks.npy")), torch.from_numpy(targets))
