"""Loading a config: defaults, encodings, and the message for each invalid setting."""

import re
from pathlib import Path

import pytest

from app.config.schema import Config, iter_key_paths, load_config
from app.errors import LabError
from tests.support.paths import REPOSITORY_ROOT

DEVICES_PREFIX = "bench: {driver: devices, input_shape: [9, 9], panel: {preset: hamamatsu}, camera: {producer: a.cti}, "


def load_config_text(text, encoding="utf-8"):
    Path("c.yaml").write_bytes(text.encode(encoding))
    return load_config(Path("c.yaml"))


def test_shipped_config_equals_defaults():
    assert load_config(REPOSITORY_ROOT / "lab_config.yaml").model_dump() == Config().model_dump()


def test_config_keys_are_documented():
    pages = "".join((REPOSITORY_ROOT / "docs" / name).read_text("utf-8") for name in ("configuration.md", "devices.md"))
    assert {key[-1] for key in iter_key_paths(Config)} <= set(
        re.findall(r"\w+", " ".join(re.findall("`(.+?)`", pages)))
    )


def test_load_config_hardware_page_example_is_valid():
    (text,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY_ROOT / "docs/hardware.md").read_text("utf-8"), re.DOTALL)
    assert load_config_text(text).bench.laser.max_power_mw == 5


def test_load_config_preset_fills_only_omitted_keys():
    bench = load_config_text(
        "bench:\n driver: emulator\n preset: paper\n slm:\n camera: {frame_shape: [90, 120]}\ncontrol:"
    ).bench
    assert (bench.fiber.core_um, bench.slm.input_shape, bench.camera.frame_shape) == (50, (51, 51), (90, 120))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_config_windows_encodings_are_decoded(encoding):
    assert load_config_text("# 25 µm\r\ncontrol:\r\n  light_weight: 1e-2\r\n", encoding).control.light_weight == 0.01


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bensh: {}", "Unknown key bensh. Did you mean bench?"),
        ("control: {ruonds: 2}", "Unknown key control.ruonds. Did you mean control.rounds?"),
        ("rounds: 2", "Did you mean control.rounds or retina.rounds?"),
        ("bench: {driver: emulator, fiber: {core: 9}}", "bench.fiber.core. Did you mean bench.fiber.core_um?"),
        ("bench: {driver: emulator, plane: fourier}", "Did you mean bench.launch.plane?"),
        ("bench: {driver: emulator, matrix: {fille: a}}", "Did you mean bench.matrix.file?"),
        ("bench: {driver: function, fullscale: 9}", "Did you mean bench.full_scale?"),
        ("bench: {Driver: function}", "Unknown key bench.Driver. Did you mean bench.driver?"),
        ("bench: {driver: funktion}", "one of: devices, emulator, function"),
        (
            DEVICES_PREFIX + "slm: {driver: hdmi}}",
            "bench.slm.driver 'hdmi'. Set it to one of: screen, slmpy, slmpy-remote",
        ),
        (DEVICES_PREFIX + "slm: {driver: screen, moniter: 1}}", "bench.slm.moniter. Did you mean bench.slm.monitor?"),
        (DEVICES_PREFIX + "slm: {driver: screen, host: a}}", "belongs to bench.slm.driver: slmpy-remote"),
        (DEVICES_PREFIX + "macro_px: 8}", "Did you mean bench.panel.macro_px?"),
        (DEVICES_PREFIX + "laser: {resource: COM3}}", "bench.laser.max_power_mw is missing"),
        (DEVICES_PREFIX + "modulation: amplitude}", "Set panel.grating_px"),
        (DEVICES_PREFIX + "phase_curve: [0, 3, 2]}", "rising radians"),
        (DEVICES_PREFIX.replace("hamamatsu", "pluto") + "}", "presets: holoeye-pluto"),
        (DEVICES_PREFIX.replace("hamamatsu", "hamamatsu, macro_px: 200") + "}", "1800 × 1800 pixels"),
        (DEVICES_PREFIX.replace("hamamatsu", "hamamatsu, wavelengths: {532: {grey_2pi: 99}}") + "}", "to one of 532"),
        ("bench: {function: 'a:b'}", "bench.driver is missing"),
        ("bench:", "bench must hold"),
        ("bench: {driver: function, function: rig.py}", "module:function"),
        ("bench: {driver: emulator, fiber: {core_um: 500}}", "outside 3 to 8,000"),
        ("control: {rounds: many}", "control.rounds is 'many'"),
        ("control: {goal: true}", "control: goal cannot be true or false"),
        ("control: {goal: .nan}", "control.goal is nan"),
        ("control: {rounds: 1, rounds: 2}", "duplicate key"),
        ("control: {1: 2}", "Unknown key control.1"),
        ("", "is empty"),
        ("bench: {driver: emulator, full_scale: 9}", "belongs to bench.driver: function"),
        ("- 1", "the file must hold"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        pytest.param("#" * 200_000, "too large", id="huge"),
    ],
)
def test_load_config_invalid_setting_names_cause(text, message):
    with pytest.raises(LabError, match=re.escape(message)):
        load_config_text(text)


@pytest.mark.parametrize("serial", ["0123456", "12E345", "0x1F", "1_000", "2.10", "2024-01-02", "40012345"])
def test_load_config_numeric_serial_keeps_spelling(serial):
    assert (
        load_config_text(DEVICES_PREFIX.replace("a.cti", f"a.cti, serial: {serial}") + "}").bench.camera.serial
        == serial
    )
