"""Array type aliases, the base class of all settings, and the drivers' exceptions."""

from typing import Annotated, Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

AnyArray = NDArray[Any]  # of any dtype
Real = NDArray[np.floating[Any]]
Complex = NDArray[np.complexfloating[Any, Any]]
RawCounts = NDArray[np.uint16]  # camera counts before dark subtraction
SlmImage = NDArray[np.unsignedinteger[Any]]  # (H, W) grey levels, or uint32 colours 0xFFRRGGBB
Shape = tuple[int, int]  # (rows, columns)

MAX_INPUT_SIDE = 192  # macropixels
MIN_FRAME_SIDE, MAX_FRAME_SIDE = 8, 4096  # camera pixels
InputSide = Annotated[int, Field(ge=2, le=MAX_INPUT_SIDE)]
FrameSide = Annotated[int, Field(ge=MIN_FRAME_SIDE, le=MAX_FRAME_SIDE)]


class Settings(BaseModel):
    """An immutable section of the config file. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_yaml_values(cls, values: Any) -> Any:
        """Reject booleans in other fields, which pydantic would convert to 0 or 1, and drop null subsections.

        YAML parses a subsection whose lines are all commented out as null. It then takes its default.
        """
        if not isinstance(values, dict):
            return values
        fields = cls.model_fields.items()
        for name, field in fields:
            if isinstance(values.get(name), bool) and bool not in (field.annotation, *get_args(field.annotation)):
                raise ValueError(f"{name} cannot be true or false")
        sections = {name for name, field in fields if isinstance(field.default, Settings) and not field.discriminator}
        return {key: value for key, value in values.items() if value is not None or key not in sections}


class BenchError(Exception):
    """A bench or device could not be opened, configured or read. The message states the cause."""


class TerminationRequest(SystemExit):
    """Raised by a signal handler. Unlike a `sys.exit` in a lab's code, it is not reported as a BenchError."""
