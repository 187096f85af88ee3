"""The search for the flip, transposition and phase sign with which an imported Model predicts a bench's frames."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from models.core.control_loop import SampleBatch
from models.fiber.base import GridModel

# The symmetries of a grid. Each maps (B, y, x) images from the bench's orientation to the imported one.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "unchanged": lambda images: images,
    "flipped in y": lambda images: images.flip(1),
    "flipped in x": lambda images: images.flip(2),
    "flipped in x and y": lambda images: images.flip(1, 2),
    "transposed": lambda images: images.mT,
    "transposed, then flipped in y": lambda images: images.mT.flip(1),
    "transposed, then flipped in x": lambda images: images.mT.flip(2),
    "transposed, then flipped in x and y": lambda images: images.mT.flip(1, 2),
}


@dataclass(frozen=True)
class Orientation:
    """The transforms from the bench's masks and frames to those of an imported Model."""

    mask_transform: str  # keys of TRANSFORMS
    frame_transform: str
    is_sign_reversed: bool
    correlation: float  # of predicted and measured speckle


def find_orientation(model: GridModel, samples: SampleBatch) -> Orientation:
    """Return the orientation in which `model` best predicts `samples`, which are frames of random masks."""
    best = Orientation("unchanged", "unchanged", False, -torch.inf)
    masks = {name: transform(samples.inputs) for name, transform in TRANSFORMS.items()}
    names = [name for name in masks if masks[name].shape == samples.inputs.shape]
    predictions = {(name, sign): model.predict_frames(sign * masks[name]) for name in names for sign in (1, -1)}
    for frame_transform, transform in TRANSFORMS.items():
        if (frames := transform(samples.outputs)).shape[1:] != model.binning.bad_pixels.shape:
            continue
        measured = model.bin_samples(SampleBatch(samples.inputs, frames, samples.exposure))
        for (mask_transform, sign), predicted in predictions.items():
            if (correlation := model.score_prediction(measured, predicted)) > best.correlation:
                best = Orientation(mask_transform, frame_transform, sign < 0, correlation)
    return best
