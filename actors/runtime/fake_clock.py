"""A clock for tests, which moves only when it is told to."""

import threading
import time
from collections.abc import Callable
from datetime import datetime

from ...eventlog.errors import GraphError
from ...eventlog.limits import Duration, check_seconds, check_time
from .callers import current_caller
from .loop import is_on_a_loop


class FakeClock:
    """For `System(clock=...)`. It starts at `start`, or else at the present whole second."""

    def __init__(self, start: float | datetime | None = None) -> None:
        self._now = float(int(time.time()) if start is None else check_time(start, "start"))
        self._advancing = threading.Lock()
        # One for each open system. It waits until only time can move that, and says what time.
        self.systems: list[Callable[[float], float | None]] = []

    def __call__(self) -> float:
        return self._now

    def advance(self, duration: Duration, *, timeout: Duration = 30.0) -> None:
        """Move on, and stop at each time at which something is due until that has run.

        When it returns, every run has ended or waits. Raises TimeoutError if one does neither
        within `timeout` real seconds.
        """
        seconds, timeout = check_seconds(duration, "duration"), check_seconds(timeout, "timeout")
        if is_on_a_loop() or current_caller.get():
            raise GraphError(
                "would_block_loop",
                "clock.advance() waits for the agents, so it cannot be called by one, or on an "
                "event loop. There, use await asyncio.to_thread(clock.advance, ...).",
            )
        with self._advancing:
            end = self._now + seconds
            while True:
                dues = [due for rest in self.systems.copy() if (due := rest(timeout)) is not None]
                if self._now == end and min(dues, default=end + 1) > end:
                    return
                self._now = max(self._now, min([end, *dues]))
