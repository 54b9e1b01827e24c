"""The rules of steps, waits and spending. The blocking and the awaitable forms both drive these.

Each operation is a generator. It yields a `Reply` to wait for, or a `Call` to make, and is sent the
result or thrown the error.
"""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...eventlog.errors import GraphError
from ...eventlog.limits import check_amounts, check_choice, check_id, invalid
from ...eventlog.payloads import decode_value, encode_value
from ...projections.content.failures import decode_failure, encode_failure, failure_of
from ...projections.content.journal import Kind, Recorded
from ..coordinator import run_requests as requests
from ..runtime.callers import running_run
from ..runtime.replies import Reply
from .channel import Channel, Stream
from .content import Content
from .errors import StepFailed, Suspended, skip_in, verdict_of
from .progress import AttemptProgress

_KINDS = {"step": "a step", "answer": "a wait", "sleep": "a sleep", "call": "a call"}


class Call(NamedTuple):
    name: str
    function: Callable[..., object]
    args: tuple[object, ...]


class Misuse(BaseException):
    """Thrown by a driver that cannot make a `Call`. The step is not recorded."""

    def __init__(self, error: GraphError) -> None:
        self.error = error


Operation = Generator[Reply | Call, Any, Any]
Awaiter = asyncio.Task[Any] | None


class _OpenStep:
    def __init__(self, steps: "Steps", name: str, confirm: bool, outer: "_OpenStep | None") -> None:
        self.steps = steps
        self.name = name
        self.outer = outer
        self.is_within_confirm = confirm or (outer is not None and outer.is_within_confirm)
        self.spent: dict[str, float] = {}
        self.keys: dict[str, None] = {}
        # False once its function has returned, which a task that it started may outlive.
        self.is_running = True
        # A step inside it met the budget, so whatever it returns is not its result.
        self.is_cut_short = False


_open_step: ContextVar[_OpenStep | None] = ContextVar("graphfold_step", default=None)
# Set where `Suspended` was raised into the agent's own thread or task.
_unwinding: ContextVar["Steps | None"] = ContextVar("graphfold_unwinding", default=None)


class Steps:
    """One attempt's steps. As a container, it holds the names of the work's finished steps."""

    def __init__(
        self, progress: AttemptProgress, content: Content, channel: Channel, event_prefix: str
    ) -> None:
        self.progress = progress
        self.event_ids = map(f"{event_prefix}{{}}".format, itertools.count(1))
        self.stream = Stream(channel)
        self._work_id = progress.work_id
        self._content = content
        self._channel = channel
        self._lock = threading.Lock()
        self._running: set[_OpenStep] = set()
        self._finished: set[str] = set()

    def __contains__(self, name: object) -> bool:
        if name in self._finished:
            return True
        recorded = self._content.recorded(name) if isinstance(name, str) else None
        return recorded is not None and (recorded.kind, recorded.outcome) == ("step", "done")

    @property
    def current(self) -> str | None:
        step = self._enclosing()
        return None if step is None else step.name

    def step(self, call: Call, type: Any, replay: str, awaiter: Awaiter) -> Operation:
        name = check_id(call.name, "the step's name")
        if not callable(call.function):
            raise invalid(f"the function of step {name!r}", call.function, "a function, uncalled")
        confirm = check_choice(replay, "replay", ("safe", "confirm")) == "confirm"
        step = _OpenStep(self, name, confirm, self._enclosing())
        self.progress.start(name, step.outer is not None, awaiter)
        try:
            recorded, cause = self._look_up(name, "step"), None
            if recorded is None and (yield from self._may_begin(step, confirm)):
                recorded, cause = yield from self._run(step, call)
        finally:
            self.progress.finish(name)
        if recorded is None:
            raise (yield from self._suspension(step.outer))
        if recorded.outcome != "done":
            failure = decode_failure(recorded.payload)
            raise StepFailed(name, failure, recorded.fatal, recorded.retry_after) from cause
        return decode_value(recorded.payload, type, f"the result of step {name!r}")

    def wait(
        self, request: requests.OpenWait | requests.OpenCall, awaiter: Awaiter
    ) -> Generator[Reply | Call, Any, Recorded]:
        """Gives the wait's end, or unwinds the run."""
        name = request.name
        kind = "call" if isinstance(request, requests.OpenCall) else request.kind
        if (step := self._enclosing()) is not None:
            raise GraphError(
                "wait_inside_step",
                f"{name!r} is {_KINDS[kind]} inside step {step.name!r}, which it would cut short. "
                "Wait before the step, and pass the value in.",
            )
        self.progress.start(name, False, awaiter)
        try:
            recorded = self._look_up(name, kind)
            # Code that has caught `Suspended` lacks an answer, so its next question may be wrong.
            if recorded is None and _unwinding.get() is not self:
                recorded = yield self._channel.ask(request)
                if recorded is None:
                    self.progress.suspend(name)
        finally:
            self.progress.finish(name)
        if recorded is None:
            raise (yield from self._suspension(None))
        return self._of_kind(recorded, name, kind)

    def spend(self, amounts: Mapping[str, object]) -> None:
        checked = check_amounts(amounts)
        with self._lock:
            if (step := self._enclosing()) is not None:
                for name, amount in checked.items():
                    step.spent[name] = step.spent.get(name, 0.0) + amount
                return
        self.progress.check_running("spend()")
        self._send_spending(checked)

    def note_key(self, key: str) -> None:
        """For all steps that run, since a bare thread's context does not say which it is in."""
        with self._lock:
            for step in self._running:
                step.keys[key] = None

    def leave_running(self) -> None:
        """The caller's step goes on without it."""
        step = _open_step.get()
        _open_step.set(step and step.outer)

    def _send_spending(self, amounts: dict[str, float]) -> None:
        if amounts:
            self.stream.put(requests.Spend(next(self.event_ids), amounts))

    def _may_begin(self, step: _OpenStep, confirm: bool) -> Generator[Reply, Any, bool]:
        if step.outer is None and self.progress.waits_for:
            return False
        # The budget must not cut a confirm step short, as a person would then have to decide.
        if not confirm and (step.is_within_confirm or not self._content.may_have_budget()):
            return True
        if (yield self._channel.ask(requests.BeginStep(step.name, confirm))):
            return True
        self.progress.suspend(step.name)
        return False

    def _run(
        self, step: _OpenStep, call: Call
    ) -> Generator[Reply | Call, Any, tuple[Recorded | None, Exception | None]]:
        """Call the function and store its outcome. There is none if the run must wait."""
        value, error = None, None
        try:
            with self._inside(step):
                value = yield call
        except Misuse as misuse:
            raise misuse.error from None
        except BaseException as raised:
            if isinstance(raised, Exception) and skip_in(raised) is None:
                error = raised
            elif not step.is_cut_short:
                self._send_spending(step.spent)
                raise
        if step.is_cut_short:
            self._send_spending(step.spent)
            return None, None
        if self.progress.may_have_seen_stop or (error is not None and self.progress.is_stopped):
            self._send_spending(step.spent)
            raise self.progress.stopped_error(f"step {step.name!r}") from error
        recorded, error = _outcome(step.name, value, error)
        yield self._channel.ask(requests.EndStep(step.name, recorded, step.spent, (*step.keys,)))
        if error is None:
            self._finished.add(step.name)
        return recorded, error

    @contextlib.contextmanager
    def _inside(self, step: _OpenStep) -> Generator[None]:
        before = _open_step.get()
        _open_step.set(step)
        with self._lock:
            self._running.add(step)
        try:
            yield
        finally:
            _open_step.set(before)
            with self._lock:
                step.is_running = False
                self._running.remove(step)

    def _suspension(self, enclosing: _OpenStep | None) -> Generator[Reply, Any, Suspended]:
        """Gives the exception that unwinds the run, once nothing else is in flight."""
        if enclosing is not None:
            enclosing.is_cut_short = True
        else:
            while (idle := self.progress.until_idle()) is not None:
                yield idle
            # A pool's thread has no run, and goes on to jobs that have caught nothing.
            if running_run.get() is not None:
                _unwinding.set(self)
        return Suspended(f"the run of {self._work_id!r} waits, and is called again later")

    def _enclosing(self) -> _OpenStep | None:
        step = _open_step.get()
        while step is not None and not step.is_running:
            step = step.outer
        return step if step is not None and step.steps is self else None

    def _look_up(self, name: str, kind: Kind) -> Recorded | None:
        recorded = self._content.recorded(name)
        return None if recorded is None else self._of_kind(recorded, name, kind)

    def _of_kind(self, recorded: Recorded, name: str, kind: Kind) -> Recorded:
        if recorded.kind != kind:
            raise GraphError(
                "step_conflict",
                f"{self._work_id!r} has {_KINDS[recorded.kind]} named {name!r} in the log, and "
                f"now uses that name for {_KINDS[kind]}. Give it another name.",
            )
        return recorded


def _outcome(
    name: str, value: object, error: Exception | None
) -> tuple[Recorded, Exception | None]:
    if error is not None:
        failure, fatal, retry_after = verdict_of(error)
        return Recorded("step", "failed", encode_failure(failure), fatal, retry_after), error
    try:
        return Recorded("step", "done", encode_value(value, f"the result of step {name!r}")), None
    except Exception as unstorable:
        # Its effect has happened, so another attempt would only repeat it.
        return Recorded("step", "failed", encode_failure(failure_of(unstorable)), True), unstorable
