"""Whether a payload is what its event says it is."""

from typing import Any

import msgspec

from ...eventlog.events import (
    RECORD_FACETS,
    Event,
    IntentClaimed,
    RuntimeEvent,
    WorkAdded,
    payload_digest,
)
from ...eventlog.payloads import digest_of
from ..content.values import handoff_text


class _Error(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    message: str
    traceback: str


_decode_content = msgspec.json.Decoder(tuple[str, Any]).decode
_decode_prompt = msgspec.json.Decoder(str).decode
_decode_error = msgspec.json.Decoder(_Error).decode


def payload_problem(event: Event, payload: bytes | None) -> str | None:
    if digest_of(payload) != payload_digest(event):
        return "its payload does not match its digest"
    try:
        value = None if payload is None else _decode(event, payload)
    except (ValueError, RecursionError) as error:
        return f"its payload is not of the form that the event calls for ({error})"
    if type(event) is RuntimeEvent:
        is_record = event.facet in RECORD_FACETS
        size = len(handoff_text(event.facet, payload).encode()) if is_record else 0
        if event.size != size:
            return f"the event gives its text {event.size:,} bytes, and it has {size:,}"
    elif type(event) is WorkAdded and event.sorted_payload is not None:
        in_order = msgspec.json.encode(value, order="sorted")
        if event.sorted_payload != digest_of(in_order):
            return "its payload does not match its sorted digest"
    return None


def _decode(event: Event, payload: bytes) -> object:
    if type(event) is WorkAdded:
        return _decode_content(payload)
    if type(event) is IntentClaimed:
        return _decode_prompt(payload)
    if type(event) is RuntimeEvent and event.facet not in ("failed", "cancelled"):
        return msgspec.json.decode(payload)
    return _decode_error(payload)
