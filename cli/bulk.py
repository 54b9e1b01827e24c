"""Acting on all runs that match a search, for the commands and the console alike."""

from collections.abc import Callable, Iterator
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Literal

import msgspec

from ..actors.backend import Backend, write
from ..actors.protocol import commands as c
from ..actors.protocol.wire import Submit
from ..actors.protocol.work import check_author
from ..actors.runtime.sockets import SOCKET_FILE
from ..eventlog import EventLog, GraphError, lookups
from ..eventlog import events as ev
from ..eventlog.payloads import digest
from ..projections.search import Filters, Found, find
from ..projections.state.checks.erasure import unfinished_work
from ..projections.state.graph import GraphState
from ..projections.state.links import whole_of
from ..projections.state.load import load_graph
from ..projections.state.phases import CONFIRM, FAILED, PATH_CHANGED

Verb = Literal["retry", "confirm", "cancel", "forget"]

UNKNOWN_OUTCOME = "its outcome is unknown: confirm or resolve it"
_EVENTS: dict[Verb, Callable[[str, str | None, str], ev.Event]] = {
    "retry": ev.Retried,
    "confirm": ev.ReplayConfirmed,
    "cancel": ev.CancelRequested,
}
# A host's other graphs wait for a batch. With no host, each batch is followed by a compaction.
_FORGOTTEN_AT_ONCE, _FORGOTTEN_WITH_NO_HOST = 20, 2_000


class Action(msgspec.Struct):
    """What is done to one match. With `left_alone` nothing is, and that says why."""

    id: str
    graph_id: str
    work_ids: list[str]
    left_alone: str | None = None


def plan(log: EventLog, verb: Verb, filters: Filters) -> Iterator[Action]:
    """It changes nothing. A retry of failed runs also lists those whose outcome is unknown."""
    unfinished = _unfinished_command(log, verb, filters)
    since = int(unfinished.read_text() or 0) if unfinished.exists() else 0
    searches = [filters]
    if verb == "retry" and (filters.state == "failed" or filters.error) and not filters.waiting:
        searches += [filters._replace(state=None, error=None, waiting="replay_confirm_required")]
    for each in searches:
        for found in _all(log, each):
            if since and _was_done(log, verb, found, since):
                why = "this command did that before it was cut short"
                yield Action(found.id, found.graph_id, [], why)
            else:
                yield _action(verb, found, load_graph(log, found.graph_id))


def carry_out(
    backend: Backend, verb: Verb, filters: Filters, by: str | None, reason: str
) -> Iterator[Action]:
    """Gives each action once it is durable, or was refused."""
    author, log = check_author(by, reason), backend.log
    find(log, filters, limit=1)  # So that a bad filter leaves nothing behind.
    unfinished = _unfinished_command(log, verb, filters)
    if not unfinished.exists():
        unfinished.write_text(str(log.position))
    actions = plan(log, verb, filters)
    has_host = (log.path / SOCKET_FILE).exists()
    at_once = _FORGOTTEN_AT_ONCE if has_host else _FORGOTTEN_WITH_NO_HOST
    for is_left, group in groupby(actions, lambda action: action.left_alone is not None):
        while batch := list(islice(group, at_once if verb == "forget" else 1)):
            if not is_left:
                act(backend, verb, batch, author)
            yield from batch
    unfinished.unlink(missing_ok=True)


def _all(log: EventLog, filters: Filters) -> Iterator[Found]:
    page = find(log, filters)
    yield from page.items
    while page.next_cursor is not None:
        yield from (page := find(log, filters, page.next_cursor)).items


def _action(verb: Verb, found: Found, state: GraphState) -> Action:
    nodes, why = state.incomplete.values(), None
    if verb == "retry":
        # A retry of a parent or of `each` work reaches its failed parts.
        chosen = [node for node in nodes if node.phase == FAILED and whole_of(node) is None]
        is_unknown = any(node.phase == CONFIRM for node in nodes)
        why = None if chosen else UNKNOWN_OUTCOME if is_unknown else "it has no failed work"
    elif verb == "confirm":
        chosen = [node for node in nodes if node.phase in (CONFIRM, PATH_CHANGED)]
        why = None if chosen else "nothing in it waits for a confirmation"
    else:
        chosen = [node for node in unfinished_work(state) if whole_of(node) is None]
        if verb == "cancel" and not chosen:
            why = "it has ended"
        elif verb == "forget" and chosen:
            why = "it is unfinished: cancel it first"
    return Action(found.id, found.graph_id, [] if why else [node.work_id for node in chosen], why)


def act(backend: Backend, verb: Verb, batch: list[Action], author: tuple[str | None, str]) -> None:
    """A refusal is put in the action's `left_alone`. `author` is who does it, and why."""
    try:
        if verb == "forget":
            graph_ids = [action.graph_id for action in batch]
            backend.submit(Submit(graph_ids, c.Forget(None, *author), wakes=False))
        for action in batch:
            for work_id in action.work_ids:
                command = c.Append(_EVENTS[verb](work_id, *author))
                write(backend, action.id, command, by_run=True)
    except GraphError as refusal:
        if refusal.reason.startswith("log_") or backend.replies.ended_with:
            raise
        if len(batch) == 1:
            batch[0].left_alone = refusal.message
        for action in batch if batch[1:] else ():  # Forgetting again does no harm.
            act(backend, verb, [action], author)


def _unfinished_command(log: EventLog, verb: Verb, filters: Filters) -> Path:
    """While a command is under way, this file has the position at which it began.

    What it retried may fail again before it is run anew, and would then match again.
    """
    same = filters._replace(labels=sorted((filters.labels or {}).items()), since=None)  # pyright: ignore[reportArgumentType]
    return log.path / f"{verb}-{digest(msgspec.msgpack.encode(same)).hex()[:16]}.unfinished"


def _was_done(log: EventLog, verb: Verb, found: Found, since: int) -> bool:
    """The run may have gone through `again` since, so each of its graphs counts."""
    starts = log.counts(lookups.prefix(lookups.RUN, found.id), backwards=True)
    graph_ids = (log.frame_at(lookups.numbers_of(key)[0]).graph_id for key, _ in starts)
    moved = takewhile(lambda each: log.last_frame_position(each) > since, graph_ids)
    frames = (frame for each in {found.graph_id, *moved} for frame in log.frames(each, since))
    events = (event for frame in frames for event in frame.events)
    return any(type(event) is _EVENTS.get(verb) for event in events)
