"""Recorded or synthetic stimulus movies that are read in blocks."""

from collections.abc import Callable
from dataclasses import dataclass

from app.files.formats.image_stack import count_images_per_block
from app.files.retina import trial_split
from drivers.formats.arrays import Blocks
from drivers.types import Real, Shape
from models.retina.clips import CLIP_BIN_COUNT, CLIP_FRAME_COUNT


@dataclass(frozen=True)
class Movie:
    """A range of stimulus frames of `shape`, optionally with the spike counts that they evoked."""

    name: str
    shape: Shape
    frame_range: range  # the indices of this movie, among all frames that `read_blocks` can return
    read_blocks: Callable[[int, int], Blocks]  # (start, stop) -> (B, H, W) blocks, in the stored units
    spikes: Real | None = None  # (T, cells) counts, for all frames that `read_blocks` can return
    is_excluded: trial_split.FrameMask | None = None  # (T,) true for held-out frames and their repeats

    @property
    def cell_count(self) -> int:
        """The number of recorded cells, or 0 without spikes."""
        return 0 if self.spikes is None else int(self.spikes.shape[1])

    def list_clip_starts(self) -> list[int]:
        """Return the first frame index of each clip that contains no excluded frame.

        Consecutive clips overlap by their history frames, so that every time bin is counted once.
        """
        starts = self.frame_range[: 1 - CLIP_FRAME_COUNT : CLIP_BIN_COUNT]
        mask = self.is_excluded
        return [start for start in starts if mask is None or not mask[start : start + CLIP_FRAME_COUNT].any()]

    def iter_blocks(self) -> Blocks:
        """Yield the frames of `frame_range` as (B, H, W) blocks of bounded size."""
        for block in self.read_blocks(self.frame_range.start, self.frame_range.stop):
            for start in range(0, len(block), step := count_images_per_block(*self.shape)):
                yield block[start : start + step]


@dataclass(frozen=True)
class RetinaRecording:
    """A stimulus, split into a training movie and a held-out movie."""

    name: str | None  # the file name, or None for synthetic movies
    training: Movie
    held_out: Movie
    value_range: tuple[float, float]  # the stimulus values that are mapped to black and to white
    image_names: str | None = None  # the user's images, if the movies were generated from those
