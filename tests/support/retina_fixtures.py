"""Small synthetic retina recordings with known firing rates."""

import h5py
import numpy as np

from app.config.schema import Config
from app.lab import Lab


def make_quick_retina_lab(**settings):
    """Return a Lab whose retina step trains for only a few steps. `settings` override its retina section."""
    return Lab(Config(retina={"model_steps": 12, "actor_steps": 4, "rounds": 2, "bottleneck": 4} | settings))


def make_recording(frames=1500, shape=(6, 8), cells=3, seed=0, rectified=False):
    """Return a uint8 noise stimulus, and the spike counts and rates of cells with Gaussian receptive fields.

    The cells respond to darkening, or with `rectified` to any change.
    """
    rng = np.random.default_rng(seed)
    stimulus = rng.integers(0, 256, (frames // 3 + 1, *shape), np.uint8).repeat(3, 0)[:frames]
    rows, columns = np.indices(shape)
    taps = np.exp(-(((np.arange(20) - 5) / 2.5) ** 2)) - 0.6 * np.exp(-(((np.arange(20) - 11) / 4) ** 2))
    drives = []
    for row, column in rng.uniform(0.2, 0.8, (cells, 2)) * shape:
        local_contrast = ((stimulus - 127.5) * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 2)).sum((1, 2))
        drive = -np.convolve(local_contrast, taps)[:frames]
        drives.append((np.abs(drive) if rectified else drive) / drive.std())
    rates = 0.4 * np.logaddexp(0, 3 * np.stack(drives, 1) - 2)
    return stimulus, rng.poisson(rates), rates


def save_deep_retina(path, train, test, extra_bin=False, keys=("binned", "firing_rate_10ms")):
    """Write the recordings `train` and `test` to `path`, in the Deep Retina HDF5 layout."""
    with h5py.File(path, "w") as file:
        for group, (stimulus, spikes, _) in {"train": train, "test": test}.items():
            file.create_dataset(f"{group}/stimulus", data=stimulus, compression=1)
            binned = np.pad(spikes.T, ((0, 0), (0, int(extra_bin))), constant_values=7).astype(float)
            for key in keys:
                file[f"{group}/response/{key}"] = binned if key == "binned" else 100 * binned
