"""Deciding a forget. The log's writer erases the payloads in the commit that holds its events."""

from ...eventlog.errors import GraphError
from ...eventlog.events import ContentErased
from ...projections.state.checks.erasure import ContentOwners, check_erasable
from ..protocol.commands import Forget
from .transaction import Transaction

POSITIONS_PER_EVENT = 10_000


def forget(tx: Transaction, command: Forget) -> int:
    """Returns how many payloads it erased. Forgetting again erases none, and logs nothing."""
    state, work_id = tx.state, command.work_id
    if not state.position:
        raise GraphError(
            "graph_not_found", f"the log has no graph {state.graph_id!r}. Check the id."
        )
    check_erasable(state, work_id)
    owners = ContentOwners(state)
    for frame in tx.frames():
        for position, event in enumerate(frame.events, frame.position):
            owners.add(event, position)
    positions = owners.to_erase(work_id)
    # Work whose only content is shared is logged too, so that its share no longer counts.
    if positions or (work_id is not None and owners.shares_content(work_id)):
        for start in range(0, len(positions) or 1, POSITIONS_PER_EVENT):
            listed = tuple(positions[start : start + POSITIONS_PER_EVENT])
            tx.append(ContentErased(work_id, listed, command.by, command.reason))
    return len(positions)
