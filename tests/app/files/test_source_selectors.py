"""Channels, variables, signed values and skipped entries of image sources."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import j0

from app.errors import LabError
from app.files.formats.frames import open_frames
from app.files.imports.stack_layout import StackSource
from app.files.targets import load_targets
from app.lab import Lab
from tests.support.cli_runner import run_cli
from tests.support.simulated_bench import create_small_config

HYPERSTACK = np.random.default_rng(0).integers(1, 4096, (5, 3, 2, 8, 9), dtype=np.uint16)  # TZCYX
Y, X = np.mgrid[-1:1:32j, -1:1:32j]
SPOT = np.exp(-8 * (X**2 + Y**2))
LP11 = X * SPOT


def read_frames(source):
    return open_frames(Path(source), "frames").read_all(lambda: None, 1)


def load_images(source):
    return np.array([target.image for target in load_targets(source).targets])


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TCYX", {"imagej": True}),
        ("TCYX", {"imagej": True, "truncate": True}),
        ("TCYX", {"ome": True}),
        ("CTYX", {"ome": True}),
        ("TCYX", {"photometric": "minisblack", "planarconfig": "separate"}),
    ],
)
def test_open_frames_multichannel_tiff_requires_channel_selector(axes, options):
    stack = HYPERSTACK[:, 0]
    metadata = None if "planarconfig" in options else {"axes": axes}
    tifffile.imwrite("a.tif", stack.swapaxes(0, 1) if axes[0] == "C" else stack, metadata=metadata, **options)
    for source in ("a.tif", "a.tif:channel3"):
        with pytest.raises(LabError, match="2 channels, channel1 to channel2"):
            read_frames(source)
    assert np.array_equal(read_frames("a.tif:channel2"), stack[:, 1])
    assert StackSource(Path("a.tif:channel1"), "frames").list_layouts()[0].count == 5
    assert load_images("a.tif:channel1:2") == pytest.approx(stack[:2, 0] / stack[:2, 0].max((1, 2), keepdims=True))


def test_open_frames_hyperstack_requires_channel_and_slice():
    tifffile.imwrite("a.tif", HYPERSTACK, imagej=True)
    with pytest.raises(LabError, match="3 slices"):
        read_frames("a.tif:channel1")
    assert np.array_equal(read_frames("a.tif:channel1:slice3"), HYPERSTACK[:, 2, 0])
    assert np.array_equal(read_frames("a.tif:pages"), HYPERSTACK.reshape(-1, 8, 9))


def test_selector_selects_variable_or_is_rejected():
    np.savez("a.npz", left=HYPERSTACK[:, 0, 0], right=HYPERSTACK[:, 0, 1])
    with pytest.raises(LabError, match="FILE:left"):
        read_frames("a.npz")
    assert np.array_equal(read_frames("a.npz:right"), HYPERSTACK[:, 0, 1])
    assert load_targets("a.npz:right:1").targets[0].name == "a.npz/right[0]"
    for name in ("a.png", "a.tif"):
        Image.fromarray(HYPERSTACK[0, 0, 0]).save(name)
        with pytest.raises(LabError, match=":channel2 does not apply"):
            load_targets(f"{name}:channel2")


@pytest.mark.parametrize(
    "field", [LP11, LP11[::4, ::4], j0(5.5 * np.hypot(X, Y)), -SPOT, np.sign(X * Y), np.log10(SPOT)], ids=range(6)
)
def test_load_targets_signed_image_lists_conversions(field):
    with pytest.raises(LabError, match=r"is signed.*array\*\*2 for a field"):
        load_targets(field)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [("squared", LP11**2), ("absolute", abs(LP11)), ("clipped", LP11.clip(0)), ("shifted", LP11 - LP11.min())],
)
def test_load_targets_conversion_selector_converts_signed_image(selector, expected):
    Path("modes").mkdir()
    np.save("modes/lp11.npy", LP11)
    for source in ("modes/lp11.npy", "modes", "modes/*.npy"):
        with pytest.raises(LabError, match=f":{selector} for"):
            load_targets(source)
        assert load_images(f"{source}:{selector}")[0] == pytest.approx(expected / expected.max(), abs=1e-6)


@given(st.floats(1e-4, 0.1), st.integers(0, 99), st.sampled_from([0, 100]))
def test_load_targets_noise_around_zero_is_clipped_without_offset(sigma, seed, margin):
    image = np.pad(SPOT, margin)
    image += np.random.default_rng(seed).normal(0, sigma, image.shape)
    np.testing.assert_allclose(load_images(image)[0], image.clip(0) / image.max(), atol=1e-6)


def test_cli_signed_target_suggests_selector(run):
    np.save("lp11.npy", LP11)
    result = run_cli("solve", str(run), "lp11.npy")
    assert (result.exit_code, "lp11.npy:squared" in result.stderr) == (2, True)
    assert Lab(create_small_config()).preview(run, "lp11.npy:squared").target.min() == 0


def test_window_ambiguous_source_prompts_for_selector(user, monkeypatch):
    np.save("lp11.npy", LP11)
    np.save("spot.npy", SPOT)
    session = user.open_window(Lab(create_small_config())).session
    user.answers += [None, "Squared"]
    user.drop_files("lp11.npy", "spot.npy")
    assert [target.name for target in session.targets] == ["spot.npy"]
    user.drop_files("lp11.npy")
    assert "lp11.npy is signed" in user.questions[1]
    assert session.targets[1].image == pytest.approx(LP11**2 / (LP11**2).max(), abs=1e-6)

    stack = HYPERSTACK.repeat(3, axis=1)
    tifffile.imwrite("a.tif", stack, imagej=True)
    monkeypatch.setattr("PyQt6.QtWidgets.QInputDialog.getItem", lambda *arguments, editable: (arguments[3][8], True))
    user.answers.append("Channel2")
    user.drop_files("a.tif")
    assert np.array_equal(
        [target.image_stack.get_raw_image(target.index) for target in session.targets[2:]], stack[:, 8, 1]
    )


def test_load_targets_blank_gif_frame_is_skipped_by_name():
    first, *others = (Image.fromarray(np.uint8(255 * frame)) for frame in (SPOT, 0 * SPOT, 1 - SPOT))
    first.save("a.gif", save_all=True, append_images=others)
    loaded = load_targets("a.gif")
    assert [target.name for target in loaded.targets] == ["a.gif[0]", "a.gif[2]"]
    assert loaded.skipped == ["Skipped: The target a.gif[1] is blank: all its pixels are 0."]


def test_load_targets_directory_reports_omitted_entries():
    Path("set/more").mkdir(parents=True)
    np.save("set/spot.npy", SPOT)
    for name in ("logo.svg", "figure.pdf", "stack.h5", "notes.txt", "Thumbs.db"):
        Path("set", name).write_text("content")
    (message,) = load_targets("set").skipped
    assert message.startswith("Skipped: figure.pdf, logo.svg, more, stack.h5 in set.")
