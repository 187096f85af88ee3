"""The base class of all fiber Models: the binned grid, the training data on it, and the held-out score.

A probe is a random mask with its frame. The core is the illuminated region of the grid.
Shapes: K or B frames, N = h · w inputs, H × W camera pixels, P core pixels of the grid.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from models.core.compute import ComputeContext, ProgressCallback
from models.core.control_loop import Actor, SampleBatch
from models.core.metrics import compute_pearson, compute_speckle_correlation
from models.fiber.preprocessing import regions, speckle_statistics
from models.fiber.preprocessing.binning import Binning
from models.modulation.encodings import InputEncoding, select_encoding

MAX_MERGED_FRAMES = 128  # largest batch that `BinnedBatch.append_to` creates by concatenation


@dataclass(frozen=True)
class ModelSetup:
    """The properties of the bench, and the settings, that a Model is constructed with."""

    input_shape: tuple[int, int]
    full_scale: float  # counts at which the camera saturates
    compute: ComputeContext
    amplitude: bool = False  # masks are amplitudes from 0 to 1, and not radians
    beta: float = 1.0  # weight of the KL term in the ELBO
    latent_size: int = 100  # of the dense VAE

    @property
    def encoding(self) -> InputEncoding:
        """The map from this run's masks to input fields."""
        return select_encoding(self.amplitude)

    def extract_speckle(self, frames: Tensor) -> Tensor:
        """Return (K, H, W) `frames` of random masks without static light, for estimating the core and grain size."""
        return speckle_statistics.remove_static_light(frames) if self.encoding.has_static_field else frames


@dataclass(frozen=True)
class BinnedBatch:
    """Samples on the Model's grid."""

    masks: Tensor  # (K, h, w)
    frames: Tensor  # (K, grid) counts
    clipped: Tensor  # (K, grid) booleans: the saturated pixels
    exposure: Tensor  # (K,) relative to the exposure of probes
    previous_masks: Tensor | None = None  # (K, h, w) shown before each, if no check has verified the SLM's response

    @staticmethod
    def concatenate(batches: list["BinnedBatch"]) -> "BinnedBatch":
        """Return `batches` as one batch. If there are several, their `previous_masks` are dropped."""
        if len(batches) == 1:
            return batches[0]
        names = "masks", "frames", "clipped", "exposure"
        return BinnedBatch(*(torch.cat([getattr(batch, name) for batch in batches]) for name in names))

    def with_previous_masks(self) -> "BinnedBatch":
        """Return these samples as one sequence, in which each mask followed the one before it."""
        return replace(self, previous_masks=torch.cat([self.masks[:1], self.masks[:-1]]))

    def append_to(self, batches: list["BinnedBatch"]) -> None:
        """Append this batch to `batches`, merging the last two if they total at most MAX_MERGED_FRAMES.

        Many small batches that are allocated between large frames would fragment the heap.
        """
        batches.append(self)
        if sum(map(len, batches[-2:])) <= MAX_MERGED_FRAMES:
            batches[-2:] = [BinnedBatch.concatenate(batches[-2:])]

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, rows: slice | list[int]) -> "BinnedBatch":
        previous_masks = None if self.previous_masks is None else self.previous_masks[rows]
        return BinnedBatch(self.masks[rows], self.frames[rows], self.clipped[rows], self.exposure[rows], previous_masks)


class StoredActor(Actor[Any], Protocol):
    """An Actor with weights to store. Its targets are (T, P) intensities on the core, with a peak of 1."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> object: ...


class GridModel(ABC):
    """A Model that predicts binned frames from masks.

    A subclass sets `core_mask` and `envelope` in `_fit_probes`. It either implements `HasTransmission`, for the
    unrolled Actor, or overrides `create_actor`.
    """

    MIN_CONVERGED_CORRELATION: ClassVar[float] = 0.85  # held-out speckle correlation that control requires

    core_mask: Tensor  # (grid) booleans
    envelope: Tensor  # (P,) mean speckle counts

    @property
    def channel_count(self) -> int:
        """The number of mutually incoherent channels that the Model has."""
        return 1

    @property
    def has_jitter(self) -> bool:
        """Whether the Model has found that the image moves on the camera from frame to frame."""
        return False

    def __init__(self, binning: Binning, setup: ModelSetup) -> None:
        self.binning, self.setup, self.compute = binning, setup, setup.compute
        self.input_count = math.prod(setup.input_shape)
        self.error = 1.0  # error variance as a fraction of the field's variance, from held-out frames
        self.drift = 0.0  # speckle correlation lost between the first probe and the last
        self._replay_buffer: list[BinnedBatch] = []  # the most recent frames of the Actor's masks
        self._replay_capacity = self.input_count
        self._has_new_samples = False

    @staticmethod
    @abstractmethod
    def estimate_probe_counts(mode_count: int, input_count: int, is_amplitude: bool) -> tuple[int, int]:
        """Return the approximate (minimum, recommended) numbers of probes to converge on a fault-free bench."""

    @abstractmethod
    def predict_frames(self, masks: Tensor) -> Tensor:
        """Return the (B, grid) expected counts of (B, h, w) `masks`, at the exposure of probes."""

    @abstractmethod
    def find_brightest_mask(self) -> Tensor:
        """Return the (h, w) mask with the highest predicted transmission through the fiber."""

    @abstractmethod
    def _fit_probes(
        self, probes: BinnedBatch, seed: int, step_count: int, progress: ProgressCallback, warm: bool
    ) -> None:
        """Fit a calibration's `probes`. See `fit_probes`."""

    @abstractmethod
    def _fit(self, data: BinnedBatch, step_count: int, progress: ProgressCallback) -> None:
        """Continue from the current estimate on `data`, which holds the probes and the replay buffer."""

    @abstractmethod
    def _get_weights(self) -> dict[str, Tensor]:
        """Return the subclass's real tensors by their stored keys."""

    @abstractmethod
    def _load_weights(self, state: dict[str, Tensor]) -> None:
        """Restore the tensors of `_get_weights` from `state`."""

    def create_actor(self, seed: int) -> StoredActor | None:
        """Return this Model's own Actor, or None to use the unrolled Actor on its transmission matrix."""
        return None

    def predict_sequence(self, masks: Tensor, previous_masks: Tensor) -> Tensor:
        """Like `predict_frames`, but through the SLM's response to `previous_masks`, if one was estimated."""
        return self.predict_frames(masks)

    def estimate_image_error(self, speckle_error: float, *, has_unprobed_modes: bool) -> float:
        """Return the part of `speckle_error`, 1 - the held-out score, that remains in the Actor's images.

        `has_unprobed_modes` states that the probes are so few that some of the error lies in modes that they missed.
        """
        return speckle_error

    def select_refinement(self, held_out: BinnedBatch, seed: int, progress: ProgressCallback) -> None:  # noqa: B027
        """After `fit_probes`, relax the assumptions that `held_out` contradicts. The default does nothing."""

    def fit_probes(
        self, probes: BinnedBatch, seed: int, step_count: int, progress: ProgressCallback, *, warm: bool = False
    ) -> None:
        """Fit frames of random masks, from a start given by `seed` or, if `warm`, from the current estimate."""
        self.set_probes(probes)  # frees the earlier ones
        self.compute.retry_on_out_of_memory(lambda: self._fit_probes(probes, seed, step_count, progress, warm))
        self.set_probes(probes, is_fitted=True)

    def set_probes(self, probes: BinnedBatch, *, is_fitted: bool = False) -> None:
        """Set the `probes` that `fit` trains on. `is_fitted` means that the Model is already fitted to them."""
        self._probes, self._has_new_samples = probes, not is_fitted

    def add_samples(self, samples: SampleBatch) -> None:
        """Bin `samples` and append them to the replay buffer, dropping the oldest batches beyond its capacity."""
        self.bin_samples(samples).append_to(self._replay_buffer)
        while sum(map(len, self._replay_buffer[1:])) >= self._replay_capacity:
            del self._replay_buffer[0]
        self._has_new_samples = True

    def get_latest_samples(self, count: int) -> BinnedBatch:
        """Return the last `count` samples of the replay buffer."""
        return BinnedBatch.concatenate([batch[-count:] for batch in self._replay_buffer[-count:]])[-count:]

    def get_observations(self) -> BinnedBatch:
        """Return the buffered frames of the Actor's masks."""
        return BinnedBatch.concatenate(self._replay_buffer)

    def fit(self, step_count: int, progress: ProgressCallback) -> None:
        """Take `step_count` steps on the probes and the replay buffer. Do nothing if no samples are new."""
        if self._has_new_samples:
            data = [self._probes, *self._replay_buffer]
            self.compute.retry_on_out_of_memory(lambda: self._fit(BinnedBatch.concatenate(data), step_count, progress))
            self._has_new_samples = False

    def find_saturated_pixels(self, frames: Tensor) -> Tensor:
        """Return (B, H, W) booleans for the saturated pixels of `frames`, excluding bad pixels."""
        return speckle_statistics.find_saturated_pixels(frames, self.setup.full_scale) & ~self.binning.bad_pixels

    def interpolate_bad_pixels(self, frames: Tensor) -> Tensor:
        """Return (B, H, W) `frames` with bad pixels interpolated, and large negative counts clamped.

        Subtracting a dark frame of a longer exposure leaves hot pixels far below zero.
        """
        return self.binning.interpolate_bad_pixels(frames).clamp_(min=-0.02 * self.setup.full_scale)

    def bin_samples(self, samples: SampleBatch) -> BinnedBatch:
        """Convert `samples` of (B, H, W) camera frames to the Model's grid, on the compute device.

        Every measured frame that a Model fits or scores passes through this one method.
        """
        frames = samples.outputs.to(self.compute.device)
        counts = self.binning.reduce_frames(self.interpolate_bad_pixels(frames))
        clipped = self.binning.reduce_images(self.find_saturated_pixels(frames).float()) > 0.15
        return BinnedBatch(samples.inputs.to(frames.device), counts, clipped, samples.exposure.to(frames.device))

    def sample_latent(self, data: BinnedBatch) -> Tensor:
        """Return a (K, Z) sample of the encoder's z for each frame of `data`. Z is 0 without an encoder."""
        return data.exposure.new_zeros(len(data), 0)

    def predict_measurement(self, data: BinnedBatch, predicted: Tensor | None = None) -> Tensor:
        """Return the (K, grid) counts expected at the exposures of `data`, clipped where its frames saturate.

        `predicted` is the (K, grid) prediction at the exposure of probes. By default it is computed from the masks.
        """
        if predicted is None and data.previous_masks is not None:
            predicted = self.predict_sequence(data.masks, data.previous_masks)
        predicted = (self.predict_frames(data.masks) if predicted is None else predicted) * data.exposure[:, None, None]
        return torch.where(data.clipped, predicted.minimum(data.frames), predicted)

    def remove_jitter(self, data: BinnedBatch, expected: Tensor | None = None) -> BinnedBatch:
        """Return `data` without each frame's gain and image shift. The default has no encoder, and changes nothing.

        `expected` is the result of `predict_measurement`, if the caller has it.
        """
        return data

    def score_prediction(self, held_out: BinnedBatch, predicted: Tensor | None = None) -> float:
        """Return the speckle correlation of `predict_measurement` with the jitter-free `held_out`, over the core."""
        is_valid = self.core_mask & ~self.bad_pixel_mask
        expected = self.predict_measurement(held_out, predicted)
        frames = self.remove_jitter(held_out, expected).frames
        return compute_speckle_correlation(expected[:, is_valid], frames[:, is_valid])

    def compute_pixel_correlation(self, held_out: BinnedBatch) -> Tensor:
        """Return each grid pixel's correlation of predicted and `held_out` counts. It is NaN outside the core."""
        expected = self.predict_measurement(held_out)
        pixels = (frames.flatten(1).T for frames in (expected, self.remove_jitter(held_out, expected).frames))
        return compute_pearson(*pixels).view(self.core_mask.shape).where(self.core_mask, torch.nan)

    def locate_regions(self) -> list[regions.Circle]:
        """Return the (y, x, radius) of each separate region of the core, in camera pixels, row by row."""
        envelope = speckle_statistics.scatter_to_grid(self.envelope[None], self.core_mask)[0]
        return regions.locate_regions(envelope, self.binning)

    def locate_core(self) -> regions.Circle:
        """Return the first of `locate_regions`, in which a target is placed by default."""
        return self.locate_regions()[0]

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors to store. Their keys are part of the run format."""
        shared = self.binning.get_state() | {"basis.lit": self.core_mask, "basis.envelope": self.envelope}
        return shared | {"error": self.envelope.new_tensor(self.error)} | self._get_weights()

    @classmethod
    def from_state(cls, state: dict[str, Tensor], setup: ModelSetup) -> Self:
        """Return the Model that `get_state` gave `state` for, on the device of `setup`."""
        state = {key: value.to(setup.compute.device) for key, value in state.items()}
        model = cls(Binning.from_state(state), setup)
        model.core_mask, model.envelope = state["basis.lit"], state["basis.envelope"]
        model.error = float(state["error"])
        model._load_weights(state)
        return model

    @property
    def bad_pixel_mask(self) -> Tensor:
        """(grid) booleans: the grid pixels that are more than 40% bad camera pixels."""
        return self.binning.reduce_images(self.binning.bad_pixels[None].float())[0] > 0.4
