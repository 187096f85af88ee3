"""The keys of the config's `bench` section that the Set up page edits. Other keys keep their values from the file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from app.config.writer import set_dotted_keys
from drivers.emulator.settings import EMULATOR_PRESETS as FIBERS
from drivers.slm.panel.settings import PANEL_PRESETS as PANELS

DRIVER_LABELS = {"emulator": "Emulator", "devices": "SLM and camera", "function": "Python function"}
INSTRUMENT_SECTIONS = ("shutter", "power_meter", "sample_meter", "laser")
SLM_KEYS = {"screen": ("monitor",), "slmpy": ("monitor", "python"), "slmpy-remote": ("host", "port")}


@dataclass(frozen=True)
class FieldSpec:
    """One row of the bench form.

    `key` is a dotted path relative to `bench`. A "scanned" editor suggests the devices that a scan found. A "measured"
    editor can only remove a value that Check stored.
    """

    key: str
    label: str
    tooltip: str
    editor_type: Literal["number", "pair", "text", "file", "choice", "scanned", "measured"] = "number"
    placeholder: str = ""  # describes the default
    options: Sequence[Any] = ()
    is_advanced: bool = False


AdvancedField = partial(FieldSpec, is_advanced=True)

PRESET_TOOLTIP = "quick: 25 µm core, 26 × 26 macropixels. paper: 50 µm, 51 × 51. large: 105 µm, 110 × 110."
PLANE_TOOLTIP = "Imaged on the facet, or in the lens's back focal plane."
POLARISER_TOOLTIP = "In front of the camera. A splitter images both polarisations side by side."
DRIFT_TOOLTIP = "Speckle decorrelation time, at 20 frames/s."
PANEL_TOOLTIP = "For another SLM, choose none and set Panel under Advanced."
FLATNESS_TOOLTIP = "Manufacturer's correction, unless its software applies it."

MEASURED_FIELDS = [
    AdvancedField("lag_frames", "Lag (frames)", "Camera lag behind the SLM. Check measures it.", placeholder="0"),
    FieldSpec("phase_curve", "Phase curve", "The SLM phase response measured by Check.", "measured"),
]
EMULATOR_FIELDS = [
    FieldSpec("preset", "Fiber", PRESET_TOOLTIP, "choice", options=list(FIBERS)),
    FieldSpec("seed", "Seed", "Random seed of the emulated fiber.", placeholder="0"),
    AdvancedField("fiber.profile", "Core", "The core's index profile.", "choice", options=("step", "graded")),
    AdvancedField("camera.polariser", "Polariser", POLARISER_TOOLTIP, "choice", options=(True, False, "splitter")),
    AdvancedField("launch.plane", "SLM plane", PLANE_TOOLTIP, "choice", options=("image", "fourier")),
    AdvancedField("slm.input_shape", "Macropixels", "Rows and columns.", "pair", "preset"),
    AdvancedField("camera.frame_shape", "Frame (px)", "Camera rows and columns.", "pair", "preset"),
    AdvancedField("matrix.file", "Measured matrix", "Emulate a measured transmission matrix.", "file", "none"),
    AdvancedField("fiber.drift_time_s", "Drift time (s)", DRIFT_TOOLTIP, placeholder="3600"),
    AdvancedField("slm.stroke", "Stroke (× 2π)", "Emulated fault: 0.8 is a phase stroke 20% short.", placeholder="1"),
    AdvancedField("camera.late_frames", "Late frames", "Emulated fault: camera lag behind the SLM.", placeholder="0"),
    *MEASURED_FIELDS,
]
DEVICE_FIELDS = [
    FieldSpec("panel.preset", "SLM", PANEL_TOOLTIP, "choice", options=[*PANELS, None]),
    FieldSpec("slm.driver", "SLM driver", "screen needs no additional software.", "choice", options=list(SLM_KEYS)),
    FieldSpec("slm.monitor", "Monitor", "A name or an index.", "scanned", "Auto"),
    FieldSpec("slm.python", "Python", "An interpreter that has slmPy.", "file", "current"),
    FieldSpec("slm.host", "Host", "The computer that runs slmPy's server.", "text"),
    FieldSpec("slm.port", "Port", "Port of the slmPy server.", placeholder="9999"),
    FieldSpec("input_shape", "Macropixels", "Rows and columns. Aim for 2.5 macropixels per mode.", "pair"),
    FieldSpec("camera.producer", "Camera .cti", "The GenTL producer that came with the camera.", "file", "required"),
    FieldSpec("camera.serial", "Camera serial", "Needed with several cameras.", "scanned", "Auto"),
    FieldSpec("shutter.resource", "Shutter", "A Thorlabs SC10's port, such as COM3.", "scanned", "none"),
    FieldSpec("power_meter.resource", "Power meter", "A Thorlabs meter's VISA name.", "scanned", "none"),
    FieldSpec("power_meter.wavelength_nm", "Wavelength (nm)", "For the power meter.", placeholder="required"),
    FieldSpec("laser.resource", "Laser", "A Coherent OBIS's port.", "scanned", "none"),
    FieldSpec("laser.max_power_mw", "Max power (mW)", "The laser is never set higher.", placeholder="required"),
    AdvancedField("settle_s", "Settling (s)", "Delay from mask display to exposure.", placeholder="0.15"),
    AdvancedField("camera.exposure_s", "Exposure (s)", "Exposure for speckle.", placeholder="Auto"),
    AdvancedField("sample_meter.resource", "Sample meter", "A meter behind the sample.", "scanned", "none"),
    AdvancedField("sample_meter.wavelength_nm", "Sample λ (nm)", "For the sample meter.", placeholder="required"),
    AdvancedField("camera.gain_db", "Gain (dB)", "Camera gain.", placeholder="0"),
    AdvancedField("camera.gain_raw", "Gain (raw)", "For a camera with no gain in dB.", placeholder="minimum"),
    AdvancedField("panel.shape", "Panel (px)", "SLM rows and columns.", "pair", "preset"),
    AdvancedField("panel.grating_px", "Grating (px)", "Carrier period in y and x; 0 for none.", "pair", "0"),
    AdvancedField("panel.grey_2pi", "Grey for 2π", "Grey level for a 2π phase shift.", placeholder="full range"),
    AdvancedField("panel.flatness", "Flatness map", FLATNESS_TOOLTIP, "file", "none"),
    *MEASURED_FIELDS,
]
FUNCTION_FIELDS = [
    FieldSpec("function", "Function", "module:function, beside the config or on PYTHONPATH.", "text", "my_rig:measure"),
    FieldSpec("input_shape", "Macropixels", "Rows and columns of a mask.", "pair"),
    FieldSpec("full_scale", "Full scale (counts)", "Saturation level of the camera.", placeholder="required"),
    AdvancedField("batch", "Batch", "Maximum masks per call.", placeholder="Auto"),
    *MEASURED_FIELDS,
]
DRIVER_FIELDS = {"emulator": EMULATOR_FIELDS, "devices": DEVICE_FIELDS, "function": FUNCTION_FIELDS}
INITIAL_SETTINGS: dict[str, dict[str, Any]] = {
    "emulator": {"driver": "emulator"},
    "devices": {"driver": "devices", "input_shape": [32, 32], "panel": {"preset": next(iter(PANELS))}, "camera": {}},
    "function": {"driver": "function", "input_shape": [32, 32]},
}


def get_nested_value(tree: Any, key: str) -> Any:
    """Return the value at the dotted `key` in nested mappings, or None if it is absent."""
    for part in key.split("."):
        tree = tree.get(part) if isinstance(tree, Mapping) else None
    return tree


def has_genicam(settings: Mapping[str, Any]) -> bool:
    """Return whether the bench `settings` use the GenICam camera driver, which is the default."""
    return get_nested_value(settings, "camera.driver") in (None, "genicam")


def is_field_applicable(field: FieldSpec, settings: Mapping[str, Any]) -> bool:
    """Return whether the form should show `field` for the bench `settings`."""
    section, _, name = field.key.partition(".")
    if field.editor_type == "measured":
        return bool(settings.get(field.key))
    if settings.get("driver") == "devices" and section == "slm" and name != "driver":
        return name in SLM_KEYS.get(get_nested_value(settings, "slm.driver") or "screen", ())
    if field.key in ("camera.producer", "camera.serial"):
        return has_genicam(settings)
    return section not in INSTRUMENT_SECTIONS or name == "resource" or bool(settings.get(section))


def parse_number(text: str) -> Any:
    """Parse `text` as an int or a float. Return None if empty, and other text unchanged for validation to reject."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text or None


def with_setting(settings: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return a copy of `settings` with the dotted `key` set to `value`.

    None removes the key, and also its section if that becomes empty or the key is its `resource` or `file`.
    """
    section, _, name = key.partition(".")
    tree = set_dotted_keys(settings, {key: value})
    if key == "slm.driver":
        valid_keys = "driver", *SLM_KEYS[value]
        tree["slm"] = {slm_key: slm_value for slm_key, slm_value in tree["slm"].items() if slm_key in valid_keys}
    if value is None:
        del (tree[section] if name else tree)[name or section]
        if name and (name in ("resource", "file") or not tree[section]):
            del tree[section]
    return tree
