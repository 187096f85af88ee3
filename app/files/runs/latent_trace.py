"""The encoder's z for the frames of a calibration, in physical units: its storage and its plots."""

from dataclasses import dataclass

import numpy as np

from app.errors import CorruptFileError
from app.files.formats.hdf5 import read_arrays
from app.files.runs.manifest import Step
from app.files.runs.plot_data import Plot, Series
from app.files.runs.storage_keys import LATENT_TRACE_KEYS
from app.files.runs.store import Run
from drivers.types import Real


@dataclass(frozen=True)
class LatentGroup:
    """Variables of z that share a unit and a plot."""

    title: str
    unit: str
    names: tuple[str, ...]
    min_span: float  # the y axis covers at least ± this, so that a steady variable appears flat


LATENT_GROUPS = (
    LatentGroup("Gain and background", "%", ("gain", "background"), 10),
    LatentGroup("Image shift", "px", ("shift y", "shift x"), 0.5),
    LatentGroup("SLM phase", "%", ("stroke", "remainder"), 5),
    LatentGroup("Launch pointing", "rad", ("pointing y", "pointing x"), 0.2),
)
LATENT_UNITS = {name: group.unit for group in LATENT_GROUPS for name in group.names}  # px are camera pixels


@dataclass(frozen=True)
class LatentTrace:
    """The values of z in a sample of K frames. Its columns are the variables of LATENT_UNITS, in that order."""

    frame_numbers: Real  # (K,) of the random masks, from 1
    values: Real  # (K, Z) in LATENT_UNITS; NaN for a variable that the Model does not use

    def get_variables(self) -> dict[str, Real]:
        """Return the (K,) values of each active variable, by name."""
        columns = zip(LATENT_UNITS, self.values.T, strict=False)
        return {name: values for name, values in columns if np.isfinite(values).all()}

    def save(self, run: Run, step: Step) -> None:
        """Write latent-trace.h5 of `step`."""
        run.write_arrays(step, "latent-trace", LATENT_TRACE_KEYS.dump_record(self))

    @staticmethod
    def load(run: Run, step: Step) -> "LatentTrace | None":
        """Read the trace of `step`. Return None if it has none, as for a Model without an encoder or an older run."""
        if (path := run.get_path(step, "latent-trace.h5")).exists():
            with run.skip_if_corrupt(path, "z is not drawn"):
                trace = LATENT_TRACE_KEYS.load_record(LatentTrace, read_arrays(path, *LATENT_TRACE_KEYS))
                if trace.values.ndim == 2 and trace.values.shape[:1] == trace.frame_numbers.shape:
                    return trace
                raise CorruptFileError(f"{path} has values of shape {trace.values.shape}, not one row per frame.")
        return None


def create_latent_plots(trace: LatentTrace | None) -> list[Plot]:
    """Return a plot for each of LATENT_GROUPS. A plot has no series if none of its variables is active."""
    variables, numbers = (trace.get_variables(), trace.frame_numbers.tolist()) if trace else ({}, [])
    plots = []
    for group in LATENT_GROUPS:
        series = [Series(name, numbers, variables[name].tolist()) for name in group.names if name in variables]
        y_label = f"{series[0].name} ({group.unit})" if len(series) == 1 else group.unit  # one series has no legend
        y_span = -group.min_span, group.min_span
        plots.append(Plot(group.title, "random-mask frame", y_label, series, y_span, has_integer_x=True))
    return plots
