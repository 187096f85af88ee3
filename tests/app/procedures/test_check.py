"""The `check` command detects each emulated fault, and writes the measured settings to the config."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from app.config.schema import Config, load_config
from app.config.writer import write_config_values
from app.errors import LabError
from app.lab import Lab
from models.fiber.diagnostics.phase_response import estimate_phases, matches_phases
from tests.support.cli_runner import run_cli
from tests.support.simulated_bench import FULL_SCALE, SimulatedBench, create_faulty_config, generate_spot_targets

FAULTS = [
    ("lag", {"camera": {"late_frames": 1}}),
    ("lag", {"camera": {"late_frames": 3, "photons_per_s": 1e7}}),
    ("lag", {"camera": {"late_frames": 10}}),
    ("lag", {"slm": {"response_s": 0.05}}),
    ("stroke", {"slm": {"stroke": 0.8}}),
    ("stroke", {"slm": {"stroke": 2}}),
    ("stroke", {"slm": {"gamma": 1.4}}),
    ("saturation", {"camera": {"exposure_s": 0.1}}),
    ("saturation", {"camera": {"photons_per_s": 1e11}}),
    ("dark", {"camera": {"exposure_s": 5e-5}}),
    ("dark", {"camera": {"photons_per_s": 0}}),
    ("unmodulated", {"slm": {"unmodulated": 0.25}}),
    ("unmodulated", {"slm": {"unmodulated": 1}}),
    ("drift", {"fiber": {"drift_time_s": 20}}),
    ("drift", {"fiber": {"drift_time_s": 0.02}}),
]
HEALTHY = [
    {},
    {"slm": {"unmodulated": 0.05}, "launch": {"plane": "fourier", "laser_noise": 0.05}},
    {"camera": {"full_well_e": 500, "hot_pixels": 0.01, "buffered_frames": 2}},
    {"camera": {"frame_shape": [60, 90], "span": 2}},
    {"slm": {"modulation": "amplitude"}},
]
UNSTEADY = {"camera": {"jitter_px": 0.5}, "launch": {"laser_noise": 0.1}, "slm": {"flicker": 0.04}}


def add_hot_pixel_and_offset(frames):
    frames[:, 12, 13] = FULL_SCALE
    return frames + 300


def get_finding_codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize(("code", "fault"), FAULTS, ids=str)
def test_check_single_fault_gives_only_its_finding(code, fault):
    assert [get_finding_codes(Lab(create_faulty_config(seed, **fault)).check()) for seed in range(100, 105)] == [
        [code]
    ] * 5


@pytest.mark.parametrize("bench", HEALTHY, ids=str)
def test_check_healthy_bench_gives_no_findings_or_settings(bench):
    results = [Lab(create_faulty_config(seed, **bench)).check() for seed in range(100, 105)]
    assert [(result.findings, result.settings) for result in results] == [([], {})] * 5


def test_check_missing_polariser_gives_note_and_raises_frame_estimates():
    labs = [Lab(create_faulty_config(camera={"polariser": polariser})) for polariser in (True, False, "splitter")]
    single, double, split = (lab.check() for lab in labs)
    assert [(result.findings, result.channels) for result in (single, double, split)] == [([], 1), ([], 2), ([], 1)]
    assert single.notes == split.notes == []
    assert "no polariser" in double.notes[0]
    assert "1.65 times the frames" in double.notes[0]
    assert double.planned_frames > 1.4 * single.planned_frames
    assert labs[1].estimate("run").frames == double.planned_frames


def test_check_background_in_core_is_not_reported_as_channels():
    rig = SimulatedBench()
    background = 0.6 * rig.light(np.random.default_rng(0).uniform(0, 2 * np.pi, (200, 14, 14))).mean(0)
    rig.fault = lambda frames: frames + background
    result = rig.lab(lambda masks: rig.measure(masks)).check()
    assert (get_finding_codes(result), result.channels) == (["background"], 1)


@pytest.mark.parametrize("seed", range(100, 103))
def test_check_unsteady_bench_reports_each_source_and_no_other_fault(seed):
    result = Lab(create_faulty_config(seed, **UNSTEADY)).check()
    assert (get_finding_codes(result), result.settings, result.pointing_rad) == (["unsteady"], {}, 0)
    assert (result.laser_noise, result.jitter_px, result.flicker) == pytest.approx((0.1, 0.5, 0.04), rel=0.45)
    assert all(word in result.findings[0].message for word in ("laser", "jitters", "flickers"))
    assert result.stroke_rad == pytest.approx(2 * np.pi, rel=0.05)


def test_check_pointing_jitter_is_not_reported_as_flicker_or_drift():
    result = Lab(create_faulty_config(launch={"pointing_jitter_deg": 0.4})).check()
    assert (get_finding_codes(result), result.flicker) == (["unsteady"], 0)
    assert result.pointing_rad == pytest.approx(2 * np.pi / 0.532 * 6 * np.radians(0.4), rel=0.35)


def test_check_unsteady_bench_still_reports_lag_and_stroke():
    faults = {"camera": {"jitter_px": 0.5, "late_frames": 1}, "slm": {"flicker": 0.04, "stroke": 0.8}}
    result = Lab(create_faulty_config(**UNSTEADY | faults)).check()
    assert get_finding_codes(result) == ["lag", "unsteady", "stroke"]


def test_check_emulator_measurements_match_ground_truth():
    faults = {"slm": {"stroke": 0.9, "gamma": 1.2, "unmodulated": 0.04, "crosstalk": 0}, "fiber": {"drift_time_s": 40}}
    lab = Lab(Config(bench={"driver": "emulator", "seed": 3} | faults))
    result = lab.check(plan=400, watch_s=15)
    assert result.frames == lab.bench.camera.frame_count > 15 / 0.05
    assert (result.core.row, result.core.column) == pytest.approx((25.1, 23.6), abs=1)
    assert result.core.radius_px == pytest.approx(25 / 1.15, rel=0.1)
    assert result.grain_px == pytest.approx(0.514 * 0.532 / 0.22 * 50 / (1.15 * 25), rel=0.1)
    assert result.modes == pytest.approx(269, rel=0.15)
    assert result.dark_level == pytest.approx(0.02 * 4095, abs=1)
    assert result.phase_curve == pytest.approx(2 * np.pi * 0.9 * (np.linspace(0, 255, 17) / 256) ** 1.2, abs=0.08)
    assert result.unmodulated == pytest.approx(0.04, abs=0.012)
    assert result.decorrelation_s == pytest.approx(40, rel=0.15)
    assert result.planned_correlation == pytest.approx(np.exp(-0.25), abs=0.06)


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        (None, {}),
        (None, {"fault": add_hot_pixel_and_offset}),
        ("lag", {"lag": 1}),
        ("lag", {"blend": 0.3}),
        ("stroke", {"response": lambda masks: 0.8 * masks}),
        ("saturation", {"mean": 50_000}),
        ("dark", {"mean": 10}),
    ],
)
@pytest.mark.parametrize("takes_exposure", [True, False])
def test_check_function_bench_reports_fault(code, fault, takes_exposure):
    rig = SimulatedBench()
    vars(rig).update(fault)
    result = rig.lab(None if takes_exposure else lambda masks: rig.measure(masks)).check()
    assert get_finding_codes(result) == ([code] if code else [])
    assert (result.frames, result.emulated) == (len(rig.masks), False)
    assert max(rig.exposures) == 1


@pytest.mark.parametrize("failure_frame", range(110, 250, 20))
def test_check_light_loss_reports_dark(failure_frame):
    rig = SimulatedBench()
    rig.fault = lambda frames: frames * (len(rig.masks) < failure_frame)
    assert get_finding_codes(rig.lab(bench={"batch": 1}).check()) == ["dark"]


def test_check_function_bench_exposure_is_reduced_then_restored():
    rig = SimulatedBench(mean=1e6)
    lab = rig.lab()
    assert lab.check(apply=True).settings["bench.exposure"] < 0.05
    rig.mean = 300
    assert (get_finding_codes(result := lab.check()), result.settings) == (["dark"], {"bench.exposure": 1})


def test_check_intermittent_lag_reports_lag():
    rig = SimulatedBench()

    def measure(masks):
        rig.lag = int(len(rig.masks) % 17 == 8)
        return rig.measure(masks)

    assert get_finding_codes(rig.lab(measure, {"batch": 1}).check()) == ["lag"]


@pytest.mark.parametrize(
    "fault",
    [
        {"slm": {"response_s": 0.05}},
        {"camera": {"exposure_s": 0.1}},
        {"camera": {"exposure_s": 5e-5}},
        {"lag_frames": 2},
    ],
)
def test_check_applied_settings_remove_fault(fault):
    lab = Lab(create_faulty_config(**fault))
    assert lab.check(apply=True).applied
    second_result = lab.check()
    assert (second_result.findings, second_result.settings) == ([], {})


def test_check_excessive_settle_time_is_shortened_without_finding():
    result = Lab(create_faulty_config(slm={"response_s": 0.01}, settle_s=0.3)).check()
    assert not result.findings
    assert 0.04 < result.settings["bench.settle_s"] < 0.12


def test_cli_check_apply_on_faulty_bench_reaches_goal():
    config, fault = Path("lab_config.yaml"), "fiber: {core_um: 12}\n  slm: {input_shape: [14, 14], stroke: 0.8}\n"
    fault += "  camera: {frame_shape: [26, 26], late_frames: 1}"
    np.save("spots.npy", generate_spot_targets(10))
    config.write_text(text := f"# our bench\nbench:\n  driver: emulator  # for now\n  seed: 11\n  {fault}\n")
    output = run_cli("check", "--json")
    assert (output.exit_code, config.read_text()) == (0, text)
    assert set(json.loads(output.stdout)["findings"][0]) == {"code", "message", "advice"}
    assert "Applied: bench." in run_cli("check", "--apply").stdout
    assert set(text.splitlines()) < set(config.read_text().splitlines())
    assert json.loads(run_cli("check", "--json").stdout)["findings"] == []
    assert json.loads(run_cli("calibrate", "run", "--json").stdout)["corrections"] == []
    result = json.loads(run_cli("control", "run", "spots.npy", "--rounds", "1", "--json").stdout)
    assert result["measured_correlation"] >= 0.97


@pytest.mark.parametrize(("newline", "indent"), [("\n", "  "), ("\r\n", "    ")])
def test_write_config_values_changes_only_specified_keys(newline, indent):
    lines = ["# 25 µm", "bench:", "\tdriver: 'emulator'", "\tcamera:", "\t\texposure_s: 0.1   # by eye", "", "# next"]
    lines += ["control:", "\tgoal: null  # none", ""]
    path = Path("c.yaml")
    path.write_bytes(before := newline.join(lines).replace("\t", indent).encode())
    write_config_values(path, {"bench.camera.exposure_s": 0.02, "bench.phase_curve": [0.0, 5.0]})
    lines[4] = "\t\texposure_s: 0.02  # by eye"
    lines.insert(5, "\tphase_curve: [0.0, 5.0]")
    assert path.read_bytes() == newline.join(lines).replace("\t", indent).encode()
    assert Path("c.yaml.bak").read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_write_config_values_preserves_comments(encoding):
    text = "# top\n---\nbench:\n  driver: emulator\n  phase_curve:{}\n\n"
    text += "# next\ncontrol: {{ # in\n  rounds: 2}}\n...\n# end"
    Path("c.yaml").write_text(text.format("\n  - 0\n  - 4"), encoding)
    write_config_values(Path("c.yaml"), {"bench.phase_curve": [0, 5]})
    assert all(part in Path("c.yaml").read_text(encoding) for part in ("# top", "[0, 5]", "# next", "# in", "# end"))


def test_write_config_values_anchored_value_is_rejected():
    Path("c.yaml").write_text(text := "bench: {driver: emulator, camera: &shared {bits: 8}, slm: *shared}")
    with pytest.raises(LabError, match=r"yourself: bench\.camera\.bits: 10"):
        write_config_values(Path("c.yaml"), {"bench.camera.bits": 10})
    assert Path("c.yaml").read_text() == text


@pytest.mark.parametrize(
    "text",
    [
        "bench:\n  driver: emulator\n  camera:\n  seed: 1",
        "control:\n  rounds: 2",
        "control: {rounds: 2}",
        '{"bench": {"driver": "emulator", "camera": null}}',
    ],
)
def test_write_config_values_missing_sections_are_created(text):
    Path("c.yaml").write_text(text)
    write_config_values(Path("c.yaml"), {"bench.camera.exposure_s": 5e-5})
    assert load_config(Path("c.yaml")).bench.camera.exposure_s == 5e-5


@given(st.floats(0.6, 3), st.floats(0.8, 1.4), st.integers(0, 99))
def test_estimate_phases_two_beam_sweep_recovers_curve(stroke, gamma, seed):
    rng = np.random.default_rng(seed)
    reference, swept = rng.normal(size=(2, 300, 2)) @ [1, 1j]
    phases = 2 * np.pi * stroke * np.linspace(0, 1, 17) ** gamma
    frames = torch.from_numpy(np.abs(reference + 0.6 * np.exp(-1j * np.r_[phases, phases[::-1]])[:, None] * swept) ** 2)
    assert estimate_phases(frames + 0.02 * torch.from_numpy(rng.normal(size=frames.shape))) == pytest.approx(
        phases, abs=0.1
    )
    assert matches_phases(frames[:17], phases, 0)
    assert stroke < 1 or not matches_phases(frames[:17], 0.8 * phases, 0)  # another ellipse fits a short arc
