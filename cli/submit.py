"""`graphfold submit`."""

import os
import sys
from contextlib import nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
from typer import Argument, Option

from ..actors.protocol import wire as protocol
from ..actors.protocol.commands import Update
from ..actors.protocol.work import Work, check_update_size, encode_update
from ..actors.store.updates import Planner
from ..eventlog import GraphError
from ..eventlog.limits import MAX_CALL_BYTES, MAX_WORK_FILE_BYTES, check_id
from ..eventlog.storage.locks import DATA_FILE
from ..eventlog.storage.opening import log_directory
from ..eventlog.values.parts import brief
from ..projections.state.graph import GraphState
from . import terminal
from .exits import reporting_errors
from .options import AsJson, GraphId, Log
from .writing import By, GraphChange, Reason, author_of, connected, parse_json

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
        if not os.path.exists(log_directory(path) / DATA_FILE):
            _check_as_first(graph, works, key, author_of(by), reason)
    with connected(path, as_json, create=True) as backend:
        change = GraphChange(backend, graph, by, reason, as_json)
        update = change.graph.schedule_update(works, key=key, **change.author)
        items = terminal.plural(len(works), "item")
        change.report(
            f"Submitted. Graph {graph} now has the {items}, at revision {update.revision}."
            if update.created
            else f"Nothing new: graph {graph} already has the {items}.",
            revision=update.revision,
            created=update.created,
        )


def _check_as_first(graph: str, works: list[Work], key: str | None, by: str, reason: str) -> None:
    """Refuse what a new log would, before there is one to leave behind."""
    state = GraphState(check_id(graph, "the graph id"))
    request = encode_update(works, key=key, by=by, reason=reason, max_bytes=MAX_CALL_BYTES)
    write = protocol.Submit([graph], Update(request), True, protocol.new_receipt())
    protocol.check_size(protocol.Numbered(0, write))
    Planner(state, None).plan(request)


def _read_work(file: str) -> list[Work]:
    name = "the input" if file == "-" else file
    items = parse_json(_read(file, name), name, _EXAMPLE)
    if not isinstance(items, list) or not items:
        raise GraphError("invalid_argument", f"{name} holds no list of work. {_EXAMPLE}")
    check_update_size(len(cast("list[object]", items)))
    numbered = enumerate(cast("list[object]", items), 1)
    return [_work_of(item, f"item {number} of {name}") for number, item in numbered]


def _read(file: str, name: str) -> bytearray:
    data, path = bytearray(), None if file == "-" else Path(file).expanduser()
    size = path.stat().st_size if path else 0  # A pipe's shows only as it is read.
    with path.open("rb") if path else nullcontext(sys.stdin.buffer) as source:
        while max(size, len(data)) <= MAX_WORK_FILE_BYTES:
            if not (piece := source.read(1 << 20)):
                return data
            data += piece
    problem = f"{name} is over the limit of {MAX_WORK_FILE_BYTES >> 20} MiB"
    raise GraphError("update_too_large", f"{problem}. Split it into several files.")


def _work_of(item: object, place: str) -> Work:
    fields = cast("dict[str, Any]", item) if isinstance(item, dict) else {}
    if isinstance(work_id := fields.get("work_id"), str):
        place = f"{place} ({terminal.clip(work_id, 80)!r})"
    known = Work.__struct_fields__
    if unknown := [name for name in fields if name not in known]:
        shown = terminal.clip(unknown[0], 80)
        close = get_close_matches(shown, known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Work has {', '.join(known)}."
        raise GraphError("invalid_argument", f"{place} has the unknown field {shown!r}. {hint}")
    try:
        work = msgspec.convert(item, Work)
        check_id(work.work_id, "its work id")  # Later refusals name the item by it.
        return work
    except (msgspec.ValidationError, UnicodeError, GraphError) as error:
        problem = brief(str(error)).replace(" - at `$.", " in the field `")
        raise GraphError("invalid_argument", f"{place} is wrong: {problem.rstrip('.')}.") from None
