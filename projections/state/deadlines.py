"""The times at which a graph's waiting work goes on: `not_before`, sleeps, and waits' deadlines."""

import heapq

from ...eventlog.events import BecameDue, BudgetReleased
from .graph import GraphState
from .nodes import Node
from .phases import NOT_DUE, SUSPENDED


def add_deadlines(state: GraphState, node: Node) -> None:
    """For work that has just begun to wait."""
    for name in ("",) if node.phase == NOT_DUE else state.journals[node.work_id].awaited:
        if (due := deadline_of(state, node, name or None)) is not None:
            heapq.heappush(state.deadlines, (due, node.work_id, name))
    if _is_asleep(state, node):
        state.sleepers[node.work_id] = None


def has_sleeping_work(state: GraphState) -> bool:
    """Whether time alone will move some work on."""
    while state.sleepers:
        if _is_asleep(state, state.nodes[next(reversed(state.sleepers))]):
            return True
        state.sleepers.popitem()
    return bool(state.counts[NOT_DUE]) and not state.closed


def _is_asleep(state: GraphState, node: Node) -> bool:
    if node.phase not in SUSPENDED:
        return False
    journal = state.journals[node.work_id]
    return any(journal.open_waits[name].kind == "sleep" for name in journal.awaited)


def deadline_of(state: GraphState, node: Node, name: str | None) -> float | None:
    """The time of that open wait or, with no name, of work that is held by its `not_before`."""
    if name is None:
        return node.spec.not_before if node.phase == NOT_DUE and not state.closed else None
    journal = state.journals.get(node.work_id)
    wait = journal and journal.open_waits.get(name)
    return wait.deadline if wait else None


def next_deadline(state: GraphState) -> tuple[float, BecameDue | BudgetReleased] | None:
    """The earliest one, with the event that it calls for."""
    while state.deadlines:
        due, work_id, name = state.deadlines[0]
        if not work_id:
            if state.held is not None and state.held.until == due:
                return due, BudgetReleased()
        elif deadline_of(state, node := state.nodes[work_id], name or None) == due and (
            not name or node.phase in SUSPENDED
        ):
            return due, BecameDue(work_id, name or None)
        heapq.heappop(state.deadlines)
    return None
