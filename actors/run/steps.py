"""The rules of steps: naming one, calling its function as often as its `retry` allows, and storing.

Each operation is a generator, which the blocking and the awaitable forms both drive.
"""

import asyncio
import itertools
import math
import sys
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any

import msgspec
from msgspec import UNSET

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.payloads import decode_value, digest_of, encode_value
from ...projections.content.journal import Kind, Recorded, read_journal
from ..protocol import run_messages as requests
from ..protocol.commands import Append, BeginStep
from ..protocol.limits import Limit
from ..protocol.messages import Task
from ..runtime.replies import Reply, new_reply
from .activity import current_lane
from .channel import reply_to
from .content import ContentSource
from .drivers import Call, Misuse, Operation
from .errors import Cancelled, Suspended
from .history import Lane, Past, RunTurn
from .inheritance import current_try
from .pacer import Pacer
from .permits import StepPermit
from .step_arguments import LookAlikes
from .step_failures import failure_from, failure_of_try, refused_value
from .turns import Scope, Try

KINDS = {
    "step": "a step",
    "answer": "a wait",
    "sleep": "a sleep",
    "call": "a call",
    "message": "a receive",
}
# A longer delay between tries ends the attempt, as a sleep does.
_DELAY_IN_PLACE = 2.0
_WHY_CHARS = 2000


class StepOptions(msgspec.Struct, frozen=True):
    type: Any = None
    is_confirm: bool = False
    retry: ev.RetryPolicy | None = None
    timeout: float | None = None
    may_wait: bool = False
    limits: tuple[Limit, ...] = ()


class Steps:
    """One attempt's steps. As a container, it holds the names of the work's finished steps."""

    def __init__(self, pacer: Pacer, source: ContentSource) -> None:
        self.pacer, self.source = pacer, source
        self.progress, self.whose = pacer.progress, pacer.progress.whose
        # Changed under the pacer's lock, as is what they have spent and emitted.
        self.running: set[Try] = set()
        self._journal = pacer.top.past.journal
        # Those that were asked for, each with the steps that it lies within.
        self._names: dict[str, tuple[str, ...]] = {}
        self._finished: set[str] = set()
        # By name, the first call of `run.patched` that this attempt made true.
        self.patched: dict[str, int] = {}
        self.look_alikes = LookAlikes()

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        outer = self.enclosing()
        name = self.full_name(outer, name)
        journal = self._journal if outer is None else outer.past.journal
        if name in journal.given_up:
            return False
        entry = journal.entries.get(name)
        if entry is None or (entry.kind, entry.outcome) != ("step", "done"):
            return name in self._finished
        with self.pacer.lock:
            self.scope_in(outer, name).history.pass_by(name)
        return True

    def enclosing(self) -> Try | None:
        """The try whose function the caller is in. One with inner steps keeps what outlives it."""
        step = current_try.get()
        while step and not (step in self.running or step.state == "out_of_time" or step.scope):
            step = step.outer
        return step if step is not None and step.owner is self.pacer.turns else None

    def scope_in(self, outer: Try | None, name: str) -> Scope:
        if outer is None:
            return self.pacer.top
        if outer.state == "cut_short":
            raise self._suspended()
        if outer.state == "out_of_time" or (outer.state == "abandoned" and outer.may_wait):
            why = "had run out of time" if outer.state == "out_of_time" else "was given up"
            raise GraphError("run_ended", f"{name!r} came after its step {why}.")
        with self.pacer.lock:
            if outer.scope is None:
                outer.scope = Scope(outer.past, outer.path, outer.lane, outer.seen, outer.may_wait)
            return outer.scope

    def result_at_once(self, name: str, type: Any, lane: Lane) -> Any:
        """That of a finished step which needs no driving, or else `UNSET`."""
        entry = self._journal.entries.get(name)
        if entry is None or entry.outcome != "done" or entry.kind != "step" or entry.is_resolved:
            return UNSET
        with self.pacer.lock:
            if self.enclosing() or not self.pacer.takes_at_once(name, entry.order, lane):
                return UNSET
            self._names[name] = ()
        payload = self.source.read(entry.position, entry.digest)
        return decode_value(payload, type, f"the result of step {name!r}")

    def take_turn(
        self, name: str, kind: Kind, lane: Lane, play: Callable[[Scope, RunTurn], Operation]
    ) -> Operation:
        """What steps and waits share. `play` goes on once the turn has come."""
        outer, pacer, turn = self.enclosing(), self.pacer, None
        name = name if outer is None else self.full_name(outer, name)
        scope = pacer.top if outer is None else self.scope_in(outer, name)
        try:
            turn = self._ask(scope, name, kind, lane)
            if turn.move not in ("take", "run"):
                yield from pacer.wait(turn, scope)
            turn.has_resumed = True
            return (yield from play(scope, turn))
        except asyncio.CancelledError:
            if turn is not None and turn.error is None:
                yield from pacer.give_up(scope, turn)
            raise
        except (Suspended, GraphError) as error:
            is_refusal = self.progress.is_stopped or (scope.may_wait and self.progress.is_over)
            is_refusal = is_refusal and not (turn and turn.error)
            if outer is not None and (is_refusal or isinstance(error, Suspended)):
                outer.state = "cut_short"
            raise
        finally:
            if turn is not None:
                pacer.finish(turn)

    def step(
        self,
        name: str,
        function: Callable[..., object],
        args: tuple[object, ...],
        options: StepOptions,
        lane: Lane,
    ) -> Operation:
        return self.take_turn(name, "step", lane, partial(self._step, function, args, options))

    def recorded(self, scope: Scope, turn: RunTurn) -> Recorded | None:
        """How the turn ended in an earlier attempt or try."""
        known = scope.past.outcomes.get(turn.order)
        return turn.entry and (known or read_journal(turn.entry, self.source.read))

    def cancelled(self, scope: Scope, turn: RunTurn) -> Cancelled:
        error = Cancelled(f"the run of {self.whose[0]!r} was cancelled at {turn.name!r}")
        self.pacer.fail(scope, turn, error, stands=True)
        return error

    def setting_aside(self, name: str, recorded: Recorded, error: GraphError) -> Append:
        why = encode_value(f"{error.__cause__ or error}"[:_WHY_CHARS], "why it does not fit")
        event = ev.AnswerSetAside(*self.whose, name, recorded.position, digest_of(why))
        return Append(event, why)

    def _ask(self, scope: Scope, name: str, kind: Kind, lane: Lane) -> RunTurn:
        journal = scope.past.journal
        known = journal.entries.get(name) or (
            name not in journal.begun and journal.open_waits.get(name)
        )
        if known and known.kind != kind:
            raise GraphError(
                "step_conflict",
                f"{self.whose[0]!r} has {KINDS[known.kind]} named {name!r} in the log, and "
                f"now uses that name for {KINDS[kind]}. Give it another name.",
            )
        with self.pacer.lock:
            if name in self._names and not self.progress.is_over:
                raise GraphError(
                    "duplicate_step",
                    f"{self.whose[0]!r} has already used the name {name!r} in this attempt. "
                    "Put the turn or the call's id in the name.",
                )
            self._names[name] = scope.within
            turn = self.pacer.ask(scope, name, lane)
            if kind == "message" and name not in journal.given_up:
                self.pacer.turns.unreceived[name] = self.pacer.patience.origin(scope, turn)
            return turn

    def _step(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        options: StepOptions,
        scope: Scope,
        turn: RunTurn,
    ) -> Operation:
        name, cause, stands = turn.name, None, False
        if turn.entry is None or (recorded := self.recorded(scope, turn)) is None:
            recorded, cause, stands = yield from self._tries(function, args, options, scope, turn)
        if recorded.outcome == "done":
            try:
                return decode_value(recorded.payload, options.type, f"the result of step {name!r}")
            except GraphError as error:
                if turn.entry and turn.entry.is_resolved and error.reason == "wrong_type":
                    self._reopen_resolved(name, recorded, error)
                raise
        if recorded.payload is None:
            raise self.cancelled(scope, turn)
        error = failure_from(name, recorded)
        error.outcome_unknown = recorded.outcome_unknown or name in scope.past.around_unknown
        if turn.move == "take":
            self.pacer.fail(scope, turn, error, stands)
        raise error from cause

    def _tries(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        options: StepOptions,
        scope: Scope,
        turn: RunTurn,
    ) -> Generator[Reply | Call, Any, tuple[Recorded, BaseException | None, bool]]:
        """Gives the last outcome once it is the turn's, the error behind it, and if it stands."""
        name, pacer, outer, past = turn.name, self.pacer, self.enclosing(), scope.past
        begun, now = past.journal.begun.get(name), pacer.patience.clock.now
        delay = math.inf if name in past.journal.open_waits else None
        may_wait, unknown = options.may_wait and scope.may_wait, past.around_unknown
        for tries in itertools.count(begun.tries + 1 if begun else 1):
            permit = StepPermit(pacer.channel, turn, options.limits)
            try:
                origin = yield from self._admit(scope, turn, past, options, delay, permit)
                if isinstance(origin, Recorded):
                    return origin, None, True
                step = Try(pacer.turns, name, turn.lane, turn.seen, outer, past, may_wait)
                # Should a stop cut it short, the log learns of it.
                turn.origin, started = origin, now()
                abandon = partial(self._abandon, scope, turn, step)
                call = Call(function, args, options.timeout, step, abandon)
                value, error = yield from self._call(call)
            finally:
                if permit.number is not None:
                    permit.give_back()
            took, inner = round(now() - started, 6), step.scope
            standing = inner and step.state != "cut_short" and pacer.close(inner, error)
            if step.state == "cut_short" or (inner and inner.may_wait and self.progress.ending):
                self._leave_unstored(step)
                yield from self._suspend(scope, turn)
            stands, delay = False, None
            if error is not None:
                recorded = failure_of_try(error, options.is_confirm, standing or None)
            else:
                try:
                    what = f"the result of step {name!r}"
                    recorded = Recorded("step", "done", encode_value(value, what, options.type))
                except Exception as refusal:
                    recorded, error, stands = refused_value(refusal), refusal, options.is_confirm
            if error is not None:
                holds_unknown = inner and inner.choices.has_unknown_outcome
                (unknown.add if holds_unknown else unknown.discard)(name)
                if step.state != "abandoned" and not holds_unknown:
                    delay = _next_delay(recorded, options.retry, tries)
                if inner and delay is not None:
                    yield from self._drain(name)
            ended = ev.StepEnded3(
                *self.whose,
                name,
                digest_of(recorded.payload),
                amounts_of(step.spent) if step.spent else (),
                error is not None,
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
            end = Append(ended, recorded.payload, delay)
            if step.state == "abandoned":  # The agent does not get this outcome.
                yield reply_to(pacer.channel, end)
                return recorded, error, stands
            if (yield from pacer.outcome(scope, turn, end)) or delay is None:
                if error is None:
                    self._finished.add(name)
                elif delay is not None:  # The store found an unknown outcome within it.
                    unknown.add(name)
                return recorded, error, stands
            if inner is not None:  # The next try retraces them, as the log now has them.
                past = Past(*(yield reply_to(pacer.channel, requests.ReadSteps(name))))
                if past.has_open_step_within(name):
                    yield from self._suspend(scope, turn)
        raise AssertionError

    def _admit(
        self,
        scope: Scope,
        turn: RunTurn,
        past: Past,
        options: StepOptions,
        delay: float | None,
        permit: StepPermit,
    ) -> Generator[Reply, Any, ev.Origin | Recorded]:
        """Wait until a try may start, and give its origin. Or else the step is cancelled."""
        name, pacer, task = turn.name, self.pacer, self.source.parts
        # A step that is under way goes on, and so does what makes up for another failure.
        may_cancel = scope.may_wait and (*scope.within, name) not in past.marks
        may_cancel = may_cancel and sys.exception() in (None, self.progress.error_outside)
        verdict = "cancel" if delay and may_cancel and self._journal.cancel else None
        while True:
            if verdict == "cancel":
                raised = ev.CancelRaised(
                    *self.whose, name, "step", pacer.patience.origin(scope, turn)
                )
                if recorded := (yield from pacer.outcome(scope, turn, Append(raised))):
                    return recorded
            if delay:
                may_suspend, delay = scope.may_wait and delay > _DELAY_IN_PLACE, None
                yield from pacer.outcome(scope, turn, requests.Watch(name), may_suspend=may_suspend)
            if (stored := pacer.give_up_stored) is not None and not stored.done():
                yield stored
            is_free = not options.limits or (yield from permit.take(may_cancel))
            origin = pacer.patience.origin(scope, turn)
            # A run with a copy of its content cannot see a budget or a cancellation come.
            if (
                is_free
                and isinstance(task, Task)
                and not (options.is_confirm or task.must_ask_first())
            ):
                return origin
            begun = ev.StepBegun3(*self.whose, name, origin, options.is_confirm)
            if (verdict := (yield reply_to(pacer.channel, BeginStep(begun, may_cancel)))) is True:
                if is_free:
                    return origin
                may_cancel = False
            if not verdict:
                yield from self._suspend(scope, turn)

    def _call(self, call: Call) -> Generator[Call, Any, tuple[object, BaseException | None]]:
        step, progress, before = call.step, self.progress, current_try.get()
        value, error = None, None
        if progress.is_stopped:
            raise progress.refusal(repr(step.name))
        current_try.set(step)
        with self.pacer.lock:
            self.running.add(step)
        try:
            value = yield call
        except Misuse as misuse:
            raise misuse.error from None
        except BaseException as raised:
            if isinstance(raised, Exception) or (step.state == "awaited" and _is_own(raised)):
                error = raised
            elif step.state != "cut_short":
                self._leave_unstored(step)
                raise
        finally:
            current_try.set(before)
            with self.pacer.lock:
                self.running.remove(step)
            if step.text is not None:
                step.text.flush()
        if progress.is_stopped and (error is not None or progress.may_have_seen_stop):
            self._leave_unstored(step)
            raise progress.refusal(f"step {step.name!r}") from error
        if step.state == "abandoned" and step.may_wait:  # It was cut off, so that is no outcome.
            raise asyncio.CancelledError
        return value, error

    def _leave_unstored(self, step: Try) -> None:
        if step.spent:
            spent = ev.Spent(*self.whose, next(self.progress.event_ids), amounts_of(step.spent))
            self.pacer.channel.send(Append(spent))

    def _drain(self, name: str) -> Generator[Reply, Any, None]:
        """Wait for the steps that a try has left running, and free their names for the next."""
        self.pacer.when_idle(name, partial((idle := new_reply()).set_result, None))
        yield idle
        with self.pacer.lock:
            self._names = {each: path for each, path in self._names.items() if name not in path}

    def _abandon(self, scope: Scope, turn: RunTurn, step: Try) -> Generator[Reply, Any, None]:
        if step.state == "awaited":
            step.state = "abandoned"
        if step.scope is not None and step.may_wait:  # Or its thread would go on waiting.
            self.pacer.end_scope(step.scope)
        current_try.set(step.outer)
        return self.pacer.give_up(scope, turn, goes_on=True)

    def _suspend(self, scope: Scope, turn: RunTurn) -> Generator[Reply, Any, None]:
        """The step goes on only in a later attempt, so this raises."""
        if scope.may_wait:
            self.pacer.park(turn)
            yield from self.pacer.wait(turn)
        raise self._suspended()

    def _suspended(self) -> Suspended:
        return Suspended(f"the run of {self.whose[0]!r} waits, and is called again later")

    def _reopen_resolved(self, name: str, recorded: Recorded, error: GraphError) -> None:
        """It does not fit. If nothing has followed from it, a person must say again."""
        ran = [each for each in self._journal.entries.values() if not each.is_resolved]
        if all(each.order < recorded.order for each in (*ran, *self._journal.open_waits.values())):
            self.pacer.channel.send(self.setting_aside(name, recorded, error))
            # The store then sees that a confirm step is open.
            raise self.pacer.unwind(ev.AttemptSuspended(*self.whose, ())) from None

    def full_name(self, outer: Try | None, name: str) -> str:
        if outer is None:
            return name
        # Format 2 kept an inner step under its own name alone.
        journal, scoped = self._journal, f"{outer.name}/{name}"
        known = journal.entries.get(name) or journal.retriable.get(name)
        known = journal.begun.get(name) if known is None else known.kind == "step" and known
        # One that has run again since has kept that name.
        is_older = known and (known.origin.asker == "unknown" or outer.name in known.origin.within)
        return name if is_older and scoped not in journal.entries else scoped


def _is_own(error: BaseException) -> bool:
    """Whether it is a cancellation from within the step, as from awaiting a cancelled task."""
    lane = current_lane()
    is_cancelled = not isinstance(lane, int) and lane.cancelling()
    return isinstance(error, asyncio.CancelledError) and not is_cancelled


def _next_delay(failure: Recorded, policy: ev.RetryPolicy | None, tries: int) -> float | None:
    """The seconds until the next try, or None if this one was the last."""
    if policy is None or failure.fatal or failure.outcome_unknown or tries >= policy.attempts:
        return None
    return policy.delay_after(tries - 1) if failure.retry_after is None else failure.retry_after


def amounts_of(amounts: Mapping[str, float]) -> tuple[ev.Amount, ...]:
    return tuple([ev.Amount(name, float(value)) for name, value in amounts.items()])
