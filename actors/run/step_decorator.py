"""`@step`: a function that is a step when a run calls it."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, cast, overload

from ...eventlog.errors import GraphError
from ...eventlog.events import ReplayPolicy
from ...eventlog.limits import Duration, check_id, invalid
from ..protocol.limits import Limits, check_limits
from ..protocol.work import Retry
from ..runtime.loop import is_async, is_on_a_loop
from .annotations import annotated_type
from .counting import next_name
from .durable import attempt_of, check_options
from .inheritance import inherited_run
from .run import Run, current_run
from .step_arguments import Describer

P = ParamSpec("P")
R = TypeVar("R")


@overload
def step(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def step(
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    replay: ReplayPolicy = "safe",
    log_args: bool = False,
    may_wait: bool = False,
    limit: Limits = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def step(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    replay: ReplayPolicy = "safe",
    log_args: bool = False,
    may_wait: bool = False,
    limit: Limits = None,
) -> Callable[..., Any]:
    """Make each call in a run a step, with the options of `run.step`. Elsewhere it just calls.

    The return annotation converts the result. The agent's own calls are named `name#1`, `name#2`
    and so on. Those of its other tasks and threads have a digest of their arguments in the name.
    With `log_args`, a call that really runs notes its arguments.
    """
    options: Any = {"replay": replay, "retry": retry, "timeout": timeout, "may_wait": may_wait}
    limit = options["limit"] = check_limits(limit) or None
    if function is None:
        return partial(step, name=name, log_args=log_args, **options)
    if isinstance(function, staticmethod | classmethod):
        method = cast("Any", function)
        return method.__class__(step(name=name, log_args=log_args, **options)(method.__func__))
    unfit = inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if not callable(cast("object", function)) or any(test(function) for test in unfit):
        raise invalid("the step", function, "a function that returns, and its name as name=")
    # Two modules may each have an `ask`.
    home = None if name else f"{function.__module__}:{getattr(function, '__qualname__', '')}"
    name = check_id(
        getattr(function, "__name__", None) if name is None else name, "the step's name"
    )
    check_options(name, None, replay, retry, timeout, may_wait, limit)
    signature = _signature(function)
    types: list[Any] = []  # No `functools.cache`, which could not be sent to Ray.

    def result_type() -> Any:
        if not types:
            what = f"the result of step {name!r}"
            types.append(annotated_type(function, signature.return_annotation, what))
        return types[0]

    try:
        result_type()
    except GraphError as error:  # A class that is defined further down is looked up later.
        if not isinstance(error.__cause__, NameError):
            raise

    def prepare(run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Any]:
        """The step's name, and what it calls."""
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:
            if not hasattr(function, "__wrapped__"):
                raise
            given = {"args": args, "kwargs": kwargs}  # Its decorator adds or takes arguments.
        call = partial(function, *args, **kwargs)
        steps = attempt_of(run).steps
        describe = partial(steps.look_alikes.describe, (steps.enclosing(), name, home), function)
        counted = next_name(steps, name, lambda: [home, describe(given)])
        return counted, _logging(run, given, call) if log_args else call

    @wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        with inherited_run():
            if (run := current_run()) is None:
                return function(*args, **kwargs)
            if is_on_a_loop() and is_async(inspect.unwrap(function)):  # Under a plain decorator.
                return awaited(*args, **kwargs)
            if is_on_a_loop() and not attempt_of(run).is_fake:
                raise GraphError(
                    "would_block_loop",
                    f"step {name!r} is a plain function, and would block the event loop. "
                    f"Make it async, or use await asyncio.to_thread({name}, ...).",
                )
            return run.step(*prepare(run, args, kwargs), type=result_type(), **options)

    @wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with inherited_run():
            if (run := current_run()) is None:
                return await function(*args, **kwargs)
            return await run.aio.step(*prepare(run, args, kwargs), type=result_type(), **options)

    return awaited if is_async(function) else plain


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # A builtin, such as `time.time`.
        return inspect.signature(lambda *args, **kwargs: None)


def _logging(run: Run, given: Mapping[str, object], call: Callable[[], Any]) -> Callable[[], Any]:
    def plain() -> Any:
        _ = run.note({"step": run.current_step, "args": Describer().arguments(given, depth=0)})
        return call()

    async def awaited() -> Any:
        return await plain()

    return awaited if is_async(call) else plain
