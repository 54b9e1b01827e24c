"""What a graph adds to the lookups table. The store, a rebuild, a prune and `verify` share this.

The fold counts messages, runs and spending as their events come. What depends on how things stand
is worked out here.
"""

from contextlib import suppress
from typing import Literal, NamedTuple, get_args

from ..eventlog import lookups
from ..eventlog.errors import Erased
from ..eventlog.lookups import DUE, FOUND, GRAPH, TOTAL, Counts, key_of, prefix
from ..eventlog.storage import index
from .content.failures import ReadPayload
from .content.values import read_failure
from .state.deferrals import summarize
from .state.graph import GraphState
from .state.messages import queue_of, receives_of
from .state.nodes import Place
from .state.phases import CLAIMED, COMPLETED, READY, RUNNING, SKIPPED, STATES, STOPPED, STOPPING

RunState = Literal["running", "waiting", "completed", "failed", "cancelled"]
RUN_STATES: tuple[RunState, ...] = get_args(RunState)

_REASONS = sum(index.WAITING.values())
# With these alone, work waits for what will not come without a retry or a redo.
_BEHIND_OTHERS = sum(
    index.WAITING[reason]
    for reason in ("input_not_committed", "upstream_failed", "graph_closed", "children_running")
)
_ENDS: dict[str, RunState] = {
    "completed": "completed",
    "skipped": "completed",
    "failed": "failed",
    "stopped": "cancelled",
    "superseded": "cancelled",
}


class Listing(NamedTuple):
    """All that a graph's rows for searches depend on, so that most commits need no new ones."""

    state: RunState
    reasons: int
    agents: int
    labels_at: int
    run_position: int
    error: Place | None
    due: int | None
    is_held: bool


def state_of(state: GraphState, summary: int) -> RunState:
    counts = state.counts
    phase = state.latest(state.run.work_id).phase if state.run else STOPPING
    if phase != STOPPING and STATES[phase] in _ENDS:
        return _ENDS[STATES[phase]]
    can_start = (counts[READY] or counts[CLAIMED]) and summary & index.NEEDS_DRIVE
    if counts[RUNNING] or counts[STOPPING] or can_start:
        return "running"
    if summary & _REASONS & ~_BEHIND_OTHERS or (
        state.paused and (counts[READY] or counts[CLAIMED])
    ):
        return "waiting"
    if summary & index.FAILED_WORK:
        return "failed"
    is_cut_off = summary & index.UNFINISHED or not (counts[COMPLETED] or counts[SKIPPED])
    return "cancelled" if counts[STOPPED] and is_cut_off else "completed"


def listing_of(state: GraphState, summary: int) -> Listing | None:
    """None for a graph that has no work, or whose run has gone on in another."""
    if not state.revision or state.next_graph is not None:
        return None
    shown, error = state_of(state, summary), state.last_error
    return Listing(
        shown,
        summary & _REASONS,
        len(state.agents),
        state.labels_at[0] if state.labels else 0,
        state.run_position,
        error if shown == "failed" and error and error[0] not in state.erased else None,
        _due(state, summary),
        state.held is not None,
    )


def listed_counts(state: GraphState, listing: Listing | None, read: ReadPayload) -> Counts:
    counts: Counts = {}
    if state.shared_budget is not None:
        event, position = state.shared_budget
        counts[key_of(prefix(lookups.BUDGET, event.digests), position)] = 1
    if listing is None:
        return counts
    totals = [("state", listing.state)]
    if listing.reasons:
        totals += [
            ("waiting", each) for each, bit in index.WAITING.items() if listing.reasons & bit
        ]
    terms: list[tuple[object, ...]] = [(), *totals, *[("agent", each) for each in state.agents]]
    terms += [("label", each) for each in state.labels]
    if listing.error is not None:
        with suppress(Erased):  # Since the state was read, which a later event shows.
            terms.append(("error", read_failure(read, *listing.error).type))
    if listing.is_held:
        terms.append(("held",))
    first = key_of(b"", state.first_position)
    counts |= {prefix(FOUND, *term) + first: 1 for term in terms}
    counts |= {prefix(TOTAL, *term): 1 for term in totals}
    details = listing.labels_at, listing.run_position, RUN_STATES.index(listing.state)
    counts[key_of(prefix(GRAPH) + first, *details)] = 1
    if listing.due is not None:
        counts[key_of(prefix(DUE), listing.due) + first] = 1
    return counts


def receiver_counts(state: GraphState, work_id: str) -> Counts:
    return {
        key_of(prefix(lookups.RECEIVER, queue_of(state, wait.topic)), wait.position): 1
        for wait in receives_of(state, work_id)
    }


def counts_of(state: GraphState, read: ReadPayload) -> Counts:
    """All of them, for a state that was folded from the graph's start by anyone but the store."""
    counts = state.counted | listed_counts(state, listing_of(state, summarize(state)), read)
    for work_id in state.mail.receivers if state.mail else ():
        counts |= receiver_counts(state, work_id)
    return counts


def _due(state: GraphState, summary: int) -> int | None:
    """From when work could run. In a graph of many items, that counts from its last event."""
    since = index.due_of(summary) if summary & index.UNFINISHED else None
    if (state.counts[READY] or state.counts[CLAIMED]) and summary & index.NEEDS_DRIVE:
        claim = next(iter(state.incomplete.values())).claim if len(state.incomplete) == 1 else None
        since = (claim and claim.last_rearm and claim.last_rearm.event.due) or state.time
    return None if since is None else min(int(since), 1 << 62)
