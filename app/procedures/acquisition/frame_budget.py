"""Account for the frames that a step may acquire."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from drivers.bench.base import Bench

UNLIMITED = sys.maxsize


@dataclass
class FrameBudget:
    """A live view of the frames that remain under `limit`. `FrameBudget(bench)` is unlimited.

    A sequence is a series of masks shown back to back at one exposure. If the camera lags the SLM by L frames, a
    sequence of K masks costs K + L frames. L is read at each query, because tuning can change it during a step.
    """

    bench: Bench
    limit: int = UNLIMITED
    count_used: Callable[[], int] = lambda: 0  # returns the frames acquired so far
    reserved_count: int = 0  # masks of one final sequence, which this budget may not spend

    @property
    def remaining_count(self) -> int:
        """The frames that remain, excluding the reserved sequence. Negative if the limit is exceeded."""
        reserved_frames = self.reserved_count + self.bench.tuning.lag_frames if self.reserved_count else 0
        return self.limit - self.count_used() - reserved_frames

    def count_available(self, sequence_count: int = 1) -> int:
        """Return the total number of masks that can still be measured in `sequence_count` sequences."""
        return self.remaining_count - sequence_count * self.bench.tuning.lag_frames

    def can_measure(self, mask_count: int, sequence_count: int = 1) -> bool:
        """Return whether `mask_count` masks, split into `sequence_count` sequences, fit in the budget."""
        return mask_count <= self.count_available(sequence_count)

    def count_available_probes(self, next_index: int, reference_interval: int) -> int:
        """Return how many probes fit from `next_index` on, given a reference after every `reference_interval` of them.

        One more reference follows the last probe. Each costs its own frame, its lag, and the lag of the probes that it
        interrupts.
        """
        remaining_count, reference_cost = self.remaining_count, 1 + 2 * self.bench.tuning.lag_frames
        position = next_index % reference_interval
        reference_count = 1 + (position + remaining_count) // (reference_interval + reference_cost)
        return max(0, remaining_count - reference_cost * reference_count)
