"""Encode a calibration's frames with its final Model, store z in physical units, and list what is unsteady."""

import numpy as np
import torch

from app.files.runs.latent_trace import LATENT_UNITS, LatentTrace
from app.files.runs.manifest import CalibrationStep, LatentVariation
from app.files.runs.store import Run
from app.procedures.acquisition.probe_dataset import ProbeDataset
from drivers.types import Real
from models.fiber.transmission.encoder import LATENT_VARIABLES
from models.fiber.transmission.field_vae import FieldVAE

MAX_FRAME_COUNT, CHUNK_FRAME_COUNT = 256, 32
# The spread from which a variable is reported, in LATENT_UNITS. A smaller one can be the Model's own error on a steady
# bench. Empirical, on the emulator.
MIN_SPREADS = {"gain": 5, "background": 3, "shift": 0.1, "stroke": 1, "remainder": 3, "pointing": 0.04}
MIN_POWER_NOISE = 0.03  # relative, between repeats of a mask, which confirms that the gain varies
MAX_UNCONFIRMED_ERROR = 0.03  # of a Model whose gain is reported without repeats, as for an imported recording


def record_latent_trace(run: Run, step: CalibrationStep, probes: ProbeDataset) -> None:
    """Store the z of `probes` in `step`, and its significant variables in `step.result`. The caller saves `run`.

    Nothing is stored for a Model without an encoder, or one that has not converged.
    """
    model = probes.get_model()
    if isinstance(model, FieldVAE) and step.result and step.result.converged:
        trace = compute_latent_trace(model, probes)
        trace.save(run, step)
        # The gain also absorbs the Model's error in a frame's total intensity, which repeats of a mask do not have.
        power_noise = probes.compute_power_noise()
        is_power_steady = model.error > MAX_UNCONFIRMED_ERROR if power_noise is None else power_noise < MIN_POWER_NOISE
        step.result.unsteady = [item for item in list_variations(trace) if item.name != "gain" or not is_power_steady]


def compute_latent_trace(model: FieldVAE, probes: ProbeDataset) -> LatentTrace:
    """Return the z of at most MAX_FRAME_COUNT evenly spaced `probes`, under the prior of `model`."""
    batch, prior_std, chunks = probes.get_batch().with_previous_masks(), model.get_latent_prior(), []
    rows = np.linspace(0, len(batch) - 1, min(len(batch), MAX_FRAME_COUNT)).round().astype(int).tolist()
    for start in range(0, len(rows), CHUNK_FRAME_COUNT):
        chunks.append(model.encode_frames(batch[rows[start : start + CHUNK_FRAME_COUNT]], prior_std).z)
    z = np.where(np.array(prior_std) > 0, torch.cat(chunks).cpu().numpy(), np.nan)
    columns = {variable.name: values for variable, values in zip(LATENT_VARIABLES, z.T, strict=True)}
    pitches = dict(zip(("shift y", "shift x"), model.binning.pitch, strict=True))
    values = [
        columns.get(name, np.full(len(z), np.nan)) * (100 if unit == "%" else pitches.get(name, 1))
        for name, unit in LATENT_UNITS.items()
    ]
    return LatentTrace(np.array(probes.indices, float)[rows] + 1, np.stack(values, 1))


def list_variations(trace: LatentTrace) -> list[LatentVariation]:
    """Return the variables of `trace` whose spread reaches MIN_SPREADS."""
    spreads = {name: _compute_spread(name, values) for name, values in trace.get_variables().items()}
    return [
        LatentVariation(name=name, spread=spread, unit=LATENT_UNITS[name])
        for name, spread in spreads.items()
        if spread >= MIN_SPREADS[name.split()[0]]
    ]


def _compute_spread(name: str, values: Real) -> float:
    """Return the standard deviation between consecutive frames, to which a drift of the fiber does not contribute.

    The remainder is 0 for a settled SLM, so its spread is its root mean square.
    """
    return float(np.sqrt(np.square(values).mean() if name == "remainder" else np.square(np.diff(values)).mean() / 2))
