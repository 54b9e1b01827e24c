"""In a copy of a log: the work that may have gone further in the original.

It runs up to its next confirm step or attempt, and waits there for a person.
"""

from ...eventlog import events as ev
from .graph import GraphState
from .links import parts_of
from .nodes import Node
from .phases import OPEN


def may_have_gone_on(state: GraphState, node: Node) -> bool:
    """An item, which the original may have added since the copy, takes after its group."""
    known = state.copied_work
    return known.get(node.work_id, node.item is not None and known.get(node.spec.work_id, False))


def is_affected_by_copy(state: GraphState) -> bool:
    return bool(state.incomplete) or _may_have_had_turns(state)


def copied(state: GraphState, event: ev.Copied, position: int) -> None:
    """Failed work counts, and work behind it, since the original may have retried it."""
    state.copied_work.update(dict.fromkeys(event.work_ids or state.incomplete, True))
    if not event.work_ids:
        state.is_supervisor_copied |= _may_have_had_turns(state)
        state.wakes.pass_over(position, state.position)


def on_confirmed(state: GraphState, node: Node) -> None:
    """Once that holds of all that is unfinished, the original's supervisor had no more news."""
    state.copied_work[node.work_id] = False
    if state.is_supervisor_copied and not state.has_uncovered_facts:
        unfinished = (each for each in state.incomplete.values() if each.outcome == OPEN)
        state.is_supervisor_copied = any(may_have_gone_on(state, each) for each in unfinished)


def on_redone(state: GraphState, node: Node) -> None:
    """A redo asks for the effects again."""
    items = parts_of(state, node.work_id) if node.is_group else ()
    state.copied_work.update(dict.fromkeys((node.work_id, *items), False))


def _may_have_had_turns(state: GraphState) -> bool:
    is_live = state.incomplete or state.wakes.open or state.has_uncovered_facts
    return bool(is_live) and not state.closed
