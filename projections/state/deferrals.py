"""A graph in users' terms: each item's state, why it waits, and what the index says of a graph."""

from collections.abc import Sequence
from functools import cache
from itertools import compress

import msgspec

from ...eventlog import ids
from ...eventlog.storage import index
from .deadlines import next_deadline
from .dependencies import linked_source
from .graph import GraphState
from .links import children_of, inputs_of
from .nodes import Node
from .phases import (
    BAD,
    BLOCKED,
    CALLING,
    CLAIMED,
    COMPLETED,
    CUT_SHORT,
    DOOMED,
    MEANINGS,
    OPEN,
    PATH_CHANGED,
    PHASES,
    RUNNING,
    STATES,
    STOPPING,
    SUSPENDED,
    WAITING,
    State,
    deferred_reason,
)


class Deferred(msgspec.Struct, frozen=True, gc=False):
    """Why work does not run, and the ids of the work, or the names of the waits, that hold it."""

    reason: str
    waiting_for: tuple[str, ...] = ()


class WorkProgress(msgspec.Struct, frozen=True, gc=False):
    """One row of the readiness view. `each` work has no intent of its own."""

    work_id: str
    state: State
    intent_id: str | None
    run_id: str | None = None
    attempts: int = 0
    deferred: Deferred | None = None
    retry_at: float | None = None


def describe(state: GraphState, node: Node) -> WorkProgress:
    claim = node.claim
    if claim is None:
        if node.is_group:
            return _describe_group(state, node)
        generation = state.generation(node.work_id)
        intent_id = ids.intent_id(state.graph_id, node.work_id, generation)
        deferred = deferral(state, node)
        return WorkProgress(node.work_id, STATES[node.phase], intent_id, None, 0, deferred)
    claimed = claim.event
    if node.phase == COMPLETED:
        return WorkProgress(
            node.work_id, "completed", claimed.intent_id, claimed.run_id, claim.attempt
        )
    shown = (
        "superseded"
        if node.phase == STOPPING and node.status == "superseded"
        else STATES[node.phase]
    )
    retry_at = claim.last_rearm.event.due if claim.last_rearm and node.phase == CLAIMED else None
    deferred = deferral(state, node)
    return WorkProgress(
        node.work_id, shown, claimed.intent_id, claimed.run_id, claim.attempt, deferred, retry_at
    )


def deferral(state: GraphState, node: Node) -> Deferred | None:
    reason = deferred_reason(node.phase, state.closed, state.limited, state.over_budget)
    if reason is None:
        return None
    if node.phase in SUSPENDED:
        journal = state.journals[node.work_id]
        waits = [journal.open_waits[name] for name in journal.awaited]
        if node.phase == CALLING:
            children = [child for wait in waits for child in wait.children]
            return Deferred(reason, _with_outcome(state, children, OPEN))
        kind = {"answer_required": "answer", "message_awaited": "message"}.get(reason, "sleep")
        return Deferred(reason, tuple(wait.name for wait in waits if wait.kind == kind))
    if node.phase == PATH_CHANGED and (change := state.journals[node.work_id].path_change):
        return Deferred(reason, (change[0].recorded,))
    if state.closed or node.phase not in (WAITING, BLOCKED, CUT_SHORT):
        return Deferred(reason)
    names = inputs_of(state, node)
    if node.phase != WAITING:
        return Deferred(reason, _with_outcome(state, names, BAD))
    if node.staleness is not None:
        names = [*names, *children_of(state, node.work_id)]
    settles = node.spec.join == "all_settled" and node.spec.settles_doomed
    waiting_for = _with_outcome(state, names, OPEN, OPEN if settles else DOOMED)
    owner = node.spec.operator
    if owner in state.gated and owner not in waiting_for:
        waiting_for = (*waiting_for, owner)
    return Deferred(reason, waiting_for)


def summarize(state: GraphState) -> int:
    """What the index keeps, so that `graph_ids` and `recover` load no graph."""
    bits = index.EXTENDED
    by_phase = _bits(state.closed, state.limited, state.paused, state.over_budget)
    for phase_bits in compress(by_phase, state.counts):
        bits |= phase_bits
    while state.askers and not _asks_while_running(state, next(reversed(state.askers))):
        state.askers.popitem()
    if state.askers:
        bits |= index.WAITING["answer_required"]
    if state.shared_budget or (state.mail and state.mail.waiting):
        bits |= index.KEEPS_MORE
    if state.wakes.open:
        bits |= index.OPEN_WAKE
    if state.closed:
        bits |= index.CLOSED
    elif not state.paused and (
        state.wakes.open or (state.has_uncovered_facts and not state.wakes.exhausted)
    ):
        bits |= index.WAKE_DUE
    if state.deadlines and not state.paused and (deadline := next_deadline(state)):
        return index.with_due(bits, deadline[0])
    return bits


def _asks_while_running(state: GraphState, work_id: str) -> bool:
    """The rows that format 2's questions left in the index do not say so."""
    return state.nodes[work_id].phase == RUNNING and any(
        wait.origin.asker != "unknown" for wait in state.journals[work_id].questions()
    )


@cache
def _bits(closed: bool, limited: bool, paused: bool, over_budget: bool) -> tuple[int, ...]:
    def bits_of(phase: int) -> int:
        meaning, reason = MEANINGS[phase], deferred_reason(phase, closed, limited, over_budget)
        bits = index.WAITING.get(reason or "", 0)
        if meaning.state == "failed":
            return bits | index.FAILED_WORK
        is_held = (paused and phase not in (RUNNING, STOPPING)) or reason == "graph_closed"
        if meaning.moved_by == "nothing" or is_held:
            return bits
        needs_drive = meaning.moved_by == "drive" and reason != "budget_exhausted"
        return bits | index.UNFINISHED | (index.NEEDS_DRIVE if needs_drive else 0)

    return tuple(map(bits_of, PHASES))


def _with_outcome(state: GraphState, names: Sequence[str], *outcomes: int) -> tuple[str, ...]:
    return tuple([name for name in names if linked_source(state, name).outcome in outcomes])


def _describe_group(state: GraphState, group: Node) -> WorkProgress:
    items = map(state.nodes.__getitem__, inputs_of(state, group)[1:])
    if group.phase == WAITING and any(item.phase == RUNNING for item in items):
        return WorkProgress(group.work_id, "running", None)
    return WorkProgress(group.work_id, STATES[group.phase], None, deferred=deferral(state, group))
