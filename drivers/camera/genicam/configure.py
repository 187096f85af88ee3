"""Configure a camera's response, pixel format, region of interest and trigger."""

import math

from drivers.camera.genicam.features import CameraFeatures
from drivers.camera.genicam.pixel_formats import BYTE_ORDER_FEATURE
from drivers.camera.settings import PIXEL_FORMATS, Roi, TriggerMode
from drivers.types import MAX_FRAME_SIDE, MIN_FRAME_SIDE, BenchError, Shape

# The values that give linear counts, under the standard feature names and some vendors' older names.
LINEAR_FEATURE_VALUES: dict[str, str | bool] = {
    "AcquisitionMode": "Continuous",
    "ExposureMode": "Timed",
    "ExposureAuto": "Off",
    "GainAuto": "Off",
    "BlackLevelAuto": "Off",
    "GammaEnable": False,
    "GammaEnabled": False,
    "LUTEnable": False,
    "SharpeningEnable": False,
    "SharpnessEnabled": False,
    "TestPattern": "Off",
    "TestImageSelector": "Off",
    "GenDCStreamingMode": "Off",
}
FRAME_RATE_ENABLE_FEATURES = ("AcquisitionFrameRateEnable", "AcquisitionFrameRateEnabled")
# Disabled if writable, and harmless otherwise. A fixed frame rate limits the exposure and delays triggers.
OPTIONALLY_DISABLED_FEATURES = (*FRAME_RATE_ENABLE_FEATURES, "ChunkModeActive", "CenterX", "CenterY")
# These change the counts and have no standard neutral value, so a run records them and rejects a change.
RECORDED_FEATURES = ("BlackLevel", "BlackLevelRaw", "AnalogGain", "DigitalGain", "GainConversion", "GainMode")
# Point Grey cameras that have BYTE_ORDER_FEATURE send 16-bit pixels in an order that it does not determine.
BYTE_ORDER_FREE_FORMATS = ("Mono12p", "Mono12Packed")


def configure_linear_response(features: CameraFeatures) -> None:
    """Disable automatic adjustments, gamma, lookup tables and test patterns."""
    for name, value in LINEAR_FEATURE_VALUES.items():
        features.set_if_supported(name, value)
    for name in filter(features.is_writable, OPTIONALLY_DISABLED_FEATURES):
        features.set_if_supported(name, False)
    is_gamma_disabled = False in (features.get_value("GammaEnable"), features.get_value("GammaEnabled"))
    if not is_gamma_disabled and not math.isclose(features.get_value("Gamma", 1), 1, abs_tol=1e-3):
        features.set_value("Gamma", 1)


def get_recorded_features(features: CameraFeatures) -> dict[str, str | float]:
    """Return the values of those RECORDED_FEATURES that the camera has."""
    return {name: value for name in RECORDED_FEATURES if (value := features.get_value(name)) is not None}


def set_pixel_format(features: CameraFeatures, requested: str | None, *, legacy: bool) -> str:
    """Set and return the `requested` format, or else the preferred one. `legacy` ignores BYTE_ORDER_FREE_FORMATS."""
    is_writable = features.is_writable("PixelFormat")
    available = features.list_entries("PixelFormat") if is_writable else [features.get_value("PixelFormat")]
    usable = [name for name in PIXEL_FORMATS if name in available]
    if not usable:
        raise BenchError(f"The camera gives only {', '.join(map(str, available))}. Use a monochrome camera.")
    if requested and requested not in usable:
        raise BenchError(f"The camera has no pixel_format {requested}. Use one of {', '.join(usable)}.")
    if features.is_available(BYTE_ORDER_FEATURE) and not legacy:
        usable.sort(key=lambda name: name not in BYTE_ORDER_FREE_FORMATS)
    features.set_value("PixelFormat", requested or usable[0])
    return requested or usable[0]


def set_roi(features: CameraFeatures, roi: Roi | None) -> Shape:
    """Set exactly `roi`, or the whole sensor if it is None, and return the frame shape. Raise if that fails."""
    # An offset limits the size and the size limits the offset, so the offsets are minimized first.
    for name in filter(features.is_writable, ("OffsetX", "OffsetY")):
        features.set_value(name, features.get_range(name).low)
    if roi is None:
        width, height = (_find_nearest_value(features, name, math.inf) for name in ("Width", "Height"))
        if not all(MIN_FRAME_SIDE <= side <= MAX_FRAME_SIDE for side in (width, height)):
            raise BenchError(
                f"The sensor is {width} × {height} pixels, but each side must be {MIN_FRAME_SIDE} to {MAX_FRAME_SIDE}. "
                "Set roi to the region that contains the fiber."
            )
        roi = Roi(width_px=width, height_px=height)
    keys = {"Width": "width_px", "Height": "height_px", "OffsetX": "left_px", "OffsetY": "top_px"}
    for name, key in keys.items():
        value = getattr(roi, key)
        if (nearest := _find_nearest_value(features, name, value)) != value:
            limits = features.get_range(name) if features.is_writable(name) else None
            rule = f"takes {limits.low} to {limits.high} in steps of {limits.step}" if limits else "cannot change it"
            raise BenchError(f"roi.{key} is {value}, but the camera {rule}. Use {nearest}.")
        if features.is_available(name):
            features.set_value(name, value)
    for name, key in keys.items():
        if (actual := features.get_value(name, 0)) != getattr(roi, key):
            raise BenchError(f"The camera moved roi.{key} to {actual}. Choose a roi that its vendor's viewer accepts.")
    return roi.height_px, roi.width_px


def _find_nearest_value(features: CameraFeatures, name: str, value: float) -> int:
    limits = features.get_range(name) if features.is_writable(name) else None
    return int(limits.find_nearest(value) if limits else features.get_value(name, 0))


def set_trigger(features: CameraFeatures, trigger: TriggerMode) -> bool:
    """Configure the `trigger` mode, and return whether frames are software-triggered. "auto" falls back to none."""
    _disable_triggers(features)
    if trigger == "none":
        return False
    try:
        _enable_software_trigger(features)
    except BenchError:
        if trigger == "software":
            raise
        _disable_triggers(features)
        return False
    return True


def _enable_software_trigger(features: CameraFeatures) -> None:
    selectors = features.list_entries("TriggerSelector")
    frame_selectors = [name for name in ("FrameStart", "ExposureStart") if name in selectors]
    if frame_selectors:
        features.set_value("TriggerSelector", frame_selectors[0])
    if (frame_selectors or not selectors) and "On" in features.list_entries("TriggerMode"):
        # Some cameras accept a source only while the mode is off, and others list none until it is on.
        features.set_if_supported("TriggerSource", "Software")
        features.set_value("TriggerMode", "On")
        features.set_if_supported("TriggerSource", "Software")
        if features.get_value("TriggerSource") == "Software" and features.is_implemented("TriggerSoftware"):
            return
    raise BenchError("The camera has no software trigger. Set trigger to auto or none.")


def _disable_triggers(features: CameraFeatures) -> None:
    """Disable every trigger, because one that other software left enabled would block frames."""
    features.set_if_supported("TriggerMode", "Off")
    for selector in features.list_entries("TriggerSelector") if features.is_writable("TriggerSelector") else ():
        features.set_value("TriggerSelector", selector)
        features.set_if_supported("TriggerMode", "Off")
