"""The rules of steps and waits. The blocking and the awaitable forms both drive these.

Each operation is a generator. It yields a `Reply` to wait for, or a `Call` to make, and is sent the
result or thrown the error.
"""

import asyncio
import math
import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import UNSET

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.limits import check_id
from ...eventlog.payloads import decode_value, digest_of, encode_value, in_key_order
from ...projections.content.failures import decode_failure
from ...projections.content.journal import Kind, Recorded
from ...projections.state.nodes import Wait
from ..protocol import run_messages as requests
from ..protocol.commands import OpenWait, Record
from .errors import Suspended
from .history import Change, Lane, Turn
from .step_outcomes import StepOptions, failure_from
from .tries import Operation, Tries, Try
from .turns import Scope

_KINDS = {"step": "a step", "answer": "a wait", "sleep": "a sleep", "call": "a call"}
_WHY_CHARS = 2000


class Steps:
    """One attempt's steps. As a container, it holds the names of the work's finished steps."""

    def __init__(self, tries: Tries) -> None:
        self.tries = tries
        self._pacer = tries.pacer
        self._content = tries.content
        self._journal = tries.pacer.past.journal
        self.whose = tries.pacer.whose
        self._patched: dict[str, int] = {}

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        outer = self.tries.enclosing()
        name = self._full_name(outer, name)
        journal = self._journal if outer is None else outer.past.journal
        if name in journal.given_up:
            return False
        entry = journal.entries.get(name)
        if entry is None or (entry.kind, entry.outcome) != ("step", "done"):
            return name in self.tries.finished
        with self._pacer.lock:
            self._scope_in(outer, name).history.pass_by(name)
        return True

    def result_at_once(self, name: str, type: Any, lane: Lane) -> Any:
        """That of a finished step which needs no driving, or else `UNSET`."""
        entry = self._journal.entries.get(name)
        if entry is None or entry.outcome != "done" or entry.kind != "step" or entry.is_resolved:
            return UNSET
        if self.tries.enclosing() or not self._pacer.takes_at_once(name, entry, lane):
            return UNSET
        payload = self._content.recorded(entry).payload
        return decode_value(payload, type, f"the result of step {name!r}")

    def step(
        self,
        name: str,
        function: Callable[..., object],
        args: tuple[object, ...],
        options: StepOptions,
        lane: Lane,
    ) -> Operation:
        outer, pacer, cause = self.tries.enclosing(), self._pacer, None
        name = self._full_name(outer, name)
        scope = self._scope_in(outer, name)
        if outer is not None and pacer.progress.is_stopped:
            outer.is_cut_short = True
        turn = self._ask(scope, name, "step", lane)
        try:
            if turn.move != "take":
                yield from pacer.wait(turn, scope)
            turn.has_resumed = True
            if turn.entry is None:
                recorded, cause = yield from self.tries.run(scope, turn, function, args, options)
            else:
                recorded = scope.past.outcomes.get(turn.order) or self._content.recorded(turn.entry)
                if turn.entry.is_resolved and recorded.outcome == "done":
                    self._check_resolved(name, recorded, options.type)
        except asyncio.CancelledError:
            yield from pacer.give_up(scope, turn)
            raise
        except Suspended:
            if outer is not None:
                outer.is_cut_short = True
            raise
        except GraphError:
            if outer is not None and pacer.progress.is_stopped:
                outer.is_cut_short = True
            raise
        finally:
            pacer.finish(scope, turn)
        if recorded.outcome == "done":
            return decode_value(recorded.payload, options.type, f"the result of step {name!r}")
        error = failure_from(name, recorded)
        is_unknown = recorded.outcome_unknown or name in scope.past.around_unknown
        error.outcome_unknown = is_unknown
        if turn.move == "take":
            stands = name in scope.past.journal.standing or name in self.tries.standing
            pacer.fail(scope, turn, error, stands, is_unknown)
        raise error from cause

    def wait(self, request: OpenWait, type: Any, lane: Lane) -> Operation:
        """Gives an answer as `type`, or a call's outputs. It may unwind the run instead."""
        name, kind, pacer, top = (
            request.event.name,
            request.event.kind,
            self._pacer,
            self._pacer.top,
        )
        if (step := self.tries.enclosing()) is not None:
            raise GraphError(
                "wait_inside_step",
                f"{name!r} is {_KINDS[kind]} inside step {step.name!r}, which it would cut short. "
                "Wait before the step, and pass the value in.",
            )
        turn = self._ask(top, name, kind, lane)
        try:
            yield from pacer.wait(turn, top)
            if turn.entry is None:
                event = msgspec.structs.replace(request.event, origin=pacer.origin(top, turn))
                opening = msgspec.structs.replace(request, event=event)
                recorded = yield from pacer.outcome(turn, opening, requests.Watch(name))
            else:
                recorded = self._content.recorded(turn.entry)
            while kind != "call" and recorded.outcome == "done":
                value, set_aside = self._take_answer(request, recorded, type)
                if set_aside is None:
                    return value
                recorded = yield from pacer.outcome(turn, set_aside, requests.Watch(name))
        except asyncio.CancelledError:
            yield from pacer.give_up(top, turn)
            raise
        finally:
            pacer.finish(top, turn)
        if recorded.outcome == "done":
            return decode_value(recorded.payload)
        if recorded.outcome == "timed_out":
            raise TimeoutError(f"{name!r} was not answered in time")
        failure = decode_failure(recorded.payload)
        error = GraphError("child_failed", failure.message or failure)
        pacer.fail(top, turn, error, name in self._journal.standing, is_unknown=False)
        raise error

    def patched(self, name: str) -> bool:
        outer, pacer = self.tries.enclosing(), self._pacer
        name = self._full_name(outer, check_id(name, "the patch's name"))
        scope = self._scope_in(outer, name)
        with pacer.lock:
            call = scope.patches[name] = scope.patches.get(name, 0) + 1
            if (known := scope.past.journal.patches.get(name)) is not None:
                return call >= known[1]
            if name not in self._patched and scope.history.head is None:
                self._patched[name] = call
                if pacer.ending is None:
                    pacer.channel.send(Record(ev.Patched(*self.whose, name, call)))
            return call >= self._patched.get(name, math.inf)

    def _take_answer(
        self, request: OpenWait, recorded: Recorded, type: Any
    ) -> tuple[Any, Record | None]:
        """Its value or, if it does not fit, the request that opens its question again."""
        name, journal = request.event.name, self._journal
        entry = journal.entries.get(name)
        wait = journal.open_waits.get(name) if entry is None else entry.wait
        is_new = recorded.order > self._pacer.past.acted_until
        was_asked = request.event.kind == "answer" and wait and wait.position < recorded.position
        is_accepted = recorded.order <= journal.accepted_until
        if wait and was_asked and is_new and not is_accepted and not self._asks(wait, request.ask):
            raise self._pacer.change_path(Change("other_question", name), request.ask)
        try:
            return decode_value(recorded.payload, type, f"the answer to {name!r}"), None
        except GraphError as error:
            # One that the run has acted on fitted another type, and cannot be taken back.
            schema = wait and wait.schema and wait.schema.digest
            was_taken = wait is not None and not is_new and schema != digest_of(request.schema)
            if error.reason != "wrong_type" or was_taken or self.tries.is_fake:
                raise
            return None, self._setting_aside(name, recorded, error)

    def _check_resolved(self, name: str, recorded: Recorded, type: Any) -> None:
        """If it does not fit, and nothing has followed from it, a person must say again."""
        try:
            decode_value(recorded.payload, type, f"the result of step {name!r}")
        except GraphError as error:
            ran = [each for each in self._journal.entries.values() if not each.is_resolved]
            later = *ran, *self._journal.open_waits.values()
            if error.reason == "wrong_type" and all(each.order < recorded.order for each in later):
                self._pacer.channel.send(self._setting_aside(name, recorded, error))
                raise self._pacer.interrupt() from None

    def _setting_aside(self, name: str, recorded: Recorded, error: GraphError) -> Record:
        why = encode_value(f"{error.__cause__ or error}"[:_WHY_CHARS], "why it does not fit")
        event = ev.AnswerSetAside(*self.whose, name, recorded.position, digest_of(why))
        return Record(event, why)

    def _asks(self, wait: Wait, ask: bytes | None) -> bool:
        """Whether people saw that question. The order of keys is no difference."""
        if wait.digest == digest_of(ask):
            return True
        now = in_key_order(ask)
        if wait.origin.asker == "unknown":  # Format 2 kept a time without the name of its zone.
            now = re.sub(rb'(?<=[0-9Z])\[[\w/+-]+\]"', b'"', now)
        return in_key_order(self._content.asked(wait)) in (now, in_key_order(ask))

    def _full_name(self, outer: Try | None, name: str) -> str:
        if outer is None:
            return name
        # Format 2 kept an inner step under its own name alone.
        journal, full_name = self._journal, f"{outer.name}/{name}"
        known = journal.entries.get(name) or journal.retriable.get(name)
        known = journal.begun.get(name) if known is None else known.kind == "step" and known
        # One that has run again since has kept that name.
        is_older = known and (known.origin.asker == "unknown" or outer.name in known.origin.within)
        return name if is_older and full_name not in journal.entries else full_name

    def _scope_in(self, outer: Try | None, name: str) -> Scope:
        if outer is None:
            return self._pacer.top
        if outer.is_cut_short:
            raise self._pacer.suspended()
        if outer.is_out_of_time:
            raise GraphError("run_ended", f"{name!r} came after its step had run out of time.")
        with self._pacer.lock:
            if outer.scope is None:
                outer.scope = Scope(outer.past, (*outer.within, outer.name), outer.lane, outer.seen)
            return outer.scope

    def _ask(self, scope: Scope, name: str, kind: Kind, lane: Lane) -> Turn:
        journal = scope.past.journal
        known = journal.entries.get(name) or (
            name not in journal.begun and journal.open_waits.get(name)
        )
        if known and known.kind != kind:
            raise GraphError(
                "step_conflict",
                f"{self.whose[0]!r} has {_KINDS[known.kind]} named {name!r} in the log, and "
                f"now uses that name for {_KINDS[kind]}. Give it another name.",
            )
        return self._pacer.ask(scope, name, lane)
