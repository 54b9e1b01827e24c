"""Whether a payload is what its event says it is."""

from typing import Any

import msgspec

from ...eventlog.events import (
    RECORD_FACETS,
    AnswerSetAside,
    Event,
    IntentClaimed,
    Redone,
    RuntimeEvent,
    WorkAdded,
    payload_digest,
)
from ...eventlog.payloads import digest_of, in_key_order
from ..content.failures import decode_error
from ..content.timeline import holds_error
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
    is_error = holds_error(event) or (type(event) is RuntimeEvent and event.facet == "cancelled")
    return decode_error(payload) if is_error else msgspec.json.decode(payload)
