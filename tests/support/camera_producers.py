"""The simulated GenTL producers: viky.cti, which genicam ships, and TLSimu.cti, which genicam 1.4.0 shipped."""

import os
from pathlib import Path

import genicam
import pytest

from drivers.camera.settings import GenICamSettings

VIKY = Path(genicam.__file__).with_name("viky.cti")
TLSIMU = os.environ.get("FIBERPILOT_TLSIMU")
SHAPE = (100, 128)
ROI = {"height_px": SHAPE[0], "width_px": SHAPE[1]}

needs_tlsimu = pytest.mark.skipif(not TLSIMU, reason="FIBERPILOT_TLSIMU does not name a TLSimu.cti")


def open_viky(**settings):
    return GenICamSettings(**{"producer": VIKY, "serial": 0, "roi": ROI} | settings).open(Path())


def open_tlsimu(**settings):
    defaults = {"producer": TLSIMU, "serial": "SN_InterfaceB_0", "roi": ROI, "timeout_s": 1}
    return GenICamSettings(**defaults | settings).open(Path())


def get_acquirer(camera):
    return camera._stream._acquirer


def get_node_map(camera):
    return get_acquirer(camera).remote_device.node_map
