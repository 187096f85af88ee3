"""The units of phase in a panel's calibration files."""

import re
from typing import Literal

import numpy as np

from drivers.slm.panel.geometry import TWO_PI

PhaseUnit = Literal["rad", "pi", "waves", "deg"]
RADIANS_PER_UNIT: dict[PhaseUnit, float] = {"rad": 1, "pi": np.pi, "waves": TWO_PI, "deg": TWO_PI / 360}
_SPELLINGS: dict[PhaseUnit, str] = {
    "rad": r"rad(ian)?s?",
    "pi": r"(pi|π)( ?rad(ian)?s?)?",
    "waves": r"wave(length)?s?|λ|lambda|cycles?|turns?|2 ?\*? ?(pi|π)( ?rad(ian)?s?)?",
    "deg": r"deg(ree)?s?|°|º",
}


def parse_phase_unit(text: str) -> PhaseUnit | None:
    """Return the unit that `text` spells, as in "radians" or "in units of π", or None."""
    name = re.sub(r"^(in )?((units|multiples) of |[x×*] ?)?|\.$| units$", "", text.strip().lower())
    return next((unit for unit, spelling in _SPELLINGS.items() if re.fullmatch(spelling, name)), None)


def find_variable_unit(name: str) -> PhaseUnit | None:
    """Return the unit in the suffix of a variable `name` such as `phase_deg`, or None."""
    return parse_phase_unit(name.rpartition("_")[2]) if "_" in name else None
