"""What the console's buttons do. None acts on something other than what its page showed."""

import threading
from collections.abc import Callable
from itertools import islice
from typing import Annotated, Any

import msgspec
from msgspec import UNSET
from starlette.datastructures import QueryParams

from ...actors.backend import Backend, write
from ...actors.client import Client
from ...actors.handle import run_id
from ...actors.protocol.commands import Fork
from ...actors.protocol.work import check_author
from ...eventlog import EventLog, GraphError
from ...eventlog import events as ev
from ...eventlog.limits import MAX_SAFE_INTEGER, check_work_ref, invalid
from ...projections.explain.entries import describe_decision
from ...projections.explain.graphs import require_graph
from .. import bulk
from ..writing import parse_json
from .screens import filters_in

MAX_BULK = 1_000
# After one of these, what the page showed of the work may no longer hold.
_CHANGES = ev.Redone, ev.Reopened, ev.ApprovalRequested, ev.AnswerSetAside, ev.PathChanged
_one_at_a_time = threading.Lock()


class PageAction(msgspec.Struct, forbid_unknown_fields=True):
    """`seen` is the log's position when the page was read. `value` is JSON, as it was typed."""

    verb: str
    by: str
    seen: Annotated[int, msgspec.Meta(ge=0, le=MAX_SAFE_INTEGER)]
    reason: str = ""
    graph: str = ""
    # Where there is one, a pause, a post and a cancel reach whichever graph is its latest.
    run: str | None = None
    work: str = ""
    name: str | None = None
    value: str = "null"
    error: str | None = None
    # Of a post or a fork, so that sending it again does it once.
    key: str | None = None
    # Of a bulk action.
    query: str = ""
    runs: list[bulk.Action] = []


def act(backend: Backend, body: bytes) -> object:
    action, client = _decode(body), Client(backend)
    require_graph(backend.log, action.graph)
    graph, run, work, name = client.graph(action.graph), action.run, action.work, action.name
    value = parse_json(action.value, "the value", "Mend it, and try again.")
    author: dict[str, Any] = {"by": action.by, "reason": action.reason}
    output = value if action.error is None else UNSET
    verbs: dict[str, Callable[[], object]] = {
        "send": lambda: graph.send(work, name or "", value, **author),
        "approve": lambda: graph.approve(work, **author),
        "reject": lambda: graph.reject(work, **author),
        "confirm": lambda: graph.confirm_replay(work, **author),
        "resolve": lambda: graph.resolve(work, output, action.error, step=name, **author),
        "retry": lambda: graph.retry(work, **author),
        "redo": lambda: graph.redo(work, from_step=name, **author),
        "budget": lambda: graph.set_budget(**{name or "": value}, **author),
        "pause": lambda: (client.handle(run).graph if run else graph).stop(**author),
        "wake": lambda: graph.wake(**author),
        "cancel": lambda: client.handle(run or graph.id).cancel(**author),
        "post": lambda: client.handle(run or graph.id).post(value, key=action.key, **author),
        "fork": lambda: write(backend, graph.id, _fork(action), wakes=False),
    }
    if action.verb not in verbs:
        raise invalid("the verb", action.verb, f"one of {', '.join(verbs)}")
    if action.verb == "budget" and name in ("self", *author):
        raise invalid("the limit", name, "the name of an amount")
    with _one_at_a_time:
        asked = name if action.verb == "send" else None
        if change := _change_since(backend.log, graph.id, action.seen, [work], asked):
            raise GraphError("outdated", f"Nothing was done, since {change}")
        verbs[action.verb]()
    return {}


def preview(backend: Backend, body: bytes) -> object:
    action, position = msgspec.json.decode(body, type=PageAction), backend.log.position
    planned = bulk.plan(backend.log, _bulk_verb(action), filters_in(QueryParams(action.query)))
    runs = list(islice(planned, MAX_BULK + 1))
    return {"runs": runs[:MAX_BULK], "more": len(runs) > MAX_BULK, "seen": position}


def act_on_many(backend: Backend, body: bytes) -> object:
    """On the runs of a preview, and not on what has come to match since."""
    action = _decode(body)
    verb, author = _bulk_verb(action), check_author(action.by, action.reason)
    with _one_at_a_time:
        for run in action.runs:
            run.left_alone = _change_since(backend.log, run.graph_id, action.seen, run.work_ids)
        due = iter([run for run in action.runs if run.left_alone is None])
        while batch := list(islice(due, 20 if verb == "forget" else 1)):
            bulk.act(backend, verb, batch, author)
    return {"runs": action.runs}


ROUTES = {"act": act, "preview": preview, "bulk": act_on_many}


def _decode(body: bytes) -> PageAction:
    action = msgspec.json.decode(body, type=PageAction)
    if not action.by.strip():
        raise invalid("by", action.by, "the name of who does this")
    return action


def _fork(action: PageAction) -> Fork:
    """Of the turn that the page showed, where a handle would fork the latest."""
    step = check_work_ref(action.name, "the step")
    return Fork(step, run_id(action.key), *check_author(action.by, action.reason))


def _bulk_verb(action: PageAction) -> bulk.Verb:
    return msgspec.convert(action.verb, bulk.Verb)


def _change_since(
    log: EventLog, graph_id: str, seen: int, work_ids: list[str], question: str | None = None
) -> str | None:
    """The store takes the same answer twice in silence, and confirms whatever is unknown now.

    With no `work_ids`, as for a forget, all of the graph counts.
    """
    for frame in log.frames(graph_id, seen):
        for position, event in enumerate(frame.events, frame.position):
            is_its_own = question is None or getattr(event, "name", question) == question
            is_concerned = not work_ids or getattr(event, "work_id", None) in work_ids
            if position > seen and is_concerned and is_its_own:
                if entry := describe_decision(event, position, frame.time):
                    return f"{entry.by or 'someone else'} was first: {entry.title}."
                if isinstance(event, _CHANGES if work_ids else (*_CHANGES, ev.Labelled)):
                    return "it has changed while you were looking. Read it again."
    return None
