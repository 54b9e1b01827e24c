"""A handle on one graph for async hosts. Each method is its `Graph` twin, run off the loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from ..eventlog.limits import Duration
from .backend import Backend
from .coordinator.status import DriveResult
from .graph import Graph, join_drive, still_running
from .runtime.replies import awaited, check_timeout
from .subscriptions import AsyncSubscription

P = ParamSpec("P")
T = TypeVar("T")


class _Question:
    """Unlike a coroutine, it cannot be mistaken for its answer. Calling it first does no harm."""

    def __init__(self, ask: Callable[[], Awaitable[bool]]) -> None:
        self._ask = ask

    def __await__(self) -> Generator[Any, None, bool]:
        return self._ask().__await__()

    def __call__(self) -> Awaitable[bool]:
        return self

    def __bool__(self) -> bool:
        raise TypeError("write `await graph.is_closed`")


class _Twin:
    def __init__(self, backend: Backend, graph_id: str) -> None:
        self._graph = Graph(backend, graph_id)
        self._backend = backend
        self.id = self._graph.id

    @staticmethod
    def _of(
        method: Callable[Concatenate[Graph, P], T],
    ) -> "Callable[Concatenate[_Twin, P], Coroutine[Any, Any, T]]":
        @wraps(method)
        async def twin(self: _Twin, /, *args: P.args, **kwargs: P.kwargs) -> T:
            # The context says which run is calling.
            call = partial(method, self._graph, *args, **kwargs)
            return await self._backend.calls.call(partial(copy_context().run, call))

        return twin


_off_the_loop = _Twin._of  # pyright: ignore[reportPrivateUsage]


class AsyncGraph(_Twin):
    schedule_update = _off_the_loop(Graph.schedule_update)
    streamed = _off_the_loop(Graph.streamed)
    work = _off_the_loop(Graph.work)
    summary = _off_the_loop(Graph.summary)
    list_work = _off_the_loop(Graph.list_work)
    view = _off_the_loop(Graph.view)
    readiness = _off_the_loop(Graph.readiness)
    stop = _off_the_loop(Graph.stop)
    wake = _off_the_loop(Graph.wake)
    approve = _off_the_loop(Graph.approve)
    reject = _off_the_loop(Graph.reject)
    confirm_replay = _off_the_loop(Graph.confirm_replay)
    retry = _off_the_loop(Graph.retry)
    resolve = _off_the_loop(Graph.resolve)
    redo = _off_the_loop(Graph.redo)
    send = _off_the_loop(Graph.send)
    questions = _off_the_loop(Graph.questions)
    usage = _off_the_loop(Graph.usage)
    set_budget = _off_the_loop(Graph.set_budget)
    forget = _off_the_loop(Graph.forget)

    @overload
    async def output(self, work_id: str, type: type[T]) -> T: ...
    @overload
    async def output(self, work_id: str, type: Any = None) -> Any: ...
    async def output(self, work_id: str, type: Any = None) -> Any:
        return await self._backend.calls.call(lambda: self._graph.output(work_id, type))

    @property
    def is_closed(self) -> Awaitable[bool]:
        """`await graph.is_closed`"""
        return _Question(partial(self._backend.calls.call, lambda: self._graph.is_closed))

    async def reconcile_and_wait(self, timeout: Duration | None = None) -> DriveResult:
        """Waiting takes no thread, and cancelling the wait cancels no work."""
        timeout = check_timeout(timeout)
        reply, leave = join_drive(self._backend, self.id)
        try:
            async with asyncio.timeout(timeout):
                load = await awaited(reply)
        except TimeoutError:
            raise still_running(self.id, timeout) from None
        finally:
            leave()
        return await self._backend.calls.call(load)

    def subscribe(self, after: int = 0) -> AsyncSubscription:
        backend = self._backend
        return AsyncSubscription(backend.log.path, backend.notifier, self.id, after, backend.calls)

    def __repr__(self) -> str:
        return f"<AsyncGraph {self.id!r}>"
