"""Loading targets from images, arrays and directories, with their limits and skip messages."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from app.errors import LabError, Stopped
from app.files.target_sources.placement import TargetRenderer
from app.files.targets import load_digits, load_targets
from tests.support.paths import REPOSITORY_ROOT

RAMP = np.arange(48).reshape(6, 8) / 47
GREY = np.rint(255 * RAMP).astype(np.uint8)


def load_images(*sources):
    return np.stack([target.image for target in load_targets(sources).targets])


def test_load_digits_dataset_is_balanced_and_shuffled():
    with np.load(REPOSITORY_ROOT / "app/files/data/digits.npz") as stored:
        assert np.bincount(stored["labels"]).tolist() == [100] * 10
        assert len(set(stored["labels"][:20])) > 5
    assert load_digits().shape == (1000, 28, 28)
    assert len(load_images("digits:3", "digits")) == 23


def save_with_palette(name):
    image = Image.fromarray(255 - GREY)
    image.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
    image.save(name)


def save_rotated(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(name, exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("8 bit é.PNG", lambda name: Image.fromarray(GREY).save(name)),
        ("16.png", lambda name: Image.fromarray((RAMP * 4000).astype(np.uint16)).save(name)),
        ("palette.bmp", save_with_palette),
        ("white ink.png", lambda name: Image.fromarray(np.dstack([np.full_like(GREY, 255), GREY])).save(name)),
        ("black ink.png", lambda name: Image.fromarray(np.dstack([0 * GREY] * 3 + [GREY])).save(name)),
        ("turned.png", save_rotated),
        ("turned.tif", save_rotated),
        ("big-endian.tif", lambda name: tifffile.imwrite(name, (RAMP * 60000).astype(">u2"), byteorder=">")),
        ("white is zero.tif", lambda name: tifffile.imwrite(name, 1 - RAMP, photometric="miniswhite")),
        ("double.tiff", lambda name: tifffile.imwrite(name, np.dstack([RAMP] * 3), photometric="rgb")),
        ("turned double.tif", lambda name: tifffile.imwrite(name, np.rot90(RAMP), extratags=[(274, "H", 1, 6)])),
        ("fortran.npy", lambda name: np.save(name, np.asfortranarray(RAMP * 1e-60))),
    ],
)
def test_load_targets_any_image_encoding_gives_same_intensity(name, save):
    save(name)
    np.testing.assert_allclose(load_images(name)[0], RAMP, atol=0.004)


def test_load_targets_stacks_and_directories_keep_natural_order():
    Path("set").mkdir()
    tifffile.imwrite("set/b10.tif", np.stack([GREY, GREY[::-1]]))
    np.save("set/B9.npy", np.stack([RAMP, RAMP]))
    Path("set/notes.txt").write_text("not an image")
    Path("set/broken.png").write_text("not an image")
    loaded = load_targets("set")
    assert [target.name for target in loaded.targets] == ["B9.npy[0]", "B9.npy[1]", "b10.tif[0]", "b10.tif[1]"]
    np.testing.assert_allclose(loaded.targets[3].image, RAMP[::-1], atol=0.004)
    assert len(loaded.skipped) == 1
    assert "broken.png" in loaded.skipped[0]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.stack([0 * RAMP, 0 * RAMP]), r"t.npy\[0\] is blank"),
        (np.stack([RAMP, np.nan * RAMP]), r"t.npy\[1\] holds NaN"),
        (RAMP * np.nan, "NaN"),
        (RAMP * 1j, "complex"),
        (np.ones((5, 6, 7, 8)), r"Targets are \(H, W\)"),
        (np.ones(9), r"shape \(9,\)"),
        (np.array([print]), "Cannot read the target t.npy"),
        (np.ones((20_001, 5, 5), bool), "more than 20,000"),
    ],
)
def test_load_targets_invalid_array_names_cause(array, message):
    np.save("t.npy", array)
    with pytest.raises(LabError, match=message):
        load_targets("t.npy")


@given(st.integers(2, 200), st.integers(2, 200), st.floats(8, 25), st.floats(-4, 4))
def test_render_core_placement_fills_core_exactly(height, width, radius, shift):
    targets = load_targets(np.linspace(0.5, 1, height * width).reshape(height, width)).targets
    frame = TargetRenderer(targets, (60, 80), (30 + shift, 45, radius)).render_batch([0])[0]
    y, x = np.nonzero(frame)
    assert np.hypot(y - 30 - shift, x - 45).max() == pytest.approx(radius, abs=1.6)


def test_render_stack_uses_one_scale():
    spots = np.zeros((2, 20, 20))
    spots[0, :4, :4] = spots[1, 8:12, 8:12] = 1
    corner, middle = TargetRenderer(load_targets(spots).targets, (90, 90), (44.5, 44.5, 40)).render_batch([0, 1])
    assert corner.sum() == pytest.approx(middle.sum(), rel=0.05)


def test_render_frame_placement_copies_pixels():
    targets = load_targets(RAMP).targets
    np.testing.assert_allclose(TargetRenderer(targets, (6, 8), None).render_batch([0])[0], RAMP, atol=1e-6)
    with pytest.raises(LabError, match=r"camera's shape, \(8, 6\)"):
        TargetRenderer(targets, (8, 6), None)


def test_load_targets_blank_page_is_skipped_by_name():
    tifffile.imwrite("a.tif", np.stack([GREY, 0 * GREY, GREY[::-1]]), photometric="minisblack")
    for loaded in (load_targets("."), load_targets("a.tif", lenient=True)):
        assert [target.name for target in loaded.targets] == ["a.tif[0]", "a.tif[2]"]
        np.testing.assert_allclose(loaded.targets[1].image, RAMP[::-1], atol=0.004)
        assert loaded.skipped == ["Skipped: The target a.tif[1] is blank: all its pixels are 0."]


def test_load_targets_many_blank_pages_are_summarized():
    np.save("a.npy", np.concatenate([np.zeros((5000, 6, 8)), [RAMP]]))
    loaded = load_targets(".")
    assert [target.name for target in loaded.targets] == ["a.npy[5000]"]
    assert len(loaded.skipped) == 11
    assert "4,990 more" in loaded.skipped[-1]


def test_load_targets_lenient_requires_one_usable_target():
    invalid_names = ["junk.png", "junk.tif", "junk.mat", "junk.npz", "junk.npy", "junk.txt"]
    for name in invalid_names:
        Path(name).write_text("not an image")
    loaded = load_targets([*invalid_names, "gone.png", "digits:2"], lenient=True)
    assert len(loaded.targets) == 2
    assert all(name in message for name, message in zip([*invalid_names, "gone.png"], loaded.skipped, strict=True))
    with pytest.raises(LabError, match=r"no usable targets.*junk\.png"):
        load_targets(invalid_names, lenient=True)


def test_load_targets_loaded_targets_keep_their_stacks():
    first, second = load_targets("digits:2").targets, load_targets("digits:2").targets
    assert first[0].stack_id == first[1].stack_id != second[0].stack_id
    assert load_targets([*first, *second]).targets == first + second
    with pytest.raises(LabError, match="more than 3"):
        load_targets(first + second, most=3)


def test_load_targets_count_selector_loads_first_images():
    Path("set").mkdir()
    np.save("set/a.npy", load_digits()[:300])
    np.save("set/b.npy", load_digits()[:300])
    with pytest.raises(LabError, match=r"more than 200 targets.*a\.npy:100"):
        load_targets("set/a.npy", lenient=True, most=200)
    assert [target.name for target in load_targets("set/a.npy:1", most=200).targets] == ["a.npy[0]"]
    assert load_targets("set:302").targets[-1].name == "b.npy[1]"
    assert len(load_images("set/a.npy:999")) == 300
    with pytest.raises(LabError, match="1 or more"):
        load_targets("set/a.npy:0")


def test_load_targets_directory_without_images_searches_subdirectories():
    for directory in ("set/10", "set/9", "set/.hidden"):
        Path(directory).mkdir(parents=True)
        Image.fromarray(GREY).save(f"{directory}/a.png")
    assert [target.name for target in load_targets("set").targets] == ["9/a.png", "10/a.png"]
    Image.fromarray(GREY).save("set/own.png")
    assert [target.name for target in load_targets("set").targets] == ["own.png"]


def test_load_targets_modified_source_leaves_targets_unchanged():
    np.save("a.npy", array := RAMP.copy())
    targets = load_targets(["a.npy", array]).targets
    array[:] = 0
    np.save("a.npy", array)
    np.testing.assert_allclose([target.image for target in targets], [RAMP, RAMP], atol=1e-6)


def test_load_targets_cancellation_stops_within_file():
    np.save("a.npy", np.tile(GREY, (9000, 1, 1)))
    with pytest.raises(Stopped):
        load_targets("a.npy", Mock(side_effect=[None, None, Stopped]), lenient=True)
