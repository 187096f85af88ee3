"""A calibration's frames in memory: probes (random masks), and references (repeats of the first probes)."""

from collections.abc import Callable, Iterable
from itertools import chain, compress, islice, takewhile

import numpy as np
import torch
from numpy.typing import NDArray

from app.files.runs.store import FrameBlock
from app.procedures.acquisition.recorder import convert_to_samples
from drivers.slm.panel.geometry import Panel
from drivers.types import Real, Shape
from models.core.metrics import compute_pearson
from models.fiber.base import BinnedBatch, GridModel
from models.fiber.diagnostics.bench_statistics import remove_power_fluctuation
from models.fiber.preprocessing.registration import align_frames
from models.fiber.transmission import probe_blocks

# The thresholds below are shared by all procedures. They are empirical, on the emulator.
REFERENCE_COUNT = 4  # the first probes, which are measured repeatedly as references
MIN_REPEATABILITY = 0.25  # speckle correlation of two frames of one mask, below which nothing can be learned
MIN_USABLE_CORRELATION = 0.3  # speckle correlation with a run's frames, below which they no longer describe the fiber
MIN_FITTED_DRIFT = 0.03  # loss of speckle correlation during a step, from which a drift is fitted
MIN_RELATIVE_INTENSITY = 0.1  # of the typical intensity; below it the laser was off or the beam was blocked
# The binning is estimated from the first (pilot) probes. Later probes are binned on arrival, so that memory scales
# with the fiber and not with the camera.
PILOT_PROBE_COUNT = 96
MIN_MAPPED_BYTES = 2**27  # the allocator returns arrays of this size to the system when `get_batch` frees them
PILOT_BYTES_PER_PIXEL = 4 * (PILOT_PROBE_COUNT + 120)  # per camera pixel: the float32 pilot frames and working memory


def generate_random_masks(
    seed: int, indices: Iterable[int], shape: Shape, panel: Panel, first_structured: int | None = None
) -> Real:
    """Return one random mask of `shape` per index, quantized to the grey levels of `panel`.

    A mask depends only on the arguments, so a resumed run continues the same sequence. From the index
    `first_structured`, the masks form the blocks of `probe_blocks`, which a fit multiplies faster.
    """
    count = 2**panel.bits

    def generate_levels(index: int) -> NDArray[np.int64]:
        if first_structured is not None and index >= first_structured:
            return probe_blocks.generate_structured_levels(seed, index, shape, count)
        return np.random.default_rng([seed, index]).integers(count, size=shape)

    levels = np.stack([generate_levels(index) for index in indices])
    return np.asarray(levels * (2 * np.pi / count if panel.modulation == "phase" else 1 / (count - 1)), np.float32)


def correct_for_noise(score: float, repeatability: float) -> float:
    """Return the speckle correlation `score` divided by √`repeatability`, the maximum that the noise allows."""
    return min(1.0, float(np.nan_to_num(score / max(repeatability, MIN_REPEATABILITY) ** 0.5)))


def estimate_drift(stability: float, repeatability: float) -> float:
    """Return the correlation that one repeat has lost, 1 - `stability`, or 0 if noise could explain the loss."""
    return min(1 - stability, 1) if 1 - stability > MIN_FITTED_DRIFT + 0.25 * (1 - repeatability) else 0.0


class ProbeDataset:
    """Accumulates probe and reference blocks, and bins them onto the Model's grid.

    A probe is valid unless its frame is dark or its index is in one of the [start, stop) `void_ranges`. The length and
    the batch cover only the valid probes.
    """

    def __init__(self, model: GridModel | Callable[[list[torch.Tensor]], GridModel]) -> None:
        """`model` is a Model, or a factory that creates one from the pilot frames, each (1, H, W)."""
        self._model = model
        self.void_ranges: list[tuple[int, int]] = []
        self.clear()

    def clear(self) -> None:
        """Discard all frames. The Model and `void_ranges` are kept."""
        self._indices: list[int] = []
        self._intensities: list[float] = []
        self._intensity_noise = 0.0  # standard deviation of a frame's sum
        self._unbinned_blocks: list[FrameBlock] = []
        self._binned: list[BinnedBatch] = []
        self._repeats: list[tuple[int, float, BinnedBatch]] = []  # (probe index, intensity, frame), in order of time

    def __len__(self) -> int:
        return int(self._compute_valid_mask().sum())

    @property
    def indices(self) -> list[int]:
        """The indices of the valid probes."""
        return list(compress(self._indices, self._compute_valid_mask()))

    @property
    def dark_frame_count(self) -> int:
        """The number of probes that are excluded as dark."""
        return int((np.array(self._intensities) < self._compute_min_intensity()).sum())

    @property
    def next_index(self) -> int:
        """The index of the next probe to acquire."""
        return self._indices[-1] + 1 if self._indices else 0

    @property
    def is_illumination_lost(self) -> bool:
        """Whether the latest REFERENCE_COUNT probes are all dark."""
        latest_intensities = self._intensities[-REFERENCE_COUNT:]
        return len(self._indices) > REFERENCE_COUNT and max(latest_intensities) < self._compute_min_intensity()

    @property
    def first_dark_index(self) -> int:
        """The index that follows the last valid probe."""
        return self.indices[-1] + 1 if len(self) else 0

    def add_block(self, block: FrameBlock) -> None:
        """Add a probe or reference `block`, and ignore any other. A block from probe 0 replaces all earlier ones."""
        if block.role not in ("probe", "reference"):
            return
        if block.role == "probe":
            if block.index[0] == 0:  # the run restarted, after a stop in its first frames or a bench correction
                self.clear()
            self._indices += block.index.tolist()
            self._intensities += _sum_intensities(block)
            self._intensity_noise = self._intensity_noise or float(block.frames[0].std()) * block.frames[0].size ** 0.5
        self._unbinned_blocks.append(block)
        if isinstance(self._model, GridModel) or len(self) >= PILOT_PROBE_COUNT:
            self.get_model()

    def get_unbinned_frames(self) -> list[Real]:
        """Return the (H, W) frames of the probes that are not binned yet, because there is no Model."""
        return [frame for block in self._unbinned_blocks if block.role == "probe" for frame in block.frames]

    def get_model(self) -> GridModel:
        """Return the Model, after creating it if necessary and binning all pending blocks."""
        if not isinstance(self._model, GridModel):
            pilot_frames = compress(self.get_unbinned_frames(), self._compute_valid_mask())
            self._model = self._model([torch.from_numpy(frame)[None] for frame in pilot_frames])
        for block in self._unbinned_blocks:
            binned = self._model.bin_samples(convert_to_samples(block))
            if block.role == "probe":
                self._append_probes(binned)
                continue
            for row, (index, intensity) in enumerate(zip(block.index.tolist(), _sum_intensities(block), strict=True)):
                self._repeats.append((index, intensity, binned[[row]]))
        self._unbinned_blocks = []
        return self._model

    def _append_probes(self, batch: BinnedBatch) -> None:
        """Append `batch`, and merge the small batches at the end once they are large enough to leave the heap."""
        batch.append_to(self._binned)
        small = list(takewhile(lambda item: item.frames.nbytes < MIN_MAPPED_BYTES, reversed(self._binned)))[::-1]
        if sum(item.frames.nbytes for item in small) >= MIN_MAPPED_BYTES:
            self._binned[-len(small) :] = [BinnedBatch.concatenate(small)]

    def get_batch(self) -> BinnedBatch:
        """Return the valid probes as one batch."""
        self.get_model()
        if len(self._binned) > 1:
            self._binned = [BinnedBatch.concatenate(self._binned)]
        is_valid = self._compute_valid_mask()
        return self._binned[0] if is_valid.all() else self._binned[0][np.flatnonzero(is_valid).tolist()]

    def compute_repeat_correlations(self) -> list[float]:
        """Return the speckle correlation of each illuminated reference frame with its probe, in order of time."""
        self.get_model()
        is_valid, min_intensity = self._compute_valid_mask(), self._compute_min_intensity()
        rows = {index: row for row, index in enumerate(self._indices) if is_valid[row]}
        illuminated = [(index, repeat) for index, intensity, repeat in self._repeats if intensity >= min_intensity]
        pairs = [(rows[index], repeat.frames) for index, repeat in illuminated if index in rows]
        if not pairs:
            return []
        row_count = max(PILOT_PROBE_COUNT, *(row + 1 for row, _ in pairs))
        probes = list(islice(chain.from_iterable(batch.frames[:row_count] for batch in self._binned), row_count))
        envelope = torch.stack(probes[:PILOT_PROBE_COUNT]).mean(0).flatten()
        originals = torch.stack([probes[row] for row, _ in pairs])
        stacks = originals, align_frames(torch.cat([frames for _, frames in pairs]), originals)
        return compute_pearson(*(remove_power_fluctuation(frames.flatten(1), envelope) for frames in stacks)).tolist()

    def compute_power_noise(self) -> float | None:
        """Return the relative standard deviation of the total intensity of repeated masks, or None with no repeat."""
        self.get_model()
        totals, min_intensity = dict(zip(self._indices, self._intensities, strict=True)), self._compute_min_intensity()
        pairs = [(totals.get(index, 0), intensity) for index, intensity, _ in self._repeats]
        ratios = [first / repeat for first, repeat in pairs if min(first, repeat) > max(min_intensity, 0)]
        return float(np.sqrt(np.square(np.log(ratios)).mean() / 2)) if ratios else None

    def compute_repeatability(self) -> float:
        """Return the highest running mean of the repeat correlations, as drift and faults only lower them, or 1."""
        return _compute_max_running_mean(self.compute_repeat_correlations())

    def compute_stability(self) -> float:
        """Return the correlation of the latest reference frame with its probe, divided by the repeatability."""
        correlations = self.compute_repeat_correlations() or [1.0]
        return min(1.0, correlations[-1] / max(_compute_max_running_mean(correlations), MIN_REPEATABILITY))

    def compute_drift(self) -> float:
        """Return the drift up to the last usable reference frame. The probes after that one are void."""
        correlations = self.compute_repeat_correlations()
        repeatability = max(_compute_max_running_mean(correlations), MIN_REPEATABILITY)
        usable = [value for value in correlations if value >= MIN_USABLE_CORRELATION * repeatability]
        return estimate_drift(usable[-1] / repeatability if usable else 1, repeatability)

    def _compute_min_intensity(self) -> float:
        """Return the total intensity below which a frame is dark.

        If the frames were dark from the start, their sums are noise. None is then excluded, so that they are diagnosed
        as a whole.
        """
        sums = self._intensities
        typical = float(max(np.quantile(sums, 0.9), np.median(sums[:REFERENCE_COUNT]))) if sums else 0.0
        return MIN_RELATIVE_INTENSITY * typical if typical > 5 * self._intensity_noise else -np.inf

    def _compute_valid_mask(self) -> NDArray[np.bool_]:
        indices, is_valid = np.array(self._indices), np.array(self._intensities) >= self._compute_min_intensity()
        for start, stop in self.void_ranges:
            is_valid &= (indices < start) | (indices >= stop)
        return is_valid


def _compute_max_running_mean(correlations: list[float]) -> float:
    starts = range(max(len(correlations) - REFERENCE_COUNT, 0) + 1) if correlations else ()
    return max((float(np.mean(correlations[start : start + REFERENCE_COUNT])) for start in starts), default=1.0)


def _sum_intensities(block: FrameBlock) -> list[float]:
    return [float(frame.sum()) / block.gain for frame in block.frames]
