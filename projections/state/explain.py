"""Progress in users' terms: each item's state, why it waits, and what the index says of a graph."""

from collections.abc import Iterator
from functools import cache
from itertools import compress

import msgspec

from ...eventlog import ids
from ...eventlog.storage import index
from .apply import Progress
from .nodes import Node
from .phases import (
    BAD,
    BLOCKED,
    CLAIMED,
    CLAIMED_UNAVAILABLE,
    COMPLETED,
    CONFIRM,
    CUT_SHORT,
    OPEN,
    PHASES,
    RUNNING,
    STATES,
    STOPPING,
    UNCLAIMED,
    WAITING,
    State,
    deferred_reason,
)


class Deferred(msgspec.Struct, frozen=True, gc=False):
    """Why work does not run, and the ids of the work that it waits for, if any."""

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


def describe(progress: Progress, node: Node) -> WorkProgress:
    claim = node.claim
    if claim is None:
        if node.is_group:
            return _describe_group(progress, node)
        generation = progress.generation(node.work_id)
        intent_id = ids.intent_id(progress.graph_id, node.work_id, generation)
        deferred = deferral(progress, node)
        return WorkProgress(node.work_id, STATES[node.phase], intent_id, None, 0, deferred)
    claimed = claim.event
    if node.phase == COMPLETED:
        return WorkProgress(
            node.work_id, "completed", claimed.intent_id, claimed.run_id, claim.attempt
        )
    state = STATES[node.phase]
    if node.phase == STOPPING:
        state = "superseded" if node.status == "superseded" else "stopped"
    retry_at = claim.setback.event.due if claim.setback and node.phase == CLAIMED else None
    deferred = deferral(progress, node)
    return WorkProgress(
        node.work_id, state, claimed.intent_id, claimed.run_id, claim.attempt, deferred, retry_at
    )


def deferral(progress: Progress, node: Node) -> Deferred | None:
    reason = deferred_reason(node.phase, progress.closed, progress.limited)
    if reason is None:
        return None
    if progress.closed or node.phase not in (WAITING, BLOCKED, CUT_SHORT):
        return Deferred(reason)
    names = node.spec.after
    if node.is_group:
        names = (node.spec.each or "", *(item.work_id for item in _items(progress, node)))
    outcome = OPEN if node.phase == WAITING else BAD
    waiting_for = [name for name in names if progress.nodes[name].outcome == outcome]
    owner = node.spec.operator
    if node.phase == WAITING and owner in progress.gated and owner not in waiting_for:
        waiting_for.append(owner)
    return Deferred(reason, tuple(waiting_for))


def summarize(progress: Progress) -> int:
    """The bits that the index keeps, so that `graph_ids` and `recover` load no graph."""
    bits = 0
    by_phase = _bits(progress.closed, progress.limited, progress.paused)
    for phase_bits in compress(by_phase, progress.counts):
        bits |= phase_bits
    if progress.wakes.open:
        bits |= index.OPEN_WAKE
    if progress.closed:
        bits |= index.CLOSED
    elif not progress.paused and (
        progress.wakes.open or (progress.has_uncovered_facts and not progress.wakes.exhausted)
    ):
        bits |= index.WAKE_DUE
    return bits


@cache
def _bits(closed: bool, limited: bool, paused: bool) -> tuple[int, ...]:
    unfinished = {RUNNING, STOPPING}
    if not paused:
        unfinished |= {CLAIMED, CLAIMED_UNAVAILABLE, CONFIRM, *(() if closed else UNCLAIMED)}
    return tuple(
        index.WAITING.get(deferred_reason(phase, closed, limited) or "", 0)
        | (index.UNFINISHED if phase in unfinished else 0)
        for phase in PHASES
    )


def _describe_group(progress: Progress, group: Node) -> WorkProgress:
    if group.phase == WAITING and any(item.phase == RUNNING for item in _items(progress, group)):
        return WorkProgress(group.work_id, "running", None)
    deferred = deferral(progress, group)
    return WorkProgress(group.work_id, STATES[group.phase], None, deferred=deferred)


def _items(progress: Progress, group: Node) -> Iterator[Node]:
    # An item is still owed when a replay stops between its cause and its own event.
    nodes = progress.nodes
    items = progress.groups[group.work_id].values()
    return (nodes[item.work_id] for item in items if item.work_id in nodes)
