"""A process's handle on a log's graphs. A system is one that also has agents."""

import asyncio
import contextvars
import os
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Generic, Self, TypeVar

from ..eventlog.errors import GraphError
from ..eventlog.limits import Duration, check_seconds
from ..eventlog.storage.reader import EventLog
from ..projections.summary import find_graphs
from . import retention
from .async_graph import AsyncGraph
from .backend import DEFAULT_GRACE, Backend
from .graph import Graph
from .remote.backend import RemoteBackend
from .runtime.threads import spawn_thread
from .runtime.workers import call_on, run_on_a_thread

T = TypeVar("T")


class Client:
    """Safe to share between threads."""

    def __init__(self, backend: Backend) -> None:
        self.log: EventLog = backend.log
        self._backend = backend

    def graph(self, graph_id: str) -> Graph:
        """A handle. The graph exists from its first update."""
        return Graph(self._backend, graph_id)

    def graph_ids(
        self, closed: bool | None = None, waiting: str | None = None, failed: bool | None = None
    ) -> list[str]:
        """From the index, so no graph is loaded. `waiting` is a deferred reason."""
        self._backend.replies.check()
        return find_graphs(self.log, closed, waiting, failed)

    def prune(
        self,
        idle_before: float | datetime,
        *,
        archive: str | os.PathLike[str] | None = None,
        by: str | None = None,
        reason: str = "",
    ) -> list[str]:
        """Remove the graphs with no unfinished work and no event since then. Returns their ids."""
        self._backend.replies.check()
        commit = self._backend.submit
        return retention.prune(self.log, commit, idle_before, archive, by, reason).pruned

    def close(self, grace: Duration = DEFAULT_GRACE) -> None:
        """Start nothing more, give what runs `grace` seconds to finish, then interrupt it."""
        self._backend.close(check_seconds(grace, "grace"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(_grace_after(error))


C = TypeVar("C", bound=Client)


class AsyncClient(Generic[C]):
    """`Client` for `async with`. It never blocks the host's loop."""

    def __init__(self, open_: Callable[[asyncio.AbstractEventLoop], C]) -> None:
        self._open = open_
        self._client: C | None = None

    async def open(self) -> Self:
        """For hosts that cannot use `async with`."""
        if self._client is not None and self._backend.replies.ended_with is None:
            return self
        context, loop = contextvars.copy_context(), asyncio.get_running_loop()
        opening = asyncio.ensure_future(
            call_on(spawn_thread, lambda: context.run(self._open, loop))
        )
        try:
            self._client = await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(self._close_unwanted)
            raise
        return self

    @property
    def log(self) -> EventLog:
        return self._opened.log

    def graph(self, graph_id: str) -> AsyncGraph:
        return AsyncGraph(self._backend, graph_id)

    async def graph_ids(
        self, closed: bool | None = None, waiting: str | None = None, failed: bool | None = None
    ) -> list[str]:
        return await self._call(partial(self._opened.graph_ids, closed, waiting, failed))

    async def prune(
        self,
        idle_before: float | datetime,
        *,
        archive: str | os.PathLike[str] | None = None,
        by: str | None = None,
        reason: str = "",
    ) -> list[str]:
        prune = partial(self._opened.prune, idle_before, archive=archive, by=by, reason=reason)
        return await self._call(prune)

    async def close(self, grace: Duration = DEFAULT_GRACE) -> None:
        if self._client is not None:
            # Not among the other calls, all of whose threads may be waiting for a leader.
            await call_on(run_on_a_thread, partial(self._client.close, grace))

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.close(_grace_after(error))

    @property
    def _opened(self) -> C:
        if self._client is None:
            raise GraphError(
                "system_closed", "the system is not open yet. Enter it with async with."
            )
        return self._client

    @property
    def _backend(self) -> Backend:
        return self._opened._backend  # pyright: ignore[reportPrivateUsage]

    async def _call(self, function: Callable[[], T]) -> T:
        return await self._backend.calls.call(function)

    def _close_unwanted(self, opening: asyncio.Future[C]) -> None:
        if not opening.cancelled() and opening.exception() is None:
            spawn_thread(opening.result().close)


def connect(path: str | os.PathLike[str]) -> Client:
    """Open or create the log at `path` for a process that has no agents, and never leads.

    Writes go to the leader of a shared system. With no host running the client commits by itself,
    and the work runs at the next `recover()`.
    """
    return Client(RemoteBackend(path))


def connect_async(path: str | os.PathLike[str]) -> AsyncClient[Client]:
    """`connect` for `async with`."""
    return AsyncClient(lambda loop: connect(path))


def _grace_after(error: BaseException | None) -> float:
    """Ctrl-C and a cancellation ask to leave now. An exit, as on SIGTERM, is an orderly stop."""
    # `asyncio.run` cancels the main task while it handles an exit.
    while isinstance(error, asyncio.CancelledError) and error.__context__ is not None:
        error = error.__context__
        if isinstance(error, SystemExit):
            return DEFAULT_GRACE
        if not isinstance(error, asyncio.CancelledError):
            return 0.0
    return DEFAULT_GRACE if error is None or isinstance(error, Exception | SystemExit) else 0.0
