"""Time-weighted statistics of a stabilized image."""


class CorrelationTimeline:
    """Integrates the correlation over time. Each value applies from the time at which it was set until the next."""

    def __init__(self) -> None:
        self._changed_at_s: float | None = None
        self._correlation, self._is_up = 0.0, False
        self._total_s = self._up_s = self._correlation_integral_s = 0.0

    def set_correlation(self, time_s: float, correlation: float, *, is_up: bool) -> None:
        """Set the `correlation` from `time_s` on. `is_up` states that the image counts towards the uptime."""
        self._advance(time_s)
        self._changed_at_s, self._correlation, self._is_up = time_s, correlation, is_up

    def compute_means(self, time_s: float) -> tuple[float, float]:
        """Return the mean correlation until `time_s`, and the fraction of that time in which the image was up."""
        self._advance(time_s)
        if not self._total_s:
            return self._correlation, float(self._is_up)
        return self._correlation_integral_s / self._total_s, self._up_s / self._total_s

    def _advance(self, time_s: float) -> None:
        if self._changed_at_s is None:
            return
        elapsed_s, self._changed_at_s = time_s - self._changed_at_s, time_s
        self._total_s += elapsed_s
        self._correlation_integral_s += self._correlation * elapsed_s
        self._up_s += elapsed_s if self._is_up else 0.0
