"""What the events of a run's history do: its steps, its waits, and what it chose about them."""

import msgspec

from ...eventlog import events as ev
from . import cancelling, journal, messages, streams
from .apply_runs import add_spending, drop_retry_delay, judge_budget
from .dependencies import refresh
from .graph import GraphState
from .nodes import Begun, Claim, Entry, Journal, Node, Wait


def step_begun(state: GraphState, event: ev.StepBegun, position: int) -> None:
    done, name = state.journal(event.work_id), event.name
    if event.confirm:
        done.open_steps[name] = None
        streams.keep(state, event.work_id, None)
    if event.origin is not None and (event.confirm or name not in done.begun):
        _begin(done, name, event.origin, done.next_order() if event.confirm else 0)


def step_ended(state: GraphState, event: ev.StepEnded, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    done, name, origin = state.journal(event.work_id), event.name, event.origin
    if event.spent:
        add_spending(state, node, event.spent)
    if (last_rearm := claim.last_rearm) is not None:
        # Retries count failures in a row. Format 2's counted all.
        failures = last_rearm.failures if event.failed or origin is None else 0
        if (last_rearm.failures, last_rearm.losses) != (failures, 0):
            claim.last_rearm = msgspec.structs.replace(last_rearm, failures=failures, losses=0)
    if state.streams:
        streams.keep(state, node.work_id, None)
        (streams.retract if event.failed else streams.keep)(state, node.work_id, name)
    origin = origin or _unknown_origin(state, claim)
    if event.next_try is not None:
        _await_next_try(state, node, event, origin, position)
        return
    entry = Entry(
        "step",
        "failed" if event.failed else "done",
        position,
        event.payload,
        done.next_order(),
        origin,
        event.fatal,
        event.retry_after,
        event.keys,
        event.outcome_unknown,
    )
    _end_step(done, name, entry)
    if event.stands:
        _stand(done, name)


def step_resolved(state: GraphState, event: ev.StepResolved, position: int) -> None:
    node, claim = state.claimed(event.work_id)
    done, outcome = state.journal(event.work_id), "failed" if event.failed else "done"
    known = done.begun.get(event.name) or done.retriable.get(event.name)
    origin = known.origin if known else ev.Origin()
    order = done.next_order()
    entry = Entry("step", outcome, position, event.payload, order, origin, is_resolved=True)
    _end_step(done, event.name, entry)
    if not done.open_steps:
        claim.advance("confirm")
    refresh(state, [node])


def wait_opened(state: GraphState, event: ev.WaitOpened, position: int) -> None:
    wait = Wait(
        event.work_id,
        event.name,
        event.kind,
        state.journal(event.work_id).next_order(),
        event.origin or _unknown_origin(state, state.claimed(event.work_id)[1]),
        position,
        state.time,
        event.deadline,
        event.payload,
        event.children,
        event.schema,
        topic=event.topic,
    )
    if event.kind == "message":
        mail = messages.mail_of(state)
        mail.receivers[event.work_id], mail.work_of_wait[position] = None, event.work_id
    streams.keep(state, event.work_id, None)
    state.askers[event.work_id] = None
    state.journals[event.work_id].begun.pop(event.name, None)  # Edited code may reuse the name.
    reached: list[Node] = []
    journal.open_wait(state, wait, reached)
    refresh(state, reached)


def schema_added(state: GraphState, event: ev.SchemaAdded, position: int) -> None:
    state.journal(event.work_id).schema = ev.Shared(position, event.payload)


def answered(state: GraphState, event: ev.Answered, position: int) -> None:
    done, entry = state.journal(event.work_id), Entry("answer", "done", position, event.payload)
    if event.name in done.open_waits:
        _end_wait(state, done.open_waits[event.name], entry)
    else:
        done.early_answers[event.name] = entry


def received(state: GraphState, event: ev.Received, position: int) -> None:
    messages.mail_of(state).places[position] = event.place
    wait = state.journals[event.work_id].open_waits[event.name]
    _end_wait(state, wait, Entry("message", "done", position, event.payload))


def became_due(state: GraphState, event: ev.BecameDue, position: int) -> None:
    if event.name is None:
        refresh(state, [state.nodes[event.work_id]])
        return
    wait = state.journals[event.work_id].open_waits[event.name]
    outcome = "done" if wait.kind == "sleep" else "timed_out"
    _end_wait(state, wait, Entry(wait.kind, outcome, position))


def gave_up(state: GraphState, event: ev.GaveUp, position: int) -> None:
    done = state.journal(event.work_id)
    done.given_up[event.name] = done.next_order(), event
    messages.give_back(state, done.entries.get(event.name))
    _close_steps_within(done, event.name)
    streams.retract(state, event.work_id, event.name)


def failure_stands(state: GraphState, event: ev.FailureStands, position: int) -> None:
    done = state.journals[event.work_id]
    if event.name in done.retriable:
        rows = [*done.entries.items(), (event.name, done.retriable.pop(event.name))]
        done.entries = dict(sorted(rows, key=lambda row: row[1].order))
        done.begun.pop(event.name, None)
    _stand(done, event.name)


def patched(state: GraphState, event: ev.Patched, position: int) -> None:
    done = state.journal(event.work_id)
    done.patches[event.name] = done.next_order(), event.from_call


def answer_set_aside(state: GraphState, event: ev.AnswerSetAside, position: int) -> None:
    done = state.journals[event.work_id]
    entry = done.entries.pop(event.name)
    if entry.is_resolved:
        done.open_steps[event.name] = None
        _begin(done, event.name, entry.origin, entry.order)
    elif (wait := entry.wait) is not None:
        rejected, state.askers[event.work_id] = (position, event.payload), None
        done.open_waits[event.name] = msgspec.structs.replace(wait, rejected=rejected)


def cancel_requested(state: GraphState, event: ev.CancelRequested, position: int) -> None:
    node = state.nodes[event.work_id]
    state.journal(node.work_id).cancel = event, position
    if (claim := node.claim) is not None:
        drop_retry_delay(claim)
        if claim.allows("resume"):
            claim.advance("resume")
    judge_budget(state)
    refresh(state, [node])


def cancel_raised(state: GraphState, event: ev.CancelRaised, position: int) -> None:
    done, name = state.journals[event.work_id], event.name
    entry = Entry(event.kind, "failed", position, None, done.next_order(), event.origin)
    entry, wait = cancelling.mark(done, name, entry, position), done.open_waits.pop(name, None)
    _end_step(
        done, name, entry if name in done.begun else msgspec.structs.replace(entry, wait=wait)
    )
    refresh(state, [state.nodes[event.work_id]])


def _unknown_origin(state: GraphState, claim: Claim) -> ev.Origin:
    """Format 2 tells only by when it had happened."""
    return ev.Origin((), "unknown", state.time - claim.begun_time)


def _begin(done: Journal, name: str, origin: ev.Origin, order: int) -> None:
    known = done.begun.get(name)
    done.begun[name] = Begun(order, origin, known.tries if known else 0)
    done.retriable.pop(name, None)


def _end_step(done: Journal, name: str, entry: Entry) -> None:
    done.entries[name] = entry
    if done.begun or done.retriable or done.open_steps:
        for table in (done.begun, done.retriable, done.open_steps):
            table.pop(name, None)
        if entry.outcome == "done":
            _close_steps_within(done, name)


def _await_next_try(
    state: GraphState, node: Node, event: ev.StepEnded, origin: ev.Origin, position: int
) -> None:
    done, name = state.journals[node.work_id], event.name
    order = done.next_order()
    done.begun[name] = Begun(order, origin, event.tries)
    done.retriable.pop(name, None)
    done.open_steps.pop(name, None)
    journal.forget_failures(state, node, [], within=name)
    if event.next_try is not None and event.next_try > state.time:
        done.open_waits[name] = Wait(
            node.work_id, name, "sleep", order, origin, position, state.time, event.next_try
        )


def _stand(done: Journal, name: str) -> None:
    done.standing.add(name)
    _close_steps_within(done, name)


def _close_steps_within(done: Journal, name: str) -> None:
    """The step never runs again, so nobody need find out how those within it ended."""
    for each in list(done.open_steps):
        if each == name or (each in done.begun and name in done.begun[each].origin.within):
            del done.open_steps[each]


def _end_wait(state: GraphState, wait: Wait, entry: Entry) -> None:
    reached: list[Node] = []
    journal.end_wait(state, wait, entry, reached)
    refresh(state, reached)
