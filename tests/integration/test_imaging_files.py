"""`fiberpilot image` on saved arrays: reconstruction quality, input formats and input validation."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import loadmat, savemat
from scipy.linalg import hadamard
from scipy.ndimage import gaussian_filter

from app.errors import LabError
from app.files.formats.frames import open_frames
from app.files.formats.signals import read_signal
from app.lab import Lab
from models.inverse.imaging import split_held_out
from tests.support.cli_runner import run_cli
from tests.support.imaging_fixtures import compute_correlation, make_point_sample, make_speckle, simulate_signal

SHAPE = (14, 18)
PATTERNS, POINTS = (
    np.rint(1000 * make_speckle(90, (32, 32))[:, :14, :18]).astype(np.uint16),
    make_point_sample(SHAPE, 4),
)
SIGNAL = simulate_signal(PATTERNS, POINTS)
VALUES = [0.25, 1.5, -0.0625, 12.0]


def save_inputs(patterns=PATTERNS, signal=SIGNAL):
    np.save("P.npy", patterns)
    np.save("Y.npy", signal)
    return "image", "--patterns", "P.npy", "--signal", "Y.npy", "--out"


def test_image_command_writes_mean_and_variance_and_requires_overwrite_flag():
    result = run_cli(*save_inputs(), "out.npz", "--json")
    assert (result.exit_code, json.loads(result.stdout)["emulated"]) == (0, False)
    with np.load("out.npz") as arrays:
        mean, std = arrays["mean"], arrays["variance"] ** 0.5
    assert np.abs(mean - POINTS).max() < 0.1
    assert (np.abs(mean - POINTS) < 1.96 * std).mean() > 0.95
    assert 1e-4 < std.min() < std.max() < 0.2
    assert run_cli(*save_inputs(), "out.npz").exit_code == 0
    assert "--overwrite" in run_cli(*save_inputs(), "out.npz", "--method", "ridge").stderr
    for name in ("out.MAT", "out.png"):
        assert run_cli(*save_inputs(), name, "--method", "fista").exit_code == 0
    assert compute_correlation(loadmat("out.MAT")["mean"], POINTS) > 0.99


@settings(max_examples=5)
@given(st.sampled_from([1e-12, -1, 1e9]), st.sampled_from([1e-6, 1e4]), st.floats(-1e3, 1e3))
def test_image_gain_and_offset_change_only_scale(gain, counts, offset):
    result = Lab().image(counts * (PATTERNS + 100.0), gain * (SIGNAL + offset * SIGNAL.std()))
    assert np.abs(result.mean * counts / gain - POINTS).max() < 0.1
    assert 1e-4 < np.sqrt(result.variance).min() * counts / abs(gain) < 0.05


def test_image_default_method_recovers_smooth_and_absorbing_samples():
    blob = gaussian_filter(POINTS, 2)
    for sample in (blob / blob.max(), 1 - POINTS):
        assert compute_correlation(Lab().image(PATTERNS, simulate_signal(PATTERNS, sample)).mean, sample) > 0.9


@pytest.mark.parametrize("sign", [1, -1])
def test_image_many_points_of_either_sign_are_recovered(sign):
    patterns, sample = np.random.default_rng(0).normal(size=(120, 26, 26)), sign * make_point_sample((26, 26), 14)
    assert compute_correlation(Lab().image(patterns, simulate_signal(patterns, sample)).mean, sample) > 0.99


def test_image_noiseless_signal_keeps_positive_variance():
    assert Lab().image(PATTERNS, simulate_signal(PATTERNS, POINTS, 0)).variance.min() > 1e-9


def test_image_background_method_separates_points_from_halo():
    halo = 0.3 * np.exp(-(np.linspace(-1, 1, SHAPE[0])[:, None] ** 2) - np.linspace(-1, 1, SHAPE[1]) ** 2)
    signal = simulate_signal(PATTERNS, POINTS + halo)
    separated = Lab().image(PATTERNS, signal, method="background")
    assert compute_correlation(separated.mean, POINTS) > max(
        0.97, compute_correlation(Lab().image(PATTERNS, signal, method="fista").mean, POINTS)
    )
    assert compute_correlation(separated.pictures.background, halo) > 0.9


def test_image_constant_total_patterns_infer_level_from_mean_signal():
    patterns = make_speckle(90, SHAPE)
    absorbing_result = Lab().image(patterns, simulate_signal(patterns, 1 - POINTS))
    assert np.abs(absorbing_result.mean - (1 - POINTS)).max() < 0.1
    offset = Lab().image(patterns, simulate_signal(patterns, POINTS) + 50)
    assert np.abs(offset.mean - POINTS).max() < 0.1
    assert "may be off by 0.2" in offset.warnings[0]


def test_image_hadamard_flat_pattern_is_neither_held_out_nor_dropped():
    patterns, sample = hadamard(64).reshape(-1, 8, 8), 0.3 + gaussian_filter(make_point_sample((8, 8), 3), 1)
    patterns = np.roll(patterns, int(split_held_out(torch.arange(64))[0][0]), 0)
    result = Lab().image(patterns, simulate_signal(patterns, sample, 1e-3))
    assert np.abs(result.mean - sample).max() < 0.03


def test_image_pure_noise_with_few_patterns_does_not_converge():
    noise = np.random.default_rng(0).normal(size=(12, 25))
    assert not any(Lab().image(PATTERNS[:25], signal, method="fista").converged for signal in noise)


def test_image_unilluminated_pixels_have_high_variance():
    patterns = PATTERNS * (np.arange(SHAPE[1]) < 12)
    std = np.sqrt(Lab().image(patterns, simulate_signal(patterns, POINTS)).variance)
    assert std[:, 13:].min() > 0.3 > 10 * np.median(std[:, :11])


def test_image_large_frames_are_cropped_and_binned_below_grain_size():
    patterns, sample = np.zeros((60, 150, 200), np.float32), np.zeros((150, 200))
    patterns[:, 20:130, 70:180], sample[60, 100] = make_speckle(60, (110, 110), 16), 1
    result = Lab().image(patterns, simulate_signal(patterns, sample := gaussian_filter(sample, 4)))
    assert (result.bin_px, result.mean.shape) == (2, (150, 200))
    assert compute_correlation(result.mean, sample) > 0.95
    assert result.variance[0, 0] == result.variance.max()


def test_image_more_patterns_than_pixels_averages_noise():
    patterns, sample = make_speckle(4000, (16, 16))[:, :10, :10], make_point_sample((10, 10), 3)
    result = Lab().image(patterns, simulate_signal(patterns, sample, 0.5))
    assert (result.noise, compute_correlation(result.mean, sample) > 0.99) == (
        pytest.approx(0.5 / 1.25**0.5, rel=0.1),
        True,
    )


def test_image_excludes_outliers_and_reports_lag():
    signal = SIGNAL.copy()
    signal[[7, 40]] += 10 * SIGNAL.std()
    result = Lab().image(PATTERNS, signal)
    assert compute_correlation(result.mean, POINTS) > 0.99
    assert "left out, at index 7, 40" in result.warnings[0]
    lagged_result = run_cli(*save_inputs(signal=np.roll(SIGNAL, 1)), "out.npz")
    assert (lagged_result.exit_code, Path("out.npz").exists()) == (3, True)
    assert "the pattern 1 before" in lagged_result.stdout


@pytest.mark.parametrize(
    ("patterns", "signal", "output_path", "message"),
    [
        (PATTERNS, SIGNAL[1:], "o.npz", "90 patterns and 89 readings"),
        (PATTERNS[:10], SIGNAL[:10], "o.npz", "an image needs 20"),
        (PATTERNS.reshape(90, -1), SIGNAL, "o.npz", "should be (frames, height, width)"),
        (SIGNAL, PATTERNS, "o.npz", "one number for each pattern"),
        (PATTERNS, np.where(np.arange(90) == 5, np.nan, SIGNAL), "o.npz", "NaN or infinite at index 5"),
        (np.where(np.arange(90)[:, None, None] == 8, np.inf, PATTERNS), SIGNAL, "o.npz", "frame 8 holds NaN"),
        (PATTERNS * 1j, SIGNAL, "o.npz", "not real numbers"),
        (PATTERNS, SIGNAL.astype(object), "o.npz", "pickled"),
        (PATTERNS, SIGNAL * 0 + 3, "o.npz", "the same for every pattern"),
        (PATTERNS[[0] * 90], SIGNAL, "o.npz", "patterns are all the same"),
        (PATTERNS, SIGNAL, "o.txt", "ends in .npz"),
        (PATTERNS, SIGNAL, "P.npy/o.npz", "not a writable directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_image_command_invalid_input_exits_2_with_cause(patterns, signal, output_path, message):
    result = run_cli(*save_inputs(patterns, signal), output_path)
    assert (result.exit_code, result.stdout, Path(output_path).exists()) == (2, "", False)
    assert message in result.stderr


def test_image_output_overlapping_input_raises():
    np.savez("both.npz", patterns=PATTERNS, signal=SIGNAL)
    with pytest.raises(LabError, match="is also read"):
        Lab().image("both.npz", "both.npz", "both.npz", overwrite=True)
    with pytest.raises(LabError, match="is also read"):
        Lab().image(".", "both.npz", "frame.png")
    with pytest.raises(LabError, match="is also read"):
        Lab().image("both.npz:patterns", "both.npz:signal", "both.npz", overwrite=True)


def test_open_frames_supported_formats_return_same_patterns():
    np.savez("a.npz", Patterns=PATTERNS, dark=PATTERNS[0])
    np.save("b.npy", np.asfortranarray(PATTERNS.astype(">f8")))
    savemat("c.mat", {"P": PATTERNS.transpose(1, 2, 0), "gain": 2})
    savemat("d.mat", {"P": PATTERNS})
    tifffile.imwrite("e.TIF", PATTERNS)
    with h5py.File("f.h5", "w") as file:
        file["run/speckle"] = PATTERNS
    Path("g é").mkdir()
    for index, frame in enumerate(PATTERNS):
        Image.fromarray(frame).save(f"g é/frame {index}.png")
    for name in ("a.npz", "b.npy", "c.mat", "d.mat", "e.TIF", "f.h5", "g é"):
        assert np.array_equal(open_frames(Path(name), "patterns", 90).read_all(lambda: None, 1), PATTERNS), name


@pytest.mark.parametrize(
    "text",
    [
        "0.25\n1.5\n-0.0625\n12",
        "\ufeffsignal\r\n0.25\r\n1.5\r\n-6.25E-2\r\n12\r\n\r\n",
        "0,25\n1,5\n-0,0625\n12\n",
        "Power (W)\n0,25\n1,5\n-0,0625\n12,0\n",
        "Power, W\n0,25\n1,5\n-0,0625\n12,0\n",
        "Reading,Voltage\n0,0.25\n1,1.5\n2,-0.0625\n3,12",
        "Wavelength 633\n0.25\n1.5\n-0.0625\n12",
        "# t signal power\n0 0.25 1\n1 1.5 1\n2 -0.0625 1\n3 12 1",
        "0.25, 1.5, -0.0625, 12",
        "# taken today\n0 0.25\n1 1.5\n2 -0.0625\n3 12",
        ",0\n0,0.25\n1,1.5\n2,-0.0625\n3,12.0\n",
        "Time;Power (W);Laser\n10:00;0,25;1\n10:01;1,5;1\n10:02;-0,0625;1\n10:03;12;1\n",
        "signal,note\n0.25,ok\n1.5,ok\n-0.0625,dim\n12,ok\n",
    ],
)
def test_read_signal_text_variants_return_same_values(text):
    Path("y.csv").write_bytes(text.encode())
    assert read_signal(Path("y.csv")).tolist() == VALUES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"1.5\n2.5\noverflow\n3.5", "line 3"),
        (b"nan\n1.5\n2.5\n3.5", "NaN"),
        (b"12,345\n11,045\n13,200", "decimal mark or a thousands"),
        (b"5,1.5\n3,2.5\n4,3.5", "several columns"),
        (b"t,laser_power,pmt\n0,1,2\n1,1,3\n2,1,5", "several columns"),
        (b"", "no rows"),
        (b"time,power" + b"".join(b"\n%d.5," % n for n in range(20)), "increases like an index"),
    ],
)
def test_read_signal_ambiguous_or_invalid_text_raises(data, message):
    Path("y.csv").write_bytes(data)
    with pytest.raises(LabError, match=message):
        read_signal(Path("y.csv"))
