"""Fit on a worker thread during acquisition, so that a slow SLM hides the computation time."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from threadpoolctl import threadpool_limits
from torch import Tensor

from app.errors import Stopped
from app.procedures.events import PROGRESS_INTERVAL_S, Monitor
from models.core.compute import ProgressCallback


def fit_during_acquisition(
    fit: Callable[[ProgressCallback], None], acquire: Callable[[Callable[[], bool]], None], monitor: Monitor, stage: str
) -> None:
    """Run `fit` on a worker thread and `acquire` on this one, and return when both have finished.

    `acquire` receives a function that returns whether the fit has finished, and re-raises its exception. Devices and
    listeners stay on this thread. If either side fails, the other is stopped. `stage` labels the wait for the fit.
    """
    cancelled, progress = threading.Event(), 0.0

    def report_progress(done: float | None = None, loss: Tensor | None = None) -> None:
        nonlocal progress
        progress = done or progress
        monitor.queue_loss("model", loss)
        if cancelled.is_set():
            raise Stopped

    # numpy's BLAS threads spin between calls, so a bench that uses numpy and torch's fit would stall each other.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as pool:
        future = pool.submit(fit, report_progress)
        try:
            acquire(lambda: future.done() and future.result() is None)
            while not wait([future], PROGRESS_INTERVAL_S).done:
                monitor.report_progress(stage, progress)
        finally:
            cancelled.set()
    future.result()
