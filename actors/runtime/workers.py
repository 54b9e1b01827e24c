"""Pools of daemon threads, on which host code and blocking calls run."""

import asyncio
import contextvars
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

from ...eventlog.errors import GraphError
from .threads import register, report_shortage, spawn_thread

T = TypeVar("T")

_SHARED_IDLE_SECONDS = 1.0


class Workers:
    """Runs jobs on threads that it starts on demand.

    Each job gets a fresh copy of the context variables of the code that made the pool. A job for
    which no thread can be started waits for one. Unlike a ThreadPoolExecutor's, a stuck thread
    holds up neither other jobs nor the interpreter's exit.
    """

    def __init__(
        self, name: str, limit: float = math.inf, idle_seconds: float | None = None
    ) -> None:
        self._idle_seconds = idle_seconds
        self._name = name
        self._limit = limit
        self._context = contextvars.copy_context()
        # None ends the thread that takes it.
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        # The threads that have not been told to end.
        self._size = 0
        # Idle threads, less the jobs that wait for one.
        self._spare = 0
        self._closed = False
        register(self)

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._closed:  # Late calls still get their answer, which is usually an error.
                spawn_thread(job)
                return
            self._spare -= 1
            self._start_threads()
            self._jobs.put(job)

    async def call(self, function: Callable[[], T]) -> T:
        return await call_on(self.submit, function)

    def widen(self, by: int) -> None:
        """Change the limit, for as long as a job waits for others that may be queued behind it."""
        with self._lock:
            self._limit += by
            self._start_threads()

    def grow(self) -> bool:
        """Start threads for the jobs that wait. False if one was refused."""
        with self._lock:
            return self._start_threads()

    def shrink(self) -> None:
        """End the idle threads."""
        with self._lock:
            self._dismiss(self._spare)

    def close(self, patience: float = 0.2) -> None:
        """Let the queued jobs run, and wait at most `patience` seconds for them."""
        with self._lock:
            self._closed = True
            self._dismiss(self._size)
            threads, self._threads = self._threads, []
        deadline = time.monotonic() + patience
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _start_threads(self) -> bool:
        while self._spare < 0 and self._size < self._limit and not self._closed:
            try:
                self._threads.append(spawn_thread(self._work, self._name))
            except GraphError:
                report_shortage()
                return False
            self._size += 1
            self._spare += 1
        return True

    def _dismiss(self, count: int) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for _ in range(count):
            self._size -= 1
            self._spare -= 1
            self._jobs.put(None)

    def _next_job(self) -> Callable[[], object] | None:
        while True:
            try:
                return self._jobs.get(timeout=self._idle_seconds)
            except queue.Empty:
                self.shrink()

    def _work(self) -> None:
        while (job := self._next_job()) is not None:
            try:
                self._context.copy().run(job)
            except BaseException:
                logging.getLogger("graphfold").exception("a job on graphfold-%s raised", self._name)
            del job
            with self._lock:
                self._spare += 1


@cache
def _shared_pool(pid: int) -> Workers:
    """One for each process, since a forked child has none of its parent's threads."""
    return Workers("shared", idle_seconds=_SHARED_IDLE_SECONDS)


def run_on_a_thread(job: Callable[[], object]) -> None:
    """Run a job in a pool that belongs to no system, and whose threads end when idle."""
    contextvars.Context().run(_shared_pool, os.getpid()).submit(job)


async def call_on(submit: Callable[[Callable[[], object]], object], function: Callable[[], T]) -> T:
    """Await a blocking call. Cancelling the wait does not cancel the call."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def job() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    submit(job)
    return await asyncio.wrap_future(future)
