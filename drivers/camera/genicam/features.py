"""Read a camera's GenApi features, write them with verification, and restore their original values."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from drivers.camera.genicam.harvesters_wrapper import genapi, gentl, wrap_camera_errors
from drivers.types import BenchError

RESET_ADVICE = "Check its cable, close other camera software, or load its default settings in its vendor's viewer."
FLOAT_TOLERANCE = 0.02  # absolute, between a written float and the value read back
MAX_RESTORE_FAILURES = 3  # consecutive failures that indicate a disconnected camera, where each write would time out


@dataclass(frozen=True)
class FeatureRange:
    """The valid values of a numeric feature. A `step` of 0 means that it is continuous."""

    low: float
    high: float
    step: float

    def find_nearest(self, value: float) -> float:
        """Return the valid value nearest to `value`."""
        value = min(max(value, self.low), self.high)
        if not self.step:
            return value
        max_index = math.floor((self.high - self.low) / self.step + 1e-9)
        return min(self.low + self.step * min(round((value - self.low) / self.step), max_index), self.high)


class CameraFeatures:
    """Accesses the features in a GenApi `node_map` by name, and records changes for `restore_values`."""

    def __init__(self, node_map: Any) -> None:
        self._node_map = node_map
        self._saved_values: list[tuple[str, Any]] = []

    def is_implemented(self, name: str) -> bool:
        """Return whether the feature exists, even if it is available only in another state, such as acquisition."""
        return bool(self._is_feature(name) and genapi.is_implemented(self._get_node(name)))

    def is_available(self, name: str) -> bool:
        """Return whether the feature is accessible in the camera's current state."""
        return bool(self._is_feature(name) and genapi.is_available(self._get_node(name)))

    def is_writable(self, name: str) -> bool:
        """Return whether the feature can be written in the camera's current state."""
        return bool(self._is_feature(name) and genapi.is_writable(self._get_node(name)))

    def find_writable(self, *names: str) -> str | None:
        """Return the first of `names` that is writable, or None."""
        return next(filter(self.is_writable, names), None)

    def get_value(self, name: str, default: Any = None) -> Any:
        """Return the feature's value, or `default` if it is not readable."""
        is_readable = self.is_available(name) and genapi.is_readable(self._get_node(name))
        return self._get_node(name).value if is_readable else default

    def list_entries(self, name: str) -> tuple[str, ...]:
        """Return the entries of an enumeration feature. Any other feature has none."""
        return tuple(getattr(self._get_node(name), "symbolics", ())) if self.is_available(name) else ()

    def get_unit(self, name: str) -> str:
        """Return the unit of a numeric feature in lower case, or an empty string."""
        return str(self._get_node(name).unit).strip().lower()

    def get_range(self, name: str) -> FeatureRange:
        """Return the current range of a numeric feature."""
        node = self._get_node(name)
        return FeatureRange(node.min, node.max, node.inc if isinstance(node, genapi.IInteger) or node.has_inc() else 0)

    def execute_command(self, name: str) -> None:
        """Execute a command feature."""
        self._get_node(name).execute()

    def try_execute_command(self, name: str) -> None:
        """Execute a command, ignoring errors: the camera may lack it, or reject it in its current state."""
        with suppress(genapi.GenericException, gentl.GenericException):
            self.execute_command(name)

    def write_value(self, name: str, value: Any) -> Any:
        """Write `value` without saving the old one, and return the value that is read back."""
        node = self._get_node(name)
        if isinstance(node, genapi.IInteger):  # GenApi rejects NumPy scalars, and floats for integer nodes
            value = round(float(value))
        elif isinstance(node, genapi.IFloat):
            value = float(value)
        with wrap_camera_errors(f"Cannot set the camera's {name} to {value}", RESET_ADVICE):
            node.value = value
            return node.get_value(ignore_cache=True)  # GenApi caches the written value even if it was ignored

    def save_value(self, name: str) -> None:
        """Save the feature's current value for `restore_values`."""
        self._saved_values.append((name, self.get_value(name)))

    def set_value(self, name: str, value: Any, float_tolerance: float = FLOAT_TOLERANCE) -> None:
        """Save the old value, write `value` and verify it. Only a float may differ, by up to `float_tolerance`."""
        if self.get_value(name) == value:
            return
        self.save_value(name)
        actual = self.write_value(name, value)
        if abs(actual - value) > float_tolerance if isinstance(actual, float) else actual != value:
            raise BenchError(f"The camera keeps {name} at {actual} when it is set to {value}. {RESET_ADVICE}")

    def set_if_supported(self, name: str, value: str | bool | int) -> None:
        """Call `set_value` if the camera has this feature, and it has this entry or the type of `value`."""
        if isinstance(value, str):
            is_supported = value in self.list_entries(name)
        else:
            is_supported = type(self.get_value(name)) in ((bool,) if isinstance(value, bool) else (int, float))
        if is_supported:
            self.set_value(name, value)

    def restore_values(self) -> None:
        """Undo every change in reverse order, so that selectors and ranges are as they were for that change."""
        failure_count = 0
        while self._saved_values and failure_count < MAX_RESTORE_FAILURES:
            failure_count += 1
            with suppress(BenchError):
                self.write_value(*self._saved_values.pop())
                failure_count = 0

    def _is_feature(self, name: str) -> bool:
        """Return whether `name` is a node other than a category. Older Allied Vision cameras have a Gain category."""
        return bool(self._node_map.has_node(name)) and not isinstance(self._get_node(name), genapi.ICategory)

    def _get_node(self, name: str) -> Any:
        return self._node_map.get_node(name)
