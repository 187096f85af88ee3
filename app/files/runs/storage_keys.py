"""The HDF5 dataset names of the dataclasses that runs store.

The names on the left are the file format, and must never change. If an attribute is renamed, change only its string
on the right.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

RecordT = TypeVar("RecordT")


class KeyMap(dict[str, str]):
    """Maps each stored key to the attribute that holds its value."""

    def dump_record(self, record: object) -> dict[str, Any]:
        """Return the attributes of `record` by stored key."""
        return {key: getattr(record, attribute) for key, attribute in self.items()}

    def load_record(self, record_type: Callable[..., RecordT], stored: Mapping[str, Any]) -> RecordT:
        """Build a `record_type` from values by stored key."""
        return record_type(**{self[key]: value for key, value in stored.items()})


FRAME_BLOCK_KEYS = KeyMap(role="role", round="round", index="index", masks="masks", frames="frames")
FRAME_BLOCK_KEYS.update(exposure="exposure", gain="gain", dropped="dropped")
HISTORY_KEYS = KeyMap(model_loss="model_loss", actor_loss="actor_loss", held_out="held_out", steadiness="steadiness")
SPECKLE_KEYS = KeyMap(predicted="predicted", measured="measured", quality="quality")
LATENT_TRACE_KEYS = KeyMap(frame_numbers="frame_numbers", values="values")
PATTERN_GRID_KEYS = KeyMap(frame_shape="frame_shape", corner="corner", shape="shape", bin_px="bin_px")
RECONSTRUCTION_KEYS = KeyMap(mean="mean", variance="variance", background="background", truth="truth")
RECONSTRUCTION_KEYS.update(held_out_measured="held_out_measured", held_out_predicted="held_out_predicted")
# By HDF5 group. The keys are also the CSV columns, and those of `cycles` are in the order of a `LogTail` row.
LOG_KEYS = {
    "cycles": KeyMap(time="time", measured_correlation="measured_correlation", alarm="alarm", action="action"),
    "notes": KeyMap(time="time", kind="kind", text="text"),
    "places": KeyMap(time="time", sketch="sketch"),
}
