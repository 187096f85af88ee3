from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from drivers.slm.panel.geometry import Panel
from drivers.slm.panel.renderer import MaskRenderer
from drivers.slm.panel.settings import PANEL_PRESETS, PanelSettings

TWO_PI = 2 * np.pi
MASK = np.random.default_rng(0).uniform(0, TWO_PI, (3, 4))


def compute_max_phase_error(phases):
    return np.abs(np.angle(np.exp(1j * phases))).max()


def build_renderer(input_shape=(3, 4), modulation="phase", flatness=None, **settings):
    panel, _ = PanelSettings(**settings).build_panel(input_shape, modulation, None, Path())
    return MaskRenderer(panel, input_shape, flatness)


def compute_first_order(image, macro_px, period_px, grey_to_phase=lambda grey: grey * TWO_PI / 256):
    """Return each macropixel's field in the first diffraction order of a grating along x."""
    field = np.exp(1j * (grey_to_phase(image) - TWO_PI * np.arange(image.shape[1]) / period_px))
    return field.reshape(len(image) // macro_px, macro_px, -1, macro_px).mean((1, 3))


@given(st.floats(-50, 50), st.integers(1, 14), st.integers(1, 4))
def test_render_mask_quantises_phase_within_half_level(phase, bits, macro_px):
    grey = MaskRenderer(Panel(macro_px, bits), (2, 3)).render_mask(np.full((2, 3), phase))
    assert grey.shape == (2 * macro_px, 3 * macro_px)
    assert grey.max() < 2**bits
    assert compute_max_phase_error(grey * TWO_PI / 2**bits - phase) <= np.pi / 2**bits + 1e-9


@given(st.floats(0.5, 3), st.floats(0.7, 1.5), st.floats(-20, 20))
@example(stroke=2.0, gamma=0.703125, phase=1.0)
def test_render_mask_with_curve_selects_nearest_displayable_phase(stroke, gamma, phase):
    phases = TWO_PI * stroke * np.linspace(0, 1, 256) ** gamma
    panel = Panel(curve=tuple(phases))
    grey = MaskRenderer(panel, (2, 2)).render_mask(np.full((2, 2), phase))[0, 0]
    min_error = np.abs(np.angle(np.exp(1j * (phases - phase)))).min()
    assert compute_max_phase_error(phases[grey] - phase) <= min_error + np.diff(phases).max()
    assert (
        compute_max_phase_error(phases[grey] - panel.clip_to_displayable(np.array(phase)))
        <= np.diff(phases).max() + 0.01 * TWO_PI
    )


def test_active_area_is_at_configured_centre():
    image = build_renderer(shape=(40, 60), macro_px=5, centre_px=(12.5, 40)).render_mask(MASK)
    expected = np.zeros((40, 60))
    expected[5:20, 30:50] = np.kron(np.rint(MASK * 256 / TWO_PI) % 256, np.ones((5, 5)))
    assert np.array_equal(image, expected)


@pytest.mark.parametrize("preset", PANEL_PRESETS)
def test_active_area_by_default_is_centred_and_maximal(preset):
    image = build_renderer((26, 26), preset=preset.upper()).render_mask(np.full((26, 26), 3.0))
    rows, columns = np.nonzero(image != image[0, -1])
    assert image.shape == PANEL_PRESETS[preset].shape
    assert np.ptp(rows) + 1 == np.ptp(columns) + 1 == len(image) // 26 * 26
    assert (rows.mean(), columns.mean()) == pytest.approx(np.array(image.shape) / 2 - 0.5, abs=0.5)


@pytest.mark.parametrize("sign", [1, -1])
def test_grating_encodes_mask_in_first_order(sign):
    image = build_renderer(shape=(48, 64), grating_px=(0, 8), phase_sign=sign).render_mask(MASK)
    assert (
        np.abs(compute_first_order(image, 16, 8, lambda grey: sign * TWO_PI * grey / 256) - np.exp(1j * MASK)).max()
        < 0.02
    )


def test_flatness_map_is_added_and_wrapped_before_grey_2pi_scaling():
    flatness = np.random.default_rng(1).integers(256, size=(30, 50)) * TWO_PI / 256
    image = build_renderer(shape=(30, 50), macro_px=8, grey_2pi=218, flatness=flatness).render_mask(MASK)
    expected = flatness + np.pad(np.kron(MASK, np.ones((8, 8))), ((3, 3), (9, 9)))
    assert image.max() <= 218
    assert compute_max_phase_error(image * TWO_PI / 218 - expected) < 1.01 * np.pi / 218


def test_grey_2pi_depends_on_wavelength():
    levels = {532: {"grey_2pi": 120}, 1064: {"grey_2pi": 240}}
    images = [
        build_renderer(shape=(3, 4), wavelengths=levels, wavelength_nm=nm).render_mask(np.full((3, 4), np.pi))
        for nm in levels
    ]
    assert [grey[0, 0] for grey in images] == [60, 120]


def test_short_stroke_renders_displayable_phases_with_either_sign():
    for sign in (1, -1):
        renderer = build_renderer(shape=(3, 4), grey_2pi=320, phase_sign=sign)
        mask = renderer.panel.clip_to_displayable(MASK)
        errors = renderer.render_mask(mask) * TWO_PI / 320 - sign * mask
        assert compute_max_phase_error(errors - errors[0, 0]) < 0.03


@pytest.mark.parametrize("period_px", [8, 16])
def test_grating_depth_sets_amplitude_and_preserves_phase(period_px):
    amplitudes = np.linspace(0, 1, 12).reshape(3, 4)
    renderer = build_renderer(modulation="amplitude", shape=(48, 64), grating_px=(0, period_px))
    assert (
        np.abs(np.abs(compute_first_order(renderer.render_mask(amplitudes), 16, period_px)) - amplitudes).max() < 0.02
    )
    fields = amplitudes * np.exp(1j * MASK)
    assert np.abs(compute_first_order(renderer.render_mask(fields), 16, period_px) - fields).max() < 1.2 / period_px


def test_render_raw_mask_ignores_corrections():
    renderer = build_renderer(shape=(3, 4), grey_2pi=100, phase_sign=-1, flatness=MASK)
    levels = np.arange(12).reshape(3, 4) * 23
    assert np.array_equal(renderer.render_raw_mask(levels * TWO_PI / 256), levels)


def test_render_raw_mask_with_grating_traces_circle_in_first_order():
    levels = np.arange(12).reshape(3, 4) * 23 + 1
    first_order = compute_first_order(
        build_renderer(shape=(48, 64), grating_px=(0, 8)).render_raw_mask(levels * TWO_PI / 256), 16, 8
    )
    radii = first_order / (np.exp(1j * levels * TWO_PI / 256) - 1)
    assert np.abs(radii - radii[0, 0]).max() < 1e-9 < abs(radii[0, 0])


@pytest.mark.parametrize(
    ("packing", "expected_colours"),
    [("santec", [0x000010, 0x800000, 0xE0E0F0]), ("meadowlark", [0x000001, 0x800000, 0xFF0003])],
)
def test_ten_bit_levels_are_packed_into_colour_channels(packing, expected_colours):
    levels = np.array([[1, 512, 1023]] * 2)
    image = build_renderer((2, 3), shape=(2, 3), packing=packing).render_mask(levels * TWO_PI / 1024)
    assert (image.dtype, (image[0] ^ 0xFF000000).tolist()) == (np.uint32, expected_colours)


def test_checkerboard_surround_cancels_zeroth_order():
    image = build_renderer(shape=(20, 40), macro_px=2, surround="checkerboard").render_mask(MASK)
    assert abs(np.exp(1j * image[:6] * (TWO_PI / 256)).mean()) < 1e-9
