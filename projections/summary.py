"""Reads that stay small: a graph's totals, a page of its work, and the graphs with failed work."""

from collections import Counter
from itertools import islice
from typing import get_args

import msgspec

from ..eventlog.errors import Pruned
from ..eventlog.limits import check_choice, check_count, invalid
from ..eventlog.storage import index
from ..eventlog.storage.reader import EventLog
from .content.work import usage_of
from .state.deferrals import WorkProgress, describe, summarize
from .state.graph import GraphState
from .state.load import load_graph
from .state.phases import RUNNING, STATES, STOPPING, WAITING, State, deferred_reason

_MAX_CURSOR_DIGITS = 15
# The phases in which a row may show a state that is not the phase's own.
_ALSO_SHOWN_AS = {"running": WAITING, "superseded": STOPPING}


class GraphSummary(msgspec.Struct, frozen=True):
    """`counts` are by state and `waiting` by reason. What does not occur is left out, and reads 0.

    `position` is that of the graph's last event.
    """

    counts: dict[str, int]
    waiting: dict[str, int]
    usage: dict[str, float]
    revision: int
    position: int
    closed: bool
    paused: bool

    def __post_init__(self) -> None:
        for name in ("counts", "waiting"):
            msgspec.structs.force_setattr(self, name, +Counter[str](getattr(self, name)))


class WorkPage(msgspec.Struct, frozen=True):
    """`next_cursor` is None on the last page."""

    work: tuple[WorkProgress, ...]
    next_cursor: str | None


def summary_of(state: GraphState) -> GraphSummary:
    """The totals of the rows that `describe` gives, from the counts by phase."""
    by_phase = list(state.counts)
    counts, waiting = Counter[str](), Counter[str]()
    running = (state.nodes[work_id] for work_id in state.busy.values())
    groups = {node.spec.work_id for node in running if node.item and node.phase == RUNNING}
    counts["running"] = sum(state.nodes[work_id].phase == WAITING for work_id in groups)
    by_phase[WAITING] -= counts["running"]
    if by_phase[STOPPING]:
        replaced = map(state.nodes.__getitem__, state.replaced_by)
        counts["superseded"] = sum(
            node.phase == STOPPING and node.status == "superseded" for node in replaced
        )
        by_phase[STOPPING] -= counts["superseded"]
    for phase, count in enumerate(by_phase):
        counts[STATES[phase]] += count
        if reason := deferred_reason(phase, state.closed, state.limited, state.over_budget):
            waiting[reason] += count
    return GraphSummary(
        counts, waiting, usage_of(state), state.revision, state.position, state.closed, state.paused
    )


def check_page(shown: object, cursor: object, limit: object) -> tuple[str | None, int, int]:
    """The arguments of `page_of`, from a caller's."""
    if cursor is None:
        cursor = "0"
    if not (isinstance(cursor, str) and cursor.isdecimal() and len(cursor) <= _MAX_CURSOR_DIGITS):
        raise invalid("cursor", cursor, "the next_cursor of the page before, or None")
    return (
        None if shown is None else check_choice(shown, "state", get_args(State)),
        int(cursor),
        check_count(limit, "limit"),
    )


def page_of(state: GraphState, shown: str | None, start: int, limit: int) -> WorkPage:
    """Work in the order in which it was added. That never changes, so a cursor is a place in it."""
    if start > len(state.nodes):
        raise invalid("cursor", str(start), f"a next_cursor of graph {state.graph_id!r}")
    phases = {
        phase
        for phase, count in enumerate(state.counts)
        if count and (shown in (None, STATES[phase]) or _ALSO_SHOWN_AS.get(shown or "") == phase)
    }
    rows: list[WorkProgress] = []
    for place, node in enumerate(
        islice(state.nodes.values() if phases else (), start, None), start
    ):
        if node.phase in phases and shown in (None, (row := describe(state, node)).state):
            if len(rows) == limit:
                return WorkPage(tuple(rows), str(place))
            rows.append(row)
    return WorkPage(tuple(rows), None)


def find_graphs(
    log: EventLog, closed: bool | None, waiting: str | None, failed: bool | None
) -> list[str]:
    if failed not in (None, True, False):
        raise invalid("failed", failed, "True, False or None")
    found = log.graph_ids(closed, waiting)
    if failed is None:
        return found
    summaries = dict(log.summaries())
    return [each for each in found if _has_failed_work(log, each, summaries.get(each)) == failed]


def _has_failed_work(log: EventLog, graph_id: str, summary: int | None) -> bool | None:
    """None for a graph that was pruned meanwhile."""
    if summary is not None and not summary & index.EXTENDED:
        try:
            summary = summarize(load_graph(log, graph_id))
        except Pruned:
            return None
    return None if summary is None else bool(summary & index.FAILED_WORK)
