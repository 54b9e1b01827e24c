"""The event loop on which async agents and supervisors run."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from functools import partial
from typing import Any

from .workers import Workers

# How long a host may take from cancelling all tasks to shutting its loop down.
_SHUTDOWN_SECONDS = 0.5


class Loop:
    """The host's event loop, or else one of our own that starts on first use.

    `on_lost` is called when a task is wanted after the host's loop has ended.
    """

    def __init__(self, hosts: asyncio.AbstractEventLoop | None = None) -> None:
        self.on_lost: Callable[[], object] = lambda: None
        self._loop = hosts
        self._is_ours = hosts is None
        self._context = contextvars.copy_context()
        self._runner = Workers("loop", limit=1)
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        # A loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_shutting_down = False
        self._after_cancel: list[Callable[[], object]] = []
        self._shutdown_watch = self._until_shutdown()
        if hosts is not None:
            self.call(lambda: _advance(self._shutdown_watch))

    @property
    def has_ended(self) -> bool:
        return self._is_shutting_down or (self._loop is not None and self._loop.is_closed())

    def is_current(self) -> bool:
        """Whether the caller is on our own loop."""
        return self._thread is threading.current_thread()

    def call(self, callback: Callable[[], object]) -> bool:
        """Schedule a callback. False if the loop is closed."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._runner.submit(partial(self._run, self._loop))
        try:
            self._loop.call_soon_threadsafe(callback, context=contextvars.Context())
        except RuntimeError:
            return False
        return True

    def spawn(
        self,
        coroutine: Callable[[], Coroutine[Any, Any, None]],
        otherwise: Callable[[], object],
        context: contextvars.Context | None = None,
    ) -> None:
        """Start a task, or call `otherwise` if the loop has ended.

        By default it gets a fresh copy of the context variables of the code that made this object.
        """

        def give_up() -> None:
            self.on_lost()
            otherwise()

        def create() -> None:
            if self.has_ended:
                give_up()
                return
            variables = self._context.copy() if context is None else context
            task = asyncio.create_task(coroutine(), context=variables)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        if self.has_ended or not self.call(create):
            give_up()

    def after_cancel(self, callback: Callable[[], object]) -> None:
        """Call back, from the loop, once it is clear whether the host is shutting the loop down.

        The host has cancelled one of our tasks. Work that started at once could meet the same end.
        """
        self._after_cancel.append(callback)
        if self.has_ended:
            self._settle_cancels()
        else:
            asyncio.get_running_loop().call_later(_SHUTDOWN_SECONDS, self._settle_cancels)

    def _settle_cancels(self) -> None:
        callbacks, self._after_cancel = self._after_cancel, []
        if callbacks and self.has_ended:
            self.on_lost()
        for callback in callbacks:
            callback()

    def close(self) -> None:
        """Cancel our own tasks, and stop the loop only if it is ours."""

        def cancel() -> None:
            self._cancel_tasks()
            if self._is_ours:
                loop = asyncio.get_running_loop()
                loop.call_soon(loop.stop)
            else:
                _advance(self._shutdown_watch)

        if self._loop is not None:
            self.call(cancel)
        self._runner.close()

    async def _until_shutdown(self) -> AsyncGenerator[None]:
        """`asyncio.run` closes async generators before it takes the loop's executor away.

        That is the only notice that a loop gives, short of a task that its host would have to see.
        """
        try:
            yield
        except GeneratorExit:
            self._is_shutting_down = True
            self._cancel_tasks()
            self._settle_cancels()
            raise

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        self._thread = threading.current_thread()
        try:
            while True:
                # asyncio lets these two out of any task, which has already failed with them.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    return loop.run_forever()
        finally:
            loop.close()


def _advance(generator: AsyncGenerator[None]) -> None:
    with contextlib.suppress(StopIteration, StopAsyncIteration):
        generator.asend(None).send(None)


def is_async(function: object) -> bool:
    """Whether calling it is known to give a coroutine. Of a wrapper, only the call can tell."""
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


this_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop  # pyright: ignore[reportPrivateUsage]


def is_on_a_loop() -> bool:
    return this_loop() is not None
