"""Set a camera's exposure time in seconds, whatever the unit of its feature."""

from drivers.camera.genicam.features import RESET_ADVICE, CameraFeatures
from drivers.types import BenchError

SECONDS_PER_UNIT = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "msec": 1e-3, "ns": 1e-9}
STANDARD_UNIT_S = 1e-6  # for a feature whose unit is not in SECONDS_PER_UNIT
# Cameras round the exposure to an unreported row time. A larger difference means that the write was ignored.
READBACK_TOLERANCE = 0.05
READBACK_TOLERANCE_S = 1e-4
# Frame rates to try, as fractions of 1 / exposure. The frame period also includes an unreported readout time.
DUTY_CYCLES = (0.95, 0.8, 0.6, 0.4, 0.2, 0.05)


class ExposureControl:
    """Controls the exposure feature `name`, and the frame rate where that limits the exposure."""

    def __init__(self, features: CameraFeatures, name: str) -> None:
        self._features, self._name = features, name
        self._unit_s = SECONDS_PER_UNIT.get(features.get_unit(name), STANDARD_UNIT_S)
        self.exposure_s: float = features.get_value(name) * self._unit_s
        self._rate_name = features.find_writable("AcquisitionFrameRate", "AcquisitionFrameRateAbs")
        self._is_rate_lowered = False
        if self._rate_name:
            self._initial_rate_hz: float = features.get_value(self._rate_name)
            features.save_value(self._rate_name)  # before the exposure, so that it is restored after it
        features.save_value(name)

    @classmethod
    def from_features(cls, features: CameraFeatures, exposure_s: float | None) -> "ExposureControl | None":
        """Return the control, set to `exposure_s` unless that is None. Return None if no exposure feature is writable.

        Raises BenchError if `exposure_s` cannot be applied.
        """
        name = features.find_writable("ExposureTime", "ExposureTimeAbs")
        if name is None:
            if exposure_s is not None:
                raise BenchError("The camera's exposure cannot be set. Remove exposure_s.")
            return None
        exposure = cls(features, name)
        if exposure_s is not None:
            exposure.set_exposure(exposure_s)
            limits = features.get_range(name)
            low_s, high_s = limits.low * exposure._unit_s, limits.high * exposure._unit_s
            if not 0.999 * low_s <= exposure_s <= 1.001 * high_s:
                raise BenchError(f"exposure_s is {exposure_s:g}, but the camera takes {low_s:g} to {high_s:g}.")
        return exposure

    def is_locked(self, exposure_s: float) -> bool:
        """Return whether acquisition locks the exposure, or a frame rate that must change to set `exposure_s`."""
        if not self._features.is_writable(self._name):
            return True
        rate_name = self._get_rate_to_adjust(exposure_s)
        return rate_name is not None and not self._features.is_writable(rate_name)

    def set_exposure(self, exposure_s: float) -> None:
        """Set the exposure nearest to `exposure_s`, lowering the frame rate while it would limit that exposure."""
        if rate_name := self._get_rate_to_adjust(exposure_s):
            if exposure_s < self.exposure_s:  # the current exposure also limits the frame rate
                self._write_exposure(exposure_s)
            self._adjust_rate(rate_name, exposure_s)
        self._write_exposure(exposure_s)

    def _get_max_s(self) -> float:
        return self._features.get_range(self._name).high * self._unit_s

    def _get_rate_to_adjust(self, exposure_s: float) -> str | None:
        return self._rate_name if self._is_rate_lowered or exposure_s > self._get_max_s() else None

    def _adjust_rate(self, rate_name: str, exposure_s: float) -> None:
        """Set the highest frame rate, up to the initial one, that gives the longest exposure up to `exposure_s`."""
        features, initial_hz = self._features, self._initial_rate_hz
        rates_hz = [initial_hz, *(duty / exposure_s for duty in DUTY_CYCLES if duty < initial_hz * exposure_s)]
        max_s_by_rate: dict[float, float] = {}
        self._is_rate_lowered = True
        for rate_hz in rates_hz:
            features.write_value(rate_name, features.get_range(rate_name).find_nearest(rate_hz))
            max_s_by_rate[rate_hz] = self._get_max_s()
            if max_s_by_rate[rate_hz] >= exposure_s:
                break
        else:
            rate_hz = max(rates_hz, key=max_s_by_rate.__getitem__)
            features.write_value(rate_name, features.get_range(rate_name).find_nearest(rate_hz))
        self._is_rate_lowered = features.get_value(rate_name) < initial_hz

    def _write_exposure(self, exposure_s: float) -> None:
        nearest = self._features.get_range(self._name).find_nearest(exposure_s / self._unit_s)
        self.exposure_s = self._features.write_value(self._name, nearest) * self._unit_s
        nearest_s = nearest * self._unit_s
        if abs(self.exposure_s - nearest_s) > max(READBACK_TOLERANCE * nearest_s, READBACK_TOLERANCE_S):
            cause = f"The camera keeps {self._name} at {self.exposure_s:g} s when it is set to {nearest_s:g} s."
            raise BenchError(f"{cause} {RESET_ADVICE}")
