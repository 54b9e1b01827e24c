"""Deciding a forget. The log's writer erases the payloads in the commit that holds its events."""

from ...eventlog.errors import GraphError
from ...eventlog.events import ContentErased, Received
from ...projections.state.checks.erasure import ContentOwners, check_erasable
from ...projections.state.graph import GraphState
from ..protocol.commands import Forget, ForgetTopic
from .functions import graphs_of
from .messages import holders
from .transaction import Transaction

POSITIONS_PER_EVENT = 10_000


def forget(tx: Transaction, command: Forget) -> int:
    """Returns how many payloads it erased. Forgetting again erases none, and logs nothing."""
    state = tx.state
    if not state.position:
        raise GraphError(
            "graph_not_found", f"the log has no graph {state.graph_id!r}. Check the id."
        )
    is_run = state.run and command.work_id in (None, state.run.work_id)
    graphs = list(graphs_of(tx, state.run.run)) if state.run and is_run else [state]
    for each in graphs:
        check_erasable(each, command.work_id)
    return sum(_erase(tx, each, command) for each in graphs)


def forget_topic(tx: Transaction, command: ForgetTopic) -> int:
    waiting = list(holders(tx, command.topic))
    for tx.state, position in waiting:
        tx.append(ContentErased(None, (position,), command.by, command.reason))
    return len(waiting)


def _erase(tx: Transaction, state: GraphState, command: Forget) -> int:
    tx.state, work_id = state, command.work_id
    owners, posted_in = ContentOwners(state), dict[int, str]()
    for frame in tx.frames():
        for position, event in enumerate(frame.events, frame.position):
            owners.add(event, position)
            if type(event) is Received:
                posted_in[position] = event.posted_in
    positions = owners.to_erase(work_id)
    # Work whose only content is shared is logged too, so that its share no longer counts.
    if positions or (work_id is not None and owners.shares_content(work_id)):
        for start in range(0, len(positions) or 1, POSITIONS_PER_EVENT):
            listed = tuple(positions[start : start + POSITIONS_PER_EVENT])
            tx.append(ContentErased(work_id, listed, command.by, command.reason))
    # A topic's message that came before its receiver also lies in a graph of its own.
    origins = {posted_in[at] for at in positions if at in posted_in}
    alone = [tx.graph(each) for each in sorted(origins) if not tx.is_pruned(each)]
    whole = Forget(None, command.by, command.reason)
    return len(positions) + sum(_erase(tx, each, whole) for each in alone if not each.revision)
