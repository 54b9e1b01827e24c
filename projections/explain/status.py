"""Where each graph stands, and what in it waits for a person."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ...eventlog import events as ev
from ...eventlog.identity import identity_key
from ...eventlog.storage import index
from ...eventlog.storage.reader import EventLog
from ..content.failures import ReadPayload
from ..content.values import read_failure
from ..content.work import as_numbers, open_questions, usage_of
from ..state.deferrals import WorkProgress, describe
from ..state.graph import GraphState
from ..state.load import load_graph
from ..state.nodes import Node
from ..state.phases import State
from .entries import HistoryEntry, describe_decision, describe_finish
from .requests import request_of
from .work_status import NEEDS_A_PERSON, WorkStatus, needs_a_person, work_status

_UNSETTLED = (
    index.UNFINISHED
    | index.OPEN_WAKE
    | sum(bit for reason, bit in index.WAITING.items() if reason != "graph_closed")
)
_STATE_ORDER = ("failed", "running", "pending", "stopped", "superseded", "skipped", "completed")
_REASON_ORDER = {
    None: 1,
    "activation_limit": 1,
    "budget_exhausted": 1,
    "not_due": 1,
    "upstream_failed": 2,
    "children_running": 3,
    "input_not_committed": 3,
}
# `each` work is in one of these states only because some of its items are.
STATES_FROM_ITEMS = ("failed", "running")


class GraphStatus(msgspec.Struct, frozen=True):
    """`counts` covers all work. `omitted` counts, by state, what `work` leaves out.

    `group_counts` is the part of `counts` that is `each` work whose state repeats an item's.
    `decision` is the finish or the pause that the graph is under.
    """

    graph_id: str
    position: int
    time: float
    revision: int
    closed: bool
    paused: bool
    supervisor: str | None
    counts: dict[State, int]
    work: list[WorkStatus]
    omitted: dict[State, int]
    group_counts: dict[State, int]
    decision: HistoryEntry | None
    usage: dict[str, float]
    budget: dict[str, float]
    erasures: list[HistoryEntry]


class Listed(NamedTuple):
    """What the index says of a graph. That of release 1 marks no failures."""

    graph_id: str
    is_unsettled: bool = False
    has_failed_work: bool = False


class Inbox(msgspec.Struct, frozen=True):
    """The work of one graph that waits for a person."""

    graph_id: str
    paused: bool
    usage: dict[str, float]
    budget: dict[str, float]
    work: list[WorkStatus]


def graphs_by_urgency(log: EventLog) -> list[Listed]:
    """Unsettled graphs first, and then those with failed work. Reads the index alone."""

    def urgency(row: tuple[str, int]) -> tuple[object, ...]:
        graph_id, summary = row
        is_settled, is_closed = not summary & _UNSETTLED, bool(summary & index.CLOSED)
        is_quiet = is_settled and not summary & index.FAILED_WORK
        return is_settled, is_quiet, is_closed, identity_key(graph_id)

    return [
        Listed(graph_id, bool(summary & _UNSETTLED), bool(summary & index.FAILED_WORK))
        for graph_id, summary in sorted(log.summaries(), key=urgency)
    ]


def graph_status(
    log: EventLog, graph_id: str, limit: int | None = None, at: int | None = None
) -> GraphStatus:
    """Lists up to `limit` items, those that most need a look first."""
    state = load_graph(log, graph_id, at)
    rows = [describe(state, node) for node in state.nodes.values()]
    rows.sort(key=_urgency)
    listed = rows[:limit]
    return GraphStatus(
        graph_id,
        state.position,
        state.time,
        state.revision,
        state.closed,
        state.paused,
        supervisor_status(state, log.payload),
        _count(rows),
        [work_status(state, row, log.payload, str(log.path)) for row in listed],
        _count(rows[len(listed) :]),
        _count([row for row in rows if repeats_items(state.nodes[row.work_id], row.state)]),
        _decision_in_force(log, state),
        usage_of(state),
        as_numbers(state.budget),
        _erasures(log, state),
    )


def graphs_with_inbox(log: EventLog) -> list[str]:
    """The graphs in which something waits for a person. Reads the index alone."""
    bits = sum(index.WAITING[reason] for reason in NEEDS_A_PERSON)
    return sorted((each for each, summary in log.summaries() if summary & bits), key=identity_key)


def inbox_of(log: EventLog, graph_id: str) -> Inbox:
    state = load_graph(log, graph_id)
    work = [
        work_status(state, row, log.payload, str(log.path))
        for node in state.incomplete.values()
        if needs_a_person(row := describe(state, node)) or open_questions(state, node)
    ]
    return Inbox(graph_id, state.paused, usage_of(state), as_numbers(state.budget), work)


def repeats_items(node: Node, state: State) -> bool:
    return state in STATES_FROM_ITEMS and node.is_group


def graph_label(closed: bool, paused: bool) -> str:
    return ("finished" if closed else "open") + (", paused" if paused else "")


def supervisor_status(state: GraphState, read: ReadPayload) -> str | None:
    wakes, place = state.wakes, state.wakes.last_error
    error = f" ({read_failure(read, *place)})" if place and place[1] else ""
    if wakes.exhausted and not state.closed:
        return f"exhausted; waits for graph.wake{error}"
    wake = next(iter(wakes.open.values()), None)
    return (
        None if wake is None else f"woken ({wake.claimed.reason}); its turn is {wake.status}{error}"
    )


def _decision_in_force(log: EventLog, state: GraphState) -> HistoryEntry | None:
    if state.closed or state.paused:
        for event, position, time in _events_backwards(log, state):
            if isinstance(event, ev.ScheduleUpdated) and event.finish is not None:
                return describe_finish(request_of(state, event, position, time), event.finish)
            if isinstance(event, ev.GraphPaused) and not state.closed:
                return describe_decision(event, position, time)
    return None


def _erasures(log: EventLog, state: GraphState) -> list[HistoryEntry]:
    found: list[HistoryEntry] = []
    unexplained, events = set(state.erased), _events_backwards(log, state)
    while unexplained:
        event, position, time = next(events)
        if isinstance(event, ev.ContentErased):
            unexplained.difference_update(event.positions)
            found += filter(None, [describe_decision(event, position, time)])
    return found[::-1]


def _events_backwards(log: EventLog, state: GraphState) -> Iterator[tuple[ev.Event, int, float]]:
    """For what is near the end of a graph, such as its finish."""
    last = state.position
    while last:
        frame = log.frame_at(last)
        for position in range(last, frame.position - 1, -1):
            yield frame.events[position - frame.position], position, frame.time
        last = frame.prior


def _count(rows: list[WorkProgress]) -> dict[State, int]:
    return dict(Counter[State](row.state for row in rows))


def _urgency(row: WorkProgress) -> tuple[int, int]:
    """Among pending work, causes come before what merely waits behind them."""
    reason = row.deferred.reason if row.deferred else None
    return _STATE_ORDER.index(row.state), _REASON_ORDER.get(reason, 0)
