"""The commands for many runs at once, and for one that `start` began."""

import re
import time
from collections.abc import Callable
from datetime import datetime
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from ..actors.client import Client
from ..eventlog import GraphError
from ..eventlog.limits import invalid
from ..projections.explain.wording import plural, utc
from ..projections.search import Filters
from . import bulk, terminal
from .exits import WRONG_CALL
from .options import AsJson, AsText, GraphId, Log, OnlyGraph, Value
from .writing import By, Reason, author_of, connected, value_of

Labels = Annotated[
    list[str] | None, Option("--label", metavar="K=V", help="With this label. May be repeated.")
]
State = Annotated[
    str | None, Option(metavar="STATE", help="running, waiting, completed, failed or cancelled.")
]
AgentName = Annotated[str | None, Option(metavar="NAME", help="With work of this agent.")]
Waiting = Annotated[str | None, Option(metavar="REASON", help="With work deferred for this.")]
ErrorType = Annotated[str | None, Option(metavar="TYPE", help="Failed with an error of this type.")]
Since = Annotated[
    str | None,
    Option(metavar="TIME", help="Updated within 2h or 30d, or since 2030-01-31T09:00+01:00."),
]
Yes = Annotated[bool, Option("--yes", help="Act on all that match. Without it, only list them.")]
Cursor = Annotated[str | None, Option(metavar="C", help="Go on from an earlier page.")]
PageSize = Annotated[int, Option(metavar="N", help="At most this many.")]
Topic = Annotated[str | None, Option(metavar="NAME", help="This topic, in place of a run.")]
Key = Annotated[str | None, Option(metavar="KEY", help="The same key again is a duplicate.")]
StepName = Annotated[str, Argument(metavar="STEP", help="The first step that is not copied.")]
NewId = Annotated[str | None, Option("--id", metavar="ID", help="The new run's id.")]

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DONE = {"retry": "Retried", "confirm": "Confirmed", "cancel": "Cancelled", "forget": "Forgot"}


def filters_of(
    label: Labels = None,
    state: State = None,
    agent: AgentName = None,
    waiting: Waiting = None,
    error: ErrorType = None,
    since: Since = None,
) -> Filters:
    labels: dict[str, str] = {}
    for pair in label or ():
        name, equals, value = pair.partition("=")
        if not equals or name in labels:
            raise invalid("--label", pair, "each label once, as in tenant=acme")
        labels[name] = value
    return Filters(labels or None, state, agent, waiting, error, since and _time_of(since))  # pyright: ignore[reportArgumentType]


_FILTERS = signature(filters_of).parameters


def _with_filters(command: Callable[..., None], *others: Parameter) -> Callable[..., None]:
    """Declares the filters to typer. They reach the command among its keyword arguments."""
    own = [each for each in signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    vars(command)["__signature__"] = Signature([*own[:2], *others, *_FILTERS.values(), *own[2:]])
    return command


def _list(
    path: Log, limit: PageSize = 100, cursor: Cursor = None, as_json: AsJson = False, **given: Any
) -> None:
    """List the runs and graphs that match all filters, newest first."""
    with connected(path, as_json) as backend:
        labels, *others = filters_of(**given)
        filters = dict(zip(Filters._fields[1:], others, strict=True))
        page = Client(backend).find(labels, **filters, cursor=cursor, limit=limit)  # pyright: ignore[reportArgumentType]
        if as_json:
            terminal.json_line(page)
            return
        rows = [
            [
                each.id,
                terminal.state(each.state),
                utc(each.updated),
                " ".join(map("=".join, each.labels.items())),
            ]
            for each in page.items
        ]
        terminal.table(["id", "state", "updated", "labels"], rows)
        if page.next_cursor is not None:
            terminal.left_out(f"more, which --cursor {page.next_cursor} lists")
        if not rows:
            terminal.line("Nothing matches.")


list_ = _with_filters(_list)


def or_in_bulk(single: Callable[..., None]) -> Callable[..., None]:
    """Lets a command for one graph take filters in place of --graph."""
    verb: Any = single.__name__
    own = {name: each for name, each in signature(single).parameters.items() if name == "work"}

    def command(
        path: Log,
        graph: OnlyGraph = None,
        yes: Yes = False,
        by: By = None,
        reason: Reason = "",
        as_json: AsJson = False,
        **given: Any,
    ) -> None:
        work = {name: given.pop(name) for name in own}
        if graph is not None and not any(given.values()):
            return single(path=path, graph=graph, by=by, reason=reason, as_json=as_json, **work)
        with connected(path, as_json) as backend:
            if graph is not None or any(work.values()) or not any(given.values()):
                wanted = "either --graph, or filters such as --label K=V and --state failed"
                raise GraphError("invalid_argument", f"give {wanted}.")
            filters = filters_of(**given)
            Client(backend).stats()  # Makes a log of an earlier release searchable.
            actions = bulk.plan(backend.log, verb, filters)
            if yes:
                actions = bulk.carry_out(backend, verb, filters, author_of(by), reason)
            is_whole = _report(verb, list(actions), yes, as_json)
        if yes and verb == "forget" and not is_whole:  # A script must not take it for erased.
            raise SystemExit(WRONG_CALL)
        return None

    command.__doc__ = f"{single.__doc__} With filters in place of --graph: all that match."
    return _with_filters(command, *own.values())


def fork(
    path: Log,
    graph: GraphId,
    step: StepName,
    id: NewId = None,
    by: By = None,
    reason: Reason = "",
    as_json: AsJson = False,
) -> None:
    """Start a new run with a copy of a run's history before a step."""
    with connected(path, as_json) as backend:
        forked = Client(backend).handle(graph).fork(step, id=id, by=author_of(by), reason=reason)
        if as_json:
            terminal.json_line({"ok": True, "id": forked.id})
        else:
            terminal.line(f"Forked {graph} as {forked.id}, which goes on from {step}.")


def post(
    path: Log,
    value: Value = None,
    graph: OnlyGraph = None,
    topic: Topic = None,
    key: Key = None,
    as_text: AsText = False,
    by: By = None,
    reason: Reason = "",
    as_json: AsJson = False,
) -> None:
    """Post a message to the run that --graph names, or to a topic."""
    with connected(path, as_json) as backend:
        message, client = value_of(value, as_text), Client(backend)
        if (graph is None) == (topic is None) or message is msgspec.UNSET:
            raise GraphError("invalid_argument", "give a VALUE, and either --graph or --topic.")
        if topic is None:
            created = client.handle(graph or "").post(
                message, key=key, by=author_of(by), reason=reason
            )
        else:
            created = client.post(topic, message, key=key, by=author_of(by), reason=reason)
        if as_json:
            terminal.json_line({"ok": True, "created": created})
        else:
            terminal.line("Posted." if created else f"A message with key {key} was already posted.")


def seconds_of(duration: str) -> float | None:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", duration)
    return found and float(found[1]) * _UNIT_SECONDS[found[2]]


def _time_of(text: str) -> float | datetime:
    if (seconds := seconds_of(text)) is not None:
        return max(time.time() - seconds, 0.0)
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise invalid(
            "--since", text, "a length such as 2h, or a time such as 2030-01-31T09:00Z"
        ) from None


def _report(verb: bulk.Verb, actions: list[bulk.Action], is_done: bool, as_json: bool) -> bool:
    """Whether nothing was left alone."""
    acted = [each for each in actions if each.left_alone is None]
    left = [each for each in actions if each.left_alone is not None]
    if as_json:
        terminal.json_line({"ok": True, "done": is_done, "runs": acted, "left_alone": left})
        return not left
    terminal.line(f"{_DONE[verb] if is_done else f'Would {verb}'} {plural(len(acted), 'run')}.")
    for each in acted:
        terminal.line(f"  {each.id}")
    if left:
        terminal.line(f"Left {plural(len(left), 'run')} alone.")
    for each in left:
        terminal.line(f"  {each.id}: {each.left_alone}")
    if acted and not is_done:
        terminal.line(("Nothing was changed. Add --yes to do it.", "dim"))
    return not left
