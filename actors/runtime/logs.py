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
        if len(self._waiting) < MAX_WAITING_RECORDS:
            self._waiting.append((contextvars.copy_context(), record))
            self._thread.submit(self._deliver)
        else:
            self._dropped += 1

    def flush(self) -> None:
        """Wait a few seconds at most for the records so far to be handled."""
        if self._waiting and threading.current_thread() is not self._delivering:
            self._thread.submit((done := threading.Event()).set)
            done.wait(_FLUSH_SECONDS)

    def _reset(self) -> None:
        # A record stays here until it has been handled.
        self._waiting: deque[tuple[contextvars.Context, logging.LogRecord]] = deque()
        self._dropped = 0
        self._thread = Workers("log", limit=1, idle_seconds=_IDLE_SECONDS)
        self._delivering: threading.Thread | None = None

    def _deliver(self) -> None:
        context, record = self._waiting[0]
        self._delivering = threading.current_thread()
        with contextlib.suppress(BaseException):  # There is nowhere left to report it.
            context.run(_hosts_logger.handle, record)
            if (dropped := self._dropped) and len(self._waiting) == 1:
                self._dropped -= dropped
                _hosts_logger.warning("%d log records were dropped: a handler is too slow", dropped)
        self._waiting.popleft()


logger = _QueuedLogger()
