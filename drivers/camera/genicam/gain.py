"""Set a camera's gain, whether its feature is in decibels, a linear factor or device-specific units."""

import math
from dataclasses import dataclass

from drivers.camera.genicam.features import CameraFeatures, FeatureRange
from drivers.camera.settings import GenICamSettings
from drivers.types import BenchError

GAIN_FEATURES = ("Gain", "GainAbs", "GainRaw", "DigitalGain")
LEGACY_GAIN_FEATURES = ("Gain", "GainAbs")
# Values of GainSelector. The last one that the camera has receives the configured gain, and the others are reset.
GAIN_STAGES = ("DigitalAll", "AnalogAll", "All")
READBACK_TOLERANCE = 1.0  # cameras round to an unreported step: at most 1 dB, or 1 device-specific unit
FACTOR_TOLERANCE = 0.125  # relative, about 1 dB


@dataclass(frozen=True)
class GainControl:
    """The gain feature of the selected stage. `unit` is "dB", "factor" or "raw"."""

    features: CameraFeatures
    name: str
    unit: str

    @classmethod
    def from_features(cls, features: CameraFeatures) -> "GainControl | None":
        """Return the control of the first writable gain feature, else the first readable one, else None."""
        names = [name for name in GAIN_FEATURES if isinstance(features.get_value(name), int | float)]
        name = features.find_writable(*names) or next(iter(names), None)
        if name is None:
            return None
        unit = features.get_unit(name)
        is_factor = name != "GainRaw" and (unit == "x" or (not unit and 0 < features.get_range(name).low <= 1))
        return cls(features, name, "dB" if unit == "db" else "factor" if is_factor else "raw")

    def get_setup(self) -> dict[str, float]:
        """Return the gain read back from the camera, in decibels if its unit is known."""
        value = self.features.get_value(self.name)
        return {"actual_gain_raw": value} if self.unit == "raw" else {"actual_gain_db": round(self._to_db(value), 2)}

    def set_value(self, gain_db: float | None = None, gain_raw: float | None = None) -> None:
        """Set `gain_db` or `gain_raw`, or raise BenchError if the camera cannot apply it.

        With neither, set the value nearest to 0 dB or to raw 0, and leave a read-only gain unchanged.
        """
        if gain_db is not None and self.unit == "raw":
            advice = "Replace gain_db with gain_raw."
            raise BenchError(f"The camera has no gain in dB: its {self.name} states no unit. {advice}")
        if gain_raw is not None and self.unit != "raw":
            raise BenchError(f"The camera's {self.name} converts to dB. Replace gain_raw with gain_db.")
        key, requested = ("gain_raw", gain_raw) if self.unit == "raw" else ("gain_db", gain_db)
        if not self.features.is_writable(self.name):
            if requested is not None:
                raise BenchError(f"The camera's {self.name} is read-only. Remove {key}.")
            return
        limits = self.features.get_range(self.name)
        if requested is not None:
            self._check_range(key, requested, limits)
        if self.unit == "factor":
            factor = limits.find_nearest(10 ** ((requested or 0) / 20))
            self.features.set_value(self.name, factor, FACTOR_TOLERANCE * factor)
        else:
            self.features.set_value(self.name, limits.find_nearest(requested or 0), READBACK_TOLERANCE)

    def _check_range(self, key: str, requested: float, limits: FeatureRange) -> None:
        low, high = self._to_db(limits.low), self._to_db(limits.high)
        if not low - 0.01 <= requested <= high + 0.01:
            raise BenchError(f"{key} is {requested:g}, but the camera takes {low:.2f} to {high:.2f}.")

    def _to_db(self, value: float) -> float:
        """Convert a linear factor to decibels. Return a value in any other unit unchanged."""
        return 20 * math.log10(max(value, 1e-6)) if self.unit == "factor" else value


def set_gain(features: CameraFeatures, settings: GenICamSettings, *, legacy: bool) -> dict[str, float]:
    """Reset the other gain stages, set the main stage to the gain in `settings`, and return its `get_setup`.

    If `legacy`, reset only the main stage, and only if its unit is known.
    """
    stages = [stage for stage in GAIN_STAGES if stage in features.list_entries("GainSelector")]
    for stage in [] if legacy else stages[:-1]:
        if gain := _select_gain(features, stage):
            gain.set_value()
    gain = _select_gain(features, stages[-1] if stages else "All")
    is_configured = settings.gain_db is not None or settings.gain_raw is not None
    if gain is None:
        if is_configured:
            raise BenchError("The camera has no gain. Remove gain_db and gain_raw.")
        return {}
    if is_configured or not legacy or (gain.name in LEGACY_GAIN_FEATURES and gain.unit != "raw"):
        gain.set_value(settings.gain_db, settings.gain_raw)
    return gain.get_setup()


def _select_gain(features: CameraFeatures, stage: str) -> GainControl | None:
    features.set_if_supported("GainSelector", stage)
    features.set_if_supported("GainAuto", "Off")  # each stage has its own
    return GainControl.from_features(features)
