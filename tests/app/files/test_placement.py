"""Rendering targets onto the camera's pixels: fitting, layouts, text and spots."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from app.errors import LabError
from app.files.layout import Layout
from app.files.target_sources.placement import TargetRenderer, render_thumbnail
from app.files.targets import load_digits, load_targets

SHAPE, CORE = (81, 81), (40, 40, 30)
seeds = st.integers(0, 999)


def load_target(source):
    return load_targets(source).targets[0]


def render_target(target, core=CORE, shape=SHAPE, **layout):
    return TargetRenderer([replace(target, layout=Layout(**layout))], shape, core).render_batch([0])[0]


def test_render_default_layout_equals_plain_resize():
    image = np.zeros((20, 20), np.uint8)
    image[8:12, 5:15] = 200
    expected = np.zeros(SHAPE, np.float32)
    resized = Image.fromarray(image / np.float32(200)).resize((60, 60), Image.Resampling.BILINEAR)
    expected[10:70, 10:70] = resized
    np.testing.assert_array_equal(render_target(load_target(image)), expected)


@given(seeds, st.floats(-90, 90), st.floats(0.1, 1.3))
def test_render_quarter_turn_rotates_anticlockwise(seed, angle, scale):
    target = load_target(load_digits()[seed, 2:])
    rotated = render_target(target, angle_deg=angle + 90, scale=scale, down=1e-9)
    np.testing.assert_allclose(
        rotated, np.rot90(render_target(target, angle_deg=angle, scale=scale, down=1e-9)), atol=1e-4
    )


@given(seeds)
def test_render_four_rotations_and_two_inversions_restore_image(seed):
    start = image = load_target(load_digits()[seed]).image
    for layout in [{"angle_deg": 90}] * 4 + [{"invert": True}] * 2:
        image = render_target(load_target(image), None, (28, 28), **layout)
    np.testing.assert_allclose(image, start, atol=1e-5)


@given(
    st.sampled_from([9, 60, 700]), st.floats(-0.3, 0.3), st.floats(-0.3, 0.3), st.floats(0.3, 0.9), st.floats(0, 360)
)
def test_render_layout_positions_centroid_with_subpixel_accuracy(side, down, across, scale, angle):
    target = load_target(np.pad(np.ones((side, side)), side // 3))
    frame = render_target(target, down=down, across=across, scale=scale, angle_deg=angle)
    assert ndimage.center_of_mass(frame) == pytest.approx((40 + 30 * down, 40 + 30 * across), abs=0.06)
    assert frame.sum() == pytest.approx((side * scale * 60 / target.shape[0]) ** 2, rel=0.05)


def test_render_downscaled_stripes_average_to_uniform_grey():
    frame = render_target(load_target(np.arange(600) % 2 * np.ones((600, 1))), angle_deg=17)
    np.testing.assert_allclose(frame[30:50, 30:50], 0.5, atol=0.02)


def test_render_inverted_image_is_fitted_by_foreground():
    ink = load_target(load_digits()[0]).image
    np.testing.assert_allclose(
        render_target(load_target(1 - ink), invert=True), render_target(load_target(ink)), atol=1e-6
    )


def test_render_offscreen_or_faint_target_succeeds():
    assert not render_target(load_target("digits:1"), (0, 0, 30), down=-1, scale=0.1).any()
    assert render_target(load_target(1000 + np.eye(9)), invert=True).any()


def test_render_without_core_shifts_by_inscribed_radius():
    image = np.zeros((20, 30))
    image[8, 9] = 1
    np.testing.assert_allclose(
        render_target(load_target(image), None, (20, 30), down=0.5, across=-0.2),
        np.roll(image, (5, -2), (0, 1)),
        atol=1e-5,
    )


def test_render_single_target_matches_render_within_stack():
    targets = load_targets("digits:50").targets
    np.testing.assert_array_equal(TargetRenderer(targets, SHAPE, CORE).render_batch([7])[0], render_target(targets[7]))


def test_render_thumbnail_core_fills_square():
    thumbnail = render_thumbnail(load_target("spots:0,0.5"), 42)
    assert (thumbnail.dtype, thumbnail.shape, thumbnail.max()) == (np.uint8, (42, 42), 255)
    assert ndimage.center_of_mass(thumbnail) == pytest.approx((20.5, 31), abs=0.05)


@pytest.mark.parametrize("core", [(35.3, 44.6, 21.2), None])
def test_render_spots_explicit_positions_are_preserved(core):
    row, column, radius = core or (40, 40, 40.5)
    frame = render_target(load_target("spots: -0.5, 0.6; 0.1,0;"), core)
    centroids = ndimage.center_of_mass(frame, ndimage.label(frame > 0.01)[0], [1, 2])
    np.testing.assert_allclose(centroids, radius * np.array([[-0.5, 0.6], [0.1, 0]]) + (row, column), atol=0.1)


@given(st.integers(1, 100))
def test_render_spots_count_is_centred_and_inside_core(count):
    target = load_target(f"spots:{count}")
    assert target.name == f"spots: {count}"
    assert ndimage.label(target.image > 0.5)[1] == count
    assert ndimage.center_of_mass(target.image) == pytest.approx((127.5, 127.5), abs=1)
    assert np.hypot(*(np.argwhere(target.image > 0.05) - 127.5).T).max() < 128


@pytest.mark.parametrize("source", ["text:AB", "text:I", "text:-", "text:λ µ π\nÉñ", "text:" + "W" * 60, "spots:3"])
def test_render_synthetic_target_fills_core_exactly(source):
    frame = render_target(load_target(source), invert=source.startswith("spots"))
    assert np.hypot(*(np.argwhere(frame > 0.1 * frame.max()) - 40).T).max() == pytest.approx(30, abs=1.5)


def test_render_text_line_breaks_stack_lines():
    target = load_target("text: A\r\nB ")
    assert target.name == "text: A B"
    assert target.shape[0] > 2 * target.shape[1]
    np.testing.assert_array_equal(target.image, load_target(r"text:A\nB").image)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("text: \n", "empty"),
        ("text:A光", "cannot be drawn with 光"),
        ("text:A\0", r"U\+0000"),
        ("text:" + "A" * 5000, "limit is 60"),
        ("spots:0", "1 to 100"),
        ("spots:many", "Give a count"),
        ("spots:0,5,1", "Give a count"),
        ("spots:0.9,0.9", "outside the core"),
        ("spots:nan,0", "outside the core"),
    ],
    ids=range(9),
)
def test_load_targets_invalid_synthetic_source_names_cause(source, message):
    with pytest.raises(LabError, match=message):
        load_targets(source)
