"""The emulator's measured fiber reproduces a transmission matrix from each file format."""

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from drivers.emulator.fiber.measured_matrix import MeasuredFiber
from drivers.emulator.settings import EmulatedCameraSettings, MatrixSettings
from drivers.types import BenchError
from tests.support.recording_fixtures import create_two_polarisation_arrays


def generate_complex(*shape):
    return np.random.default_rng(sum(shape)).normal(size=(*shape, 2)) @ [1, 1j]


TM, MODES_IN, MODES_OUT = generate_complex(3, 5, 5), generate_complex(5, 16), generate_complex(5, 81)
PIXELS = MODES_OUT.conj().T @ TM @ MODES_IN
PANEL = generate_complex(4, 4).astype(np.complex64)


def create_fiber(settings, **camera):
    return MeasuredFiber(settings, 1, EmulatedCameraSettings(**camera))


def save_v73(name, arrays):
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, array in arrays.items():
            file[key] = (
                np.rec.fromarrays([array.T.real, array.T.imag], names=["real", "imag"])
                if np.iscomplexobj(array)
                else array.T
            )


def assert_field_matches(fiber, matrix, frame=0, order="C"):
    field, expected = fiber.compute_field(PANEL, frame).ravel(order), matrix @ PANEL.ravel(order)
    np.testing.assert_allclose(field / np.linalg.norm(field), expected / np.linalg.norm(expected), atol=1e-5)


@pytest.mark.parametrize("save", [lambda name, a: np.savez(name, **a), savemat, save_v73], ids=["npz", "mat", "v73"])
@pytest.mark.parametrize(
    "arrays",
    [
        {"T": PIXELS[0], "wavelength": generate_complex(1, 1).real},
        {"tm": TM, "modes_in": MODES_IN, "modes_out": MODES_OUT},
    ],
)
def test_measured_fiber_any_format_and_basis_gives_same_field(save, arrays, request):
    name = "fiber é.npz" if "npz" in request.node.name else "fiber é.MAT"
    save(name, arrays)
    fiber = create_fiber(MatrixSettings(file=name))
    assert (fiber.input_shape, fiber.frame_shape) == ((4, 4), (9, 9))
    assert_field_matches(fiber, PIXELS[0])


def test_measured_fiber_series_advances_and_stops_at_end():
    np.save("series.npy", PIXELS)
    fiber = create_fiber(MatrixSettings(file="series.npy", step=1, frames_per_step=10))
    for frame, step in ((9, 1), (10, 2), (500, 2)):
        assert_field_matches(fiber, PIXELS[step], frame)


def test_measured_fiber_rectangular_column_major_grid_matches_matrix():
    np.save("m.npy", PIXELS[0, :80])
    fiber = create_fiber(MatrixSettings(file="m.npy", frame_shape=(8, 10), order="columns"))
    assert_field_matches(fiber, PIXELS[0, :80], order="F")


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        ({"a": PIXELS[0], "b": PIXELS[1]}, {}, "set matrix.key .* a, b"),
        ({"tm": PIXELS[0]}, {"key": "T"}, "no T, only tm"),
        ({"tm": PIXELS[0].real}, {}, "is real"),
        ({"tm": PIXELS[0] * np.nan}, {}, "NaN"),
        ({"tm": PIXELS[0, :80]}, {}, "matrix.frame_shape to a grid of 80"),
        ({"tm": PIXELS}, {"step": 3}, "from 0 to 2"),
        ({"tm": generate_complex(81, 16, 4)}, {}, "Put the steps first"),
        ({"tm": TM, "modes_in": MODES_IN[:4]}, {}, "modes_in .* 5 modes"),
        ({"tm": TM, "modes_in": MODES_IN}, {"input_polarisation": 1}, "one input polarisation"),
        ({"tm": np.array([print])}, {}, "Cannot read"),
    ],
)
def test_measured_fiber_invalid_matrix_names_cause(arrays, settings, message):
    np.savez("m.npz", **arrays)
    with pytest.raises(BenchError, match=message):
        create_fiber(MatrixSettings(file="m.npz", **settings))


def test_measured_fiber_there_and_back_series_reverses_at_end():
    series = np.exp(1j * np.arange(3))[:, None, None] * np.ones((64, PANEL.size))
    np.save("series.npy", series)
    settings = MatrixSettings(file="series.npy", frames_per_step=1, there_and_back=True, input_shape=PANEL.shape)
    fiber = create_fiber(settings)
    first, fiber.bend = fiber.compute_field(PANEL, 0)[0, 0], 1
    assert [round(np.angle(fiber.compute_field(PANEL, frame)[0, 0] / first)) for frame in range(5)] == [1, 2, 1, 0, 1]


@pytest.mark.parametrize("input_polarisation", [0, 1])
@pytest.mark.parametrize("layout", ["vectorial", "blocks"])
def test_measured_fiber_two_polarisations_pass_through_analyser(layout, input_polarisation):
    arrays, expected = create_two_polarisation_arrays(layout)
    np.savez("m.npz", **arrays)
    settings = MatrixSettings(file="m.npz", input_polarisation=input_polarisation)
    first, second = np.square(np.abs(expected[..., input_polarisation, :] @ PANEL.ravel()))
    leaky_first, leaky_second = first + second / 10, second + first / 10
    frames = {True: leaky_first, False: first + second, "splitter": np.hstack([leaky_first, leaky_second])}
    for polariser, frame in frames.items():
        actual = create_fiber(settings, polariser=polariser, extinction_ratio=10).compute_intensity(PANEL, 0)
        np.testing.assert_allclose(actual / actual.sum(), frame / frame.sum(), atol=1e-6)
