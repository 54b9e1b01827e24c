"""The rules of waits, sleeps and calls. Each is an operation, as a step is."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import msgspec

from ...eventlog import payloads
from ...eventlog.errors import GraphError
from ...eventlog.events import WaitOpened3
from ...eventlog.limits import Duration, check_id, check_optional_id, check_seconds, invalid
from ...eventlog.payloads import decode_value, digest_of, in_key_order
from ...projections.content.failures import decode_failure
from ...projections.content.journal import Recorded
from ...projections.state.nodes import Wait
from ..protocol.commands import OpenWait
from ..protocol.run_messages import Watch
from ..protocol.work import Work, encode_work_list
from .counting import next_name
from .drivers import Operation
from .history import Change, Lane, RunTurn
from .steps import KINDS, Steps
from .turns import Scope

_TIMER_IN_PLACE = 5.0


def answer(
    steps: Steps, name: str, ask: object, timeout: Duration | None, type: Any, lane: Lane
) -> Operation:
    name = check_id(name, "the wait's name")
    seconds, schema = _limit_and_schema(name, timeout, type)
    question = payloads.encode_value(ask, f"the question {name!r}")
    opened = WaitOpened3(*steps.whose, name, "answer", None, digest_of(question))
    return wait(steps, OpenWait(opened, question, seconds, schema), type, lane)


def receive(
    steps: Steps, topic: str | None, timeout: Duration | None, type: Any, lane: Lane
) -> Operation:
    topic = check_optional_id(topic, "the topic")
    stem = "receive" if topic is None else f"receive:{topic}"
    seconds, schema = _limit_and_schema(stem, timeout, type)
    opened = WaitOpened3(*steps.whose, next_name(steps, stem), "message", topic=topic)
    return wait(steps, OpenWait(opened, None, seconds, schema), type, lane)


def sleep(steps: Steps, name: str, seconds: Duration, lane: Lane) -> Operation:
    name = check_id(name, "the sleep's name")
    length = check_seconds(seconds, f"the length of {name!r}")
    return wait(steps, OpenWait(WaitOpened3(*steps.whose, name, "sleep"), None, length), None, lane)


def call(steps: Steps, name: str, work: Work | Sequence[Work], lane: Lane) -> Operation:
    name = check_id(name, "the call's name")
    works: list[object] = list(work) if isinstance(work, list | tuple) else [work]
    if not all(isinstance(each, Work) for each in works):
        raise invalid(f"the work of call {name!r}", work, "a Work, or a list of them")
    children, contents = encode_work_list(cast("list[Work]", works))
    opened = WaitOpened3(*steps.whose, name, "call")
    request = OpenWait(opened, children=children, payloads=contents)
    outputs: dict[str, Any] = (yield from wait(steps, request, None, lane)) or {}
    # The first plan stands, so the one child may have had another id. A skipped one has no output.
    return next(iter(outputs.values()), None) if isinstance(work, Work) else outputs


def wait(steps: Steps, request: OpenWait, type: Any, lane: Lane) -> Operation:
    """Gives an answer as `type`, or a call's outputs. It may unwind the run instead."""
    name, kind = request.event.name, request.event.kind
    if (step := steps.enclosing()) is not None and not step.may_wait:
        while step.outer is not None and not step.outer.may_wait:
            step = step.outer
        raise GraphError(
            "wait_inside_step",
            f"{name!r} is {KINDS[kind]} inside step {step.name!r}, which it would cut short. "
            "Wait before the step and pass the value in, or give the step may_wait=True.",
        )
    return steps.take_turn(name, kind, lane, partial(_take, steps, request, type))


def _limit_and_schema(
    name: str, timeout: Duration | None, type: Any
) -> tuple[float | None, bytes | None]:
    seconds = None if timeout is None else check_seconds(timeout, f"the timeout of {name!r}")
    payloads.check_type(type, f"the answer to {name!r}")
    schema = payloads.json_schema(type)
    return seconds, None if schema is None else msgspec.json.encode(schema)


def _take(steps: Steps, request: OpenWait, type: Any, scope: Scope, turn: RunTurn) -> Operation:
    name, pacer = turn.name, steps.pacer
    recorded = steps.recorded(scope, turn)
    outcome = partial(
        pacer.outcome, scope, turn, may_suspend=_may_suspend(steps, scope, turn, request)
    )
    if recorded is None:
        origin = pacer.patience.origin(scope, turn)
        event = msgspec.structs.replace(request.event, name=name, origin=origin)
        opening = msgspec.structs.replace(request, event=event)
        recorded = yield from outcome(opening, Watch(name))
    while recorded is not None and recorded.outcome == "done":
        opened = _check_question(steps, scope, name, request, recorded)
        try:
            read, what = partial(decode_value, recorded.payload), f"the answer to {name!r}"
            value = read(type, what)
            if recorded.order > scope.past.acted_until:
                payloads.check_steady(read, type, what)
        except GraphError as error:
            # One that the run has acted on fitted another type, and cannot be taken back.
            schema = opened and opened.schema and opened.schema.digest
            was_taken = opened is not None and recorded.order <= scope.past.acted_until
            was_taken = was_taken and schema != digest_of(request.schema)
            # What a fake run was given is in no log.
            if error.reason != "wrong_type" or was_taken or not recorded.position:
                raise
            set_aside = steps.setting_aside(name, recorded, error)
        else:
            pacer.turns.unreceived.pop(name, None)
            return value
        recorded = yield from outcome(set_aside, Watch(name))
    if recorded is None:
        raise steps.progress.refusal(repr(name))
    pacer.turns.unreceived.pop(name, None)
    if recorded.outcome == "timed_out":
        raise TimeoutError(f"{name!r} was not answered in time")
    if recorded.payload is None:
        raise steps.cancelled(scope, turn)
    failure = decode_failure(recorded.payload)
    pacer.fail(scope, turn, error := GraphError("child_failed", failure.message or failure), False)
    raise error


def _may_suspend(steps: Steps, scope: Scope, turn: RunTurn, request: OpenWait) -> bool:
    """An asyncio timer ends with its attempt. So a short one keeps that open, and fires."""
    if turn.task is None or turn.entry is not None:
        return True
    with steps.pacer.lock:
        left = steps.pacer.patience.time_left(turn.task, [each.limit for each in steps.running])
    if left is None or left <= _TIMER_IN_PLACE:
        return left is None
    ends_first = request.seconds is not None and request.seconds < left
    if ends_first or turn.name in scope.past.journal.open_waits:
        return True
    raise GraphError(
        "timer_around_wait",
        f"{turn.name!r} is inside an asyncio.timeout or wait_for, which cannot outlast a run that "
        "waits. Give the wait timeout= instead, or race it with run.aio.sleep.",
    )


def _check_question(
    steps: Steps, scope: Scope, name: str, request: OpenWait, recorded: Recorded
) -> Wait | None:
    """A new answer must be to what the agent now asks. Gives the wait, if it was opened earlier."""
    journal = scope.past.journal
    entry = journal.entries.get(name)
    opened = journal.open_waits.get(name) if entry is None else entry.wait
    if (
        opened is not None
        and opened.position < recorded.position
        and recorded.order > max(scope.past.acted_until, journal.accepted_until)
        and opened.digest != digest_of(request.ask)
    ):
        now = then = in_key_order(request.ask)  # The order of keys is no difference.
        if opened.origin.asker == "unknown":  # Format 2 kept a time without the name of its zone.
            then = re.sub(rb'(?<=[0-9Z])\[[\w/+-]+\]"', b'"', now)
        if in_key_order(steps.source.read(opened.position, opened.digest)) not in (now, then):
            raise steps.pacer.change_path(Change("other_question", name), request.ask)
    return opened
