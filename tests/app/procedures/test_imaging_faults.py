"""Imaging reports wrong images, missing light and corrupt data, and the exact solver is bounded."""

from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from app.config.schema import Config
from app.errors import LabError
from app.files.formats.patterns import BinnedPatterns, PatternGrid
from app.files.runs.acquisitions import Acquisition
from app.lab import Lab
from app.procedures.events import Monitor
from app.procedures.imaging.measure import MEASUREMENT_STAGE
from app.procedures.imaging.options import ReconstructionOptions
from app.procedures.imaging.reconstruction import reconstruct_image
from app.reporting.text.imaging import format_imaging_result
from drivers.types import BenchError
from models.core.compute import ignore_progress
from models.inverse import blocked_linalg, multiscale
from models.inverse.imaging import reconstruct_sample
from tests.support.device_bench import create_device_config
from tests.support.fakes.instruments import needs_pty
from tests.support.imaging_fixtures import compute_correlation, make_point_sample, make_speckle, simulate_signal
from tests.support.simulated_bench import create_small_config

SHAPE = (14, 18)
PATTERNS, POINTS = make_speckle(200, (32, 32))[:, :14, :18].astype(np.float32), make_point_sample(SHAPE, 4)
RIG_SAMPLE = np.pad(make_point_sample((12, 12), 3), 7)


def solve_with_repeats(patterns, signal, noise):
    """Reconstruct from `signal` and 8 repeated readings, with `noise` relative to the signal's standard deviation."""
    readings = np.concatenate([signal, signal[:8]])
    readings += noise * signal.std() * np.random.default_rng(0).standard_normal(len(readings))
    grid = PatternGrid(SHAPE, (0, 0), SHAPE, 1)
    acquisition = Acquisition(BinnedPatterns(patterns, grid), readings[:-8], readings[-8:])
    return reconstruct_image(acquisition, ReconstructionOptions(), None, Config(), False, Monitor())


@pytest.mark.parametrize("patterns", [PATTERNS[:90], make_speckle(90, SHAPE)], ids=["varying total", "constant total"])
def test_image_converges_for_absorbing_sample_but_not_inverted_signal(patterns):
    signal = simulate_signal(patterns, POINTS)
    for inverted in (-signal, 2 * signal.max() - signal):
        result = Lab().image(patterns, inverted, "out.npz", overwrite=True)
        assert (compute_correlation(result.mean, POINTS) < -0.9, result.converged) == (True, False)
        assert "inverted" in result.warnings[0]
    with np.load("out.npz") as saved:
        assert not saved["converged"]
    assert Lab().image(patterns, simulate_signal(patterns, 1 - make_point_sample(SHAPE, 8), 0.002)).converged


def test_image_residual_above_noise_does_not_converge():
    mismatched = solve_with_repeats(PATTERNS, simulate_signal(PATTERNS, POINTS, 0.5, seed=1), 0.07)
    assert mismatched.held_out_residual > 4.5 * mismatched.repeat_error
    assert (mismatched.converged, "Noise does not explain" in mismatched.warnings[0]) == (False, True)
    noisy = solve_with_repeats(PATTERNS, simulate_signal(PATTERNS, POINTS, 0), 0.65)
    assert (noisy.held_out_residual > 0.35, noisy.converged) == (True, True)


@pytest.mark.parametrize(("pattern_count", "seed"), [(80, 0), (100, 1), (120, 2)])
def test_image_undersampled_with_low_noise_converges(pattern_count, seed):
    sample = np.zeros(SHAPE)
    sample[3 + seed : 9, 4:12] = 1
    patterns = PATTERNS[-pattern_count:]
    result = solve_with_repeats(patterns, simulate_signal(patterns, sample, 0), 0.002)
    assert result.held_out_residual > 10 * result.repeat_error
    assert (result.converged, compute_correlation(result.mean, sample) > 0.85) == (True, True)


def test_image_no_better_than_uniform_sample_does_not_converge():
    result = Lab().image(PATTERNS, simulate_signal(PATTERNS, 1 - 0.02 * POINTS, 0.2))
    assert (result.held_out_residual < 0.4, compute_correlation(result.mean, -POINTS) < 0.5) == (True, True)
    assert (result.converged, "A uniform sample" in result.warnings[0]) == (False, True)


def test_measure_sample_light_loss_raises_and_keeps_earlier_readings(rig):
    lab = rig.lab()
    loss_frame = len(rig.masks) + 70
    measure = rig.measure

    def measure_until_loss(masks, exposure=1.0):
        is_illuminated = len(rig.masks) + np.arange(len(masks)) < loss_frame
        return measure(masks, exposure) * RIG_SAMPLE * is_illuminated[:, None, None] + rig.rng.normal(
            0, 1, (len(masks), 26, 26)
        )

    with pytest.raises(LabError, match="The light went out at reading 70"):
        rig.lab(measure_until_loss).measure_sample("run", 100)
    result = lab.image_again("run")
    assert (result.patterns, result.converged, compute_correlation(result.mean, RIG_SAMPLE) > 0.95) == (70, True, True)


@pytest.mark.parametrize(
    ("transmission", "cause"), [(0, "Either the laser is off"), (0.002, "The camera sees speckle")]
)
def test_measure_sample_camera_distinguishes_dark_sample_from_no_light(rig, transmission, cause):
    """Flickering ambient light masks the sample signal in the sum of each frame."""
    rig.fault = lambda frames: (
        transmission * frames + rig.rng.normal(rig.rng.normal(0, 5, (len(frames), 1, 1)), 8, frames.shape)
    )
    result = rig.lab().measure_sample("run", 40, method="ridge")
    assert (result.converged, cause in result.warnings[0]) == (False, True)


@needs_pty
@pytest.mark.parametrize(
    ("device", "cause"), [("power_meter", "The power meter reads"), ("laser", "The laser reports")]
)
def test_measure_sample_instrument_distinguishes_dark_sample_from_laser_off(table, instruments, device, cause):
    with Lab(create_device_config(**{device: instruments[3][device]})) as lab:
        if device == "laser":
            lab.laser_on(5)
        lab.record_patterns("run", 20)
        table.power = lambda: 0.0
        with pytest.raises(LabError, match=f"{cause}.*the sample is dark"):
            lab.measure_sample("run", method="ridge")
        if device == "laser":
            monitor = Monitor(
                lambda event: (
                    getattr(event, "stage", "") == MEASUREMENT_STAGE and lab.laser_may_be_on and lab.laser_off()
                )
            )
            with pytest.raises(BenchError, match="is off"):
                lab.measure_sample("run", method="ridge", monitor=monitor)


def test_exact_solver_insufficient_memory_raises_or_falls_back_to_cg(monkeypatch):
    patterns, signal = PATTERNS, simulate_signal(PATTERNS, POINTS)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3e6, total=1e10))
    with pytest.raises(LabError, match=r"exact solver needs about 4\.\d MB of memory for 200 patterns, and 3 MB"):
        Lab().image(patterns, signal, solver="exact")
    assert Lab().image(patterns, signal, method="ridge").solver == "cg"


def test_exact_solver_progress_callbacks_have_bounded_flop_interval(monkeypatch):
    monkeypatch.setattr(blocked_linalg, "MAX_BLOCK_MULTIPLICATIONS", 2**17)
    monkeypatch.setattr(multiscale, "ITERATION_COUNT", 1)
    monkeypatch.setattr(multiscale, "WARM_ITERATION_COUNT", 1)
    patterns, flop_counts = make_speckle(80, (8, 8)), [0]
    signal = torch.from_numpy(simulate_signal(patterns, make_point_sample((8, 8), 3)))
    with FlopCounterMode(display=False) as counter:
        reconstruct_sample(
            torch.from_numpy(patterns).float(),
            signal,
            "bayes",
            "exact",
            lambda *_: flop_counts.append(counter.get_total_flops()),
        )
    assert flop_counts[-1] > 2**23
    assert max(after - before for before, after in pairwise(flop_counts)) < 2**20


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_blocked_factorization_real_and_complex_matches_torch(monkeypatch, dtype):
    monkeypatch.setattr(blocked_linalg, "MAX_BLOCK_MULTIPLICATIONS", 500)
    monkeypatch.setattr(blocked_linalg, "PANEL_WIDTH", 8)
    root = torch.randn(29, 40, dtype=dtype, generator=torch.Generator().manual_seed(0))
    factor = blocked_linalg.factorize_in_place(
        blocked_linalg.multiply_matrices(root, root.mH, ignore_progress), ignore_progress
    )
    assert torch.allclose(factor, torch.linalg.cholesky(root @ root.mH))
    assert torch.allclose(blocked_linalg.invert_lower_triangular(factor, ignore_progress), torch.linalg.inv(factor))


@pytest.mark.parametrize("fault", ["corrupt", "missing"])
def test_train_denoiser_corrupt_or_missing_block_warns_of_lost_pairs(run, fault):
    lab = Lab(create_small_config())
    lab.record_pairs(run, 2, speckle=True)
    lab.record_pairs(run, 20, speckle=True)
    blocks = sorted((run / "step-004").glob("frames-*.h5"))
    if fault == "corrupt":
        blocks[-2].write_bytes(blocks[-2].read_bytes()[:500])
    else:
        blocks[1].unlink()
    result = lab.train_denoiser("denoiser.safetensors", run, network="plain", filters=2, side=3, layers=1, steps=1)
    text = "\n".join(format_imaging_result(result))
    assert 2 < result.denoiser.pairs < 20
    assert f"Warning: Only {result.denoiser.pairs} of the 20 pairs" in text
    assert fault != "corrupt" or f"{blocks[-2]} is corrupt" in text


def test_image_again_missing_readings_raises_instead_of_using_earlier_sample(run):
    lab = Lab(create_small_config())
    for sample in ("beads", "chart"):
        lab.measure_sample(run, 20, sample=sample, method="ridge")
    for path in Path(run, "step-004").glob("readings-*.h5"):
        path.unlink()
    with pytest.raises(LabError, match=r"readings-000000\.h5 is missing"):
        lab.image_again(run)
