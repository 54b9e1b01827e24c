"""Who runs an attempt, and whether it must stop or has ended."""

import asyncio
import threading
from collections.abc import Callable

from ...eventlog.errors import GraphError
from ..runtime.loop import is_on_a_loop
from .history import Lane


def current_lane() -> Lane:
    return (asyncio.current_task() if is_on_a_loop() else None) or threading.get_ident()


class AttemptProgress:
    """Shared by all threads and tasks of one attempt."""

    def __init__(self, work_id: str) -> None:
        self.work_id = work_id
        self.has_ended = False
        # The agent's own task or thread, and the id of the `Run` that its context holds.
        self.lane: Lane | None = None
        self.run_key = 0
        # The threads that were there before an agent with a history to retrace was called.
        self.earlier_threads: set[threading.Thread] | None = None
        self.on_stop: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._is_stopped = False
        self._cancelled: threading.Event | None = None

    @property
    def cancelled(self) -> threading.Event:
        """Made on first use, since most runs never need one."""
        with self._lock:
            if self._cancelled is None:
                self._cancelled = threading.Event()
                if self._is_stopped:
                    self._cancelled.set()
            return self._cancelled

    @property
    def may_have_seen_stop(self) -> bool:
        """Whether a result may have been cut short by code that watches `cancelled`."""
        return self._cancelled is not None and self._cancelled.is_set()

    @property
    def is_stopped(self) -> bool:
        return self._is_stopped or self.may_have_seen_stop

    def stop(self) -> None:
        """Start no more steps."""
        with self._lock:
            self._is_stopped = True
            if self._cancelled is not None:
                self._cancelled.set()
        if (on_stop := self.on_stop) is not None:
            on_stop()

    def ended_error(self, what: str) -> GraphError:
        return GraphError(
            "run_ended",
            f"{what} came after the run of {self.work_id!r} had ended. "
            "Have the agent wait for its threads and tasks before it returns.",
        )

    def stopped_error(self, what: str) -> GraphError:
        return GraphError(
            "run_stopped", f"{what} was given up, as the run of {self.work_id!r} was told to stop."
        )
