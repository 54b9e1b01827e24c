"""The durable operations that `Run` and `Activation` share, blocking and awaitable."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from typing import Any, TypeVar, cast, overload

import msgspec
from msgspec import UNSET

from ...eventlog.errors import GraphError
from ...eventlog.events import ReplayPolicy, WaitOpened3
from ...eventlog.limits import Duration, check_id, check_seconds, invalid
from ...eventlog.payloads import check_type, convert_value, digest_of, encode_value, json_schema
from ..protocol.commands import OpenWait
from ..protocol.work import Retry, Work, encode_work_list
from ..runtime.loop import is_on_a_loop
from .attempt import Attempt
from .drivers import Driver
from .history import Lane
from .progress import current_lane
from .step_outcomes import check_options
from .steps import Steps
from .tries import Operation

T = TypeVar("T")
Function = Callable[..., object]


class DurableCalls:
    """An attempt calls the agent from the top. What it already did comes back by name, in order.

    A name is used once in an attempt, whether for a step, a wait, a sleep or a call.
    """

    _attempt: Attempt

    def _step_scope(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Entered around a step's function."""
        return contextlib.nullcontext()

    @overload
    def step(
        self,
        name: str,
        function: Function,
        *args: object,
        type: type[T],
        replay: ReplayPolicy = "safe",
        retry: Retry | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    def step(
        self,
        name: str,
        function: Function,
        *args: object,
        type: Any = None,
        replay: ReplayPolicy = "safe",
        retry: Retry | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    def step(
        self,
        name: str,
        function: Function,
        *args: object,
        type: Any = None,
        replay: ReplayPolicy = "safe",
        retry: Retry | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Call `function(*args)`, unless the work has an outcome under that name.

        Returns the stored value, as `type` if given. It is durable by then, with all that the run
        emitted, noted or spent before. Raises `StepFailed` if the last try raised, or took longer
        than `timeout`. With `replay="confirm"`, a step whose outcome is unknown runs again only if
        a person says so.
        """
        name, steps = _check_step(name, function), self._attempt.steps
        options = check_options(name, type, replay, retry, timeout)
        lane = threading.get_ident()
        if not is_on_a_loop() and (result := steps.result_at_once(name, type, lane)) is not UNSET:
            return result
        return self._block("step", steps.step(name, function, args, options, lane))

    @overload
    def wait(
        self, name: str, ask: object = None, *, timeout: Duration | None = None, type: type[T]
    ) -> T: ...
    @overload
    def wait(
        self, name: str, ask: object = None, *, timeout: Duration | None = None, type: Any = None
    ) -> Any: ...
    def wait(
        self, name: str, ask: object = None, *, timeout: Duration | None = None, type: Any = None
    ) -> Any:
        """Return the value that `graph.send` gives under that name. `ask` is shown to people.

        Until then the attempt ends here, and the agent is called again later. An answer that does
        not fit `type` is set aside. Raises `TimeoutError` once `timeout` has passed since the
        question was first asked.
        """
        steps = self._attempt.steps
        return self._block("wait", _wait(steps, name, ask, timeout, type, threading.get_ident()))

    def sleep(self, name: str, seconds: Duration) -> None:
        """Go on that long after the sleep was first reached. The attempt ends as for a wait."""
        self._block("sleep", _sleep(self._attempt.steps, name, seconds, threading.get_ident()))

    def call(self, name: str, work: Work | Sequence[Work]) -> Any:
        """Run child work in this graph, and return its output, or for a list a dict by id.

        The attempt ends as for a wait. If a child fails for good, this raises `child_failed`.
        """
        return self._block("call", _call(self._attempt.steps, name, work, threading.get_ident()))

    def patched(self, name: str) -> bool:
        """False where this run had already passed this point, and True from there on."""
        return self._attempt.steps.patched(name)

    def spend(self, /, **amounts: float) -> None:
        """Add to the work's usage. Inside a step, it commits with the step."""
        self._attempt.reporter.spend(amounts)

    @overload
    def input(self, name: str, type: type[T]) -> T: ...
    @overload
    def input(self, name: str, type: Any = None) -> Any: ...
    def input(self, name: str, type: Any = None) -> Any:
        """The output of the work of that name in `after`, as `type` if given."""
        inputs: Mapping[str, Any] = cast("Any", self).inputs
        if name not in inputs:
            raise invalid("the input's name", name, "the name of work in `after` that completed")
        return convert_value(inputs[name], type, f"the input {name!r}")

    @property
    def aio(self) -> "AsyncCalls":
        """The awaitable `step`, `wait`, `sleep` and `call`."""
        return AsyncCalls(self._attempt.steps, self._driver().awaiting)

    @property
    def steps(self) -> Container[str]:
        """Whether a name is that of a finished step of this work: `name in run.steps`."""
        return self._attempt.steps

    @property
    def current_step(self) -> str | None:
        """The name of the step whose function the caller is in, after those around it."""
        step = self._attempt.steps.tries.enclosing()
        return None if step is None else step.name

    @property
    def idempotency_key(self) -> str:
        """The same for this step, or outside steps for this work, until a redo."""
        return self._attempt.key_of(self.current_step)

    def _driver(self) -> Driver:
        return Driver(self._step_scope, self._attempt.key_of)

    def _block(self, method: str, operation: Operation) -> Any:
        if is_on_a_loop() and not self._attempt.is_fake:
            raise GraphError(
                "would_block_loop",
                f"run.{method}() would block the event loop. Use await run.aio.{method}().",
            )
        return self._driver().blocking(operation)


class AsyncCalls:
    """`run.aio`. It works on any event loop."""

    def __init__(self, steps: Steps, drive: Callable[[Operation], Awaitable[Any]]) -> None:
        self._steps = steps
        self._drive = drive

    @overload
    async def step(
        self,
        name: str,
        function: Function,
        *args: object,
        type: type[T],
        replay: ReplayPolicy = "safe",
        retry: Retry | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        function: Function,
        *args: object,
        type: Any = None,
        replay: ReplayPolicy = "safe",
        retry: Retry | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    async def step(
        self,
        name: str,
        function: Function,
        *args: object,
        type: Any = None,
        replay: ReplayPolicy = "safe",
        retry: Retry | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """As `run.step`. A plain function runs on a thread, and an awaitable result is awaited."""
        name = _check_step(name, function)
        options = check_options(name, type, replay, retry, timeout)
        lane = current_lane()
        if (result := self._steps.result_at_once(name, type, lane)) is not UNSET:
            return result
        return await self._drive(self._steps.step(name, function, args, options, lane))

    @overload
    async def wait(
        self, name: str, ask: object = None, *, timeout: Duration | None = None, type: type[T]
    ) -> T: ...
    @overload
    async def wait(
        self, name: str, ask: object = None, *, timeout: Duration | None = None, type: Any = None
    ) -> Any: ...
    async def wait(
        self, name: str, ask: object = None, *, timeout: Duration | None = None, type: Any = None
    ) -> Any:
        return await self._drive(_wait(self._steps, name, ask, timeout, type, current_lane()))

    async def sleep(self, name: str, seconds: Duration) -> None:
        await self._drive(_sleep(self._steps, name, seconds, current_lane()))

    async def call(self, name: str, work: Work | Sequence[Work]) -> Any:
        return await self._drive(_call(self._steps, name, work, current_lane()))


def _check_step(name: object, function: object) -> str:
    name = check_id(name, "the step's name")
    if not callable(function):
        raise invalid(f"the function of step {name!r}", function, "a function, uncalled")
    return name


def _wait(
    steps: Steps, name: str, ask: object, timeout: Duration | None, type: Any, lane: Lane
) -> Operation:
    name, schema = check_id(name, "the wait's name"), None
    seconds = None if timeout is None else check_seconds(timeout, f"the timeout of {name!r}")
    if type is not None:
        check_type(type, f"the answer to {name!r}")
        if (found := json_schema(type)) is not None:
            schema = msgspec.json.encode(found)
    question = encode_value(ask, f"the question {name!r}")
    opened = WaitOpened3(*steps.whose, name, "answer", None, digest_of(question))
    return steps.wait(OpenWait(opened, question, seconds, schema), type, lane)


def _sleep(steps: Steps, name: str, seconds: Duration, lane: Lane) -> Operation:
    name = check_id(name, "the sleep's name")
    length = check_seconds(seconds, f"the length of {name!r}")
    return steps.wait(OpenWait(WaitOpened3(*steps.whose, name, "sleep"), None, length), None, lane)


def _call(steps: Steps, name: str, work: Work | Sequence[Work], lane: Lane) -> Operation:
    name = check_id(name, "the call's name")
    works: list[object] = list(work) if isinstance(work, list | tuple) else [work]
    if not all(isinstance(each, Work) for each in works):
        raise invalid(f"the work of call {name!r}", work, "a Work, or a list of them")
    children, payloads = encode_work_list(cast("list[Work]", works))
    opened = WaitOpened3(*steps.whose, name, "call")
    request = OpenWait(opened, children=children, payloads=payloads)
    outputs: dict[str, Any] = (yield from steps.wait(request, None, lane)) or {}
    # The first plan stands, so the one child may have had another id. A skipped one has no output.
    return next(iter(outputs.values()), None) if isinstance(work, Work) else outputs
