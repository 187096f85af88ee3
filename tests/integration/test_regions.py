"""Targets, foci and samples on a frame with two illuminated regions."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from app.files.formats.hdf5 import read_arrays
from app.files.layout import Layout
from app.files.target_sources.placement import TargetRenderer
from app.files.targets import load_targets
from app.procedures.projection.resumption import compute_digest
from app.services.bench_factory import create_emulated_sample, get_nominal_properties
from fiberpilot import Config, Lab, LabError, Monitor
from tests.support.cli_runner import run_cli
from tests.support.simulated_bench import create_faulty_config, generate_spot_targets

SPLITTER_CONFIG = create_faulty_config(camera={"polariser": "splitter"})
GRAIN_PX = 0.514 * 0.532 / 0.22 * 26 / (1.15 * 12)


@pytest.fixture(scope="module")
def splitter_matrix():
    with Lab(SPLITTER_CONFIG) as lab:
        return lab.bench.compute_true_matrix().reshape(197, -1).T


@pytest.fixture
def lab(splitter_matrix):
    """A Lab with a splitter, whose true matrix is imported in the directory `run`."""
    with Lab(SPLITTER_CONFIG) as lab:
        lab.import_matrix("run", splitter_matrix, frame_shape=(26, 52))
        yield lab


def compute_left_fractions(frames):
    return frames[..., :26].sum((1, 2)) / frames.sum((1, 2))


def test_control_splitter_sends_each_target_to_its_region(lab):
    target = load_targets(generate_spot_targets(1)).targets[0]
    targets = [target, *(replace(target, layout=Layout(region=region)) for region in (2, "each"))]
    result = lab.control("run", targets, rounds=1)
    assert result.measured_correlation > 0.95
    left_peaks, right_peaks = lab.measure_frames(result.masks).reshape(3, 26, 2, 26).max((1, 3)).T
    assert left_peaks / (left_peaks + right_peaks) == pytest.approx([1, 0, 0.5], abs=0.2)
    first, second, both = (reloaded.image for reloaded in load_targets("run").targets)
    np.testing.assert_allclose([second, both], [first, first], atol=0.2)

    preview = lab.preview("run", targets[1])
    np.testing.assert_allclose(preview.regions, [(13.1, 11.6, 10.5), (13.1, 37.6, 10.5)], atol=0.6)
    assert (preview.core, preview.grain_px) == (preview.regions[1], pytest.approx(GRAIN_PX, rel=0.1))
    assert lab.focus("run", 13, 38).core == pytest.approx(preview.regions[1], abs=0.3)


def test_solve_region_option_selects_region_or_names_error(lab):
    assert run_cli("solve", "run", "spots:1", "--region", "2").exit_code == 0
    assert (
        compute_left_fractions(read_arrays(lab.open("run").run.directory / "step-002/targets.h5", "targets")["targets"])
        == 0
    )
    errors = {
        "3": "2 lit regions",
        "0": "number from 1",
        "all": "or each",
        "each --placement frame": "placement 'core'",
    }
    for options, message in errors.items():
        assert message in run_cli("solve", "run", "spots:1", "--region", *options.split()).output


def test_target_renderer_enlarged_target_leaves_other_region_dark():
    target = replace(load_targets("spots:7").targets[0], layout=Layout(scale=2, across=1))
    frames = TargetRenderer([target], (26, 52), [(12.5, 12.5, 12), (12.5, 38.5, 12)]).render_batch([0])
    assert compute_left_fractions(frames) == pytest.approx(1)
    with pytest.raises(LabError, match="only one lit region"):
        TargetRenderer([replace(target, layout=Layout(region=2))], (26, 26), [(12.5, 12.5, 12)])


def test_compute_digest_implicit_and_explicit_default_layout_match_stored_digest():
    target, config = load_targets(np.eye(8)).targets[0], Config()
    settings = config.model_dump_json(include={"control", "model", "actor"}, exclude={"control": {"rounds", "goal"}})
    stack, layout = target.image_stack, "{'scale': 1.0, 'angle_deg': 0.0, 'down': 0.0, 'across': 0.0, 'invert': False}"
    description = f"{settings}(8, 8) picture {stack.get_bounding_radius(False)} {layout}"
    expected = hashlib.sha256(description.encode() + stack.get_raw_image(0).tobytes()).hexdigest()
    assert compute_digest([target], config, Monitor()) == expected
    assert compute_digest([replace(target, layout=Layout(scale=1, down=0))], config, Monitor()) == expected
    assert compute_digest([replace(target, layout=Layout(region=2))], config, Monitor()) != expected


def test_emulated_sample_appears_in_both_splitter_images():
    with Lab(SPLITTER_CONFIG) as lab:
        left, right = np.hsplit(sample := create_emulated_sample(SPLITTER_CONFIG, lab.bench, "chart")[1], 2)
        assert sample.shape == get_nominal_properties(SPLITTER_CONFIG)[1] == (26, 52)
        np.testing.assert_array_equal(left, right)
        assert (left * lab.bench.compute_envelope()).sum() > 0.8 * left.sum() > 0


def test_focus_without_polariser_expects_strongest_polarisation_only():
    with Lab(create_faulty_config(camera={"polariser": False})) as lab:
        lab.import_matrix("run", lab.bench.compute_true_channels()[:, :2].reshape(197, 2, -1).transpose(1, 2, 0))
        focus = lab.focus("run", 13, 12)
    assert 0.5 < focus.theoretical_enhancement / (np.pi / 4 * focus.lit_inputs) < 0.8
    assert 0.6 < focus.measured_enhancement / focus.theoretical_enhancement < 1.3  # as for one channel
