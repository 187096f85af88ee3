"""Saving a config keeps its other values, its comments, its encoding and its line endings."""

import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from app.config.round_trip import ARCHIVE_HEADER
from app.config.schema import MAX_CONFIG_BYTES, load_config, read_yaml
from app.config.writer import set_dotted_keys, write_bench_section, write_config_values
from app.errors import LabError
from tests.support.paths import REPOSITORY_ROOT

CONFIG_PATH, BACKUP_PATH = Path("c.yaml"), Path("c.yaml.bak")
SHIPPED_CONFIG = (REPOSITORY_ROOT / "lab_config.yaml").read_text("utf-8")
EMULATOR = {"driver": "emulator"}
DEVICES = {
    "driver": "devices",
    "input_shape": [26, 26],
    "panel": {"preset": "hamamatsu"},
    "camera": {"producer": r"C:\Program Files\µ.cti"},
}
DEVICES_CONFIG = r"""# our rig
bench:
  driver: devices
  input_shape: [26, 26]   # rows, columns
  phase_curve: [0, 5.5]   # took all night
  panel:
    preset: hamamatsu

  camera: {producer: 'C:\Program Files\µ.cti', bits: 12}
  # on the left
  shutter:
    resource: COM3  # blue cable

# next
control: {rounds: 2}
"""


def save_bench(text, bench):
    """Write `text` unless it is None, save `bench` into that file, and return the file's new text."""
    if text is not None:
        CONFIG_PATH.write_bytes(text.encode())
    write_bench_section(CONFIG_PATH, bench)
    assert read_yaml(CONFIG_PATH)["bench"] in (bench, json.loads(json.dumps(bench)))  # JSON has only string keys
    return CONFIG_PATH.read_bytes().decode()


def parse_bench(text):
    return YAML(typ="safe", pure=True).load(text)["bench"]


def test_set_dotted_keys_returns_updated_copy():
    tree = {"a": None, "b": {"list": [1], "532": {"x": 1}}}
    result = set_dotted_keys(tree, {"a.grey_2pi": 1, "b.532.x": 2, "c.632.8.lut": "f"})
    assert result == {"a": {"grey_2pi": 1}, "b": {"list": [1], "532": {"x": 2}}, "c": {632.8: {"lut": "f"}}}
    result["b"]["list"].clear()
    assert tree == {"a": None, "b": {"list": [1], "532": {"x": 1}}}
    with pytest.raises(LabError, match=r"list is \[1\] and not a section"):
        set_dotted_keys(tree, {"b.list.x": 1})


def test_write_bench_new_file_has_header_and_block_layout():
    panel = {"wavelength_nm": 532, "wavelengths": {532.0: {"phase_curve": [step / 7 for step in range(17)]}}}
    header, *lines = save_bench(None, DEVICES | {"panel": DEVICES["panel"] | panel}).splitlines()
    assert header.startswith("# ")
    assert lines[:4] == ["bench:", "  driver: devices", "  input_shape: [26, 26]", "  panel:"]
    assert {"      532:", r"    producer: C:\Program Files\µ.cti"} < set(lines)
    assert sum("phase_curve: [" in line and line.endswith("]") for line in lines) == 1
    assert not BACKUP_PATH.exists()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_write_bench_changed_keys_keeps_comments_and_line_endings(newline):
    changes = {"input_shape": [8, 26], "settle_s": 1e-5, "laser.resource": "COM4", "laser.max_power_mw": 5}
    bench = set_dotted_keys(parse_bench(DEVICES_CONFIG), changes)
    del bench["shutter"], bench["camera"]["bits"]
    lines = save_bench(DEVICES_CONFIG.replace("\n", newline), bench).split(newline)
    assert lines[:3] + lines[-4:] == [
        "# our rig",
        "bench:",
        "  driver: devices",
        "",
        "# next",
        "control: {rounds: 2}",
        "",
    ]
    assert "  phase_curve: [0, 5.5]   # took all night" in lines
    assert all(any(comment in line for line in lines) for comment in ("rows, columns", "on the left", "blue cable"))
    assert not {"\r", "\n"} & set("".join(lines))


def test_write_bench_shipped_config_changes_only_edited_values():
    bench = set_dotted_keys(parse_bench(SHIPPED_CONFIG), {"seed": 1234, "launch.offset_um": [1, 0]})
    expected = SHIPPED_CONFIG.replace("seed: 0   ", "seed: 1234").replace("[1.0, -0.7]", "[1, 0]     ")
    assert save_bench(SHIPPED_CONFIG, bench) == expected


@pytest.mark.parametrize(
    "text",
    [
        "bench:\n  driver: emulator\n  phase_curve:  # a\n    - 0  # b\n    # c\n    - 4\n",
        "bench:\n  driver: emulator\n  phase_curve: [0,  # a\n    # b\n    4]  # c\n",
        "bench: {seed: 1,  # a\n  driver: emulator, phase_curve: [0,  # b\n    4],  # c\n  lag_frames: 1}",
    ],
)
def test_write_bench_replaced_list_keeps_comments(text):
    saved_text = save_bench(text, EMULATOR | {"phase_curve": [0, 3, 6]})
    assert all(f"# {comment}" in saved_text for comment in "abc")


@pytest.mark.parametrize(
    "text",
    [
        "{driver: emulator, slm: {\n# a\n bits: 8}}",
        "{seed: 1, driver: emulator, lag_frames: 1}",
        "{\n\tdriver: emulator,\n\tseed: 1\n}",
        "{\n  driver: emulator,  # a\n  seed: 1}",
    ],
)
def test_write_bench_flow_mapping_keeps_comments(text):
    assert save_bench(f"bench: {text}", EMULATOR | {"settle_s": 1}).count("# a") == text.count("# a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-16-be"])
def test_write_bench_symlink_keeps_link_mode_and_encoding(encoding):
    text, target_path = "\ufeff" * ("16" in encoding) + "bench:\n  driver: emulator # µ\n  seed: 1\n", Path("real.yaml")
    target_path.write_bytes(text.encode(encoding))
    target_path.chmod(0o640)
    mode = target_path.stat().st_mode
    try:
        CONFIG_PATH.symlink_to(target_path)
    except OSError:
        pytest.skip("this account cannot make links")
    write_bench_section(CONFIG_PATH, EMULATOR | {"seed": 2})
    assert (CONFIG_PATH.is_symlink(), target_path.stat().st_mode) == (True, mode)
    assert target_path.read_bytes() == text.replace("1", "2").encode(encoding)
    assert BACKUP_PATH.read_bytes() == text.encode(encoding)


def test_write_bench_equal_settings_writes_nothing():
    assert (
        save_bench(DEVICES_CONFIG, set_dotted_keys(parse_bench(DEVICES_CONFIG), {"phase_curve": [0.0, 5.5]}))
        == DEVICES_CONFIG
    )
    assert list(Path().iterdir()) == [CONFIG_PATH]


def test_write_bench_true_differs_from_1():
    assert "seed: 1" in save_bench("bench: {driver: emulator, seed: true}", EMULATOR | {"seed": 1})


def test_write_bench_other_driver_archives_each_section_once():
    section = DEVICES_CONFIG[DEVICES_CONFIG.index("bench:") : DEVICES_CONFIG.index("\n# next")]
    archive = "".join(f"# {line}".rstrip() + "\n" for line in section.splitlines())
    expected = DEVICES_CONFIG.replace(section, f"bench:\n  driver: emulator\n\n{ARCHIVE_HEADER}\n{archive}")
    assert save_bench(DEVICES_CONFIG, EMULATOR) == expected
    texts = [save_bench(None, bench) for bench in (parse_bench(DEVICES_CONFIG), EMULATOR) * 3]
    assert texts[2:4] == texts[4:]
    assert (texts[-1].count(ARCHIVE_HEADER), archive in texts[-1]) == (3, True)  # one is `section` without comments
    save_bench(None, DEVICES | {"phase_curve": [0, 6.1]})
    assert all(curve in save_bench(None, EMULATOR) for curve in ("[0, 5.5]", "[0, 6.1]"))


def test_write_bench_flow_document_appends_archive():
    text = save_bench("{bench: {driver: emulator, seed: 7}}", DEVICES)
    assert text.endswith(f"{ARCHIVE_HEADER}\n# bench: {{driver: emulator, seed: 7}}\n")


def test_write_bench_json_file_archives_to_separate_file():
    CONFIG_PATH.write_text(json.dumps({"bench": parse_bench(DEVICES_CONFIG)}, indent=2))
    for bench in (EMULATOR, parse_bench(DEVICES_CONFIG), EMULATOR):
        assert json.loads(save_bench(None, bench)) == {"bench": bench}
    assert Path("c.yaml.earlier").read_text("utf-8").count("phase_curve: [0, 5.5]") == 1


def test_write_values_quoted_wavelength_updates_existing_key():
    panel = {"preset": "hamamatsu", "wavelength_nm": 532, "wavelengths": {532: {}}}
    CONFIG_PATH.write_text(json.dumps({"bench": DEVICES | {"panel": panel}}))
    write_config_values(CONFIG_PATH, {"bench.panel.wavelengths.532.phase_curve": (0, 6)})
    assert json.loads(CONFIG_PATH.read_text())["bench"]["panel"]["wavelengths"] == {"532": {"phase_curve": [0, 6]}}


@pytest.mark.parametrize(
    "text", ["", "# a", "---\n# a\n...\n", "null # a", "{}", "bench: # a", "bench: {}", "bench: oops", "model:\n# a\n"]
)
def test_write_bench_missing_section_is_added(text):
    assert ("# a" in save_bench(text, DEVICES)) == ("# a" in text)
    assert load_config(CONFIG_PATH).bench.driver == "devices"


@pytest.mark.parametrize(
    "serial",
    [
        "COM3",
        r"\\lab\a b",
        "µ 光",
        "it's",
        "USB0::0x1313::INSTR",
        "0123",
        "1e5",
        "@py",
        "yes",
        "a: b # c",
        " a",
        "null",
        "2024-01-02",
        "~",
        "a\tb\x85",
    ],
)
def test_write_bench_string_value_reads_back_unchanged(serial):
    for text in (None, DEVICES_CONFIG):
        save_bench(text, set_dotted_keys(DEVICES, {"camera.serial": serial}))
        assert load_config(CONFIG_PATH).bench.camera.serial == serial


def test_write_values_unquoted_numeric_serial_keeps_spelling_and_comment():
    CONFIG_PATH.write_text(
        DEVICES_CONFIG.replace("{producer", "\n    serial: 0123456  # label\n    producer").replace(", bits: 12}", ""),
        "utf-8",
    )
    write_config_values(CONFIG_PATH, {"bench.lag_frames": 1})
    assert load_config(CONFIG_PATH).bench.camera.serial == "0123456"
    assert "serial: '0123456' # label" in CONFIG_PATH.read_text("utf-8")


def test_write_bench_alias_and_merged_key_are_overridden():
    text = "control: {rounds: &n 2}\nbench:\n  <<: {driver: emulator, lag_frames: 1}\n  seed: *n\n"
    save_bench(text, EMULATOR | {"lag_frames": 0, "seed": 3})
    assert read_yaml(CONFIG_PATH)["control"] == {"rounds": 2}


@pytest.mark.parametrize(
    ("data", "bench", "message"),
    [
        (b"bench: {driver: emulator}", EMULATOR | {"sed": 1}, "Did you mean bench.seed"),
        (b"bench: [", EMULATOR, "not valid YAML"),
        (b"# 25 \x00m", EMULATOR, "not valid YAML"),
        (b"- a list", EMULATOR, "not a config"),
        (b"bench: &shared {driver: emulator, seed: 2}\nretina: *shared", EMULATOR, "anchors"),
        (b"bench: {driver: emulator, <<: {seed: 2}}", EMULATOR, "merged keys"),
        pytest.param(b"#" * MAX_CONFIG_BYTES, EMULATOR, "would exceed", id="full"),
    ],
)
def test_write_bench_error_leaves_file_unchanged(data, bench, message):
    CONFIG_PATH.write_bytes(data)
    with pytest.raises(LabError, match=message):
        write_bench_section(CONFIG_PATH, bench)
    assert (CONFIG_PATH.read_bytes(), list(Path().iterdir())) == (data, [CONFIG_PATH])


def create_section_strategy(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


TEXT = st.text("aZ01e.µ光😀 \\/:#,'\"[]{}&*-?@\t\n", min_size=1, max_size=8)
CURVE = st.integers(2, 12).map(lambda count: [6.1 * step / (count - 1) for step in range(count)])
SHARED = {"phase_curve": st.none() | CURVE, "settle_s": st.floats(0, 10)}
EMULATOR_BENCHES = create_section_strategy(
    {"driver": st.just("emulator")},
    camera=st.none()
    | create_section_strategy(polariser=st.booleans(), offset_px=st.lists(st.floats(-1, 1), min_size=2, max_size=2)),
    matrix=st.none() | create_section_strategy({"file": TEXT}, key=TEXT),
    **SHARED,
)
WAVELENGTHS = create_section_strategy({532.0: create_section_strategy(phase_curve=CURVE)}).map(
    lambda wavelengths: wavelengths | {632.8: {}} if wavelengths[532.0] else wavelengths
)
DEVICE_BENCHES = create_section_strategy(
    {
        "driver": st.just("devices"),
        "input_shape": st.lists(st.integers(2, 192), min_size=2, max_size=2),
        "panel": create_section_strategy(
            {"preset": st.just("hamamatsu"), "wavelength_nm": st.just(532)}, wavelengths=WAVELENGTHS
        ),
        "camera": create_section_strategy({"producer": TEXT}, serial=st.none() | TEXT),
    },
    shutter=st.none() | create_section_strategy({"resource": st.sampled_from(["COM3", "ASRL4::INSTR"])}, backend=TEXT),
    settle_s=SHARED["settle_s"],
)
STYLES = ["block", "wide", "mixed", "flow", "json", "indented json"]


def dump_in_style(tree, style):
    if "json" in style:
        return json.dumps(tree, indent=2 if "indented" in style else None, ensure_ascii=False)
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = {"mixed": None, "flow": True}.get(style, False), 10_000
    if style == "wide":
        yaml.indent(mapping=4, sequence=6, offset=4)
    yaml.dump(tree, stream)
    return stream.getvalue()


@settings(max_examples=40)
@given(
    st.tuples(EMULATOR_BENCHES, EMULATOR_BENCHES)
    | st.tuples(DEVICE_BENCHES, DEVICE_BENCHES)
    | st.tuples(EMULATOR_BENCHES | DEVICE_BENCHES, EMULATOR_BENCHES | DEVICE_BENCHES),
    st.sampled_from(STYLES),
    st.sampled_from(["\n", "\r\n", "  # note\n", "\n\n# note\n"]),
)
def test_write_bench_any_style_keeps_other_sections_and_comments(benches, style, line_end):
    old, new = benches
    tree = {"actor": {"steps": 1}, "bench": old, "control": {"rounds": 2}}
    text = dump_in_style(tree, style)
    if "#" not in line_end or "\\n" not in repr(old):  # a comment would corrupt a multi-line string
        text = text.replace("\n", line_end)
    saved_text = save_bench(text, new)
    assert read_yaml(CONFIG_PATH) | {"bench": old} == tree
    assert saved_text.count("\n# note") >= text.count("\n# note") or old["driver"] != new["driver"]
    assert "\r" not in text or "\n" not in saved_text.replace("\r\n", "")
