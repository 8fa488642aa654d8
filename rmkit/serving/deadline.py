"""A time limit on a reward function, which runs on the main thread as it would in a script."""

from __future__ import annotations

import math
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TypeVar

T = TypeVar("T")
TICK_SECONDS = 0.1
CLEAN_UP_SECONDS = 1.0  # between two interruptions of one call
STUCK_SECONDS = 2.5  # after which a call that is still interrupted in vain is given up
# SIGALRM is left to the function. This one's timer counts CPU time, so it also fires when a regular expression keeps
# every other thread from running.
INTERRUPTION = signal.SIGVTALRM


class TimedOut(Exception):
    """A call took too long. Whatever it returned after being interrupted is no score."""


class _Interruption(KeyboardInterrupt):
    """Libraries clean up after this as after Ctrl-C, and `except Exception` does not swallow it."""


class Deadline:
    """One thread makes the calls, and another calls `tick`. Only the main thread can be interrupted."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.has_expired = False  # in any call so far
        self._due = math.inf
        self._interrupted_at: float | None = None
        self._can_interrupt = False
        self._earlier_children: list[multiprocessing.process.BaseProcess] = []

    @property
    def overdue(self) -> float:
        """The seconds by which the running call is late, or 0."""
        return max(time.monotonic() - self._due, 0.0)

    def shorten(self, seconds: float) -> None:
        """Give the running call, and each later one, no more than this."""
        self.seconds = min(self.seconds, seconds)
        if self._due < math.inf:
            self._due = min(self._due, time.monotonic() + seconds)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """In this block of the main thread, a late call is interrupted."""
        earlier = signal.signal(INTERRUPTION, self._interrupt)
        self._can_interrupt = True
        try:
            yield
        finally:
            self._can_interrupt = False
            signal.signal(INTERRUPTION, earlier)

    def tick(self) -> None:
        """Wake a late call that waits, and so uses no CPU time."""
        if self._can_interrupt and self.overdue:
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPTION)

    def call(self, work: Callable[[], T]) -> T:
        """What `work` returns, or TimedOut."""
        self._interrupted_at = None
        self._earlier_children = multiprocessing.active_children()
        try:
            with suppress(_Interruption):
                try:
                    self._set_timer(TICK_SECONDS)
                    self._due = time.monotonic() + self.seconds
                    result = work()
                finally:
                    self._due = math.inf
        except Exception:
            if self._interrupted_at is None:
                raise
        finally:
            self._due = math.inf  # the interruption may have come in the inner `finally`
            self._set_timer(0)
        if self._interrupted_at is not None:
            raise TimedOut
        return result

    def _set_timer(self, seconds: float) -> None:
        if self._can_interrupt:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)

    def _interrupt(self, _number: int, _frame: FrameType | None) -> None:
        now = time.monotonic()
        if not self.overdue or now < (self._interrupted_at or -math.inf) + CLEAN_UP_SECONDS:
            return
        if self._interrupted_at is not None:  # its clean-up waits too, as a process pool does for a worker that hangs
            for child in set(multiprocessing.active_children()) - set(self._earlier_children):
                child.kill()
        self._interrupted_at = now
        self.has_expired = True
        raise _Interruption
