"""The driver's logic, against a real GenApi node map."""

import threading

import numpy as np
import pytest

from drivers.camera.genicam import driver
from drivers.camera.genicam.harvesters_wrapper import gentl, get_gentl_property
from drivers.types import BenchError
from tests.support.fakes.camera import FakeDevice, create_enum, create_node

SENSOR_IMAGE = np.arange(48 * 64).reshape(48, 64)
NO_TRIGGER = dict.fromkeys(["TriggerSelector", "TriggerMode", "TriggerSource", "TriggerSoftware"])
each_trigger_mode = pytest.mark.parametrize("trigger", ["software", "none"])


@pytest.fixture
def open_camera(monkeypatch):
    cameras = []

    def open_camera(device, **settings):
        cameras.append(device.open(monkeypatch, **settings))
        return cameras[-1]

    yield open_camera
    for camera in cameras:
        camera.close()


def test_open_configures_linear_response_and_continuous_acquisition(open_camera):
    device = FakeDevice(TestPattern=create_enum("Ramp", "Off"), BlackLevelAuto=create_enum("Continuous", "Off"))
    open_camera(device)
    expected = dict.fromkeys(["ExposureAuto", "GainAuto", "BlackLevelAuto", "TestPattern"], "Off")
    expected |= {"Gamma": 1, "LUTEnable": 0, "Gain": 0, "AcquisitionFrameRateEnable": 0}
    expected |= {"ExposureMode": "Timed", "AcquisitionMode": "Continuous"}
    assert {name: device[name] for name in expected} == expected


def test_open_with_read_only_gamma_succeeds_only_if_it_can_be_disabled(open_camera):
    read_only_gamma = create_node("Float", 0.8, access="RO")
    device = FakeDevice(Gamma=read_only_gamma, GammaEnable=create_node("Boolean", 1))
    open_camera(device)
    assert device["GammaEnable"] == 0
    with pytest.raises(BenchError, match="Cannot set the camera's Gamma to 1"):
        open_camera(FakeDevice(Gamma=read_only_gamma))


@each_trigger_mode
def test_close_restores_every_setting(open_camera, trigger):
    device = FakeDevice()
    device.registers["TriggerMode", 0] = device.registers["TriggerMode", 1] = 1
    initial_registers = dict(device.registers)
    camera = open_camera(device, trigger=trigger, gain_db=3, roi={"width_px": 32, "height_px": 20, "left_px": 8})
    camera.set_exposure(0.02)
    camera.grab_frame()
    camera.close()
    assert (device.registers, device.release_count) == (initial_registers, 1)
    for operation in (camera.grab_frame, lambda: camera.set_exposure(0.01)):
        with pytest.raises(BenchError, match="closed"):
            operation()


def test_open_with_running_camera_stops_acquisition_first(open_camera):
    assert open_camera(FakeDevice(Running=create_node("Integer", 1))).grab_frame().shape == (48, 64)


@pytest.mark.parametrize(
    ("nodes", "settings", "message"),
    [
        ({}, {"exposure_s": 3}, "exposure_s is 3, but the camera takes 2e-05 to 2"),
        ({"ExposureTime": None}, {"exposure_s": 0.01}, "Remove exposure_s"),
        ({}, {"gain_db": 30}, "takes 0.00 to 24.00"),
        ({"Gain": None, "GainRaw": create_node("Integer", 300)}, {"gain_db": 0}, "no gain in dB"),
        ({"Gain": create_node("Float", 0.0, Min=0, Max=480)}, {"gain_db": 6}, "no gain in dB"),
        ({}, {"roi": {"width_px": 30, "height_px": 8}}, r"roi.width_px is 30, .* 8 to 64 in steps of 4. Use 32"),
        ({}, {"roi": {"width_px": 32, "height_px": 50}}, r"roi.height_px is 50, .* Use 48"),
        ({}, {"roi": {"width_px": 32, "height_px": 8, "left_px": 36}}, r"roi.left_px is 36, .* Use 32"),
        ({}, {"roi": {"width_px": 32, "height_px": 8, "top_px": 3}}, r"roi.top_px is 3, .* steps of 2"),
        ({"SensorWidth": create_node("Integer", 5000)}, {}, "5000 × 48 pixels, but each side must be 8 to 4096"),
        ({}, {"pixel_format": "Mono16"}, "Use one of Mono12, Mono8, Mono12p."),
        ({"PixelFormat": create_enum("BayerRG8", "RGB8", "Mono14p")}, {}, "gives only BayerRG8, RGB8, Mono14p"),
        ({}, {"bits": 14}, "bits is 14, but the camera sends Mono12"),
        (NO_TRIGGER, {"trigger": "software"}, "no software trigger"),
        ({"TriggerSource": create_enum("Line1")}, {"trigger": "software"}, "no software trigger"),
    ],
)
def test_open_with_unsupported_setting_raises_and_restores_state(open_camera, nodes, settings, message):
    device = FakeDevice(**nodes)
    initial_registers = dict(device.registers)
    with pytest.raises(BenchError, match=message):
        open_camera(device, **settings)
    assert (device.registers, device.release_count) == (initial_registers, 1)


@pytest.mark.parametrize(
    ("name", "spec", "expected_value", "actual_s"),
    [
        ("ExposureTime", create_node("Float", 50.0, Min=20, Max=1e6, Inc=10, Unit="us"), 12350, 0.01235),
        ("ExposureTime", create_node("Float", 50.0, Min=0.01, Max=1e3, Unit="ms"), 12.3456, 0.0123456),
        ("ExposureTime", create_node("Integer", 58, Min=26, Max=1_000_000, Inc=32), 12346, 0.012346),
        ("ExposureTimeAbs", create_node("Float", 50.0, Min=20, Max=1e6), 12345.6, 0.0123456),
    ],
)
def test_set_exposure_uses_node_name_unit_step_and_type(open_camera, name, spec, expected_value, actual_s):
    device = FakeDevice(**{"ExposureTime": None, name: spec})
    assert open_camera(device).set_exposure(np.float32(0.0123456)) == pytest.approx(actual_s)
    assert device[name] == pytest.approx(expected_value)


def test_set_exposure_out_of_range_clamps_to_valid_step(open_camera):
    camera = open_camera(FakeDevice(), exposure_s=0.005)
    assert [camera.exposure_s, camera.set_exposure(0), camera.set_exposure(9)] == pytest.approx([0.005, 2e-5, 2])


def test_unchanged_exposure_and_grab_frame_cause_no_extra_register_access(open_camera):
    device = FakeDevice()
    camera = open_camera(device)
    actual_s = camera.set_exposure(0.0123456)
    camera.grab_frame()
    access_count, frame_count = device.access_count, len(device.exposures)
    assert camera.set_exposure(0.0123456) == camera.set_exposure(actual_s) == actual_s
    assert device.access_count == access_count
    camera.grab_frame()
    assert (device.access_count, len(device.exposures), device.start_count) == (access_count + 1, frame_count + 1, 1)


def test_grab_frame_after_exposure_change_discards_first_frame(open_camera):
    device = FakeDevice()
    camera = open_camera(device)
    camera.set_exposure(0.002)
    camera.grab_frame()
    assert device.exposures.count(2000) == 2


def test_set_exposure_locked_during_acquisition_is_applied(open_camera):
    device = FakeDevice(ExposureTime=create_node("Float", 50.0, Min=20, Max=1e6, locked_by="Running"))
    camera = open_camera(device)
    camera.set_exposure(0.002)
    camera.grab_frame()
    assert device.exposures[-1] == pytest.approx(2000)


@pytest.mark.parametrize(
    ("spec", "expected_value"),
    [(create_node("Float", 1.0, Min=0, Max=24, Unit="dB"), 20), (create_node("Float", 2.0, Min=1, Max=16), 10)],
)
def test_gain_is_written_in_decibels_or_as_factor(open_camera, spec, expected_value):
    device = FakeDevice(Gain=spec)
    open_camera(device, gain_db=20)
    assert device["Gain"] == pytest.approx(expected_value)


@pytest.mark.parametrize(("left", "top", "width", "height"), [(0, 0, 64, 48), (4, 2, 60, 40), (56, 40, 8, 8)])
def test_roi_is_exact_regardless_of_previous_roi(open_camera, left, top, width, height):
    device = FakeDevice()
    device.scene = SENSOR_IMAGE
    camera = open_camera(device, roi={"left_px": left, "top_px": top, "width_px": width, "height_px": height})
    assert np.array_equal(camera.grab_frame(), SENSOR_IMAGE[top : top + height, left : left + width])


@pytest.mark.parametrize("name", ["Width", "TriggerMode", "ExposureAuto"])
def test_open_with_ignored_write_raises_on_readback(open_camera, name):
    device = FakeDevice()
    device.ignored_nodes = {name}
    with pytest.raises(BenchError, match=f"keeps {name} at"):
        open_camera(device, trigger="software")


@pytest.mark.parametrize(
    ("supported_formats", "expected_format"),
    [("Mono8 Mono12 Mono16", "Mono16"), ("RGB8 Mono12p Mono10 Mono8", "Mono10"), ("Mono14p Mono10p", "Mono10p")],
)
def test_pixel_format_defaults_to_deepest_unpacked_format(open_camera, supported_formats, expected_format):
    device = FakeDevice(PixelFormat=create_enum(*supported_formats.split()))
    open_camera(device)
    assert device["PixelFormat"] == expected_format


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("name", ["Mono8", "Mono14", "Mono16", "Mono10p", "Mono12p", "Mono10Packed", "Mono12Packed"])
def test_pixel_formats_with_and_without_row_padding_unpack_exactly(open_camera, name, padding):
    full_scale = 2 ** (8 if name == "Mono8" else int(name[4:6])) - 1
    # Rows of 10 pixels end inside a byte of Mono10p, and 90 pixels inside a group.
    size_nodes = {side: create_node("Integer", 8, Min=8, Max=16) for side in ("Width", "Height")}
    device = FakeDevice(PixelFormat=create_enum(name), **size_nodes)
    device.scene, device.padding = np.random.default_rng(0).integers(full_scale + 1, size=SENSOR_IMAGE.shape), padding
    camera = open_camera(device, roi={"width_px": 10, "height_px": 9})
    assert camera.full_scale == full_scale
    assert np.array_equal(camera.grab_frame(), device.scene[:9, :10])


@pytest.mark.parametrize(
    ("buffer_info", "message"),
    [({"size_filled": 100}, "sent 100 bytes"), ({"width": 60}, "60 × 48"), ({"pixel_format": 0x02180014}, "RGB8")],
)
def test_buffer_with_wrong_size_or_format_is_rejected(open_camera, buffer_info, message):
    device = FakeDevice()
    device.buffer_info = buffer_info
    with pytest.raises(BenchError, match=message):
        open_camera(device)


def test_buffer_properties_missing_from_producer_use_defaults(open_camera):
    class BufferWithoutWidth:
        @property
        def width(self):
            raise gentl.NotAvailableException("")

    assert get_gentl_property(BufferWithoutWidth(), "width", 64) == 64
    device = FakeDevice()
    device.scene, device.buffer_info = (
        SENSOR_IMAGE,
        dict.fromkeys(["width", "height", "pixel_format", "size_filled"], 0),
    )
    assert np.array_equal(open_camera(device).grab_frame(), SENSOR_IMAGE)


def test_full_scale_with_mismatched_pixel_format_follows_delivered_bits(open_camera):
    device = FakeDevice()
    device.sent_format = "Mono8"
    with pytest.raises(BenchError, match="sends Mono8 when it is set to Mono12"):
        open_camera(device, pixel_format="Mono12")
    assert open_camera(device).full_scale == 255


@pytest.mark.parametrize("initial_brightness", [0, 1], ids=["dark", "illuminated"])
@pytest.mark.parametrize(
    ("nodes", "bits", "step", "full_scale"),
    [
        ({}, 12, 16, 4095),
        ({}, 12, 1, 4095),
        ({"PixelDynamicRangeMax": create_node("Integer", 4095)}, None, 1, 4095),
        ({"AdcBitDepth": create_enum("Bit12")}, None, 16, 65520),
    ],
)
def test_twelve_bit_counts_in_mono16_saturate_at_full_scale(
    open_camera, nodes, bits, step, full_scale, initial_brightness
):
    device = FakeDevice(PixelFormat=create_enum("Mono16"), **nodes)
    device.scene = initial_brightness * SENSOR_IMAGE * step
    camera = open_camera(device, bits=bits)
    assert camera.full_scale == full_scale
    for counts in (SENSOR_IMAGE % 7, np.minimum(3 * SENSOR_IMAGE, 4095)):
        device.scene = counts * step
        assert np.array_equal(camera.grab_frame(), counts * (full_scale // 4095))


def test_counts_above_adc_range_clip_to_full_scale(open_camera):
    device = FakeDevice(PixelFormat=create_enum("Mono16"), SensorBitDepth=create_enum("Bpp12"))
    device.scene = 65535
    camera = open_camera(device)
    assert camera.grab_frame().max() == camera.full_scale == 65520


@pytest.mark.parametrize(("name", "bits"), [("Mono16", 12), ("Mono12", None)])
def test_grab_frame_with_counts_above_bit_depth_raises(open_camera, name, bits):
    device = FakeDevice(PixelFormat=create_enum(name))
    camera = open_camera(device, bits=bits)
    device.scene = 5001
    with pytest.raises(BenchError, match="more than 12 bits"):
        camera.grab_frame()


def test_open_enables_software_trigger_and_disables_other_triggers(open_camera):
    device = FakeDevice()
    device.registers["TriggerMode", 0] = 1
    open_camera(device)
    trigger = [device[name] for name in ("TriggerSelector", "TriggerMode", "TriggerSource")]
    assert (trigger, device.registers["TriggerMode", 0]) == (["FrameStart", "On", "Software"], 0)


@pytest.mark.parametrize(
    "nodes",
    [NO_TRIGGER, {"TriggerSource": create_enum("Line1")}, {"TriggerMode": create_enum("Off", "On", access="RO")}],
)
def test_grab_frame_without_software_trigger_restarts_acquisition(open_camera, nodes):
    device = FakeDevice(**nodes)
    camera = open_camera(device)
    device.scene = 7
    assert (camera.grab_frame() == 7).all()
    assert (device.start_count, device.is_acquiring()) == (2, False)


def test_open_with_first_trigger_lost_retries(open_camera):
    device = FakeDevice()
    device.triggers_to_drop = 1
    assert (open_camera(device).grab_frame() == device.scene).all()


def test_open_with_camera_ignoring_trigger_mode_raises(open_camera):
    device = FakeDevice()
    device.is_free_running = True
    with pytest.raises(BenchError, match="without a trigger"):
        open_camera(device)


@pytest.mark.parametrize("pause_s", [0, 0.17, 0.3], ids=["pending", "almost-delivered", "delivered"])
def test_grab_frame_after_timeout_discards_late_frame(open_camera, pause_s):
    device = FakeDevice()
    camera = open_camera(device, timeout_s=0.4)
    device.delays_s.extend([1.0, 0.7, 0.75, 0.3, 0.35])
    with pytest.raises(BenchError, match=r"no frame in 0\.401 s"):
        camera.grab_frame()
    device.now_s += pause_s
    for device.scene in (1, 2):
        assert (camera.grab_frame() == device.scene).all()


def test_grab_frame_discards_unrequested_frame(open_camera):
    device = FakeDevice()
    camera = open_camera(device, timeout_s=0.2)
    device.expose_frame()
    device.scene = 1
    assert (camera.grab_frame() == 1).all()


def test_grab_frame_timeout_includes_exposure(open_camera):
    device = FakeDevice()
    camera = open_camera(device, timeout_s=0.1)
    camera.set_exposure(2)
    device.delays_s.append(0.3)
    assert (camera.grab_frame() == device.scene).all()


@each_trigger_mode
def test_grab_frame_with_incomplete_frames_retries_until_timeout(open_camera, trigger):
    device = FakeDevice()
    camera = open_camera(device, trigger=trigger, timeout_s=0.3)
    device.scene, device.incomplete_frame_count = 5, 2
    assert (camera.grab_frame() == 5).all()
    device.incomplete_frame_count = 10**9
    with pytest.raises(BenchError, match="only incomplete frames"):
        camera.grab_frame()


@each_trigger_mode
def test_disconnected_camera_raises_on_use_and_closes_without_error(open_camera, trigger):
    device = FakeDevice()
    camera = open_camera(device, trigger=trigger, timeout_s=0.2)
    device.is_disconnected = True
    for operation in (camera.grab_frame, lambda: camera.set_exposure(0.5)):
        with pytest.raises(BenchError, match="Check its cable"):
            operation()
    access_count = device.access_count
    camera.close()
    assert device.release_count == 1
    assert device.access_count - access_count < 8


def test_close_with_hung_producer_times_out(open_camera, monkeypatch):
    device, unblock_event = FakeDevice(), threading.Event()
    camera = open_camera(device, timeout_s=0.2)
    monkeypatch.setattr(driver, "CLOSE_GRACE_S", 0)
    device.stop = lambda: unblock_event.wait(30)
    camera.close()
    assert device.release_count == 0
    unblock_event.set()
