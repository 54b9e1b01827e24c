"""A timer that sends an actor a message."""

import threading
import time
from collections.abc import Callable

from .threads import spawn_thread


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
