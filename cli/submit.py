"""`graphfold submit`."""

import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
from typer import Argument, Option

from ..actors.store.requests import Work
from ..eventlog import GraphError
from ..eventlog.limits import check_id
from . import terminal
from .exits import reporting_errors
from .options import AsJson, GraphId, Log
from .writing import By, Change, Reason, connected, parse_json

File = Annotated[
    str, Argument(metavar="FILE", help="A JSON list of work, or - for standard input.")
]
Key = Annotated[
    str | None,
    Option("--key", metavar="KEY", help="Makes a repeat a duplicate, and other work a conflict."),
]

_EXAMPLE = 'Give a list such as [{"work_id": "a", "agent": "writer", "instruction": "..."}].'


def submit(
    path: Log,
    graph: GraphId,
    file: File,
    key: Key = None,
    by: By = None,
    reason: Reason = "",
    as_json: AsJson = False,
) -> None:
    """Add work, all of it or none. Each item is an object with the fields of Work.

    The log and the graph are created if need be. Work that was already submitted is dropped.
    """
    with reporting_errors(as_json, is_write=True):
        works = _read_work(file)
    with connected(path, as_json, create=True) as backend:
        change = Change(backend, graph, by, reason, as_json)
        update = change.graph.schedule_update(works, key=key, **change.author)
        items = terminal.plural(len(works), "item")
        change.report(
            f"Submitted. Graph {graph} now has the {items}, at revision {update.revision}."
            if update.created
            else f"Nothing new: graph {graph} already has the {items}.",
            revision=update.revision,
            created=update.created,
        )


def _read_work(file: str) -> list[Work]:
    name = "the input" if file == "-" else file
    data = sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
    items = parse_json(data, name, _EXAMPLE)
    if not isinstance(items, list) or not items:
        raise GraphError("invalid_argument", f"{name} holds no list of work. {_EXAMPLE}")
    numbered = enumerate(cast("list[object]", items), 1)
    return [_work_of(item, f"item {number} of {name}") for number, item in numbered]


def _work_of(item: object, place: str) -> Work:
    fields = cast("dict[str, Any]", item) if isinstance(item, dict) else {}
    if isinstance(work_id := fields.get("work_id"), str):
        place = f"{place} ({terminal.clip(work_id, 80)!r})"
    known = Work.__struct_fields__
    if unknown := [name for name in fields if name not in known]:
        close = get_close_matches(unknown[0], known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Work has {', '.join(known)}."
        shown = terminal.clip(unknown[0], 80)
        raise GraphError("invalid_argument", f"{place} has the unknown field {shown!r}. {hint}")
    try:
        work = msgspec.convert(item, Work)
        check_id(work.work_id, "its work id")  # Later refusals name the item by it.
        return work
    except (msgspec.ValidationError, UnicodeError, GraphError) as error:
        problem = str(error).replace(" - at `$.", " in the field `")
        raise GraphError("invalid_argument", f"{place} is wrong: {problem.rstrip('.')}.") from None
