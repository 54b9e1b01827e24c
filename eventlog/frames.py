"""Frames: runs of one graph's events, chained by SHA-256 over their stored bytes."""

from hashlib import sha256

import msgspec

from .errors import corrupt
from .events import Event, Stored

MAX_FRAME_EVENTS = 1024
HASH_BYTES = 32
GENESIS = bytes(HASH_BYTES)


class Frame(Stored, frozen=True):
    """`previous_hash` chains the whole log. `prior` is the position of the graph's last event."""

    previous_hash: bytes
    position: int
    graph_id: str
    prior: int
    time: float
    events: tuple[Event, ...]

    @property
    def last_position(self) -> int:
        return self.position + len(self.events) - 1


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode


def pack_frame(frame: Frame) -> bytes:
    """The stored bytes: the frame's hash, then the body that it covers."""
    body = _encode(frame)
    # Encoding does not validate, and a frame that will not decode would ruin its graph for good.
    if _decode(body) != frame:
        raise ValueError(f"the frame at position {frame.position} would not read back the same")
    return sha256(body).digest() + body


def unpack_frame(position: int, stored: bytes) -> Frame:
    """LMDB returns altered bytes without complaint, so every read checks the hash."""
    body = stored[HASH_BYTES:]
    if sha256(body).digest() != stored[:HASH_BYTES]:
        raise corrupt(position, "the frame does not match its hash")
    try:
        frame = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise corrupt(position, f"the frame does not decode ({error})") from None
    if frame.position != position:
        raise corrupt(position, f"the frame there belongs at position {frame.position}")
    if not 0 < len(frame.events) <= MAX_FRAME_EVENTS:
        raise corrupt(position, f"the frame holds {len(frame.events)} events")
    return frame
