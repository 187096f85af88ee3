"""The emulator's polarisation, graded core, linewidth and imperfections against theory."""

import numpy as np
import pytest
from scipy import constants, special, stats

from drivers.emulator.devices import EmulatedBench, EmulatedSLM
from drivers.emulator.fiber.base import Jitter, Scene
from drivers.emulator.fiber.modes import solve_graded_modes, solve_modes
from drivers.emulator.fiber.simulated import CORE_INDEX, _decompose_spectrum, compute_group_delays_s
from drivers.emulator.settings import EmulatedSLMSettings, EmulatorSettings, FiberSettings

IDEAL_SETTINGS = {  # 62 modes, and none of the effects under test
    "fiber": {"core_um": 12, "drift_time_s": None},
    "slm": {"input_shape": (14, 14), "unmodulated": 0, "crosstalk": 0, "flicker": 0},
    "launch": {"offset_um": (0, 0), "tilt_deg": (0, 0), "defocus_um": 0, "beam_radius": None}
    | {"laser_noise": 0, "linewidth_ghz": 0, "pointing_jitter_deg": 0},
    "camera": {"frame_shape": (32, 32), "span": 1.6, "offset_px": (0, 0), "pixel_blur": False, "hot_pixels": 0}
    | {"extinction_ratio": None, "defocus_um": 0, "jitter_px": 0, "fringes": 0},
}
PIXEL_UM, WAVELENGTH_UM, MODE_COUNT = 1.6 * 12 / 32, 0.532, 62
PHASES = np.random.default_rng(0).uniform(0, 2 * np.pi, (120, 14, 14))
SLM_FIELDS = np.exp(1j * PHASES.repeat(2, 1).repeat(2, 2)).astype(np.complex64)


def create_bench(**sections):
    return EmulatedBench(
        EmulatorSettings(**{key: ideal | sections.get(key, {}) for key, ideal in IDEAL_SETTINGS.items()})
    )


def compute_frames(bench, count=120):
    return np.stack([bench.fiber.compute_intensity(field, 0) for field in SLM_FIELDS[:count]])


def compute_contrast(frames):
    core = frames[:, 10:22, 10:22]
    return np.sqrt(core.var(0).sum() / np.square(core.mean(0)).sum())


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def sample_photon_rates(bench, count):
    bench.set_shutter(True)
    bench.slm.show_image((PHASES[0].repeat(2, 0).repeat(2, 1) * 128 / np.pi).astype(np.uint8))
    return np.stack([bench.camera.sample_photon_rate() for _ in range(count)])


def test_mixing_is_unitary_only_over_both_polarisations():
    scalar = create_bench(fiber={"polarisation_mixing": 0}).compute_true_matrix()[:-1].reshape(196, -1)
    mixed = create_bench(camera={"polariser": False}).compute_true_channels()[:-1].reshape(196, 2, -1)
    left, values, _ = np.linalg.svd(scalar, full_matrices=False)
    per_mode = np.tensordot(left[:, :MODE_COUNT].conj().T / values[:MODE_COUNT, None], mixed, 1)  # without the launch
    np.testing.assert_allclose(np.linalg.svdvals(per_mode.reshape(MODE_COUNT, -1)), 1, atol=0.03)
    # The modes of this small core couple weakly, and a random Jones matrix passes a uniformly distributed power.
    assert stats.kstest(np.linalg.svdvals(per_mode[:, 0]) ** 2, "uniform").pvalue > 0.05


def test_polariser_leaks_inverse_of_extinction_ratio():
    def compute_power_ratio(**camera):
        powers = np.square(
            np.abs(create_bench(camera=camera).fiber.compute_channels([Scene(SLM_FIELDS[0], 0)])[0])
        ).sum((1, 2))
        return powers[1] / powers[0]

    assert compute_power_ratio(extinction_ratio=50) == pytest.approx(
        compute_power_ratio(polariser=False) / 50, rel=1e-3
    )


@pytest.mark.parametrize(("polariser", "expected_contrast"), [(True, 1), (False, 0.5**0.5)])
def test_speckle_contrast_counts_polarisations(polariser, expected_contrast):
    frames = compute_frames(create_bench(camera={"polariser": polariser}))
    assert compute_contrast(frames) == pytest.approx(expected_contrast, abs=0.04)
    assert frames[:, 10:22, 10:22].mean() == pytest.approx(1, abs=0.15)


def test_splitter_images_add_to_frame_without_polariser():
    split, passed, unfiltered = (
        compute_frames(create_bench(camera={"polariser": value}), 4) for value in ("splitter", True, False)
    )
    left, right = np.split(split, 2, 2)
    assert compute_relative_error(left / left.sum(), passed / passed.sum()) < 1e-4
    assert compute_relative_error((left + right) / 2, unfiltered) < 1e-4


def test_graded_modes_are_orthogonal_and_number_v_squared_over_eight():
    assert len(solve_graded_modes(41).u) == pytest.approx(41**2 / 8, rel=0.01)
    y, x = np.mgrid[-2:2:80j, -2:2:80j]
    profiles = solve_graded_modes(15).compute_profiles(y.ravel(), x.ravel())
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True)
    assert np.abs(profiles @ profiles.T - np.eye(28)).max() < 1e-3


def test_modal_dispersion_is_first_order_in_step_core_and_second_order_in_graded_core():
    fiber = FiberSettings()
    delta, transit_s = (fiber.na / CORE_INDEX) ** 2 / 2, fiber.length_m * CORE_INDEX / constants.c
    step, graded = (compute_group_delays_s(fiber, solve(fiber.v_number)) for solve in (solve_modes, solve_graded_modes))
    assert np.ptp(step) == pytest.approx(transit_s * delta, rel=0.05, abs=0)
    assert np.ptp(graded) == pytest.approx(transit_s * delta**2 / 2, rel=0.05, abs=0)


@pytest.mark.parametrize("linewidth_ghz", [1.5, 20, 100])
def test_linewidth_gives_gaussian_coherence_between_modes(linewidth_ghz):
    fiber = FiberSettings(core_um=12)
    delays_s = compute_group_delays_s(fiber, modes := solve_modes(fiber.v_number))
    coherence = np.exp(-((np.pi * linewidth_ghz * 1e9 * (delays_s[:, None] - delays_s)) ** 2) / (4 * np.log(2)))
    weights = _decompose_spectrum(fiber, modes, linewidth_ghz)
    np.testing.assert_allclose(weights.T @ weights, coherence, atol=0.01)
    frames = compute_frames(create_bench(launch={"linewidth_ghz": linewidth_ghz}))
    assert compute_contrast(frames) == pytest.approx(np.sqrt(np.square(coherence).mean()), abs=0.05)


@pytest.mark.parametrize("crosstalk", [0, 0.1, 0.4])
def test_crosstalk_lowers_binary_grating_efficiency(crosstalk):
    slm = EmulatedSLM(EmulatedSLMSettings(macro_px=1, unmodulated=0, crosstalk=crosstalk), (4, 12))
    slm.show_image(np.tile(np.uint8([0, 128]), (4, 6)))
    # Each pixel takes crosstalk / 2 from the other level, which leaves a phase step of π (1 - crosstalk).
    efficiency = abs((slm.field[:, 2:-2] * (-1) ** np.arange(8)).mean()) ** 2
    assert efficiency == pytest.approx(np.sin(np.pi * (1 - crosstalk) / 2) ** 2, abs=1e-5)


def test_flicker_decorrelates_field_by_phase_variance():
    steady = sample_photon_rates(create_bench(), 1)[0]
    flickering = sample_photon_rates(create_bench(slm={"flicker": 0.04}), 200)
    # A stroke error ε adds a phase of variance (2π ε)² / 12. It moves speckle by twice that, over its mean square of 2.
    variance = np.square(flickering - steady).mean(0).sum() / np.square(steady).sum()
    assert variance == pytest.approx((2 * np.pi * 0.04) ** 2 / 12, rel=0.35)


def test_camera_defocus_matches_angular_spectrum_propagation():
    focused, defocused = (
        create_bench(camera={"defocus_um": defocus_um}).fiber.compute_field(SLM_FIELDS[0], 0) for defocus_um in (0, 10)
    )
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(96, PIXEL_UM)] * 2))
    transfer = np.exp(2j * np.pi * 10 * (np.sqrt(WAVELENGTH_UM**-2 - frequency**2) - 1 / WAVELENGTH_UM))
    assert compute_relative_error(defocused, np.fft.ifft2(np.fft.fft2(focused, (96, 96)) * transfer)[:32, :32]) < 0.05
    assert compute_relative_error(defocused, focused) > 0.5


def test_image_jitter_shifts_frame_by_configured_deviation():
    fiber = (bench := create_bench(camera={"jitter_px": 0.5})).fiber
    steady, shifted = (fiber.compute_intensity(SLM_FIELDS[0], 0, Jitter(shift)) for shift in ((0, 0), (1, -2)))
    assert compute_relative_error(shifted, np.roll(steady, (1, -2), (0, 1))) < 0.01
    rates = sample_photon_rates(bench, 200)
    centroids = np.tensordot(rates / rates.sum((1, 2), keepdims=True), np.indices((32, 32)), ((1, 2), (1, 2)))
    np.testing.assert_allclose(centroids.std(0), 0.5, rtol=0.15)


def test_pointing_jitter_equals_launch_tilt_and_decorrelates_like_jinc():
    fiber, tilted = create_bench().fiber, compute_frames(create_bench(launch={"tilt_deg": (0.6, -0.8)}), 40)
    steady, jittered = (
        np.stack([fiber.compute_intensity(field, 0, Jitter(pointing_deg=angles)) for field in SLM_FIELDS[:40]])
        for angles in ((0, 0), (0.6, -0.8))
    )
    assert compute_relative_error(jittered, tilted) < 0.05
    phase = 2 * np.pi * np.radians(1) * 6 / WAVELENGTH_UM  # at the core's edge
    correlation = np.corrcoef(*((frames - frames.mean(0)).ravel() for frames in (steady, jittered)))[0, 1]
    assert correlation == pytest.approx((2 * special.j1(phase) / phase) ** 2, abs=0.06)


def test_fringes_modulate_counts_by_configured_visibility():
    def measure_counts(fringes):
        camera = {"fringes": fringes, "photons_per_s": 1e9, "full_well_e": 1e8, "black_level": 0, "bits": 16}
        sample_photon_rates(bench := create_bench(camera=camera), 1)
        return bench.camera.grab_frame().astype(float)

    flat = measure_counts(0)
    gain = measure_counts(0.3)[flat > 2000] / flat[flat > 2000]
    assert (gain.min(), gain.max()) == pytest.approx((0.7, 1.3), abs=0.01)


@pytest.mark.parametrize("camera", [{"buffered_frames": 1, "late_frames": 1}, {"polariser": "phase-screen"}])
def test_measure_frames_batch_matches_single_masks(camera):
    settings = {
        "bend": 0.5,
        "fiber": {"core_um": 10, "drift_time_s": 0.5},
        "slm": {"input_shape": (8, 8), "response_s": 0.05, "flicker": 0.05},
        "launch": {"pointing_jitter_deg": 0.5, "laser_noise": 0},
        "camera": camera | {"frame_shape": (20, 20), "jitter_px": 1, "photons_per_s": 1e8, "full_well_e": 1e7},
    }
    batched, single = (EmulatedBench(EmulatorSettings(**settings)) for _ in range(2))
    masks = np.random.default_rng(0).uniform(0, 6, (6, 8, 8))
    for bench in batched, single:
        bench.set_shutter(True)
    expected = np.concatenate([single.measure_frames(mask[None])[0] for mask in masks])
    assert expected.std() > 100
    np.testing.assert_allclose(batched.measure_frames(masks)[0], expected, atol=8)
    assert batched.read_clock_s() == single.read_clock_s()
