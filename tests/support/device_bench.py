"""A fake SLM and camera with a fiber between them, behind the real drivers."""

from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from app.config.schema import Config
from drivers.bench import devices
from drivers.types import BenchError
from tests.support.fakes.instruments import FakeObis, FakePM100, FakeSC10
from tests.support.simulated_bench import FAST_ACTOR_SETTINGS, SimulatedBench

SHAPE, MACRO_PX, PERIOD_PX = (120, 150), 8, 4
ACTIVE_AREA = np.s_[4:116, 19:131]
FLATNESS_MAP = np.rint(40 * np.sin(np.arange(SHAPE[0])[:, None] / 9) * np.cos(np.arange(SHAPE[1]) / 13)) % 256


class FakeOptics:
    """A fake SLM and camera. The first diffraction order of a non-flat panel enters a simulated fiber.

    Replace `read_pixels` to take the panel's grey levels from another SLM.
    """

    shape, full_scale = SHAPE, 4095

    def __init__(self, stroke=1.0):
        self.rig, self.stroke, self.exposure_s = SimulatedBench(), stroke, 0.05
        self.picture, self.shown_images = None, []
        self.read_pixels, self.power = lambda: self.picture, lambda: 1.0
        self.frame_count, self.lost_at, self.closed = 0, np.inf, 0

    def show_image(self, image):
        self.picture = image.copy()
        self.shown_images.append(self.picture)

    def set_exposure(self, exposure_s):
        self.exposure_s = min(max(exposure_s, 1e-5), 1)
        return self.exposure_s

    def grab_frame(self):
        if self.frame_count >= self.lost_at:
            raise BenchError("The camera was unplugged.")
        self.frame_count += 1
        phase_cycles = (self.stroke * self.read_pixels() - FLATNESS_MAP) / 256 - np.arange(SHAPE[1]) / PERIOD_PX
        input_field = np.exp(2j * np.pi * phase_cycles[ACTIVE_AREA]).reshape(14, MACRO_PX, 14, MACRO_PX).mean((1, 3))
        intensity = (
            1e5 * self.exposure_s * self.power() * np.abs(input_field.ravel() @ self.rig.matrix).reshape(26, 26) ** 2
        )
        return (self.rig.rng.poisson(intensity) + 100).clip(0, 4095).astype(np.uint16)

    def close(self):
        self.closed += 1


def create_device_config(**bench):
    Image.fromarray(FLATNESS_MAP.astype(np.uint8)).save("bow.bmp")
    panel = {"shape": SHAPE, "macro_px": MACRO_PX, "grating_px": (0, PERIOD_PX), "flatness": "bow.bmp"}
    defaults = {"driver": "devices", "input_shape": (14, 14), "settle_s": 0, "camera": {"producer": "a.cti"}}
    return Config(bench=defaults | {"panel": panel} | bench, actor=FAST_ACTOR_SETTINGS)


@pytest.fixture
def table(monkeypatch):
    table = FakeOptics()
    monkeypatch.setattr(devices.GenICamSettings, "open", lambda *_: table)
    monkeypatch.setattr(devices, "open_slm", lambda *_, **__: table)
    return table


@pytest.fixture
def instruments():
    with ExitStack() as stack:
        fakes = {"shutter": FakeSC10(), "power_meter": FakePM100(), "laser": FakeObis()}
        shutter, meter, laser = map(stack.enter_context, fakes.values())
        sections = {name: fake.config for name, fake in fakes.items()}
        sections["power_meter"] |= {"wavelength_nm": 532}
        sections["laser"] |= {"max_power_mw": 10}
        yield shutter, meter, laser, sections
