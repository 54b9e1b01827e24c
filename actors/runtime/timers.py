"""Timers: one that sends an actor a message, and one for callbacks."""

import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable
from functools import cache

from .logs import logger
from .threads import spawn_thread
from .workers import run_on_a_thread


class Alarm:
    """Rings once at the time that it was last set to.

    Its thread starts now, since a timeout or a close must not depend on getting one later.
    """

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._changed = threading.Condition()
        self._due: float | None = None
        self._closed = False
        self._thread = spawn_thread(self._run, "alarm")

    def ring_by(self, due: float) -> None:
        """Ring at `due` on the monotonic clock, unless it is already set to ring sooner."""
        with self._changed:
            if self._due is None or due < self._due:
                self._due = due
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        with self._changed:
            while not self._closed:
                if self._due is None:
                    self._changed.wait()
                elif (remaining := self._due - time.monotonic()) > 0:
                    self._changed.wait(min(remaining, threading.TIMEOUT_MAX))
                else:
                    self._due = None
                    self._ring()


class _Later:
    """Callbacks in the order of their times, on a thread that it holds only while there are any."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = itertools.count()
        self._is_running = False

    def add(self, seconds: float, callback: Callable[[], object]) -> None:
        with self._changed:
            row = time.monotonic() + seconds, next(self._serials), callback
            heapq.heappush(self._due, row)
            if not self._is_running:
                self._is_running = True
                run_on_a_thread(self._run)
            elif self._due[0] is row:
                self._changed.notify()

    def _run(self) -> None:
        while (callback := self._next()) is not None:
            try:
                callback()
            except Exception:
                logger.exception("a timer's callback raised")

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            while self._due and (remaining := self._due[0][0] - time.monotonic()) > 0:
                self._changed.wait(remaining)
            self._is_running = bool(self._due)
            return heapq.heappop(self._due)[2] if self._due else None


@cache
def _later_of(pid: int) -> _Later:
    """One for each process, since a forked child has none of its parent's threads."""
    return _Later()


def call_later(seconds: float, callback: Callable[[], object]) -> None:
    """The callback must be quick, since all share one thread."""
    _later_of(os.getpid()).add(seconds, callback)
