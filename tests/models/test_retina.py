"""The emulated retina, its stimulus movies, and the networks of the paper's Table 3."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from app.files.retina.clip_store import ClipStore
from app.files.retina.movie_stream import Movie
from app.files.retina.synthetic_movies import load_images, make_movies
from app.procedures.retina.dataset import iter_movie_clips
from drivers.emulator.retina import PEAK_HZ, EmulatedRetina
from models.core.compute import ComputeContext, ignore_progress
from models.retina import baselines, metrics
from models.retina.clips import CLIP_BIN_COUNT, CLIP_FRAME_COUNT, HISTORY_FRAME_COUNT, join_clips, resample_frames
from models.retina.layers import NETWORK_PRESETS, MovieStatistics, apply_causal_filters
from models.retina.proxy import RetinaProxy
from models.retina.subspace import LinearCodes
from models.retina.trainer import ClipTrainer, compute_poisson_nll
from models.retina.vae import FrameReducer, RetinaActor, RetinaNetworks, RetinaVAE
from tests.support.compute_devices import DEVICES, SynchronizationCounter
from tests.support.retina_fixtures import make_recording

SIDES = st.tuples(st.integers(1, 30), st.integers(1, 30))


def read_frames(movie):
    return np.concatenate(list(movie.iter_blocks()))


@pytest.fixture(scope="module")
def retina_and_clips():
    movie = make_movies(
        load_images([], lambda: None)[0], EmulatedRetina.shape, 30 * CLIP_FRAME_COUNT, CLIP_FRAME_COUNT, 5
    ).training
    clips = read_frames(movie).reshape(-1, CLIP_FRAME_COUNT, 50, 50) / np.float32(255)
    return EmulatedRetina(5, clips), clips


@pytest.fixture
def make_trainer():
    def make(stimulus, spikes, device="cpu"):
        movie = Movie("", stimulus.shape[1:], range(len(stimulus)), lambda start, stop: [stimulus], spikes)
        store = stack.enter_context(ClipStore.open_temporary(Path(), movie.shape, movie.cell_count))
        for clips in iter_movie_clips(movie, (0, 255), movie.shape):
            store.add_clips(*clips)
        return ClipTrainer(store, NETWORK_PRESETS["quick"], ComputeContext.from_names(device), [0], ignore_progress)

    with ExitStack() as stack:
        yield make


def make_statistics(shape, cells=9):
    pixels = shape[0] * shape[1]
    return MovieStatistics(
        shape, torch.full([pixels], 0.5), torch.ones(1, 1) / 25, torch.ones(cells) / 9, torch.ones(cells)
    )


def test_emulated_retina_rates_are_physiological_and_poisson(retina_and_clips):
    retina, clips = retina_and_clips
    spikes, rates = retina.present_movies(clips)[0], retina.compute_rates(clips)
    rates_hz = 100 * rates.reshape(-1, 9)
    assert spikes.shape == (30, CLIP_BIN_COUNT, 9)
    assert 2.9 < rates_hz.mean(0).min() < rates_hz.mean(0).max() < 10.1
    assert np.median(rates_hz) < 3 < 60 < rates_hz.max() <= PEAK_HZ
    assert np.square(spikes - rates).mean() == pytest.approx(rates.mean(), rel=0.1)  # Poisson


def test_emulated_retina_rates_depend_on_last_40_frames(retina_and_clips):
    retina, clips = retina_and_clips
    changed = clips[:4].copy()
    changed[:, 100] = 1 - changed[:, 100]
    frames = HISTORY_FRAME_COUNT + np.flatnonzero(
        np.abs(retina.compute_rates(changed) - retina.compute_rates(clips[:4])).max((0, 2)) > 1e-7
    )
    assert 100 <= frames.min() < frames.max() < 140


def test_emulated_retina_fine_grating_responds_to_both_reversals(retina_and_clips):
    """A linear cell would be excited by one and inhibited by the other."""
    retina, stripes = retina_and_clips[0], np.sign(np.sin(np.arange(50) * np.pi / 3 + 0.5)) * np.ones((50, 1))
    movies = (
        0.5
        + 0.4
        * np.sign(np.arange(CLIP_FRAME_COUNT) - 99.5)[:, None, None]
        * np.stack([stripes, -stripes, 0 * stripes])[:, None]
    )
    forward, reverse, grey = retina.compute_rates(movies.astype("f4")).max(1)
    assert np.median(np.minimum(forward, reverse) / grey) > 5


def test_synthetic_movies_held_out_uses_disjoint_image_regions():
    ramp = np.tile(np.linspace(0, 1, 40), (30, 1))
    movies = make_movies(load_images([ramp], lambda: None)[0], (50, 50), 3000, 900, 1)
    learned, held_out = read_frames(movies.training), read_frames(movies.held_out)
    assert (learned.shape, held_out.shape) == ((3000, 50, 50), (900, 50, 50))
    assert learned.max() <= held_out.min()
    assert np.array_equal(np.concatenate(list(movies.training.read_blocks(100, 200))), learned[100:200])
    steps = np.abs(np.diff(learned.mean((1, 2))))
    assert (steps > 10).sum() > 30 < ((steps > 0) & (steps < 2)).sum()  # jumps, and drift


@given(SIDES, SIDES)
def test_resample_frames_preserves_mean(old, new):
    frames = np.random.default_rng(0).random((2, *old), "f4")
    assert np.allclose(resample_frames(frames, new).mean((1, 2)), frames.mean((1, 2)), atol=1e-5)
    assert np.allclose(resample_frames(resample_frames(frames, (2 * old[0], 3 * old[1])), old), frames, atol=1e-5)


@given(st.integers(0, 300), st.integers(CLIP_FRAME_COUNT, 900), st.integers(1, 500))
def test_join_clips_restores_movie_and_bin_alignment(start, count, block):
    times = np.arange(start + count, dtype="f4")

    def read(first, stop):
        return (times[index : min(index + block, stop), None, None] for index in range(first, stop, block))

    movie = Movie("", (1, 1), range(start, start + count), read, times[:, None])
    frames, spikes = map(np.concatenate, zip(*iter_movie_clips(movie, (0, 2048), (1, 1)), strict=True))
    assert np.array_equal(
        2048 * join_clips(frames).ravel(), times[start:][: count - (count - HISTORY_FRAME_COUNT) % CLIP_BIN_COUNT]
    )
    assert np.array_equal(2048 * frames[:, HISTORY_FRAME_COUNT:, 0], spikes)


def test_metrics_with_silent_cell_match_numpy():
    _, spikes, rates = make_recording(600)
    spikes[:, 2] = 0
    summed = metrics.compute_moments(rates.reshape(4, -1, 3), spikes.reshape(4, -1, 3))
    expected = [np.corrcoef(rates[:, cell], spikes[:, cell])[0, 1] for cell in (0, 1)]
    assert np.allclose(metrics.compute_cell_correlations(summed), [*expected, np.nan], equal_nan=True)
    assert metrics.compute_mean_correlation(summed) == pytest.approx(np.mean(expected))
    log_rates, counts = torch.tensor(rates).log(), torch.tensor(spikes).double()
    loss = float(torch.nn.functional.poisson_nll_loss(log_rates, counts))
    assert (
        metrics.compute_mean_poisson_loss(summed)
        == pytest.approx(loss)
        == float(compute_poisson_nll(log_rates, counts).mean())
    )


def test_causal_filter_matches_convolution():
    signal, taps = (np.random.default_rng(0).normal(size=size) for size in (90, 40))
    filtered = apply_causal_filters(torch.tensor(signal).view(1, 1, -1, 1), torch.tensor(taps)[None])
    assert np.allclose(filtered.ravel(), np.convolve(signal, taps, "valid"))


def test_paper_preset_matches_table_3_sizes():
    def list_weight_shapes(module):
        return [tuple(weight.shape) for weight in module.parameters() if weight.ndim > 1]

    model = RetinaNetworks(make_statistics((50, 50)), NETWORK_PRESETS["paper"], 15, False)
    actor = FrameReducer(make_statistics((50, 50)), NETWORK_PRESETS["paper"], 9, False)
    down, up = [(64, 1, 3, 3), (32, 64, 3, 3), (16, 32, 3, 3)], [(32, 16, 3, 3), (64, 32, 3, 3), (1, 64, 3, 3)]
    readout = [(4, 21, 21), (4, 40), (4, 4, 15, 15), (9, 4 * 16 * 16)]
    assert list_weight_shapes(model) == [*down, (30, 16 * 12 * 12), (16 * 12 * 12, 15), *up, *readout]
    assert list_weight_shapes(actor) == [*down, (9, 16 * 12 * 12), (16 * 12 * 12, 9), *up]
    with torch.no_grad():
        assert model(actor(torch.rand(1, 41, 50, 50))).shape == (1, 2, 9)


@given(SIDES, st.booleans())
def test_networks_any_frame_shape_are_causal(shape, bypass):
    torch.manual_seed(0)
    model = RetinaNetworks(make_statistics(shape, 2), NETWORK_PRESETS["quick"], 15, bypass)
    actor = FrameReducer(make_statistics(shape), NETWORK_PRESETS["quick"], 4, bypass)
    movies = torch.rand(1, 44, *shape).repeat(2, 1, 1, 1)
    movies[1, 42:] = 0
    with torch.no_grad():
        for weight in [*model.parameters(), *actor.parameters()]:
            weight += 0.05 * torch.randn_like(weight)
        rates = model(reduced := actor(movies))
    assert (reduced.shape, rates.shape) == (movies.shape, (2, 5, 2))
    assert torch.allclose(rates[0, :3], rates[1, :3], atol=1e-4)


def test_baselines_match_reference_implementations(make_trainer):
    from sklearn.decomposition import PCA

    stimulus, spikes, _ = make_recording(1200, (6, 6))
    stimulus = (stimulus.cumsum(2).cumsum(1) / np.arange(1, 7) / np.arange(1, 7)[:, None]).astype("f4")
    trainer = make_trainer(stimulus, spikes)
    movies, subspaces = next(trainer.iter_batches(trainer.original_indices))[0], LinearCodes(trainer, ignore_progress)
    blocks = torch.nn.functional.avg_pool2d(movies, 3).repeat_interleave(3, 2).repeat_interleave(3, 3)
    assert torch.allclose(baselines.create_block_average(trainer, 4)(movies), blocks, atol=1e-5)
    oracle = PCA(4).fit(frames := movies.reshape(-1, 36).numpy())
    expected = oracle.inverse_transform(oracle.transform(frames)).clip(0, 1)
    assert np.allclose(
        baselines.create_pca_projection(trainer, 4, subspaces)(movies).reshape(-1, 36), expected, atol=1e-3
    )
    with torch.no_grad():
        assert np.allclose(FrameReducer.from_pca(trainer, 4, subspaces)(movies).reshape(-1, 36), expected, atol=3e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_actor_each_device_preserves_receptive_field_signal(device, make_trainer):
    stimulus, spikes, _ = make_recording(5000, cells=1)
    with torch.device("meta"):  # exposes tensors that are created without a device
        trainer = make_trainer(stimulus, spikes, device)
        model = RetinaVAE(trainer, 15, subspaces := LinearCodes(trainer, ignore_progress))
        actor, targets = RetinaActor(model, 1), torch.arange(len(trainer.clips), device="cpu")
        model.fit(8, ignore_progress)
        actor.fit(model, targets, 3, ignore_progress)
        with torch.no_grad():
            reduced_movies = (
                actor.reducer.decoder(actor.compute_inputs(model, targets[:3], ignore_progress)),
                baselines.create_pca_projection(trainer, 1, subspaces)(next(trainer.iter_batches([0, 1, 2]))[0]),
            )
            actor_movie, pca_movie = (join_clips(movies.cpu().numpy()) for movies in reduced_movies)
    observed = np.einsum("thw,t->hw", stimulus[:-5] - 127.5, spikes[5:, 0])
    correlations = [
        np.corrcoef(*((values[:500] * observed).sum((1, 2)) for values in (stimulus, movie)))[0, 1]
        for movie in (actor_movie, pca_movie)
    ]
    assert correlations[0] > 0.9 > 0.5 > correlations[1]


@pytest.mark.parametrize("device", DEVICES)
def test_proxy_rectified_cell_outperforms_linear_model(device, make_trainer):
    stimulus, spikes, rates = make_recording(9000, (8, 8), cells=1, rectified=True)
    with torch.device("meta"):
        trainer = make_trainer(stimulus[:8000], spikes[:8000], device)
        proxy = RetinaProxy.from_training(trainer, 200, ignore_progress)
        movies = trainer.to_tensor(stimulus[None, 8000:] / np.float32(255))
        mixed, ln = (values.cpu().numpy() for values in (proxy(movies), proxy.predict_components(movies)[1]))
    actual, linear, best = (
        metrics.compute_mean_correlation(metrics.compute_moments(values, spikes[None, 8039:]))
        for values in (mixed, ln, rates[None, 8039:])
    )
    assert actual > 0.85 * best > linear


def test_training_more_steps_adds_no_device_synchronization(make_trainer):
    trainer = make_trainer(*make_recording(1200, (4, 4))[:2])

    def count_synchronizations(steps):
        model = RetinaVAE(trainer, 4, LinearCodes(trainer, ignore_progress))
        with SynchronizationCounter() as observed:
            model.fit(steps, ignore_progress)
            RetinaActor(model, 1).fit(model, torch.arange(7), steps, ignore_progress)
        return observed.counts

    assert count_synchronizations(1) == count_synchronizations(2)
