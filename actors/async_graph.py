"""A handle on one graph for async hosts. Each method is its `Graph` twin, run off the loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from .coordinator.status import DriveResult
from .engine import Engine
from .graph import Graph, still_running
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
    def __init__(self, engine: Engine, graph_id: str) -> None:
        self._graph = Graph(engine, graph_id)
        self._engine = engine
        self.id = self._graph.id

    @staticmethod
    def _of(
        method: Callable[Concatenate[Graph, P], T],
    ) -> "Callable[Concatenate[_Twin, P], Coroutine[Any, Any, T]]":
        @wraps(method)
        async def twin(self: _Twin, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await self._engine.calls.call(partial(method, self._graph, *args, **kwargs))

        return twin


_off_the_loop = _Twin._of  # pyright: ignore[reportPrivateUsage]


class AsyncGraph(_Twin):
    schedule_update = _off_the_loop(Graph.schedule_update)
    output = _off_the_loop(Graph.output)
    work = _off_the_loop(Graph.work)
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

    @property
    def is_closed(self) -> Awaitable[bool]:
        """`await graph.is_closed`"""
        return _Question(partial(self._engine.calls.call, lambda: self._graph.is_closed))

    async def reconcile_and_wait(self, timeout: float | None = None) -> DriveResult:
        """Waiting takes no thread, and cancelling the wait cancels no work."""
        timeout = check_timeout(timeout)
        reply = self._engine.join_drive(self.id)
        try:
            async with asyncio.timeout(timeout):
                load = await awaited(reply)
        except TimeoutError:
            raise still_running(self.id, timeout) from None
        finally:
            self._engine.leave_drive(self.id, reply)
        return await self._engine.calls.call(load)

    def subscribe(self, after: int = 0) -> AsyncSubscription:
        engine = self._engine
        return AsyncSubscription(
            engine.log.path, engine.store.notifier, self.id, after, engine.calls
        )

    def __repr__(self) -> str:
        return f"<AsyncGraph {self.id!r}>"
