"""Unmodulated light that an imported matrix lacks, estimated from a few frames.

The light that an SLM reflects unmodulated is a flat mask's field F times one complex number a, so a frame is
gain · |E + a F|². That is linear in |E|², E F* and |F|², and one regression gives a.
"""

from dataclasses import replace

import torch

from models.core.compute import compute_intensity
from models.fiber.base import BinnedBatch
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.operator import to_input_fields


def estimate_unmodulated_field(model: FieldVAE, data: BinnedBatch) -> complex:
    """Return the coefficient a for `model`, from frames of random masks in `data`."""
    fields = model.basis.expand_coefficients(to_input_fields(data.masks, model.setup.encoding) @ model.matrix)
    flat_field = model.basis.expand_coefficients(model.matrix[:-1].sum(0))
    beat = 2 * fields.conj() * flat_field
    terms = compute_intensity(fields), beat.real, -beat.imag, compute_intensity(flat_field).expand_as(beat)
    is_usable = ~data.clipped[:, model.core_mask]
    design = torch.stack([term.sum(1)[is_usable] for term in terms], 1).double()
    intensity = (data.frames[:, model.core_mask] / data.exposure[:, None])[is_usable].double()
    gain, real, imaginary, _ = (torch.linalg.pinv(design) @ intensity).tolist()
    return complex(real, imaginary) / gain if gain > 0 else 0j


def add_unmodulated_field(model: FieldVAE, field: complex) -> FieldVAE:
    """Return a copy of `model` with the unmodulated light of coefficient a = `field` added."""
    result = FieldVAE.from_state(model.get_state(), model.setup)
    result.matrix = torch.cat([model.matrix[:-1], model.matrix[-1:] + field * model.matrix[:-1].sum(0)])
    before, after = (compute_intensity(model.basis.expand_coefficients(vae.matrix[-1])) for vae in (model, result))
    result.envelope = model.envelope + (after - before).sum(0).clamp(min=0)
    result.basis = replace(model.basis, envelope=result.envelope)
    return result
