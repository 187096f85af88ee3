"""Settings, and the driver through harvesters on simulated producers."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from drivers.camera.genicam import producers
from drivers.camera.genicam.harvesters_wrapper import core, genapi, gentl, wrap_camera_errors
from drivers.camera.settings import CameraInfo, GenICamSettings, list_cameras
from drivers.types import BenchError
from tests.support.camera_producers import (
    SHAPE,
    TLSIMU,
    VIKY,
    get_acquirer,
    get_node_map,
    needs_tlsimu,
    open_tlsimu,
    open_viky,
)
from tests.support.paths import REPOSITORY_ROOT


def raise_io_error(*args):
    raise gentl.IoException("the link is down")


@pytest.mark.parametrize(
    "settings",
    [
        {"pixel_format": "Mono14p"},
        {"pixel_format": "BayerRG8"},
        {"serial": 1.5},
        {"serial": True},
        {"timeout_s": 0},
        {"roi": {"width_px": 4097, "height_px": 8}},
    ],
    ids=str,
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(ValidationError, match=next(iter(settings))):
        GenICamSettings(producer=VIKY, **settings)


def test_camera_libraries_load_lazily_and_preserve_warning_filters():
    script = f"""
import pathlib, sys, warnings
from drivers.camera.settings import list_cameras
assert not {{"harvesters", "genicam"}} & set(sys.modules)
assert list_cameras(pathlib.Path({str(VIKY)!r}))
assert "once" not in [action for action, *_ in warnings.filters]
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_open_without_harvesters_raises_with_install_advice(monkeypatch):
    for name in ("driver", "harvesters_wrapper"):
        monkeypatch.delitem(sys.modules, f"drivers.camera.genicam.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "harvesters", None)
    with pytest.raises(BenchError, match="pip install harvesters"):
        open_viky()


@pytest.mark.parametrize("error_type", [gentl.TimeoutException, genapi.AccessException, AssertionError])
def test_wrap_camera_errors_adds_cause_and_advice(error_type):
    with (
        pytest.raises(BenchError, match=rf"^It failed \({error_type.__name__}\). Check"),
        wrap_camera_errors("It failed"),
    ):
        raise error_type


def test_list_cameras_skips_invalid_producer_on_search_path(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv(producers.SEARCH_PATH_VARIABLE, str(tmp_path))
    with pytest.raises(BenchError, match=r"no \.cti file on GENICAM_GENTL64_PATH"):
        list_cameras(None)
    (tmp_path / "bad.cti").write_text("not a library")
    with pytest.raises(BenchError, match=r"bad\.cti"):
        list_cameras(None)
    monkeypatch.setenv(
        producers.SEARCH_PATH_VARIABLE, os.pathsep.join(map(str, [tmp_path, "", "missing", *[VIKY.parent] * 2]))
    )
    assert list_cameras(None) == [CameraInfo("Machine Vision Games Ltd.", "Viky", serial, VIKY) for serial in "012"]
    assert "bad.cti" in caplog.text


def test_invalid_producer_is_distinguished_from_no_camera(tmp_path, monkeypatch):
    (tmp_path / "corrupt.cti").write_text("not a library")
    faults = {"missing.cti": "no producer file", "corrupt.cti": "Cannot load", np.random.mtrand.__file__: "not a GenTL"}
    for file, message in faults.items():
        with pytest.raises(BenchError, match=message):
            open_viky(producer=file)
    monkeypatch.setattr(gentl.Interface, "device_info_list", ())
    assert list_cameras(VIKY) == []
    with pytest.raises(BenchError, match="works, but finds no camera"):
        open_viky()


def test_producer_in_use_is_distinguished_from_no_camera():
    with core.Harvester() as other:
        other.add_file(str(VIKY))
        other.update()
        with pytest.raises(BenchError, match="Close any other Harvester"):
            open_viky()


@pytest.mark.parametrize(("serial", "message"), [(None, "several cameras"), (7, "No camera has the serial 7")])
def test_open_with_ambiguous_or_unknown_serial_lists_cameras(serial, message):
    with pytest.raises(BenchError, match=rf"{message}.*Viky \(serial 0\).*\(serial 1\).*\(serial 2\)"):
        open_viky(serial=serial)


def test_select_camera_accepts_omitted_serial_and_omitted_leading_zeros():
    cameras = [CameraInfo("A", "B", serial, VIKY) for serial in ("00123", "0045", "45")]
    assert (
        producers._select_camera(cameras[:1], None, VIKY)
        == producers._select_camera(cameras, "123", VIKY)
        == cameras[0]
    )
    assert producers._select_camera(cameras, "45", VIKY) == cameras[2]


def test_viky_returns_full_mono_frame_and_preserves_sigint_handler():
    handler = signal.getsignal(signal.SIGINT)
    with closing(GenICamSettings(producer=VIKY.name, serial=2).open(VIKY.parent)) as camera:
        assert signal.getsignal(signal.SIGINT) is handler
        assert get_acquirer(camera).device.id_ == "VikyTL_DEV_blue"
        frame = camera.grab_frame()
        assert (frame.shape, np.unique(frame).tolist(), camera.full_scale) == ((800, 800), [0, 255], 255)
        with pytest.raises(BenchError, match="exposure cannot be set"):
            camera.set_exposure(0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"exposure_s": 0.01},
        {"gain_db": 0},
        {"trigger": "software"},
        {"roi": {"width_px": 100, "height_px": 100, "top_px": 2}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_viky_with_unsupported_setting_raises(settings):
    with pytest.raises(BenchError, match=next(iter(settings))):
        open_viky(**settings)
    assert not producers._harvesters


def test_cameras_share_producer_and_open_exclusively(capfd):
    with closing(open_viky()) as first:
        with pytest.raises(BenchError, match=r"\(serial 0\) is in use"):
            open_viky()
        with closing(open_viky(serial=1)) as second:
            assert len(list_cameras(VIKY)) == 3
            assert second.grab_frame().shape == SHAPE
        assert first.grab_frame().shape == SHAPE
    assert not producers._harvesters
    assert capfd.readouterr() == ("", "")


def test_grab_frame_with_only_incomplete_buffers_times_out(monkeypatch):
    with closing(open_viky(timeout_s=0.7)) as camera:
        with monkeypatch.context() as patch:
            patch.setattr(gentl.Buffer, "is_complete", lambda buffer: False)
            with pytest.raises(BenchError, match="only incomplete frames"):
                camera.grab_frame()
        assert camera.grab_frame().shape == SHAPE


@pytest.mark.parametrize("has_other_camera", [False, True])
def test_disconnected_camera_closes_silently_and_reopens(monkeypatch, capfd, has_other_camera):
    other = open_viky(serial=1) if has_other_camera else None
    camera = open_viky()
    with monkeypatch.context() as patch:
        patch.setattr(gentl.EventManagerNewBuffer, "update_event_data", raise_io_error)
        patch.setattr(gentl.DataStream, "flush_buffer_queue", raise_io_error)
        with pytest.raises(BenchError, match=r"IoException: the link is down\). Check its cable"):
            camera.grab_frame()
        patch.setattr(gentl.Port, "write", raise_io_error)
        camera.close()
    for working_camera in filter(None, [open_viky(), other]):
        with closing(working_camera):
            assert working_camera.grab_frame().shape == SHAPE
    assert capfd.readouterr() == ("", "")


@needs_tlsimu
def test_tlsimu_returns_one_frame_per_trigger_at_delivered_bit_depth():
    assert len({camera.serial for camera in list_cameras(Path(TLSIMU))}) == 4
    with closing(open_tlsimu()) as camera:
        assert (get_node_map(camera).TriggerMode.value, get_node_map(camera).PixelFormat.value) == ("On", "Mono16")
        assert camera.full_scale == 255
        assert (np.diff([camera.grab_frame()[0, 0] for _ in range(20)]) % 256 == 1).all()
