"""Posting messages, and handing each to one receiver. Mailboxes and topics are the same queues."""

import math
from collections.abc import Iterator

from ...eventlog import events as ev
from ...eventlog.errors import GraphError
from ...eventlog.limits import MAX_BACKLOG
from ...eventlog.lookups import BACKLOG, MESSAGE, POST_KEY, RECEIVER, numbers_of, prefix
from ...eventlog.payloads import digest_of
from ...projections.state.cancelling import ends_wait
from ...projections.state.graph import GraphState
from ...projections.state.messages import mail_of, queue_of, receives_of
from ...projections.state.nodes import Wait
from ..protocol import commands as c
from .transaction import Transaction

_Queue = tuple[str, str]


def post(tx: Transaction, command: c.Post) -> bool:
    """A topic's message lies in the graph that waits for it, or else in one of its own."""
    topic, key = command.topic, command.key_digest
    queue, work_id = queue_of(tx.state, topic), tx.state.run and tx.state.run.work_id
    if key is not None and tx.lookups.count(prefix(POST_KEY, queue, key)):
        return False
    if tx.lookups.count(prefix(BACKLOG, queue)) >= MAX_BACKLOG:
        raise GraphError(
            "topic_full",
            f"{queue[0]} {queue[1]!r} has {MAX_BACKLOG:,} messages that nothing has taken, the "
            "limit. Post again once some are, and check that a run receives them.",
        )
    if topic is not None and (receiver := next(_receivers(tx, queue), None)):
        tx.state, work_id = receiver[0], receiver[1].work_id
    author = command.by, command.reason
    tx.append(
        ev.Posted(work_id, topic, digest_of(command.payload), key, 0, *author), command.payload
    )
    _deliver(tx, queue)
    return True


def settle(tx: Transaction) -> None:
    """After each command: put back what was given up, and serve the receivers that are new."""
    while tx.receiving:
        state, work_id = tx.receiving.pop(next(iter(tx.receiving)))
        tx.state, mail, topics = state, mail_of(state), list[str | None]()
        for position, event in list(mail.to_return.items()):
            tx.append(event, tx.read(position, event.payload))
            topics.append(event.topic)
        if tx.lookups.list_receivers(state, work_id):
            topics += [wait.topic for wait in receives_of(state, work_id)]
        for topic in dict.fromkeys(topics):
            _deliver(tx, queue_of(state, topic))


def holders(tx: Transaction, topic: str) -> Iterator[tuple[GraphState, int]]:
    """The graph and the position of each message that waits on the topic."""
    for key in list(tx.lookups.keys(prefix(MESSAGE, ("topic", topic)))):
        yield tx.graph_at(position := numbers_of(key)[1]), position


def _deliver(tx: Transaction, queue: _Queue) -> None:
    while (key := next(tx.lookups.keys(prefix(MESSAGE, queue)), None)) is not None:
        if (receiver := next(_receivers(tx, queue), None)) is None:
            return
        (state, wait), (place, position) = receiver, numbers_of(key)
        origin = tx.state = tx.graph_at(position)
        digest = mail_of(origin).waiting[position][0].payload
        tx.append(ev.Taken(position, state.graph_id))
        tx.state = state
        source = origin.graph_id, place, position
        received = ev.Received(wait.work_id, wait.name, digest, None, "", *source)
        tx.append(received, tx.read(position, digest))
        tx.lookups.list_receivers(state, wait.work_id)
        tx.woken[state.graph_id] = None


def _receivers(tx: Transaction, queue: _Queue) -> Iterator[tuple[GraphState, Wait]]:
    """Longest waiting first. Work that was stopped or cancelled stays listed, and gets none."""
    for key in tx.lookups.keys(prefix(RECEIVER, queue)):
        state = tx.graph_at(position := numbers_of(key)[0])
        work_id = mail_of(state).work_of_wait[position]
        for wait in receives_of(state, work_id):
            is_live = wait.position == position and state.nodes[work_id].status == "requested"
            if is_live and not ends_wait(state.journals[work_id], wait, math.inf):
                yield state, wait
