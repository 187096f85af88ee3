"""How many camera models the GenICam driver opens with exposure and gain under control.

    python benchmarks/camera_models.py XML_DIRECTORY

XML_DIRECTORY holds GenICam XML files, such as xml/ of github.com/areaDetector/ADGenICam. Each file is loaded
unmodified on a memory port, and opened by the driver with default settings. This tests feature names, types, units,
formulas and locks. It does not test firmware or a producer: register contents are synthetic, and frames are blank.
"""

import argparse
from collections import Counter
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from camera_memory import MemoryCamera

from drivers.camera.genicam import configure, driver, reset
from drivers.camera.genicam.gain import GAIN_FEATURES, GAIN_STAGES
from drivers.camera.genicam.harvesters_wrapper import genapi
from drivers.camera.genicam.pixel_formats import BYTE_ORDER_FEATURE, CONVERTER_DEPTH_FEATURES
from drivers.camera.settings import PIXEL_FORMATS, GenICamSettings
from drivers.types import BenchError

CONTROLLED = "exposure and gain under control"
NO_GAIN = "opens with exposure under control, and has no gain feature"
EXPOSURE_FEATURES = ("ExposureTime", "ExposureTimeAbs", "ExposureTimeRaw")
TRIGGER_FEATURES = ("TriggerMode", "TriggerSource", "TriggerSoftware")
SELECTORS = ("GainSelector", "TriggerSelector", *reset.GEOMETRY_SELECTORS)
# (min, max, increment, initial value), in the order of filling in. A model's formulas can give other limits.
NUMBERS = {
    **dict.fromkeys(
        ["BinningHorizontal", "BinningVertical", "DecimationHorizontal", "DecimationVertical"], (1, 4, 1, 1)
    ),
    **dict.fromkeys(["Width", "Height"], (16, 512, 4, 64)),
    **dict.fromkeys(["OffsetX", "OffsetY"], (0, 448, 4, 0)),
    **dict.fromkeys(["ScalingHorizontalAbs", "ScalingVerticalAbs"], (0.125, 1, 0.001, 1)),
    **dict.fromkeys(["AcquisitionFrameRate", "AcquisitionFrameRateAbs"], (1, 100, 1, 10)),
    "ExposureTimeBaseAbs": (1, 1000, 1, 20),
    **dict.fromkeys(EXPOSURE_FEATURES, (20, 1_000_000, 1, 1000)),
    **dict.fromkeys(GAIN_FEATURES, (0, 24, 1, 12)),
    "Gamma": (0.25, 4, 0.01, 0.5),
    "DigitalShift": (0, 4, 1, 1),
    **dict.fromkeys(["BslContrast", "BslBrightness"], (0, 1, 0.01, 0.5)),
}
NEUTRAL_VALUES = (
    configure.LINEAR_FEATURE_VALUES
    | reset.NEUTRAL_PROCESSING_VALUES
    | {name: values[0] for name, values in reset.NEUTRAL_GEOMETRY_VALUES.items()}
)
FEATURES = (
    *SELECTORS,
    "PixelFormat",
    *NUMBERS,
    *TRIGGER_FEATURES,
    *NEUTRAL_VALUES,
    *configure.OPTIONALLY_DISABLED_FEATURES,
    *CONVERTER_DEPTH_FEATURES,
    BYTE_ORDER_FEATURE,
)
# Features that other software is assumed to have left enabled.
LEFTOVER_STATE = {
    "ExposureAuto": "Continuous",
    "GainAuto": "Continuous",
    "ReverseX": True,
    "SequencerMode": "On",
    "SequenceEnable": True,
    "pgrHDRModeEnabled": True,
}


class BlankAcquirer:
    """A fake of harvesters' ImageAcquirer that returns one blank frame per trigger."""

    num_buffers, num_awaiting_delivery = 3, 0

    def __init__(self, node_map):
        self.remote_device, self.data_streams = SimpleNamespace(node_map=node_map), [self]
        self._node_map, self._is_acquiring, self._pending_count = node_map, False, 0

    def add_callback(self, event, callback):
        pass

    def queue_buffer(self, buffer):
        pass

    def is_acquiring(self):
        return self._is_acquiring

    def start(self):
        self._set_acquiring(True)

    def stop(self):
        self._set_acquiring(False)

    def execute_command(self, features, name):
        self._node_map.get_node(name).execute()
        self._pending_count += name == "TriggerSoftware"

    def try_fetch(self, *, timeout, is_raw):
        nodes = self._node_map
        is_triggered = nodes.has_node("TriggerMode") and genapi.is_readable(nodes.TriggerMode)
        if is_triggered and nodes.TriggerMode.value == "On":
            if not self._pending_count:
                return None
            self._pending_count -= 1
        return SimpleNamespace(raw_buffer=bytes(2 * nodes.Width.value * nodes.Height.value), parent=self)

    def _set_acquiring(self, is_acquiring):
        self._is_acquiring = is_acquiring
        if self._node_map.has_node("TLParamsLocked"):  # as harvesters does
            self._node_map.TLParamsLocked.value = int(is_acquiring)


def get_unit_scale(device, name):
    """Return 1e6 if the feature `name` is in seconds, and otherwise 1."""
    return 1e6 if device.get_value(name, "unit") == "s" else 1


def initialise_features(device):
    names = list(filter(device.has_feature, dict.fromkeys(FEATURES)))
    for name in names:
        if name not in SELECTORS:
            initialise_value(device, name)
    for name in names:
        device.enable_feature(name, PIXEL_FORMATS if name == "PixelFormat" else None)


def initialise_value(device, name):
    node = device.firmware.get_node(name)
    if isinstance(node, genapi.IEnumeration):
        preferred = [entry for entry in node.symbolics if entry in (NEUTRAL_VALUES.get(name), "Off", "Mono8")]
        device.set_value(name, (preferred or node.symbolics)[0])
    elif name in NUMBERS:
        low, high, increment, value = (number / get_unit_scale(device, name) for number in NUMBERS[name])
        device.fit_limits(name, min=low, max=high, inc=increment)
        if not device.set_value(name, value):
            device.set_value(name, device.get_value(name, "max" if name in GAIN_FEATURES else "min") or 0)


def create_device(path):
    device = MemoryCamera(path)
    device.separate_register_blocks()
    selectors = list(filter(device.has_feature, SELECTORS))
    entries = {name: device.get_value(name, "symbolics") for name in selectors}
    if "GainSelector" in entries:
        entries["GainSelector"] = [stage for stage in entries["GainSelector"] if stage in GAIN_STAGES]
    for index in reversed(range(max(map(len, entries.values()), default=1))):
        for name in selectors:
            if index < len(entries[name]):
                device.set_value(name, entries[name][index])
        device.clear_selected_registers()
        initialise_features(device)
    for name, value in LEFTOVER_STATE.items():
        if device.has_feature(name):
            device.set_value(name, value)
    return device


def check_control(device, camera, node_map):
    """Return CONTROLLED or the reason for failure. Values are read from memory, not from the driver's node map."""
    if camera.exposure_s is None:
        return "opens, but its exposure is not writable"
    for name in filter(device.has_feature, LEFTOVER_STATE):
        if genapi.is_available(node_map.get_node(name)) and device.get_value(name) != NEUTRAL_VALUES[name]:
            return f"opens, but {name} stays on"
    exposure_name = next(filter(device.has_feature, EXPOSURE_FEATURES))
    for exposure_s in (0.002, 0.008):
        actual_s, stored = camera.set_exposure(exposure_s), device.get_value(exposure_name)
        camera.grab_frame()
        if (
            abs(actual_s / exposure_s - 1) > 0.02
            or abs(stored * get_unit_scale(device, exposure_name) / (1e6 * actual_s) - 1) > 1e-3
        ):
            return f"opens, but gives {actual_s:g} s ({exposure_name} {stored:g}) for an exposure of {exposure_s:g} s"
    gain_name = next(filter(device.has_feature, GAIN_FEATURES), None)
    if gain_name is None:
        return NO_GAIN
    if device.has_feature("GainSelector") and genapi.is_readable(node_map.GainSelector):
        device.set_value("GainSelector", node_map.GainSelector.value)
    value, low, high = (device.get_value(gain_name, attribute) for attribute in ("value", "min", "max"))
    if not low < high or abs(value - max(low, 0)) > 0.01 * (high - low):
        return f"opens, but {gain_name} is {value:g} of {low:g} to {high:g}"
    if not any(key.startswith("actual_gain") for key in camera.get_setup()):
        return "opens, but reports no gain"
    return CONTROLLED


def evaluate_model(path):
    device = create_device(path)
    if not all(map(device.has_feature, ("Width", "Height", "PixelFormat", "AcquisitionStart"))):
        return "describes no camera: it lacks Width, Height, PixelFormat or AcquisitionStart"
    if not any(map(device.has_feature, EXPOSURE_FEATURES)):
        return "has no ExposureTime feature"
    node_map = device.load_node_map()
    acquirer = BlankAcquirer(node_map)
    with (
        patch.object(driver, "connect_camera", lambda *_: nullcontext(acquirer)),
        patch.object(
            driver.CameraFeatures, "execute_command", lambda features, name: acquirer.execute_command(features, name)
        ),
    ):
        try:
            with closing(GenICamSettings(producer="memory.cti", timeout_s=0.5).open(Path())) as camera:
                return check_control(device, camera, node_map)
        except BenchError as error:
            return f"fails: {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("xml_directory", type=Path)
    paths = sorted(parser.parse_args().xml_directory.glob("*.xml"))
    if not paths:
        parser.error("xml_directory holds no .xml file")
    outcome_counts = Counter()
    for path in paths:
        outcome = evaluate_model(path)
        outcome_counts[outcome] += 1
        if outcome != CONTROLLED:
            print(f"{path.stem}: {outcome}", flush=True)
    print(f"{outcome_counts[CONTROLLED]} of {len(paths)} files open with {CONTROLLED}.")


if __name__ == "__main__":
    main()
