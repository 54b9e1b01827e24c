"""Whether a person's decision applies: an approval, a confirmation, a retry, a redo or a pause."""

from ....eventlog import events as ev
from ....eventlog.errors import GraphError
from ..apply_runs import open_steps
from ..copies import may_have_gone_on
from ..graph import GraphState, find_work
from ..lifecycle import Trigger
from ..links import parts_of
from ..nodes import Node
from ..phases import APPROVAL, CUT_SHORT, DROPPED, ENDED, FAILED, PATH_CHANGED, STOPPING, WAITING
from .pending_schedule import PendingSchedule
from .refusals import inconsistent, require_open, wrong_state


def check_approval(state: GraphState, event: ev.Approved | ev.Rejected) -> None:
    node = find_work(state, event.work_id)
    require_open(state)
    if node.is_group and node.spec.approval:
        raise wrong_state(state, node, "approval_not_requested", f"its items, {node.work_id}/<key>")
    if node.phase != APPROVAL:
        raise wrong_state(state, node, "approval_not_requested", "work that waits for approval")


def check_confirmation(state: GraphState, event: ev.ReplayConfirmed) -> None:
    """In a copy it need not have been held: a parent and `each` work never are."""
    node = find_work(state, event.work_id)
    if not (node.work_id in state.incomplete and may_have_gone_on(state, node)):
        _require_interrupted(state, event.work_id, "confirm")


def check_resolution(state: GraphState, event: ev.Resolved) -> None:
    _require_interrupted(state, event.work_id, "resolve")


def check_step_resolution(state: GraphState, event: ev.StepResolved) -> None:
    _require_interrupted(state, event.work_id, "confirm")
    if event.name not in (cut_short := open_steps(state, event.work_id)):
        raise GraphError(
            "step_not_interrupted",
            f"work {event.work_id!r} has no step {event.name!r} that was cut short. "
            + (
                f"Name one of {', '.join(map(repr, cut_short))}."
                if cut_short
                else "Leave out step."
            ),
        )


def check_retry(state: GraphState, event: ev.Retried) -> None:
    node = find_work(state, event.work_id)
    require_open(state)
    if node.phase != FAILED or node.is_group:
        raise wrong_state(state, node, "work_not_failed", "failed work")


def check_redo(state: GraphState, event: ev.Redone) -> None:
    node = find_work(state, event.work_id)
    require_open(state)
    if state.next_graph is not None:
        raise GraphError(
            "run_continued",
            f"graph {state.graph_id!r} has ended with run.again, and its run has gone on in "
            f"{state.next_graph!r}. Only its latest graph can be redone or forked.",
        )
    if node.work_id in state.replaced_by:
        raise GraphError(
            "already_replaced",
            f"work {node.work_id!r} was replaced. Redo {state.latest(node.work_id).work_id!r}.",
        )
    if not can_redo(state, node):
        raise wrong_state(state, node, "work_not_ended", "work that has ended")
    journal = state.journals.get(node.work_id)
    if event.from_step is not None and not (journal and journal.has(event.from_step)):
        raise GraphError(
            "step_not_found",
            f"work {node.work_id!r} has no step {event.from_step!r}. "
            f"graph.work({node.work_id!r}).steps lists them.",
        )
    if state.follow_ups:
        items = parts_of(state, node.work_id) if node.is_group else ()
        PendingSchedule(state).check_owners_return([node.work_id, *items])


def can_redo(state: GraphState, node: Node) -> bool:
    if node.is_group:
        items = map(state.nodes.__getitem__, parts_of(state, node.work_id))
        return node.phase in (*ENDED, CUT_SHORT) and not any(
            item.phase == STOPPING or (item.claim and item.claim.open) for item in items
        )
    if node.phase == DROPPED:  # A child that its redone parent calls again.
        return node.item is None
    return node.phase in (*ENDED, PATH_CHANGED) or (
        node.phase == WAITING and node.terminal is not None
    )


def check_pause(state: GraphState, event: ev.GraphPaused) -> None:
    if state.paused:
        raise inconsistent("a paused graph is paused again")


def not_interrupted(state: GraphState, node: Node) -> GraphError:
    return wrong_state(state, node, "work_not_interrupted", "work whose run was cut short")


def _require_interrupted(state: GraphState, work_id: str, trigger: Trigger) -> None:
    node = find_work(state, work_id)
    if node.status != "requested" or node.claim is None or not node.claim.allows(trigger):
        raise not_interrupted(state, node)
