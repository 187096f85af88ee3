"""Unrolled convolutional sparse coding, as an image-to-image network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from models.core.compute import sample_normal
from models.inverse import proximal
from models.inverse.banks import Closure, FilterBank, LearnedGroupBank, RotationBank, create_cosine_filters
from models.inverse.operators import Convolution

ArchitectureName = Literal["plain", "group", "dense-sparse", "equivariant", "learned-group"]
ORBIT_ARCHITECTURES = ("equivariant", "learned-group")  # their filters are the orbits of a few base filters


@dataclass(frozen=True)
class Design:
    """The architecture of a `Network`: `layers` layers of `filters` filters, each `side` × `side` pixels.

    `momentum` selects FISTA; without it the layers are ISTA steps.
    """

    kind: ArchitectureName = "equivariant"
    filters: int = 16
    side: int = 7
    layers: int = 4
    order: int = 4  # k: the number of copies of each base filter, or the number of codes in a group
    closure: Closure = "exact"  # how Gᵏ = I is enforced; see `LearnedGroupBank`
    tied: bool = False  # whether all layers share one filter bank
    momentum: bool = True


class Network(nn.Module):
    """Encodes an image by unrolled proximal steps, and decodes it with the last layer's filters.

    With a `RotationBank` it is exactly equivariant, because the stride is 1, the padding is symmetric and all filters
    of an orbit share one threshold.
    """

    def __init__(self, design: Design, banks: Sequence[FilterBank] | None = None, threshold: float = 0.5) -> None:
        """Build the network of `design`. `banks` replaces the default filter banks; `threshold` is the initial λ."""
        super().__init__()
        self.design, self._dense_count = design, int(design.kind == "dense-sparse")
        self._banks = list(banks or (_create_bank(design) for _ in range(1 if design.tied else design.layers)))
        self.banks, base = nn.ModuleList(self._banks), self._banks[0].base
        self._orbit_size = self._banks[0].order
        threshold_count = len(base) // design.order if design.kind == "group" else len(base) - self._dense_count
        self.log_thresholds = nn.Parameter(base.new_full((design.layers, threshold_count), threshold).log())

    def encode(self, images: Tensor) -> Tensor:
        """Return the (B, filters, H, W) code maps of `images` (B, H, W)."""
        return self._encode(images)[0]

    def parts(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the dense and the sparse component of the output. The first is zero without a dense filter."""
        codes, decoder = self._encode(images)
        is_dense = (torch.arange(codes.shape[1], device=codes.device) < self._dense_count)[:, None, None]
        return decoder.forward(codes * is_dense)[:, 0], decoder.forward(codes * ~is_dense)[:, 0]

    def forward(self, images: Tensor) -> Tensor:
        codes, decoder = self._encode(images)
        return decoder.forward(codes)[:, 0]

    def compute_penalty(self) -> Tensor:
        """Return the sum of the filter banks' regularization terms."""
        return torch.stack([bank.compute_penalty() for bank in self._banks]).sum()

    @property
    def last(self) -> FilterBank:
        """The last layer's filter bank, which is also the decoder."""
        return self._banks[-1]

    def _encode(self, images: Tensor) -> tuple[Tensor, Convolution]:
        """Return the code maps of `images`, and the operator that decodes them."""
        operators = [Convolution(bank.compute_filters()) for bank in self._banks]
        stages = [(operator, 1 / operator.compute_norm_bound()) for operator in operators]
        shrink = self._create_proximal_map()
        weights = self.log_thresholds.exp().repeat_interleave(self._orbit_size, 1)[..., None, None]
        weights = weights[:, :, None] if self.design.kind == "group" else weights
        layers = (proximal.ProximalLayer(*stages[n % len(stages)], weight, shrink) for n, weight in enumerate(weights))
        y = images[:, None].contiguous(memory_format=torch.channels_last)
        return proximal.unroll_layers(y, layers, momentum=self.design.momentum), operators[-1]

    def _create_proximal_map(self) -> proximal.ProximalMap:
        if self.design.kind == "group":
            return proximal.grouped(self.design.order, axis=1)
        if self.design.kind in ORBIT_ARCHITECTURES:
            return proximal.threshold_nonnegative
        return proximal.exempt_dense_codes(self._dense_count, proximal.soft_threshold, 1)


def _create_bank(design: Design) -> FilterBank:
    """Initialize a filter bank with low-frequency cosines under a Gaussian window.

    A 90° rotation maps a cosine to its neighbor in the list, so banks with orbits use every second cosine.
    """
    offsets = torch.arange(design.side, device="cpu") - (design.side - 1) / 2
    window = torch.exp(-(offsets[:, None].square() + offsets.square()) / (2 * (design.side / 4) ** 2))
    has_orbits = design.kind in ORBIT_ARCHITECTURES
    count = design.filters // design.order if has_orbits else design.filters
    index = torch.arange(count, device="cpu")
    frequency_indices = (2 * index - 1).relu() % design.side**2 if has_orbits else index % design.side**2
    base = create_cosine_filters(design.side).float()[frequency_indices]
    base = nn.functional.normalize((base * window).flatten(1)).view(base.shape)
    base = base + 0.01 * sample_normal(*base.shape, seed=0, device=base.device)
    if design.kind == "learned-group":
        return LearnedGroupBank(base, design.order, design.closure)
    return RotationBank(base, design.order) if has_orbits else FilterBank(base)
