"""A log as JSON Lines: a header, each frame followed by its events, and a closing line."""

from collections.abc import Iterator
from functools import cache
from typing import Any, cast

import msgspec

from ..errors import corrupt
from ..events import Event, Stored, payload_digest, tag_of
from ..frames import GENESIS, HASH_BYTES
from ..jsonlines import json_text
from ..payloads import digest
from ..storage.reader import EventLog
from .copying import OnProgress, chained_frames, no_progress

HEADER, FRAME, END = "graphfold_export", "frame", "end"

_pack = msgspec.msgpack.Encoder().encode


def export_lines(log: EventLog, on_progress: OnProgress = no_progress) -> Iterator[bytes]:
    """A damaged log raises before the closing line, so half an export never passes for whole."""
    yield _line({"type": HEADER, "format": log.format})
    position, head = 0, GENESIS
    for frame, stored in chained_frames(log, on_progress):
        if _pack(frame) != stored[HASH_BYTES:]:
            raise corrupt(frame.position, "the frame is not encoded as graphfold encodes it")
        head = stored[:HASH_BYTES]
        yield _line(
            {
                "type": FRAME,
                "position": frame.position,
                "graph_id": frame.graph_id,
                "prior": frame.prior,
                "time": frame.time,
                "events": len(frame.events),
                "hash": head.hex(),
            }
        )
        for position, event in enumerate(frame.events, frame.position):
            fields = {"type": tag_of(event), "position": position, **_named(event)}
            if (payload := log.payload(position, payload_digest(event))) is not None:
                fields["content"] = msgspec.Raw(payload)
            fields["check"] = line_check(event)
            yield _line(fields)
    yield _line({"type": END, "position": position, "head": head.hex()})


def line_check(event: Event) -> str:
    """The frame's hash proves its events. This only tells which of their lines was edited."""
    return digest(_pack(event))[:4].hex()


def _line(fields: dict[str, Any]) -> bytes:
    return json_text(fields).encode() + b"\n"


def _named(stored: Stored) -> dict[str, Any]:
    """The fields by name. Defaults are left out, and import puts them back."""
    return {
        name: value if type(value) is str else _plain(value)
        for name, default in _defaults(type(stored))
        if (value := getattr(stored, name)) is not default
    }


def _plain(value: object) -> object:
    if isinstance(value, Stored):
        return _named(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in cast("tuple[object, ...]", value)]
    return value.hex() if isinstance(value, bytes) else value


@cache
def _defaults(kind: type[Stored]) -> list[tuple[str, object]]:
    return [(field.name, field.default) for field in msgspec.structs.fields(kind)]
