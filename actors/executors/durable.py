"""The durable operations that `Run` and `Activation` share, blocking and awaitable."""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from ...eventlog.errors import GraphError
from ...eventlog.events import ReplayPolicy
from ...eventlog.limits import check_id, check_number, invalid
from ...eventlog.payloads import convert_value, decode_value, encode_value
from ...projections.content.failures import decode_failure
from ..coordinator.run_requests import OpenCall, OpenWait
from ..runtime.loop import is_async, is_on_a_loop
from ..runtime.replies import Reply, awaited
from ..runtime.workers import run_on_a_thread
from ..store.requests import Work, encode_work_list
from .steps import Awaiter, Call, Misuse, Operation, Steps

_Scope = Callable[[str], contextlib.AbstractContextManager[object]]


class DurableCalls:
    """An attempt calls the agent from the top. What it already did comes back by name.

    A name is used once in an attempt, whether for a step, a wait, a sleep or a call.
    """

    @property
    def _steps(self) -> Steps:
        raise NotImplementedError

    def _step_scope(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Entered around a step's function."""
        return contextlib.nullcontext()

    def step(
        self,
        name: str,
        function: Callable[..., object],
        *args: object,
        type: Any = None,
        replay: ReplayPolicy = "safe",
    ) -> Any:
        """Call `function(*args)`, unless the work has a result under that name.

        Returns the stored value, as `type` if given. It is durable by then, with all that the run
        emitted, noted or spent before. Raises `StepFailed` if the function raised. With
        `replay="confirm"`, a step that was cut short runs again only if a person says so.
        """
        call = Call(name, function, args)
        return self._block("step", self._steps.step(call, type, replay, None))

    def wait(
        self, name: str, ask: object = None, *, timeout: float | None = None, type: Any = None
    ) -> Any:
        """Return the value that `graph.send` gives under that name. `ask` is shown to people.

        Until then the attempt ends here, and the agent is called again later. Raises
        `TimeoutError` once `timeout` seconds have passed since the question was first asked.
        """
        return self._block("wait", _wait(self._steps, name, ask, timeout, type, None))

    def sleep(self, name: str, seconds: float) -> None:
        """Go on that long after the sleep was first reached. The attempt ends as for a wait."""
        self._block("sleep", _sleep(self._steps, name, seconds, None))

    def call(self, name: str, work: Work | Sequence[Work]) -> Any:
        """Run child work in this graph, and return its output, or for a list a dict by id.

        The attempt ends as for a wait. If a child fails for good, this raises `child_failed`.
        """
        return self._block("call", _call(self._steps, name, work, None))

    def spend(self, /, **amounts: float) -> None:
        """Add to the work's usage. Inside a step, it commits with the step and so counts once."""
        self._steps.spend(amounts)

    def input(self, name: str, type: Any = None) -> Any:
        """The output of the work of that name in `after`, as `type` if given."""
        inputs: Mapping[str, Any] = cast("Any", self).inputs
        if name not in inputs:
            raise invalid("the input's name", name, "the name of work in `after` that completed")
        return convert_value(inputs[name], type, f"the input {name!r}")

    @property
    def aio(self) -> "AsyncCalls":
        """The awaitable `step`, `wait`, `sleep` and `call`."""
        return AsyncCalls(self._steps, self._step_scope)

    @property
    def steps(self) -> Container[str]:
        """Whether a name is that of a finished step of this work: `name in run.steps`."""
        return self._steps

    @property
    def current_step(self) -> str | None:
        """The name of the step whose function the caller is in."""
        return self._steps.current

    def _block(self, method: str, operation: Operation) -> Any:
        if is_on_a_loop():
            raise GraphError(
                "would_block_loop",
                f"run.{method}() would block the event loop. Use await run.aio.{method}().",
            )
        return _complete(operation, self._make)

    def _make(self, call: Call) -> object:
        with self._step_scope(call.name):
            value = call.function(*call.args)
        if inspect.iscoroutine(value):
            value.close()
            what = f"the function of step {call.name!r}"
            raise Misuse(invalid(what, call.function, "a plain one, or use await run.aio.step()"))
        return value


class AsyncCalls:
    """`run.aio`. It works on any event loop."""

    def __init__(self, steps: Steps, step_scope: _Scope) -> None:
        self._steps = steps
        self._step_scope = step_scope

    async def step(
        self,
        name: str,
        function: Callable[..., object],
        *args: object,
        type: Any = None,
        replay: ReplayPolicy = "safe",
    ) -> Any:
        """As `run.step`. A plain function runs on a thread, and an awaitable result is awaited."""
        call = Call(name, function, args)
        return await self._drive(self._steps.step(call, type, replay, asyncio.current_task()))

    async def wait(
        self, name: str, ask: object = None, *, timeout: float | None = None, type: Any = None
    ) -> Any:
        task = asyncio.current_task()
        return await self._drive(_wait(self._steps, name, ask, timeout, type, task))

    async def sleep(self, name: str, seconds: float) -> None:
        await self._drive(_sleep(self._steps, name, seconds, asyncio.current_task()))

    async def call(self, name: str, work: Work | Sequence[Work]) -> Any:
        return await self._drive(_call(self._steps, name, work, asyncio.current_task()))

    async def _drive(self, operation: Operation) -> Any:
        value: object = None
        error: BaseException | None = None
        while True:
            try:
                request = operation.send(value) if error is None else operation.throw(error)
            except StopIteration as done:
                return done.value
            threads: list[Reply] = []
            try:
                value = await (
                    self._make(request, threads) if isinstance(request, Call) else awaited(request)
                )
                error = None
            except BaseException as raised:
                if threads:  # A thread cannot be cancelled, so its result is still to be kept.
                    self._steps.leave_running()
                    run_on_a_thread(partial(_complete_alone, operation, threads[0]))
                    raise
                error = raised

    async def _make(self, call: Call, threads: list[Reply]) -> object:
        """`threads` holds the outcome of a plain function for as long as that is awaited."""
        with self._step_scope(call.name):
            if is_async(call.function):
                value = call.function(*call.args)
            else:
                threads.append(_start_on_a_thread(call))
                value, error = await awaited(threads[0])
                threads.clear()
                if error is not None:
                    raise error
            return await cast("Awaitable[object]", value) if inspect.isawaitable(value) else value


def _complete(
    operation: Operation,
    make: Callable[[Call], object],
    value: object = None,
    error: BaseException | None = None,
) -> Any:
    while True:
        try:
            request = operation.send(value) if error is None else operation.throw(error)
        except StopIteration as done:
            return done.value
        try:
            value = make(request) if isinstance(request, Call) else request.result()
            error = None
        except BaseException as raised:
            error = raised


def _start_on_a_thread(call: Call) -> Reply:
    context = contextvars.copy_context()
    outcome: Reply = Future()
    outcome.set_running_or_notify_cancel()

    def job() -> None:
        try:
            outcome.set_result((context.run(call.function, *call.args), None))
        except BaseException as error:  # As a value, since a future changes some errors.
            outcome.set_result((None, error))

    run_on_a_thread(job)
    return outcome


def _complete_alone(operation: Operation, outcome: Reply) -> None:
    """End a step whose task has gone. Its attempt lasts until then, so no retry runs beside it."""
    value, error = outcome.result()
    if inspect.iscoroutine(value):
        value.close()
    if inspect.isawaitable(value):
        error = asyncio.CancelledError()
    with contextlib.suppress(BaseException):  # Nobody is left to hear how it ended.
        _complete(operation, lambda _: None, value, error)


def _wait(
    steps: Steps, name: str, ask: object, timeout: float | None, type: Any, awaiter: Awaiter
) -> Operation:
    name = check_id(name, "the wait's name")
    seconds = None if timeout is None else check_number(timeout, f"the timeout of {name!r}")
    request = OpenWait(name, "answer", encode_value(ask, f"the question {name!r}"), seconds)
    recorded = yield from steps.wait(request, awaiter)
    if recorded.outcome == "timed_out":
        raise TimeoutError(f"{name!r} was not answered in time")
    return decode_value(recorded.payload, type, f"the answer to {name!r}")


def _sleep(steps: Steps, name: str, seconds: float, awaiter: Awaiter) -> Operation:
    name = check_id(name, "the sleep's name")
    seconds = check_number(seconds, f"the length of {name!r}")
    yield from steps.wait(OpenWait(name, "sleep", None, seconds), awaiter)


def _call(steps: Steps, name: str, work: Work | Sequence[Work], awaiter: Awaiter) -> Operation:
    name = check_id(name, "the call's name")
    works: list[object] = list(work) if isinstance(work, list | tuple) else [work]
    if not all(isinstance(each, Work) for each in works):
        raise invalid(f"the work of call {name!r}", work, "a Work, or a list of them")
    added, payloads = encode_work_list(cast("list[Work]", works))
    recorded = yield from steps.wait(OpenCall(name, added, payloads), awaiter)
    if recorded.outcome != "done":
        failure = decode_failure(recorded.payload)
        raise GraphError("child_failed", failure.message or failure)
    outputs: dict[str, Any] = decode_value(recorded.payload) or {}
    # The first plan stands, so the one child may have had another id. A skipped one has no output.
    return next(iter(outputs.values()), None) if isinstance(work, Work) else outputs
