"""Messages. Each waits in the graph that it was posted to, and the lookups table is the queue."""

from ...eventlog import events as ev
from ...eventlog import lookups
from ...eventlog.errors import GraphError
from .graph import GraphState
from .nodes import Entry, Mail, Wait


def mail_of(state: GraphState) -> Mail:
    state.mail = state.mail or Mail()
    return state.mail


def queue_of(state: GraphState, topic: str | None) -> tuple[str, str]:
    """A run's mailbox is the same in all of its graphs."""
    if topic is not None:
        return "topic", topic
    return "run", state.run.run if state.run else state.graph_id


def posted(state: GraphState, event: ev.Posted, position: int) -> None:
    state.wakes.pass_over_as_first(position, state.position)
    mail, place = mail_of(state), position
    if event.returned_from:
        del mail.to_return[event.returned_from]
        place = mail.places.pop(event.returned_from, position)
        if event.topic is not None:
            mail.passed_on.add(event.returned_from)
    mail.waiting[position] = event, place
    _count(state, event, place, position, 1)
    if event.key_digest is not None:
        key = lookups.prefix(lookups.POST_KEY, queue_of(state, event.topic), event.key_digest)
        lookups.add_counts(state.counted, [(key, 1)])


def taken(state: GraphState, event: ev.Taken, position: int) -> None:
    state.wakes.pass_over(position, state.position)
    if (mail := mail_of(state)).waiting[event.posted_at][0].topic is not None:
        mail.passed_on.add(event.posted_at)
    _remove(state, event.posted_at)


def drop_erased(state: GraphState, mail: Mail) -> None:
    for position in state.erased.intersection(mail.waiting):
        _remove(state, position)


def give_back(state: GraphState, entry: Entry | None) -> None:
    """The agent never saw that outcome, or a redo has dropped it. A message must not be lost."""
    wait = entry and entry.wait
    if entry and wait and (entry.kind, entry.outcome) == ("message", "done"):
        mail = mail_of(state)
        if entry.position in mail.places and entry.position not in state.erased:
            post = ev.Posted(wait.work_id, wait.topic, entry.digest, None, entry.position)
            mail.to_return[entry.position] = post


def receives_of(state: GraphState, work_id: str) -> list[Wait]:
    """Those that a message would end now."""
    journal = state.journals.get(work_id)
    claim = journal and state.nodes[work_id].claim
    if not journal or not claim or claim.terminal or claim.state == "cancelled":
        return []
    waits = journal.open_waits.values()
    return [wait for wait in waits if wait.kind == "message" and wait.name not in journal.given_up]


def check_posted(state: GraphState, event: ev.Posted) -> None:
    if event.returned_from:
        if state.mail is None or state.mail.to_return.get(event.returned_from) != event:
            raise _impossible("a message comes back that was not given back")
    elif event.topic is None and (state.run is None or not is_unfinished_run(state)):
        raise GraphError(
            "run_ended",
            f"the run {queue_of(state, None)[1]!r} has ended, and takes no more messages. "
            "Start another, or retry it if it failed.",
        )


def check_taken(state: GraphState, event: ev.Taken) -> None:
    if state.mail is None or event.posted_at not in state.mail.waiting:
        raise _impossible(f"no message waits at position {event.posted_at}")


def check_received(state: GraphState, event: ev.Received) -> None:
    if not any(wait.name == event.name for wait in receives_of(state, event.work_id)):
        raise _impossible(f"{event.name!r} of {event.work_id!r} waits for no message")


def is_unfinished_run(state: GraphState) -> bool:
    node = state.run and state.nodes[state.run.work_id]
    return node is not None and node.status == "requested" and node.terminal is None


def _remove(state: GraphState, position: int) -> None:
    _count(state, *mail_of(state).waiting.pop(position), position, -1)


def _count(state: GraphState, event: ev.Posted, place: int, position: int, count: int) -> None:
    queue = queue_of(state, event.topic)
    message = lookups.key_of(lookups.prefix(lookups.MESSAGE, queue), place, position)
    backlog = lookups.prefix(lookups.BACKLOG, queue)
    lookups.add_counts(state.counted, [(message, count), (backlog, count)])


def _impossible(problem: str) -> GraphError:
    return GraphError("event_not_admissible", f"{problem}.")
