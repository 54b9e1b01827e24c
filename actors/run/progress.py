"""Who runs an attempt, and whether it must stop or has ended."""

import itertools
import threading
from collections.abc import Callable

from ...eventlog.errors import GraphError
from ..protocol.run_messages import Unwound
from .errors import Suspended
from .history import Lane


class _StopEvent(threading.Event):
    """A host's own executor stops a run by setting this."""

    def __init__(self, progress: "Progress") -> None:
        super().__init__()
        self._progress = progress

    def set(self) -> None:
        self._progress.stop()


class Progress:
    """Shared by all threads and tasks of one attempt."""

    def __init__(self, work_id: str, attempt: int, event_prefix: str) -> None:
        self.whose = work_id, attempt
        self.event_ids = map(f"{event_prefix}{attempt}.{{}}".format, itertools.count(1))
        # It is over once it is stopped, has ended or has an `ending`.
        self.is_over = self.is_stopped = self.has_ended = False
        # How the attempt ends, whatever its agent returns. Nothing more is logged once it is set.
        self.ending: Unwound | None = None
        # The agent's own task or thread, and the id of the `Run` that its context holds.
        self.lane: Lane | None = None
        self.run_key = 0
        # The threads that were there before an agent with a history to retrace was called.
        self.earlier_threads: set[threading.Thread] | None = None
        # What its thread was already handling, as one that calls `asyncio.run` in an `except` is.
        self.error_outside: BaseException | None = None
        self.on_stop: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._cancelled: threading.Event | None = None

    @property
    def cancelled(self) -> threading.Event:
        """Made on first use, since most runs never need one."""
        with self._lock:
            self._cancelled = self._cancelled or _StopEvent(self)
            if self.is_stopped:
                threading.Event.set(self._cancelled)
            return self._cancelled

    @property
    def may_have_seen_stop(self) -> bool:
        """Whether a result may have been cut short by code that watches `cancelled`."""
        return self._cancelled is not None and self._cancelled.is_set()

    def stop(self) -> None:
        """Start no more steps."""
        with self._lock:
            self.is_stopped = self.is_over = True
            if self._cancelled is not None:
                threading.Event.set(self._cancelled)
        if (on_stop := self.on_stop) is not None:
            on_stop()

    def refusal(self, what: str) -> BaseException:
        """For what comes once the attempt is over."""
        run = f"the run of {self.whose[0]!r}"
        if self.is_stopped:
            return GraphError("run_stopped", f"{what} was given up, as {run} was told to stop.")
        if self.ending is not None or not self.has_ended:
            return Suspended(f"{run} waits, and is called again later")
        return GraphError(
            "run_ended",
            f"{what} came after {run} had ended. "
            "Have the agent wait for its threads and tasks before it returns.",
        )
