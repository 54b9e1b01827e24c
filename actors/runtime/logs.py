"""Our logger. The host's handlers get its records on a thread of their own."""

import atexit
import contextlib
import contextvars
import logging
import os
import threading
from collections import deque

from .workers import Workers

MAX_WAITING_RECORDS = 10_000
_FLUSH_SECONDS = 5.0
# The thread belongs to no system, so it ends by itself.
_IDLE_SECONDS = 0.1

_hosts_logger = logging.getLogger("graphfold")
_hosts_logger.addHandler(logging.NullHandler())


class _QueuedLogger(logging.Logger):
    """Stands in for `logging.getLogger("graphfold")`, so that a slow handler stalls no actor.

    Records past `MAX_WAITING_RECORDS` are dropped, and a warning says how many.
    """

    def __init__(self) -> None:
        super().__init__(_hosts_logger.name)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.flush)

    def isEnabledFor(self, level: int) -> bool:
        return _hosts_logger.isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        with self._changed:
            if len(self._waiting) >= MAX_WAITING_RECORDS:
                self._dropped += 1
                return
            self._waiting.append((contextvars.copy_context(), record))
            self._queued += 1
            if len(self._waiting) == 1:
                self._deliverer.submit(self._deliver)

    def flush(self) -> None:
        """Wait a few seconds at most for the records so far to be handled."""
        with self._changed:
            if threading.current_thread() is not self._delivering_thread:
                # Dropping adds one more record, which says so.
                goal = self._queued + bool(self._dropped)
                self._changed.wait_for(
                    lambda: self._queued - len(self._waiting) >= goal, _FLUSH_SECONDS
                )

    def _reset(self) -> None:
        self._changed = threading.Condition()
        # A record stays here until it has been handled.
        self._waiting: deque[tuple[contextvars.Context, logging.LogRecord]] = deque()
        self._queued = 0
        self._dropped = 0
        self._deliverer = Workers("log", limit=1, idle_seconds=_IDLE_SECONDS)
        self._delivering_thread: threading.Thread | None = None

    def _deliver(self) -> None:
        self._delivering_thread = threading.current_thread()
        has_more = True
        while has_more:
            context, record = self._waiting[0]
            with contextlib.suppress(BaseException):  # There is nowhere left to report it.
                context.run(_hosts_logger.handle, record)
            with self._changed:
                if self._dropped and len(self._waiting) <= MAX_WAITING_RECORDS // 2:
                    dropped, self._dropped = self._dropped, 0
                    self.warning("%d log records were dropped: a handler is too slow", dropped)
                self._waiting.popleft()
                has_more = bool(self._waiting)
                self._changed.notify_all()


logger = _QueuedLogger()
