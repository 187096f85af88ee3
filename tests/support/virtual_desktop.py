"""A virtual X desktop with an SLM on it, whose pixels are read without a GUI toolkit.

with virtual_desktop((1200, 1920)) as desktop, mock.patch.dict(os.environ, desktop.env):
    slm = open_slm(ScreenSettings(driver="screen"), (1200, 1920), Path())
    slm.show_image(image)
    assert (desktop.read_pixels() == convert_to_rgb24(image)).all()
"""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ImageGrab

HAS_XVFB = all(map(shutil.which, ["Xvfb", "xrandr"]))
XORG = Path("/usr/lib/xorg/Xorg")  # the `Xorg` command may be a wrapper that requires a console
HAS_XORG = HAS_XVFB and (XORG.parent / "modules/drivers/dummy_drv.so").exists()
_XORG_CONFIG = """
Section "Device"
    Identifier "card"
    Driver "dummy"
    VideoRam 32768
EndSection
Section "Screen"
    Identifier "screen"
    Device "card"
    DefaultDepth 24
EndSection
Section "ServerFlags"
    Option "AutoAddDevices" "false"
    Option "AutoAddGPU" "false"
EndSection
"""


def convert_to_rgb24(image):
    """Return a grey or colour `image` as 0xRRGGBB."""
    return image * np.uint32(0x010101) if image.dtype == np.uint8 else image & 0xFFFFFF


def pack_rgb(rgb):
    """Return the (H, W, 3) array `rgb` as (H, W) 0xRRGGBB."""
    return rgb @ np.array([1 << 16, 1 << 8, 1], np.uint32)


def generate_noise(shape, dtype=np.uint8, seed=0):
    low, high = (0, 256) if dtype == np.uint8 else (0xFF000000, 2**32)
    return np.random.default_rng(seed).integers(low, high, shape, dtype)


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


class Desktop:
    """An X display. `env` holds the environment variables that select it."""

    def __init__(self, display):
        self.env = {"DISPLAY": display, "QT_QPA_PLATFORM": "xcb"}

    def run_command(self, *command):
        return subprocess.run(command, env=os.environ | self.env, check=True, capture_output=True, text=True).stdout

    @contextmanager
    def window_manager(self):
        with run_process(
            self.env, "openbox", "--sm-disable", "--startup", "echo ready", stdout=subprocess.PIPE
        ) as openbox:
            assert b"ready\n" in openbox.stdout
            yield


class XvfbDesktop(Desktop):
    """One Xvfb screen split into monitors. Qt detects them, but not their resizing. wx detects one screen."""

    def __init__(self, display, framebuffer, shape):
        super().__init__(display)
        self._framebuffer, self._shape = framebuffer, shape
        self._monitor_slices = {}

    def add_monitor(self, name, shape, left, primary=False):
        rows, columns = shape
        geometry = f"{columns}/{columns // 4}x{rows}/{rows // 4}+{left}+0"
        self.run_command("xrandr", "--setmonitor", "*" * primary + name, geometry, "screen" if primary else "none")
        self._monitor_slices[name] = np.s_[:rows, left : left + columns]

    def remove_monitor(self, name):
        self.run_command("xrandr", "--delmonitor", name)

    def read_pixels(self, name="SLM"):
        """Return the current pixels of monitor `name`, including the cursor, as (H, W) 0xRRGGBB."""
        pixel_count = self._shape[0] * self._shape[1]
        screen = np.fromfile(self._framebuffer, np.uint32, offset=self._framebuffer.stat().st_size - 4 * pixel_count)
        return screen.reshape(self._shape)[self._monitor_slices[name]] & 0xFFFFFF


class XorgDesktop(Desktop):
    """Two outputs of Xorg's dummy graphics card, of which the second is the SLM."""

    SHAPE = (480, 640)

    def configure_slm_output(self, *options):
        self.run_command("xrandr", "--output", "DUMMY1", *options)

    def read_pixels(self, left=800, top=0):
        box = (left, top, left + self.SHAPE[1], top + self.SHAPE[0])
        return pack_rgb(np.asarray(ImageGrab.grab(box, xdisplay=self.env["DISPLAY"])))


@contextmanager
def run_process(env, *command, **options):
    with subprocess.Popen(command, env=os.environ | env, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def run_x_server(*command):
    """Run an X server on a free display, and yield the display's name."""
    command = [*command, "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with run_process({}, *command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{int(server.stdout.readline())}"


@contextmanager
def virtual_desktop(*shapes, desk_columns=64, depth=24):
    """Yield a desktop with monitors DESK (primary), then SLM, SLM2 ... of `shapes`. `desk_columns=0` omits DESK.

    The background is a pattern, and the cursor is visible at the centre, so that tests detect either.
    """
    rows = max(shape[0] for shape in shapes)
    monitors = {"DESK": (rows, desk_columns)} if desk_columns else {}
    monitors |= {f"SLM{number if number > 1 else ''}": shape for number, shape in enumerate(shapes, 1)}
    columns = sum(shape[1] for shape in monitors.values())
    with (
        tempfile.TemporaryDirectory() as directory,
        run_x_server("Xvfb", "-screen", "0", f"{columns}x{rows}x{depth}", "-fbdir", directory, "-retro") as display,
    ):
        desktop = XvfbDesktop(display, Path(directory, "Xvfb_screen0"), (rows, columns))
        left = 0
        for name, shape in monitors.items():
            desktop.add_monitor(name, shape, left, primary=left == 0)
            left += shape[1]
        yield desktop


@contextmanager
def dual_output_desktop():
    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "xorg.conf")
        config.write_text(_XORG_CONFIG)
        with run_x_server(XORG, "-config", config, "-logfile", config.with_suffix(".log")) as display:
            desktop = XorgDesktop(display)
            desktop.run_command("xrandr", "--output", "DUMMY0", "--mode", "800x600", "--primary")
            for mode in ("640x480", "800x600"):
                desktop.run_command("xrandr", "--addmode", "DUMMY1", mode)
            desktop.configure_slm_output("--mode", "640x480", "--right-of", "DUMMY0")
            desktop.run_command("xrandr")  # an output counts as connected once it has been probed
            yield desktop
