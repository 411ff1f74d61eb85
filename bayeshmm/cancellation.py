"""Cooperative cancellation.

Python delivers Ctrl-C to the main thread only. Work on other threads and in other processes polls
a token instead, which its caller sets when it stops waiting for the result.
"""

import atexit
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from secrets import token_hex
from types import FrameType
from typing import Protocol

POLL_INTERVAL_SECONDS = 0.05


class Cancelled(BaseException):
    """The caller no longer waits for this work. `except Exception` must not catch it."""


INTERRUPTS = (KeyboardInterrupt, Cancelled)


class CancellationToken(Protocol):
    """A `threading.Event`, or a `CrossProcessToken`."""

    def is_set(self) -> bool: ...


class CrossProcessToken:
    """A token whose pickled copies on the same machine see it being set, through a marker file.

    `Executor` has no way to reach a running task, and multiprocessing's events cannot be submitted.
    """

    def __init__(self) -> None:
        self._is_set, self._next_poll_time = False, -float("inf")
        self._marker_path: Path | None = None
        with suppress(FileNotFoundError):  # no temporary directory is writable
            self._marker_path = Path(tempfile.gettempdir(), f"bayeshmm-cancelled-{token_hex(16)}")

    def set(self) -> None:
        self._is_set = True
        if self._marker_path is not None:
            atexit.register(self._marker_path.unlink, missing_ok=True)
            with suppress(OSError):  # must not replace the exception that is propagating
                self._marker_path.touch()

    def is_set(self) -> bool:
        if self._marker_path is not None and (now := time.monotonic()) >= self._next_poll_time:
            self._next_poll_time = now + POLL_INTERVAL_SECONDS
            if self._marker_path.exists():
                self._is_set = True
        return self._is_set


# One token for each enclosing parallel call, outermost first.
_TOKENS: ContextVar[tuple[CancellationToken, ...]] = ContextVar("tokens", default=())


@contextmanager
def watch_token(token: CancellationToken) -> Iterator[None]:
    """Make `raise_if_cancelled` poll `token` too."""
    previous = _TOKENS.set((*_TOKENS.get(), token))
    try:
        yield
    finally:
        _TOKENS.reset(previous)


def raise_if_cancelled() -> None:
    """Raise `Cancelled` if a watched token is set. Long loops call this in every iteration."""
    for token in _TOKENS.get():
        if token.is_set():
            raise Cancelled


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], None]]:
    """Delay the SIGINT handler until the yielded function is called, or the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None
        return
    pending_frames: list[FrameType | None] = []

    def deliver_interrupts() -> None:
        while pending_frames:
            handler(signal.SIGINT, pending_frames.pop())

    signal.signal(signal.SIGINT, lambda _, frame: pending_frames.append(frame))
    try:
        yield deliver_interrupts
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver_interrupts()


@contextmanager
def recover_discarded_interrupts() -> Iterator[None]:
    """Raise a `KeyboardInterrupt` again if it arrived in a finalizer, where Python discards it.

    That is likely in a loop of fits, since collecting a PyTensor graph runs many weakref callbacks.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    discarded, previous_hook = threading.Event(), sys.unraisablehook

    def record_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            discarded.set()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = record_interrupt
    try:
        with watch_token(discarded):
            yield
    finally:
        sys.unraisablehook = previous_hook
        if discarded.is_set():
            raise KeyboardInterrupt from None
