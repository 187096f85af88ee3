"""Decide from an image's correlation r when to correct its mask, raise the alarm, and acquire probes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AlarmOptions:
    """Thresholds of the alarm. Every value is empirical, on the emulator."""

    correction_drop: float = 0.002  # of r below its baseline, beyond the jitter, at which the mask is corrected
    clear_margin: float = 0.005  # of r above the threshold, at which a frame counts towards clearing the alarm
    clear_frame_count: int = 3  # consecutive such frames that clear it
    probe_delay_frames: int = 12  # frames below the threshold before probing, in which corrections may succeed
    retry_drop: float = 0.05  # of r since an unsuccessful recovery, at which the backoff is skipped
    max_immediate_retries: int = 3  # unsuccessful recoveries after which it is no longer skipped
    min_backoff_frames: int = 25
    max_backoff_frames: int = 20_000


OPTIONS = AlarmOptions()


class CorrelationAlarm:
    """A state machine that is updated with each frame's correlation. It does not use the bench."""

    def __init__(self, baseline: float, threshold: float) -> None:
        """`baseline` is the expected correlation. The alarm is raised below `threshold`."""
        self.threshold, self.is_raised, self.needs_correction = threshold, False, True
        self._baseline, self._jitter, self._last_r = baseline, 0.0, baseline
        self._below_count = self._clear_count = self._backoff_frames = self._attempt_count = 0
        self._r_after_attempt: float | None = None  # of the first frame after the latest recovery

    def update_state(self, r: float, *, is_same_mask: bool, is_dark: bool = False) -> Literal["alarm", "clear"] | None:
        """Process a frame's correlation `r`, and return the alarm's transition, if any.

        `is_same_mask` states that the previous frame had the same mask, so that their difference measures the jitter.
        """
        if is_same_mask and not is_dark:
            self._jitter += 0.05 * (min(abs(r - self._last_r), 3 * self._jitter + 0.001) - self._jitter)
        self.needs_correction = r < self._baseline - OPTIONS.correction_drop - 2 * self._jitter
        # The baseline rises quickly, and decays slowly towards a level that corrections cannot improve.
        if (self.needs_correction and not is_dark) or r > self._baseline:
            self._baseline += (0.02 if self.needs_correction else 0.2) * (r - self._baseline)
        self._last_r, self._r_after_attempt = r, r if self._r_after_attempt is None else self._r_after_attempt
        if r < self.threshold and not is_dark:
            self._below_count += 1
        margin = min(OPTIONS.clear_margin, (self._baseline - self.threshold) / 2)
        self._clear_count = self._clear_count + 1 if r >= self.threshold + margin else 0
        if not self.is_raised and r < self.threshold:
            self.is_raised, self._clear_count = True, 0
            return "alarm"
        if self.is_raised and self._clear_count >= OPTIONS.clear_frame_count and r >= self.threshold:
            self.is_raised, self._below_count, self._backoff_frames, self._attempt_count = False, 0, 0, 0
            return "clear"
        return None

    @property
    def needs_probes(self) -> bool:
        """Whether the alarm has lasted long enough to interrupt the image for a recovery."""
        has_dropped = self._r_after_attempt is not None and self._last_r < self._r_after_attempt - OPTIONS.retry_drop
        backoff = 0 if has_dropped and self._attempt_count < OPTIONS.max_immediate_retries else self._backoff_frames
        return self.is_raised and self._below_count >= OPTIONS.probe_delay_frames + backoff

    def record_recovery_attempt(self, frame_count: int) -> None:
        """Register a recovery of `frame_count` frames, and double the backoff, so that the image stays mostly on."""
        backoff = max(2 * self._backoff_frames, 2 * frame_count, OPTIONS.min_backoff_frames)
        self._backoff_frames = min(backoff, OPTIONS.max_backoff_frames)
        self._below_count, self._r_after_attempt, self._attempt_count = 0, None, self._attempt_count + 1
