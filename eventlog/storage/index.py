"""Keys and values of the derived tables. All of it can be rebuilt from the frames."""

import msgspec

from ..payloads import digest

INDEX_VERSION = 1
GRAPH_KEY_BYTES = 16

DEFERRED_REASONS = (
    "input_not_committed",
    "upstream_failed",
    "activation_limit",
    "graph_closed",
    "operator_provision_unavailable",
    "approval_required",
    "replay_confirm_required",
)

# A summary is a graph's state after one of its frames, as a set of these bits.
WAITING = {reason: 1 << bit for bit, reason in enumerate(DEFERRED_REASONS)}
CLOSED = 1 << 8
UNFINISHED = 1 << 9  # A drive could have something to do.
OPEN_WAKE = 1 << 10
WAKE_DUE = 1 << 11  # A supervisor, if there is one, is owed a turn.


def position_key(position: int) -> bytes:
    return position.to_bytes(8)


def graph_key(graph_id: str) -> bytes:
    """A digest, since an id can exceed LMDB's 511-byte key."""
    return digest(graph_id.encode())[:GRAPH_KEY_BYTES]


def frame_rows(graph_id: str, position: int, prior: int, summary: int) -> list[tuple[bytes, bytes]]:
    """The index rows of one frame. A graph's first frame adds its name, under position 0."""
    prefix = graph_key(graph_id)
    row = (prefix + position_key(position), summary.to_bytes(2))
    return [row] if prior else [(prefix + position_key(0), graph_id.encode()), row]


def hold_key(session_id: str, kind: str, identity: str) -> bytes:
    """Marks a turn or run id as taken within an operator session."""
    return digest(msgspec.msgpack.encode((session_id, kind, identity)))
