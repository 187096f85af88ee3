"""The contract of `InputEncoding`, for every implementation."""

import pytest
import torch

from models.core.compute import sample_normal, split_complex
from models.modulation.encodings import select_encoding

CPU = torch.device("cpu")


@pytest.fixture(params=[False, True], ids=["phase", "amplitude"])
def encoding(request):
    return select_encoding(request.param)


@pytest.fixture
def masks(encoding):
    return encoding.normalize_masks(encoding.from_logits(sample_normal(3, 10, seed=0, device=CPU)))


def test_encoding_split_field_matches_complex_field(encoding, masks):
    torch.testing.assert_close(encoding.to_split_field(masks).transpose(0, 1), split_complex(encoding.to_field(masks)))
    assert encoding.to_field(torch.tensor(encoding.unit_value)) == 1
    assert encoding.to_features(masks).shape == (3, 10)


def test_encoding_projection_inverts_split_field(encoding, masks):
    projected = encoding.project_field(encoding.to_split_field(masks))
    torch.testing.assert_close(encoding.normalize_masks(projected), masks)


def test_encoding_mask_gradient_matches_autograd(encoding, masks):
    fields = encoding.to_split_field(masks.requires_grad_())
    field_gradient = sample_normal(*fields.shape, seed=1, device=CPU)
    (expected,) = torch.autograd.grad(fields, masks, field_gradient)
    torch.testing.assert_close(encoding.compute_mask_gradient(fields, field_gradient), expected)
