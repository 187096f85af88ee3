"""Procedures must work with only the `Bench` or `SpikingSystem` interface, so none reads emulator ground truth."""

import numpy as np
import pytest

from app.lab import Lab
from app.procedures.events import Monitor, Progress
from app.procedures.retina.dataset import ProxySystem, SpikingSystem
from app.services import bench_factory, bench_manager, imaging, retina
from drivers.bench.base import Bench
from drivers.emulator.devices import EmulatedBench
from models.retina.metrics import TrialAverage
from tests.support.retina_fixtures import make_quick_retina_lab, make_recording
from tests.support.simulated_bench import create_small_config, generate_spot_targets


def restrict_to_interface(target, interface):
    """Return a proxy of `target` that has only the public members that `interface` declares."""
    names = {name for name in (*vars(interface), *interface.__annotations__) if not name.startswith("_")}

    def forward_member(name):
        return property(lambda _: getattr(target, name), lambda _, value: setattr(target, name, value))

    return type(f"Only{interface.__name__}", (), {"__slots__": ()} | {name: forward_member(name) for name in names})()


def test_fiber_and_imaging_procedures_with_only_bench_interface_succeed(monkeypatch):
    emulator = EmulatedBench((config := create_small_config()).bench)
    monkeypatch.setattr(bench_manager, "open_bench", lambda *_: restrict_to_interface(emulator, Bench))
    with Lab(config) as lab:
        assert not any(hasattr(lab.bench, name) for name in ("fiber", "camera", "slm", "core", "known_matrix"))
        assert lab.calibrate("run", 240).converged
        assert lab.control("run", generate_spot_targets(2), rounds=1).measured_correlation > 0.9
        assert lab.focus("run", 13, 13).measured_enhancement > 20
        assert lab.verify("run").fiber == "unchanged"
        with monkeypatch.context() as patch:  # The imaging service, not a procedure, inserts the emulated sample.
            for module in (bench_factory, imaging):
                patch.setattr(module, "as_emulator", lambda _: emulator)
            assert lab.measure_sample("run", 100).true_correlation > 0.8
        emulator.set_bend(0.7)
        assert lab.recover("run").outcome == "learned"
        assert lab.hold("run", generate_spot_targets(1)[0], cycles=3).converged


def test_retina_procedure_with_only_spiking_interface_succeeds(monkeypatch):
    create_recording = retina.create_emulated_recording

    def create_restricted_recording(*arguments):
        movies, system, warnings = create_recording(*arguments)
        return movies, restrict_to_interface(system, SpikingSystem), warnings

    monkeypatch.setattr(retina, "create_emulated_recording", create_restricted_recording)
    result = make_quick_retina_lab(minutes=0.2, model_steps=1, actor_steps=1, rounds=1, cold_start=False).retina("run")
    assert 0.3 < result.ceiling < 0.65
    reduced = Lab.open("run").retina().reduced()
    spike_counts = reduced.rates * result.trial_count
    assert np.allclose(spike_counts, np.rint(spike_counts), atol=1e-4)  # Noise-free rates would not be integers.


def test_retina_round_selection_with_shuffled_spikes_picks_intact_round(monkeypatch):
    """The cells' rates follow the stimulus in every round, but their spikes only in the second."""
    state, present_movies = {"is_shuffled": False}, ProxySystem.present_movies

    def present_movies_shuffled(self, *arguments):
        spikes = present_movies(self, *arguments)
        return np.random.default_rng(0).permutation(spikes, axis=2) if state["is_shuffled"] else spikes

    def handle_event(event):
        if isinstance(event, Progress) and event.stage.startswith("Round"):
            state["is_shuffled"] = not event.stage.startswith("Round 2")

    monkeypatch.setattr(ProxySystem, "present_movies", present_movies_shuffled)
    stimulus, spikes, _ = make_recording()
    np.savez("cells.npz", stimulus=stimulus, spikes=spikes)
    lab = make_quick_retina_lab(model_steps=3, actor_steps=1, rounds=3)
    result = lab.retina("run", recording="cells.npz", monitor=Monitor(handle_event))
    assert result.round == 2
    first, second, third = (round_result.validation_correlation for round_result in result.rounds)
    assert second > 2 * max(abs(first), abs(third))


def test_trial_average_of_poisson_spikes_estimates_noise_free_correlation():
    random = np.random.default_rng(0)
    rates = random.exponential(1, (40, 500, 2)) * [0.05, 0.3]
    spikes, trials = random.poisson(rates), random.poisson(rates, (20, *rates.shape))
    expected = [np.corrcoef(rates[..., cell].ravel(), spikes[..., cell].ravel())[0, 1] for cell in (0, 1)]
    average = TrialAverage.from_trials(np.split(trials, [7], axis=1))
    assert average.reliability == pytest.approx([1 / 2, 6 / 7], abs=0.02)
    assert average.compute_correlations(spikes) == pytest.approx(expected, abs=0.02)
