"""Ending the claim of work that is no longer wanted."""

from collections.abc import Sequence

from ...eventlog.events import ClaimCancelled, WorkStopped
from ...projections.content.reports import TERMINAL_EVENT_ID, encode_report, runtime_event
from ...projections.state.checks.claims import find_claim
from ...projections.state.checks.erasure import is_unfinished
from ...projections.state.checks.pending_schedule import PendingSchedule
from ...projections.state.nodes import Claim, Node
from ..protocol import commands as c
from ..protocol.work import Stop
from .cascade import expand_stops
from .transaction import Transaction


def wind_up(tx: Transaction, command: c.WindUp) -> None:
    node, claim = find_claim(tx.state, command.work_id)
    if node.status != "requested" and claim.allows("cancel"):
        tx.append(ClaimCancelled(node.work_id, f"the work was {node.status}"))
    if command.run_has_ended:
        _abort(tx, claim)


def wind_up_waiting_runs(tx: Transaction, stops: Sequence[WorkStopped]) -> None:
    """No thread has to be told, so they end with their stop, and with no host too."""
    # Listed first, since the end of a child resumes its parent.
    for work_id in [stop.work_id for stop in stops if _is_suspended(tx.state.nodes[stop.work_id])]:
        wind_up(tx, c.WindUp(work_id, run_has_ended=True))


def stop_after_finish(tx: Transaction, stops: Sequence[Stop], by: str | None) -> bool:
    """A finish takes no updates, yet a run that waits could otherwise never be ended.

    False, with nothing done, unless such runs are all that the stops would end.
    """
    state = tx.state
    if not all(stop.target_id in state.nodes for stop in stops):
        return False
    reasons = {
        stop.work_id: stop.reason
        for stop in expand_stops(PendingSchedule(state), [], stops)
        if _is_suspended(node := state.nodes[stop.work_id]) or is_unfinished(state, node)
    }
    if not reasons or not all(_is_suspended(state.nodes[work_id]) for work_id in reasons):
        return False
    what = "the work was stopped" if by is None else f"the work was stopped by {by}"
    for work_id, reason in reasons.items():
        tx.append(ClaimCancelled(work_id, f"{what}: {reason}" if reason else what))
        _abort(tx, find_claim(state, work_id)[1])
    return True


def _is_suspended(node: Node) -> bool:
    return node.claim is not None and node.claim.stage in ("suspended", "path_changed")


def _abort(tx: Transaction, claim: Claim) -> None:
    if claim.state == "cancelled" and claim.allows("abort"):
        report = encode_report(TERMINAL_EVENT_ID, "cancelled")
        tx.append(runtime_event(tx.state.graph_id, claim.event, claim.attempt, report))
