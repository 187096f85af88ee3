"""The names of the selectable methods and solvers. This module does not import torch."""

from typing import Literal

Penalty = Literal["fista", "group", "background"]
Method = Literal["bayes", Penalty, "ridge"]
Solver = Literal["auto", "exact", "cg"]
Gradient = Literal["output", "network"]
