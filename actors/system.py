"""Wiring: a log, its store, the four views, the coordinator and an executor."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import TypedDict, Unpack

import msgspec

from ..eventlog.errors import GraphError
from ..eventlog.limits import Duration, check_count, check_optional_id, check_seconds, invalid
from ..eventlog.replica.attaching import replica_at
from ..projections.search import Stats, has_budgets
from .client import AsyncClient, Client
from .control.store import ControlStore
from .coordinator.attempts import PAUSE_PATIENCE
from .coordinator.prepare import Renderer
from .coordinator.state import Settings
from .engine import Engine
from .executors.executor import Executor
from .executors.local import LocalExecutor
from .protocol.wire import Recover
from .protocol.work import check_flag
from .remote.shared import SharedBackend
from .run.agents import Agent, Agents, check_agents, definition_of, limits_of
from .run.resting import follow
from .run.run import RunWrapper
from .runtime.fake_clock import FakeClock
from .runtime.logs import logger
from .runtime.loop import Loop, is_async
from .runtime.rates import Rates
from .runtime.replies import Replies, Reply, awaited
from .store.client import StoreClient, check_callable, check_clock, random_ids
from .store.opening import open_unshared
from .supervisor import Supervisor, call_supervisor

_COMMIT_TIMES_KEPT = 200_000
_EXECUTOR_METHODS = ("provision_operator", "run_claimed_intent", "stop_session", "inspect")


class System(Client):
    """Opens or creates the log at `path`. Opening starts no work.

    Each run and each supervisor turn starts from a copy of the context variables as they are now.
    With `shared`, several processes may open it: one leads, and another takes over when it ends.
    With `replica`, a URL or an obstore store, each commit goes there before it is acknowledged.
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
        stop_grace: Duration = 2.0,
        renderer: Renderer | None = None,
        new_id: Callable[[], str] | None = None,
        clock: Callable[[], float] | None = None,
        version: str | None = None,
        cache_events: int | None = None,
        shared: bool = False,
        replica: object = None,
        replica_lease: Duration = 10.0,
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
        typed = {name: it for name, each in (known or {}).items() if (it := definition_of(each))}
        settings = Settings(
            options={name: each.work for name, each in typed.items()},
            new_id=new_id or random_ids(),
            clock=clock or time.time,
            is_clock_fake=isinstance(clock, FakeClock),
            limits=limits_of(known or {}),
            agents=None if known is None else frozenset(known),
            prepares_inline=executor is None and renderer is None,
            max_concurrency=check_count(max_concurrency, "max_concurrency"),
            max_new_activations=max_new_activations,
            has_supervisor=supervisor is not None,
            max_supervisor_turns=check_count(max_supervisor_turns, "max_supervisor_turns"),
            stop_grace=check_seconds(stop_grace, "stop_grace"),
            version=check_optional_id(version, "version"),
        )
        bucket = None if replica is None else replica_at(replica, replica_lease)
        self._wrappers: list[RunWrapper] = []
        # Empty until someone wants them.
        self._commit_times: list[deque[float]] = []

        def start_engine(store: StoreClient) -> Engine:
            try:
                rates = Rates(store.log.path, settings.clock)
                had_budgets = threading.Event()  # Spares each step a read of the log until then.
                if has_budgets(store.log):
                    had_budgets.set()
                loop = Loop(self._host_loop)
                runner = executor
                if runner is None:
                    patience = PAUSE_PATIENCE * settings.stop_grace
                    runner = LocalExecutor(known or {}, loop, store, patience, self._wrappers)
                if (attach := getattr(runner, "attach", None)) is not None:
                    attach(store.log)
                engine = Engine(
                    store,
                    msgspec.structs.replace(
                        settings,
                        starts=rates.starts(
                            settings.clock() if settings.is_clock_fake else time.monotonic()
                        ),
                        keep_start=rates.keep,
                        has_shared_budgets=lambda: had_budgets.is_set() and has_budgets(store.log),
                        on_shared_budget=had_budgets.set,
                    ),
                    runner,
                    renderer,
                    loop,
                    None if supervisor is None else partial(call_supervisor, supervisor),
                    cache_events,
                    typed,
                    self._commit_times,
                )
                if isinstance(clock, FakeClock):
                    parts = store, engine.tell, engine.ticker.run_due
                    self._wrappers.append(follow(clock, *parts, executor is None))
                return engine
            except BaseException:
                store.close()
                raise

        if check_flag(shared, "shared"):
            check_clock(settings.clock)
            code: dict[str, object] = {f"agent {name!r}": it for name, it in (known or {}).items()}
            code |= {f"agent {name!r}": each for name, each in typed.items()}
            code |= {"supervisor": supervisor, "renderer": renderer, "executor": type(executor)}
            backend = SharedBackend(path, settings.clock, start_engine, cache_events, code, bucket)
        else:
            backend = start_engine(open_unshared(path, settings.clock, bucket))
        super().__init__(backend, typed, settings.clock)
        self.store = ControlStore(self._backend, settings.new_id, settings.version, self.close)
        logger.info("opened the log at %s", self.log.path)

    @property
    def is_leader(self) -> bool:
        """Whether the actors and agents run in this process, as they do unless it is shared."""
        return self._backend.is_leader

    def recover(self) -> list[str]:
        """Wake every graph with unfinished work or a due wake. Returns their ids at once."""
        self._backend.replies.check()
        return self._backend.submit(Recover())

    def serve(self) -> None:
        """Recover, run until SIGTERM or SIGINT, and close with grace. For the main thread."""
        with self, _until_a_signal(self._backend.replies) as ended:
            self.recover()
            ended.result()

    def wrap_runs(self, wrapper: RunWrapper) -> None:
        """Enter `wrapper(run, None)` around each agent, and `wrapper(run, name)` around each step.

        It applies to attempts that begin later, and not under `executor=`.
        """
        self._wrappers.append(check_callable(wrapper, "the wrapper"))

    def take_metrics(self) -> tuple[Stats | None, list[float]]:
        """For an exporter: `stats()`, and the seconds that runs' commits took since the last call.

        Only a leader gives stats, so that the hosts of one log do not count it twice.
        """
        if not self._commit_times:
            self._commit_times.append(deque(maxlen=_COMMIT_TIMES_KEPT))
        times = self._commit_times[0]
        return self.stats() if self.is_leader else None, [
            times.popleft() for _ in range(len(times))
        ]


class _SystemOptions(TypedDict, total=False):
    executor: Executor | None
    supervisor: Supervisor | None
    max_concurrency: int
    max_new_activations: int | None
    max_supervisor_turns: int
    stop_grace: Duration
    renderer: Renderer | None
    new_id: Callable[[], str] | None
    clock: Callable[[], float] | None
    version: str | None
    cache_events: int | None
    shared: bool
    replica: object
    replica_lease: Duration


class _HostedSystem(System):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        path: str | os.PathLike[str],
        agents: Agents | None,
        **options: Unpack[_SystemOptions],
    ) -> None:
        self._host_loop = loop
        super().__init__(path, agents, **options)


class AsyncSystem(AsyncClient[System]):
    """`System` for `async with`. Async agents run on the host's loop, which is never blocked."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        agents: Agents | None = None,
        **options: Unpack[_SystemOptions],
    ) -> None:
        super().__init__(partial(_HostedSystem, path=path, agents=agents, **options))

    @property
    def store(self) -> ControlStore:
        """Its methods block, so call them through `asyncio.to_thread`."""
        return self._twin.store

    @property
    def is_leader(self) -> bool:
        return self._client is not None and self._client.is_leader

    async def recover(self) -> list[str]:
        return await self._call(self._twin.recover)

    async def serve(self) -> None:
        async with self:
            with _until_a_signal(self._backend.replies) as ended:
                await self.recover()
                await awaited(ended)

    def wrap_runs(self, wrapper: RunWrapper) -> None:
        self._twin.wrap_runs(wrapper)

    def take_metrics(self) -> tuple[Stats | None, list[float]]:
        return self._twin.take_metrics()


@contextlib.contextmanager
def _until_a_signal(replies: Replies) -> Generator[Reply]:
    """The reply also comes if the system is closed, and raises if it fails."""
    if threading.current_thread() is not threading.main_thread():
        raise invalid("the thread of serve()", threading.current_thread().name, "the main thread")
    ended = replies.new()

    def on_signal(*_: object) -> None:  # On a thread, as the main one may hold the replies' lock.
        threading.Thread(target=replies.settle, args=(ended, None)).start()

    earlier = {each: signal.signal(each, on_signal) for each in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield ended
    except GraphError as error:
        if error.reason != "system_closed":
            raise
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)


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
