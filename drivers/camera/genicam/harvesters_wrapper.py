"""Import harvesters without its process-wide side effects, and convert its exceptions to BenchError."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from genicam import genapi, gentl

from drivers.types import BenchError

with warnings.catch_warnings():  # the import replaces the process's warning filters
    from harvesters import core
    from harvesters.util import pfnc

__all__ = ["core", "genapi", "gentl", "get_gentl_property", "pfnc", "wrap_camera_errors"]

# harvesters logs a traceback for each exception that it also raises.
logging.getLogger(core.__name__).handlers = [logging.NullHandler()]

RECONNECT_ADVICE = "Check its cable and power, then connect again."


@contextmanager
def wrap_camera_errors(failure: str, advice: str = RECONNECT_ADVICE) -> Iterator[None]:
    """Convert any exception to a BenchError with the message `failure`, the cause, and `advice`.

    The libraries' exceptions have no common base class, and some have no message.
    """
    try:
        yield
    except BenchError:
        raise
    except Exception as error:
        text = re.sub(r"^GenTL exception: | \(Message from the source: \)| : \w+ thrown .*", "", str(error), flags=re.S)
        cause = ": ".join(filter(None, [type(error).__name__, text.strip()]))
        raise BenchError(f"{failure} ({cause}). {advice}") from error


def get_gentl_property(module: Any, name: str, default: Any) -> Any:
    """Return the property `name` of a buffer, stream or device, or `default` if the producer omits it or gives 0."""
    try:
        return getattr(module, name, None) or default
    except gentl.GenericException:
        return default
