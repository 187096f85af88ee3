"""Convert between a network's weights and the arrays of its checkpoint file."""

from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from app.errors import LabError
from app.files.formats.hdf5 import Arrays

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def export_weights(network: nn.Module) -> Arrays:
    """Return the state dictionary of `network` as NumPy arrays."""
    return {key: value.cpu().numpy() for key, value in network.state_dict().items()}


def restore_weights(network: ModuleT, weights: Arrays, path: Path) -> ModuleT:
    """Load `weights` into `network` and return it. Raises LabError, citing `path`, if they do not match."""
    try:
        network.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    except RuntimeError:
        raise LabError(f"{path} is corrupt: its weights do not match its header.") from None
    return network
