"""Synthetic speckle patterns and samples that are independent of the emulator."""

import numpy as np


def make_speckle(count, shape, grain_px=2.0, seed=0):
    """Return (`count`, H, W) speckle intensities of mean 1, with grains of about `grain_px` pixels."""
    rng = np.random.default_rng(seed)
    pupil = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1])) < 0.5 / grain_px
    intensity = np.abs(np.fft.ifft2(pupil * np.exp(2j * np.pi * rng.random((count, *shape))))) ** 2
    return intensity / intensity.mean()


def make_point_sample(shape, count, seed=0):
    """Return a sample of `shape` with `count` random pixels of brightness 0.5 to 1."""
    rng, sample = np.random.default_rng(seed), np.zeros(shape)
    sample.flat[rng.choice(sample.size, count, replace=False)] = rng.uniform(0.5, 1, count)
    return sample


def simulate_signal(patterns, sample, noise=0.01, seed=0):
    """Return the readings of `sample` under `patterns`, with `noise` relative to their standard deviation."""
    signal = (patterns * sample).sum((1, 2))
    return signal + noise * signal.std() * np.random.default_rng(seed).standard_normal(len(signal))


def compute_correlation(a, b):
    """Return the Pearson correlation of two arrays."""
    return np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]
