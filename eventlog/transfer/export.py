"""A log as JSON Lines: a header, each frame followed by its events, and a closing line."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, cast

import msgspec

from ..errors import Erased, corrupt
from ..events import Event, Stored, payload_digest, tag_of
from ..frames import GENESIS, HASH_BYTES, Frame
from ..jsonlines import json_text
from ..limits import MAX_LINE_BYTES
from ..payloads import digest
from ..storage.reader import EventLog
from ..storage.tables import scanning
from .copying import Chain, OnProgress, content_at, no_progress

HEADER, FRAME, END = "graphfold_export", "frame", "end"
# Comes before a line that is over the limit, and gives its length. No limit bounds every event.
LONG_LINE = "long_line"

_Content = Callable[[int, bytes | None], bytes | Erased | None]
_pack = msgspec.msgpack.Encoder().encode


def export_lines(log: EventLog, on_progress: OnProgress = no_progress) -> Iterator[bytes]:
    """A damaged log raises before the closing line, so half an export never passes for whole."""
    with scanning(log):
        yield _line({"type": HEADER, "format": log.format})
        chain = Chain(log, on_progress)
        yield from _body_lines(chain.frames(), chain.content)


def graph_lines(log: EventLog, graph_ids: Iterable[str], archive: bool = False) -> Iterator[bytes]:
    """Some graphs, one after another, with nothing of the others but the hashes that link them."""
    with scanning(log):
        header = {"type": HEADER, "format": log.format, "partial": True}
        yield _line(header | {"archive": True} if archive else header)
        frames = (each for graph_id in graph_ids for each in log.stored_frames(graph_id))
        yield from _body_lines(frames, partial(content_at, log))


def _body_lines(frames: Iterable[tuple[Frame, bytes]], content_of: _Content) -> Iterator[bytes]:
    position, head = 0, GENESIS
    for frame, stored in frames:
        if _pack(frame) != stored[HASH_BYTES:]:
            raise corrupt(frame.position, "the frame is not encoded as graphfold encodes it")
        fields: dict[str, Any] = {
            "type": FRAME,
            "position": frame.position,
            "graph_id": frame.graph_id,
            "prior": frame.prior,
            "time": frame.time,
            "events": len(frame.events),
            "hash": stored[:HASH_BYTES].hex(),
        }
        if (frame.position, frame.previous_hash) != (position + 1, head):
            fields["previous_hash"] = frame.previous_hash.hex()
        head = stored[:HASH_BYTES]
        yield _line(fields)
        for position, event in enumerate(frame.events, frame.position):
            fields = {"type": tag_of(event), "position": position, **_named(event)}
            content = content_of(position, payload_digest(event))
            if isinstance(content, Erased):
                fields["erased"] = content.removal.position
            elif content is not None:
                fields["content"] = msgspec.Raw(content)
            fields["check"] = line_check(event)
            if len(line := _line(fields)) > MAX_LINE_BYTES:
                yield _line({"type": LONG_LINE, "bytes": len(line)})
            yield line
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
