"""Background execution for the GUI."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from PyQt6.QtCore import QObject, Qt, pyqtSignal

T = TypeVar("T")
Task = Callable[[], T]
SuccessCallback = Callable[[T], object]
ErrorCallback = Callable[[Exception], object]


class SerialExecutor(QObject):
    """Runs tasks in order on one background thread, and their callbacks on the GUI thread.

    `on_error` is the default error callback. `pending_count` counts the tasks whose callback has not run yet.
    """

    _task_finished = pyqtSignal(object)

    def __init__(self, on_error: ErrorCallback) -> None:
        super().__init__()
        self.pending_count, self._default_on_error, self._is_closed = 0, on_error, False
        self._pool = ThreadPoolExecutor(1)
        self._latest_tokens: dict[str, object] = {}
        self._task_finished.connect(self._run_callback, Qt.ConnectionType.QueuedConnection)

    def submit(
        self, task: Task[T], on_success: SuccessCallback[T] = lambda _: None, on_error: ErrorCallback | None = None
    ) -> Future[None]:
        """Queue `task`, followed by `on_success(result)` or `on_error(exception)`. Ignored after `close`."""

        def run_task() -> None:
            try:
                self._task_finished.emit(partial(on_success, task()))
            except Exception as error:
                self._task_finished.emit(partial(on_error or self._default_on_error, error))

        if self._is_closed:
            return Future()
        self.pending_count += 1
        return self._pool.submit(run_task)

    def submit_latest(
        self, key: str, task: Task[T], on_success: SuccessCallback[T], on_error: ErrorCallback | None = None
    ) -> None:
        """Queue `task` like `submit`, superseding earlier tasks with the same `key`.

        A superseded task is skipped if it has not started, and its callbacks are not called.
        """
        self._latest_tokens[key] = token = object()

        def call_if_latest(callback: Callable[..., Any], *arguments: Any) -> Any:
            return callback(*arguments) if self._latest_tokens.get(key) is token else None

        functions = task, on_success, on_error or self._default_on_error
        self.submit(*(partial(call_if_latest, function) for function in functions))

    def run_blocking(self, task: Task[T]) -> T:
        """Run `task` after the queued tasks and return its result. This blocks the GUI: use it only at shutdown."""
        return self._pool.submit(task).result()

    def cancel_latest(self, key: str) -> None:
        """Skip the task that was submitted with `key`, or discard its result if it has started."""
        self._latest_tokens.pop(key, None)

    def close(self, final_task: Task[None] = lambda: None) -> None:
        """Wait for the queued tasks, run `final_task` and end the thread. An exception of `final_task` propagates."""
        if not self._is_closed:
            self._is_closed, self._latest_tokens = True, {}
            with self._pool:
                self.run_blocking(final_task)

    def _run_callback(self, callback: Callable[[], object]) -> None:
        self.pending_count -= 1
        if not self._is_closed:
            callback()
