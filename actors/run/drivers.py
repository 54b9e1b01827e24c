"""Driving a step's or a wait's operation, on a thread or in a task, and calling its function."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from types import CoroutineType
from typing import Any, NamedTuple, cast

import msgspec

from ...eventlog.errors import GraphError
from ...eventlog.limits import invalid
from ..runtime.loop import is_async
from ..runtime.replies import Reply, awaited, new_reply
from ..runtime.workers import run_on_a_thread
from .turns import Try

# How long a try waits for the thread of an earlier one, if its own timeout is shorter.
_PATIENCE_SECONDS = 20.0

# By idempotency key, the outcomes of threads that ran out of time. A thread cannot be killed.
_overdue: dict[str, Reply] = {}
os.register_at_fork(after_in_child=_overdue.clear)


class Call(msgspec.Struct):
    function: Callable[..., object]
    args: tuple[object, ...]
    timeout: float | None
    step: Try
    # Says that the task which awaits it is gone, while its thread goes on. Await what it gives.
    abandon: Callable[[], Generator[Reply, Any, None]]


class Misuse(BaseException):
    """Thrown by a driver that cannot make a `Call`. The step is not recorded."""

    def __init__(self, error: GraphError) -> None:
        self.error = error


# It yields a `Reply` to wait for, or a `Call` to make, and is sent the result or thrown the error.
Operation = Generator[Reply | Call, Any, Any]


class _Unfinished(NamedTuple):
    """What a plain function returned to be awaited, with the wrappers that are still around it."""

    awaitable: Awaitable[object]
    scope: contextlib.ExitStack
    context: contextvars.Context

    async def finish(self) -> object:
        with self.scope:
            return await self.awaitable


class Driver(msgspec.Struct):
    # Entered around a step's function.
    step_scope: Callable[[str], contextlib.AbstractContextManager[object]]
    key_of: Callable[[str], str]

    def blocking(self, operation: Operation) -> Any:
        return _complete(operation, self._call)

    async def awaiting(self, operation: Operation) -> Any:
        value: object = None
        error: BaseException | None = None
        while True:
            try:
                request = operation.send(value) if error is None else operation.throw(error)
            except StopIteration as done:
                return done.value
            threads: list[Reply] = []
            try:
                if isinstance(request, Call):
                    value = await self._make_in_time(request, threads)
                else:
                    value = await awaited(request)
                error = None
            except BaseException as raised:
                if threads and isinstance(request, Call):
                    # A thread cannot be cancelled, so its result is still to be kept.
                    giving_up = request.abandon()
                    run_on_a_thread(partial(_complete_alone, operation, threads[0]))
                    await self.awaiting(giving_up)
                    raise
                error = raised

    def _call(self, call: Call) -> object:
        if _overdue and (earlier := _overdue.get(self.key_of(call.step.name))):
            concurrent.futures.wait([earlier], _patience(call))
            _refuse_overlap(call, earlier)
        if call.timeout is None:
            with self.step_scope(call.step.name):
                value = call.function(*call.args)
        else:
            outcome = self._start_on_a_thread(call)
            if not concurrent.futures.wait([outcome], call.timeout).done:
                raise self._out_of_time(call, outcome)
            value = _value_of(outcome.result())
        if type(value) in (_Unfinished, CoroutineType) and _discards(value):
            what = f"the function of step {call.step.name!r}"
            raise Misuse(invalid(what, call.function, "a plain one, or use await run.aio.step()"))
        return value

    async def _make_in_time(self, call: Call, threads: list[Reply]) -> object:
        """`threads` holds the outcome of a plain function for as long as that is awaited."""
        if _overdue and (earlier := _overdue.get(self.key_of(call.step.name))):
            await asyncio.wait([asyncio.wrap_future(earlier)], timeout=_patience(call))
            _refuse_overlap(call, earlier)
        if call.timeout is None:
            return await self._make_awaited(call, threads)
        limit = call.step.limit = asyncio.timeout(call.timeout)
        try:
            async with limit:
                return await self._make_awaited(call, threads)
        except TimeoutError:
            if not limit.expired():
                raise
        raise self._out_of_time(call, threads.pop() if threads else None)

    async def _make_awaited(self, call: Call, threads: list[Reply]) -> object:
        if is_async(call.function):
            with self.step_scope(call.step.name):
                return await cast("Awaitable[object]", call.function(*call.args))
        threads.append(self._start_on_a_thread(call))
        outcome = await awaited(threads[0])
        threads.clear()
        if not isinstance(value := _value_of(outcome), _Unfinished):
            return value
        # A wrapper may reset a context variable only in the very context that set it.
        call.step.lane = task = asyncio.create_task(value.finish(), context=value.context)
        return await task

    def _start_on_a_thread(self, call: Call) -> Reply:
        context, outcome = contextvars.copy_context(), new_reply()

        def make() -> object:
            call.step.lane = threading.get_ident()
            with contextlib.ExitStack() as scope:
                scope.enter_context(self.step_scope(call.step.name))
                if inspect.isawaitable(value := call.function(*call.args)):
                    return _Unfinished(value, scope.pop_all(), context)
                return value

        def job() -> None:
            try:
                outcome.set_result((context.run(make), None))
            except BaseException as error:  # As a value, since a future changes some errors.
                outcome.set_result((None, error))

        run_on_a_thread(job)
        return outcome

    def _out_of_time(self, call: Call, outcome: Reply | None) -> TimeoutError:
        if call.step.state == "awaited":
            call.step.state = "out_of_time"
        if outcome is not None:
            key = self.key_of(call.step.name)
            _overdue[key] = outcome
            outcome.add_done_callback(lambda _: _overdue.pop(key, None))
        return TimeoutError(f"step {call.step.name!r} took over {call.timeout:g} s")


def _patience(call: Call) -> float:
    return max(call.timeout or 0.0, _PATIENCE_SECONDS)


def _refuse_overlap(call: Call, earlier: Reply) -> None:
    if not earlier.done():
        raise TimeoutError(f"an earlier try of step {call.step.name!r} is still running")


def _discards(value: object) -> bool:
    """Whether it was left to be awaited, which nobody will do."""
    if isinstance(value, _Unfinished):
        value.context.run(value.scope.close)
        _discards(value.awaitable)
        return True
    if inspect.iscoroutine(value):
        value.close()
    return inspect.iscoroutine(value)


def _value_of(outcome: tuple[object, BaseException | None]) -> object:
    value, error = outcome
    if error is not None:
        raise error
    return value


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


def _complete_alone(operation: Operation, outcome: Reply) -> None:
    """End a step whose task has gone. Its attempt lasts until then, so no retry runs beside it."""
    value, error = outcome.result()
    if _discards(value):
        error = asyncio.CancelledError()
    with contextlib.suppress(BaseException):  # Nobody is left to hear how it ended.
        _complete(operation, lambda _: None, value, error)
