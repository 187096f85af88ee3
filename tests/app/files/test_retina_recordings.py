"""A recording gives the same frames and spikes however it was saved."""

import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy import io, sparse

from app.errors import LabError
from app.files.retina.array_discovery import read_stimulus
from app.files.retina.recordings import read_recording
from tests.support.retina_fixtures import make_recording, save_deep_retina

STIMULUS, SPIKES, _ = CELLS = make_recording()


def save_matlab_73(name, **arrays):
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array.T, compression=1).attrs["MATLAB_class"] = np.bytes_("double")
    with Path(name).open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")


def save_hdf5(name, **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)


def save_matlab_7(name, **arrays):
    io.savemat(name, arrays, appendmat=False, do_compression=True)


def read_frames(*movies):
    return np.concatenate([block for movie in movies for block in movie.iter_blocks()])


SAVERS = {
    "a.npz": np.savez,
    "zipped.npz": np.savez_compressed,
    "é 1.MAT": save_matlab_7,
    "73.mat": save_matlab_73,
    "a.h5": save_hdf5,
}
LAYOUTS = {
    "as documented": (STIMULUS, SPIKES),
    "time last": (STIMULUS.transpose(1, 2, 0).copy(), SPIKES.T),
    "Fortran's order": (np.asfortranarray(STIMULUS, ">f8"), SPIKES.astype("f2").astype("f8")),
    "both": (np.asfortranarray(STIMULUS.transpose(1, 2, 0)), SPIKES),
    "channel axis and extra bin": (STIMULUS[..., None], np.vstack([SPIKES, [9, 9, 9]])),
}


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr("drivers.formats.arrays.BLOCK_BYTES", 20_000)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SAVERS)
def test_read_recording_any_format_and_layout_gives_same_arrays(name, layout):
    SAVERS[name](name, Stimulus=LAYOUTS[layout][0], spikes=LAYOUTS[layout][1], other=np.ones((2, 2)))
    recording = read_recording(Path(name))
    assert (recording.training.list_clip_starts()[-1], recording.held_out.frame_range, recording.value_range) == (
        966,
        range(1300, 1500),
        (0, 255),
    )
    assert np.array_equal(read_frames(recording.training, recording.held_out), np.vstack([STIMULUS, STIMULUS[1300:]]))
    assert np.array_equal(recording.training.spikes, SPIKES)
    assert np.array_equal(read_frames(read_stimulus(Path(name), (6, 8))), STIMULUS)


def test_read_recording_boolean_and_sparse_arrays_are_accepted():
    np.savez("one.npz", stimulus=STIMULUS > 127, spikes=SPIKES[:, 0] > 0)
    recording = read_recording(Path("one.npz"))
    assert (recording.value_range, recording.training.spikes.tolist()) == ((0, 1), (SPIKES[:, :1] > 0).tolist())
    save_matlab_7("sparse.mat", stimulus=STIMULUS, spikes=sparse.csc_array(SPIKES.astype(float)))
    assert np.array_equal(read_recording(Path("sparse.mat")).training.spikes, SPIKES)


@pytest.mark.parametrize("extra_bin", [False, True])
@pytest.mark.parametrize("keys", [("binned", "firing_rate_10ms"), ("firing_rate_10ms",)])
def test_read_recording_deep_retina_groups_define_split(extra_bin, keys):
    test = make_recording(400, seed=1)
    save_deep_retina("naturalscene.h5", CELLS, test, extra_bin, keys)
    recording = read_recording(Path("naturalscene.h5"))
    for movie, (stimulus, spikes, _) in ((recording.training, CELLS), (recording.held_out, test)):
        assert np.array_equal(read_frames(movie), stimulus)
        assert np.allclose(movie.spikes, spikes)


@pytest.mark.parametrize("name", ["zipped.npz", "a.h5", "é 1.MAT"])
def test_read_recording_large_stimulus_is_streamed(name, monkeypatch):
    monkeypatch.setattr("zipfile.ZipExtFile.MAX_SEEK_READ", 20_000)
    stimulus = np.zeros((1500, 50, 50))
    stimulus[:, -1, -1] = np.random.default_rng(0).integers(4, size=1500)
    SAVERS[name](name, stimulus=stimulus, spikes=SPIKES)
    tracemalloc.start()
    value_range, peak = read_recording(Path(name)).value_range, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert value_range == (0, 3)
    assert peak < stimulus.nbytes * 0.1


def test_read_recording_repeats_of_held_out_frames_are_excluded():
    trial = np.vstack([STIMULUS, np.zeros_like(STIMULUS[:150])])
    np.savez(
        "trials.npz", stimulus=np.tile(trial, (4, 1, 1)), spikes=np.tile(np.vstack([SPIKES, SPIKES[:150]]), (4, 1))
    )
    recording = read_recording(Path("trials.npz"))
    training_frames = {
        (start + frame) % 1650 for start in recording.training.list_clip_starts() for frame in range(200)
    }
    assert not training_frames & {frame % 1650 for frame in recording.held_out.frame_range if frame % 1650 < 1500}
    assert len(recording.training.list_clip_starts()) > 24


def test_read_recording_full_field_flicker_is_not_excluded():
    np.savez("a.npz", stimulus=make_recording(30_000, (1, 1))[0] > 127, spikes=np.tile(SPIKES, (20, 1)))
    assert read_recording(Path("a.npz")).training.is_excluded.sum() < 3100


def test_read_recording_outliers_do_not_set_value_range():
    np.savez("a.npz", stimulus=replace_values(STIMULUS, ([5, 1400], 0, 0), [65535, -1e6]), spikes=SPIKES)
    assert read_recording(Path("a.npz")).value_range == (0, 510)


def test_read_recording_longest_matching_axis_is_time():
    np.savez("a.npz", stimulus=np.random.default_rng(0).random((200, 1, 1500)), spikes=SPIKES[:, [0] * 200])
    assert read_recording(Path("a.npz")).training.cell_count == 200


def replace_values(array, index, value):
    (array := array.astype(float))[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"spikes": None, "counts": SPIKES}, "no `spikes`, only counts, stimulus"),
        ({"spikes": SPIKES[:-1]}, "one bin for each frame"),
        ({"spikes": SPIKES.repeat(3, 0)}, "repeat it"),
        ({"spikes": np.array([[0.1], None], object)}, "pickled objects"),
        ({"spikes": replace_values(SPIKES, (7, 1), -1)}, "negative values, first in bin 7 of cell 2"),
        ({"spikes": replace_values(SPIKES, (8, 0), np.nan)}, "NaN or infinite values, first in bin 8"),
        ({"spikes": SPIKES * 33.3}, "rates in Hz"),
        ({"spikes": (SPIKES > 2) * 100}, "rates in Hz"),
        ({"stimulus": np.tile(STIMULUS[:300], (5, 1, 1))}, "longer or varied trials"),
        ({"spikes": 0 * SPIKES}, "no cell spikes"),
        ({"spikes": np.zeros((1500, 1001), bool)}, "1,001 cells"),
        ({"stimulus": replace_values(STIMULUS, (1400, 2, 2), np.inf)}, "frame 1,400 of its stimulus"),
        ({"stimulus": 0 * STIMULUS + 9}, "blank: all its pixels are 9"),
        ({"stimulus": STIMULUS.reshape(1500, -1)}, r"must be grey frames, \(T, H, W\)"),
        ({"stimulus": STIMULUS[..., None].repeat(3, 3)}, "must be grey frames"),
        ({"stimulus": STIMULUS * 1j}, "complex128"),
        ({"stimulus": STIMULUS[:900], "spikes": SPIKES[:900]}, "900 frames, and training needs at least 1,200"),
    ],
)
def test_read_recording_invalid_arrays_name_cause(changes, message):
    arrays = {"stimulus": STIMULUS, "spikes": SPIKES} | changes
    np.savez("a.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(LabError, match=message):
        read_recording(Path("a.npz"))


@pytest.mark.parametrize("name", SAVERS)
def test_read_recording_truncated_file_names_file(name):
    SAVERS[name](name, stimulus=STIMULUS, spikes=SPIKES)
    content = Path(name).read_bytes()
    for size in (0, 100, len(content) // 2):
        Path(name).write_bytes(content[:size])
        with pytest.raises(LabError, match=f"Cannot read {name}"):
            read_recording(Path(name))


def test_read_recording_mismatched_groups_are_rejected():
    save_deep_retina("a.h5", CELLS, make_recording(400, cells=2))
    with pytest.raises(LabError, match=r"3 cells, but its test group .* 2 cells"):
        read_recording(Path("a.h5"))
