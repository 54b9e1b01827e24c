"""Where host code runs: daemon threads made on demand, and an event loop."""

import asyncio
import contextlib
import contextvars
import inspect
import math
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from .actor import logger

T = TypeVar("T")


class Workers:
    """Unlike a ThreadPoolExecutor's, a stuck thread here holds up neither other jobs nor exit."""

    def __init__(self, name: str, limit: float = math.inf) -> None:
        self._name = f"graphfold-{name}"
        self._limit = limit
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        # Idle threads, less the jobs that wait for one.
        self._spare = 0
        self._closed = False

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._closed:  # Late calls still get their answer, which is usually an error.
                spawn_thread(job)
                return
            if self._spare <= 0 and len(self._threads) < self._limit:
                self._start_thread()
            self._spare -= 1
            self._jobs.put(job)

    def widen(self, by: int) -> None:
        """Change the limit, for as long as a job waits for others that may be queued behind it."""
        with self._lock:
            self._limit += by
            if self._spare < 0 and len(self._threads) < self._limit and not self._closed:
                self._start_thread()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        thread.start()
        self._threads.append(thread)
        self._spare += 1

    async def call(self, function: Callable[[], T]) -> T:
        return await call_on(self.submit, function)

    def close(self, patience: float = 0.2) -> None:
        """Let the queued jobs run, and wait at most `patience` seconds for them."""
        with self._lock:
            self._closed = True
            threads, self._threads = self._threads, []
        for _ in threads:
            self._jobs.put(None)
        deadline = time.monotonic() + patience
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                # A fresh context, so that nothing leaks from one job to the next on a thread.
                contextvars.Context().run(job)
            except BaseException:
                logger.exception("a job on %s raised", self._name)
            del job
            with self._lock:
                self._spare += 1


class Loop:
    """The host's event loop, or else one of our own that starts on first use."""

    def __init__(self, hosts: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = hosts
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        # A loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()

    def call(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=self._run, args=(self._loop,), name="graphfold-loop", daemon=True
                )
                self._thread.start()
        self._loop.call_soon_threadsafe(callback, context=contextvars.Context())

    def is_current(self) -> bool:
        """Whether the caller is on our own loop."""
        return self._thread is threading.current_thread()

    def spawn(self, coroutine: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def create() -> None:
            task = asyncio.create_task(coroutine())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self.call(create)

    def close(self) -> None:
        """Cancel our own tasks, and stop the loop only if it is ours."""

        def cancel() -> None:
            for task in self._tasks:
                task.cancel()
            if self._thread is not None:
                loop = asyncio.get_running_loop()
                loop.call_soon(loop.stop)

        if self._loop is not None and not self._loop.is_closed():
            self.call(cancel)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(0.2)

    @staticmethod
    def _run(loop: asyncio.AbstractEventLoop) -> None:
        try:
            while True:
                # asyncio lets these two out of any task, which has already failed with them.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    return loop.run_forever()
        finally:
            loop.close()


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def spawn_thread(job: Callable[[], object]) -> None:
    threading.Thread(target=job, name="graphfold-job", daemon=True).start()


async def call_on(submit: Callable[[Callable[[], object]], None], function: Callable[[], T]) -> T:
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
