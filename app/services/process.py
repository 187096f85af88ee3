"""Process-wide setup for a program that drives a bench: termination signals, shutter safety and standard output.

The command line imports this module for `--help`, so the drivers are imported inside the functions.
"""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache, partial
from typing import Any, NoReturn

# These signals end a step as Ctrl-C does, so that its frames are saved and the shutter closes.
_SIGNAL_NAMES = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
TERMINATION_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]
CTRL_CLOSE_EVENT = 2  # The Windows console event for closing. Higher events (logoff, shutdown) also end the process.
CONSOLE_CLOSE_TIMEOUT_S = 4.5  # Windows kills the process after 5 s.
EXIT_INTERRUPTED = 130  # The exit status after Ctrl-C.
EXIT_TIMEOUT_S = 10  # The time that a script has to exit by itself after a termination signal.
_termination_started = threading.Event()
_console_handlers: list[object] = []  # Keeps the ctypes callback alive, as Windows may call it until the process ends.


def install_interrupt_handlers() -> None:
    """Make the TERMINATION_SIGNALS raise KeyboardInterrupt. The command line uses this."""
    _install_handler(signal.default_int_handler)


def install_shutter_handlers() -> None:
    """Make the TERMINATION_SIGNALS close the shutter before they end a script.

    This does nothing outside the main thread, because Python accepts signal handlers only there.
    """
    if threading.current_thread() is threading.main_thread():
        _install_handler(partial(_terminate_process, os.getpid()))


def _install_handler(handler: Callable[[int, Any], object]) -> None:
    """Set `handler` for each termination signal, except those that the script handles or that nohup ignores."""
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, handler)
    if sys.platform == "win32" and not _console_handlers:
        _console_handlers.append(ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(handle_console_event))
        ctypes.windll.kernel32.SetConsoleCtrlHandler(_console_handlers[-1], True)


def _terminate_process(owner_pid: int, signal_number: int, frame: object) -> None:
    """Unwind the main thread, so that its step saves its frames. A watchdog thread covers a step on another thread."""
    exit_status = 128 + signal_number
    if os.getpid() != owner_pid:  # A forked child must not use its parent's device connections.
        os._exit(exit_status)
    if not _termination_started.is_set():  # A closing terminal sends SIGHUP twice.
        _termination_started.set()
        threading.Thread(target=_exit_after_timeout, args=[exit_status], daemon=True).start()
        from drivers.types import TerminationRequest

        raise TerminationRequest(exit_status)


def _exit_after_timeout(status: int) -> None:
    from drivers.instruments.open_shutters import close_open_shutters

    close_open_shutters()
    time.sleep(EXIT_TIMEOUT_S)
    exit_immediately(status)


def exit_immediately(status: int) -> NoReturn:
    """Close the shutters, and exit with `status` without waiting for a library call that a stopped step abandoned."""
    from drivers.instruments.open_shutters import close_open_shutters

    try:
        close_open_shutters()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def handle_console_event(event: int) -> bool:
    """Interrupt the step when the Windows console closes, and return whether `event` was handled.

    Windows ends the process as soon as this returns, so it sleeps while the main thread saves its frames.
    """
    if event < CTRL_CLOSE_EVENT:
        return False
    signal.raise_signal(signal.SIGINT)
    time.sleep(CONSOLE_CLOSE_TIMEOUT_S)
    return True


def warn_of_abandoned_shutters() -> None:
    """Log a warning, once per process, for each shutter that was open when another process was killed."""
    from drivers.instruments.open_shutters import list_abandoned_shutters

    for record in list_abandoned_shutters():
        advice = "Any command that opens that bench closes it, such as `fiberpilot connect`."
        _warn_once(f"Warning: the shutter {record.device} may be open, as {record} ended without closing it. {advice}")


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def load_cpp_runtime() -> None:
    """Load the system's C++ runtime on Windows. Call it before importing Qt, which may bundle one too old for torch."""
    if sys.platform == "win32":
        with suppress(OSError):
            ctypes.WinDLL("msvcp140.dll")


@contextmanager
def redirect_library_stdout() -> Iterator[None]:
    """Send file descriptor 1 to standard error, so that device libraries cannot corrupt a result on `sys.stdout`."""
    if not (sys.stdout and sys.stderr):  # Under pythonw there are no standard streams.
        sys.stdout = sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
        yield
        return
    with os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace") as stdout, redirect_stdout(stdout):
        os.dup2(2, 1)
        yield
