"""Wiring: a log, its store, the four views, the coordinator and an executor."""

import asyncio
import contextvars
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Self, TypedDict, Unpack

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.limits import check_count, check_number, check_optional_id, invalid
from ..eventlog.storage.reader import EventLog
from ..projections.summary import find_graphs
from .async_graph import AsyncGraph
from .backend import DEFAULT_GRACE
from .control_store import ControlStore
from .coordinator.attempts import PAUSE_PATIENCE
from .coordinator.prepare import Renderer
from .coordinator.state import Settings
from .engine import Engine, agent_limits
from .executors.agents import Agent, AgentFunction, check_agents
from .executors.local import LocalExecutor
from .executors.protocol import Executor
from .executors.run import RunWrapper
from .graph import Graph
from .runtime.logs import logger
from .runtime.loop import Loop, is_async
from .runtime.threads import spawn_thread
from .runtime.workers import call_on
from .store.client import StoreClient, check_callable, random_ids
from .supervisor import Supervisor, call_supervisor

_EXECUTOR_METHODS = ("provision_operator", "run_claimed_intent", "stop_session", "inspect")

Agents = Mapping[str, Agent | AgentFunction]


class System:
    """Opens or creates the log at `path`. Opening starts no work.

    Each run and each supervisor turn starts from a copy of the context variables as they are now.
    """

    _host_loop: asyncio.AbstractEventLoop | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        agents: Agents | None = None,
        *,
        executor: Executor | None = None,
        supervisor: Supervisor | None = None,
        max_concurrency: int = 32,
        max_new_activations: int | None = None,
        max_supervisor_turns: int = 100,
        stop_grace: float = 2.0,
        renderer: Renderer | None = None,
        new_id: Callable[[], str] | None = None,
        clock: Callable[[], float] | None = None,
        version: str | None = None,
        cache_events: int | None = None,
    ) -> None:
        known = _known_agents(agents, executor)
        for what, function in (
            ("supervisor", supervisor),
            ("renderer", renderer),
            ("new_id", new_id),
        ):
            if function is not None:
                check_callable(function, what)
        if max_new_activations is not None:
            check_count(max_new_activations, "max_new_activations", least=0)
        if cache_events is not None:
            check_count(cache_events, "cache_events", least=0)
        settings = Settings(
            new_id=new_id or random_ids(),
            clock=clock or time.time,
            agents=None if known is None else frozenset(known),
            prepares_inline=executor is None and renderer is None,
            max_concurrency=check_count(max_concurrency, "max_concurrency"),
            max_new_activations=max_new_activations,
            has_supervisor=supervisor is not None,
            max_supervisor_turns=check_count(max_supervisor_turns, "max_supervisor_turns"),
            stop_grace=check_number(stop_grace, "stop_grace"),
            version=check_optional_id(version, "version"),
        )
        self._wrappers: list[RunWrapper] = []
        client = StoreClient(path, settings.clock)
        try:
            limits = agent_limits(known or {}, client.log, settings.clock)
            loop = Loop(self._host_loop)
            if executor is None:
                patience = PAUSE_PATIENCE * settings.stop_grace
                executor = LocalExecutor(known or {}, loop, client, patience, self._wrappers)
            if (attach := getattr(executor, "attach", None)) is not None:
                attach(client.log)
            self._engine = Engine(
                client,
                msgspec.structs.replace(settings, limits=limits),
                executor,
                renderer,
                loop,
                None if supervisor is None else partial(call_supervisor, supervisor),
                cache_events,
            )
        except BaseException:
            client.close()
            raise
        self.log: EventLog = client.log
        self.store = ControlStore(client, settings.new_id, settings.version, self.close)
        logger.info("opened the log at %s", self.log.path)

    def graph(self, graph_id: str) -> Graph:
        """A handle. The graph exists from its first update."""
        return Graph(self._engine, graph_id)

    def graph_ids(
        self, closed: bool | None = None, waiting: str | None = None, failed: bool | None = None
    ) -> list[str]:
        """From the index, so no graph is loaded. `waiting` is a deferred reason."""
        self._engine.replies.check()
        return find_graphs(self.log, closed, waiting, failed)

    def recover(self) -> list[str]:
        """Wake every graph with unfinished work or a due wake. Returns their ids at once."""
        self._engine.replies.check()
        return self._engine.recover()

    def wrap_runs(self, wrapper: RunWrapper) -> None:
        """Enter `wrapper(run, None)` around each agent, and `wrapper(run, name)` around each step.

        It applies to attempts that begin later, and not under `executor=`.
        """
        self._wrappers.append(check_callable(wrapper, "the wrapper"))

    def close(self, grace: float = DEFAULT_GRACE) -> None:
        """Start nothing more, give what runs `grace` seconds to finish, then interrupt it."""
        self._engine.close(check_number(grace, "grace"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(_grace_after(error))


class _Options(TypedDict, total=False):
    executor: Executor | None
    supervisor: Supervisor | None
    max_concurrency: int
    max_new_activations: int | None
    max_supervisor_turns: int
    stop_grace: float
    renderer: Renderer | None
    new_id: Callable[[], str] | None
    clock: Callable[[], float] | None
    version: str | None
    cache_events: int | None


class _HostedSystem(System):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        path: str | os.PathLike[str],
        agents: Agents | None,
        **options: Unpack[_Options],
    ) -> None:
        self._host_loop = loop
        super().__init__(path, agents, **options)
        self.engine = self._engine


class AsyncSystem:
    """`System` for `async with`. Async agents run on the host's loop, which is never blocked."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        agents: Agents | None = None,
        **options: Unpack[_Options],
    ) -> None:
        self._open = partial(_HostedSystem, path=path, agents=agents, **options)
        self._system: _HostedSystem | None = None

    async def open(self) -> Self:
        """For hosts that cannot use `async with`."""
        if self._system is not None and self._system.engine.replies.ended_with is None:
            return self
        open_ = partial(contextvars.copy_context().run, self._open, asyncio.get_running_loop())
        opening = asyncio.ensure_future(call_on(spawn_thread, open_))
        try:
            self._system = await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(self._close_unwanted)
            raise
        return self

    @property
    def log(self) -> EventLog:
        return self._opened.log

    @property
    def store(self) -> ControlStore:
        """Its methods block, so call them through `asyncio.to_thread`."""
        return self._opened.store

    def graph(self, graph_id: str) -> AsyncGraph:
        return AsyncGraph(self._opened.engine, graph_id)

    async def graph_ids(
        self, closed: bool | None = None, waiting: str | None = None, failed: bool | None = None
    ) -> list[str]:
        return await self._opened.engine.calls.call(
            partial(self._opened.graph_ids, closed, waiting, failed)
        )

    async def recover(self) -> list[str]:
        return await self._opened.engine.calls.call(self._opened.recover)

    def wrap_runs(self, wrapper: RunWrapper) -> None:
        self._opened.wrap_runs(wrapper)

    async def close(self, grace: float = DEFAULT_GRACE) -> None:
        if self._system is not None:
            await self._system.engine.calls.call(partial(self._system.close, grace))

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.close(_grace_after(error))

    @property
    def _opened(self) -> _HostedSystem:
        if self._system is None:
            raise GraphError(
                "system_closed", "the system is not open yet. Enter it with async with."
            )
        return self._system

    def _close_unwanted(self, opening: asyncio.Future[_HostedSystem]) -> None:
        if not opening.cancelled() and opening.exception() is None:
            spawn_thread(opening.result().close)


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


def _known_agents(agents: object, executor: Executor | None) -> dict[str, Agent] | None:
    if executor is None:
        return check_agents({} if agents is None else agents)
    if agents is not None:
        raise invalid("agents", agents, "agents or an executor, not both")
    if not all(callable(getattr(executor, name, None)) for name in _EXECUTOR_METHODS):
        raise invalid("executor", executor, f"an object with {', '.join(_EXECUTOR_METHODS)}")
    if any(is_async(getattr(executor, name)) for name in _EXECUTOR_METHODS):
        raise invalid("executor", executor, "one with plain methods, which may hand work to a loop")
    executors = getattr(executor, "agents", None)
    return None if executors is None else check_agents(executors)
