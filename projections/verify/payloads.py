"""Whether a payload is what its event says it is."""

from typing import Any

import msgspec

from ...eventlog.events import (
    RECORD_FACETS,
    Answered,
    AnswerSetAside,
    ContentAdded,
    Event,
    IntentClaimed,
    PathChanged,
    Redone,
    RuntimeEvent,
    SchemaAdded,
    StepEnded,
    StepResolved,
    WaitOpened,
    WorkAdded,
    payload_digest,
)
from ...eventlog.payloads import digest_of, in_key_order
from ..content.failures import decode_error
from ..content.values import handoff_text

_decode_content = msgspec.json.Decoder(tuple[str, Any]).decode
_decode_text = msgspec.json.Decoder(str).decode


def payload_problem(event: Event, payload: bytes | None) -> str | None:
    if digest_of(payload) != payload_digest(event):
        return "its payload does not match its digest"
    try:
        if payload is not None:
            _decode(event, payload)
    except (ValueError, RecursionError) as error:
        return f"its payload is not of the form that the event calls for ({error})"
    if type(event) is RuntimeEvent:
        is_record = event.facet in RECORD_FACETS
        size = len(handoff_text(event.facet, payload).encode()) if is_record else 0
        if event.size != size:
            return f"the event gives its text {event.size:,} bytes, and it has {size:,}"
    elif isinstance(event, WorkAdded) and event.sorted_payload is not None:
        if event.shared_instruction or event.shared_args:
            return None  # That digest is of parts that lie elsewhere.
        if event.sorted_payload != digest_of(in_key_order(payload)):
            return "its payload does not match its sorted digest"
    return None


def _decode(event: Event, payload: bytes) -> object:
    if isinstance(event, WorkAdded | Redone):
        return _decode_content(payload)
    if isinstance(event, IntentClaimed | AnswerSetAside):
        return _decode_text(payload)
    return msgspec.json.decode(payload) if _holds_a_value(event) else decode_error(payload)


def _holds_a_value(event: Event) -> bool:
    """As opposed to an error."""
    if type(event) is RuntimeEvent:
        return event.facet not in ("failed", "cancelled")
    if isinstance(event, StepEnded | StepResolved):
        return not event.failed
    return isinstance(event, ContentAdded | WaitOpened | Answered | PathChanged | SchemaAdded)
