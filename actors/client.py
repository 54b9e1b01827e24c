"""A process's handle on a log's graphs. A system is one that also has agents."""

import asyncio
import contextvars
import os
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, Generic, Self, TypeVar, cast, overload

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.events import BudgetReleased, Period, WorkAdded
from ..eventlog.limits import Duration, check_id, check_seconds, invalid
from ..eventlog.payloads import digest, encode_value
from ..eventlog.storage.pruning import Prune
from ..eventlog.storage.reader import EventLog
from ..projections import search
from ..projections.listing import RunState
from ..projections.search import check_labels
from ..projections.summary import find_graphs
from . import retention
from .async_graph import AsyncGraph, off_the_loop
from .backend import DEFAULT_GRACE, Backend, write
from .graph import Graph, calling_run
from .handle import AsyncHandle, Handle, encode_post, run_id
from .protocol import commands as c
from .protocol.decisions import encode_budget
from .protocol.wire import Submit
from .protocol.work import check_author
from .remote.backend import RemoteBackend
from .run.agents import TypedAgent
from .runtime.callers import current_traceparent
from .runtime.threads import spawn_thread
from .runtime.workers import call_on, run_on_a_thread

A = TypeVar("A")
R = TypeVar("R")
T = TypeVar("T")
Labels = Mapping[str, str] | None

# So that other graphs' steps wait only briefly.
_HELD_AT_ONCE = 20


class Client:
    """Safe to share between threads."""

    def __init__(
        self,
        backend: Backend,
        agents: Mapping[str, TypedAgent[Any, Any]] | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.log: EventLog = backend.log
        self._backend = backend
        self._agents = agents or {}
        self._clock = clock

    @overload
    def start(
        self, agent: TypedAgent[A, R], arg: A, *, id: str | None = None, labels: Labels = None
    ) -> Handle[R]: ...
    @overload
    def start(
        self, agent: TypedAgent[None, R], *, id: str | None = None, labels: Labels = None
    ) -> Handle[R]: ...
    @overload
    def start(
        self, agent: str, arg: object = None, *, id: str | None = None, labels: Labels = None
    ) -> Handle[Any]: ...
    def start(
        self, agent: Any, arg: object = None, *, id: str | None = None, labels: Labels = None
    ) -> Handle[Any]:
        """Begin a run, and return once that is durable.

        The same `id` and argument again give the same run, and resume it.
        """
        id, typed = run_id(id), self._typed(agent)
        name = next((n for n, each in self._agents.items() if each is agent), None)
        name = check_id(name or getattr(agent, "name", agent), "the agent's name")
        work = WorkAdded(name, name)
        if typed is not None:
            work = msgspec.structs.replace(typed.work, work_id=name, agent=name)
        kind = typed.types[0] if typed and not (arg is None and typed.has_default) else None
        payload = encode_value(arg, f"the argument of {name!r}", kind)
        origin = calling_run(self._backend), current_traceparent()
        labels = check_labels(labels)
        if (known := self._agents.get(name, typed)) is not None:
            known.check_labels(labels)
        command = c.StartRun(id, work, payload, labels, *origin)
        write(self._backend, id, command, by_run=True)
        return Handle(self._backend, id, lambda _: typed and typed.types[1])

    def handle(self, id: str) -> Handle[Any]:
        """That of a run which was started earlier, by any process."""
        handle = Handle[Any](self._searchable(), check_id(id, "the run's id"), self._result_type)
        handle.state()
        return handle

    def post(
        self,
        topic: str,
        value: object,
        *,
        key: str | None = None,
        by: str | None = None,
        reason: str = "",
    ) -> bool:
        """Add a message for whichever run receives on that topic first, now or later.

        False if one with that `key` was already posted there.
        """
        command = encode_post(check_id(topic, "the topic"), value, key, by, reason)
        return write(self._backend, f"message-{run_id(None)}", command, wakes=False)

    def forget_topic(self, topic: str, *, by: str | None = None, reason: str = "") -> int:
        """Erase the messages that wait on the topic. Returns how many there were."""
        command = c.ForgetTopic(check_id(topic, "the topic"), *check_author(by, reason))
        return write(self._backend, f"message-{run_id(None)}", command, wakes=False)

    def find(
        self,
        labels: Labels = None,
        *,
        state: RunState | None = None,
        agent: "str | TypedAgent[Any, Any] | None" = None,
        waiting: str | None = None,
        error: str | None = None,
        since: float | datetime | None = None,
        cursor: str | None = None,
        limit: int = 100,
    ) -> search.FoundPage:
        """A page of the runs and graphs that match all that is given, newest first."""
        name = agent.name if isinstance(agent, TypedAgent) else agent
        filters = search.Filters(labels, state, name, waiting, error, since)
        return search.find(self._searchable().log, filters, cursor, limit)

    def stats(self) -> search.Stats:
        """Totals over the whole log, at a cost that does not grow with it."""
        return search.stats(self._searchable().log, self._clock())

    def usage(self, labels: Mapping[str, str], *, per: Period | None = None) -> dict[str, float]:
        """What the graphs with those labels, or with {} all, have spent in this period in UTC."""
        return search.usage(self._searchable().log, labels, per, self._clock())

    def set_budget(
        self,
        labels: Mapping[str, str],
        *,
        per: Period | None = None,
        by: str | None = None,
        reason: str = "",
        **limits: float | None,
    ) -> None:
        """One budget over all graphs with those labels. None lifts a limit, and others stay."""
        digests, change = search.budget_labels(labels), encode_budget(limits, by, reason)
        command = c.SetSharedBudget(digests, search.check_period(per), change)
        graph_id = f"budget-{digest(b''.join(digests)).hex()[:24]}-{per or 'ever'}"
        write(self._backend, graph_id, command, wakes=False)
        held = search.matches(self.log, [("held",), *(("label", each) for each in digests)])
        while graph_ids := [self.log.frame_at(at).graph_id for at in islice(held, _HELD_AT_ONCE)]:
            self._backend.submit(Submit(graph_ids, c.Append(BudgetReleased()), wakes=True))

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

    def _typed(self, agent: object) -> TypedAgent[Any, Any] | None:
        if isinstance(agent, TypedAgent):
            return cast("TypedAgent[Any, Any]", agent)
        if not isinstance(agent, str):
            raise invalid("the agent", agent, "a function that has @agent, or an agent's name")
        return self._agents.get(agent)

    def _result_type(self, name: str) -> Any:
        return self._agents[name].types[1] if name in self._agents else None

    def _searchable(self) -> Backend:
        self._backend.replies.check()
        if not self.log.has_lookups():  # Of an earlier release. Any writer adds them as it opens.
            self._backend.submit(Prune())
        return self._backend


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
        return self._twin.log

    def graph(self, graph_id: str) -> AsyncGraph:
        return AsyncGraph(self._backend, graph_id)

    graph_ids = off_the_loop(Client.graph_ids)
    prune = off_the_loop(Client.prune)
    post = off_the_loop(Client.post)
    forget_topic = off_the_loop(Client.forget_topic)
    find = off_the_loop(Client.find)
    stats = off_the_loop(Client.stats)
    usage = off_the_loop(Client.usage)
    set_budget = off_the_loop(Client.set_budget)

    @overload
    async def start(
        self, agent: TypedAgent[A, R], arg: A, *, id: str | None = None, labels: Labels = None
    ) -> AsyncHandle[R]: ...
    @overload
    async def start(
        self, agent: TypedAgent[None, R], *, id: str | None = None, labels: Labels = None
    ) -> AsyncHandle[R]: ...
    @overload
    async def start(
        self, agent: str, arg: object = None, *, id: str | None = None, labels: Labels = None
    ) -> AsyncHandle[Any]: ...
    async def start(
        self, agent: Any, arg: object = None, *, id: str | None = None, labels: Labels = None
    ) -> AsyncHandle[Any]:
        return AsyncHandle(await off_the_loop(Client.start)(self, agent, arg, id=id, labels=labels))

    def handle(self, id: str) -> AsyncHandle[Any]:
        return AsyncHandle(self._twin.handle(id))

    async def close(self, grace: Duration = DEFAULT_GRACE) -> None:
        if self._client is not None:
            # Not among the other calls, all of whose threads may be waiting for a leader.
            await call_on(run_on_a_thread, partial(self._client.close, grace))

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.close(_grace_after(error))

    @property
    def _twin(self) -> C:
        if self._client is None:
            raise GraphError(
                "system_closed", "the system is not open yet. Enter it with async with."
            )
        return self._client

    @property
    def _backend(self) -> Backend:
        return self._twin._backend  # pyright: ignore[reportPrivateUsage]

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
