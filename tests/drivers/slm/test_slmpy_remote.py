"""The `slmpy-remote` driver, against servers on loopback."""

import socket
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from drivers.types import BenchError
from tests.support.slm_fixtures import SHAPE, FakeServer, needs_slmpy, open_test_slm, real_server
from tests.support.virtual_desktop import convert_to_rgb24, generate_noise, wait_until

IMAGE = generate_noise(SHAPE)


@pytest.fixture
def server():
    with closing(FakeServer()) as server:
        yield server


def test_show_image_uses_slmpy_wire_format():
    with closing(FakeServer((2, 3), "none")) as server:
        with open_test_slm("slmpy-remote", shape=(2, 3), compression="none", **server.connection_settings) as slm:
            slm.show_image(np.array([[1, 2, 3], [4, 5, 6]], np.uint8))
        assert server.last_message.hex(" ") == "06 00 00 00 01 02 03 04 05 06"


@pytest.mark.parametrize("compression", ["zlib", "gzip", "bz2", "none"])
def test_show_image_pads_narrow_panel_with_every_compression(compression):
    with closing(FakeServer(compression=compression)) as server:
        with open_test_slm(
            "slmpy-remote", shape=(90, 142), spare_columns=8, compression=compression, **server.connection_settings
        ) as slm:
            slm.show_image(IMAGE[:, :142])
        assert np.array_equal(server.frames[-1], np.pad(IMAGE[:, :142], [(0, 0), (0, 8)]))


def test_open_in_colour_raises_before_connecting(server):
    with pytest.raises(BenchError, match="only 8-bit grey"):
        open_test_slm("slmpy-remote", colour=True, **server.connection_settings)
    with open_test_slm("slmpy-remote", **server.connection_settings):
        assert len(server.frames) == 1


def test_open_without_server_raises():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(BenchError, match=r"Cannot reach slmPy's server at 127\.0\.0\.1"):
            open_test_slm("slmpy-remote", host="127.0.0.1", port=unlistening_socket.getsockname()[1])


@pytest.mark.parametrize(
    ("server_settings", "message"),
    [
        ({"shape": (60, 100)}, "dropped the connection.*150x90 monitor"),
        ({"shape": (60, 100), "check_image_size": True}, "refused a 150x90 image"),
        ({"compression": "bz2"}, "dropped the connection.*compression: zlib"),
    ],
    ids=["size", "checked-size", "compression"],
)
def test_open_with_mismatched_server_raises(server_settings, message):
    with closing(FakeServer(**server_settings)) as server, pytest.raises(BenchError, match=message):
        open_test_slm("slmpy-remote", **server.connection_settings)


def test_open_with_other_protocol_reports_reply(server):
    server.reply = b"HTTP/1.1 400"
    with pytest.raises(BenchError, match="answered b'H"):
        open_test_slm("slmpy-remote", **server.connection_settings)


def test_open_with_occupied_server_times_out(server):
    with (
        open_test_slm("slmpy-remote", **server.connection_settings),
        pytest.raises(BenchError, match=r"within 0\.1 s\. Restart it"),
    ):
        open_test_slm("slmpy-remote", timeout_s=0.1, **server.connection_settings)


def test_show_image_after_timeout_waits_for_late_reply(server):
    with open_test_slm("slmpy-remote", timeout_s=0.5, **server.connection_settings) as slm:
        server.reply_enabled.clear()
        with pytest.raises(BenchError, match="did not answer"):
            slm.show_image(IMAGE)
        threading.Timer(0.05, server.reply_enabled.set).start()
        slm.show_image(~IMAGE)
        assert np.array_equal(server.frames[-1], ~IMAGE)
    assert not server.has_overrun


def test_show_image_skips_idle_error_replies(server):
    with open_test_slm("slmpy-remote", **server.connection_settings) as slm:
        server.reply = b"errerrerrdone"
        for image in (IMAGE, ~IMAGE):
            slm.show_image(image)
            assert np.array_equal(server.frames[-1], image)


def test_close_resets_server_connection(server):
    with open_test_slm("slmpy-remote", **server.connection_settings):
        pass
    assert wait_until(lambda: isinstance(server.exit_error, ConnectionResetError))


@needs_slmpy
def test_real_server_accepts_frame_after_idle_timeout_and_exits_with_client():
    with real_server(idle_timeout_s=0.3) as (process, settings, desktop):
        with open_test_slm("slmpy-remote", **settings) as slm:
            for image in (IMAGE, ~IMAGE):
                time.sleep(0.4)
                slm.show_image(image)
            assert wait_until(lambda: np.array_equal(desktop.read_pixels(), convert_to_rgb24(~IMAGE)))
        assert process.wait(20) == 0
