"""Calling a step's function, as often as its `retry` allows, and storing each outcome."""

import itertools
import math
import threading
from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.payloads import digest_of
from ...projections.content.journal import Recorded
from ..protocol import run_messages as requests
from ..protocol.commands import BeginStep, Record
from ..runtime.replies import Reply
from .content import Content
from .errors import skip_in
from .history import Past, Turn
from .pacer import Pacer
from .step_outcomes import StepOptions, next_delay, outcome_of
from .turns import Scope

# A longer delay between tries ends the attempt, as a sleep does.
_DELAY_IN_PLACE = 2.0


class Try:
    """One call of a step's function."""

    # Made when it first asks for a step of its own.
    scope: Scope | None = None
    # False once its function has returned, which a task that it started may outlive.
    is_running = True
    # A step inside it must wait, so whatever it returns is not its result.
    is_cut_short = False
    # Its thread goes on, though its task was cancelled or its time is up.
    is_abandoned = is_out_of_time = False

    def __init__(self, tries: "Tries", past: Past, turn: Turn, outer: "Try | None") -> None:
        self.tries = tries
        # What its inner steps retrace.
        self.past = past
        self.name, self.lane, self.seen = turn.name, turn.lane, turn.seen
        self.outer = outer
        self.within: tuple[str, ...] = (*outer.within, outer.name) if outer else ()
        self.spent: dict[str, float] = {}
        self.keys: dict[str, None] = {}


class Call(NamedTuple):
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


Operation = Generator[Reply | Call, Any, Any]

_current_try: ContextVar[Try | None] = ContextVar("graphfold_step", default=None)


class Tries:
    """Those of one attempt. With `is_fake` there is no log, and so no later attempt."""

    def __init__(self, pacer: Pacer, content: Content, is_fake: bool) -> None:
        self.pacer = pacer
        self.content = content
        self.is_fake = is_fake
        # Guards `running`, and what is added to those.
        self.lock = threading.Lock()
        self.running: set[Try] = set()
        self.finished: set[str] = set()
        # Confirm steps that returned what cannot be stored, and so must never run again.
        self.standing: set[str] = set()

    def enclosing(self) -> Try | None:
        """The try whose function the caller is in. One with inner steps keeps what outlives it."""
        step = _current_try.get()
        while step is not None and not (step.is_running or step.is_out_of_time or step.scope):
            step = step.outer
        return step if step is not None and step.tries is self else None

    def run(
        self,
        scope: Scope,
        turn: Turn,
        function: Callable[..., object],
        args: tuple[object, ...],
        options: StepOptions,
    ) -> Generator[Reply | Call, Any, tuple[Recorded, Exception | None]]:
        """Gives the last outcome once it is the turn's, with the error behind it."""
        name, pacer, outer, past = turn.name, self.pacer, self.enclosing(), scope.past
        begun = past.journal.begun.get(name)
        delay = math.inf if name in past.journal.open_waits else None
        count = itertools.count(begun.tries + 1 if begun else 1)
        while True:
            if delay:
                may_suspend = outer is None and delay > _DELAY_IN_PLACE
                yield from pacer.outcome(turn, requests.Watch(name), may_suspend=may_suspend)
            if (stored := pacer.give_up_stored) is not None and not stored.done():
                yield stored
            origin, tries = pacer.origin(scope, turn), next(count)
            if options.is_confirm or self.content.may_have_budget():
                begin = BeginStep(ev.StepBegun3(*pacer.whose, name, origin, options.is_confirm))
                if not (yield pacer.channel.ask(begin)):
                    yield from self._suspend(turn, outer)
            step, started = Try(self, past, turn, outer), pacer.calling(turn, origin)
            abandon = partial(self._abandon, scope, turn, step)
            value, error = yield from self._call(
                Call(function, args, options.timeout, step, abandon)
            )
            if step.is_cut_short:
                yield from self._suspend(turn, outer)
            took, inner = pacer.since(started), step.scope
            standing = inner and pacer.close(inner, error)
            recorded, cause = outcome_of(name, value, error, options, standing and standing.name)
            holds_unknown = error is not None and inner and inner.choices.has_unknown_outcome
            if error is not None and inner and options.retry and not holds_unknown:
                # One that was cancelled may have raised all the same, and nobody heard of it.
                yield from pacer.drain(name)
                ended = Past(*(yield pacer.channel.ask(requests.ReadSteps(name))))
                holds_unknown = name in ended.around_unknown
            unknown = scope.past.around_unknown
            (unknown.add if holds_unknown else unknown.discard)(name)
            is_last = step.is_abandoned or holds_unknown
            delay = None if is_last else next_delay(recorded, options, tries)
            if stands := options.is_confirm and error is None and cause is not None:
                self.standing.add(name)
            ended = ev.StepEnded3(
                *pacer.whose,
                name,
                digest_of(recorded.payload),
                amounts_of(step.spent),
                recorded.outcome == "failed",
                recorded.fatal,
                recorded.retry_after,
                (*step.keys,),
                origin,
                took,
                tries,
                None,
                recorded.outcome_unknown,
                stands,
            )
            end = Record(ended, recorded.payload, delay)
            if delay is None and not step.is_abandoned:
                yield from pacer.outcome(turn, end)
                if cause is None:
                    self.finished.add(name)
                return recorded, cause
            yield pacer.store(scope, end)
            if delay is None:
                return recorded, cause
            if inner is not None:  # The next try retraces them, as the log now has them.
                past = Past(*(yield pacer.channel.ask(requests.ReadSteps(name))))
                if past.has_open_step_within(name):
                    yield from self._suspend(turn, outer)

    def _call(self, call: Call) -> Generator[Call, Any, tuple[object, Exception | None]]:
        step, progress, before = call.step, self.pacer.progress, _current_try.get()
        value, error = None, None
        if progress.is_stopped:
            raise progress.stopped_error(repr(step.name))
        _current_try.set(step)
        with self.lock:
            self.running.add(step)
        try:
            value = yield call
        except Misuse as misuse:
            raise misuse.error from None
        except BaseException as raised:
            if isinstance(raised, Exception) and skip_in(raised) is None:
                error = raised
            elif not step.is_cut_short:
                self._leave_unstored(step)
                raise
        finally:
            _current_try.set(before)
            with self.lock:
                step.is_running = False
                self.running.remove(step)
        if step.is_cut_short:
            self._leave_unstored(step)
        elif progress.may_have_seen_stop or (error is not None and progress.is_stopped):
            self._leave_unstored(step)
            raise progress.stopped_error(f"step {step.name!r}") from error
        return value, error

    def _leave_unstored(self, step: Try) -> None:
        if step.spent:
            spent = ev.Spent(*self.pacer.whose, next(self.pacer.event_ids), amounts_of(step.spent))
            self.pacer.channel.send(Record(spent))
        if self.pacer.progress.is_stopped:
            self.pacer.stop()  # A host's own executor may only have set `run.cancelled`.

    def _abandon(self, scope: Scope, turn: Turn, step: Try) -> Generator[Reply, Any, None]:
        step.is_abandoned = True
        _current_try.set(step.outer)
        return self.pacer.give_up(scope, turn, goes_on=True)

    def _suspend(self, turn: Turn, outer: Try | None) -> Generator[Reply, Any, None]:
        """The step goes on only in a later attempt, so this raises."""
        if outer is None:
            self.pacer.park(turn)
            yield from self.pacer.wait(turn)
        raise self.pacer.suspended()


def amounts_of(amounts: Mapping[str, float]) -> tuple[ev.Amount, ...]:
    return tuple([ev.Amount(name, float(value)) for name, value in amounts.items()])
