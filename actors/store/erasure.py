"""Deciding a forget. The log's writer erases the payloads in the commit that holds its events."""

from ...eventlog.errors import GraphError
from ...eventlog.events import ContentErased, Posted, Received
from ...projections.state.checks.erasure import ContentOwners, check_erasable
from ...projections.state.graph import GraphState
from ...projections.state.messages import mail_of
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
    for state, position in waiting:
        tx.state = state
        tx.append(ContentErased(None, (position,), command.by, command.reason))
        _erase_earlier_copies(tx, state, position, command)
    return len(waiting)


def _erase(tx: Transaction, state: GraphState, command: Forget) -> int:
    tx.state, work_id = state, command.work_id
    owners, received = ContentOwners(state), set[int]()
    for frame in tx.frames():
        for position, event in enumerate(frame.events, frame.position):
            owners.add(event, position)
            if type(event) is Received:
                received.add(position)
    # A topic's message that this graph's work gave back is for another run.
    waiting = state.mail.waiting.items() if state.mail and state.revision else ()
    for_others = {at for at, (posted, _) in waiting if posted.topic is not None}
    positions = [at for at in owners.to_erase(work_id) if at not in for_others]
    # Work whose only content is shared is logged too, so that its share no longer counts.
    if positions or (work_id is not None and owners.shares_content(work_id)):
        for start in range(0, len(positions) or 1, POSITIONS_PER_EVENT):
            listed = tuple(positions[start : start + POSITIONS_PER_EVENT])
            tx.append(ContentErased(work_id, listed, command.by, command.reason))
    copies = (_erase_earlier_copies(tx, state, at, command) for at in positions if at in received)
    return len(positions) + sum(copies)


def _erase_earlier_copies(
    tx: Transaction, state: GraphState, position: int, command: Forget | ForgetTopic
) -> int:
    """A topic's message lies where it waited, and with each receiver that gave it back."""
    erased, event = 0, tx.event_at(position)
    while True:
        if type(event) is Received and not tx.is_pruned(event.posted_in):
            state, position = tx.graph(event.posted_in), event.posted_at
        elif type(event) is Posted and event.returned_from:
            position = event.returned_from
        else:
            return erased
        event = tx.event_at(position)
        if position in mail_of(state).passed_on and position not in state.erased:
            tx.state, erased = state, erased + 1
            tx.append(ContentErased(None, (position,), command.by, command.reason))
