"""The emulated fiber against theory."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drivers.emulator.devices import EmulatedBench
from drivers.emulator.fiber.modes import solve_modes
from drivers.emulator.settings import EmulatorSettings
from models.core.metrics import compute_speckle_correlation
from models.fiber.preprocessing.speckle_statistics import estimate_field_band
from tests.support.simulated_bench import SMALL_BENCH_SETTINGS

ALIGNED = {"beam_radius": None, "offset_um": (0, 0), "tilt_deg": (0, 0), "defocus_um": 0, "laser_noise": 0}
ALIGNED |= {"linewidth_ghz": 0, "pointing_jitter_deg": 0}
PERFECT = {"pixel_blur": False, "hot_pixels": 0, "read_noise_e": 0, "bits": 16, "offset_px": (0, 0)}
PERFECT |= {"extinction_ratio": None, "defocus_um": 0, "jitter_px": 0, "fringes": 0}


def make_ideal_bench(launch=None, camera=None, slm=None, **fiber):
    bench = EmulatedBench(
        EmulatorSettings(
            launch=ALIGNED | (launch or {}),
            camera=PERFECT | {"exposure_s": 0.005} | (camera or {}),
            slm={"unmodulated": 0, "crosstalk": 0, "flicker": 0} | (slm or {}),
            fiber={"drift_time_s": None} | fiber,
        )
    )
    bench.tune_exposure(make_masks(1, bench.input_shape)[0])
    return bench


def make_masks(count, shape=(26, 26)):
    return np.random.default_rng(0).uniform(0, 2 * np.pi, (count, *shape))


@pytest.mark.parametrize(("preset", "count"), [("quick", 269), ("paper", 1061)])
def test_solve_modes_presets_have_expected_count(preset, count):
    assert len(solve_modes(EmulatorSettings(preset=preset).fiber.v_number).u) == count


@pytest.mark.parametrize(("v_number", "count"), [(2.40, 1), (2.41, 3), (3.82, 3), (3.84, 6), (5.14, 8), (5.53, 10)])
def test_solve_modes_count_increases_at_cutoffs(v_number, count):
    assert len(solve_modes(v_number).u) == count


@given(st.floats(10, 40))
def test_solve_modes_count_follows_v_squared_over_four(v_number):
    modes = solve_modes(v_number)
    assert len(modes.u) == pytest.approx(v_number**2 / 4, abs=v_number / 2)
    assert (modes.u < v_number).all()


def test_mode_profiles_are_orthogonal():
    y, x = np.mgrid[-3:3:300j, -3:3:300j]
    profiles = solve_modes(9).compute_profiles(y.ravel(), x.ravel())
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True)
    assert np.abs(profiles @ profiles.T - np.eye(len(profiles))).max() < 0.01


@pytest.mark.parametrize("plane", ["image", "fourier"])
def test_speckle_is_fully_developed_with_na_limited_bandwidth(plane):
    frames = make_ideal_bench({"plane": plane}).measure_frames(make_masks(300))[0]
    core = frames[:, 15:35, 15:35]
    assert (core.std(0) / core.mean(0)).mean() == pytest.approx(1, abs=0.04)
    assert core.mean() == pytest.approx(500 / 10_000 * 65535, rel=0.2)  # 500 photons in a well of 10,000
    assert estimate_field_band(torch.from_numpy(frames)) == pytest.approx(0.22 / 0.532 * 1.15 * 25 / 50, rel=0.05)


@pytest.mark.parametrize("plane", ["image", "fourier"])
def test_transmission_matrix_rank_equals_mode_count(plane):
    channels = make_ideal_bench({"plane": plane}, {"polariser": False}).compute_true_channels()
    values = np.linalg.svdvals(channels[:-1].reshape(676, -1))
    assert (values > 0.2 * values[0]).sum() == 269
    assert values[269] < 1e-3 * values[0]


def test_focus_enhancement_is_quarter_pi_times_input_count():
    # All inside the core.
    bench = make_ideal_bench(slm={"input_shape": (12, 12)}, launch={"span": 0.68}, bend_radius_m=0.005)
    matrix = bench.compute_true_matrix()[:-1]
    speckle = bench.measure_frames(make_masks(400, (12, 12)))[0].mean(0)
    gains = []
    for row, column in [(y, x) for y in (17, 22, 28, 33) for x in (17, 22, 28, 33)]:
        frames, exposure = bench.measure_frames(-np.angle(matrix[:, row, column]).reshape(1, 12, 12), 0.05)
        gains.append(frames[0, row, column] / exposure / speckle[row, column])
    assert np.mean(gains) == pytest.approx(np.pi / 4 * 143 + 1, rel=0.06)


def test_fiber_preserves_symmetry_only_when_straight():
    def compute_asymmetry(radius_m):
        fiber = make_ideal_bench(bend_radius_m=radius_m).fiber
        intensity = fiber.compute_intensity(np.ones((52, 52), np.complex64), 0)
        return np.abs(intensity - intensity.T).sum() / intensity.sum()

    assert compute_asymmetry(None) < 0.01
    assert compute_asymmetry(0.03) > 0.3


def test_drift_decorrelates_in_configured_time():
    fiber = make_ideal_bench(drift_time_s=100, camera={"frame_s": 1}).fiber
    panels = np.exp(1j * make_masks(40).repeat(2, 1).repeat(2, 2)).astype(np.complex64)
    early, late = (torch.tensor(np.stack([fiber.compute_intensity(p, frame) for p in panels])) for frame in (0, 100))
    assert compute_speckle_correlation(early, late) == pytest.approx(1 / np.e, abs=0.08)


def test_camera_noise_matches_shot_read_and_laser_settings():
    def measure_electrons(**settings):
        return make_ideal_bench(**settings).measure_frames(make_masks(1).repeat(200, 0))[0] * 10_000 / 65535

    shot = measure_electrons()
    assert shot.var(0).sum() == pytest.approx(shot.mean(0).sum(), rel=0.05)
    assert measure_electrons(camera={"read_noise_e": 5, "photons_per_s": 0}).std(0).mean() == pytest.approx(5, rel=0.05)
    totals = measure_electrons(launch={"laser_noise": 0.05}).sum((1, 2))
    assert totals.std() / totals.mean() == pytest.approx(0.05, rel=0.2)


def test_exposure_scales_counts_until_saturation():
    bench = make_ideal_bench()
    nominal, half, long = (bench.measure_frames(make_masks(1), factor)[0] for factor in (1, 0.5, 100))
    assert half.sum() / nominal.sum() == pytest.approx(0.5, rel=0.01)
    assert long.max() == pytest.approx(bench.full_scale)


def test_slm_zero_amplitude_mask_passes_unmodulated_light():
    def total(level, unmodulated):
        bench = make_ideal_bench(slm={"modulation": "amplitude", "unmodulated": unmodulated})
        return bench.measure_frames(np.full((1, 26, 26), level), 0.1)[0].sum()

    assert total(0.5, 0) / total(1, 0) == pytest.approx(0.25, rel=0.03)
    assert total(0, 0.09) / total(1, 0) == pytest.approx(0.09, rel=0.05)


def test_seed_determines_transmission_matrix():
    a, b, c = (
        EmulatedBench(EmulatorSettings(**SMALL_BENCH_SETTINGS, seed=seed)).compute_true_matrix() for seed in (1, 1, 2)
    )
    assert np.array_equal(a, b)
    assert abs(np.vdot(a, c)) < 0.3 * abs(np.vdot(a, a))


@pytest.mark.parametrize(("bend", "expected_correlation"), [(0.5, 0.85), (-1, 0.5), (2, 0.04)])
def test_bend_conserves_power_and_decorrelates_like_tilt(bend, expected_correlation):
    bench = EmulatedBench(EmulatorSettings(camera={"polariser": False}))  # only the sum of both is conserved
    phases = np.kron(np.random.default_rng(0).uniform(0, 7, (40, 26, 26)), np.ones((2, 2)))
    frames = []
    for amount in (0, bend):
        bench.set_bend(amount)
        frames.append(torch.tensor(np.stack([bench.fiber.compute_intensity(np.exp(1j * item), 0) for item in phases])))
    assert compute_speckle_correlation(*frames) == pytest.approx(expected_correlation, abs=0.05)
    torch.testing.assert_close(*(item.sum((1, 2)) for item in frames), rtol=0.01, atol=0)
