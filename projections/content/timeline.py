"""Events as subscribers and auditors see them."""

from collections.abc import Iterator
from typing import Any, cast

import msgspec

from ...eventlog import events as ev
from ...eventlog.frames import Frame
from ...eventlog.payloads import decode_value
from .failures import ReadPayload

# Digests and the fields that an entry already shows.
_HIDDEN = ("work_id", "payload", "sorted_payload")
_ERROR_KINDS = ("failed", "attempt_rearmed", "dispatch_failed", "wake_attempt_completed")
_PAYLOAD_NAMES = {"intent_claimed": "prompt"}


class GraphEvent(msgspec.Struct, frozen=True):
    """For what a run reported, `value` is the reported value. Else it is a dict of the facts."""

    position: int
    time: float
    graph_id: str
    kind: str
    work_id: str | None
    value: Any
    key: str | None = None


def graph_events(frame: Frame, read: ReadPayload, after: int = 0) -> Iterator[GraphEvent]:
    for position, event in enumerate(frame.events, frame.position):
        if position > after:
            yield graph_event(frame.graph_id, position, frame.time, event, read)


def graph_event(
    graph_id: str, position: int, time: float, event: ev.Event, read: ReadPayload
) -> GraphEvent:
    content = decode_value(read(position, ev.payload_digest(event)))
    value = content if isinstance(event, ev.RuntimeEvent) else _facts(event, content)
    work_id, key = getattr(event, "work_id", None), getattr(event, "key", None)
    return GraphEvent(position, time, graph_id, kind_of(event), work_id, value, key)


def kind_of(event: ev.Event) -> str:
    return event.facet if isinstance(event, ev.RuntimeEvent) else ev.tag_of(event)


def holds_error(event: ev.Event) -> bool:
    """Whether the event's content, if it has any, is an error."""
    return kind_of(event) in _ERROR_KINDS


def named_fields(value: object) -> Any:
    """Stored data with its field names spelled out, and digests in hex."""
    if isinstance(value, ev.Stored):
        return {name: named_fields(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, tuple):
        return [named_fields(item) for item in cast("tuple[object, ...]", value)]
    return value.hex() if isinstance(value, bytes) else value


def _facts(event: ev.Event, content: Any) -> dict[str, Any]:
    facts = {name: value for name, value in named_fields(event).items() if name not in _HIDDEN}
    if isinstance(event, ev.WorkAdded):
        facts["instruction"], facts["args"] = content or ("", None)
    elif content is not None:
        facts[_PAYLOAD_NAMES.get(kind_of(event), "error")] = content
    return facts
