"""Structured probes: a random phase screen for each block of masks, times a different tilt for each mask.

The tilts are the t² Fourier patterns that repeat every t inputs along y and x. A product with the K masks then costs
about L · N + 2 t K operations for each column, in place of K · N.

Shapes: K masks, N = h · w inputs, L blocks, J tiles of t × t inputs, c columns.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TILE_SIDE = 16  # t
BLOCK_LENGTH = TILE_SIDE**2  # masks
MIN_STRUCTURED_MODES = 2800  # with fewer, the exact fit of independent probes is affordable, and it needs fewer frames
MIN_OVERLAP = 0.995  # of a mask with its tilted screen; a panel's own grey levels leave a smaller error
MIN_BLOCK_LENGTH = 4  # a shorter run of masks is cheaper as dense rows
CHUNK_LENGTH = 256  # masks


def generate_structured_levels(seed: int, index: int, shape: tuple[int, int], level_count: int) -> NDArray[np.int64]:
    """Return the (h, w) grey levels of the probe at `index`. `level_count` must be a multiple of TILE_SIDE."""
    row = index % BLOCK_LENGTH
    generator = np.random.default_rng([seed, index - row])
    screen = generator.integers(level_count, size=shape)
    tilt_y, tilt_x = divmod(int(generator.permutation(TILE_SIDE**2)[row]), TILE_SIDE)
    tilt = tilt_y * np.arange(shape[0])[:, None] + tilt_x * np.arange(shape[1])
    return (screen + tilt * (level_count // TILE_SIDE)) % level_count


class ProbeOperator:
    """The (K, N + 1) input fields X, as fast products for the masks that form blocks, and dense rows for the others.

    The blocks are detected from the fields, so frames may be missing, and an imported recording may have them too.
    """

    def __init__(self, fields: Tensor, shape: tuple[int, int]) -> None:
        """`fields` is X, for inputs of `shape`. Its last column, the unmodulated light, is each row's amplitude."""
        self.row_count, self._shape = len(fields), shape
        self._tile_counts = -(-shape[0] // TILE_SIDE), -(-shape[1] // TILE_SIDE)
        self._fourier = torch.fft.fft(torch.eye(TILE_SIDE, device=fields.device))
        blocks = self._find_blocks(fields)
        first_rows = fields[[rows.start for rows, _ in blocks]]
        self._screens = self._to_tiles(first_rows[:, :-1] / first_rows[:, -1:])  # (t², L, J)
        self._conjugate_screens = self._screens.mH.resolve_conj().contiguous()

        # A slot is an index in the (t², L) tilts of all blocks. Dense rows and unused slots have an amplitude of 0.
        self._slots, self._amplitude = (
            fields.new_zeros(len(fields), dtype=torch.int64),
            torch.zeros_like(fields[:, -1:]),
        )
        self._slot_rows = self._slots.new_zeros(TILE_SIDE**2 * len(blocks))
        self._slot_amplitude = fields.new_zeros(len(self._slot_rows), 1)
        for index, (rows, tilts) in enumerate(blocks):
            slots = self._slots[rows] = tilts * len(blocks) + index
            self._slot_rows[slots] = torch.arange(rows.start, rows.stop, device=fields.device)
            self._amplitude[rows] = self._slot_amplitude[slots] = fields[rows, -1:]
        self.dense_index = (self._amplitude[:, 0] == 0).nonzero()[:, 0]
        self._dense_fields, self.unmodulated = fields[self.dense_index], fields[:, -1:].clone()

    def forward(self, matrix: Tensor) -> Tensor:
        """Return the (K, c) product X · `matrix`, of an (N + 1, c) `matrix`."""
        sums = torch.bmm(self._screens, self._to_tiles(matrix[:-1].T).mT)
        sums[0] += matrix[-1]  # a constant over all tilts
        tilted = _transform_tiles(sums, self._fourier.conj().resolve_conj()).view(-1, matrix.shape[1])
        rows = tilted.index_select(0, self._slots).mul_(self._amplitude)
        if len(index := self.dense_index):
            rows[index] = self._dense_fields @ matrix
        return rows

    def adjoint(self, rows: Tensor) -> Tensor:
        """Return the (N + 1, c) product Xᴴ · `rows`, of (K, c) `rows`."""
        count, (height, width) = rows.shape[1], self._shape
        tilted = rows.index_select(0, self._slot_rows).mul_(self._slot_amplitude)
        sums = _transform_tiles(tilted.view(TILE_SIDE**2, -1, count), self._fourier)
        tiles = torch.bmm(sums.mT, self._conjugate_screens.mT).view(TILE_SIDE, TILE_SIDE, count, *self._tile_counts)
        images = tiles.permute(2, 3, 0, 4, 1).flatten(3).flatten(1, 2)
        columns = rows.new_empty(count, height * width + 1)
        columns[:, :-1].unflatten(1, self._shape).copy_(images[:, :height, :width])
        columns[:, -1] = sums[0].sum(0)
        if len(index := self.dense_index):
            columns += (rows[index].mH @ self._dense_fields).conj()
        return columns.T

    def _to_tiles(self, images: Tensor) -> Tensor:
        """Return (B, N) `images` as (t², B, J): the inputs at each position in a tile, padded with zeros."""
        (tile_rows, tile_columns), (height, width) = self._tile_counts, self._shape
        padding = 0, tile_columns * TILE_SIDE - width, 0, tile_rows * TILE_SIDE - height
        padded = torch.nn.functional.pad(images.unflatten(1, self._shape), padding)
        tiles = padded.reshape(len(images), tile_rows, TILE_SIDE, tile_columns, TILE_SIDE).permute(2, 4, 0, 1, 3)
        return tiles.reshape(TILE_SIDE**2, len(images), tile_rows * tile_columns)

    def _find_blocks(self, fields: Tensor) -> list[tuple[slice, Tensor]]:
        """Return the rows of each run of masks that differ only by tilts, with the flat index of each one's tilt."""
        overlaps, steps = fields.real.new_zeros(len(fields)), fields.new_zeros(len(fields), dtype=torch.int64)
        for start in range(0, len(fields) - 1, CHUNK_LENGTH):  # compare each mask with the one before it
            chunk, rows = fields[start : start + CHUNK_LENGTH + 1], slice(start + 1, start + CHUNK_LENGTH + 1)
            unit = chunk[:, :-1] / (chunk[:, -1:].real * math.prod(self._shape) ** 0.5)
            sums = self._to_tiles(unit[1:] * unit[:-1].conj()).sum(2)
            overlaps[rows], steps[rows] = _transform_tiles(sums, self._fourier).real.max(0)
        tilts, blocks = torch.stack([steps // TILE_SIDE, steps % TILE_SIDE]).cumsum(1), []
        for start, stop in pairwise([*(overlaps < MIN_OVERLAP).nonzero()[:, 0].tolist(), len(fields)]):
            y, x = (tilts[:, start:stop] - tilts[:, start, None]) % TILE_SIDE
            # A series that changes a few inputs at a time also overlaps, but repeats one tilt.
            if stop - start >= MIN_BLOCK_LENGTH and len((index := y * TILE_SIDE + x).unique()) == stop - start:
                blocks.append((slice(start, stop), index))
        return blocks


def _transform_tiles(values: Tensor, fourier: Tensor) -> Tensor:
    """Apply the (t, t) `fourier` matrix along y and x of (t², ...) `values`, which is faster than so small an FFT."""
    along_y = (fourier @ values.reshape(TILE_SIDE, -1)).view(TILE_SIDE, TILE_SIDE, -1)
    return torch.bmm(fourier.expand(TILE_SIDE, -1, -1), along_y).view(values.shape)
