"""Camera behaviour from public reports and XML files: byte order, lost triggers, ignored writes and leftover state."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
from pydantic import ValidationError

from drivers.camera.settings import GenICamSettings
from drivers.types import BenchError
from tests.support.fakes.camera import FakeDevice, create_enum, create_formula, create_node

SPECKLE_12_BIT = np.random.default_rng(0).exponential(400, (48, 64)).clip(0, 4095).astype(int)
RAW_GAIN = {"Gain": None, "GainRaw": create_node("Integer", 480, Min=136, Max=542)}
LITTLE_ENDIAN, BIG_ENDIAN = 1, 2


@pytest.fixture
def open_camera(monkeypatch):
    with ExitStack() as stack:
        yield lambda device, **settings: stack.enter_context(closing(device.open(monkeypatch, **settings)))


def test_mono16_uses_byte_order_reported_by_producer(open_camera):
    device = FakeDevice(PixelFormat=create_enum("Mono16"))
    device.scene, device.padding = 16 * SPECKLE_12_BIT, 3
    device.big_endian, device.buffer_info = True, {"pixel_endianness": BIG_ENDIAN}
    assert np.array_equal(open_camera(device).grab_frame(), device.scene)


def test_pixel_format_with_ambiguous_byte_order_defaults_to_packed(open_camera):
    device = FakeDevice(
        PixelFormat=create_enum("Mono8", "Mono12Packed", "Mono16"), pgrPixelBigEndian=create_node("Boolean", 1)
    )
    device.scene, device.big_endian = SPECKLE_12_BIT, True
    camera = open_camera(device)
    assert (device["PixelFormat"], camera.full_scale) == ("Mono12Packed", 4095)
    assert np.array_equal(camera.grab_frame(), device.scene)


@pytest.mark.parametrize("reported_order", [0, LITTLE_ENDIAN])
@pytest.mark.parametrize("big_endian", [False, True])
@pytest.mark.parametrize("counts", [SPECKLE_12_BIT, 60 + SPECKLE_12_BIT % 5], ids=["speckle", "dark"])
def test_ambiguous_byte_order_is_inferred_from_frame(open_camera, counts, big_endian, reported_order):
    device = FakeDevice(PixelFormat=create_enum("Mono16"), pgrPixelBigEndian=create_node("Boolean", 0))
    device.scene, device.big_endian = 16 * counts, big_endian
    device.buffer_info = {"pixel_endianness": reported_order}
    assert np.array_equal(open_camera(device).grab_frame(), device.scene)


@pytest.mark.parametrize("lost_count", [1, 2])
def test_grab_frame_after_lost_trigger_retries(open_camera, lost_count):
    device = FakeDevice()
    camera = open_camera(device)
    device.triggers_to_drop = lost_count
    for device.scene in (1, 2):
        assert (camera.grab_frame() == device.scene).all()


def test_grab_frame_with_lost_triggers_and_late_frames_is_never_stale(open_camera):
    rng, device = np.random.default_rng(0), FakeDevice()
    camera = open_camera(device, timeout_s=1, roi={"width_px": 8, "height_px": 8})
    for device.scene in range(200):
        device.triggers_to_drop = rng.choice([0, 0, 1, 2])
        device.delays_s.clear()
        if not device.triggers_to_drop:  # the first frame can time out, and the others queue behind it
            device.delays_s.extend([rng.uniform(0, 1.9), *rng.uniform(0, 0.9, 3)])
        assert (camera.grab_frame() == device.scene).all()


def test_software_trigger_with_read_only_selector_is_enabled(open_camera):
    device = FakeDevice(TriggerSelector=create_node("Enumeration", 1, "ExposureActive", "ExposureStart", access="RO"))
    assert (open_camera(device).grab_frame() == device.scene).all()
    assert (device["TriggerMode"], device["TriggerSource"]) == ("On", "Software")


def test_grab_frame_with_all_triggers_lost_raises_after_two_timeouts(open_camera):
    device = FakeDevice()
    camera = open_camera(device, timeout_s=1)
    device.triggers_to_drop, start_s = 10**9, device.now_s
    with pytest.raises(BenchError, match="sent no frame"):
        camera.grab_frame()
    assert device.now_s - start_s == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("cache", ["NoCache", "WriteThrough"])
def test_set_exposure_with_ignored_write_raises(open_camera, cache):
    device = FakeDevice(ExposureTime=create_node("Float", 1000.0, Min=20, Max=1e6, cache=cache))
    device.ignored_nodes = {"ExposureTime"}
    message = r"keeps ExposureTime at 0\.001 s when it is set to 0\.005 s"
    with pytest.raises(BenchError, match=message):
        open_camera(device, exposure_s=0.005)
    with pytest.raises(BenchError, match=message):
        open_camera(device).set_exposure(0.005)


def test_set_exposure_with_undeclared_step_returns_rounded_value(open_camera):
    device = FakeDevice()
    write = device.handle_write
    device.handle_write = lambda name, value: write(name, value // 35 * 35 if name == "ExposureTime" else value)
    assert open_camera(device).set_exposure(100e-6) == pytest.approx(70e-6)


@pytest.mark.parametrize("name", ["Gain", "Gamma"])
def test_open_with_ignored_float_write_raises(open_camera, name):
    device = FakeDevice()
    device.ignored_nodes = {name}
    with pytest.raises(BenchError, match=f"keeps {name} at"):
        open_camera(device)


def create_rate_limited_device(max_exposure_us="1000000 / F", **rate_options):
    return FakeDevice(
        AcquisitionFrameRateEnable=None,
        AcquisitionFrameRate=create_node("Float", 50.0, Min=0.5, Max=60, Unit="Hz", **rate_options),
        MaxExposure=create_formula(max_exposure_us, F="AcquisitionFrameRate"),
        ExposureTime=create_node("Float", 1000.0, Min=20, pMax="MaxExposure", Unit="us"),
    )


@pytest.mark.parametrize("locked_by", [None, "Running"])
@pytest.mark.parametrize("max_exposure_us", ["1000000 / F", "1000000 / F - 15000"])
def test_frame_rate_is_lowered_only_while_exposure_requires_it(open_camera, max_exposure_us, locked_by):
    device = create_rate_limited_device(max_exposure_us, locked_by=locked_by)
    initial_registers = dict(device.registers)
    camera = open_camera(device)
    for exposure_s, min_rate_hz in [(0.2, 3.9), (0.002, 50), (1.5, 0.6)]:
        assert camera.set_exposure(exposure_s) == pytest.approx(exposure_s)
        assert min_rate_hz <= device["AcquisitionFrameRate"] <= 50
        camera.grab_frame()
    camera.close()
    assert device.registers == initial_registers


def test_configured_exposure_is_limited_by_min_frame_rate(open_camera):
    assert open_camera(create_rate_limited_device(), exposure_s=0.2).exposure_s == pytest.approx(0.2)
    with pytest.raises(BenchError, match=r"takes 2e-05 to 2\."):
        open_camera(create_rate_limited_device(), exposure_s=3)


def test_frame_rate_not_limiting_exposure_is_unchanged(open_camera):
    device = create_rate_limited_device("1000000 + 0 * F")
    assert (open_camera(device).set_exposure(5), device["AcquisitionFrameRate"]) == (1, 50)


@pytest.mark.parametrize(
    ("nodes", "settings", "name", "expected_value", "expected_setup"),
    [
        (RAW_GAIN, {}, "GainRaw", 136, {"actual_gain_raw": 136}),
        (RAW_GAIN, {"gain_raw": 300}, "GainRaw", 300, {"actual_gain_raw": 300}),
        (RAW_GAIN | {"Gain": create_node("Category", 0)}, {}, "GainRaw", 136, {"actual_gain_raw": 136}),
        ({"Gain": create_node("Float", 12.0, Min=0, Max=40)}, {}, "Gain", 0, {"actual_gain_raw": 0}),
        ({"Gain": create_node("Float", 4.0, Min=0.25, Max=16)}, {}, "Gain", 1, {"actual_gain_db": 0}),
        (
            {"Gain": None, "DigitalGain": create_node("Float", 2.0, Min=1, Max=4)},
            {},
            "DigitalGain",
            1,
            {"actual_gain_db": 0, "DigitalGain": 1},
        ),
        ({"Gain": create_node("Float", 9.0, Min=2.5, Max=24, Unit="dB")}, {}, "Gain", 2.5, {"actual_gain_db": 2.5}),
        ({"Gain": create_node("Float", 9.0, Unit="dB", access="RO")}, {}, "Gain", 9, {"actual_gain_db": 9}),
        (
            {"Gain": create_node("Integer", 9, Min=0, Max=24, Unit="dB")},
            {"gain_db": 5.8},
            "Gain",
            6,
            {"actual_gain_db": 6},
        ),
    ],
)
def test_open_sets_gain_and_reports_actual_value(open_camera, nodes, settings, name, expected_value, expected_setup):
    device = FakeDevice(**nodes)
    camera = open_camera(device, **settings)
    assert device[name] == expected_value
    assert camera.get_setup() == {"pixel_format": "Mono12"} | expected_setup


@pytest.mark.parametrize(
    ("nodes", "settings", "message"),
    [
        (RAW_GAIN, {"gain_raw": 100}, "gain_raw is 100, but the camera takes 136.00 to 542.00"),
        ({}, {"gain_raw": 3}, "Replace gain_raw with gain_db"),
        ({"Gain": None}, {"gain_raw": 3}, "has no gain"),
        ({"Gain": create_node("Float", 9.0, Unit="dB", access="RO")}, {"gain_db": 3}, "read-only. Remove gain_db"),
    ],
)
def test_open_with_unsupported_gain_raises(open_camera, nodes, settings, message):
    with pytest.raises(BenchError, match=message):
        open_camera(FakeDevice(**nodes), **settings)


def test_settings_with_gain_db_and_gain_raw_are_rejected():
    with pytest.raises(ValidationError, match="give only one"):
        GenICamSettings(producer="fake.cti", gain_db=0, gain_raw=0)


def test_open_resets_digital_gain_stage(open_camera):
    device = FakeDevice(GainSelector=create_enum("AnalogAll", "DigitalAll"))
    device.set_selected_values("Gain", "GainSelector", 6.0, 12.0)
    open_camera(device, gain_db=3)
    assert (device.registers["Gain", 0], device.registers["Gain", 1]) == (3, 0)


@pytest.mark.parametrize(
    ("name", "spec", "expected"),
    [
        ("SequencerMode", create_enum("On", "Off"), "Off"),
        ("SequenceEnable", create_node("Boolean", 1), 0),
        ("pgrHDRModeEnabled", create_node("Boolean", 1), 0),
        ("ReverseX", create_node("Boolean", 1), 0),
        ("ReverseY", create_node("Boolean", 1), 0),
        ("AnalogGain", create_enum("x4", "x1"), "x1"),
        ("DigitalShift", create_node("Integer", 2, Min=0, Max=4), 0),
        ("ContrastEnable", create_node("Boolean", 1), 0),
        ("BslContrast", create_node("Float", 0.4, Min=-1, Max=1), 0),
        ("ConvolutionMode", create_enum("Sharpness", "Off"), "Off"),
        ("ExposureTimeMode", create_enum("UltraShort", "Standard"), "Standard"),
        ("AdcBitDepth", create_enum("Bit10", "Bit12", "Bit8"), "Bit12"),
        ("BinningHorizontal", create_node("Integer", 2, Min=1, Max=4), 1),
        ("BinningVertical", create_enum("X2", "X1"), "X1"),
        ("DecimationVertical", create_node("Integer", 2, Min=1, Max=4), 1),
    ],
)
def test_leftover_state_is_reset_on_open_and_restored_on_close(open_camera, name, spec, expected):
    device = FakeDevice(**{name: spec})
    initial_registers = dict(device.registers)
    camera = open_camera(device)
    assert device[name] == expected
    camera.close()
    assert device.registers == initial_registers


def test_open_stops_sequencer_before_setting_locked_features(open_camera):
    device = FakeDevice(
        SequenceEnable=create_node("Boolean", 1),
        Gain=create_node("Float", 6.0, Min=0, Max=24, Unit="dB", locked_by="SequenceEnableReg"),
        ReverseX=create_node("Boolean", 1, locked_by="SequenceEnableReg"),
    )
    open_camera(device)
    assert (device["Gain"], device["ReverseX"]) == (0, 0)


def test_open_resets_binning_of_every_selector_entry(open_camera):
    device = FakeDevice(
        BinningSelector=create_enum("Sensor", "ISP"), BinningVertical=create_node("Integer", 1, Min=1, Max=4)
    )
    device.set_selected_values("BinningVertical", "BinningSelector", 1, 2)
    open_camera(device)
    assert device.registers["BinningVertical", 1] == 1


def test_legacy_mode_reproduces_camera_state_of_older_runs(open_camera):
    nodes = {
        "ReverseX": create_node("Boolean", 1),
        "AdcBitDepth": create_enum("Bit10", "Bit12"),
        "PixelFormat": create_enum("Mono16"),
    }
    device = FakeDevice(**RAW_GAIN, **nodes)
    camera = open_camera(device)
    for legacy, expected in [(True, (480, 1, 65472)), (False, (136, 0, 65520))]:
        camera.set_legacy_mode(legacy)
        assert (device["GainRaw"], device["ReverseX"], camera.full_scale) == expected
        assert bool(camera.get_setup()) != legacy
        assert (camera.grab_frame() == device.scene).all()
