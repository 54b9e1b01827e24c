"""What an attempt has in flight, and whether it must wait, must stop or has ended."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ...eventlog.errors import GraphError
from ..runtime.replies import Reply


class AttemptProgress:
    """Shared by all threads and tasks of one attempt."""

    def __init__(self, work_id: str) -> None:
        # The open waits, and the steps that the budget refused.
        self.waits_for: list[str] = []
        self.work_id = work_id
        self._lock = threading.Lock()
        self._names: set[str] = set()
        # For each step or wait in flight, the task that awaits it, if any.
        self._in_flight: dict[str, asyncio.Task[Any] | None] = {}
        self._idle: Reply | None = None
        self._endings: list[Callable[[], object]] = []
        self._has_ended = False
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
        """Start no more steps, and cancel the tasks that are in one."""
        with self._lock:
            self._is_stopped = True
            if self._cancelled is not None:
                self._cancelled.set()
            tasks = {task for task in self._in_flight.values() if task is not None}
            idle, self._idle = self._idle, None
            has_ended = self._has_ended
        if idle is not None:
            idle.set_result(None)
        # Until the agent has returned, it is up to the agent to pass a cancellation on.
        for task in tasks if has_ended else ():
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    def check_running(self, what: str) -> None:
        if self._has_ended:
            raise GraphError(
                "run_ended",
                f"{what} came after the run of {self.work_id!r} had ended. "
                "Have the agent wait for its threads and tasks before it returns.",
            )

    def stopped_error(self, what: str) -> GraphError:
        return GraphError(
            "run_stopped", f"{what} was given up, as the run of {self.work_id!r} was told to stop."
        )

    def start(self, name: str, is_nested: bool, task: asyncio.Task[Any] | None) -> None:
        """Take a name for a step or a wait, which is in flight until `finish(name)`."""
        with self._lock:
            if not is_nested:
                self.check_running(repr(name))
            if self.is_stopped:
                raise self.stopped_error(repr(name))
            if name in self._names:
                raise GraphError(
                    "duplicate_step",
                    f"{self.work_id!r} has already used the name {name!r} in this attempt. "
                    "Put the turn or the call's id in the name.",
                )
            self._names.add(name)
            self._in_flight[name] = task

    def finish(self, name: str) -> None:
        with self._lock:
            del self._in_flight[name]
            if self._in_flight:
                return
            idle, self._idle = self._idle, None
            endings, self._endings = self._endings, []
        if idle is not None:
            idle.set_result(None)
        for ending in endings:
            ending()

    def suspend(self, name: str) -> None:
        """Make the attempt end by waiting, whatever its agent returns."""
        with self._lock:
            if not self._has_ended:
                self.waits_for.append(name)

    def until_idle(self) -> Reply | None:
        """What to wait for, unless nothing is in flight or the run must stop."""
        with self._lock:
            if not self._in_flight or self.is_stopped:
                return None
            if self._idle is None:
                self._idle = Future()
                self._idle.set_running_or_notify_cancel()
            return self._idle

    def end(self, then: Callable[[], object]) -> None:
        """The agent has returned. `then` is called once nothing is in flight."""
        with self._lock:
            self._has_ended = True
            is_idle = not self._in_flight
            if not is_idle:
                self._endings.append(then)
        if is_idle:
            then()
        elif self.is_stopped:
            self.stop()
