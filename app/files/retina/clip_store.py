"""Store training clips in a temporary file, so that memory use does not grow with the length of a recording."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from app.errors import LabError
from drivers.types import Real, Shape
from models.retina.clips import CLIP_BIN_COUNT, CLIP_FRAME_COUNT

MAX_LEVEL = 65535  # the 16-bit level that stores an intensity of 1


def create_record_dtype(shape: Shape, cell_count: int) -> np.dtype[np.void]:
    """Return the dtype of one stored clip, with 16-bit frames of `shape` and float32 spikes of `cell_count` cells."""
    return np.dtype([("frames", "u2", (CLIP_FRAME_COUNT, *shape)), ("spikes", "f4", (CLIP_BIN_COUNT, cell_count))])


class ClipStore:
    """An append-only file of fixed-size clips, which implements `models.retina.clips.ClipSource`."""

    def __init__(self, file: IO[bytes], directory: Path, shape: Shape, cell_count: int) -> None:
        self.shape, self.cell_count, self._file, self._directory, self._count = shape, cell_count, file, directory, 0
        self._dtype = create_record_dtype(shape, cell_count)

    @staticmethod
    @contextmanager
    def open_temporary(directory: Path, shape: Shape, cell_count: int) -> Iterator["ClipStore"]:
        """Yield an empty store in `directory`. Its file is deleted on closing, and also if the process is killed."""
        with tempfile.TemporaryFile(dir=directory, prefix=".") as file:
            yield ClipStore(file, directory, shape, cell_count)

    def __len__(self) -> int:
        return self._count

    def add_clips(self, frames: Real, spikes: Real) -> None:
        """Append (B, T, H, W) `frames`, clipped to 0 to 1, and their (B, bins, cells) `spikes`."""
        records = np.empty(len(frames), self._dtype)
        records["frames"], records["spikes"] = frames.clip(0, 1) * MAX_LEVEL + 0.5, spikes
        try:
            self._file.seek(self._count * self._dtype.itemsize)
            self._file.write(records.data)
            self._file.flush()
        except OSError as error:
            raise LabError(f"Cannot write the working copy of the movies in {self._directory}: {error}.") from error
        self._count += len(records)

    def read_clips(self, indices: Sequence[int]) -> tuple[Real, Real]:
        """Return the (B, T, H, W) frames and the (B, bins, cells) spikes of the clips at `indices`."""
        data = bytearray()
        for index in indices:
            self._file.seek(index * self._dtype.itemsize)
            data += self._file.read(self._dtype.itemsize)
        records = np.frombuffer(data, self._dtype)
        return records["frames"] * np.float32(1 / MAX_LEVEL), records["spikes"].copy()
