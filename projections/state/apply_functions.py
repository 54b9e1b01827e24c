"""What the events of `start`, `again`, `fork`, labels and shared budgets do."""

import heapq
from decimal import Decimal

import msgspec

from ...eventlog import events as ev
from ...eventlog import lookups
from .apply_runs import judge_budget
from .graph import GraphState
from .nodes import Entry, Wait


def run_started(state: GraphState, event: ev.RunStarted, position: int) -> None:
    state.run, state.run_position = event, position
    state.usage = {each.name: Decimal(repr(each.value)) for each in event.spent}
    state.counted[lookups.key_of(lookups.prefix(lookups.RUN, event.run), position)] = 1


def run_continued(state: GraphState, event: ev.RunContinued, position: int) -> None:
    state.next_graph = event.next_graph


def configured(state: GraphState, event: ev.Configured, position: int) -> None:
    node = state.nodes[event.work_id]
    if node.item is None:
        state.first_specs.setdefault(node.work_id, node.spec)
    node.spec = msgspec.structs.replace(
        node.spec, retry=event.retry, timeout=event.timeout, replay=event.replay
    )


def inherited(state: GraphState, event: ev.Inherited, position: int) -> None:
    journal, name, order = state.journal(event.work_id), event.name, event.order
    journal.last_order = order
    if event.kind == "patch":
        journal.patches[name] = order, event.number
    elif event.kind == "given_up":
        gave_up = ev.GaveUp(event.work_id, 0, name, event.origin, event.number)
        journal.given_up[name] = order, gave_up
    else:
        wait = None
        if event.kind != "step":
            where = order, event.origin, position, state.time, None
            wait = Wait(event.work_id, name, event.kind, *where, topic=event.topic)
        outcome = event.kind, event.outcome, position, event.payload
        journal.entries[name] = Entry(*outcome, order, event.origin, wait=wait)
        if event.outcome == "failed":
            journal.standing.add(name)


def labelled(state: GraphState, event: ev.Labelled, position: int) -> None:
    state.wakes.pass_over(position, state.position)
    state.labels, state.labels_at = event.digests, (position, event.payload)


def shared_budget_set(state: GraphState, event: ev.SharedBudgetSet, position: int) -> None:
    state.wakes.pass_over_as_first(position, state.position)
    state.shared_budget = (event, position) if event.limits else None


def budget_held(state: GraphState, event: ev.BudgetHeld, position: int) -> None:
    state.held = event
    if event.until is not None:
        heapq.heappush(state.deadlines, (event.until, "", ""))
    judge_budget(state)


def budget_released(state: GraphState, event: ev.BudgetReleased, position: int) -> None:
    state.held = None
    judge_budget(state)


def tick_skipped(state: GraphState, event: ev.TickSkipped, position: int) -> None:
    state.wakes.pass_over_as_first(position, state.position)
