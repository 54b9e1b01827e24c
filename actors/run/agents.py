"""Agents: plain functions with their limits, and the typed ones that `@agent` makes."""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import UTC, datetime
from functools import cached_property, partial, update_wrapper
from types import NoneType, UnionType
from typing import Any, Generic, Protocol, TypeVar, Union, cast, get_args, get_origin, overload

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.events import ReplayPolicy, WorkAdded
from ...eventlog.limits import Duration, check_count, check_id, check_number, invalid
from ...eventlog.lookups import label_digests
from ...eventlog.payloads import Typed, check_steady, convert_value, digest, encode_value
from ..protocol.limits import Limit, Limits, check_limits, shares_of
from ..protocol.work import Retry, Work, encode_work_list
from ..runtime.cron import CRON_LABEL, Cron, check_cron
from ..runtime.loop import is_async
from .annotations import annotated_type
from .durable import attempt_of
from .errors import Fatal
from .run import Run, current_run, run_scope

A = TypeVar("A")
R = TypeVar("R")

AgentFunction = Callable[[Any], object]


class Agent(msgspec.Struct, frozen=True):
    """A function with limits. `per_minute` spaces its starts evenly, retries included."""

    function: AgentFunction
    max_concurrency: int | None = None
    per_minute: float | None = None


class TypedAgent(Generic[A, R]):
    """What `@agent` gives: it takes an `A` and gives an `R`. Calling it calls the function."""

    def __init__(
        self, function: Callable[..., Any], work: Work, limits: tuple[Limit, ...], cron: Cron | None
    ) -> None:
        update_wrapper(self, function)
        self.name = check_id(work.work_id, "the agent's name")
        self.function, self.limits, self.cron = function, limits, cron
        # What a start adds, but for its argument.
        self.work: WorkAdded = encode_work_list([work])[0][0]
        parameters = list(inspect.signature(function).parameters.values())
        if not 0 < len(parameters) <= 2 or any(
            p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters
        ):
            wanted = "a function of (run) or of (run, arg). Put several values in a dataclass"
            raise invalid(f"agent {self.name!r}", function, wanted)
        self.parameter = parameters[1] if parameters[1:] else None
        try:
            _ = self.types
            if cron is not None:
                self.check_labels({CRON_LABEL: self.name})
                self.encode_tick(datetime.now(UTC))
        except GraphError as error:  # A class that is defined further down is looked up later.
            if not isinstance(error.__cause__, NameError):
                raise

    def __call__(self, run: Run, /, *arg: A) -> Any:
        """A fake run becomes the current one, as a real one is, so that a `@step` is a step."""
        if (
            not isinstance(cast("object", run), Run)
            or current_run() is run
            or not attempt_of(run).is_fake
        ):
            return self.function(run, *arg)
        vars(run).update(_argument_type=self.types[0], _has_default=self.has_default)

        async def awaited() -> object:
            with run_scope(run, None):
                attempt_of(run).enter(run)
                return await self.function(run, *arg)

        if is_async(self.function):
            return awaited()
        with run_scope(run, None):
            attempt_of(run).enter(run)
            return self.function(run, *arg)

    def __repr__(self) -> str:
        return f"<agent {self.name!r}>"

    @cached_property
    def types(self) -> tuple[Any, Any]:
        """Of the argument and the result. None takes any JSON value."""
        read, whose = partial(annotated_type, self.function), f"of agent {self.name!r}"
        parameter, result = self.parameter, inspect.signature(self.function).return_annotation
        argument = read(parameter and parameter.annotation, f"the argument {whose}")
        is_optional = get_origin(argument) in (Union, UnionType) and NoneType in get_args(argument)
        if parameter and is_optional and self.has_default and parameter.default is not None:
            wanted = "None as the default, since a start with None is one with no argument"
            raise invalid(f"the default {whose}", parameter.default, wanted)
        return argument, read(result, f"the result {whose}")

    def check_labels(self, labels: dict[str, str]) -> None:
        shares_of(self.limits, label_digests(labels))

    def encode_tick(self, tick: datetime) -> bytes | None:
        what = f"the tick's time, which is the argument of agent {self.name!r},"
        return encode_value(tick if self.parameter else None, what, self.types[0])

    def as_function(self) -> AgentFunction:
        """For an executor, which passes only the run."""
        result_type = self.types[1]

        def call(run: Run) -> object:
            result = self.function(run, *self._argument(run))
            return finish(result) if inspect.isawaitable(result) else Typed(result, result_type)

        async def finish(result: Awaitable[object]) -> object:
            return Typed(await result, result_type)

        async def call_async(run: Run) -> object:
            return await finish(self.function(run, *self._argument(run)))

        entry = call_async if is_async(self.function) else call
        vars(entry)["definition"] = self
        return entry

    def _argument(self, run: Run) -> tuple[object, ...]:
        vars(run).update(_argument_type=self.types[0], _has_default=self.has_default)
        if self.parameter is None or (run.args is None and self.has_default):
            return ()
        try:
            what = f"the argument of {self.name!r}"
            if run.attempt == 1:
                check_steady(partial(convert_value, run.args), self.types[0], what)
            return (convert_value(run.args, self.types[0], what),)
        except GraphError as error:  # It was started by name, and no retry changes its argument.
            raise Fatal(str(error)) from error

    @property
    def has_default(self) -> bool:
        return self.parameter is not None and self.parameter.default is not self.parameter.empty


Agents = Mapping[str, Agent | AgentFunction | TypedAgent[Any, Any]] | Iterable[TypedAgent[Any, Any]]


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[[Run, A], Awaitable[R]], /) -> TypedAgent[A, R]: ...
    @overload
    def __call__(self, function: Callable[[Run, A], R], /) -> TypedAgent[A, R]: ...
    @overload
    def __call__(self, function: Callable[[Run], Awaitable[R]], /) -> TypedAgent[None, R]: ...
    @overload
    def __call__(self, function: Callable[[Run], R], /) -> TypedAgent[None, R]: ...


@overload
def agent(function: Callable[[Run, A], Awaitable[R]], /) -> TypedAgent[A, R]: ...
@overload
def agent(function: Callable[[Run, A], R], /) -> TypedAgent[A, R]: ...
@overload
def agent(function: Callable[[Run], Awaitable[R]], /) -> TypedAgent[None, R]: ...
@overload
def agent(function: Callable[[Run], R], /) -> TypedAgent[None, R]: ...
@overload
def agent(
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    replay: ReplayPolicy = "safe",
    limit: Limits = None,
    cron: str | None = None,
    timezone: str = "UTC",
) -> _Decorator: ...
def agent(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    replay: ReplayPolicy = "safe",
    limit: Limits = None,
    cron: str | None = None,
    timezone: str = "UTC",
) -> Any:
    """Make `function(run)` or `function(run, arg)` an agent for `System` and `system.start`.

    Its annotations convert the argument and the result. The first options are those of `Work`.
    With `cron`, a recovered system starts it at each tick, with that time as its argument.
    """
    limits = check_limits(limit)
    if cron is None and timezone != "UTC":
        raise invalid("cron", cron, "an expression, since timezone= is given")
    ticks = None if cron is None else check_cron(cron, timezone, time.time())

    def decorate(function: Callable[..., Any]) -> TypedAgent[Any, Any]:
        if not callable(function):
            raise invalid("the agent", function, "a function, and its name as name=")
        own: Any = getattr(function, "__name__", None) if name is None else name
        work = Work(own, own, retry=retry, timeout=timeout, replay=replay)
        return TypedAgent(function, work, limits, ticks)

    return decorate if function is None else decorate(function)


def definition_of(agent: Agent) -> TypedAgent[Any, Any] | None:
    return getattr(agent.function, "definition", None)


def limits_of(agents: Mapping[str, Agent]) -> dict[str, tuple[Limit, ...]]:
    """An `Agent`'s own numbers are one more limit."""
    found: dict[str, tuple[Limit, ...]] = {}
    for name, each in agents.items():
        limits = typed.limits if (typed := definition_of(each)) else ()
        if each.max_concurrency or each.per_minute:
            own = f"agent {digest(name.encode()).hex()}"
            limits += (Limit(own, concurrency=each.max_concurrency, per_minute=each.per_minute),)
        if limits:
            found[name] = limits
    return found


def check_agents(agents: object) -> dict[str, Agent]:
    checked: dict[str, Agent] = {}
    for name, entry in _named(agents):
        if check_id(name, "the agent name") in checked:
            raise invalid("agents", name, f"each name once: two agents are named {name!r}")
        found = entry if isinstance(entry, Agent) else Agent(entry)
        if isinstance(typed := cast("object", found.function), TypedAgent):
            found = msgspec.structs.replace(found, function=typed.as_function())
        if not callable(found.function):
            raise invalid(f"agent {name!r}", found.function, "a function that takes a run")
        if found.max_concurrency is not None:
            check_count(found.max_concurrency, f"max_concurrency of agent {name!r}")
        if found.per_minute is not None:
            check_number(found.per_minute, f"per_minute of agent {name!r}", positive=True)
        checked[str.__str__(name)] = found
    return checked


def _named(agents: Any) -> list[tuple[Any, Any]]:
    if isinstance(agents, Mapping):
        return list(cast("Mapping[Any, Any]", agents).items())
    listed = list(cast("Iterable[Any]", agents)) if isinstance(agents, Iterable) else [None]
    if not all(isinstance(each, TypedAgent) for each in listed):
        wanted = "a list of functions that have @agent, or a dict of names and functions"
        raise invalid("agents", cast("object", agents), wanted)
    return [(each.name, each) for each in cast("list[Any]", listed)]
