"""Cancelling work, so that its agent can clean up."""

from ...eventlog import events as ev
from ...projections.state import cancelling
from ...projections.state.checks.journal import may_be_cancelled, may_raise_cancel
from ...projections.state.graph import GraphState, find_work
from ...projections.state.links import parts_of
from ...projections.state.nodes import Node
from ..protocol import commands as c
from ..protocol.work import Stop, UpdateRequest
from . import functions, runs
from .transaction import Transaction
from .updates import commit_update


def request(tx: Transaction, event: ev.CancelRequested, _: bytes | None = None) -> None:
    """With its unfinished children. Work that has ended stays as it is, as after a stop."""
    state, stops = tx.state, list[Stop]()
    nodes = [state.latest(find_work(state, event.work_id).work_id)]
    for node in nodes:
        if may_be_cancelled(state, node):
            nodes += map(state.latest, parts_of(state, node.work_id))
            if not (node.is_group or _has_run(state, node)):
                stops.append(Stop(node.work_id, event.reason or "cancelled"))
            if not node.is_group:
                tx.append(ev.CancelRequested(node.work_id, event.by, event.reason))
    if stops and not state.closed:
        update = UpdateRequest([], {}, stops, None, by=event.by, reason=event.reason)
        commit_update(tx, update, None)


def raise_in_step(tx: Transaction, event: ev.CancelRaised, _: bytes | None) -> None:
    """Of two steps that were about to start, only the first raises it."""
    if may_raise_cancel(tx.state, event):
        tx.append(event)


def again(tx: Transaction, command: c.StartAgain) -> None:
    """A cancellation that the agent has seen ends the run. Any other goes on to the next graph."""
    journal = tx.state.journals.get(command.event.work_id)
    if journal is not None and cancelling.was_raised(journal):
        runs.end_attempt(tx, command.event, None)
        return
    functions.again(tx, command)
    if journal is not None and journal.cancel is not None:
        request(tx, journal.cancel[0])


def _has_run(state: GraphState, node: Node) -> bool:
    """Or else it has nothing to clean up."""
    if state.run is not None and state.run.turns and state.run.work_id == node.work_id:
        return True
    return bool(node.claim and node.claim.attempt) or node.work_id in state.past_claims
