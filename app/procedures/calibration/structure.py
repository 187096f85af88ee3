"""Report the properties of the sensor, the speckle and the SLM that a fit has detected."""

import numpy as np

from app.procedures.acquisition.bench_tuner import is_miscalibrated
from drivers.slm.panel.geometry import TWO_PI, Panel, PhaseCurve
from models.fiber.base import BinnedBatch, GridModel
from models.fiber.preprocessing.speckle_statistics import MAX_BAND_FRAMES, estimate_field_band
from models.fiber.transmission import slm_response
from models.fiber.transmission.adaptive_vae import AdaptiveVAE
from models.fiber.transmission.field_vae import FieldVAE

MAX_UNALIASED_BAND = 0.25  # field bandwidth in cycles per pixel; derived: the intensity has twice that, and aliases
MIN_FILLED_FRACTION = 0.97  # of the frame's area, from which the speckle counts as filling it


def estimate_phase_curve(model: GridModel) -> PhaseCurve | None:
    """Return the settled SLM's grey-to-phase curve, or None if the Model found no significant error in it."""
    if not isinstance(model, FieldVAE) or model.response is None:
        return None
    errors = slm_response.compute_phase_errors(model.response).cpu().numpy()
    panel, edges = Panel(), np.linspace(0, TWO_PI, len(errors))
    commands = np.linspace(0, panel.compute_ideal_phase(panel.max_grey_level), len(errors))
    phases = np.maximum.accumulate(commands + np.interp(commands, edges, errors))
    curve = tuple((phases - phases[0]).round(3).tolist())
    return curve if curve[-1] >= 1 and is_miscalibrated(panel, curve, 1) else None


def is_unsettled(model: GridModel) -> bool:
    """Return whether each frame of the Model's recording depended on the previous mask too."""
    return isinstance(model, FieldVAE) and model.response is not None and model.response.shape[1] > 1


def describe_structure(model: GridModel, probes: BinnedBatch, *, is_converged: bool) -> str | None:
    """Return one line on what the field VAE found in `probes` and which assumptions it kept; None for other Models."""
    if not isinstance(model, AdaptiveVAE):
        return None
    binning, band = model.binning, estimate_field_band(probes.frames[:MAX_BAND_FRAMES])
    findings = {
        f"{model.channel_count} incoherent channels": model.channel_count > 1,
        "an image that jitters": model.has_jitter,
        f"a {binning.period} × {binning.period} sensor mosaic": binning.period > 1,
        "a fixed pattern of pixel gain": binning.gain is not None,
        "speckle that fills the frame": band < np.inf
        and len(model.envelope) > MIN_FILLED_FRACTION * binning.frame_area,
        "undersampled speckle": MAX_UNALIASED_BAND < band < np.inf,
        "uncorrelated neighbouring pixels": band == np.inf,
        "an SLM that had not settled": is_unsettled(model),
        "an inaccurate grey-to-phase curve": estimate_phase_curve(model) is not None,
    }
    if not model.refinement:
        outcome = "the output basis and the input prior hold" if is_converged else "refining each pixel did not help"
    elif model.refinement.is_independent:
        outcome = "each pixel was fitted without the output basis or the input prior"
    else:
        outcome = "each pixel was refined beyond the output basis and the input prior"
    present = [finding for finding, is_present in findings.items() if is_present]
    return f"Found {', '.join(present)}; {outcome}." if present else f"On held-out frames, {outcome}."
