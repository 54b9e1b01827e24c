"""The durable operations that `Run` and `Activation` share, blocking and awaitable."""

import contextlib
import threading
from collections.abc import Callable, Container, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, overload

from msgspec import UNSET

from ...eventlog.errors import GraphError
from ...eventlog.events import ReplayPolicy
from ...eventlog.limits import Duration, check_choice, check_id, check_seconds, invalid
from ...eventlog.payloads import check_type, convert_value
from ..protocol.limits import Limits, check_limits
from ..protocol.work import Retry, Work, check_retry
from ..runtime.loop import this_loop
from . import waits
from .activity import current_lane
from .attempt import Attempt
from .content import Content
from .counting import patched
from .drivers import Driver, Operation
from .steps import StepOptions, Steps

T = TypeVar("T")
Function = Callable[..., object]


class _Options(TypedDict, total=False):
    replay: ReplayPolicy
    retry: Retry | None
    timeout: Duration | None
    may_wait: bool
    limit: Limits


class DurableCalls(Content):
    """An attempt calls the agent from the top. What it already did comes back by name, in order.

    A name is used once in an attempt, whether for a step, a wait, a sleep or a call.
    """

    def __init__(self, attempt: Attempt) -> None:
        identity, self._attempt, self._source = attempt.identity, attempt, attempt.source
        self.graph_id, self.work_id = identity.graph_id, identity.work_id
        self.agent, self.run_id, self.attempt = identity.agent, identity.run_id, identity.attempt

    def _step_scope(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Entered around a step's function."""
        return contextlib.nullcontext()

    @overload
    def step(
        self, name: str, function: Function, *args: object, type: type[T], **more: Unpack[_Options]
    ) -> T: ...
    @overload
    def step(
        self,
        name: str,
        function: Function,
        *args: object,
        type: Any = None,
        **more: Unpack[_Options],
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
        may_wait: bool = False,
        limit: Limits = None,
    ) -> Any:
        """Call `function(*args)`, unless the work has an outcome under that name.

        Returns the stored value, as `type` if given. It is durable by then, with all that the run
        emitted, noted or spent before. Raises `StepFailed` if the last try raised, or took longer
        than `timeout`. With `replay="confirm"`, a step whose outcome is unknown runs again only if
        a person says so. With `may_wait` it may hold waits, and runs from its top after each.
        Each call waits for its `limit`.
        """
        name, steps = _check_step(name, function), self._attempt.steps
        options = check_options(name, type, replay, retry, timeout, may_wait, limit)
        lane = threading.get_ident()
        if this_loop() is None and (result := steps.result_at_once(name, type, lane)) is not UNSET:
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
        return self._block(
            "wait", waits.answer(steps, name, ask, timeout, type, threading.get_ident())
        )

    @overload
    def receive(
        self, topic: str | None = None, *, timeout: Duration | None = None, type: type[T]
    ) -> T: ...
    @overload
    def receive(
        self, topic: str | None = None, *, timeout: Duration | None = None, type: Any = None
    ) -> Any: ...
    def receive(
        self, topic: str | None = None, *, timeout: Duration | None = None, type: Any = None
    ) -> Any:
        """Take the next message of this run's mailbox, or of that topic. It waits as `wait` does.

        A message that does not fit `type` is set aside. Raises `TimeoutError` after `timeout`.
        """
        steps, lane = self._attempt.steps, threading.get_ident()
        return self._block("receive", waits.receive(steps, topic, timeout, type, lane))

    def sleep(self, name: str, seconds: Duration) -> None:
        """Go on that long after the sleep was first reached. The attempt ends as for a wait."""
        self._block("sleep", waits.sleep(self._attempt.steps, name, seconds, threading.get_ident()))

    def call(self, name: str, work: Work | Sequence[Work]) -> Any:
        """Run child work in this graph, and return its output, or for a list a dict by id.

        The attempt ends as for a wait. If a child fails for good, this raises `child_failed`.
        """
        return self._block(
            "call", waits.call(self._attempt.steps, name, work, threading.get_ident())
        )

    def patched(self, name: str) -> bool:
        """False where this run had already passed this point, and True from there on."""
        return patched(self._attempt.steps, name)

    def spend(self, /, **amounts: float) -> None:
        """Add to the work's usage. Inside a step, it commits with the step."""
        self._attempt.reporter.spend(amounts)

    @overload
    def input(self, name: str, type: type[T]) -> T: ...
    @overload
    def input(self, name: str, type: Any = None) -> Any: ...
    def input(self, name: str, type: Any = None) -> Any:
        """The output of the work of that name in `after`, as `type` if given."""
        if name not in self.inputs:
            raise invalid("the input's name", name, "the name of work in `after` that completed")
        return convert_value(self.inputs[name], type, f"the input {name!r}")

    @property
    def aio(self) -> "AsyncCalls":
        """The awaitable `step`, `wait`, `receive`, `sleep` and `call`."""
        return AsyncCalls(self._attempt.steps, self._driver())

    @property
    def steps(self) -> Container[str]:
        """Whether a name is that of a finished step of this work: `name in run.steps`."""
        return self._attempt.steps

    @property
    def current_step(self) -> str | None:
        """The name of the step whose function the caller is in, after those around it."""
        step = self._attempt.steps.enclosing()
        return None if step is None else step.name

    @property
    def idempotency_key(self) -> str:
        """The same for this step, or outside steps for this work, until a redo."""
        return self._attempt.key_of(self.current_step)

    def _driver(self) -> Driver:
        return Driver(self._step_scope, self._attempt.key_of)

    def _block(self, method: str, operation: Operation) -> Any:
        if this_loop() is not None and not self._attempt.is_fake:
            raise GraphError(
                "would_block_loop",
                f"run.{method}() would block the event loop. Use await run.aio.{method}().",
            )
        return self._driver().blocking(operation)


class AsyncCalls:
    """`run.aio`. It works on any event loop."""

    def __init__(self, steps: Steps, driver: Driver) -> None:
        self._steps = steps
        self._drive = driver.awaiting

    @overload
    async def step(
        self, name: str, function: Function, *args: object, type: type[T], **more: Unpack[_Options]
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        function: Function,
        *args: object,
        type: Any = None,
        **more: Unpack[_Options],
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
        may_wait: bool = False,
        limit: Limits = None,
    ) -> Any:
        """As `run.step`. A plain function runs on a thread, and an awaitable result is awaited."""
        name = _check_step(name, function)
        options = check_options(name, type, replay, retry, timeout, may_wait, limit)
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
        return await self._drive(
            waits.answer(self._steps, name, ask, timeout, type, current_lane())
        )

    @overload
    async def receive(
        self, topic: str | None = None, *, timeout: Duration | None = None, type: type[T]
    ) -> T: ...
    @overload
    async def receive(
        self, topic: str | None = None, *, timeout: Duration | None = None, type: Any = None
    ) -> Any: ...
    async def receive(
        self, topic: str | None = None, *, timeout: Duration | None = None, type: Any = None
    ) -> Any:
        return await self._drive(waits.receive(self._steps, topic, timeout, type, current_lane()))

    async def sleep(self, name: str, seconds: Duration) -> None:
        await self._drive(waits.sleep(self._steps, name, seconds, current_lane()))

    async def call(self, name: str, work: Work | Sequence[Work]) -> Any:
        return await self._drive(waits.call(self._steps, name, work, current_lane()))


def check_options(
    name: str,
    type: Any,
    replay: str,
    retry: object,
    timeout: object,
    may_wait: bool = False,
    limit: object = None,
) -> StepOptions:
    if type is not None:
        check_type(type, f"the result of step {name!r}")
    if may_wait and replay == "confirm":
        raise GraphError(
            "invalid_argument",
            f"step {name!r} may wait, and so runs again from its top, which "
            'replay="confirm" forbids. Put that on the step inside it that has the effect.',
        )
    return StepOptions(
        type,
        replay != "safe" and check_choice(replay, "replay", ("safe", "confirm")) == "confirm",
        None if retry is None else check_retry(retry),
        None if timeout is None else check_seconds(timeout, "the step's timeout", positive=True),
        bool(may_wait),
        () if limit is None else check_limits(limit),
    )


def _check_step(name: object, function: object) -> str:
    name = check_id(name, "the step's name")
    if not callable(function):
        raise invalid(f"the function of step {name!r}", function, "a function, uncalled")
    return name


def attempt_of(calls: DurableCalls) -> Attempt:
    return calls._attempt  # pyright: ignore[reportPrivateUsage]
