"""Reset the modes, image processing and geometry that other software may have left enabled in a camera."""

from drivers.camera.genicam.features import CameraFeatures
from drivers.camera.genicam.pixel_formats import CONVERTER_DEPTH_FEATURES, parse_bit_depth

# Features that override the exposure or the gain, or make counts nonlinear, with their neutral values. Failure to reset
# one is an error. Sequencers come first, because they lock other features.
NEUTRAL_PROCESSING_VALUES: dict[str, str | bool | int] = {
    "SequencerMode": "Off",
    "SequencerConfigurationMode": "Off",
    "SequenceEnable": False,
    "SequenceConfigurationMode": "Off",
    "pgrHDRModeEnabled": False,
    "HDR_Mode": "Off",
    "ExposureTimeMode": "Standard",
    "AnalogGain": "x1",
    "DigitalShift": 0,
    "LUTEnable": "Off",
    "ContrastEnable": False,
    "ContrastAuto": "Off",
    "ContrastMode": "ContrastMode_Off",
    "BslContrast": 0,
    "BslBrightness": 0,
    "ConvolutionMode": "Off",
    "DenoisingEnable": False,
    "PgiMode": "Off",
    "ImageCompressionMode": "Off",
}
# Features that change which sensor pixels are in a frame, with each vendor's spelling of the neutral value. A read-only
# feature is skipped: it is either fixed or derived from another.
NEUTRAL_GEOMETRY_VALUES: dict[str, tuple[str | bool | int, ...]] = {
    "VideoMode": ("Mode0",),
    "Binning": ("BinOff",),
    "BinningMethod": ("Disable",),
    "LegacyBinningVertical": ("Off",),
    "BinningHorizontal": (1, "X1"),
    "BinningVertical": (1, "X1"),
    "DecimationHorizontal": (1,),
    "DecimationVertical": (1,),
    "ImageScaling": ("Off",),
    "ScalingHorizontalAbs": (1,),
    "ScalingVerticalAbs": (1,),
    "StackedZoneImagingEnable": (False,),
    "ReverseX": (False,),
    "ReverseY": (False,),
    "HorizontalFlip": ("OFF",),
}
GEOMETRY_SELECTORS = ("BinningSelector", "DecimationSelector")  # the sensor and the processor each have a value


def reset_features(features: CameraFeatures) -> None:
    """Set the processing and geometry features to their neutral values, and select the highest converter depth."""
    for name, value in NEUTRAL_PROCESSING_VALUES.items():
        features.set_if_supported(name, value)
    _reset_geometry(features)
    for selector in filter(features.is_writable, GEOMETRY_SELECTORS):
        for entry in features.list_entries(selector):
            features.set_value(selector, entry)
            _reset_geometry(features)
    for name in filter(features.is_writable, CONVERTER_DEPTH_FEATURES):
        if depths := [entry for entry in features.list_entries(name) if parse_bit_depth(entry)]:
            features.set_value(name, max(depths, key=parse_bit_depth))


def _reset_geometry(features: CameraFeatures) -> None:
    for name in filter(features.is_writable, NEUTRAL_GEOMETRY_VALUES):
        for value in NEUTRAL_GEOMETRY_VALUES[name]:
            features.set_if_supported(name, value)
