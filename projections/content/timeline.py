"""Events as subscribers and auditors see them."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import msgspec

from ...eventlog import events as ev
from ...eventlog.errors import Removal
from ...eventlog.frames import Frame
from ...eventlog.payloads import decode_value
from .erased import unless_erased
from .failures import ReadPayload

# Digests, how content is stored, and the fields that an entry already shows.
_HIDDEN = ("work_id", "payload", "sorted_payload", "shared_instruction", "shared_args", "origin")
_AMOUNTS = ("spent", "amounts", "limits")
_ERROR_KINDS = ("failed", "attempt_rearmed", "dispatch_failed", "wake_attempt_completed")
# The fact that holds an event's content. Those that may be None are always there.
_VALUE_NAMES = {
    "step_ended": "result",
    "step_resolved": "result",
    "wait_opened": "ask",
    "answered": "answer",
    "posted": "message",
    "received": "message",
    "inherited": "result",
    "labelled": "labels",
    "content_added": "content",
    "schema_added": "schema",
    "answer_set_aside": "why",
    "path_changed": "ask",
}


class GraphEvent(msgspec.Struct, frozen=True):
    """For what a run reported, `value` is the reported value. Else it is a dict of the facts.

    If the event's content was erased since, it reads as None, and `erased` says by whom and when.
    """

    position: int
    time: float
    graph_id: str
    kind: str
    work_id: str | None
    value: Any
    key: str | None = None
    erased: Removal | None = None


def graph_events(frame: Frame, read: ReadPayload, after: int = 0) -> Iterator[GraphEvent]:
    for position, event in enumerate(frame.events, frame.position):
        if position > after:
            yield graph_event(frame.graph_id, position, frame.time, event, read)


def graph_event(
    graph_id: str, position: int, time: float, event: ev.Event, read: ReadPayload
) -> GraphEvent:
    content, erased = unless_erased(lambda: _content(event, position, read))
    value: Any = content if isinstance(event, ev.RuntimeEvent) else _facts(event, content, time)
    if isinstance(event, ev.WaitOpened3) and (at := event.schema) is not None:
        facts: dict[str, Any] = value
        facts["schema"] = unless_erased(lambda: decode_value(read(at.position, at.digest)))[0]
    work_id, key = getattr(event, "work_id", None), getattr(event, "key", None)
    return GraphEvent(position, time, graph_id, kind_of(event), work_id, value, key, erased)


def kind_of(event: ev.Event) -> str:
    """It is the same in whichever format the event is stored."""
    if isinstance(event, ev.RuntimeEvent):
        return event.facet
    return ev.tag_of(event).rstrip("_0123456789")


def holds_error(event: ev.Event) -> bool:
    """Whether the event's content, if it has any, is an error."""
    if isinstance(event, ev.StepEnded | ev.StepResolved):
        return event.failed
    if isinstance(event, ev.Inherited):
        return event.outcome == "failed"
    return kind_of(event) in _ERROR_KINDS


def named_fields(value: object) -> Any:
    """Stored data with its field names spelled out, and digests in hex."""
    if isinstance(value, ev.Stored):
        return {name: named_fields(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, tuple):
        return [named_fields(item) for item in cast("tuple[object, ...]", value)]
    return value.hex() if isinstance(value, bytes) else value


def by_name(amounts: Iterable[ev.Amount]) -> dict[str, float]:
    """Whole amounts are integers, as in `graph.usage`."""
    return {each.name: each.value if each.value % 1 else int(each.value) for each in amounts}


def _content(event: ev.Event, position: int, read: ReadPayload) -> Any:
    content = decode_value(read(position, ev.payload_digest(event)))
    if not isinstance(event, ev.WorkAdded):
        return content
    parts = zip(content or ("", None), (event.shared_instruction, event.shared_args), strict=True)
    return [decode_value(read(at.position, at.digest)) if at else own for own, at in parts]


def _facts(event: ev.Event, content: Any, time: float) -> dict[str, Any]:
    facts = {name: value for name, value in named_fields(event).items() if name not in _HIDDEN}
    facts |= {name: by_name(getattr(event, name)) for name in _AMOUNTS if name in facts}
    if isinstance(event, ev.StepEnded) and event.took is not None:
        facts["started"] = time - event.took
    if isinstance(event, ev.WorkAdded) or (isinstance(event, ev.Redone) and event.payload):
        facts["instruction"], facts["args"] = content or (None, None)
    elif holds_error(event):
        if ev.payload_digest(event) is not None:
            facts["error"] = content and {k: v for k, v in content.items() if k != "details"}
    elif kind_of(event) in _VALUE_NAMES:
        facts[_VALUE_NAMES[kind_of(event)]] = content
    elif isinstance(event, ev.IntentClaimed) and event.payload is not None:
        facts["prompt"] = content
    return facts
