"""The `InputEncoding` protocol, with its phase and amplitude implementations.

To add a modulation such as binary, implement the protocol and return it from `select_encoding`.
Shapes: B masks of N inputs. A split field is real and (B, 2, N), with the real parts first.
"""

from typing import Protocol

import torch
from torch import Tensor


class InputEncoding(Protocol):
    """The map from mask values to input fields, with its gradient and its approximate inverse."""

    unit_value: float  # the mask value whose field is 1
    features_per_input: int  # real numbers that represent one input in a dense network
    has_static_field: bool  # random masks have a non-zero mean field, which acts as a reference beam

    def to_field(self, masks: Tensor) -> Tensor:
        """Return the complex field of `masks`, with the same shape."""

    def to_split_field(self, masks: Tensor) -> Tensor:
        """Return the split field of (B, N) `masks`."""

    def project_field(self, fields: Tensor) -> Tensor:
        """Return the (B, N) masks whose fields are nearest to the split `fields`."""

    def compute_mask_gradient(self, fields: Tensor, field_gradient: Tensor) -> Tensor:
        """Return the (B, N) gradient in the masks, from the masks' split `fields` and the gradient in those."""

    def normalize_masks(self, masks: Tensor) -> Tensor:
        """Return `masks` in the range of values that the modulator accepts."""

    def to_features(self, masks: Tensor) -> Tensor:
        """Return (B, N · features_per_input) network inputs for (B, N) `masks`, with about unit variance."""

    def from_logits(self, logits: Tensor) -> Tensor:
        """Return (B, N) masks from (B, N · features_per_input) unbounded network outputs."""


class PhaseEncoding(InputEncoding):
    """A mask is a phase φ in radians, and its field is exp(iφ)."""

    unit_value, features_per_input, has_static_field = 0.0, 2, False

    def to_field(self, masks: Tensor) -> Tensor:
        return torch.complex(masks.cos(), masks.sin())

    def to_split_field(self, masks: Tensor) -> Tensor:
        return torch.stack([masks.cos(), masks.sin()], 1)

    def project_field(self, fields: Tensor) -> Tensor:
        return torch.atan2(fields[:, 1].float(), fields[:, 0].float())

    def compute_mask_gradient(self, fields: Tensor, field_gradient: Tensor) -> Tensor:
        return (field_gradient[:, 1] * fields[:, 0]).addcmul_(field_gradient[:, 0], fields[:, 1], value=-1)

    def normalize_masks(self, masks: Tensor) -> Tensor:
        return masks.remainder(2 * torch.pi)

    def to_features(self, masks: Tensor) -> Tensor:
        return 1.4 * torch.cat([masks.cos(), masks.sin()], 1)

    def from_logits(self, logits: Tensor) -> Tensor:
        """Return the angle of each pair of `logits`. Unlike a sigmoid, it has no limit where the gradient vanishes."""
        return torch.atan2(*logits.chunk(2, 1))


class AmplitudeEncoding(InputEncoding):
    """A mask is a real field amplitude from 0 to 1."""

    unit_value, features_per_input, has_static_field = 1.0, 1, True

    def to_field(self, masks: Tensor) -> Tensor:
        return masks + 0j

    def to_split_field(self, masks: Tensor) -> Tensor:
        return torch.stack([masks, torch.zeros_like(masks)], 1)

    def project_field(self, fields: Tensor) -> Tensor:
        return self.normalize_masks(fields[:, 0].float())

    def compute_mask_gradient(self, fields: Tensor, field_gradient: Tensor) -> Tensor:
        return field_gradient[:, 0]

    def normalize_masks(self, masks: Tensor) -> Tensor:
        return masks.clamp(0, 1)

    def to_features(self, masks: Tensor) -> Tensor:
        return 3 * masks - 1.5

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


PHASE_ENCODING = PhaseEncoding()


def select_encoding(is_amplitude: bool) -> InputEncoding:
    """Return the encoding of a run's masks. No other code in this package branches on `is_amplitude`."""
    return AmplitudeEncoding() if is_amplitude else PHASE_ENCODING
