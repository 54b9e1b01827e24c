"""Events as subscribers and auditors see them."""

from collections.abc import Iterator
from typing import Any, cast

import msgspec

from ...eventlog.events import Event, RuntimeEvent, Stored, WorkAdded, payload_digest, tag_of
from ...eventlog.frames import Frame
from ...eventlog.payloads import decode_value
from .failures import ReadPayload

# Digests and the fields that an entry already shows.
_HIDDEN = ("work_id", "payload", "sorted_payload")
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
            content = decode_value(read(position, payload_digest(event)))
            is_report = isinstance(event, RuntimeEvent)
            yield GraphEvent(
                position,
                frame.time,
                frame.graph_id,
                event.facet if is_report else tag_of(event),
                getattr(event, "work_id", None),
                content if is_report else _facts(event, content),
                getattr(event, "key", None),
            )


def named_fields(value: object) -> Any:
    """Stored data with its field names spelled out, and digests in hex."""
    if isinstance(value, Stored):
        return {name: named_fields(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, tuple):
        return [named_fields(item) for item in cast("tuple[object, ...]", value)]
    return value.hex() if isinstance(value, bytes) else value


def _facts(event: Event, content: Any) -> dict[str, Any]:
    facts = {name: value for name, value in named_fields(event).items() if name not in _HIDDEN}
    if isinstance(event, WorkAdded):
        facts["instruction"], facts["args"] = content or ("", None)
    elif content is not None:
        facts[_PAYLOAD_NAMES.get(tag_of(event), "error")] = content
    return facts
