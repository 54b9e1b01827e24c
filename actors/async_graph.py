"""A handle on one graph for async hosts. Each method is its `Graph` twin, run off the loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from ..eventlog.limits import Duration
from .backend import Backend
from .coordinator.status import DriveResult
from .graph import Graph, join_drive, still_running
from .runtime.replies import awaited, check_timeout
from .subscriptions import AsyncSubscription, Cursor

B = TypeVar("B")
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


class Twin(Generic[B]):
    """Has the methods of a blocking object, each run off the loop."""

    def __init__(self, twin: B, backend: Backend) -> None:
        self._twin = twin
        self._backend = backend


def off_the_loop(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call_twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        # The context says which run is calling.
        call = partial(method, self._twin, *args, **kwargs)
        return await self._backend.calls.call(partial(copy_context().run, call))

    return call_twin


class AsyncGraph(Twin[Graph]):
    def __init__(self, backend: Backend, graph_id: str) -> None:
        super().__init__(Graph(backend, graph_id), backend)
        self.id = self._twin.id

    label = off_the_loop(Graph.label)
    schedule_update = off_the_loop(Graph.schedule_update)
    streamed = off_the_loop(Graph.streamed)
    work = off_the_loop(Graph.work)
    summary = off_the_loop(Graph.summary)
    list_work = off_the_loop(Graph.list_work)
    view = off_the_loop(Graph.view)
    readiness = off_the_loop(Graph.readiness)
    stop = off_the_loop(Graph.stop)
    wake = off_the_loop(Graph.wake)
    approve = off_the_loop(Graph.approve)
    reject = off_the_loop(Graph.reject)
    confirm_replay = off_the_loop(Graph.confirm_replay)
    retry = off_the_loop(Graph.retry)
    resolve = off_the_loop(Graph.resolve)
    redo = off_the_loop(Graph.redo)
    send = off_the_loop(Graph.send)
    questions = off_the_loop(Graph.questions)
    usage = off_the_loop(Graph.usage)
    set_budget = off_the_loop(Graph.set_budget)
    forget = off_the_loop(Graph.forget)

    @overload
    async def output(self, work_id: str, type: type[T]) -> T: ...
    @overload
    async def output(self, work_id: str, type: Any = None) -> Any: ...
    async def output(self, work_id: str, type: Any = None) -> Any:
        return await self._backend.calls.call(lambda: self._twin.output(work_id, type))

    @property
    def is_closed(self) -> Awaitable[bool]:
        """`await graph.is_closed`"""
        return _Question(partial(self._backend.calls.call, lambda: self._twin.is_closed))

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
        return AsyncSubscription(
            Cursor(backend.log.path, backend.notifier, self.id, after), backend.calls
        )

    def __repr__(self) -> str:
        return f"<AsyncGraph {self.id!r}>"
