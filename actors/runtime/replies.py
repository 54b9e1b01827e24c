"""Everyone who waits for an actor, so that none is left waiting when the actors end."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ...eventlog.errors import GraphError
from ...eventlog.limits import Duration, check_seconds
from ...eventlog.storage.environment import forked

Reply = Future[Any]


class Listener:
    """Takes a reply or its GraphError on the replier's thread, at a tenth of a future's cost."""

    def __init__(self, hear: Callable[[Any], None]) -> None:
        self.set_result = self.set_exception = hear


def new_reply() -> Reply:
    reply: Reply = Future()
    # From here on it cannot be cancelled, so cancelling a waiter cancels nothing else.
    reply.set_running_or_notify_cancel()
    return reply


class Replies:
    def __init__(self) -> None:
        self.ended_with: GraphError | None = None
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._open: set[Reply | Listener] = set()

    @property
    def in_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def check(self) -> None:
        if self.in_forked_child:
            raise forked()
        if self.ended_with is not None:
            raise _copy(self.ended_with)

    def new(self) -> Reply:
        self.add(reply := new_reply())
        return reply

    def add(self, reply: Reply | Listener) -> None:
        if os.getpid() != self._pid:  # The lock may have been held at the fork.
            raise forked()
        with self._lock:
            if self.ended_with is not None:
                raise _copy(self.ended_with)
            self._open.add(reply)

    def settle(self, reply: Reply | Listener, value: object) -> None:
        """A GraphError is raised to the waiter. A reply that is already settled stays as it is."""
        with self._lock:
            if reply not in self._open:
                return
            self._open.remove(reply)
        if isinstance(value, GraphError):
            reply.set_exception(_copy(value))
        else:
            reply.set_result(value)

    def end(self, error: GraphError) -> None:
        """Give the error to all who wait, now or later. The first error stands."""
        with self._lock:
            self.ended_with = self.ended_with or error
            waiting = list(self._open)
        for reply in waiting:
            self.settle(reply, self.ended_with)


def check_timeout(timeout: Duration | None) -> float | None:
    if timeout is None:
        return None
    return min(check_seconds(timeout, "timeout"), threading.TIMEOUT_MAX)


async def awaited(reply: Reply) -> Any:
    return await asyncio.wrap_future(reply)


def _copy(error: GraphError) -> GraphError:
    """Each waiter raises its own, or their tracebacks would pile up on one."""
    copy = GraphError(error.reason, error.message)
    copy.__cause__ = error.__cause__
    return copy
