"""People's decisions: approve, reject, confirm, resolve, retry, pause and wake."""

from ....actors.store.requests import Stop, UpdateRequest
from ....eventlog.errors import GraphError
from ....eventlog.events import (
    Approved,
    Decision,
    GraphPaused,
    GraphWoken,
    Rejected,
    ReplayConfirmed,
    Resolved,
    Retried,
)
from ...content.reports import Report
from ...content.work import find_work
from ..explain import describe
from ..ledger import Ledger
from ..nodes import Node
from ..phases import APPROVAL, BEGINNABLE, CONFIRM, FAILED, RUNNING, STARTABLE
from .claims import find_claim
from .draft import Draft, inconsistent, require_open
from .runtime import runtime_event
from .updates import commit_update
from .wakes import supersede_open_wakes


def approve(draft: Draft, event: Approved) -> None:
    if not draft.ledger.approvals.get(event.work_id):
        draft.append(event)


def reject(draft: Draft, event: Rejected) -> None:
    draft.append(event)
    stop = Stop(event.work_id, event.reason or "rejected")
    commit_update(
        draft, UpdateRequest([], {}, [stop], None, by=event.by, reason=event.reason), None
    )


def confirm_replay(draft: Draft, event: ReplayConfirmed) -> None:
    _refuse_live_run(draft, event)
    draft.append(event)


def resolve(draft: Draft, event: Resolved, report: Report) -> None:
    _refuse_live_run(draft, event)
    draft.append(event)
    _, claim = find_claim(draft.ledger, event.work_id)
    terminal = runtime_event(draft.ledger.graph_id, claim.event, claim.attempt, report)
    draft.append(terminal, report.payload)


def retry(draft: Draft, event: Retried) -> None:
    """On `each` work, retries every failed item."""
    ledger = draft.ledger
    if event.work_id in ledger.dispatch_errors and ledger.nodes[event.work_id].phase in STARTABLE:
        return  # It never ran, and the wake-up that follows tries it again.
    items = [ledger.latest(item.work_id) for item in ledger.groups.get(event.work_id, {}).values()]
    failed = [item.work_id for item in items if item.phase == FAILED]
    for work_id in failed or [event.work_id]:
        draft.append(Retried(work_id, event.by, event.reason))


def pause(draft: Draft, event: GraphPaused) -> None:
    if not draft.ledger.paused:
        draft.append(event)
    supersede_open_wakes(draft, "the graph was paused")


def wake(draft: Draft, event: GraphWoken, max_turns: int) -> None:
    """Writes only if there is something durable to lift."""
    ledger = draft.ledger
    if ledger.paused or ledger.wakes.exhausted or ledger.wakes.turns >= max_turns:
        draft.append(event)


def check_approval(ledger: Ledger, event: Approved | Rejected) -> None:
    node = find_work(ledger, event.work_id)
    require_open(ledger)
    if node.is_group and node.spec.approval:
        raise _refusal(ledger, node, "approval_not_requested", f"its items, {node.work_id}/<key>")
    if node.phase != APPROVAL:
        raise _refusal(ledger, node, "approval_not_requested", "work that waits for approval")


def check_confirmation(ledger: Ledger, event: ReplayConfirmed) -> None:
    node = find_work(ledger, event.work_id)
    if node.phase not in (CONFIRM, RUNNING):
        raise _not_interrupted(ledger, node)


def check_resolution(ledger: Ledger, event: Resolved) -> None:
    node = find_work(ledger, event.work_id)
    setback = node.claim.setback if node.claim else None
    cut_short = setback is not None and setback.event.cause in ("lost", "interrupted", "timeout")
    if node.phase not in (CONFIRM, RUNNING) and not (node.phase in BEGINNABLE and cut_short):
        raise _not_interrupted(ledger, node)


def check_retry(ledger: Ledger, event: Retried) -> None:
    node = find_work(ledger, event.work_id)
    require_open(ledger)
    if node.phase != FAILED or node.is_group:
        raise _refusal(ledger, node, "work_not_failed", "failed work")


def check_pause(ledger: Ledger, event: GraphPaused) -> None:
    if ledger.paused:
        raise inconsistent("a paused graph is paused again")


def _refuse_live_run(draft: Draft, event: Decision) -> None:
    """An open attempt counts as interrupted only if an earlier writer began it."""
    node = find_work(draft.ledger, event.work_id)
    if node.claim and node.claim.open and node.claim.begun_position > draft.opened_at:
        raise _not_interrupted(draft.ledger, node)


def _not_interrupted(ledger: Ledger, node: Node) -> GraphError:
    return _refusal(ledger, node, "work_not_interrupted", "work whose run was cut short")


def _refusal(ledger: Ledger, node: Node, reason: str, applies_to: str) -> GraphError:
    row = describe(ledger, node)
    state = f"{row.state} ({row.deferred.reason})" if row.deferred else row.state
    return GraphError(
        reason,
        f"work {node.work_id!r} is {state}, and this applies only to {applies_to}. "
        f"Check graph.work({node.work_id!r}).",
    )
