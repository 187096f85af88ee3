"""The contract of every SLM driver. To add a driver, list a context manager that yields an `SlmCase` in `CASES`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from drivers.emulator.devices import EmulatedSLM
from drivers.emulator.settings import EmulatedSLMSettings
from drivers.slm.base import SLM
from drivers.types import BenchError
from tests.support.slm_fixtures import (
    REAL_PYTHON,
    SHAPE,
    FakeServer,
    FakeSlmpy,
    needs_slmpy,
    needs_xvfb,
    open_test_slm,
    real_server,
)
from tests.support.virtual_desktop import convert_to_rgb24, generate_noise, virtual_desktop, wait_until


@dataclass
class SlmCase:
    slm: SLM  # of shape SHAPE
    read_pixels: Callable  # returns the displayed image, as (H, W) 0xRRGGBB, read without the driver
    supports_colour: bool = True
    paints_after_reply: bool = False  # the display acknowledges an image before painting it

    def is_displayed(self, image):
        return wait_until(
            lambda: np.array_equal(self.read_pixels(), convert_to_rgb24(image)), 20 if self.paints_after_reply else 0
        )


@contextmanager
def open_screen_case(directory, scale):
    with virtual_desktop(SHAPE) as desktop, open_test_slm("screen", desktop.env | {"QT_SCALE_FACTOR": scale}) as slm:
        yield SlmCase(slm, desktop.read_pixels)


@contextmanager
def open_fake_slmpy_case(directory):
    fake = FakeSlmpy(directory)
    with open_test_slm("slmpy", fake.env) as slm:
        yield SlmCase(slm, fake.read_pixels)


@contextmanager
def open_fake_remote_case(directory):
    with closing(FakeServer()) as server, open_test_slm("slmpy-remote", **server.connection_settings) as slm:
        yield SlmCase(slm, server.read_pixels, supports_colour=False)


@contextmanager
def open_real_slmpy_case(directory):
    with (
        virtual_desktop(SHAPE, desk_columns=0) as desktop,
        open_test_slm("slmpy", desktop.env | {"GDK_SCALE": "2"}, python=REAL_PYTHON, monitor=0) as slm,
    ):
        yield SlmCase(slm, desktop.read_pixels)


@contextmanager
def open_real_remote_case(directory):
    with real_server() as (_, settings, desktop), open_test_slm("slmpy-remote", **settings) as slm:
        yield SlmCase(slm, desktop.read_pixels, supports_colour=False, paints_after_reply=True)


@contextmanager
def open_emulated_case(directory):
    slm = EmulatedSLM(EmulatedSLMSettings(macro_px=3), (SHAPE[0] // 3, SHAPE[1] // 3))
    yield SlmCase(slm, lambda: convert_to_rgb24(slm.image), supports_colour=False)


CASES = [
    pytest.param(open_emulated_case, id="emulated"),
    pytest.param(partial(open_screen_case, scale="1"), id="screen", marks=needs_xvfb),
    pytest.param(partial(open_screen_case, scale="1.5"), id="screen-scaled", marks=needs_xvfb),
    pytest.param(open_fake_slmpy_case, id="slmpy"),
    pytest.param(open_fake_remote_case, id="remote"),
    pytest.param(open_real_slmpy_case, id="real-slmpy", marks=needs_slmpy),
    pytest.param(open_real_remote_case, id="real-remote", marks=needs_slmpy),
]


@pytest.fixture(scope="module", params=CASES)
def open_case(request):
    return request.param


@pytest.fixture(scope="module")
def slm_case(open_case, tmp_path_factory):
    with open_case(tmp_path_factory.mktemp("slm")) as slm_case:
        yield slm_case


def test_slm_opens_black_and_rejects_images_after_close(open_case, tmp_path):
    with open_case(tmp_path) as slm_case:
        assert slm_case.slm.shape == SHAPE
        assert slm_case.is_displayed(np.zeros(SHAPE, np.uint8))
        slm_case.slm.close()
        slm_case.slm.close()
        with pytest.raises(BenchError, match="closed"):
            slm_case.slm.show_image(generate_noise(SHAPE))


def test_show_image_displays_exact_pixels_on_return(slm_case):
    for seed in range(10):
        image = generate_noise(SHAPE, seed=seed)
        slm_case.slm.show_image(image)
        assert slm_case.is_displayed(image)


def test_show_image_in_colour_is_exact_or_rejected(slm_case):
    image = generate_noise(SHAPE, np.uint32)
    if slm_case.supports_colour:
        slm_case.slm.show_image(image)
        assert slm_case.is_displayed(image)
    else:
        with pytest.raises(BenchError, match="only 8-bit grey"):
            slm_case.slm.show_image(image)


def test_show_image_allows_caller_to_reuse_array(slm_case):
    image = generate_noise(SHAPE)
    slm_case.slm.show_image(image)
    image[:] = 0
    assert slm_case.is_displayed(generate_noise(SHAPE))


def test_show_image_accepts_any_memory_layout(slm_case):
    read_only_image = np.broadcast_to(generate_noise(SHAPE[1]), SHAPE)
    for image in (generate_noise(SHAPE[::-1]).T, generate_noise(SHAPE)[::-1, ::-1], read_only_image):
        slm_case.slm.show_image(image)
        assert slm_case.is_displayed(image)


def test_show_image_works_from_any_thread(slm_case):
    images = [generate_noise(SHAPE, seed=seed) for seed in range(20, 26)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(slm_case.slm.show_image, images))
        pool.submit(slm_case.slm.show_image, images[0]).result()
    assert slm_case.is_displayed(images[0])


@pytest.mark.parametrize(
    ("invalid_image", "message"),
    [
        (np.zeros(SHAPE), "float64"),
        (np.zeros(SHAPE, np.uint16), "uint16"),
        (np.zeros(SHAPE[::-1], np.uint8), r"\(150, 90\)\. It is transposed"),
        (np.zeros((45, 75), np.uint8), r"\(45, 75\)"),
        (np.zeros((*SHAPE, 3), np.uint8), r"\(90, 150, 3\)"),
    ],
    ids=["float64", "uint16", "transposed", "half", "channels"],
)
def test_show_image_with_invalid_image_raises_and_keeps_display(slm_case, invalid_image, message):
    slm_case.slm.show_image(generate_noise(SHAPE))
    with pytest.raises(BenchError, match=message):
        slm_case.slm.show_image(invalid_image)
    assert slm_case.is_displayed(generate_noise(SHAPE))
