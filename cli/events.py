"""`graphfold events`."""

import select
import sys
import time
from typing import Annotated, Any

from typer import Option

from ..eventlog.jsonlines import json_text
from ..projections import GraphEvent
from ..projections.content.erased import erased_note
from ..projections.content.timeline import graph_events
from ..projections.explain.entries import meaning_of
from ..projections.explain.wording import utc
from . import terminal
from .exits import reading
from .options import AsJson, Everything, Log, OnlyGraph

SUMMARY_CHARS = 160
POLL_SECONDS = 0.2

_REPORTS = ("emitted", "partial", "noted", "completed", "failed", "cancelled", "skipped")
# Derived ids and digests, which say nothing to a reader, and times that the line gives otherwise.
# --json has them.
_MACHINERY = {
    "attempt_id",
    "digest",
    "edges",
    "event_id",
    "fingerprint",
    "intent_id",
    "next_try",
    "operator_id",
    "prompt_digest",
    "prompt_version",
    "record_id",
    "session_id",
    "source",
    "started",
    "turn_id",
    "update_id",
    "wake_id",
}
# Content, which is news even when it is empty, false or 0.
_VALUES = ("result", "answer")
_DEFAULTS = {"join": "all_completed", "replay": "safe", "tries": 1}

Follow = Annotated[bool, Option("--follow", "-f", help="Go on as events are committed.")]
After = Annotated[int, Option(metavar="POSITION", ge=0, le=2**63, help="Start past this event.")]


def events(
    path: Log,
    graph: OnlyGraph = None,
    follow: Follow = False,
    after: After = 0,
    everything: Everything = False,
    as_json: AsJson = False,
) -> None:
    """The timeline, one event a line."""
    with reading(path, graph, as_json) as log:
        while True:
            for frame in log.frames(graph, after):
                for event in graph_events(frame, log.payload, after):
                    if as_json:
                        terminal.json_line(event)
                    else:
                        print_event(event, everything, with_graph=graph is None)
                after = frame.last_position
            if not follow:
                return
            sys.stdout.flush()
            _pause()


def print_event(event: GraphEvent, everything: bool, *, with_graph: bool = False) -> None:
    meaning = "" if event.kind in _REPORTS else meaning_of(event.kind, event.value)
    terminal.line(
        (f"{event.position:>6}  {utc(event.time)}  ", "dim"),
        f"{event.graph_id}  " if with_graph else "",
        (f"{event.kind:<22}  ", terminal.STATE_STYLES.get(event.kind, "")),
        ("" if event.work_id is None else f"{event.work_id}  ", "bold"),
        terminal.clip(_summary(event), None if everything else SUMMARY_CHARS),
        (f" ({meaning})" if meaning else "", "dim"),
        ("" if event.erased is None else f" [content {erased_note(event.erased)}]", "dim"),
    )


def _summary(event: GraphEvent) -> str:
    if event.kind == "failed" and event.value:
        return _error(event.value)
    if event.kind in _REPORTS:
        key = "" if event.key is None else f"key={json_text(event.key)} "
        return key + ("" if event.value is None else json_text(event.value))
    return " ".join(
        f"{name}={json_text(_short(name, value))}"
        for name, value in event.value.items()
        if (name in _VALUES and event.erased is None)
        or (name not in _MACHINERY and value and value != _DEFAULTS.get(name))
    )


def _short(name: str, value: Any) -> Any:
    if name == "inputs":
        return [entry["name"] for entry in value if entry["role"] != "member"]
    if name == "finish":
        return {"result_ids": value["result_ids"], "reason": value["reason"]}
    if name == "positions":
        return len(value)
    if name == "spans":
        return f"{sum(span['count'] for span in value)} events"
    if name in ("took", "offset"):
        return round(value, 3)
    if name in ("due", "deadline", "not_before"):
        return utc(value)
    return _error(value) if name == "error" else value


def _error(error: dict[str, str]) -> str:
    return ": ".join(filter(None, (error["type"], error["message"])))


def _pause() -> None:
    """An idle log causes no write, so only a poll notices that `head` has left."""
    if sys.platform != "linux":
        return time.sleep(POLL_SECONDS)
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    if poll.poll(POLL_SECONDS * 1000):
        raise BrokenPipeError
    return None
